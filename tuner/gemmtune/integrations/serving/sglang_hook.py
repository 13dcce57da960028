"""Hooks SGLang, whose processes then load the adapter only if they run an expert layer.

SGLang still chooses each layer's runner and lays its weights out. Our layer stands in for its
Triton kernels call by call, inside SGLang's own custom ops, which no compiler traces. Only
MXFP4 is chosen for earlier, since SGLang would repack it.
"""

import functools
import logging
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

ENGINE = "SGLang"
KNOWN_VERSION = "0.5.23"
KERNELS = "sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe"
MXFP4 = "sglang.srt.layers.quantization.mxfp4"
GPT_OSS = "sglang.srt.models.gpt_oss"
SCHEDULER = "sglang.srt.managers.scheduler"
SCHEDULER_START = "sglang.srt.distributed.bootstrap"

Reason = Callable[..., str]  # of a method's arguments

_calls = 0  # that have run our layer, or been given a reason


def install() -> None:
    """Hook each of SGLang's modules once it is imported, which leaves their order to SGLang."""
    from sglang import __version__ as version

    when_imported(SCHEDULER_START, _wrap_start, ENGINE)
    if version == KNOWN_VERSION:
        when_imported(KERNELS, _keep_tokens, ENGINE)
        when_imported(KERNELS, _wrap_kernels, ENGINE)
        when_imported(MXFP4, _wrap_repacking, ENGINE)
        when_imported(GPT_OSS, _note_routers, ENGINE)
        when_imported(SCHEDULER, lambda it: mark_as_warm_up(it.Scheduler, "__init__"), ENGINE)
    unknown = _always(f"gemmtune knows its version {KNOWN_VERSION}, and not {escaped(version)}")
    for (module, kind, method), reason in ROUTES.items():
        watch = functools.partial(
            _watch, kind=kind, method=method, reason=reason if version == KNOWN_VERSION else unknown
        )
        when_imported(module, watch, "the report")


def _wrap_start(module: Any) -> None:
    """Take over only a process that will run the model. The one that starts it may be a user's."""
    stock = module.init_distributed_environment

    @functools.wraps(stock)
    def init_distributed_environment(*args: Any, **kwargs: Any) -> Any:
        with or_stock(ENGINE):
            take_over_process()
        return stock(*args, **kwargs)

    module.init_distributed_environment = init_distributed_environment


class _OutOfPlace:
    """A runner's config, but for `inplace`."""

    inplace = False

    def __init__(self, config: Any) -> None:
        self._config = config

    def __getattr__(self, name: str) -> Any:
        return getattr(self._config, name)


def _keep_tokens(module: Any) -> None:
    """Decline a layer's offer to have its tokens overwritten, as SGLang's other runners do.

    DeepSeek, GLM and others read them on a second stream, for their shared experts. Only the time
    that SGLang's kernels take keeps the result from arriving first, and ours may take less.
    """
    stock = module.fused_experts

    @functools.wraps(stock)
    def fused_experts(*args: Any, **kwargs: Any) -> Any:
        if "moe_runner_config" in kwargs:
            kwargs["moe_runner_config"] = _OutOfPlace(kwargs["moe_runner_config"])
        return stock(*args, **kwargs)

    module.fused_experts = fused_experts


def _wrap_kernels(module: Any) -> None:
    stock = module.fused_experts_impl

    @functools.wraps(stock)
    def fused_experts_impl(*args: Any, **kwargs: Any) -> Any:
        global _calls
        if not torch.compiler.is_compiling():  # as when a compiled model calls it outside the op
            _calls += 1
            if ENGINE not in given_up:
                with or_stock(ENGINE):
                    if (result := _adapter()(module, stock, args, kwargs)) is not None:
                        return result
            if ENGINE in given_up:
                _decline(_always(given_up[ENGINE]))
        return stock(*args, **kwargs)

    module.fused_experts_impl = fused_experts_impl


@functools.cache
def _adapter() -> Callable[..., Any]:
    from gemmtune.integrations.serving.sglang_adapter import try_call

    return try_call


