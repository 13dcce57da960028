"""The configs of the CuTe kernel.

`band`, `mix`, `dynamic` and `streaming` are run-time arguments and cost no compile.
"""

import functools
import itertools
import math
from collections.abc import Iterator

from gemmtune.core.dtypes import E4M3, ITEM_BYTES
from gemmtune.core.epilogue import FINE
from gemmtune.core.problem import Site
from gemmtune.core.results import Config
from gemmtune.kernels.cute.scales import promotes
from gemmtune.kernels.cute.tma_tensors import MAX_MAPS, staged_planes, stored_planes
from gemmtune.kernels.cute.variant import (
    LEAST_STAGES,
    SLAB,
    STREAM_B,
    STREAM_OUT,
    Variant,
    outline_of,
    passes_for,
    variant_for,
)
from gemmtune.kernels.epilogue.split import Passes

TRIM = 16
MOST_HELD = 200  # of a consumer's 232 registers

# tall, wide, block_k in 16-bit elements, ping-pong
_Tile = tuple[int, int, int, bool]

_LARGE: list[_Tile] = [
    *((128, wide, 64, False) for wide in (256, 224, 192, 128)),
    *((256, wide, 64, False) for wide in (208, 192, 160, 128)),
    *((128, wide, 64, True) for wide in (208, 192, 160, 128)),
    (192, 128, 64, True),
    (64, 256, 64, True),
]
# A period's sums take registers beside the totals, and so do the scales of swapped rows.
_LARGE_FP8: list[_Tile] = [
    *((128, wide, 64, False) for wide in (256, 192, 128)),
    *((256, wide, 64, False) for wide in (128, 112)),
    (128, 128, 64, True),
    (64, 256, 64, True),
]
# For few rows, which go on the wide axis.
_SMALL: list[_Tile] = [
    (tall, wide, block_k, tall == 64)
    for tall, block_k in ((64, 128), (64, 256), (128, 64), (128, 128), (256, 64))
    for wide in (16, 32, 64)
]
# Packed weights are tall, and decoding them is work for both warpgroups. No tile has under 32
# rows, since a group with more rows than its tile is decoded again. Clusters gain them nothing.
_PACKED: list[_Tile] = [
    *((256, wide, 64, False) for wide in (160, 128)),
    *((128, wide, 64, False) for wide in (256, 192, 128)),
    *((tall, wide, 128, False) for tall in (128, 256) for wide in (32, 64, 96)),
    *((tall, 32, 256, False) for tall in (128, 256)),
]
_CLUSTERS = (1, 1), (1, 2), (2, 1)


