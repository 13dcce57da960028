"""Recordings of a task's whole space, and their files: T4 results in JSON, compressed with xz."""

import json
import lzma
import math
import statistics
from collections import defaultdict
from dataclasses import astuple, dataclass, field
from pathlib import Path
from typing import Any

from gemmtune.core.errors import InputError, first_line
from gemmtune.core.problem import Task
from gemmtune.core.results import Candidate, Outcome
from gemmtune.core.target import Device
from gemmtune.core.wire import from_data, to_data

SUFFIX = ".t4.json.xz"
MAX_BYTES = 64 << 20  # of JSON
POLISHES = 6

_MALFORMED = (
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    OverflowError,
    RecursionError,
    EOFError,
    lzma.LZMAError,
)
_INVALIDITY: dict[Outcome, str] = {
    "ok": "correct",
    "pruned": "constraints",
    "compile_error": "compile",
    "wrong": "correctness",
    "hang": "timeout",
    "out_of_memory": "runtime",
    "crash": "runtime",
}
_OUTCOMES = {invalidity: outcome for outcome, invalidity in _INVALIDITY.items()}


@dataclass
class Entry:
    """One candidate's recorded results. `batches[i]` is the batch in which sample `i` was taken."""

    outcome: Outcome
    compile_s: float
    error: str | None = None
    samples_us: list[float] = field(default_factory=list)
    batches: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Overheads:
    """The seconds that measuring takes, beyond the kernels' own."""

    setup_s: float = 0.0  # to make the inputs and the reference
    load_s: float = 0.0  # to load a binary
    verify_s: float = 0.0  # to verify a candidate
    batch_s: float = 0.0  # to begin and end a timing
    launch_s: float = 0.0  # for each launch in one


@dataclass
class Recording:
    """The measurements of a task's `space` candidates. A time limit may leave fewer `entries`."""

    task: Task
    device: Device
    space: int
    entries: dict[Candidate, Entry] = field(default_factory=dict)
    overheads: Overheads = field(default_factory=Overheads)

    def times_us(self) -> dict[Candidate, float]:
        return self.polish()[0]

    def polish(self, passes: int = POLISHES) -> tuple[dict[Candidate, float], dict[int, float]]:
        """Each working candidate's time, and each batch's slowness, by median polish.

        Clocks move between batches. A sample is about its candidate's time by its batch's slowness.
        """
        timed = {c: e for c, e in self.entries.items() if e.outcome == "ok" and e.samples_us}
        slowness: dict[int, float] = defaultdict(lambda: 1.0)
        times_us: dict[Candidate, float] = {}
        for _ in range(passes):
            ratios = defaultdict(list)
            for candidate, entry in timed.items():
                pairs = list(zip(entry.samples_us, entry.batches, strict=True))
                time_us = statistics.median(us / slowness[batch] for us, batch in pairs)
                times_us[candidate] = time_us
                # A candidate seen in one batch says nothing about that batch.
                for us, batch in pairs if entry.batches[0] != entry.batches[-1] else ():
                    ratios[batch].append(us / time_us)
            slowness.update((batch, statistics.median(each)) for batch, each in ratios.items())
        return times_us, dict(slowness)


def write_recording(recording: Recording, path: Path) -> None:
    """Write a recording, packed. Raises `InputError` if the file cannot be written."""
    times_us = recording.times_us()
    ordered = sorted(recording.entries.items(), key=lambda item: _place(item[0]))
    document = {
        "schema_version": "1.0.0",
        "metadata": {
            "timeunit": "milliseconds",
            "task": to_data(recording.task),
            "device": to_data(recording.device),
            "space": recording.space,
            "overheads": to_data(recording.overheads),
        },
        "results": [_result(c, entry, times_us.get(c)) for c, entry in ordered],
    }
    text = json.dumps(document, separators=(",", ":"))
    try:
        path.write_bytes(lzma.compress(text.encode()))
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def is_cut_shorter(recording: Recording, path: Path) -> bool:
    """Whether the recording is partial, and the file already holds one with more candidates."""
    count = len(recording.entries)
    try:
        return count < recording.space and count < len(read_recording(path).entries)
    except InputError:
        return False


