"""Replacing the GEMMs of a post-grad graph with gemmtune's ops."""

import logging
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from gemmtune.compile.fusion import Fusion, FusionPlanner, op_call
from gemmtune.compile.fx_to_epilogue import Capture
from gemmtune.compile.gemm_nodes import REASON, GemmNode, is_gemm, read_gemm
from gemmtune.compile.log_softmax import fuse_softmax_sums
from gemmtune.compile.pairs import join_pairs
from gemmtune.compile.scaled_nodes import erase_unused_views
from gemmtune.compile.sizes import Sizes
from gemmtune.compile.tables import store_tables
from gemmtune.core.errors import UnsupportedError, first_line
from gemmtune.torch_compat import is_static
from gemmtune.torch_compat.compile import aten, inductor_setting, pin_strides, sort_graph, value_of

# What says where a node came from, and on which stream it runs.
_INHERITED = (
    *("stack_trace", "nn_module_stack", "fwd_nn_module_stack", "source_fn_stack", "from_node"),
    *("custom", "seq_nr", "partitioner_tag"),
)

_log = logging.getLogger("gemmtune")


def rewrite(graph: Graph, sizes: Sizes, all_dynamic: bool) -> None:
    """Replace every GEMM that gemmtune takes, with its fused epilogue.

    The last GEMM goes first, so that of two that meet, the later one reads the earlier.
    """
    if not any(map(is_gemm, graph.nodes)):
        return
    sort_graph(graph)  # a user's pass need not leave it in order
    planner = FusionPlanner(graph, sizes)
    fuses = inductor_setting("epilogue_fusion") and not inductor_setting("emulate_precision_casts")
    ops = []
    for node in [node for node in reversed(graph.nodes) if is_gemm(node)]:
        try:
            product = read_gemm(node, all_dynamic)
            fusion = planner.best(product) if fuses else planner.bare(product)
            if product.scales and product.form == "dense" and not fusion.region:
                raise UnsupportedError("it is a dense scaled GEMM with nothing to fuse")
        except Exception as error:  # no result has changed, and Inductor can take any GEMM
            _log.info("gemmtune: %s is left to Inductor: %s", _described(node), first_line(error))
            node.meta[REASON] = first_line(error)
            continue
        _log.info(
            "gemmtune: %s is replaced, with %d ops fused", _described(node), len(fusion.region)
        )
        ops.append(_Replacement(graph, product, fusion).make())
    erase_unused_views(graph)
    if fuses:
        for op in ops:
            fuse_softmax_sums(op, sizes)
        join_pairs(graph, ops, planner, sizes)
    store_tables(graph, sizes)


def _described(node: Node) -> str:
    values = map(value_of, node.all_input_nodes)
    shapes = " ".join(str(list(value.shape)) for value in values if isinstance(value, Tensor))
    return f"{node.name} of {shapes}"


class _Replacement:
    """The edit of the graph that puts one op in place of a GEMM and its fused nodes."""

    def __init__(self, graph: Graph, product: GemmNode, fusion: Fusion) -> None:
        self._graph, self._product, self._fusion = graph, product, fusion

    def make(self) -> Node:
        """Insert and return the op, whose results take the place of the nodes that it replaces."""
        product, fusion, replayed = self._product, self._fusion, self._fusion.replayed
        with self._graph.inserting_before(fusion.anchor.next):
            op = self._op()
            results = [
                self._add(operator.getitem, (op, place), result)
                for place, result in enumerate(fusion.results)
            ]
        for node, place in replayed.places.items():
            users = [user for user in node.users if user not in fusion.region]
            result = results[place]
            if users and node in fusion.shapes:
                with self._graph.inserting_before(min(users)):
                    shape = fusion.shapes[node]
                    result = self._add(aten.reshape.default, (result, shape), value_of(node))
            for user in users:
                user.replace_input_with(node, result)
        for node in sorted({product.node, *fusion.region, *replayed.inlined}, reverse=True):
            if not node.users:  # an inlined node may have others
                self._graph.erase_node(node)
        return op

    def _op(self) -> Node:
        """Insert the call of the op."""
        product, replayed = self._product, self._fusion.replayed
        a, b = map(self._operand, (product.a, product.b), product.operands)
        captures = [self._capture(capture) for capture in replayed.captures]
        call = replayed.text, captures, replayed.scalars, product.scales, product
        target, arguments = op_call(a, b, product.offs, *call)
        op = self._add(target, arguments, self._fusion.results)
        pin_strides(op)
        return op

    def _operand(self, node: Node, wanted: Tensor) -> Node:
        if wanted is value_of(node):
            return node
        return self._add(aten.clone.default, (node,), wanted, memory_format=torch.contiguous_format)

    def _capture(self, capture: Capture) -> Node:
        node, wanted = capture.node, capture.value
        if wanted is value_of(node):
            return node
        leading = [self._size(self._product.a, axis) for axis in range(wanted.dim() - 1)]
        shape = [*leading, self._size(node, value_of(node).dim() - 1)]
        return self._add(aten.reshape.default, (node, shape), wanted)

    def _size(self, node: Node, axis: int) -> int | Node:
        size = value_of(node).shape[axis]
        return int(size) if is_static(size) else self._add(aten.sym_size.int, (node, axis), size)

    def _add(self, target: Any, args: Sequence[Any], value: Any, **kwargs: Any) -> Node:
        node, meta = self._graph.call_function(target, tuple(args), kwargs), self._product.node.meta
        node.meta |= {key: meta[key] for key in _INHERITED if key in meta} | {"val": value}
        return node
