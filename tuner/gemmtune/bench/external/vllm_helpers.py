"""Triton kernels that stand in for the compiled helpers of vLLM's layer, one launch for each.

They sort the choices by expert, quantise, apply SwiGLU and sum a token's results. Only sorting over
1,024 choices takes two launches, as vLLM's does. Under expert parallelism, the sort and the sum
read the map of experts themselves, and skip the other ranks' choices.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 128  # columns to a scale
CHUNK = 1024  # choices that one program sorts


@triton.jit
def _chosen(ids: tl.tensor, expert_map: tl.tensor, index: tl.tensor, count: tl.tensor) -> tl.tensor:
    """This rank's expert for each choice, or -1."""
    chosen = tl.load(ids + index, mask=index < count, other=-1)
    if expert_map is not None:
        chosen = tl.load(expert_map + chosen, mask=chosen >= 0, other=-1)
    return chosen


@triton.jit
def _align_few(
    ids: tl.tensor,
    expert_map: tl.tensor,
    sorted_ids: tl.tensor,
    tile_experts: tl.tensor,
    total: tl.tensor,
    choices: tl.tensor,
    TILE: tl.constexpr,
    EXPERTS: tl.constexpr,
    CHOICES: tl.constexpr,
) -> None:
    """One program for each expert places that expert's choices, and pads them to whole tiles."""
    expert, index = tl.program_id(0), tl.arange(0, CHOICES)
    chosen = _chosen(ids, expert_map, index, choices)
    mine = chosen == expert
    count = tl.sum(mine.to(tl.int32))
    if (count > 0) | (expert == 0):
        counts = tl.histogram(tl.maximum(chosen, 0), EXPERTS, mask=chosen >= 0)
        padded = (counts + TILE - 1) // TILE * TILE
        start = tl.sum(tl.where(tl.arange(0, EXPERTS) < expert, padded, 0))
        if expert == 0:
            tl.store(total, tl.sum(padded))
        tl.store(sorted_ids + start + tl.cumsum(mine.to(tl.int32), 0) - 1, index, mask=mine)
        tiles, padding = (count + TILE - 1) // TILE, count + tl.arange(0, TILE)
        tl.store(sorted_ids + start + padding, choices, mask=padding < tiles * TILE)
        tl.store(tile_experts + start // TILE + index, expert, mask=index < tiles)


@triton.jit
def _count(
    ids: tl.tensor,
    expert_map: tl.tensor,
    counts: tl.tensor,
    sorted_ids: tl.tensor,
    choices: tl.tensor,
    places: tl.tensor,
    share: tl.tensor,
    EXPERTS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Count each chunk's choices by expert, and mark the chunk's share of the places as padding."""
    chunk = tl.program_id(0)
    index = chunk * CHUNK + tl.arange(0, CHUNK)
    chosen = _chosen(ids, expert_map, index, choices)
    found = tl.histogram(tl.maximum(chosen, 0), EXPERTS, mask=chosen >= 0)
    tl.store(counts + chunk * EXPERTS + tl.arange(0, EXPERTS), found)
    for first in range(0, share, CHUNK):
        place = chunk * share + first + tl.arange(0, CHUNK)
        tl.store(sorted_ids + place, choices, mask=place < places)


@triton.jit
def _place(
    ids: tl.tensor,
    expert_map: tl.tensor,
    counts: tl.tensor,
    cursors: tl.tensor,
    sorted_ids: tl.tensor,
    tile_experts: tl.tensor,
    total: tl.tensor,
    choices: tl.tensor,
    tiles: tl.tensor,
    share: tl.tensor,
    TILE: tl.constexpr,
    EXPERTS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Place each chunk's choices, and name the experts of the chunk's share of the tiles."""
    chunk, chunks, experts = tl.program_id(0), tl.num_programs(0), tl.arange(0, EXPERTS)
    sizes, before = tl.zeros([EXPERTS], tl.int32), tl.zeros([EXPERTS], tl.int32)
    for first in range(0, chunks, 32):
        other = first + tl.arange(0, 32)[:, None]
        found = tl.load(counts + other * EXPERTS + experts[None, :], mask=other < chunks, other=0)
        sizes += tl.sum(found, 0)
        before += tl.sum(tl.where(other < chunk, found, 0), 0)
    padded = (sizes + TILE - 1) // TILE * TILE
    ends = tl.cumsum(padded, 0)
    tl.store(cursors + chunk * EXPERTS + experts, ends - padded + before)
    if chunk == 0:
        tl.store(total, tl.sum(padded))
    for first in range(0, share, 32):
        tile = chunk * share + first + tl.arange(0, 32)
        owner = tl.sum((ends[None, :] <= tile[:, None] * TILE).to(tl.int32), 1)
        tl.store(tile_experts + tile, owner, mask=tile < tiles)
    tl.debug_barrier()
    index = chunk * CHUNK + tl.arange(0, CHUNK)
    chosen = _chosen(ids, expert_map, index, choices)
    cursor = cursors + chunk * EXPERTS + chosen
    place = tl.atomic_add(cursor, 1, mask=chosen >= 0, sem="relaxed")
    tl.store(sorted_ids + place, index, mask=chosen >= 0)


def moe_align_block_size(
    ids: Tensor,
    tile: int,
    experts: int,
    expert_map: Tensor | None,
    ignore_invalid_experts: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the choices sorted into padded tiles, each tile's expert, and the places in use.

    The buffers have vLLM's sizes, which decide its GEMMs' grids. `experts` counts all ranks'.
    """
    assert expert_map is None or ignore_invalid_experts
    choices = ids.numel()
    places = choices + experts * (tile - 1)
    if choices < experts:
        places = min(choices * tile, places)
    tiles, bins = triton.cdiv(places, tile), max(32, triton.next_power_of_2(experts))
    sorted_ids, tile_experts, total = (ids.new_empty(size) for size in (places, tiles, 1))
    results = sorted_ids, tile_experts, total
    if choices <= CHUNK:
        width = max(128, triton.next_power_of_2(choices))
        _align_few[(experts,)](ids, expert_map, *results, choices, tile, bins, width)
        return results
    chunks = triton.cdiv(choices, CHUNK)
    counts, cursors = ids.new_empty(chunks, bins), ids.new_empty(chunks, bins)
    chosen, share = (ids, expert_map), triton.cdiv(places, chunks)
    _count[(chunks,)](*chosen, counts, sorted_ids, choices, places, share, bins, CHUNK, num_warps=8)
    sizes = choices, tiles, triton.cdiv(tiles, chunks)
    _place[(chunks,)](*chosen, counts, cursors, *results, *sizes, tile, bins, CHUNK, num_warps=8)
    return results


@triton.jit
def _quantise(
    source: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    blocks: tl.tensor,
    WIDTH: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK: tl.constexpr,
    SHARE: tl.constexpr,
) -> None:
    """Each program quantises `SHARE` blocks."""
    block = tl.program_id(0).to(tl.int64) * SHARE + tl.arange(0, SHARE)
    inside, column = (block < blocks)[:, None], tl.arange(0, BLOCK)[None, :]
    if GATED:
        start = block // (WIDTH // BLOCK) * (2 * WIDTH) + block % (WIDTH // BLOCK) * BLOCK
        at = source + start[:, None] + column
        gate = tl.load(at, mask=inside, other=0.0).to(tl.float32)
        x = gate * tl.sigmoid(gate) * tl.load(at + WIDTH, mask=inside, other=0.0).to(tl.float32)
    else:
        x = tl.load(source + block[:, None] * BLOCK + column, mask=inside, other=0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(x), 1), 1e-10) / 448.0
    tl.store(scales + block, scale, mask=block < blocks)
    x = tl.clamp(x * (1.0 / scale)[:, None], -448.0, 448.0)
    tl.store(values + block[:, None] * BLOCK + column, x.to(values.dtype.element_ty), mask=inside)


def quantise(source: Tensor, *, gated: bool) -> tuple[Tensor, Tensor]:
    """Return contiguous rows, or their SwiGLU if `gated`, as e4m3 values and their scales."""
    rows, width = len(source), source.shape[1] >> gated
    values = source.new_empty(rows, width, dtype=torch.float8_e4m3fn)
    scales = source.new_empty(rows, width // BLOCK, dtype=torch.float32)
    blocks, share = scales.numel(), 8 if values.numel() < 1 << 20 else 16
    grid = (triton.cdiv(blocks, share),)
    _quantise[grid](source, values, scales, blocks, width, gated, BLOCK, share)
    return values, scales


@triton.jit
def _swiglu(source: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    at, inside = source + row * (2 * WIDTH) + column, column < WIDTH
    gate = tl.load(at, mask=inside, other=0.0).to(tl.float32)
    x = gate * tl.sigmoid(gate) * tl.load(at + WIDTH, mask=inside, other=0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, x.to(out.dtype.element_ty), mask=inside)


def swiglu(source: Tensor) -> Tensor:
    """Return the SwiGLU of contiguous rows."""
    rows, width = len(source), source.shape[1] // 2
    out, columns = source.new_empty(rows, width), min(1024, triton.next_power_of_2(width))
    grid = rows, triton.cdiv(width, columns)
    _swiglu[grid](source, out, width, columns, num_warps=max(columns // 256, 1))
    return out


@triton.jit
def _sum(
    source: tl.tensor,
    out: tl.tensor,
    ids: tl.tensor,
    expert_map: tl.tensor,
    HIDDEN: tl.constexpr,
    TOP_K: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros([COLUMNS], tl.float32)
    for choice in tl.static_range(TOP_K):
        at = source + (token * TOP_K + choice) * HIDDEN + column
        inside = column < HIDDEN
        if expert_map is not None:
            inside &= _chosen(ids, expert_map, token * TOP_K + choice, (token + 1) * TOP_K) >= 0
        total += tl.load(at, mask=inside, other=0.0).to(tl.float32)
    tl.store(out + token * HIDDEN + column, total.to(out.dtype.element_ty), mask=column < HIDDEN)


def sum_choices(results: Tensor, ids: Tensor, expert_map: Tensor | None) -> Tensor:
    """Sum [T, k, H] over this rank's choices."""
    tokens, top_k, hidden = results.shape
    out, columns = results.new_empty(tokens, hidden), 1024 if tokens >= 64 else 256
    grid = tokens, triton.cdiv(hidden, columns)
    _sum[grid](results, out, ids, expert_map, hidden, top_k, columns, num_warps=columns // 256)
    return out
