"""One task's record: what the store already knew, and each new trial as it ends."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Literal

from gemmtune.core.problem import Load, Task
from gemmtune.core.results import Candidate, Conditions, Outcome, Trial
from gemmtune.core.target import Target
from gemmtune.search.protocols import Record
from gemmtune.search.sampler.space import weighted_mean

Phase = Literal["search", "final"]


class Ledger:
    """`times_us` has the working candidates that the search has timed on all of the task's loads.

    `failures` has those that ever failed on the problem, under any load.
    """

    def __init__(
        self, store: Record, task: Task, target: Target, on_trial: Callable[[Trial], None] | None
    ) -> None:
        self.task, self.target = task, target
        self.times_us: dict[Candidate, float] = {}
        self.failures: dict[Candidate, Trial] = {}
        self.outcomes: Counter[Outcome] = Counter()  # of the new trials
        self._store, self._on_trial = store, on_trial
        self._by_load: defaultdict[Load, dict[Candidate, float]] = defaultdict(dict)
        for trial in store.trials(task.problem, target):
            self._note(trial)

    def objective_us(self, samples_us: Sequence[Sequence[float]]) -> float:
        """One time from each load's samples."""
        return weighted_mean(self.task.loads, map(statistics.median, samples_us))

    def add_timings(
        self,
        candidate: Candidate,
        phase: Phase,
        samples_us: Sequence[Sequence[float]],
        conditions: Conditions,
        compile_s: float = 0.0,
    ) -> None:
        for load, samples in zip(self.task.loads, samples_us, strict=True):
            head = self.task.problem, load, self.target, candidate
            self._add(Trial(*head, "ok", phase, None, tuple(samples), conditions, compile_s))

    def add_failure(
        self,
        candidate: Candidate,
        phase: Phase,
        outcome: Outcome,
        error: str | None,
        *,
        load: Load | None = None,
        compile_s: float = 0.0,
    ) -> None:
        head = self.task.problem, load or self.task.loads[0], self.target, candidate
        self._add(Trial(*head, outcome, phase, error, compile_s=compile_s))

    def explain_failures(self) -> str:
        """One line: each outcome's count, and an example."""
        counts = Counter(trial.outcome for trial in self.failures.values())
        examples = {trial.outcome: trial for trial in reversed(self.failures.values())}
        return "; ".join(
            f"{count} {outcome} ({examples[outcome].candidate.kernel}: {examples[outcome].error})"
            for outcome, count in counts.most_common()
        )

    def _add(self, trial: Trial) -> None:
        self._store.add_trial(trial)
        self._note(trial)
        self.outcomes[trial.outcome] += 1
        if self._on_trial:
            self._on_trial(trial)

    def _note(self, trial: Trial) -> None:
        candidate, loads = trial.candidate, self.task.loads
        if trial.outcome != "ok":
            self.failures[candidate] = trial
            self.times_us.pop(candidate, None)
        # The final test keeps a GPU busy, and so at lower clocks: its times do not mix with these.
        elif trial.phase == "search" and trial.time_us and candidate not in self.failures:
            self._by_load[trial.load][candidate] = trial.time_us
            if all(candidate in self._by_load[load] for load in loads):
                times_us = (self._by_load[load][candidate] for load in loads)
                self.times_us[candidate] = weighted_mean(loads, times_us)
