"""The winners that come with the package. `gemmtune search ship` writes their file."""

import functools
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gemmtune.core.problem import Problem, Site
from gemmtune.core.results import Candidate, Config
from gemmtune.core.target import Device
from gemmtune.core.wire import from_data, to_data


@dataclass(frozen=True)
class Pretuned:
    """A problem's fastest candidate of each family, the winner first.

    They were measured on some earlier version of the kernels, so none may run as it is: see
    `current_places`.
    """

    problem: Problem
    device: Device
    candidates: tuple[Candidate, ...]


def current_places(earlier: Sequence[Config], space: Sequence[Config]) -> list[int | None]:
    """The index in `space` of each earlier config: the first that agrees on shared settings."""

    @functools.cache
    def places(names: tuple[str, ...]) -> dict[tuple[object, ...], int]:
        return {tuple(map(space[i].get, names)): i for i in reversed(range(len(space)))}

    found = []
    for config in earlier:
        names = tuple(name for name in config if space and name in space[0])
        known = names or not config
        found.append(places(names).get(tuple(map(config.get, names))) if known else None)
    return found


@functools.cache
def pretuned_winners() -> tuple[Pretuned, ...]:
    """The winners in the package's file."""
    return parse_pretuned(Path(__file__).with_suffix(".json").read_text())


def parse_pretuned(text: str) -> tuple[Pretuned, ...]:
    """The inverse of `format_pretuned`."""
    tables = json.loads(text)
    devices, sites, candidates = (
        [from_data(kind, fields) for fields in tables[name]]
        for name, kind in (("devices", Device), ("sites", Site), ("candidates", Candidate))
    )
    return tuple(
        Pretuned(Problem(sites[site], bucket), devices[device], tuple(candidates[c] for c in best))
        for device, site, bucket, *best in tables["winners"]
    )


def format_pretuned(winners: Iterable[Pretuned]) -> str:
    """The winners as JSON, with each device, site and candidate once, on a line of its own."""
    tables: dict[str, list[Any]] = {"devices": [], "sites": [], "candidates": [], "winners": []}

    def place(table: str, value: Device | Site | Candidate) -> int:
        if (fields := to_data(value)) not in tables[table]:
            tables[table].append(fields)
        return tables[table].index(fields)

    for each in winners:
        head = [place("devices", each.device), place("sites", each.problem.site)]
        best = [place("candidates", candidate) for candidate in each.candidates]
        tables["winners"].append([*head, each.problem.bucket, *best])
    parts = (
        f'"{name}": [\n'
        + ",\n".join(json.dumps(row, separators=(",", ":")) for row in rows)
        + "\n]"
        for name, rows in tables.items()
    )
    return "{" + ",\n".join(parts) + "}\n"
