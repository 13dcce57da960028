"""The last stage of the final test, for GEMMs that hold a card at its power limit.

There the clock follows the power with a lag. Single launches in a shuffled order all run at one
clock, so the fewest cycles win. In a job a kernel runs on the clock that its own draw allows, so
the least energy wins. Each entrant therefore runs back to back, in turns that let the clock settle.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from gemmtune.core.problem import Load, Site, flops
from gemmtune.core.results import Candidate, Evidence
from gemmtune.core.target import Device
from gemmtune.search.paired import LEAST_SPEEDUP, challenge

LEAST_FLOPS = 1 << 36  # about 100 us of an H100, so that the host launches faster than it runs
LEAST_FLOPS_PER_S = 2.5e14  # a slower GEMM waits for memory, and leaves power to spare
MOST_CHALLENGERS = 2
FIRST_ROUNDS, LATER_ROUNDS = 4, 6
ALPHA = 0.125  # two-sided: a winner may lose none of the first rounds, or two of all
CLEAR_SPEEDUP = 1.02  # a gain of this much in each of the first rounds needs no more

# From candidates and a number of rounds, each one's time in each round.
TakeTurns = Callable[[Sequence[Candidate], int], NDArray[np.float64]]


def is_power_bound(site: Site, load: Load, time_us: float, device: Device) -> bool:
    """Whether a GEMM that takes this long would hold the card at its power limit."""
    if site.call or not device.is_hopper:
        return False
    return flops(site, load) >= max(LEAST_FLOPS, LEAST_FLOPS_PER_S * time_us / 1e6)


def challenge_in_turns(
    holder: Candidate, challengers: Sequence[Candidate], take_turns: TakeTurns
) -> dict[Candidate, Evidence]:
    """Return the fastest challenger with its evidence, if it is significantly faster than `holder`.

    Turns are dear, so after the first rounds only that one goes on, and only if its lead is
    in doubt.
    """
    if not (challengers := challengers[:MOST_CHALLENGERS]):
        return {}
    first_us = take_turns([holder, *challengers], FIRST_ROUNDS)
    speedups = np.median(first_us[0] / first_us, axis=1)
    if speedups[best := int(speedups.argmax())] < LEAST_SPEEDUP:
        return {}
    pair = holder, challengers[best - 1]
    rounds_us = first_us[[0, best]]
    if min(rounds_us[0] / rounds_us[1]) < CLEAR_SPEEDUP:
        rounds_us = np.hstack([rounds_us, take_turns(pair, LATER_ROUNDS)])
    return challenge(holder, dict(zip(pair, rounds_us.tolist(), strict=True)), ALPHA)
