"""The daemon without its HTTP: a store, a queue and a scheduler. `gemmtune tune` runs one too."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable
from typing import Any, Self

from gemmtune.core.errors import InputError, NotFoundError, QueueFullError
from gemmtune.core.hardware import rough_us
from gemmtune.core.problem import Site
from gemmtune.core.target import Target
from gemmtune.core.wire import LookupRequest, LookupResponse
from gemmtune.daemon import rollback_process
from gemmtune.daemon.backlog import Backlog, Handover
from gemmtune.daemon.cpu_problems import shrink_all
from gemmtune.daemon.fleet.device_workers import DeviceWorkers, WorkerState
from gemmtune.daemon.fleet.fleet import Fleet, FleetSpec
from gemmtune.daemon.fleet.local import LocalDevice
from gemmtune.daemon.job_request import PROBLEM_BUDGET_S, JobRequest
from gemmtune.daemon.known import Known
from gemmtune.daemon.maintenance import Maintenance, Policy
from gemmtune.daemon.metrics import Metrics
from gemmtune.daemon.misses import Misses, RoutedMisses
from gemmtune.daemon.preload import Preloader
from gemmtune.daemon.scheduler import OpenTuner, Scheduler
from gemmtune.daemon.validation.launch import Launcher
from gemmtune.daemon.validation.workloads import checked_workloads
from gemmtune.db import lookup, validations
from gemmtune.db.jobs import JobDetail, job_detail
from gemmtune.db.lookup import Reply
from gemmtune.db.queue import NewJob, Queue
from gemmtune.db.snapshots import Rollback
from gemmtune.db.store import Store
from gemmtune.db.winner_cache import WinnerCache

log = logging.getLogger(__name__)


def find_job(store: Store, job_id: int) -> JobDetail:
    detail = job_detail(store.database, job_id)
    if detail is None:
        raise NotFoundError(f"there is no job {job_id}: `gemmtune status` lists the newest")
    return detail


def cancel_job(store: Store, job_id: int) -> JobDetail:
    """Drop a job's unfinished tasks. One that is running stops when its lease is next renewed."""
    Queue(store.database).cancel(job_id, "on request")
    return find_job(store, job_id)


