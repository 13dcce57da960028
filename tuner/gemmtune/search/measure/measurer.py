"""The tuner's side of the measuring worker, which is restarted whenever it dies."""

import contextlib
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, TypeVar, TypeVarTuple

from gemmtune.core.problem import Load, Site, flops
from gemmtune.core.results import Candidate
from gemmtune.core.target import CPU, LIBRARY, Device
from gemmtune.kernels.contract import Kernel
from gemmtune.search.limits import Effort, Limits
from gemmtune.search.measure import gpu_state
from gemmtune.search.measure.gpu_contention import SETTLE_S, ContentionMonitor
from gemmtune.search.measure.gpu_lock import locked_gpu
from gemmtune.search.measure.neighbours import HOLD_LIMIT_NS
from gemmtune.search.measure.worker import DeviceSession, Timings
from gemmtune.search.protocols import UnavailableError
from gemmtune.search.worker_process import CallError, SetupError, Worker, despite_a_kill

PATIENCE = 5  # how many times longer than expected a timing may take
LEAST_FLOPS_PER_S = 1e12  # gives a huge problem more time
COOLING_S = (0.25, 0.5, 1.0, 2.0, 4.0)  # the waits after which a throttled timing is taken again
RETAKES = 2  # of disturbed rounds
CROWDED_ROUNDS = 7
# The two parts of a sustained turn. An H200's clock follows a new draw within 50 ms, but also
# wanders by 3% from second to second, so many short turns tell more than a few long ones.
SETTLING_S, TIMED_S = 0.05, 0.025

R = TypeVar("R")
Args = TypeVarTuple("Args")


class MeasurerLike(Protocol):
    """What a search needs of a `Measurer`. A replay simulates one."""

    def use(self, site: Site, loads: Sequence[Load]) -> None: ...

    def verify(self, candidate: Candidate, load_index: int) -> None: ...

    def time(self, candidates: Sequence[Candidate], rounds: int, round_s: float) -> Timings: ...

    def slowdowns(self, candidates: Sequence[Candidate], round_s: float) -> list[list[float]]: ...

    def sustain(
        self, candidates: Sequence[Candidate], load_index: int, rounds: int, launch_s: float
    ) -> list[list[float]]: ...


