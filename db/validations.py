"""Validations as jobs: queued, held under a lease like tasks, and kept with their verdicts."""

import statistics
import time
from dataclasses import dataclass
from typing import Any, Literal, get_args

from sqlalchemy import ColumnElement, Connection, exists, func, or_, select

from gemmtune.core.errors import NotFoundError, QueueFullError
from gemmtune.core.keys import content_key
from gemmtune.core.results import Winner
from gemmtune.core.target import Device, Target
from gemmtune.core.wire import from_data, to_data
from gemmtune.db import clock, marks, queue, rows, snapshots
from gemmtune.db.database import Database
from gemmtune.db.models import validations, winners

MAX_QUEUED = 100
MAX_ATTEMPTS = 3

Origin = Literal["request", "schedule", "winners", "local"]
State = Literal["queued", "running", "passed", "failed", "error"]
Workloads = tuple[dict[str, Any], ...]

_unfinished = validations.c.state.in_(("queued", "running"))


@dataclass(frozen=True)
class Verdict:
    """`reports` are the workloads', as `gemmtune validate --json` prints them.

    Of the `winners` that the workloads were given, `ran` were launched and `blocked` were at fault.
    """

    state: Literal["passed", "failed", "error"]
    cause: str | None = None
    winners: int = 0
    ran: int = 0
    blocked: tuple[Winner, ...] = ()
    reports: tuple[dict[str, Any], ...] = ()

    @property
    def step_speedup(self) -> float | None:
        """How many times as fast as on torch's own kernels the workloads' steps were."""
        times_us = [report["step_us"] for report in self.reports if "step_us" in report]
        ratios = [us["stock"] / us["gemmtune"] for us in times_us]
        return statistics.geometric_mean(ratios) if ratios else None


@dataclass(frozen=True)
class Validation:
    """A run of the workloads on a snapshot or, with none, on the winners served when it starts.

    `error` is the state of one that could not run, and so says nothing about the winners.
    """

    id: int
    origin: Origin
    snapshot: str | None
    workloads: Workloads
    state: State
    verdict: Verdict | None
    created_at: float
    finished_at: float | None


def submit(
    database: Database,
    device: Device,
    origin: Origin,
    workloads: Workloads,
    snapshot: str | None = None,
    reserve_for: str | None = None,
) -> int:
    """Queue a validation, unless an equal one is waiting to start."""
    if snapshot is not None:
        snapshots.listing(database, snapshot)
    place = {"device_key": content_key(device), "snapshot": snapshot}
    with database.write() as connection:
        pending = connection.execute(select(validations).where(_unfinished)).all()
        for row in pending if reserve_for is None else ():
            same = (row.device_key, row.snapshot, row.workloads) == (*place.values(), [*workloads])
            if same and row.state == "queued":
                return int(row.id)
        if len(pending) >= MAX_QUEUED:
            raise QueueFullError(f"{MAX_QUEUED} validations are queued already: wait for them")
        values: dict[str, Any] = place | {"origin": origin, "workloads": workloads}
        values |= {"state": "queued", "attempts": 0, "created_at": time.time()}
        values |= queue.lease(reserve_for) if reserve_for else {}
        return int(
            connection.execute(
                validations.insert().returning(validations.c.id), values
            ).scalar_one()
        )


def claim(
    database: Database, worker: str, device: Device, only: int | None = None
) -> Validation | None:
    """Take the oldest validation that nobody holds, or the one that was reserved as `only`."""
    c = validations.c
    free = c.id == only if only else or_(c.lease_until.is_(None), c.lease_until < time.time())
    oldest = select(validations).where(_unfinished, free, c.device_key == content_key(device))
    oldest = oldest.order_by(c.id).limit(1)
    with database.read() as connection:
        if connection.execute(oldest).first() is None:
            return None
    with database.write() as connection:
        while row := connection.execute(oldest).first():
            found = rows.read_all([row], _validation_of)
            if found and row.attempts < MAX_ATTEMPTS:
                tick = clock.now(connection).tick
                held = {"state": "running", "attempts": row.attempts + 1, **queue.lease(worker)}
                _update(connection, c.id == row.id, tick=tick, **held)
                return found[0]
            cause = f"it was cut short {row.attempts} times" if found else "its row is damaged"
            _update(connection, c.id == row.id, **_ending(Verdict("error", cause)))
    return None


