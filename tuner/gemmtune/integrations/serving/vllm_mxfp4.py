"""gpt-oss's MXFP4 experts in vLLM: a modular kernel of ours, in place of repacking the weights."""

from typing import Any

from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.all2all_utils import maybe_make_prepare_finalize
from vllm.model_executor.layers.fused_moe.experts.gpt_oss_triton_kernels_moe import (
    OAITritonExperts,
)
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel

from gemmtune.integrations.serving.layer import Experts
from gemmtune.integrations.serving.mxfp4 import run_kept, why_repacked
from gemmtune.integrations.serving.vllm_adapter import FIXED_ACTIVATIONS, why_left_alone
from gemmtune.integrations.serving.vllm_hook import ENGINE


def take_over(method: Any, layer: Any) -> str:
    """Give a loaded layer our kernel, or else return why vLLM should go on to repack it."""
    config = method.moe
    if reason := _why_stock(method, layer) or why_repacked(
        ENGINE, _experts(layer), config.experts_per_token, config.max_num_tokens
    ):
        return reason
    # vLLM looks for the scales here whenever it describes the layer's quantisation.
    method.w13_precision_config = layer.w13_weight_scale
    method.w2_precision_config = layer.w2_weight_scale
    quant = method.get_fused_moe_quant_config(layer)
    tables = layer._expert_routing_tables()
    exchange = maybe_make_prepare_finalize(config, quant, tables, allow_new_interface=True)
    kernel = FusedMoEKernel(exchange, GemmtuneMxfp4Experts(config, quant, layer))
    kernel.impl.gemmtune_kernel = kernel
    method.moe_quant_config, method.moe_kernel = quant, kernel
    return ""


def _why_stock(method: Any, layer: Any) -> str:
    """Why the server's settings rule our layer out, or "" if they do not."""
    config, server = method.moe, get_current_vllm_config()
    parallel, offload = config.moe_parallel_config, server.offload_config
    if reason := why_left_alone(config):
        return reason
    is_exchanged = parallel.use_all2all_kernels and not parallel.use_ag_rs_all2all_kernels
    if is_exchanged or parallel.use_passthrough_all2all:
        return f"its all-to-all is {parallel.all2all_backend}"
    if method.mxfp4_backend.value != "TRITON":
        return f"the weights are laid out for {method.mxfp4_backend.value}"
    if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
        return "the weights are offloaded to the host's memory"
    if getattr(server.model_config, "enable_cumem_allocator", False):
        return "sleep mode would discard the buffers that gemmtune makes as the weights are loaded"
    if layer.activation.value != "swigluoai" or layer.apply_router_weight_on_input:
        return "the MXFP4 experts are not gpt-oss's"
    return ""


def _experts(layer: Any) -> Experts:
    return Experts(
        layer.w13_weight,
        layer.w2_weight,
        FIXED_ACTIVATIONS["swigluoai"],
        gate_up_scale=layer.w13_weight_scale,
        down_scale=layer.w2_weight_scale,
        gate_up_bias=getattr(layer, "w13_bias", None),
        down_bias=getattr(layer, "w2_bias", None),
        expert_map=layer.expert_map,
        ep_size=layer.moe_config.ep_size,
    )


class GemmtuneMxfp4Experts(OAITritonExperts):
    """Reads the layer's parameters at each call, since a reload may replace them."""

    def __init__(self, moe_config: Any, quant_config: Any, layer: Any) -> None:
        super().__init__(moe_config, quant_config)
        self.layer = layer

    def workspace_shapes(self, M: int, N: int, K: int, *_: Any) -> tuple[tuple[int, ...], ...]:
        return (0,), (0,), (M, K)

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        **_: Any,
    ) -> None:
        run_kept(ENGINE, _experts(self.layer), hidden_states, topk_ids, topk_weights, output)
