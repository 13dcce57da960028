"""A CuTe config in the terms of the cost model."""

from gemmtune.core.problem import Site
from gemmtune.core.results import Config
from gemmtune.kernels.cost import Tiling
from gemmtune.kernels.cute.variant import variant_for


def tiling(site: Site, config: Config) -> Tiling:
    v = variant_for(site, config)
    return Tiling(
        v.block_m,
        v.block_n,
        v.block_k,
        v.stages,
        mma_width=v.wide.size,
        exposed=0.1 if v.pingpong else 1.0,
        gap_us=0.1,
        row_step=v.trim,
        k_step=16 if site.form == "ragged_k" else 0,
        cluster_m=v.cluster_m,
        cluster_n=v.cluster_n,
        balanced=bool(config["dynamic"]),
    )