def _strip(site: Site, wide: int, swap_ab: bool) -> int:
    """The widest strip that keeps the epilogue's buffers small, leaving room for the stages."""
    graph = site.graph
    planes = [plane.bits for plane in stored_planes(graph) + staged_planes(graph)] or [16]
    strip = math.gcd(wide if swap_ab else graph.width(wide), 1024 // max(planes), 128)
    # Unswapped, a strip is part of a row, and whole lines of 128 bytes are worth more room.
    most_bits = 512 if swap_ab else 2048 if wide == 128 else 1024
    while strip > 16 and strip * sum(planes) > most_bits:
        strip //= 2
    return max(strip, 32) if 4 in planes else strip


def _config(site: Site, tile: _Tile, swap_ab: bool, cluster: tuple[int, int] = (1, 1)) -> Config:
    """A tile's config, with the first choice of each run-time setting."""
    tall, wide, block_k, pingpong = tile
    trim = TRIM // 2 if site.packed and wide <= 32 else TRIM  # each width is a mainloop to compile
    return {
        "block_m": wide if swap_ab else tall,
        "block_n": tall if swap_ab else wide,
        "block_k": block_k * 2 // ITEM_BYTES[site.dtype],
        "swap_ab": swap_ab,
        "pingpong": pingpong,
        "cluster_m": cluster[0],
        "cluster_n": cluster[1],
        "trim": trim if swap_ab and site.form == "ragged_m" else 0,
        "strip": _strip(site, wide, swap_ab),
        "band": 8,
        "mix": 1,
        "dynamic": False,
        "streaming": 0,
    }


def _loads_fit(v: Variant) -> bool:
    """Whether TMA can load the variant's operands."""
    # An operand that is not K-major comes in whole lines of 64.
    if any(not side.k_major and (side.piece or side.size) % SLAB for side in (v.a, v.b)):
        return False
    return not v.graph.gate or (v.slabs % 2 == 0 if v.swap_ab else v.columns % 16 == 0)


def _promotion_fits(v: Variant) -> bool:
    """Whether the registers hold the totals, a period's sums and the scales of swapped rows."""
    if v.scales is None:
        return True
    row_scales = v.mma_width // 4 if v.swap_ab and v.scales.a else 0
    return v.accumulators + v.mma_width // 2 + row_scales <= MOST_HELD


def _stores_fit(v: Variant) -> bool:
    """Whether TMA can move every plane, and a warp holds a block of every small output."""
    planes, (rows, columns) = v.stored + v.staged, v.reach
    return (
        v.span % v.strip == 0
        and v.maps <= MAX_MAPS
        and all(16 <= v.row_bytes(plane) <= 128 for plane in planes)
        and not (v.swap_ab and any(plane.bits == 4 for plane in planes))
        and all(out.grain[0] <= rows and out.grain[1] <= columns for out in v.graph.outputs)
    )


def _stores_the_product(passes: Passes) -> bool:
    """Whether the first pass stores the product, or partial results as large as it.

    The Triton kernels and the library do that equally well.
    """
    first = passes.steps[0]
    return passes.rereads or any(first.graph.outputs[f.output].grain == FINE for f in first.folds)


def _fits(site: Site, config: Config) -> bool:
    """Whether the config's loads, stores and stages all fit."""
    outline = outline_of(site, config)
    if not _loads_fit(outline) or not _promotion_fits(outline):
        return False
    if site.b_pair == "k" and (site.k or 0) % (2 * outline.block_k):
        return False
    if not site.graph.plain and _stores_the_product(passes_for(site, config)):
        return False
    v = variant_for(site, config)
    return _stores_fit(v) and v.stages >= LEAST_STAGES


def _can_gather(site: Site, config: Config) -> bool:
    """Whether warps can gather the rows. They copy 16 bytes at a time, only to their own block."""
    whole = site.token_width * ITEM_BYTES[site.dtype] % 16 == 0
    sharers = config["cluster_n" if site.routed == "a" else "cluster_m"]
    return whole and sharers == 1 and passes_for(site, config).single


def _shapes(site: Site) -> Iterator[Config]:
    """A config for each tile, cluster and orientation that is worth trying at the site."""
    if site.packed:
        yield from (_config(site, tile, True) for tile in _PACKED)
        return
    tiles = _LARGE_FP8 if promotes(site) else _LARGE
    if site.form == "ragged_k" and site.dtype == E4M3:
        # Tiles are short, so strips must be wide. Under ping-pong, nothing would hide a promotion.
        tiles = [tile for tile in tiles if tile[1] % SLAB == 0 and not (tile[3] and promotes(site))]
    elif site.form == "ragged_k":  # a group's last step takes a whole stage, however few its rows
        tiles = [(tall, wide, 32, pingpong) for tall, wide, _, pingpong in _LARGE]
    for tile, cluster in itertools.product(tiles, _CLUSTERS):
        # Only trimmed tiles give both blocks of a cluster a share of every group's rows.
        if site.form != "ragged_m" or cluster[0] == 1:
            yield _config(site, tile, False, cluster)
        yield _config(site, tile, True, cluster)
    if site.row_axis == "m":
        yield from (_config(site, tile, True) for tile in _SMALL)


@functools.lru_cache(maxsize=256)
def binaries(site: Site) -> list[Config]:
    """One config for each binary. Where some tiles suit a reduction, only those."""
    configs = [config for config in _shapes(site) if _fits(site, config)]
    if site.graph.reach != FINE:
        configs = [c for c in configs if not passes_for(site, c).steps[0].folds] or configs
        # Without TMA, a large captured tensor takes several times as long as the product.
        configs = [c for c in configs if variant_for(site, c).staged] or configs
    if not site.top_k:
        return configs
    gathering = [config | {"gather": True} for config in configs if _can_gather(site, config)]
    gathering = [config for config in gathering if _fits(site, config)]
    return [config | {"gather": False} for config in configs] + gathering


@functools.lru_cache(maxsize=256)
def space(site: Site) -> list[Config]:
    """Every binary of the site, with each choice of the run-time settings."""
    choices = {
        "band": (8, 16),
        "mix": (1, 2) if site.form == "ragged_k" else (1,),
        "dynamic": (False, True),
        "streaming": (0, STREAM_B, STREAM_OUT, STREAM_B | STREAM_OUT),
    }
    options = [
        dict(zip(choices, each, strict=True)) for each in itertools.product(*choices.values())
    ]
    return [
        config | option
        for config in binaries(site)
        for option in options
        if option["band"] == 8 or int(config["block_m"]) > 64
        if not (option["streaming"] & STREAM_B and config.get("gather") and site.routed == "b")
    ]
