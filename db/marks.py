"""Validation marks: the candidates that a validation has launched on a problem, and passed.

A mark belongs to the candidate and not to one promotion of it, so a winner that a rollback brings
back, or that was validated in an imported snapshot, still has it.
"""

from collections.abc import Collection, Sequence

from sqlalchemy import Connection, select

from gemmtune.db import clock, rows
from gemmtune.db.models import marks, winners
from gemmtune.db.rows import Choice


def at_sites(connection: Connection, site_keys: Collection[str]) -> set[Choice]:
    """The marks of these sites."""
    return {
        Choice(*row)
        for batch in rows.batches([*site_keys])
        for row in connection.execute(select(marks).where(marks.c.site_key.in_(batch)))
    }


def add(connection: Connection, choices: Collection[Choice]) -> None:
    """Mark these candidates, and each promotion of them that stands."""
    if not choices:
        return
    rows.put_all(connection, marks, [choice._asdict() for choice in choices])
    wanted, c = set(choices), winners.c
    unmarked = select(c.id, *rows.choice_columns(winners)).where(
        clock.served(), c.validated.is_(None)
    )
    ids = [
        row.id
        for batch in rows.batches([*{choice.site_key for choice in wanted}])
        for row in connection.execute(unmarked.where(c.site_key.in_(batch)))
        if rows.choice_in(row) in wanted
    ]
    if ids:
        put_on_rows(connection, ids, clock.advance(connection))


def put_on_rows(connection: Connection, ids: Sequence[int], tick: int) -> None:
    """Record in these winners' rows, which lookups read, that they were validated at `tick`."""
    change = winners.update().where(winners.c.validated.is_(None)).values(validated=tick)
    for batch in rows.batches(ids):
        connection.execute(change.where(winners.c.id.in_(batch)))


def remove(connection: Connection, choice: Choice) -> None:
    connection.execute(marks.delete().filter_by(**choice._asdict()))
