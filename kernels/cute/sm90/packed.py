"""The mainloop for packed weights, which are decoded into the registers of WGMMA's tall operand.

The weights' tile lies in a stage as the checkpoint has it. A *block* is the 32 values of a line
that share a scale, in 16 bytes. The four lanes that hold a line each read all of a block, and
decode one byte of every word. Scales are too narrow for TMA, so those four lanes load them
together, a step ahead.
"""

from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Constexpr, Int32, Int64, const_expr, cute

from gemmtune.core.scaling import MX_BLOCK
from gemmtune.kernels.cute.sm90 import decode, ptx
from gemmtune.kernels.cute.sm90.consumer import (
    Consumer,
    free,
    k_offset,
    registers_of,
    stage_after,
)
from gemmtune.kernels.cute.sm90.scales import column_address
from gemmtune.kernels.cute.sm90.smem import (
    ScaleTensor,
    Sink,
    Tile,
    in_halves,
    next_stage,
    steps_of,
    warp_in_group,
)
from gemmtune.kernels.cute.variant import SLAB, Variant

BLOCK_BYTES = 16
SECTOR_BYTES = 32


class _Line(NamedTuple):
    """Where the scales of one of a thread's lines begin, and whether the tensor has that line."""

    address: Int64
    inside: Boolean


def _line(tensor: ScaleTensor, tile: Tile, line: Int32, n: Int32, v: Variant) -> _Line:
    column, half = in_halves(tile.n0, line, v.b)
    return _Line(column_address(tensor, tile, column, half, n, v), column < n)


@cute.jit
def prefetch_scales(tensor: ScaleTensor, tile: Tile, n: Int32, v: Constexpr) -> None:
    """Have a warp bring a tile's scales into L2."""
    last = (tile.k1 >> MX_BLOCK.bit_length() - 1) - 1
    for first in cutlass.range(0, v.block_n, 32, unroll=1):
        line = _line(tensor, tile, first + cute.arch.lane_idx(), n, v)
        for block in cutlass.range(0, last + SECTOR_BYTES, SECTOR_BYTES, unroll=1):
            distance = Int64(cutlass.min(block, last)) * tensor.depth_stride
            ptx.prefetch(line.address + distance, line.inside)


def _first_line(me: Consumer, v: Variant) -> Int32:
    """The first of this thread's lines. It has that and the eighth after it, in each slab."""
    own = 16 * warp_in_group() + (cute.arch.lane_idx() >> 2)
    return own + me.warpgroup * (0 if v.pingpong else v.slabs * SLAB)


