"""The configs of the Triton kernels.

`band`, `persistent` and the number of splits are run-time arguments and cost no compile.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from gemmtune.core.dtypes import E4M3, ITEM_BYTES
from gemmtune.core.epilogue import stores_by_tma
from gemmtune.core.problem import Site
from gemmtune.core.results import Config
from gemmtune.core.target import Device
from gemmtune.kernels.tl.scales import applied, mma_dtype, shares_one_scale, slice_of
from gemmtune.kernels.tl.variant import (
    ALTERNATING,
    AS_GIVEN,
    LARGEST_FIRST,
    SPLITS,
    has_two_dots,
    uses_mma_sync,
)

_RESERVED_BYTES = 1024  # barriers, and scratch for reductions
_MAX_WORKSPACE_BYTES = 16 << 30
# With this many persistent blocks in turn, a multiprocessor that is held by a collective leaves its
# share to the others. With fewer it costs them too long a turn, and more refill the pipeline more.
ROUNDS = 5


class _Tile(NamedTuple):
    """A tile's shape, and the numbers of stages to try with it."""

    block_m: int
    block_n: int
    block_k: int
    warps: int
    swap_ab: bool
    depths: tuple[int, ...]


_SPLITTABLE = _Tile(128, 128, 64, 4, False, (3, 4))  # the one large tile that may split K
# For many rows, bound by the tensor cores.
_LARGE = [
    _Tile(128, 256, 64, 8, False, (3, 4)),
    _Tile(256, 128, 64, 8, False, (3, 4)),
    _SPLITTABLE,
    _Tile(128, 128, 64, 8, False, (3, 5)),
    _Tile(128, 128, 32, 4, False, (4,)),
    _Tile(64, 256, 64, 4, False, (4,)),
    _Tile(64, 256, 64, 8, True, (4,)),
]
# Transposed, a thread holds many rows of a column, and reduces them with no shuffle.
_FOR_ROW_GROUPS = _Tile(128, 256, 64, 8, True, (3, 4))
# For few rows in a group, bound by reading the weights.
_SMALL = [
    _Tile(64, 128, 64, 4, False, (3, 4)),
    _Tile(64, 128, 128, 4, False, (4,)),
    _Tile(64, 64, 64, 4, False, (3, 4)),
    _Tile(64, 128, 128, 4, True, (4,)),
    _Tile(32, 128, 64, 4, True, (4,)),
    _Tile(32, 128, 128, 4, True, (3, 5)),
    _Tile(32, 64, 128, 4, True, (3, 4)),
    _Tile(32, 64, 256, 4, True, (4,)),
    _Tile(16, 128, 64, 4, True, (5,)),
    _Tile(16, 128, 128, 4, True, (3, 5)),
    _Tile(16, 64, 128, 4, True, (3, 5)),
    _Tile(16, 64, 256, 4, True, (3, 5)),
]
# fp32 has no tensor-core path that is exact.
_FP32 = [_Tile(64, 64, 32, 4, False, (3,)), _Tile(16, 64, 32, 4, False, (3,))]
# For FP8 and for scaled operands. Each slice of K is summed apart, which takes registers.
_FP8_LARGE = [
    _Tile(128, 128, 128, 8, False, (3, 4, 6)),
    _Tile(64, 128, 128, 4, False, (3, 4)),
    _Tile(64, 256, 128, 8, False, (4,)),
]
_FP8_SMALL = [
    *(tile for tile in _SMALL if tile.swap_ab and tile.block_k == 128),
    _Tile(16, 64, 256, 4, True, (3, 5)),
]
# For few rows, where a gate is followed by a scale for each 128 columns.
_FP8_GATED = [
    _Tile(64, 256, 128, 8, True, (4,)),
    _Tile(32, 256, 128, 8, True, (3, 5)),
    _Tile(16, 256, 128, 8, True, (3, 6)),
]
# Folded scales are staged in fp32, one for each element.
_FOLDED = [
    _Tile(128, 128, 64, 8, False, (3,)),
    _Tile(64, 128, 32, 4, False, (3,)),
    _Tile(16, 64, 64, 4, True, (3,)),
]
# For 4-bit weights, by the axis that is packed. Along K, and as WGMMA's left operand, they stay in
# the registers that they are decoded in. A block has one warpgroup, so others multiply meanwhile.
_PACKED = {
    "k": [
        _Tile(128, 128, 64, 4, True, (4,)),
        _Tile(128, 128, 64, 4, False, (3,)),
        _Tile(64, 128, 128, 4, True, (3,)),
        _Tile(32, 128, 64, 4, True, (3,)),
        _Tile(32, 64, 128, 4, True, (4,)),
        _Tile(16, 128, 128, 4, True, (3,)),
        _Tile(16, 64, 128, 4, True, (4,)),
    ],
    "n": [
        _Tile(128, 128, 64, 4, False, (3,)),
        _Tile(64, 128, 64, 4, False, (4,)),
        _Tile(16, 128, 128, 4, True, (3,)),
        _Tile(16, 64, 128, 4, True, (4,)),
    ],
}
# Beside float16. As the right operand in TF32, weights packed along N make Triton fail.
_PACKED_TF32 = [_Tile(64, 128, 32, 4, True, (3,)), _Tile(16, 128, 32, 4, True, (3,))]


