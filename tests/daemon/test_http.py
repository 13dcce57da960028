import http.server
import json
import threading

import pytest

from gemmtune.core.errors import DaemonError, InputError
from gemmtune.daemon.client import Client
from gemmtune.daemon.http import server
from gemmtune.daemon.http.auth import Access
from gemmtune.daemon.http.middleware import MAX_BODY_BYTES

JOB = {"source": "mixtral", "tokens": 1}


def test_the_api_describes_itself(daemon):
    paths = daemon.get("/openapi.json").json()["paths"]
    assert {"/v1/jobs", "/v1/lookup", "/v1/winners", "/healthz", "/metrics"} <= paths.keys()
    assert all(f" {path}</code></h3>" in daemon.get("/docs").text for path in paths)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "localhost:9"}, 202),
        ({"host": "[::1]:9", "origin": "http://[::1]:9"}, 202),
        ({"host": "rebound.example", "origin": "http://rebound.example"}, 403),
        ({"host": "127.0.0.1.example"}, 403),
        ({"origin": "https://page.example"}, 403),
        ({"host": "localhost:9", "origin": "http://localhost:10"}, 403),
        ({"origin": "null"}, 403),
    ],
)
def test_a_page_of_another_origin_cannot_drive_it(daemon, headers, status):
    assert daemon.post("/v1/jobs", json=JOB, headers=headers).status_code == status
    assert len(daemon.get("/v1/jobs").json()["jobs"]) == (status == 202)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_saved_file_sent_by_curl_is_read(daemon, encoding):
    form = {"content-type": "application/x-www-form-urlencoded"}
    response = daemon.post("/v1/jobs", content=json.dumps(JOB).encode(encoding), headers=form)
    assert (response.status_code, response.json()["total"]) == (202, 3)


def test_a_malformed_body_gets_a_4xx_with_one_line(daemon):
    bodies = [b"", b"{", b"null", b"7", b"[]", b"{}", b'"\xff"', b"[" * 100_000, b"9" * 5000]
    for path in ("/v1/jobs", "/v1/lookup", "/v1/explain"):
        for body in bodies:
            response = daemon.post(path, content=body)
            assert response.status_code in (400, 422), (path, body[:10])
            assert len(response.json()["detail"].splitlines()) == 1


@pytest.mark.parametrize("chunked", [False, True])
def test_an_oversized_body_is_refused(daemon, chunked):
    body = b" " * (MAX_BODY_BYTES + 1)
    assert daemon.post("/v1/jobs", content=iter([body]) if chunked else body).status_code == 413


def test_bad_paths_and_parameters_are_refused(daemon):
    for path, status in [
        ("/v1/jobs/7", 404),
        ("/v1/jobs/seven", 422),
        (f"/v1/jobs/{1 << 70}", 422),
        ("/v1/winners?limit=0", 422),
        (f"/v1/jobs?before={1 << 70}", 422),
    ]:
        assert daemon.get(path).status_code == status, path


def test_a_broken_database_is_unhealthy_but_still_scraped(daemon, store):
    with store.database.write() as connection:
        connection.exec_driver_sql("ALTER TABLE tasks RENAME TO gone")
    assert daemon.get("/healthz").status_code == 503
    assert "gemmtune_database_up 0.0" in daemon.get("/metrics").text


def test_a_port_in_use_is_one_line():
    with (
        server.listen("127.0.0.1", 0, Access()) as taken,
        pytest.raises(InputError, match="another --host"),
    ):
        server.listen("127.0.0.1", taken.getsockname()[1], Access())


def test_the_client_passes_on_a_refusal(daemon):
    address = str(daemon.base_url).removeprefix("http://")
    with Client(address) as client, pytest.raises(InputError, match="budget is -1"):
        client.submit({**JOB, "budget": -1})


def test_the_client_knows_another_server_from_a_daemon():
    class Page(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"<html>")

    with http.server.HTTPServer(("127.0.0.1", 0), Page) as other:
        threading.Thread(target=other.handle_request).start()
        with (
            Client(f"http://user:secret@127.0.0.1:{other.server_port}") as client,
            pytest.raises(DaemonError, match="not a gemmtune daemon") as caught,
        ):
            client.status()
    assert "secret" not in str(caught.value)


def test_a_wrong_route_or_field_is_named(daemon):
    for response, status, cause in [
        (daemon.get("/v1/job"), 404, "no route GET /v1/job"),
        (daemon.get("/v1/lookup"), 405, "no route GET /v1/lookup"),
        (daemon.post("/v1/validations", json={"snapshots": "monday"}), 422, "snapshots: "),
    ]:
        assert response.status_code == status
        assert cause in response.json()["detail"]


def test_a_load_balancer_may_probe_with_head(daemon):
    assert daemon.head("/healthz").status_code == 200
