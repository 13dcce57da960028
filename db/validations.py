"""The queue of validations, which are leased like tasks and kept with their verdicts."""

import statistics
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

from sqlalchemy import ColumnElement, Connection, exists, func, select

from gemmtune.core.errors import NotFoundError, QueueFullError
from gemmtune.core.keys import content_key
from gemmtune.core.results import Winner
from gemmtune.core.snapshot import Block
from gemmtune.core.target import CPU, Device, Target
from gemmtune.core.wire import from_data, to_data
from gemmtune.db import blocklist, clock, marks, queue, rows, snapshots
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
    """The outcome of a validation.

    Of the `winners` that it had to check, `ran` were launched, and `blocked` were at fault.
    `reports` are the workloads', as `gemmtune validate --json` prints them.
    """

    state: Literal["passed", "failed", "error"]
    cause: str | None = None
    winners: int = 0
    ran: int = 0
    blocked: tuple[Winner, ...] = ()
    reports: tuple[dict[str, Any], ...] = ()

    @property
    def step_speedup(self) -> float | None:
        """The speed-up of the workloads' steps over torch's own kernels, on a GPU.

        On a CPU both sides run torch's kernels, so their ratio would say nothing about tuning.
        """
        on_gpus = [report for report in self.reports if report.get("device") != CPU.name]
        times_us = [report["step_us"] for report in on_gpus if "step_us" in report]
        ratios = [us["stock"] / us["gemmtune"] for us in times_us]
        return statistics.geometric_mean(ratios) if ratios else None