def _across(v: Variant) -> int:
    """How many blocks of a line four lanes load at once. If only two, they load two lines'."""
    return min(v.block_k // MX_BLOCK, 4)


def _own_lines(sink: Sink, tile: Tile, me: Consumer, v: Variant) -> list[_Line]:
    """The lines whose scales this lane loads."""
    assert sink.b_scale is not None
    first = _first_line(me, v) + 8 * ((cute.arch.lane_idx() & 3) >> _across(v) // 2)
    distances = [
        slab * SLAB + line for slab in range(v.slabs) for line in (0, 8)[: _across(v) // 2]
    ]
    return [_line(sink.b_scale, tile, first + distance, sink.n, v) for distance in distances]


def _load_scales(
    into: Any, lines: list[_Line], tensor: ScaleTensor, tile: Tile, step: Int32, v: Variant
) -> None:
    """Start to load this lane's scales for a step. Those outside the tensor are zeros."""
    blocks = v.block_k // MX_BLOCK
    for load in range(blocks // _across(v)):
        block = step * blocks + 4 * load + (cute.arch.lane_idx() & _across(v) - 1)
        distance, exists = Int64(block) * tensor.depth_stride, block * MX_BLOCK < tile.k1
        for number, line in enumerate(lines, load * len(lines)):
            # A read-only load would be put off until its value is needed.
            into[number] = ptx.load_after_wait(line.address + distance, line.inside & exists, 8)


def _scale(scales: list[Int32], block: int, line: int, v: Variant) -> Int32:
    """The scale of a block of this thread's `line`-th line, from the lane that loaded it."""
    place = (block // 4 * 2 * v.slabs + line) * _across(v) + block % 4
    return ptx.shuffle_in_fours(scales[place // 4], place % 4)


def _read(first: Int32, swizzle: Int32, block: int, slab: int, v: Variant) -> list[list[Int32]]:
    """A block of both of this thread's lines in a slab."""
    address = first + (swizzle ^ block * BLOCK_BYTES)
    return [ptx.load_words(address + (slab * SLAB + line) * v.b.line_bytes) for line in (0, 8)]


def _fragments(
    words: list[list[Int32]], scales: list[Int32], block: int, slab: int, v: Variant
) -> list:
    """The tall operand's registers for a block: four for each of its two WGMMAs."""
    own = [_scale(scales, block, 2 * slab + line, v) for line in (0, 1)]
    chosen = decode.selector(cute.arch.lane_idx() & 3)
    pairs = [decode.pair(words[i][word], chosen, own[i]) for word in range(4) for i in (0, 1)]
    return ptx.pin(pairs)


def _multiply_stage(
    acc: Any, me: Consumer, at: tuple, scales: list[Int32], width: int, v: Variant
) -> None:
    """Decode and multiply a stage, a block of a slab at a time, and free it.

    No WGMMA is left running: ptxas would keep its registers apart, for every width, throughout.
    """
    places, stage, is_later = at
    line = _first_line(me, v) * v.b.line_bytes
    first = places.stages + stage * v.stage_bytes + v.b.offset + line
    swizzle = line >> 3 & v.b.line_bytes - BLOCK_BYTES
    turns = [(block, slab) for block in range(v.block_k // MX_BLOCK) for slab in range(v.slabs)]
    words = _read(first, swizzle, *turns[0], v)
    for turn, (block, slab) in enumerate(turns):
        coming = _read(first, swizzle, *turns[turn + 1], v) if turn + 1 < len(turns) else []
        fragments, words = _fragments(words, scales, block, slab, v), coming
        sums = [acc[i] for i in registers_of(slab, width, v)]
        ptx.wgmma_fence()
        for part in (0, 1):
            wide = me.wide + stage * (v.stage_bytes >> 4) + k_offset(v.wide, 2 * block + part)
            adds = Boolean(True) if block or part else is_later
            sums = ptx.wgmma_from_registers(sums, fragments[4 * part :][:4], wide, adds)
        ptx.wgmma_commit()
        for i, value in zip(registers_of(slab, width, v), sums, strict=True):
            acc[i] = value
        ptx.wgmma_wait(1 if coming else 0)
    free(me, stage, Boolean(True), v)


@cute.jit
def run_packed_steps(
    acc: Any, at: tuple, me: Consumer, tile: Tile, done: Int32, width: Constexpr, v: Constexpr
) -> None:
    """Run all of a tile's K steps at one WGMMA width. `at` is the `Places` and the `Sink`."""
    places, sink = at
    stage, parity = stage_after(done, v)
    lines, count = _own_lines(sink, tile, me, v), v.slabs * v.block_k // MX_BLOCK // 2
    coming = cute.make_rmem_tensor(count, Int32)
    _load_scales(coming, lines, sink.b_scale, tile, Int32(0), v)
    for step in cutlass.range(steps_of(tile, v), unroll=1):
        scales = [decode.scale_pair(coming[i]) for i in range(count)]
        _load_scales(coming, lines, sink.b_scale, tile, step + 1, v)
        ptx.wait(places.full + 8 * stage, parity)
        if const_expr(v.gather):
            ptx.fence_thread_writes()
        _multiply_stage(acc, me, (places, stage, step > 0), scales, width, v)
        stage, parity = next_stage(stage, parity, v)
