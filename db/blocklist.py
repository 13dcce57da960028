"""Blocks: candidates that must never run on a problem again, and withdrawing their promotions."""

from collections.abc import Collection, Iterable, Sequence

from sqlalchemy import Connection, select

from gemmtune.core.problem import Load, Problem, Site
from gemmtune.core.results import Trial, Winner
from gemmtune.core.snapshot import Block
from gemmtune.core.target import Target
from gemmtune.db import clock, marks, rows
from gemmtune.db.models import blocks, sites, targets, tasks, traffic, winners
from gemmtune.db.rows import Choice

# Unlike running out of memory or failing to compile, these could corrupt or stall a job.
DANGEROUS = ("wrong", "crash", "hang")


class Bans:
    """An index of blocked choices and their reasons.

    A block that holds for every version is indexed by its device's key in place of its family's.
    """

    def __init__(self, reasons: dict[Choice, str] | None = None) -> None:
        self._reasons = reasons or {}

    def add(self, added: Iterable[Block], reason: str) -> None:
        self._reasons |= {_ban_of(block): reason for block in added}

    def reason(self, choice: Choice, device_key: str) -> str | None:
        """Why this choice is blocked on this device model, if it is."""
        if not self._reasons:
            return None
        lasting = self._reasons.get(choice._replace(family_key=device_key))
        return self._reasons.get(choice, lasting)

    def against(self, it: Winner | Block) -> str | None:
        """Why this winner's or block's candidate is blocked, if it is."""
        return self.reason(rows.choice_of(it), rows.device_key(it.target))

    def covers(self, block: Block) -> bool:
        """Whether adding this block would change nothing."""
        return self.reason(_ban_of(block), rows.device_key(block.target)) is not None


def _ban_of(block: Block) -> Choice:
    """The key of a block in `Bans`."""
    choice = rows.choice_of(block)
    if block.every_version:
        return choice._replace(family_key=rows.device_key(block.target))
    return choice


def at_sites(connection: Connection, site_keys: Collection[str], after_tick: int = 0) -> Bans:
    """Read the blocks at these sites, or only those made after `after_tick`."""
    statement = select(*rows.choice_columns(blocks), *blocks.c["reason", "device_key"]).where(
        blocks.c.id > after_tick
    )
    return Bans(
        {
            choice._replace(family_key=row.device_key or row.family_key): row.reason
            for batch in rows.batches([*site_keys])
            for row in connection.execute(statement.where(blocks.c.site_key.in_(batch)))
            if (choice := rows.choice_in(row))
        }
    )


def carried_over(connection: Connection, problem: Problem, target: Target) -> list[Trial]:
    """The problem's blocks that were made under other versions, as wrong trials on `target`."""
    found = select(*blocks.c["kernel", "config", "reason"]).where(
        blocks.c.site_key == problem.site.key,
        blocks.c.bucket == problem.bucket,
        blocks.c.device_key == rows.device_key(target),
        blocks.c.family_key.not_in(rows.family_keys(target)),
    )
    return rows.read_all(
        connection.execute(found.order_by(blocks.c.id)),
        lambda row: _as_trial(Block(problem, target, rows.candidate_of(row)), row.reason),
    )


def standing(
    connection: Connection, tick: int | None = None, site: Site | None = None
) -> list[Block]:
    """Read the blocks, oldest first: all, or only those made by `tick` or at `site`."""
    statement = (
        select(
            *blocks.c["bucket", "kernel", "config", "device_key"], sites.c.site, targets.c.target
        )
        .select_from(blocks.join(sites).join(targets))
        .order_by(blocks.c.id)
    )
    if tick is not None:
        statement = statement.where(blocks.c.id <= tick)
    if site is not None:
        statement = statement.where(blocks.c.site_key == site.key)
    return rows.read_all(
        connection.execute(statement),
        lambda row: Block(
            rows.problem_of(row),
            rows.target_of(row),
            rows.candidate_of(row),
            every_version=row.device_key is not None,
        ),
    )


def add(connection: Connection, block: Block, reason: str) -> None:
    """Block a candidate whose problem and target are stored. Repeating it changes nothing.

    This takes a tick even if the candidate never won, since jobs may borrow it or default to it.
    """
    choice, problem = rows.choice_of(block), block.problem
    if at_sites(connection, [choice.site_key]).covers(block):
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
        "device_key": rows.device_key(block.target) if block.every_version else None,
    }
    connection.execute(blocks.insert(), values)
    promotions = select(winners.c.id, targets.c.device_key, *rows.choice_columns(winners))
    promotions = promotions.select_from(winners.join(targets))
    ban = Bans({_ban_of(block): reason})
    banned = {
        row.id: it
        for row in connection.execute(promotions.where(winners.c.problem_key == problem.key))
        if (it := rows.choice_in(row)) and ban.reason(it, row.device_key) is not None
    }
    for it in {choice, *banned.values()}:
        marks.remove(connection, it)
    ids = [*banned]
    # Those that a rollback withdrew are flagged too, because an old stamp would serve them.
    unflagged = winners.update().where(winners.c.id.in_(ids), winners.c.blocked.is_(None))
    connection.execute(unflagged.values(blocked=tick))
    if retract(connection, ids, tick, reason):
        _reopen(connection, problem)


def add_with_trial(connection: Connection, block: Block, reason: str) -> None:
    """Block a candidate, and store a wrong trial for it so that no search tries it again."""
    rows.put_trial(connection, _as_trial(block, reason))
    add(connection, block, reason)


def _as_trial(block: Block, reason: str) -> Trial:
    head = block.problem, Load(block.problem.bucket), block.target, block.candidate
    return Trial(*head, "wrong", "final", reason)


def retract(connection: Connection, ids: Sequence[int], tick: int, reason: str) -> int:
    """Withdraw those of these winners that are not withdrawn yet, and count them."""
    change = winners.update().where(clock.served()).values(retracted=tick, retraction=reason)
    batches = rows.batches(ids)
    return sum(connection.execute(change.where(winners.c.id.in_(it))).rowcount for it in batches)


def _reopen(connection: Connection, problem: Problem) -> None:
    """Let the problem's next miss, or its traffic, queue it again."""
    tuned = (tasks.c.problem_key == problem.key) & (tasks.c.state == "done")
    connection.execute(tasks.update().where(tuned).values(miss_key=None))
    seen = traffic.c.problem_key == problem.key
    connection.execute(traffic.update().where(seen).values(planned=None, reviewed_at=0.0))
