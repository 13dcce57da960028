"""How generated epilogues read captured tensors and write outputs.

`along` is an axis's (first index, end). `rows` and `columns` are what `indices` gives.
"""

import triton
import triton.language as tl
from triton.tools.ragged_tma import to_ragged_indices


@triton.jit
def indices(
    along: tl.tuple,
    AXIS: tl.constexpr,
    COUNT: tl.constexpr,
    GRAIN: tl.constexpr,
    DIVIDES: tl.constexpr,
) -> tl.tuple:
    """A strip's indices at a grain, as a column or a row, and whether each is inside."""
    first, end = along
    if GRAIN > 1:
        first //= GRAIN
        end = end // GRAIN if DIVIDES else tl.cdiv(end, GRAIN)
    index = first + tl.expand_dims(tl.arange(0, COUNT), 1 - AXIS)
    return index, index < end


@triton.jit
def live(axis: tl.tuple, end: tl.tensor, GRAIN: tl.constexpr) -> tl.tensor:
    """Which of these indices take part in a reduction."""
    return axis[0] < tl.cdiv(end, GRAIN)


@triton.jit
def load_capture(
    capture: tl.tuple,
    group: tl.tensor,
    rows: "tl.tuple | None",
    columns: "tl.tuple | None",
    start: tl.tensor,
    UNIT_STRIDE: tl.constexpr,
) -> tl.tensor:
    """Load a captured tensor's share of a strip from column `start`. `None` is a broadcast axis."""
    source, group_stride, row_stride, column_stride = capture
    address = source + group.to(tl.int64) * group_stride + tl.zeros((1, 1), tl.int32)
    inside = tl.full((1, 1), 1, tl.int1)
    if rows is not None:
        address += rows[0].to(tl.int64) * row_stride
        inside &= rows[1]
    if columns is not None:
        column = start + columns[0]
        address += column if UNIT_STRIDE else column.to(tl.int64) * column_stride
        inside &= columns[1]
    return tl.load(address, inside, other=0)


@triton.jit
def load_pairs(loaded: tl.tensor) -> tl.tuple:
    """Split interleaved columns into the even ones and the odd ones."""
    return loaded.reshape(loaded.shape[0], loaded.shape[1] // 2, 2).split()


@triton.jit
def interleave(even: tl.tensor, odd: tl.tensor) -> tl.tensor:
    return tl.join(even, odd).reshape(even.shape[0], 2 * even.shape[1])


@triton.jit
def store_box(
    value: tl.tensor,
    output: tl.tuple,
    group: tl.tensor,
    along_m: tl.tuple,
    column: tl.tensor,
    V: tl.constexpr,
) -> None:
    """Store a strip by TMA, which leaves out what lies past the tensor's or the group's end."""
    if V.ragged_m:
        i, j, row = to_ragged_indices(along_m[0], along_m[1] - along_m[0], 0)
        output[0].store([i, j, row, column], value.reshape(1, 1, value.shape[0], value.shape[1]))
    else:
        box = value.reshape(1, value.shape[0], value.shape[1])
        output[0].store([group, along_m[0], column], box)


@triton.jit
def _store(
    address: tl.tensor, value: tl.tensor, rows: tl.tuple, columns: tl.tuple, first: tl.tensor
) -> None:
    inside = rows[1] & columns[1]
    if first is not None:
        inside &= first
    tl.store(address, value, inside)


@triton.jit
def store_masked(
    value: tl.tensor,
    output: tl.tuple,
    group: tl.tensor,
    rows: tl.tuple,
    columns: tl.tuple,
    first: tl.tensor,
    start: tl.tensor,
) -> None:
    """Store a strip through pointers, from column `start` on, if `first` is true or `None`."""
    out, group_stride, row_stride = output
    address = out + group.to(tl.int64) * group_stride + rows[0].to(tl.int64) * row_stride
    _store(address + (start + columns[0]), value, rows, columns, first)


@triton.jit
def store_blocked(
    value: tl.tensor,
    output: tl.tuple,
    group: tl.tensor,
    rows: tl.tuple,
    columns: tl.tuple,
    first: tl.tensor,
    width: tl.tensor,
) -> None:
    """Store scales in cuBLAS's tiles of 128 x 4, for a matrix of `width` columns."""
    out, group_stride, _ = output
    i, j = rows[0], columns[0]
    address = out + group.to(tl.int64) * group_stride
    address += (i // 128).to(tl.int64) * tl.cdiv(width, 4) * 512 + i % 32 * 16 + i % 128 // 32 * 4
    _store(address + (j // 4).to(tl.int64) * 512 + j % 4, value, rows, columns, first)
