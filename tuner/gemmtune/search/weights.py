"""A task's weight in its model's step. The daemon imports this, so it needs no torch."""

from gemmtune.core.problem import Task, flops, least_bytes

LAUNCH_US = 5.0
FLOPS_PER_US = 6.5e8
BYTES_PER_US = 3e6


def rough_us(task: Task) -> float:
    """About how long a call takes. Only the ratios matter, which differ little among GPUs."""
    site, load = task.problem.site, task.loads[0]
    return LAUNCH_US + max(flops(site, load) / FLOPS_PER_US, least_bytes(site, load) / BYTES_PER_US)
