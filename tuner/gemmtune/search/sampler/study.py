"""Choosing which candidate to time or compile next, by its expected improvement."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from gemmtune.search.sampler.gp import GaussianProcess
from gemmtune.search.sampler.space import Mask, Space, Vector
from gemmtune.search.sampler.tpe import TpeSampler

DRIFT = 0.02  # the noise of a time taken alone, in log time: clocks move between trials
LEAST_NOISE = 0.004  # of a ratio to the leader
# Expected gains are scaled by the share of the recent ones that came true. On a plateau none do.
MEMORY = 0.9  # of a trial, one trial later
BENEFIT_OF_DOUBT = 0.006
EXPLORE_AFTER = 12  # trials
EXPLORE_EVERY = 4


@dataclass(frozen=True)
class Reading:
    """A candidate's measured time and, if the leader was timed with it, the ratio of the two."""

    time_us: float
    to_leader: float | None = None
    noise: float = 0.0  # of that ratio


class Study:
    """An ask-and-tell sampler over a space's rows. `free` marks those that it may propose.

    It seeks the least time with the space's predicted surcharge, which it adds to each reading.
    """

    def __init__(self, space: Space, hints: Vector | None = None, seed: int = 0) -> None:
        self.free = space.everything()
        self.tried = 0
        self._space, self._gp = space, GaussianProcess(space, hints)
        self._timed: list[int] = []
        self._tpe = TpeSampler(space, seed)
        self._unreported: list[tuple[int, float]] = []  # to Optuna, which few searches ask
        self._promised = self._gained = 0.0
        self._turns = itertools.count(1)

    @property
    def leader(self) -> int | None:
        """The timed row with the lowest estimated time."""
        return min(self._timed, key=self._gp.mean.__getitem__, default=None)

    def estimates_us(self) -> dict[int, float]:
        """The timed rows' surcharged times, as if all had been taken at the same clocks."""
        return {row: math.exp(self._gp.mean[row]) for row in self._timed}

    def gains(self) -> Vector:
        return self._gains(self._gp, self._timed)

    def tell(self, row: int, reading: Reading | None) -> None:
        """Report a reading, or `None` for a failure, whether or not the row was asked for."""
        self.free[row] = False
        self.tried += 1
        if reading is None:
            self._unreported.append((row, math.inf))
            return
        surcharges, leader, to_leader = self._space.log_surcharges, self.leader, 0.0
        log_time = math.log(reading.time_us) + surcharges[row]
        if leader is not None and reading.to_leader is not None:
            to_leader = math.log(reading.to_leader) + surcharges[row] - surcharges[leader]
        if leader is not None:
            self._promised = MEMORY * self._promised + self._gp.gains(leader)[row]
            self._gained = MEMORY * self._gained + max(-to_leader - reading.noise, 0.0)
        if reading.to_leader is not None:
            noise = math.hypot(reading.noise, LEAST_NOISE)
            self._gp.observe(row, to_leader, noise, leader)
        self._gp.observe(row, log_time, DRIFT)
        self._timed.append(row)
        self._unreported.append((row, log_time))

    def ask(self, allowed: Mask) -> int | None:
        """Propose the allowed row of the largest expected gain or, now and then, TPE's choice."""
        if not (free := self.free & allowed).any():
            return None
        if self.tried < EXPLORE_AFTER or next(self._turns) % EXPLORE_EVERY:
            return self._most_gainful(self._gp, self.gains(), free)
        while self._unreported:
            self._tpe.tell(*self._unreported.pop(0))
        return self._tpe.ask(free)

    def binaries(self, least_gains: Vector, compiling: Iterable[int] = ()) -> Iterator[int]:
        """Yield rows to compile, one for each binary, while any promises its least gain.

        Each is chosen as if the rows that are `compiling`, and those already yielded, had been
        timed at their predicted times, so a batch spreads over the settings. The caller may change
        `least_gains` between rows.
        """
        gp, timed, free = self._gp.copy(), list(self._timed), self.free.copy()

        def suppose(row: int) -> None:
            gp.observe(row, gp.mean[row], LEAST_NOISE)
            timed.append(row)
            free[self._space.siblings[row]] = False

        if (free & (self.gains() >= least_gains)).any():
            for row in compiling:
                suppose(row)
        while (worthy := free & ((gains := self._gains(gp, timed)) >= least_gains)).any():
            yield (row := self._most_gainful(gp, gains, worthy))
            suppose(row)

    def _gains(self, gp: GaussianProcess, timed: list[int]) -> Vector:
        """Expected improvements, scaled down as far as recent ones failed to come true."""
        if not timed:  # anything that works is a gain
            return np.exp(gp.mean.min() - gp.mean)
        trust = min((BENEFIT_OF_DOUBT + self._gained) / (BENEFIT_OF_DOUBT + self._promised), 1.0)
        return trust * gp.gains(min(timed, key=gp.mean.__getitem__))

    @staticmethod
    def _most_gainful(gp: GaussianProcess, gains: Vector, allowed: Mask) -> int:
        # Where no gain is left to expect, the estimated times decide.
        return int(np.where(allowed, gains - 1e-9 * gp.mean, -np.inf).argmax())