def subjects(database: Database, validation: Validation, target: Target) -> list[Winner]:
    """The winner of each problem that the validation gives its workloads, the oldest first."""
    if validation.snapshot is not None:
        every = snapshots.load(database, validation.snapshot).winners
    else:
        with database.read() as connection:
            tick = connection.scalar(
                select(validations.c.tick).where(validations.c.id == validation.id)
            )
            every = tuple(snapshots.standing(connection, tick).values())
    served: dict[str, Winner] = {}
    for winner in every:
        if target.mismatch(winner.target, winner.candidate.family) is None:
            served.pop(winner.problem.key, None)
            served[winner.problem.key] = winner
    return list(served.values())


def renew(database: Database, validation: int, worker: str) -> bool:
    """Extend the lease, and say whether the worker still holds it."""
    with database.write() as connection:
        return _update(connection, _held(validation, worker), **queue.lease(worker))


def put_back(database: Database, validation: int, worker: str) -> None:
    values = {"state": "queued", "attempts": validations.c.attempts - 1, "lease_until": None}
    with database.write() as connection:
        _update(connection, _held(validation, worker), **values)


def finish(
    database: Database, validation: int, worker: str, verdict: Verdict, tested: list[Winner]
) -> None:
    """Store the verdict and, in the same transaction, mark the winners of one that passed."""
    with database.write() as connection:
        ending = _ending(verdict) | {"complete": verdict.state == "passed"}
        ours = _update(connection, _held(validation, worker), **ending)
        if ours and verdict.state == "passed" and tested:
            marks.add(connection, [*map(rows.choice_of, tested)])


def show(database: Database, validation: int) -> Validation:
    for found in _read(database, select(validations).where(validations.c.id == validation)):
        return found
    raise NotFoundError(f"there is no validation {validation}: GET /v1/validations lists them")


def recent(database: Database, limit: int, before: int | None = None) -> list[Validation]:
    """The newest validations, or those older than the id `before`."""
    statement = select(validations).order_by(validations.c.id.desc()).limit(limit)
    return _read(database, statement.where(validations.c.id < before) if before else statement)


def latest(database: Database, device: Device) -> Validation | None:
    """The newest validation of the winners in service on this device."""
    statement = select(validations).where(_of_service(device)).order_by(validations.c.id.desc())
    return next(iter(_read(database, statement.limit(1))), None)


def counts(database: Database) -> dict[State, int]:
    """How many validations are in each state."""
    statement = select(validations.c.state, func.count()).group_by(validations.c.state)
    with database.read() as connection:
        found = {row[0]: row[1] for row in connection.execute(statement)}
    return {state: found.get(state, 0) for state in get_args(State)}


def last_finished(database: Database) -> Validation | None:
    ended = select(validations).where(~_unfinished).order_by(validations.c.finished_at.desc())
    return next(iter(_read(database, ended.limit(1))), None)


def untried_since(database: Database, target: Target) -> float | None:
    """When the oldest winner was promoted that no validation has been given, if there is one."""
    tried = exists().where(_of_service(target.device), validations.c.tick >= winners.c.id)
    new = select(winners.c.promoted_at).where(
        winners.c.validated.is_(None), winners.c.family_key.in_(rows.family_keys(target))
    )
    with database.read() as connection:
        found: float | None = connection.scalar(
            new.where(clock.served(), ~tried).order_by(winners.c.id).limit(1)
        )
    return found


def _of_service(device: Device) -> ColumnElement[bool]:
    return (validations.c.device_key == content_key(device)) & validations.c.snapshot.is_(None)


def _held(validation: int, worker: str) -> ColumnElement[bool]:
    c = validations.c
    return (c.id == validation) & (c.worker == worker) & (c.state == "running")


def _ending(verdict: Verdict) -> dict[str, Any]:
    values = {"state": verdict.state, "verdict": to_data(verdict)}
    return values | {"finished_at": time.time(), "lease_until": None}


def _update(connection: Connection, which: ColumnElement[bool], **values: Any) -> bool:
    return connection.execute(validations.update().where(which).values(values)).rowcount > 0


def _read(database: Database, statement: rows.AnySelect) -> list[Validation]:
    with database.read() as connection:
        return rows.read_all(connection.execute(statement), _validation_of)


def _validation_of(row: rows.AnyRow) -> Validation:
    return from_data(Validation, row._asdict())
