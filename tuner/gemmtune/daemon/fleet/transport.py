"""Starting a worker's process on this machine, and exchanging frames with it."""

import contextlib
import os
import signal
import socket
import struct
import subprocess
import sys
from multiprocessing.connection import Connection
from typing import Protocol

from gemmtune.core.process import describe_exit, same_imports
from gemmtune.search.protocols import UnavailableError

EXIT_WAIT_S = 10.0
STALL_S = 60  # for a frame that has been begun
# They describe the daemon's environment, and would put its torch in front of another one's.
_OWN_VARIABLES = ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV")


class LostError(UnavailableError):
    """A worker has died, or cannot be reached."""


class Link(Protocol):
    """A channel of frames to a worker. `send` and `receive` raise `LostError` once it is gone."""

    def send(self, frame: bytes) -> None: ...

    def receive(self, wait_s: float) -> bytes | None: ...

    def close(self) -> None: ...


class ProcessLink:
    """A `Link` to a new worker process, in the interpreter `python` or else in this one.

    The worker dies with the thread that started it.
    """

    def __init__(self, python: str | None) -> None:
        ours, theirs = socket.socketpair()
        for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
            ours.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", STALL_S, 0))
        self._pipe = Connection(ours.detach())
        try:
            with theirs:
                self._process = subprocess.Popen(
                    [python or sys.executable, "-P", "-m", "gemmtune.daemon.fleet.worker"],
                    env=_environment(own=python is None),
                    stdin=theirs.fileno(),
                    stdout=2,  # the daemon's standard output may be JSON
                    # Ctrl-C reaches only the daemon, which stops in order. In a new session the
                    # worker would be a scheduling group of its own, where niceness does nothing.
                    process_group=0,
                )
        except OSError as error:
            self._pipe.close()
            raise LostError(f"the worker did not start ({error.strerror})") from None

    def send(self, frame: bytes) -> None:
        try:
            self._pipe.send_bytes(frame)
        except OSError:
            raise self._lost() from None

    def receive(self, wait_s: float) -> bytes | None:
        try:
            return self._pipe.recv_bytes() if self._pipe.poll(wait_s) else None
        except (EOFError, OSError):
            raise self._lost() from None

    def close(self) -> None:
        """Close the socket, which ends the worker, and kill the worker if it lingers."""
        self._pipe.close()
        for _ in range(2):  # a process that is stuck in a driver outlasts even the kill
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(EXIT_WAIT_S)
                return
            os.killpg(self._process.pid, signal.SIGKILL)

    def _lost(self) -> LostError:
        self.close()
        code = self._process.returncode
        how = describe_exit(code)
        return LostError(f"the worker ended ({how})")


def _environment(own: bool) -> dict[str, str]:
    if own:
        return os.environ | same_imports()
    return {name: value for name, value in os.environ.items() if name not in _OWN_VARIABLES}
