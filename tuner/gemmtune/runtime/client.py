"""Asking for winners, from a snapshot, the daemon or the database, without hurting the job.

The waiting is done in threads that make no CUDA call, so that the caller can give up whatever they
are stuck in, name resolution included. Writing a request and reading its answer are the job's own
work, and count against no deadline.
"""

import concurrent.futures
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
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

from gemmtune.core import settings, snapshot, tokens
from gemmtune.core.errors import DaemonError, InputError, escaped, first_line
from gemmtune.core.problem import Site
from gemmtune.core.target import Target
from gemmtune.core.wire import (
    Answer,
    Blocked,
    LookupRequest,
    LookupResponse,
    ObservationRequest,
    Query,
    Withdrawals,
    from_data,
    to_data,
)
from gemmtune.runtime.forks import no_fork

# Each wait is for one batch of sites. What a batch leaves unused, the next may use.
NETWORK_WAIT_S = 0.19  # with the time to wake up, 200 ms
FILE_WAIT_S = 2.0  # SQLite gives up on a lock after 200 ms: this is for a file system that hangs
SNAPSHOT_WAIT_S = 60.0  # whoever pins one would rather wait than run other kernels
PATIENT_WAIT_S = 2.0  # for a caller that has chosen to wait, or that holds no job up
BACKGROUND_WAIT_S = 5.0
PROBE_GAP_S = 1.0
PROBE_REST = 20  # times a probe's CPU time, before the next, so that many sites do not slow the job
BATCH = 128
BYTES_PER_ANSWER = 1 << 20
MAX_OWN_WORK_S = 10.0  # of CPU time in a waiting thread, by which its deadline moves

_REFUSED = 422
_TIMED_OUT = 1e9  # seconds wasted: more than any wait, and a number that JSON has
_IDLE_SHARE = 0.05  # a thread that runs for less of the time than this is waiting

_log = logging.getLogger("gemmtune")

T = TypeVar("T")
Wait = Callable[[Callable[[], Any]], Any]  # runs the part of a lookup that may block
Ask = Callable[[LookupRequest, Wait], LookupResponse]


@dataclasses.dataclass(frozen=True)
class Failure:
    """Why there is no answer, and the time that failures have cost since the last answer.

    With no `reason`, nothing new went wrong: a source that was too slow was not waited for.
    `was_patient` says that the time was that of the longer wait, which patient requests share.
    """

    reason: str | None = None
    wasted_s: float = 0.0
    was_patient: bool = False


