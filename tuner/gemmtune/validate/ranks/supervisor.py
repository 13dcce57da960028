"""The parent of all ranks. It runs no workload, so it is always free to end them.

It prints one line of JSON: the cause once a rank has failed, or an empty string once all finished.
Anything on its standard input, or the end of it, makes it kill what is left and exit.
"""

import contextlib
import ctypes
import faulthandler
import json
import os
import pickle
import select
import shutil
import signal
import sys
import time
import traceback
from pathlib import Path

from gemmtune.core.collector import collector_paused, import_for_good
from gemmtune.core.process import die_with_parent
from gemmtune.validate.ranks.activity import STACK_SIGNAL
from gemmtune.validate.ranks.failures import failure_of

PR_SET_CHILD_SUBREAPER = 36
POLL_S = 0.05
# A rank's peers can notice its death before it has finished dying, which a busy GPU makes slow.
GRACE_S = 1.0  # after a rank has failed
LOST_PEER_GRACE_S = 30.0  # if it says that another has gone
RANK_MODULE = "gemmtune.validate.ranks.rank"


def main(folder: Path, world: int, transport: str) -> None:
    """Fork the ranks, report how they ended and, when told to, end all that they started."""
    # Whatever a rank has started becomes ours when the rank dies, so it can be found and reaped.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)
    try:
        if transport == "gloo-cpu":
            _import_for_all(folder)  # it may start CUDA, which no fork survives
        exits = _watch(folder, {_fork(folder, rank): rank for rank in range(world)})
        if exits is not None:
            failures = (failure_of(folder, rank, exits.get(rank)) for rank in range(world))
            cause = min(filter(None, failures), default=None)
            print(json.dumps(cause.description if cause else ""), flush=True)
            _released(None)
    finally:
        _end_descendants()
    shutil.rmtree(folder, ignore_errors=True)


def _import_for_all(folder: Path) -> None:
    """Import what the job needs, which would take each rank seconds."""
    import_for_good(RANK_MODULE)
    with collector_paused(), contextlib.suppress(Exception):  # a rank will report it
        pickle.loads((folder / "job").read_bytes())
    if "gemmtune.validate.compiled" in sys.modules:
        from gemmtune.torch_compat.distributed import COMPILER_MODULES

        for name in COMPILER_MODULES:
            import_for_good(name)


def _fork(folder: Path, rank: int) -> int:
    """Start a rank with its output and stack dumps in `folder`, and return its pid."""
    supervisor = os.getpid()
    if pid := os.fork():
        return pid
    try:
        die_with_parent()
        if os.getppid() == supervisor:
            log = os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT)
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os.dup2(log, 1)
            os.dup2(log, 2)
            stack = os.open(folder / f"{rank}.stack", os.O_WRONLY | os.O_CREAT)
            faulthandler.register(STACK_SIGNAL, stack)  # it works while the GIL is held
            import_for_good(RANK_MODULE).main(folder, rank)
            os._exit(0)  # exit handlers could wait for ever on a peer that has gone
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _released(timeout_s: float | None) -> bool:
    """Whether the launcher asks us to exit, or dies, within the timeout."""
    return bool(select.select([sys.stdin], [], [], timeout_s)[0])


def _watch(folder: Path, ranks: dict[int, int]) -> dict[int, int] | None:
    """Wait for the ranks, and return the exit status of those that ended. `None` if released."""
    exits: dict[int, int] = {}
    give_up = float("inf")
    while len(exits) < len(ranks) and time.monotonic() < give_up:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if (rank := ranks.get(pid)) is not None:
            exits[rank] = os.waitstatus_to_exitcode(status)
            if failure := failure_of(folder, rank, exits[rank]):
                grace_s = LOST_PEER_GRACE_S if failure.lost_peer else GRACE_S
                give_up = min(give_up, time.monotonic() + grace_s)
        elif _released(0 if pid else POLL_S):
            return None
    return exits


def _end_descendants() -> None:
    """Kill and reap children until none is left. Orphans become ours as their parents die."""
    with contextlib.suppress(ChildProcessError):
        while True:
            for pid in _children():
                os.kill(pid, signal.SIGKILL)
            if not os.waitpid(-1, os.WNOHANG)[0]:
                time.sleep(POLL_S)


def _children() -> list[int]:
    """List our children's pids, which are safe to signal: none is reused until we reap it."""
    children = []
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            parent = (path / "stat").read_bytes().rpartition(b")")[2].split()[1]
            if int(parent) == os.getpid():
                children.append(int(path.name))
    return children


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
    os._exit(0)  # unloading torch takes a second
