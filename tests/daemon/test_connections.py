"""Clients that do not send or read, against a real server on loopback.

A test of a deadline shortens it. Every other test makes the deadlines endless, and gives no grace
unless it is about that, so that it passes only by what it is about, however slow the machine.
"""

import asyncio
import contextlib
import http.client
import json
import math
import os
import socket
import ssl
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from starlette.responses import Response

from gemmtune.daemon.http import connections, middleware, server
from gemmtune.daemon.http.auth import Access

CAPACITY = 16
LARGE = bytes(range(256)) * (1 << 16)  # more than the kernel's buffers take
HEAD = b"POST / HTTP/1.1\r\nHost: localhost\r\n"
GET = b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"
STALLS = {
    "silent": b"",
    "half the headers": HEAD,
    "half the body": HEAD + b"Content-Length: 99999\r\n\r\n{",
    "half a chunk": HEAD + b"Transfer-Encoding: chunked\r\n\r\nffff\r\n{",
    "half a refused body": HEAD + b"Origin: null\r\nContent-Length: 99999\r\n\r\n{",
    "half a second request": GET + HEAD,
    "an upgrade": GET[:-2] + b"Connection: upgrade\r\nUpgrade: websocket\r\n\r\n",
    "an unread answer": GET.replace(b"/ ", b"/large "),
    "unread answers": GET.replace(b"/ ", b"/large ") * 3,
}
HALF_A_HELLO = b"\x16\x03\x01\x3f\xff\x01\x00\x3f\xfb"


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    path = tmp_path_factory.mktemp("tls") / "both.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    files = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", path, "-keyout", path]
    subprocess.run([*command.split(), *files], check=True, capture_output=True)
    return path


class Served:
    """The daemon's server and guard, around routes that are small, large and held up."""

    def __init__(self, certificate, clients):
        self.tls = certificate and ssl.create_default_context(cafile=certificate)
        self.may_answer, self.held = threading.Event(), 0
        self._clients = clients

    async def app(self, scope, receive, send):
        if scope["path"] == "/held":
            self.held += 1
            while not self.may_answer.is_set():
                await asyncio.sleep(0.01)
        body = (await receive())["body"]
        await Response(LARGE if scope["path"] == "/large" else body)(scope, receive, send)

    def connect(self, data=b"", handshake=True):
        client = socket.create_connection(self.address, 60)
        if self.tls and handshake:
            client = self.tls.wrap_socket(client, server_hostname="127.0.0.1")
        self._clients.enter_context(client).sendall(data)
        return client

    def ask(self, path="/"):
        return answer_on(self.connect(GET.replace(b"/ ", f"{path} ".encode()))).status

    def descriptors(self):
        """How many connections the server's side holds open, asked of the system."""
        count = 0
        for name in os.listdir("/proc/self/fd"):
            with contextlib.suppress(OSError):
                found = socket.socket(fileno=int(name))
                try:
                    count += found.getsockname() == self.address
                finally:
                    found.detach()
        return count - 1  # the listener


def answer_on(client):
    response = http.client.HTTPResponse(client)
    response.begin()
    return response


def set_deadlines(monkeypatch, limit_s):
    monkeypatch.setattr(connections, "HEAD_WAIT_S", limit_s)
    monkeypatch.setattr(connections, "ANSWER_WAIT_S", limit_s)
    monkeypatch.setattr(middleware, "BODY_WAIT_S", min(limit_s, 1e6))


