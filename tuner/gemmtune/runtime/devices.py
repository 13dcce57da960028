"""The device under a call: its spec, what runs there by default, and loading kernels onto it."""

import contextlib
import ctypes
import functools
import logging
from collections.abc import Iterator

import torch

from gemmtune.core import settings
from gemmtune.core.target import Device
from gemmtune.kernels.cuda import driver, on_gpu
from gemmtune.kernels.registry import describe_device
from gemmtune.torch_compat import constant_under_dynamo

_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


@functools.cache
def device_spec(device: torch.device) -> Device:
    spec = describe_device(device)
    if spec.is_left_to_torch:
        _warn_of_stock_torch(spec.name)
    return spec


@functools.cache
def _warn_of_stock_torch(gpu: str) -> None:
    logging.getLogger("gemmtune").warning(
        "gemmtune: %s runs stock torch, since gemmtune's kernels need NVIDIA's Ampere or later", gpu
    )


@constant_under_dynamo
def left_to_torch(device: torch.device) -> bool:
    """Whether calls on this device go to stock torch. The first time that they do, it warns."""
    return device.type == "cuda" and device_spec(device).is_left_to_torch


def runs_triton(device: torch.device, family: str | None) -> bool:
    """Whether the work around a GEMM, such as routing, runs in our Triton kernels or in torch ops.

    Tuning verifies none of those kernels, so off Hopper they run only if Triton is asked for: by
    `family`, the call's own, or by `GEMMTUNE_KERNEL`.
    """
    if device.type not in ("cuda", "cpu"):
        return False
    spec = device_spec(device)
    if spec.is_hopper or spec.is_left_to_torch:
        return spec.is_hopper
    return (family or settings.preferred_family()) == "triton"


@contextlib.contextmanager
def loading_on(device: torch.device, needs_cublas: bool = False) -> Iterator[None]:
    """Make the device current, and allow set-up work even while a CUDA graph is being captured."""
    if device.type != "cuda":
        yield
        return
    with on_gpu(device.index):
        if torch.version.hip or not torch.cuda.is_current_stream_capturing():
            yield
            return
        # Loading a module and starting cuBLAS both allocate, which would end a strict capture.
        exchange = driver().cuThreadExchangeStreamCaptureMode
        mode = ctypes.c_int(_RELAXED)
        exchange(ctypes.byref(mode))
        try:
            if needs_cublas:
                torch.cuda.current_blas_handle()
            yield
        finally:
            exchange(ctypes.byref(mode))
