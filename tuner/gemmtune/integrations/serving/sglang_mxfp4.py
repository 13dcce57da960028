"""gpt-oss's MXFP4 experts in SGLang: our layer, in place of swizzling or dequantising them."""

import importlib
from typing import Any

import torch
from sglang.srt import runtime_context as context
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
from sglang.srt.layers.moe.topk import TopKOutputFormat
from torch import Tensor

from gemmtune.integrations.serving.activation import Activation
from gemmtune.integrations.serving.layer import Experts
from gemmtune.integrations.serving.mxfp4 import run_kept, why_repacked
from gemmtune.integrations.serving.sglang_adapter import DETERMINISTIC, new_output
from gemmtune.integrations.serving.sglang_hook import ENGINE, KERNELS

_LARGEST_PREFILL = 16384  # SGLang's `max_prefill_tokens`, which counts if prefills are not chunked

_kernels = importlib.import_module(KERNELS)


def take_over(layer: Any, router: Any) -> str:
    """Prepare a loaded layer for `apply`, or else return why SGLang should go on to repack it."""
    tokens = max(context.get_schedule().chunked_prefill_size or 0, 0) or _LARGEST_PREFILL
    if reason := _why_stock(layer) or why_repacked(
        ENGINE, _experts(*_settings(layer)), router.topk_config.top_k, tokens
    ):
        return reason
    router.topk_config.output_format = TopKOutputFormat.STANDARD  # ids and weights
    return ""


def _why_stock(layer: Any) -> str:
    """Why the server's settings rule our layer out, or "" if they do not."""
    settings, lora = context.get_exec(), context.get_lora()
    named, runner = context.get_server_args().moe_runner_backend, layer.runner_backend.value
    if lora.enable_lora or lora.lora_paths:
        return "LoRA is on"
    if settings.deterministic.enable_deterministic_inference:
        return DETERMINISTIC
    if named not in ("auto", "triton"):
        return f"--moe-runner-backend names {named}"
    if settings.moe.moe_a2a_backend != "none":
        return f"its all-to-all is {settings.moe.moe_a2a_backend}"
    if runner not in ("triton", "triton_kernel"):
        return f"the weights are laid out for its {runner} runner"
    if settings.offload.cpu_offload_gb > 0 or settings.offload.offload_group_size > 0:
        return "the weights are offloaded to the host's memory"
    if context.get_model().weight_cache_mode != "off" or context.get_parallel().dwdp_size > 1:
        return "other processes read the weights"
    if settings.features.enable_memory_saver:
        return (
            "its memory saver would discard the buffers that gemmtune makes as weights are loaded"
        )
    if layer.moe_runner_config.gemm1_clamp_limit is None:
        return "the MXFP4 experts are not gpt-oss's"
    return ""


def apply(layer: Any, dispatch_output: Any) -> Any:
    """The layer's result, as the quantisation method's own `apply` gives it. Dynamo traces this."""
    weights, ids, _ = dispatch_output.topk_output
    run = _op if torch.compiler.is_compiling() else _run
    return StandardCombineInput(run(dispatch_output.hidden_states, ids, weights, *_settings(layer)))


def _settings(layer: Any) -> tuple[list[Tensor], float, float, int]:
    config = layer.moe_runner_config
    first = layer.w13_weight, layer.w13_weight_scale, layer.w13_weight_bias
    second = layer.w2_weight, layer.w2_weight_scale, layer.w2_weight_bias
    constants = float(config.gemm1_alpha), float(config.gemm1_clamp_limit)
    return [*first, *second], *constants, layer.moe_ep_size


def _experts(stacks: list[Tensor], alpha: float, limit: float, ep_size: int) -> Experts:
    w1, scale1, bias1, w2, scale2, bias2 = stacks
    activation = Activation(interleaved=True, alpha=alpha, beta=1.0, limit=limit)
    return Experts(w1, w2, activation, scale1, scale2, None, bias1, bias2, ep_size=ep_size)


def _run(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    stacks: list[Tensor],
    alpha: float,
    limit: float,
    ep_size: int,
) -> Tensor:
    experts = _experts(stacks, alpha, limit, ep_size)
    return run_kept(ENGINE, experts, x, ids, weights, new_output(_kernels, x))


_op = torch.library.custom_op("gemmtune::sglang_mxfp4", _run, mutates_args=())
_op.register_fake(lambda x, *_: torch.empty_like(x))
