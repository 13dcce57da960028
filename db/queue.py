"""The queue of tasks. A worker holds a task under a lease, so a dead worker's tasks come back."""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from sqlalchemy import ColumnElement, Connection, func, or_, select

from gemmtune.core.errors import InputError
from gemmtune.core.keys import content_key
from gemmtune.core.problem import Problem, Task
from gemmtune.core.results import Winner
from gemmtune.core.target import Device, Target
from gemmtune.db import lookup, rows
from gemmtune.db.database import Database
from gemmtune.db.jobs import UNFINISHED, State, read_tasks
from gemmtune.db.models import jobs, targets, task_loads, tasks, winners

MAX_QUEUED = 10_000
MAX_ATTEMPTS = 3
LEASE_S = 10.0

_unfinished = tasks.c.state.in_(UNFINISHED)
_NOT_HELD = {"worker": None, "lease_until": None}


class QueueFullError(InputError):
    """There is no room for a job's tasks."""


@dataclass(frozen=True)
class NewJob:
    """Tasks that share a budget. Any worker with the target's device may tune them."""

    name: str
    origin: Literal["request", "lookup", "local"]
    target: Target
    tasks: tuple[Task, ...]
    budget_s: float
    shrunk: bool = False


@dataclass(frozen=True)
class Claim:
    """A task that `worker` holds, with its share of the job's budget and its earlier progress."""

    id: int
    worker: str
    task: Task
    budget_s: float
    spent_s: float
    trials: int


@dataclass(frozen=True)
class Cover:
    """The task that a missed problem already has."""

    job: int
    state: State
    error: str | None = None


class Queue:
    def __init__(self, database: Database) -> None:
        self._database = database

    def depth(self) -> int:
        """How many tasks are queued or running."""
        with self._database.read() as connection:
            return _depth(connection)

    def submit(self, job: NewJob, reserve_for: str | None = None) -> int:
        """Store a whole job, or none of it. A reserved job is its worker's while that one lives."""
        with self._database.write() as connection:
            room = MAX_QUEUED - _depth(connection)
            if len(job.tasks) > room:
                raise QueueFullError(
                    f"the job has {len(job.tasks)} problems, but the queue has room for {room} "
                    f"of {MAX_QUEUED}: send fewer, or wait"
                )
            return _insert(connection, job, _lease(reserve_for) if reserve_for else _NOT_HELD)

    def covers(self, problems: Collection[Problem], target: Target) -> dict[str, Cover]:
        """By problem key, the task that makes it needless to queue a miss again."""
        with self._database.read() as connection:
            return _covers(connection, problems, target)

    def submit_misses(self, missed: Sequence[Task], target: Target, each_s: float) -> int | None:
        """Queue as one job the tasks that have no cover, as far as there is room."""
        with self._database.write() as connection:
            covered = _covers(connection, [task.problem for task in missed], target)
            room = max(MAX_QUEUED - _depth(connection), 0)
            new = {t.problem.key: t for t in missed if t.problem.key not in covered}
            taken = tuple(new.values())[:room]
            if not taken:
                return None
            job = NewJob("lookup misses", "lookup", target, taken, each_s * len(taken))
            return _insert(connection, job, _NOT_HELD)

    def upcoming(self, worker: str, device: Device, count: int, *, reserved: bool) -> list[Task]:
        """The tasks that `claim` would return next."""
        with self._database.read() as connection:
            found = connection.execute(_available(worker, device, reserved).limit(count))
            return list(read_tasks(connection, tasks.c.id.in_([row.id for row in found])).values())

    def claim(self, worker: str, device: Device, *, reserved: bool) -> Claim | None:
        """Take the oldest task that nobody holds or, with `reserved`, that is kept for `worker`."""
        available = _available(worker, device, reserved).limit(1)
        with self._database.read() as connection:
            if connection.execute(available).first() is None:
                return None  # an idle worker never takes the write lock
        with self._database.write() as connection:
            while row := connection.execute(available).first():
                if claim := _take(connection, row, worker):
                    return claim
        return None

    def renew(self, worker: str, claim: Claim | None) -> None:
        """Extend every lease of the worker, and record how far its running task has got."""
        with self._database.write() as connection:
            _update(connection, _unfinished & (tasks.c.worker == worker), **_lease(worker))
            if claim:
                _update(connection, _held(claim), **_progress(claim))

    def finish(self, claim: Claim, winner: Winner | None, error: str | None) -> None:
        """End a task: failed if there is an error, and done if not."""
        with self._database.write() as connection:
            _update(
                connection,
                _held(claim),
                **_progress(claim),
                **_ending("failed" if error else "done", error),
                winner_id=winner and _winner_id(connection, winner),
            )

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


