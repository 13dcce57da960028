"""Outputs that reduce each row over a slab's 64 columns, which under `swap_ab` lie in four warps.

At each step the warps leave their parts in shared memory. After the step's barrier, one thread for
each row combines the four in a fixed order, and holds the result until the tile ends.
"""

from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, cute

from gemmtune.core.dtypes import ITEM_BYTES
from gemmtune.core.epilogue import REDUCTIONS
from gemmtune.kernels.cute.sm90 import formats, ptx
from gemmtune.kernels.cute.sm90.evaluate import Evaluator, Key, origin_of
from gemmtune.kernels.cute.sm90.pointwise import OPS
from gemmtune.kernels.cute.sm90.smem import Places, Sink, Tile, floor_div, warp_in_group
from gemmtune.kernels.cute.variant import SLAB, Variant

_THREADS = 128


def _registers(v: Variant) -> int:
    """How many results of one output a thread holds."""
    return -(-v.steps * v.strip // _THREADS)


def make_held(v: Variant) -> Any:
    """The registers for a thread's results."""
    held = cute.make_rmem_tensor(max(len(v.slab_sums) * _registers(v), 1), Float32)
    for i in range(len(v.slab_sums) * _registers(v)):
        held[i] = Float32(0)
    return held


def _parts_at(places: Places, warpgroup: Int32, count: Int32, index: int, v: Variant) -> Int32:
    slot = (2 * warpgroup + (count & 1)) * len(v.slab_sums) + index
    return places.parts + slot * v.strip * 16


def _op_of(number: int, v: Variant) -> Any:
    return OPS[REDUCTIONS[v.graph.nodes[v.graph.outputs[number].node].op][0]]


def _exchanged(op: Any, pair: list[Float32], lane_bit: int) -> Float32:
    """Combine two values with those of another lane, where each of the two lanes keeps one."""
    is_second = cute.arch.lane_idx() & lane_bit != 0
    kept, sent = (Float32(cutlass.select_(is_second, x, y)) for x, y in (pair[::-1], pair))
    return op(kept, cute.arch.shuffle_sync_bfly(sent, lane_bit))


def leave_parts(
    values: Evaluator, places: Places, warpgroup: Int32, count: Int32, corner: Key, v: Variant
) -> None:
    """Write this warp's part of the result of each row in the strip at `corner`."""
    lane = cute.arch.lane_idx()
    own = 16 * (2 * (lane & 3) + (lane >> 3 & 1) + (lane >> 1 & 8)) + 4 * warp_in_group()
    for index, number in enumerate(v.slab_sums):
        node, op = v.graph.nodes[v.graph.outputs[number].node], _op_of(number, v)
        for wide in range(0, v.strip, 16):
            rows = [(corner[0], corner[1] + wide + at) for at in (0, 1, 8, 9)]
            terms = [values.reduced_in_thread(node, key) for key in rows]
            part = _exchanged(op, [_exchanged(op, terms[:2], 8), _exchanged(op, terms[2:], 8)], 16)
            part = op(part, cute.arch.shuffle_sync_bfly(part, 4))
            address = _parts_at(places, warpgroup, count, index, v) + own + 16 * wide
            ptx.store_shared(address, [formats.bits_of(part)], 32)


def combine_parts(
    held: Any, places: Places, warpgroup: Int32, count: Int32, step: int, v: Variant
) -> None:
    """Combine the parts that the warps left at this step. The steps' rows are dealt to threads."""
    thread = cute.arch.thread_idx()[0] & _THREADS - 1
    register, first = divmod(step * v.strip, _THREADS)
    for index, number in enumerate(v.slab_sums):
        address = _parts_at(places, warpgroup, count, index, v) + 16 * (thread & v.strip - 1)
        op, parts = _op_of(number, v), [formats.float_of(x) for x in ptx.load_words(address)]
        total, at = op(op(*parts[:2]), op(*parts[2:])), index * _registers(v) + register
        held[at] = Float32(cutlass.select_(thread & -v.strip == first, total, held[at]))


def store_held(held: Any, sink: Sink, tile: Tile, warpgroup: Int32, v: Variant) -> None:
    """Store the tile's results."""
    thread, origin = cute.arch.thread_idx()[0] & _THREADS - 1, origin_of(tile, warpgroup, v)
    for index, number in enumerate(v.slab_sums):
        dtype = v.graph.outputs[number].dtype
        (address, group_stride, row_stride), size = sink.outputs[number], ITEM_BYTES[dtype]
        start = Int64(tile.group) * group_stride * int(v.out_grouped)
        for register in range(_registers(v)):
            step = floor_div(thread + register * _THREADS, v.strip)
            strip = floor_div(step, v.units)
            column = origin[0] + (step - strip * v.units) * SLAB
            row = origin[1] + strip * v.strip + (thread & v.strip - 1)
            offset = start + Int64(row) * row_stride + Int64(floor_div(column, SLAB))
            bits = formats.narrow(held[index * _registers(v) + register], dtype)
            inside = (row < tile.m1) & (column < sink.n)
            ptx.store_global(address + offset * size, bits, inside, 8 * size)
