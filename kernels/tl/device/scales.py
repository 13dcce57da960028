"""How the GEMM reads its operands' scales. `tl/scales.py` says where it applies them.

A scale is (pointer, group stride, outer stride, depth stride). `along_m`, `along_n` and `along_k`
are each (first index, end). A *factor* broadcasts against the accumulator, which is transposed
under swap-AB.
"""

import triton
import triton.language as tl

from gemmtune.kernels.tl.device.elementwise import narrow
from gemmtune.kernels.tl.device.formats import decode
from gemmtune.kernels.tl.device.memory import indices


@triton.jit
def _block_of(index: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return (index.to(tl.uint32) // SIZE).to(tl.int64)


@triton.jit
def load_scales(
    scale: tl.tuple,
    group: tl.tensor,
    outer: tl.tuple,
    depth: tl.tuple,
    OUTER: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Some elements' scales, as stored. `outer` and `depth` are (indices, which are inside)."""
    source, group_stride, outer_stride, depth_stride = scale
    address = source + group.to(tl.int64) * group_stride
    address += _block_of(outer[0], OUTER) * outer_stride
    address += _block_of(depth[0], DEPTH) * depth_stride
    return tl.load(address, outer[1] & depth[1], other=0)


@triton.jit
def _in_fp32(loaded: tl.tensor) -> tl.tensor:
    return decode(loaded, "float8_e8m0fnu") if loaded.dtype == tl.uint8 else loaded


@triton.jit
def _first(along: tl.tuple) -> tl.tuple:
    return along[0], along[0] < along[1]


@triton.jit
def row_factor(
    scale: tl.tuple, group: tl.tensor, along_m: tl.tuple, along_k: tl.tuple, V: tl.constexpr
) -> tl.tensor:
    """A's scales for one slice of K."""
    rows = indices(along_m, V.row_axis, V.block_m, 1, True)
    return _in_fp32(load_scales(scale, group, rows, _first(along_k), V.a_outer, V.a_depth))


@triton.jit
def column_factor(
    scale: tl.tuple, group: tl.tensor, along_n: tl.tuple, along_k: tl.tuple, V: tl.constexpr
) -> tl.tensor:
    """B's scales for one slice of K, and the columns of one dot."""
    if V.b_uniform:
        columns = _first(along_n)
    else:
        columns = indices(along_n, 1 - V.row_axis, V.dot_n, 1, True)
    return _in_fp32(load_scales(scale, group, columns, _first(along_k), V.b_outer, V.b_depth))


@triton.jit
def _folded(block: tl.tensor, scales: tl.tensor, V: tl.constexpr) -> tl.tensor:
    scaled = block.to(tl.float32) * _in_fp32(scales)
    if V.mma_dtype == "bfloat16":
        scaled = narrow(scaled, tl.bfloat16, V).to(block.dtype)
    return scaled


@triton.jit
def fold_a(
    x: tl.tensor,
    scale: tl.tuple,
    group: tl.tensor,
    along_m: tl.tuple,
    along_k: tl.tuple,
    V: tl.constexpr,
) -> tl.tensor:
    """An [M, K] block of A, times its scales."""
    rows, depth = indices(along_m, 0, V.block_m, 1, True), indices(along_k, 1, V.slice_k, 1, True)
    return _folded(x, load_scales(scale, group, rows, depth, V.a_outer, V.a_depth), V)


@triton.jit
def fold_b(
    y: tl.tensor,
    scale: tl.tuple,
    group: tl.tensor,
    along_n: tl.tuple,
    along_k: tl.tuple,
    V: tl.constexpr,
) -> tl.tensor:
    """A [K, N] block of B, times its scales."""
    columns = _first(along_n) if V.b_uniform else indices(along_n, 1, V.dot_n, 1, True)
    depth = indices(along_k, 0, V.slice_k, 1, True)
    return _folded(y, load_scales(scale, group, columns, depth, V.b_outer, V.b_depth), V)
