"""The daemon without its HTTP: a store, a queue and a scheduler. `gemmtune tune` runs one too."""

import contextlib
import logging
import threading
from typing import Self

from gemmtune.core.errors import InputError, QueueFullError
from gemmtune.core.hardware import rough_us
from gemmtune.core.problem import Site
from gemmtune.core.target import Target
from gemmtune.core.wire import LookupRequest, LookupResponse
from gemmtune.daemon import rollback_process
from gemmtune.daemon.backlog import Backlog, Handover
from gemmtune.daemon.cpu_problems import shrink_all
from gemmtune.daemon.fleet.device_workers import WorkerState
from gemmtune.daemon.fleet.fleet import Fleet, FleetSpec
from gemmtune.daemon.job_request import PROBLEM_BUDGET_S, JobRequest
from gemmtune.daemon.maintenance import Maintenance, Policy
from gemmtune.daemon.metrics import Metrics
from gemmtune.daemon.misses import Misses
from gemmtune.daemon.parse_cache import ParseCache
from gemmtune.daemon.preload import Preloader
from gemmtune.daemon.scheduler import OpenTuner, Scheduler
from gemmtune.daemon.snapshots import with_stale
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


def cancel_job(store: Store, job_id: int) -> JobDetail:
    """Drop a job's unfinished tasks. One that is running stops when its lease is next renewed."""
    Queue(store.database).cancel(job_id, "on request")
    return job_detail(store.database, job_id)


