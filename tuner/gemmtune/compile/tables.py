"""Storing sines and cosines that are broadcast, as a rotary embedding's are over the heads.

Inductor inlines them, and so computes each again for every head of every batch and layer. That
takes longer than the kernel's memory traffic. They are stored in fp32, so nothing is rounded.
"""

import logging
import math

import torch
from torch import Tensor
from torch.fx import Graph, Node

from gemmtune.compile.fx_to_epilogue import is_pointwise
from gemmtune.compile.sizes import Sizes
from gemmtune.torch_compat.compile import STORE, aten, is_generated, is_view, value_of

LEAST_REUSE = 4
LEAST_ELEMENTS = 1 << 22  # of the broadcast: computing fewer takes less than one more launch

_log = logging.getLogger("gemmtune")


def store_tables(graph: Graph, sizes: Sizes) -> None:
    """Have Inductor store each sine or cosine that it would compute many times over."""
    for node in [n for n in graph.nodes if n.target in (aten.sin.default, aten.cos.default)]:
        if getattr(value_of(node), "dtype", None) != torch.float32:
            continue
        widest = max(_elements(reader, sizes) for reader in _inlining(node))
        if widest >= max(LEAST_ELEMENTS, LEAST_REUSE * _elements(node, sizes)):
            with graph.inserting_after(node):
                table = graph.call_function(STORE, (node,))
            table.meta |= node.meta | {"val": value_of(node).clone()}
            node.replace_all_uses_with(table, lambda user: user.target is not STORE)
            _log.info("gemmtune: %s is stored before it is broadcast", node.name)


def _inlining(node: Node) -> set[Node]:
    """The node, and those after it that Inductor may compute in one expression with it."""
    found, waiting = {node}, [node]
    while waiting:
        for user in waiting.pop().users.keys() - found:
            moves = is_view(user) or user.target in (aten.cat.default, aten.index.Tensor)
            if is_generated(user) and (moves or is_pointwise(user)):
                found.add(user)
                waiting.append(user)
    return found


def _elements(node: Node, sizes: Sizes) -> int:
    value = value_of(node)
    return math.prod(map(sizes.estimate, value.shape)) if isinstance(value, Tensor) else 0
