"""The mainloop for packed weights, which are decoded into the registers of WGMMA's tall operand.

The weights' tile lies in a stage as the checkpoint has it. A *block* is the 32 values of a line
that share a scale, in 16 bytes. The four lanes that hold a line each read all of a block, and
decode one byte of every word.
"""

from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Constexpr, Int32, const_expr, cute

from gemmtune.core.scaling import MX_BLOCK
from gemmtune.kernels.cute.sm90 import block_scales, decode, ptx
from gemmtune.kernels.cute.sm90.consumer import (
    Consumer,
    await_stage,
    free,
    k_offset,
    registers_of,
    stage_after,
)
from gemmtune.kernels.cute.sm90.smem import Places, next_stage, warp_in_group
from gemmtune.kernels.cute.variant import SLAB, WARP_TALL, Variant

BLOCK_BYTES = 16


class _Loop(NamedTuple):
    """What a mainloop is compiled for."""

    width: int
    has_large_scales: bool


class _Step(NamedTuple):
    """A step's stage, and where this thread's first line has its weights and its scales."""

    stage: Int32
    weights: Int32
    swizzle: Int32
    scales: Int32


def _step_at(places: Places, me: Consumer, number: Int32, stage: Int32, v: Variant) -> _Step:
    line = me.warpgroup * (v.slabs * SLAB) + WARP_TALL * warp_in_group()
    offset = (line + (cute.arch.lane_idx() >> 2)) * v.b.line_bytes
    return _Step(
        stage,
        places.stages + stage * v.stage_bytes + v.b.offset + offset,
        offset >> 3 & v.b.line_bytes - BLOCK_BYTES,
        block_scales.first_scale(places, me.warpgroup, v) + number * (v.block_k // MX_BLOCK),
    )


def _read(step: _Step, block: int, slab: int, v: Variant) -> list[tuple[list[Int32], Int32]]:
    """A block's words and its scale, for both of this thread's lines in a slab."""
    address = step.weights + (step.swizzle ^ block * BLOCK_BYTES)
    words = [ptx.load_words(address + (slab * SLAB + line) * v.b.line_bytes) for line in (0, 8)]
    return list(zip(words, block_scales.read(step.scales, slab, block, v), strict=True))


def _fragments(lines: list[tuple[list[Int32], Int32]], loop: _Loop) -> list[Int32]:
    """The tall operand's registers for a block: four for each of its two WGMMAs."""
    chosen = decode.selector(cute.arch.lane_idx() & 3)
    scaled = [(words, decode.factors(scale, loop.has_large_scales)) for words, scale in lines]
    return ptx.pin([decode.pair(words[i], chosen, by) for i in range(4) for words, by in scaled])


def _multiply_stage(
    acc: Any, me: Consumer, step: _Step, blocks: int, is_later: Boolean, loop: _Loop, v: Variant
) -> None:
    """Decode and multiply a stage's first `blocks`, one of a slab at a time, and free the stage.

    No WGMMA is left running: ptxas would keep its registers apart, for every width, throughout.
    """
    turns = [(block, slab) for block in range(blocks) for slab in range(v.slabs)]
    lines = _read(step, *turns[0], v)
    for turn, (block, slab) in enumerate(turns):
        coming = _read(step, *turns[turn + 1], v) if turn + 1 < len(turns) else []
        fragments, lines = _fragments(lines, loop), coming
        sums = [acc[i] for i in registers_of(slab, loop.width, v)]
        ptx.wgmma_fence()
        for part in (0, 1):
            wide = me.wide + step.stage * (v.stage_bytes >> 4) + k_offset(v.wide, 2 * block + part)
            adds = Boolean(True) if block or part else is_later
            sums = ptx.wgmma_from_registers(sums, fragments[4 * part :][:4], wide, adds)
        ptx.wgmma_commit()
        for i, value in zip(registers_of(slab, loop.width, v), sums, strict=True):
            acc[i] = value
        ptx.wgmma_wait(1 if coming else 0)
    free(me, step.stage, Boolean(True), v)


@cute.jit
def _run_steps(
    acc: Any, places: Places, me: Consumer, done: Int32, loop: Constexpr, v: Constexpr
) -> None:
    stage, parity = stage_after(done, v)
    blocks = v.block_k // MX_BLOCK
    whole, rest = divmod(v.blocks, blocks)
    for number in cutlass.range(whole, unroll=1):
        await_stage(places, stage, parity, v)
        step = _step_at(places, me, number, stage, v)
        _multiply_stage(acc, me, step, blocks, number > 0, loop, v)
        stage, parity = next_stage(stage, parity, v)
    if const_expr(rest > 0):
        await_stage(places, stage, parity, v)
        last = _step_at(places, me, Int32(whole), stage, v)
        _multiply_stage(acc, me, last, rest, Boolean(whole > 0), loop, v)


@cute.jit
def run_packed_steps(
    acc: Any, at: tuple, me: Consumer, done: Int32, width: Constexpr, v: Constexpr
) -> None:
    """Run all of a tile's K steps at one WGMMA width.

    `at` is the `Places`, and whether the warpgroup has any large scale in this tile.
    """
    places, has_large_scales = at
    if has_large_scales:
        _run_steps(acc, places, me, done, _Loop(width, True), v)
    else:
        _run_steps(acc, places, me, done, _Loop(width, False), v)
