"""What the warps of a block share: the places in shared memory, and the tiles posted there."""

import itertools
from typing import Any, NamedTuple

import cutlass
from cutlass import Float32, Int32, Int64, cute

from gemmtune.kernels.cute.sm90 import ptx
from gemmtune.kernels.cute.variant import (
    MAX_AHEAD,
    MAX_LISTS,
    MMA_K_BYTES,
    RECORD_BYTES,
    RING_SLOTS,
    Operand,
    Variant,
)

RAGGED_LINES = 1 << 30


class Problem(NamedTuple):
    """`n` is the width of the epilogue's domain, which a gate halves."""

    groups: Int32
    m: Int32
    n: Int32
    k: Int32
    offs: Int64


class Tile(NamedTuple):
    """Rows [m0, m1), the columns from n0, and [k0, k1) of the sum. A group of -1 ends the work."""

    group: Int32
    m0: Int32
    m1: Int32
    n0: Int32
    k0: Int32
    k1: Int32


class ScaleTensor(NamedTuple):
    """An operand's scales, with strides in bytes. A pair's other half is at `second`."""

    address: Int64
    second: Int64
    group_stride: Int64
    outer_stride: Int64
    depth_stride: Int64


class Sink(NamedTuple):
    """The epilogue's arguments. A tensor is its address, its group stride and its row stride."""

    tensor_maps: tuple[Int64, ...]
    policy: Int64
    outputs: tuple[tuple[Int64, ...], ...]
    captures: tuple[tuple[Int64, ...], ...]
    scalars: tuple[Float32, ...]
    n: Int32
    b_scale: ScaleTensor | None


class Places(NamedTuple):
    """The addresses of what lies in shared memory. Barriers of one kind are 8 bytes apart."""

    stages: Int32
    buffers: Int32
    staging: Int32
    block_scales: Int32
    lists: Int32
    vectors: Int32
    parts: Int32
    ring: Int32
    posted: Int32
    full: Int32
    empty: Int32
    turn: Int32
    wanted: Int32
    fetched: Int32
    list_full: Int32
    list_empty: Int32
    scales: Int32


def places_from(base: Int32, v: Variant) -> Places:
    """Lay out a variant's shared memory from `base`."""
    buffers = 2 * v.buffers * v.buffer_bytes, 2 * v.ahead * v.strips_bytes(v.staged)
    barriers = RING_SLOTS, v.stages, v.stages, 2, 1, 2 * MAX_AHEAD, MAX_LISTS, MAX_LISTS
    sizes = v.stages * v.stage_bytes, *buffers, *v.table_bytes, RING_SLOTS * RECORD_BYTES
    starts = itertools.accumulate((*sizes, *(8 * count for count in barriers)), initial=0)
    return Places(*(base + start for start in starts))


def warp_in_group() -> Int32:
    return cute.arch.thread_idx()[0] >> 5 & 3


def receive(places: Places, number: Int32) -> Tile:
    """This block's `number`-th tile, once the scheduler has posted it."""
    slot = number & (RING_SLOTS - 1)
    ptx.wait(places.posted + 8 * slot, (number >> RING_SLOTS.bit_length() - 1) & 1)
    record = places.ring + RECORD_BYTES * slot
    return Tile(*ptx.load_words(record), *ptx.load_words(record + 16)[:2])


def ceil_div(value: Int32, divisor: Int32 | int) -> Int32:
    """Divide and round up, for values of at least 0, where unsigned division is shorter."""
    return floor_div(value + divisor - 1, divisor)


def floor_div(value: Int32, divisor: Int32 | int) -> Int32:
    return Int32(cutlass.Uint32(value) // cutlass.Uint32(divisor))


def first_k(tile: Tile, v: Variant) -> Int32:
    """Where a tile's first step begins. A box starts at a multiple of 16 bytes."""
    return tile.k0 & -16 if v.clears_edges else tile.k0


def steps_of(tile: Tile, v: Variant) -> Int32:
    """A tile's K steps. An empty group takes one, over zeros, so that its tile is still stored."""
    return cutlass.max(ceil_div(tile.k1 - first_k(tile, v), v.block_k), 1)


def last_parts(tile: Tile, v: Variant) -> Int32:
    """Under ragged K, how many WGMMAs' worth of the last step hold rows: half, on average."""
    rest = tile.k1 - first_k(tile, v) - (steps_of(tile, v) - 1) * v.block_k
    return cutlass.max(ceil_div(rest, MMA_K_BYTES // v.a.item_bytes), 1)


def next_stage(stage: Int32, parity: Int32, v: Variant) -> tuple[Int32, Int32]:
    """The next stage of the ring, and the parity to wait for there."""
    wraps = stage == v.stages - 1
    return Int32(cutlass.select_(wraps, Int32(0), stage + 1)), parity ^ Int32(wraps)


def in_halves(first: Int32, at: Int32 | int, operand: Operand) -> tuple[Int32, Any]:
    """For the place `at` in a tile: its index in the tensor, and which half it is in, if gated."""
    if not operand.piece:
        return first + at, None
    piece = at // operand.piece if isinstance(at, int) else floor_div(at, operand.piece)
    return first + at - (piece - (piece >> 1)) * operand.piece, piece & 1


def box_at(
    column: Int32, line: Int32, end: Int32, group: Any, ragged: bool, half: Any = None
) -> tuple[Any, ...]:
    """A box's coordinates. In a ragged tensor map, the lines from `end` on are out of bounds.

    Such a map declares 2^30 lines, behind two more axes whose strides undo any shift modulo 2^64.
    Shifting `end` onto the declared end makes the hardware zero-fill loads and clip stores there.
    """
    at = (column, RAGGED_LINES - end + line, end, RAGGED_LINES) if ragged else (column, line, group)
    return at if half is None else (*at, half)
