"""Compiling candidates ahead of time, in parallel, with no GPU."""

import contextlib
import heapq
import itertools
import math
import os
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path

from gemmtune.core.problem import Site
from gemmtune.core.results import Candidate, Config, Outcome
from gemmtune.core.target import Device
from gemmtune.kernels.contract import Kernel, Resources
from gemmtune.search.limits import Limits
from gemmtune.search.process import CallError, SetupError, Worker

MAX_WORKERS = 32
SPARE_CPUS = 2  # for the tuner and the measuring worker
NICENESS = 10
REMEMBERED_JOBS = 8192


@dataclass(frozen=True)
class Compiled:
    """How a compile ended."""

    outcome: Outcome
    error: str | None = None
    resources: Resources = field(default_factory=Resources)
    seconds: float = 0.0


@dataclass(eq=False)
class _Job:
    kernel: Kernel
    site: Site
    config: Config
    future: Future[Compiled] = field(default_factory=Future)
    taken: bool = False


class _Compiler:
    """The state of a compile worker."""

    def __init__(self) -> None:
        os.nice(NICENESS)

    def compile(self, kernel: Kernel, site: Site, config: Config, device: Device) -> Resources:
        return kernel.compile(site, config, device)


class CompilePool:
    """Worker processes, started as they are needed, each driven by a thread."""

    def __init__(self, kernels: dict[str, Kernel], device: Device, limits: Limits) -> None:
        # Nothing is really compiled for the CPU.
        self.size = limits.compile_workers or (_default_size() if device.is_gpu else 1)
        self._kernels, self._device, self._limits = kernels, device, limits
        self._changed = threading.Condition()
        self._queue: list[tuple[bool, int, _Job]] = []
        self._tickets = itertools.count()
        self._jobs: dict[tuple[str, str], _Job] = {}
        self._threads: list[threading.Thread] = []
        self._workers: dict[int, Worker[_Compiler]] = {}
        self._idle = 0
        self._closed = False

    def submit(self, site: Site, candidate: Candidate, *, urgent: bool = True) -> Future[Compiled]:
        """Compile once, however often it is asked for. Urgent jobs go first, then the oldest.

        A future that is cancelled before its turn is never compiled.
        """
        with self._changed:
            key = site.key, candidate.key
            job = self._jobs.get(key)
            if job is None or _came_to_nothing(job.future):
                job = self._jobs[key] = _Job(
                    self._kernels[candidate.kernel], site, candidate.config
                )
                if len(self._jobs) > REMEMBERED_JOBS:
                    del self._jobs[next(iter(self._jobs))]
            if self._closed:
                job.future.cancel()
            elif not job.taken:
                heapq.heappush(self._queue, (not urgent, next(self._tickets), job))
                self._wake_a_thread()
            return job.future

    def close(self) -> None:
        with self._changed:
            self._closed = True
            for _, _, job in self._queue:
                job.future.cancel()
            for worker in self._workers.values():
                worker.kill()
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()

    def _wake_a_thread(self) -> None:
        if len(self._queue) > self._idle and len(self._threads) < self.size:
            slot = len(self._threads)
            thread = threading.Thread(target=self._work, args=(slot,), name="compile", daemon=True)
            self._threads.append(thread)
            thread.start()
        self._changed.notify()

    def _take(self) -> _Job | None:
        with self._changed:
            while not self._closed:
                if not self._queue:
                    self._idle += 1
                    self._changed.wait()
                    self._idle -= 1
                    continue
                # A job that became urgent is in the queue twice.
                job = heapq.heappop(self._queue)[2]
                if not job.taken:
                    job.taken = True
                    if job.future.set_running_or_notify_cancel():
                        return job
            return None

    def _work(self, slot: int) -> None:
        while job := self._take():
            try:
                job.future.set_result(self._compile(self._worker(slot), job))
            except Exception as error:
                job.future.set_exception(error)
        if slot in self._workers:
            self._workers[slot].close()

    def _worker(self, slot: int) -> Worker[_Compiler]:
        worker = self._workers.get(slot)
        if worker is None or not worker.alive:
            environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
            environment.pop("TRITON_INTERPRET", None)
            worker = Worker(_Compiler, environment, self._limits.setup_s)
            with self._changed:
                self._workers[slot] = worker
                if self._closed:
                    raise SetupError("the tuner is closed")
        return worker

    def _compile(self, worker: Worker[_Compiler], job: _Job) -> Compiled:
        start = time.monotonic()
        try:
            resources = worker.call(
                _Compiler.compile,
                job.kernel,
                job.site,
                job.config,
                self._device,
                deadline_s=self._limits.compile_s,
            )
        except CallError as error:
            if self._closed:
                raise SetupError("the tuner is closed") from None
            outcome: Outcome = "hang" if error.outcome == "hang" else "compile_error"
            return Compiled(outcome, f"compiling: {error}", seconds=time.monotonic() - start)
        return Compiled("ok", resources=resources, seconds=time.monotonic() - start)


def _came_to_nothing(future: Future[Compiled]) -> bool:
    return future.done() and (future.cancelled() or future.exception() is not None)


def _default_size() -> int:
    cpus = len(os.sched_getaffinity(0))
    # A container may see all of its host's CPUs, and have a quota of a few.
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cpus = min(cpus, math.ceil(int(quota) / int(period)))
    return max(1, min(cpus - SPARE_CPUS, MAX_WORKERS))
