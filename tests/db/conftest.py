"""Every test that takes `url` or `store` runs on SQLite and on a real PostgreSQL server."""

import pytest

from gemmtune.db.store import Store
from support import postgres as servers


@pytest.fixture(scope="session")
def postgres():
    with servers.Postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/store.db"
    return request.getfixturevalue("postgres").new_database()


@pytest.fixture
def store(url):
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
