"""The queue of tasks. A worker holds a task under a lease, so a dead worker's tasks come back."""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from sqlalchemy import ColumnElement, Connection, case, func, select

from gemmtune.core.errors import QueueFullError
from gemmtune.core.keys import content_key
from gemmtune.core.problem import Load, Problem, Task
from gemmtune.core.results import Winner
from gemmtune.core.target import Device, Target
from gemmtune.db import lookup, rows, stale_winners
from gemmtune.db.database import Database
from gemmtune.db.jobs import UNFINISHED, State, read_tasks
from gemmtune.db.models import jobs, targets, task_loads, tasks, winners

MAX_QUEUED = 10_000
SUSPECT_ATTEMPTS = 3  # after which a task waits for all the others
MAX_ATTEMPTS = 10
LEASE_S = 10.0

# Priorities. A request's is 0 unless it says otherwise.
MAX_PRIORITY = 100
AUTOMATIC = -10
IDLE = -MAX_PRIORITY - 1

Origin = Literal["request", "local", "lookup", "traffic", "upgrade", "recheck"]

_unfinished = tasks.c.state.in_(UNFINISHED)
_asked_for = jobs.c.origin.in_(("request", "local"))
_NOT_HELD = {"worker": None, "lease_until": None}


@dataclass(frozen=True)
class NewJob:
    """Tasks that share a budget. Any worker with the target's device may tune them."""

    name: str
    origin: Origin
    target: Target
    tasks: tuple[Task, ...]
    budget_s: float
    shrunk: bool = False
    priority: int = 0
    worths: tuple[float, ...] = ()  # each task's `worth`, which `models.tasks` explains


@dataclass(frozen=True)
class Claim:
    """A task that `worker` holds, with its share of the job's budget and its earlier progress."""

    id: int
    job: int
    worker: str
    task: Task
    budget_s: float
    spent_s: float
    trials: int


@dataclass(frozen=True)
class Cover:
    """An existing task of a missed problem, because of which the miss is not queued again."""

    job: int
    state: State
    error: str | None = None


class Queue:
    """The operations on the task queue, each in a transaction of its own."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def depth(self) -> int:
        """How many tasks are queued or running."""
        with self._database.read() as connection:
            return _depth(connection)

    def submit(self, job: NewJob, reserve_for: str | None = None) -> int:
        """Store a whole job or none of it, and return its id.

        A job with `reserve_for` goes only to that worker, for as long as that one renews its lease.

        A request that equals an unfinished job is that job, at the higher of their priorities.
        """
        with self._database.write() as connection:
            if job.origin == "request" and (twin := _twin(connection, job)):
                return twin
            room = MAX_QUEUED - _depth(connection)
            if len(job.tasks) > room:
                raise QueueFullError(
                    f"the job has {len(job.tasks)} problems, but the queue has room for {room} "
                    f"of {MAX_QUEUED}: send fewer, or wait"
                )
            return insert(connection, job, reserve_for)

    def covers(self, problems: Collection[Problem], target: Target) -> dict[str, Cover]:
        """Find the problems that need not be queued again, and their tasks by problem key."""
        with self._database.read() as connection:
            return covers(connection, problems, target)

    def submit_misses(self, missed: Sequence[Task], target: Target, each_s: float) -> int | None:
        """Queue as one job the tasks that have no cover, as far as there is room."""
        with self._database.write() as connection:
            covered = covers(connection, [task.problem for task in missed], target)
            room = max(MAX_QUEUED - _depth(connection), 0)
            new = {t.problem.key: t for t in missed if t.problem.key not in covered}
            taken = tuple(new.values())[:room]
            if not taken:
                return None
            job = NewJob(
                "lookup misses", "lookup", target, taken, each_s * len(taken), priority=AUTOMATIC
            )
            return insert(connection, job)

    def upcoming(self, worker: str, device: Device, count: int, *, reserved: bool) -> list[Task]:
        """The tasks that `claim` would return next."""
        with self._database.read() as connection:
            found = connection.execute(
                self._available(connection, worker, device, reserved).limit(count)
            )
            return list(read_tasks(connection, tasks.c.id.in_([row.id for row in found])).values())

    def claim(self, worker: str, device: Device, *, reserved: bool) -> Claim | None:
        """Take the first task that nobody holds or, with `reserved`, that is kept for `worker`."""
        with self._database.read() as connection:
            available = self._available(connection, worker, device, reserved).limit(1)
            if connection.execute(available).first() is None:
                return None  # an idle worker never takes the write lock
        with self._database.write() as connection:
            while row := connection.execute(available).first():
                if claim := _take(connection, row, worker):
                    return claim
        return None

    def renew(self, worker: str, claim: Claim | None) -> bool:
        """Extend the worker's leases, and record how far its running task has got.

        Returns false if that task was cancelled, or has gone to another worker.
        """
        reserved = (tasks.c.worker == worker) & (tasks.c.state == "queued")
        with self._database.write() as connection:
            _update(connection, reserved, **lease(worker))
            return not claim or _update(
                connection, _held(claim), **_progress(claim), **lease(worker)
            )

    def finish(self, claim: Claim, winner: Winner | None, error: str | None) -> None:
        """End a task: failed if there is an error, and done if not."""
        with self._database.write() as connection:
            winner_id = winner and _winner_id(connection, winner)
            ending = _ending("failed" if error else "done", error)
            ours = _update(
                connection, _held(claim), **_progress(claim), **ending, winner_id=winner_id
            )
            if ours and winner and winner_id:
                stale_winners.note_check(connection, winner_id, winner, claim.task)

    def put_back(self, claim: Claim) -> None:
        """Return an interrupted task. A clean stop is not counted among its attempts."""
        with self._database.write() as connection:
            values = {"state": "queued", "attempts": tasks.c.attempts - 1, **_NOT_HELD}
            _update(connection, _held(claim), **_progress(claim), **values)

    def cancel(self, job: int, reason: str) -> None:
        """Drop a job's unfinished tasks. A later miss may queue them again."""
        which = _unfinished & (tasks.c.job_id == job)
        with self._database.write() as connection:
            _update(connection, which, **_ending("cancelled", reason), miss_key=None)

    def _available(
        self, connection: Connection, worker: str, device: Device, reserved: bool
    ) -> rows.AnySelect:
        """A query for the tasks that the worker may claim, in the queue's order."""
        if reserved:
            return _in_order((tasks.c.worker == worker) & (tasks.c.state == "queued"), device)
        free = self._database.leases.free(connection, tasks.c.lease_until, _unfinished, LEASE_S)
        return _in_order(_unfinished & free, device)