def _tiles(site: Site, device: Device) -> list[_Tile]:
    if site.packed and site.dtype == "float16":
        return _PACKED_TF32
    if mma_dtype(site, device) == "float32":
        return _FP32
    if site.packed:
        return _PACKED[site.b_major]
    if "folded" in applied(site):
        return _FOLDED
    if site.scaled or site.dtype == E4M3:
        wide = site.graph.gate and site.graph.reach[1] > 64
        return _FP8_LARGE + _FP8_SMALL + (_FP8_GATED if wide else [])
    return _LARGE + _SMALL + [_FOR_ROW_GROUPS] * (site.graph.reach[0] > 1)


def can_store_by_tma(site: Site) -> bool:
    """Whether the site has outputs as large as the product, and TMA can store them all."""
    large = [output for output in site.graph.outputs if stores_by_tma(output)]
    if site.form == "ragged_n" or not large or any(out.dtype == "bool" for out in large):
        return False
    for output in large:
        # TMA writes whole units of 16 bytes, so the last row's padding would lie past the output.
        halves = 2 if output.halves == "concatenated" else 1
        items = site.graph.shape_of(output, 1, site.n or 1)[1] // halves
        if items * min(ITEM_BYTES[output.dtype], 2) % 16:
            return False
    return True


def holds_groups(site: Site, config: Config) -> bool:
    """Whether each reduction of the epilogue lies within one strip of a tile."""
    rows, columns = site.graph.reach
    strip = site.graph.width(int(config["block_n"])) // int(config["store_parts"])
    return config["split_k"] != 1 or (int(config["block_m"]) >= rows and strip >= max(columns, 32))


def shared_bytes(site: Site, config: Config, device: Device) -> int:
    """A lower bound on a config's shared memory. What the compiler reports decides."""
    m, n, k = int(config["block_m"]), int(config["block_n"]), int(config["block_k"])
    stages = int(config["stages"]) - uses_mma_sync(device)  # there, one stage is in registers
    pipeline = stages * k * (m * ITEM_BYTES[site.a_dtype] + int(n * site.b_value_bytes))
    if site.scaled:
        pipeline += _scale_bytes(site, config, device)
    strip = m * site.graph.width(n) // int(config["store_parts"])
    large = [out for out in site.graph.outputs if stores_by_tma(out)]
    boxes = {(ITEM_BYTES[out.dtype], 1 + (out.halves == "interleaved")) for out in large}
    staging = strip * sum(size * count for size, count in boxes) if config["tma_store"] else 0
    return pipeline + staging + _reduction_bytes(site, config, strip) + _RESERVED_BYTES


