"""This process's CPUs, and the child processes that it starts."""

import contextlib
import ctypes
import functools
import math
import os
import platform
import signal
import sys
from pathlib import Path

_PR_SET_PDEATHSIG = 1


def usable_cpus() -> int:
    """How many CPUs this process may use, by its affinity and its container's quota."""
    cpus = len(os.sched_getaffinity(0))
    # A container may see all of its host's CPUs, and have a quota of a few.
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cpus = min(cpus, math.ceil(int(quota) / int(period)))
    return cpus


@functools.cache
def instruction_set() -> str:
    """The CPU's architecture and features, which decide what native code runs on it."""
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open(errors="replace") as lines:
        for line in lines:
            if line.startswith(("flags", "Features")):
                return " ".join([platform.machine(), *sorted(line.partition(":")[2].split())])
    return platform.machine()


def cpus_of_this_rank() -> int:
    """This rank's share of the CPUs, among the ranks that `torchrun` started on this machine."""
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max(usable_cpus() // max(int(ranks) if ranks.isdecimal() else 1, 1), 1)


def die_with_parent() -> None:
    """Have Linux kill this process when the thread that started it ends."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def same_imports() -> dict[str, str]:
    """The environment variable with which a child process imports what this process does."""
    return {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}


def describe_exit(code: int | None) -> str:
    """A child process's exit code in words, such as `Killed` or `exit status 1`."""
    return (code and code < 0 and signal.strsignal(-code)) or f"exit status {code}"
