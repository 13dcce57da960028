"""The base class of the kernels that the cost model ranks."""

import abc
from collections.abc import Sequence

import numpy as np

from gemmtune.core.problem import Load, Site
from gemmtune.core.results import Config
from gemmtune.core.target import Device
from gemmtune.kernels.contract import Forecast, Kernel
from gemmtune.kernels.cost_model import Tiling, Vector, crowded_us, predict_us, stacked
from gemmtune.kernels.crowding import surcharge
from gemmtune.kernels.defaults import default_of


class TiledKernel(Kernel):
    """A kernel whose predicted times and default configs come from the cost model."""

    @abc.abstractmethod
    def tiling(self, site: Site, config: Config, device: Device) -> Tiling:
        """A config in the terms of the cost model."""

    def costs_us(
        self, site: Site, loads: Sequence[Load], configs: Sequence[Config], device: Device
    ) -> Vector:
        tilings = stacked([self.tiling(site, config, device) for config in configs])
        return np.array([predict_us(site, load, tilings, device) for load in loads])

    def forecast(
        self, site: Site, loads: Sequence[Load], configs: Sequence[Config], device: Device
    ) -> Forecast:
        if not device.is_hopper:
            return super().forecast(site, loads, configs, device)
        tilings = stacked([self.tiling(site, config, device) for config in configs])
        costs_us = [predict_us(site, load, tilings, device) for load in loads]
        surcharges = [
            surcharge(site, load, crowded_us(site, load, tilings, device, alone_us) / alone_us)
            for load, alone_us in zip(loads, costs_us, strict=True)
        ]
        return Forecast(np.array(costs_us), np.array(surcharges))

    def default(self, site: Site, rows: int, device: Device) -> Config:
        return default_of((self,), site, rows, device).config


def why_no_tma(site: Site) -> str | None:
    """Why TMA cannot load the site's operands, or `None` if it can."""
    if not site.aligned:
        return "TMA needs pointers and strides that are multiples of 16 bytes"
    if site.ragged and site.row_axis in (site.a_major, site.b_major):
        return "TMA cannot start a group in the middle of the axis that has stride 1"
    return None
