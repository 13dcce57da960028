"""Snapshots: an immutable set of winners as one file, which answers lookups by itself."""

import contextlib
import hashlib
import json
import os
import re
import secrets
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import Field, FiniteFloat

from gemmtune.core import settings
from gemmtune.core.buckets import bucket_of
from gemmtune.core.errors import InputError, first_line
from gemmtune.core.problem import Problem, Site
from gemmtune.core.results import Candidate, Evidence, Winner
from gemmtune.core.target import Device, Target
from gemmtune.core.wire import (
    Answer,
    Blocked,
    Entry,
    LookupRequest,
    LookupResponse,
    from_data,
    to_data,
    untuned_reason,
)

FORMAT = 1
MAX_BYTES = 256 << 20
NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,99}$"

_PIECE = 64  # rows: no other thread runs during one call of `json`
_compact = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode

T = TypeVar("T")

# The rival's index, the speed-up, its interval, and the pairs.
_Test = tuple[int, FiniteFloat, FiniteFloat, FiniteFloat, int]
# The site's index, the bucket, the target's and the candidate's index, and the two times.
_Row = tuple[int, int, int, int, FiniteFloat, FiniteFloat | None, _Test | None]


@dataclass(frozen=True)
class Block:
    """A candidate that must not run on a problem, on any target where its results would hold.

    An operator's block holds for `every_version`, on any target with the same device model.
    """

    problem: Problem
    target: Target
    candidate: Candidate
    every_version: bool = field(default=False, kw_only=True)

    @property
    def key(self) -> tuple[str, Device | str, str]:
        """A key that two blocks share when they have the same effect."""
        target, family = self.target, self.candidate.family
        reach = target.device if self.every_version else target.family_key(family)
        return self.problem.key, reach, self.candidate.key

    def holds_on(self, target: Target) -> bool:
        """Whether the block applies on this target."""
        if self.every_version:
            return target.device == self.target.device
        return target.mismatch(self.target, self.candidate.family) is None

    def beside(self, blocks: Iterable["Block"]) -> frozenset[Candidate]:
        """The candidates that `blocks` exclude on this block's problem and target."""
        return frozenset(
            it.candidate for it in blocks if it.problem == self.problem and it.holds_on(self.target)
        )


@dataclass(frozen=True)
class Snapshot:
    """A named set of winners, and the blocks that stood when it was made.

    `winners` are in the order of their promotion: the last that holds on a target is served.
    """

    name: str
    created_at: float
    winners: tuple[Winner, ...]
    blocks: tuple[Block, ...] = ()

    def __post_init__(self) -> None:
        check_name(self.name)

    @cached_property
    def digest(self) -> str:
        """A digest of the winners alone, whatever the snapshot's name and blocks."""
        return _digest(_tables(self.winners))

    def is_same_as(self, other: "Snapshot") -> bool:
        """Whether both have the same winners and the same blocks, whatever their names."""
        ours, theirs = ({block.key for block in side.blocks} for side in (self, other))
        return ours == theirs and self.digest == other.digest

    def lookup(self, request: LookupRequest) -> LookupResponse:
        """Answer a lookup as the database did when the snapshot was made, but with no stamp."""
        answers = []
        for query in request.queries:
            bucket, held, reason = bucket_of(query.rows), {}, None
            for winner in self._by_site.get(query.site.key, ()):
                mismatch = request.target.mismatch(winner.target, winner.candidate.family)
                at = winner.problem.bucket
                if mismatch is None:
                    held[at] = Entry(at, winner.candidate, winner.time_us)
                elif at == bucket and (not reason or winner.target.device == request.target.device):
                    reason = mismatch
            entries = tuple(held[at] for at in sorted(held))
            reason = None if bucket in held else reason or untuned_reason(bucket, sorted(held))
            blocked = dict.fromkeys(
                Blocked(block.problem.bucket, block.candidate)
                for block in self._blocks_by_site.get(query.site.key, ())
                if block.holds_on(request.target)
            )
            answers.append(Answer(bucket in held, entries, reason, blocked=tuple(blocked)))
        return LookupResponse(tuple(answers))

    def why_stale(self, request: LookupRequest) -> str | None:
        """Why no winner of a queried site holds on the request's target, if a site is like that."""
        for query in request.queries:
            winners = self._by_site.get(query.site.key, ())
            reasons = [request.target.mismatch(w.target, w.candidate.family) for w in winners]
            if reasons and all(reasons):
                return reasons[-1]
        return None

    @cached_property
    def _by_site(self) -> dict[str, list[Winner]]:
        by_site = defaultdict(list)
        for winner in self.winners:
            by_site[winner.problem.site.key].append(winner)
        return by_site

    @cached_property
    def _blocks_by_site(self) -> dict[str, list[Block]]:
        by_site = defaultdict(list)
        for block in sorted(self.blocks, key=lambda block: block.problem.bucket):
            by_site[block.problem.site.key].append(block)
        return by_site


