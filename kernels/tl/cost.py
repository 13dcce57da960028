"""Predicts a config's time, well enough to rank."""

from gemmtune.core.problem import Load, Site
from gemmtune.core.results import Config
from gemmtune.core.target import Device


def cost_us(site: Site, load: Load, config: Config, device: Device, tma: bool) -> float:
    m, n, k = site.sizes(load.live_rows)
    bm, bn = int(config["block_m"]), int(config["block_n"])
    rows = sum(-(-s // bm) for s in load.sizes) if site.form == "ragged_m" else -(-m // bm)
    return rows * -(-n // bn) * k * (bm + bn) * 2 / 5e6 + 3
