"""The scheduler warp. Group offsets are read here and nowhere else.

Tiles are numbered group by group. Within a group they run down bands of `band` row tiles, so that
the blocks in flight share operands in L2. A cluster takes every `clusters`-th tile or, given a
counter, the next one that no other has taken: its first too, since it may start late. Either way a
tile's result is the same. The last cluster to run out of tiles sets the counter back to zero.

Under ragged K a tile takes as long as its group is large. So each 32 groups run from the largest to
the smallest, and the kernel ends on short tiles. A small group waits on memory and a large one on
the tensor cores: with a `mix` of 2, the tiles of one of each take turns, which keeps both busy.
"""

from typing import NamedTuple

import cutlass
from cutlass import Constexpr, Int32, Int64, const_expr, cute

from gemmtune.kernels.cute.sm90 import ptx
from gemmtune.kernels.cute.sm90.lists import fetch_lists
from gemmtune.kernels.cute.sm90.smem import Places, Problem, Tile, ceil_div, floor_div, receive
from gemmtune.kernels.cute.variant import RECORD_BYTES, RING_SLOTS, Variant


class Order(NamedTuple):
    """The run-time settings that decide the order of the tiles."""

    band: Int32
    mix: Int32
    counter: Int64  # 0 asks for the static schedule


class _Window(NamedTuple):
    """32 groups from `first`, one to a lane. `through` counts all tiles up to the lane's last."""

    first: Int32
    start: Int32
    end: Int32
    count: Int32
    through: Int32


def _bounds(problem: Problem, group: Int32, length: Int32) -> tuple[Int32, Int32]:
    """Where a group starts and ends on the ragged axis."""
    # Clamped, so that offsets that decrease or overshoot never lead out of bounds.
    live = group < problem.groups
    address = problem.offs + 4 * Int64(group)
    start = ptx.load_after_wait(address - 4, live & (group > 0))
    start = cutlass.min(cutlass.max(start, 0), length)
    return start, cutlass.min(cutlass.max(ptx.load_after_wait(address, live), start), length)


def _tile_counts(rows: Int32, problem: Problem, v: Variant) -> tuple[Int32, Int32]:
    return ceil_div(rows, v.block_m * v.cluster_m), ceil_div(problem.n, v.columns * v.cluster_n)


def _window(problem: Problem, first: Int32, before: Int32, v: Variant) -> _Window:
    """Count the tiles of 32 groups from `first`. `before` tiles belong to earlier groups."""
    lane = cute.arch.lane_idx()
    start, end = _bounds(problem, first + lane, problem.m)
    tiles_m, tiles_n = _tile_counts(end - start, problem, v)
    through = count = tiles_m * tiles_n
    for distance in (1, 2, 4, 8, 16):
        through += cute.arch.shuffle_sync(through, lane - distance) * Int32(lane >= distance)
    return _Window(first, start, end, count, before + through)


def _place(
    problem: Problem, index: Int32, start: Int32, end: Int32, band: Int32, v: Variant
) -> tuple[Int32, Int32, Int32]:
    """m0, m1 and n0 of a group's `index`-th tile, for the block whose rank is this lane."""
    tiles_m, tiles_n = _tile_counts(end - start, problem, v)
    band = cutlass.max(cutlass.min(band, tiles_m), 1)
    bands = floor_div(index, band * tiles_n)
    index -= bands * band * tiles_n
    height = cutlass.max(cutlass.min(tiles_m - bands * band, band), 1)
    column = floor_div(index, height)
    row = bands * band + index - column * height
    # Odd bands run backwards, and so begin on the columns that are still in L2.
    column += (bands & 1) * (tiles_n - 1 - 2 * column)
    rank = cute.arch.lane_idx()
    row = row * v.cluster_m + (rank if v.cluster_m > 1 else 0)
    column = column * v.cluster_n + (rank if v.cluster_n > 1 else 0)
    rows = Int32(v.block_m)
    if v.trim:  # equal tiles, rather than full ones and a sliver
        rows = ceil_div(ceil_div(end - start, cutlass.max(tiles_m, 1) * v.cluster_m), v.trim)
        rows = cutlass.min(rows * v.trim, v.block_m)
    m0 = start + row * rows
    return m0, cutlass.min(m0 + rows, end), column * v.columns


def _group_or_end(group: Int32, exists: cutlass.Boolean) -> Int32:
    return Int32(cutlass.select_(exists, group, Int32(-1)))


def _uniform_tile(problem: Problem, index: Int32, order: Order, v: Variant) -> Tile:
    """The `index`-th tile where all groups have equally many, with its group's turn as `group`."""
    tiles_m, tiles_n = _tile_counts(problem.m, problem, v)
    first = floor_div(index, tiles_m * tiles_n * order.mix) * order.mix
    mixed = cutlass.max(cutlass.min(problem.groups - first, order.mix), 1)
    index -= first * tiles_m * tiles_n
    own = floor_div(index, mixed)
    group = first + index - own * mixed
    place = _place(problem, own, Int32(0), problem.m, order.band, v)
    exists = (group < problem.groups) & (own < tiles_m * tiles_n)
    return Tile(_group_or_end(group, exists), *place, Int32(0), problem.k)


class _Ranking(NamedTuple):
    """32 groups from `first`, one to a lane, and how many of them are larger than the lane's."""

    first: Int32  # may be negative, so that the last 32 groups are ranked together
    start: Int32
    end: Int32
    rank: Int32


