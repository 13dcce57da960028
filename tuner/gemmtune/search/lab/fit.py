"""Fitting the cost model's rates to recordings."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import least_squares
from scipy.special import softmax

from gemmtune.kernels.cost_model import RATES, Rates, Vector, predict_us, stacked
from gemmtune.kernels.registry import kernel_named
from gemmtune.kernels.tiled import TiledKernel
from gemmtune.search.lab.recording import Recording

CONTENTION = 0.15  # a candidate that loses by this much, in log time, counts for half
LEVEL_WEIGHT = 0.25  # of an error that all of a problem's candidates share, which ranks nothing
PULL = 0.004  # towards the physical guesses, for each factor of e
USUAL_ERROR = 0.05  # larger ones count for less than their square
ROUGH_WEIGHT = 0.3
TOSS_UP = 0.01  # of candidates whose predicted log times are this close, any may be the default
MOST_STEPS = 30
NUDGE = 1.5e-8  # the square root of a double's precision


class Sample:
    """A recording's tilings and measured log times, ready for fitting."""

    def __init__(self, recording: Recording) -> None:
        self._task, self._device = recording.task, recording.device
        site, times_us = self._task.problem.site, recording.times_us()
        tilings, timed_us = [], []
        for candidate, time_us in times_us.items():
            if isinstance(kernel := kernel_named(candidate.kernel), TiledKernel):
                tiling = kernel.tiling(site, candidate.config, self._device)
                # Those that did spill were pruned, so the rest would make spilling look cheap.
                if not tiling.spills:
                    tilings.append(tiling)
                    timed_us.append(time_us)
        self._tilings = stacked(tilings)
        # A recording with one sample of each is a rougher guide.
        sampled = max(len(entry.samples_us) for entry in recording.entries.values()) > 1
        self._weight = 1.0 if sampled else ROUGH_WEIGHT
        self.log_times: Vector = np.log(timed_us)

    def log_costs(self, rates: Rates) -> Vector:
        site, loads = self._task.problem.site, self._task.loads
        by_load = [predict_us(site, load, self._tilings, self._device, rates) for load in loads]
        return np.log(np.average(by_load, 0, [load.weight for load in loads]))

    def residuals(self, rates: Rates) -> Vector:
        """The model's errors, weighted towards candidates that are fast or predicted to be.

        The last is what its first choice may be expected to lose, since a default is only that.
        Rates that are columns of values give a row of errors for each.
        """
        log_costs, true_losses = self.log_costs(rates), self.log_times - self.log_times.min()
        losses = np.minimum(true_losses, log_costs - log_costs.min(-1, keepdims=True))
        weights = 1 / (1 + (losses / CONTENTION) ** 2)
        weights /= weights.sum(-1, keepdims=True)
        errors = log_costs - self.log_times
        errors -= (1 - LEVEL_WEIGHT) * (weights * errors).sum(-1, keepdims=True)
        regret = softmax(-log_costs / TOSS_UP, -1) @ true_losses[:, None]
        errors = np.sqrt(weights) * USUAL_ERROR * np.arcsinh(errors / USUAL_ERROR)
        return np.sqrt(self._weight) * np.concatenate([errors, regret], -1)


def fit_rates(samples: Sequence[Sample]) -> Rates:
    """Fit the rates by least squares.

    The fit starts from the physical guesses, since `RATES` would leak held-out problems.
    """
    guesses = np.array(Rates())

    def residuals(shifts: Vector) -> Vector:
        """A row of residuals for each row of shifts."""
        rates = Rates(*(guesses * np.exp(shifts)).T[..., None])
        return np.concatenate([*(sample.residuals(rates) for sample in samples), PULL * shifts], -1)

    def jacobian(shifts: Vector) -> Vector:
        """Forward differences in one pass of the model. SciPy would make a pass for each rate."""
        rows = residuals(np.vstack([shifts, shifts + NUDGE * np.eye(len(shifts))]))
        return (rows[1:] - rows[0]).T / NUDGE

    start = np.zeros(len(RATES))
    found = least_squares(residuals, start, jacobian, ftol=1e-3, max_nfev=MOST_STEPS)
    return Rates(*(float(f"{rate:.3g}") for rate in guesses * np.exp(found.x)))
