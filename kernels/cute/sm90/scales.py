"""An FP8 operand's scales on their way from global memory to the registers that they multiply."""

from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from gemmtune.core.epilogue import WHOLE
from gemmtune.core.scaling import Scaling
from gemmtune.kernels.cute.sm90 import formats, ptx
from gemmtune.kernels.cute.sm90.smem import (
    Places,
    ScaleTensor,
    Sink,
    Tile,
    floor_div,
    in_halves,
    warp_in_group,
)
from gemmtune.kernels.cute.variant import SLAB, Variant


class Line(NamedTuple):
    """The scales of one row or run along K, and where one thread puts them in a period."""

    address: Int64
    depth_stride: Int64
    inside: Boolean  # whether it lies in the tensor; otherwise its scales are zeros
    offset: Int32
    exists: Boolean  # whether the tile has such a line


def _block(index: Int32, size: int) -> Int64:
    return Int64(0 if size == WHOLE else cutlass.Uint32(index) >> size.bit_length() - 1)


def _load(address: Int64, inside: Boolean, scaling: Scaling) -> Any:
    bits = ptx.load_global(address, inside, 32 if scaling.dtype == "float32" else 8)
    return formats.widen(bits, scaling.dtype)


def column_address(
    tensor: ScaleTensor, tile: Tile, column: Int32, half: Any, n: Int32, v: Variant
) -> Int64:
    """The address of the first scale of a column of the domain, in this half of a gate."""
    outer, address = v.scales.b.outer if v.scales and v.scales.b else 1, tensor.address
    if v.pair:
        address = Int64(cutlass.select_(Int32(half) != 0, tensor.second, address))
    elif v.graph.gate:
        column = 2 * column + half if v.graph.gate == "interleaved" else column + half * n
    address += Int64(tile.group) * tensor.group_stride
    return address + _block(column, outer) * tensor.outer_stride


# The copying warps


def row_line(tensor: ScaleTensor, tile: Tile, at: Int32, source: Int32, v: Variant) -> Line:
    """The line of the tile's row `at`, which is row `source` of `a`."""
    assert v.scales is not None
    assert v.scales.a is not None
    address = tensor.address + _block(source, v.scales.a.outer) * tensor.outer_stride
    if v.form == "batched":
        address += Int64(tile.group) * tensor.group_stride
    exists = at < v.block_m if v.block_m % SLAB else Boolean(True)
    return Line(address, tensor.depth_stride, tile.m0 + at < tile.m1, 4 * at, exists)


def run_line(tensor: ScaleTensor, tile: Tile, number: Int32, n: Int32, v: Variant) -> Line:
    """The line of the tile's `number`-th run of columns."""
    rows, runs = v.scale_counts
    column, half = in_halves(tile.n0, number * v.run, v.b)
    address = column_address(tensor, tile, column, half, n, v)
    return Line(address, tensor.depth_stride, column < n, 4 * (rows + number), number < runs)


def copy_line(line: Line, scaling: Scaling, tile: Tile, k: Int32, to: Int32, v: Variant) -> None:
    """Start to copy a line's scales for the stage that begins at `k`."""
    for period in range(v.periods):
        start = k + period * (v.block_k // v.periods)
        source = line.address + _block(start, scaling.depth) * line.depth_stride
        inside = line.inside & (start < tile.k1) if period else line.inside
        place = to + period * v.period_bytes + line.offset
        if scaling.dtype == "float32":
            ptx.copy_word_or_zero(place, source, inside ^ Boolean(True), line.exists)
        else:  # `cp.async` moves no single bytes
            scale = _load(source, inside & line.exists, scaling)
            ptx.publish_word(place, formats.bits_of(scale), line.exists)


# The consumers


def own_scales(places: Places, warpgroup: Int32, v: Variant) -> tuple[Int32, Int32]:
    """The address of this thread's first scale in stage 0, on the tall axis and the wide one."""
    lane = cute.arch.lane_idx()
    tall = warpgroup * (0 if v.pingpong else v.slabs * SLAB) + 16 * warp_in_group() + (lane >> 2)
    row, column = v.turned((tall, 2 * (lane & 3)))
    runs = places.scales + 4 * v.scale_counts[0]
    return v.turned((places.scales + 4 * row, runs + 4 * floor_div(column, v.run)))


def read_scales(address: Int32, axis: int, keys: list[int], v: Variant) -> dict[int, Float32]:
    """The staged scale of each key on the tall (0) or wide (1) axis. Equal ones are one value."""
    if not v.turned(v.scale_counts)[axis]:
        return {}
    run = v.turned((1, v.run))[axis]
    together = 2 if axis == 1 and run == 1 else 1
    loaded: dict[int, Float32] = {}
    for index in (key // run for key in keys):
        if index not in loaded:
            loaded |= enumerate(ptx.load_floats(address + 4 * index, together), index)
    return {key: loaded[key // run] for key in keys}


def deferred_scale(sink: Sink, tile: Tile, column: Int32, half: int, v: Variant) -> Float32:
    """The scale of a column, for all of K."""
    assert sink.b_scale is not None
    assert v.scales is not None
    assert v.scales.b is not None
    address = column_address(sink.b_scale, tile, column, half, sink.n, v)
    return _load(address, column < sink.n, v.scales.b)


def prefetch_deferred(sink: Sink, tile: Tile, v: Variant) -> None:
    """Prefetch the scales of a tile's columns, while the mainloop runs."""
    assert sink.b_scale is not None
    line = 2 * (cute.arch.thread_idx()[0] & 127)
    column, half = in_halves(tile.n0, line, v.b)
    address = column_address(sink.b_scale, tile, column, half, sink.n, v)
    ptx.prefetch(address, (line < v.block_n) & (column < sink.n), "L1")
