"""The real search, run against a recording on a simulated clock.

Only the compilers, the GPU and the database are stood in for. A sample is the candidate's recorded
time, by a slowness drawn from the recorded batches, by an error drawn from the recorded samples.
"""

import heapq
import itertools
import statistics
from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from gemmtune.core.problem import Load, Problem, Site, Task
from gemmtune.core.results import Candidate, Conditions, Trial, Winner
from gemmtune.core.target import LIBRARY, Target
from gemmtune.kernels.cost_model import RATES, Rates
from gemmtune.search.compile_pool import CACHE_HIT_S, CompileResult, share_of
from gemmtune.search.lab.recorded import recorded_kernels
from gemmtune.search.lab.recording import Recording
from gemmtune.search.limits import Limits
from gemmtune.search.loop import POLL_S, Clock, SearchContext
from gemmtune.search.measure.measurer import SETTLING_S, TIMED_S
from gemmtune.search.measure.worker import Timings
from gemmtune.search.sampler.space import Space
from gemmtune.search.tuner import TaskRun
from gemmtune.search.worker_process import CallError

WORKERS = 14  # a machine of 16 cores
CACHED_S = 0.01  # to find a binary on disk
MOST_COMPILE_S = 5.0  # a longer one also timed its worker's imports
MOST_SETUP_S = 0.2  # a longer one also timed the start of CUDA
WELL_SAMPLED = 7  # with fewer samples, a candidate's errors from its own median look too small


class RecordedSpace:
    """A recording that has been through `carried_over`, as a space ranked with these rates."""

    def __init__(self, recording: Recording, rates: Rates = RATES) -> None:
        self.recording = recording
        self.kernels = recorded_kernels(recording, rates)
        self.space = Space(recording.task, self.kernels, recording.device)
        self.times_us, slowness = recording.polish()
        self.best_us = min(self.times_us.values())
        self.slownesses = np.array(list(slowness.values()) or [1.0])
        entries = {c: recording.entries[c] for c in self.times_us}
        enough = min(WELL_SAMPLED, max(len(entry.batches) for entry in entries.values()))
        self.errors = np.array(
            [
                us / slowness.get(batch, 1.0) / self.times_us[candidate]
                for candidate, entry in entries.items()
                for us, batch in zip(entry.samples_us, entry.batches, strict=True)
                if len(entry.batches) >= enough
            ]
        )

    def compile_s(self, candidate: Candidate) -> float:
        return min(self.recording.entries[candidate].compile_s, MOST_COMPILE_S)

    def gap(self, candidate: Candidate) -> float:
        """The fraction by which a candidate is slower than the best. A failure's is infinite."""
        return self.times_us.get(candidate, np.inf) / self.best_us - 1


@dataclass
class MemoryStore:
    """A `TrialStore` in memory."""

    stored: list[Trial] = field(default_factory=list)
    winners: list[Winner] = field(default_factory=list)

    def add_trial(self, trial: Trial) -> None:
        self.stored.append(trial)

    def trials(self, problem: Problem, target: Target) -> list[Trial]:
        return [t for t in self.stored if t.problem.key == problem.key and t.target == target]

    def promote(self, winner: Winner) -> None:
        self.winners.insert(0, winner)

    def winner(self, problem: Problem, target: Target) -> Winner | None:
        held = self.site_winners(problem.site, target)
        return next((winner for winner in held if winner.problem == problem), None)

    def earlier_winner(self, problem: Problem, target: Target) -> Winner | None:
        return None

    def site_winners(self, site: Site, target: Target) -> list[Winner]:
        return [w for w in self.winners if w.problem.site == site and w.target == target]

    def recent_winners(self) -> list[Winner]:
        return self.winners


@dataclass(frozen=True)
class Replayed:
    """A replay's result: the gap of each candidate in the order tried, and the winner's."""

    gaps: list[float]
    winner_gap: float
    seconds: float


def replay(
    recorded: RecordedSpace,
    seed: int,
    budget_s: float,
    *,
    cold: bool,
    store: MemoryStore | None = None,
) -> Replayed:
    """Run the search on a recording, with no pretuned seeds. If `cold`, no binary is cached."""
    host, tried = SimulatedHost(recorded, seed, cold), []

    def note(trial: Trial) -> None:
        if trial.phase == "search" and trial.candidate not in tried:
            tried.append(trial.candidate)

    context = SearchContext(host, host, Limits(), host)
    target = Target(recorded.recording.device, {})
    run = TaskRun(store or MemoryStore(), target, context, seed=seed)
    result = run.run(recorded.recording.task, recorded.space, budget_s, on_trial=note)
    winner_gap = recorded.gap(result.winner.candidate) if result.winner else np.inf
    return Replayed([recorded.gap(candidate) for candidate in tried], winner_gap, result.elapsed_s)


class _Running(NamedTuple):
    """A simulated compile. `number` orders those that end together."""

    end: float
    number: int
    candidate: Candidate


