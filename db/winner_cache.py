"""An in-memory cache of sites' winners, so that a lookup need read only the clock."""

import contextlib
import threading
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from sqlalchemy import BigInteger, Connection, bindparam, literal_column, select, union_all

from gemmtune.db import clock
from gemmtune.db.database import Database
from gemmtune.db.models import blocks, winners

MAX_ENTRIES = 400_000
MAX_CHANGES = 8192  # rows: after more, forgetting everything delays a lookup less than reading them
_FEW_CHANGES = 64  # which are read on the event loop
_VIEWS_A_SITE = 16

_TICK = bindparam("tick", type_=BigInteger)
# The site of each row that has changed since a tick. Each part reads an index.
CHANGED_SITES = union_all(
    *(
        select(tick.table.c.site_key).where(tick > _TICK)
        for tick in (winners.c.id, winners.c.retracted, winners.c.validated, blocks.c.id)
    )
)
_FEW_CHANGED = CHANGED_SITES.limit(literal_column(str(_FEW_CHANGES + 1)))
_FEW_CHANGED_SQL = f"SELECT coalesce(group_concat(site_key), '') FROM ({_FEW_CHANGED})"

View = tuple[str, bool]  # a target's key, and whether only validated winners count


class Entries(NamedTuple):
    """A site's winners and blocks as JSON, since as objects they would slow garbage collection.

    `buckets` are those with a winner, and `json` holds an answer's `winners` and `blocked` fields.
    """

    buckets: tuple[int, ...]
    blocks: int
    json: bytes


class WinnerCache:
    """An LRU cache of sites' entries, which is never stale, whichever process writes.

    Each lookup first catches up with the clock, which drops the sites that have changed. An entry
    that was kept with a stamp therefore holds from then until the latest stamp seen.
    """

    def __init__(self, stamp: int = 0) -> None:
        self._lock = threading.Lock()
        self._stamp = stamp
        self._expected: tuple[clock.Moment, WinnerCache] | None = None
        self._sites: OrderedDict[str, dict[View, tuple[int, Entries]]] = OrderedDict()
        self._size = 0
        self._changed: set[str] | None = None  # since `take_changes`; `None` stands for all

    @property
    def is_half_full(self) -> bool:
        return 2 * self._size > MAX_ENTRIES

    def catch_up(self, connection: Connection) -> clock.Moment:
        """Drop what has changed, and return the clock. Call it first in its transaction."""
        known, now = self._stamp, clock.now(connection)
        if now.stamp == (known := self._past_rollback(known, now)):
            return now
        changed = None
        if _follows(now, known):
            values = {"tick": clock.tick_of(known)}
            changed = connection.scalars(CHANGED_SITES.limit(MAX_CHANGES + 1), values).all()
        with self._lock:
            if changed is not None and now.stamp <= self._stamp != known:
                return now  # another thread has caught up, and what it has kept since holds
            if changed is None or len(changed) > MAX_CHANGES:
                self._sites.clear()
                self._stamp, self._size = now.stamp, 0
                self._changed = None
            elif self._stamp >= known:  # or else another thread has just gone back
                self._advance(now, changed)
        return now

    def catch_up_at_a_glance(self, database: Database) -> clock.Moment | None:
        """Catch up without blocking. Returns `None` if that would wait, or much has changed."""
        known, now = self._stamp, clock.glance(database)
        if now is None or now.stamp == (known := self._past_rollback(known, now)):
            return now
        if not _follows(now, known):
            return None
        if (row := database.glance(_FEW_CHANGED_SQL, tick=clock.tick_of(known))) is None:
            return None
        changed = row[0].split(",") if row[0] else []
        with self._lock:
            if len(changed) > _FEW_CHANGES or self._stamp != known:
                return None
            self._advance(now, changed)
        return now

    def _advance(self, now: clock.Moment, changed: Collection[str]) -> None:
        for site_key in set(changed):
            self._drop(site_key)
        if self._changed is not None:
            self._changed.update(changed)
        self._stamp = max(self._stamp, now.stamp)

    def take_changes(self) -> set[str] | None:
        """The sites that have changed since the last call, or `None` if any may have."""
        with self._lock:
            changed, self._changed = self._changed, set()
        return changed

    def get(self, site_keys: Collection[str], view: View, stamp: int) -> dict[str, Entries]:
        """The cached entries of these sites that hold at `stamp`."""
        found = {}
        with self._lock:
            for site_key in site_keys:
                since, entries = self._sites.get(site_key, {}).get(view, (0, None))
                if entries and since <= stamp <= self._stamp:
                    found[site_key] = entries
                    self._sites.move_to_end(site_key)
        return found

    def keep(self, read: Mapping[str, Entries], view: View, stamp: int) -> None:
        """Cache entries that were read at `stamp`, and evict the least recently used."""
        with self._lock:
            if stamp != self._stamp:
                return  # they may have changed since
            for site_key, entries in read.items():
                views = self._drop(site_key) | {view: (stamp, entries)}
                self._sites[site_key] = views = dict([*views.items()][-_VIEWS_A_SITE:])
                self._size += _size_of(views)
            while self._size > MAX_ENTRIES:
                self._drop(next(iter(self._sites)))

    @contextlib.contextmanager
    def expecting(
        self, after: clock.Moment, changed: Collection[str], successor: "WinnerCache"
    ) -> Iterator[None]:
        """Within the block, adopt `successor`'s entries once the rollback to `after` is seen.

        This must have caught up with the moment just before that rollback. The successor has what
        the `changed` sites will serve, and is given the other sites here.
        """
        with self._lock:
            sites = self._sites.copy()
        for site_key, views in reversed(sites.items()):
            if site_key not in changed and successor._size + _size_of(views) <= MAX_ENTRIES:
                successor._sites[site_key] = views
                successor._sites.move_to_end(site_key, last=False)
                successor._size += _size_of(views)
        successor._changed = {key for key in changed if key not in successor._sites}
        self._expected = expected = after, successor
        try:
            yield
        finally:
            with self._lock:
                if self._expected is expected:
                    self._expected = None

    def _past_rollback(self, known: int, now: clock.Moment) -> int:
        """Adopt the successor if the expected rollback has happened. Returns the new `known`."""
        if (expected := self._expected) is None:
            return known
        after, successor = expected
        if not now.has_same_rollback(after) or known >= after.stamp:
            return known
        with self._lock:
            if self._stamp < after.stamp:
                # An exchange, so that a lookup does not pay for freeing the old sites.
                self._sites, successor._sites = successor._sites, self._sites
                self._stamp, self._size = after.stamp, successor._size
                if self._changed is not None:
                    self._changed.update(successor._changed or ())
        return after.stamp

    def _drop(self, site_key: str) -> dict[View, tuple[int, Entries]]:
        views = self._sites.pop(site_key, {})
        self._size -= _size_of(views)
        return views


def _follows(now: clock.Moment, stamp: int) -> bool:
    """Whether `stamp` is an earlier one of the same database, which was not restored since."""
    return now.stamp - now.tick <= stamp < now.stamp


def _size_of(views: Mapping[View, tuple[int, Entries]]) -> int:
    # An empty site takes room too.
    return sum(4 + len(entries.buckets) + entries.blocks for _, entries in views.values())
