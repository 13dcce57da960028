"""Problems made small enough for a CPU, where Triton is interpreted and real sizes take hours."""

import dataclasses
from collections.abc import Iterable

from gemmtune.core.problem import Problem, Site, Task
from gemmtune.core.scaling import MX_BLOCK
from gemmtune.core.user_call import CPU_ELEMENTS
from gemmtune.workloads.loads import synthetic_task
from gemmtune.workloads.sites import refitted

MAX_WIDTH = 128
MAX_GROUPS = 4
MAX_ROWS = 128
LIMITS = f"widths of {MAX_WIDTH}, {MAX_GROUPS} groups and {MAX_ROWS} rows"

_FEW_ROWS = 8
_ALIGNMENT = 16


def is_small(problem: Problem) -> bool:
    """Whether a CPU can tune the problem at its real size."""
    if call := problem.site.call:
        return call.elements(problem.bucket) <= CPU_ELEMENTS
    return problem.bucket <= MAX_ROWS and _small_site(problem.site) == problem.site


def shrink(task: Task) -> Task:
    """Scale a task down for a CPU. Proportions are kept, so a decode step stays one."""
    if task.problem.site.call or is_small(task.problem):  # only its user knows what sizes it takes
        return task
    site, rows = task.problem.site, task.loads[0].rows
    small = _small_site(site)
    if site.ragged:
        rows = max(rows * small.groups // site.groups, min(rows, _FEW_ROWS))
    return synthetic_task(small, min(rows, MAX_ROWS), task.label)


def shrink_all(tasks: Iterable[Task]) -> tuple[Task, ...]:
    """Shrink each task. Of those that become the same problem, only the first is kept."""
    distinct: dict[str, Task] = {}
    for task in map(shrink, tasks):
        distinct.setdefault(task.problem.key, task)
    return tuple(distinct.values())


def _small_site(site: Site) -> Site:
    """The site with its widths scaled down in proportion, and its groups capped."""
    widest = max(site.sizes(1))
    step = 2 * MX_BLOCK if site.packed else _ALIGNMENT  # each half of a pair holds whole blocks

    def narrow(width: int | None) -> int | None:
        if width is None or width <= MAX_WIDTH:
            return width
        return step * max(round(width * MAX_WIDTH / widest / step), 1)

    small = dataclasses.replace(
        site,
        m=narrow(site.m),
        n=narrow(site.n),
        k=narrow(site.k),
        groups=min(site.groups, MAX_GROUPS),
    )
    return site if small == site else refitted(small)
