"""The thread that queues lookups' misses, so that no answer has to wait for the write lock."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from gemmtune.db.database import Database
from gemmtune.db.lookup import Note, Reply
from gemmtune.db.queue import MAX_QUEUED

FEW_MISSES = 64  # which are queued in a fraction of the 200 ms that a job waits
BRIEF_S = 0.08
PATIENT_S = 1.0


class Handover(NamedTuple):
    """A reply that can be sent now, and a better one that is worth waiting `wait_s` for.

    `queued` completes once the misses are queued, with a reply that names their jobs.
    """

    reply: Reply
    queued: Future[Reply] | None = None
    wait_s: float = 0.0


class Backlog:
    """Queues lookups' misses on one background thread, in the order of their lookups."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._thread = ThreadPoolExecutor(1, "misses")
        self._lock = threading.Lock()
        self._waiting = 0

    def add(self, reply: Reply, missed: list[int], queue: Callable[[], Reply]) -> Handover:
        """Schedule `queue` for the reply's misses, at the indices `missed`, without waiting.

        A reply with winners or blocks is worth holding back only while no other write is ahead.
        """

        def noting(text: str) -> Reply:
            return reply.noting(dict.fromkeys(missed, Note(text)))

        is_quick = len(missed) <= FEW_MISSES and not self._database.has_writer()
        with self._lock:
            if self._waiting >= MAX_QUEUED:
                return Handover(noting("not queued: too many misses are waiting"))
            is_quick &= not self._waiting
            self._waiting += len(missed)

        def work() -> Reply:
            try:
                return queue()
            finally:
                with self._lock:
                    self._waiting -= len(missed)

        quick_s, slow_s = (PATIENT_S, BRIEF_S) if reply.is_empty else (BRIEF_S, 0.0)
        meanwhile = noting("waiting to be queued")
        return Handover(meanwhile, self._thread.submit(work), quick_s if is_quick else slow_s)

    def close(self) -> None:
        """Drop the misses that still wait. A job's traffic reports will bring them up again."""
        self._thread.shutdown(cancel_futures=True)
