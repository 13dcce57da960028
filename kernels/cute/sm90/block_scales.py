"""The scales of packed weights, which wait in shared memory for all of a tile's steps.

Their lines are too short and too oddly spaced for TMA, and a load in the mainloop would queue
behind the whole ring of stages. So each consumer warp copies its own lines' scales while it stores
the tile before. It takes them in *runs*: lines that are neighbours in the tensor.
"""

import functools
import operator
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Constexpr, Int32, Int64, cute

from gemmtune.kernels.cute.sm90 import decode, ptx
from gemmtune.kernels.cute.sm90.scales import column_address
from gemmtune.kernels.cute.sm90.smem import (
    Places,
    ScaleTensor,
    Sink,
    Tile,
    floor_div,
    in_halves,
    warp_in_group,
)
from gemmtune.kernels.cute.variant import SLAB, WARP_TALL, Variant

_WARP_BYTES = 512  # that a warp moves at once, 16 to a lane
_BYTES_IN_FLIGHT = 8  # more would spill, beside the accumulators


class _Run(NamedTuple):
    source: Int64
    size: Int32  # the scales that the tensor has, which may be fewer than a whole run's


def _halves(v: Variant) -> int:
    """How many slabs a run serves. Interleaved halves take turns, line by line."""
    return 2 if v.graph.gate == "interleaved" else 1


def _run_bytes(v: Variant) -> int:
    return _halves(v) * WARP_TALL * v.blocks


def _own_place(places: Places, warpgroup: Int32, v: Variant) -> Int32:
    assert not v.pingpong, "both warpgroups must take every tile"
    warp = 4 * warpgroup + warp_in_group()
    return places.block_scales + warp * (v.slabs * WARP_TALL * v.blocks)


def _run(sink: Sink, tile: Tile, warpgroup: Int32, slab: int, v: Variant) -> _Run:
    assert sink.b_scale is not None
    line = (warpgroup * v.slabs + slab) * SLAB + WARP_TALL * warp_in_group()
    column, half = in_halves(tile.n0, line, v.b)
    columns = cutlass.max(cutlass.min(sink.n - column, WARP_TALL), 0)
    source = column_address(sink.b_scale, tile, column, half, sink.n, v)
    return _Run(source, columns * (_halves(v) * v.blocks))


def _is_whole(run: _Run, tensor: ScaleTensor, v: Variant) -> Boolean:
    """Whether a run is contiguous, in aligned pieces of 16 bytes."""
    is_aligned = (Int32(run.source) | run.size) & 15 == 0
    return is_aligned & (tensor.depth_stride == 1) & (tensor.outer_stride == v.blocks)


def _copy_whole(run: _Run, to: Int32, v: Variant) -> None:
    for start in range(0, _run_bytes(v), _WARP_BYTES):
        at = start + 16 * cute.arch.lane_idx()
        ptx.copy_or_zero(to + at, run.source + Int64(at), at >= run.size, at < _run_bytes(v))


def _copy_bytes(run: _Run, tensor: ScaleTensor, first: Int32, to: Int32, v: Variant) -> None:
    """Copy a few of this lane's scales, from the `first`. They may have any strides."""
    loaded = []
    for at in (first + 32 * i for i in range(_BYTES_IN_FLIGHT)):
        line = floor_div(at, v.blocks)
        distance = Int64(line) * tensor.outer_stride
        distance += Int64(at - line * v.blocks) * tensor.depth_stride
        loaded.append((at, ptx.load_after_wait(run.source + distance, at < run.size, 8)))
    for at, scale in loaded:
        ptx.store_byte(to + at, scale, at < _run_bytes(v))


@cute.jit
def fetch(places: Places, sink: Sink, tile: Tile, warpgroup: Int32, v: Constexpr) -> None:
    """Start to copy this warp's scales of a tile, if there is one. Past N they are zeros."""
    tensor: Any = sink.b_scale
    cute.arch.sync_warp()
    if tile.group >= 0:
        for slab in cutlass.range_constexpr(0, v.slabs, _halves(v)):
            run = _run(sink, tile, warpgroup, slab, v)
            to = _own_place(places, warpgroup, v) + slab * WARP_TALL * v.blocks
            if _is_whole(run, tensor, v):
                _copy_whole(run, to, v)
            else:
                for start in cutlass.range(0, _run_bytes(v), 32 * _BYTES_IN_FLIGHT, unroll=1):
                    _copy_bytes(run, tensor, start + cute.arch.lane_idx(), to, v)


def await_fetch(places: Places, warpgroup: Int32, v: Variant) -> Boolean:
    """Wait for the tile's scales, and return whether any of the warpgroup's is large."""
    ptx.wait_for_copies()
    cute.arch.sync_warp()
    own, size = _own_place(places, warpgroup, v), v.slabs * WARP_TALL * v.blocks
    starts = (at + 16 * cute.arch.lane_idx() for at in range(0, size, _WARP_BYTES))
    words = [word for at in starts for word in ptx.load_words(own + cutlass.min(at, size - 16))]
    is_large = decode.has_large_scale(functools.reduce(operator.or_, words))
    return ptx.any_in_warpgroup(is_large, warpgroup)


def first_scale(places: Places, warpgroup: Int32, v: Variant) -> Int32:
    """The address of the first scale of this thread's first line."""
    return _own_place(places, warpgroup, v) + (cute.arch.lane_idx() >> 2) * (_halves(v) * v.blocks)


def read(first: Int32, slab: int, block: int, v: Variant) -> list[Int32]:
    """The scales of both of this thread's lines in a slab, `block` blocks after `first`."""
    half = slab % _halves(v)
    lines = ((slab - half) * WARP_TALL + _halves(v) * line + half for line in (0, 8))
    return [ptx.load_byte(first + (line * v.blocks + block)) for line in lines]
