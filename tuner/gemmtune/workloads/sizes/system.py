"""A set of constraints: what its equalities settle outright, and which of them clash."""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping

from gemmtune.core.errors import InputError, UnsupportedError
from gemmtune.workloads.fields import shown
from gemmtune.workloads.sizes import clock
from gemmtune.workloads.sizes.expressions import Expr
from gemmtune.workloads.sizes.optimiser import minimise
from gemmtune.workloads.sizes.program import Builder, Linear

_MAX_NAMED = 8
_NARROWING_S = 5.0


class System:
    """The program of some constraints, and the symbols to which their equalities give a value."""

    def __init__(
        self, constraints: Mapping[str, Expr], hints: Mapping[str, int], extra: Iterable[str] = ()
    ) -> None:
        self.known = dict(hints)
        self.settled_by: dict[str, str] = {}
        self._follow_equalities(constraints)
        names = set(extra).union(*(expr.symbols for expr in constraints.values()))
        self.builder = Builder(self.known, sorted(names - self.known.keys(), key=natural_order))
        for text, expr in constraints.items():
            with _naming(text):
                self.builder.require(expr)

    def size(self, text: str, expr: Expr) -> Linear:
        with _naming(text):
            return self.builder.size(expr)

    def _follow_equalities(self, constraints: Mapping[str, Expr]) -> None:
        """Solve each equality that has one unknown symbol, until none is left."""
        waiting = [(text, part) for text, expr in constraints.items() for part in _equalities(expr)]
        progress = True
        while progress:
            before = len(self.known)
            for text, difference in waiting:
                unknown = [name for name in difference.symbols if name not in self.known]
                value = self._root(difference, unknown[0]) if len(unknown) == 1 else None
                if value is not None:
                    self.known[unknown[0]], self.settled_by[unknown[0]] = value, text
            waiting = [entry for entry in waiting if not entry[1].symbols <= self.known.keys()]
            progress = len(self.known) > before

    def _root(self, difference: Expr, name: str) -> int | None:
        """The one value of `name`, whole and at least 0, at which a linear `difference` is 0."""
        with contextlib.suppress(InputError):
            match Builder(self.known, [name]).size(difference):
                case Linear(((0, slope),), constant) if constant % slope == 0 >= constant * slope:
                    return -constant // slope
        return None


def natural_order(name: str) -> list[tuple[int, str]]:
    """A sort key that puts u2 before u10."""
    return [(len(part) * part.isdigit(), part) for part in re.split(r"(\d+)", name)]


def clash(constraints: Mapping[str, Expr], hints: Mapping[str, int], deadline: float) -> InputError:
    """The error for unsatisfiable constraints. If time allows, it names a minimal set of them."""
    deadline = min(deadline, clock.now() + _NARROWING_S)

    def contradictory(texts: list[str]) -> bool:
        if clock.now() > deadline:
            return False
        try:
            program = System({t: constraints[t] for t in texts}, hints).builder.program
            return minimise(program, Linear(), deadline) is None
        except InputError:
            return False  # Undecided, which at worst names a constraint too many.

    texts = _needed([], list(constraints), contradictory)
    named = ", ".join(shown(text) for text in texts[:_MAX_NAMED])
    if len(texts) > _MAX_NAMED:
        named += f" and {len(texts) - _MAX_NAMED} more"
    used = sorted(hints.keys() & set().union(*(constraints[text].symbols for text in texts)))
    given = "".join(f"{name} = {hints[name]}, " for name in used[:_MAX_NAMED])
    cause = f"constraints {named} clash" if len(texts) > 1 else f"constraint {named} cannot hold"
    fix = "correct or remove " + ("one of them" if len(texts) > 1 else "it")
    return InputError(f"{cause} ({given}sizes are whole and at least 0): {fix}")


def _needed(
    kept: list[str], suspects: list[str], contradictory: Callable[[list[str]], bool]
) -> list[str]:
    """The suspects without which `kept + suspects` stops being contradictory, found by halving."""
    if len(suspects) <= 1:
        return suspects
    first, second = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
    second = [] if contradictory(kept + first) else _needed(kept + first, second, contradictory)
    if second and contradictory(kept + second):
        return second
    return _needed(kept + second, first, contradictory) + second


def _equalities(expr: Expr) -> Iterator[Expr]:
    if expr.op == "eq":
        yield expr.args[0]
    elif expr.op == "and":
        for arg in expr.args:
            yield from _equalities(arg)


@contextlib.contextmanager
def _naming(text: str) -> Iterator[None]:
    try:
        yield
    except UnsupportedError as error:
        raise UnsupportedError(f"{shown(text)} is not supported, as {error}") from None
    except InputError as error:
        raise InputError(f"in {shown(text)}, {error}") from None
