"""Finds each tile's place. The GEMM reads the group offsets here, and nowhere else.

Tiles are numbered group by group. Within a group they run down bands of `band` row tiles, so that
the blocks in flight share operands in L2. A `plan` holds one lane for each group:
(group, start, end, first tile, tile count).
"""

import triton
import triton.language as tl


@triton.jit
def _bounds(offs: tl.tensor, group: tl.tensor, groups: tl.tensor, length: tl.tensor) -> tl.tuple:
    """Where each group starts and ends on the ragged axis."""
    # Clamped, so that offsets that decrease or overshoot never lead out of bounds.
    live = group < groups
    start = tl.load(offs + group - 1, live & (group > 0), other=0)
    end = tl.load(offs + group, live, other=0)
    start = tl.minimum(tl.maximum(start, 0), length)
    return start, tl.minimum(tl.maximum(end, start), length)


@triton.jit
def _plan_ragged_k(offs: tl.tensor, sizes: tl.tuple, V: tl.constexpr) -> tl.tuple:
    """The plan under ragged K, with the groups in the order that `V.order` names."""
    groups, m, n, k = sizes
    rank = tl.arange(0, V.block_groups)
    group = rank
    place = rank
    if V.order != 0:
        # Dealing tiles out in order of cost gives every block nearly the same work.
        start, end = _bounds(offs, rank, groups, k)
        cost = tl.minimum(tl.cdiv(end - start, V.block_k), 1 << 18)
        keys = tl.sort(tl.where(rank < groups, cost, -1) * V.block_groups + rank, descending=True)
        group = keys & (V.block_groups - 1)
    if V.order == 2:
        # Small groups are bound by their stores and large ones by arithmetic: overlap the two.
        place = tl.where(2 * rank < groups, 2 * rank, 2 * (groups - rank) - 1)
    start, end = _bounds(offs, group, groups, k)
    count = tl.where(rank < groups, tl.cdiv(m, V.block_m) * tl.cdiv(n, V.block_n), 0)
    return group, start, end, place * count, count


@triton.jit
def make_plan(offs: tl.tensor, sizes: tl.tuple, V: tl.constexpr) -> tl.tuple:
    """The plan of which tiles each group has, and the number of all tiles."""
    groups, m, n, _ = sizes
    if V.ragged_k:
        plan = _plan_ragged_k(offs, sizes, V)
    elif V.ragged:
        group = tl.arange(0, V.block_groups)
        if V.ragged_m:
            start, end = _bounds(offs, group, groups, m)
            count = tl.cdiv(end - start, V.block_m) * tl.cdiv(n, V.block_n)
        else:
            start, end = _bounds(offs, group, groups, n)
            count = tl.cdiv(m, V.block_m) * tl.cdiv(end - start, V.block_n)
        plan = (group, start, end, tl.cumsum(count, 0) - count, count)
    else:
        plan = ()
    if V.ragged_m or V.ragged_n:
        tiles = tl.sum(plan[4])
    else:
        tiles = groups * tl.cdiv(m, V.block_m) * tl.cdiv(n, V.block_n)
    return plan, tiles


@triton.jit
def locate(
    tile: tl.tensor, plan: tl.tuple, sizes: tl.tuple, band: tl.tensor, V: tl.constexpr
) -> tl.tuple:
    """A tile's group, its first row, column and K index, and where the ragged axis ends."""
    _, m, n, _ = sizes
    tiles_m = tl.cdiv(m, V.block_m)
    tiles_n = tl.cdiv(n, V.block_n)
    if V.ragged:
        ids, starts, ends, firsts, counts = plan
        mine = (firsts <= tile) & (tile < firsts + counts)
        # Two packed sums cost half the barriers of four.
        where = tl.sum(tl.where(mine, ids.to(tl.int64) << 32 | (tile - firsts), 0))
        span = tl.sum(tl.where(mine, starts.to(tl.int64) << 32 | ends, 0))
        group, index = (where >> 32).to(tl.int32), where.to(tl.int32)
        start, end = (span >> 32).to(tl.int32), span.to(tl.int32)
    else:
        group = tile // (tiles_m * tiles_n)
        index = tile - group * tiles_m * tiles_n
        start, end = tile * 0, tile * 0
    if V.ragged_m:
        tiles_m = tl.cdiv(end - start, V.block_m)
    if V.ragged_n:
        tiles_n = tl.cdiv(end - start, V.block_n)

    first = index // (band * tiles_n) * band
    height = tl.maximum(tl.minimum(tiles_m - first, band), 1)
    index -= first * tiles_n
    m0 = (first + index % height) * V.block_m
    n0 = index // height * V.block_n
    k0 = tile * 0
    if V.ragged_m:
        m0 += start
    if V.ragged_n:
        n0 += start
    if V.ragged_k:
        k0 = start
    return group, m0, n0, k0, end


@triton.jit
def steps_of(k0: tl.tensor, end: tl.tensor, k: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """K steps in a tile. An empty group takes one, over zeros, so that it is still stored."""
    if V.ragged_k:
        steps = tl.maximum(tl.cdiv(end - k0, V.block_k), 1)
    else:
        steps = tl.cdiv(k, V.block_k)
    return steps


@triton.jit
def steps_of_block(plan: tl.tuple, tiles: tl.tensor, k: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """K steps in all the tiles that this block takes, which is every `num_programs`-th."""
    blocks = tl.num_programs(0)
    lead = blocks - 1 - tl.program_id(0)
    if V.ragged_k:
        _, starts, ends, firsts, counts = plan
        taken = (firsts + counts + lead) // blocks - (firsts + lead) // blocks
        steps = tl.sum(taken * steps_of(starts, ends, k, V))
    else:
        steps = (tiles + lead) // blocks * tl.cdiv(k, V.block_k)
    return steps
