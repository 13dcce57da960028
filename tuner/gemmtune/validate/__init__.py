"""Validation of compiled, distributed workloads against a reference in one process.

Each name is imported when it is first used.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gemmtune.validate.cp.balancer import PerDocumentBalancer
    from gemmtune.validate.cp.checks import CpReport, validate_cp
    from gemmtune.validate.moe.checks import MoeReport, validate_moe
    from gemmtune.validate.report import Check, Report
    from gemmtune.validate.specs import CpSpec, MoeSpec
    from gemmtune.workloads.sharding import Operand, check_sharding

__all__ = [
    "Check",
    "CpReport",
    "CpSpec",
    "MoeReport",
    "MoeSpec",
    "Operand",
    "PerDocumentBalancer",
    "Report",
    "check_sharding",
    "validate_cp",
    "validate_moe",
]

_MODULES = {
    "check_sharding": "..workloads.sharding",
    "Operand": "..workloads.sharding",
    "Check": ".report",
    "CpReport": ".cp.checks",
    "CpSpec": ".specs",
    "MoeReport": ".moe.checks",
    "MoeSpec": ".specs",
    "PerDocumentBalancer": ".cp.balancer",
    "Report": ".report",
    "validate_cp": ".cp.checks",
    "validate_moe": ".moe.checks",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name], __name__), name)
