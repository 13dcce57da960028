"""A task's candidates as points on a grid, with the cost model's opinion of each."""

from collections.abc import Hashable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from gemmtune.core.problem import Load, Site, Task
from gemmtune.core.results import Candidate, Config
from gemmtune.core.target import Device
from gemmtune.kernels.contract import Kernel

LIBRARY = "library"
# How much slower, in log time, a candidate is taken to be for each value that it shares with one
# already picked. The cost model is too rough to be believed about a few percent.
SAMENESS_PENALTY = 0.06

Mask = NDArray[np.bool_]


def weighted_mean(loads: Sequence[Load], values: Iterable[float]) -> float:
    """The objective: one value for each load, averaged by the loads' weights."""
    total = sum(load.weight * value for load, value in zip(loads, values, strict=True))
    return total / sum(load.weight for load in loads)


def binary_of(kernel: Kernel, site: Site, config: Config, device: Device) -> Hashable:
    """Equal for candidates that one compile serves, at any site."""
    return kernel.name, kernel.binary_key(site, config, device)


class Space:
    """Every config of every kernel that takes a task.

    `points` has a row for each candidate and a column for each of `settings`, holding the rank of
    the candidate's value among that setting's `values`, or -1 if its kernel has no such setting.
    Column 0 is the kernel. `binaries` lists the rows that each binary serves.
    Methods choose among the rows that a `free` mask allows.
    """

    def __init__(self, task: Task, kernels: Iterable[Kernel], device: Device) -> None:
        site, loads = task.problem.site, task.loads
        self.candidates: list[Candidate] = []
        self.declined: dict[str, str] = {}
        self.binaries: dict[Hashable, list[int]] = {}
        self._siblings: list[list[int]] = []
        costs_us = []
        for kernel in kernels:
            if reason := kernel.declines(site, device):
                self.declined[kernel.name] = reason
                continue
            for config in kernel.space(site, device):
                rows = self.binaries.setdefault(binary_of(kernel, site, config, device), [])
                rows.append(len(self.candidates))
                self._siblings.append(rows)
                self.candidates.append(Candidate(kernel.name, config))
                predicted = (kernel.cost_us(site, load, config, device) for load in loads)
                costs_us.append(weighted_mean(loads, predicted))
        self.row = {candidate: row for row, candidate in enumerate(self.candidates)}
        families = np.array([candidate.family for candidate in self.candidates])
        self.families: dict[str, Mask] = {
            family: families == family for family in dict.fromkeys(families.tolist())
        }
        self.log_costs = np.log(np.nan_to_num(costs_us, nan=1e30).clip(1e-3, 1e30))

        names = sorted({name for candidate in self.candidates for name in candidate.config})
        columns = [[c.kernel for c in self.candidates]]
        columns += [[c.config.get(name) for c in self.candidates] for name in names]  # type: ignore[misc]
        self.settings = ["kernel", *names]
        self.values = [_sorted_values(column) for column in columns]
        ranks = [{value: rank for rank, value in enumerate(values)} for values in self.values]
        self.points = np.array(
            [[rank.get(v, -1) for v in column] for rank, column in zip(ranks, columns, strict=True)]
        ).T

    def everything(self) -> Mask:
        return np.ones(len(self.candidates), dtype=np.bool_)

    def siblings(self, candidate: Candidate) -> list[int]:
        """The rows that share the candidate's binary, its own included."""
        return self._siblings[self.row[candidate]] if candidate in self.row else []

    def promising(self, free: Mask, taken: Mask) -> int | None:
        """The cost model's best, leaning to values that the `taken` candidates lack."""
        scores = self.log_costs.copy()
        for column, values in zip(self.points.T + 1, self.values, strict=True):
            counts = np.bincount(column[taken], minlength=len(values) + 1)
            scores += SAMENESS_PENALTY * np.sqrt(counts)[column]
        return _least(scores, free)

    def most_promising(self, count: int) -> list[Candidate]:
        """That many of each family, since one family's cost model says little about another's."""
        picked = []
        for members in self.families.values():
            taken = ~self.everything()
            for _ in range(count):
                if (row := self.promising(members & ~taken, taken)) is not None:
                    taken[row] = True
                    picked.append(self.candidates[row])
        return picked

    def neighbour(self, row: int, free: Mask) -> int | None:
        """The best-looking candidate that differs from this one in a single setting."""
        differences = (self.points != self.points[row]).sum(axis=1)
        return _least(self.log_costs, free & (differences == 1))

    def nearest(self, point: NDArray[np.int_], free: Mask) -> int | None:
        """The closest config of the point's kernel. The cost model settles near-ties."""
        distances = np.abs(self.points - point).sum(axis=1)
        return _least(distances + self.log_costs, free & (self.points[:, 0] == point[0]))


def _sorted_values(column: Iterable[object]) -> list[object]:
    present = {value for value in column if value is not None}
    return sorted(present, key=lambda value: (isinstance(value, str), value))


def _least(scores: NDArray[np.floating], allowed: Mask) -> int | None:
    return int(np.where(allowed, scores, np.inf).argmin()) if allowed.any() else None
