"""The mainloop of one consumer warpgroup over one tile."""

import itertools
from typing import Any

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, const_expr, cute

from gemmtune.kernels.cute.sm90 import ptx, scales
from gemmtune.kernels.cute.sm90.consumer import (
    Consumer,
    await_stage,
    free,
    k_offset,
    registers_of,
    slab_bytes,
    stage_after,
)
from gemmtune.kernels.cute.sm90.edges import clear_edges
from gemmtune.kernels.cute.sm90.packed import run_packed_steps
from gemmtune.kernels.cute.sm90.smem import (
    Places,
    Tile,
    first_k,
    last_parts,
    next_stage,
    steps_of,
)
from gemmtune.kernels.cute.variant import (
    LINE_BYTES,
    MMA_K_BYTES,
    SLAB,
    Variant,
)


def _issue(
    acc: Any, me: Consumer, stage: Int32, parts: Any, accumulate: Boolean, width: int, v: Variant
) -> None:
    """Issue one group of WGMMAs, over these of the stage's parts."""
    sums = [[acc[i] for i in registers_of(slab, width, v)] for slab in range(v.slabs)]
    shift, majors = stage * (v.stage_bytes >> 4), (v.tall.k_major, v.wide.k_major)
    ptx.wgmma_fence()
    for part in parts:
        wide = me.wide + shift + k_offset(v.wide, part)
        for slab in range(v.slabs):
            tall = me.tall + shift + (k_offset(v.tall, part) + (slab * slab_bytes(v.tall) >> 4))
            sums[slab] = ptx.wgmma(sums[slab], (tall, wide), majors, accumulate, v.dtype)
        accumulate = Boolean(True)
    ptx.wgmma_commit()
    for slab in range(v.slabs):
        for i, value in zip(registers_of(slab, width, v), sums[slab], strict=True):
            acc[i] = value


def _chunks(width: int, v: Variant) -> list[range]:
    """The equal parts of the wide axis that take turns in the registers for a period's sums."""
    size = min(width, v.mma_width)
    return [range(start, start + size) for start in range(0, width, size)]


def _parts_in_period(v: Variant) -> int:
    return v.block_k * v.a.item_bytes // v.periods // MMA_K_BYTES


