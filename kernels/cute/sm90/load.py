"""The loader warp: fills the ring of stages by TMA.

TMA fills in zeros several times more slowly than it loads, so it is asked for as few as can be.
Under ragged M a box reads on into the next group, whose rows are never stored.
"""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Constexpr, Int32, Int64, const_expr, cute

from gemmtune.kernels.cute.sm90 import ptx
from gemmtune.kernels.cute.sm90.smem import (
    Places,
    Tile,
    box_at,
    ceil_div,
    first_k,
    in_halves,
    last_parts,
    next_stage,
    receive,
    steps_of,
)
from gemmtune.kernels.cute.variant import LINE_BYTES, MMA_K, SLAB, Operand, Variant

# The next tile is claimed this many steps before the loads of the present one end. That hides the
# scheduler's latency, and claiming any sooner would balance the blocks less well.
LEAD_STEPS = 4
GATHER_LEAD = 512  # of K, since the tile's tokens must be listed too


class Source(NamedTuple):
    """An operand's tensor maps and its L2 policy."""

    tensor_map: Int64
    other_map: Int64  # of a group's tail under ragged K, or of a pair's second half
    policy: Int64


def _half_map(source: Source, is_second: Boolean) -> Int64:
    return Int64(cutlass.select_(is_second, source.other_map, source.tensor_map))


def _fetch(
    source: Source, tile: Tile, first: Int32, k: Int32, box: Int32, to: tuple, operand: Operand
) -> None:
    """Load the `box`-th box of each of the operand's blocks. `first` is the tile's first m or n."""
    stage, barrier = to
    group = tile.group if operand.grouped else 0
    tensor_map = source.other_map if operand.is_tail else source.tensor_map
    if operand.pair == "k":
        is_second = k >= tile.k1 >> 1
        tensor_map, k = _half_map(source, is_second), k - Int32(is_second) * (tile.k1 >> 1)
    line = box * operand.box_lines
    for block in range(operand.blocks):
        place, half = in_halves(first, line if operand.k_major else block * SLAB, operand)
        if operand.pair == "n":
            tensor_map, half = _half_map(source, Int32(half) != 0), None
        if operand.k_major:
            item = (k >> 1 if operand.packed else k) + block * operand.line_items
            at = box_at(item, place, tile.m1, group, False, half)
        else:
            at = box_at(place, k + line, tile.k1, group, operand.is_tail, half)
        address = stage + (operand.offset + block * operand.block_bytes) + line * operand.line_bytes
        ptx.load_box(address, tensor_map, at, barrier, source.policy, operand.sharers)


def _with_work(tile: Tile, n: Int32, v: Variant) -> Tile:
    """The tile to load. A cluster's last block may have none, and then loads the first again."""
    m0 = tile.m0 * Int32(tile.m0 < tile.m1) if v.cluster_m > 1 and not v.trim else tile.m0
    return tile._replace(m0=m0, n0=tile.n0 * Int32(tile.n0 < n) if v.cluster_n > 1 else tile.n0)


def _boxes_of_a(tile: Tile, v: Variant) -> Int32:
    """How many boxes of each of A's blocks a stage receives."""
    if v.a.trimmed and not v.a.gathered:
        return ceil_div(cutlass.max(tile.m1 - tile.m0, 0), v.a.box_lines)
    return Int32(0 if v.a.gathered else v.a.sharers)


def _own_box(rank: Int32, operand: Operand) -> Int32:
    return rank if operand.sharers > 1 else Int32(0)


def _fill_b(b: Source, tile: Tile, k: Int32, to: tuple, rank: Int32, v: Variant) -> None:
    """Announce a stage's bytes, and start to load B's. `to` is its address and its barrier."""
    a_bytes = _boxes_of_a(tile, v) * v.a.blocks * v.a.box_lines * LINE_BYTES
    boxes = 0 if v.b.gathered else v.b.lines // v.b.box_lines
    ptx.arrive_expecting(to[1], a_bytes + (0 if v.b.gathered else v.b.stage_bytes))
    for box in range(0, boxes, v.b.sharers):
        _fetch(b, tile, tile.n0, k, _own_box(rank, v.b) + box, to, v.b)


