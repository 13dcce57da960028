"""The thread that reads stored winners into memory before any job asks for them."""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence

from gemmtune.core.errors import InputError, StoreError
from gemmtune.core.problem import Site
from gemmtune.core.target import Target
from gemmtune.daemon.known import Known
from gemmtune.db import lookup
from gemmtune.db.database import Database
from gemmtune.db.recall import Recall

POLL_S = 0.5
BATCH = 32  # sites


class Preloader:
    """It leaves half of the memory to lookups, so it never displaces what they have read."""

    def __init__(
        self,
        database: Database,
        recall: Recall,
        sites: Known[Site],
        targets: Callable[[], Sequence[Target]],
    ) -> None:
        self._database, self._recall, self._sites = database, recall, sites
        self._targets = targets
        self._basis: object = None
        self._tick = 0  # up to which changes have been read
        self._parsed: set[str] = set()  # the keys of the sites read so far, which never change
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="preload", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stop.set()
        self._thread.join()

    def catch_up(self) -> None:
        """Read the sites that have changed since the last call, the latest first."""
        targets = self._targets()
        with self._database.read() as connection:
            now = self._recall.catch_up(connection)
            tick, basis = now.tick, (targets, now.validated_only, self._recall.clearings)
            since = self._tick if basis == self._basis else 0
            keys = lookup.changed_since(connection, since, targets) if since < tick else []
        for at in range(0, len(keys), BATCH):
            started = time.thread_time()
            if self._recall.is_half_full:
                break
            self._read(set(keys[at : at + BATCH]), targets)
            if self._stop.wait(time.thread_time() - started):  # lookups get half of the time
                return
        self._basis, self._tick = basis, tick

    def _read(self, keys: set[str], targets: Sequence[Target]) -> None:
        with self._database.read() as connection:
            now = self._recall.catch_up(connection)
            for target in targets:
                lookup.recalled(
                    connection, keys, target, now.stamp, now.validated_only, self._recall
                )
            stored = lookup.site_data(connection, keys - self._parsed)
        self._parsed |= keys
        for data in stored:
            with contextlib.suppress(InputError):
                _ = self._sites.read(data).key

    def _run(self) -> None:
        while not self._stop.wait(POLL_S):
            with contextlib.suppress(StoreError):  # the scheduler reports it
                self.catch_up()
