"""Every test that takes `url` or `store` runs on SQLite and on a real PostgreSQL server."""

import shutil

import pytest

from gemmtune.db.store import Store
from support import postgres as servers


@pytest.fixture(scope="session")
def postgres():
    with servers.Postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def url(request, tmp_path):
    """A database with no tables, unless the test takes `empty_database`, as `store` does."""
    migrated = "empty_database" in request.fixturenames
    if request.param == "postgresql":
        server = request.getfixturevalue("postgres")
        yield (url := server.new_database(migrated))
        server.drop(url)
        return
    if migrated:
        shutil.copy(request.getfixturevalue("empty_database"), tmp_path / "store.db")
    yield f"sqlite:///{tmp_path}/store.db"


@pytest.fixture
def store(url, empty_database):
    with Store(url) as opened:
        yield opened


@pytest.fixture
def sql(store):
    """Runs one statement behind the store's back."""

    def run(statement):
        with store.database.write() as connection:
            result = connection.exec_driver_sql(statement)
            return [tuple(row) for row in result] if result.returns_rows else None

    return run
