"""From accumulators to memory: the epilogue, in steps of one strip of one unit.

Each warpgroup has a ring of buffers for the planes that it stores, and another for the captured
planes that it fetches a few steps ahead. The first of those are asked for before the mainloop.
Steps run along the wide axis last, so those that a trimmed tile skips are always its final ones.
"""

import functools
from typing import Any

import cutlass
from cutlass import Constexpr, Int32, Int64, const_expr, cute

from gemmtune.core.dtypes import ITEM_BYTES
from gemmtune.core.epilogue import FINE, stores_by_tma
from gemmtune.kernels.cute.sm90 import ptx, scales, slab_sums, strips, vectors
from gemmtune.kernels.cute.sm90.evaluate import Evaluator, Key, keys_in, origin_of
from gemmtune.kernels.cute.sm90.smem import (
    Places,
    Sink,
    Tile,
    box_at,
    floor_div,
    warp_in_group,
)
from gemmtune.kernels.cute.sm90.store_reduced import store_blocks
from gemmtune.kernels.cute.tma_tensors import Plane
from gemmtune.kernels.cute.variant import MAX_AHEAD, SLAB, Variant


def _corner(step: int, v: Variant) -> Key:
    """The key at which a step's strip begins."""
    return step % v.units * SLAB, step // v.units * v.strip


def _box(tile: Tile, warpgroup: Int32, step: int, plane: Plane, v: Variant) -> tuple[Any, ...]:
    """The TMA coordinates of a tensor's strip at this step, given its first plane."""
    origin, corner = origin_of(tile, warpgroup, v), _corner(step, v)
    row, column = v.turned((origin[0] + corner[0], origin[1] + corner[1]))
    group = tile.group if v.out_grouped else 0
    column >>= int(plane.bits == 4)
    return box_at(column, row, tile.m1, group, v.form == "ragged_m", plane.half)


def _is_taken(tile: Tile, step: int, v: Variant) -> Any:
    """Whether the tile has this step. A trimmed tile skips those that lie past its rows."""
    wide = _corner(step, v)[1]
    return tile.m0 + wide < tile.m1 if v.trim and 0 < wide < v.span else wide < v.span


def _within(buffer: Int32, planes: tuple[Plane, ...], v: Variant) -> list[tuple[Plane, Int32]]:
    return [(plane, buffer + v.strips_bytes(planes[:i])) for i, plane in enumerate(planes)]


def _stored_at(places: Places, warpgroup: Int32, count: Int32, v: Variant) -> list:
    """Each stored plane, with the buffer of its strip after `count` steps."""
    slot = count - floor_div(count, v.buffers) * v.buffers
    return _within(places.buffers + (warpgroup * v.buffers + slot) * v.buffer_bytes, v.stored, v)


def _staged_at(places: Places, warpgroup: Int32, count: Int32, v: Variant) -> tuple[list, Int32]:
    """Each fetched plane with the buffer of its strip after `count` steps, and their barrier."""
    slot = warpgroup * v.ahead + (count & v.ahead - 1)
    buffer = places.staging + slot * v.strips_bytes(v.staged)
    return _within(buffer, v.staged, v), places.fetched + 8 * slot


def _first_halves(planes: list) -> list:
    """The planes, with their buffers, at which each tensor's box begins."""
    return [(plane, buffer) for plane, buffer in planes if not plane.half]


def _fetch(
    places: Places, sink: Sink, tile: Tile, warpgroup: Int32, count: Int32, step: int, v: Variant
) -> None:
    """Start to load the captured planes' strips of a step."""
    planes, barrier = _staged_at(places, warpgroup, count, v)
    ptx.arrive_expecting(barrier, v.strips_bytes(v.staged))
    for plane, buffer in _first_halves(planes):
        at = _box(tile, warpgroup, step, plane, v)
        ptx.load_box(buffer, sink.tensor_maps[plane.slot], at, barrier, sink.policy, 1)


def _send(
    places: Places,
    sink: Sink,
    tile: Tile,
    warpgroup: Int32,
    count: Int32,
    step: int,
    slot: int,
    v: Variant,
) -> None:
    """Start to store a step's strip of the output with this tensor map."""
    plane, buffer = _first_halves(_stored_at(places, warpgroup, count, v))[slot]
    ptx.store_box(
        buffer, sink.tensor_maps[slot], _box(tile, warpgroup, step, plane, v), sink.policy
    )
    ptx.commit_stores()


@cute.jit
def _move(
    places: Places,
    sink: Sink,
    tile: Tile,
    warpgroup: Int32,
    count: Int32,
    step: Constexpr,
    v: Constexpr,
) -> None:
    """Send the step's strips, and fetch into the buffer that the step has read.

    The next step waits for the slowest warp, so each output has its own, and the last one fetches.
    """
    warp = cute.arch.make_warp_uniform(warp_in_group())
    for slot in cutlass.range_constexpr(len({plane.slot for plane in v.stored}) * (step >= 0)):
        if warp == slot:
            with cute.arch.elect_one():
                _send(places, sink, tile, warpgroup, count, step, slot, v)
    if const_expr(len(v.staged) > 0):  # noqa: SIM102
        if (warp == 3) & _is_taken(tile, step + v.ahead, v):
            with cute.arch.elect_one():
                _fetch(places, sink, tile, warpgroup, count, step + v.ahead, v)