@dataclass(frozen=True)
class _Head:
    """The fields of a snapshot's file that come before its tables."""

    name: str
    created_at: Annotated[float, Field(ge=0, lt=1e11)]


@dataclass(frozen=True)
class _Tables:
    """The winners as a file holds them: rows of indices into the other three tables."""

    sites: tuple[Site, ...]
    targets: tuple[Target, ...]
    candidates: tuple[Candidate, ...]
    winners: tuple[_Row, ...]


def check_name(name: str) -> None:
    """Raise `InputError` unless this can name a snapshot."""
    if not re.fullmatch(NAME_PATTERN, name):
        raise InputError(
            f"{name[:120]!r} cannot name a snapshot: use up to 100 letters, digits, dots, dashes "
            "and underscores, starting with a letter or a digit"
        )


def pinned() -> Snapshot | None:
    """The snapshot that `GEMMTUNE_SNAPSHOT` names, if any.

    Raises `InputError` if it is unusable.
    """
    pin = settings.snapshot()
    if pin is None:
        return None
    path = Path(os.path.expanduser(pin))
    if os.path.isfile(path) or not re.fullmatch(NAME_PATTERN, pin):
        return read(path)
    if not os.path.isfile(named := path_of(pin)):
        raise InputError(
            f"{pin} is neither a file nor a snapshot in {named.parent}: "
            f"`gemmtune snapshot export {pin}` puts one there"
        )
    return read(named)


def path_of(name: str, database_url: str | None = None) -> Path:
    """The file that a job on this machine reads when it pins this name."""
    check_name(name)
    return settings.snapshot_directory(database_url) / f"{name}.json"


def read(path: Path) -> Snapshot:
    """The snapshot in a file. Raises `InputError` if it is unreadable or damaged."""
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise InputError(f"cannot read the snapshot {path}: {cause}") from None
    return decode(content, str(path))


def write(snapshot: Snapshot, path: Path) -> None:
    """Write the file whole or not at all. One that is there already is never replaced."""
    draft = path.parent / f".{secrets.token_hex(8)}.draft"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(draft, "xb") as file:
            file.write(encode(snapshot))
            file.flush()
            os.fsync(file.fileno())
        if not _publish(draft, path):
            check_free(snapshot, path)
    except OSError as error:
        raise InputError(f"cannot write the snapshot {path}: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def check_free(snapshot: Snapshot, path: Path) -> None:
    """Raise `InputError` if the path holds anything but these same winners and blocks."""
    if os.path.lexists(path):
        with contextlib.suppress(InputError):
            if os.path.isfile(path) and read(path).is_same_as(snapshot):
                return
        raise InputError(f"{path} holds something else: move it away, or choose another name")


def encode(snapshot: Snapshot) -> bytes:
    """A snapshot's file: JSON, with a line for each site, target, candidate, winner and block."""
    tables = _tables(snapshot.winners)
    head = {
        "gemmtune_snapshot": FORMAT,
        "name": snapshot.name,
        "created_at": snapshot.created_at,
        "digest": _digest(tables),
    }
    if snapshot.blocks:
        # With a digest of their own, so that the snapshot's still tells only of its winners.
        tables["blocks"] = [to_data(block) for block in snapshot.blocks]
        head["blocks_digest"] = _digest({"blocks": tables["blocks"]})
    parts = [f'"{key}": {json.dumps(value)}' for key, value in head.items()]
    for key, table in tables.items():
        lines = map(_lines_of_numbers, _pieces(table)) if key == "winners" else map(_compact, table)
        parts.append(f'"{key}": [\n' + ",\n".join(lines) + "\n]")
    return ("{\n" + ",\n".join(parts) + "\n}\n").encode()


def decode(content: bytes, source: str) -> Snapshot:
    """The inverse of `encode`. `source` names the content in errors."""
    fix = "export it again"
    if len(content) > MAX_BYTES:
        raise InputError(f"{source} is over the {MAX_BYTES >> 20} MiB that a snapshot may have")
    try:
        data = json.loads(content)
    except (ValueError, RecursionError):
        raise InputError(f"{source} is cut short, or is not a snapshot: {fix}") from None
    version = data.get("gemmtune_snapshot") if isinstance(data, dict) else None
    if not isinstance(version, int | float):
        raise InputError(f"{source} is not a snapshot: `gemmtune snapshot export` writes one")
    if version != FORMAT:
        raise InputError(f"{source} has snapshot format {version}, not {FORMAT}: upgrade gemmtune")
    try:
        tables = {key: data.get(key) for key in _Tables.__annotations__}
        if _digest(tables) != data.get("digest"):
            raise InputError("its digest does not match")
        head = from_data(_Head, data)
        winners = _winners(from_data(_Tables, tables))
        return Snapshot(head.name, head.created_at, winners, _blocks(data))
    except (InputError, RecursionError) as error:
        raise InputError(f"{source} is damaged ({first_line(error)}): {fix}") from None


def site_part(content: bytes, site: Site) -> Snapshot:
    """Decode only one site's winners from a file that was checked before, which is far cheaper."""
    try:
        data = json.loads(content)
        ours = {at for at, it in enumerate(data["sites"]) if from_data(Site, it) == site}
        data["winners"] = [[0, *row[1:]] for row in data["winners"] if row[0] in ours]
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"the snapshot is damaged ({first_line(error)})") from None
    head, tables = from_data(_Head, data), from_data(_Tables, data | {"sites": [site]})
    return Snapshot(head.name, head.created_at, _winners(tables), _blocks(data))


