"""Blocks: candidates that must never run on a problem again, and withdrawing their promotions."""

from collections.abc import Collection, Sequence

from sqlalchemy import Connection, select

from gemmtune.core.problem import Load, Problem, Site
from gemmtune.core.results import Trial
from gemmtune.core.snapshot import Block
from gemmtune.db import clock, marks, rows
from gemmtune.db.models import blocks, sites, targets, tasks, traffic, winners
from gemmtune.db.rows import Choice

# Unlike running out of memory or failing to compile, these could corrupt or stall a job.
DANGEROUS = ("wrong", "crash", "hang")


def reasons(
    connection: Connection, site_keys: Collection[str], after_tick: int = 0
) -> dict[Choice, str]:
    """What has been blocked at these sites, and why."""
    statement = select(*rows.choice_columns(blocks), blocks.c.reason).where(
        blocks.c.id > after_tick
    )
    return {
        choice: row.reason
        for batch in rows.batches([*site_keys])
        for row in connection.execute(statement.where(blocks.c.site_key.in_(batch)))
        if (choice := rows.choice_in(row))
    }


def tick_of(connection: Connection, choice: Choice) -> int | None:
    """When this was blocked, if it was."""
    statement = select(blocks.c.id, *rows.choice_columns(blocks))
    found = connection.execute(statement.where(blocks.c.site_key == choice.site_key))
    return next((row.id for row in found if rows.choice_in(row) == choice), None)


def standing(
    connection: Connection, tick: int | None = None, site: Site | None = None
) -> list[Block]:
    """Every block, or those made by `tick`, at every site or at one. The oldest is first."""
    statement = (
        select(*blocks.c["bucket", "kernel", "config"], sites.c.site, targets.c.target)
        .select_from(blocks.join(sites).join(targets))
        .order_by(blocks.c.id)
    )
    if tick is not None:
        statement = statement.where(blocks.c.id <= tick)
    if site is not None:
        statement = statement.where(blocks.c.site_key == site.key)
    return rows.read_all(
        connection.execute(statement),
        lambda row: Block(rows.problem_of(row), rows.target_of(row), rows.candidate_of(row)),
    )


def add(connection: Connection, block: Block, reason: str) -> None:
    """Block a candidate whose problem and target are stored. A second time changes nothing.

    This takes a tick even if the candidate never won, since jobs may borrow it or default to it.
    """
    choice, problem = rows.choice_of(block), block.problem
    if tick_of(connection, choice) is not None:
        return
    tick = clock.advance(connection)
    values = {
        "id": tick,
        "site_key": choice.site_key,
        "bucket": choice.bucket,
        "target_key": block.target.key,
        "family_key": choice.family_key,
        "kernel": block.candidate.kernel,
        "config": block.candidate.config,
        "reason": reason,
    }
    connection.execute(blocks.insert(), values)
    marks.remove(connection, choice)
    promotions = select(winners.c.id, *rows.choice_columns(winners))
    found = connection.execute(promotions.where(winners.c.problem_key == problem.key))
    ids = [row.id for row in found if rows.choice_in(row) == choice]
    # Those that a rollback withdrew are flagged too, because an old stamp would serve them.
    connection.execute(winners.update().where(winners.c.id.in_(ids)).values(blocked=tick))
    if retract(connection, ids, tick, reason):
        _reopen(connection, problem)


def add_with_trial(connection: Connection, block: Block, reason: str) -> None:
    """`add`, with a wrong trial, which no search repeats. This stores its problem and target."""
    head = block.problem, Load(block.problem.bucket), block.target, block.candidate
    rows.put_trial(connection, Trial(*head, "wrong", "final", reason))
    add(connection, block, reason)


def retract(connection: Connection, ids: Sequence[int], tick: int, reason: str) -> int:
    """Withdraw those of these winners that stand, and count them."""
    change = winners.update().where(clock.served()).values(retracted=tick, retraction=reason)
    batches = rows.batches(ids)
    return sum(connection.execute(change.where(winners.c.id.in_(it))).rowcount for it in batches)


def _reopen(connection: Connection, problem: Problem) -> None:
    """Let the problem's next miss, or its traffic, queue it again."""
    tuned = (tasks.c.problem_key == problem.key) & (tasks.c.state == "done")
    connection.execute(tasks.update().where(tuned).values(miss_key=None))
    seen = traffic.c.problem_key == problem.key
    connection.execute(traffic.update().where(seen).values(planned=None, reviewed_at=0.0))
