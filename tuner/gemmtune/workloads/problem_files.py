"""Reads the problems in a problem file or a job's request, and plans their tasks."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

from gemmtune.core.dtypes import E4M3, InputDtype
from gemmtune.core.epilogue import Epilogue
from gemmtune.core.errors import InputError
from gemmtune.core.problem import MAX_GROUPS, Form, Load, Problem, Site, Task, row_axis
from gemmtune.core.scaling import Scaling
from gemmtune.core.wire import from_data
from gemmtune.workloads import fields
from gemmtune.workloads.fields import choice, shown, suggestion, whole, with_folded_keys
from gemmtune.workloads.files import naming
from gemmtune.workloads.load_files import records_in
from gemmtune.workloads.loads import recorded_loads, routed_load, synthetic_task
from gemmtune.workloads.options import PlanOptions, Records, checked_records
from gemmtune.workloads.quantisation import read_scaling
from gemmtune.workloads.sites import contiguous_site, gradient_sites
from gemmtune.workloads.sizes import Solution, clock, solve_sizes
from gemmtune.workloads.sizes.expressions import parse_size
from gemmtune.workloads.sizes.solver import TIME_LIMIT_S

MAX_PROBLEMS = 1024
MAX_TOTAL_GROUPS = 1 << 21
MAX_NAME = 200
TOTAL_TIME_LIMIT_S = 30.0

KEYS = (
    *("op", "m", "n", "k", "groups", "dtype", "name", "form", "a_major", "b_major"),
    *("hints", "constraints", "observed", "workload", "top_k", "load", "epilogue", "gather"),
    *("a_scaling", "b_scaling", "b_pair", "aligned", "ep_size", "routed", "shares_pass"),
    *("padded", "fast_accum"),
)
# Notes for people and editors, and what `plan --json` adds, so that its output is a problem file.
_UNREAD = ("$schema", "comment", "description", "bucket", "key")
_NO_SIZE = ("nan", "inf", "infinity", "none", "null")
_OPS = {"grouped_mm": "grouped_mm", "mm": "mm", "bmm": "bmm", "matmul": "mm"}
_FORMS: dict[str, Form] = {form: form for form in get_args(Form)}
_A_MAJORS: dict[str, Literal["k", "m"]] = {"k": "k", "m": "m"}
_B_MAJORS: dict[str, Literal["k", "n"]] = {"k": "k", "n": "n"}
_OPERANDS: dict[str, Literal["a", "b"]] = {"a": "a", "b": "b"}
_FLAGS = {"true": True, "false": False}


@dataclass(frozen=True)
class Statement:
    """One problem, checked, with its sizes still to be solved. `place` names it in errors."""

    place: str
    name: str
    form: Form
    dtype: InputDtype
    groups: int
    a_major: Literal["k", "m"]
    b_major: Literal["k", "n"]
    dimensions: dict[str, int | str]
    hints: dict[str, int]
    constraints: tuple[str, ...]
    observed: dict[str, int]
    workload: dict[str, int]
    top_k: int | None
    records: Records
    epilogue: Epilogue | None
    gather: int
    a_scaling: Scaling | None
    b_scaling: Scaling | None
    b_pair: Literal["n", "k"] | None
    aligned: bool | None
    ep_size: int
    routed: Literal["a", "b"]
    shares_pass: bool
    padded: bool
    fast_accum: bool

    @property
    def row_axis(self) -> str:
        return row_axis(self.form, self.a_major, self.b_major)

    def solve(self, deadline: float, tokens: int | None = None) -> Solution:
        """Solve m, n and k. The rows get their value first, from `tokens` if they are open."""
        stated = {} if tokens is None else {self.row_axis: tokens * (self.top_k or 1)}
        left_s = deadline - clock.now()
        if left_s <= 0:
            raise InputError(f"solving takes over {TOTAL_TIME_LIMIT_S:g} s: give fewer problems")
        solution = solve_sizes(
            {self.row_axis: self.dimensions[self.row_axis]} | self.dimensions,
            self.hints,
            self.constraints,
            observed=self.observed,
            workload=self.workload | stated,
            time_limit_s=min(left_s, TIME_LIMIT_S),
        )
        self._check_defaults(solution)
        return solution

    def _check_defaults(self, solution: Solution) -> None:
        """Refuse to invent a weight's size for a name that nothing defines, such as a typo."""
        rows = parse_size(str(self.dimensions[self.row_axis])).symbols
        for axis, size in self.dimensions.items():
            if solution.size_reasons[axis].startswith("default"):
                for name in sorted(parse_size(str(size)).symbols - rows - self.hints.keys()):
                    if not re.fullmatch(r"u\d+", name):
                        raise InputError(
                            f"{axis} uses {shown(name)}, which has no value: give it a hint"
                        )