class Client:
    """Looks winners up with a deadline, and stops waiting for a source that has missed it.

    Meanwhile a thread probes it. Of a probe's answer only the blocks are kept: they are never
    lifted, so they hold however late they come.
    """

    def __init__(self) -> None:
        self.stamp: int | None = None  # the moment as of which new sites are looked up
        self.is_answered = False  # whether this process's own last request or probe was
        self._failed = False
        self._wasted_s = self._patience_wasted_s = 0.0
        self._late_blocks: dict[tuple[Target, Site], frozenset[Blocked]] = {}
        self._unanswered: dict[Target, LookupRequest] = {}
        self._closed = False
        self._warned: set[str] = set()
        self._pinned = functools.cache(snapshot.pinned)
        self.forget_threads()

    @property
    def is_pinned(self) -> bool:
        return settings.snapshot() is not None

    def forget_threads(self) -> None:
        """Drop the probing thread, which does not survive a fork."""
        self._probe: Future[None] | None = None
        self._probe_now, self._keeps_probing = threading.Event(), False

    def close(self) -> None:
        """Stop probing."""
        self._closed = True
        self._probe_now.set()

    def ask(
        self, request: LookupRequest, least_wait_s: float = 0.0, patient: bool = False
    ) -> LookupResponse | Failure | None:
        """Look up any number of sites. The result is `None` if there is nobody to ask.

        A `patient` request has a longer wait, which the failures of others do not use up.
        """
        wasted_s, budget = self._patience_wasted_s if patient else self._wasted_s, None
        try:
            source = (self._from_snapshot, SNAPSHOT_WAIT_S) if self.is_pinned else _source()
            if source is None:
                return None
            ask, wait_s = source[0], max(source[1], least_wait_s, PATIENT_WAIT_S * patient)
            if wasted_s >= wait_s:
                self._probe_now.set()
                self._probe_in_background(request, *source)
                return Failure()
            # Failures that come just in time share one wait, or each refresh would stall for one.
            budget = _Budget(wait_s, wasted_s)
            response = _in_batches(request, ask, budget.wait)
        except Exception as error:
            reason = f"cannot get winners from {_source_name()} ({first_line(error)})"
            self.note(failure := Failure(reason, budget.spent_s if budget else wasted_s, patient))
            if budget and source and budget.spent_s >= source[1] and not self.is_pinned:
                self._keeps_probing = True
                self._probe_in_background(request, *source)
            return failure
        self.note(None)
        self.is_answered = True
        return response

    def late_blocks(self, target: Target, site: Site) -> frozenset[Blocked]:
        """The site's blocks that probes have been told of."""
        return self._late_blocks.get((target, site), frozenset())

    def probe_too(self, request: LookupRequest) -> None:
        """Have any probes ask for these sites as well."""
        known = self._unanswered.get(request.target)
        queries = {it.site: it for it in (*(known.queries if known else ()), *request.queries)}
        latest = LookupRequest(request.target, tuple(queries.values()), queue=False)
        self._unanswered[request.target] = latest

    def note(self, failure: Failure | None) -> None:
        """Learn how the job's last request went, whichever rank made it."""
        if failure is None:
            self._wasted_s = self._patience_wasted_s = 0.0
            self._keeps_probing = False
        elif failure.reason is not None:
            self._wasted_s, self.is_answered = max(self._wasted_s, failure.wasted_s), False
            if failure.was_patient:
                self._patience_wasted_s = max(self._patience_wasted_s, failure.wasted_s)
            self.warn_of_source(failure.reason)

    def lookup(self, target: Target, queries: Sequence[Query]) -> Sequence[Answer] | None:
        """Answers as of `stamp`, for a process that asks by itself. One failure ends the asking."""
        request = LookupRequest(target, tuple(queries), stamp=self.stamp)
        response = None if self._failed else self.ask(request)
        if not isinstance(response, LookupResponse):
            self._failed |= response is not None
            return None
        if self.stamp is None:
            self.stamp = response.stamp
        return response.answers

    def warn_of_source(self, problem: str) -> None:
        """Say, once, that the daemon, the database or the snapshot gives no answer."""
        self.warn_once(
            "source",
            f"{problem}; until it answers, known winners stay, and default kernels run where no "
            "winner is known",
        )

    def warn(self, kind: str, complaint: str) -> None:
        """Say why kernels cannot run: once for each kind of complaint, whatever its site."""
        self.warn_once(kind, f"{complaint}; other kernels run in their place")

    def warn_once(self, kind: str, message: str) -> None:
        """Log the first warning of a kind. A warnings filter set to "error" would end the job."""
        if kind not in self._warned:
            self._warned.add(kind)
            _log.warning("gemmtune: %s", escaped(message))  # it may quote whatever a daemon sent

    def _from_snapshot(self, request: LookupRequest, wait: Wait) -> LookupResponse:
        """Answer from the pinned snapshot, and warn if its winners are for other versions."""
        pinned = wait(self._pinned)
        response: LookupResponse = pinned.lookup(request)
        if reason := pinned.why_stale(request):
            self.warn_once(
                "snapshot",
                f"winners of GEMMTUNE_SNAPSHOT do not hold here ({reason}), so default kernels "
                "run: let a daemon on this GPU and these versions check them again, then pin the "
                "result of `gemmtune snapshot create`",
            )
        return response

    def _probe_in_background(self, request: LookupRequest, ask: Ask, wait_s: float) -> None:
        """Start probing. A rank whose own wait ran out goes on, and others probe once an ask."""

        def probe() -> None:
            gap_s = PROBE_GAP_S
            while (self._probe_now.wait(gap_s) or self._keeps_probing) and not self._closed:
                self._probe_now.clear()
                start_s = time.thread_time()
                self._probe_once(ask, wait_s)
                if not self._keeps_probing:
                    return
                gap_s = max(PROBE_GAP_S, PROBE_REST * (time.thread_time() - start_s))

        self.probe_too(request)
        if self._probe is None or self._probe.done():
            self._probe = _start(probe)

    def _probe_once(self, ask: Ask, wait_s: float) -> None:
        """Ask with no deadline, keep the blocks, and trust the source again if it was quick."""
        budget = _Budget(wait_s)
        try:
            for target, request in list(self._unanswered.items()):
                answers = _in_batches(request, ask, budget.time).answers
                for query, answer in zip(request.queries, answers, strict=True):
                    blocks = self.late_blocks(target, query.site).union(answer.blocked)
                    self._late_blocks[target, query.site] = blocks
        except Exception:  # the failure that began the probing has been warned of
            self.is_answered = False
            return
        if budget.fits(wait_s):
            self.note(None)
        elif budget.fits(PATIENT_WAIT_S):
            self._patience_wasted_s = 0.0
        self.is_answered = True


