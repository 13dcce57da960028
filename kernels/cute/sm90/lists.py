"""A ring of lists of tokens, which warp 1 fetches from `sources` ahead of the copying warps.

A load from global memory queues behind the copies that are in flight, and so takes as long as the
whole ring of stages lasts. Under ragged M a list covers a tile, and under ragged K a few steps.

Each 32 rows take 128 bytes, in which the four rows that share a line of the swizzle are adjacent.
"""

import cutlass
from cutlass import Boolean, Constexpr, Int32, Int64, const_expr, cute

from gemmtune.kernels.cute.sm90 import ptx
from gemmtune.kernels.cute.sm90.smem import Places, Tile, receive, steps_of
from gemmtune.kernels.cute.variant import Variant


def _slot(number: Int32, v: Variant) -> tuple[Int32, Int32]:
    """The slot of a block's `number`-th list, and the parity of that lap of the ring."""
    return number & v.lists - 1, number >> v.lists.bit_length() - 1 & 1


def _offset(row: Int32) -> Int32:
    return 4 * (row & -32) + 16 * (row & 7) + (row >> 1 & 12)


def _fetch(
    places: Places, sources: Int64, first: Int32, end: Int32, number: Int32, v: Variant
) -> None:
    """Start to fetch the list of the rows from `first`. Those from `end` on repeat the last."""
    (slot, parity), lane = _slot(number, v), cute.arch.lane_idx()
    to, source = places.lists + slot * v.list_bytes + _offset(lane), first + lane
    ptx.wait(places.list_empty + 8 * slot, parity ^ 1)
    for row in range(0, v.list_rows, 32):
        address = sources + 4 * Int64(cutlass.min(source + row, end - 1))
        ptx.copy_word_or_zero(to + 4 * row, address, first >= end, Boolean(True))
    ptx.arrive_after_copies(places.list_full + 8 * slot)


@cute.jit
def fetch_lists(places: Places, sources: Int64, tile: Tile, number: Int32, v: Constexpr) -> Int32:
    """Fetch a tile's lists, of which the first is the block's `number`-th. Returns the next's."""
    if const_expr(v.form == "ragged_k"):
        done = Int32(0)
        while done < steps_of(tile, v) * v.block_k:
            _fetch(places, sources, tile.k0 + done, tile.k1, number, v)
            done, number = done + v.list_rows, number + 1
    else:
        _fetch(places, sources, tile.m0, tile.m1, number, v)
        number += 1
    return number


@cute.jit
def run_lister(places: Places, sources: Int64, v: Constexpr) -> None:
    """Warp 1's loop in a block that has no scheduler: fetch the lists of every posted tile."""
    number, listed = Int32(0), Int32(0)
    tile = receive(places, number)
    while tile.group >= 0:
        listed = fetch_lists(places, sources, tile, listed, v)
        number += 1
        tile = receive(places, number)


def await_list(places: Places, number: Int32, v: Variant) -> Int32:
    """The address of the block's `number`-th list, once it has come."""
    slot, parity = _slot(number, v)
    ptx.wait(places.list_full + 8 * slot, parity)
    return places.lists + slot * v.list_bytes


def free_list(places: Places, number: Int32, v: Variant) -> None:
    ptx.arrive(places.list_empty + 8 * _slot(number, v)[0], cute.arch.lane_idx() == 0)


def token_of(address: Int32, row: Int32) -> Int32:
    """The token of one of a list's rows."""
    return ptx.load_word(address + _offset(row))


def tokens_of_line(address: Int32, line: Int32, first: int) -> list[Int32]:
    """The tokens of every eighth row from `first + line`, among the 32 from `first`."""
    return ptx.load_words(address + 16 * line + 4 * first)
