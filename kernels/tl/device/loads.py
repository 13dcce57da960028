"""How the GEMM reads one slice of K from its operands, in the dtype that it multiplies.

An operand is (TMA descriptor or pointer, group stride, outer stride). `along_m`, `along_n` and
`along_k` are each (first index, end).

TMA zero-fills what lies outside a tensor, and the ragged descriptors extend that to a group's end.
Rows of another group, or past the last offset, are therefore never read.
"""

import triton
import triton.language as tl
from triton.tools.ragged_tma import to_ragged_indices

from gemmtune.kernels.tl.device.formats import decode
from gemmtune.kernels.tl.device.packed import decoded
from gemmtune.kernels.tl.device.scales import load_scales


@triton.jit
def _load_block(
    operand: tl.tuple,
    group: tl.tensor,
    outer: tl.tuple,
    inner: tl.tuple,
    OUTER: tl.constexpr,
    INNER: tl.constexpr,
    RAGGED: tl.constexpr,
    EVICTION: tl.constexpr,
    V: tl.constexpr,
    TURNED: tl.constexpr = False,
    PACKED: tl.constexpr = False,
) -> tl.tensor:
    """Load a block in memory order. `outer` and `inner` are each (first index, end).

    For `mma.sync`, Triton gives the left operand no `cp.async` if it is the transpose of a load. So
    one that will be transposed is loaded `TURNED`, and the two transposes cancel.
    """
    source, group_stride, outer_stride = operand
    if V.tma_load and RAGGED:
        i, j, row = to_ragged_indices(outer[0], outer[1] - outer[0], 0)
        block = source.load([i, j, row, inner[0]]).reshape(OUTER, INNER)
    elif V.tma_load:
        block = source.load([group, outer[0], inner[0]]).reshape(OUTER, INNER)
    else:
        i = outer[0] + tl.expand_dims(tl.arange(0, OUTER), 0 if TURNED else 1)
        j = inner[0] + tl.expand_dims(tl.arange(0, INNER), 1 if TURNED else 0)
        address = source + group.to(tl.int64) * group_stride + i.to(tl.int64) * outer_stride + j
        inside = (i < outer[1]) & (j < inner[1])
        block = tl.load(address, inside, other=0.0, eviction_policy=EVICTION)
        block = block.T if TURNED else block
    return block if PACKED else _widened(block, V)


@triton.jit
def load_a(
    a: tl.tuple, group: tl.tensor, along_m: tl.tuple, along_k: tl.tuple, V: tl.constexpr
) -> tl.tensor:
    """Load an [M, K] block of A."""
    if V.a_k_major:
        x = _load_block(a, group, along_m, along_k, V.block_m, V.slice_k, V.ragged_m, "", V)
    else:
        x = _load_block(
            a, group, along_k, along_m, V.slice_k, V.block_m, V.ragged_k, "", V, V.turns_a
        ).T
    return x


@triton.jit
def load_b(
    b: tl.tuple,
    group: tl.tensor,
    along_n: tl.tuple,
    along_k: tl.tuple,
    V: tl.constexpr,
) -> tl.tensor:
    """Load a [K, N] block of B."""
    if V.b_k_major:
        y = _load_block(
            b, group, along_n, along_k, V.dot_n, V.slice_k, V.ragged_n, V.b_eviction, V
        ).T
    else:
        y = _load_block(
            b, group, along_k, along_n, V.slice_k, V.dot_n, V.ragged_k, V.b_eviction, V, V.turns_b
        )
    return y


@triton.jit
def load_packed(
    b: tl.tuple, group: tl.tensor, along_n: tl.tuple, along_k: tl.tuple, V: tl.constexpr
) -> tl.tensor:
    """Load a [K, N] block of 4-bit weights, times their scales. `b` is (values, scale)."""
    lines, packed = (along_n, along_k) if V.b_k_major else (along_k, along_n)
    LINES: tl.constexpr = V.dot_n if V.b_k_major else V.slice_k
    ITEMS: tl.constexpr = (V.slice_k if V.b_k_major else V.dot_n) // 2
    along_items = (packed[0] // 2, packed[1] // 2)
    items = _load_block(
        b[0], group, lines, along_items, LINES, ITEMS, False, V.b_eviction, V, PACKED=True
    )
    i = lines[0] + tl.arange(0, LINES)[:, None]
    j = packed[0] + tl.arange(0, ITEMS // V.items_a_scale)[None, :] * (2 * V.items_a_scale)
    across, along = (i, i < lines[1]), (j, j < packed[1])
    columns, depth = (across, along) if V.b_k_major else (along, across)
    y = decoded(items, load_scales(b[1], group, columns, depth, V.b_outer, V.b_depth), V)
    return y.T if V.b_k_major else y


@triton.jit
def load_gated(
    b: tl.tuple,
    group: tl.tensor,
    along_k: tl.tuple,
    n0: tl.tensor,
    n: tl.tensor,
    V: tl.constexpr,
) -> tl.tensor:
    """Load a [K, N] block: a strip of the first half of N, then the same strip of the second."""
    source, group_stride, outer_stride = b
    if V.tma_load:
        block = source.load([group, 0, n0 // 2, along_k[0]]).reshape(V.block_n, V.slice_k).T
    else:
        k = along_k[0] + tl.expand_dims(tl.arange(0, V.slice_k), 0 if V.turns_b else 1)
        lane = tl.expand_dims(tl.arange(0, V.block_n), 1 if V.turns_b else 0)
        own = n0 // 2 + lane % (V.block_n // 2)
        j = own + lane // (V.block_n // 2) * (n // 2)
        offset = (
            j.to(tl.int64) * outer_stride + k if V.b_k_major else k.to(tl.int64) * outer_stride + j
        )
        address = source + group.to(tl.int64) * group_stride + offset
        inside = (k < along_k[1]) & (own < n // 2)
        block = tl.load(address, inside, other=0.0, eviction_policy=V.b_eviction)
        block = block.T if V.turns_b else block
    return _widened(block, V)


@triton.jit
def load_edges(
    operand: tl.tuple, outer: tl.tuple, along_k: tl.tuple, OUTER: tl.constexpr, V: tl.constexpr
) -> tl.tensor:
    """Load an [OUTER, 32] block of what a group has before and after its whole runs of 16 of K."""
    source, _, outer_stride = operand
    start, end = along_k
    head_end = tl.minimum((start + 15) // 16 * 16, end)
    lane = tl.arange(0, 32)[None, :]
    k = tl.where(lane < 16, start + lane, tl.maximum(end // 16 * 16, head_end) + lane - 16)
    i = outer[0] + tl.arange(0, OUTER)[:, None]
    inside = (i < outer[1]) & (k < tl.where(lane < 16, head_end, end))
    return _widened(tl.load(source + i.to(tl.int64) * outer_stride + k, inside, other=0.0), V)


@triton.jit
def _widened(block: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """The block in the dtype that is multiplied. FP8 comes as bytes where it has no type."""
    if block.dtype == tl.uint8:
        block = decode(block, "float8_e4m3fn")
    if V.interpreted or V.mma_dtype == "float32":
        block = block.to(tl.float32)  # the interpreter has no bf16 arithmetic
    elif V.mma_dtype == "bfloat16" and block.dtype != tl.bfloat16:
        block = block.to(tl.float32).to(tl.bfloat16)  # Triton's direct way fails on sm_89
    elif V.mma_dtype == "float16":
        block = block.to(tl.float16)
    return block