def recordings_in(folder: Path) -> list[Path]:
    """List the recordings under a folder, preferring an unpacked file to its packed twin."""
    unpacked = set(folder.rglob(f"[!.]*{SUFFIX.removesuffix('.xz')}"))
    packed = (
        path for path in folder.rglob(f"[!.]*{SUFFIX}") if path.with_suffix("") not in unpacked
    )
    return sorted([*unpacked, *packed])


def read_recording(path: Path) -> Recording:
    """Read a recording, packed or not. Raises `InputError` if it is malformed or has no timings."""
    try:
        with path.open("rb") as file:
            packed = file.read(6) == b"\xfd7zXZ\x00"
        with lzma.open(path) if packed else path.open("rb") as stream:
            text = stream.read(MAX_BYTES + 1)
        if len(text) > MAX_BYTES:
            raise ValueError(f"it holds over {MAX_BYTES >> 20} MiB")
        document = json.loads(text)
        about = document["metadata"]
        if (unit := about.get("timeunit", "milliseconds")) != "milliseconds":
            raise ValueError(f"its timeunit is {unit!r:.40}, not 'milliseconds'")
        recording = Recording(
            from_data(Task, about["task"]),
            from_data(Device, about["device"]),
            int(about["space"]),
            dict(map(_entry, document["results"])),
            from_data(Overheads, about["overheads"]),
        )
        if not all(0 <= seconds < math.inf for seconds in astuple(recording.overheads)):
            raise ValueError("an overhead is negative, or no number")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except _MALFORMED as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise InputError(f"{path} is no file of `gemmtune search record`: {cause}") from None
    if not any(entry.samples_us for entry in recording.entries.values()):
        raise InputError(f"{path} has no timings: record it again, with more time")
    return recording


def _place(candidate: Candidate) -> tuple[object, ...]:
    """A sort key that puts similar configs together, so that the file compresses well."""
    return candidate.kernel, *((isinstance(v, str), v) for v in candidate.config.values())


def _milliseconds(time_us: float) -> float:
    return float(f"{time_us / 1000:.4g}")


def _result(candidate: Candidate, entry: Entry, time_us: float | None) -> dict[str, Any]:
    """Write one candidate as a T4 result."""
    measurements: list[dict[str, Any]] = [{"name": "error", "value": entry.error or "not timed"}]
    if time_us is not None:
        measurements = [
            {"name": "batches", "value": entry.batches},
            {"name": "time", "unit": "ms", "value": _milliseconds(time_us)},
        ]
    return {
        "configuration": {"kernel": candidate.kernel, **candidate.config},
        "objectives": ["time"],
        "invalidity": _INVALIDITY[entry.outcome],
        "correctness": int(entry.outcome == "ok"),
        "times": {
            "compilation_time": round(entry.compile_s * 100) * 10,
            "runtimes": [_milliseconds(us) for us in entry.samples_us],
        },
        "measurements": measurements,
    }


def _entry(result: dict[str, Any]) -> tuple[Candidate, Entry]:
    """Read one T4 result. Raises `ValueError` if its numbers make no sense."""
    config = dict(result["configuration"])
    candidate = from_data(Candidate, {"kernel": config.pop("kernel"), "config": config})
    found = {measured["name"]: measured["value"] for measured in result["measurements"]}
    entry = Entry(
        _OUTCOMES[result["invalidity"]],
        result["times"]["compilation_time"] / 1000,
        found.get("error"),
        [1000.0 * ms for ms in result["times"]["runtimes"]],
        [int(batch) for batch in found.get("batches", ())],
    )
    if len(entry.samples_us) != len(entry.batches):
        raise ValueError(f"the samples of {candidate.describe()} do not match its batches")
    if not all(0 < us < math.inf for us in entry.samples_us):
        raise ValueError(f"a time of {candidate.describe()} is not a positive number")
    if not 0 <= entry.compile_s < math.inf:
        raise ValueError(f"the compile time of {candidate.describe()} is negative, or no number")
    return candidate, entry
