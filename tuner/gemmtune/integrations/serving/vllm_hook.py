"""Hooks vLLM, whose processes then load the adapter only if they run an expert layer.

vLLM still chooses each layer's backend and lays its weights out, and our layer stands in for that
backend call by call. So whatever falls back runs just what a stock server would. Every class of
expert layer calls its backend through `FusedMoEKernel`, inside an op that no compiler traces.
Only MXFP4 is chosen for earlier, since vLLM would repack it.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from gemmtune.core.errors import escaped
from gemmtune.integrations.faults import given_up, or_stock
from gemmtune.integrations.import_hook import when_imported
from gemmtune.integrations.serving.switch import (
    mark_as_warm_up,
    reason_to_repack,
    take_over_process,
)

ENGINE = "vLLM"
KNOWN_VERSION = "0.33"
KERNELS = "vllm.model_executor.layers.fused_moe.modular_kernel"
MXFP4 = "vllm.model_executor.layers.quantization.mxfp4"
WORKER = "vllm.v1.worker.gpu_worker"


def install() -> None:
    """Hook each of vLLM's modules once it is imported, which leaves their order to vLLM."""
    import vllm

    when_imported(WORKER, lambda _: take_over_process(), ENGINE)
    if vllm.__version__.startswith(f"{KNOWN_VERSION}."):
        when_imported(KERNELS, _wrap_kernels, ENGINE)
        when_imported(MXFP4, _wrap_repacking, ENGINE)
        when_imported(WORKER, _mark_warm_ups, ENGINE)
    else:
        reason = f"gemmtune knows its version {KNOWN_VERSION}, and not {escaped(vllm.__version__)}"
        when_imported(WORKER, lambda _: _decline(reason), ENGINE)


def _mark_warm_ups(module: ModuleType) -> None:
    for method in ("determine_available_memory", "compile_or_warm_up_model", "execute_dummy_batch"):
        mark_as_warm_up(module.Worker, method)


def _wrap_kernels(module: ModuleType) -> None:
    kernel = module.FusedMoEKernel
    modular, monolithic = kernel.apply, kernel.apply_monolithic

    @functools.wraps(modular)
    def apply(self: Any, hidden_states: Any, w1: Any, w2: Any, *args: Any, **kwargs: Any) -> Any:
        runs = self if torch.compiler.is_compiling() else _kernel_for(self, hidden_states, w1, w2)
        return modular(runs, hidden_states, w1, w2, *args, **kwargs)

    @functools.wraps(monolithic)
    def apply_monolithic(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            inside = f"it routes inside {type(self.fused_experts).__name__}"
            _decline(getattr(self.impl, "gemmtune_kernel", inside), *args[:3])
        return monolithic(self, *args, **kwargs)

    kernel.apply, kernel.apply_monolithic = apply, apply_monolithic


def _wrap_repacking(module: ModuleType) -> None:
    stock = module.GptOssMxfp4MoEMethod.process_weights_after_loading

    @functools.wraps(stock)
    def process_weights_after_loading(method: Any, layer: Any) -> None:
        if reason_to_repack(method, layer, _take_over):
            stock(method, layer)
            if method.moe_kernel is not None:
                method.moe_kernel.impl.gemmtune_kernel = method.gemmtune_reason

    module.GptOssMxfp4MoEMethod.process_weights_after_loading = process_weights_after_loading


def _take_over(method: Any, layer: Any) -> str:
    """Give an MXFP4 layer our kernel, or else say why not."""
    if ENGINE not in given_up:
        with or_stock(ENGINE):
            from gemmtune.integrations.serving.vllm_mxfp4 import take_over

            return take_over(method, layer)
    return given_up[ENGINE]


def _kernel_for(stock: Any, *tensors: torch.Tensor) -> Any:
    """The `FusedMoEKernel` that runs a call: one with our experts, or else vLLM's own."""
    if getattr(stock.impl, "gemmtune_kernel", None) is stock:  # it was made with ours
        return stock
    if ENGINE not in given_up:
        with or_stock(ENGINE):
            return _adapter()(stock, *tensors)
    _decline(given_up[ENGINE], *tensors)
    return stock


@functools.cache
def _adapter() -> Callable[..., Any]:
    from gemmtune.integrations.serving.vllm_adapter import kernel_for

    return kernel_for


def _decline(reason: str, *tensors: torch.Tensor) -> None:
    with or_stock("the report"):
        from gemmtune.integrations.serving.guard import decline

        decline(ENGINE, reason, *tensors)
