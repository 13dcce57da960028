"""Pauses Python's garbage collector during work that makes many objects and no cycles."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Turn the collector off, since its repeated walks of new objects stall every thread."""
    if not gc.isenabled():  # whoever turned it off, perhaps another thread, turns it on again
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
