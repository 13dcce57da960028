"""Kernels that quantise tokens to e4m3, as `scaling.quantised` defines it.

A *unit* is the `V.block_n` columns of a token that share a scale. Units are numbered as the scales
lie in memory, and a block takes `V.units` of them. A matrix is (pointer, row stride).
"""

import triton
import triton.language as tl

from gemmtune.core.scaling import LEAST_AMAX
from gemmtune.kernels.tl.device.chain import await_previous
from gemmtune.kernels.tl.device.elementwise import combine
from gemmtune.kernels.tl.device.formats import encode
from gemmtune.kernels.tl.device.moe_sort import place_by_rank, sort_chunk

_LEAST_AMAX = tl.constexpr(LEAST_AMAX)


@triton.jit
def _quotient(x: tl.tensor, scale: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """`x / scale`, rounded as a true division is, with only one of those for each scale."""
    if V.interpreted:
        y = x / scale  # there, `fma` rounds twice
    else:
        inverse = tl.math.div_rn(1.0, scale)
        y = x * inverse
        y = tl.fma(tl.fma(y, -scale, x), inverse, y)
    return y


@triton.jit
def _quantise_units(block: tl.tensor, tokens: tl.tuple, V: tl.constexpr) -> None:
    """Quantise a block's units. `tokens` is (source, values, scales, their count, their width)."""
    source, out, scales, count, width = tokens
    across = tl.cdiv(width, V.block_n)
    units = block * V.units + tl.arange(0, V.units)[:, None]
    rows = (units // across).to(tl.int64)
    columns = units % across * V.block_n + tl.arange(0, V.block_n)[None, :]
    inside = (rows < count) & (columns < width)
    x = tl.load(source[0] + rows * source[1] + columns, inside, other=0.0).to(tl.float32)
    amax = tl.maximum(combine(tl.abs(x), 1, "max", V), _LEAST_AMAX, tl.PropagateNan.ALL)
    scale = tl.math.div_rn(amax, 448.0)
    values = encode(_quotient(x, scale, V), "float8_e4m3fn", V)
    tl.store(out[0] + rows * out[1] + columns, values, inside)
    tl.store(scales + units, scale, rows < count)


@triton.jit
def quantise(tokens: tl.tuple, V: tl.constexpr, EPILOGUE: tl.constexpr) -> None:
    await_previous(V)
    _quantise_units(tl.program_id(0), tokens, V)


@triton.jit
def route_and_quantise(
    ids: tl.tensor,
    sizes: tl.tuple,
    tables: tl.tuple,
    tokens: tl.tuple,
    V: tl.constexpr,
    EPILOGUE: tl.constexpr,
) -> None:
    """`moe_sort.by_rank` in the first blocks, and `quantise` in those after them."""
    await_previous(V)
    sorting = tl.cdiv(sizes[0] + sizes[2], V.block_k)
    if tl.program_id(0) < sorting:
        place_by_rank(ids, sizes, tables, V)
    else:
        _quantise_units(tl.program_id(0) - sorting, tokens, V)


@triton.jit
def sort_and_quantise(
    ids: tl.tensor,
    sizes: tl.tuple,
    scratch: tl.tuple,
    tokens: tl.tuple,
    V: tl.constexpr,
    EPILOGUE: tl.constexpr,
) -> None:
    """`moe_sort.sort_chunks` in the first blocks, and `quantise` in those after them."""
    await_previous(V)
    sorting = tl.cdiv(sizes[0], V.block_m)
    if tl.program_id(0) < sorting:
        sort_chunk(ids, sizes, scratch, V)
    else:
        _quantise_units(tl.program_id(0) - sorting, tokens, V)
