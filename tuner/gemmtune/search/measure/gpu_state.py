"""Reading a GPU's state from NVML, and dropping the samples that throttling or others spoilt."""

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
# Power capping is how a GPU normally runs under load, and so is not among these.
SLOWDOWNS = ("hardware_slowdown", "hardware_thermal", "power_brake", "thermal")
MILD_CLOCK = 0.9  # of the highest: the driver's thermal steps begin at under 1%
OUTLIER = 2.0  # times the same call's fastest sample: more than any change of clocks explains

Samples = list[list[list[float]]]  # by candidate, then load, then round

# Older drivers know these queries only by names that CUDA 14 removes.
_FORMER_NAMES = {
    "GetCurrentClocksEventReasons": "GetCurrentClocksThrottleReasons",
    "GetTemperatureV": "GetTemperature",
}


@dataclass(frozen=True)
class Usage:
    """The processes on a GPU, ours included, and their use of it. Unknown values are empty."""

    pids: tuple[int, ...] = ()  # of the processes that compute, maybe in another namespace
    displays: int = 0  # processes that draw
    used_bytes: int | None = None  # only where it shows what processes hold
    percent: int = 0


def uuid_of(device: torch.device) -> str | None:
    """The UUID by which NVML knows a GPU or MIG instance. Its indices differ from CUDA's."""
    return f"GPU-{torch.cuda.get_device_properties(device).uuid}" if device.type == "cuda" else None


def conditions_of(uuid: str | None) -> Conditions:
    """The state now of this GPU, or of the one that holds a MIG instance, as far as NVML tells."""
    if uuid is None or (handles := _handles(uuid)) is None:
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
    """Read who is using the GPU with this UUID. A MIG instance leaves out the other instances."""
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
    """Look up NVML's handles for a UUID, or warn and return `None` if it has none."""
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


def slowdown(uuid: str) -> str | None:
    """The kind of throttling that spoils samples taken on this GPU now, if any."""
    conditions = conditions_of(uuid)
    kind = next((kind for kind in SLOWDOWNS if kind in conditions.throttling), None)
    if kind == "thermal" and conditions.sm_clock_mhz and (highest := highest_clock_mhz(uuid)):
        return kind if conditions.sm_clock_mhz < MILD_CLOCK * highest else None
    return kind


def undisturbed(samples_us: Samples) -> int:
    """Count the rounds in which no sample is an outlier."""
    return sum(excess <= OUTLIER for excess in _excesses(samples_us))


def joined(first: Samples, second: Samples) -> Samples:
    """Append the rounds of `second` to those of `first`."""
    return [
        [early + late for early, late in zip(ours, theirs, strict=True)]
        for ours, theirs in zip(first, second, strict=True)
    ]


def least_disturbed(samples_us: Samples, rounds: int) -> Samples:
    """Keep the least disturbed `rounds`. Rounds are kept whole, so that samples stay paired."""
    excesses = _excesses(samples_us)
    ranked = sorted(range(len(excesses)), key=lambda round_: max(excesses[round_], OUTLIER))
    kept = sorted(ranked[:rounds])
    return [[[series[round_] for round_ in kept] for series in by_load] for by_load in samples_us]


def _excesses(samples_us: Samples) -> list[float]:
    """For each round, the most that any call in it took, as a multiple of that call's least."""
    every = [series for by_load in samples_us for series in by_load]
    ratios = ([us / max(min(series), 1e-3) for us in series] for series in every)
    return [max(round_) for round_ in zip(*ratios, strict=True)]
