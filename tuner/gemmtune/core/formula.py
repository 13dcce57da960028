"""Formulas: the sizes, values and grid of a user's kernel, as text that is parsed and never run."""

import ast
import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

from gemmtune.core.errors import InputError

MAX_CHARACTERS = 4000
MAX_NUMBER = 1 << 128

_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.RShift: operator.rshift,
}
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


class DtypeName(str):
    """The name of one of Triton's types, which `dtype('fp16')` gives in a formula."""


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "min": min,
    "max": max,
    "ceil": math.ceil,
    "floor": math.floor,
    "ceildiv": lambda a, b: -(-_number(a) // _number(b)),
    "dtype": DtypeName,
}
_CONSTANTS = {"inf": math.inf, "nan": math.nan}

Names = Mapping[str, Any]
Formula = Callable[[Names], Any]


def evaluate(text: str, names: Names) -> Any:
    """The value of a formula, given its names' values. Raises `InputError` if it has none."""
    try:
        return parse(text)(names)
    except KeyError as error:
        raise InputError(f"{text[:80]!r} uses {error}, which has no value") from None
    except (ArithmeticError, TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{text[:80]!r} has no value: {error}") from None


@functools.lru_cache(maxsize=4096)
def parse(text: str) -> Formula:
    """A formula as a function of its names. Raises `InputError` if the text is not a formula."""
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"a formula is over {MAX_CHARACTERS} characters long")
    try:
        return _build(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise InputError(
            f"{text[:80]!r} is not a formula: use numbers, names, + - * // %, min, max and ceildiv"
        ) from None


def _build(node: ast.expr) -> Formula:
    """The function that evaluates one node. Raises `ValueError` for syntax that is not allowed."""
    match node:
        case ast.Constant(value=None | int() | float() | str() as value):
            return lambda names: value
        case ast.Name(id=name):
            return lambda names: _CONSTANTS[name] if name in _CONSTANTS else names[name]
        case ast.UnaryOp(op=ast.USub()):
            operand = _build(node.operand)
            return lambda names: -_number(operand(names))
        case ast.BinOp() if type(node.op) in _OPERATORS:
            apply, left, right = _OPERATORS[type(node.op)], _build(node.left), _build(node.right)
            return lambda names: apply(_number(left(names)), _number(right(names)))
        case ast.Compare(ops=[op], comparators=[other]) if type(op) in _COMPARISONS:
            compare, left, right = _COMPARISONS[type(op)], _build(node.left), _build(other)
            return lambda names: compare(left(names), right(names))
        case ast.IfExp():
            test, yes, no = _build(node.test), _build(node.body), _build(node.orelse)
            return lambda names: yes(names) if test(names) else no(names)
        case ast.Tuple():
            items = [_build(item) for item in node.elts]
            return lambda names: tuple(item(names) for item in items)
        case ast.Call(func=ast.Name(id=function), keywords=[]) if function in _FUNCTIONS:
            arguments = [_build(argument) for argument in node.args]
            return lambda names: _FUNCTIONS[function](*(each(names) for each in arguments))
    raise ValueError


def _number(value: Any) -> Any:
    """The value, if arithmetic on it is cheap."""
    if isinstance(value, str | tuple):  # which `*` would repeat
        raise TypeError("only numbers take arithmetic")
    if isinstance(value, int) and abs(value) > MAX_NUMBER:
        raise OverflowError("a number is too large")
    return value
