"""Telling the daemon what the job runs, from a thread that makes no CUDA call.

What cannot be delivered is kept, which takes no more memory, and goes with a later report.
"""

import contextlib
import json
import logging
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from gemmtune.core import settings
from gemmtune.core.errors import InputError, first_line
from gemmtune.core.problem import Site
from gemmtune.core.target import Target
from gemmtune.core.wire import (
    LookupRequest,
    LookupResponse,
    Observation,
    ObservationRequest,
    ObservationResponse,
    Query,
    Solved,
    to_data,
)
from gemmtune.runtime import client, ranks
from gemmtune.runtime.sampling import Meter, Sampler

SETTLE_S = 0.2  # so that a step's sites, and their first samples, go together
FIRST_GAP_S = 1.0
LONGEST_GAP_S = 10.0
PATIENCE_S = 15.0  # for a first call, so that the daemon does not tune on a guess
LOADS_FIRST_S = 5.0  # for the daemon to queue a grouped miss on its real loads, not made-up ones
BATCH = 32

T = TypeVar("T")

_muted = False


def record_path() -> str | None:
    """`GEMMTUNE_RECORD`: where to write the job's sites when it ends."""
    return os.environ.get("GEMMTUNE_RECORD", "").strip() or None


def is_wanted() -> bool:
    return not _muted and bool(settings.daemon_url() or record_path())


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """Problems that are first called meanwhile are not metered: their traffic is made up."""
    global _muted
    before, _muted = _muted, True
    try:
        yield
    finally:
        _muted = before


@dataclass(frozen=True, eq=False)
class _Expected:
    target: Target
    site: Site
    solved: Solved
    noted_s: float


