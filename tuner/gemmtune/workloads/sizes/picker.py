"""Narrows a satisfiable program, one size at a time, until one point is left."""

import math
from collections.abc import Sequence

from gemmtune.workloads.sizes.canonical import canonical
from gemmtune.workloads.sizes.optimiser import Point, minimise
from gemmtune.workloads.sizes.program import Linear, Program, holds

_MAX_DIRECT = 8


class Picker:
    """Adds conditions to a program and keeps it satisfiable. No step depends on a symbol's name."""

    def __init__(self, program: Program, point: Point, deadline: float) -> None:
        self._program = program
        self._point = point  # always satisfies the program
        self._deadline = deadline

    def is_forced(self, size: Linear) -> bool:
        """Whether `size` has only one possible value."""
        value = size.at(self._point)
        return not self.allows(size - value - 1) and not self.allows(-size + value - 1)

    def allows(self, row: Linear) -> bool:
        """Whether some point of the program has `row >= 0`."""
        return holds((row,), self._point) or self._best(Linear(), row) is not None

    def prefer(self, *rows: Linear) -> bool:
        """Require the rows if that is possible, and return whether it was."""
        point = self._point if holds(rows, self._point) else self._best(Linear(), *rows)
        if point is not None:
            self._program, self._point = self._program.requiring(*rows), point
        return point is not None

    def fix_nearest(self, size: Linear, target: int) -> int:
        """Fix `size` at its possible value nearest to `target`, the lower of two as near."""
        points = [self._best(-size, -size + target)]
        if points[0] is None or size.at(points[0]) != target:
            points.append(self._best(size, size - target))
        found = [point for point in points if point is not None] or [self._point]
        self._point = min(found, key=lambda point: abs(size.at(point) - target))
        self._program = self._program.fixing(size, size.at(self._point))
        return size.at(self._point)

    def raise_least(self, sizes: Sequence[Linear]) -> None:
        """Make the least of these sizes, which must be bounded above, as large as it can be."""
        if len(sizes) > _MAX_DIRECT:
            self._search_least(sizes)
            return
        program, least = self._program.widened()
        point = minimise(program.requiring(*(s - least for s in sizes)), -least, self._deadline)
        if point is not None:
            self._program = self._program.requiring(*(size - least.at(point) for size in sizes))
            self._point = point[:-1]

    def last_point(self, symbols: Sequence[Linear]) -> Point:
        """A point at which the symbols are positive and even, as far as they can be."""
        self.prefer(*(symbol - 1 for symbol in symbols))
        if len(symbols) > 1:
            self.raise_least([-symbol for symbol in symbols])
            self.raise_least(symbols)
        # Several points may be left. Given the same matrix, the solver picks the same one.
        program, numbers = canonical(self._program, len(symbols))
        total = Linear.total(Linear.variable(number) for number in numbers[: len(symbols)])
        point = minimise(program, total, self._deadline)
        # Rounding can make `milp` miss a lone point, but one is always at hand.
        return self._point if point is None else [point[number] for number in numbers]

    def _search_least(self, sizes: Sequence[Linear]) -> None:
        """Raise the least size by bisection, since as an objective it takes exponential time."""
        values = [size.at(self._point) for size in sizes]
        possible, impossible = min(values), math.inf
        trial, step = max(sum(values) // len(values), possible + 1), 1
        while possible + 1 < impossible:
            point = self._best(Linear(), *(size - trial for size in sizes))
            if point is None:
                impossible, trial = trial, trial - step
            else:
                self._point, possible = point, min(size.at(point) for size in sizes)
                trial = possible + step
            step *= 2
            if not possible < trial < impossible:
                trial = (possible + int(impossible)) // 2
        self._program = self._program.requiring(*(size - possible for size in sizes))

    def _best(self, objective: Linear, *rows: Linear) -> Point | None:
        return minimise(self._program.requiring(*rows), objective, self._deadline)