def _start_period(
    old: list | None, me: Consumer, stage: Int32, parts: range, slab: int, chunk: range, v: Variant
) -> list[Float32]:
    """Issue the WGMMAs of a period's parts, slab and chunk, and return their sums' registers.

    Those must be the `old` sums' registers. If ptxas could see that the old sums are not added to,
    it would take other registers, in order to start sooner, and spill the totals.
    """
    shift = stage * (v.stage_bytes >> 4)
    sums, accumulate = (old, stage < 0) if old else (ptx.unset(len(chunk) // 2), Boolean(False))
    ptx.wgmma_fence()
    for part in parts:
        tall = me.tall + shift + (k_offset(v.tall, part) + (slab * SLAB * LINE_BYTES >> 4))
        wide = me.wide + shift + (k_offset(v.wide, part) + (chunk.start * LINE_BYTES >> 4))
        sums = ptx.wgmma(sums, (tall, wide), (True, True), accumulate, v.dtype)
        accumulate = Boolean(True)
    ptx.wgmma_commit()
    return sums


def _factors(me: Consumer, stage: Int32, period: int, slab: int, chunk: range, v: Variant) -> list:
    """What multiplies each register of a period's sums."""
    shift = stage * v.scale_bytes + period * v.period_bytes
    talls = [slab * SLAB, slab * SLAB + 8]
    keys = [(tall, start + i) for start in chunk[::8] for tall in talls for i in (0, 1)]
    by_tall = scales.read_scales(me.scales[0] + shift, 0, talls, v)
    by_wide = scales.read_scales(me.scales[1] + shift, 1, [key[1] for key in keys], v)
    if by_tall and by_wide:
        return [by_tall[tall] * by_wide[wide] for tall, wide in keys]
    return [by_tall.get(tall, by_wide.get(wide, Float32(1))) for tall, wide in keys]


def _promote_stage(
    acc: Any, me: Consumer, stage: Int32, parts: int, width: int, v: Variant
) -> None:
    """Add the first `parts` of each period in a stage of FP8 operands to the totals, and free it.

    The other warpgroup's WGMMAs run while this one promotes.
    """
    turns = list(itertools.product(range(v.periods), range(v.slabs), _chunks(width, v)))
    sums = None
    for period, slab, chunk in turns:
        start = period * _parts_in_period(v)
        sums = _start_period(sums, me, stage, range(start, start + parts), slab, chunk, v)
        factors = _factors(me, stage, period, slab, chunk, v)
        ptx.wgmma_wait(0)
        if (period, slab, chunk) == turns[-1]:
            free(me, stage, Boolean(True), v)
        sums, first = ptx.pin(sums), slab * v.slab_registers + chunk.start // 2
        for i, (term, factor) in enumerate(zip(sums, factors, strict=True), first):
            acc[i] = ptx.fma(term, factor, acc[i])


def _clear(acc: Any, width: int, v: Variant) -> None:
    for slab in range(v.slabs):
        for i in registers_of(slab, width, v):
            acc[i] = Float32(0)


@cute.jit
def _run_fp8_steps(
    acc: Any, places: Places, me: Consumer, tile: Tile, done: Int32, width: Constexpr, v: Constexpr
) -> None:
    """Run all of a tile's K steps at one WGMMA width, promoting each period."""
    stage, parity = stage_after(done, v)
    _clear(acc, width, v)
    steps = steps_of(tile, v)
    for step in cutlass.range(steps - int(v.clears_edges), unroll=1):
        await_stage(places, stage, parity, v)
        if const_expr(v.pingpong):  # the last stage has come, so the next tile may begin
            is_last = (step == steps - 1) & (cute.arch.lane_idx() == 0)
            ptx.arrive(places.turn + 8 * (me.warpgroup ^ 1), is_last)
        _promote_stage(acc, me, stage, _parts_in_period(v), width, v)
        stage, parity = next_stage(stage, parity, v)
    if const_expr(v.clears_edges):
        ptx.wait(places.full + 8 * stage, parity)
        if const_expr(v.pingpong):
            ptx.arrive(places.turn + 8 * (me.warpgroup ^ 1), cute.arch.lane_idx() == 0)
        clear_edges(places, me.warpgroup, tile, steps - 1, stage, v)
        for parts in cutlass.range_constexpr(1, _parts_in_period(v) + 1):
            if last_parts(tile, v) == parts:
                _promote_stage(acc, me, stage, parts, width, v)


@cute.jit
def sit_out(places: Places, me: Consumer, tile: Tile, done: Int32, v: Constexpr) -> None:
    """Free each stage of a tile in which this warpgroup has no rows."""
    stage, parity = stage_after(done, v)
    for _ in cutlass.range(steps_of(tile, v), unroll=1):
        ptx.wait(places.full + 8 * stage, parity)
        free(me, stage, Boolean(True), v)
        stage, parity = next_stage(stage, parity, v)


@cute.jit
def _run_steps(
    acc: Any, places: Places, me: Consumer, tile: Tile, done: Int32, width: Constexpr, v: Constexpr
) -> None:
    """Run all of a tile's K steps at one WGMMA width."""
    stage, parity = stage_after(done, v)
    previous = stage
    whole = steps_of(tile, v) - int(v.form == "ragged_k")
    for step in cutlass.range(whole, unroll=1):
        await_stage(places, stage, parity, v)
        _issue(acc, me, stage, tuple(range(_parts_in_period(v))), step > 0, width, v)
        ptx.wgmma_wait(1)
        free(me, previous, step > 0, v)
        previous = stage
        stage, parity = next_stage(stage, parity, v)
    if const_expr(v.form == "ragged_k"):
        await_stage(places, stage, parity, v)
        if const_expr(v.clears_edges):
            clear_edges(places, me.warpgroup, tile, whole, stage, v)
        for part in cutlass.range(last_parts(tile, v), unroll=1):
            _issue(acc, me, stage, (part,), whole + part > 0, width, v)
            ptx.wgmma_wait(1)
            free(me, previous, (whole > 0) & (part == 0), v)
        previous = stage
    if const_expr(v.pingpong):
        ptx.arrive(places.turn + 8 * (me.warpgroup ^ 1), cute.arch.lane_idx() == 0)
    ptx.wgmma_wait(0)
    free(me, previous, Boolean(True), v)


@cute.jit
def clear_first_step(places: Places, me: Consumer, tile: Tile, done: Int32, v: Constexpr) -> None:
    """Clear the bytes that come before the tile's group, if it starts within 16."""
    if first_k(tile, v) < tile.k0:
        stage, parity = stage_after(done, v)
        ptx.wait(places.full + 8 * stage, parity)
        clear_edges(places, me.warpgroup, tile, Int32(0), stage, v)


@cute.jit
def multiply(
    acc: Any, at: tuple, me: Consumer, tile: Tile, done: Int32, widths: Constexpr, v: Constexpr
) -> None:
    """Multiply a tile at the least of `widths` that holds it.

    `at` is the `Places` and, for packed weights, whether any scale is large. `done` counts earlier
    steps.
    """
    if const_expr(len(widths) == 1 and v.packed):
        run_packed_steps(acc, at, me, done, widths[0], v)
    elif const_expr(len(widths) == 1):
        (_run_fp8_steps if const_expr(v.scales) else _run_steps)(
            acc, at[0], me, tile, done, widths[0], v
        )
    else:
        half = len(widths) // 2
        if tile.m1 - tile.m0 <= widths[half - 1]:
            multiply(acc, at, me, tile, done, widths[:half], v)
        else:
            multiply(acc, at, me, tile, done, widths[half:], v)