def longest_wait_s(sites: int, patient: bool = False) -> float:
    """How long a rank that is set up like this one may wait for the answers to so many sites."""
    if settings.snapshot():
        return SNAPSHOT_WAIT_S
    each_s = NETWORK_WAIT_S if settings.daemon_url() else max(NETWORK_WAIT_S, FILE_WAIT_S)
    return max(each_s, PATIENT_WAIT_S * patient) * math.ceil(sites / BATCH)


class _Budget:
    """The time that one lookup may spend waiting: `each_s` for every request so far."""

    def __init__(self, each_s: float, spent_s: float = 0.0) -> None:
        self._each_s, self._allowed_s, self.spent_s = each_s, 0.0, spent_s

    def wait(self, work: Callable[[], T]) -> T:
        """Run `work` in a thread, and give up on it at the deadline."""
        clocks: list[int] = []

        def clocked() -> T:
            clocks.append(time.pthread_getcpuclockid(threading.get_ident()))
            return work()

        self._allowed_s += self._each_s
        start_s, left_s = time.monotonic(), self._allowed_s - self.spent_s
        pending = _start(clocked)
        try:
            with contextlib.suppress(TimeoutError):
                return pending.result(left_s)
            _wait_while_busy(pending, clocks, left_s)
        finally:
            self.spent_s += min(time.monotonic() - start_s, left_s)
        if not pending.done():
            self.spent_s = _TIMED_OUT
            raise DaemonError(f"no answer within {self._allowed_s:.1f} s")
        return pending.result()

    def time(self, work: Callable[[], T]) -> T:
        """Run `work` here, with no deadline, and count its waiting."""
        self._allowed_s += self._each_s
        start_s = time.monotonic() - time.thread_time()
        result = work()
        self.spent_s += time.monotonic() - time.thread_time() - start_s
        return result

    def fits(self, each_s: float) -> bool:
        """Whether a wait of `each_s` for every request so far would have been enough."""
        return self.spent_s <= self._allowed_s * each_s / self._each_s


def _wait_while_busy(pending: Future[Any], clocks: list[int], waited_s: float) -> None:
    """Wait past the deadline for as long as the thread is computing, and not blocked."""
    used_s = 0.0
    with contextlib.suppress(OSError, IndexError):  # the thread has ended, or not begun
        while not pending.done() and used_s < MAX_OWN_WORK_S:
            busy_s = time.clock_gettime(clocks[0]) - used_s
            if busy_s < _IDLE_SHARE * waited_s:
                return
            used_s, waited_s = used_s + busy_s, max(busy_s, NETWORK_WAIT_S)
            concurrent.futures.wait([pending], waited_s)


def _start(work: Callable[[], T]) -> Future[T]:
    """Run `work` in a daemon thread, which can be abandoned."""
    pending: Future[T] = Future()

    def run() -> None:
        try:
            pending.set_result(work())
        except Exception as error:
            pending.set_exception(error)

    threading.Thread(target=run, name="gemmtune-lookup", daemon=True).start()
    return pending


