"""Copying one database into another, such as SQLite into PostgreSQL."""

from sqlalchemy import Connection, Table, func, select

from gemmtune.core.errors import InputError
from gemmtune.db import models
from gemmtune.db.database import Database

_BATCH = 1000


def copy(source: Database, destination: Database) -> dict[str, int]:
    """Copy every row as of one moment, in one transaction, and return each table's count.

    Ids and the clock are kept, so stamps and job ids stay valid.
    """
    tables = models.metadata.sorted_tables
    with source.read() as reader, destination.write() as writer:
        for table in tables:
            if table is not models.clock and writer.execute(select(table).limit(1)).first():
                raise InputError(f"the database {destination.name} is in use: name an empty one")
        writer.execute(models.clock.delete())
        return {table.name: _copy_table(reader, writer, table) for table in tables}


def _copy_table(reader: Connection, writer: Connection, table: Table) -> int:
    count = 0
    for batch in reader.execute(select(table).execution_options(yield_per=_BATCH)).partitions():
        writer.execute(table.insert(), [row._asdict() for row in batch])
        count += len(batch)
    if count and "id" in table.c and writer.dialect.name == "postgresql":
        sequence = func.pg_get_serial_sequence(table.name, "id")
        writer.execute(select(func.setval(sequence, func.max(table.c.id))))
    return count
