"""Which maxima and minima an epilogue may return.

The gradient of a maximum goes to the elements that equal it, and is NaN if none does. Inductor's
kernels compute those elements again, so an epilogue's must have the very same bits.
"""

import operator
from collections.abc import Iterable, Iterator

import torch
from torch.fx import Node

from gemmtune.core.errors import UnsupportedError
from gemmtune.torch_compat.compile import CONVERT, is_view, op_name, value_of

_EXTREMES = ("amax", "amin", "max", "min")
_EXACT = ("abs", "neg", "relu", "clone")


def check_extremes(product: Node, region: frozenset[Node], outputs: Iterable[Node]) -> None:
    """Raises if one of the `outputs` is an extreme of values that took arithmetic to compute."""
    for output in outputs:
        *exact, source = _exact_path(output, product, region)
        if source is not product and any(op_name(node) in _EXTREMES for node in exact):
            raise UnsupportedError(f"a maximum of {source} must match what Inductor computes")


def _exact_path(node: Node, product: Node, region: frozenset[Node]) -> Iterator[Node]:
    """Back from the node, up to and with the first that may round."""
    while node in region and _is_exact(node, value_of(product).dtype):
        yield node
        node = node.all_input_nodes[0]
    yield node


def _is_exact(node: Node, dtype: torch.dtype) -> bool:
    """On values that fit `dtype`."""
    if node.target is CONVERT:
        return node.args[1] in (dtype, torch.float32)
    return (
        node.target is operator.getitem or is_view(node) or op_name(node) in (*_EXACT, *_EXTREMES)
    )
