"""Named snapshots in the database, and rolling what is served back to one."""

import time
import zlib
from collections import defaultdict
from dataclasses import dataclass

from sqlalchemy import Connection, func, select

from gemmtune.core import snapshot as files
from gemmtune.core.collector import collector_paused
from gemmtune.core.errors import ConflictError, NotFoundError, StoreError
from gemmtune.core.results import Winner
from gemmtune.core.snapshot import Snapshot
from gemmtune.db import blocks, clock, rows
from gemmtune.db.database import Database
from gemmtune.db.models import snapshots, tasks, traffic, validations, winners


@dataclass(frozen=True)
class Listing:
    """`validated` says that the latest validation of the snapshot passed."""

    name: str
    digest: str
    winners: int
    created_at: float
    validated: bool


@dataclass(frozen=True)
class Rollback:
    """How many of the snapshot's winners stood already, came back, or are blocked.

    `undo` names a snapshot of what was served before, unless that was the same.
    """

    kept: int
    restored: int
    blocked: int
    withdrawn: int
    undo: str | None


def standing(connection: Connection, tick: int | None = None) -> dict[int, Winner]:
    """By rising id, every winner that some target is served now, or was at `tick`."""
    latest = select(func.max(winners.c.id)).where(clock.served(tick))
    return rows.winners_by_id(
        connection, latest.group_by(winners.c.problem_key, winners.c.family_key)
    )


def capture(database: Database, name: str) -> Snapshot:
    """What is served now. Nothing is stored."""
    with database.read() as connection:
        return Snapshot(name, time.time(), tuple(standing(connection).values()))


def add(database: Database, snapshot: Snapshot) -> None:
    """Store a snapshot. Adding the same winners under the same name again does nothing."""
    values = {
        "name": snapshot.name,
        "digest": snapshot.digest,
        "winners": len(snapshot.winners),
        "created_at": snapshot.created_at,
        "content": zlib.compress(files.encode(snapshot)),
    }
    with database.write() as connection:
        digest = connection.scalar(
            select(snapshots.c.digest).where(snapshots.c.name == snapshot.name)
        )
        if digest is None:
            connection.execute(snapshots.insert(), values)
        elif digest != snapshot.digest:
            raise ConflictError(
                f"the snapshot {snapshot.name} exists, and never changes: choose another name"
            )


def listed(database: Database) -> list[Listing]:
    """Newest first."""
    judged = select(validations.c.state).where(
        validations.c.snapshot == snapshots.c.name, validations.c.state.in_(("passed", "failed"))
    )
    state = judged.order_by(validations.c.id.desc()).limit(1).scalar_subquery()
    statement = select(
        *snapshots.c["name", "digest", "winners", "created_at"], state.label("state")
    )
    with database.read() as connection:
        found = connection.execute(statement.order_by(snapshots.c.created_at.desc()))
        return [
            Listing(row.name, row.digest, row.winners, row.created_at, row.state == "passed")
            for row in found
        ]


def listing(database: Database, name: str) -> Listing:
    for entry in listed(database):
        if entry.name == name:
            return entry
    raise _unknown(name)


def content(database: Database, name: str) -> bytes:
    """The snapshot's file."""
    files.check_name(name)
    with database.read() as connection:
        packed = connection.scalar(select(snapshots.c.content).where(snapshots.c.name == name))
    if packed is None:
        raise _unknown(name)
    try:
        return zlib.decompress(packed)
    except (zlib.error, TypeError):
        raise StoreError(
            f"the snapshot {name} is damaged in the database: import its file under another name"
        ) from None


def load(database: Database, name: str) -> Snapshot:
    return files.decode(content(database, name), f"the snapshot {name}")


@collector_paused()
def roll_back(database: Database, name: str) -> Rollback:
    """Serve the snapshot's winners and no others, but never one that has failed since."""
    wanted, known = load(database, name).winners, listing(database, name)
    undo = _keep_served(database, unless=known.digest)
    with database.write() as connection:
        banned = blocks.bans(connection)
        sound = [w for w in wanted if _ban_of(w) not in banned]
        kept, missing = _match(sound, rows.winners_by_id(connection, _live()))
        others = sorted(set(connection.scalars(_live())) - set(kept))
        blocks.retract(connection, others, f"rolled back to the snapshot {name}")
        restored = rows.put_winners(connection, missing)
        if known.validated:
            mark_validated(connection, [*kept, *restored])
        if others:
            _reopen(connection)
    return Rollback(len(kept), len(missing), len(wanted) - len(sound), len(others), undo)


def _keep_served(database: Database, unless: str) -> str | None:
    """The name of a snapshot of what is served, which is made if there is none."""
    now = capture(database, "now")
    if now.digest == unless:
        return None
    for known in listed(database):
        if known.digest == now.digest:
            return known.name
    name = f"before-rollback-{now.digest[:8]}"
    add(database, Snapshot(name, now.created_at, now.winners))
    return name


def mark_validated(connection: Connection, ids: list[int]) -> None:
    change = winners.update().where(winners.c.validated.is_(None))
    change = change.values(validated=clock.advance(connection))
    for batch in rows.batches(ids):
        connection.execute(change.where(winners.c.id.in_(batch)))


def ids_of(connection: Connection, wanted: list[Winner]) -> list[int]:
    """The rows, not retracted, that promote the same candidates as these winners."""
    keys = set(map(_ban_of, wanted))
    live = rows.winners_by_id(connection, _live())
    return [winner_id for winner_id, winner in live.items() if _ban_of(winner) in keys]


def _ban_of(winner: Winner) -> blocks.Ban:
    return blocks.ban_of(winner.problem, winner.target, winner.candidate)


def _live() -> rows.AnySelect:
    return select(winners.c.id).where(clock.served())


def _match(wanted: list[Winner], live: dict[int, Winner]) -> tuple[list[int], list[Winner]]:
    """The rows to keep and the winners to add, so that each problem has the wanted order."""
    ids = defaultdict(list)
    for winner_id, winner in live.items():
        ids[winner.problem.key].append(winner_id)
    kept, missing = [], []
    for winner in wanted:
        left = ids[winner.problem.key]
        while left and live[left[0]] != winner:
            del left[0]
        if left:
            kept.append(left.pop(0))
        else:
            missing.append(winner)
    return kept, missing


def _reopen(connection: Connection) -> None:
    """Let a problem that is left with no winner be queued again."""
    won = select(winners.c.problem_key).where(clock.served())
    tuned = (tasks.c.state == "done") & tasks.c.problem_key.not_in(won)
    connection.execute(tasks.update().where(tuned).values(miss_key=None))
    connection.execute(
        traffic.update().where(traffic.c.problem_key.not_in(won)).values(planned=None)
    )


def _unknown(name: str) -> NotFoundError:
    return NotFoundError(f"there is no snapshot {name}: `gemmtune snapshot list` shows them")
