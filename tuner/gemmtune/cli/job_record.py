"""The record that the ranks of a `gemmtune run` job leave, as one document. It needs no torch."""

import bisect
import itertools
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from gemmtune.core import settings
from gemmtune.core.buckets import bucket_of
from gemmtune.core.files import write_whole
from gemmtune.core.permissions import make_folders

KEPT_NAME = "last-run.json"
MOST_SAMPLES = 8  # of a problem, so that a record does not grow with the ranks


def gathered(named: Path) -> dict[str, Any]:
    """The sites of every rank, given the job's `GEMMTUNE_RECORD`. A rank with no file ran none."""
    first = named.expanduser()
    first = first / "sites.json" if first.is_dir() else first
    own_name = re.compile(rf"{re.escape(first.stem)}(-rank\d+)?{re.escape(first.suffix)}")
    files = [it for it in first.parent.glob("*") if own_name.fullmatch(it.name) and it.is_file()]
    records = [json.loads(file.read_bytes()) for file in sorted(files)]
    return {"gemmtune_sites": 1, "sites": _merged(seen for it in records for seen in it["sites"])}


def _merged(observations: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """One observation for each problem, with the first one's names and a draw of the samples."""
    merged: dict[object, dict[str, Any]] = {}
    for number, seen in enumerate(observations):
        buckets = {bucket_of(sample["rows"]) for sample in seen["samples"]}
        is_plain = len(buckets) == 1 and not seen.get("solved")
        key = (json.dumps(seen["site"], sort_keys=True), *buckets) if is_plain else number
        merged.setdefault(key, seen | {"samples": []})["samples"] += seen["samples"]
    return [
        seen if isinstance(key, int) else seen | {"samples": _drawn(seen["samples"])}
        for key, seen in merged.items()
    ]


def _drawn(samples: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """At most `MOST_SAMPLES`, spaced evenly by their calls, which share all the calls."""
    if len(samples) <= MOST_SAMPLES:
        return samples
    from gemmtune.core.wire import MAX_CALLS  # pydantic is slow to import

    share, extra = divmod(min(sum(it["calls"] for it in samples), MAX_CALLS), MOST_SAMPLES)
    loads = [it for it in samples if any(it["sizes"])] or samples
    ends = list(itertools.accumulate(it["calls"] for it in loads))
    marks = (ends[-1] * (at + 0.5) / MOST_SAMPLES for at in range(MOST_SAMPLES))
    chosen = (loads[bisect.bisect(ends, mark)] for mark in marks)
    return [it | {"calls": share + (at < extra)} for at, it in enumerate(chosen)]


def keep(named: Path) -> Path | None:
    """Gather any sites in the cache's folder, in place of the last job's, and return the file."""
    if not (record := gathered(named))["sites"]:
        return None
    path = settings.cache_directory() / KEPT_NAME
    make_folders(path.parent, 0o755)
    write_whole(path, json.dumps(record).encode())
    return path
