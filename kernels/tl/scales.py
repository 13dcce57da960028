"""Where the Triton GEMM applies an operand's scales, and what its tensor cores then multiply.

deferred  The scales cover all of K, and multiply the finished sum.
promoted  Each *slice* of K is summed afresh, then scaled and added to the fp32 total.
folded    The scales multiply the operand, which is then rounded to bfloat16. This takes blocks
          that no slice fits in: short ones, and those that a group or a half starts within.
decoded   MXFP4's scales multiply its values as they are decoded to bfloat16, which is exact.
"""

from typing import Literal

from gemmtune.core.dtypes import E4M3
from gemmtune.core.epilogue import WHOLE
from gemmtune.core.problem import Site
from gemmtune.core.scaling import Scaling
from gemmtune.core.target import Device

LONGEST_SLICE = 128  # FP8 WGMMA adds with about 14 bits
SHORTEST_SLICE = 32  # one FP8 MMA

Applied = Literal["", "deferred", "promoted", "folded", "decoded"]


def applied(site: Site) -> tuple[Applied, Applied]:
    """How the scales of `a` and of `b` are applied. It is empty for an operand with none."""

    def way(scaling: Scaling | None, halved: bool, start: int) -> Applied:
        if scaling is None:
            return ""
        if scaling.packed:
            return "decoded"
        if scaling.depth == WHOLE:
            return "promoted" if halved else "deferred"
        cut = site.form == "ragged_k" or start % min(scaling.depth, LONGEST_SLICE)
        return "folded" if cut or scaling.depth < SHORTEST_SLICE else "promoted"

    halved = site.b_pair == "k"
    second_half = (site.k or 0) // 2 if halved else 0
    return way(site.a_scaling, False, second_half), way(site.b_scaling, halved, 0)


def mma_dtype(site: Site, device: Device) -> str:
    """The dtype in which the operands are multiplied. FP8 values widen exactly to any other."""
    if "folded" in applied(site) or site.packed:
        # A scale can take a value far outside float16's range.
        return "bfloat16" if site.product_dtype == "bfloat16" else "float32"
    return site.product_dtype if device.is_gpu and device.arch < 89 else site.dtype


def sums_slices_apart(site: Site) -> bool:
    """Whether a slice of K may have sums of its own, beside the total. They take registers."""
    return site.dtype == E4M3 or (site.scaled and not site.packed)


def slice_of(site: Site, block_k: int) -> int:
    """How much of K one dot takes. Under a pair along K, a step takes as much from each half."""
    limits = [block_k // 2 if site.b_pair == "k" else block_k]
    limits += [LONGEST_SLICE] * sums_slices_apart(site)
    for scaling, way in zip((site.a_scaling, site.b_scaling), applied(site), strict=True):
        limits += [scaling.depth] if scaling and way == "promoted" else []
    return min(limits)


def shares_one_scale(site: Site, columns: int) -> bool:
    """Whether all the columns of `b` that one dot takes are sure to have the same scale."""
    outer = site.b_scaling.outer if site.b_scaling else 0
    halves = site.graph.gate == "concatenated" and site.b_pair != "n"
    aligned = site.form != "ragged_n" and not (halves and (site.n or 0) // 2 % columns)
    return outer == WHOLE or (outer >= columns and aligned)
