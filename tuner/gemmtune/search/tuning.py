"""One task from start to end: baselines, search, final test and promotion."""

import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gemmtune.core.problem import Task
from gemmtune.core.results import Candidate, Trial, Winner
from gemmtune.core.target import Device, Target
from gemmtune.kernels.pretuned import Shipped
from gemmtune.kernels.registry import default_candidate
from gemmtune.search.ledger import Ledger
from gemmtune.search.loop import Bench, Search
from gemmtune.search.promotion import Final
from gemmtune.search.protocols import Record, Result
from gemmtune.search.sampler.space import LIBRARY, Space
from gemmtune.search.sampler.study import Study
from gemmtune.search.sampler.warm_start import recall, shipped_seeds
from gemmtune.search.upgrade import earlier_finalists, still_stands
from gemmtune.search.user.survey import survey
from gemmtune.search.worker_process import SetupError

MOST_NAMED = 3


@dataclass(frozen=True)
class Tuning:
    """`built_in` says that the kernels are those that a job chooses its default from."""

    store: Record
    target: Target
    bench: Bench
    built_in: bool = False
    shipped: Sequence[Shipped] = ()
    seed: int = 0

    def run(
        self,
        task: Task,
        space: Space | None,
        budget_s: float,
        stop: threading.Event | None = None,
        on_trial: Callable[[Trial], None] | None = None,
    ) -> Result:
        """A user's kernel has no `space` until it has been asked for one."""
        start = self.bench.clock.now()
        ledger = Ledger(self.store, task, self.target, on_trial)
        current = self.store.winner(task.problem, self.target)
        winner, error = None, None
        try:
            winner = self._find_winner(ledger, space, current, budget_s, stop or threading.Event())
        except SetupError as failure:
            error = str(failure)
        promoted = winner is not None and winner is not current
        if winner is not None and promoted:
            self.store.promote(winner)
        elapsed_s = self.bench.clock.now() - start
        return Result(task, winner, error, promoted, dict(ledger.outcomes), elapsed_s)

    def _find_winner(
        self,
        ledger: Ledger,
        space: Space | None,
        current: Winner | None,
        budget_s: float,
        stop: threading.Event,
    ) -> Winner:
        task, device = ledger.task, self.target.device
        listed: list[Candidate] = []
        if space is None:
            kernel, listed = survey(self.bench.measurer, ledger, stop)
            space = Space(task, [kernel], device)
        if not space.candidates:
            reasons = "; ".join(f"{name}: {why}" for name, why in space.declined.items())
            raise SetupError(f"no kernel takes this problem: {reasons or 'their spaces are empty'}")
        holders = baselines(task, space, device, self.built_in)
        if current and current.candidate in space.row:
            holders = list(dict.fromkeys([current.candidate, *holders]))
        experience = recall(self.store, task, self.target, space)
        study = Study(space, experience.hints, self.seed)
        search = Search(ledger, space, study, self.bench)

        earlier = self.store.earlier_winner(task.problem, self.target)
        finalists = earlier_finalists(self.store, earlier, space) if earlier else []
        carried_over = False
        if earlier and current is None:
            search.run(list(dict.fromkeys([*finalists, *holders])), [], 0.0, stop)
            carried_over = still_stands(earlier, ledger, space)
        if not carried_over:
            shipped = shipped_seeds(task.problem, device, space, self.shipped)
            search.run(holders, [*finalists, *experience.seeds, *shipped, *listed], budget_s, stop)
        if stop.is_set():
            raise SetupError("stopped before the final test")
        estimates_us = {space.candidates[row]: us for row, us in study.estimates_us().items()}
        winner = Final(ledger, self.bench.measurer, estimates_us, holders, current).decide()
        if winner is None:
            raise SetupError(f"no candidate works: {ledger.explain_failures()}")
        if not carried_over:
            _warn_of_untimed(ledger, listed)
        return winner


def _warn_of_untimed(ledger: Ledger, listed: Sequence[Candidate]) -> None:
    """Triton's autotuner times every config that a user lists, so they will assume that we did."""
    if untimed := [c for c in listed if c not in ledger.times_us and c not in ledger.failures]:
        names = [candidate.describe() for candidate in untimed[:MOST_NAMED]]
        logging.getLogger("gemmtune").warning(
            "gemmtune: the search of %s ended with %d of its %d configs untimed, such as %s",
            ledger.task.problem.site.describe(ledger.task.problem.bucket),
            len(untimed),
            len(listed),
            "; ".join(names),
        )


def baselines(task: Task, space: Space, device: Device, built_in: bool) -> list[Candidate]:
    """The library, what runs untuned and, if those are one, the first kernel's default."""
    site, rows = task.problem.site, task.problem.bucket
    found = [candidate for candidate in space.candidates if candidate.family == LIBRARY]
    own = next((c.kernel for c in space.candidates if c.family != LIBRARY), None)
    if own and built_in and not site.call:
        found.append(default_candidate(site, rows, device))
    if own and all(baseline.family == LIBRARY for baseline in found):
        found.append(Candidate(own, space.kernels[own].default(site, rows, device)))
    return [candidate for candidate in dict.fromkeys(found) if candidate in space.row]
