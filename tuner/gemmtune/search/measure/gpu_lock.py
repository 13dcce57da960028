"""A lock that lets only one of a machine's gemmtune processes measure on a GPU at a time."""

import contextlib
import fcntl
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from gemmtune.search.protocols import UnavailableError

POLL_S = 0.002
# Unlike /tmp, this is one folder for every user and every systemd service.
SHARED_FOLDER = Path("/dev/shm")


@contextlib.contextmanager
def locked_gpu(uuid: str, patience_s: float) -> Iterator[None]:
    """Hold the GPU's lock, which the system frees if this process dies."""
    folder = SHARED_FOLDER if os.access(SHARED_FOLDER, os.W_OK) else Path(tempfile.gettempdir())
    deadline = time.monotonic() + patience_s
    with contextlib.ExitStack() as turn:
        # Whoever waits holds the gate, so a process that has just had a turn cannot take the next.
        with _locked(folder / f"gemmtune-{uuid}.gate", deadline):
            turn.enter_context(_locked(folder / f"gemmtune-{uuid}.lock", deadline))
        yield


@contextlib.contextmanager
def _locked(path: Path, deadline: float) -> Iterator[None]:
    """Hold a file's lock. Raises `UnavailableError` if it is not free by the deadline."""
    descriptor = _open(path)
    try:
        while True:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            if time.monotonic() > deadline:
                raise UnavailableError(f"another gemmtune process is measuring, and holds {path}")
            time.sleep(POLL_S)
        yield
    finally:
        os.close(descriptor)


def _open(path: Path) -> int:
    """Open a lock file, creating it readable by every user if it is missing."""
    # Linux refuses a plain O_CREAT on another user's file in a shared folder.
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    try:
        with contextlib.suppress(FileExistsError):
            descriptor = os.open(path, flags | os.O_CREAT | os.O_EXCL)
            os.fchmod(descriptor, 0o444)
            return descriptor
        return os.open(path, flags)
    except OSError as error:
        raise UnavailableError(f"cannot lock {path}: {error.strerror}; remove it") from None
