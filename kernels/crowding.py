"""How a candidate is judged for what it does beside a collective.

NCCL's kernels hold some multiprocessors while they run. A GEMM whose tiles go to whichever block is
free then loses about their share. One that deals its tiles out beforehand runs a second wave, and
takes most of twice as long: it collapses.

One rule serves all jobs. Defaults and winners are ranked by their time on an idle card, times a
surcharge for collapsing. It is capped, so a job with no collective gives up at most that much.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gemmtune.core.problem import Load, Site, flops

# The collective that stands for all.
HELD_SMS = 16
HELD_THREADS = 512
HELD_BYTES = 100 << 10

FREE_SLOWDOWN = 1.2  # losing 16 of 132 multiprocessors, and a tile at the end
COLLAPSE = 1.68  # measured, of a schedule that is dealt out beforehand
LARGE_FLOPS = 1 << 34  # about 25 us of an H100
# Training, which overlaps collectives, makes large calls. Decoding makes small ones.
LARGE_SURCHARGE, SMALL_SURCHARGE = 1.10, 1.01
SLIGHT_SURCHARGE = 1.03  # a winner that was chosen with no regard to crowding is kept up to this


def is_large(site: Site, load: Load) -> bool:
    return flops(site, load) >= LARGE_FLOPS


def surcharge(site: Site, load: Load, slowdown: ArrayLike) -> NDArray[np.float64]:
    """The factor on the time of a candidate that takes `slowdown` times as long when crowded."""
    most = LARGE_SURCHARGE if is_large(site, load) else SMALL_SURCHARGE
    return np.clip(np.divide(slowdown, FREE_SLOWDOWN), 1.0, most)
