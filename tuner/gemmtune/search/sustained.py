"""The last stage of the final test, for GEMMs that hold a card at its power limit.

There the clock follows the power with a lag. Single launches in a shuffled order all run at one
clock, so the fewest cycles win. In a job a kernel runs on the clock that its own draw allows, so
the least energy wins. Each entrant therefore runs back to back, in turns that let the clock settle.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from gemmtune.core.problem import Load, Site, flops
from gemmtune.core.results import Candidate, Evidence
from gemmtune.core.target import Device

LEAST_FLOPS = 1 << 36  # about 100 us of an H100, so that the host launches faster than it runs
LEAST_FLOPS_PER_S = 2.5e14  # a slower GEMM waits for memory, and leaves power to spare
MOST_CHALLENGERS = 2
ROUNDS = 3  # before each of the two looks at the times
ALPHA = 0.1  # two-sided, and shared among the challengers and the looks

# From candidates and a number of rounds, each one's time in each round.
TakeTurns = Callable[[Sequence[Candidate], int], NDArray[np.float64]]


def is_power_bound(site: Site, load: Load, time_us: float, device: Device) -> bool:
    """Whether a GEMM that takes this long would hold the card at its power limit."""
    if site.call or not device.is_hopper:
        return False
    return flops(site, load) >= max(LEAST_FLOPS, LEAST_FLOPS_PER_S * time_us / 1e6)


def challenge_in_turns(
    holder: Candidate, challengers: Sequence[Candidate], take_turns: TakeTurns, least_speedup: float
) -> dict[Candidate, Evidence]:
    """Return the fastest challenger with its evidence, if it is significantly faster than `holder`.

    If the first rounds leave a gain in doubt, those two run as many again. Turns are too dear for
    a sign test, and each is the mean of many launches, so the test is Student's.
    """
    if not (challengers := challengers[:MOST_CHALLENGERS]):
        return {}
    chance = ALPHA / 2 / len(challengers) / 2
    theirs_us, *ours_us = take_turns([holder, *challengers], ROUNDS)
    by_challenger = dict(zip(challengers, theirs_us / np.array(ours_us), strict=True))
    best, ratios = max(by_challenger.items(), key=lambda item: item[1].prod())
    test = _evidence(holder, ratios, chance)
    if test.low <= 1 and test.speedup >= least_speedup:
        more = np.divide(*take_turns([holder, best], ROUNDS))
        test = _evidence(holder, np.concatenate([ratios, more]), chance)
    return {best: test} if test.low > 1 and test.speedup >= least_speedup else {}


def _evidence(rival: Candidate, ratios: NDArray[np.float64], chance: float) -> Evidence:
    """The ratios' geometric mean, and an interval whose ends are each wrong with this chance."""
    gains, pairs = np.log(ratios), len(ratios)
    margin = stdtrit(pairs - 1, 1 - chance) * gains.std(ddof=1) / math.sqrt(pairs)
    speedup, low, high = (math.exp(gains.mean() + shift) for shift in (0, -margin, margin))
    return Evidence(rival, speedup, low, high, pairs)
