"""The HTTP client through which commands talk to a daemon."""

import json
import ssl
import time
from typing import Any, Self, TypeVar

import httpx

from gemmtune.core import snapshot as files
from gemmtune.core import tokens
from gemmtune.core.errors import DaemonError, InputError, first_line
from gemmtune.core.target import Target
from gemmtune.core.wire import LookupRequest, LookupResponse, from_data, to_data
from gemmtune.daemon.blocking import BlockedConfig, BlockedWinner
from gemmtune.daemon.reports import Explanation, Question, Status
from gemmtune.db.jobs import JobDetail
from gemmtune.db.snapshots import Listing, Rollback
from gemmtune.db.validations import Validation, Workloads

T = TypeVar("T")

_START_S = 150.0
_PROMPT = httpx.Timeout(15.0, connect=3.0)
_PATIENT = httpx.Timeout(_START_S, connect=3.0)  # for routes that wait for the tuner, or are large


class Client:
    """A connection to a daemon, with a method for each route.

    Methods raise `InputError` for what the daemon refuses, and `DaemonError` for everything else.
    """

    def __init__(self, url: str) -> None:
        base = _parse(url)
        self.name = str(base.copy_with(userinfo=b"")).rstrip("/")
        # The rule judges the host as httpx has read it, and must see whether a scheme was given.
        judged = str(base) if "://" in url else str(base).removeprefix("http://")
        self._http = httpx.Client(
            base_url=base,
            headers=tokens.authorization(judged),
            verify=ssl.create_default_context(),  # the system's authorities, or SSL_CERT_FILE's
            trust_env=False,  # HTTP_PROXY would take a token for loopback off this machine
            follow_redirects=False,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._http.close()

    def submit(self, body: Any) -> JobDetail:
        return self._read(JobDetail, self._send("/v1/jobs", body))

    def job(self, job_id: int) -> JobDetail:
        return self._read(JobDetail, self._send(f"/v1/jobs/{job_id}"))

    def status(self) -> Status:
        return self._read(Status, self._send("/v1/status"))

    def target(self) -> Target:
        """Wait for the daemon's tuner to start, and return its target."""
        deadline = time.monotonic() + _START_S
        while (target := self.status().target) is None:
            if time.monotonic() > deadline:
                raise DaemonError(f"the tuner at {self.name} is still starting: see its log")
            time.sleep(0.25)
        return target

    def explain(self, question: Question) -> list[Explanation]:
        return self._read(list[Explanation], self._send("/v1/explain", to_data(question)))

    def metrics(self) -> str:
        return self._send("/metrics").text

    def page(self) -> bytes:
        return self._request("GET", "/").content

    def cancel(self, job_id: int) -> JobDetail:
        return self._read(JobDetail, self._send(f"/v1/jobs/{job_id}/cancel", {}))

    def block(self, winner_id: int, reason: str) -> BlockedWinner:
        body = {"reason": reason}
        return self._read(BlockedWinner, self._send(f"/v1/winners/{winner_id}/block", body))

    def block_config(self, block: files.Block, reason: str) -> BlockedConfig:
        body = to_data(block) | {"reason": reason}
        return self._read(BlockedConfig, self._send("/v1/blocks", body))

    def lookup(self, request: LookupRequest) -> LookupResponse:
        return self._read(LookupResponse, self._send("/v1/lookup", to_data(request)))

    def validate(self, snapshot: str | None, workloads: Workloads | None) -> Validation:
        body = {"snapshot": snapshot, "workloads": workloads}
        return self._read(Validation, self._send("/v1/validations", body))

    def validation(self, number: int) -> Validation:
        return self._read(Validation, self._send(f"/v1/validations/{number}"))

    def snapshots(self) -> list[Listing]:
        return self._read(list[Listing], self._send("/v1/snapshots"))

    def create_snapshot(self, name: str) -> Listing:
        return self._read(Listing, self._send("/v1/snapshots", {"name": name}))

    def add_snapshot(self, snapshot: files.Snapshot) -> Listing:
        return self._read(
            Listing, self._request("PUT", _path_of(snapshot.name), files.encode(snapshot))
        )

    def snapshot(self, name: str | None) -> files.Snapshot:
        response = self._request("GET", "/v1/snapshot" if name is None else _path_of(name))
        return files.decode(response.content, f"the answer of {self.name}")

    def roll_back(self, name: str) -> Rollback:
        return self._read(Rollback, self._send(f"{_path_of(name)}/rollback", {}))

    def _send(self, path: str, body: Any = None) -> httpx.Response:
        """POST `body` as JSON or, with no body, GET the path."""
        if body is None:
            return self._request("GET", path, timeout=_PROMPT)
        content = json.dumps(body, default=str)  # YAML and TOML have dates
        return self._request("POST", path, content)

    def _request(
        self,
        method: str,
        path: str,
        content: str | bytes | None = None,
        timeout: httpx.Timeout = _PATIENT,
    ) -> httpx.Response:
        """Send a request, and turn any failure into one of gemmtune's errors."""
        try:
            response = self._http.request(method, path, content=content, timeout=timeout)
        except httpx.HTTPError as error:
            raise DaemonError(
                f"no daemon answers at {self.name} ({first_line(error)}): start `gemmtune serve`, "
                "or correct --url or GEMMTUNE_URL"
            ) from None
        if response.is_success:
            return response
        if response.status_code == 422:
            raise InputError(_cause(response))
        raise DaemonError(f"{self.name} answered {response.status_code}: {_cause(response)}")

    def _read(self, kind: type[T], response: httpx.Response) -> T:
        try:
            return from_data(kind, response.json())
        except ValueError as error:
            raise DaemonError(
                f"{self.name} is not a gemmtune daemon of this version: {first_line(error)}"
            ) from None


def _path_of(snapshot: str) -> str:
    files.check_name(snapshot)
    return f"/v1/snapshots/{snapshot}"


def _parse(text: str) -> httpx.URL:
    """Parse a daemon's URL, which may leave out `http://`."""
    text = text.strip()
    try:
        url = httpx.URL(text if "://" in text else f"http://{text}")
        if url.scheme in ("http", "https") and url.host and (url.port or 0) < 1 << 16:
            return url
    except (httpx.InvalidURL, UnicodeError):
        pass
    raise InputError("the daemon's URL is not valid: write it as http://127.0.0.1:PORT")


def _cause(response: httpx.Response) -> str:
    """The reason that an error response gives."""
    try:
        return str(response.json()["detail"])[:1000]
    except (ValueError, TypeError, KeyError):
        return response.reason_phrase
