"""The base class of the kernels that the cost model ranks."""

import abc
from collections.abc import Sequence

import numpy as np

from gemmtune.core.problem import Load, Site
from gemmtune.core.results import Config
from gemmtune.core.target import Device
from gemmtune.kernels.contract import Kernel
from gemmtune.kernels.cost_model import Tiling, Vector, predict_us, stacked
from gemmtune.kernels.defaults import default_of


class TiledKernel(Kernel):
    """A kernel whose predicted times and default configs come from the cost model."""

    @abc.abstractmethod
    def tiling(self, site: Site, config: Config, device: Device) -> Tiling:
        """A config in the terms of the cost model."""

    def cost_us(self, site: Site, load: Load, config: Config, device: Device) -> float:
        return float(self.costs_us(site, [load], [config], device)[0, 0])

    def costs_us(
        self, site: Site, loads: Sequence[Load], configs: Sequence[Config], device: Device
    ) -> Vector:
        tilings = stacked([self.tiling(site, config, device) for config in configs])
        return np.array([predict_us(site, load, tilings, device) for load in loads])

    def default(self, site: Site, rows: int, device: Device) -> Config:
        return default_of((self,), site, rows, device).config