def automatic_room(connection: Connection) -> int:
    """How many tasks the daemon may add by itself. Half of the queue is left to others."""
    return max(MAX_QUEUED // 2 - _depth(connection), 0)


def waiting(connection: Connection, problem: Problem, target: Target) -> int | None:
    """The id of the problem's task that the daemon queued by itself and has not started, if any."""
    found: int | None = connection.scalar(
        select(tasks.c.id)
        .select_from(tasks.join(jobs))
        .where(tasks.c.problem_key == problem.key, tasks.c.state == "queued", tasks.c.spent_s == 0)
        .where(jobs.c.origin.in_(("lookup", "traffic", "upgrade")), jobs.c.target_key == target.key)
        .limit(1)
    )
    return found


def amend(connection: Connection, task_id: int, worth: float, loads: Sequence[Load] = ()) -> None:
    """Set a waiting task's worth, which orders the queue, and its loads if any are given."""
    _update(connection, tasks.c.id == task_id, worth=worth)
    if loads:
        connection.execute(task_loads.delete().where(task_loads.c.task_id == task_id))
        _insert_loads(connection, task_id, loads)


def _twin(connection: Connection, job: NewJob) -> int | None:
    """The id of an unfinished job that equals this one, whose priority is raised to match."""
    same = (jobs.c.order_key == _request_key(job)) & jobs.c.id.in_(
        select(tasks.c.job_id).where(_unfinished)
    )
    twin: int | None = connection.scalar(select(jobs.c.id).where(same))
    if twin:
        lower = (jobs.c.id == twin) & (jobs.c.priority < job.priority)
        connection.execute(jobs.update().where(lower).values(priority=job.priority))
    return twin


def _request_key(job: NewJob) -> str:
    """A digest that equal requests share."""
    mixes = [(t.problem.key, [(load.key, load.weight) for load in t.loads]) for t in job.tasks]
    return content_key((job.target.key, job.budget_s, mixes))


def _depth(connection: Connection) -> int:
    return connection.execute(select(func.count()).where(_unfinished)).scalar_one()


def lease(worker: str) -> dict[str, Any]:
    """The column values that take or renew a lease. `leases` explains how one runs out."""
    return {"worker": worker, "lease_until": time.time() + LEASE_S}


def _progress(claim: Claim) -> dict[str, Any]:
    return {"spent_s": claim.spent_s, "trial_count": claim.trials}


def _ending(state: State, error: str | None) -> dict[str, Any]:
    return {"state": state, "error": error, "finished_at": time.time(), "lease_until": None}


def _held(claim: Claim) -> ColumnElement[bool]:
    return (
        (tasks.c.id == claim.id) & (tasks.c.worker == claim.worker) & (tasks.c.state == "running")
    )


def _update(connection: Connection, which: ColumnElement[bool], **values: Any) -> bool:
    return connection.execute(tasks.update().where(which).values(values)).rowcount > 0


def _miss_key(problem: Problem, target: Target) -> str:
    return content_key((problem.key, target.key))


def insert(connection: Connection, job: NewJob, reserve_for: str | None = None) -> int:
    """Insert a job and its tasks, and return its id."""
    values = {
        "name": job.name,
        "origin": job.origin,
        "target_key": rows.put_target(connection, job.target),
        "budget_s": job.budget_s,
        "shrunk": job.shrunk,
        "priority": job.priority,
        "order_key": _request_key(job) if job.origin == "request" else None,
        "created_at": time.time(),
    }
    job_id: int = connection.execute(jobs.insert().returning(jobs.c.id), values).scalar_one()
    held = lease(reserve_for) if reserve_for else _NOT_HELD
    for task, worth in zip(job.tasks, job.worths or [0.0] * len(job.tasks), strict=True):
        is_synthetic = job.origin == "traffic" and task.loads[0].origin != "observed"
        miss_key = (
            _miss_key(task.problem, job.target) if is_synthetic or job.origin == "lookup" else None
        )
        _insert_task(connection, task, job_id=job_id, miss_key=miss_key, worth=worth, **held)
    return job_id


def _insert_task(connection: Connection, task: Task, **values: Any) -> None:
    values |= {"problem_key": rows.put_problem(connection, task.problem), "label": task.label}
    values |= {"state": "queued", "attempts": 0, "spent_s": 0.0, "trial_count": 0}
    task_id = connection.execute(tasks.insert().returning(tasks.c.id), values).scalar_one()
    _insert_loads(connection, task_id, task.loads)


def _insert_loads(connection: Connection, task_id: int, loads: Sequence[Load]) -> None:
    mix = [
        {"task_id": task_id, "position": position, **rows.put_load(connection, load)}
        for position, load in enumerate(loads)
    ]
    connection.execute(task_loads.insert(), mix)


def covers(
    connection: Connection, problems: Collection[Problem], target: Target
) -> dict[str, Cover]:
    """Do `Queue.covers` inside a transaction."""
    pending = _unfinished & (targets.c.device_key == rows.device_key(target))
    missed_before = tasks.c.miss_key.in_([_miss_key(problem, target) for problem in problems])
    found = connection.execute(
        select(*tasks.c["problem_key", "job_id", "state", "error"])
        .select_from(tasks.join(jobs).join(targets))
        .where(tasks.c.problem_key.in_([problem.key for problem in problems]))
        .where(pending | missed_before)
        .order_by(tasks.c.id)
    )
    return {row.problem_key: Cover(row.job_id, row.state, row.error) for row in found}


def _in_order(free: ColumnElement[bool], device: Device) -> rows.AnySelect:
    """A query for the device's tasks that meet `free`, in the order that they are tuned.

    Suspects of crashes go last. The rest go by priority, then those already begun, then by worth
    unless they were asked for, and then by age.
    """
    return (
        select(tasks, jobs.c.budget_s, jobs.c.origin)
        .select_from(tasks.join(jobs).join(targets))
        .where(free, targets.c.device_key == content_key(device))
        .order_by(tasks.c.attempts >= SUSPECT_ATTEMPTS, jobs.c.priority.desc())
        .order_by(tasks.c.state == "queued", case((_asked_for, 0.0), else_=tasks.c.worth).desc())
        .order_by(tasks.c.id)
    )


def _take(connection: Connection, row: rows.AnyRow, worker: str) -> Claim | None:
    """Lease a task and work out its share of the budget, or fail it if it cannot be tried."""
    this = tasks.c.id == row.id
    task = read_tasks(connection, this).get(row.id)
    if task is None or row.attempts >= MAX_ATTEMPTS:
        # Otherwise a task that brings the daemon down would do so after every restart.
        lost = f"a crash or a database error cut it short {row.attempts} times"
        error = lost if task else "its rows are damaged"
        _update(connection, this, **_ending("failed", error))
        return None
    _update(connection, this, state="running", attempts=row.attempts + 1, **lease(worker))
    worth = func.sum(tasks.c.worth)
    counts = func.count().filter(_unfinished), func.count()
    sums: rows.AnySelect = select(
        func.sum(tasks.c.spent_s), *counts, worth.filter(_unfinished), worth
    ).where(tasks.c.job_id == row.job_id)
    spent_s, left, total, worth_left, whole_worth = connection.execute(sums).one()

    def portion(count: int, their_worth: float) -> float:
        """Half goes by weight, and half equally, so that no problem goes without."""
        return count / total + (their_worth / whole_worth if whole_worth else count / total)

    own = portion(1, row.worth)
    share_s = max(row.budget_s - spent_s, 0.0) * (own / portion(left, worth_left))
    if row.origin not in ("request", "local"):  # nobody asked for the whole budget to be spent
        share_s = min(share_s, row.budget_s * own / 2)
    return Claim(row.id, row.job_id, worker, task, share_s, row.spent_s, row.trial_count)


def _winner_id(connection: Connection, winner: Winner) -> int | None:
    c, problem = winners.c, winner.problem
    its = (c.site_key == problem.site.key) & (c.bucket == problem.bucket)
    found: int | None = connection.scalar(lookup.current_ids(winner.target).where(its))
    return found
