"""Integer expressions and conditions. Text is parsed into a closed tree, and is never run."""

import ast
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

from gemmtune.core.errors import InputError, UnsupportedError
from gemmtune.workloads.fields import shown

MAX_CHARACTERS = 20_000
MAX_DEPTH = 40
MAX_MAGNITUDE = 1 << 64


@dataclass(frozen=True)
class Expr:
    """A number, a symbol, or an operation on `args`.

    Sizes are made of `add`, `mul`, `div` (rounding down), `mod`, `min` and `max`. Conditions are
    made of `and`, `or`, and `eq` and `ge`, which compare their one argument with zero.
    """

    op: str
    args: tuple["Expr", ...] = ()
    number: int = 0
    name: str = ""

    @cached_property
    def symbols(self) -> frozenset[str]:
        if self.op == "symbol":
            return frozenset([self.name])
        return frozenset().union(*(arg.symbols for arg in self.args))


def parse_size(text: str) -> Expr:
    """An expression such as `(u0 + 127) // 128 * 128`, in Python's or SymPy's spelling."""
    return _parse(text, _size)


def parse_condition(text: str) -> Expr:
    """A condition such as `1 <= u0 <= 6 * s0` or `Eq(Mod(u0, 16), 0)`."""
    return _parse(text, _condition)


def evaluate(expr: Expr, values: Mapping[str, int]) -> int:
    """The exact value of a size, or the truth of a condition."""
    if expr.op == "number":
        return expr.number
    if expr.op == "symbol":
        return values[expr.name]
    return _OPERATIONS[expr.op]([evaluate(arg, values) for arg in expr.args])


def bounded(number: int) -> int:
    """Return `number`, or raise if it is too large to be a size."""
    if abs(number) > MAX_MAGNITUDE:
        raise InputError("a number in an expression exceeds 64 bits: use smaller sizes")
    return number


def divisor(number: int) -> int:
    """Return `number`, or raise if it is zero."""
    if number == 0:
        raise InputError("an expression divides by zero: check its divisors and their hints")
    return number


def _product(factors: list[int]) -> int:
    result = 1
    for factor in factors:
        result = bounded(result * factor)
    return result


_OPERATIONS: dict[str, Callable[[list[int]], int]] = {
    "add": sum,
    "mul": _product,
    "div": lambda args: args[0] // divisor(args[1]),
    "mod": lambda args: args[0] % divisor(args[1]),
    "min": min,
    "max": max,
    "eq": lambda args: args[0] == 0,
    "ge": lambda args: args[0] >= 0,
    "and": all,
    "or": any,
}
_OPERATORS = {ast.Mult: "mul", ast.FloorDiv: "div", ast.Mod: "mod"}
_DIVISIONS = {"floordiv": "div", "cleandiv": "div", "mod": "mod", "pythonmod": "mod"}
_COMPARISONS = {
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
}
_OPPOSITES = {"eq": "ne", "ne": "eq", "lt": "ge", "ge": "lt", "gt": "le", "le": "gt"}


class _UnknownSyntaxError(Exception):
    """An expression uses syntax that is not supported. The message says what is."""


def _parse(text: str, convert: Callable[[ast.expr, int], Expr]) -> Expr:
    if len(text) > MAX_CHARACTERS:
        raise UnsupportedError(f"{shown(text)} has over {MAX_CHARACTERS} characters: shorten it")
    try:
        tree = ast.parse(" ".join(text.split()), mode="eval")
    except (SyntaxError, ValueError):
        raise InputError(
            f"cannot parse {shown(text)}: write a size like 6 * s0, a constraint like u0 == 6 * s0"
        ) from None
    except (RecursionError, MemoryError):
        raise UnsupportedError(f"{shown(text)} is nested too deeply: split it up") from None
    try:
        return convert(tree.body, 0)
    except _UnknownSyntaxError as error:
        raise UnsupportedError(f"{shown(text)} is not supported: {error}") from None


def _deeper(depth: int) -> int:
    if depth >= MAX_DEPTH:
        raise _UnknownSyntaxError(f"nest at most {MAX_DEPTH} operations")
    return depth + 1