class Reporter:
    """`heard` is given the daemon's stamp after each report, in the reporting thread."""

    def __init__(self, warn: Callable[[str], None], heard: Callable[[int], None]) -> None:
        self._warn, self._heard = warn, heard
        self._meters: list[Meter] = []
        self._misses: list[tuple[Target, tuple[Query, float]]] = []
        self._expected: list[_Expected] = []
        self._closed = self._failing = False
        self._rank, self._started_s = 0, 0.0
        self.forget_threads()

    def forget_threads(self) -> None:
        """After a fork, which the thread and pinned memory do not survive."""
        self.sampler = Sampler()
        self._thread: threading.Thread | None = None
        self._starting = threading.Lock()
        self._wake, self._ending = threading.Event(), threading.Event()
        self._misses, self._expected = [], []
        for meter in self._meters:
            meter.reported, meter.in_flight = meter.calls, 0

    def watch(self, meter: Meter) -> None:
        self._meters.append(meter)
        self._rank = ranks.rank() or self._rank  # by the exit, the process group may be gone
        self._hurry()

    def miss(self, target: Target, query: Query) -> None:
        """Have the daemon queue a bucket that has no winner."""
        if settings.daemon_url():
            due_s = time.monotonic() + (LOADS_FIRST_S if query.site.ragged else 0.0)
            self._misses.append((target, (query, due_s)))
            self._hurry()

    def expect(self, target: Target, site: Site, solved: Solved) -> None:
        """Tell of a solved size, unless a call soon shows the real one: then that is told."""
        self._expected.append(_Expected(target, site, solved, time.monotonic()))
        self._hurry()

    def start(self) -> None:
        """For what was noted before a daemon was named."""
        if self._thread is None and (self._meters or self._expected):
            self._hurry()

    def close(self) -> None:
        """Stop, with no last report."""
        self._closed = True
        self._ending.set()
        self._wake.set()

    def finish(self) -> None:
        """As the job ends: write the record, and give a working daemon a last report."""
        if (path := record_path()) and self._meters:
            self._write_record(Path(path).expanduser())
        if self._thread and not self._failing:
            self._ending.set()
            self._wake.set()
            self._thread.join(client.NETWORK_WAIT_S)

    def _hurry(self) -> None:
        if (url := settings.daemon_url()) is None:
            return
        with self._starting:
            if self._thread is None:
                self._started_s = time.monotonic()
                self._thread = threading.Thread(
                    target=self._run, args=(url,), name="gemmtune-report", daemon=True
                )
                self._thread.start()
        if not self._failing:
            self._wake.set()

    def _run(self, url: str) -> None:
        gap_s, last = FIRST_GAP_S, False
        while not last:
            if self._wake.wait(gap_s):
                self._ending.wait(SETTLE_S)
                self._wake.clear()
                gap_s = FIRST_GAP_S
            last = self._ending.is_set()
            if self._closed:
                return
            start_s = time.monotonic()
            try:
                self._report(url, last)
                self._failing = False
            except Exception as error:
                self._failing = True
                if not (self._closed or last):  # as the job ends, no kernel is left to run
                    self._warn(f"cannot report to the daemon at GEMMTUNE_URL ({first_line(error)})")
            gap_s = min(max(1.25 * gap_s, time.monotonic() - start_s), LONGEST_GAP_S)

    def _report(self, url: str, last: bool) -> None:
        """Loads go before misses, so that the daemon can tune a miss on them."""
        now_s, stamp = time.monotonic(), None
        misses = [miss for miss in list(self._misses) if last or miss[1][1] <= now_s]
        counts = [(meter.target, (meter, meter.calls)) for meter in list(self._meters)]
        self.sampler.collect()
        due = [
            (target, (meter, calls))
            for target, (meter, calls) in counts
            if calls > meter.reported and (last or not meter.in_flight or _has_news(meter))
        ]
        for target, batch in _batches(due):
            seen = [Observation(m.site, m.samples(m.reported, calls)) for m, calls in batch]
            stamp = _observe(url, target, seen)
            for meter, calls in batch:
                meter.reported = calls
        self._report_expected(url, last)
        for target, missed in _batches(misses):
            request = LookupRequest(target, tuple(query for query, _ in missed))
            with contextlib.suppress(InputError):
                client.post(url, "lookup", request, LookupResponse)
            for miss in missed:
                self._misses.remove((target, miss))
        if stamp is not None and not last:
            self._heard(stamp)

    def _report_expected(self, url: str, last: bool) -> None:
        real = {(m.target, m.site): m.rows for m in list(self._meters) if m.reported}
        since_s = time.monotonic() - PATIENCE_S
        due = [
            (e.target, e)
            for e in list(self._expected)
            if last or (e.target, e.site) in real or max(e.noted_s, self._started_s) < since_s
        ]
        for target, batch in _batches(due):
            sizes = [
                replace(e.solved, rows=real.get((target, e.site), e.solved.rows)) for e in batch
            ]
            _observe(
                url, target, [Observation(e.site, (), s) for e, s in zip(batch, sizes, strict=True)]
            )
            for expected in batch:
                self._expected.remove(expected)

    def _write_record(self, path: Path) -> None:
        if os.path.isdir(path):
            path /= "sites.json"
        if number := ranks.rank() or self._rank:
            path = path.with_stem(f"{path.stem}-rank{number}")
        self.sampler.collect()
        seen = [Observation(m.site, m.samples(0, m.calls)) for m in self._meters if m.calls]
        draft = path.with_name(f".{path.name}.{os.getpid()}")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(json.dumps(sites_document(seen)))
            draft.replace(path)
        except OSError as error:
            logging.getLogger("gemmtune").warning(
                "gemmtune: cannot write %s (%s): correct GEMMTUNE_RECORD", path, error.strerror
            )


def sites_document(observations: Iterable[Observation]) -> dict[str, object]:
    """A list of sites, as `gemmtune tune` reads it."""
    return {"gemmtune_sites": 1, "sites": [to_data(observation) for observation in observations]}


def _has_news(meter: Meter) -> bool:
    return any(call > meter.reported for *_, call in meter.loads.copy())


def _observe(url: str, target: Target, observations: Sequence[Observation]) -> int | None:
    """The daemon's stamp, or `None` if it refused the report, as it then always would."""
    request = ObservationRequest(target, tuple(observations))
    try:
        return client.post(url, "observations", request, ObservationResponse).stamp
    except InputError:
        return None


def _batches(items: Iterable[tuple[Target, T]]) -> Iterator[tuple[Target, list[T]]]:
    by_target: dict[Target, list[T]] = {}
    for target, item in items:
        by_target.setdefault(target, []).append(item)
    for target, members in by_target.items():
        for start in range(0, len(members), BATCH):
            yield target, members[start : start + BATCH]