class SimulatedHost(Clock):
    """A simulated `Clock`, `CompilePoolLike` and `MeasurerLike` in one."""

    size = WORKERS

    def __init__(self, recorded: RecordedSpace, seed: int, cold: bool = False) -> None:
        self._recorded, self._cold, self._random = recorded, cold, np.random.default_rng(seed)
        self._entries, self._overheads = recorded.recording.entries, recorded.recording.overheads
        self._now = 0.0
        self._loads: Sequence[Load] = ()
        self._loaded: set[int] = set()
        self._futures: dict[int, Future[CompileResult]] = {}  # by a binary's first row
        self._queued: list[Candidate] = []
        self._running: list[_Running] = []  # a heap
        self._numbers = itertools.count()
        self._seen_s: dict[str, list[float]] = {family: [] for family in recorded.space.families}

    def now(self) -> float:
        return self._now

    def wait_for_one(self, futures: Collection[Future[CompileResult]]) -> None:
        self._spend(min(self._running[0].end - self._now, POLL_S) if self._running else POLL_S)

    def submit(self, task: Task, candidate: Candidate, due: float | None) -> Future[CompileResult]:
        if (binary := self._binary(candidate)) not in self._futures:
            self._futures[binary] = Future()
            self._queued.append(candidate)
            self._start_compiles()
        return self._futures[binary]

    def withdraw(self, task: Task) -> None:
        while self._queued:
            del self._futures[self._binary(self._queued.pop())]

    def has_built(self, binary: Hashable) -> bool:
        future = self._futures.get(self._recorded.space.binaries[binary][0])
        return future is not None and future.done() and future.result().outcome == "ok"

    def typical_s(self, family: str) -> float | None:
        return statistics.median(seen_s) if (seen_s := self._seen_s[family]) else None

    def workers_for(self, family: str) -> int:
        families = max(len(self._seen_s.keys() - {LIBRARY}), 1)
        return share_of(self.size, families, self.typical_s(family))

    def use(self, site: Site, loads: Sequence[Load]) -> None:
        if loads != self._loads:
            self._loads = loads
            self._spend(min(self._overheads.setup_s, MOST_SETUP_S))

    def verify(self, candidate: Candidate, load_index: int) -> None:
        first = self._binary(candidate) not in self._loaded
        self._loaded.add(self._binary(candidate))
        self._spend(self._overheads.verify_s / len(self._loads) + first * self._overheads.load_s)
        if candidate not in self._recorded.times_us:
            entry = self._entries[candidate]
            raise CallError(entry.outcome if entry.error else "crash", entry.error or "not timed")

    def slowdowns(self, candidates: Sequence[Candidate], round_s: float) -> list[list[float]]:
        """No slowdown, since a recording is of an idle card."""
        return [[1.0] * len(self._loads) for _ in candidates]

    def time(self, candidates: Sequence[Candidate], rounds: int, round_s: float) -> Timings:
        recorded, shape = self._recorded, (len(candidates), len(self._loads), rounds)
        times_us = np.array([recorded.times_us[candidate] for candidate in candidates])
        noise = self._random.choice(recorded.slownesses) * self._random.choice(
            recorded.errors, shape
        )
        samples_us = times_us[:, None, None] * noise
        launches_s = samples_us.size * self._overheads.launch_s + self._overheads.batch_s
        self._spend(launches_s + samples_us.sum() * (1 + 1 / rounds) / 1e6)
        return Timings(samples_us.tolist(), Conditions())

    def sustain(
        self, candidates: Sequence[Candidate], load_index: int, rounds: int, launch_s: float
    ) -> list[list[float]]:
        """The recorded times, since a recording does not hold the power that a candidate draws."""
        self._spend(len(candidates) * (rounds * (SETTLING_S + TIMED_S) + TIMED_S))
        return [[self._recorded.times_us[candidate]] * rounds for candidate in candidates]

    def _binary(self, candidate: Candidate) -> int:
        return self._recorded.space.siblings[self._recorded.space.row[candidate]][0]

    def _compile_s(self, candidate: Candidate) -> float:
        return self._recorded.compile_s(candidate) if self._cold else CACHED_S

    def _start_compiles(self) -> None:
        """Start each queued compile whose family has a free worker."""
        for candidate in list(self._queued):
            busy = Counter(running.candidate.family for running in self._running)
            family = candidate.family
            if busy.total() < self.size and busy[family] < self.workers_for(family):
                self._queued.remove(candidate)
                end = self._now + self._compile_s(candidate)
                heapq.heappush(self._running, _Running(end, next(self._numbers), candidate))

    def _spend(self, seconds: float) -> None:
        """Advance the clock, finishing the compiles that end on the way."""
        until = self._now + seconds
        while self._running and self._running[0].end <= until + 1e-9:
            self._now, _, candidate = heapq.heappop(self._running)
            entry, took_s = self._entries[candidate], self._compile_s(candidate)
            if took_s > CACHE_HIT_S:
                self._seen_s[candidate.family].append(took_s)
            compiled = CompileResult("ok", seconds=took_s)
            if entry.outcome in ("pruned", "compile_error"):
                compiled = CompileResult(entry.outcome, entry.error, seconds=took_s)
            self._futures[self._binary(candidate)].set_result(compiled)
            self._start_compiles()
        self._now = until
