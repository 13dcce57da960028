"""Which schema a database has, and bringing it up to date."""

import threading
from importlib import resources

from sqlalchemy import Connection, column, inspect, select, table

from gemmtune.core.errors import StoreError
from gemmtune.db.database import Database

# Listed here so that opening a database that is up to date never imports Alembic.
REVISIONS = ("0001", "0002", "0003", "0004")
# Under Alembic's usual name, another program's database would look like a newer one of ours.
VERSION_TABLE = "gemmtune_version"

_alembic_lock = threading.Lock()  # Alembic keeps the running migration in module globals


def revision_of(database: Database) -> str | None:
    """The database's schema revision, or `None` if it is empty. An unknown one is refused."""
    with database.read() as connection:
        return _revision(connection, database.name)


def migrate(database: Database) -> None:
    """Create or upgrade the tables in one transaction, which other openers wait for."""
    from alembic import command
    from alembic.config import Config

    with (
        _alembic_lock,
        resources.as_file(resources.files("gemmtune.db") / "migrations") as scripts,
        database.write() as connection,
    ):
        if _revision(connection, database.name) != REVISIONS[-1]:
            config = Config(attributes={"connection": connection})
            config.set_main_option("script_location", str(scripts).replace("%", "%%"))
            command.upgrade(config, REVISIONS[-1])


def _revision(connection: Connection, name: str) -> str | None:
    """Read the schema revision, and refuse another program's or a newer release's tables."""
    tables = inspect(connection).get_table_names()
    if not tables:
        return None
    if VERSION_TABLE not in tables:
        raise StoreError(f"the database {name} holds another program's tables: name an empty one")
    revision = connection.scalar(select(column("version_num")).select_from(table(VERSION_TABLE)))
    if revision not in REVISIONS:
        raise StoreError(
            f"the database {name} has schema {revision!r}, newer than this gemmtune's "
            f"{REVISIONS[-1]!r}: upgrade gemmtune, or name another database"
        )
    return str(revision)