@pytest.fixture(params=["http", "https"])
def served(request, certificate, monkeypatch):
    set_deadlines(monkeypatch, math.inf)
    monkeypatch.setattr(connections, "GRACE_S", 0)
    monkeypatch.setattr(server, "reserve_descriptors", lambda: CAPACITY)
    access = Access(tls=(certificate, certificate) if request.param == "https" else None)
    with server.listen("127.0.0.1", 0, access) as listener, contextlib.ExitStack() as clients:
        served = Served(access.tls and certificate, clients)
        served.address = listener.getsockname()
        monkeypatch.setattr(
            server, "create_app", lambda *_: middleware.Guard(served.app, None, access)
        )
        service = SimpleNamespace(target=lambda: None, interrupt=lambda: None)
        served.server = server.Server(service, None, access)
        served.server.config.timeout_keep_alive = 1e6
        thread = threading.Thread(target=served.server.run, args=([listener],))
        thread.start()
        yield served
        served.may_answer.set()
        clients.close()
        served.server.should_exit = True
        thread.join()


@pytest.mark.parametrize("trickle", [False, True])
def test_every_kind_of_stall_ends_at_its_deadline(served, monkeypatch, until, trickle, caplog):
    set_deadlines(monkeypatch, 0.5)
    clients = [served.connect(handshake=False)]
    if served.tls:
        clients.append(served.connect(HALF_A_HELLO, handshake=False))
    for data in STALLS.values():
        with contextlib.suppress(OSError):  # a slow machine can miss the deadline itself
            clients.append(served.connect(data))

    def all_closed():
        for client in clients if trickle else ():
            with contextlib.suppress(OSError):
                client.send(b"x")
        return served.descriptors() == 0

    until(lambda: served.descriptors() or caplog.records)
    until(all_closed)
    events = [getattr(record, "event", None) for record in caplog.records]
    assert events.count("connections_closed") == 1
    assert [record for record in caplog.records if record.levelname == "ERROR"] == []


@pytest.mark.parametrize("stall", [*STALLS, "half a handshake"])
def test_stalled_connections_that_keep_arriving_lock_nobody_out(served, until, stall):
    for _ in range(3):
        for _ in range(CAPACITY):
            if stall in STALLS:
                served.connect(STALLS[stall])
            else:
                served.connect(HALF_A_HELLO if served.tls else b"G", handshake=False)
        assert served.ask() == 200
        until(lambda: served.descriptors() <= CAPACITY)


def test_a_request_in_hand_outlasts_deadlines_and_newcomers(served, monkeypatch, until):
    waiting = served.connect(GET.replace(b"/ ", b"/held "))
    until(lambda: served.held)
    set_deadlines(monkeypatch, 0.1)
    last = [served.connect(handshake=False) for _ in range(3 * CAPACITY)][-1]
    with contextlib.suppress(ConnectionResetError):
        assert last.recv(1) == b""
    set_deadlines(monkeypatch, math.inf)
    served.may_answer.set()
    assert answer_on(waiting).status == 200


def test_a_crowd_beyond_the_capacity_queues_and_is_all_answered(served, monkeypatch, until):
    def ask_and_leave():
        with served.connect(GET.replace(b"/ ", b"/held ")) as client, answer_on(client) as answer:
            return answer.status

    monkeypatch.setattr(connections, "GRACE_S", math.inf)
    with ThreadPoolExecutor(3 * CAPACITY) as pool:
        answers = []
        for count in range(1, 3 * CAPACITY + 1):
            answers.append(pool.submit(ask_and_leave))
            until(lambda count=count: served.held >= min(count, CAPACITY))
        assert served.descriptors() == served.held == CAPACITY
        served.may_answer.set()
        assert [answer.result() for answer in answers] == [200] * len(answers)


def test_a_client_that_is_slow_to_start_outlasts_newcomers_for_its_grace(
    served, monkeypatch, until
):
    monkeypatch.setattr(connections, "GRACE_S", math.inf)
    slow = served.connect(handshake=False)
    if served.tls:
        slow = served.tls.wrap_socket(
            slow, server_hostname="127.0.0.1", do_handshake_on_connect=False
        )
        slow.setblocking(False)
        with contextlib.suppress(ssl.SSLWantReadError):
            slow.do_handshake()  # as far as its hello
        slow.settimeout(60)
    with slow:
        for _ in range(3 * CAPACITY):
            served.connect(handshake=False)
        until(lambda: served.server._acceptor._paused)
        slow.sendall(GET)
        assert answer_on(slow).status == 200


