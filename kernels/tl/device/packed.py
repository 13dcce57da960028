"""Decodes 4-bit weights to bfloat16 in registers.

A byte holds two neighbours, and becomes a *pair*: two bfloat16 in 32 bits. A format is two
functions, `_values` and `_scales`, whose pairs are multiplied. These are MXFP4's, for which that
product is exact at every code and scale.
"""

import triton
import triton.language as tl

# Ampere has no `mul` for these. Adding -0 changes nothing.
_TIMES = tl.constexpr("{ .reg .b32 z; mov.b32 z, 0x80008000; fma.rn.bf16x2 $0, $1, $2, z; }")


@triton.jit
def _halves(pair: tl.tensor) -> tl.tuple:
    """A pair's two values in fp32."""
    return (pair << 16).to(tl.float32, bitcast=True), (pair >> 16 << 16).to(
        tl.float32, bitcast=True
    )


@triton.jit
def _times(x: tl.tensor, y: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """The product of two pairs. The interpreter truncates it, which is right where it is exact."""
    if V.interpreted:
        x0, x1 = _halves(x)
        y0, y1 = _halves(y)
        low, high = (x0 * y0).to(tl.uint32, bitcast=True), (x1 * y1).to(tl.uint32, bitcast=True)
        product = low >> 16 | high >> 16 << 16
    else:
        product = tl.inline_asm_elementwise(_TIMES, "=r,r,r", [x, y], tl.uint32, True, 1)
    return product


@triton.jit
def _values(byte: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """The pair of a byte's two e2m1 codes.

    A code's exponent and mantissa go to the last and first bits of a bfloat16's, whose value is
    then the code's over 2^126. That holds for the subnormal 0.5 too.
    """
    codes = byte.to(tl.uint32) * 0x1001 & 0x000F000F
    small = codes * (1 << 12 | 1 << 6) & 0x81C081C0
    return _times(small, tl.full(small.shape, 0x7E807E80, tl.uint32), V)


@triton.jit
def _scales(byte: tl.tensor) -> tl.tensor:
    """An e8m0 scale, twice. 0 is a subnormal, and 255 is NaN."""
    power = byte.to(tl.uint32)
    return power * 0x00800080 | ((power == 0) | (power == 255)).to(tl.uint32) * 0x00400040


@triton.jit
def decoded(items: tl.tensor, scales: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """The weights in [lines, length / 2] bytes, with [lines, blocks] scales, as [lines, length]."""
    values = _values(items.reshape(scales.shape[0], scales.shape[1], V.items_a_scale), V)
    pairs = _times(values, _scales(scales)[:, :, None].broadcast_to(values.shape), V)
    if V.interpreted or V.mma_dtype == "float32":
        even, odd = _halves(pairs)
    else:
        even = pairs.to(tl.uint16).to(tl.bfloat16, bitcast=True)
        odd = (pairs >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return tl.join(even, odd).reshape(items.shape[0], 2 * items.shape[1])
