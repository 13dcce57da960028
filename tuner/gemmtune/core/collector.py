"""Pauses Python's garbage collector during work that makes many objects and no cycles."""

import contextlib
import gc
import importlib
from collections.abc import Iterator
from types import ModuleType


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


def import_for_good(name: str) -> ModuleType:
    """Import a large module as a process starts, and keep the collector from ever walking it."""
    with collector_paused():
        module = importlib.import_module(name)
        gc.freeze()
    return module
