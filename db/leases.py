"""Telling when a lease has run out, without trusting any wall clock.

A holder changes its rows' `lease_until` each time that it renews them. Whoever sees one value stay
for a whole lease, by its own monotonic clock, may take the row. So a clock that steps either way,
or two machines whose clocks differ, neither strand a task nor take one from a live worker.
"""

import threading
import time
from typing import Any

from sqlalchemy import Column, ColumnElement, Connection, select


class LeaseWatch:
    """Remembers when this process first saw each lease of one database."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._first_seen: dict[Column[Any], dict[float, float]] = {}

    def free(
        self,
        connection: Connection,
        lease: Column[Any],
        unfinished: ColumnElement[bool],
        lease_s: float,
    ) -> ColumnElement[bool]:
        """The SQL condition that nobody holds a row. It stays right in a later transaction."""
        held = select(lease).where(unfinished, lease.is_not(None)).distinct()
        values = connection.scalars(held).all()
        with self._lock:
            now, before = time.monotonic(), self._first_seen.get(lease, {})
            seen = self._first_seen[lease] = {value: before.get(value, now) for value in values}
        lapsed = [value for value, since in seen.items() if now - since >= lease_s]
        return lease.is_(None) | lease.in_(lapsed)
