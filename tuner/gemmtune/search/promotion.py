"""The final test, in which the best few candidates are timed in pairs against the incumbent.

A challenger wins only if a sign test shows it to be faster, and it is right at the edges of its
bucket. On Hopper all are also timed beside a collective, and their times bear the surcharge of
`kernels/crowding.py`. Where the card's power limits a GEMM, `sustained.py` has the last word.
"""

import dataclasses
import functools
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gemmtune.core.problem import Load
from gemmtune.core.results import Candidate, Evidence, Winner
from gemmtune.core.target import LIBRARY
from gemmtune.kernels.crowding import is_large, surcharge
from gemmtune.kernels.library.remainder import only_adds_bias
from gemmtune.search.limits import Effort
from gemmtune.search.measure.measurer import MeasurerLike
from gemmtune.search.measure.neighbours import runs_chained
from gemmtune.search.measure.worker import Timings
from gemmtune.search.paired import challenge
from gemmtune.search.sampler.space import Vector, best_of_each_way
from gemmtune.search.sustained import challenge_in_turns, is_power_bound
from gemmtune.search.trials import TrialLog, by_round, passes
from gemmtune.search.verify.edge_cases import edge_loads
from gemmtune.search.worker_process import CallError, SetupError

IN_CONTENTION = 1.08  # times the search's best: what is slower is no finalist
HOPELESS = 10.0  # times the search's best: a slower default, such as an interpreted one, sits out
# What a layer's real neighbours may give or take, beyond the kernel that stands in for them.
CHAINED_DOUBT_US = 1.0
# At the power limit, a kernel that takes fewer cycles than cuBLAS also lowers the clock. Single
# launches hide that: in a training step, winners that gained less than this on it were slower.
LEAST_SPEEDUP_ON_CUBLAS = 1.05

Samples = dict[Candidate, list[list[float]]]  # by load, then round


class _Race(NamedTuple):
    """The contenders' samples on an idle card, and each round's objective with its surcharge."""

    samples: Samples
    rounds_us: dict[Candidate, list[float]]


