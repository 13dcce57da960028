"""The public `moe` and `grouped_moe`, which check a call and hand it to the layer's op.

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
    """Compute a mixture-of-experts layer: for each token, the weighted sum of its experts' MLPs.

    Args:
        x: The tokens, [T, H], in bfloat16, float16 or float32.
        w_gate_up: [E, 2I, H], or [E, I, H] for an activation with no gate.
        w_down: [E, H, I].
        expert_ids: [T, k], int32 or int64. An id outside 0 to E - 1 contributes nothing.
        expert_weights: [T, k].
        activation: "swiglu", "geglu", "geglu_tanh", "clamped_swiglu" or "relu2"; or a function of
            the first product, pointwise in it or in its two halves, that captures no tensor.
        interleaved: The gate's rows of `w_gate_up` are the even ones, and not the first half.
        gate_up_bias: [E, 2I].
        down_bias: [E, H].
        kernel: Forces a family of kernels: "triton", "cute" or "library".

    Returns:
        [T, H], in the dtype of `x`. It can be differentiated once.

    Raises:
        InputError: If the shapes, dtypes or devices do not match.
        UnsupportedError: If no kernel takes the dtype or strides, or `activation` cannot be fused.

    Example:
        >>> w_gate_up, w_down = torch.randn(4, 64, 16), torch.randn(4, 16, 32)
        >>> weights, ids = torch.randn(5, 4).softmax(-1).topk(2)
        >>> gemmtune.moe(torch.randn(5, 16), w_gate_up, w_down, ids, weights).shape
        torch.Size([5, 16])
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
    if ops.torch_op_runs(t, kernel):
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
    """Cast the tensors as autocast would. The routing weights stay, and are applied in fp32."""
    x, w_gate_up, w_down = [ops.autocast(tensor) for tensor in (t.x, t.w_gate_up, t.w_down)]
    biases = t.gate_up_bias, t.down_bias
    first, second = [None if bias is None else ops.autocast(bias) for bias in biases]
    return Tensors(x, w_gate_up, w_down, t.expert_weights, first, second, t.expert_ids, t.offs)
