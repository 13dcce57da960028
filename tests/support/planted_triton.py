"""A copy kernel that really faults, hangs or writes wrongly on a GPU, as `mode` says."""

import triton
import triton.language as tl

BLOCK = 256
MODES = {"none": 0, "fault": 1, "hang": 2, "zeros": 3, "out_of_bounds": 4, "unwritten_tile": 5}


@triton.jit(do_not_specialize=["count", "mode"])
def copy(source, out, flag, count, mode, BLOCK: tl.constexpr):
    block = tl.program_id(0)
    index = block * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(source + index, mask=index < count)
    tl.store(out + (index.to(tl.int64) + (1 << 46)), values, mask=(index < count) & (mode == 1))
    # Nobody sets the flag. The bound, a minute or so, only spares a GPU whose tuner fails to kill.
    spins = 0
    while (mode == 2) & (spins < 200_000_000):
        spins += 1 + tl.load(flag, volatile=True)
    values = tl.where(mode == 3, tl.zeros_like(values), values)
    tl.store(out + count + index, values, mask=(index < 8) & (mode == 4))
    tl.store(out + index, values, mask=(index < count) & ((mode != 5) | (block != 1)))
    tl.store(flag, 0, mask=spins < 0)  # keeps the loop alive
