"""An epilogue graph in torch ops: the reference, the CPU path, and what autograd differentiates."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gemmtune.core.epilogue import (
    POINTWISE,
    REDUCTIONS,
    WHOLE,
    Epilogue,
    Grain,
    Halves,
    Node,
    Output,
    blocks_in,
)
from gemmtune.kernels.epilogue.formats import as_bytes, blocked, mx_scale_of, narrowed
from gemmtune.torch_compat import surely

_RENAMED: dict[str, Callable[..., Tensor]] = {
    "and": torch.logical_and,
    "or": torch.logical_or,
    "xor": torch.logical_xor,
    "not": torch.logical_not,
    "float": lambda value: value.float(),
}
_OPS = {op: _RENAMED.get(op) or getattr(torch, op) for op in [*POINTWISE, "detach"]}


class Offsets(NamedTuple):
    """The groups' ends, and the axis of the product that they split: -2 or -1."""

    ends: Tensor
    axis: int

    @classmethod
    def of(cls, form: str | None, offs: Tensor | None) -> "Offsets | None":
        if offs is None or form not in ("ragged_m", "ragged_n"):
            return None
        return cls(offs, -2 if form == "ragged_m" else -1)


def group_of_rows(offs: Tensor, rows: int) -> Tensor:
    """The index of each row's group. Rows past the last offset count as the last group's."""
    indices = torch.arange(rows, dtype=offs.dtype, device=offs.device)
    return torch.searchsorted(offs, indices, right=True).clamp(max=offs.shape[0] - 1)


def half_of(tensor: Tensor, halves: Halves | None, half: int | None) -> Tensor:
    if halves is None or half is None:
        return tensor
    if halves == "interleaved":
        return tensor[..., half::2]
    width = tensor.shape[-1] // 2
    return tensor.narrow(-1, half * width, width)


def joined(parts: Sequence[Tensor], halves: Halves | None) -> Tensor:
    if halves is None:
        return parts[0]
    return torch.stack(list(parts), -1 if halves == "interleaved" else -2).flatten(-2)


def combined(blocks: Tensor, op: str) -> Tensor:
    """Reduce each block of a tensor that `in_blocks` has shaped."""
    if op == "prod":
        return blocks.prod(-1).prod(-2)
    if op != "sum" and (surely(blocks.shape[-1] == 0) or surely(blocks.shape[-3] == 0)):
        return blocks.sum((-3, -1)) + REDUCTIONS[op][1]
    return getattr(blocks, op if op == "sum" else f"a{op}")((-3, -1))


def in_blocks(value: Tensor, source: Grain, grain: Grain, fill: float) -> Tensor:
    """Pad a matrix and view it as [..., blocks, rows in a block, blocks, columns in a block]."""
    shape, room = [*value.shape[:-2]], []
    for size, fine, coarse in zip(value.shape[-2:], source, grain, strict=True):
        span = size if coarse == WHOLE else coarse // fine
        shape += [1 if coarse == WHOLE else blocks_in(size, span), span]
        room.append(shape[-2] * span - size)
    if not all(surely(extra == 0) for extra in room):
        value = torch.nn.functional.pad(value, (0, room[1], 0, room[0]), value=fill)
    return value.reshape(shape)