class Measurer:
    """Verifies and times candidates in a worker process.

    A `CallError` is the fault of the candidates in that call, and a `SetupError` is nobody's. After
    an `UnavailableError` the GPU has been freed.
    """

    def __init__(self, device_name: str, kernels: dict[str, Kernel], limits: Limits) -> None:
        self._device_name, self._kernels, self._limits = device_name, kernels, limits
        self._device = CPU
        self._uuid: str | None = None
        self._contention: ContentionMonitor | None = None  # unless the device is shared
        self._occupying = False
        self._worker: Worker[DeviceSession] | None = None
        self._wanted: tuple[Site, tuple[Load, ...]] | None = None
        self._prepared = False
        self._loaded: set[Candidate] = set()

    def describe_device(self) -> Device:
        if self._device_name != "cpu":
            self.start()
        return self._device

    def start(self) -> Worker[DeviceSession]:
        """Return the worker, first starting one and opening its device if none is alive."""
        if self._worker is None or not self._worker.alive:
            self.release()
            limit_s = self._limits.setup_s
            worker = Worker(DeviceSession, dict(os.environ), limit_s)
            try:
                self._device, self._uuid = worker.call(
                    DeviceSession.open, self._device_name, deadline_s=limit_s
                )
            except CallError as error:
                worker.close()
                raise SetupError(f"cannot use device {self._device_name}: {error}") from None
            self._worker, self._prepared = worker, False
            if self._uuid and not self._limits.share_gpu:
                self._contention = self._contention or ContentionMonitor(self._uuid)
        return self._worker

    def release(self) -> None:
        """End the worker, which frees the GPU."""
        if self._worker is not None:
            self._worker.close()
        self._worker, self._occupying = None, False

    def require_device(self) -> None:
        """Raise `UnavailableError` if the GPU is throttled, or in use when it may not be shared."""
        with self._releasing_if_unavailable():
            self._require_no_contention()
            if kind := self._uuid and gpu_state.slowdown(self._uuid):
                raise UnavailableError(f"the GPU is throttled ({kind})")

    def use(self, site: Site, loads: Sequence[Load]) -> None:
        """Make the inputs of this site and these loads, for the calls that follow."""
        if self._wanted != (site, tuple(loads)):
            self._wanted, self._prepared = (site, tuple(loads)), False
        self._ready()

    def adopt(self, kernel: Kernel) -> None:
        """Add a kernel, replacing any of the same name."""
        self._kernels[kernel.name] = kernel
        self._loaded = {candidate for candidate in self._loaded if candidate.kernel != kernel.name}

    def ask(self, question: Callable[[DeviceSession], R]) -> R:
        """Call a function in the worker, once that has its inputs."""
        self._ready()
        return self._run(question, deadline_s=self._limits.compile_s)

    def verify(self, candidate: Candidate, load_index: int) -> None:
        """Run the candidate on one of the loads. Raises `CallError` if it is wrong or fails."""
        assert self._wanted is not None, "`use` comes first"
        site, loads = self._wanted
        deadline_s = self._run_s() + flops(site, loads[load_index]) / LEAST_FLOPS_PER_S
        # The library starts up, and loads its kernels, inside its first call at each shape.
        deadline_s += self._limits.setup_s if candidate.family == LIBRARY else 0

        def attempt() -> None:
            self._ready(candidate)
            self._run(DeviceSession.verify, candidate, load_index, deadline_s=deadline_s)

        despite_a_kill(attempt)

    def time(self, candidates: Sequence[Candidate], rounds: int, round_s: float) -> Timings:
        """Time verified candidates on every load. `round_s` is what a round should take.

        On a GPU, samples that are throttled or disturbed are dropped, and taken again.
        """

        def take(count: int) -> Timings:
            return self._unthrottled(DeviceSession.time, candidates, count, takes_s=count * round_s)

        timings = take(rounds)
        samples_us = timings.samples_us
        for _ in range(RETAKES if self._uuid else 0):
            if (missing := rounds - gpu_state.undisturbed(samples_us)) <= 0:
                break
            timings = take(missing)
            samples_us = gpu_state.joined(samples_us, timings.samples_us)
        return Timings(gpu_state.least_disturbed(samples_us, rounds), timings.conditions)

    def slowdowns(self, candidates: Sequence[Candidate], round_s: float) -> list[list[float]]:
        """How many times as long verified candidates take beside a collective, on each load."""
        assert self._wanted is not None, "`use` comes first"
        # Each launch runs alone, and then takes up to twice as long. Its crowd may wait in vain.
        round_s = 3 * round_s + len(candidates) * len(self._wanted[1]) * HOLD_LIMIT_NS / 1e9
        deadline_s = self._run_s() + PATIENCE * CROWDED_ROUNDS * round_s

        def attempt() -> list[list[float]]:
            self._ready(*candidates)
            method = DeviceSession.slowdowns
            return self._run(method, candidates, CROWDED_ROUNDS, deadline_s=deadline_s)

        return despite_a_kill(attempt)

    def sustain(
        self, candidates: Sequence[Candidate], load_index: int, rounds: int, launch_s: float
    ) -> list[list[float]]:
        """Time verified candidates back to back on one load, by candidate and then by round.

        `launch_s` is about what one launch takes.
        """
        counts = math.ceil(SETTLING_S / launch_s), math.ceil(TIMED_S / launch_s)
        takes_s = (rounds + 1) * len(candidates) * sum(counts) * launch_s
        timings = self._unthrottled(
            DeviceSession.sustain, candidates, load_index, rounds, counts, takes_s=takes_s
        )
        return [turns_us for (turns_us,) in timings.samples_us]

    def _unthrottled(
        self,
        method: Callable[[DeviceSession, Sequence[Candidate], *Args], Timings],
        candidates: Sequence[Candidate],
        *args: *Args,
        takes_s: float,
    ) -> Timings:
        """Time the candidates, and again after a pause for as long as the GPU is throttled."""
        deadline_s = self._run_s() + PATIENCE * takes_s

        def attempt() -> Timings:
            self._ready(*candidates)
            return self._run(method, candidates, *args, deadline_s=deadline_s)

        with self._releasing_if_unavailable():
            for wait_s in (0.0, *COOLING_S):
                time.sleep(wait_s)
                timings = despite_a_kill(attempt)
                kind = self._uuid and gpu_state.slowdown(self._uuid)
                self._require_no_contention()
                if kind is None:
                    return timings
            raise UnavailableError(f"the GPU is throttled ({kind})")

    def _require_no_contention(self) -> None:
        """Raise `UnavailableError` if another process uses a GPU that may not be shared."""
        if self._contention is None:
            return
        if self._occupying and self._worker and self._worker.alive:
            self._contention.require_alone(self._held_bytes() if self._contention.hidden else 0)
        else:
            self._require_vacant(self._contention, 0.0)

    def _require_vacant(self, monitor: ContentionMonitor, settle_s: float) -> None:
        """Raise `UnavailableError` if the GPU has a user, even once our own worker has ended."""
        try:
            monitor.require_vacant(settle_s)
        except UnavailableError:
            if self._worker is None:
                raise
            # A sandbox may list a worker that has only opened the driver.
            self.release()
            monitor.require_vacant(SETTLE_S)

    def _held_bytes(self) -> int:
        return self.start().call(DeviceSession.held_bytes, deadline_s=self._run_s())

    @contextlib.contextmanager
    def _releasing_if_unavailable(self) -> Iterator[None]:
        """Free the GPU if the block raises `UnavailableError`."""
        try:
            yield
        except UnavailableError:
            if self._occupying:
                self.release()
            raise

    def _gpu_lock(self) -> contextlib.AbstractContextManager[None]:
        return (
            locked_gpu(self._uuid, self._limits.setup_s) if self._uuid else contextlib.nullcontext()
        )

    def _run(
        self, method: Callable[[DeviceSession, *Args], R], *args: *Args, deadline_s: float
    ) -> R:
        """Call a method in the worker while holding the GPU's lock."""
        assert self._worker is not None
        with self._releasing_if_unavailable(), self._gpu_lock():
            try:
                return self._worker.call(method, *args, deadline_s=deadline_s)
            except CallError as error:
                # A stored failure is final, and these two may be a newcomer's doing.
                if self._contention and error.outcome in ("out_of_memory", "hang"):
                    self.release()
                    self._contention.require_vacant(SETTLE_S)
                raise

    def _occupy(self) -> None:
        """Create the worker's context on the GPU, which must be vacant unless it may be shared."""
        # In one turn, so that of two tuners that find the GPU vacant only one takes it.
        with self._gpu_lock():
            if self._contention:
                self._require_vacant(self._contention, SETTLE_S)
            self.start().call(DeviceSession.occupy, deadline_s=self._limits.setup_s)
            self._occupying = True
            if self._contention:
                self._contention.note_arrival(self._held_bytes())

    def _run_s(self) -> float:
        return self._limits.run_s or Effort.on(self._device).run_s

    def _prepare(self) -> Worker[DeviceSession]:
        """Return a worker that holds the GPU and has the current inputs."""
        self.start()
        if not self._occupying:
            self._occupy()
        if not self._prepared:
            assert self._wanted is not None, "`use` comes first"
            self._run(DeviceSession.prepare, *self._wanted, deadline_s=self._limits.setup_s)
            self._prepared, self._loaded = True, set()
        assert self._worker is not None
        return self._worker

    def _ready(self, *candidates: Candidate) -> None:
        """Prepare the worker, and load any of these candidates that it has not loaded."""
        assert self._wanted is not None, "`use` comes first"
        site, loads = self._wanted
        try:
            worker = despite_a_kill(self._prepare)
        except CallError as error:
            rows = max(load.rows for load in loads)
            raise SetupError(f"cannot set up {site.describe(rows)}: {error}") from None
        for candidate in candidates:
            if candidate not in self._loaded:
                kernel = self._kernels[candidate.kernel]
                worker.call(
                    DeviceSession.load, kernel, candidate, deadline_s=self._limits.compile_s
                )
                self._loaded.add(candidate)
