"""The daemon without its HTTP: a store, a queue and a scheduler. `gemmtune tune` runs one too."""

import contextlib
import time
from collections.abc import Callable
from typing import Self

from gemmtune.core.errors import DaemonError
from gemmtune.core.target import Target
from gemmtune.core.wire import LookupRequest, LookupResponse
from gemmtune.daemon.fleet.fleet import Fleet, Layout
from gemmtune.daemon.fleet.routing import RoutedMisses
from gemmtune.daemon.fleet.station import WorkerState
from gemmtune.daemon.metrics import Metrics
from gemmtune.daemon.misses import Misses
from gemmtune.daemon.orders import PROBLEM_BUDGET_S, Order
from gemmtune.daemon.scheduler import OpenTuner, Scheduler
from gemmtune.daemon.shrink import shrink_all
from gemmtune.db.jobs import JobDetail, job_detail
from gemmtune.db.queue import NewJob, Queue, QueueFullError
from gemmtune.db.store import Store


class UnknownJobError(DaemonError):
    """No job has this id."""


class Service:
    """Tunes while its `with` block is open: in a fleet's processes, or with one tuner in this one.

    A `local` service tunes only the jobs submitted to it, keeps them from any daemon on the same
    database, and cancels what is left of them when it closes.
    """

    def __init__(self, store: Store, where: Layout | OpenTuner, *, local: bool = False) -> None:
        def scheduler(tuner: OpenTuner, available: Callable[[], bool] = lambda: True) -> Scheduler:
            return Scheduler(store, tuner, self.metrics, reserved=local, available=available)

        self.store = store
        self.metrics = Metrics(store.database, lambda: self._scheduler.target)
        self._queue = Queue(store.database)
        self._misses: Misses | RoutedMisses = Misses(self._queue)
        self._scheduler: Scheduler | Fleet
        if isinstance(where, Layout):
            self._scheduler = Fleet(where, scheduler)
            self._misses = RoutedMisses(lambda: Misses(self._queue), self._scheduler.targets)
        else:
            self._scheduler = scheduler(where)
        self._local = local
        self._local_jobs: list[int] = []

    def __enter__(self) -> Self:
        self._scheduler.start(self._misses.set_target)
        return self

    def __exit__(self, *exception: object) -> None:
        self._scheduler.stop()
        for job in self._local_jobs:
            self._queue.cancel(job, "interrupted")

    def interrupt(self) -> None:
        """Stop tuning, without waiting."""
        self._scheduler.interrupt()

    def target(self) -> Target | None:
        """What is tuned for, or `None` while the tuner starts. Raises if the tuner has failed."""
        if self._scheduler.failure:
            raise self._scheduler.failure
        return self._scheduler.target

    def workers(self) -> tuple[WorkerState, ...]:
        """What each of a fleet's devices is doing, and why if it is paused or lost."""
        return self._scheduler.states() if isinstance(self._scheduler, Fleet) else ()

    def submit(self, order: Order, target: Target) -> JobDetail:
        """Queue a job for `target`, and a copy of it for each other GPU model of the fleet."""
        job = self._submit(order, target)
        models = {t.device: t for worker in self.workers() for t in reversed(worker.targets)}
        for device, other in models.items():
            if device.is_gpu and device != target.device:
                with contextlib.suppress(QueueFullError):  # its misses will be queued later
                    self._submit(order, other)
        return job

    def _submit(self, order: Order, target: Target) -> JobDetail:
        tasks = order.tasks if target.device.is_gpu else shrink_all(order.tasks)
        job = NewJob(
            order.name,
            "local" if self._local else "request",
            target,
            tasks,
            order.budget_s or PROBLEM_BUDGET_S * len(tasks),
            shrunk=not {task.problem for task in order.tasks} <= {task.problem for task in tasks},
        )
        job_id = self._queue.submit(job, self._scheduler.worker if self._local else None)
        if self._local:
            self._local_jobs.append(job_id)
        self._scheduler.wake()
        return self.job(job_id)

    def job(self, job_id: int) -> JobDetail:
        detail = job_detail(self.store.database, job_id)
        if detail is None:
            raise UnknownJobError(f"there is no job {job_id}: GET /v1/jobs lists them")
        return detail

    def lookup(self, request: LookupRequest) -> LookupResponse:
        started = time.perf_counter()
        response = self.store.lookup(request)
        if request.queue:
            response = self._misses.queue(request, response)
        if any(answer.job for answer in response.answers):
            self._scheduler.wake()
        self.metrics.count_lookup(response, time.perf_counter() - started)
        return response
