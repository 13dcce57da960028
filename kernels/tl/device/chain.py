"""Programmatic dependent launch: a kernel starts while the stream's previous one still runs.

Every kernel calls `await_previous` before it touches memory that the previous one may use. It lets
the next one start only then, so at most two overlap, and all before those two are complete.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

# What all blocks together prefetch: 4 us of an H100's memory, and a quarter of its L2.
_EARLY_BYTES = tl.constexpr(12 << 20)
_PREFETCH = tl.constexpr(
    "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; } // $0"
)
_PREFETCH_LINE = tl.constexpr(
    "{ .reg .pred p; setp.ne.s32 p, $2, 0; @p prefetch.global.L2 [$1]; } // $0"
)
_REHEARSING_BLOCKS = tl.constexpr(512)  # more would not all start early


@triton.jit
def await_previous(V: tl.constexpr) -> None:
    """Wait until the previous kernel is complete, and then let the next one start."""
    if V.chained:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def wait_if(condition: tl.tensor, V: tl.constexpr) -> None:
    if V.chained:  # noqa: SIM102
        if condition:
            gdc_wait()


@triton.jit
def first_turn(V: tl.constexpr) -> tl.tensor:
    """Where a small kernel's loop up to turn 1 begins. Turn 0 is a rehearsal, with no elements.

    The weights push the kernel's code out of L2, so it would be fetched piece by piece once the
    previous kernel has ended. A rehearsal fetches it while that one still runs.
    """
    return (tl.num_programs(0) > _REHEARSING_BLOCKS).to(tl.int32) if V.chained else 1


@triton.jit
def await_turn(turn: tl.tensor, V: tl.constexpr) -> None:
    """`await_previous`, unless this is the rehearsal."""
    if turn == 1:
        await_previous(V)


@triton.jit
def prefetch_lines(address: tl.tensor, inside: tl.tensor, V: tl.constexpr) -> None:
    """Bring the line of 128 bytes at each address into L2."""
    if V.chained:
        wanted = inside.to(tl.int32)
        tl.inline_asm_elementwise(_PREFETCH_LINE, "=r,l,r", [address, wanted], tl.int32, False, 1)


@triton.jit
def _prefetch(address: tl.tensor, size: tl.tensor, V: tl.constexpr) -> None:
    """Bring `size` bytes from each address into L2. Both are multiples of 16."""
    if V.chained:
        tl.inline_asm_elementwise(_PREFETCH, "=r,l,r", [address, size], tl.int32, False, 1)


@triton.jit
def prefetch_weights(
    early: tl.tuple,
    b: tl.tuple,
    tile: tl.tensor,
    tiles: tl.tensor,
    group: tl.tensor,
    n0: tl.tensor,
    sizes: tl.tuple,
    V: tl.constexpr,
) -> None:
    """Bring the start of a tile's K-major weights into L2, if it is among the `early` tiles."""
    values, scale = b
    _, group_stride, column_stride = values
    weights, count = early[0], tl.minimum(early[1], tiles)
    if tile < count:
        columns = n0 + tl.arange(0, V.block_n)
        elements = group.to(tl.int64) * group_stride + columns.to(tl.int64) * column_stride
        share = _EARLY_BYTES.value // (count * V.block_n)  # as a constexpr, it would wrap a tensor
        size = tl.minimum(share & -128, sizes[3] // V.b_per_item * V.b_bytes & -16)
        _prefetch(weights + elements * V.b_bytes, tl.where(columns < sizes[2], size, 0), V)
        if len(scale) > 0:
            first = group.to(tl.int64) * scale[1] + (n0 // V.b_outer).to(tl.int64) * scale[2]
            _prefetch((scale[0] + first).to(tl.int64) & -16, 16, V)
