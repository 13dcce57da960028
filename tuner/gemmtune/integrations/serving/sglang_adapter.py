"""Our layer in place of `fused_experts_impl`, which launches SGLang's Triton expert kernels.

Its arguments are all that those kernels learn of the runner's config and of the quantisation.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmtune.core.errors import UnsupportedError
from gemmtune.integrations.serving.activation import Activation
from gemmtune.integrations.serving.guard import decline, try_experts
from gemmtune.integrations.serving.layer import Experts
from gemmtune.integrations.serving.sglang_hook import ENGINE

DETERMINISTIC = "deterministic inference needs one kernel for every batch size"


class Call(NamedTuple):
    """The parameters of SGLang's `fused_experts_impl`, in its order and with its defaults."""

    hidden_states: Tensor
    w1: Tensor
    w2: Tensor
    topk_weights: Tensor
    topk_ids: Tensor  # places on this rank, with -1 for other ranks' experts and for padding
    b1: Tensor | None = None
    b2: Tensor | None = None
    inplace: bool = False
    activation: str = "silu"
    is_gated: bool = True
    apply_router_weight_on_input: bool = False
    use_fp8_w8a8: bool = False
    use_int8_w8a8: bool = False
    use_int8_w8a16: bool = False
    use_int4_w4a16: bool = False
    per_channel_quant: bool = False
    w1_scale: Tensor | None = None
    w2_scale: Tensor | None = None
    w1_zp: Tensor | None = None
    w2_zp: Tensor | None = None
    a1_scale: Tensor | None = None  # static, unless it belongs to `a1_q`
    a2_scale: Tensor | None = None
    block_shape: list[int] | None = None
    no_combine: bool = False
    routed_scaling_factor: float | None = None  # None where the router has applied it
    gemm1_alpha: float | None = None
    gemm1_limit: float | None = None
    filter_expert: bool = True
    swiglu_limit: float | None = None
    gate_up_interleaved: bool = True  # counts only with `gemm1_alpha`
    a1_q: Tensor | None = None  # `hidden_states`, quantised already
    fuse_swiglu_interleaved: bool = False
    defer_sum: bool = False
    no_combine_keep_router_weight: bool = False


def try_call(kernels: Any, stock: Callable[..., Tensor], args: Any, kwargs: Any) -> Tensor | None:
    """Our result for a call of `stock`, which is in the module `kernels`, or else `None`."""
    try:
        if changed := _changed_parameters(stock):
            raise UnsupportedError(f"its fused_experts_impl differs in {changed}")
        call = Call(*args, **kwargs)
        experts = _experts(kernels, call)
    except UnsupportedError as error:
        decline(ENGINE, str(error), *args[:3])
        return None

    def on_other_tokens(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        other = call._replace(hidden_states=x, topk_ids=ids, topk_weights=weights)
        return stock(*other._replace(inplace=True, a1_q=None, a1_scale=None))

    x = call.hidden_states
    out = x if call.inplace else new_output(kernels, x)
    return try_experts(ENGINE, experts, x, call.topk_ids, call.topk_weights, on_other_tokens, out)


@functools.cache
def _changed_parameters(stock: Callable[..., Tensor]) -> str:
    """The parameters whose names, places or defaults are not those of `Call`, as in a fork."""
    theirs, ours = (
        {(place, it.name, repr(it.default)) for place, it in enumerate(parameters.values())}
        for parameters in (inspect.signature(stock).parameters, inspect.signature(Call).parameters)
    )
    return ", ".join(dict.fromkeys(name for _, name, _ in sorted(theirs ^ ours)))


def new_output(kernels: Any, x: Tensor) -> Tensor:
    """An output where SGLang puts its own, since its faster all-reduce needs NCCL's memory."""
    group, is_symmetric = kernels.get_parallel().tp_group, kernels.is_allocation_symmetric()
    with kernels.use_symmetric_memory(group, disabled=not is_symmetric):
        return torch.empty_like(x)


def _experts(kernels: Any, call: Call) -> Experts:
    """The layer of a call, or `UnsupportedError` with the reason why SGLang must run it."""
    if call.use_int8_w8a8 or call.use_int8_w8a16 or call.use_int4_w4a16:
        raise UnsupportedError("the weights are quantised to integers")
    if call.w1_zp is not None or call.w2_zp is not None:
        raise UnsupportedError("the weights have zero points")
    if call.a2_scale is not None or (call.a1_scale is not None and call.a1_q is None):
        raise UnsupportedError("the activations have static scales")
    if call.no_combine or call.defer_sum:
        raise UnsupportedError("the model adds up the experts' results itself")
    if kernels.get_exec().deterministic.enable_deterministic_inference:
        raise UnsupportedError(DETERMINISTIC)
    return Experts(
        call.w1,
        call.w2,
        _activation(call),
        gate_up_scale=call.w1_scale,
        down_scale=call.w2_scale,
        block=call.block_shape if call.use_fp8_w8a8 else None,
        gate_up_bias=call.b1,
        down_bias=call.b2,
        routed_scale=1.0 if call.routed_scaling_factor is None else call.routed_scaling_factor,
        weights_on="input" if call.apply_router_weight_on_input else "output",
        ep_size=kernels.get_parallel().moe_ep_size if call.filter_expert else 1,
    )


def _activation(call: Call) -> Activation:
    name, gated, alpha, limit = call.activation, call.is_gated, call.gemm1_alpha, call.gemm1_limit
    if alpha is None and limit is None and call.swiglu_limit is None:
        if call.fuse_swiglu_interleaved:
            if name == "silu" and gated:
                return Activation(interleaved=True)
        elif name in (("silu", "gelu", "gelu_tanh") if gated else ("silu", "gelu", "relu2")):
            return Activation(name, gated)
    elif name == "silu" and gated and not call.fuse_swiglu_interleaved:
        # Where several of these are set, SGLang's kernel takes the first in this order.
        if alpha is not None and limit is not None:
            return Activation(
                interleaved=call.gate_up_interleaved, alpha=alpha, beta=1.0, limit=limit
            )
        if alpha is None and limit is not None:
            return Activation(limit=limit, limits_result=True)
        if alpha is None:
            return Activation(limit=call.swiglu_limit)
    raise UnsupportedError(f"gemmtune does not know this form of the activation {name!r}")
