"""Autotuned GEMMs and grouped GEMMs for PyTorch."""

import importlib
from typing import TYPE_CHECKING, Any

from gemmtune.integrations import dynamo as _named
from gemmtune.integrations import transformers

if TYPE_CHECKING:
    from gemmtune.kernels.epilogue.functions import (
        mx_scale,
        nvfp4_scale,
        pack_fp4,
        per_group,
        to_blocked,
    )
    from gemmtune.runtime.moe.ops import grouped_moe, moe
    from gemmtune.runtime.ops import explain, grouped_mm, mm
    from gemmtune.runtime.user.autotune import autotune
    from gemmtune.runtime.winners import refresh

__all__ = [
    "autotune",
    "explain",
    "grouped_mm",
    "grouped_moe",
    "mm",
    "moe",
    "mx_scale",
    "nvfp4_scale",
    "pack_fp4",
    "per_group",
    "refresh",
    "to_blocked",
]

# The command imports this package too, and must not wait for torch.
_HOMES = {"grouped_mm": "runtime.ops", "mm": "runtime.ops", "refresh": "runtime.winners"}
_HOMES["autotune"] = "runtime.user.autotune"
_HOMES["explain"] = "runtime.ops"
_HOMES |= dict.fromkeys(("grouped_moe", "moe"), "runtime.moe.ops")
_HOMES |= dict.fromkeys(
    ("mx_scale", "nvfp4_scale", "pack_fp4", "per_group", "to_blocked"), "kernels.epilogue.functions"
)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'gemmtune' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"gemmtune.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


transformers.register()
_named.register()
