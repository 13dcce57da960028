"""The loader warp: fills the ring of stages by TMA."""

from typing import Any, NamedTuple

import cutlass
from cutlass import Constexpr, Int32, Int64, const_expr, cute

from gemmtune.kernels.cute.device import ptx
from gemmtune.kernels.cute.device.shared import (
    Places,
    Tile,
    box_at,
    ceil_div,
    floor_div,
    next_stage,
    receive,
    steps_of,
)
from gemmtune.kernels.cute.variant import LINE_BYTES, SLAB, Operand

# The next tile is claimed this many steps before the loads of the present one end. That hides the
# scheduler's latency, and claiming any sooner would balance the blocks less well.
LEAD_STEPS = 4


class Source(NamedTuple):
    tensor_map: Int64
    policy: Int64


def _in_halves(first: Int32, at: Int32 | int, operand: Operand) -> tuple[Int32, Any]:
    """What a tile holds `at` so far along: a place in the tensor, and which of its halves."""
    if not operand.piece:
        return first + at, None
    piece = at // operand.piece if isinstance(at, int) else floor_div(at, operand.piece)
    return first + at - (piece - (piece >> 1)) * operand.piece, piece & 1


def _fetch(
    source: Source, tile: Tile, first: Int32, k: Int32, box: Int32, to: tuple, operand: Operand
) -> None:
    """The `box`-th box of each of the operand's blocks. `first` is the tile's first m or n."""
    stage, barrier = to
    group = tile.group if operand.grouped else 0
    line = box * operand.box_lines
    for block in range(operand.blocks):
        place, half = _in_halves(first, line if operand.k_major else block * SLAB, operand)
        if operand.k_major:
            at = box_at(k + block * SLAB, place, tile.m1, group, operand.ragged, half)
        else:
            at = box_at(place, k + line, tile.k1, group, operand.ragged, half)
        address = stage + (operand.offset + block * operand.block_bytes) + line * LINE_BYTES
        ptx.load_box(address, source.tensor_map, at, barrier, source.policy, operand.sharers)


@cute.jit
def run_loader(places: Places, a: Source, b: Source, rank: Int32, v: Constexpr) -> None:
    a_box = rank if const_expr(v.a.sharers > 1) else Int32(0)
    b_box = rank if const_expr(v.b.sharers > 1) else Int32(0)
    number, stage, parity = Int32(0), Int32(0), Int32(1)
    tile = receive(places, number)
    while tile.group >= 0:
        steps = steps_of(tile, v)
        a_boxes = Int32(v.a.sharers)
        if const_expr(v.a.trimmed):
            a_boxes = ceil_div(cutlass.max(tile.m1 - tile.m0, 0), v.a.box_lines)
        size_bytes = v.b.stage_bytes + a_boxes * (v.a.blocks * v.a.box_lines * LINE_BYTES)
        for step in cutlass.range(steps, unroll=1):
            ptx.wait(places.empty + 8 * stage, parity)
            with cute.arch.elect_one():
                to = places.stages + stage * v.stage_bytes, places.full + 8 * stage
                k = tile.k0 + step * v.block_k
                ptx.arrive_expecting(to[1], size_bytes)
                for box in cutlass.range_constexpr(0, v.b.lines // v.b.box_lines, v.b.sharers):
                    _fetch(b, tile, tile.n0, k, b_box + box, to, v.b)
                if const_expr(v.a.trimmed):
                    for own in cutlass.range(a_box, a_boxes, v.a.sharers, unroll=1):
                        _fetch(a, tile, tile.m0, k, own, to, v.a)
                else:
                    _fetch(a, tile, tile.m0, k, a_box, to, v.a)
                ptx.arrive(places.wanted, step == cutlass.max(steps - LEAD_STEPS, 0))
            stage, parity = next_stage(stage, parity, v)
        number += 1
        tile = receive(places, number)
