"""Named snapshots in the database."""

import contextlib
import dataclasses
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, func, select

from gemmtune.core import snapshot as files
from gemmtune.core.buckets import nearest_tuned
from gemmtune.core.collector import collector_paused
from gemmtune.core.errors import ConflictError, InputError, NotFoundError, StoreError
from gemmtune.core.problem import Site
from gemmtune.core.results import Candidate, Winner
from gemmtune.core.snapshot import Block, Snapshot
from gemmtune.core.target import LIBRARY
from gemmtune.db import blocklist, clock, rows
from gemmtune.db.database import Database
from gemmtune.db.models import snapshots, validations, winners

# From a forced family, if any, and what is blocked, to a problem's default, if any kernel is left.
DefaultOf = Callable[[str | None, frozenset[Candidate]], Candidate | None]


@dataclass(frozen=True)
class Listing:
    """A snapshot's summary. It is `validated` if its latest validation ran and passed all of it."""

    name: str
    digest: str
    winners: int
    created_at: float
    validated: bool


@dataclass(frozen=True)
class Rollback:
    """A rollback's result: the snapshot's winners that were `kept`, `restored` or `blocked`.

    `undo` names a snapshot of what was served before, unless nothing changed. Where only validated
    winners are served, `held_back` of those kept or restored wait for a validation. `stale`
    counts the problems that are left with a winner which an upgrade has voided.
    """

    kept: int
    restored: int
    blocked: int
    withdrawn: int
    undo: str | None
    held_back: int = 0
    stale: int = 0


@dataclass(frozen=True)
class Stored:
    """A snapshot's row, less its file. With no `digest`, that is yet to be made from `tick`."""

    name: str
    digest: str
    winners: int
    created_at: float
    tick: int | None
    validated_only: bool


_STORED = select(*snapshots.c[tuple(Stored.__annotations__)])


def standing(
    connection: Connection, tick: int, validated_only: bool = False, site: Site | None = None
) -> list[Winner]:
    """Read the winners that some target was served at `tick`, oldest first: all, or one site's."""
    ids = _standing_ids(tick, validated_only)
    if site is not None:
        ids = ids.where(winners.c.site_key == site.key)
    return rows.read_winners(connection, ids, site)


def capture(database: Database, name: str) -> Snapshot:
    """Take a snapshot of what is served now, under the stored policy, without storing it."""
    with database.read() as connection:
        now = clock.now(connection)
        return _as_of(connection, name, time.time(), now.tick, now.validated_only)


@collector_paused()
def create(database: Database, name: str) -> Listing:
    """Store a snapshot of what is served now. Raises `ConflictError` if the name is taken."""
    with database.read() as connection:
        if _find(connection, name):
            raise _taken(name)
        now = clock.now(connection)
        snapshot = _as_of(connection, name, time.time(), now.tick, now.validated_only)
    return add(database, snapshot, tick=now.tick, validated_only=now.validated_only)


def add(database: Database, snapshot: Snapshot, **place: Any) -> Listing:
    """Store a snapshot. Raises `ConflictError` if one with other winners or blocks has its name.

    `place` has the `tick` and the policy of one that this database made.
    """
    values = {"name": snapshot.name, "created_at": snapshot.created_at, **_file_values(snapshot)}
    with database.write() as connection:
        if not (known := _find(connection, snapshot.name)):
            connection.execute(snapshots.insert(), values | place)
    if known and not load(database, snapshot.name).is_same_as(snapshot):
        raise _taken(snapshot.name)
    return listing(database, snapshot.name)


def name_moment(connection: Connection, moment: clock.Moment) -> str:
    """Return the name of a snapshot of this moment, adding a row with no file if there is none."""
    c = snapshots.c
    same = select(c.name).where((c.tick == moment.tick) | (c.restored == moment.tick))
    if known := connection.scalar(same.order_by(c.name).limit(1)):
        return str(known)
    name = f"before-rollback-{moment.tick}"
    while _find(connection, name):  # another database's undo was imported
        name += "_"
    values = {"name": name, "digest": "", "winners": 0, "content": b"", "created_at": time.time()}
    place = {"tick": moment.tick, "validated_only": moment.validated_only}
    connection.execute(snapshots.insert(), values | place)
    return name


def note_restored(connection: Connection, name: str) -> None:
    """Record that exactly this snapshot is served now, so that it can be the next undo."""
    this = snapshots.update().where(snapshots.c.name == name)
    connection.execute(this.values(restored=clock.now(connection).tick))


def stored(connection: Connection, name: str) -> Stored:
    """Read a snapshot's row. Raises `NotFoundError` if there is none."""
    files.check_name(name)
    if found := _find(connection, name):
        return found
    raise _unknown(name)


def count(connection: Connection, it: Stored) -> int:
    """How many winners the snapshot has."""
    if it.digest:
        return it.winners
    ids = _standing_ids(it.tick, it.validated_only).subquery()
    return connection.execute(select(func.count()).select_from(ids)).scalar_one()


def listed(database: Database, name: str | None = None) -> list[Listing]:
    """Summarise every snapshot, newest first, or only the one that is named."""
    c = validations.c
    judged = select(c.complete).where(
        c.snapshot == snapshots.c.name, c.state.in_(("passed", "failed"))
    )
    validated = judged.order_by(c.id.desc()).limit(1).scalar_subquery().label("validated")
    statement = _STORED.add_columns(validated).order_by(snapshots.c.created_at.desc())
    if name is not None:
        statement = statement.where(snapshots.c.name == name)
    with database.read() as connection:
        found = connection.execute(statement).all()
    listings = []
    for row in found:
        file = row._asdict() if row.digest else _make_file(database, row.name)
        head = row.name, file["digest"], file["winners"], row.created_at
        listings.append(Listing(*head, bool(row.validated)))
    return listings


