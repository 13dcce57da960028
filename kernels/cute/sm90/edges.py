"""Clears other groups' bytes from a stage, where the offsets split operands' axis of stride 1.

TMA starts a box only at a multiple of 16 bytes, and WGMMA takes 32 at a time. So a group's first
and last steps may hold bytes of its neighbours, or NaN, in both operands.

Each warpgroup clears all the lines that it reads. Where both read a line, they write the same.
"""

from typing import Any

import cutlass
from cutlass import Constexpr, Int32, cute

from gemmtune.kernels.cute.sm90 import ptx
from gemmtune.kernels.cute.sm90.smem import Places, Tile, first_k
from gemmtune.kernels.cute.variant import LINE_BYTES, MMA_K_BYTES, SLAB


def _bytes_below(count: Int32) -> Int32:
    """The mask of a word's first `count` bytes, where the count may lie outside 0 to 4."""
    shifted = Int32(1) << 8 * cutlass.min(cutlass.max(count, 0), 3)
    return Int32(cutlass.select_(count > 3, Int32(-1), shifted - 1))


def _mask_words(address: Int32, masks: Any) -> None:
    words = ptx.load_words(address)
    ptx.store_words(address, [word & mask for word, mask in zip(words, masks, strict=True)])


@cute.jit
def _mask_lines(first: Int32, lines: Constexpr, at: Int32, masks: Any) -> None:
    """Mask the 16 bytes from `at` in each of the lines from the address `first`."""
    thread = cute.arch.thread_idx()[0] & 127
    own = first + thread * LINE_BYTES + (at ^ 16 * (thread & 7))
    for line in cutlass.range_constexpr(0, lines, 128):
        if thread < lines - line:
            _mask_words(own + line * LINE_BYTES, masks)


@cute.jit
def clear_edges(
    places: Places, warpgroup: Int32, tile: Tile, step: Int32, stage: Int32, v: Constexpr
) -> None:
    """Zero what WGMMA will read of a full stage, outside the tile's group."""
    k = first_k(tile, v) + step * v.block_k
    low, high = tile.k0 - k, cutlass.min(tile.k1 - k, v.block_k)
    end = (cutlass.max(high, 1) + MMA_K_BYTES - 1) & -MMA_K_BYTES
    if (low > 0) | (high < end):
        start, height = places.stages + stage * v.stage_bytes, v.slabs * SLAB
        tall = start + v.tall.offset + warpgroup * (0 if v.pingpong else height * LINE_BYTES)
        for at in cutlass.range(0, end, 16, unroll=1):
            if (at < low) | (at + 16 > high):
                masks = _masks(low - at, high - at)
                _mask_lines(tall, height, at, masks)
                _mask_lines(start + v.wide.offset, v.wide.size, at, masks)
        ptx.fence_thread_writes()
        ptx.sync_warpgroup(warpgroup)


def _masks(low: Int32, high: Int32) -> tuple[Int32, ...]:
    """The masks of four words that keep their bytes from `low` up to `high`."""
    return tuple(_bytes_below(high - at) & (_bytes_below(low - at) ^ -1) for at in (0, 4, 8, 12))
