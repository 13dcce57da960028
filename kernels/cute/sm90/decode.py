"""Decodes packed weights in registers, to the *pairs* of bfloat16 that the tensor cores take.

A byte holds two neighbours along K, and so makes one pair. A format is two functions: `pair`, from
a byte to its values, and `scale_pair`, from a scale's bits to the pair that multiplies them. These
are MXFP4's, and they are exact for every code and scale.
"""

from collections.abc import Sequence
from typing import Any

import cutlass
from cutlass import Int32

from gemmtune.kernels.cute.sm90 import ptx

_SIGN_AND_CODE = 0x81C081C0 - (1 << 32)
_TWO_TO_THE_126 = 0x7E807E80


def _pure(text: str, *inputs: Any) -> Int32:
    return ptx.asm(text, *inputs, results=[Int32], pure=True)


def _times(x: Int32, y: Int32 | int) -> Int32:
    return _pure("mul.rn.bf16x2 $0, $1, $2;", x, y)


def selector(byte: Int32 | int) -> Int32 | int:
    """What makes `pair` decode this byte of a word."""
    return byte * 0x1111 + 0xC480


def pair(word: Int32, chosen: Int32 | int, scale: Int32) -> Int32:
    """The two values in the `chosen` byte of a word, times their scale.

    Each code goes to the top of a byte, below copies of its sign. Two bits higher, its exponent
    and mantissa are the last and first of a bfloat16's, whose value is the code's over 2^126.
    """
    spread = _pure("prmt.b32 $0, $1, $2, $3;", word << 4, word, chosen)
    return _times(_times(spread << 2 & _SIGN_AND_CODE, _TWO_TO_THE_126), scale)


def scale_pair(byte: Int32) -> Int32:
    """An e8m0 scale, twice. 0 is a subnormal, and 255 is NaN."""
    mantissas = cutlass.select_((byte == 0) | (byte == 255), Int32(0x00400040), Int32(0))
    return byte * 0x00800080 + Int32(mantissas)


def all_pairs(words: Sequence[Int32], scale: Int32) -> list[Int32]:
    """Every pair of these words, in order."""
    return [pair(word, selector(byte), scale) for word in words for byte in range(4)]
