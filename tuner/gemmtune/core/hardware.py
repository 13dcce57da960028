"""How fast devices multiply and move bytes, and the times that follow from those rates.

Rates are listed for 16-bit operands. `relative_speed` scales them to another dtype.
"""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gemmtune.core.dtypes import E4M3
from gemmtune.core.problem import Load, Site, Task, flops, least_bytes
from gemmtune.core.target import H100, Device


class Peak(NamedTuple):
    """The flops that a device does, and the bytes that it moves, in one microsecond."""

    flops_per_us: float
    bytes_per_us: float

    def time_us(self, site: Site, load: Load, arch: int) -> float:
        """The roofline time of a GEMM, without its launch."""
        speed = self.flops_per_us * relative_speed(arch, site.dtype)
        return max(flops(site, load) / speed, least_bytes(site, load) / self.bytes_per_us)


class _Card(NamedTuple):
    published: Peak  # dense rates, from NVIDIA's data sheet
    reached: Peak | None = None  # the most that any kernel has been seen to do, or a little more


# By the name that the driver gives.
_CARDS = {
    H100.name: _Card(Peak(989e6, 3.35e6), reached=Peak(820e6, 3.15e6)),
    "NVIDIA H100 PCIe": _Card(Peak(756e6, 2.0e6)),
    "NVIDIA H100 NVL": _Card(Peak(835e6, 3.9e6)),
    "NVIDIA H200": _Card(Peak(989e6, 4.8e6)),
    "NVIDIA H200 NVL": _Card(Peak(835e6, 4.8e6)),
    "NVIDIA A100-SXM4-40GB": _Card(Peak(312e6, 1.555e6)),
    "NVIDIA A100-SXM4-80GB": _Card(Peak(312e6, 2.039e6)),
    "NVIDIA A100 80GB PCIe": _Card(Peak(312e6, 1.935e6)),
}

# What an ordinary kernel reaches on an H100, for estimates of which only the ratios matter.
_TYPICAL = Peak(650e6, 3e6)
TYPICAL_PER_SM = Peak(5e6, 2e4)
LAUNCH_US = 5.0
LEAST_LAUNCH_US = 3.0


def relative_speed(arch: int, dtype: str) -> float:
    """The tensor cores' top speed on this dtype, as a multiple of their speed on bfloat16.

    FP8 is twice as fast from Ada on, and is widened to 16 bits before. Nothing is faster on
    float32 than on bfloat16, so 1 bounds it.
    """
    return 2.0 if dtype == E4M3 and arch >= 89 else 1.0


def reached_peak(device: Device, dtype: str) -> Peak | None:
    """The rates that no kernel beats on this dtype, or `None` if the card has not been measured."""
    card = _CARDS.get(device.name)
    if card is None or card.reached is None:
        return None
    speed = card.reached.flops_per_us * relative_speed(device.arch, dtype)
    return card.reached._replace(flops_per_us=speed)


def rough_us(task: Task) -> float:
    """About how long one call of a task takes on an H100, to weigh tasks against each other."""
    return LAUNCH_US + _TYPICAL.time_us(task.problem.site, task.loads[0], H100.arch)


@dataclass(frozen=True)
class Work:
    """What one call does and how long it takes, as weighted means over its loads."""

    flops: float
    bytes: float
    time_us: float
    dtype: str

    @classmethod
    def of(cls, site: Site, times_us: dict[Load, float]) -> "Work":
        weights = [load.weight for load in times_us]
        return cls(
            statistics.fmean([flops(site, load) for load in times_us], weights),
            statistics.fmean([least_bytes(site, load) for load in times_us], weights),
            statistics.fmean(times_us.values(), weights),
            site.dtype,
        )


@dataclass(frozen=True)
class Roof:
    """A device's top 16-bit rates: `published` ones, or else the best that its winners reached."""

    flops_per_us: float
    bytes_per_us: float
    published: bool
    arch: int

    def floor_share(self, work: Work) -> float:
        """The least time that the work could take, as a share of the time that it took."""
        speed = self.flops_per_us * relative_speed(self.arch, work.dtype)
        return max(work.flops / speed, work.bytes / self.bytes_per_us) / work.time_us


def roof_of(device: Device, works: Sequence[Work]) -> Roof | None:
    """The roof from the device's data sheet or, for an unknown card, from these timings if any."""
    if card := _CARDS.get(device.name):
        return Roof(*card.published, published=True, arch=device.arch)
    if not works:
        return None
    return Roof(
        max(work.flops / work.time_us / relative_speed(device.arch, work.dtype) for work in works),
        max(work.bytes / work.time_us for work in works),
        published=False,
        arch=device.arch,
    )