def listing(database: Database, name: str) -> Listing:
    for entry in listed(database, name):
        return entry
    raise _unknown(name)


def content(database: Database, name: str) -> bytes:
    """The bytes of a snapshot's file."""
    with database.read() as connection:
        if stored(connection, name).digest:
            return _content(connection, name)
    return zlib.decompress(_make_file(database, name)["content"])


def load(database: Database, name: str) -> Snapshot:
    with database.read() as connection:
        return read(connection, name)


def read(connection: Connection, name: str) -> Snapshot:
    """Load a snapshot inside a transaction."""
    it = stored(connection, name)
    if it.digest or it.tick is None:
        return files.decode(_content(connection, name), f"the snapshot {name}")
    return _as_of(connection, name, it.created_at, it.tick, it.validated_only)


def holding(database: Database, block: Block, default_of: DefaultOf | None = None) -> list[str]:
    """The snapshots that give a pinned job this candidate on this problem, newest first.

    It may be the problem's own winner there, one that is borrowed from a near bucket or, given
    `default_of`, the default where no winner reaches.
    """
    with database.read() as connection:
        found = connection.execute(_STORED.order_by(snapshots.c.created_at.desc())).all()
        parts = [_site_part(connection, Stored(*row), block.problem.site) for row in found]
    return [
        part.name
        for part in parts
        if part and any(_gives(part, it, default_of) for it in _on_each_target(block, part))
    ]


def _on_each_target(block: Block, part: Snapshot) -> list[Block]:
    """The block on its own target, and on each of the snapshot's where it holds."""
    targets = dict.fromkeys([block.target, *(winner.target for winner in part.winners)])
    return [dataclasses.replace(block, target=it) for it in targets if block.holds_on(it)]


def _site_part(connection: Connection, it: Stored, site: Site) -> Snapshot | None:
    """The snapshot cut down to one site, or `None` if it is damaged and so cannot be pinned."""
    if it.tick is not None:
        return _as_of(connection, it.name, it.created_at, it.tick, it.validated_only, site)
    with contextlib.suppress(InputError, StoreError):
        return files.site_part(_content(connection, it.name), site)
    return None


def _gives(part: Snapshot, block: Block, default_of: DefaultOf | None) -> bool:
    """Whether a job that is pinned to this snapshot could run the block's candidate."""
    excluded = block.beside(part.blocks)
    held = [w for w in part.winners if not block.target.mismatch(w.target, w.candidate.family)]
    # Where a family is forced, or the others have changed, only this one's winners count.
    for family in (None, block.candidate.family):
        among = (w for w in held if family in (None, w.candidate.family))
        by_bucket = {winner.problem.bucket: winner.candidate for winner in among}
        usable = [bucket for bucket, candidate in by_bucket.items() if candidate not in excluded]
        if nearest := nearest_tuned(block.problem.bucket, usable):
            if by_bucket[nearest] == block.candidate:
                return True
        # A job that forces the library gets its one config, whatever the snapshot has.
        elif default_of and family != LIBRARY and default_of(family, excluded) == block.candidate:
            return True
    return False


def _standing_ids(tick: int | None, validated_only: bool) -> rows.AnySelect:
    c = winners.c
    latest = select(func.max(c.id)).where(clock.served(tick, validated_only))
    return latest.group_by(c.site_key, c.bucket, c.family_key)


def _as_of(
    connection: Connection,
    name: str,
    created_at: float,
    tick: int,
    validated_only: bool,
    site: Site | None = None,
) -> Snapshot:
    """Build the snapshot of what was served at `tick`, whole or cut down to one site."""
    held = standing(connection, tick, validated_only, site)
    return Snapshot(name, created_at, (*held,), (*blocklist.standing(connection, tick, site),))


def _find(connection: Connection, name: str) -> Stored | None:
    row = connection.execute(_STORED.where(snapshots.c.name == name)).first()
    return Stored(*row) if row else None


def _file_values(snapshot: Snapshot) -> dict[str, Any]:
    packed = zlib.compress(files.encode(snapshot))
    return {"digest": snapshot.digest, "winners": len(snapshot.winners), "content": packed}


@collector_paused()
def _make_file(database: Database, name: str) -> dict[str, Any]:
    """Build the file columns of a snapshot that has only a tick, and store them if possible."""
    values = _file_values(load(database, name))
    with contextlib.suppress(StoreError), database.write() as connection:
        connection.execute(snapshots.update().where(snapshots.c.name == name).values(values))
    return values


def _content(connection: Connection, name: str) -> bytes:
    packed = connection.scalar(select(snapshots.c.content).where(snapshots.c.name == name))
    try:
        return zlib.decompress(packed)
    except (zlib.error, TypeError):
        raise StoreError(
            f"the snapshot {name} is damaged in the database: import its file under another name"
        ) from None


def _taken(name: str) -> ConflictError:
    return ConflictError(f"the snapshot {name} exists, and never changes: choose another name")


def _unknown(name: str) -> NotFoundError:
    return NotFoundError(f"there is no snapshot {name}: `gemmtune snapshot list` shows them")
