"""The logical clock that counts changes to what is served. A stamp names one tick of it.

A promotion, a retraction, a block, a validation, a rollback and a change of policy each take the
next tick. Rows keep those ticks, so what was served at any tick can be read for ever.
"""

import time
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, select

from gemmtune.core.errors import InputError
from gemmtune.core.wire import Withdrawals
from gemmtune.db.database import Database
from gemmtune.db.models import clock, winners

# The bits above these tell one database's stamps from another's. The whole fits in a JSON number.
_TICK_BITS = 33

_READ = select(
    *clock.c["origin", "tick", "identity", "validated_only", "rollback_tick", "rollback_ms"]
)
_READ_SQL = str(_READ)


class Moment(NamedTuple):
    """A reading of the clock: the stamp, the database's identity, policy and latest rollback."""

    stamp: int
    database: str
    validated_only: bool
    rollback_tick: int
    rollback_ms: int

    @property
    def tick(self) -> int:
        return tick_of(self.stamp)

    def has_same_rollback(self, other: "Moment") -> bool:
        return (self.rollback_tick, self.rollback_ms) == (other.rollback_tick, other.rollback_ms)

    def withdrawals(self, stamp: int, validated_only: bool) -> Withdrawals:
        """The `withdrawals` field of an answer as of `stamp`.

        A stamp from before the latest rollback gets an earlier time, so that the rollback is still
        news to the job later.
        """
        is_before = tick_of(stamp) < self.rollback_tick
        return Withdrawals(self.rollback_ms - is_before, validated_only)


def advance(connection: Connection, ticks: int = 1) -> int:
    """Advance the clock, and return its new tick."""
    statement = clock.update().values(tick=clock.c.tick + ticks).returning(clock.c.tick)
    tick: int = connection.execute(statement).scalar_one()
    return tick


def now(connection: Connection) -> Moment:
    return _moment_of(*connection.execute(_READ).one())


def glance(database: Database) -> Moment | None:
    """Read the clock without blocking. Returns `None` if that is not possible."""
    row = database.glance(_READ_SQL)
    return _moment_of(*row) if row else None


def set_policy(connection: Connection, validated_only: bool) -> None:
    """Serve only validated winners from the next tick on, or all of them."""
    change = clock.update().values(validated_only=validated_only, tick=clock.c.tick + 1)
    connection.execute(change.where(clock.c.validated_only != validated_only))


def note_rollback(connection: Connection) -> int:
    """Take a tick for a rollback, and return it."""
    at_ms = max(int(1000 * time.time()), now(connection).rollback_ms + 1)
    tick = advance(connection)
    connection.execute(clock.update().values(rollback_tick=tick, rollback_ms=at_ms))
    return tick


def _moment_of(
    origin: int, tick: int, identity: str, validated_only: int, *rollback: int
) -> Moment:
    return Moment((origin << _TICK_BITS) + tick, identity, bool(validated_only), *rollback)


def chosen(latest: int, wanted: int | None) -> int:
    """The stamp to answer at: `wanted`, which must be this database's, or else `latest`."""
    if wanted is not None and not latest - tick_of(latest) <= wanted <= latest:
        raise InputError(
            f"the stamp {wanted} is from another database, or this one was restored since: "
            "look up with no stamp to get a new one"
        )
    return latest if wanted is None else wanted


def tick_of(stamp: int) -> int:
    return stamp & ((1 << _TICK_BITS) - 1)


def served(
    tick: int | ColumnElement[int] | None = None, validated: bool = False
) -> ColumnElement[bool]:
    """The SQL condition that a winner was promoted and not withdrawn, at `tick` or now.

    With `validated`, it must also have been validated. Of a problem's rows that meet the condition,
    the latest is the one that jobs get.
    """
    c = winners.c
    if tick is None:
        return (
            c.retracted.is_(None) & c.validated.is_not(None) if validated else c.retracted.is_(None)
        )
    stood = (c.id <= tick) & (c.retracted.is_(None) | (c.retracted > tick))
    return stood & (c.validated <= tick) if validated else stood
