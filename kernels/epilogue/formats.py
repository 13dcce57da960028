"""Quantised formats in torch ops. These define the bits that every kernel must give."""

import torch
from torch import Tensor

from gemmtune.core.dtypes import FP4, LARGEST, mx_terms
from gemmtune.core.epilogue import BLOCK_COLUMNS, BLOCK_ROWS
from gemmtune.kernels.layout import DTYPES

_INFINITY_BITS = 0x7F800000
_MANTISSA = 0x7FFFFF
_SIGN_AND_CODE = 0x8E00 - (1 << 16)


def mx_scale_of(amax: Tensor, largest: float, up: bool) -> Tensor:
    """Compute the graph's `mx_floor`, or with `up` its `mx_up`, as e8m0."""
    power, mantissa = mx_terms(largest)
    bits = amax.detach().float().view(torch.int32) & 0x7FFFFFFF
    finite = bits.clamp(max=_INFINITY_BITS)
    if up:
        byte = ((finite + (_MANTISSA - mantissa)) >> 23) - power
        byte = byte.masked_fill(bits == _INFINITY_BITS, 254)
    else:
        byte = (finite >> 23) - power
    byte = byte.clamp(0, 254).masked_fill(bits > _INFINITY_BITS, 255)
    return byte.to(torch.uint8).view(torch.float8_e8m0fnu)


def fp4_codes(x: Tensor) -> Tensor:
    """The nearest e2m1 value's four bits, ties to even. NaN gives 6."""
    x = x.detach().float()
    size = x.abs().nan_to_num(6.0, posinf=6.0)
    # The values lie 0.5 apart up to 2, then 1 apart up to 4, then 2 apart.
    code = torch.minimum((size * 2).round(), size.round() + 2)
    code = torch.minimum(code, (size * 0.5).round() + 4).clamp(max=7)
    return (code + 8 * (x.signbit() & ~x.isnan())).to(torch.uint8)


def fp4_values(codes: Tensor) -> Tensor:
    """Decode e2m1 with no table, which a CUDA graph could not copy to its device."""
    # As the last bits of a float16's exponent and the first of its mantissa, it is 2^14 too small.
    return (codes.short() << 12 >> 3 & _SIGN_AND_CODE).view(torch.float16).float() * 2.0**14


def packed_fp4(x: Tensor) -> Tensor:
    codes = fp4_codes(x).unflatten(-1, (x.shape[-1] // 2, 2))
    return (codes[..., 0] + 16 * codes[..., 1]).view(torch.float4_e2m1fn_x2)


def unpacked_fp4(packed: Tensor) -> Tensor:
    pairs = packed.view(torch.uint8)
    return fp4_values(torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2))


def narrowed(x: Tensor, dtype: str) -> Tensor:
    """Convert fp32 values to `dtype` as a kernel's store does, with saturation."""
    if dtype == FP4:
        return packed_fp4(x)
    if dtype in LARGEST:
        x = x.clamp(-LARGEST[dtype], LARGEST[dtype])
    return x.to(DTYPES[dtype])


def as_bytes(x: Tensor) -> Tensor:
    """View a tensor of one-byte elements as uint8, since few of torch's kernels take fp8."""
    return x.view(torch.uint8) if x.itemsize == 1 else x


def blocked(scales: Tensor) -> Tensor:
    """Lay out each matrix in blocks of 128 x 4, flat."""
    *batch, rows, columns = scales.shape
    down = (rows + BLOCK_ROWS - 1) // BLOCK_ROWS
    across = (columns + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS
    room = (0, across * BLOCK_COLUMNS - columns, 0, down * BLOCK_ROWS - rows)
    padded = torch.nn.functional.pad(as_bytes(scales), room)
    tiles = padded.reshape(*batch, down, 4, 32, across, BLOCK_COLUMNS)
    return tiles.transpose(-4, -2).flatten(-5).view(scales.dtype)


def unblocked(flat: Tensor, columns: int) -> Tensor:
    """The inverse of `blocked`, with the padding."""
    across = -(-columns // BLOCK_COLUMNS)
    tiles = as_bytes(flat).unflatten(-1, (-1, across, 32, 4, BLOCK_COLUMNS)).transpose(-4, -2)
    return tiles.flatten(-2).flatten(-4, -2).view(flat.dtype)