@pytest.mark.parametrize("ended_by", ["silence", "waiting"])
def test_stalled_connections_lock_nobody_out_after_their_grace(served, monkeypatch, ended_by):
    """Silence in the kernel's queue counts, and a client that trickles gains no time."""
    monkeypatch.setattr(connections, "GRACE_S", 0.1)
    if ended_by == "silence":
        monkeypatch.setattr(connections, "time", SimpleNamespace(monotonic=lambda: 0.0))
    else:
        monkeypatch.setattr(connections.Connection, "_silent_s", lambda _: 0.0)
    stalled = [served.connect(handshake=False) for _ in range(2 * CAPACITY)]
    assert served.ask() == 200
    assert stalled[0].recv(1) == b""


def test_an_upload_that_moves_outlasts_newcomers(served):
    piece = b" " * 2 * connections.PIECE_BYTES
    upload = served.connect(HEAD + b"Content-Length: %d\r\n\r\n" % (CAPACITY * len(piece)))
    for _ in range(CAPACITY):
        upload.sendall(piece)
        served.connect(handshake=False)
        assert served.ask() == 200
    assert answer_on(upload).read() == CAPACITY * piece


def test_a_download_that_moves_outlasts_newcomers(served):
    download, pieces = answer_on(served.connect(STALLS["an unread answer"])), []
    while piece := download.read(len(LARGE) // CAPACITY):
        pieces.append(piece)
        served.connect(handshake=False)
        assert served.ask() == 200
    assert b"".join(pieces) == LARGE


@pytest.mark.parametrize(
    "endless",
    [
        HEAD + b"X: " + b"x" * 16 * connections.MAX_HEAD_BYTES,
        STALLS["an unread answer"] + GET * 9999,
    ],
    ids=["headers", "requests"],
)
def test_what_has_no_end_is_not_buffered(served, until, endless):
    client = served.connect(GET)
    assert answer_on(client).status == 200
    with contextlib.suppress(OSError):
        client.sendall(endless)
    until(lambda: served.descriptors() == 0)


def test_half_sent_bodies_do_not_spoil_a_shutdown(served, monkeypatch, until, caplog):
    monkeypatch.setattr(server, "DRAIN_S", 0.1)
    client = served.connect(STALLS["half the body"])
    until(lambda: served.server.server_state.tasks)
    served.server.should_exit = True
    assert client.recv(1) == b""
    until(lambda: not served.server.server_state.tasks)
    assert [record for record in caplog.records if record.levelname == "ERROR"] == []


def test_a_real_daemon_with_few_descriptors_answers_through_a_flood(until):
    code = (
        "import resource, sys; resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128));"
        "from gemmtune.cli import main; sys.exit(main())"
    )
    command = [sys.executable, "-c", code, "serve", "--port", "0", "--device", "cpu", "--json"]
    with contextlib.ExitStack() as held:
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        daemon = held.enter_context(subprocess.Popen(command, **pipes))
        held.callback(daemon.kill)
        address = "127.0.0.1", int(json.loads(daemon.stdout.readline())["url"].split(":")[2])
        for number in range(600):
            client = held.enter_context(socket.create_connection(address, 60))
            client.sendall(HEAD * (number % 2))
            if number % 200 == 199:
                client = held.enter_context(socket.create_connection(address, 60))
                client.sendall(GET.replace(b"/ ", b"/v1/jobs "))
                assert answer_on(client).status == 200
                until(lambda: len(os.listdir(f"/proc/{daemon.pid}/fd")) < 100)
        daemon.terminate()
        log = daemon.communicate(timeout=120)[1]
    assert (daemon.returncode, "ERROR" in log) == (0, False), log