def _scale_bytes(site: Site, config: Config, device: Device) -> int:
    """The shared memory that staging the scales, and widening an operand, add."""
    m, n, k = int(config["block_m"]), int(config["block_n"]), int(config["block_k"])
    depth, multiplied = slice_of(site, k), mma_dtype(site, device)
    lines = m, 1 if shares_one_scale(site, n) else n
    along_k = {"promoted": k // depth, "folded": k}
    staged = sum(
        4 * count * along_k.get(way, 0)
        for scaling, count, way in zip(
            (site.a_scaling, site.b_scaling), lines, applied(site), strict=True
        )
        if scaling and scaling.dtype == "float32"
    )
    staged *= int(config["stages"]) - 1
    if uses_mma_sync(device):
        return staged
    # An operand that is widened passes through registers, which hold one of its stages.
    left, right = [(m, site.a_dtype), (n, site.b_dtype)][:: -1 if config["swap_ab"] else 1]
    staged -= sum(size * k for size, dtype in (left, right) if dtype == E4M3 != multiplied)
    return staged + right[0] * depth * ITEM_BYTES[multiplied] * (right[1] != multiplied)


def _reduction_bytes(site: Site, config: Config, strip: int) -> int:
    """The shared memory through which warps exchange partial results and reduced outputs."""
    graph = site.graph
    sizes = [
        strip
        // (out.grain[0] * out.grain[1])
        * (ITEM_BYTES[out.dtype] if out.grain == (1, 1) else 4)
        for out in graph.outputs
        if not stores_by_tma(out)
    ]
    if graph.reach[0] > 16 and not config["swap_ab"]:
        sizes.append(strip // int(config["block_m"]) * int(config["warps"]) * 4)
    return max(sizes, default=0)


def _least_sum_bytes(site: Site) -> int:
    """A lower bound on one split's fp32 sums. It is exact only for a weight gradient."""
    stacked = site.groups if site.form in ("batched", "ragged_k") else 1
    return 4 * stacked * (site.m or 1) * (site.n or 1)


def _schedules(site: Site, tile: _Tile, tma: bool) -> Iterator[Config]:
    """The ways to schedule and store a tile that are worth trying at the site."""

    def schedule(flatten: bool, persistent: bool | int, parts: int = 0, split_k: int = 1) -> Config:
        return {
            "flatten": flatten,
            "persistent": persistent,
            "tma_store": parts > 0,
            "store_parts": max(parts, 1),
            "split_k": split_k,
        }

    yield schedule(flatten=False, persistent=False)
    yield schedule(flatten=False, persistent=True)
    rounds = (True, ROUNDS) if tile.block_m >= 128 else (True,)
    if tma and not site.packed:  # where a flat loop is slower
        yield from (schedule(flatten=True, persistent=each) for each in rounds)
    if tma and can_store_by_tma(site) and tile.block_m >= 64:
        in_strips = (tile in _LARGE and not tile.swap_ab) or tile == _FOR_ROW_GROUPS
        for parts in () if site.packed else (1, 2, 4) if in_strips else (1,):
            # Transposed, each warp holds 16 columns. Given a strip that leaves some warps out,
            # Triton may copy it to every thread, and then takes minutes to compile.
            strip = site.graph.width(tile.block_n) // parts
            if parts == 1 or not tile.swap_ab or strip >= 16 * tile.warps:
                yield from (schedule(True, persistent=each, parts=parts) for each in rounds)
        yield schedule(flatten=False, persistent=False, parts=1)
    if tile in _SMALL + _FP32 or tile == _SPLITTABLE or (site.packed and tile.block_m <= 64):
        for split_k in SPLITS:
            fits = split_k * _least_sum_bytes(site) <= _MAX_WORKSPACE_BYTES
            if fits and (site.k is None or site.k >= 2 * split_k * tile.block_k):
                yield schedule(flatten=False, persistent=False, split_k=split_k)


@functools.lru_cache(maxsize=256)
def space(site: Site, device: Device, tma: bool) -> list[Config]:
    """Every config of the TMA or the pointer kernel that fits the site and the device."""
    tiles = _tiles(site, device)
    configs = []
    for tile in tiles:
        block_m, block_n, block_k, warps, swap_ab, depths = tile
        if block_m < 64 <= (site.m or 0) and tiles is not _FP32:
            continue
        two_dots = has_two_dots(site, tma, swap_ab)
        for stages, schedule in itertools.product(depths, _schedules(site, tile, tma)):
            # A scaled split K runs across N with no regard to the gate, so its tiles can be narrow.
            ungated = site.scaled and schedule["split_k"] != 1 and site.b_pair != "n"
            if two_dots and swap_ab and block_n < 128 and not ungated:
                continue  # a half would not fill WGMMA's 64 rows
            if (two_dots or site.b_pair) and schedule["flatten"]:
                continue  # ptxas would wait for each WGMMA before it starts the next
            balanced = site.form == "ragged_k" and schedule["flatten"] and block_m >= 128
            orders = (AS_GIVEN, LARGEST_FIRST, ALTERNATING) if balanced else (AS_GIVEN,)
            for order, band in itertools.product(orders, (8, 16) if tile in _LARGE else (8,)):
                config: Config = {
                    "block_m": block_m,
                    "block_n": block_n,
                    "block_k": block_k,
                    "warps": warps,
                    "stages": stages,
                    "swap_ab": swap_ab,
                    **schedule,
                    "order": order,
                    "band": band,
                    "stream_b": not tma and swap_ab and site.row_axis == "m",
                }
                fits = shared_bytes(site, config, device) <= device.shared_bytes
                if fits and holds_groups(site, config):
                    configs.append(config)
    return configs
