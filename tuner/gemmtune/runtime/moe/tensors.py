"""A call of the layer as plain tensors, which is how ops take it. Dynamo traces this file."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from gemmtune.core.errors import InputError
from gemmtune.kernels.moe.graphs import activation_block
from gemmtune.runtime.checks import check_frozen
from gemmtune.runtime.factors import Factor, Pair, Single, factor_of
from gemmtune.runtime.scaled import FLOATS, PACKED, Scaled, block_of, joined, parts


class Tensors(NamedTuple):
    """A call's tensors, with either ids or offsets.

    Of a pair, `w_gate_up` is only the gate. Of `Scaled` weights, the `w_` fields are the values.
    """

    x: Tensor
    w_gate_up: Tensor
    w_down: Tensor
    expert_weights: Tensor | None
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    expert_ids: Tensor | None
    offs: Tensor | None
    w_up: Tensor | None = None
    gate_up_scale: Tensor | None = None
    up_scale: Tensor | None = None
    down_scale: Tensor | None = None


USUAL = Tensors._fields.index("w_up")  # the tensors of a call with no pair and no scale
# The tensors as the caller knows them.
NAMES = (
    *Tensors._fields[:USUAL],
    *("w_gate_up[1]", "w_gate_up.scale", "w_gate_up[1].scale", "w_down.scale"),
)
_WHOLE_ARGUMENTS = (Scaled, tuple, list)


def taken_apart(x: Any, w_gate_up: Any, w_down: Any, *others: Any) -> Tensors:
    """The `USUAL` arguments as `Tensors`. Weights may be `Scaled`, and `w_gate_up` a pair."""
    if type(w_gate_up) not in _WHOLE_ARGUMENTS and type(w_down) is not Scaled:
        return Tensors(x, w_gate_up, w_down, *others)
    if type(w_gate_up) is Scaled and type(w_down) is Scaled:  # as serving calls it, so it is quick
        if w_gate_up.requires_grad or w_down.requires_grad:
            check_frozen("w_gate_up", w_gate_up)
            check_frozen("w_down", w_down)
        last = (*others, None, w_gate_up.scale, None, w_down.scale)
        return Tensors(x, w_gate_up.values, w_down.values, *last)
    w_up: Any = None
    if isinstance(w_gate_up, tuple | list):
        if len(w_gate_up) != 2 or not all(isinstance(w, (Tensor, Scaled)) for w in w_gate_up):
            kinds = ", ".join([type(w).__name__ for w in w_gate_up])
            raise InputError(f"w_gate_up is ({kinds}): pass one tensor, or (w_gate, w_up)")
        w_gate_up, w_up = w_gate_up
    for name, weight in (("w_gate_up", w_gate_up), ("w_gate_up[1]", w_up), ("w_down", w_down)):
        check_frozen(name, weight)
    (first, first_scale), (up, up_scale), (down, down_scale) = map(parts, (w_gate_up, w_up, w_down))
    rest: tuple[Any, ...] = (*others, up, first_scale, up_scale, down_scale)
    return Tensors(x, first, down, *rest)


def can_be_trained(t: Tensors) -> list[bool]:
    """Which of the tensors the layer can give a gradient: all but integers and `Scaled` ones."""
    return [
        v is not None and v.dtype in FLOATS and not name.endswith("_scale")
        for name, v in zip(Tensors._fields, t, strict=True)
    ]


def needed(needs: Sequence[bool]) -> list[str]:
    """The names of the tensors whose gradients are needed, in order."""
    return [name for name, need in zip(Tensors._fields, needs, strict=False) if need]


def gate_up_of(t: Tensors) -> Factor:
    """The first GEMM's weights, [E, 2I, H]."""
    if t.w_up is None and t.gate_up_scale is None:
        return t.w_gate_up
    return factor_of(t.w_gate_up, t.gate_up_scale, t.w_up, t.up_scale, -2)


def down_of(t: Tensors) -> Single:
    """The second GEMM's weights, [E, H, I]."""
    return joined(t.w_down, t.down_scale)


def input_block(weights: Factor) -> int:
    """How many columns of a GEMM's input share a scale, or 0 if its weights are not in FP8."""
    first = weights.first if isinstance(weights, Pair) else weights
    if not isinstance(first, Scaled) or first.dtype == PACKED:
        return 0
    return activation_block(block_of(first, -1))


def weights_by_name(t: Tensors) -> list[tuple[str, Tensor, Tensor | None]]:
    """The name, the values and any scale of each tensor of weights."""
    second = [] if t.w_up is None else [("w_gate_up[1]", t.w_up, t.up_scale)]
    return [
        ("w_gate_up", t.w_gate_up, t.gate_up_scale),
        *second,
        ("w_down", t.w_down, t.down_scale),
    ]
