"""The tuner, which takes a task through baselines, search, final test and promotion."""

import functools
import itertools
import logging
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self

import numpy as np

from gemmtune.core.errors import InputError
from gemmtune.core.problem import Load, Task
from gemmtune.core.results import Candidate, Trial, Winner
from gemmtune.core.target import LIBRARY, Device, Target
from gemmtune.kernels.contract import Kernel
from gemmtune.kernels.crowding import is_large
from gemmtune.kernels.pretuned import Pretuned, pretuned_winners
from gemmtune.kernels.registry import all_kernels, default_candidate, target_for
from gemmtune.search.compile_pool import CompilePool
from gemmtune.search.limits import Limits, require_device_name, require_seconds
from gemmtune.search.loop import Search, SearchContext
from gemmtune.search.measure.measurer import Measurer
from gemmtune.search.promotion import FinalTest
from gemmtune.search.protocols import Result, TrialStore
from gemmtune.search.sampler.space import Space, best_of_each_way
from gemmtune.search.sampler.study import Study
from gemmtune.search.sampler.warm_start import (
    earlier_finalists,
    pretuned_seeds,
    still_stands,
    warm_start_for,
)
from gemmtune.search.trials import TrialLog, passes
from gemmtune.search.user.survey import holds_at, survey
from gemmtune.search.worker_process import SetupError

REMEMBERED_SPACES = 64
# Of a task still to come, the binaries that promise this gain are compiled, up to a number.
AHEAD_GAIN = 0.002
MOST_AHEAD = 16
MOST_NAMED = 3  # untimed configs in a warning


