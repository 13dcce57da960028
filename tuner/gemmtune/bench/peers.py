"""The peers that gemmtune is timed against. Each is compiled or imported on its first call."""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

PEERS = ("aten", "inductor", "quack", "compiled", "bare")


def max_autotuned(function: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
    """A call of the function under Inductor's max-autotune, with static sizes."""
    mode = "max-autotune-no-cudagraphs"
    compiled = torch.compile(function, mode=mode, dynamic=False, fullgraph=True)
    return lambda: compiled(*arguments)


def quack_interface() -> ModuleType:
    try:
        return importlib.import_module("quack.gemm_interface")
    except ImportError as error:
        raise ImportError(f"QuACK does not import ({error}): install the `bench` extra") from None
