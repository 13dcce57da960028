"""A GPU's clocks, temperature, power, throttling and users. NVML is only ever read."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pynvml
import torch

from gemmtune.core.results import Conditions

# The bits of NVML's clock event reasons that slow a busy GPU.
THROTTLE_BITS = {
    0x04: "power_cap",
    0x08: "hardware_slowdown",
    0x10: "sync_boost",
    0x20: "thermal",
    0x40: "hardware_thermal",
    0x80: "power_brake",
}


@dataclass(frozen=True)
class Usage:
    """A GPU's users, ourselves included. What NVML cannot tell reads as nothing."""

    pids: tuple[int, ...] = ()  # of the processes that compute, maybe in another namespace
    displays: int = 0  # processes that draw
    used_bytes: int = 0
    percent: int = 0


def uuid_of(device: torch.device) -> str | None:
    """NVML's name for a GPU. Its indices ignore CUDA_VISIBLE_DEVICES."""
    return f"GPU-{torch.cuda.get_device_properties(device).uuid}" if device.type == "cuda" else None


def read_conditions(device: torch.device) -> Conditions:
    """The device's state now. Whatever NVML cannot tell is left out."""
    uuid = uuid_of(device)
    return conditions_of(uuid) if uuid else Conditions()


def conditions_of(uuid: str) -> Conditions:
    """The state of the GPU that NVML knows by this UUID."""
    gpu = _handle(uuid)
    if gpu is None:
        return Conditions()
    milliwatts = _ask(pynvml.nvmlDeviceGetPowerUsage, gpu)
    reasons = _ask(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons, gpu) or 0
    return Conditions(
        sm_clock_mhz=_ask(pynvml.nvmlDeviceGetClockInfo, gpu, pynvml.NVML_CLOCK_SM),
        memory_clock_mhz=_ask(pynvml.nvmlDeviceGetClockInfo, gpu, pynvml.NVML_CLOCK_MEM),
        temperature_c=_ask(pynvml.nvmlDeviceGetTemperature, gpu, pynvml.NVML_TEMPERATURE_GPU),
        power_w=None if milliwatts is None else milliwatts / 1000,
        throttling=tuple(name for bit, name in THROTTLE_BITS.items() if reasons & bit),
    )


def highest_clock_mhz(uuid: str) -> int | None:
    gpu = _handle(uuid)
    return (
        None if gpu is None else _ask(pynvml.nvmlDeviceGetMaxClockInfo, gpu, pynvml.NVML_CLOCK_SM)
    )


def usage_of(uuid: str) -> Usage:
    gpu = _handle(uuid)
    if gpu is None:
        return Usage()
    computing = _ask(pynvml.nvmlDeviceGetComputeRunningProcesses, gpu) or []
    drawing = _ask(pynvml.nvmlDeviceGetGraphicsRunningProcesses, gpu) or []
    # The first version counts what the driver reserves as used.
    memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, gpu, pynvml.nvmlMemory_v2)
    rates = _ask(pynvml.nvmlDeviceGetUtilizationRates, gpu)
    return Usage(
        tuple(process.pid for process in computing),
        len(drawing),
        memory.used if memory else 0,
        rates.gpu if rates else 0,
    )


@functools.cache
def _handle(uuid: str) -> Any:
    _ask(pynvml.nvmlInit)
    return _ask(pynvml.nvmlDeviceGetHandleByUUID, uuid)


def _ask(query: Callable[..., Any], *args: Any) -> Any:
    try:
        return query(*args)
    except pynvml.NVMLError:
        return None
