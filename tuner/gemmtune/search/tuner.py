"""The tuner: tasks in, trials and winners out."""

import functools
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self

from gemmtune.core.errors import InputError
from gemmtune.core.problem import Problem, Site, Task
from gemmtune.core.results import Candidate, Trial, Winner
from gemmtune.kernels.contract import Kernel
from gemmtune.kernels.registry import all_kernels, default_candidate, target_for
from gemmtune.search.compiling import CompilePool
from gemmtune.search.final import Final
from gemmtune.search.ledger import Ledger
from gemmtune.search.limits import Effort, Limits, require_device_name, require_seconds
from gemmtune.search.loop import Search
from gemmtune.search.measuring import Measurer
from gemmtune.search.process import SetupError
from gemmtune.search.record import Record, Result
from gemmtune.search.space import LIBRARY, Space
from gemmtune.search.upgrade import earlier_finalists, still_stands

WARM_SEEDS = 4  # from other buckets, and as many from other loads and from other sites
REMEMBERED_SPACES = 64


class Tuner:
    """Tunes tasks on one device, one at a time. Kernels run only in its worker processes.

    `device` is `auto`, `cpu` or `cuda:N`. `on_trial` sees each trial once it is stored. Only
    `prefetch` may be called while another thread is in `tune`.
    """

    def __init__(
        self,
        store: Record,
        device: str = "auto",
        *,
        kernels: Sequence[Kernel] | None = None,
        on_trial: Callable[[Trial], None] | None = None,
        limits: Limits | None = None,
    ) -> None:
        require_device_name(device)
        if kernels is not None and not kernels:
            raise InputError("there are no kernels to tune: give at least one")
        self._store, self._on_trial, self._limits = store, on_trial, limits or Limits()
        self._built_in = kernels is None
        self._kernels = {kernel.name: kernel for kernel in kernels or all_kernels()}
        self._measurer = Measurer(device, self._kernels, self._limits)
        try:
            self._device = self._measurer.describe_device()
        except SetupError as error:
            raise InputError(str(error)) from None
        self.target = target_for(self._device, kernels)
        self._compilers = CompilePool(self._kernels, self._device, self._limits)
        self._prefetcher = ThreadPoolExecutor(1, "prefetch")
        self._recent_winners: deque[Winner] = deque(maxlen=REMEMBERED_SPACES)
        self._making_space = threading.Lock()
        self._make_space = functools.lru_cache(REMEMBERED_SPACES)(
            lambda task: Space(task, self._kernels.values(), self._device)
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def tune(self, task: Task, budget_s: float, stop: threading.Event | None = None) -> Result:
        """Search for `budget_s` seconds, then run the final test and promote its winner.

        The budget starts once the inputs are on the device. The library and the default are
        measured even if they overrun it. After an upgrade so are the earlier finalists, and if
        they are as good as they were, there is no search.

        Setting `stop` abandons the task after the trial in hand, with no final test and no winner.
        Its trials are kept, so tuning it again resumes. The same holds after `UnavailableError`.
        """
        require_seconds("the budget", budget_s)
        start = time.monotonic()
        ledger = Ledger(self._store, task, self.target, self._on_trial)
        current = self._store.winner(task.problem, self.target)
        winner, error = None, None
        try:
            winner = self._find_winner(ledger, current, budget_s, stop or threading.Event())
        except SetupError as failure:
            error = str(failure)
        promoted = winner is not None and winner is not current
        if winner is not None:
            self._recent_winners.appendleft(winner)
            if promoted:
                self._store.promote(winner)
        return Result(
            task, winner, error, promoted, dict(ledger.outcomes), time.monotonic() - start
        )

    def prefetch(self, tasks: Iterable[Task]) -> None:
        """Compile the first candidates of these tasks, in order, whenever a compiler is idle."""
        for task in tasks:
            self._prefetcher.submit(self._compile_seeds, task)

    def require_device(self) -> None:
        """Raise `UnavailableError`, and free the GPU, if it is throttled or is another's."""
        self._measurer.require_device()

    def release(self) -> None:
        """End the measuring worker, which frees the GPU. The next task starts another."""
        self._measurer.release()

    def close(self) -> None:
        """End every worker."""
        self._prefetcher.shutdown(cancel_futures=True)
        self._compilers.close()
        self._measurer.release()

    def _space(self, task: Task) -> Space:
        with self._making_space:  # `prefetch` and `tune` often want the same one at once
            return self._make_space(task)

    def _compile_seeds(self, task: Task) -> None:
        space = self._space(task)
        seeds = space.most_promising(Effort.on(self._device).seeds)
        for candidate in (*self._baselines(task, space), *seeds):
            self._compilers.submit(task, candidate, due=None)

    def _find_winner(
        self, ledger: Ledger, current: Winner | None, budget_s: float, stop: threading.Event
    ) -> Winner:
        task = ledger.task
        space = self._space(task)
        if not space.candidates:
            reasons = "; ".join(f"{name}: {why}" for name, why in space.declined.items())
            raise SetupError(f"no kernel takes this problem: {reasons or 'their spaces are empty'}")
        holders = self._baselines(task, space)
        if current and current.candidate in space.row:
            holders = list(dict.fromkeys([current.candidate, *holders]))

        def search(required: list[Candidate], seeds: list[Candidate], budget_s: float) -> None:
            parts = self._compilers, self._measurer, self._limits
            Search(ledger, space, required, *parts).run(seeds, budget_s, stop)

        earlier = self._store.earlier_winner(task.problem, self.target)
        finalists = earlier_finalists(self._store, earlier, space) if earlier else []
        carried_over = False
        if earlier and current is None:
            search(list(dict.fromkeys([*finalists, *holders])), [], 0.0)
            carried_over = still_stands(earlier, ledger, space)
        if not carried_over:
            search(holders, finalists + self._seeds(ledger, space), budget_s)
        if stop.is_set():
            raise SetupError("stopped before the final test")
        winner = Final(ledger, self._measurer, space.row, holders, current).decide()
        if winner is None:
            raise SetupError(f"no candidate works: {ledger.explain_failures()}")
        return winner

    def _seeds(self, ledger: Ledger, space: Space) -> list[Candidate]:
        problem = ledger.task.problem
        seeds = self._nearby_winners(problem) + ledger.best_of_other_loads()[:WARM_SEEDS]
        seeds += self._winners_of_like_sites(problem.site)
        return seeds + space.most_promising(Effort.on(self._device).seeds)

    def _baselines(self, task: Task, space: Space) -> list[Candidate]:
        """The library, what runs untuned and, if those are one, the first kernel's default."""
        site, rows = task.problem.site, task.loads[0].rows
        baselines = [candidate for candidate in space.candidates if candidate.family == LIBRARY]
        own = next((c.kernel for c in space.candidates if c.family != LIBRARY), None)
        if own and self._built_in:
            baselines.append(default_candidate(site, rows, self._device))
        if own and all(baseline.family == LIBRARY for baseline in baselines):
            baselines.append(Candidate(own, self._kernels[own].default(site, rows, self._device)))
        return list(dict.fromkeys(baselines))

    def _winners_of_like_sites(self, site: Site) -> list[Candidate]:
        alike = (w.candidate for w in self._recent_winners if w.problem.site.form == site.form)
        return list(dict.fromkeys(alike))[:WARM_SEEDS]

    def _nearby_winners(self, problem: Problem) -> list[Candidate]:
        winners = sorted(
            self._store.site_winners(problem.site, self.target),
            key=lambda winner: abs(math.log(winner.problem.bucket / problem.bucket)),
        )
        return list(dict.fromkeys(winner.candidate for winner in winners))[:WARM_SEEDS]
