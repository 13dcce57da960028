"""The adapter for vLLM: our layer as the experts of its modular kernel.

What ranks send to one another never depends on whether our layer runs, so a rank can fall back
alone.
"""

import copy
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.prepare_finalize import (
    MoEPrepareAndFinalizeNaiveDPEPModular,
    MoEPrepareAndFinalizeNoDPEPModular,
)

from gemmtune.integrations.serving.activation import Activation
from gemmtune.integrations.serving.guard import decline, try_experts
from gemmtune.integrations.serving.layer import Experts
from gemmtune.integrations.serving.vllm_hook import ENGINE
from gemmtune.kernels.moe.activations import ALPHA, LIMIT

# The backends that keep the checkpoint's layout, and whether each has swapped gate and up.
_UP_FIRST = {
    "TritonExperts": False,
    "TritonOrCutlassExperts": False,
    "TritonOrDeepGemmExperts": False,
    "FlashInferExperts": True,
}
FIXED_ACTIVATIONS = {
    "gelu": Activation("gelu"),
    "gelu_tanh": Activation("gelu_tanh"),
    "swigluoai": Activation(interleaved=True, alpha=ALPHA, beta=1.0, limit=LIMIT),
    "swiglustep": Activation(limit=7.0, limits_result=True),
    **{f"{it}_no_mul": Activation(it, False) for it in ("silu", "gelu", "gelu_tanh", "relu2")},
}
_LOCAL = MoEPrepareAndFinalizeNoDPEPModular()  # quantises, and sends nothing


def kernel_for(stock: Any, *tensors: Tensor) -> Any:
    """A `FusedMoEKernel` like `stock` but with our experts, or `stock` with the reason noted."""
    # A reload of the weights may give the kernel another `impl`, so ours is kept there.
    impl = stock.impl
    if (ours := getattr(impl, "gemmtune_kernel", None)) is None:
        ours = impl.gemmtune_kernel = _why_stock(impl) or _with_our_experts(stock)
    if impl.fused_experts.post_gemm2_hook is not None:
        ours = "the model adds up the experts' results itself"
    if any(getattr(each, "_vllm_is_uva_offloaded", False) for each in tensors):
        ours = "the weights are offloaded to the host's memory"
    if isinstance(ours, str):
        decline(ENGINE, ours, *tensors)
        return stock
    return ours


def _with_our_experts(stock: Any) -> Any:
    ours, impl = copy.copy(stock), copy.copy(stock.impl)
    ours.impl, impl.fused_experts = impl, GemmtuneExperts(stock.fused_experts)
    return ours


def why_left_alone(config: Any) -> str:
    """Which of the user's choices rules our layer out in any format, or "" if none does."""
    if config.is_lora_enabled:
        return "LoRA is on"
    if envs.VLLM_BATCH_INVARIANT:
        return "VLLM_BATCH_INVARIANT needs one kernel for every batch size"
    if config.moe_backend != "auto":
        return f"--moe-backend names {config.moe_backend}"
    return ""


def _why_stock(impl: Any) -> str:
    """Why the layer's settings rule ours out, or "" if they do not."""
    stock, exchange = impl.fused_experts, type(impl.prepare_finalize)
    config, quant, backend = stock.moe_config, stock.quant_config, type(stock).__name__
    is_gathered = exchange is MoEPrepareAndFinalizeNaiveDPEPModular
    formats = quant.weight_quant_dtype, quant.quant_dtype
    if reason := why_left_alone(config):
        return reason
    if not is_gathered and exchange is not type(_LOCAL):
        return f"its all-to-all is {exchange.__name__}"
    if formats not in ((None, None), (torch.float8_e4m3fn, torch.float8_e4m3fn)):
        return "the weights and the activations are quantised to {} and {}".format(*formats)
    if quant.a1_scale is not None or quant.a2_scale is not None:
        return "the activations have static scales"
    if backend not in _UP_FIRST or not type(stock).__module__.startswith("vllm."):
        return f"the weights are laid out for {backend}"
    if is_gathered and quant.quant_dtype and not stock.expects_unquantized_inputs:
        return "its data-parallel ranks send one another quantised tokens"
    if _activation(config.activation.value, stock.activation_config) is None:
        return f"gemmtune does not know the activation {config.activation.value}"
    return ""


