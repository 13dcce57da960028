"""Asking for winners, from a snapshot, the daemon or the database, without hurting the job.

The work is done in threads that make no CUDA call, so that the caller can stop waiting whatever
they are stuck in, name resolution included.
"""

import contextlib
import dataclasses
import functools
import http.client
import json
import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import TypeVar
from urllib.parse import unquote, urlsplit

from gemmtune.core import settings, snapshot, tokens
from gemmtune.core.errors import DaemonError, InputError, escaped, first_line
from gemmtune.core.target import Target
from gemmtune.core.wire import (
    MAX_QUERIES,
    Answer,
    LookupRequest,
    LookupResponse,
    ObservationRequest,
    Query,
    from_data,
    to_data,
)
from gemmtune.runtime import ranks

NETWORK_WAIT_S = 0.19  # with the time to wake up, 200 ms
FILE_WAIT_S = 2.0  # SQLite gives up on a lock after 200 ms: this is for a file system that hangs
SNAPSHOT_WAIT_S = 60.0  # whoever pins one would rather wait than run other kernels
BACKGROUND_WAIT_S = 5.0
BYTES_PER_ANSWER = 1 << 18

_REFUSED = 422

_log = logging.getLogger("gemmtune")

T = TypeVar("T")
Ask = Callable[[LookupRequest], LookupResponse]


class Client:
    """After one failure it warns, and asks nothing more until it is asked for the `latest`."""

    def __init__(self) -> None:
        self.stamp: int | None = None  # the moment as of which lookups are answered
        self._failed = False
        self._wasted_s = 0.0  # waiting for failures, since the last answer
        self._warned = False
        self._pinned = functools.cache(snapshot.pinned)
        self.forget_threads()

    @property
    def is_pinned(self) -> bool:
        return settings.snapshot() is not None

    def forget_threads(self) -> None:
        """Threads do not survive a fork."""
        self._probe: Future[LookupResponse] | None = None

    def lookup(
        self, target: Target, queries: Sequence[Query], *, queue: bool = True
    ) -> Sequence[Answer] | None:
        """An answer for each query, or `None` if there is nobody to ask or asking failed.

        All are as of one moment: that of the job's first lookup, on whichever rank.
        """
        if self._failed:
            return None
        request = LookupRequest(target, tuple(queries), queue, self.stamp)
        response = self._bounded(functools.partial(_as_of_the_job, request))
        if response and self.stamp is None:
            self.stamp = response.stamp
        return response.answers if response else None

    def latest(self, target: Target, queries: Sequence[Query]) -> LookupResponse | None:
        """The winners as they are now. It queues nothing."""
        request = LookupRequest(target, tuple(queries), queue=False)
        return self._bounded(functools.partial(_in_batches, request))

    def warn(self, problem: str) -> None:
        # A log record, since a warnings filter set to "error" would end the job.
        if not self._warned:
            self._warned = True
            shown = escaped(problem)  # it may quote whatever a daemon sent
            _log.warning("gemmtune: %s; default kernels run where no winner is known", shown)

    def _bounded(self, work: Callable[[Ask], LookupResponse]) -> LookupResponse | None:
        try:
            source = (self._from_snapshot, SNAPSHOT_WAIT_S) if self.is_pinned else _source()
            if source is None:
                return None
            ask, wait_s = source
            if self._wasted_s >= wait_s:
                self._probe_in_background(lambda: work(ask), wait_s)
                return None
            response = self._wait_for(lambda: work(ask), wait_s)
        except Exception as error:
            self._failed = True
            self.warn(f"cannot get winners from {_source_name()} ({first_line(error)})")
            return None
        self._failed = False
        return response

    def _wait_for(self, work: Callable[[], LookupResponse], wait_s: float) -> LookupResponse:
        """Failures that come just in time share one wait, or each refresh would stall for one."""
        start_s = time.monotonic()
        try:
            response = _start(work).result(wait_s - self._wasted_s)
        except TimeoutError:
            self._wasted_s = math.inf
            raise DaemonError(f"no answer within {wait_s:.1f} s") from None
        except Exception:
            self._wasted_s += time.monotonic() - start_s
            raise
        self._wasted_s = 0.0
        return response

    def _from_snapshot(self, request: LookupRequest) -> LookupResponse:
        pinned = self._pinned()
        assert pinned is not None
        response = pinned.lookup(request)
        if not any(answer.winners for answer in response.answers):
            made_on = {(winner.target, winner.candidate.family) for winner in pinned.winners}
            reasons = [request.target.mismatch(*origin) for origin in made_on]
            if reasons and all(reasons):
                self.warn(f"no winner of GEMMTUNE_SNAPSHOT holds here ({min(map(str, reasons))})")
        return response

    def _probe_in_background(self, work: Callable[[], LookupResponse], wait_s: float) -> None:
        """A source that was too slow is waited for again only once it has answered in time."""
        if self._probe is not None and not self._probe.done():
            return
        deadline = time.monotonic() + wait_s

        def judge(probe: Future[LookupResponse]) -> None:
            if probe.exception() is None and time.monotonic() <= deadline:
                self._wasted_s = 0.0

        self._probe = _start(work)
        self._probe.add_done_callback(judge)


