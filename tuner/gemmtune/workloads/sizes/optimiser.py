"""Exact optima of a program, from SciPy's `milp`.

`milp` works in floating point, so it is kept away from large numbers. A choice goes to it only if
the variables' bounds allow a small big-M; the other choices, and rows that merely guard against
overflow, are checked afterwards and branched on here.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gemmtune.core.errors import UnsupportedError
from gemmtune.core.problem import MAX_SIZE
from gemmtune.workloads.sizes import clock
from gemmtune.workloads.sizes.program import Choice, Linear, Program, Rows, holds
from gemmtune.workloads.sizes.quiet import native_output_dropped

Point = list[int]
_Range = tuple[float, float]
_Terms = tuple[tuple[int, int], ...]

_MAX_BIG_M = 1 << 18  # times milp's integrality tolerance, 1e-6, this stays well under 1
_MAX_NUMBER = 1 << 40
_PROPAGATION_ROUNDS = 6
_PLAIN_NODES = 500
_SMALL_POINT_GAP = 0.5
_UNBOUNDED = (-math.inf, math.inf)
_OPTIMAL, _OUT_OF_TIME, _INFEASIBLE = 0, 1, 2


class TooHardError(UnsupportedError):
    """The solver found neither an answer nor a proof that there is none."""


def minimise(program: Program, objective: Linear, deadline: float) -> Point | None:
    """A best point, or `None` if there is no point. The objective must be bounded below."""
    # A large bound is only a guard while nothing forces a large value.
    large = _MAX_NUMBER if any(row.constant < -MAX_SIZE for row in program.rows) else MAX_SIZE
    guards = tuple(((row,),) for row in program.rows if row.constant > large)
    rows = tuple(row for row in program.rows if row.constant <= large)
    required = set(program.rows)
    choices = tuple(c for c in program.choices if not any(map(required.issuperset, c)))
    stack = [(-math.inf, Program(program.width, rows, choices + guards))]
    best, best_value = None, math.inf
    while stack:
        bound, node = stack.pop()
        point = _relaxed_optimum(node, objective, deadline) if bound < best_value else None
        if point is None or objective.at(point) >= best_value:
            continue
        broken = next((c for c in node.choices if not any(holds(a, point) for a in c)), None)
        if broken is None:
            best, best_value = point, objective.at(point)
        else:
            stack += [(objective.at(point), child) for child in _branches(node, broken, point)]
    return best


def _branches(program: Program, choice: Choice, point: Point) -> list[Program]:
    """One program for each alternative, with the nearest to `point` last."""
    rest = replace(program, choices=tuple(c for c in program.choices if c != choice))
    nearest_last = sorted(choice, key=lambda rows: min(row.at(point) for row in rows))
    return [rest.requiring(*rows) for rows in nearest_last]


def _relaxed_optimum(program: Program, objective: Linear, deadline: float) -> Point | None:
    """A best point of the rows and of those choices that a small big-M can encode."""
    if clock.now() > deadline:
        raise _out_of_time()
    encoded = _with_big_m(program) if program.choices else program
    ranges = _ranges(encoded.rows)
    if ranges is None:
        return None
    if not ranges:
        return [0] * program.width
    point = _milp(encoded.width, ranges, objective, deadline)
    if point and objective.terms and max(map(abs, point)) > MAX_SIZE:
        # Later steps compute with this point, so what the objective leaves free is made small.
        best = encoded.fixing(objective, objective.at(point))
        point = _relaxed_optimum(best, Linear(), deadline) or point
    return point and point[: program.width]


def _with_big_m(program: Program) -> Program:
    """The program with a 0-1 variable for each alternative. Choices too wide are left out."""
    bounds = _variable_bounds(program)
    width, rows = program.width, list(program.rows)
    for choice in program.choices:
        shortfalls = {row: -_least(row, bounds) for alternative in choice for row in alternative}
        if max(shortfalls.values()) > _MAX_BIG_M:
            continue
        switches = [Linear.variable(width + offset) for offset in range(len(choice))]
        width += len(choice)
        rows.append(Linear.total(switches) - 1)
        for switch, alternative in zip(switches, choice, strict=True):
            off = -switch + 1
            rows += [switch, off]
            rows += [row + off * int(shortfalls[row]) for row in alternative if shortfalls[row] > 0]
    return Program(width, tuple(rows))


def _variable_bounds(program: Program) -> list[_Range]:
    """Bounds on each variable, from a few rounds of propagation."""
    bounds = [_UNBOUNDED] * program.width
    for _ in range(_PROPAGATION_ROUNDS):
        before = list(bounds)
        for row in program.rows:
            for variable, implied in _implied_bounds(row, bounds).items():
                bounds[variable] = _intersection(bounds[variable], implied)
        for choice in program.choices:
            for variable, implied in _implied_by_all(choice, bounds).items():
                bounds[variable] = _intersection(bounds[variable], implied)
        if bounds == before:
            break
    return bounds


def _implied_bounds(row: Linear, bounds: Sequence[_Range]) -> dict[int, _Range]:
    """The bound that `row >= 0` puts on each variable, given the bounds of the others."""
    most = {variable: c * bounds[variable][c > 0] for variable, c in row.terms}
    endless = {variable for variable, value in most.items() if value == math.inf}
    finite = row.constant + sum(value for value in most.values() if value != math.inf)
    implied: dict[int, _Range] = {}
    for variable, c in row.terms:
        if endless <= {variable}:
            limit = (finite - (0 if endless else most[variable])) // abs(c)
            if abs(limit) < _MAX_NUMBER:
                implied[variable] = (-limit, math.inf) if c > 0 else (-math.inf, limit)
    return implied


def _implied_by_all(choice: Choice, bounds: Sequence[_Range]) -> dict[int, _Range]:
    """The bounds that hold whichever alternative does, going by the first row of each."""
    first, *others = (_implied_bounds(rows[0], bounds) for rows in choice)
    for other in others:
        first = {
            variable: (min(low, other[variable][0]), max(high, other[variable][1]))
            for variable, (low, high) in first.items()
            if variable in other
        }
    return first


def _least(row: Linear, bounds: Sequence[_Range]) -> float:
    return row.constant + sum(c * bounds[variable][c < 0] for variable, c in row.terms)


def _intersection(one: _Range, other: _Range) -> _Range:
    return max(one[0], other[0]), min(one[1], other[1])


def _ranges(rows: Rows) -> dict[_Terms, _Range] | None:
    """Parallel rows merged and rounded to whole numbers, or `None` if that leaves one empty."""
    ranges: dict[_Terms, _Range] = {}
    for row in rows:
        if not row.terms:
            if row.constant < 0:
                return None
            continue
        step = math.gcd(*(c for _, c in row.terms))
        sign = 1 if row.terms[0][1] > 0 else -1
        terms = tuple((variable, sign * c // step) for variable, c in row.terms)
        limit = row.constant // step
        if max(abs(limit), *(abs(c) for _, c in terms)) > _MAX_NUMBER:
            raise _too_large()
        implied = (-limit, math.inf) if sign > 0 else (-math.inf, limit)
        low, high = ranges[terms] = _intersection(ranges.get(terms, _UNBOUNDED), implied)
        if low > high:
            return None
    return dict(sorted(ranges.items()))


def _milp(
    width: int, ranges: dict[_Terms, _Range], objective: Linear, deadline: float
) -> Point | None:
    """Run `milp`, and return its point only once exact arithmetic confirms it."""
    # Importing these takes longer than planning a whole model.
    with clock.stopped():
        from scipy.optimize import Bounds, LinearConstraint, milp
        from scipy.sparse import coo_matrix

    entries = [(c, row, variable) for row, terms in enumerate(ranges) for variable, c in terms]
    values, rows, columns = zip(*entries, strict=True)
    matrix = coo_matrix((values, (rows, columns)), shape=(len(ranges), width), dtype=float)
    lows, highs = np.array([ranges.get(((v, 1),), _UNBOUNDED) for v in range(width)]).T
    costs = np.zeros(width)
    for variable, coefficient in objective.terms:
        costs[variable] = coefficient
    # With no costs, `milp` may give a free variable any value at all, 10^13 included.
    gap = 0.0 if objective.terms else _SMALL_POINT_GAP
    costs = costs if objective.terms else (lows >= 0).astype(float)
    # Presolve gets a few programs in a hundred wrong. It is the last resort, since
    # branching alone never finds that, say, an unbounded number is not both odd and even.
    for effort in ({"presolve": False, "node_limit": _PLAIN_NODES}, {"presolve": True}):
        left_s = max(deadline - clock.now(), 0.01)
        with native_output_dropped():
            result = milp(
                costs,
                integrality=np.ones(width),
                bounds=Bounds(lows, highs),
                constraints=LinearConstraint(matrix, *np.array(list(ranges.values())).T),
                options={"mip_rel_gap": gap, "time_limit": left_s, **effort},
            )
        if result.status == _INFEASIBLE:
            return None
        if result.status == _OPTIMAL or (result.x is not None and not objective.terms):
            point = [round(value) for value in result.x]
            if all(low <= Linear(terms).at(point) <= high for terms, (low, high) in ranges.items()):
                return point
        if clock.now() > deadline:
            raise _out_of_time()
    raise _out_of_time() if result.status == _OUT_OF_TIME else _too_large()


def _out_of_time() -> TooHardError:
    return TooHardError("the constraints take too long to solve: bound the symbols, or add hints")


def _too_large() -> TooHardError:
    return TooHardError("the constraints' numbers are too large to solve exactly: add hints")
