"""Kernels that copy tokens to their k rows, and add those up. Skew costs them nothing.

`places` [T, k] holds each choice's row, or -1. A matrix is (pointer, row stride). `V.top_k` is k,
and a block takes `V.block_m` tokens and `V.block_n` columns. An optional argument is a tuple, which
is empty if it is absent.
"""

import triton
import triton.language as tl

from gemmtune.kernels.tl.device.chain import await_previous, await_turn, first_turn, prefetch_lines
from gemmtune.kernels.tl.device.elementwise import narrow

_PARTS_AT_ONCE = tl.constexpr(16)


@triton.jit
def _block(sizes: tl.tuple, V: tl.constexpr) -> tl.tuple:
    """This block's tokens and columns, which of each exist, and whether it is the leftmost."""
    count, width = sizes
    across = tl.cdiv(width, V.block_n)
    part = tl.program_id(0) % across
    tokens = tl.program_id(0) // across * V.block_m + tl.arange(0, V.block_m)[:, None]
    columns = part * V.block_n + tl.arange(0, V.block_n)[None, :]
    return tokens, columns, tokens < count, columns < width, part == 0


@triton.jit
def _at(matrix: tl.tuple, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    return matrix[0] + rows.to(tl.int64) * matrix[1] + columns


@triton.jit
def gather(
    source: tl.tuple,
    out: tl.tuple,
    places: tl.tensor,
    scales: tl.tuple,
    sizes: tl.tuple,
    V: tl.constexpr,
    EPILOGUE: tl.constexpr,
) -> None:
    """Read each token once, and write its copies.

    Its `scales` are copied too. They are the tokens' (pointer and two strides) and the rows' (a
    matrix).
    """
    tokens, columns, live, inside, _ = _block(sizes, V)
    await_previous(V)
    values = tl.load(_at(source, tokens, columns), live & inside)
    if len(scales) > 0:
        part = tl.program_id(0) % tl.cdiv(sizes[1], V.block_n)
        blocks = part * V.scales_across + tl.arange(0, V.scales_across)[None, :]
        exists = blocks < tl.cdiv(sizes[1], V.a_depth)
        factors = tl.load(_at(scales[0], tokens, blocks * scales[0][2]), live & exists)
    for choice in tl.range(V.top_k, loop_unroll_factor=V.choices_in_flight):
        row = tl.load(places + tokens * V.top_k + choice, live, other=-1)
        tl.store(_at(out, row, columns), values, (row >= 0) & inside)
        if len(scales) > 0:
            tl.store(_at(scales[1], row, blocks), factors, (row >= 0) & exists)


@triton.jit
def invert(
    places: tl.tensor,
    weights: tl.tensor,
    by_row: tl.tuple,
    count: tl.tensor,
    V: tl.constexpr,
    EPILOGUE: tl.constexpr,
) -> None:
    """Write each row's token and its weight in fp32. A block takes `V.block_m` of the choices."""
    slots = tl.program_id(0) * V.block_m + tl.arange(0, V.block_m)
    await_previous(V)
    rows = tl.load(places + slots, slots < count, other=-1)
    tl.store(by_row[0] + rows, slots // V.top_k, rows >= 0)
    tl.store(by_row[1] + rows, tl.load(weights + slots, slots < count).to(tl.float32), rows >= 0)


@triton.jit
def _choices(places: tl.tensor, tokens: tl.tensor, live: tl.tensor, V: tl.constexpr) -> tl.tuple:
    """The rows of all the tokens' choices, with -2 where there is no such choice."""
    choices = tl.arange(0, V.block_k)[None, :]
    slots = tokens * V.top_k + choices
    return tl.load(places + slots, live & (choices < V.top_k), other=-2), slots


@triton.jit
def _summed(parts: tl.tuple, count: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """The sum of the `count` parts of each of these rows, or 0 where there is no row."""
    rows = rows[:, :, None]
    total = tl.zeros((rows.shape[0], rows.shape[1], _PARTS_AT_ONCE), tl.float32)
    for start in tl.range(0, count, _PARTS_AT_ONCE):
        some = start + tl.arange(0, _PARTS_AT_ONCE)[None, None, :]
        total += tl.load(_at(parts, rows, some), (rows >= 0) & (some < count), other=0.0)
    return tl.sum(total, 2)


@triton.jit
def _combine(
    source: tl.tuple,
    out: tl.tuple,
    places: tl.tensor,
    weights: tl.tuple,
    sums: tl.tuple,
    sizes: tl.tuple,
    V: tl.constexpr,
) -> None:
    tokens, columns, live, inside, first = _block(sizes, V)
    total = tl.zeros((V.block_m, V.block_n), tl.float32)
    for choice in tl.range(V.top_k, loop_unroll_factor=V.choices_in_flight):
        slot = tokens * V.top_k + choice
        row = tl.load(places + slot, live, other=-1)
        term = tl.load(_at(source, row, columns), (row >= 0) & inside, other=0.0).to(tl.float32)
        if len(weights) > 0:
            term *= tl.load(weights[0] + slot, row >= 0, other=0.0).to(tl.float32)
        total += term
    tl.store(_at(out, tokens, columns), narrow(total, out[0].dtype.element_ty, V), live & inside)
    if len(sums) > 0:  # noqa: SIM102
        if first:
            rows, slots = _choices(places, tokens, live, V)
            found = _summed(sums[0], sums[1], rows)
            tl.store(sums[2] + slots, narrow(found, sums[2].dtype.element_ty, V), rows >= -1)


@triton.jit
def combine(
    source: tl.tuple,
    out: tl.tuple,
    places: tl.tensor,
    weights: tl.tuple,
    sums: tl.tuple,
    sizes: tl.tuple,
    V: tl.constexpr,
    EPILOGUE: tl.constexpr,
) -> None:
    """Add each token's rows in fp32, in the order of its choices, times `weights` ([T, k],).

    `sums` is (an fp32 matrix, its width, [T, k]): each choice gets the sum of its row there, or 0.
    """
    count, width = sizes
    if len(weights) > 0:
        tokens, _, live, _, _ = _block(sizes, V)
        prefetch_lines(weights[0] + tokens * V.top_k, live, V)
    for turn in tl.range(first_turn(V), 2):
        await_turn(turn, V)
        _combine(source, out, places, weights, sums, (count * turn, width), V)
