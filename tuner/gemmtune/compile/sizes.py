"""The constraints of a compiled program, and the row counts that follow from them.

They are read from Dynamo's graph, since the backward graph has lost its asserts. All of it is text,
which a cached compile can use too, and a daemon can show.
"""

import contextlib
import logging
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from sympy.utilities.iterables import connected_components
from torch.fx import Graph, GraphModule

from gemmtune.core.errors import InputError, UnsupportedError
from gemmtune.core.problem import MAX_SIZE
from gemmtune.core.wire import Solved
from gemmtune.torch_compat.compile import (
    asserted,
    backed_items,
    backed_values,
    expression_of,
    retraced_items,
    shape_env_of,
    unbacked_ranges,
    user_hints,
)

SOLVING_S = 3.0
UNKNOWN_SIZE = 1024  # for layouts and rough byte counts only: it is never reported

_SYMBOL = re.compile(r"\b[a-z]+\d+\b")
_TRIVIAL = re.compile(r"(\w+ >= 0|0 <= \w+|True)")

_log = logging.getLogger("gemmtune")


class Sizes:
    """The symbolic sizes of one of Dynamo's graphs, with their constraints.

    `hints` has the example values of backed symbols, and `values` those solved for unbacked ones. A
    symbol keeps the first value that it gets.
    """

    def __init__(self, module: GraphModule) -> None:
        self.shape_env = shape_env_of(module)
        self.values: dict[str, int] = {}
        self._asserts = [str(condition) for condition in asserted(module)]
        self.hints = backed_values(self.shape_env) if self.shape_env else {}
        self._items = backed_items(module.graph)
        self._backed_twins: dict[Any, Any] = {}

    def link(self, graph: Graph) -> None:
        """Match the symbols of Inductor's `item()` calls to those that Dynamo has values for."""
        for name, symbol in retraced_items(graph):
            if name in self._items:
                self._backed_twins[symbol] = self._items[name]

    def text_of(self, size: Any) -> str:
        """A size as an expression in the symbols that the constraints use."""
        return str(expression_of(size).xreplace(self._backed_twins))

    def estimate(self, size: Any) -> int:
        """A size or a stride as a number, from one value for each symbol."""
        if isinstance(size, int):
            return size
        expression = expression_of(size).xreplace(self._backed_twins)
        known = self.hints | self.values
        values = {s: known.get(str(s), UNKNOWN_SIZE) for s in expression.free_symbols}
        return int(expression.subs(values))

    def is_unbacked(self, rows: str) -> bool:
        return not _symbols(rows) <= self.hints.keys()

    def solve(self, rows: Sequence[str]) -> dict[str, Solved]:
        """Solve these row counts. One that cannot be solved is logged, and left out."""
        texts = list(dict.fromkeys(rows))
        solved = {text: Solved(int(text)) for text in texts if _is_size(text)}
        symbolic = [text for text in texts if _symbols(text)]
        constraints = self._constraints() if any(map(self.is_unbacked, symbolic)) else []
        for group, related in self._systems(symbolic, constraints):
            try:
                solved |= self._solve(group, related)
            except InputError as error:
                level = logging.INFO if isinstance(error, UnsupportedError) else logging.WARNING
                shown = group[0] if len(group[0]) < 80 else group[0][:77] + "..."
                _log.log(level, "gemmtune: rows %s are known only once they run: %s", shown, error)
        return solved

    def _constraints(self) -> list[str]:
        """The graph's asserts and the bounds of its unbacked symbols, less the trivial ones."""
        bounds = []
        for name, least, most in unbacked_ranges(self.shape_env):
            bounds += [f"{name} >= {least}"] if least is not None and least > 0 else []
            bounds += [f"{name} <= {most}"] if most is not None and most < 1 << 62 else []
        return [t for t in dict.fromkeys(self._asserts + bounds) if not _TRIVIAL.fullmatch(t)]

    def _systems(
        self, rows: list[str], constraints: list[str]
    ) -> Iterable[tuple[list[str], list[str]]]:
        """Group the rows and constraints that share unbacked symbols, as one layer's do."""
        texts = rows + constraints
        links = [(text, name) for text in texts for name in _symbols(text) - self.hints.keys()]
        vertices = list(dict.fromkeys([*texts, *(name for _, name in links)]))
        for linked in map(set, connected_components((vertices, links))):
            if group := [text for text in rows if text in linked]:
                yield group, [text for text in constraints if text in linked]

    def _solve(self, rows: list[str], constraints: list[str]) -> dict[str, Solved]:
        """Solve one system, keeping the values that its symbols already have."""
        from gemmtune.workloads.sizes import solve_sizes
        from gemmtune.workloads.sizes.expressions import evaluate, parse_size

        names = set().union(*map(_symbols, rows + constraints))
        backed = {name: value for name, value in self.hints.items() if name in names}
        known = backed | {name: value for name, value in self.values.items() if name in names}
        constraints = [text for text in constraints if _is_supported(text, backed)]
        if not (needed := set().union(*map(_symbols, rows))) <= known.keys():
            import scipy.optimize  # noqa: F401  # before the solver's clock starts

            used = needed.union(*map(_symbols, constraints))
            stated = {n: v for n, v in user_hints(self.shape_env).items() if n in used}
            solution = solve_sizes(
                {f"rows {number}": text for number, text in enumerate(rows, 1)},
                known,
                constraints,
                workload={name: value for name, value in stated.items() if name not in known},
                time_limit_s=SOLVING_S,
            )
            self.values |= {name: solution.symbols[name] for name in needed - backed.keys()}
        counts = {text: evaluate(parse_size(text), backed | self.values) for text in rows}
        return {
            text: _solved(count, text, constraints, backed)
            for text, count in counts.items()
            if 1 <= count <= MAX_SIZE
        }


def _symbols(text: str) -> set[str]:
    return set(_SYMBOL.findall(text))


def _is_size(text: str) -> bool:
    return text.isdigit() and 1 <= int(text) <= MAX_SIZE


def _is_supported(constraint: str, hints: dict[str, int]) -> bool:
    """Whether the solver can read an assert. One that it cannot must not cost the others."""
    from gemmtune.workloads.sizes.expressions import parse_condition
    from gemmtune.workloads.sizes.system import System

    try:
        System({constraint: parse_condition(constraint)}, hints)
    except InputError as error:
        _log.info("gemmtune: an assert is not used to solve sizes: %s", error)
        return False
    return True


def _solved(rows: int, text: str, constraints: Collection[str], hints: dict[str, int]) -> Solved:
    with contextlib.suppress(InputError):  # too long to send
        return Solved(rows, text, tuple(constraints), hints)
    return Solved(rows)
