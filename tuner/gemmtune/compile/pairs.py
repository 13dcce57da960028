"""Joining two GEMMs of one input, such as a gate and an up projection, as one with two weights.

Fusion leaves the later GEMM with an epilogue that reads the earlier one's stored product. As a pair
of weights, a tile holds both products, so the earlier is not read back, nor even stored unless the
graph needs it elsewhere.
"""

import dataclasses
import logging
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph, Node

from gemmtune.compile.fusion import FusionPlanner, check_kernels
from gemmtune.compile.gemm_nodes import same_layout
from gemmtune.compile.sites import site_at
from gemmtune.compile.sizes import Sizes
from gemmtune.core import epilogue
from gemmtune.core.epilogue import Capture, Epilogue, Output
from gemmtune.core.errors import InputError, UnsupportedError
from gemmtune.core.keys import canonical_json
from gemmtune.kernels.epilogue.builder import Builder, remapped
from gemmtune.kernels.layout import DTYPE_NAMES
from gemmtune.runtime.factors import Pair
from gemmtune.runtime.sites import graph_of
from gemmtune.torch_compat import is_static
from gemmtune.torch_compat.compile import RESHAPES, module_of, pin_strides, value_of

JOINED = "gemmtune_joined"  # in the meta of a pair's node: the source of its first GEMM's module

_MM, _PAIRED_MM = torch.ops.gemmtune.mm.default, torch.ops.gemmtune.paired_mm.default

_log = logging.getLogger("gemmtune")


def join_pairs(graph: Graph, ops: list[Node], planner: FusionPlanner, sizes: Sizes) -> None:
    """Join each of these ops with a bare one of them, if its epilogue reads such a sibling."""
    for op in [op for op in ops if op.target is _MM and op.args[2] and len(op.args) == 6]:
        captures: Any = op.args[3]
        for index, capture in enumerate(captures):
            result = _reshaped(capture)
            first = result.args[0] if result.target is operator.getitem else None
            if (
                first in ops
                and _are_siblings(first, op)
                and same_layout(value_of(result), value_of(capture))
            ):
                try:
                    _join(graph, result, op, index, planner, sizes)
                    break
                except InputError as error:
                    _log.debug("gemmtune: %s is not paired with %s: %s", first, op, error)


def _reshaped(node: Node) -> Node:
    """The node of which this one is a chain of reshapes."""
    while node.target in RESHAPES:
        node = node.all_input_nodes[0]
    return node


def _are_siblings(first: Any, second: Any) -> bool:
    """Whether a bare op and another multiply one matrix by weights of one layout."""
    if first.target is not _MM or first.args[2] or len(first.args) != 6:
        return False
    (a, b), (other_a, other_b) = first.args[:2], second.args[:2]
    same_rows = _reshaped(a) is _reshaped(other_a) and same_layout(value_of(a), value_of(other_a))
    is_matrix = value_of(b).dim() == 2 and all(map(is_static, value_of(b).shape))
    return same_rows and is_matrix and same_layout(value_of(b), value_of(other_b))


def _join(
    graph: Graph, result: Node, op: Node, index: int, planner: FusionPlanner, sizes: Sizes
) -> None:
    """Put one op in place of `op` and the one behind `result`, its captured tensor at `index`."""
    first: Any = result.args[0]
    arguments: Any = op.args
    a, second_b, text, captures, scalars, _ = arguments
    captures = [*captures[:index], *captures[index + 1 :]]
    views = sorted(_reshapes_of(result))
    readers = {user for view in (result, *views) for user in view.users} - {op, *views}
    if result in map(_reshaped, (second_b, *captures)) or min(readers | {op}) < op:
        raise UnsupportedError("the earlier product is needed before the later one is ready")
    planner.check_move(first, op)
    product = value_of(result)
    text = canonical_json(_gated(graph_of(text), index, DTYPE_NAMES[product.dtype], bool(readers)))
    call = a, first.args[1], second_b, text, captures, scalars
    values: Any = torch.fx.node.map_arg(call, value_of)
    site, _ = site_at(values[0], Pair(values[1], values[2], -1), None, text, values[4], sizes)
    check_kernels(site, product.device)
    with torch.no_grad():
        results = _PAIRED_MM(*values)  # fake tensors

    op.target, op.args, op.meta["val"] = _PAIRED_MM, call, results
    op.meta[JOINED] = (module_of(first) or [""])[0]
    pin_strides(op)
    result.args, last = (op, len(results) - 1), op
    for view in (result, *(view for view in views if view < op)):
        last.append(view)
        last = view
    for node in (*reversed(views), result, first):
        if not node.users:
            graph.erase_node(node)
    _log.info("gemmtune: %s is paired with %s", first.name, op.name)


def _reshapes_of(node: Node) -> Iterator[Node]:
    for user in node.users:
        if user.target in RESHAPES:
            yield user
            yield from _reshapes_of(user)


def _gated(graph: Epilogue, index: int, dtype: Any, stores: bool) -> Epilogue:
    """The graph with its product as the second half, and one captured tensor as the first.

    If it `stores` that half, it is the last output.
    """
    if graph.pairs_columns or graph.captures[index] != Capture(dtype, "full"):
        raise UnsupportedError("the epilogue does not read the two products element by element")
    builder, moved = Builder(), list[int]()
    first = builder.add(epilogue.Node("acc", half=0))
    if dtype != "float32":
        first = builder.add(epilogue.Node("cast", (first.place,), dtype=dtype))
    for node in graph.nodes:
        if node.op == "acc":
            node = dataclasses.replace(node, half=1)
        elif node.op == "capture" and node.index == index:
            moved.append(first.place)
            continue
        elif node.op == "capture" and (node.index or 0) > index:
            node = dataclasses.replace(node, index=(node.index or 0) - 1)
        moved.append(builder.copy(node, (moved[arg] for arg in node.args)).place)
    outputs = [remapped(output, moved.__getitem__) for output in graph.outputs]
    captures = graph.captures[:index] + graph.captures[index + 1 :]
    stored = [Output(0, dtype)] * stores
    return builder.graph([*outputs, *stored], captures, graph.scalars, "concatenated")
