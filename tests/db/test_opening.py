import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from importlib import resources

import pytest
from alembic.script import ScriptDirectory
from sqlalchemy.dialects import postgresql
from sqlalchemy.schema import CreateTable

from gemmtune.core.errors import StoreError
from gemmtune.core.problem import Problem, Site
from gemmtune.core.results import Candidate, Winner
from gemmtune.core.target import CPU, Target
from gemmtune.db import models, schema
from gemmtune.db.store import Store

WINNER = Winner(
    Problem(Site("dense", "float32", None, 8, 8), 8),
    Target(CPU, {"library": {}}),
    Candidate("library.aten", {}),
    1.0,
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store.db"


def run_sql(path, statement):
    with closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(statement).fetchall()


def test_the_listed_revisions_are_alembics():
    scripts = ScriptDirectory(str(resources.files("gemmtune.db") / "migrations"))
    assert [script.revision for script in scripts.walk_revisions()] == [*schema.REVISIONS[::-1]]


def test_ids_are_64_bits_on_postgresql():
    dialect = postgresql.dialect()
    ddl = {
        t.name: str(CreateTable(t).compile(dialect=dialect)) for t in models.metadata.sorted_tables
    }
    assert all("id BIGSERIAL" in ddl[name] for name in ("trials", "winners", "jobs", "tasks"))


def test_the_folder_is_made_and_the_journal_is_wal(tmp_path):
    path = tmp_path / "new folder" / "#1" / "store.db"
    Store(f"sqlite:///{path}").close()
    assert run_sql(path, "PRAGMA journal_mode") == [("wal",)]


def test_threads_and_processes_may_all_open_a_new_database(path):
    code = (
        "import sys, alembic.command; from gemmtune.db.store import Store;"
        "print(flush=True); input(); Store(sys.argv[1]).close()"
    )
    command = [sys.executable, "-c", code, f"sqlite:///{path}"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    children = [subprocess.Popen(command, **pipes) for _ in range(3)]
    for child in children:
        child.stdout.readline()
    with ThreadPoolExecutor(6) as pool:
        opened = [pool.submit(child.communicate, b"\n") for child in children]
        opened += [pool.submit(lambda: Store(f"sqlite:///{path}").close()) for _ in range(3)]
    for future in opened:
        future.result()
    assert [child.returncode for child in children] == [0, 0, 0]
    assert run_sql(path, "SELECT * FROM gemmtune_version") == [(schema.REVISIONS[-1],)]


def newer(path):
    Store(f"sqlite:///{path}").close()
    run_sql(path, "UPDATE gemmtune_version SET version_num = '9999'")


def truncated(path):
    Store(f"sqlite:///{path}").close()
    path.write_bytes(path.read_bytes()[:6000])


@pytest.mark.parametrize("opener", [Store, Store.open_existing])
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: path.write_bytes(b"x"), "not a database"),
        (lambda path: path.write_bytes(b"notes " * 999), "not a database"),
        (lambda path: run_sql(path, "CREATE TABLE alembic_version (a)"), "another program's"),
        (newer, "newer than this gemmtune's"),
        (truncated, "malformed"),
    ],
)
def test_what_is_not_ours_is_refused_and_untouched(path, opener, make, message):
    make(path)
    before = path.read_bytes()
    with pytest.raises(StoreError, match=message) as caught:
        opener(f"sqlite:///{path}")
    assert "\n" not in str(caught.value)
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    "url",
    [
        "results.db",
        "user:hunter2@host",
        "oracle://user:hunter2@host/db",
        "postgresql://user:hunter2@host:port/db",
        "postgresql+nodriver://user:hunter2@host/db?password=hunter2",
        "sqlite://user:hunter2@host/db",
    ],
)
def test_a_bad_url_is_one_line_without_its_password(url):
    with pytest.raises(StoreError) as caught:
        Store(url)
    assert "hunter2" not in str(caught.value)
    assert "\n" not in str(caught.value)


def test_a_folder_or_a_path_through_a_file_is_refused(tmp_path):
    (tmp_path / "file").touch()
    for place in (tmp_path, tmp_path / "file" / "store.db"):
        with pytest.raises(StoreError, match="cannot"):
            Store(f"sqlite:///{place}")


def test_a_reader_creates_nothing(tmp_path, path):
    assert Store.open_existing(f"sqlite:///{tmp_path}/folder/store.db") is None
    assert list(tmp_path.iterdir()) == []
    path.touch()
    assert Store.open_existing(f"sqlite:///{path}") is None
    assert path.stat().st_size == 0


def test_a_reader_sees_new_winners_during_a_write_and_cannot_write(path):
    with Store(f"sqlite:///{path}") as writer, Store.open_existing(f"sqlite:///{path}") as reader:
        writer.promote(WINNER)
        with writer.database.write():
            assert reader.winner(WINNER.problem, WINNER.target) == WINNER
        with pytest.raises(StoreError, match="read-only"):
            reader.promote(WINNER)


def test_a_reader_gives_up_on_a_locked_database_where_a_writer_would_wait(path):
    Store(f"sqlite:///{path}").close()
    with closing(sqlite3.connect(path, isolation_level=None, check_same_thread=False)) as holder:
        holder.execute("PRAGMA locking_mode=EXCLUSIVE")
        holder.execute("BEGIN EXCLUSIVE")
        unlock = threading.Timer(10, holder.close)
        unlock.start()
        with pytest.raises(StoreError, match="locked"):
            Store.open_existing(f"sqlite:///{path}")
        unlock.cancel()


def test_a_reader_imports_neither_alembic_nor_torch(path):
    Store(f"sqlite:///{path}").close()
    code = (
        "import sys; from gemmtune.db.store import Store; assert Store.open_existing(sys.argv[1]);"
        "assert not {'alembic', 'torch'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code, f"sqlite:///{path}"]).returncode == 0