def _size(node: ast.expr, depth: int) -> Expr:
    """The size that a node of Python's syntax tree stands for."""
    depth = _deeper(depth)
    match node:
        case ast.Constant(int(number)) if not isinstance(number, bool):
            return Expr("number", number=bounded(number))
        case ast.Name(name):
            return Expr("symbol", name=name)
        case ast.UnaryOp(ast.USub(), operand):
            return _negated(_size(operand, depth))
        case ast.UnaryOp(ast.UAdd(), operand):
            return _size(operand, depth)
        case ast.BinOp(op=ast.Add() | ast.Sub()):
            return _sum(node, depth)
        case ast.BinOp(ast.Name() | ast.Constant() as base, ast.Pow(), ast.Constant(int(power))):
            if power <= 64:
                return Expr("mul", (Expr("number", number=1), *[_size(base, depth)] * power))
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return Expr(_OPERATORS[type(op)], (_size(left, depth), _size(right, depth)))
        case ast.Call(ast.Name(name), [ast.List(args) | ast.Tuple(args)], []):
            return _call(name.lower(), args, depth)
        case ast.Call(ast.Name(name), args, []):
            return _call(name.lower(), args, depth)
    raise _UnknownSyntaxError("a size has whole numbers, names, + - * // %, min() and max()")


def _sum(node: ast.expr, depth: int) -> Expr:
    # A long sum leans left, one level a term, so it is walked with a loop.
    terms = []
    while isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub):
        term = _size(node.right, depth)
        terms.append(term if isinstance(node.op, ast.Add) else _negated(term))
        node = node.left
    return Expr("add", (_size(node, depth), *reversed(terms)))


def _call(name: str, nodes: list[ast.expr], depth: int) -> Expr:
    match name.removeprefix("sym_"), tuple(_size(node, depth) for node in nodes):
        case ("min" | "max") as op, args if args:
            return Expr(op, args)
        case "sum", args if args:
            return Expr("add", args)
        case "ceildiv", (left, right):
            return _negated(Expr("div", (_negated(left), right)))
        case function, (left, right) if function in _DIVISIONS:
            return Expr(_DIVISIONS[function], (left, right))
    raise _UnknownSyntaxError("the functions are min, max, sum, ceildiv, floordiv and mod")


def _condition(node: ast.expr, depth: int, holds: bool = True) -> Expr:
    """The condition that `node` is true or, if not `holds`, that it is false."""
    depth = _deeper(depth)
    every, some = ("and", "or") if holds else ("or", "and")
    match node:
        case ast.Constant(bool(truth)):
            return Expr("eq", (Expr("number", number=int(truth != holds)),))
        case ast.UnaryOp(ast.Not() | ast.Invert(), operand):
            return _condition(operand, depth, not holds)
        case ast.BoolOp(op, parts):
            joined = every if isinstance(op, ast.And) else some
            return Expr(joined, tuple(_condition(part, depth, holds) for part in parts))
        case ast.BinOp(left, ast.BitAnd() | ast.BitOr() as bitwise, right):
            joined = every if isinstance(bitwise, ast.BitAnd) else some
            return Expr(joined, tuple(_condition(part, depth, holds) for part in (left, right)))
        case ast.Compare(left, ops, rest) if all(type(op) in _COMPARISONS for op in ops):
            pairs = itertools.pairwise(_size(side, depth) for side in (left, *rest))
            names = [_COMPARISONS[type(op)] for op in ops]
            links = [_compare(name, *pair, holds) for name, pair in zip(names, pairs, strict=True)]
            return links[0] if len(links) == 1 else Expr(every, tuple(links))
        case ast.Call(ast.Name(name), [left, right], []) if name.lower() in _OPPOSITES:
            return _compare(name.lower(), _size(left, depth), _size(right, depth), holds)
    raise _UnknownSyntaxError("a constraint compares sizes with ==, !=, <, <=, > or >=")


def _compare(name: str, left: Expr, right: Expr, holds: bool) -> Expr:
    """A comparison, or its opposite if not `holds`, in terms of `== 0` and `>= 0`."""
    name = name if holds else _OPPOSITES[name]
    if name == "ne":
        return Expr("or", (_compare("lt", left, right, True), _compare("gt", left, right, True)))
    if name in ("lt", "le"):
        left, right = right, left
    gap = Expr("number", number=-1 if name in ("lt", "gt") else 0)
    return Expr("eq" if name == "eq" else "ge", (Expr("add", (left, _negated(right), gap)),))


def _negated(expr: Expr) -> Expr:
    return Expr("mul", (Expr("number", number=-1), expr))
