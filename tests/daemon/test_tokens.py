"""Where a token may travel. Nothing here connects to, resolves or listens on another address."""

import contextlib
import http.server
import re
import socket
import threading
from importlib import resources

import pytest
import torch
import yaml

import gemmtune
from gemmtune.core import tokens
from gemmtune.core.errors import DaemonError, GemmtuneError, InputError
from gemmtune.core.wire import LookupRequest, LookupResponse, Query
from gemmtune.daemon.client import Client
from gemmtune.daemon.http import auth, server
from gemmtune.daemon.http.auth import Access
from gemmtune.runtime import client as job_client
from gemmtune.runtime import winners
from support.stored import GPU, SITE

TOKEN = "t" * 16
EXPOSED = [
    "http://tuner.invalid:4366",
    "HTTP://tuner.invalid",
    "tuner.invalid:4366",
    "http://192.0.2.1",
    "http://[2001:db8::1]:4366",
    "http://[::ffff:192.0.2.1]",
    "http://0.0.0.0:4366",
    "http://127.0.0.1.invalid",
    "http://localhost.invalid",
    "http://127.0.0.1@tuner.invalid",
    "http://tuner.invalid/https://127.0.0.1",
]


def ask_as_a_command(url):
    with Client(url) as client:
        client.status()


def ask_as_a_job(url):
    job_client.post(url, "lookup", LookupRequest(GPU, (Query(SITE, 64),)), LookupResponse)


@pytest.fixture(autouse=True)
def token(monkeypatch):
    monkeypatch.setenv("GEMMTUNE_TOKEN", TOKEN)
    monkeypatch.delenv("GEMMTUNE_TRUSTED_NETWORK", raising=False)


@pytest.fixture
def attempts(monkeypatch):
    """The hosts that something tried to resolve, which comes before any connection. All fail."""
    hosts = []

    def resolve(host, *_, **__):
        hosts.append(host)
        raise OSError("this test has no network")

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(socket.socket, "connect", lambda _, address: resolve(address[0]))
    return hosts


@contextlib.contextmanager
def listening(redirect_to=None):
    """A server on loopback: its URL, and the Authorization header of each request that it gets."""
    heard = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            heard.append(self.headers["authorization"])
            self.rfile.read(int(self.headers["content-length"] or 0))
            self.send_response(307 if redirect_to else 503)
            self.send_header("location", redirect_to or "")
            self.end_headers()

        do_POST = do_CONNECT = do_GET

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as it:
        threading.Thread(target=it.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{it.server_port}", heard
        finally:
            it.shutdown()


@pytest.mark.parametrize("ask", [ask_as_a_command, ask_as_a_job])
def test_a_client_refuses_before_it_connects(ask, attempts, monkeypatch):
    for told in ("", "0", "false"):
        monkeypatch.setenv("GEMMTUNE_TRUSTED_NETWORK", told)
        for url in EXPOSED:
            with pytest.raises(GemmtuneError, match="GEMMTUNE_TRUSTED_NETWORK") as caught:
                ask(url)
            assert TOKEN not in str(caught.value)
    with pytest.raises(GemmtuneError, match="begin it with https://"):
        ask("127.0.0.1:4366")
    assert attempts == []


@pytest.mark.parametrize("ask", [ask_as_a_command, ask_as_a_job])
@pytest.mark.parametrize(
    ("url", "settings"),
    [
        ("https://tuner.invalid", {}),
        ("http://tuner.invalid", {"GEMMTUNE_TRUSTED_NETWORK": "1"}),
        ("tuner.invalid", {"GEMMTUNE_TRUSTED_NETWORK": "true"}),
        ("http://tuner.invalid", {"GEMMTUNE_TOKEN": ""}),
    ],
)
def test_a_client_goes_on_where_nothing_leaks(ask, url, settings, attempts, monkeypatch):
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    with pytest.raises((DaemonError, OSError), match="this test has no network"):
        ask(url)
    assert attempts == ["tuner.invalid"]


@pytest.mark.parametrize(
    "host", ["127.0.0.1", "127.9.9.9", "LocalHost", "[::1]", "[::ffff:7f00:1]"]
)
def test_loopback_needs_no_tls(host):
    assert tokens.authorization(f"http://{host}:4366") == {"Authorization": f"Bearer {TOKEN}"}


def test_a_password_in_the_url_is_a_token_too(attempts, monkeypatch):
    monkeypatch.delenv("GEMMTUNE_TOKEN")
    with pytest.raises(InputError, match="password") as caught:
        ask_as_a_command(f"http://anyone:{TOKEN}@tuner.invalid")
    assert (attempts, TOKEN in str(caught.value)) == ([], False)


@pytest.mark.parametrize("ask", [ask_as_a_command, ask_as_a_job])
def test_neither_a_proxy_nor_a_redirect_takes_a_token_elsewhere(ask, monkeypatch):
    with listening() as (elsewhere, leaked), listening(redirect_to=elsewhere) as (url, heard):
        for name in ("http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"):
            monkeypatch.setenv(name, elsewhere)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        with pytest.raises(DaemonError, match="307"):
            ask(url)
    assert (heard, leaked) == ([f"Bearer {TOKEN}"], [])


def test_the_daemon_sends_nobody_to_plain_http(daemon):
    """Behind a TLS proxy it cannot know the scheme that its clients use."""
    assert daemon.get("/v1/jobs/").status_code == 404


def test_a_job_warns_once_and_runs(attempts, monkeypatch, caplog, request):
    winners.clear()
    request.addfinalizer(winners.clear)
    monkeypatch.setenv("GEMMTUNE_URL", "http://tuner.invalid:4366")
    for width in (8, 16):
        a, b = torch.randn(4, 8), torch.randn(8, width)
        torch.testing.assert_close(gemmtune.mm(a, b), a @ b)
        gemmtune.refresh()
    (warning,) = caplog.messages
    assert "GEMMTUNE_TRUSTED_NETWORK" in warning
    assert attempts == []


@pytest.mark.parametrize("address", ["0.0.0.0", "::", "192.0.2.1"])
def test_off_loopback_the_daemon_needs_tls_or_the_operators_word(address, monkeypatch):
    monkeypatch.setattr(socket, "socket", lambda *_: pytest.fail("it opened a socket"))
    monkeypatch.setattr(auth, "_check_tls", lambda *_: None)
    for exposed in (Access(read_token=TOKEN), Access(write_token=TOKEN)):
        with pytest.raises(InputError, match="--tls-cert, or --trusted-network"):
            server.listen(address, 0, exposed)
    with pytest.raises(InputError, match="needs a token"):
        server.listen(address, 0, Access(trusted_network=True))
    Access(TOKEN, tls=("certificate", "key")).check_address(address, address)
    Access(TOKEN, trusted_network=True).check_address(address, address)


def test_the_shipped_scrape_job_has_no_token_without_tls():
    text = (resources.files("gemmtune") / "dashboards/prometheus/prometheus.yml").read_text()
    (job,) = yaml.safe_load(text)["scrape_configs"]
    assert job.keys() == {"job_name", "static_configs", "follow_redirects"}
    uncommented = re.sub(r"# (?= *\w+:)", "", text)
    (job,) = yaml.safe_load(uncommented)["scrape_configs"]
    assert "authorization" in job
    assert (job["scheme"], job["follow_redirects"]) == ("https", False)
