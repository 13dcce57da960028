"""A Triton config in the terms of the cost model."""

from gemmtune.core.problem import Site
from gemmtune.core.results import Config
from gemmtune.core.target import Device
from gemmtune.kernels.cost_model import Tiling
from gemmtune.kernels.tl.space import can_store_by_tma, shared_bytes


def tiling(site: Site, config: Config, device: Device, tma: bool) -> Tiling:
    m, n, k = int(config["block_m"]), int(config["block_n"]), int(config["block_k"])
    threads = 32 * int(config["warps"])
    registers = min(m * n // threads + (50 if tma else 90), 255)
    by_memory = device.shared_bytes // shared_bytes(site, config, device)
    resident = min(by_memory, 65536 // registers // threads)
    return Tiling(
        m,
        n,
        k,
        int(config["stages"]),
        mma_width=m if config["swap_ab"] else n,
        band=config["band"],
        balanced=not config["persistent"],
        prefetches=config["flatten"],
        tma_load=tma,
        tma_store=config["tma_store"],
        spills=_spills(site, config, m * n // threads, tma),
        resident=max(resident, 1),
        split_k=config["split_k"],
        sorts=config["order"] != 0,
        gathers=config.get("gather", False),
    )


def _spills(site: Site, config: Config, accumulators: int, tma: bool) -> bool:
    """A heavy epilogue or masked stores spill beside the largest accumulators."""
    graph = site.epilogue
    if not site.aligned and max(int(config["block_m"]), int(config["block_n"])) > 128:
        return True  # every element has an address of its own
    if graph is None:
        return accumulators >= 128 and not (site.aligned and can_store_by_tma(site))
    light = len(graph.captures) + len(graph.outputs) <= 2
    return accumulators >= 128 and not (light and tma and config["tma_store"])
