"""Quantised formats, as bytes. `epilogue/formats.py` defines the bits.

Hopper converts to fp8, but not to fp4 or e8m0. Integer code does those, and fp8 on older GPUs and
in the interpreter.
"""

import triton
import triton.language as tl


@triton.jit
def _bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def _float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _code(
    x: tl.tensor, MANTISSA: tl.constexpr, LEAST_EXPONENT: tl.constexpr, LARGEST: tl.constexpr
) -> tl.tensor:
    """The exponent and mantissa bits of the nearest value. NaN gives the largest."""
    size = tl.abs(x)
    size = tl.where(size < LARGEST, size, LARGEST)
    exponent = tl.maximum(_bits(size) >> 23, 127 + LEAST_EXPONENT)
    # The last place of this power of two is the format's, so the sum rounds as the format does.
    power = (exponent + (23 - MANTISSA)) << 23
    steps = _bits(size + _float(power)) - power
    return ((exponent - (127 + LEAST_EXPONENT)) << MANTISSA) + steps


@triton.jit
def encode(x: tl.tensor, DTYPE: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    """Convert fp32 to the bytes of fp8, saturating."""
    if V.soft_fp8:
        code = _code(x, 3, -6, 448.0) if DTYPE == "float8_e4m3fn" else _code(x, 2, -14, 57344.0)
        byte = tl.where(x != x, 0x7F, code | (_bits(x) >> 24 & 0x80)).to(tl.uint8)
    elif DTYPE == "float8_e4m3fn":
        byte = x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        byte = x.to(tl.float8e5).to(tl.uint8, bitcast=True)
    return byte


@triton.jit
def decode(byte: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Convert the bytes of fp8 or e8m0 to fp32."""
    bits = byte.to(tl.int32)
    if DTYPE == "float8_e8m0fnu":
        x = _float(tl.where((bits == 0) | (bits == 255), 0x400000, 0) | bits << 23)
    elif DTYPE == "float8_e5m2":
        x = (bits << 8).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        half = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.uint16).to(tl.float16, bitcast=True)
        x = tl.where(bits & 0x7F == 0x7F, float("nan"), half.to(tl.float32) * 256.0)
    return x


@triton.jit
def round_to(x: tl.tensor, DTYPE: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    """Round fp32 to the nearest value of an fp8 dtype, saturating."""
    byte = encode(x, DTYPE, V)
    if V.soft_fp8 or DTYPE != "float8_e4m3fn":
        y = decode(byte, DTYPE)
    else:
        y = byte.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    return y


@triton.jit
def pack_fp4(x: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Convert fp32 to fp4, with two neighbouring columns in each byte."""
    if V.interpreted:
        x = tl.where(x != x, 6.0, x)  # a GPU's arithmetic makes no NaN with the sign bit set
    codes = _code(x, 1, 0, 6.0) | (_bits(x) >> 28 & 8)
    low, high = codes.reshape(x.shape[0], x.shape[1] // 2, 2).split()
    return (low + high * 16).to(tl.uint8)


@triton.jit
def mx_scale(
    amax: tl.tensor, POWER: tl.constexpr, MANTISSA: tl.constexpr, UP: tl.constexpr
) -> tl.tensor:
    """The MX scale of `amax`, for elements whose largest has this exponent and 23-bit mantissa."""
    bits = _bits(amax) & 0x7FFFFFFF
    if UP:
        scale = ((bits + (0x7FFFFF - MANTISSA)) & 0x7F800000) - (POWER << 23)
        scale = tl.where(bits == 0x7F800000, 0x7F000000, scale)
    else:
        scale = (bits & 0x7F800000) - (POWER << 23)
    if POWER == 0:
        scale = tl.minimum(scale, 0x7F000000)
    # 0x400000 is the subnormal 2^-127.
    return _float(tl.where(amax != amax, 0x7FC00000, tl.maximum(scale, 0x400000)))


@triton.jit
def mx_byte(scale: tl.tensor) -> tl.tensor:
    return (_bits(scale) >> 23).to(tl.uint8)


@triton.jit
def mx_reciprocal(scale: tl.tensor) -> tl.tensor:
    """The exact reciprocal of an MX scale, so that a product with it is the quotient."""
    inverse = tl.maximum(0x7F000000 - (_bits(scale) & 0x7F800000), 0x400000)
    return tl.where(scale != scale, scale, _float(inverse))
