"""Choosing the next candidate to try."""

import itertools
import math

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.trial import TrialState

from gemmtune.core.results import Candidate
from gemmtune.search.space import Mask, Space

LEADERS = 3  # how many of the best so far are searched around
STARTUP_TRIALS = 4  # the seeds do the work of Optuna's random start


class Study:
    """Ask and tell over a space. No candidate is proposed twice, or from outside the space.

    Proposals come in turn from the leaders' neighbours, from Optuna and from the cost model.
    """

    def __init__(self, space: Space) -> None:
        self._space = space
        self._free = space.everything()
        self._times_us: dict[int, float] = {}
        self._samplers: dict[int, _Sampler] = {}
        self._turns = itertools.cycle((self._near, self._suggested, self._near, self._promising))
        self._leader_turns = itertools.count()

    def ask(self, allowed: Mask) -> Candidate | None:
        """The next candidate among the `allowed` rows, or `None` if none of them is left."""
        free = self._free & allowed
        if not free.any():
            return None
        row = next(self._turns)(free)
        if row is None:
            row = self._promising(free)
        assert row is not None
        self._free[row] = False
        return self._space.candidates[row]

    def claim(self, candidate: Candidate) -> bool:
        """Never propose this candidate. Says whether it could have been proposed until now."""
        row = self._space.row.get(candidate)
        if row is None or not self._free[row]:
            return False
        self._free[row] = False
        return True

    def drop(self, rows: list[int]) -> None:
        self._free[rows] = False

    def tell(self, candidate: Candidate, time_us: float | None) -> None:
        """Report a time, or `None` for a failure, whether or not the candidate was asked for."""
        row = self._space.row.get(candidate)
        if row is None:
            return
        self._free[row] = False
        if time_us is not None:
            self._times_us[row] = time_us
        self._sampler(row).tell(row, math.inf if time_us is None else time_us)

    def _leaders(self, free: Mask) -> list[int]:
        """The fastest so far, among kernels that have something left to try."""
        kernels = self._space.points[:, 0]
        unfinished = set(kernels[free].tolist())
        rows = (row for row in self._times_us if kernels[row] in unfinished)
        return sorted(rows, key=self._times_us.__getitem__)[:LEADERS]

    def _near(self, free: Mask) -> int | None:
        rows = (self._space.neighbour(leader, free) for leader in self._leaders(free))
        return next((row for row in rows if row is not None), None)

    def _suggested(self, free: Mask) -> int | None:
        if not (leaders := self._leaders(free)):
            return None
        return self._sampler(leaders[next(self._leader_turns) % len(leaders)]).ask(free)

    def _promising(self, free: Mask) -> int | None:
        return self._space.promising(free, ~self._free)

    def _sampler(self, row: int) -> "_Sampler":
        kernel = int(self._space.points[row, 0])
        if kernel not in self._samplers:
            self._samplers[kernel] = _Sampler(self._space, row)
        return self._samplers[kernel]


class _Sampler:
    """An Optuna study over the kernel of one row. Its parameters are the grid's coordinates."""

    def __init__(self, space: Space, row: int) -> None:
        self._space, self._origin = space, space.points[row]
        points = space.points[space.points[:, 0] == self._origin[0]]
        self._distributions: dict[str, BaseDistribution] = {}
        self._columns: dict[str, int] = {}
        for column, name in enumerate(space.settings):
            ranks = sorted(set(points[:, column].tolist()))
            if len(ranks) > 1:
                ordered = all(type(value) is int for value in space.values[column])
                self._columns[name] = column
                self._distributions[name] = (
                    IntDistribution(ranks[0], ranks[-1])
                    if ordered
                    else CategoricalDistribution(ranks)
                )
        optuna.logging.set_verbosity(optuna.logging.WARNING)  # it announces each study
        sampler = optuna.samplers.TPESampler(n_startup_trials=STARTUP_TRIALS, seed=0)
        self._study = optuna.create_study(sampler=sampler)
        self._asked: dict[int, optuna.Trial] = {}

    def ask(self, free: Mask) -> int | None:
        trial = self._study.ask(self._distributions)
        params, point = trial.params, self._origin.copy()
        for name, column in self._columns.items():
            point[column] = params[name]
        row = self._space.nearest(point, free)
        if row is not None and self._params(row) == params:
            self._asked[row] = trial
        else:
            # The sampler ignores a failed trial, and learns of the substitute through `tell`.
            self._study.tell(trial, state=TrialState.FAIL)
        return row

    def tell(self, row: int, time_us: float) -> None:
        if row in self._asked:
            self._study.tell(self._asked.pop(row), time_us)
        else:
            self._study.add_trial(
                optuna.create_trial(
                    params=self._params(row), distributions=self._distributions, value=time_us
                )
            )

    def _params(self, row: int) -> dict[str, int]:
        return {
            name: int(self._space.points[row, column]) for name, column in self._columns.items()
        }
