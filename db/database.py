"""Connections and transactions. Every failure in them is raised as a `StoreError`."""

import json
import math
import operator
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Engine, QueuePool, create_engine, make_url
from sqlalchemy.exc import ArgumentError, SQLAlchemyError

from gemmtune.core.errors import StoreError, first_line
from gemmtune.db.leases import LeaseWatch

WRITER_WAIT_S = 30.0
READER_WAIT_S = 0.2  # a user's job would rather run its default than wait

_IF_DAMAGED = "; restore it, move it away, or name another"
_SMALLEST_SQLITE_BYTES = 512
_BULK_CACHE_KIB = 256 << 10
_POSTGRES_WRITE_LOCK = 0x67656D6D
# Without these, a server or a peer that has vanished is waited for as long as TCP likes.
_POSTGRES_PATIENCE = {
    "connect_timeout": "5",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "tcp_user_timeout": "30000",
}
_POSTGRES_HAS_WRITER = f"SELECT NOT pg_try_advisory_xact_lock_shared({_POSTGRES_WRITE_LOCK})"
_POSTGRES_BEGIN = (
    f"SET LOCAL lock_timeout = '{WRITER_WAIT_S:g}s';"
    "SET LOCAL idle_in_transaction_session_timeout = '120s';"
    f"SELECT pg_advisory_xact_lock({_POSTGRES_WRITE_LOCK})"
)


class Database:
    """A pool of connections to one database, safe to share between threads."""

    def __init__(self, url: str, *, read_only: bool = False) -> None:
        self._url = _parse(url)
        self._sqlite = self._url.get_backend_name() == "sqlite"
        self._read_only = read_only
        # SQLite's busy handler polls, so threads take their turns here instead.
        self._writing = threading.Lock()
        self._glancing = threading.Lock()
        self._glancer: sqlite3.Connection | None = None
        self._pragmas = ["foreign_keys=ON"]
        self.leases = LeaseWatch()
        self.name = self._url.set(query={}).render_as_string(hide_password=True)
        self.path: Path | None = None
        with self._reporting("open"):
            if self._sqlite and self._url.database not in (None, "", ":memory:"):
                self.path = Path(self._url.database or "").expanduser().absolute()
                self.name = str(self.path)
                _refuse_stub(self.path)
            self._engine = self._sqlite_engine() if self._sqlite else self._server_engine()

    @property
    def url(self) -> str | None:
        """The URL, with its password, for another process to open. One in memory has none."""
        if self._sqlite:
            url = self.path and self._url.set(database=str(self.path))
            return url.render_as_string() if url else None
        return self._url.render_as_string(hide_password=False)

    def absent(self) -> bool:
        """Whether this is a SQLite database that nobody has made yet."""
        with self._reporting("open"):
            return self._sqlite and not (self.path and self.path.exists())

    def make_folder(self) -> None:
        if self.path:
            with self._reporting("create"):
                self.path.parent.mkdir(parents=True, exist_ok=True)

    def check(self) -> None:
        """Refuse a SQLite file with a damaged page, which a write could make worse."""
        if self.path:
            with self.read() as connection:
                verdict = connection.exec_driver_sql("PRAGMA quick_check(1)").scalar_one()
            if verdict != "ok":
                cause = verdict.splitlines()[-1]
                raise StoreError(f"the database {self.name} is damaged ({cause}){_IF_DAMAGED}")

    def use_wal(self) -> None:
        """Switch SQLite to WAL, so that reads never wait. This writes, so `check` first."""
        if self.path is None:
            return
        deadline = time.monotonic() + WRITER_WAIT_S
        with self._reporting("open"), self._engine.connect() as connection:
            while True:
                try:
                    connection.exec_driver_sql("PRAGMA journal_mode=WAL")
                    return
                except SQLAlchemyError as error:
                    # This pragma can fail at once, without waiting for the busy timeout.
                    if "locked" not in str(error) or time.monotonic() > deadline:
                        raise
                    time.sleep(0.02)

    @contextmanager
    def read(self) -> Iterator[Connection]:
        """Open a read transaction, whose statements all see the same moment."""
        with self._reporting("read"), self._engine.connect() as connection:
            if self._sqlite:
                connection.exec_driver_sql("BEGIN")
            else:
                connection.execution_options(isolation_level="REPEATABLE READ")
            yield connection

    def glance(self, sql: str, **values: int) -> Any:
        """Fetch a statement's first row from a SQLite file without blocking, or else `None`."""
        if self.path is None or not self._glancing.acquire(blocking=False):
            return None
        try:
            self._glancer = self._glancer or sqlite3.connect(
                f"{self.path.as_uri()}?mode=ro", uri=True, timeout=0, check_same_thread=False
            )
            return next(iter(self._glancer.execute(sql, values).fetchall()), None)
        except sqlite3.Error:
            return None  # `read` waits, or says what is wrong
        finally:
            self._glancing.release()

    @contextmanager
    def write(self) -> Iterator[Connection]:
        """Open a write transaction. Writers take turns, so a row cannot change once read."""
        if self._read_only:
            raise StoreError(f"the database {self.name} was opened read-only")
        with self._reporting("write"), self._writing, self._engine.begin() as connection:
            connection.exec_driver_sql("BEGIN IMMEDIATE" if self._sqlite else _POSTGRES_BEGIN)
            yield connection

    def prepare_for_bulk(self) -> None:
        """Set SQLite up for a process that makes one large change. Call it before any use.

        Changed pages stay in memory until the commit, and others fold the log into the file.
        """
        self._pragmas += [
            f"cache_size=-{_BULK_CACHE_KIB}",
            "temp_store=MEMORY",
            "wal_autocheckpoint=0",
        ]

    def has_writer(self) -> bool:
        """Whether `write` would have to wait for another thread or process. This never waits."""
        if self._writing.locked():
            return True
        if not self._sqlite:
            with self.read() as connection:
                return bool(connection.exec_driver_sql(_POSTGRES_HAS_WRITER).scalar())
        if self.path is None:
            return False
        address = f"{self.path.as_uri()}?mode=rw"
        try:
            with closing(sqlite3.connect(address, uri=True, timeout=0)) as probe:
                probe.execute("BEGIN IMMEDIATE")
        except sqlite3.Error as error:
            return error.sqlite_errorname.startswith("SQLITE_BUSY")  # `write` names any other
        return False

    def close(self) -> None:
        with self._glancing:  # first, since only a writer can fold the log into the file
            if self._glancer:
                self._glancer.close()
            self._glancer = None
        self._engine.dispose()

    def _sqlite_engine(self) -> Engine:
        # A database in memory lives and dies with its only connection.
        size, overflow = (8, -1) if self.path else (1, 0)
        return create_engine(
            "sqlite://",
            creator=self._connect_sqlite,
            poolclass=QueuePool,
            pool_size=size,
            max_overflow=overflow,
            json_deserializer=_json_or_none,
        )

    def _connect_sqlite(self) -> sqlite3.Connection:
        """Open one SQLite connection for the pool, with our pragmas and an `ln` function."""
        mode, wait_s = ("ro", READER_WAIT_S) if self._read_only else ("rwc", WRITER_WAIT_S)
        connection = sqlite3.connect(
            f"{self.path.as_uri()}?mode={mode}" if self.path else ":memory:",
            uri=True,
            timeout=wait_s,
            isolation_level=None,  # the driver's own transactions would leave out DDL and reads
            check_same_thread=False,
        )
        connection.text_factory = operator.methodcaller("decode", "utf-8", "replace")
        for pragma in self._pragmas:
            connection.execute(f"PRAGMA {pragma}")
        try:
            connection.execute("SELECT ln(1)")
        except sqlite3.OperationalError:  # it was built without its mathematical functions
            connection.create_function("ln", 1, lambda x: x and math.log(x), deterministic=True)
        return connection

    def _server_engine(self) -> Engine:
        """Create the PostgreSQL engine, with timeouts unless the URL sets its own."""
        try:
            return create_engine(
                self._url.set(query={**_POSTGRES_PATIENCE, **self._url.query}),
                pool_pre_ping=True,
                json_deserializer=_json_or_none,
                # Prepared statements break behind a pooler, and cannot be several in one string.
                connect_args={"prepare_threshold": None},
            )
        except ImportError:
            raise StoreError(f"{self.name} needs psycopg: install gemmtune[postgres]") from None

    @contextmanager
    def _reporting(self, verb: str) -> Iterator[None]:
        """Turn the block's errors into a `StoreError` that hides the password."""
        try:
            yield
        except (SQLAlchemyError, OSError) as error:
            cause = first_line(getattr(error, "orig", None) or error)
            if self._url.password:
                cause = cause.replace(self._url.password, "***")
            if "not a database" in cause or "malformed" in cause:
                cause += _IF_DAMAGED
            raise StoreError(f"cannot {verb} the database {self.name}: {cause}") from None


