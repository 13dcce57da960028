"""A CuTe config in the terms of the cost model."""

import functools

from gemmtune.core.problem import Site
from gemmtune.core.results import Config
from gemmtune.kernels.cost import Tiling
from gemmtune.kernels.cute.variant import STREAM_B, STREAM_OUT, Variant, variant_for


def tiling(site: Site, config: Config) -> Tiling:
    streaming = int(config["streaming"])
    return _compiled_part(variant_for(site, config))._replace(
        band=config["band"],
        balanced=config["dynamic"],
        mix=config["mix"],
        stream_b=bool(streaming & STREAM_B),
        stream_out=bool(streaming & STREAM_OUT),
        counter=config["dynamic"],
    )


@functools.lru_cache(maxsize=1024)
def _compiled_part(v: Variant) -> Tiling:
    return Tiling(
        v.block_m,
        v.block_n,
        v.block_k,
        v.stages,
        mma_width=v.wide.size,
        band=1,
        balanced=False,
        specialised=True,
        pingpong=v.pingpong,
        row_step=v.trim,
        k_step=16 if v.form == "ragged_k" else 0,
        cluster_m=v.cluster_m,
        cluster_n=v.cluster_n,
        gathers=v.gather,
    )