def _depth(connection: Connection) -> int:
    return connection.execute(select(func.count()).where(_unfinished)).scalar_one()


def _lease(worker: str) -> dict[str, Any]:
    return {"worker": worker, "lease_until": time.time() + LEASE_S}


def _progress(claim: Claim) -> dict[str, Any]:
    return {"spent_s": claim.spent_s, "trial_count": claim.trials}


def _ending(state: State, error: str | None) -> dict[str, Any]:
    return {"state": state, "error": error, "finished_at": time.time(), "lease_until": None}


def _held(claim: Claim) -> ColumnElement[bool]:
    return (
        (tasks.c.id == claim.id) & (tasks.c.worker == claim.worker) & (tasks.c.state == "running")
    )


def _update(connection: Connection, which: ColumnElement[bool], **values: Any) -> None:
    connection.execute(tasks.update().where(which).values(values))


def _miss_key(problem: Problem, target: Target) -> str:
    return content_key((problem.key, target.key))


def _insert(connection: Connection, job: NewJob, lease: dict[str, Any]) -> int:
    values = {
        "name": job.name,
        "origin": job.origin,
        "target_key": rows.put_target(connection, job.target),
        "budget_s": job.budget_s,
        "shrunk": job.shrunk,
        "created_at": time.time(),
    }
    job_id: int = connection.execute(jobs.insert().returning(jobs.c.id), values).scalar_one()
    for task in job.tasks:
        miss_key = _miss_key(task.problem, job.target) if job.origin == "lookup" else None
        _insert_task(connection, task, job_id=job_id, miss_key=miss_key, **lease)
    return job_id


def _insert_task(connection: Connection, task: Task, **values: Any) -> None:
    values |= {"problem_key": rows.put_problem(connection, task.problem), "label": task.label}
    values |= {"state": "queued", "attempts": 0, "spent_s": 0.0, "trial_count": 0}
    task_id = connection.execute(tasks.insert().returning(tasks.c.id), values).scalar_one()
    mix = [
        {"task_id": task_id, "position": position, **rows.put_load(connection, load)}
        for position, load in enumerate(task.loads)
    ]
    connection.execute(task_loads.insert(), mix)


def _covers(
    connection: Connection, problems: Collection[Problem], target: Target
) -> dict[str, Cover]:
    pending = _unfinished & (targets.c.device_key == content_key(target.device))
    missed_before = tasks.c.miss_key.in_([_miss_key(problem, target) for problem in problems])
    found = connection.execute(
        select(*tasks.c["problem_key", "job_id", "state", "error"])
        .select_from(tasks.join(jobs).join(targets))
        .where(tasks.c.problem_key.in_([problem.key for problem in problems]))
        .where(pending | missed_before)
        .order_by(tasks.c.id)
    )
    return {row.problem_key: Cover(row.job_id, row.state, row.error) for row in found}


def _available(worker: str, device: Device, reserved: bool) -> rows.AnySelect:
    if reserved:
        free = (tasks.c.worker == worker) & (tasks.c.state == "queued")
    else:
        free = _unfinished & or_(tasks.c.lease_until.is_(None), tasks.c.lease_until < time.time())
    return (
        select(tasks, jobs.c.budget_s)
        .select_from(tasks.join(jobs).join(targets))
        .where(free, targets.c.device_key == content_key(device))
        .order_by(tasks.c.id)
    )


def _take(connection: Connection, row: rows.AnyRow, worker: str) -> Claim | None:
    this = tasks.c.id == row.id
    task = read_tasks(connection, this).get(row.id)
    if task is None or row.attempts >= MAX_ATTEMPTS:
        # Otherwise a task that brings the daemon down would do so after every restart.
        lost = f"the tuner or its database failed {row.attempts} times on it"
        error = lost if task else "its rows are damaged"
        _update(connection, this, **_ending("failed", error))
        return None
    _update(connection, this, state="running", attempts=row.attempts + 1, **_lease(worker))
    spent_s, left = connection.execute(
        select(func.sum(tasks.c.spent_s), func.count().filter(_unfinished)).where(
            tasks.c.job_id == row.job_id
        )
    ).one()
    share_s = max(row.budget_s - spent_s, 0.0) / left
    return Claim(row.id, worker, task, share_s, row.spent_s, row.trial_count)


def _winner_id(connection: Connection, winner: Winner) -> int | None:
    current = lookup.current_ids([winner.problem.site.key], winner.target)
    found: int | None = connection.scalar(current.where(winners.c.bucket == winner.problem.bucket))
    return found