class Domain:
    """Evaluates a graph's nodes for one call. A value need only broadcast to its grain's shape."""

    def __init__(
        self,
        graph: Epilogue,
        acc: Tensor,
        captures: Sequence[Tensor],
        scalars: Sequence[float],
        offsets: Offsets | None = None,
    ) -> None:
        self.graph, self._acc, self._offsets = graph, acc, offsets
        self._captures, self._scalars = captures, scalars
        self._sizes = acc.shape[-2], graph.width(acc.shape[-1])

    def operands(self, place: int, values: Sequence[Tensor]) -> list[Tensor]:
        """The operands of the node at `place`, repeated to the grain at which it takes them."""
        node, grains = self.graph.nodes[place], self.graph.grains
        grain = node.source or grains[place]
        return [self._spread(values[arg], grains[arg], grain) for arg in node.args]

    def apply(self, node: Node, args: Sequence[Tensor]) -> Tensor:
        match node.op, node.index:
            case "acc", _:
                return half_of(self._acc, self.graph.gate, node.half)
            case "capture", int(index):
                return self._captured(index, node.half)
            case "scalar", int(index):
                return self._acc.new_full((), self._scalars[index])
            case "constant", _:
                return self._acc.new_full((), node.value or 0.0)
            case "rows", _:
                return self._acc.new_ones(()) * self._sizes[0]
            case "cast", _:
                return narrowed(args[0], str(node.dtype)).float()
            case "mx_floor" | "mx_up", _:
                return mx_scale_of(args[0], node.value or 1.0, node.op == "mx_up").float()
            case op, _ if op in REDUCTIONS:
                return combined(self.blocks(node, args[0], REDUCTIONS[op][1]), op)
        return _OPS[node.op](*args)

    def blocks(self, node: Node, value: Tensor, fill: float) -> Tensor:
        """A reduction's operand in blocks, with `fill` for the padding and the tail."""
        assert node.source is not None
        assert node.grain is not None
        value = value.expand(self._shape(node.source))
        if self._offsets is not None:
            ends, axis = self._offsets
            if node.grain[axis] > node.source[axis]:
                step = node.source[axis] * (2 if self.graph.gate and axis == -1 else 1)
                firsts = torch.arange(value.shape[axis], device=value.device) * step
                live = firsts < (ends[-1] if ends.shape[0] else 0)
                value = value.where(live[:, None] if axis == -2 else live, fill)
        return in_blocks(value, node.source, node.grain, fill)

    def matrix(self, output: Output, values: Sequence[Tensor]) -> Tensor:
        """An output's values, before they are rounded, packed or blocked."""
        shape, grains = self._shape(output.grain), self.graph.grains
        parts = [self._spread(values[n], grains[n], output.grain) for n in output.nodes]
        return joined([part.expand(shape) for part in parts], output.halves)

    def _shape(self, grain: Grain) -> tuple[int, ...]:
        return *self._acc.shape[:-2], *map(blocks_in, self._sizes, grain)

    def _spread(self, value: Tensor, coarse: Grain, fine: Grain) -> Tensor:
        """Repeat a value from a coarse grain to a finer one."""
        for axis in (-2, -1):
            repeats = coarse[axis] not in (fine[axis], WHOLE)
            if repeats and value.dim() >= -axis and not surely(value.shape[axis] == 1):
                value = value.repeat_interleave(coarse[axis] // fine[axis], axis)
                value = value.narrow(axis, 0, blocks_in(self._sizes[axis], fine[axis]))
        return value

    def _captured(self, index: int, half: int | None) -> Tensor:
        capture, value = self.graph.captures[index], self._captures[index]
        value = half_of(value, capture.halves, half)
        value = value if value.dtype == torch.bool else value.float()
        if not capture.per_group:
            return value
        assert self._offsets is not None
        if surely(value.shape[0] == 0):
            return value.new_zeros(())
        return value[:, 0][group_of_rows(self._offsets.ends, self._sizes[0])]


def evaluate(
    graph: Epilogue,
    acc: Tensor,
    captures: Sequence[Tensor],
    scalars: Sequence[float],
    offsets: Offsets | None = None,
) -> list[Tensor]:
    """The graph's outputs for the fp32 product `acc`, each with its own shape and dtype."""
    domain = Domain(graph, acc, captures, scalars, offsets)
    values: list[Tensor] = []
    for place, node in enumerate(graph.nodes):
        values.append(domain.apply(node, domain.operands(place, values)))
    outs = [narrowed(domain.matrix(output, values), output.dtype) for output in graph.outputs]
    return [blocked(out) if o.blocked else out for out, o in zip(outs, graph.outputs, strict=True)]


def copied(out: Tensor, value: Tensor) -> Tensor:
    """`out.copy_(value)`, for any of the graph's dtypes."""
    as_bytes(out).copy_(as_bytes(value))
    return out
