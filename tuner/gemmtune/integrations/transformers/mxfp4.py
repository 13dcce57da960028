"""Decides whether an MXFP4 checkpoint is loaded for our layer, before transformers repacks it."""

from typing import Any

from gemmtune.core import settings
from gemmtune.integrations.faults import given_up
from gemmtune.integrations.hooks import EXPERTS


def is_mxfp4(experts: Any) -> bool:
    """Whether the module is one that our quantiser has made."""
    return hasattr(experts, "run_dequantised")


def quantiser_for(config: Any, passed: Any, *, by_default: bool) -> Any:
    """Our quantiser for a gpt-oss that is to stay in MXFP4, or else `None`.

    `passed` is the `quantization_config` of `from_pretrained`. A model that gets our layer only
    `by_default` keeps transformers' quantiser where our kernels would not run.
    """
    text = config.get_text_config(decoder=True)
    stated = getattr(config, "quantization_config", None) or getattr(
        text, "quantization_config", None
    )
    keys = stated if isinstance(stated, dict) else getattr(stated, "__dict__", {})
    if text.model_type != "gpt_oss" or keys.get("quant_method") != "mxfp4":
        return None
    from transformers.quantizers import AutoHfQuantizer

    merged = AutoHfQuantizer.merge_quantization_configs(stated, passed)
    if merged.dequantize or (by_default and not _suits_default(config)):
        return None
    from gemmtune.integrations.transformers.mxfp4_modules import Mxfp4Quantiser

    if by_default:
        _warn_if_stock_would_dequantise()
    config.quantization_config, quantiser = merged, Mxfp4Quantiser(merged, pre_quantized=True)
    if hasattr(quantiser, "update_ep_plan"):  # later versions extend the model's plan instead
        quantiser.update_ep_plan(config)
    return quantiser


def _suits_default(config: Any) -> bool:
    import torch

    from gemmtune.runtime.devices import device_spec

    if EXPERTS in given_up or getattr(config, "distributed_config", None) is not None:
        return False
    if settings.preferred_family() is not None:
        return True
    return torch.cuda.is_available() and device_spec(torch.device("cuda", 0)).is_hopper


def _warn_if_stock_would_dequantise() -> None:
    """A program that has relied on that may go on to train the experts' weights."""
    import logging  # slow, and every `import gemmtune` comes through this module

    from transformers.utils import is_kernels_available

    if not is_kernels_available():
        logging.getLogger("gemmtune").warning(
            "gemmtune: the experts stay in MXFP4, where transformers would have dequantised them. "
            "To train their weights, load with Mxfp4Config(dequantize=True)"
        )