@dataclass(frozen=True)
class Validation:
    """A run of the workloads on a snapshot or, with none, on the winners served when it starts.

    `error` is the state of one that could not run, or could not launch every winner.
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
    """Queue a validation, unless an equal one is waiting to start.

    Their origins must be equal too, since one that new winners set off checks fewer winners.
    """
    if snapshot is not None:
        with database.read() as connection:
            snapshots.stored(connection, snapshot)
    asked = {"origin": origin, "device_key": content_key(device), "snapshot": snapshot}
    values: dict[str, Any] = asked | {"workloads": [*workloads], "state": "queued"}
    with database.write() as connection:
        pending = connection.execute(select(validations).where(_unfinished)).all()
        for row in pending if reserve_for is None else ():
            if values.items() <= row._asdict().items():
                return int(row.id)
        if len(pending) >= MAX_QUEUED:
            raise QueueFullError(f"{MAX_QUEUED} validations are queued already: wait for them")
        values |= {"attempts": 0, "created_at": time.time()}
        values |= queue.lease(reserve_for) if reserve_for else {}
        added = connection.execute(validations.insert().returning(validations.c.id), values)
        return int(added.scalar_one())


def claim(
    database: Database, worker: str, device: Device, only: int | None = None
) -> Validation | None:
    """Take the oldest validation that nobody holds, or the one that was reserved as `only`."""
    c = validations.c
    with database.read() as connection:
        free = database.leases.free(connection, c.lease_until, _unfinished, queue.LEASE_S)
        oldest = select(validations).where(_unfinished, c.device_key == content_key(device))
        oldest = oldest.where(c.id == only if only else free).order_by(c.id).limit(1)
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


@dataclass(frozen=True)
class Scope:
    """What a validation works on, for one target.

    `winners` hold on the target and are not blocked, the oldest first. `due` are those of them that
    it must launch. `blocks` are all that stand.
    """

    winners: list[Winner]
    due: list[Winner]
    blocks: list[Block]


def scope(database: Database, validation: Validation, target: Target) -> Scope:
    """Read what a validation works on. One that new winners set off skips those already marked."""
    with database.read() as connection:
        every = _winners_of(connection, validation.id)
        standing = blocklist.standing(connection, clock.now(connection).tick)
        held, bans = set(rows.family_keys(target)), blocklist.Bans()
        bans.add(standing, "blocked")
        given = {
            choice: winner
            for winner in every
            if (choice := rows.choice_of(winner)).family_key in held and not bans.against(winner)
        }
        known: set[rows.Choice] = set()
        if validation.origin == "winners":
            known = marks.at_sites(connection, {choice.site_key for choice in given})
            # One that was promoted again has a row of its own, which lacks the mark.
            known -= _unmarked(connection)
    return Scope([*given.values()], [w for it, w in given.items() if it not in known], standing)


def mark(database: Database, passed: Sequence[Winner]) -> None:
    """Mark winners that a validation has launched and found right, unless blocked meanwhile."""
    if passed:
        with database.write() as connection:
            bans = blocklist.at_sites(connection, {winner.problem.site.key for winner in passed})
            marks.add(connection, {rows.choice_of(w) for w in passed if bans.against(w) is None})


def renew(database: Database, validation: int, worker: str) -> bool:
    """Extend the lease, and say whether the worker still holds it."""
    with database.write() as connection:
        return _update(connection, _held(validation, worker), **queue.lease(worker))


def put_back(database: Database, validation: int, worker: str) -> None:
    """Return an interrupted validation to the queue, without counting the attempt."""
    values = {"state": "queued", "attempts": validations.c.attempts - 1, "lease_until": None}
    with database.write() as connection:
        _update(connection, _held(validation, worker), **values)


def finish(database: Database, validation: int, worker: str, verdict: Verdict) -> None:
    """Store the verdict and, for a snapshot, whether every winner of it has been validated."""
    with database.read() as connection:
        name = connection.scalar(
            select(validations.c.snapshot).where(validations.c.id == validation)
        )
        complete = False
        if name is not None and verdict.state == "passed":
            choices = set(map(rows.choice_of, snapshots.read(connection, name).winners))
            complete = choices <= marks.at_sites(connection, {it.site_key for it in choices})
    with database.write() as connection:
        _update(connection, _held(validation, worker), **_ending(verdict), complete=complete)


def show(database: Database, validation: int) -> Validation:
    for found in _read(database, select(validations).where(validations.c.id == validation)):
        return found
    raise NotFoundError(f"there is no validation {validation}: GET /v1/validations lists them")


def recent(database: Database, limit: int, before: int | None = None) -> list[Validation]:
    """The validations, newest first, below the id `before`."""
    statement = select(validations).order_by(validations.c.id.desc()).limit(limit)
    return _read(database, statement.where(validations.c.id < before) if before else statement)


def latest(database: Database, device: Device) -> Validation | None:
    """The newest validation of this device model's current winners, as opposed to a snapshot's."""
    statement = select(validations).where(_of_service(device)).order_by(validations.c.id.desc())
    return next(iter(_read(database, statement.limit(1))), None)


def counts(database: Database) -> dict[State, int]:
    """How many validations are in each state."""
    with database.read() as connection:
        return rows.counts(connection, validations.c.state, get_args(State))


def last_finished(database: Database) -> Validation | None:
    ended = select(validations).where(~_unfinished).order_by(validations.c.id.desc())
    return next(iter(_read(database, ended.limit(1))), None)


def untried_since(database: Database, target: Target) -> float | None:
    """The promotion time of the oldest winner that no validation has covered, if any.

    That may be an old one, which stood behind another until that was withdrawn.
    """
    c, other = winners.c, winners.alias().c
    latest = select(func.coalesce(func.max(validations.c.tick), 0))
    later = (other.problem_key == c.problem_key) & (other.family_key == c.family_key)
    later &= other.id > c.id
    with database.read() as connection:
        tick = connection.execute(latest.where(_of_service(target.device))).scalar_one()
        exposed = select(other.problem_key).where(other.retracted > tick)
        new = select(c.promoted_at).where(
            c.validated.is_(None),
            c.family_key.in_(rows.family_keys(target)),
            clock.served(),
            (c.id > tick) | c.problem_key.in_(exposed),
            ~exists().where(later, other.retracted.is_(None)),
        )
        found: float | None = connection.scalar(new.order_by(c.id).limit(1))
    return found


def _winners_of(connection: Connection, validation: int) -> Iterable[Winner]:
    """The winners of a validation's snapshot, or else those at the tick when it was claimed."""
    this = select(*validations.c["snapshot", "tick"]).where(validations.c.id == validation)
    name, tick = connection.execute(this).one()
    if name is not None:
        return snapshots.read(connection, name).winners
    return snapshots.standing(connection, tick)


def _unmarked(connection: Connection) -> set[rows.Choice | None]:
    """The choices of the winners that are neither withdrawn nor validated."""
    unmarked = clock.served() & winners.c.validated.is_(None)
    found = connection.execute(select(*rows.choice_columns(winners)).where(unmarked))
    return set(map(rows.choice_in, found))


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