@dataclasses.dataclass(frozen=True)
class FinalTest:
    """The final test of one task.

    `baselines` are the current winner, the library and the default, in that order, as far as they
    exist. The first that works is the incumbent, and the best of `estimates_us` challenge it.
    """

    log: TrialLog
    measurer: MeasurerLike
    estimates_us: Mapping[Candidate, float]
    baselines: Sequence[Candidate]
    default: Candidate | None
    current: Winner | None
    holds_at: Callable[[Candidate, Load], bool]  # verifies at an edge load, and logs a failure
    untuned: Candidate | None = None  # what a job runs with no winner: the library or the default

    def decide(self) -> Winner | None:
        """Return the current winner if it stands, a new one, or `None` if nothing works."""
        # A pass that decides nothing has recorded a failure, so this ends.
        while contenders := self._contenders():
            race = self._race(contenders)
            if race and (winner := self._judge(contenders[0], race)):
                return winner
        return None

    def _contenders(self) -> list[Candidate]:
        """List the working candidates to race: the incumbent, other baselines, then finalists."""
        working, times_us = self.log.times_us, self.estimates_us
        field = sorted((c for c in times_us if c in working), key=times_us.__getitem__)
        close = [c for c in field if times_us[c] <= IN_CONTENTION * times_us[field[0]]]
        finalists = close[: Effort.on(self.log.target.device).finalists]
        finalists += best_of_each_way(field) if self.log.task.problem.site.top_k else []
        baselines = [c for c in self.baselines if c in working]
        most_us = HOPELESS * min(working.values(), default=0.0)
        others = [c for c in baselines[1:] if c.family == LIBRARY or working[c] <= most_us]
        return list(dict.fromkeys([*baselines[:1], *others, *finalists]))

    def _race(self, contenders: list[Candidate]) -> _Race | None:
        """Verify the contenders and time them together. Returns `None` if one of them fails."""
        log = self.log
        for contender in contenders:
            if not passes(self.measurer, log, contender, "final", log.task.loads):
                return None
        try:
            timings, slowdowns = self._time(contenders)
        except CallError as error:
            self._find_culprit(contenders, error, self._time)
            return None
        samples = dict(zip(contenders, timings.samples_us, strict=True))
        for contender, samples_us in samples.items():
            log.add_timings(contender, "final", samples_us, timings.conditions)
        site, loads, rounds_us = log.task.problem.site, log.task.loads, {}
        for contender, by_load in zip(contenders, slowdowns, strict=True):
            each = zip(loads, by_load, samples[contender], strict=True)
            charged = [(surcharge(site, load, by) * np.array(us)).tolist() for load, by, us in each]
            rounds_us[contender] = by_round(loads, charged)
        return _Race(samples, rounds_us)

    def _time(self, contenders: list[Candidate]) -> tuple[Timings, list[list[float]]]:
        """The contenders' timings, and their slowdowns on each load beside a collective."""
        log, effort = self.log, Effort.on(self.log.target.device)
        round_s = len(log.task.loads) * sum(log.times_us[c] for c in contenders) / 1e6
        rounds = min(max(int(effort.final_s / round_s), effort.least_rounds), effort.most_rounds)
        slowdowns = [[1.0] * len(log.task.loads) for _ in contenders]
        if log.target.device.is_hopper and not log.task.problem.site.call:
            slowdowns = self.measurer.slowdowns(contenders, round_s)
        return self.measurer.time(contenders, rounds, round_s), slowdowns

    def _find_culprit(
        self,
        contenders: Sequence[Candidate],
        failure: CallError,
        time: Callable[[list[Candidate]], object],
    ) -> None:
        """Time each contender alone to find which one failed, since a GPU reports faults late."""
        for contender in contenders:
            try:
                time([contender])
            except CallError as error:
                self.log.add_failure(contender, "final", error.outcome, error.reason)
                return
        raise SetupError(f"the final test failed, though no candidate does alone: {failure}")

    def _judge(self, incumbent: Candidate, race: _Race) -> Winner | None:
        """Pick a race's winner, or return `None` if a failure means that it must be run again."""
        samples, proven = race.samples, self._proven(incumbent, race)
        site, index = self.log.task.problem.site, self._main_load
        least_us = min(statistics.median(by_load[index]) for by_load in samples.values())
        if is_power_bound(site, self.log.task.loads[index], least_us, self.log.target.device):
            try:
                proven = self._proven_in_turns(incumbent, proven, race)
            except CallError as error:
                self._find_culprit([*samples], error, lambda alone: self._turns(race, alone, 1))
                return None
        for challenger, evidence in proven.items():
            if self._holds_at_edges(challenger):
                return self._winner(challenger, samples, evidence)
        if any(contender in self.log.failures for contender in samples):
            return None  # the next best deserve a race
        if self.current and self.current.candidate == incumbent:
            return self.current
        return self._winner(incumbent, samples, None) if self._holds_at_edges(incumbent) else None

    def _proven(self, rival: Candidate, race: _Race) -> dict[Candidate, Evidence]:
        """The contenders that may replace `rival`, by single launches, the fastest first."""
        return {
            c: evidence
            for c, evidence in challenge(rival, race.rounds_us).items()
            if not (self._is_in_doubt(c, race.rounds_us) or self._ties_cublas(c, race.samples))
        }

    def _proven_in_turns(
        self, incumbent: Candidate, proven: dict[Candidate, Evidence], race: _Race
    ) -> dict[Candidate, Evidence]:
        """Of the contenders, those that may replace the incumbent at the card's power limit.

        They must beat what a job runs now: the stored winner, or else the untuned default.
        """
        holder, held = incumbent, {}
        is_stored = self.current is not None and self.current.candidate == incumbent
        if not is_stored and self.untuned in proven:
            holder, held = self.untuned, {self.untuned: proven[self.untuned]}
        turns = functools.partial(self._turns, race)
        challengers = self._entrants(holder, race)
        return challenge_in_turns(holder, challengers, turns) | held

    def _entrants(self, holder: Candidate, race: _Race) -> list[Candidate]:
        """Who deserves turns against `holder`, the most deserving first.

        The fastest in single launches leads. Others that are close may draw less power:
        the baselines, and the other way to read the tokens.
        """
        times_us = {c: statistics.median(us) for c, us in race.rounds_us.items()}
        ranked = sorted(times_us, key=times_us.__getitem__)
        fastest = list(self._proven(holder, race))[:1]
        ways = best_of_each_way(sorted(ranked, key=lambda c: c != holder))[1:]
        close = {c for c in ranked if times_us[c] <= IN_CONTENTION * times_us[ranked[0]]}
        close -= {c for c in close if self._ties_cublas(c, race.samples)}
        others = [c for c in (*self.baselines, *ways) if c in close]
        cublas = [c for c in ranked if self._is_whole_cublas(c)]
        return [c for c in dict.fromkeys([*fastest, *cublas, *others]) if c != holder]

    @property
    def _main_load(self) -> int:
        """The index of the load that weighs most."""
        return int(np.argmax([load.weight for load in self.log.task.loads]))

    def _turns(self, race: _Race, entrants: Sequence[Candidate], rounds: int) -> Vector:
        """Each entrant's objective in each round, as if launched back to back.

        Only the main load is run. The race says what the other loads and the surcharge add to it,
        but a GEMM leaves cuBLAS only for a gain on the idle card.
        """
        index, samples = self._main_load, race.samples
        singly_us = np.array([statistics.median(samples[c][index]) for c in entrants])
        if any(map(self._is_whole_cublas, entrants)):
            objectives_us = [self.log.objective_us(samples[c]) for c in entrants]
        else:
            objectives_us = [statistics.median(race.rounds_us[c]) for c in entrants]
        turns_us = self.measurer.sustain(entrants, index, rounds, float(singly_us.mean()) / 1e6)
        return np.array(turns_us) * (objectives_us / singly_us)[:, None]

    def _is_whole_cublas(self, candidate: Candidate) -> bool:
        """Whether the candidate is one call of cuBLAS, with no pass after it."""
        site = self.log.task.problem.site
        is_whole = not site.ragged and (site.epilogue is None or only_adds_bias(site))
        return is_whole and candidate.family == LIBRARY

    def _is_in_doubt(self, challenger: Candidate, rounds_us: dict[Candidate, list[float]]) -> bool:
        """Whether it gains so little on the default that it may slow an expert layer down."""
        task, default = self.log.task, self.default
        chained = runs_chained(task.problem.site, task.loads[0], self.log.target.device)
        if not chained or default is None or default == challenger or default not in rounds_us:
            return False
        gains_us = np.subtract(rounds_us[default], rounds_us[challenger])
        return bool(np.median(gains_us) < CHAINED_DOUBT_US)

    def _ties_cublas(self, challenger: Candidate, samples: Samples) -> bool:
        """Whether it gains too little, on an idle card, on a large GEMM that cuBLAS runs whole."""
        log, site = self.log, self.log.task.problem.site
        cublas = next(filter(self._is_whole_cublas, samples), None)
        if cublas is None or cublas == challenger or not log.target.device.is_hopper:
            return False
        if not is_large(site, log.task.loads[0]):
            return False
        theirs_us, ours_us = (log.objective_us(samples[each]) for each in (cublas, challenger))
        return theirs_us < LEAST_SPEEDUP_ON_CUBLAS * ours_us

    def _holds_at_edges(self, candidate: Candidate) -> bool:
        # One at a time, so that this needs little more memory than the search did.
        task = self.log.task
        edges = (load for load in edge_loads(task.problem) if load not in task.loads)
        return all(self.holds_at(candidate, edge) for edge in edges)

    def _winner(self, candidate: Candidate, samples: Samples, evidence: Evidence | None) -> Winner:
        log = self.log
        times_us = {contender: log.objective_us(samples[contender]) for contender in samples}
        library_us = min((us for c, us in times_us.items() if c.family == LIBRARY), default=None)
        return Winner(
            log.task.problem, log.target, candidate, times_us[candidate], library_us, evidence
        )