class Service:
    """Tunes while its `with` block is open: in a fleet's processes, or with one tuner in this one.

    A `local` service tunes only the jobs submitted to it, keeps them from any daemon on the same
    database, and cancels what is left of them when it closes.
    """

    def __init__(
        self,
        store: Store,
        where: FleetSpec | OpenTuner,
        policy: Policy | None = None,
        *,
        local: bool = False,
    ) -> None:
        def launcher(tuner: Any) -> Launcher | None:
            if not isinstance(tuner, DeviceWorkers):
                return None if local else Launcher.on("auto", tuner.target)
            assert isinstance(where, FleetSpec)
            here = isinstance(tuner.place, LocalDevice)
            return Launcher.on(tuner.place.name, tuner.target, where.pythons[0]) if here else None

        def scheduler(tuner: OpenTuner, available: Callable[[], bool] = lambda: True) -> Scheduler:
            return Scheduler(
                store,
                tuner,
                self.metrics,
                reserved=local,
                available=available,
                find_launcher=launcher,
            )

        self.store, self.policy = store, policy or Policy()
        self.metrics = Metrics(store.database, self.targets, self.workers)
        self._queue, self._recall = Queue(store.database), WinnerCache()
        self._backlog = Backlog(store.database)
        self._misses: Misses | RoutedMisses = Misses(self._queue)
        self._scheduler: Scheduler | Fleet
        if isinstance(where, FleetSpec):
            self._scheduler = Fleet(where, scheduler)
            self._misses = RoutedMisses(
                lambda: Misses(self._queue, self._refusal), self._scheduler.targets
            )
        else:
            self._scheduler = scheduler(where)
        self._upkeep = Maintenance(
            store.database, self.policy, self.targets, self._scheduler.wake, self._refusal
        )
        self.sites = Known(Site)
        self._preloader = Preloader(store.database, self._recall, self.sites, self.targets)
        self._local = local
        self._environments = len(where.pythons) if isinstance(where, FleetSpec) else 1
        self._local_jobs: list[int] = []

    def __enter__(self) -> Self:
        if self.policy.validated_only is not None:
            self.store.set_policy(validated_only=self.policy.validated_only)
        elif not self._local and self.store.serves_only_validated():
            self._note_stored_policy()
        self._scheduler.start(self._misses.set_target)
        if not self._local:
            self._upkeep.start()
            self._preloader.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._scheduler.stop()
        self._backlog.close()
        if not self._local:
            self._upkeep.stop()
            self._preloader.stop()
        for job in self._local_jobs:
            self._queue.cancel(job, "interrupted")

    def _note_stored_policy(self) -> None:
        level, note = logging.INFO, "the database serves only validated winners"
        if not self.policy.workloads or self._environments > 1:
            level, note = logging.WARNING, f"{note}, but this daemon cannot validate all of its own"
        log.log(level, "%s: `--serve all` changes that", note, extra={"event": "validated_only"})

    def interrupt(self) -> None:
        """Stop tuning, without waiting."""
        self._scheduler.interrupt()

    def target(self) -> Target | None:
        """What is tuned for, or `None` while the tuner starts. Raises if the tuner has failed."""
        if self._scheduler.failure:
            raise self._scheduler.failure
        return self._scheduler.target

    def targets(self) -> list[Target]:
        """Every target that is tuned for. There is none while the tuner starts."""
        if (target := self._scheduler.target) is None:
            return []
        return self._scheduler.targets() if isinstance(self._scheduler, Fleet) else [target]

    def workers(self) -> tuple[WorkerState, ...]:
        """What each of a fleet's devices is doing, and why if it is paused or lost."""
        return self._scheduler.states() if isinstance(self._scheduler, Fleet) else ()

    def _refusal(self, site: Site) -> str | None:
        """Why no worker has a user's kernel. While they start, it is taken on trust."""
        if site.call is None or not (started := [w for w in self.workers() if w.targets]):
            return None
        return site.call.why_not_among([kernel for w in started for kernel in w.kernels])

    def submit(self, order: JobRequest, target: Target) -> JobDetail:
        """Queue a job for `target`, and a copy of it for each other GPU model of the fleet."""
        job = self._submit(order, target)
        models = {t.device: t for worker in self.workers() for t in reversed(worker.targets)}
        for device, other in models.items():
            if device.is_gpu and device != target.device:
                with contextlib.suppress(QueueFullError):  # its misses will be queued later
                    self._submit(order, other)
        return job

    def _submit(self, order: JobRequest, target: Target) -> JobDetail:
        tasks = order.tasks if target.device.is_gpu else shrink_all(order.tasks)
        job = NewJob(
            order.name,
            "local" if self._local else "request",
            target,
            tasks,
            order.budget_s or PROBLEM_BUDGET_S * len(tasks),
            shrunk=not {task.problem for task in order.tasks} <= {task.problem for task in tasks},
            priority=order.priority,
            weights=tuple(map(rough_us, tasks)),
        )
        job_id = self._queue.submit(job, self._scheduler.worker if self._local else None)
        if self._local:
            self._local_jobs.append(job_id)
        self._scheduler.wake()
        return self.job(job_id)

    def job(self, job_id: int) -> JobDetail:
        return find_job(self.store, job_id)

    def validate(
        self, snapshot: str | None, workloads: object, target: Target
    ) -> validations.Validation:
        if not self.policy.workloads:
            raise InputError(
                "this daemon's GPUs are on other machines: run `gemmtune snapshot validate --db` "
                "on one of them"
            )
        chosen = self.policy.workloads if workloads is None else checked_workloads(workloads)
        number = validations.submit(self.store.database, target.device, "request", chosen, snapshot)
        self._scheduler.wake()
        return validations.show(self.store.database, number)

    def lookup(self, request: LookupRequest) -> LookupResponse:
        """Answer once the misses are queued, however long that takes."""
        reply, queued, _ = self.hand_over_misses(request, self.read(request))
        return (queued.result() if queued else reply).response()

    def roll_back(self, name: str) -> Rollback:
        return rollback_process.roll_back(self.store.database, name, self._recall, self.targets())

    def from_memory(self, request: LookupRequest) -> Reply | None:
        self._preloader.give_way()
        return lookup.from_memory(self.store.database, request, None, self._recall)

    def read(self, request: LookupRequest) -> Reply:
        """The part of a lookup that never waits for a writer."""
        self._preloader.give_way()
        with self.store.database.read() as connection:
            return lookup.answer(connection, request, None, self._recall)

    def hand_over_misses(self, request: LookupRequest, reply: Reply) -> Handover:
        """Start to queue the reply's misses. This never waits for a writer either."""
        if not (request.queue and (missed := self._untuned(request, reply.bare))):
            return Handover(reply)

        def queue() -> Reply:
            return Reply(self._queue_misses(request, reply.bare, missed), reply.winners)

        return self._backlog.add(reply, missed, queue)

    def _untuned(self, request: LookupRequest, response: LookupResponse) -> list[int]:
        """The places of the misses, but for those whose winner is only being held back."""
        missed = [index for index, answer in enumerate(response.answers) if not answer.hit]
        if not missed or (request.stamp is None and not self.store.serves_only_validated()):
            return missed
        again = LookupRequest(request.target, tuple(request.queries[index] for index in missed))
        with self.store.database.read() as connection:
            answers = lookup.answer(connection, again, False, self._recall).bare.answers
        return [index for index, answer in zip(missed, answers, strict=True) if not answer.hit]

    def _queue_misses(
        self, request: LookupRequest, response: LookupResponse, missed: list[int]
    ) -> LookupResponse:
        answers = list(response.answers)
        queued = self._misses.queue(
            LookupRequest(request.target, tuple(request.queries[index] for index in missed)),
            LookupResponse(tuple(answers[index] for index in missed)),
        )
        for index, answer in zip(missed, queued.answers, strict=True):
            answers[index] = answer
        if any(answer.job for answer in queued.answers):
            self._scheduler.wake()
        return dataclasses.replace(response, answers=tuple(answers))