def _start(work: Callable[[], T]) -> Future[T]:
    pending: Future[T] = Future()

    def run() -> None:
        try:
            pending.set_result(work())
        except Exception as error:
            pending.set_exception(error)

    threading.Thread(target=run, name="gemmtune-lookup", daemon=True).start()
    return pending


def _as_of_the_job(request: LookupRequest, ask: Ask) -> LookupResponse:
    latest = None
    if request.stamp is None:
        latest = _in_batches(request, ask)
        if latest.stamp is None or (first := ranks.first_stamp(latest.stamp)) == latest.stamp:
            return latest
        request = dataclasses.replace(request, stamp=first)
    try:
        return _in_batches(request, ask)
    except InputError:  # the stamp is another node's, or the database was replaced
        return latest or _in_batches(dataclasses.replace(request, stamp=None), ask)


def _in_batches(request: LookupRequest, ask: Ask) -> LookupResponse:
    answers: list[Answer] = []
    queries, stamp = request.queries, request.stamp
    for start in range(0, len(queries), MAX_QUERIES):
        batch = queries[start : start + MAX_QUERIES]
        response = ask(dataclasses.replace(request, queries=batch, stamp=stamp))
        answers += response.answers
        stamp = response.stamp
    if len(answers) != len(queries):
        raise DaemonError(f"{len(answers)} answers to {len(queries)} queries")
    return LookupResponse(tuple(answers), stamp)


def _source() -> tuple[Ask, float] | None:
    """Whom to ask, and how long to wait. One-off imports happen here, before the clock starts."""
    if daemon := settings.daemon_url():
        _prepare_formats()
        return lambda request: post(daemon, "lookup", request, LookupResponse), NETWORK_WAIT_S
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
    if settings.snapshot():
        return "GEMMTUNE_SNAPSHOT"
    return "the daemon at GEMMTUNE_URL" if settings.daemon_url() else "the database"


def post(url: str, route: str, request: LookupRequest | ObservationRequest, reply: type[T]) -> T:
    """Raises `InputError` if the daemon refuses the request. It may block for seconds."""
    # httpx takes longer to import and set up than the whole wait.
    parts = urlsplit(url if "://" in url else f"http://{url}")
    kinds: dict[str, type[http.client.HTTPConnection]] = {
        "http": http.client.HTTPConnection,
        "https": http.client.HTTPSConnection,
    }
    if parts.scheme not in kinds or not parts.hostname:
        raise DaemonError("write it as http://HOST:PORT")
    try:
        headers = {"Content-Type": "application/json", **tokens.authorization(url)}
    except InputError as error:
        raise DaemonError(str(error)) from None
    deadline = time.monotonic() + BACKGROUND_WAIT_S
    kind = kinds[parts.scheme]
    connection = kind(parts.hostname, parts.port or kind.default_port, timeout=BACKGROUND_WAIT_S)
    with contextlib.closing(connection):
        body = json.dumps(to_data(request)).encode()
        connection.request("POST", f"{parts.path}/v1/{route}", body, headers)
        answers = len(request.queries) if isinstance(request, LookupRequest) else 1
        with connection.getresponse() as response:
            if response.status != 200:
                failure = InputError if response.status == _REFUSED else DaemonError
                raise failure(f"HTTP status {response.status}")
            content = bytearray()
            while chunk := response.read1(1 << 16):
                content += chunk
                if len(content) > BYTES_PER_ANSWER * answers:
                    raise DaemonError("its answer is too long")
                if time.monotonic() > deadline:
                    raise DaemonError("its answer does not end")
    try:
        return from_data(reply, json.loads(content))
    except ValueError as error:
        raise DaemonError(f"its answer is unusable: {first_line(error, 120)}") from None
