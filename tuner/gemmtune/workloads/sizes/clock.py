"""The clock of the solver's time limits. It stops while SciPy loads, which can outlast them."""

import contextlib
import threading
import time
from collections.abc import Iterator


class _Stopped(threading.local):
    seconds = 0.0


_stopped = _Stopped()


def now() -> float:
    """Monotonic seconds, less those for which this thread stopped the clock."""
    return time.monotonic() - _stopped.seconds


@contextlib.contextmanager
def stopped() -> Iterator[None]:
    started = time.monotonic()
    yield
    _stopped.seconds += time.monotonic() - started