def _ranking(problem: Problem, first: Int32) -> _Ranking:
    lane = cute.arch.lane_idx()
    start, end = _bounds(problem, cutlass.max(first + lane, 0), problem.k)
    # Sizes that differ only in their low bits tie, and the lane then decides.
    key = Int32(cutlass.select_(first + lane < 0, Int32(-1), (end - start) & -32 | lane))
    larger = (Int32(cute.arch.shuffle_sync(key, other) > key) for other in range(32))
    return _Ranking(first, start, end, sum(larger, Int32(0)))


def _in_its_turn(tile: Tile, ranking: _Ranking, mix: Int32) -> Tile:
    """The tile in the group whose turn it has. Mixed groups come from both ends of the ranking."""
    first = cutlass.max(ranking.first, 0)
    turn, last = tile.group - first, ranking.first + 31 - first
    from_an_end = cutlass.select_(turn & 1 == 0, turn >> 1, last - (turn >> 1))
    rank = Int32(cutlass.select_(mix > 1, from_an_end, turn))
    lane = cute.arch.popc(cute.arch.vote_ballot_sync(ranking.rank == rank) - 1)
    k0, k1 = (cute.arch.shuffle_sync(bound, lane) for bound in (ranking.start, ranking.end))
    return tile._replace(group=ranking.first + lane, k0=k0, k1=k1)


def _tile_in_window(
    problem: Problem, window: _Window, index: Int32, band: Int32, v: Variant
) -> Tile:
    """The `index`-th tile under ragged M, or the end of the work if it lies past the window."""
    lane = cute.arch.popc(cute.arch.vote_ballot_sync(window.through <= index))
    start, end, count, through = (cute.arch.shuffle_sync(value, lane) for value in window[1:])
    # Offsets that swing back and forth could overflow the counts.
    index = cutlass.max(cutlass.min(index - through + count, count - 1), 0)
    place = _place(problem, index, start, end, band, v)
    return Tile(_group_or_end(window.first + lane, lane < 32), *place, Int32(0), problem.k)


@cute.jit
def _post(places: Places, number: Int32, tile: Tile, v: Constexpr) -> None:
    """Write the `number`-th tile into the ring of each block in the cluster."""
    slot, rank = number & (RING_SLOTS - 1), cute.arch.lane_idx()
    record, barrier = places.ring + RECORD_BYTES * slot, places.posted + 8 * slot
    words = (*tile, 0, 0)
    if rank < v.cluster:
        if const_expr(v.cluster == 1):
            ptx.post_words(record, words, barrier)
        else:
            ptx.post_words_in_cluster(
                ptx.in_block(record, rank), words, ptx.in_block(barrier, rank)
            )


def _increment(address: Int64) -> Int32:
    """Add one to a word for the whole warp, and return what it was."""
    return cute.arch.shuffle_sync(ptx.fetch_and_increment(address, cute.arch.lane_idx() == 0), 0)


@cute.jit
def first_index(order: Order, v: Constexpr) -> Int32:
    """The number of the cluster's first tile. This need not wait for the previous kernel."""
    index = floor_div(cute.arch.block_idx()[0], v.cluster)
    if order.counter != 0:
        index = _increment(order.counter)
    return index


@cute.jit
def run_scheduler(
    places: Places, problem: Problem, sources: Int64, order: Order, index: Int32, v: Constexpr
) -> None:
    """Post tiles from the `index`-th to every block of the cluster, each when the loader asks."""
    lane = cute.arch.lane_idx()
    clusters = floor_div(cute.arch.grid_dim()[0], v.cluster)
    window = _Window(Int32(0), Int32(0), Int32(0), Int32(0), Int32(0))
    if const_expr(v.form == "ragged_m"):
        ptx.prefetch(problem.offs + 32 * Int64(lane), 8 * lane < problem.groups, "L1")
        window = _window(problem, Int32(0), Int32(0), v)
    ranking = _Ranking(Int32(-32), Int32(0), Int32(0), Int32(0))
    number, group, listed = Int32(0), Int32(0), Int32(0)
    while group >= 0:
        if const_expr(v.form == "ragged_m"):
            total = cute.arch.shuffle_sync(window.through, 31)
            while (total <= index) & (window.first + 32 < problem.groups):
                window = _window(problem, window.first + 32, total, v)
                total = cute.arch.shuffle_sync(window.through, 31)
            tile = _tile_in_window(problem, window, index, order.band, v)
        else:
            tile = _uniform_tile(problem, index, order, v)
        if const_expr(v.form == "ragged_k"):  # noqa: SIM102
            if tile.group >= 0:
                first = tile.group - (tile.group - problem.groups & 31)
                if first != ranking.first:
                    ranking = _ranking(problem, first)
                tile = _in_its_turn(tile, ranking, order.mix)
        _post(places, number, tile, v)
        group = tile.group
        if group >= 0:
            if const_expr(v.gather):
                listed = fetch_lists(places, sources, receive(places, number), listed, v)
            ptx.wait(places.wanted, number & 1)
            index += clusters
            if order.counter != 0:
                index = _increment(order.counter)
        number += 1
    if order.counter != 0:
        is_last = _increment(order.counter + 4) == clusters - 1
        ptx.store_global(order.counter + 4 * Int64(lane), Int32(0), is_last & (lane < 2), 32)