def _in_batches(request: LookupRequest, ask: Ask, wait: Wait) -> LookupResponse:
    """Look the sites up in batches, all as of the request's stamp or else the first answer's."""
    answers: list[Answer] = []
    stamp, response = request.stamp, LookupResponse((), request.stamp)
    for start in range(0, len(request.queries), BATCH):
        queries = request.queries[start : start + BATCH]
        batch = dataclasses.replace(request, queries=queries, stamp=stamp)
        try:
            response = ask(batch, wait)
        except InputError:
            if stamp is None or start:
                raise
            # The stamp is of another node's database, or of one that is lost.
            response = ask(dataclasses.replace(batch, stamp=None), wait)
        if len(response.answers) != len(queries):
            raise DaemonError(f"{len(response.answers)} answers to {len(queries)} queries")
        answers += response.answers
        stamp = response.stamp
    return dataclasses.replace(response, answers=tuple(answers))


def _source() -> tuple[Ask, float] | None:
    """Whom to ask, and how long to wait. One-off imports happen here, before the clock starts."""
    if daemon := settings.daemon_url():

        def ask(request: LookupRequest, wait: Wait) -> LookupResponse:
            return post(daemon, "lookup", request, LookupResponse, wait)

        return ask, NETWORK_WAIT_S
    url = settings.database_url().strip()
    scheme, _, path = url.partition(":///")
    is_file = scheme.startswith("sqlite") and path != ""
    if is_file and not any(Path(p).expanduser().exists() for p in (path, unquote(path))):
        return None
    from gemmtune.db.store import Store

    def read(request: LookupRequest) -> LookupResponse:
        store = Store.open_existing(url)
        if store is None:
            misses = (Answer(hit=False),) * len(request.queries)
            return LookupResponse(misses, withdrawals=Withdrawals())
        with store:  # nothing stays open for a fork to inherit
            return store.lookup(request)

    wait_s = FILE_WAIT_S if is_file else NETWORK_WAIT_S
    return lambda request, wait: wait(functools.partial(read, request)), wait_s


def _source_name() -> str:
    if settings.snapshot():
        return "GEMMTUNE_SNAPSHOT"
    return "the daemon at GEMMTUNE_URL" if settings.daemon_url() else "the database"


def post(
    url: str,
    route: str,
    request: LookupRequest | ObservationRequest,
    reply: type[T],
    wait: Wait = lambda work: work(),
) -> T:
    """Send a request to the daemon, and raise `InputError` if it refuses it.

    The exchange may block for seconds. `wait` runs it, and nothing else.
    """
    try:
        headers = {"Content-Type": "application/json", **tokens.authorization(url)}
    except InputError as error:
        raise DaemonError(str(error)) from None
    # httpx takes longer to import and set up than the whole wait.
    parts = urlsplit(url if "://" in url else f"http://{url}")
    kinds: dict[str, type[http.client.HTTPConnection]] = {
        "http": http.client.HTTPConnection,
        "https": http.client.HTTPSConnection,
    }
    if parts.scheme not in kinds or not parts.hostname:
        raise DaemonError("write it as http://HOST:PORT")
    kind = kinds[parts.scheme]
    answers = len(request.queries) if isinstance(request, LookupRequest) else 1
    connection = kind(parts.hostname, parts.port or kind.default_port, timeout=BACKGROUND_WAIT_S)
    with no_fork:
        path, body = f"{parts.path}/v1/{route}", json.dumps(to_data(request)).encode()
    content = wait(lambda: _exchange(connection, path, body, headers, BYTES_PER_ANSWER * answers))
    try:
        with no_fork:
            return from_data(reply, json.loads(content))
    except (ValueError, RecursionError) as error:
        raise DaemonError(f"its answer is unusable: {first_line(error, 120)}") from None


def _exchange(
    connection: http.client.HTTPConnection,
    path: str,
    body: bytes,
    headers: dict[str, str],
    max_bytes: int,
) -> bytearray:
    """Send one POST, and read an answer of bounded size and duration."""
    deadline, content = time.monotonic() + BACKGROUND_WAIT_S, bytearray()
    with contextlib.closing(connection):
        connection.request("POST", path, body, headers)
        with connection.getresponse() as response:
            if response.status != 200:
                failure = InputError if response.status == _REFUSED else DaemonError
                raise failure(f"HTTP status {response.status}")
            while chunk := response.read1(1 << 16):
                content += chunk
                if len(content) > max_bytes:
                    raise DaemonError("its answer is too long")
                if time.monotonic() > deadline:
                    raise DaemonError("its answer does not end")
    return content
