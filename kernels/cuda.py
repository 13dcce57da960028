"""The CUDA driver's library, its errors, and the calling thread's context.

Kernels run in whatever context is current, a green one included, and nothing here replaces it. A
thread that has made no CUDA call has none. It is given its device's primary context and keeps it,
as it would after any of torch's own ops.
"""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_void_p

import torch

from gemmtune.core.errors import LaunchError


@functools.cache
def driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def check(status: int, doing: str) -> None:
    """Raise `LaunchError` unless a driver call succeeded."""
    if status:
        text = c_char_p()
        driver().cuGetErrorString(status, byref(text))
        raise LaunchError(f"CUDA error {status} while {doing}: {(text.value or b'').decode()}")


def device_handle(gpu: int) -> c_int:
    """The `CUdevice` of torch's GPU with this index."""
    device = c_int()
    check(driver().cuDeviceGet(byref(device), gpu), "finding the device")
    return device


@functools.cache
def primary_context(gpu: int) -> int | None:
    """The context that torch uses on this GPU unless it is told otherwise."""
    context = c_void_p()
    status = driver().cuDevicePrimaryCtxRetain(byref(context), device_handle(gpu))
    check(status, "getting the primary context")
    return context.value


def current_context() -> int | None:
    """The calling thread's context, if it has one."""
    context = c_void_p()
    driver().cuCtxGetCurrent(byref(context))  # it fails only while no context can exist
    return context.value


def bind_if_unbound(gpu: int) -> bool:
    """Give a thread with no context the GPU's primary one. Returns whether it had none.

    Our launchers call this only once the driver has refused a call, so a warm thread pays nothing.
    """
    if current_context() is not None:
        return False
    check(driver().cuCtxSetCurrent(c_void_p(primary_context(gpu))), "binding a context")
    return True


@contextlib.contextmanager
def on_gpu(gpu: int) -> Iterator[None]:
    """Like `torch.cuda.device`, but restore the caller's own context, and not the primary one."""
    before = None if torch.version.hip else current_context()
    try:
        with torch.cuda.device(gpu):
            yield
    finally:
        if before is not None and current_context() != before:
            check(driver().cuCtxSetCurrent(c_void_p(before)), "restoring the caller's context")
