"""The size solver: one value for each symbol, satisfying all constraints together."""

from gemmtune.workloads.sizes.solver import Solution, solve_sizes

__all__ = ["Solution", "solve_sizes"]