def _note_routers(module: Any) -> None:
    """Tell each of gpt-oss's layers its router, whose output has a format for SGLang's kernel."""
    stock = module.GptOssSparseMoeBlock.__init__

    @functools.wraps(stock)
    def __init__(block: Any, *args: Any, **kwargs: Any) -> None:
        stock(block, *args, **kwargs)
        vars(block.experts)["gemmtune_router"] = block.topk  # and not as a submodule

    module.GptOssSparseMoeBlock.__init__ = __init__


def _wrap_repacking(module: Any) -> None:
    kind = module.Mxfp4MoEMethod
    repack, stock = kind.process_weights_after_loading, kind.apply

    @functools.wraps(repack)
    def process_weights_after_loading(method: Any, layer: Any) -> None:
        if reason_to_repack(method, layer, _take_over):
            repack(method, layer)

    @functools.wraps(stock)
    def apply(method: Any, layer: Any, dispatch_output: Any) -> Any:
        global _calls
        if method.gemmtune_apply is None:
            return stock(method, layer, dispatch_output)
        if not torch.compiler.is_compiling():
            _calls += 1
        return method.gemmtune_apply(layer, dispatch_output)

    kind.gemmtune_apply = None
    kind.process_weights_after_loading, kind.apply = process_weights_after_loading, apply


def _take_over(method: Any, layer: Any) -> str:
    """Give an MXFP4 layer our kernel, or else say why not."""
    if layer.quant_method is not method or not hasattr(layer, "gemmtune_router"):
        return "the MXFP4 experts are not gpt-oss's, or another method wraps them"
    if ENGINE not in given_up:
        with or_stock(ENGINE):
            from gemmtune.integrations.serving import sglang_mxfp4

            if not (reason := sglang_mxfp4.take_over(layer, layer.gemmtune_router)):
                method.gemmtune_apply = sglang_mxfp4.apply
            elif layer.runner_backend.is_triton():  # whose calls ours may take, with no reason
                _warn_of_dequantising(reason)
            return reason
    return given_up[ENGINE]


@functools.cache
def _warn_of_dequantising(reason: str) -> None:
    log = logging.getLogger("gemmtune")
    log.warning("gemmtune: SGLang dequantises its MXFP4 experts, since %s", reason)


def _watch(module: ModuleType, kind: str, method: str, reason: Reason) -> None:
    """Give the reason whenever a layer's method has run a kernel that ours does not replace."""
    owner = getattr(module, kind)
    stock = getattr(owner, method)

    @functools.wraps(stock)
    def watched(*args: Any, **kwargs: Any) -> Any:
        global _calls
        if torch.compiler.is_compiling():
            return stock(*args, **kwargs)
        before = _calls
        result = stock(*args, **kwargs)
        if _calls == before:
            _calls += 1
            _decline(functools.partial(reason, *args, **kwargs))
        return result

    setattr(owner, method, watched)


def _decline(reason: Reason) -> None:
    with or_stock("the report"):
        from gemmtune.integrations.serving.guard import decline

        decline(ENGINE, reason())


def _always(reason: str) -> Reason:
    return lambda *_, **__: reason


def _other_runner(layer: Any, dispatch_output: Any) -> str:
    if reason := getattr(layer.quant_method, "gemmtune_reason", ""):
        return reason
    if not dispatch_output.format.is_standard():
        return f"its all-to-all delivers the tokens as {dispatch_output.format.value}"
    backend = layer.runner_backend.value if layer.runner_backend else "own"
    if backend == "triton":
        return "its triton runner launches this layer's kernels by another way"
    return f"{type(layer.quant_method).__name__} has the layer on its {backend} runner"


# The methods through which SGLang's layers reach their kernels, and why one may not reach ours.
ROUTES: dict[tuple[str, str, str], Reason] = {
    ("sglang.srt.layers.moe.fused_moe_triton.layer", "FusedMoE", "run_moe_core"): _other_runner,
    ("sglang.srt.layers.moe.ep_moe.layer", "DeepEPMoE", "run_moe_core"): _other_runner,
    ("sglang.srt.lora.layers", "FusedMoEWithLoRA", "forward"): _always("LoRA is on"),
}
