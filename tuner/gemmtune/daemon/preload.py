"""The thread that reads stored winners into memory before any job asks for them."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Sequence

from gemmtune.core.errors import InputError, StoreError
from gemmtune.core.problem import Site
from gemmtune.core.target import Target
from gemmtune.daemon.parse_cache import ParseCache
from gemmtune.db import lookup
from gemmtune.db.database import Database
from gemmtune.db.winner_cache import WinnerCache

POLL_S = 0.5
IDLE_S = 0.5  # with no lookup for this long, it reads at full speed
BATCH = 32  # sites


class Preloader:
    """Fills the winner cache and the cache of parsed sites until `stop` is set.

    It reads no more once the winner cache is half full, so it never evicts what lookups have read.
    """

    def __init__(
        self,
        database: Database,
        cache: WinnerCache,
        sites: ParseCache[Site],
        targets: Callable[[], Sequence[Target]],
        stop: threading.Event,
    ) -> None:
        self._database, self._cache, self._sites = database, cache, sites
        self._targets, self._stop = targets, stop
        self._basis: object = None
        self._asked_at_s = -math.inf
        self._parsed: set[str] = set()  # the keys of the sites read so far, which never change

    def run(self) -> None:
        while not self._stop.wait(POLL_S):
            with contextlib.suppress(StoreError):  # the scheduler reports it
                while self.catch_up():  # a burst of changes may have gone on meanwhile
                    pass

    def give_way(self) -> None:
        """Note a lookup. While they keep coming, preloading takes only half of the time."""
        self._asked_at_s = time.monotonic()

    def catch_up(self) -> bool:
        """Read the sites that changed since the last call. Returns whether they were many."""
        targets, earlier, self._basis = self._targets(), self._basis, None  # until it has ended
        with self._database.read() as connection:
            basis = targets, self._cache.catch_up(connection).validated_only
            changed = self._cache.take_changes()
        if changed is None or basis != earlier:
            with self._database.read() as connection:
                keys = lookup.sites_won(connection, targets)
        else:
            keys = [*changed]
        for at in range(0, len(keys), BATCH):
            started = time.thread_time()
            if self._cache.is_half_full:
                break
            self._read(set(keys[at : at + BATCH]), targets)
            is_idle = time.monotonic() > self._asked_at_s + IDLE_S
            if self._stop.wait(0 if is_idle else time.thread_time() - started):
                return False
        self._basis = basis
        return len(keys) > BATCH

    def _read(self, keys: set[str], targets: Sequence[Target]) -> None:
        """Cache these sites' winners on each target, and parse the sites that are new."""
        with self._database.read() as connection:
            now = self._cache.catch_up(connection)
            for target in targets:
                lookup.cached_entries(
                    connection, keys, target, now.stamp, now.validated_only, self._cache
                )
            stored = lookup.site_data(connection, keys - self._parsed)
        self._parsed |= keys
        for data in stored:
            with contextlib.suppress(InputError):
                _ = self._sites.read(data).key
