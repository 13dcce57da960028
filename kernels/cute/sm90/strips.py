"""A strip of a plane in shared memory, laid out as TMA's swizzle has it."""

from collections.abc import Callable
from typing import Any

from cutlass import Float32, Int32, cute

from gemmtune.kernels.cute.sm90 import formats, ptx
from gemmtune.kernels.cute.sm90.evaluate import Key, keys_in, own_place
from gemmtune.kernels.cute.sm90.smem import warp_in_group
from gemmtune.kernels.cute.tma_tensors import Plane
from gemmtune.kernels.cute.variant import SLAB, Variant

# The first key of each register of `stmatrix` and `ldmatrix`, in a 16 x 16 square.
_PAIRS = ((0, 0), (8, 0), (0, 8), (8, 8))


def _offset(place: tuple[Any, Any], plane: Plane, v: Variant) -> Any:
    """A place's swizzled offset in a strip.

    It is linear under exclusive or, so the lane's part and the key's are worked out apart.
    """
    row, column = v.turned(place)
    row_bytes = v.row_bytes(plane)
    offset = row * row_bytes + (column * plane.bits >> 3)
    return offset ^ (offset >> 7 & row_bytes // 16 - 1) << 4


def _square_address(buffer: Int32, wide: int, plane: Plane, v: Variant) -> Int32:
    """The address of the row that this lane names to `stmatrix` or `ldmatrix`."""
    lane = cute.arch.lane_idx()
    row, column = v.turned((16 * warp_in_group() + (lane & 8), lane >> 1 & 8))
    own = _offset(v.turned((row + (lane & 7), column)), plane, v)
    return buffer + (own ^ _offset((0, wide), plane, v))


def write_sixteen(
    buffer: Int32, wide: int, value: Callable[[Key], Any], plane: Plane, v: Variant
) -> None:
    """Write the 16 places of the wide axis from `wide`. Keys count from the strip's corner."""
    pairs = [[value((tall, wide + at + i)) for i in (0, 1)] for tall, at in _PAIRS]
    if plane.bits == 16:
        words = [formats.narrow_pair(low, high, plane.dtype) for low, high in pairs]
        ptx.store_matrices(_square_address(buffer, wide, plane, v), words, transposed=v.swap_ab)
        return
    own = _offset(own_place(), plane, v)
    for key in keys_in((0, wide), (SLAB, 16), (1, 1 if v.swap_ab else 2)):
        address = buffer + (own ^ _offset(key, plane, v))
        if v.swap_ab:
            ptx.store_shared(address, [formats.narrow(value(key), plane.dtype)], plane.bits)
            continue
        pair = value(key), value((key[0], key[1] + 1))
        if plane.bits == 32:
            ptx.store_shared(address, [formats.bits_of(x) for x in pair], 32)
        else:
            ptx.store_shared(address, [formats.narrow_pair(*pair, plane.dtype)], 2 * plane.bits)


def reader(buffer: Int32, corner: Key, plane: Plane, v: Variant) -> Callable[[Key], Float32]:
    """A function from a key to its value in a strip of 16-bit items, which begins at `corner`."""
    squares: dict[int, list[Int32]] = {}

    def read(key: Key) -> Float32:
        tall, wide = key[0] - corner[0], key[1] - corner[1]
        if wide & -16 not in squares:
            address = _square_address(buffer, wide & -16, plane, v)
            squares[wide & -16] = ptx.load_matrices(address, transposed=v.swap_ab)
        word = squares[wide & -16][_PAIRS.index((tall, wide & 8))]
        return formats.widen(word, plane.dtype, high=bool(wide & 1))

    return read
