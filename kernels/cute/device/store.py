"""From accumulators to memory: the epilogue, then strips of the tile through a ring of buffers.

Of each 8 columns of a slab, a thread holds two adjacent ones, in two rows that lie 8 apart. Under
swap-AB those rows are the output's columns, and `stmatrix` transposes them back.
"""

from typing import Any, NamedTuple

import cutlass
from cutlass import Constexpr, Int32, Int64, const_expr, cute

from gemmtune.kernels.cute.device import ptx
from gemmtune.kernels.cute.device.multiply import first_slab
from gemmtune.kernels.cute.device.pointwise import Evaluator
from gemmtune.kernels.cute.device.shared import Places, Tile, box_at
from gemmtune.kernels.cute.variant import SLAB, Variant


class Sink(NamedTuple):
    """Each output's tensor map, and each captured tensor's address and three strides."""

    tensor_maps: tuple[Int64, ...]
    policy: Int64
    captures: tuple[Int64, ...]
    scalars: tuple[cutlass.Float32, ...]
    n: Int32


def _warp() -> Int32:
    return cute.arch.thread_idx()[0] >> 5 & 3


def _matrix_row_offset(sixteen: int, v: Variant) -> Int32:
    """Where this lane's row of a strip's `sixteen`-th 16 x 16 square goes in a buffer."""
    lane = cute.arch.lane_idx()
    tall, wide = 2 * _warp() + (lane >> 3 & 1), 2 * sixteen + (lane >> 4)
    down, across = (wide, tall) if v.swap_ab else (tall, wide)
    row_bytes = 2 * v.out_box[1]
    offset = (8 * down + (lane & 7)) * row_bytes + 16 * across
    return offset ^ (offset >> 7 & row_bytes // 16 - 1) << 4


def _corner(tile: Tile, warpgroup: Int32, slab: int, strip: int, v: Variant) -> tuple[Int32, Int32]:
    tall, wide = (first_slab(warpgroup, v) + slab) * SLAB, strip * v.strip
    return (tile.m0 + wide, tile.n0 + tall) if v.swap_ab else (tile.m0 + tall, tile.n0 + wide)


def _write_strip(
    acc: Any, first: int, corner: tuple[Int32, Int32], buffer: Int32, apply: Evaluator, v: Variant
) -> None:
    lane = cute.arch.lane_idx()
    mine = 16 * _warp() + (lane >> 2), 2 * (lane & 3)
    row, column = (base + own for base, own in zip(corner, mine[:: 1 - 2 * v.swap_ab], strict=True))
    sums = ptx.pin([acc[first + i] for i in range(v.strip // 2)])  # not before the WGMMAs end
    for sixteen in range(v.strip // 16):
        values = []
        for i in range(8):
            tall, wide = 4 * (i & 2), 16 * sixteen + 2 * (i & 4) + (i & 1)
            down, across = (wide, tall) if v.swap_ab else (tall, wide)
            values.append(apply(sums[8 * sixteen + i], row + down, column + across))
        for number, output in enumerate(v.graph.outputs):
            own = [value[number] for value in values]
            pairs = [ptx.pack(own[i], own[i + 1], output.dtype) for i in range(0, 8, 2)]
            address = buffer + number * v.strip_bytes + _matrix_row_offset(sixteen, v)
            ptx.store_matrices(address, pairs, transposed=v.swap_ab)


def _send_strip(
    sink: Sink, tile: Tile, corner: tuple[Int32, Int32], buffer: Int32, v: Variant
) -> None:
    group = tile.group if v.out_grouped else 0
    at = box_at(corner[1], corner[0], tile.m1, group, v.form == "ragged_m" or v.trim > 0)
    for number, tensor_map in enumerate(sink.tensor_maps):
        ptx.store_box(buffer + number * v.strip_bytes, tensor_map, at, sink.policy)
    ptx.commit_stores()


@cute.jit
def store_tile(
    acc: Any, places: Places, sink: Sink, tile: Tile, warpgroup: Int32, slot: Int32, v: Constexpr
) -> Int32:
    """Uses the warpgroup's buffers from `slot` on, and returns the next free one."""
    apply = Evaluator(v.graph, sink.captures, sink.scalars, tile, sink.n, v.out_grouped)
    sender = cute.arch.make_warp_uniform(_warp()) == 0
    for slab in cutlass.range_constexpr(v.slabs):
        for strip in cutlass.range_constexpr(v.wide.size // v.strip):
            corner = _corner(tile, warpgroup, slab, strip, v)
            if corner[0] < tile.m1 if const_expr(v.trim and strip) else True:
                buffer = places.buffers + (warpgroup * v.buffers + slot) * v.buffer_bytes
                first = slab * v.slab_registers + strip * v.strip // 2
                _write_strip(acc, first, corner, buffer, apply, v)
                ptx.fence_before_store()
                # One barrier says both that this buffer is written and that the next is free.
                ptx.wait_for_store_reads(v.buffers - 2)
                ptx.sync_warpgroup(warpgroup)
                if sender:
                    with cute.arch.elect_one():
                        _send_strip(sink, tile, corner, buffer, v)
                slot = Int32(cutlass.select_(slot == v.buffers - 1, Int32(0), slot + 1))
    return slot
