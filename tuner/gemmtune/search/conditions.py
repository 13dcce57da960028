"""A GPU's clocks, temperature, power and throttling, read through NVML."""

import functools
from collections.abc import Callable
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


def read_conditions(device: torch.device) -> Conditions:
    """The device's state now. Whatever NVML cannot tell is left out."""
    if device.type != "cuda":
        return Conditions()
    # NVML's indices ignore CUDA_VISIBLE_DEVICES.
    return conditions_of(f"GPU-{torch.cuda.get_device_properties(device).uuid}")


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


@functools.cache
def _handle(uuid: str) -> Any:
    _ask(pynvml.nvmlInit)
    return _ask(pynvml.nvmlDeviceGetHandleByUUID, uuid)


def _ask(query: Callable[..., Any], *args: Any) -> Any:
    try:
        return query(*args)
    except pynvml.NVMLError:
        return None
