"""A GPU's clocks, temperature, power, throttling and users. NVML is only ever read."""

import contextlib
import functools
import logging
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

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

# Older drivers know these queries only by names that CUDA 14 removes.
_FORMER_NAMES = {
    "GetCurrentClocksEventReasons": "GetCurrentClocksThrottleReasons",
    "GetTemperatureV": "GetTemperature",
}


@dataclass(frozen=True)
class Usage:
    """A GPU's users, ourselves included. What NVML cannot tell reads as nothing."""

    pids: tuple[int, ...] = ()  # of the processes that compute, maybe in another namespace
    displays: int = 0  # processes that draw
    used_bytes: int | None = None  # only where it shows what processes hold
    percent: int = 0


def uuid_of(device: torch.device) -> str | None:
    """What names a GPU, or a MIG instance, to NVML, whose indices ignore CUDA_VISIBLE_DEVICES."""
    return f"GPU-{torch.cuda.get_device_properties(device).uuid}" if device.type == "cuda" else None


def read_conditions(device: torch.device) -> Conditions:
    """The device's state now. Whatever NVML cannot tell is left out."""
    uuid = uuid_of(device)
    return conditions_of(uuid) if uuid else Conditions()


def conditions_of(uuid: str) -> Conditions:
    """The state of the GPU with this UUID or, for a MIG instance, of the GPU that holds it."""
    if (handles := _handles(uuid)) is None:
        return Conditions()
    gpu = handles.card
    milliwatts = _ask("GetPowerUsage", gpu)
    reasons = _ask("GetCurrentClocksEventReasons", gpu) or 0
    return Conditions(
        sm_clock_mhz=_ask("GetClockInfo", gpu, pynvml.NVML_CLOCK_SM),
        memory_clock_mhz=_ask("GetClockInfo", gpu, pynvml.NVML_CLOCK_MEM),
        temperature_c=_ask("GetTemperatureV", gpu, pynvml.NVML_TEMPERATURE_GPU),
        power_w=None if milliwatts is None else milliwatts / 1000,
        throttling=tuple(name for bit, name in THROTTLE_BITS.items() if reasons & bit),
    )


def highest_clock_mhz(uuid: str) -> int | None:
    handles = _handles(uuid)
    return None if handles is None else _ask("GetMaxClockInfo", handles.card, pynvml.NVML_CLOCK_SM)


def usage_of(uuid: str) -> Usage:
    """The users of the GPU with this UUID. A MIG instance's leave out those of other instances."""
    if (handles := _handles(uuid)) is None:
        return Usage()
    gpu = handles.instance
    computing = _ask("GetComputeRunningProcesses", gpu) or []
    drawing = _ask("GetGraphicsRunningProcesses", gpu) or []
    # The first version counts what the driver reserves as used.
    memory = None if handles.coherent else _ask("GetMemoryInfo", gpu, pynvml.nvmlMemory_v2)
    rates = _ask("GetUtilizationRates", gpu)
    return Usage(
        tuple(process.pid for process in computing),
        len(drawing),
        memory.used if memory else None,
        rates.gpu if rates else 0,
    )


class _Handles(NamedTuple):
    """NVML's handles of a CUDA device, which differ only for a MIG instance."""

    instance: Any
    card: Any
    coherent: bool  # Linux keeps its page cache in this GPU's memory, as on GH200 and GB200


@functools.cache
def _handles(uuid: str) -> _Handles | None:
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
    instance = card = _ask("GetHandleByUUID", uuid)
    if instance is None:  # CUDA gives a MIG instance's UUID as it does a GPU's
        instance = _ask("GetHandleByUUID", uuid.replace("GPU-", "MIG-"))
    if instance is None:
        logging.getLogger("gemmtune").warning(
            "gemmtune: NVML does not show %s, so its throttling and other users go unseen", uuid
        )
        return None
    if card is None or uuid.startswith("MIG-"):
        card = _ask("GetDeviceHandleFromMigDeviceHandle", instance) or instance
    node = _ask("GetNumaNodeId", card)  # older drivers lack this, so the name counts too
    named = re.search(r"\bG[HB]\d", str(_ask("GetName", card))) is not None
    return _Handles(instance, card, named or (node is not None and node >= 0))


def _ask(query: str, *args: Any) -> Any:
    """The answer of `nvmlDevice<query>`, or `None` if this NVML or this device has none."""
    for name in filter(None, (query, _FORMER_NAMES.get(query))):
        if function := getattr(pynvml, f"nvmlDevice{name}", None):
            with contextlib.suppress(pynvml.NVMLError):
                return function(*args)
    return None
