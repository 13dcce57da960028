"""Decides each dimension from the best evidence there is, and checks the result."""

import difflib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gemmtune.core.errors import InputError, UnsupportedError
from gemmtune.workloads.fields import shown, whole
from gemmtune.workloads.sizes import clock
from gemmtune.workloads.sizes.expressions import Expr, evaluate, parse_condition, parse_size
from gemmtune.workloads.sizes.optimiser import TooHardError, minimise
from gemmtune.workloads.sizes.picker import Picker
from gemmtune.workloads.sizes.program import Linear
from gemmtune.workloads.sizes.system import System, clash, natural_order

DEFAULT_SIZE = 4096
MAX_USEFUL_BOUND = 1 << 20  # a larger bound guards against overflow, and says nothing of real sizes
# Each min, max or != doubles the cases to compare. Past this many, all go the same way.
MAX_FREE_SIDES = 6
MAX_SYMBOLS = 1024
MAX_CONSTRAINTS = 4096
MAX_TOTAL_CHARACTERS = 200_000
MAX_SPELLINGS = 64  # names that a possible typo is compared with
MAX_HINT = 1 << 62
TIME_LIMIT_S = 10.0


@dataclass(frozen=True)
class Solution:
    """The values of the symbols and of the dimensions, and where each came from.

    A reason starts with its source and a colon: `given`, `hint`, `constraints`, `observed`,
    `workload`, `bounds`, `default` or `derived`.
    """

    symbols: dict[str, int]
    sizes: dict[str, int]
    symbol_reasons: dict[str, str]
    size_reasons: dict[str, str]


def solve_sizes(
    dimensions: Mapping[str, int | str],
    hints: Mapping[str, int] | None = None,
    constraints: Sequence[str] = (),
    *,
    observed: Mapping[str, int] | None = None,
    workload: Mapping[str, int] | None = None,
    time_limit_s: float = TIME_LIMIT_S,
) -> Solution:
    """Solve `dimensions`, such as `{"m": "u0 + u1", "n": 2816}`, of which earlier ones pick first.

    `hints` gives the backed symbols their values; all others are unbacked and at least 0. Where the
    constraints leave room, a dimension comes as near as it can to its `observed` size, or else to
    the size in `workload`, or else takes its upper bound, or else `DEFAULT_SIZE`. The keys of
    `observed` and `workload` are names of dimensions, or expressions.
    """
    deadline = clock.now() + time_limit_s
    hints = {
        name: whole(v, f"hint {shown(name)}", 0, MAX_HINT) for name, v in (hints or {}).items()
    }
    targets = {"observed": observed or {}, "workload": workload or {}}
    others = sorted(set().union(*targets.values()) - dimensions.keys(), key=natural_order)
    texts = {name: str(size) for name, size in dimensions.items()} | {text: text for text in others}
    exprs, conditions = _parse(texts, constraints)
    used = [*(exprs[name] for name in dimensions), *conditions.values()]
    names = set().union(*(expr.symbols for expr in used))
    _check_count(len(names - hints.keys()), MAX_SYMBOLS, "unbacked symbols")
    _check_spelling([exprs[name] for name in dimensions], list(conditions.values()), hints)
    _check_targets(targets, {text: exprs[text] for text in others}, names | hints.keys())

    system = System(conditions, hints, names)
    sizes = {name: system.size(texts[name], expr) for name, expr in exprs.items()}
    start = minimise(system.builder.program, Linear(), deadline)
    if start is None:
        raise clash(conditions, hints, deadline)
    picker = Picker(system.builder.program, start, deadline)
    pickers = [picker]
    if len(system.builder.sides) > MAX_FREE_SIDES:
        usual, unusual = zip(*sorted(system.builder.sides), strict=True)
        if not picker.prefer(*usual):
            picker.prefer(*unusual)
        # Only the whole program can show that a size is forced, but it is slow to show one free.
        pickers.append(Picker(system.builder.program, start, deadline))
    reasons = {
        name: _reason_if_fixed(exprs[name], sizes[name], hints, pickers) for name in dimensions
    }
    reasons |= _pick(picker, sizes, [name for name in dimensions if not reasons[name]], targets)
    values = _checked_values(system, picker, conditions)
    return Solution(
        values,
        {name: _checked_size(name, exprs[name], values) for name in dimensions},
        {name: _symbol_reason(name, system, exprs) for name in values},
        {name: reasons[name] for name in dimensions},
    )


def _parse(
    texts: Mapping[str, str], constraints: Sequence[str]
) -> tuple[dict[str, Expr], dict[str, Expr]]:
    _check_count(len(constraints), MAX_CONSTRAINTS, "constraints")
    _check_count(sum(map(len, [*texts.values(), *constraints])), MAX_TOTAL_CHARACTERS, "characters")
    return (
        {name: parse_size(text) for name, text in texts.items()},
        {text: parse_condition(text) for text in sorted(constraints, key=natural_order)},
    )


def _check_count(count: int, most: int, what: str) -> None:
    if count > most:
        raise UnsupportedError(f"the system has {count} {what}: the solver takes at most {most}")


