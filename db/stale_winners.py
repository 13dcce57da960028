"""Winners that an upgrade has voided, that are due for a recheck, or that have become slower."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import Connection, exists, func, select

from gemmtune.core.keys import content_key
from gemmtune.core.problem import Load, Problem, Task
from gemmtune.core.results import Winner
from gemmtune.core.target import Target
from gemmtune.db import catalog, clock, rows
from gemmtune.db.database import Database
from gemmtune.db.models import jobs, rechecks, sites, targets, tasks, trials, winners

REGRESSION = 1.1  # times a winner's first time on the same loads


@dataclass(frozen=True)
class Regression:
    """A winner that has become slower on the loads that it was first timed on."""

    winner: Winner
    first_us: float
    latest_us: float
    checked_at: float


def stale(database: Database, target: Target, limit: int) -> list[Problem]:
    """The problems whose latest winner an upgrade has voided, and that have no task on `target`.

    A task whose winner has been withdrawn does not count.
    """
    found = winners.alias().c
    tried = exists().where(
        tasks.c.problem_key == winners.c.problem_key,
        jobs.c.id == tasks.c.job_id,
        jobs.c.target_key == target.key,
        ~exists().where(found.id == tasks.c.winner_id, found.retracted.is_not(None)),
    )
    with database.read() as connection:
        return _problems(connection, _outdated(target).where(~tried), limit)


def count_stale(database: Database, target: Target) -> int:
    """How many problems' latest winner on the target's device does not hold on the target."""
    others = rows.targets_on_device(target).where(targets.c.key != target.key)
    with database.read() as connection:
        if not connection.scalar(select(others.exists())):
            return 0  # without reading the winners
        counted = select(func.count()).select_from(_outdated(target).subquery())
        return connection.execute(counted).scalar_one()


def unchecked(database: Database, target: Target, age_s: float, limit: int) -> list[Problem]:
    """The problems whose winner on the target has not been tested for `age_s`.

    A time as far in the future is from before the clock was set back, and counts as old.
    """
    now, later = time.time(), winners.alias()
    recent = now - age_s, now + abs(age_s)
    held = rows.family_keys(target)
    replaced = exists().where(
        later.c.problem_key == winners.c.problem_key,
        later.c.id > winners.c.id,
        later.c.family_key.in_(held),
        later.c.retracted.is_(None),
    )
    tested = exists().where(
        tasks.c.problem_key == winners.c.problem_key,
        func.coalesce(tasks.c.finished_at, now).between(*recent),
        jobs.c.id == tasks.c.job_id,
        jobs.c.target_key == target.key,
    )
    due = select(winners.c.id).where(
        ~winners.c.promoted_at.between(*recent), winners.c.family_key.in_(held), clock.served()
    )
    with database.read() as connection:
        return _problems(connection, due.where(~replaced, ~tested), limit)


def note_check(connection: Connection, winner_id: int, winner: Winner, task: Task) -> None:
    """Record the winner's time in the final test that has just ended, beside its first time."""
    time_us = _final_us(connection, winner, task.loads)
    if time_us is None:
        return
    mix_key = content_key([(load.key, round(load.weight, 6)) for load in task.loads])
    same = (rechecks.c.winner_id == winner_id) & (rechecks.c.mix_key == mix_key)
    first_us = connection.scalar(select(rechecks.c.first_us).where(same)) or time_us
    values = {"mix_key": mix_key, "first_us": first_us, "latest_us": time_us}
    rows.upsert(
        connection, rechecks, [{"winner_id": winner_id, "checked_at": time.time(), **values}]
    )


def regressions(database: Database) -> list[Regression]:
    """The current winners whose latest check found them slower, worst first."""
    c, checks = rechecks.c, rechecks.alias().c
    # As a list of ids, since SQLite would otherwise start from a scan of all the winners.
    slower = select(checks.winner_id).where(checks.latest_us > REGRESSION * checks.first_us)
    statement = (
        rows.select_winners()
        .join(rechecks, c.winner_id == winners.c.id)
        .add_columns(c.first_us, c.latest_us, c.checked_at)
        .where(winners.c.id.in_(slower), catalog.is_current())
        .order_by(c.first_us / c.latest_us)
    )
    with database.read() as connection:
        return rows.read_all(
            connection.execute(statement),
            lambda row: Regression(
                rows.winner_of(row), row.first_us, row.latest_us, row.checked_at
            ),
        )


def _outdated(target: Target) -> rows.AnySelect:
    """A query for the ids of the device's latest winners that do not hold on the target."""
    alike = rows.targets_on_device(target)
    later = winners.alias()
    settled = exists().where(
        later.c.problem_key == winners.c.problem_key,
        later.c.retracted.is_(None),
        (later.c.target_key == target.key)
        | ((later.c.id > winners.c.id) & later.c.target_key.in_(alike)),
    )
    return select(winners.c.id).where(
        winners.c.family_key.not_in(rows.family_keys(target)),
        winners.c.target_key.in_(alike),
        clock.served(),
        ~settled,
    )


def _problems(connection: Connection, ids: rows.AnySelect, limit: int) -> list[Problem]:
    statement = ids.join(sites).add_columns(winners.c.bucket, sites.c.site)
    found = connection.execute(statement.order_by(winners.c.id.desc()).limit(limit))
    return rows.read_all(found, rows.problem_of)


def _final_us(connection: Connection, winner: Winner, mix: Sequence[Load]) -> float | None:
    """The winner's latest final-test time, weighted over the mix. `None` if a load has none."""
    found = connection.execute(
        select(*trials.c["load_key", "config", "time_us"])
        .where(trials.c.problem_key == winner.problem.key, trials.c.phase == "final")
        .where(trials.c.family_key == winner.target.family_key(winner.candidate.family))
        .where(trials.c.kernel == winner.candidate.kernel, trials.c.time_us.is_not(None))
        .order_by(trials.c.id)
    )
    latest = {row.load_key: row.time_us for row in found if row.config == winner.candidate.config}
    if any(load.key not in latest for load in mix):
        return None
    return statistics.fmean([latest[load.key] for load in mix], [load.weight for load in mix])
