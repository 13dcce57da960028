"""Lets `torch.compile` find the backend by name where no entry point is installed.

That is so for a source tree on `PYTHONPATH`. Importing gemmtune gives Dynamo the same entry point:
at once if its registry is loaded, and otherwise when it is. No part of torch is imported here.
"""

import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_REGISTRY = "torch._dynamo.backends.registry"


def _add_to(registry: ModuleType) -> None:
    from importlib.metadata import EntryPoint  # slow, but the registry has imported it

    entry = EntryPoint("gemmtune", "gemmtune.compile.backend:backend", "torch_dynamo_backends")
    getattr(registry, "_BACKENDS", {}).setdefault(entry.name, entry)


class _Hook:
    """Finds nothing itself, and stands in for the registry's loader until that has run."""

    def __init__(self) -> None:
        self._searching = False
        self._loader: Any = None

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != _REGISTRY or self._searching:
            return None
        self._searching = True  # Python holds its import lock around a finder
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            self._loader, spec.loader = spec.loader, self  # type: ignore[assignment]
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _add_to(module)


def register() -> None:
    if _REGISTRY in sys.modules:
        _add_to(sys.modules[_REGISTRY])
    else:
        sys.meta_path.insert(0, _Hook())
