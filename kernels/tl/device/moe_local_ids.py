"""A kernel that turns global expert ids into this rank's. A block takes `V.block_m` of them."""

import triton
import triton.language as tl

from gemmtune.kernels.tl.device.chain import await_previous


@triton.jit
def local_ids(tensors: tl.tuple, sizes: tl.tuple, V: tl.constexpr, EPILOGUE: tl.constexpr) -> None:
    """Write `expert_map[id]` for each id, or -1 for one that lies outside the map."""
    ids, expert_map, out = tensors
    count, experts = sizes
    index = tl.program_id(0) * V.block_m + tl.arange(0, V.block_m)
    await_previous(V)
    given = tl.load(ids + index, index < count, other=-1)
    known = (given >= 0) & (given < experts)
    tl.store(out + index, tl.load(expert_map + given, known, other=-1), index < count)
