"""Captured fp32 vectors along the wide axis, which wait for the epilogue in shared memory.

Each strip needs new elements of them, and would otherwise stall on global memory.
"""

import functools
from collections.abc import Callable

from cutlass import Float32, Int32, Int64, cute

from gemmtune.kernels.cute.sm90 import ptx
from gemmtune.kernels.cute.sm90.evaluate import Key, own_place
from gemmtune.kernels.cute.sm90.smem import Places, Sink, Tile
from gemmtune.kernels.cute.variant import Variant


def _address(places: Places, warpgroup: Int32, index: int, v: Variant) -> Int32:
    return places.vectors + (warpgroup * len(v.vectors) + index) * 4 * v.span


def fetch(places: Places, sink: Sink, tile: Tile, warpgroup: Int32, v: Variant) -> None:
    """Start to copy a tile's part of each vector. Past the tile's end they are zeros."""
    thread = cute.arch.thread_idx()[0] & 127
    first, end = (tile.m0, tile.m1) if v.swap_ab else (tile.n0, sink.n)
    for index, number in enumerate(v.vectors):
        address, group_stride, row_stride = sink.captures[number]
        grouped = v.out_grouped or v.graph.captures[number].per_group
        start = Int64(tile.group) * group_stride * int(grouped)
        for at in (thread + done for done in range(0, v.span, 128)):
            source = address + 4 * (start + Int64(first + at) * (row_stride if v.swap_ab else 1))
            to = _address(places, warpgroup, index, v) + 4 * at
            ptx.copy_word_or_zero(to, source, first + at >= end, at < v.span)


def await_fetch(warpgroup: Int32) -> None:
    ptx.wait_for_copies()
    ptx.sync_warpgroup(warpgroup)


def reader(places: Places, warpgroup: Int32, index: int, v: Variant) -> Callable[[Key], Float32]:
    """A function from a key to its element of the `index`-th vector."""
    own = _address(places, warpgroup, index, v) + 4 * own_place()[1]
    pair = functools.cache(lambda wide: ptx.load_floats(own + 4 * wide, 2))
    return lambda key: pair(key[1] & -2)[key[1] & 1]
