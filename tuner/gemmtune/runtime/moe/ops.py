"""`moe` and `grouped_moe`: what stands between the user's arguments and the op in `custom_ops.py`.

Dynamo traces this file, so it keeps to plain Python and adds no guard on the token count.
"""

from collections.abc import Callable

from torch import Tensor

from gemmtune.core.errors import InputError
from gemmtune.kernels.moe.activations import NAMES, UNGATED
from gemmtune.runtime import ops
from gemmtune.runtime.moe.activation import traced_activation
from gemmtune.runtime.moe.checks import FLOATS, Tensors, check_kinds, check_types, checked_rows
from gemmtune.runtime.moe.custom_ops import layer
from gemmtune.runtime.moe.fallback import stock_layer
from gemmtune.runtime.moe.plan import Options
from gemmtune.torch_compat import any_autocast

Activation = str | Callable[[Tensor], Tensor]


def moe(
    x: Tensor,
    w_gate_up: Tensor,
    w_down: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    activation: Activation = "swiglu",
    interleaved: bool = False,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    kernel: str | None = None,
) -> Tensor:
    """For each token, the weighted sum of its experts' MLPs.

    `x` is [T, H], `w_gate_up` [E, 2I, H] and `w_down` [E, H, I]; ids and weights are [T, k]. An id
    outside 0 to E - 1 contributes nothing. The gate's rows come first, or with `interleaved` are
    the even ones. `activation` is a name, or a function of the first product.
    """
    tensors = Tensors(
        x, w_gate_up, w_down, expert_weights, gate_up_bias, down_bias, expert_ids, None
    )
    check_kinds(tensors, ("expert_ids", "expert_weights"), kernel)
    return _run(tensors, activation, interleaved, kernel)


def grouped_moe(
    x: Tensor,
    w_gate_up: Tensor,
    w_down: Tensor,
    offs: Tensor,
    expert_weights: Tensor | None = None,
    *,
    activation: Activation = "swiglu",
    interleaved: bool = False,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    kernel: str | None = None,
) -> Tensor:
    """`moe` for rows that are already grouped by expert, as they are after an all-to-all.

    `offs` holds each expert's end as int32, and `expert_weights` one number for each row. Rows past
    the last offset give zeros.
    """
    tensors = Tensors(x, w_gate_up, w_down, expert_weights, gate_up_bias, down_bias, None, offs)
    check_kinds(tensors, ("offs",), kernel)
    return _run(tensors, activation, interleaved, kernel)


def _run(t: Tensors, activation: Activation, interleaved: bool, kernel: str | None) -> Tensor:
    if not callable(activation) and not (isinstance(activation, str) and activation in NAMES):
        raise InputError(f"activation is {activation!r}: use {', '.join(NAMES)}, or a function")
    if interleaved and not isinstance(activation, str):
        raise InputError(
            "interleaved is for a named activation, and a function sees the columns as they are "
            "stored: leave it out, and split with h[:, ::2] and h[:, 1::2]"
        )
    if any_autocast():
        t = _autocast(t)
    if reason := ops.why_torch_op_runs(t):
        ops.check_kernel_may_be_dropped(reason, kernel)
        _check(t, activation not in UNGATED if isinstance(activation, str) else None)
        return stock_layer(t, activation, interleaved)
    if isinstance(activation, str):
        return layer(t, Options(activation, [], bool(interleaved), kernel))
    if t.x.dtype not in FLOATS or t.x.dim() != 2 or t.w_gate_up.dim() != 3:
        _check(t, None)  # raises
    text, scalars = traced_activation(activation, t)
    return layer(t, Options(text, scalars, False, kernel))


def _check(t: Tensors, gated: bool | None) -> None:
    check_types(t)
    checked_rows(t, gated)


def _autocast(t: Tensors) -> Tensors:
    """The routing weights keep their dtype, since they are applied in fp32."""
    x, w_gate_up, w_down = [ops.autocast(tensor) for tensor in (t.x, t.w_gate_up, t.w_down)]
    biases = t.gate_up_bias, t.down_bias
    first, second = [None if bias is None else ops.autocast(bias) for bias in biases]
    return Tensors(x, w_gate_up, w_down, t.expert_weights, first, second, t.expert_ids, t.offs)
