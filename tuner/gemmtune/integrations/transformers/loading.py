"""Checks a model that asks for gemmtune's experts, as it is built, loaded or switched.

transformers accepts the name for any model. A format that the layer does not take is refused as it
is loaded, and experts that would never call the layer get a warning.
"""

import functools
import re
from types import ModuleType
from typing import Any

from gemmtune.core.errors import UnsupportedError, escaped
from gemmtune.integrations.transformers import fp8, llama4, mxfp4
from gemmtune.integrations.transformers.experts import NAME, is_switchable

# Whether the layer is transformers' default. A model then runs stock wherever it would be refused.
is_default = False

_QUANTISERS = ("transformers.integrations.", "transformers.quantizers.")


def check_models(modeling: ModuleType) -> None:
    """Add the checks to `transformers.modeling_utils`, if it can switch experts at all."""
    model_class, quantiser_class = modeling.PreTrainedModel, modeling.HfQuantizer
    if not hasattr(model_class, "set_experts_implementation"):
        return
    post_init, switch = model_class.post_init, model_class.set_experts_implementation
    find_quantiser, preprocess = modeling.get_hf_quantizer, quantiser_class.preprocess_model

    @functools.wraps(post_init)
    def checked_post_init(model: Any) -> None:
        post_init(model)
        if getattr(model.config, "_experts_implementation", None) == NAME:
            _warn_if_ignored(model)

    @functools.wraps(switch)
    def checked_switch(model: Any, experts_implementation: Any) -> None:
        wanted = experts_implementation
        if isinstance(wanted, dict):
            wanted = wanted.get("text_config", wanted.get(""))
        if wanted == NAME:
            if not is_default:
                _check_format(model)
            _warn_if_ignored(model)
        switch(model, experts_implementation)
        for inner in model.modules():
            adapted = wanted and isinstance(inner, model_class) and llama4.adapts(inner)
            if adapted and NAME in (wanted, inner.config._experts_implementation):
                inner.config._experts_implementation_internal = wanted

    @functools.wraps(find_quantiser)
    def checked_quantiser(
        config: Any, passed: Any, device_map: Any, *args: Any, **kwargs: Any
    ) -> Any:
        is_unnamed = is_default and config._experts_implementation is None
        if (is_unnamed or _asks(config)) and (
            ours := mxfp4.quantiser_for(config, passed, by_default=is_unnamed)
        ):
            return ours, config, device_map
        # Read first: transformers replaces these with objects that hold only the keys it knows.
        stated = _stated_formats(config) if not is_default and _asks(config) else []
        found = quantiser, *_ = find_quantiser(config, passed, device_map, *args, **kwargs)
        for each in stated:
            _check_not_cast(each, is_known=quantiser is not None)
        return found

    @functools.wraps(preprocess)
    def checked_preprocess(quantiser: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        result = preprocess(quantiser, model, *args, **kwargs)
        if not is_default and _asks(model.config):
            _check_format(model)
        return result

    model_class.post_init = checked_post_init
    model_class.set_experts_implementation = checked_switch
    modeling.get_hf_quantizer = checked_quantiser  # type: ignore[attr-defined]
    quantiser_class.preprocess_model = checked_preprocess
    if finalise := getattr(model_class, "_finalize_model_loading", None):

        @functools.wraps(finalise)
        def checked_finalise(model: Any, *args: Any, **kwargs: Any) -> Any:
            report = finalise(model, *args, **kwargs)
            _check_mxfp4_was_read(model, report)
            if not is_default and _asks(model.config):
                _check_scales_were_read(model, report.missing_and_mismatched())
            return report

        model_class._finalize_model_loading = staticmethod(checked_finalise)


def ignoring_experts(model: Any) -> str:
    """The class of the model's experts if none of them can be switched, and otherwise ""."""
    if any(map(is_switchable, model.modules())):
        return ""
    names = (type(module).__name__ for module in model.modules())
    return next((name for name in names if re.search("(Experts|Mo[Ee])$", name)), "")


def _asks(config: Any) -> bool:
    """Whether the config, or one within it, has our implementation."""
    inner = (getattr(config, key, None) for key in getattr(config, "sub_configs", ()))
    return getattr(config, "_experts_implementation", None) == NAME or any(map(_asks, inner))


def _warn_if_ignored(model: Any) -> None:
    if experts := ignoring_experts(model):
        _warn_of(experts)


@functools.cache
def _warn_of(experts: str) -> None:
    import logging  # slow, and every `import gemmtune` comes through this module

    logging.getLogger("gemmtune").warning(
        'gemmtune: %s ignores experts_implementation="%s", so these experts run stock',
        experts,
        NAME,
    )


def _check_format(model: Any) -> None:
    """Refuse experts that a quantiser has left in a format that the layer does not take."""
    for name, module in model.named_modules():
        kind, held = type(module), ""
        if fp8.is_fp8(module):
            held = fp8.foreign_format(module)
        elif kind.__name__.endswith("Experts") and kind.__module__.startswith(_QUANTISERS):
            held = f"the format of {kind.__name__}"
        if kind.__name__ == "Mxfp4GptOssExperts":
            raise UnsupportedError(
                f"transformers has repacked {escaped(name)} for its own kernels: give "
                f'experts_implementation="{NAME}" to from_pretrained, with an MXFP4 checkpoint'
            )
        if held:
            raise UnsupportedError(
                f"{escaped(name)} have {held}, which gemmtune does not take: use another "
                "experts_implementation, or dequantize=True in the quantization_config"
            )


def _stated_formats(config: Any) -> list[dict[str, Any]]:
    """Each `quantization_config`, as the checkpoint has it."""
    levels = config, config.get_text_config(decoder=True)
    stated = (getattr(level, "quantization_config", None) for level in levels)
    return [each for each in stated if isinstance(each, dict)]


def _check_not_cast(stated: dict[str, Any], is_known: bool) -> None:
    """Refuse a format that transformers does not know: it would cast the weights."""
    is_other_fp8 = stated.get("quant_method") == "fp8" and "e5m2" in str(stated.get("fmt")).lower()
    if is_other_fp8 or not is_known:
        key = "fmt" if is_known else "quant_method"
        raise UnsupportedError(
            f"the checkpoint's {key} is {str(stated.get(key))[:60]!r}, which neither gemmtune nor "
            "transformers takes: load a 16-bit or a block-FP8 checkpoint"
        )


def _check_scales_were_read(model: Any, unread: set[str]) -> None:
    """Refuse FP8 experts whose scales transformers would leave uninitialised."""
    for key in sorted(unread):
        weight = key.removesuffix("_scale_inv")
        if weight not in unread and fp8.is_fp8(model.get_submodule(key.rpartition(".")[0])):
            raise UnsupportedError(
                f"the checkpoint has no scales that fit {escaped(weight)}: if these experts are "
                "16-bit, list them in its modules_to_not_convert"
            )


def _check_mxfp4_was_read(model: Any, report: Any) -> None:
    """Refuse MXFP4 experts that transformers would leave uninitialised."""
    for name, module in model.named_modules():
        for key, _ in module.named_parameters(name) if mxfp4.is_mxfp4(module) else ():
            if key not in report.missing_and_mismatched():
                continue
            cause = f"the checkpoint has no {escaped(key)}"
            if key.endswith("_bias"):
                raise UnsupportedError(f"{cause} that fits its config")
            raise UnsupportedError(
                f"{cause}, so these experts are not in gpt-oss's MXFP4: if they are 16-bit, list "
                "them in its modules_to_not_convert"
            )
