"""Expressions as an integer linear program."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from gemmtune.core.errors import UnsupportedError
from gemmtune.workloads.sizes.expressions import Expr, bounded, divisor


@dataclass(frozen=True, order=True)
class Linear:
    """`constant + sum(coefficient * x[variable] for variable, coefficient in terms)`."""

    terms: tuple[tuple[int, int], ...] = ()
    constant: int = 0

    @classmethod
    def variable(cls, index: int) -> "Linear":
        return cls(((index, 1),))

    @classmethod
    def total(cls, parts: Iterable["Linear"]) -> "Linear":
        terms: dict[int, int] = {}
        constant = 0
        for part in parts:
            constant += part.constant
            for variable, coefficient in part.terms:
                terms[variable] = terms.get(variable, 0) + coefficient
        return cls(tuple(sorted(term for term in terms.items() if term[1])), constant)

    def __add__(self, other: "Linear | int") -> "Linear":
        return Linear.total([self, other if isinstance(other, Linear) else Linear((), other)])

    def __sub__(self, other: "Linear | int") -> "Linear":
        return self + other * -1

    def __neg__(self) -> "Linear":
        return self * -1

    def __mul__(self, factor: int) -> "Linear":
        terms = tuple((variable, bounded(c * factor)) for variable, c in self.terms if factor)
        return Linear(terms, bounded(self.constant * factor))

    def at(self, point: Sequence[int]) -> int:
        return self.constant + sum(c * point[variable] for variable, c in self.terms)


Rows = tuple[Linear, ...]  # holds if every row is at least 0
Choice = tuple[Rows, ...]  # holds if any of its alternatives does


@dataclass(frozen=True)
class Program:
    """Conditions on `width` integer variables."""

    width: int
    rows: Rows = ()
    choices: tuple[Choice, ...] = ()

    def requiring(self, *rows: Linear) -> "Program":
        return replace(self, rows=self.rows + rows)

    def fixing(self, size: Linear, value: int) -> "Program":
        return self.requiring(size - value, -size + value)

    def widened(self) -> tuple["Program", Linear]:
        """This program with one more variable, and that variable."""
        return replace(self, width=self.width + 1), Linear.variable(self.width)


def holds(rows: Rows, point: Sequence[int]) -> bool:
    """Whether `point` satisfies all the rows, in exact arithmetic."""
    return all(row.at(point) >= 0 for row in rows)


class Builder:
    """Collects a program. Its first variables are the `unknown` symbols, each at least 0."""

    def __init__(self, known: Mapping[str, int], unknown: Sequence[str]) -> None:
        self._known = known
        self.symbols = {name: Linear.variable(index) for index, name in enumerate(unknown)}
        self._rows = list(self.symbols.values())
        self._choices: list[Choice] = []
        # For each min, max and != against a constant: the row that holds where the symbols, and
        # where the constant, decides it. For != these are above and below the constant.
        self.sides: set[tuple[Linear, Linear]] = set()
        # Equal subexpressions share a variable, so that the solver sees that they are equal.
        self._helpers: dict[tuple[object, ...], Linear] = {}

    @property
    def program(self) -> Program:
        width = len(self.symbols) + len(self._helpers)
        return Program(width, tuple(self._rows), tuple(self._choices))

    def require(self, condition: Expr) -> None:
        self._rows += self._condition(condition)

    def size(self, expr: Expr) -> Linear:
        """A size as a linear form. Each division, min and max adds a variable and its rows."""
        args = [self.size(arg) for arg in expr.args]
        match expr.op:
            case "number":
                return Linear((), expr.number)
            case "symbol" if expr.name in self._known:
                return Linear((), self._known[expr.name])
            case "symbol":
                return self.symbols[expr.name]
            case "add":
                return Linear.total(args)
            case "mul":
                return _product(args)
            case "div":
                return self._quotient(args[0], args[1])
            case "mod":
                return args[0] - self._quotient(args[0], args[1]) * args[1].constant
            case "max":
                return self._largest(args)
        return -self._largest([-arg for arg in args])

    def _condition(self, expr: Expr) -> Rows:
        """The rows that make a condition hold."""
        if expr.op == "and":
            return tuple(row for arg in expr.args for row in self._condition(arg))
        if expr.op == "or":
            # The `or` may itself sit in an alternative, so it binds only where `switch >= 0`.
            alternatives = [self._condition(arg) for arg in expr.args]
            match sorted(alternatives):
                case [(below,), (above,)] if (below + above) == Linear((), -2) and above.terms:
                    self.sides.add((above, below))
            switch = self._helper("or", *sorted(alternatives))
            self._rows += [switch + 1, -switch]
            self._choices.append(((-switch - 1,), *alternatives))
            return (switch,)
        size = self.size(expr.args[0])
        return (size, -size) if expr.op == "eq" else (size,)

    def _quotient(self, dividend: Linear, by: Linear) -> Linear:
        """The quotient by a constant, rounded down."""
        if by.terms:
            raise UnsupportedError("it divides by an unbacked size: give the divisor a hint")
        if divisor(by.constant) < 0:
            return self._quotient(-dividend, -by)
        if all(coefficient % by.constant == 0 for _, coefficient in dividend.terms):
            terms = tuple((variable, c // by.constant) for variable, c in dividend.terms)
            return Linear(terms, dividend.constant // by.constant)
        quotient = self._helper("div", dividend, by)
        remainder = dividend - quotient * by.constant
        self._rows += [remainder, by - 1 - remainder]
        return quotient

    def _largest(self, args: list[Linear]) -> Linear:
        if len({arg.terms for arg in args}) == 1:
            return max(args)
        largest = self._helper("max", *sorted(args))
        self._rows += [largest - arg for arg in args]
        self._choices.append(tuple((arg - largest,) for arg in args))
        constant, varying = min(args), max(args)
        if len(args) == 2 and not constant.terms:
            self.sides.add((varying - largest, constant - largest))
        return largest

    def _helper(self, *definition: object) -> Linear:
        fresh = Linear.variable(len(self.symbols) + len(self._helpers))
        return self._helpers.setdefault(definition, fresh)


def _product(factors: list[Linear]) -> Linear:
    result, *rest = sorted(factors, reverse=True)
    for factor in rest:
        if factor.terms:
            raise UnsupportedError("it multiplies two unbacked sizes: give one of them a hint")
        result *= factor.constant
    return result
