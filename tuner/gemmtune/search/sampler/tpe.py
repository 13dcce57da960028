"""Optuna's TPE over a conditional space: first a kernel, then the settings that it has."""

from typing import Any

import numpy as np
import optuna
from optuna.distributions import CategoricalDistribution, IntDistribution
from optuna.trial import TrialState

from gemmtune.search.sampler.space import Mask, Space

# Each parameter's column in the space, and its distribution.
_Parameters = dict[str, tuple[int, IntDistribution | CategoricalDistribution]]


class TpeSampler:
    """Optuna's TPE over the grid's coordinates, rounded to the nearest real config."""

    def __init__(self, space: Space, seed: int = 0, random_starts: int = 0) -> None:
        self._space, self._random = space, np.random.default_rng(seed)
        kernels = np.unique(space.points[:, 0]).tolist()
        self._kernel = CategoricalDistribution(kernels)
        self._parameters = {kernel: _parameters(space, kernel) for kernel in kernels}
        optuna.logging.set_verbosity(optuna.logging.WARNING)  # it announces each study
        sampler = optuna.samplers.TPESampler(n_startup_trials=random_starts, seed=seed)
        self._study = optuna.create_study(sampler=sampler)

    def ask(self, allowed: Mask) -> int:
        """Propose the allowed row that is nearest to TPE's point. At least one must be allowed."""
        trial = self._study.ask({"kernel": self._kernel})
        kernel, points = trial.params["kernel"], self._space.points
        distances = self._random.random(len(points)) + 1000 * (points[:, 0] != kernel)
        for name, (column, distribution) in self._parameters[kernel].items():
            rank: Any
            if isinstance(distribution, IntDistribution):
                rank = trial.suggest_int(name, distribution.low, distribution.high)
            else:
                rank = trial.suggest_categorical(name, distribution.choices)
            distances += np.abs(points[:, column] - rank)
        # The sampler ignores a failed trial, and learns of the real config through `tell`.
        self._study.tell(trial, state=TrialState.FAIL)
        return int(np.where(allowed, distances, np.inf).argmin())

    def tell(self, row: int, value: float) -> None:
        """Report a row's objective, whether or not the row was asked for."""
        point = self._space.points[row].tolist()
        every = {"kernel": (0, self._kernel)} | self._parameters[point[0]]
        self._study.add_trial(
            optuna.create_trial(
                params={name: point[column] for name, (column, _) in every.items()},
                distributions={name: distribution for name, (_, distribution) in every.items()},
                value=value,
            )
        )


def _parameters(space: Space, kernel: int) -> _Parameters:
    """Make a parameter of each setting that varies among the kernel's configs."""
    points, found = space.points[space.points[:, 0] == kernel], _Parameters()
    for column, name in enumerate(space.settings):
        ranks = np.unique(points[:, column]).tolist()
        if len(ranks) > 1:
            ordered = all(type(value) is int for value in space.values[column])
            found[f"{kernel}.{name}"] = (
                column,
                IntDistribution(ranks[0], ranks[-1]) if ordered else CategoricalDistribution(ranks),
            )
    return found