def _activation(name: str, config: Any) -> Activation | None:
    """An activation as vLLM's kernels compute it. Only two of them read their config."""
    if name == "silu":
        return Activation(limit=config.clamp_limit)
    if name == "swigluoai_uninterleave" and config.clamp_limit is not None:
        return Activation(alpha=config.alpha, beta=config.beta, limit=config.clamp_limit)
    return FIXED_ACTIVATIONS.get(name)


class GemmtuneExperts(TritonExperts):
    """Runs our layer in place of vLLM's `stock` experts, which remain as the fallback."""

    expects_unquantized_inputs = True

    def __init__(self, stock: Any) -> None:
        super().__init__(stock.moe_config, stock.quant_config)
        self.stock = stock

    def workspace_shapes(self, M: int, N: int, K: int, *_: Any) -> tuple[tuple[int, ...], ...]:
        return (0,), (0,), (M, K)

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        activation: Any,
        global_num_experts: int,
        expert_map: Tensor | None,
        apply_router_weight_on_input: bool,
        **_: Any,
    ) -> None:
        layer = {
            "w1": w1,
            "w2": w2,
            "activation": activation,
            "global_num_experts": global_num_experts,
            "expert_map": expert_map,
            "apply_router_weight_on_input": apply_router_weight_on_input,
        }

        def compared(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
            return _run_stock(self.stock, layer, x, ids, weights, torch.empty_like(x))

        stock, name = self.stock, activation.value
        experts = Experts(
            w1,
            w2,
            _activation(name, stock.activation_config) or Activation(name),
            gate_up_scale=stock.w1_scale,
            down_scale=stock.w2_scale,
            block=stock.block_shape,
            gate_up_bias=stock.w1_bias,
            down_bias=stock.w2_bias,
            expert_map=expert_map,
            weights_on="nothing" if apply_router_weight_on_input else "output",
            up_first=_UP_FIRST[type(stock).__name__] and activation.is_gated,
            ep_size=stock.moe_config.ep_size,
        )
        call = hidden_states, topk_ids, topk_weights
        if try_experts(ENGINE, experts, *call, compared, output) is None:
            _run_stock(stock, layer, *call, output)


def _run_stock(
    stock: Any, layer: dict[str, Any], x: Tensor, ids: Tensor, weights: Tensor, out: Tensor
) -> Tensor:
    """Run vLLM's experts on this rank's tokens, to which any weights on the input are applied.

    Their scratch memory is not vLLM's shared workspace, which is locked once the server is up, at
    the size that our experts asked for.
    """
    w1, experts, expert_map = layer["w1"], layer["global_num_experts"], layer["expert_map"]
    is_deferred = stock.expects_unquantized_inputs
    tokens, scale, *_ = _LOCAL.prepare(
        x, weights, ids, experts, expert_map, False, stock.quant_config, is_deferred
    )
    sizes = stock.moe_problem_size(tokens, w1, layer["w2"], ids)[1:]
    first, second, _ = stock.workspace_shapes(*sizes, experts, len(w1), None, layer["activation"])
    dtype = stock.workspace_dtype(x.dtype)
    stock.apply(
        output=out,
        hidden_states=tokens,
        topk_weights=weights,
        topk_ids=ids,
        a1q_scale=scale,
        a2_scale=stock.a2_scale,
        workspace13=x.new_empty(first, dtype=dtype),
        workspace2=x.new_empty(second, dtype=dtype),
        expert_tokens_meta=None,
        **layer,
    )
    return out
