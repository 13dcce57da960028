"""The public `moe` and `grouped_moe`, which check a call and hand it to the layer's op.

Dynamo traces this file, so it keeps to plain Python and adds no guard on the token count.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from gemmtune.core.errors import InputError
from gemmtune.core.problem import MAX_GROUPS
from gemmtune.kernels.moe.activations import NAMES, UNGATED
from gemmtune.runtime import ops
from gemmtune.runtime.moe.activation import traced_activation
from gemmtune.runtime.moe.checks import (
    check_kinds,
    check_out,
    check_pair_is_gated,
    check_types,
    checked_rows,
)
from gemmtune.runtime.moe.custom_ops import layer, layer_into, repeated_layer
from gemmtune.runtime.moe.fallback import stock_layer
from gemmtune.runtime.moe.plan import Options
from gemmtune.runtime.moe.tensors import Tensors, taken_apart
from gemmtune.runtime.scaled import FLOATS, Scaled
from gemmtune.torch_compat import any_autocast

Activation = str | Callable[[Tensor], Tensor]
Weights = Tensor | Scaled

_ALWAYS = ("x", "w_gate_up", "w_down")
_ROUTED = tuple(map(Tensors._fields.index, (*_ALWAYS, "expert_ids", "expert_weights")))
_GROUPED = tuple(map(Tensors._fields.index, (*_ALWAYS, "offs")))
_CAST = (*_ALWAYS, "w_up", "gate_up_bias", "down_bias")


def moe(
    x: Tensor,
    w_gate_up: Weights | tuple[Weights, Weights],
    w_down: Weights,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    activation: Activation = "swiglu",
    interleaved: bool = False,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    kernel: str | None = None,
    out: Tensor | None = None,
    ep_size: int = 1,
) -> Tensor:
    """Compute a mixture-of-experts layer: for each token, the weighted sum of its experts' MLPs.

    Args:
        x: The tokens, [T, H], in bfloat16, float16 or float32.
        w_gate_up: [E, 2I, H], or [E, I, H] for an activation with no gate, or the pair
            `(w_gate, w_up)` of [E, I, H] each.
        w_down: [E, H, I]. Any of the weights may be `Scaled`. With FP8 weights, that GEMM's input
            is quantised too, and with MXFP4 it is not.
        expert_ids: [T, k], int32 or int64. An id outside 0 to E - 1 contributes nothing.
        expert_weights: [T, k].
        activation: "swiglu", "geglu", "geglu_tanh", "clamped_swiglu" or "relu2"; or a function of
            the first product, pointwise in it or in its two halves, that captures no tensor.
        interleaved: The gate's rows of `w_gate_up` are the even ones, and not the first half.
        gate_up_bias: [E, 2I].
        down_bias: [E, H].
        kernel: Forces a family of kernels: "triton", "cute" or "library".
        out: Where to write the result, in a call that needs no gradient. It may be `x`.
        ep_size: Says that about one id in this many names one of these experts, as under expert
            parallelism. It only guides the choice of kernels, so any ids give the right result.

    Returns:
        [T, H], in the dtype of `x`. It is differentiable, except by `Scaled` weights.

    Raises:
        InputError: If the shapes, dtypes or devices do not match.
        UnsupportedError: If no kernel takes the dtype or strides, `activation` cannot be fused, or
            a gradient is asked of `Scaled` weights or through `out`.

    Example:
        >>> w_gate_up, w_down = torch.randn(4, 64, 16), torch.randn(4, 16, 32)
        >>> weights, ids = torch.randn(5, 4).softmax(-1).topk(2)
        >>> gemmtune.moe(torch.randn(5, 16), w_gate_up, w_down, ids, weights).shape
        torch.Size([5, 16])
    """
    tensors = taken_apart(
        x, w_gate_up, w_down, expert_weights, gate_up_bias, down_bias, expert_ids, None
    )
    if type(ep_size) is not int or not 1 <= ep_size <= MAX_GROUPS:
        raise InputError(f"ep_size is {ep_size!r}: give the number of expert-parallel ranks")
    return _run(tensors, _ROUTED, activation, interleaved, kernel, out, ep_size)


def grouped_moe(
    x: Tensor,
    w_gate_up: Weights | tuple[Weights, Weights],
    w_down: Weights,
    offs: Tensor,
    expert_weights: Tensor | None = None,
    *,
    activation: Activation = "swiglu",
    interleaved: bool = False,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    kernel: str | None = None,
) -> Tensor:
    """Compute `moe` for rows that are already grouped by expert, as after an all-to-all.

    Args:
        x: The rows, [T, H].
        w_gate_up: As for `moe`.
        w_down: As for `moe`.
        offs: Each expert's end, as [E] int32.
        expert_weights: [T], which scales each row's result.
        activation: As for `moe`.
        interleaved: As for `moe`.
        gate_up_bias: As for `moe`.
        down_bias: As for `moe`.
        kernel: As for `moe`.

    Returns:
        [T, H], with zeros past the last offset.

    Raises:
        InputError: As `moe` does, or if `offs` does not fit the weights.
        UnsupportedError: As `moe` does.

    Example:
        >>> w_gate_up, w_down = torch.ones(2, 8, 4), torch.ones(2, 4, 4)
        >>> offs = torch.tensor([1, 2], dtype=torch.int32)
        >>> gemmtune.grouped_moe(torch.ones(3, 4), w_gate_up, w_down, offs)[:, 0].round()
        tensor([63., 63.,  0.])
    """
    tensors = taken_apart(x, w_gate_up, w_down, expert_weights, gate_up_bias, down_bias, None, offs)
    return _run(tensors, _GROUPED, activation, interleaved, kernel)


def _run(
    t: Tensors,
    required: tuple[int, ...],
    activation: Activation,
    interleaved: bool,
    kernel: str | None,
    out: Tensor | None = None,
    ep_size: int = 1,
) -> Tensor:
    if type(activation) is str and not (ops.DISABLED or any_autocast()):
        repeated = repeated_layer(t, (activation, (), interleaved, kernel, ep_size), out)
        if repeated is not None:
            return repeated
    check_kinds(t, required, kernel)
    if not callable(activation) and not (isinstance(activation, str) and activation in NAMES):
        raise InputError(f"activation is {activation!r}: use {', '.join(NAMES)}, or a function")
    if interleaved and not isinstance(activation, str):
        raise InputError(
            "interleaved is for a named activation, and a function sees the columns as they are "
            "stored: leave it out, and split with h[:, ::2] and h[:, 1::2]"
        )
    if any_autocast():
        t = _autocast(t)
    if isinstance(activation, str):
        options = Options(activation, [], bool(interleaved), kernel, ep_size)
        if t.w_up is not None:
            check_pair_is_gated(not interleaved and activation not in UNGATED)
    if out is not None:
        check_out(out, t)
    if ops.torch_op_runs("moe", t, kernel):
        _check(t, activation not in UNGATED if isinstance(activation, str) else None)
        result = stock_layer(t, activation, interleaved)
        return result if out is None else out.copy_(result)
    if not isinstance(activation, str):
        if t.x.dtype not in FLOATS or t.x.dim() != 2 or t.w_gate_up.dim() != 3:
            _check(t, None)  # raises
        text, scalars = traced_activation(activation, t)
        options = Options(text, scalars, False, kernel, ep_size)
    return layer(t, options) if out is None else layer_into(t, options, out)


def _check(t: Tensors, gated: bool | None) -> None:
    check_types(t)
    checked_rows(t, gated)


def _autocast(t: Tensors) -> Tensors:
    """Cast the tensors as autocast would. The routing weights stay, and are applied in fp32."""
    pairs = zip(Tensors._fields, t, strict=True)
    cast: list[Any] = [ops.autocast(v) if v is not None and n in _CAST else v for n, v in pairs]
    return Tensors(*cast)
