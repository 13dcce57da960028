"""The sign test, which says who is faster from times that were taken in the same rounds."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from gemmtune.core.results import Candidate, Evidence

ALPHA = 0.02  # two-sided, and shared among the challengers
# Identical kernels can differ steadily by a fraction of a percent, from where they lie in memory.
LEAST_SPEEDUP = 1.005


def challenge(
    rival: Candidate, rounds_us: Mapping[Candidate, Sequence[float]], alpha: float = ALPHA
) -> dict[Candidate, Evidence]:
    """Return the candidates that are significantly faster than `rival`, the fastest first.

    Everyone's times come from the same rounds. The speed-up is the median of their ratios, and its
    interval is the sign test's. That assumes nothing of the noise: only that each round's order was
    drawn at random.
    """
    challengers = [candidate for candidate in rounds_us if candidate != rival]
    pairs = len(rounds_us[rival])
    losses = _most_losses(pairs, alpha / 2 / max(len(challengers), 1))
    proven = {}
    for candidate in challengers if losses >= 0 else ():
        ratios = np.sort(np.divide(rounds_us[rival], rounds_us[candidate]))
        speedup, low, high = map(float, (np.median(ratios), ratios[losses], ratios[-1 - losses]))
        if low > 1 and speedup >= LEAST_SPEEDUP:
            proven[candidate] = Evidence(rival, speedup, low, high, pairs)
    return dict(sorted(proven.items(), key=lambda item: -item[1].speedup))


def _most_losses(pairs: int, chance: float) -> int:
    """The sign test's critical value: the most rounds of `pairs` that a winner may lose.

    An equal candidate loses so few with at most that `chance`. It is -1 if there are too few
    rounds.
    """
    losses, ways = -1, 0
    while (ways := ways + math.comb(pairs, losses + 1)) / 2**pairs <= chance:
        losses += 1
    return losses
