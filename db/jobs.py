"""Reading jobs and their tasks. A job's state is never stored: it follows from its tasks'."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from sqlalchemy import ColumnElement, Connection, case, func, select

from gemmtune.core.errors import NotFoundError
from gemmtune.core.keys import content_key
from gemmtune.core.problem import Problem, Task
from gemmtune.core.results import Winner
from gemmtune.core.target import Device
from gemmtune.db import rows
from gemmtune.db.database import Database
from gemmtune.db.models import jobs, loads, problems, sites, targets, task_loads, tasks, winners

State = Literal["queued", "running", "done", "failed", "cancelled"]
STATES: tuple[State, ...] = get_args(State)
UNFINISHED: tuple[State, ...] = ("queued", "running")


@dataclass(frozen=True)
class Job:
    """A job's progress: `finished` of its `total` tasks have ended, `failed` of them badly.

    `shrunk` says that its problems were made small enough for a CPU.
    """

    id: int
    name: str
    origin: str
    priority: int
    state: State
    device: str
    gpu: bool
    shrunk: bool
    total: int
    finished: int
    failed: int
    budget_s: float
    spent_s: float
    created_at: float


@dataclass(frozen=True)
class TaskResult:
    """A task of a job, and its result so far. `key` is its problem's key."""

    job: int
    key: str
    task: Task
    state: State
    trials: int
    spent_s: float
    winner: Winner | None
    error: str | None


@dataclass(frozen=True)
class JobDetail(Job):
    """A job's progress, with the result of each of its tasks."""

    results: tuple[TaskResult, ...]


def recent_jobs(database: Database, limit: int, before: int | None = None) -> list[Job]:
    """The jobs, newest first, below the id `before`."""
    ids = select(jobs.c.id).order_by(jobs.c.id.desc()).limit(limit)
    if before is not None:
        ids = ids.where(jobs.c.id < before)
    with database.read() as connection:
        return _read_jobs(connection, tasks.c.job_id.in_(ids))


def job_detail(database: Database, job_id: int) -> JobDetail:
    its = tasks.c.job_id == job_id
    with database.read() as connection:
        for job in _read_jobs(connection, its):
            return JobDetail(**vars(job), results=_results(connection, its))
    raise NotFoundError(f"there is no job {job_id}: `gemmtune status` lists the newest")


def latest_result(database: Database, problem: Problem, device: Device) -> TaskResult | None:
    """The result of the problem's newest task on this device model."""
    newest = (
        select(func.max(tasks.c.id))
        .select_from(tasks.join(jobs).join(targets))
        .where(tasks.c.problem_key == problem.key, targets.c.device_key == content_key(device))
    )
    with database.read() as connection:
        return next(iter(_results(connection, tasks.c.id == connection.scalar(newest))), None)


def latest_tasks(database: Database, wanted: Sequence[Problem]) -> dict[Problem, Task]:
    """Each problem's newest task that is done, whose loads are those of its winner."""
    newest = select(func.max(tasks.c.id)).where(
        tasks.c.problem_key.in_([problem.key for problem in wanted]), tasks.c.state == "done"
    )
    with database.read() as connection:
        found = read_tasks(connection, tasks.c.id.in_(newest.group_by(tasks.c.problem_key)))
    return {task.problem: task for task in found.values()}


def oldest_waiting(database: Database) -> float | None:
    """When the oldest job that has a queued task was created."""
    oldest = select(func.min(jobs.c.created_at)).select_from(tasks.join(jobs))
    with database.read() as connection:
        created_at: float | None = connection.scalar(oldest.where(tasks.c.state == "queued"))
    return created_at


def job_counts(database: Database) -> dict[State, int]:
    """How many jobs are in each state."""
    with database.read() as connection:
        return rows.counts(connection, _progress().subquery().c.state, STATES)


def task_counts(database: Database) -> dict[State, int]:
    """How many tasks are in each state."""
    with database.read() as connection:
        return rows.counts(connection, tasks.c.state, STATES)


def read_tasks(connection: Connection, which: ColumnElement[bool]) -> dict[int, Task]:
    """Read the tasks whose rows meet the condition, by rising id."""
    mixes = defaultdict(list)
    found = connection.execute(
        select(task_loads, loads.c.row_count, loads.c.sizes)
        .select_from(tasks.join(task_loads).join(loads))
        .where(which)
        .order_by(task_loads.c.position)
    )
    for task_id, load in rows.read_all(found, lambda row: (row.task_id, rows.load_of(row))):
        mixes[task_id].append(load)

    def read(row: rows.AnyRow) -> tuple[int, Task]:
        return row.id, Task(rows.problem_of(row), tuple(mixes[row.id]), row.label)

    found = connection.execute(
        select(tasks.c.id, tasks.c.label, problems.c.bucket, sites.c.site)
        .select_from(tasks.join(problems).join(sites))
        .where(which)
        .order_by(tasks.c.id)
    )
    return dict(rows.read_all(found, read))


def _progress() -> rows.AnySelect:
    """A query for each job's state and counts, derived from its tasks."""

    def count(*states: State) -> ColumnElement[int]:
        return func.count().filter(tasks.c.state.in_(states))

    state = case(
        (count("queued") == func.count(), "queued"),
        (count(*UNFINISHED) > 0, "running"),
        (count("failed") > 0, "failed"),
        (count("cancelled") > 0, "cancelled"),
        else_="done",
    )
    return select(
        tasks.c.job_id,
        state.label("state"),
        func.count().label("total"),
        count("done", "failed", "cancelled").label("finished"),
        count("failed").label("failed"),
        func.sum(tasks.c.spent_s).label("spent_s"),
    ).group_by(tasks.c.job_id)


def _read_jobs(connection: Connection, which: ColumnElement[bool]) -> list[Job]:
    progress = _progress().where(which).subquery()
    found = connection.execute(
        select(jobs, progress, targets.c.target)
        .select_from(jobs.join(targets).join(progress, progress.c.job_id == jobs.c.id))
        .order_by(jobs.c.id.desc())
    )
    return rows.read_all(found, _job_of)


def _job_of(row: rows.AnyRow) -> Job:
    device = rows.target_of(row).device
    stored = {name: value for name, value in row._asdict().items() if name in Job.__annotations__}
    return Job(**stored, device=device.name, gpu=device.is_gpu)


def _results(connection: Connection, which: ColumnElement[bool]) -> tuple[TaskResult, ...]:
    """Read the results of the tasks whose rows meet the condition, by rising id."""
    described = read_tasks(connection, which)
    ids = select(tasks.c.winner_id).where(which)
    found = connection.execute(rows.select_winners().where(winners.c.id.in_(ids)))
    won = dict(rows.read_all(found, lambda row: (row.id, rows.winner_of(row))))
    return tuple(
        TaskResult(
            row.job_id,
            row.problem_key,
            described[row.id],
            row.state,
            row.trial_count,
            row.spent_s,
            won.get(row.winner_id),
            row.error,
        )
        for row in connection.execute(select(tasks).where(which).order_by(tasks.c.id))
        if row.id in described
    )
