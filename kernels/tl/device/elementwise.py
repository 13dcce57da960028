"""What generated epilogues call, beyond `triton.language` itself."""

import triton
import triton.language as tl


@triton.jit
def load_capture(capture, place, BY_ROW: tl.constexpr, BY_COLUMN: tl.constexpr, V: tl.constexpr):
    """A captured tensor's share of a tile, as [1, 1], [rows, 1], [1, columns] or both."""
    source, group_stride, row_stride, column_stride = capture
    group, rows, columns, rows_inside, columns_inside = place
    address = source + group * group_stride + tl.zeros((1, 1), tl.int32)
    inside = tl.full((1, 1), 1, tl.int1)
    if BY_ROW:
        address += rows * row_stride
        inside &= rows_inside
    if BY_COLUMN:
        address += columns if V.aligned else columns.to(tl.int64) * column_stride
        inside &= columns_inside
    return tl.load(address, inside, other=0)


@triton.jit
def narrow(x, DTYPE: tl.constexpr, V: tl.constexpr):
    """Round fp32 to the nearest value of `DTYPE`, ties to even."""
    if V.interpreted and DTYPE == tl.bfloat16:
        # The interpreter truncates.
        bits = x.to(tl.uint32, bitcast=True)
        rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        y = tl.where(x != x, 0x7FC0, rounded).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        y = x.to(DTYPE)
    return y


@triton.jit
def sigmoid(x):
    return 1.0 / (1.0 + tl.exp(-x))


# Near zero the direct forms of these three cancel, so a series takes over there.


@triton.jit
def tanh(x):
    series = x + x * x * x * (x * x * (2.0 / 15.0) - 1.0 / 3.0)
    return tl.where(tl.abs(x) < 0.125, series, 2.0 * sigmoid(2.0 * x) - 1.0)


@triton.jit
def expm1(x):
    series = x + x * x * (0.5 + x * (1.0 / 6.0 + x * (1.0 / 24.0)))
    return tl.where(tl.abs(x) < 0.0625, series, tl.exp(x) - 1.0)


@triton.jit
def log1p(x):
    series = x + x * x * (x * (1.0 / 3.0 - x * 0.25) - 0.5)
    return tl.where(tl.abs(x) < 0.03125, series, tl.log(1.0 + x))
