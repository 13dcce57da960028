"""How many CPUs there are to compile on."""

import contextlib
import math
import os
from pathlib import Path


def usable_cpus() -> int:
    cpus = len(os.sched_getaffinity(0))
    # A container may see all of its host's CPUs, and have a quota of a few.
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cpus = min(cpus, math.ceil(int(quota) / int(period)))
    return cpus


def cpus_of_this_rank() -> int:
    """An equal share among the ranks that `torchrun` started on this machine."""
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max(usable_cpus() // max(int(ranks) if ranks.isdecimal() else 1, 1), 1)