def _prefetch_vectors(sink: Sink, tile: Tile, v: Variant) -> None:
    """Prefetch a tile's part of each captured row or column, while the mainloop runs."""
    thread = cute.arch.thread_idx()[0] & 127
    for number, capture in enumerate(v.graph.captures):
        if capture.by_row == capture.by_column or capture.grain != FINE or number in v.vectors:
            continue
        address, group_stride, row_stride = sink.captures[number]
        start = Int64(tile.group) * group_stride * int(v.out_grouped or capture.per_group)
        if capture.by_row:
            row = tile.m0 + 2 * thread
            offset, inside = Int64(row) * row_stride, row < tile.m1
        else:
            column = tile.n0 + 2 * (thread & 63 if capture.halves else thread)
            inside = column < cutlass.min(sink.n, tile.n0 + v.columns)
            if capture.halves == "interleaved":
                column *= 2
            elif capture.halves:
                column += (thread >> 6) * sink.n
            offset = Int64(column)
        ptx.prefetch(address + (start + offset) * ITEM_BYTES[capture.dtype], inside, "L1")


def begin_tile(
    places: Places, sink: Sink, tile: Tile, warpgroup: Int32, count: Int32, v: Variant
) -> None:
    """Start to fetch what the epilogue will read first."""
    _prefetch_vectors(sink, tile, v)
    vectors.fetch(places, sink, tile, warpgroup, v)
    if v.scales and v.scales.deferred:
        scales.prefetch_deferred(sink, tile, v)
    for step in range(v.ahead if v.staged else 0):
        _move(places, sink, tile, warpgroup, count + step, step - v.ahead, v)


def _value_from(values: Evaluator, node: int, corner: Key, key: Key) -> Any:
    return values.value(node, (corner[0] + key[0], corner[1] + key[1]))


def _blocks_ending_in(corner: Key, grain: Key, v: Variant) -> list[Key]:
    """The keys of the blocks of `grain` that end within the strip at `corner`."""
    first, end = corner[1] & -grain[1], (corner[1] + v.strip) & -grain[1]
    return keys_in((corner[0], first), (SLAB, end - first), grain)


def _run_steps(
    acc: Any,
    held: Any,
    places: Places,
    sink: Sink,
    tile: Tile,
    warpgroup: Int32,
    count: Int32,
    steps: range,
    v: Variant,
) -> Int32:
    """Compute and store these steps' strips, then the small outputs. Returns the new `count`."""
    values, outputs = Evaluator(acc, sink, tile, warpgroup, v), v.graph.outputs
    small = [i for i, out in enumerate(outputs) if not stores_by_tma(out)]
    blocks: dict[int, list[Key]] = {number: [] for number in small if number not in v.slab_sums}
    for index, number in enumerate(v.vectors):
        values.staged[number, None] = vectors.reader(places, warpgroup, index, v)
    for step in steps:
        corner = _corner(step, v)
        if v.staged:
            planes, barrier = _staged_at(places, warpgroup, count, v)
            ptx.wait(barrier, count >> v.ahead.bit_length() - 1 & 1)
            for plane, buffer in planes:
                values.staged[plane.number, plane.half] = strips.reader(buffer, corner, plane, v)
        stored = _stored_at(places, warpgroup, count, v)
        for wide in range(0, v.strip, 16):
            for plane, buffer in stored:
                node = outputs[plane.number].nodes[plane.half or 0]
                value = functools.partial(_value_from, values, node, corner)
                strips.write_sixteen(buffer, wide, value, plane, v)
        for number, keys in blocks.items():
            for key in _blocks_ending_in(corner, v.turned(outputs[number].grain), v):
                keys.append(key)
                for node in outputs[number].nodes:
                    values.value(node, key)  # while this step's captured strips are there
        slab_sums.leave_parts(values, places, warpgroup, count, corner, v)
        if v.syncs_strips:
            ptx.fence_thread_writes()
            # One barrier says both that this buffer is written and that the next is free.
            ptx.wait_for_store_reads(v.buffers - 2)
            ptx.sync_warpgroup(warpgroup)
            _move(places, sink, tile, warpgroup, count, step, v)
        slab_sums.combine_parts(held, places, warpgroup, count, step, v)
        count = Int32(cutlass.select_(count == 2 * MAX_AHEAD * v.buffers - 1, Int32(0), count + 1))
    for number, keys in blocks.items():
        store_blocks(values, sink, tile, number, keys, v)
    return count


@cute.jit
def store_tile(
    acc: Any, places: Places, sink: Sink, tile: Tile, warpgroup: Int32, count: Int32, v: Constexpr
) -> Int32:
    """Run the epilogue on a tile, store it, and return the new `count`.

    `count` is the steps that the warpgroup has taken, modulo a period of both its rings.
    """
    held = slab_sums.make_held(v)
    if const_expr(len(v.vectors) > 0):
        vectors.await_fetch(warpgroup)
    for first in cutlass.range_constexpr(0, v.steps, v.units if v.trim else v.steps):
        if _is_taken(tile, first, v):
            count = _run_steps(
                acc, held, places, sink, tile, warpgroup, count, _run_from(first, v), v
            )
    slab_sums.store_held(held, sink, tile, warpgroup, v)
    return count


def _run_from(first: int, v: Variant) -> range:
    return range(first, first + v.units if v.trim else v.steps)
