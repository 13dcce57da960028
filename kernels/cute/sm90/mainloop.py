"""The mainloop of one consumer warpgroup over one tile."""

from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Constexpr, Int32, const_expr, cute

from gemmtune.kernels.cute.sm90 import ptx
from gemmtune.kernels.cute.sm90.smem import (
    Places,
    Tile,
    floor_div,
    last_parts,
    next_stage,
    steps_of,
)
from gemmtune.kernels.cute.variant import LINE_BYTES, MMA_K, SLAB, Operand, Variant


class Consumer(NamedTuple):
    """A warpgroup, its descriptors' low words for stage 0, and where this lane frees a stage."""

    warpgroup: Int32
    tall: Int32
    wide: Int32
    empty: Int32


def _slab_bytes(operand: Operand) -> int:
    return SLAB * LINE_BYTES if operand.k_major else operand.block_bytes


def _descriptor(address: Int32, operand: Operand) -> Int32:
    """The low word of WGMMA's descriptor of an operand in shared memory."""
    between_blocks = 1 if operand.k_major else operand.block_bytes >> 4
    # In a cluster, the high bits of a shared address name the block.
    return ((address + operand.offset) >> 4 & 0x3FFF) + (between_blocks << 16)


def make_consumer(places: Places, warpgroup: Int32, v: Variant) -> Consumer:
    tall = places.stages + warpgroup * (0 if v.pingpong else v.slabs) * _slab_bytes(v.tall)
    empty = places.empty
    if v.cluster > 1:
        empty = ptx.in_block(empty, cute.arch.lane_idx() & (v.cluster - 1))
    return Consumer(warpgroup, _descriptor(tall, v.tall), _descriptor(places.stages, v.wide), empty)


def _k_offset(operand: Operand, part: Any) -> Any:
    """The offset of a stage's `part`-th 16 of K, in the descriptor's units of 16 bytes."""
    if operand.k_major:
        return (part >> 2) * (operand.block_bytes >> 4) + (part & 3) * (2 * MMA_K >> 4)
    return part * (MMA_K * LINE_BYTES >> 4)


def _registers(slab: int, width: int, v: Variant) -> range:
    return range(slab * v.slab_registers, slab * v.slab_registers + width // 2)


def _issue(
    acc: Any, me: Consumer, stage: Int32, parts: Any, accumulate: Boolean, width: int, v: Variant
) -> None:
    """Issue one group of WGMMAs, over these of the stage's parts."""
    sums = [[acc[i] for i in _registers(slab, width, v)] for slab in range(v.slabs)]
    shift, majors = stage * (v.stage_bytes >> 4), (v.tall.k_major, v.wide.k_major)
    ptx.wgmma_fence()
    for part in parts:
        wide = me.wide + shift + _k_offset(v.wide, part)
        for slab in range(v.slabs):
            tall = me.tall + shift + (_k_offset(v.tall, part) + (slab * _slab_bytes(v.tall) >> 4))
            sums[slab] = ptx.wgmma(sums[slab], (tall, wide), majors, accumulate, v.dtype)
        accumulate = Boolean(True)
    ptx.wgmma_commit()
    for slab in range(v.slabs):
        for i, value in zip(_registers(slab, width, v), sums[slab], strict=True):
            acc[i] = value


def _free(me: Consumer, stage: Int32, when: Boolean, v: Variant) -> None:
    """Tell every loader in the cluster that this warp has read the stage."""
    arrive = ptx.arrive_in_cluster if v.cluster > 1 else ptx.arrive
    arrive(me.empty + 8 * stage, when & (cute.arch.lane_idx() < v.cluster))


@cute.jit
def _run_steps(
    acc: Any, places: Places, me: Consumer, tile: Tile, done: Int32, width: Constexpr, v: Constexpr
) -> None:
    """Run all of a tile's K steps at one WGMMA width."""
    laps = floor_div(done, v.stages)
    stage, parity = done - laps * v.stages, laps & 1
    previous = stage
    whole = steps_of(tile, v) - int(v.form == "ragged_k")
    for step in cutlass.range(whole, unroll=1):
        ptx.wait(places.full + 8 * stage, parity)
        if const_expr(v.gather):
            ptx.fence_thread_writes()
        _issue(acc, me, stage, tuple(range(v.block_k // MMA_K)), step > 0, width, v)
        ptx.wgmma_wait(1)
        _free(me, previous, step > 0, v)
        previous = stage
        stage, parity = next_stage(stage, parity, v)
    if const_expr(v.form == "ragged_k"):
        ptx.wait(places.full + 8 * stage, parity)
        for part in cutlass.range(last_parts(tile, v), unroll=1):
            _issue(acc, me, stage, (part,), whole + part > 0, width, v)
            ptx.wgmma_wait(1)
            _free(me, previous, (whole > 0) & (part == 0), v)
        previous = stage
    if const_expr(v.pingpong):
        ptx.arrive(places.turn + 8 * (me.warpgroup ^ 1), cute.arch.lane_idx() == 0)
    ptx.wgmma_wait(0)
    _free(me, previous, Boolean(True), v)


@cute.jit
def multiply(
    acc: Any, places: Places, me: Consumer, tile: Tile, done: Int32, widths: Constexpr, v: Constexpr
) -> None:
    """Multiply a tile at the least of `widths` that holds it. `done` counts earlier steps."""
    if const_expr(len(widths) == 1):
        _run_steps(acc, places, me, tile, done, widths[0], v)
    else:
        half = len(widths) // 2
        if tile.m1 - tile.m0 <= widths[half - 1]:
            multiply(acc, places, me, tile, done, widths[:half], v)
        else:
            multiply(acc, places, me, tile, done, widths[half:], v)
