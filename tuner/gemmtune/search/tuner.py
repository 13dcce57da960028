"""The tuner: tasks in, trials and winners out."""

import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self

import numpy as np

from gemmtune.core.errors import InputError
from gemmtune.core.problem import Task
from gemmtune.core.results import Trial
from gemmtune.kernels.contract import Kernel
from gemmtune.kernels.pretuned import shipped_winners
from gemmtune.kernels.registry import all_kernels, target_for
from gemmtune.search.compile_pool import CompilePool
from gemmtune.search.limits import Limits, require_device_name, require_seconds
from gemmtune.search.loop import Bench
from gemmtune.search.measure.measurer import Measurer
from gemmtune.search.protocols import Record, Result
from gemmtune.search.sampler.space import Space
from gemmtune.search.sampler.study import Study
from gemmtune.search.sampler.warm_start import shipped_seeds
from gemmtune.search.tuning import Tuning, baselines
from gemmtune.search.worker_process import SetupError

REMEMBERED_SPACES = 64
# Of a task still to come, the binaries that promise this gain are compiled, up to a number.
AHEAD_GAIN = 0.002
MOST_AHEAD = 16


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
        self._shipped = shipped_winners() if self._device.is_gpu else ()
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

        The budget starts once the inputs are on the device. The library and the default are
        measured even if they overrun it. After an upgrade so are the earlier finalists, and if
        they are as good as they were, there is no search.

        Setting `stop` abandons the task after the trial in hand, with no final test and no winner.
        Its trials are kept, so tuning it again resumes. The same holds after `UnavailableError`.
        """
        require_seconds("the budget", budget_s)
        bench = Bench(self._compilers, self._measurer, self._limits)
        tuning = Tuning(self._store, self.target, bench, self._built_in, self._shipped)
        space = None if task.problem.site.call else self._space(task)
        return tuning.run(task, space, budget_s, stop, self._on_trial)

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
        space = self._space(task)
        if not space.candidates:
            return
        firsts = [*baselines(task, space, self._device, self._built_in)]
        firsts += shipped_seeds(task.problem, self._device, space, self._shipped)
        least_gains = np.full(len(space.candidates), AHEAD_GAIN)
        rows = Study(space).binaries(least_gains, [space.row[first] for first in firsts])
        firsts += [space.candidates[row] for row in itertools.islice(rows, MOST_AHEAD)]
        for candidate in firsts:
            self._compilers.submit(task, candidate, due=None)
