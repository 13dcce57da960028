"""Kernels that only wait, and stand in for a GEMM's neighbours while it is timed.

Each ends by itself after `limit_ns`. Their loops hold no barrier, since each warp reads its own
clock. `state` counts the blocks that have arrived, the turns that have ended, and the misses.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import globaltimer

from gemmtune.kernels.tl.device.chain import await_previous


@triton.jit
def _await_count(counter: tl.tensor, count: tl.tensor, limit_ns: tl.tensor) -> tl.tensor:
    """Wait until the counter reaches `count`, or the time is up. Returns whether it was up."""
    end = globaltimer() + limit_ns
    seen = tl.load(counter, volatile=True)
    while (seen < count) & (globaltimer() < end):
        tl.inline_asm_elementwise("nanosleep.u32 1000; // $0", "=r", [], tl.int32, False, 1)
        seen = tl.load(counter, volatile=True)
    return seen < count


@triton.jit
def hold(
    state: tl.tensor, turn: tl.tensor, limit_ns: tl.tensor, V: tl.constexpr, EPILOGUE: tl.constexpr
) -> None:
    """Keep this block's threads and shared memory until the turn has ended."""
    tl.atomic_add(state, 1)
    missed = _await_count(state + 1, turn, limit_ns)
    tl.atomic_add(state + 2, (missed & (tl.program_id(0) == 0)).to(tl.int32))


@triton.jit
def await_holders(
    state: tl.tensor, count: tl.tensor, limit_ns: tl.tensor, V: tl.constexpr, EPILOGUE: tl.constexpr
) -> None:
    """End once `count` blocks of `hold` have arrived."""
    tl.atomic_add(state + 2, _await_count(state, count, limit_ns).to(tl.int32))


@triton.jit
def lead_in(limit_ns: tl.tensor, V: tl.constexpr, EPILOGUE: tl.constexpr) -> None:
    """Let the next kernel start, and end `limit_ns` later."""
    await_previous(V)
    end = globaltimer() + limit_ns
    now = end - limit_ns
    while now < end:
        now = globaltimer()
