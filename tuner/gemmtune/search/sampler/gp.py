"""The model of every candidate's time: the cost model, plus a Gaussian process of its error.

Everything is in log time, so 0.01 is one percent. The spreads below are those of the cost model's
errors on the recorded spaces.
"""

import copy
import math

import numpy as np
from scipy.special import ndtr

from gemmtune.search.sampler.space import Space, Vector

# The parts of the error, by who shares them.
LEVEL = 1.0  # all candidates
SLOPE = 0.15  # all, in proportion to their predicted loss
KERNEL = 0.015  # those of one kernel
GATHER = 0.05  # those of one kernel that gather their tokens; no recorded space has any
SHAPE = 0.015  # those with similar compile-time settings
SCHEDULE = 0.008  # those with similar run-time settings
BOTH = 0.03  # those that are similar in both
OWN = 0.005  # one candidate alone
LIKENESS = 0.7  # what is still shared, for each setting that differs
DOUBTFUL_LOSS = 0.25  # errors double at this predicted loss
MOST_LOSS = 1.5  # predicted losses saturate at this
BLIND = 8.0  # how much larger errors are for a kernel whose model ranks nothing


class GaussianProcess:
    """A joint normal distribution of a space's log times. `hints` are added to the prior mean."""

    def __init__(self, space: Space, hints: Vector | None = None) -> None:
        self._kernels, self._gathering = space.points[:, 0], GATHER * space.gathers
        self._shapes = np.ascontiguousarray(space.points[:, ~space.run_time].T, np.int16)
        self._schedules = np.ascontiguousarray(space.points[:, space.run_time].T, np.int16)
        blind = ~space.everything()
        for kernel in np.unique(self._kernels):
            own = self._kernels == kernel
            blind[own] = np.ptp(space.log_costs[own]) == 0
        least = space.log_costs[~blind | blind.all()].min()
        self._losses = MOST_LOSS * np.tanh((space.log_costs - least).clip(0) / MOST_LOSS)
        self._scales = np.where(blind, BLIND, 1 + self._losses / DOUBTFUL_LOSS)
        self.mean: Vector = least + self._losses + (0.0 if hints is None else hints)
        alone = KERNEL**2 + SHAPE**2 + SCHEDULE**2 + BOTH**2 + OWN**2 + self._gathering**2
        self._variance = LEVEL**2 + (SLOPE * self._losses) ** 2 + alone * self._scales**2
        # The covariance is the prior's, less the outer product of each of these with itself.
        self._explained = np.empty((0, len(self.mean)))

    def copy(self) -> "GaussianProcess":
        return copy.copy(self)  # no array is ever changed in place

    def observe(self, row: int, value: float, noise: float, against: int | None = None) -> None:
        """Condition on a row's measured log time, or on its difference from the row `against`."""
        shared, expected = self._covariance(row), self.mean[row]
        if against is not None:
            shared, expected = shared - self._covariance(against), expected - self.mean[against]
        spread = math.sqrt(shared[row] - (0.0 if against is None else shared[against]) + noise**2)
        explained = shared / spread
        self.mean = self.mean + explained * ((value - expected) / spread)
        self._variance = self._variance - explained**2
        self._explained = np.vstack([self._explained, explained])

    def gains(self, leader: int) -> Vector:
        """Each row's expected improvement on the leader."""
        variance = self._variance + self._variance[leader] - 2 * self._covariance(leader)
        spread = np.sqrt(variance.clip(1e-12))
        z = (self.mean[leader] - self.mean) / spread
        return (spread * (z * ndtr(z) + np.exp(-(z**2) / 2) / math.sqrt(2 * math.pi))).clip(0)

    def _covariance(self, row: int) -> Vector:
        """The posterior covariance of one row with every row."""
        shape, schedule = (
            LIKENESS ** (columns != columns[:, row, None]).sum(axis=0)
            for columns in (self._shapes, self._schedules)
        )
        alike = KERNEL**2 + SHAPE**2 * shape + (SCHEDULE**2 + BOTH**2 * shape) * schedule
        alike += self._gathering * self._gathering[row]
        alike *= self._kernels == self._kernels[row]
        alike[row] += OWN**2
        prior = LEVEL**2 + SLOPE**2 * self._losses * self._losses[row]
        prior += alike * self._scales * self._scales[row]
        return prior - self._explained[:, row] @ self._explained