def _check_spelling(sizes: list[Expr], conditions: list[Expr], hints: Mapping[str, int]) -> None:
    """Refuse a name with no value that is spelt almost like one that would otherwise go unused."""
    in_sizes = set().union(*(expr.symbols for expr in sizes))
    in_conditions = set().union(*(expr.symbols for expr in conditions))
    unused_hints = hints.keys() - in_sizes - in_conditions
    for name in sorted((in_sizes | in_conditions) - hints.keys()):
        unused = unused_hints | (set() if name in in_conditions else in_conditions - in_sizes)
        if re.fullmatch(r"[su]\d+", name):  # torch's own symbols are all spelt almost alike
            for other in sorted(unused)[:MAX_SPELLINGS]:
                if other.lower().replace("o", "0").replace("l", "1") == name:
                    raise InputError(f"{shown(name)} has no value: did you mean {other}?")
            continue
        stem = name.rstrip("0123456789")
        others = {
            n.lower(): n for n in sorted(unused)[:MAX_SPELLINGS] if n.rstrip("0123456789") != stem
        }
        if close := difflib.get_close_matches(name[:60].lower(), others, n=1, cutoff=0.8):
            raise InputError(f"{shown(name)} has no value: did you mean {others[close[0]]}?")


def _check_targets(
    targets: Mapping[str, Mapping[str, int]], others: Mapping[str, Expr], names: set[str]
) -> None:
    """Refuse an observed or workload size that names nothing in the problem."""
    for source, wanted in targets.items():
        for text in wanted:
            if text in others and not others[text].symbols <= names:
                raise InputError(
                    f"{source} {shown(text)} is no dimension, and no expression of the problem's "
                    "symbols: correct its name"
                )


def _reason_if_fixed(
    expr: Expr, size: Linear, hints: Mapping[str, int], pickers: list[Picker]
) -> str:
    """Why a dimension can have only one value, or nothing if it is free."""
    if not expr.symbols:
        return "given: a constant"
    if expr.symbols <= hints.keys():
        return "hint: all its symbols are backed"
    if not size.terms or all(each.is_forced(size) for each in pickers):
        return "constraints: they allow no other value"
    return ""


def _pick(
    picker: Picker,
    sizes: Mapping[str, Linear],
    free: list[str],
    targets: Mapping[str, Mapping[str, int]],
) -> dict[str, str]:
    """Give the `free` dimensions their values, and return the reason for each."""
    reasons = _fix_near_targets(picker, sizes, targets["observed"], "observed")
    for name in free:
        picker.prefer(sizes[name] - 1)
    reasons = _fix_near_targets(picker, sizes, targets["workload"], "workload") | reasons
    rest = [name for name in free if name not in reasons]
    for name in rest:
        if reasons and picker.is_forced(sizes[name]):
            reasons[name] = "derived: it follows from the observed or stated sizes"
    rest = [name for name in rest if name not in reasons]
    capped = [name for name in rest if not picker.allows(sizes[name] - MAX_USEFUL_BOUND - 1)]
    if len(capped) > 1:
        picker.raise_least([sizes[name] for name in capped])  # so that the first starves no other
    for name in capped:
        picker.fix_nearest(sizes[name], MAX_USEFUL_BOUND)
        reasons[name] = "bounds: the largest value that they allow"
    for name in rest:
        if name not in capped:
            value = picker.fix_nearest(sizes[name], DEFAULT_SIZE)
            reasons[name] = _nearest_reason("default", value, DEFAULT_SIZE)
    return {name: reasons[name] for name in free}


def _fix_near_targets(
    picker: Picker, sizes: Mapping[str, Linear], wanted: Mapping[str, int], source: str
) -> dict[str, str]:
    """Fix each wanted size as near to its target as it can be, and return the reasons."""
    reasons = {}
    for name, size in sizes.items():
        if name in wanted:
            target = whole(wanted[name], f"{source} {shown(name)}", least=0)
            reasons[name] = _nearest_reason(source, picker.fix_nearest(size, target), target)
    return reasons


def _nearest_reason(source: str, value: int, target: int) -> str:
    return f"{source}: {'' if value == target else 'the nearest allowed value to '}{target}"


def _checked_values(
    system: System, picker: Picker, conditions: Mapping[str, Expr]
) -> dict[str, int]:
    """A value for every symbol, checked against the constraints in exact arithmetic."""
    unknown = system.builder.symbols
    point = picker.last_point(list(unknown.values())) if unknown else []
    values = system.known | {name: symbol.at(point) for name, symbol in unknown.items()}
    for text, condition in conditions.items():
        if not evaluate(condition, values):
            raise TooHardError(f"the solver's answer breaks {shown(text)}: add hints")
    return {name: values[name] for name in sorted(values, key=natural_order)}


def _checked_size(name: str, expr: Expr, values: Mapping[str, int]) -> int:
    if (size := evaluate(expr, values)) < 0:
        raise InputError(f"{name} comes to {size}, but a size is at least 0: correct it")
    return size


def _symbol_reason(name: str, system: System, exprs: Mapping[str, Expr]) -> str:
    if name in system.settled_by:
        return f"constraints: {system.settled_by[name]}"
    if name in system.known:
        return "hint: a backed symbol"
    for size, expr in exprs.items():
        if name in expr.symbols:
            return f"derived: {'the value' if expr.op == 'symbol' else 'a share'} of {size}"
    return "derived: it fits the constraints"