def _parse(text: str) -> URL:
    """Parse a database URL, and refuse any that is not SQLite's or PostgreSQL's."""
    # A URL that does not parse is never repeated, since nobody can say where its password is.
    fix = "write it as sqlite:////path/to/gemmtune.db"
    try:
        url = make_url(text.strip())
    except (ArgumentError, ValueError):
        raise StoreError(f"the database URL is not a URL: {fix}") from None
    if url.drivername in ("postgres", "postgresql", "postgresql+psycopg2"):
        url = url.set(drivername="postgresql+psycopg")
    backend = url.get_backend_name()
    if backend not in ("sqlite", "postgresql"):
        raise StoreError(f"the database URL names {backend!r}, which is not supported: {fix}")
    if backend == "sqlite" and (url.host or url.username or url.query):
        raise StoreError(f"a SQLite URL has no host and no options: {fix}")
    return url


def _refuse_stub(path: Path) -> None:
    """Refuse a file that is too short to be a database."""
    # SQLite takes a one-byte file for an empty database and overwrites it. Only the size is read,
    # because closing the file would drop every lock that this process holds on it.
    if path.is_file() and 0 < path.stat().st_size < _SMALLEST_SQLITE_BYTES:
        raise StoreError(f"{path} is not a database: move it away, or name another")


def _json_or_none(text: str | bytes) -> Any:
    """Parse a JSON column, or return `None`, so that damage costs one row and not the query."""
    try:
        return json.loads(text)
    except ValueError:
        return None