def _blocks(data: dict[str, Any]) -> tuple[Block, ...]:
    """The blocks in a parsed file, checked against their digest."""
    if "blocks" not in data and "blocks_digest" not in data:
        return ()
    if _digest({"blocks": data.get("blocks")}) != data.get("blocks_digest"):
        raise InputError("the digest of its blocks does not match")
    return from_data(tuple[Block, ...], data["blocks"])


def _publish(draft: Path, path: Path) -> bool:
    """Give the draft its final name, and return `False` if that is taken."""
    try:
        os.link(draft, path)  # unlike a rename, this fails if another process came first
    except OSError:
        if os.path.lexists(path):
            return False
        draft.rename(path)  # this file system has no hard links
    return True


def _tables(winners: tuple[Winner, ...]) -> dict[str, list[Any]]:
    """The fields of `_Tables` for these winners, as plain data."""
    sites: dict[Site, int] = {}
    targets: dict[Target, int] = {}
    candidates: dict[Candidate, int] = {}

    places: dict[int, int] = {}  # by identity: winners share these objects, which hash slowly

    def index(table: dict[T, int], value: T) -> int:
        if (place := places.get(id(value))) is None:
            place = places[id(value)] = table.setdefault(value, len(table))
        return place

    rows = []
    for w in winners:
        place = index(sites, w.problem.site), w.problem.bucket, index(targets, w.target)
        e = w.evidence
        test = e and (index(candidates, e.rival), e.speedup, e.low, e.high, e.pairs)
        rows.append((*place, index(candidates, w.candidate), w.time_us, w.library_us, test))
    return {
        "sites": [to_data(site) for site in sites],
        "targets": [to_data(target) for target in targets],
        "candidates": [to_data(candidate) for candidate in candidates],
        "winners": rows,
    }


def _winners(tables: _Tables) -> tuple[Winner, ...]:
    """The winners that the tables hold."""

    def item(table: tuple[T, ...], index: int) -> T:
        if not 0 <= index < len(table):
            raise InputError(f"a winner refers to entry {index} of {len(table)}")
        return table[index]

    return tuple(
        Winner(
            Problem(item(tables.sites, site), bucket),
            item(tables.targets, target),
            item(tables.candidates, candidate),
            time_us,
            library_us,
            Evidence(item(tables.candidates, test[0]), *test[1:]) if test else None,
        )
        for site, bucket, target, candidate, time_us, library_us, test in tables.winners
    )


def _pieces(table: list[Any]) -> Iterable[list[Any]]:
    return (table[at : at + _PIECE] for at in range(0, len(table), _PIECE))


def _lines_of_numbers(rows: list[Any]) -> str:
    return _compact(rows)[1:-1].replace("],[", "],\n[")


def _digest(tables: dict[str, Any]) -> str:
    """A digest of the tables' values, so that other indentation or line ends do not change it."""

    def spelled(rows: list[Any]) -> str:
        # A tool such as jq writes 2.0 as 2, so every number counts as a float.
        return _compact(json.loads(json.dumps(rows), parse_int=float))[1:-1]

    parts = []
    for key, table in sorted(tables.items()):
        if not isinstance(table, list):
            raise InputError(f"it has no list of {key}")
        pieces = map(spelled, _pieces(table))
        parts.append(f'"{key}":[{",".join(pieces)}]')
    return hashlib.sha256(("{" + ",".join(parts) + "}").encode()).hexdigest()[:24]
