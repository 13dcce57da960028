"""Sites' winners kept in memory, so that a lookup need read only the clock."""

import threading
from collections import OrderedDict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, select

from gemmtune.db import clock
from gemmtune.db.database import Database
from gemmtune.db.models import winners

MAX_ENTRIES = 400_000
_VIEWS_A_SITE = 16
_PROMOTED = select(winners.c.site_key).where(winners.c.id > bindparam("tick"))
_PROMOTED_SQL = "SELECT group_concat(site_key) FROM winners WHERE id > ? AND id <= ?"
_FEW = 64

View = tuple[str, bool]  # a target's key, and whether only validated winners count


class Entries(NamedTuple):
    """A site's winners as they are sent. As objects, they would slow each garbage collection."""

    buckets: tuple[int, ...]
    json: bytes


class Recall:
    """Never stale, whichever process writes: each lookup first drops what has changed.

    What is kept with a stamp holds from then until the latest stamp seen.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._stamp = 0
        self._sites: OrderedDict[str, dict[View, tuple[int, Entries]]] = OrderedDict()
        self._size = 0
        self.clearings = 0  # how many times everything has been dropped

    @property
    def is_half_full(self) -> bool:
        return 2 * self._size > MAX_ENTRIES

    def catch_up(self, connection: Connection) -> int:
        """The stamp of now. This must be the first statement of its transaction."""
        known = self._stamp
        now = clock.stamp(connection)
        if now == known:
            return now
        promoted: list[str] = []
        if known and 0 < now - known <= MAX_ENTRIES:
            promoted += connection.scalars(_PROMOTED, {"tick": clock.tick_of(known)})
        with self._lock:
            if len(promoted) != now - known:  # a retraction, a validation or a restored database
                self._sites.clear()
                self._stamp, self._size = now, 0
                self.clearings += 1
            elif self._stamp < known:  # another thread has just gone back
                return now
            for site_key in promoted:
                self._drop(site_key)
            self._stamp = max(self._stamp, now)
        return now

    def catch_up_at_a_glance(self, database: Database) -> int | None:
        """The stamp of now, if that needs no wait, and only a few promotions are new."""
        known, now = self._stamp, clock.glance(database)
        if now is None or now == known:
            return now
        if not (known and 0 < now - known <= _FEW):
            return None
        row = database.glance(_PROMOTED_SQL, clock.tick_of(known), clock.tick_of(now))
        promoted = row[0].split(",") if row and row[0] else []
        with self._lock:
            if len(promoted) != now - known or self._stamp != known:
                return None
            for site_key in promoted:
                self._drop(site_key)
            self._stamp = now
        return now

    def get(self, site_keys: Collection[str], view: View, stamp: int) -> dict[str, Entries]:
        found = {}
        with self._lock:
            for site_key in site_keys:
                kept = self._sites.get(site_key, {}).get(view)
                if kept and kept[0] <= stamp <= self._stamp:
                    found[site_key] = kept[1]
                    self._sites.move_to_end(site_key)
        return found

    def keep(self, read: Mapping[str, Entries], view: View, stamp: int) -> None:
        with self._lock:
            if stamp != self._stamp:
                return  # they may have changed since
            for site_key, entries in read.items():
                views = self._drop(site_key) | {view: (stamp, entries)}
                self._sites[site_key] = views = dict([*views.items()][-_VIEWS_A_SITE:])
                self._size += _size_of(views)
            while self._size > MAX_ENTRIES:
                self._drop(next(iter(self._sites)))

    def _drop(self, site_key: str) -> dict[View, tuple[int, Entries]]:
        views = self._sites.pop(site_key, {})
        self._size -= _size_of(views)
        return views


def _size_of(views: Mapping[View, tuple[int, Entries]]) -> int:
    return sum(
        4 + len(entries.buckets) for _, entries in views.values()
    )  # an empty site takes room too
