"""Threads that keep writing to the job's store, to show other ranks that this process is alive."""

import contextlib
import os
import threading
import time
from collections.abc import Callable
from typing import Any

FIRST_GAP_S = 0.01
LONGEST_GAP_S = 1.0


class Heartbeat:
    """Calls `beat(store)`, ever more rarely, until it returns false or raises.

    If it is stopped before that, it calls `leave(store)`.

    The job may block its own connection for minutes, as it waits for the very rank that needs a
    beat. Another connection can take seconds to open. So a thread beats on each.
    """

    def __init__(
        self, store: Callable[[], Any], beat: Callable[[Any], bool], leave: Callable[[Any], object]
    ) -> None:
        self._leave, self._is_stopped = leave, False
        self._beat, self._ended, self._process = beat, threading.Event(), os.getpid()
        self._threads = [
            threading.Thread(target=self._run, args=it, name="gemmtune-heartbeat", daemon=True)
            for it in ((store, 0.0), (lambda: store().clone(), LONGEST_GAP_S))
        ]
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        """Stop, and wait for the threads: one that is inside torch as Python ends aborts it."""
        if os.getpid() == self._process:
            self._is_stopped = not self._ended.is_set()
            self._ended.set()
            for thread in set(self._threads) - {threading.current_thread()}:
                thread.join(LONGEST_GAP_S)

    def _run(self, connect: Callable[[], Any], delay_s: float) -> None:
        start_s = time.monotonic()
        if self._ended.wait(delay_s):
            return
        with contextlib.suppress(Exception):  # the rank warns when it next needs the store
            store = connect()
            while not self._ended.is_set() and self._beat(store):
                age_s = time.monotonic() - start_s
                self._ended.wait(min(max(FIRST_GAP_S, age_s / 8), LONGEST_GAP_S))
            self._ended.set()
            if self._is_stopped:
                self._leave(store)
