"""Problem files for users' kernels.

Reading one imports the kernel's module, so a command does it, and a daemon gets only the sites.
"""

import re
from collections.abc import Iterator
from typing import Any

from gemmtune.core import formula
from gemmtune.core.errors import InputError
from gemmtune.core.wire import Observation, Sample, to_data
from gemmtune.workloads.fields import DTYPES, folded, shown, suggestion, with_folded_keys
from gemmtune.workloads.files import naming
from gemmtune.workloads.options import PlanOptions
from gemmtune.workloads.problem_files import (
    MAX_PROBLEMS,
    known_keys,
    read_constraints,
    sizes_by_name,
)
from gemmtune.workloads.sizes import Solution, solve_sizes

KEYS = ("kernel", "args", "grid", "hints", "constraints", "observed", "workload")

_TENSOR = re.compile(r"\s*(?:torch\.)?(\w+)\s*\[(.*)\]\s*(\.T)?\s*")
_TRITON_DTYPE = re.compile(r"\s*tl\.(\w+)\s*")
_TEXT = re.compile(r"\s*(['\"])(.*)\1\s*")
_FLOAT = re.compile(r"\s*-?(\d+\.\d*|\.\d+|\d+(?=[eE]))([eE][-+]?\d+)?\s*")  # YAML has no 1e-5


def names_kernels(document: Any) -> bool:
    entries = _entries(document)
    return any(isinstance(entry, dict) and "kernel" in map(folded, entry) for entry in entries)


def as_sites(document: Any, options: PlanOptions) -> dict[str, Any]:
    """The list of sites that a job which made these calls would record."""
    if options != PlanOptions(tokens=options.tokens):
        raise InputError("a kernel's problem takes only --tokens: leave the other options out")
    if len(entries := _entries(document)) > MAX_PROBLEMS:
        raise InputError(f"there are {len(entries)} problems: give at most {MAX_PROBLEMS} at once")
    sites = []
    for number, entry in enumerate(entries, 1):
        with naming(f"problem {number}"):
            sites += [to_data(seen) for seen in _observations(entry, options.tokens)]
    return {"gemmtune_sites": 1, "sites": sites}


def _entries(document: Any) -> list[Any]:
    """The document's problems, each with the keys that they share."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else []
    top = _folded_keys(document)
    if not isinstance(entries := top.pop("problems", None), list):
        entries = [entries if isinstance(entries, dict) else {}]
    return [top | _folded_keys(e) if isinstance(e, dict) else e for e in entries]


def _folded_keys(entry: dict[str, Any]) -> dict[str, Any]:
    """`entry` with its keys folded. Unknown keys keep their nulls, so that they are refused."""
    unknown = {key: None for key in map(folded, entry) if key not in KEYS}
    return unknown | with_folded_keys(entry)


def _observations(entry: Any, tokens: tuple[int, ...]) -> Iterator[Observation]:
    """The site of one problem's launch, for each token count."""
    from gemmtune.kernels.user.sites import site_of

    entry = known_keys(entry, (*KEYS, "name")) if isinstance(entry, dict) else {}
    for key in KEYS[:3]:
        if key not in entry:
            raise InputError(
                f"the key {key} is missing: give kernel, args and grid in each problem"
            )
    definition = _definition(str(entry["kernel"]))
    given = _checked_arguments(definition, entry["args"])
    for count in tokens or [None]:
        solution = _solve(entry, given, count)
        arguments = {name: _value(name, value, solution) for name, value in given.items()}
        grid = _grid(entry["grid"], solution)
        for config in definition.configs[:1]:
            grid(dict.fromkeys(definition.settings, 1) | arguments | config.all_kwargs())
        site, rows = site_of(definition, arguments, grid)
        yield Observation(site, (Sample(rows),))


def _definition(name: str) -> Any:
    """The loaded kernel of this name, which may start with its module."""
    from gemmtune.kernels.user.loading import load

    loaded = load()
    found = {
        definition.source: definition
        for definition in loaded
        if name in (definition.name, f"{definition.function.__module__}.{definition.name}")
    }
    if not found:
        names = sorted({definition.name for definition in loaded})
        fix = suggestion(name, names) if names else "name its module with --kernels"
        raise InputError(f"no kernel {shown(name)} is loaded: {fix}")
    if len(found) > 1:
        raise InputError(f"several kernels are called {name}: write it as MODULE.{name}")
    return found.popitem()[1]


