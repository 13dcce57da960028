"""The copying warps: put each row's token, and the operands' scales, into the stages.

Hopper's TMA cannot gather, so eight threads copy each line, 16 bytes apiece. A pair of warps fills
eight lines at a time, which is the period of the swizzle, and several pairs take 32 lines in turn.
A line is a part of a token, whether the rows lie along M or along K.
"""

from typing import Any, NamedTuple

import cutlass
from cutlass import Constexpr, Int32, Int64, const_expr, cute

from gemmtune.kernels.cute.sm90 import lists, ptx, scales
from gemmtune.kernels.cute.sm90.smem import Places, ScaleTensor, Tile, next_stage, receive, steps_of
from gemmtune.kernels.cute.variant import LINE_BYTES, Variant

FIRST_WARP = 2
THREADS = 64  # in a pair


class Tokens(NamedTuple):
    """The matrix of tokens, with its stride in bytes, and the table of each row's token."""

    address: Int64
    stride: Int64
    sources: Int64


def _own_line() -> Int32:
    return cute.arch.thread_idx()[0] >> 3 & 7


def _first_row(v: Variant) -> Int32 | int:
    """The first of the rows that this thread's pair copies. The pairs are 1, 6 and 7."""
    return 32 * cutlass.max((cute.arch.thread_idx()[0] >> 6) - 5, 0) if v.copier_pairs > 1 else 0


def _scale_lines(
    tensors: tuple[ScaleTensor, ScaleTensor], listed: Int32, tile: Tile, n: Int32, v: Variant
) -> list[tuple[scales.Line, Any]]:
    """The lines of scales that this thread copies for a tile, each with its scaling."""
    lines: list[tuple[scales.Line, Any]] = []
    thread = cute.arch.thread_idx()[0] & THREADS - 1
    if v.scales and v.scales.a:
        for row in (thread + start for start in range(0, v.block_m, THREADS)):
            source = lists.token_of(listed, row) if v.gather else tile.m0 + row
            lines.append((scales.row_line(tensors[0], tile, row, source, v), v.scales.a))
    if v.scales and v.scales.stages_b:
        lines.append((scales.run_line(tensors[1], tile, thread, n, v), v.scales.b))
    return lines


def _copy_scales(lines: list, tile: Tile, k: Int32, to: Int32, v: Variant) -> None:
    for line, scaling in lines:
        scales.copy_line(line, scaling, tile, k, to, v)


class _Part(NamedTuple):
    """A thread's part of a step. Its rows are every eighth, and its columns 16 bytes of a line."""

    column: Int32  # the first
    columns: Int32  # how many the tokens have from that one on
    rows: Int32  # how many the tile has or, under ragged K, the group from the thread's first on
    listed: Int32  # the address of the step's tokens


def _part_of(tile: Tile, step: Int32, n: Int32, listed: Int32, v: Variant) -> _Part:
    own, k = 16 // v.gathered.item_bytes * (cute.arch.lane_idx() & 7), step * v.block_k
    if v.form == "ragged_m":
        # The rows seem to depend on the step, or ptxas would hoist more predicates than there are.
        rows = (tile.m1 - tile.m0 - _first_row(v)) * Int32(k < tile.k1)
        return _Part(k + own, tile.k1 - k - own, rows, listed + 4 * _first_row(v))
    first, end = (tile.m0, tile.m1) if v.routed == "a" else (tile.n0, n)
    rows = tile.k1 - tile.k0 - k - _own_line()
    return _Part(first + own, end - first - own, rows, listed + 4 * (k & v.list_rows - 1))


def _unsigned(value: Int32) -> Int64:
    return Int64(cutlass.Uint32(value))


def _copy_rows(tokens: Tokens, part: _Part, to: Int32, v: Variant) -> None:
    """Copy a step's lines. What lies past the end of K gets zeros, and past M or N is left."""
    operand, line = v.gathered, _own_line()
    base = tokens.address + operand.item_bytes * _unsigned(part.column)
    coming, turn = lists.tokens_of_line(part.listed, line, 0), 32 * v.copier_pairs
    for first in range(0, operand.lines, turn):
        held = coming
        if first + turn < operand.lines:
            coming = lists.tokens_of_line(part.listed, line, first + turn)
        for row, token in zip(range(first, operand.lines, 8), held, strict=False):
            source = base + _unsigned(token) * tokens.stride
            for block in range(operand.blocks):
                column = block * operand.line_items
                if operand.k_major:
                    zero, when = part.columns <= column, part.rows > row & -16
                else:
                    zero, when = part.rows <= row, part.columns > column
                place = block * operand.block_bytes + row * LINE_BYTES
                ptx.copy_or_zero(to + place, source + block * LINE_BYTES, zero, when)


@cute.jit
def _copy_step(tokens: Tokens, part: _Part, to: Int32, v: Constexpr) -> None:
    """`_copy_rows`, where an address takes one instruction if the stride fits in 32 bits."""
    if tokens.stride >> 32 == 0:
        _copy_rows(_with_short_stride(tokens), part, to, v)
    else:
        _copy_rows(tokens, part, to, v)


def _with_short_stride(tokens: Tokens) -> Tokens:
    low = ptx.asm("cvt.u32.u64 $0, $1;", tokens.stride, results=[Int32], pure=True)
    return tokens._replace(stride=_unsigned(low))


@cute.jit
def run_copier(places: Places, tokens: Tokens, tensors: Any, n: Int32, v: Constexpr) -> None:
    """The copying warps' loop: fill their part of each stage, for every tile that is posted."""
    own = _own_line() * LINE_BYTES + 16 * (cute.arch.lane_idx() & 7 ^ _own_line())
    own += places.stages + v.gathered.offset + _first_row(v) * LINE_BYTES
    number, listed, stage, parity = Int32(0), Int32(0), Int32(0), Int32(1)
    tile = receive(places, number)
    while tile.group >= 0:
        first, steps = Int32(0), steps_of(tile, v)
        while first < steps:
            end = steps
            if const_expr(v.gather and v.form == "ragged_k"):
                end = cutlass.min(first + v.list_rows // v.block_k, steps)
            address = lists.await_list(places, listed, v) if const_expr(v.gather) else Int32(0)
            lines = _scale_lines(tensors, address, tile, n, v)
            for step in cutlass.range(first, end, unroll=1):
                ptx.wait(places.empty + 8 * stage, parity)
                if const_expr(v.gather):
                    part = _part_of(tile, step, n, address, v)
                    _copy_step(tokens, part, own + stage * v.stage_bytes, v)
                to = places.scales + stage * v.scale_bytes
                _copy_scales(lines, tile, step * v.block_k, to, v)
                ptx.arrive_after_copies(places.full + 8 * stage)
                stage, parity = next_stage(stage, parity, v)
            if const_expr(v.gather):
                lists.free_list(places, listed, v)
            first, listed = end, listed + 1
        number += 1
        tile = receive(places, number)
    ptx.wait_for_copies()
