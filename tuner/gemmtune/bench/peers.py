"""The peers that gemmtune is timed against. Each is compiled or imported on its first call."""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

# These are timed like peers, but do other work than gemmtune's call, or are gemmtune's own.
BOUNDS = ("bare", "fused", "bf16", "default")
_EXTERNAL = ("vllm", "triton_kernels", "sonic", "deepgemm")
PEERS = ("aten", "inductor", "quack", "compiled", *_EXTERNAL, *BOUNDS)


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


def variants_of(
    peer: str, build: Callable[[], dict[str, Callable[[], Any]]]
) -> dict[str, Callable[[], Any]]:
    """A peer's calls, each named `peer:variant`. If they cannot be built, one call says why."""
    try:
        return {f"{peer}:{variant}": call for variant, call in build().items()}
    except Exception as error:
        return {peer: functools.partial(_raise, error)}


def _raise(error: Exception) -> None:
    raise error
