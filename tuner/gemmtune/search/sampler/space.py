"""A task's search space: its candidates as points on a grid, with their predicted times."""

from collections.abc import Hashable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from gemmtune.core.problem import Load, Site, Task
from gemmtune.core.results import Candidate, Config
from gemmtune.core.target import LIBRARY, Device
from gemmtune.kernels.contract import Kernel

Mask = NDArray[np.bool_]
Vector = NDArray[np.float64]


def weighted_mean(loads: Sequence[Load], values: Iterable[float]) -> float:
    """Average one value for each load by the loads' weights, which gives the objective."""
    total = sum(load.weight * value for load, value in zip(loads, values, strict=True))
    return total / sum(load.weight for load in loads)


def binary_of(kernel: Kernel, site: Site, config: Config, device: Device) -> Hashable:
    """A key that is equal for all candidates that one compile serves, at any site."""
    return kernel.name, kernel.binary_key(site, config, device)


def best_of_each_way(ranked: Iterable[Candidate]) -> list[Candidate]:
    """The first of our kernels' candidates that gathers its tokens itself, and the first other.

    At a routed site the other reads them after a pass. Either way may be mispredicted as a whole.
    """
    firsts: dict[bool, Candidate] = {}
    for candidate in ranked:
        if candidate.family != LIBRARY:
            firsts.setdefault(_gathers(candidate), candidate)
    return list(firsts.values())


def _gathers(candidate: Candidate) -> bool:
    return candidate.config.get("gather") is True


def logarithms(costs_us: Sequence[float] | Vector) -> Vector:
    """The logarithms of predicted times, clipped so that they are always finite."""
    return np.log(np.nan_to_num(costs_us, nan=1e30).clip(1e-3, 1e30))


class Space:
    """Every config of every kernel that takes a task.

    `points` has a row for each candidate and a column for each of `settings`, holding the rank of
    the candidate's value among that setting's `values`, or -1 if its kernel has no such setting.
    Column 0 is the kernel. `binaries` lists the rows that each binary serves, and `run_time` marks
    the columns that differ among such rows. `log_costs` include `log_surcharges`, which are
    predicted for collapsing beside a collective. `gathers` marks the rows that need no pass before
    them at a routed site.
    """

    def __init__(self, task: Task, kernels: Iterable[Kernel], device: Device) -> None:
        site, loads = task.problem.site, task.loads
        weights = [load.weight for load in loads]
        self.kernels: dict[str, Kernel] = {}
        self.candidates: list[Candidate] = []
        self.declined: dict[str, str] = {}
        self.binaries: dict[Hashable, list[int]] = {}
        self.siblings: list[list[int]] = []  # the rows that share each row's binary
        costs_us: list[float] = []
        surcharges: list[float] = []
        for kernel in kernels:
            if reason := kernel.declines(site, device):
                self.declined[kernel.name] = reason
                continue
            self.kernels[kernel.name], configs = kernel, kernel.space(site, device)
            for config in configs:
                rows = self.binaries.setdefault(binary_of(kernel, site, config, device), [])
                rows.append(len(self.candidates))
                self.siblings.append(rows)
                self.candidates.append(Candidate(kernel.name, config))
            forecast = kernel.forecast(site, loads, configs, device)
            costs_us += np.average(forecast.costs_us, 0, weights).tolist()
            surcharges += np.average(forecast.surcharges, 0, weights).tolist()
        self.row = {candidate: row for row, candidate in enumerate(self.candidates)}
        families = np.array([candidate.family for candidate in self.candidates])
        self.families: dict[str, Mask] = {
            family: families == family for family in dict.fromkeys(families.tolist())
        }
        self.gathers: Mask = np.array([*map(_gathers, self.candidates)], np.bool_)
        self.log_surcharges: Vector = np.log(surcharges)
        self.log_costs = logarithms(costs_us) + self.log_surcharges

        names = sorted({name for candidate in self.candidates for name in candidate.config})
        columns = [[c.kernel for c in self.candidates]]
        columns += [[c.config.get(name) for c in self.candidates] for name in names]  # type: ignore[misc]
        self.settings = ["kernel", *names]
        self.values = [_sorted_values(column) for column in columns]
        ranks = [{value: rank for rank, value in enumerate(values)} for values in self.values]
        self.points = np.array(
            [[rank.get(v, -1) for v in column] for rank, column in zip(ranks, columns, strict=True)]
        ).T
        firsts = [rows[0] for rows in self.siblings]
        self.run_time: Mask = (self.points != self.points[firsts]).any(axis=0)

    def everything(self) -> Mask:
        return np.ones(len(self.candidates), dtype=np.bool_)


def _sorted_values(column: Iterable[object]) -> list[object]:
    present = {value for value in column if value is not None}
    return sorted(present, key=lambda value: (isinstance(value, str), value))
