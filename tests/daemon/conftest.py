"""A real server and a real database around a tuner that tests can hold up and break."""

import contextlib
import shutil
import ssl
import threading
import time
from types import SimpleNamespace

import httpx
import pytest

from gemmtune.core.results import Candidate, Evidence, Trial, Winner
from gemmtune.core.target import H100, Target
from gemmtune.core.wire import LookupRequest, Query, to_data
from gemmtune.daemon import backlog
from gemmtune.daemon.http import server
from gemmtune.daemon.http.auth import Access
from gemmtune.daemon.maintenance import Policy
from gemmtune.daemon.service import Service
from gemmtune.db.store import Store

FAST = Candidate("triton.tma", {"block_m": 128})
WRONG = Candidate("triton.tma", {"block_m": 256})
LIBRARY = Candidate("library.aten", {})
NO_TOKENS = Access()
NO_AUTHORITIES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # loading the usual ones takes 25 ms


class ScriptedTuner:
    """Finds `FAST` at twice the library's speed. Clear `may_start` or `may_end` to hold it up."""

    def __init__(self):
        self.target = Target(H100, {"triton": {"triton": "3.6.0"}, "library": {"torch": "2.11"}})
        self.may_start, self.may_end = threading.Event(), threading.Event()
        self.may_start.set()
        self.may_end.set()
        self.budgets_s, self.faults, self.releases = [], [], 0
        self.compile_s = 0.0

    @contextlib.contextmanager
    def open(self, store, on_trial):
        self.may_start.wait()
        self._store, self._on_trial = store, on_trial
        yield self

    def tune(self, task, budget_s, stop):
        self.budgets_s.append(budget_s)
        if self.faults:
            raise self.faults.pop()
        time.sleep(self.compile_s)
        head = task.problem, task.loads[0], self.target
        for trial in (
            Trial(*head, LIBRARY, "ok", samples_us=(20.0,)),
            Trial(*head, FAST, "ok", samples_us=(10.0,)),
            Trial(*head, WRONG, "wrong", error="all zeros"),
        ):
            self._store.add_trial(trial)
            self._on_trial(trial)
        while not self.may_end.wait(0.01):
            if stop.is_set():
                return SimpleNamespace(winner=None, error="stopped", promoted=False, waited_s=0.0)
        evidence = Evidence(LIBRARY, 2.0, 1.9, 2.1, 30)
        winner = Winner(task.problem, self.target, FAST, 10.0, 20.0, evidence)
        self._store.promote(winner)
        return SimpleNamespace(winner=winner, error=None, promoted=True, waited_s=self.compile_s)

    def prefetch(self, tasks):
        pass

    def release(self):
        self.releases += 1


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < deadline, "still waiting after a minute"
        time.sleep(0.02)
    return value


class Caller(httpx.Client):
    def submit(self, body):
        response = self.post("/v1/jobs", json=body)
        assert response.status_code == 202, response.text
        return response.json()["id"]

    def job(self, job_id):
        return self.get(f"/v1/jobs/{job_id}").json()

    def ended(self, job_id):
        wait_for(lambda: self.job(job_id)["state"] not in ("queued", "running"))
        return self.job(job_id)

    def lookup(self, target, site, rows, queue=True):
        body = to_data(LookupRequest(target, (Query(site, rows),), queue))
        return self.post("/v1/lookup", json=body).json()["answers"][0]


@pytest.fixture(autouse=True)
def patient_lookups(monkeypatch):
    """However slow the machine, an answer that may wait to name a miss's job does."""
    monkeypatch.setattr(backlog, "BRIEF_S", 60.0)
    monkeypatch.setattr(backlog, "PATIENT_S", 60.0)


@pytest.fixture
def until():
    return wait_for


@pytest.fixture
def tuner():
    return ScriptedTuner()


@pytest.fixture
def store(tmp_path, empty_database):
    shutil.copy(empty_database, tmp_path / "daemon.db")
    with Store(f"sqlite:///{tmp_path}/daemon.db") as opened:
        yield opened


@pytest.fixture
def running(store, tuner):
    """Runs a daemon for the length of a `with` block. Each one opens the same database."""

    @contextlib.contextmanager
    def run(names=frozenset(), access=NO_TOKENS, **policy):
        with (
            server.listen("127.0.0.1", 0, access) as listener,
            Service(store, tuner.open, Policy(**policy)) as service,
        ):
            url, http = server.url_of(listener), server.Server(service, names, access)
            thread = threading.Thread(target=http.run, args=([listener],))
            thread.start()
            try:
                with Caller(
                    base_url=url, timeout=60, trust_env=False, verify=NO_AUTHORITIES
                ) as caller:
                    yield caller
            finally:
                tuner.may_start.set()
                http.should_exit = True
                thread.join()

    return run


@pytest.fixture
def daemon(running):
    with running() as caller:
        wait_for(lambda: caller.get("/healthz").json()["tuner"] == "ready")
        yield caller
