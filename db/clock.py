"""The count of changes to what is served, and the stamps that name one moment of it.

A promotion, a retraction and a validation each take the next tick. Rows keep those ticks, so what
was served at any tick can be read for ever.
"""

from sqlalchemy import ColumnElement, Connection, select

from gemmtune.core.errors import InputError
from gemmtune.db.database import Database
from gemmtune.db.models import clock, winners

# The bits above these tell one database's stamps from another's. The whole fits in a JSON number.
_TICK_BITS = 33

_READ = select(clock.c.origin, clock.c.tick)
_READ_SQL = str(_READ)


def advance(connection: Connection, ticks: int = 1) -> int:
    """Take ticks, and return the last of them."""
    statement = clock.update().values(tick=clock.c.tick + ticks).returning(clock.c.tick)
    tick: int = connection.execute(statement).scalar_one()
    return tick


def stamp(connection: Connection) -> int:
    """The stamp of now."""
    return _stamp_of(*connection.execute(_READ).one())


def glance(database: Database) -> int | None:
    """The stamp of now, if that needs no wait."""
    row = database.glance(_READ_SQL)
    return _stamp_of(*row) if row else None


def _stamp_of(origin: int, tick: int) -> int:
    return (origin << _TICK_BITS) + tick


def chosen(now: int, wanted: int | None) -> int:
    """`now` or, once it is known to be one of the same database's stamps, `wanted`."""
    if wanted is not None and not now - tick_of(now) <= wanted <= now:
        raise InputError(
            f"the stamp {wanted} is from another database, or this one was restored since: "
            "look up with no stamp to get a new one"
        )
    return now if wanted is None else wanted


def tick_of(stamp: int) -> int:
    return stamp & ((1 << _TICK_BITS) - 1)


def served(
    tick: int | ColumnElement[int] | None = None, validated: bool = False
) -> ColumnElement[bool]:
    """Whether a winner's row stood at `tick`, or stands now. Of those, the latest is served."""
    c = winners.c
    if tick is None:
        return (
            c.retracted.is_(None) & c.validated.is_not(None) if validated else c.retracted.is_(None)
        )
    stood = (c.id <= tick) & (c.retracted.is_(None) | (c.retracted > tick))
    return stood & (c.validated <= tick) if validated else stood
