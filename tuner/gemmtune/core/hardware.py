"""The least time that a GEMM could take on a device, and how near a timing comes to it."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from gemmtune.core.problem import Load, Site, Task, flops, least_bytes
from gemmtune.core.target import Device

# From NVIDIA's data sheets, by the driver's name: dense 16-bit TFLOP/s, and TB/s of memory.
_DATA_SHEETS = {
    "NVIDIA H100 80GB HBM3": (989, 3.35),
    "NVIDIA H100 PCIe": (756, 2.0),
    "NVIDIA H100 NVL": (835, 3.9),
    "NVIDIA H200": (989, 4.8),
    "NVIDIA H200 NVL": (835, 4.8),
    "NVIDIA A100-SXM4-40GB": (312, 1.555),
    "NVIDIA A100-SXM4-80GB": (312, 2.039),
    "NVIDIA A100 80GB PCIe": (312, 1.935),
}


@dataclass(frozen=True)
class Work:
    """What one call does and how long it takes, as weighted means over its loads."""

    flops: float
    bytes: float
    time_us: float

    @classmethod
    def of(cls, site: Site, times_us: dict[Load, float]) -> "Work":
        weights = [load.weight for load in times_us]
        return cls(
            statistics.fmean([flops(site, load) for load in times_us], weights),
            statistics.fmean([least_bytes(site, load) for load in times_us], weights),
            statistics.fmean(times_us.values(), weights),
        )


@dataclass(frozen=True)
class Roof:
    """A device's top rates. If they are not `published`, they are the best that were reached."""

    flops_per_us: float
    bytes_per_us: float
    published: bool

    def floor_share(self, work: Work) -> float:
        return max(work.flops / self.flops_per_us, work.bytes / self.bytes_per_us) / work.time_us


def roof_of(device: Device, works: Sequence[Work]) -> Roof | None:
    if sheet := _DATA_SHEETS.get(device.name):
        return Roof(sheet[0] * 1e6, sheet[1] * 1e6, published=True)
    if not works:
        return None
    return Roof(
        max(work.flops / work.time_us for work in works),
        max(work.bytes / work.time_us for work in works),
        published=False,
    )


# A task's weight in its model's step. The daemon imports this, so it needs no torch.

LAUNCH_US = 5.0
FLOPS_PER_US = 6.5e8
BYTES_PER_US = 3e6


def rough_us(task: Task) -> float:
    """About how long a call takes. Only the ratios matter, which differ little among GPUs."""
    site, load = task.problem.site, task.loads[0]
    return LAUNCH_US + max(flops(site, load) / FLOPS_PER_US, least_bytes(site, load) / BYTES_PER_US)