def read_statements(document: Any) -> list[Statement]:
    """Check a document of one problem, a list, or a list under `problems` beside shared keys."""
    top = {"problems": document}
    if isinstance(document, dict):
        top = _checked_keys(document, (*KEYS, "problems"))
    if "problems" not in top:
        with naming("problem"):
            return [_statement(top, "problem")]
    entries = top.pop("problems")
    entries = [entries] if isinstance(entries, dict) else entries
    if not isinstance(entries, list) or not entries:
        raise InputError(f"the problems are {shown(entries)}: give a list, each with op, m, n, k")
    if len(entries) > MAX_PROBLEMS:
        raise InputError(f"there are {len(entries)} problems: give at most {MAX_PROBLEMS} at once")
    statements, counts = [], 0
    for number, entry in enumerate(entries, 1):
        with naming(place := f"problem {number}"):
            if not isinstance(entry, dict):
                raise InputError(f"it is {shown(entry)}: give keys such as op, m, n and k")
            statements.append(_statement(top | _checked_keys(entry, KEYS), place))
        counts += sum(map(len, statements[-1].records))
        _check_total(counts)
    return statements


def solve_statements(statements: list[Statement]) -> Iterator[tuple[str, Solution]]:
    """The name and the sizes of each problem, all within one time limit."""
    deadline = clock.now() + TOTAL_TIME_LIMIT_S
    for statement in statements:
        with naming(statement.place):
            yield statement.name, statement.solve(deadline)


def problem_tasks(statements: list[Statement], options: PlanOptions) -> list[Task]:
    """One task for each problem, pass and, where the rows are left open, token count."""
    if options.tp > 1 or options.ep > 1:
        raise InputError("--tp and --ep split a model: give a problem the sizes of one rank")
    if options.projections:
        raise InputError("--projections joins a model's weights: give a problem its own sizes")
    ragged = sum(statement.form.startswith("ragged") for statement in statements)
    if options.loads and not ragged:
        raise InputError("no problem is a grouped_mm with offsets: leave out --load")
    _check_total(
        len(options.tokens or [None]) * sum(statement.groups for statement in statements)
        + ragged * sum(map(len, options.loads))
    )
    deadline = clock.now() + TOTAL_TIME_LIMIT_S
    tasks: list[Task] = []
    used_tokens = False
    for statement in statements:
        with naming(statement.place):
            for tokens in options.tokens or [None]:
                solution = statement.solve(deadline, tokens)
                tasks += _tasks(statement, solution.sizes, options)
                if not solution.size_reasons[statement.row_axis].startswith("workload"):
                    break
                used_tokens = True
    if options.tokens and not used_tokens:
        raise InputError(
            "every problem fixes its own rows: leave out --tokens, or write the rows as a symbol"
        )
    return tasks


def _check_total(count: int) -> None:
    if count > MAX_TOTAL_GROUPS:
        raise InputError(f"the problems have over {MAX_TOTAL_GROUPS} group sizes: split them up")