class Tuner:
    """Tunes tasks on one device, one at a time. Kernels run only in its worker processes.

    `device` is `auto`, `cpu` or `cuda:N`. `on_trial` sees each trial once it is stored. Only
    `prefetch` may be called while another thread is in `tune`.
    """

    def __init__(
        self,
        store: TrialStore,
        device: str = "auto",
        *,
        kernels: Sequence[Kernel] | None = None,
        on_trial: Callable[[Trial], None] | None = None,
        limits: Limits | None = None,
    ) -> None:
        require_device_name(device)
        if kernels is not None and not kernels:
            raise InputError("there are no kernels to tune: give at least one")
        self._on_trial, limits = on_trial, limits or Limits()
        self._built_in = kernels is None
        self._kernels = {kernel.name: kernel for kernel in kernels or all_kernels()}
        self._measurer = Measurer(device, self._kernels, limits)
        try:
            self._device = self._measurer.describe_device()
        except SetupError as error:
            raise InputError(str(error)) from None
        self.target = target_for(self._device, kernels)
        self._compilers = CompilePool(self._kernels, self._device, limits)
        self._prefetcher = ThreadPoolExecutor(1, "prefetch")
        self._pretuned = pretuned_winners() if self._device.is_gpu else ()
        context = SearchContext(self._compilers, self._measurer, limits)
        self._run = TaskRun(store, self.target, context, self._built_in, self._pretuned)
        self._making_space = threading.Lock()
        gemms = tuple(self._kernels.values())  # a user's kernel joins them while it is tuned
        self._make_space = functools.lru_cache(REMEMBERED_SPACES)(
            lambda task: Space(task, gemms, self._device)
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def tune(self, task: Task, budget_s: float, stop: threading.Event | None = None) -> Result:
        """Search for at most `budget_s` seconds, then run the final test and promote its winner.

        The budget starts once the inputs are on the device, and stands still for a while when the
        search waits for a compiler. The library and the default are measured even if they overrun
        it. After an upgrade so are the earlier finalists, and if they are as good as they were,
        there is no search.

        Setting `stop` abandons the task after the trial in hand, with no final test and no winner.
        Its trials are kept, so tuning it again resumes. The same holds after `UnavailableError`.
        """
        require_seconds("the budget", budget_s)
        space = None if task.problem.site.call else self._space(task)
        return self._run.run(task, space, budget_s, stop, self._on_trial)

    def prefetch(self, tasks: Iterable[Task]) -> None:
        """Compile the first candidates of these tasks, in order, whenever a compiler is idle."""
        for task in tasks:
            if not task.problem.site.call:  # its space is known only once it has inputs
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
        """Queue the compiles that a later search of this task is likely to begin with."""
        space = self._space(task)
        if not space.candidates:
            return
        firsts = [*default_baselines(task, space, self._device, self._built_in)]
        firsts += _both_ways(task, space)
        firsts += pretuned_seeds(task.problem, self._device, space, self._pretuned)
        least_gains = np.full(len(space.candidates), AHEAD_GAIN)
        rows = Study(space).binaries(least_gains, [space.row[first] for first in firsts])
        firsts += [space.candidates[row] for row in itertools.islice(rows, MOST_AHEAD)]
        for candidate in firsts:
            self._compilers.submit(task, candidate, due=None)


@dataclass(frozen=True)
class TaskRun:
    """The steps of tuning a task, on real hardware or in a replay.

    `built_in` says that the kernels are those that a job chooses its default from.
    """

    store: TrialStore
    target: Target
    context: SearchContext
    built_in: bool = False
    pretuned: Sequence[Pretuned] = ()
    seed: int = 0

    def run(
        self,
        task: Task,
        space: Space | None,
        budget_s: float,
        stop: threading.Event | None = None,
        on_trial: Callable[[Trial], None] | None = None,
    ) -> Result:
        """Tune the task, and store its winner if it is new. A user's kernel has no `space` yet."""
        start = self.context.clock.now()
        log = TrialLog(self.store, task, self.target, on_trial)
        current = self.store.winner(task.problem, self.target)
        winner, error = None, None
        try:
            winner = self._find_winner(log, space, current, budget_s, stop or threading.Event())
        except SetupError as failure:
            error = str(failure)
        promoted = winner is not None and winner is not current
        if winner is not None and promoted:
            self.store.promote(winner)
        elapsed_s = self.context.clock.now() - start
        return Result(task, winner, error, promoted, dict(log.outcomes), elapsed_s, log.waited_s)

    def _find_winner(
        self,
        log: TrialLog,
        space: Space | None,
        current: Winner | None,
        budget_s: float,
        stop: threading.Event,
    ) -> Winner:
        """Search, unless an earlier target's winner still stands, and run the final test.

        Raises `SetupError` if there is no winner.
        """
        task, device, measurer = log.task, self.target.device, self.context.measurer
        listed: list[Candidate] = []

        def holds(candidate: Candidate, edge: Load) -> bool:
            return passes(measurer, log, candidate, "final", [edge])

        if space is None:
            assert isinstance(measurer, Measurer), "a replay cannot simulate a user's kernel"
            kernel, listed = survey(measurer, log, stop)
            space = Space(task, [kernel], device)
            holds = functools.partial(holds_at, measurer, log, kernel)
        if not space.candidates:
            reasons = "; ".join(f"{name}: {why}" for name, why in space.declined.items())
            raise SetupError(f"no kernel takes this problem: {reasons or 'their spaces are empty'}")
        baselines = default_baselines(task, space, device, self.built_in)
        default = baselines[-1] if baselines else None
        if current and current.candidate in space.row:
            baselines = list(dict.fromkeys([current.candidate, *baselines]))
        warm = warm_start_for(self.store, task, self.target, space)
        study = Study(space, warm.hints, self.seed)
        search = Search(log, space, study, self.context)

        earlier = self.store.earlier_winner(task.problem, self.target)
        finalists = earlier_finalists(self.store, earlier, space) if earlier else []
        carried_over = False
        if earlier and current is None:
            search.run(list(dict.fromkeys([*finalists, *baselines])), [], 0.0, stop)
            carried_over = still_stands(earlier, log, space)
        if not carried_over:
            pretuned = pretuned_seeds(task.problem, device, space, self.pretuned)
            required = list(dict.fromkeys([*baselines, *_both_ways(task, space)]))
            search.run(required, [*finalists, *warm.seeds, *pretuned, *listed], budget_s, stop)
        if stop.is_set():
            raise SetupError("stopped before the final test")
        estimates_us = {space.candidates[row]: us for row, us in study.estimates_us().items()}
        site, is_ours = task.problem.site, self.built_in and not task.problem.site.call
        untuned = default_candidate(site, task.problem.bucket, device) if is_ours else None
        test = FinalTest(log, measurer, estimates_us, baselines, default, current, holds, untuned)
        winner = test.decide()
        if winner is None:
            raise SetupError(f"no candidate works: {log.explain_failures()}")
        if not carried_over:
            _warn_of_untimed(log, listed)
        return winner


def _warn_of_untimed(log: TrialLog, listed: Sequence[Candidate]) -> None:
    """Warn of listed configs that were never timed: Triton's autotuner would time them all."""
    if untimed := [c for c in listed if c not in log.times_us and c not in log.failures]:
        names = [candidate.describe() for candidate in untimed[:MOST_NAMED]]
        logging.getLogger("gemmtune").warning(
            "gemmtune: the search of %s ended with %d of its %d configs untimed, such as %s",
            log.task.problem.site.describe(log.task.problem.bucket),
            len(untimed),
            len(listed),
            "; ".join(names),
        )


def _both_ways(task: Task, space: Space) -> list[Candidate]:
    """At a large routed site, the candidate that promises most with each way to read the tokens."""
    site = task.problem.site
    if not (site.top_k and any(is_large(site, load) for load in task.loads)):
        return []
    return best_of_each_way(space.candidates[row] for row in np.argsort(space.log_costs))


def default_baselines(task: Task, space: Space, device: Device, built_in: bool) -> list[Candidate]:
    """List what a winner must beat: the library, and what a job runs untuned.

    If a job would run the library, the first other kernel's default is listed too.
    """
    site, rows = task.problem.site, task.problem.bucket
    found = [candidate for candidate in space.candidates if candidate.family == LIBRARY]
    own = next((c.kernel for c in space.candidates if c.family != LIBRARY), None)
    if own and built_in and not site.call:
        found.append(default_candidate(site, rows, device))
    if own and all(baseline.family == LIBRARY for baseline in found):
        found.append(Candidate(own, space.kernels[own].default(site, rows, device)))
    return [candidate for candidate in dict.fromkeys(found) if candidate in space.row]
