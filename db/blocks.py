"""Withdrawing winners. What was served before one is served again, from the next tick on."""

from collections.abc import Sequence

from sqlalchemy import Connection, select

from gemmtune.core.problem import Problem
from gemmtune.core.results import Candidate
from gemmtune.core.target import Target
from gemmtune.db import clock, rows
from gemmtune.db.models import tasks, traffic, trials, winners

# Unlike running out of memory or failing to compile, these could corrupt or stall a job.
DANGEROUS = ("wrong", "crash", "hang")

Ban = tuple[str, str, str]  # the keys of a problem, a family and a candidate


def ban_of(problem: Problem, target: Target, candidate: Candidate) -> Ban:
    return problem.key, target.family_key(candidate.family), candidate.key


def bans(connection: Connection, problem: Problem | None = None) -> dict[Ban, str]:
    """The candidates that may never be promoted again, on one problem or on any, and why."""
    columns = trials.c["problem_key", "family_key", "kernel", "config", "outcome", "error"]
    statement = select(*columns).where(trials.c.outcome.in_(DANGEROUS))
    if problem:
        statement = statement.where(trials.c.problem_key == problem.key)

    def read(row: rows.AnyRow) -> tuple[Ban, str]:
        key = row.problem_key, row.family_key, rows.candidate_of(row).key
        return key, row.error or row.outcome

    return dict(rows.read_all(connection.execute(statement), read))


def withdraw(connection: Connection, ban: Ban, reason: str) -> bool:
    """Retract each promotion of the candidate, and say whether there was one."""
    problem_key, family_key, candidate_key = ban
    found = connection.execute(
        select(*winners.c["id", "kernel", "config"]).where(
            winners.c.problem_key == problem_key, winners.c.family_key == family_key, clock.served()
        )
    )
    keys = rows.read_all(found, lambda row: (row.id, rows.candidate_of(row).key))
    ids = [winner_id for winner_id, key in keys if key == candidate_key]
    if not ids:
        return False
    retract(connection, ids, reason)
    # The problem is open again: its next miss, or its traffic, may queue it.
    tuned = (tasks.c.problem_key == problem_key) & (tasks.c.state == "done")
    connection.execute(tasks.update().where(tuned).values(miss_key=None))
    seen = traffic.c.problem_key == problem_key
    connection.execute(traffic.update().where(seen).values(planned=None, reviewed_at=0.0))
    return True


def retract(connection: Connection, ids: Sequence[int], reason: str) -> None:
    if ids:
        change = winners.update().values(retracted=clock.advance(connection), retraction=reason)
        for batch in rows.batches(ids):
            connection.execute(change.where(winners.c.id.in_(batch)))
