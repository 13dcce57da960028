"""The suites by name, and choosing among their cases."""

import fnmatch
from collections.abc import Callable

from gemmtune.bench import (
    crowded,
    dense,
    fp8,
    fp8_gemms,
    grouped,
    layer,
    llama,
    mxfp4,
    rowwise,
    unbacked,
)
from gemmtune.bench.case import Case
from gemmtune.core.errors import InputError

SUITES: dict[str, Callable[[], list[Case]]] = {
    "grouped": grouped.cases,
    "dense": dense.cases,
    "layer": layer.cases,
    "unbacked": unbacked.cases,
    "fp8": fp8.cases,
    "fp8-gemms": fp8_gemms.cases,
    "mxfp4": mxfp4.cases,
    "rowwise": rowwise.cases,
    "crowded": crowded.cases,
    "llama": llama.cases,
}


def select_cases(suite: str | None, pattern: str | None) -> list[Case]:
    """Select the cases whose name or kind contains one of the pattern's globs.

    Both arguments are lists with commas.
    """
    names = SUITES if suite is None else dict.fromkeys(map(str.strip, suite.lower().split(",")))
    for name in names:
        if name not in SUITES:
            raise InputError(f"there is no suite {name!r}: use {', '.join(SUITES)}")
    cases = [case for name in names for case in SUITES[name]()]
    globs = [f"*{part.strip().lower()}*" for part in (pattern or "*").split(",") if part.strip()]
    chosen = [
        case
        for case in cases
        if any(fnmatch.fnmatchcase(text, glob) for glob in globs for text in (case.name, case.kind))
    ]
    if not chosen:
        raise InputError(f"no case matches {pattern!r}: names look like {cases[-1].name}")
    return chosen
