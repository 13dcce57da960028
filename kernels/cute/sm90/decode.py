"""Decodes packed weights in registers, to the *pairs* of bfloat16 that the tensor cores take.

A byte holds two neighbours along K, and so makes one pair. A format is `pair`, from a byte to its
values, and `factors`, from a scale's bits to the pairs that multiply them. These are MXFP4's, and
they are exact for every code and scale. Under 2, a scale is one factor; a *large* one needs two.
"""

import functools
from collections.abc import Sequence
from typing import Any

import cutlass
from cutlass import Boolean, Int32

from gemmtune.kernels.cute.sm90 import ptx

_SIGN_AND_CODE = 0x81C081C0 - (1 << 32)
_TOP_BITS = 0x80808080 - (1 << 32)
_EXPONENTS = 0x00800080  # the last bit of both exponents


def _pure(text: str, *inputs: Any) -> Int32:
    return ptx.asm(text, *inputs, results=[Int32], pure=True)


def _times(x: Int32, y: Int32 | int) -> Int32:
    return _pure("mul.rn.bf16x2 $0, $1, $2;", x, y)


def selector(byte: Int32 | int) -> Int32 | int:
    """What makes `pair` decode this byte of a word."""
    return byte * 0x1111 + 0xC480


def pair(word: Int32, chosen: Int32 | int, by: Sequence[Int32 | int]) -> Int32:
    """The two values in the `chosen` byte of a word, times their scale's `factors`.

    Each code goes to the top of a byte, below copies of its sign. Two bits higher, its exponent
    and mantissa are the last and first of a bfloat16's, whose value is the code's over 2^126.
    """
    spread = _pure("prmt.b32 $0, $1, $2, $3;", word << 4, word, chosen)
    return functools.reduce(_times, by, spread << 2 & _SIGN_AND_CODE)


def has_large_scale(word: Int32) -> Boolean:
    """Whether any of a word's four scales is large."""
    return word & _TOP_BITS != 0


def factors(byte: Int32, may_be_large: bool = True) -> list[Int32 | int]:
    """Pairs whose product is 2^126 times an e8m0 scale. Alone, 0 is a subnormal and 255 is NaN."""
    if not may_be_large:
        return [(byte + 126) * _EXPONENTS]
    mantissas = cutlass.select_((byte == 0) | (byte == 255), Int32(0x00400040), Int32(0))
    return [(127 + 126) * _EXPONENTS, byte * _EXPONENTS + Int32(mantissas)]


def all_pairs(words: Sequence[Int32], by: Sequence[Int32 | int]) -> list[Int32]:
    """Every pair of these words, in order."""
    return [pair(word, selector(byte), by) for word in words for byte in range(4)]
