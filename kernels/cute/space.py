"""The configs of the CuTe kernel.

`band`, `mix`, `dynamic` and `streaming` are run-time arguments and cost no compile.
"""

import functools
import itertools
import math
from collections.abc import Iterator

from gemmtune.core.problem import Site
from gemmtune.core.results import Config
from gemmtune.kernels.cute.variant import SLAB, STREAM_B, STREAM_OUT, variant_for

TRIM = 16
LEAST_STAGES = 3

# tall, wide, block_k, ping-pong
_Tile = tuple[int, int, int, bool]

_LARGE: list[_Tile] = [
    *((128, wide, 64, False) for wide in (256, 224, 192, 128)),
    *((256, wide, 64, False) for wide in (208, 192, 160, 128)),
    *((128, wide, 64, True) for wide in (208, 192, 160, 128)),
    (192, 128, 64, True),
    (64, 256, 64, True),
]
# For few rows, which go on the wide axis.
_SMALL: list[_Tile] = [
    (tall, wide, block_k, tall == 64)
    for tall, block_k in ((64, 128), (64, 256), (128, 64), (128, 128), (256, 64))
    for wide in (16, 32, 64)
]


def _config(site: Site, tile: _Tile, swap_ab: bool, cluster: tuple[int, int] = (1, 1)) -> Config:
    tall, wide, block_k, pingpong = tile
    return {
        "block_m": wide if swap_ab else tall,
        "block_n": tall if swap_ab else wide,
        "block_k": block_k,
        "swap_ab": swap_ab,
        "pingpong": pingpong,
        "cluster_m": cluster[0],
        "cluster_n": cluster[1],
        "trim": TRIM if swap_ab and site.form == "ragged_m" else 0,
        "strip": math.gcd(wide, 32 if swap_ab or site.epilogue else 64),
        "band": 8,
        "mix": 1,
        "dynamic": False,
        "streaming": 0,
    }


def _fits(site: Site, config: Config) -> bool:
    v = variant_for(site, config)
    # An operand that is not K-major comes in whole lines of 64.
    whole = all(operand.k_major or operand.size % SLAB == 0 for operand in (v.a, v.b))
    return whole and v.stages >= LEAST_STAGES


def _binaries(site: Site) -> Iterator[Config]:
    rows_on_m = site.row_axis == "m"
    clusters = [(1, 1), (1, 2)] + ([] if site.form == "ragged_m" else [(2, 1)])
    for tile, cluster in itertools.product(_LARGE, clusters):
        yield _config(site, tile, False, cluster)
        if site.form == "ragged_m":
            yield _config(site, tile, True, cluster)
    if rows_on_m:
        yield from (_config(site, tile, True) for tile in _SMALL)


@functools.lru_cache(maxsize=256)
def space(site: Site) -> list[Config]:
    choices = {
        "band": (8, 16),
        "mix": (1, 2, 4) if site.form == "ragged_k" else (1,),
        "dynamic": (False, True),
        "streaming": (0, STREAM_B, STREAM_OUT, STREAM_B | STREAM_OUT),
    }
    options = [
        dict(zip(choices, each, strict=True)) for each in itertools.product(*choices.values())
    ]
    return [
        config | option
        for config in _binaries(site)
        if _fits(site, config)
        for option in options
        if option["band"] == 8 or int(config["block_m"]) > 64
    ]
