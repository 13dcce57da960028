"""The CPUs that there are to compile on."""

import contextlib
import functools
import math
import os
import platform
from pathlib import Path


def usable_cpus() -> int:
    cpus = len(os.sched_getaffinity(0))
    # A container may see all of its host's CPUs, and have a quota of a few.
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cpus = min(cpus, math.ceil(int(quota) / int(period)))
    return cpus


@functools.cache
def instruction_set() -> str:
    """Equal on two machines only if native code that is compiled on one runs on the other."""
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open(errors="replace") as lines:
        for line in lines:
            if line.startswith(("flags", "Features")):
                return " ".join([platform.machine(), *sorted(line.partition(":")[2].split())])
    return platform.machine()


def cpus_of_this_rank() -> int:
    """An equal share among the ranks that `torchrun` started on this machine."""
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max(usable_cpus() // max(int(ranks) if ranks.isdecimal() else 1, 1), 1)
