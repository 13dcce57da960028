"""The floor: the least time that a case could take, at rates measured on this device."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass

import torch

from gemmtune.search.measure.timing import time_interleaved

ROUNDS = 15


@dataclass(frozen=True)
class MeasuredRates:
    """The arithmetic and memory rates that a device was seen to reach."""

    flops_per_us: float
    bytes_per_us: float

    def floor_us(self, flops: int, least_bytes: int) -> float:
        return max(flops / self.flops_per_us, least_bytes / self.bytes_per_us)


def measure_rates(device: torch.device) -> MeasuredRates:
    """Measure a large library GEMM, and an elementwise kernel on far more memory than L2 holds."""
    size, elements = (4096, 1 << 29) if device.type == "cuda" else (128, 1 << 20)
    a = torch.randn(2 * size, size, dtype=torch.bfloat16, device=device)
    b = torch.randn(size, size, dtype=torch.bfloat16, device=device) / size**0.5
    source = torch.randn(elements, dtype=torch.bfloat16, device=device)
    sink = torch.empty_like(source)

    def median_us(call: Callable[[], object]) -> float:
        return statistics.median(time_interleaved([call], ROUNDS, device)[0])

    return MeasuredRates(
        4 * size**3 / median_us(lambda: a @ b.T),
        2 * source.nbytes / median_us(lambda: torch.neg(source, out=sink)),
    )