@cute.jit
def _fill_a(a: Source, tile: Tile, k: Int32, to: tuple, rank: Int32, v: Constexpr) -> None:
    if const_expr(v.a.trimmed and not v.a.gathered):
        for own in cutlass.range(_own_box(rank, v.a), _boxes_of_a(tile, v), v.a.sharers, unroll=1):
            _fetch(a, tile, tile.m0, k, own, to, v.a)
    elif const_expr(not v.a.gathered):
        _fetch(a, tile, tile.m0, k, _own_box(rank, v.a), to, v.a)


@cute.jit
def _start_early(places: Places, b: Source, tile: Tile, rank: Int32, v: Constexpr) -> Int32:
    """Load B for a block's first steps, then wait for the previous kernel. Returns how many."""
    steps = cutlass.min(steps_of(tile, v), v.stages) * Int32(tile.group >= 0)
    for step in cutlass.range(steps, unroll=1):
        with cute.arch.elect_one():
            to = places.stages + step * v.stage_bytes, places.full + 8 * step
            _fill_b(b, tile, step * v.block_k, to, rank, v)
    ptx.wait_for_last_kernel()
    return steps


@cute.jit
def _fill_tail(
    a: Source, b: Source, tile: Tile, k: Int32, to: tuple, rank: Int32, v: Constexpr
) -> None:
    """Load a group's last step under ragged K: only the runs of 16 rows that hold any."""
    parts = last_parts(tile, v)
    loaded_bytes = v.stage_bytes - v.gather * v.gathered.stage_bytes
    ptx.arrive_expecting(to[1], parts * (loaded_bytes * MMA_K // v.block_k))
    for part in cutlass.range(parts, unroll=1):
        if const_expr(not v.b.gathered):
            _fetch(b, tile, tile.n0, k, part * v.b.sharers + _own_box(rank, v.b), to, v.b.tail)
        if const_expr(not v.a.gathered):
            _fetch(a, tile, tile.m0, k, part * v.a.sharers + _own_box(rank, v.a), to, v.a.tail)


@cute.jit
def run_loader(
    places: Places, a: Source, b: Source, n: Int32, rank: Int32, early: Boolean, v: Constexpr
) -> None:
    """The loader warp's loop: fill a stage for each K step of every tile that is posted."""
    number, stage, parity = Int32(0), Int32(0), Int32(1)
    lead = max(LEAD_STEPS, v.gather * GATHER_LEAD // v.block_k)
    tile, started = receive(places, number), Int32(0)
    if const_expr(v.may_start_early):  # noqa: SIM102
        if early:
            started = _start_early(places, b, _with_work(tile, n, v), rank, v)
    while tile.group >= 0:
        steps, loaded = steps_of(tile, v), _with_work(tile, n, v)
        for step in cutlass.range(steps - int(v.has_tails), unroll=1):
            ptx.wait(places.empty + 8 * stage, parity)
            with cute.arch.elect_one():
                to = places.stages + stage * v.stage_bytes, places.full + 8 * stage
                if step >= started:
                    _fill_b(b, loaded, first_k(tile, v) + step * v.block_k, to, rank, v)
                _fill_a(a, loaded, first_k(tile, v) + step * v.block_k, to, rank, v)
                ptx.arrive(places.wanted, step == cutlass.max(steps - lead, 0))
            stage, parity = next_stage(stage, parity, v)
        if const_expr(v.has_tails):
            ptx.wait(places.empty + 8 * stage, parity)
            with cute.arch.elect_one():
                to = places.stages + stage * v.stage_bytes, places.full + 8 * stage
                _fill_tail(a, b, loaded, tile.k0 + (steps - 1) * v.block_k, to, rank, v)
                ptx.arrive(places.wanted, steps == 1)
            stage, parity = next_stage(stage, parity, v)
        number, started = number + 1, Int32(0)
        tile = receive(places, number)
