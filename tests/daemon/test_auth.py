import base64
import socket
import ssl
import subprocess

import httpx
import pytest

from gemmtune.core.epilogue import MAX_NODES
from gemmtune.core.errors import DaemonError, InputError
from gemmtune.core.wire import MAX_QUERIES, LookupRequest, Query, to_data
from gemmtune.daemon.client import Client
from gemmtune.daemon.http import middleware, server
from gemmtune.daemon.http.auth import Access, token_of
from support.stored import GPU, SITE

READ, WRITE = "r" * 16, "w" * 16
TOKENS = Access(READ, WRITE)
LOOKUP = to_data(LookupRequest(GPU, (Query(SITE, 64),)))


def bearer(token):
    return {"authorization": f"Bearer {token}"}


def test_every_route_needs_its_token(running):
    with running(access=TOKENS) as daemon:
        paths = daemon.get("/openapi.json", headers=bearer(READ)).json()["paths"]
        routes = [(method.upper(), path) for path in paths for method in paths[path]]
        assert len(routes) > 20
        for method, path in routes:
            url = path.format(job=1, winner=1, validation=1, name="a")
            codes = [
                daemon.request(method, url, headers=headers).status_code
                for headers in ({}, bearer("x" * 16), bearer(READ), bearer(WRITE))
            ]
            reads = method == "GET" or path in ("/v1/lookup", "/v1/explain")
            assert codes[:2] == ([200, 200] if path == "/healthz" else [401, 401]), path
            assert codes[2] == (codes[3] if reads else 403), path
            assert codes[3] not in (401, 403), path


@pytest.mark.parametrize(
    ("header", "status"),
    [
        (b"Basic " + base64.b64encode(f"anyone:{READ}".encode()), 200),
        (f"bearer  {READ}".encode(), 200),
        (b"Basic !", 401),
        (b"Basic \xff", 401),
        (b"Bearer \xff", 401),
        (READ.encode(), 401),
    ],
)
def test_the_ways_to_send_a_token(running, header, status):
    with running(access=TOKENS) as daemon:
        assert daemon.get("/v1/jobs", headers={b"authorization": header}).status_code == status


def test_a_read_token_queues_no_miss(running):
    with running(access=TOKENS) as daemon:
        answers = [daemon.post("/v1/lookup", json=LOOKUP, headers=bearer(t)) for t in (READ, WRITE)]
    assert [answer.json()["answers"][0]["job"] for answer in answers] == [None, 1]


def test_the_client_sends_its_token_and_names_a_missing_one(running, monkeypatch):
    with running(access=TOKENS) as daemon:
        with Client(str(daemon.base_url)) as client, pytest.raises(DaemonError, match="_TOKEN"):
            client.status()
        monkeypatch.setenv("GEMMTUNE_TOKEN", READ)
        with Client(str(daemon.base_url)) as client:
            assert client.status().jobs == ()


def test_off_loopback_it_needs_a_token_before_it_opens_a_socket(monkeypatch):
    monkeypatch.setattr(socket, "socket", lambda *_: pytest.fail("it opened a socket"))
    with pytest.raises(InputError, match="needs a token"):
        server.listen("0.0.0.0", 0, Access())


def test_a_token_file_reads_as_editors_save_it(tmp_path):
    path = tmp_path / "token"
    for encoding in ("utf-8-sig", "utf-16"):
        path.write_bytes(f"{READ}\r\n".encode(encoding))
        assert token_of("read", path) == READ
    for text in ("", "short", f"{READ} {READ}"):
        path.write_text(text)
        with pytest.raises(InputError, match="16 to 1024"):
            token_of("read", path)
    with pytest.raises(InputError, match="equal"):
        Access(READ, READ)
    assert READ not in repr(TOKENS)


def test_tls(running, tmp_path, monkeypatch):
    certificate, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    files = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run([*command.split(), *files], check=True, capture_output=True)
    with pytest.raises(InputError, match="cannot use the certificate"):
        Access(tls=(certificate, certificate))
    with running(access=Access(tls=(certificate, key))) as daemon:
        url = str(daemon.base_url.copy_with(scheme="https"))
        with pytest.raises(httpx.TransportError):
            daemon.get("/healthz")
        with Client(url) as client, pytest.raises(DaemonError, match="CERTIFICATE_VERIFY_FAILED"):
            client.status()
        monkeypatch.setenv(ssl.get_default_verify_paths().openssl_cafile_env, str(certificate))
        with Client(url) as client:
            assert client.status().jobs == ()


def test_what_is_past_a_limit_is_refused_by_name(daemon):
    (query,) = LOOKUP["queries"]
    nodes = {"nodes": [{"op": "acc"}] * (MAX_NODES + 1), "outputs": [{"node": 0, "dtype": "bool"}]}
    for queries, cause in (
        ([query] * (MAX_QUERIES + 1), "at most 4096"),
        ([query | {"rows": 1 << 31}], "1073741824"),
        ([query | {"site": query["site"] | {"n": 1 << 31}}], "1073741824"),
        ([query | {"site": query["site"] | {"epilogue": nodes}}], "1 to 256 nodes"),
    ):
        response = daemon.post("/v1/lookup", json=LOOKUP | {"queries": queries})
        assert (response.status_code, cause in response.json()["detail"]) == (422, True), cause


def test_a_body_that_never_ends_is_given_up(daemon, monkeypatch):
    monkeypatch.setattr(middleware, "BODY_WAIT_S", 0.1)
    with socket.create_connection((daemon.base_url.host, daemon.base_url.port), 30) as connection:
        connection.sendall(b"POST /v1/jobs HTTP/1.1\r\nHost: localhost\r\n")
        connection.sendall(b"Content-Length: 9\r\n\r\n{")
        assert connection.recv(12) == b"HTTP/1.1 408"


def test_a_stranger_may_not_have_a_body_buffered(running):
    with running(access=TOKENS) as daemon:
        assert daemon.request("GET", "/healthz", content=b"{}").status_code == 413
