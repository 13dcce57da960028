"""A stand-in for the daemon on loopback, and a spy on the kernels that run."""

import contextlib
import http.server
import json
import threading
import time
from unittest import mock

import pytest

from gemmtune.core.wire import (
    Answer,
    Blocked,
    Entry,
    LookupRequest,
    LookupResponse,
    ObservationRequest,
    ObservationResponse,
    Withdrawals,
    from_data,
    to_data,
)
from gemmtune.kernels.tl.kernel import TritonKernel
from gemmtune.runtime import client, winners


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextlib.contextmanager
def hearing_of_a_block():
    """On leaving, waits until the process has been told to plan its calls again."""
    dropped, drop_plans = threading.Event(), winners.drop_plans

    def drop_and_tell():
        drop_plans()
        dropped.set()

    with mock.patch.object(winners, "drop_plans", drop_and_tell):
        yield
        eventually(dropped.is_set)


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "gemmtune"]


class Daemon(http.server.ThreadingHTTPServer):
    """Answers every query with `winners`, unless `misbehave` takes the lookup."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.requests, self.winners, self.misbehave = [], {}, None
        self.observations, self.stamp, self.earlier = [], 1, {}
        self.blocked, self.database = (), "first"
        self.rollbacks, self.report_status = [], 200  # the stamp of each, and its time
        self.closing = threading.Event()

    def publish(self, winners):
        """To take a bucket's winner away is a rollback."""
        if self.winners.keys() - winners.keys():
            self.rollbacks.append((self.stamp + 1, time.time_ns() // 1000))
        self.earlier[self.stamp] = self.winners
        self.winners, self.stamp = winners, self.stamp + 1

    def block(self, bucket, candidate):
        """The block is served whatever the stamp. Any winner that it names is left for the job."""
        self.blocked += (Blocked(bucket, candidate),)
        self.publish(self.winners)

    def lose(self, database, stamp=1):
        """Come back with no winners or blocks."""
        self.winners, self.blocked, self.earlier, self.rollbacks = {}, (), {}, []
        self.database, self.stamp = database, stamp


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/v1/observations":
            if self.server.report_status != 200:
                return self.reply(b"{}", self.server.report_status)
            seen = from_data(ObservationRequest, json.loads(body)).observations
            self.server.observations += seen
            answer = ObservationResponse(len(seen), self.server.stamp, self.server.database)
            return self.reply(json.dumps(to_data(answer)).encode())
        if self.path != "/v1/lookup":
            return self.reply(b"{}", 404)
        request = from_data(LookupRequest, json.loads(body))
        self.server.requests.append(request)
        with contextlib.suppress(OSError):
            if self.server.misbehave:
                self.server.misbehave(self)
            else:
                self.answer(request)
        return None

    def answer(self, request):
        server = self.server
        if (request.stamp or 0) > server.stamp:
            return self.reply(b"{}", 422)
        winners = server.earlier.get(request.stamp, server.winners)
        entries = tuple(Entry(b, c, 1.0) for b, c in winners.items())
        answers = (Answer(False, entries, blocked=server.blocked),) * len(request.queries)
        stamp = request.stamp or server.stamp
        latest = max((at for since, at in server.rollbacks if since <= stamp), default=0)
        response = LookupResponse(answers, stamp, server.database, Withdrawals(latest))
        return self.reply(json.dumps(to_data(response)).encode())

    def reply(self, body, status=200):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body)

    def drip(self):
        self.reply(b"")
        while not self.server.closing.wait(0.02):
            self.wfile.write(b" ")

    def log_message(self, *args):
        pass


@pytest.fixture
def daemon(monkeypatch):
    """With a long wait, so that a loaded machine does not look like a slow daemon.

    Probes that no ask has prompted are as rare, so that tests can count requests.
    """
    monkeypatch.setattr(client, "PROBE_GAP_S", 30)
    monkeypatch.setattr(client, "NETWORK_WAIT_S", 30)
    with Daemon() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("GEMMTUNE_URL", f"http://127.0.0.1:{server.server_port}/")
        yield server
        server.closing.set()
        server.shutdown()


@pytest.fixture
def ran(monkeypatch):
    """The config of each Triton launch. Loads are counted in `ran.loads`."""

    class Launches(list):
        loads = 0

    launches, load = Launches(), TritonKernel.load

    def spy(self, site, config, device):
        launches.loads += 1
        launch = load(self, site, config, device)
        return lambda *args: launches.append(config) or launch(*args)

    monkeypatch.setattr(TritonKernel, "load", spy)
    return launches