def _checked_arguments(definition: Any, given: Any) -> dict[str, Any]:
    """The given arguments in the kernel's order. An unknown or missing one is refused."""
    from gemmtune.kernels.user.sites import OPTIONS

    if not isinstance(given, dict):
        raise InputError(f'args is {shown(given)}: give them by name, like {{"x": "fp16[u0, 8]"}}')
    names = [n for n in (*definition.arg_names, *OPTIONS) if n not in definition.settings]
    for name in given:
        if name not in names:
            raise InputError(f"args cannot set {shown(name)}: {suggestion(str(name), names)}")
    required = len(definition.arg_names) - len(definition.function.__defaults__ or ())
    for name in definition.arg_names[:required]:
        if name in names and name not in given:
            raise InputError(f"args lacks {name}: give every argument that a launch passes")
    return {name: given[name] for name in names if name in given}


def _solve(entry: dict[str, Any], given: dict[str, Any], tokens: int | None) -> Solution:
    """Solve the arguments' sizes, the tensors' first. `tokens` sets the first that is open."""
    dimensions: dict[str, int | str] = {}
    for name, value in given.items():
        if isinstance(value, str) and (tensor := _TENSOR.fullmatch(value)):
            dimensions |= {f"{name}[{axis}]": text for axis, text in enumerate(_split(tensor[2]))}
    open_sizes = [name for name, text in dimensions.items() if not str(text).strip().isdigit()]
    for name, value in given.items():
        kinds = _TENSOR, _TRITON_DTYPE, _TEXT, _FLOAT
        if isinstance(value, str) and not any(kind.fullmatch(value) for kind in kinds):
            dimensions[name] = value
    stated = {} if tokens is None else dict.fromkeys(open_sizes[:1], tokens)
    solution = solve_sizes(
        dimensions,
        sizes_by_name(entry, "hints"),
        read_constraints(entry.get("constraints", [])),
        observed=sizes_by_name(entry, "observed"),
        workload=sizes_by_name(entry, "workload") | stated,
    )
    if tokens and not any(solution.size_reasons[name].startswith("workload") for name in stated):
        raise InputError("it fixes its own rows: leave out --tokens, or write them as a symbol")
    return solution


def _split(sizes: str) -> list[str]:
    """Split a shape at the commas that are not inside a call such as `min(u0, 8)`."""
    parts, depth = [""], 0
    for character in sizes:
        depth += (character == "(") - (character == ")")
        if character == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += character
    return [part for part in parts if part.strip()]


def _value(name: str, value: Any, solution: Solution) -> Any:
    """The argument that `value` describes: a meta tensor, a Triton type, a string or a number."""
    import torch
    import triton.language as tl

    from gemmtune.kernels.user.arguments import dtype_named

    if not isinstance(value, str):
        return tuple(value) if isinstance(value, list) else value
    if tensor := _TENSOR.fullmatch(value):
        shape = [solution.sizes[f"{name}[{axis}]"] for axis in range(len(_split(tensor[2])))]
        dtype = dtype_named(DTYPES.get(tensor[1].lower()) or tensor[1].lower())
        try:
            empty = torch.empty(shape, dtype=dtype, device="meta")
            return empty.mT if tensor[3] else empty
        except RuntimeError:
            raise InputError(f"{name} is {shown(value)}, which no tensor can be") from None
    if named := _TRITON_DTYPE.fullmatch(value):
        if not isinstance(found := getattr(tl, named[1], None), tl.dtype):
            raise InputError(f"{name} is {shown(value)}, which is not one of Triton's types")
        return found
    if text := _TEXT.fullmatch(value):
        return text[2]
    return float(value) if _FLOAT.fullmatch(value) else solution.sizes[name]


def _grid(given: Any, solution: Solution) -> Any:
    """The grid as Triton takes it: a function of the launch's arguments and config."""
    texts = [str(part) for part in (given if isinstance(given, list) else [given])]
    if not 1 <= len(texts) <= 3:
        raise InputError(f'grid is {shown(given)}: give 1 to 3 sizes, like ["ceildiv(n, BLOCK)"]')
    return lambda meta: tuple(formula.evaluate(text, solution.symbols | meta) for text in texts)
