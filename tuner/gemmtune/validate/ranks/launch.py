"""Runs a function on every rank, and says which rank died, raised or hung."""

import contextlib
import json
import logging
import os
import pickle
import select
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from gemmtune.core.errors import GemmtuneError
from gemmtune.core.process import same_imports, usable_cpus
from gemmtune.validate.ranks.activity import stages, whereabouts
from gemmtune.validate.ranks.failures import last_output
from gemmtune.validate.ranks.placement import Placement

if TYPE_CHECKING:
    from gemmtune.validate.ranks.rank import Rank

EXIT_WAIT_S = 30.0  # a GPU's memory is free only once its process is gone
PROGRESS_S = 20.0

R = TypeVar("R")

_log = logging.getLogger("gemmtune.validate")


class RankError(GemmtuneError):
    """A rank died, raised or ran past the deadline. All ranks have been ended."""


def run_ranks(
    function: "Callable[[Rank, Any], R]", argument: Any, placement: Placement, timeout_s: float
) -> list[R]:
    """Run `function(rank, argument)` on every rank, and return the results. All must pickle.

    The ranks belong to a supervisor, which ends them when its standard input closes: here, or
    when this process dies, however that happens.
    """
    folder = Path(tempfile.mkdtemp(prefix="gemmtune-ranks-"))
    try:
        (folder / "job").write_bytes(pickle.dumps((function, argument, placement, timeout_s)))
        supervisor = _start(folder, placement)
        try:
            _wait(supervisor, folder, placement.world, timeout_s)
            results = [folder / f"{rank}.result" for rank in range(placement.world)]
            return [pickle.loads(path.read_bytes()) for path in results]
        finally:
            _stop(supervisor)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _start(folder: Path, placement: Placement) -> subprocess.Popen[bytes]:
    """Start the supervisor, in a session of its own."""
    command = [sys.executable, "-P", "-m", "gemmtune.validate.ranks.supervisor"]
    with (folder / "supervisor.log").open("wb") as log:
        return subprocess.Popen(
            [*command, str(folder), str(placement.world), placement.transport],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env=_environment(placement),
            start_new_session=True,
        )


def _environment(placement: Placement) -> dict[str, str]:
    """The ranks' environment: a share of the CPUs each, and only the loopback network."""
    share = str(max(1, usable_cpus() // placement.world))
    defaults = {"OMP_NUM_THREADS": share, "TORCHINDUCTOR_COMPILE_THREADS": share}
    fixed = {
        **same_imports(),
        "LOCAL_WORLD_SIZE": str(placement.world),  # or each rank's compilers take every CPU
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }
    if not placement.on_gpu:
        fixed["CUDA_VISIBLE_DEVICES"] = ""
    return defaults | dict(os.environ) | fixed


def _wait(supervisor: subprocess.Popen[bytes], folder: Path, world: int, timeout_s: float) -> None:
    """Wait for the ranks, logging their progress. Raises `RankError` if one fails or is late."""
    assert supervisor.stdout is not None
    answer = select.poll()
    answer.register(supervisor.stdout, select.POLLIN)
    started, waited_s = time.monotonic(), 0.0
    while not answer.poll(min(PROGRESS_S, timeout_s - waited_s) * 1000):
        if (waited_s := time.monotonic() - started) >= timeout_s:
            raise RankError(
                f"a rank hung, or needs more than the timeout of {timeout_s:g} s; "
                + whereabouts(folder, world, supervisor.pid)
            )
        _log.info("After %.0f s of at most %g, %s", waited_s, timeout_s, stages(folder, world))
    line = supervisor.stdout.readline()
    if not line:
        raise RankError(f"the ranks' supervisor died{last_output(folder / 'supervisor.log')}")
    if cause := json.loads(line):
        raise RankError(cause)


def _stop(supervisor: subprocess.Popen[bytes]) -> None:
    """Have the supervisor end the ranks, and wait for it to exit."""
    assert supervisor.stdin is not None
    assert supervisor.stdout is not None
    # A fork of this process may hold the pipe open too, so closing it is not enough.
    with contextlib.suppress(OSError), supervisor.stdin:
        supervisor.stdin.write(b"\n")
    try:
        supervisor.wait(EXIT_WAIT_S)
    except subprocess.TimeoutExpired:
        supervisor.kill()
        supervisor.wait()
    supervisor.stdout.close()
