"""The paired test: is a challenger really faster than the incumbent?"""

from collections.abc import Mapping, Sequence

import numpy as np

from gemmtune.core.results import Candidate, Evidence

ALPHA = 0.02  # two-sided, and shared among the challengers
RESAMPLES = 4000
# Identical kernels can differ steadily by a fraction of a percent, from where they lie in memory.
LEAST_SPEEDUP = 1.005


def challenge(
    rival: Candidate, rounds_us: Mapping[Candidate, Sequence[float]]
) -> dict[Candidate, Evidence]:
    """The candidates that beat `rival`, the fastest first.

    Everyone's times come from the same rounds. The speed-up is the median of their ratios, which
    drifting clocks and the odd disturbed round leave alone, and its interval is a bootstrap's.
    """
    challengers = [candidate for candidate in rounds_us if candidate != rival]
    pairs = len(rounds_us[rival])
    resamples = np.random.default_rng(0).integers(pairs, size=(RESAMPLES, pairs))
    proven = {}
    for candidate in challengers:
        ratios = np.divide(rounds_us[rival], rounds_us[candidate])
        tail = ALPHA / 2 / len(challengers)
        low, high = np.quantile(np.median(ratios[resamples], axis=1), [tail, 1 - tail])
        speedup = float(np.median(ratios))
        if low > 1 and speedup >= LEAST_SPEEDUP:
            proven[candidate] = Evidence(rival, speedup, float(low), float(high), pairs)
    return dict(sorted(proven.items(), key=lambda item: -item[1].speedup))
