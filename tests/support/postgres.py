"""A real PostgreSQL server on loopback, from the binaries that the machine has."""

import glob
import importlib.util
import itertools
import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from gemmtune.db.store import Store


def binaries():
    found = [shutil.which("initdb"), *sorted(glob.glob("/usr/lib/postgresql/*/bin/initdb"))[::-1]]
    return next((Path(path).resolve().parent for path in found if path), None)


def require():
    """Skip the test if no server can be started. In CI, fail it."""
    give_up = pytest.skip if os.environ.get("CI", "").lower() in ("", "0", "false") else pytest.fail
    if importlib.util.find_spec("psycopg") is None:
        give_up("psycopg is not installed: install gemmtune[postgres]")
    if binaries() is None:
        give_up("PostgreSQL's initdb is not installed: run .ci/install-postgres")


class Postgres:
    def __init__(self):
        require()
        self._folder = Path(tempfile.mkdtemp(prefix="gemmtune-postgres-"))
        self._names = (f"db{number}" for number in itertools.count())
        self._options = {"cwd": self._folder, "stdout": subprocess.DEVNULL}
        if os.getuid() == 0:  # PostgreSQL refuses to run as root
            nobody = pwd.getpwnam("nobody")
            os.chown(self._folder, nobody.pw_uid, nobody.pw_gid)
            self._options |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        initdb = [binaries() / "initdb", "-D", "data", "-U", "test", "-A", "trust", "--no-sync"]
        subprocess.run(
            [*initdb, "-E", "UTF8", "--locale=C"], check=True, timeout=120, **self._options
        )
        self._version, self._migrated = int((self._folder / "data/PG_VERSION").read_text()), None
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.crash()
        shutil.rmtree(self._folder)

    def start(self):
        import psycopg

        command = [binaries() / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", str(self._port)]
        # Only its processes are ever ended, never the machine, so nothing need reach the disk.
        command += ["-k", "", "-c", "fsync=off", "-c", "autovacuum=off", "-c", "wal_level=minimal"]
        command += ["-c", "max_wal_senders=0"]
        self._process = subprocess.Popen(command, stderr=subprocess.DEVNULL, **self._options)
        deadline = time.monotonic() + 120
        while True:
            try:
                return self._run("SELECT 1")
            except psycopg.OperationalError:
                if self._process.poll() is not None or time.monotonic() > deadline:
                    raise
                time.sleep(0.05)

    def crash(self):
        """End at once, with no checkpoint and with transactions open."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait(120)

    def new_database(self, migrated=False):
        """An empty database, or a copy of a migrated one, which is quicker than migrating."""
        if migrated and self._migrated is None:
            Store(url := self.new_database()).close()
            self._migrated = url.rpartition("/")[2]
        template = self._migrated if migrated else "template1"
        strategy = "STRATEGY file_copy" if self._version >= 15 else ""  # older ones always do
        self._run(f"CREATE DATABASE {(name := next(self._names))} TEMPLATE {template} {strategy}")
        return self._url(name)

    def drop(self, url):
        """Remove a database. Its 300 files take far longer to delete once they are on the disk."""
        self._run(f"DROP DATABASE IF EXISTS {url.rpartition('/')[2]} WITH (FORCE)")

    def _url(self, name):
        return f"postgresql://test@127.0.0.1:{self._port}/{name}"

    def _run(self, statement):
        import psycopg

        with psycopg.connect(self._url("postgres"), autocommit=True) as connection:
            connection.execute(statement)
