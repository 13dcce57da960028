"""Asking for winners, from the daemon or the database, in a way that cannot hurt the job.

The work is done in threads that make no CUDA call, so that the caller can stop waiting whatever
they are stuck in, name resolution included.
"""

import contextlib
import functools
import http.client
import json
import logging
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from urllib.parse import unquote, urlsplit

from gemmtune.core import settings
from gemmtune.core.errors import DaemonError, first_line
from gemmtune.core.target import Target
from gemmtune.core.wire import (
    MAX_QUERIES,
    Answer,
    LookupRequest,
    LookupResponse,
    Query,
    from_data,
    to_data,
)

NETWORK_WAIT_S = 0.19  # with the time to wake up, 200 ms
FILE_WAIT_S = 2.0  # SQLite gives up on a lock after 200 ms: this is for a file system that hangs
BACKGROUND_WAIT_S = 5.0
BYTES_PER_ANSWER = 1 << 18

_log = logging.getLogger("gemmtune")

Ask = Callable[[LookupRequest], LookupResponse]


class Client:
    """After one failure it warns, and asks nothing more until it is told to try again."""

    def __init__(self) -> None:
        self._failed = False
        self._slow = False
        self._warned = False
        self.forget_threads()

    def forget_threads(self) -> None:
        """Threads do not survive a fork."""
        self._reports: queue.SimpleQueue[tuple[str, Target, Query]] = queue.SimpleQueue()
        self._reporter: threading.Thread | None = None
        self._probe: Future[list[Answer]] | None = None

    def lookup(
        self, target: Target, queries: Sequence[Query], *, retry: bool = False
    ) -> list[Answer] | None:
        """An answer for each query, or `None` if there is nobody to ask or asking failed."""
        if self._failed and not retry:
            return None
        try:
            source = _source()
            if source is None:
                return None
            ask, wait_s = source
            if self._slow:
                self._probe_in_background(ask, wait_s, target, queries)
                return None
            pending = _start(ask, target, queries)
            try:
                answers = pending.result(wait_s)
            except TimeoutError:
                self._slow = True
                raise DaemonError(f"no answer within {wait_s:.1f} s") from None
        except Exception as error:
            self.fail(first_line(error))
            return None
        self._failed = False
        return answers

    def report(self, target: Target, query: Query) -> None:
        """Tell the daemon of a bucket with no winner, without waiting."""
        url = settings.daemon_url()
        if url is None or self._failed:
            return
        self._reports.put((url, target, query))
        if self._reporter is None:
            self._reporter = _thread(self._send_reports)

    def fail(self, cause: str) -> None:
        self._failed = True
        self.warn(f"cannot get winners from {_source_name()} ({cause})")

    def warn(self, problem: str) -> None:
        # A log record, since a warnings filter set to "error" would end the job.
        if not self._warned:
            self._warned = True
            _log.warning("gemmtune: %s; default kernels run in their place", problem)

    def _probe_in_background(
        self, ask: Ask, wait_s: float, target: Target, queries: Sequence[Query]
    ) -> None:
        """A source that was too slow is waited for again only once it has answered in time."""
        if self._probe is not None and not self._probe.done():
            return
        deadline = time.monotonic() + wait_s

        def judge(probe: Future[list[Answer]]) -> None:
            self._slow = time.monotonic() > deadline

        self._probe = _start(ask, target, queries)
        self._probe.add_done_callback(judge)

    def _send_reports(self) -> None:
        while True:
            url, target, query = self._reports.get()
            try:
                if not self._failed:
                    _post(url, LookupRequest(target, (query,)))
            except Exception as error:
                self.fail(first_line(error))


def _thread(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, name="gemmtune-lookup", daemon=True)
    thread.start()
    return thread


def _start(ask: Ask, target: Target, queries: Sequence[Query]) -> Future[list[Answer]]:
    pending: Future[list[Answer]] = Future()

    def work() -> None:
        answers: list[Answer] = []
        try:
            for start in range(0, len(queries), MAX_QUERIES):
                batch = tuple(queries[start : start + MAX_QUERIES])
                answers += ask(LookupRequest(target, batch)).answers
            if len(answers) != len(queries):
                raise DaemonError(f"{len(answers)} answers to {len(queries)} queries")
        except Exception as error:
            pending.set_exception(error)
        else:
            pending.set_result(answers)

    _thread(work)
    return pending


def _source() -> tuple[Ask, float] | None:
    """Whom to ask, and how long to wait. One-off imports happen here, before the clock starts."""
    if url := settings.daemon_url():
        _prepare_formats()
        return functools.partial(_post, url), NETWORK_WAIT_S
    url = settings.database_url().strip()
    scheme, _, path = url.partition(":///")
    is_file = scheme.startswith("sqlite") and path != ""
    if is_file and not any(Path(p).expanduser().exists() for p in (path, unquote(path))):
        return None
    from gemmtune.db.store import Store

    def read(request: LookupRequest) -> LookupResponse:
        store = Store.open_existing(url)
        if store is None:
            return LookupResponse((Answer(hit=False),) * len(request.queries))
        with store:  # nothing stays open for a fork to inherit
            return store.lookup(request)

    _prepare_formats()
    return read, FILE_WAIT_S if is_file else NETWORK_WAIT_S


@functools.cache
def _prepare_formats() -> None:
    """Pydantic builds a type's validator on first use, which can take as long as a lookup may."""
    for kind in (LookupRequest, LookupResponse):
        with contextlib.suppress(ValueError):
            from_data(kind, {})


def _source_name() -> str:
    return "the daemon at GEMMTUNE_URL" if settings.daemon_url() else "the database"


def _post(url: str, request: LookupRequest) -> LookupResponse:
    # httpx takes longer to import and set up than the whole wait.
    parts = urlsplit(url if "://" in url else f"http://{url}")
    kinds: dict[str, type[http.client.HTTPConnection]] = {
        "http": http.client.HTTPConnection,
        "https": http.client.HTTPSConnection,
    }
    if parts.scheme not in kinds or not parts.hostname:
        raise DaemonError("write it as http://HOST:PORT")
    deadline = time.monotonic() + BACKGROUND_WAIT_S
    kind = kinds[parts.scheme]
    connection = kind(parts.hostname, parts.port or kind.default_port, timeout=BACKGROUND_WAIT_S)
    with contextlib.closing(connection):
        headers = {"Content-Type": "application/json"}
        body = json.dumps(to_data(request)).encode()
        connection.request("POST", f"{parts.path}/v1/lookup", body, headers)
        with connection.getresponse() as response:
            if response.status != 200:
                raise DaemonError(f"HTTP status {response.status}")
            content = bytearray()
            while chunk := response.read1(1 << 16):
                content += chunk
                if len(content) > BYTES_PER_ANSWER * len(request.queries):
                    raise DaemonError("its answer is too long")
                if time.monotonic() > deadline:
                    raise DaemonError("its answer does not end")
    try:
        return from_data(LookupResponse, json.loads(content))
    except ValueError as error:
        raise DaemonError(f"its answer is no lookup response: {first_line(error, 120)}") from None
