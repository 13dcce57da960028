"""Deleting what is old and no longer needed, in transactions short enough to keep nobody waiting.

Winners, snapshots and the trials of candidates that failed are never deleted.
"""

import time
from collections.abc import Iterator
from typing import Any

from sqlalchemy import Column, ColumnElement, Table, exists, select

from gemmtune.db.database import Database
from gemmtune.db.jobs import UNFINISHED
from gemmtune.db.models import jobs, loads, task_loads, tasks, traffic, trials, validations

BATCH = 1000

_ONE_TEST_S = 600.0  # the trials of one final test are stored within this


def prune(database: Database, age_s: float) -> Iterator[tuple[str, int]]:
    """Delete old rows in batches, yielding each one's table and size. The caller may stop early."""
    before = time.time() - age_s
    for table, key, old in (
        (trials, trials.c.id, _old_trials(before)),
        (tasks, tasks.c.id, _old_tasks(before)),
        (jobs, jobs.c.id, ~exists().where(tasks.c.job_id == jobs.c.id)),
        (traffic, traffic.c.problem_key, traffic.c.seen_at < before),
        (validations, validations.c.id, _old_validations(before)),
        (loads, loads.c.key, _unused_loads()),
    ):
        for count in _delete(database, table, key, old):
            yield table.name, count


def _old_trials(before: float) -> ColumnElement[bool]:
    """Old trials, except failures and each problem's latest final test, which upgrades need."""
    later = trials.alias()
    outdone = exists().where(
        later.c.problem_key == trials.c.problem_key,
        later.c.target_key == trials.c.target_key,
        later.c.phase == "final",
        later.c.outcome == "ok",
        later.c.id > trials.c.id,  # the clock may have been set back
        later.c.created_at > trials.c.created_at + _ONE_TEST_S,
    )
    harmless = trials.c.outcome.in_(("ok", "pruned", "out_of_memory"))
    return (trials.c.created_at < before) & harmless & ((trials.c.phase == "search") | outdone)


def _old_tasks(before: float) -> ColumnElement[bool]:
    """Old tasks of ended jobs, except each problem's latest done, which has its label and loads."""
    later, sibling = tasks.alias(), tasks.alias()
    outdone = exists().where(
        later.c.problem_key == tasks.c.problem_key, later.c.id > tasks.c.id, later.c.state == "done"
    )
    busy = exists().where(sibling.c.job_id == tasks.c.job_id, sibling.c.state.in_(UNFINISHED))
    return (tasks.c.finished_at < before) & ~busy & ((tasks.c.state != "done") | outdone)


def _old_validations(before: float) -> ColumnElement[bool]:
    """Old validations that a later verdict on the same device and snapshot has superseded."""
    later = validations.alias()
    outdone = exists().where(
        later.c.id > validations.c.id,
        later.c.device_key == validations.c.device_key,
        later.c.snapshot.is_not_distinct_from(validations.c.snapshot),
        later.c.state.in_(("passed", "failed")),
    )
    return (validations.c.finished_at < before) & outdone


def _unused_loads() -> ColumnElement[bool]:
    timed = exists().where(trials.c.load_key == loads.c.key)
    return ~timed & ~exists().where(task_loads.c.load_key == loads.c.key)


def _delete(
    database: Database, table: Table, key: Column[Any], old: ColumnElement[bool]
) -> Iterator[int]:
    """Delete the rows that meet `old`, a batch a transaction, and yield each batch's size."""
    rest = old
    while True:
        with database.read() as connection:
            keys = connection.scalars(select(key).where(rest).order_by(key).limit(BATCH)).all()
        if not keys:
            return
        rest, doomed = old & (key > keys[-1]), key.in_(keys) & old  # some may be in use again
        with database.write() as connection:
            if table is tasks:
                ids = select(tasks.c.id).where(doomed)
                connection.execute(task_loads.delete().where(task_loads.c.task_id.in_(ids)))
            count = connection.execute(table.delete().where(doomed)).rowcount
        yield count