class Service:
    """Answers lookups and tunes jobs while its `with` block is open.

    `where` is a fleet of worker processes, or opens one tuner in this process.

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
        self.store, self.policy = store, policy or Policy()
        self.metrics = Metrics(store.database, self.targets, self.workers)
        self._queue, self._cache = Queue(store.database), WinnerCache()
        self._backlog = Backlog(store.database)
        self._scheduler: Scheduler | Fleet
        if isinstance(where, FleetSpec):
            self._scheduler = Fleet(where, store, self.metrics)
        else:
            self._scheduler = Scheduler(
                store,
                where,
                self.metrics,
                reserved=local,
                find_launcher=lambda target: None if local else Launcher.on("auto", target),
            )
        self._misses = Misses(self._queue, self._scheduler.targets, self._refusal)
        self.sites, self._stop = ParseCache(Site), threading.Event()
        self._preloader = Preloader(
            store.database, self._cache, self.sites, self.targets, self._stop
        )
        maintenance = Maintenance(
            store.database,
            self.policy,
            self.targets,
            self._scheduler.wake,
            self._refusal,
            self._stop,
        )
        loops = {} if local else {"maintenance": maintenance.run, "preload": self._preloader.run}
        self._threads = [
            threading.Thread(target=run, name=name, daemon=True) for name, run in loops.items()
        ]
        self._local = local
        self._environments = len(where.pythons) if isinstance(where, FleetSpec) else 1
        self._local_jobs: list[int] = []

    def __enter__(self) -> Self:
        if self.policy.validated_only is not None:
            self.store.set_policy(validated_only=self.policy.validated_only)
        elif not self._local and self.store.serves_only_validated():
            self._note_stored_policy()
        self._scheduler.start(self._misses.check_trusted)
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._scheduler.stop()
        self._backlog.close()
        self._stop.set()
        for thread in self._threads:
            thread.join()
        for job in self._local_jobs:
            self._queue.cancel(job, "interrupted")

    def _note_stored_policy(self) -> None:
        """Log that the database serves only validated winners, which no flag asked for."""
        level, note = logging.INFO, "the database serves only validated winners"
        if not self.policy.workloads or self._environments > 1:
            level, note = logging.WARNING, f"{note}, but this daemon cannot validate all of its own"
        log.log(level, "%s: `--serve all` changes that", note, extra={"event": "validated_only"})

    def interrupt(self) -> None:
        """Stop tuning, without waiting."""
        self._scheduler.interrupt()

    def target(self) -> Target | None:
        """The main target, or `None` while the tuner starts. Raises if the tuner has failed."""
        if self._scheduler.failure:
            raise self._scheduler.failure
        return self._scheduler.target

    def targets(self) -> list[Target]:
        """Every target that is tuned for. There is none while the tuner starts."""
        return self._scheduler.targets() if self._scheduler.target else []

    def workers(self) -> tuple[WorkerState, ...]:
        """What each of a fleet's devices is doing, and why if it is paused or lost."""
        return self._scheduler.states() if isinstance(self._scheduler, Fleet) else ()

    def _refusal(self, site: Site) -> str | None:
        """Why no worker can tune this user's kernel. Until one has started, none is refused."""
        if site.call is None or not (started := [w for w in self.workers() if w.targets]):
            return None
        return site.call.why_not_among([kernel for w in started for kernel in w.kernels])

    def submit(self, request: JobRequest, target: Target) -> JobDetail:
        """Queue a job for `target`, and a copy of it for each other GPU model of the fleet."""
        job = self._submit(request, target)
        models = {t.device: t for worker in self.workers() for t in reversed(worker.targets)}
        for device, other in models.items():
            if device.is_gpu and device != target.device:
                with contextlib.suppress(QueueFullError):  # its misses will be queued later
                    self._submit(request, other)
        return job

    def _submit(self, request: JobRequest, target: Target) -> JobDetail:
        """Queue a job for one target, shrunk if that is a CPU."""
        tasks = request.tasks if target.device.is_gpu else shrink_all(request.tasks)
        job = NewJob(
            request.name,
            "local" if self._local else "request",
            target,
            tasks,
            request.budget_s or PROBLEM_BUDGET_S * len(tasks),
            shrunk=not {task.problem for task in request.tasks} <= {task.problem for task in tasks},
            priority=request.priority,
            worths=tuple(map(rough_us, tasks)),
        )
        job_id = self._queue.submit(job, self._scheduler.worker if self._local else None)
        if self._local:
            self._local_jobs.append(job_id)
        self._scheduler.wake()
        return self.job(job_id)

    def job(self, job_id: int) -> JobDetail:
        return job_detail(self.store.database, job_id)

    def validate(
        self, snapshot: str | None, workloads: object, target: Target
    ) -> validations.Validation:
        """Queue a validation of a snapshot or, with none, of the current winners."""
        if not self.policy.workloads:
            raise InputError(
                "this daemon's GPUs are on other machines: run `gemmtune snapshot validate --db` "
                "on one of them"
            )
        chosen = self.policy.workloads if workloads is None else checked_workloads(workloads)
        number = validations.submit(self.store.database, target.device, "request", chosen, snapshot)
        self._scheduler.wake()
        return validations.show(self.store.database, number)

    def roll_back(self, name: str) -> Rollback:
        database, targets = self.store.database, self.targets()
        done = rollback_process.roll_back(database, name, self._cache, targets)
        return with_stale(done, database, targets)

    def from_memory(self, request: LookupRequest) -> Reply | None:
        """Answer a lookup without blocking, if all its queries are cached hits."""
        self._preloader.give_way()
        return lookup.from_memory(self.store.database, request, self._cache)

    def read(self, request: LookupRequest) -> Reply:
        """Answer a lookup without queueing its misses. This never waits for a writer."""
        self._preloader.give_way()
        with self.store.database.read() as connection:
            return lookup.answer(connection, request, self._cache)

    def hand_over_misses(self, request: LookupRequest, reply: Reply) -> Handover:
        """Start to queue the reply's misses in the background."""
        if not (request.queue and (missed := self._untuned(request, reply.bare))):
            return Handover(reply)

        def queue() -> Reply:
            noted = self._misses.queue(request, reply, missed)
            if any(answer.job for answer in noted.bare.answers):
                self._scheduler.wake()
            return noted

        return self._backlog.add(reply, missed, queue)

    def _untuned(self, request: LookupRequest, response: LookupResponse) -> list[int]:
        """The indices of the misses, except those whose winner is only being held back."""
        missed = [index for index, answer in enumerate(response.answers) if not answer.hit]
        if not missed or (request.stamp is None and not self.store.serves_only_validated()):
            return missed
        again = LookupRequest(request.target, tuple(request.queries[index] for index in missed))
        with self.store.database.read() as connection:
            answers = lookup.answer(connection, again, self._cache, validated=False).bare.answers
        return [index for index, answer in zip(missed, answers, strict=True) if not answer.hit]
