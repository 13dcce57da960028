"""Which of a site's scales travel with each stage, and which wait for the epilogue.

FP8 WGMMA adds with about 14 bits. So each *period* of K is summed afresh, then multiplied by its
scales and added to the fp32 total. That step is the *promotion*.
"""

import math
from dataclasses import dataclass

from gemmtune.core.dtypes import E4M3
from gemmtune.core.epilogue import WHOLE
from gemmtune.core.problem import Site
from gemmtune.core.scaling import Scaling

LONGEST_PERIOD = 128
SHORTEST_PERIOD = 32  # one WGMMA
SHORTEST_RUN = 8  # a thread holds two of every 8 columns, and they share a register's scale


@dataclass(frozen=True)
class Scales:
    """The scalings of FP8 operands. A stage carries a scale for each row, and one for each *run*.

    A run is a power of two of `b`'s columns that are sure to share a scale. Finer scales are
    `deferred` to the epilogue.
    """

    a: Scaling | None
    b: Scaling | None
    run: int

    @property
    def period(self) -> int:
        return min(LONGEST_PERIOD, *(side.depth if side else WHOLE for side in (self.a, self.b)))

    @property
    def deferred(self) -> bool:
        return self.b is not None and self.run < SHORTEST_RUN

    @property
    def stages_b(self) -> bool:
        return self.b is not None and not self.deferred

    @property
    def fault(self) -> str | None:
        """Why the kernel cannot apply these scales, or `None` if it can."""
        if self.period < SHORTEST_PERIOD:
            return f"its scales must cover at least {SHORTEST_PERIOD} of K"
        if self.b and self.deferred and self.b.depth != WHOLE:
            return f"b's scales must cover all of K, or {SHORTEST_RUN} columns of each half"
        return None


def promotes(site: Site) -> bool:
    """Whether sums are promoted. A call with no scales to apply may have asked for less."""
    return site.dtype == E4M3 and (site.scaled or not site.fast_accum)


def scales_of(site: Site) -> Scales:
    """The scales of a site whose operands are FP8."""
    run = site.b_scaling.outer if site.b_scaling else WHOLE
    if run < WHOLE and site.graph.gate == "interleaved":
        run = max(run // 2, 1)
    elif run < WHOLE and site.graph.gate and not site.b_pair:
        run = math.gcd(run, site.graph.width(site.n or 0))  # the second half starts within a block
    return Scales(site.a_scaling, site.b_scaling, min(run, 256))
