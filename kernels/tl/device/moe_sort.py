"""A stable counting sort of assignments by expert. Assignment i is choice i % k of token i // k.

It writes `offs` [E], each expert's last row; `sources` [rows], each row's token; and `places`
[assignments], each assignment's row, or -1 if its id is no expert's. Rows past the last offset get
no source. `V.block_m` is the ids in a chunk, and `V.block_groups` the bins of a histogram.

Assignments that fit one chunk take `by_rank` alone. More take `sort_chunks`, then `place_chunks`.
"""

import triton
import triton.language as tl

from gemmtune.kernels.tl.device.chain import await_previous

_DEEP, _WIDE = tl.constexpr(8), tl.constexpr(128)  # ids for each thread, and threads


@triton.jit
def _expert_of(
    ids: tl.tensor, index: tl.tensor, count: tl.tensor, experts: tl.tensor, NONE: tl.constexpr
) -> tl.tensor:
    """Load ids, with `NONE` for any that is no expert's. An int64 id cannot wrap into range."""
    given = tl.load(ids + index, index < count, other=-1)
    return tl.where((given >= 0) & (given < experts), given, NONE).to(tl.int32)


@triton.jit
def by_rank(
    ids: tl.tensor, sizes: tl.tuple, tables: tl.tuple, V: tl.constexpr, EPILOGUE: tl.constexpr
) -> None:
    await_previous(V)
    place_by_rank(ids, sizes, tables, V)


@triton.jit
def place_by_rank(ids: tl.tensor, sizes: tl.tuple, tables: tl.tuple, V: tl.constexpr) -> None:
    """Write `V.block_k` of the tables' entries: first the assignments', then the experts'.

    Each is a count of the smaller keys, where a key is expert x chunk length + position.
    """
    count, top_k, experts = sizes
    offs, sources, places = tables
    entry = tl.program_id(0) * V.block_k + tl.arange(0, V.block_k)
    expert = _expert_of(ids, entry, count, experts, V.block_groups)
    key = tl.where(entry < count, expert * V.block_m + entry, (entry - count + 1) * V.block_m)
    piece = tl.arange(0, _DEEP)[:, None, None] * _WIDE + tl.arange(0, _WIDE)[None, None, :]
    smaller = tl.zeros((V.block_k, _WIDE), tl.int32)
    for start in tl.range(0, count, _DEEP * _WIDE):
        others = _expert_of(ids, start + piece, count, experts, V.block_groups) * V.block_m
        smaller -= tl.sum((others + start + piece - key[None, :, None]) >> 31, 0)
    row = tl.sum(smaller, 1)
    tl.store(places + entry, tl.where(expert < experts, row, -1), entry < count)
    tl.store(sources + row, entry // top_k, expert < experts)
    tl.store(offs + entry - count, row, (entry >= count) & (entry < count + experts))


@triton.jit
def _sorted(keys: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Sort keys with a bitonic network, which has an axis for each bit of a position.

    A key's partner is their sum less itself. `tl.sort` takes a xor, which is interpreted in Python.
    """
    position = tl.arange(0, 1 << BITS).reshape([2] * BITS)
    keys = keys.reshape([2] * BITS)
    for run in tl.static_range(1, BITS + 1):
        for bit in tl.static_range(run - 1, -1, -1):
            partner = tl.sum(keys, BITS - 1 - bit, keep_dims=True) - keys
            upper = (position >> bit ^ position >> run) & 1 == 1
            keys = tl.where(upper, tl.maximum(keys, partner), tl.minimum(keys, partner))
    return keys.reshape(1 << BITS)


@triton.jit
def sort_chunks(
    ids: tl.tensor, sizes: tl.tuple, scratch: tl.tuple, V: tl.constexpr, EPILOGUE: tl.constexpr
) -> None:
    await_previous(V)
    sort_chunk(ids, sizes, scratch, V)


@triton.jit
def sort_chunk(ids: tl.tensor, sizes: tl.tuple, scratch: tl.tuple, V: tl.constexpr) -> None:
    """Store a chunk's histogram and its sorted keys: expert x chunk length + position."""
    count, _, experts = sizes
    keys, counts = scratch
    chunk = tl.program_id(0)
    lane = tl.arange(0, V.block_m)
    expert = _expert_of(ids, chunk * V.block_m + lane, count, experts, V.block_groups)
    found = tl.histogram(expert % V.block_groups, V.block_groups, expert < experts)
    bins = tl.arange(0, V.block_groups)
    tl.store(counts + chunk.to(tl.int64) * V.block_groups + bins, found.to(tl.int16))
    tl.store(keys + chunk * V.block_m + lane, _sorted(expert * V.block_m + lane, V.chunk_bits))


@triton.jit
def place_chunks(
    scratch: tl.tuple, sizes: tl.tuple, tables: tl.tuple, V: tl.constexpr, EPILOGUE: tl.constexpr
) -> None:
    """Write the tables. Each block sums all the histograms, then places a run of chunks."""
    await_previous(V)
    keys, counts = scratch
    count, top_k, experts = sizes
    offs, sources, places = tables
    chunks = tl.cdiv(count, V.block_m)
    share = tl.cdiv(chunks, tl.num_programs(0))
    first = tl.program_id(0) * share
    bins = tl.arange(0, V.block_groups)

    totals = tl.zeros((V.block_groups,), tl.int32)
    earlier = tl.zeros((V.block_groups,), tl.int32)
    for base in tl.range(0, chunks, V.block_n):
        some = base + tl.arange(0, V.block_n)[:, None]
        address = counts + some.to(tl.int64) * V.block_groups + bins[None, :]
        found = tl.load(address, some < chunks, other=0).to(tl.int32)
        totals += tl.sum(found, 0)
        earlier += tl.sum(tl.where(some < first, found, 0), 0)
    ends = tl.cumsum(totals, 0)
    tl.store(offs + bins, ends, bins < tl.where(first == 0, experts, 0))

    next_rows = ends - totals + earlier
    lane = tl.arange(0, V.block_m)
    for step in tl.range(first, tl.minimum(first + share, chunks)):
        chunk = tl.cast(step, tl.int32)
        own = tl.load(counts + chunk.to(tl.int64) * V.block_groups + bins).to(tl.int32)
        key = tl.load(keys + chunk * V.block_m + lane)
        expert, index = key // V.block_m, chunk * V.block_m + key % V.block_m
        shifts = next_rows - (tl.cumsum(own, 0) - own)
        row = lane + tl.gather(shifts, expert % V.block_groups, 0)
        routed = expert < experts
        tl.store(sources + row, index // top_k, routed)
        tl.store(places + index, tl.where(routed, row, -1), index < count)
        next_rows += own
