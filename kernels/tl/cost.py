"""A Triton config in the terms of the cost model."""

from gemmtune.core.problem import Site
from gemmtune.core.results import Config
from gemmtune.core.target import Device
from gemmtune.kernels.cost import Tiling
from gemmtune.kernels.tl.space import shared_bytes


def tiling(site: Site, config: Config, device: Device, tma: bool) -> Tiling:
    m, n, k = int(config["block_m"]), int(config["block_n"]), int(config["block_k"])
    threads = 32 * int(config["warps"])
    registers = min(m * n // threads + (50 if tma else 90), 255)
    resident = min(device.shared_bytes // shared_bytes(site, config), 65536 // registers // threads)
    resident = max(resident, 1)
    exposed = 0.4 if resident > 1 else 1.0
    return Tiling(
        m,
        n,
        k,
        int(config["stages"]),
        mma_width=m if config["swap_ab"] else n,
        exposed=exposed * (1.5 if config["tma_store"] else 3.0),
        gap_us=0.4 if config["flatten"] else 2.0,
        efficiency=(0.95 if tma else 0.8) * (1.0 if k >= 64 else 0.92),
        resident=resident,
        split_k=int(config["split_k"]),
        balanced=not config["persistent"] or config["order"] != 0,
    )
