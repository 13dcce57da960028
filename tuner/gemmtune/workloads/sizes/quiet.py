"""Silences HiGHS, behind `milp`, which prints on some programs and would spoil `--json`."""

import contextlib
import ctypes
import os
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def native_output_dropped() -> Iterator[None]:
    """Drop what C code prints, unless another thread's output could be lost with it."""
    saved = None
    if threading.active_count() == 1:
        with contextlib.suppress(OSError):  # standard output may be closed
            saved = os.dup(1)
    if saved is None:
        yield
        return
    flush = ctypes.CDLL(None).fflush
    try:
        flush(None)
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        yield
    finally:
        flush(None)
        os.dup2(saved, 1)
        os.close(saved)