def _tasks(statement: Statement, sizes: dict[str, int], options: PlanOptions) -> Iterator[Task]:
    """The task of a problem at these sizes and, with `--backward`, those of its gradients."""
    s = statement
    m, n, k = (whole(sizes[axis], axis) for axis in "mnk")
    dtype, rows = options.dtype or s.dtype, sizes[s.row_axis]
    layout = s.groups, s.a_major, s.b_major, s.epilogue, s.a_scaling, s.b_scaling, s.b_pair
    site = contiguous_site(s.form, dtype, m, n, k, *layout)
    aligned = site.aligned if s.aligned is None else s.aligned
    site = replace(
        site, aligned=aligned, ep_size=s.ep_size, padded=s.padded, fast_accum=s.fast_accum
    )
    site = replace(site, top_k=s.gather, routed=s.routed, shares_pass=s.shares_pass)
    loads = _loads(site, rows, s.top_k or s.gather, options.loads or s.records)
    yield Task(Problem.at(site, rows), loads, s.name)
    if options.backward:
        for step, gradient in gradient_sites(site, rows).items():
            yield Task(
                Problem.at(replace(gradient, ep_size=s.ep_size), rows), loads, f"{s.name} {step}"
            )


def _loads(site: Site, rows: int, top_k: int | None, records: Records) -> tuple[Load, ...]:
    """The recorded loads, or else a load simulated with `top_k`, or else one without."""
    if site.ragged and records:
        return recorded_loads(site, rows, records)
    if site.ragged and site.ep_size == 1 and top_k and top_k <= site.groups and rows % top_k == 0:
        return (routed_load(rows // top_k, site.groups, top_k),)
    return synthetic_task(site, rows).loads


def _statement(entry: dict[str, Any], place: str) -> Statement:
    """Check one problem's values, and fill in the defaults."""
    for axis in "mnk":
        if axis not in entry:
            raise InputError(f"the key {axis} is missing: give m, n and k")
    form, groups = _form(entry)
    if "load" in entry and not form.startswith("ragged"):
        raise InputError(f"a {form} problem has no load: remove it, or use op grouped_mm")
    if isinstance(entry.get("load"), str):
        raise InputError(f"load is {shown(entry['load'])}: give a list, or name a file with --load")
    # A ragged K is a weight gradient, `dy.T @ x`.
    a_major, b_major = "mn" if form == "ragged_k" else "kk"
    return Statement(
        place,
        str(entry.get("name", place)).strip()[:MAX_NAME],
        form,
        _dtype(entry),
        groups,
        choice(entry.get("a_major", a_major), "a_major", _A_MAJORS),
        choice(entry.get("b_major", b_major), "b_major", _B_MAJORS),
        {axis: _dimension(entry[axis], axis) for axis in "mnk"},
        sizes_by_name(entry, "hints"),
        read_constraints(entry.get("constraints", [])),
        sizes_by_name(entry, "observed"),
        sizes_by_name(entry, "workload"),
        whole(entry["top_k"], "top_k", most=MAX_GROUPS) if "top_k" in entry else None,
        checked_records(records_in(entry["load"])) if "load" in entry else (),
        _epilogue(entry["epilogue"]) if "epilogue" in entry else None,
        whole(entry.get("gather", 0), "gather", 0, MAX_GROUPS),
        read_scaling(entry["a_scaling"], "a_scaling") if "a_scaling" in entry else None,
        read_scaling(entry["b_scaling"], "b_scaling") if "b_scaling" in entry else None,
        choice(entry["b_pair"], "b_pair", _B_MAJORS) if "b_pair" in entry else None,
        choice(entry["aligned"], "aligned", _FLAGS) if "aligned" in entry else None,
        whole(entry.get("ep_size", 1), "ep_size", most=MAX_GROUPS),
        choice(entry.get("routed", "a"), "routed", _OPERANDS),
        choice(entry.get("shares_pass", False), "shares_pass", _FLAGS),
        choice(entry.get("padded", False), "padded", _FLAGS),
        choice(entry.get("fast_accum", False), "fast_accum", _FLAGS),
    )


def operand_keys(site: Site, rows: int) -> dict[str, Any]:
    """The keys with which a problem states what is unusual about a site's operands and rows."""
    keys: dict[str, Any] = {
        "a_scaling": site.a_scaling and site.a_scaling.describe(),
        "b_scaling": site.b_scaling and site.b_scaling.describe(),
        "b_pair": site.b_pair,
        "ep_size": site.ep_size if site.ep_size > 1 else None,
        "routed": "b" if site.routed == "b" else None,
        "shares_pass": site.shares_pass or None,
        "padded": site.padded or None,
        "fast_accum": site.fast_accum or None,
    }
    layout = site.groups, site.a_major, site.b_major, site.epilogue, site.a_scaling, site.b_scaling
    m, n, k = site.sizes(rows)
    if contiguous_site(site.form, site.dtype, m, n, k, *layout).aligned != site.aligned:
        keys["aligned"] = site.aligned
    return {key: value for key, value in keys.items() if value is not None}


def _dtype(entry: dict[str, Any]) -> InputDtype:
    """The dtype of the operands that have no scaling. If both have one, it may say FP8."""
    dtype = entry.get("dtype", "bfloat16")
    if fields.folded(dtype).removeprefix("torch.") not in (E4M3, "e4m3", "fp8"):
        return fields.input_dtype(dtype)
    if "a_scaling" not in entry or "b_scaling" not in entry:
        raise InputError(
            f"dtype is {shown(dtype)}: give both a_scaling and b_scaling, like 1x128 and 128x128, "
            "or use bfloat16, float16 or float32"
        )
    return "bfloat16"


def _epilogue(value: object) -> Epilogue:
    with naming("epilogue"):
        return from_data(Epilogue, value)


def known_keys(entry: dict[str, Any], keys: Collection[str]) -> dict[str, Any]:
    """`entry` with its keys folded and its nulls dropped. An unknown key is refused, null or not.

    YAML reads the typo in `{dtype:fp16}` as a key with no value.
    """
    for key in map(fields.folded, entry):
        if key not in keys and key not in _UNREAD and not key.startswith("_"):
            raise InputError(f"the key {shown(key)} is unknown: {suggestion(key, keys)}")
    return with_folded_keys(entry)


def _checked_keys(entry: dict[str, Any], keys: Collection[str]) -> dict[str, Any]:
    if "kernel" in map(fields.folded, entry):
        raise InputError("only `gemmtune plan`, `tune` and `explain` read a kernel's problem")
    return known_keys(entry, keys)


def _form(entry: dict[str, Any]) -> tuple[Form, int]:
    """The form and the number of groups, from whichever of op, form and groups are given."""
    groups = whole(entry.get("groups", 1), "groups", most=MAX_GROUPS)
    if "op" not in entry and "groups" in entry and "form" not in entry:
        raise InputError("the key op is missing: give grouped_mm, or mm for a batch")
    form = choice(entry["form"], "form", _FORMS) if "form" in entry else None
    implied = "grouped_mm" if form and form.startswith("ragged") else "mm"
    op = choice(entry.get("op", implied), "op", _OPS)
    if form is None:
        batched = op == "bmm" or groups > 1
        form = "ragged_m" if op == "grouped_mm" else "batched" if batched else "dense"
    elif form != "batched" and op != implied:
        raise InputError(f"{op} has no form {form}: use op {implied}")
    if form != "dense" and "groups" not in entry:
        raise InputError(f"the key groups is missing: give the number of groups of this {op}")
    return form, groups


def _dimension(value: object, axis: str) -> int | str:
    """A size as a number or an expression. `nan` is a failed computation, and no symbol."""
    if isinstance(value, str) and not (
        fields.is_numeral(value) or fields.folded(value) in _NO_SIZE
    ):
        return value
    return whole(value, axis)


def read_constraints(value: object) -> tuple[str, ...]:
    """The constraints in a list, or in a text that has one on each line."""
    texts = value.splitlines() if isinstance(value, str) else value
    if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
        raise InputError(f'constraints is {shown(value)}: give a list like ["u0 <= 6 * s0"]')
    return tuple(text for text in texts if text.strip())


def sizes_by_name(entry: dict[str, Any], key: str) -> dict[str, Any]:
    """The mapping under `key`, such as the hints. The solver checks its values."""
    value = entry.get(key, {})
    if not isinstance(value, dict):
        example = "s0" if key == "hints" else "m"
        raise InputError(f'{key} is {shown(value)}: give sizes by name, like {{"{example}": 4096}}')
    return fields.unique_keys((str(name).strip(), size) for name, size in value.items())
