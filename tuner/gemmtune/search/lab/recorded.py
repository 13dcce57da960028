"""Today's kernels, restricted to the configs that a recording holds."""

from collections.abc import Hashable, Sequence

import numpy as np

from gemmtune.core.problem import Load, Site
from gemmtune.core.results import Candidate, Config
from gemmtune.core.target import Device
from gemmtune.kernels.contract import Kernel, Launch, Resources
from gemmtune.kernels.cost_model import Rates, Vector, predict_us, stacked
from gemmtune.kernels.defaults import default_of
from gemmtune.kernels.registry import all_kernels
from gemmtune.kernels.tiled import TiledKernel
from gemmtune.search.lab.recording import Recording


def carried_over(recording: Recording) -> Recording:
    """Restrict a recording to the configs that are still in today's spaces.

    Where a kernel has gained a setting, what was recorded stands for that setting's first value.
    """
    site, device, entries = recording.task.problem.site, recording.device, {}
    for kernel in all_kernels():
        then = [candidate for candidate in recording.entries if candidate.kernel == kernel.name]
        if not then or kernel.declines(site, device) or not (now := kernel.space(site, device)):
            continue
        shared = [name for name in now[0] if name in then[0].config]
        by_values = {tuple(map(c.config.get, shared)): recording.entries[c] for c in then[::-1]}
        for config in now:
            if entry := by_values.pop(tuple(map(config.get, shared)), None):
                entries[Candidate(kernel.name, config)] = entry
    return Recording(recording.task, device, recording.space, entries, recording.overheads)


class RecordedKernel(Kernel):
    """A kernel with only these configs, ranked with these rates. It cannot run."""

    def __init__(self, real: Kernel, configs: list[Config], rates: Rates) -> None:
        self.name, self.slow_to_start = real.name, real.slow_to_start
        self.real, self.configs, self.rates = real, configs, rates

    def versions(self) -> dict[str, str]:
        return {}

    def declines(self, site: Site, device: Device) -> str | None:
        return None

    def space(self, site: Site, device: Device) -> list[Config]:
        return self.configs

    def costs_us(
        self, site: Site, loads: Sequence[Load], configs: Sequence[Config], device: Device
    ) -> Vector:
        if not isinstance(self.real, TiledKernel):
            return self.real.costs_us(site, loads, configs, device)
        tilings = stacked([self.real.tiling(site, config, device) for config in configs])
        return np.array([predict_us(site, load, tilings, device, self.rates) for load in loads])

    def default(self, site: Site, rows: int, device: Device) -> Config:
        return default_of((self,), site, rows, device, pretuned=False).config

    def binary_key(self, site: Site, config: Config, device: Device) -> Hashable:
        return self.real.binary_key(site, config, device)

    def compile(self, site: Site, config: Config, device: Device) -> Resources:
        raise TypeError("a recorded kernel is never compiled")

    def load(self, site: Site, config: Config, device: Device) -> Launch:
        raise TypeError("a recorded kernel is never run")


def recorded_kernels(recording: Recording, rates: Rates) -> list[RecordedKernel]:
    """Restrict each kernel to its configs in a recording that has been through `carried_over`."""
    spaces = {k: [c.config for c in recording.entries if c.kernel == k.name] for k in all_kernels()}
    return [RecordedKernel(kernel, configs, rates) for kernel, configs in spaces.items() if configs]
