"""What a job has been told of each site: its winners and blocks, and how later answers change them.

Everything here is a pure function, so ranks that start from the same values reach the same ones.
"""

import hashlib
import json
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated

from pydantic import Field, NonNegativeInt

from gemmtune.core.errors import InputError
from gemmtune.core.problem import MAX_SIZE, Site
from gemmtune.core.results import Candidate
from gemmtune.core.target import Target
from gemmtune.core.wire import Answer, Blocked, Withdrawals, from_data, to_data

Choice = tuple[str, str]  # a site's name and a candidate's key


def name_of(site: Site, target: Target) -> str:
    """The key of a site on a target, in every table of the job."""
    return f"{site.key}/{target.key}"


@dataclass(frozen=True)
class Served:
    """One site's winners, by bucket, and its blocks on one target. Nothing in them is checked yet.

    `rows` is the row count that the site was looked up at, and `queued` says that a miss there was
    queued. The winners obey `withdrawals`. Those at the buckets in `inherited` are no longer served
    and were never withdrawn: the database has lost them.
    """

    site: Site
    target: Target
    rows: int
    queued: bool = False
    winners: Mapping[int, Candidate] = field(default_factory=dict)
    blocked: frozenset[Blocked] = frozenset()
    withdrawals: Withdrawals = field(default_factory=Withdrawals)
    inherited: frozenset[int] = frozenset()

    @property
    def name(self) -> str:
        return name_of(self.site, self.target)

    def runs_like(self, other: "Served") -> bool:
        """Whether the two have the same winners and blocks."""
        return self is other or (self.winners, self.blocked) == (other.winners, other.blocked)

    def blocking(self, blocks: Iterable[Blocked]) -> "Served":
        """Add blocks, and drop the winners that they name. A block is never lifted."""
        blocked = self.blocked.union(blocks)
        if blocked == self.blocked:
            return self
        return replace(self, blocked=blocked).keeping(lambda b, c: Blocked(b, c) not in blocked)

    def keeping(self, keeps: Callable[[int, Candidate], bool]) -> "Served":
        """Drop the winners for which `keeps(bucket, candidate)` is false."""
        winners = {bucket: c for bucket, c in self.winners.items() if keeps(bucket, c)}
        return replace(self, winners=winners, inherited=self.inherited.intersection(winners))

    def answered(self, answer: Answer, withdrawals: Withdrawals | None) -> "Served":
        """Take an answer's winners and blocks. A winner that it lacks stays, unless withdrawn.

        An answer with no `withdrawals`, such as a snapshot's, is taken as it is.
        """
        given = {entry.bucket: entry.candidate for entry in answer.winners}
        is_whole = withdrawals is None or withdrawals.adds_to(self.withdrawals)
        winners = given if is_whole else {**self.winners, **given}
        inherited, told = frozenset(winners.keys() - given.keys()), withdrawals or Withdrawals()
        # A backup that is restored later brings its rollbacks back, and they are no news.
        told = replace(told, rollback_ms=max(told.rollback_ms, self.withdrawals.rollback_ms))
        served = self.blocking(answer.blocked)
        if (winners, inherited, told) == (served.winners, served.inherited, served.withdrawals):
            return served
        served = replace(served, winners=winners, withdrawals=told, inherited=inherited)
        blocked = served.blocked
        return served.keeping(lambda b, c: Blocked(b, c) not in blocked) if blocked else served

    def limited_to(self, running: "Served", pending: "Served") -> "Served":
        """Put off each new winner that is not among the `pending` ones, which are compiling."""
        if self is running:
            return self
        put_off = {b for b, c in self.winners.items() if c != pending.winners.get(b)}
        kept = running.blocking(self.blocked).keeping(lambda bucket, _: bucket in put_off)
        taken = self.keeping(lambda bucket, _: bucket not in put_off)
        return replace(
            taken,
            winners={**kept.winners, **taken.winners},
            # A winner that stays for now may be one that the latest rollback withdrew.
            withdrawals=(kept if kept.winners else taken).withdrawals,
            inherited=kept.inherited | taken.inherited,
        )


Sites = dict[str, Served]  # by name


def merge(tables: Iterable[Sites]) -> Sites:
    """Combine ranks' tables: each site has the first winners that any holds, and all its blocks."""
    merged: Sites = {}
    for table in tables:
        for name, served in table.items():
            if (first := merged.setdefault(name, served)) is not served:
                chosen, other = (first, served) if first.winners else (served, first)
                merged[name] = chosen.blocking(other.blocked)
    return merged


def without(sites: Sites, broken: Collection[Choice]) -> Sites:
    """Drop the winners that some rank cannot compile or load."""
    kept = dict(sites)
    for name, key in broken:
        if name in kept and any(c.key == key for c in kept[name].winners.values()):
            kept[name] = kept[name].keeping(lambda _, c, key=key: c.key != key)  # type: ignore[misc]
    return kept


@dataclass(frozen=True)
class _Row:
    """A `Served` whose target and candidates are places in their lists."""

    site: Site
    target: NonNegativeInt
    rows: Annotated[int, Field(ge=0, le=MAX_SIZE)]
    queued: bool
    winners: tuple[tuple[int, NonNegativeInt], ...]
    blocked: tuple[tuple[int, NonNegativeInt], ...]
    withdrawals: Withdrawals
    inherited: tuple[int, ...]


@dataclass(frozen=True)
class _Packed:
    targets: tuple[Target, ...]
    candidates: tuple[Candidate, ...]
    rows: tuple[_Row, ...]


def encode(sites: Sites) -> str:
    """A table as JSON. Equal tables give equal texts."""
    targets: dict[Target, int] = {}
    candidates: dict[Candidate, int] = {}

    def numbered(pairs: Iterable[tuple[int, Candidate]]) -> tuple[tuple[int, int], ...]:
        ordered = sorted(pairs, key=lambda pair: (pair[0], pair[1].key))
        return tuple((b, candidates.setdefault(c, len(candidates))) for b, c in ordered)

    rows = tuple(
        _Row(
            it.site,
            targets.setdefault(it.target, len(targets)),
            it.rows,
            it.queued,
            numbered(it.winners.items()),
            numbered((block.bucket, block.candidate) for block in it.blocked),
            it.withdrawals,
            tuple(sorted(it.inherited)),
        )
        for _, it in sorted(sites.items())
    )
    packed = to_data(_Packed(tuple(targets), tuple(candidates), rows))
    return json.dumps(packed, sort_keys=True, separators=(",", ":"))


def decode(text: str) -> Sites:
    """The inverse of `encode`. Raises `InputError` for any other text."""
    try:
        packed = from_data(_Packed, json.loads(text))
        table = [
            Served(
                row.site,
                packed.targets[row.target],
                row.rows,
                row.queued,
                {bucket: packed.candidates[at] for bucket, at in row.winners},
                frozenset(Blocked(bucket, packed.candidates[at]) for bucket, at in row.blocked),
                row.withdrawals,
                frozenset(row.inherited),
            )
            for row in packed.rows
        ]
    except (ValueError, IndexError, RecursionError) as error:
        raise InputError(f"it is no table of winners: {error}") from None
    return {served.name: served for served in table}


def digest(text: str) -> str:
    """A short name for an encoded table, by which ranks compare theirs."""
    return hashlib.sha256(text.encode()).hexdigest()[:24]
