"""A CuTe config in the terms of the cost model."""

import functools
import math

from gemmtune.core.problem import Site
from gemmtune.core.results import Config
from gemmtune.kernels.cost_model import Tiling
from gemmtune.kernels.cute.variant import (
    LINE_BYTES,
    MAX_AHEAD,
    STREAM_B,
    STREAM_OUT,
    Variant,
    variant_for,
)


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
    row_bytes = max(map(v.row_bytes, v.stored + v.staged), default=LINE_BYTES)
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
        crowding=max(v.slabs * v.slab_registers / 64 - 2, 0) * len(v.staged),
        shallow=bool(v.staged) and v.ahead < MAX_AHEAD,
        shortness=math.log2(LINE_BYTES / row_bytes),
        row_step=v.trim,
        k_step=16 if v.form == "ragged_k" else 0,
        cluster_m=v.cluster_m,
        cluster_n=v.cluster_n,
        gathers=v.gather,
    )
