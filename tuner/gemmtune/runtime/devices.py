"""The device under a call: its model, and loading kernels onto it."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator

import torch

from gemmtune.core.target import Device
from gemmtune.kernels.cuda import driver, on_gpu
from gemmtune.kernels.registry import describe_device

_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


@functools.cache
def model_of(device: torch.device) -> Device:
    return describe_device(device)


@contextlib.contextmanager
def loading_on(device: torch.device, needs_cublas: bool = False) -> Iterator[None]:
    """Make the device current, and allow set-up work even while a CUDA graph is being captured."""
    if device.type != "cuda":
        yield
        return
    with on_gpu(device.index):
        if not torch.cuda.is_current_stream_capturing():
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
