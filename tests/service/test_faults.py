"""A daemon under traffic loses its processes, its database and its disk.

`GEMMTUNE_TEST_FULL=1` runs these at full length, and `-s` shows their counts.
"""

import contextlib
import itertools
import os
import random
import resource
import shlex
import signal
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import httpx
import pytest
from sqlalchemy import select

from gemmtune.core.problem import Site
from gemmtune.core.target import Target
from gemmtune.core.wire import LookupRequest, Query, from_data, to_data
from gemmtune.db import models
from gemmtune.db.store import Store
from service.daemons import Daemon, descendants, parents, until
from support.postgres import Postgres
from support.sampling import FULL

pytestmark = [pytest.mark.system, pytest.mark.timeout(7200 if FULL else 600)]


class Drill(contextlib.ExitStack):
    """Sends jobs and misses all the time, and keeps what the daemon has acknowledged."""

    def __init__(self, folder, database=None, *, real=False):
        super().__init__()
        self.database = database or f"sqlite:///{folder}/drill.db"
        self.log, self._results = folder / "log", folder / "acknowledged"
        self._results.touch()
        self._flags = ["--db", self.database] + ([] if real else ["--python", self._python(folder)])
        self._depth = 4 if real else 20
        self.jobs, self.misses, self.refusals, self.seen = {}, {}, Counter(), set()
        self.target = None
        self._stop = threading.Event()

    def _python(self, folder):
        words = ["env", f"ACKNOWLEDGED={self._results}", f"PYTHONPATH={os.pathsep.join(sys.path)}"]
        words += [sys.executable, "-P", str(Path(__file__).with_name("quick_worker.py"))]
        (path := folder / "python").write_text(f"#!/bin/sh\nexec {shlex.join(words)}\n")
        path.chmod(0o755)
        return str(path)

    def __enter__(self):
        self.start()
        self.callback(lambda: self.daemon.kill())
        self._sender = threading.Thread(target=self._send, daemon=True)
        self._sender.start()
        self.callback(self._stop.set)
        return super().__enter__()

    def start(self):
        self.daemon = Daemon(*self._flags, log=self.log)

    def working(self):
        """Wait until a worker is seen to finish a task."""
        if self.daemon.http is None:
            self.daemon.listening()
        done = self.daemon.get("/v1/status")["queue"]["done"]
        until(lambda: self.daemon.get("/v1/status")["queue"]["done"] > done, 600)

    def kill(self, victim):
        """SIGKILL the daemon or a process under it, and see that none under that one is left."""
        with contextlib.suppress(ProcessLookupError):
            os.kill(victim, signal.SIGSTOP)  # so that it starts no process after they are listed
            family = descendants(victim)
            os.kill(victim, signal.SIGKILL)
            until(lambda: parents().keys().isdisjoint(family), 60)

    def _send(self):
        for number in itertools.count(1):
            if self._stop.wait(0.03):
                return
            # A client that is closed under a request raises `RuntimeError`.
            with contextlib.suppress(httpx.TransportError, RuntimeError):
                if http := self.daemon.http:
                    self._send_one(http, number)

    def _send_one(self, http, number):
        status = http.get("/v1/status")
        if status.status_code == 200:
            status = status.json()
            self.seen |= {promotion["id"] for promotion in status["winners"]}
            self.target = status["target"] and from_data(Target, status["target"])
            if status["queue"]["queued"] >= self._depth:
                return
        if self.target is None:
            return
        name, rows = f"job {number}", 1 + number // 128
        problem = {"op": "mm", "m": rows, "n": 1 + number % 128, "k": 16}
        response = http.post("/v1/jobs", json={"source": problem, "name": name, "budget": 0.2})
        if response.status_code == 202:
            self.jobs[response.json()["id"]] = name
        else:
            self.refusals[response.status_code, response.json()["detail"]] += 1
        if number % 4 == 0 and self._depth > 4:  # the real tuner would spend 10 s on each
            site = Site("dense", "bfloat16", None, 1 + number // 16, 32)
            body = to_data(LookupRequest(self.target, (Query(site, 16),)))
            response = http.post("/v1/lookup", json=body)
            if response.status_code == 200 and (job := response.json()["answers"][0]["job"]):
                self.misses.setdefault(site, set()).add(job)

    def check(self, what):
        """Let the queue drain, and compare the database with what was acknowledged."""
        self._stop.set()
        self._sender.join()
        until(lambda: self.daemon.get("/healthz")["queue_depth"] == 0, 600)
        family = descendants(self.daemon.pid)
        self.daemon.process.terminate()
        assert self.daemon.process.wait(120) == 0
        until(lambda: parents().keys().isdisjoint(family), 60)

        with Store(self.database) as store, store.database.read() as connection:
            jobs, tasks, trials, winners = (
                connection.execute(select(table)).all()
                for table in (models.jobs, models.tasks, models.trials, models.winners)
            )
            if store.database.path:
                assert connection.exec_driver_sql("PRAGMA integrity_check").scalar() == "ok"
        names = {job.id: job.name for job in jobs}
        assert self.jobs
        assert self.jobs.items() <= names.items()
        assert _once(job.name for job in jobs if job.origin == "request")
        assert all(len(ids) == 1 and ids <= names.keys() for ids in self.misses.values())
        assert sorted(task.job_id for task in tasks) == sorted(names)
        assert [task.error for task in tasks if task.state != "done" or not task.winner_id] == []
        assert self.seen <= {winner.id for winner in winners}
        assert _once((row.problem_key, row.kernel, str(row.config)) for row in winners)
        stored = Counter(
            f"{table} {row.config['name']}"
            for table, rows in (("trials", trials), ("winners", winners))
            for row in rows
            if "name" in row.config
        )
        assert _once(stored.elements())
        assert set(self._results.read_text().splitlines()) <= stored.keys()
        assert "Traceback" not in self.log.read_text()
        print(
            f"\n{what}: {len(self.jobs)} jobs and {len(self.misses)} misses acknowledged; "
            f"{len(trials)} trials and {len(winners)} winners; "
            f"{sum(task.attempts > 1 for task in tasks)} tasks taken over"
        )


def _once(values):
    return all(count == 1 for count in Counter(values).values())


@pytest.mark.parametrize(
    ("real", "kills"), [(False, 100), (True, 12)] if FULL else [(False, 6)], ids=str
)
def test_kill_9_at_random_moments_loses_nothing(tmp_path, real, kills):
    chance, victims = random.Random(0), Counter()
    with Drill(tmp_path, real=real) as drill:
        began = time.monotonic()
        drill.working()
        start_s = time.monotonic() - began
        for number in range(kills):
            if number % 2:
                drill.working()
                time.sleep(chance.uniform(0, 0.5))
                drill.kill(chance.choice(until(lambda: descendants(drill.daemon.pid))))
                victims["workers"] += 1
                continue
            if number % 10 == 4:  # as it starts, or takes its tasks up again
                drill.daemon.kill()
                drill.start()
                time.sleep(chance.uniform(0, start_s))
            else:
                time.sleep(chance.uniform(0, 1.5))
            drill.kill(drill.daemon.pid)
            drill.daemon.kill()
            drill.start()
            victims["daemons"] += 1
        drill.working()
        drill.check(f"killed {dict(victims)}")


def test_a_database_restart_loses_nothing(tmp_path):
    chance, crashes = random.Random(0), 10 if FULL else 1
    with Postgres() as server, Drill(tmp_path, server.new_database()) as drill:
        for _ in range(crashes):
            drill.working()
            time.sleep(chance.uniform(0, 1))
            server.crash()
            assert drill.daemon.http.get("/healthz").status_code == 503
            time.sleep(chance.uniform(0.5, 2))
            server.start()
        drill.working()
        assert {status for status, _ in drill.refusals} == {503}
        drill.check(f"crashed PostgreSQL {crashes} times")


@contextlib.contextmanager
def _full(disk, daemon):
    """Fill the small file system `disk` or, with none, let the daemon write to no database page."""
    if disk:
        with contextlib.suppress(OSError), (disk / "filler").open("wb", buffering=0) as filler:
            while True:
                filler.write(bytes(4096))
        yield
        (disk / "filler").unlink()
    else:
        limits = resource.prlimit(daemon.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(daemon.pid, resource.RLIMIT_FSIZE, (4096, limits[1]))
        yield
        resource.prlimit(daemon.pid, resource.RLIMIT_FSIZE, limits)


def test_a_full_disk_loses_nothing_and_winners_are_still_served(tmp_path):
    disk = Path(name) if (name := os.environ.get("GEMMTUNE_TEST_DISK")) else None
    assert not disk or os.statvfs(disk).f_blocks * os.statvfs(disk).f_frsize < 1 << 28
    fills = 10 if FULL else 1
    with Drill(tmp_path, disk and f"sqlite:///{disk}/drill.db") as drill:
        for _ in range(fills):
            drill.working()
            problem = drill.daemon.get("/v1/winners")["winners"][0]["winner"]["problem"]
            queries = [{"site": problem["site"], "rows": rows} for rows in (problem["bucket"], 999)]
            lookup = {"target": to_data(drill.target), "queries": queries}
            with _full(disk, drill.daemon):
                names = (f"refused {time.time()}" for _ in itertools.count())
                while (response := _submit(drill, next(names))).status_code == 202:
                    drill.jobs[response.json()["id"]] = response.json()["name"]
                assert response.status_code == 503
                assert "disk" in response.json()["detail"]
                time.sleep(2)
                answers = drill.daemon.http.post("/v1/lookup", json=lookup).json()["answers"]
                assert answers[0]["hit"]
        drill.working()
        drill.check(f"filled the disk {fills} times")


def _submit(drill, name):
    problem = {"op": "mm", "m": 1, "n": 8, "k": 8}
    body = {"source": problem, "name": name, "budget": random.random() + 1}
    return drill.daemon.http.post("/v1/jobs", json=body)
