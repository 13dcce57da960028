"""Computing a wide softmax's maximum and sum in the GEMM before it, as for a language model's loss.

Cross-entropy needs only those two of each row, and one element. So the epilogue stores both for
each block of columns, a small kernel combines the blocks, and no pass reads the logits back.
"""

import logging
import operator
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from gemmtune.compile.fusion import check_kernels
from gemmtune.compile.fx_to_epilogue import is_pointwise
from gemmtune.compile.sites import site_at
from gemmtune.compile.sizes import Sizes
from gemmtune.core import epilogue
from gemmtune.core.epilogue import FINE, Epilogue, Output
from gemmtune.core.errors import InputError
from gemmtune.core.keys import canonical_json
from gemmtune.kernels.epilogue.builder import Builder
from gemmtune.kernels.layout import DTYPE_NAMES
from gemmtune.torch_compat import is_static, surely
from gemmtune.torch_compat.compile import (
    CONVERT,
    RESHAPES,
    SOFTMAX_SUMS,
    aten,
    is_view,
    pin_strides,
    value_of,
)

BLOCK = 64  # columns, which divide every fast tile
LEAST_COLUMNS = 1024  # Inductor holds a shorter row in registers, in one quick kernel

_MM = torch.ops.gemmtune.mm.default
_PICKING = (aten.gather.default, aten.index.Tensor, aten.sym_size.int)

_log = logging.getLogger("gemmtune")


def fuse_softmax_sums(op: Node, sizes: Sizes) -> None:
    """Give a bare `mm` that epilogue, if its rows go to a softmax that nothing reads whole."""
    if op.target is not _MM or op.args[2] or len(op.args) != 6 or len(op.users) != 1:
        return
    (result,), (a, b) = op.users, map(value_of, op.args[:2])
    if b.dim() != 2 or not is_static(b.shape[1]) or b.shape[1] < LEAST_COLUMNS:
        return
    paths = _paths_to_softmax([result])
    if len(paths) != 1 or a.dtype == torch.float32 or _is_read_whole(result, paths[0][-1]):
        return
    text = canonical_json(partial_sums(DTYPE_NAMES[a.dtype]))
    try:
        check_kernels(site_at(a, b, None, text, [], sizes)[0], a.device)
    except InputError as error:
        _log.debug("gemmtune: a softmax is not fused into %s: %s", op, error)
        return
    op.args = (*op.args[:2], text, *op.args[3:])
    op.meta["val"] = _MM(*map_arg(op.args, value_of))
    pin_strides(op)
    _combine_blocks(op, paths[0])
    _log.info("gemmtune: %s also sums the softmax after it", op.name)


def _paths_to_softmax(path: list[Node]) -> list[list[Node]]:
    """The ways on from a product, through regrouped rows and casts to fp32, to a row's softmax."""
    last, found = value_of(path[-1]), []
    for user in path[-1].users:
        if user.target is SOFTMAX_SUMS:
            if last.dtype == torch.float32 and user.args[1] in (-1, last.dim() - 1):
                found.append([*path, user])
        elif (user.target is CONVERT and user.args[1] == torch.float32) or (
            user.target in RESHAPES and surely(value_of(user).shape[-1] == last.shape[-1])
        ):
            found += _paths_to_softmax([*path, user])
    return found


def _is_read_whole(product: Node, softmax: Node) -> bool:
    """Whether some kernel but the softmax's would pass over the product, or a function of it."""
    seen, waiting = set[Node](), [(product, True)]
    while waiting:
        node, is_stored = waiting.pop()
        for user in node.users.keys() - seen - {softmax}:
            if is_view(user) or is_pointwise(user):
                seen.add(user)
                waiting.append((user, is_stored and is_view(user)))
            elif user.target not in _PICKING and not (is_stored and user.op == "output"):
                return True
    return False


def partial_sums(dtype: Any) -> Epilogue:
    """The product, each block's maximum, and the block's sum of `exp(product - maximum)`."""
    builder, grain = Builder(), (1, BLOCK)
    acc = builder.add(epilogue.Node("acc"))
    logits = builder.add(epilogue.Node("cast", (acc.place,), dtype=dtype))
    most = logits.reduce("max", FINE, grain)
    shifted = logits - most.is_finite().where(most, 0)  # a block of -inf adds nothing to its row
    total = shifted("exp").reduce("sum", FINE, grain)
    partials = [Output(value.place, "float32", grain) for value in (most, total)]
    return builder.graph([Output(acc.place, dtype), *partials], [], 0)


def _combine_blocks(op: Node, path: list[Node]) -> None:
    """Compute the results of the softmax's node, which ends `path`, from the op's partial ones."""
    graph, softmax = op.graph, path[-1]

    def add(target: Any, *args: Any) -> Node:
        node = graph.call_function(target, args)
        node.meta["val"] = target(*map_arg(args, value_of))
        return node

    with graph.inserting_before(softmax):
        maxima, sums = (add(operator.getitem, op, place) for place in (1, 2))
        most = add(aten.amax.default, maxima, [1], True)
        weights = add(aten.exp.default, add(aten.sub.Tensor, maxima, most))
        results = [most, add(aten.sum.dim_IntList, add(aten.mul.Tensor, sums, weights), [1], True)]
        if value_of(path[-2]).dim() != 2:
            shape: Any = [node for node in path if node.target in RESHAPES][-1].args[1]
            results = [add(aten.reshape.default, node, [*shape[:-1], 1]) for node in results]
    for user in list(softmax.users):
        user.replace_all_uses_with(results[user.args[1]])  # type: ignore[index]
        graph.erase_node(user)
    for node in reversed(path[1:]):
        if not node.users:
            graph.erase_node(node)
