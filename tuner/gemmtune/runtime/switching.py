"""Moving to new winners: all ranks together or none, and never waiting for a compiler.

The ranks first settle on a plan, from whichever of them could ask. Each then compiles what it
needs in the background, and they vote, in this refresh and later ones, until all are ready. The
plan stays the same meanwhile, or a busy daemon could keep them from ever being ready.
"""

import concurrent.futures
import dataclasses
from dataclasses import dataclass, field
from typing import Any

import torch

from gemmtune.core import settings
from gemmtune.core.errors import first_line
from gemmtune.core.keys import content_key
from gemmtune.core.problem import Site
from gemmtune.core.results import Candidate
from gemmtune.core.target import Target
from gemmtune.core.wire import Query
from gemmtune.runtime import ahead, ranks
from gemmtune.runtime.client import Client
from gemmtune.runtime.menu import Menu, candidates_for, load_menu, valid_winners
from gemmtune.runtime.sampling import Meter

Winners = dict[int, Candidate]  # by bucket
Menus = dict[tuple[torch.device, str | None], Menu]  # by device and forced family
Choice = tuple[str, str]  # a record's name and a candidate's key


@dataclass(eq=False)
class Record:
    """One site on one target."""

    site: Site
    target: Target
    winners: Winners
    rows: int  # as first seen, or as expected
    reported: set[int] = field(default_factory=set)  # buckets whose miss the daemon is told of
    menus: Menus = field(default_factory=dict)
    meters: dict[int, Meter] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return name_of(self.site, self.target)


def name_of(site: Site, target: Target) -> str:
    return f"{site.key}/{target.key}"


@dataclass(frozen=True)
class Plan:
    """Winners by record. If they are not `fresh`, asking failed and they are the running ones."""

    winners: dict[str, Winners]
    stamp: int | None
    fresh: bool


@dataclass(frozen=True)
class _Offer:
    """A rank's plan, or the key of the one that it is compiling. With neither, it is fixed."""

    plan: Plan | None = None
    pending: str | None = None


@dataclass(frozen=True)
class _Vote:
    ready: bool
    changes: bool = False
    broken: tuple[Choice, ...] = ()


def is_fixed() -> bool:
    return settings.snapshot() is not None or torch.are_deterministic_algorithms_enabled()


class Switch:
    """`agreed` holds what the last switch settled, for sites that only other ranks had met too."""

    def __init__(self, records: dict[str, Record], client: Client) -> None:
        self._records, self._client = records, client
        self._broken: set[Choice] = set()
        self._loaded: dict[Record, tuple[Winners, Menus]] = {}
        self.agreed: dict[str, Winners] = {}
        self.pending: Plan | None = None

    def refresh(self, group: Any, wait: bool) -> bool:
        """Whether any rank's winners changed. A collective."""
        if is_fixed():
            offer = _Offer()
        elif self.pending is None or wait:
            offer = _Offer(self.propose())
        else:
            offer = _Offer(pending=content_key(self.pending))
        offers = ranks.gather(offer, group)
        if plans := [o.plan for o in offers if o.plan]:
            self.pending = _merged(plans) if len(plans) == len(offers) else None
        elif len(offers) > 1 or offer.pending is None:
            self.pending = None
        return self.advance(group, wait)

    def propose(self) -> Plan:
        """The latest winners, after one bounded wait. It changes nothing, so any thread may."""
        records = list(self._records.values())
        winners, stamps = {record.name: record.winners for record in records}, []
        for target in dict.fromkeys(record.target for record in records):
            members = [record for record in records if record.target == target]
            response = self._client.latest(target, [Query(r.site, r.rows) for r in members])
            if response is None:
                return Plan({r.name: r.winners for r in records}, self._client.stamp, fresh=False)
            stamps += [] if response.stamp is None else [response.stamp]
            for record, answer in zip(members, response.answers, strict=True):
                valid = valid_winners(record.site, target.device, answer.winners, self._client.warn)
                if valid or not answer.winners:
                    winners[record.name] = valid
        return Plan(winners, min(stamps, default=None), fresh=bool(records))

    def advance(self, group: Any = None, wait: bool = False) -> bool:
        """Vote on the pending plan, and carry it out if all are ready."""
        while self.pending is not None:
            plan = self._without_broken(self.pending)
            try:
                vote = self._stage(plan, wait)
            except Exception as error:  # the other ranks are waiting for a vote
                self._client.warn(f"cannot prepare new winners ({first_line(error)})")
                vote = _Vote(ready=False)
            votes = ranks.gather(vote, group)
            if broken := {choice for vote in votes for choice in vote.broken}:
                self._broken |= broken
                continue
            if not all(vote.ready for vote in votes):
                return False
            self._commit(plan)
            return any(vote.changes for vote in votes)
        return False

    def _without_broken(self, plan: Plan) -> Plan:
        """What does not load on one rank runs on none."""
        winners = {
            name: {b: c for b, c in held.items() if (name, c.key) not in self._broken}
            for name, held in plan.winners.items()
        }
        return dataclasses.replace(plan, winners=winners)

    def _stage(self, plan: Plan, wait: bool) -> _Vote:
        wanted = {
            r: plan.winners[name] for name, r in self._records.items() if name in plan.winners
        }
        changed = {record: held for record, held in wanted.items() if held != record.winners}
        jobs = [
            ((record.name, candidate.key), job)
            for record, held in changed.items()
            for candidate in _unloaded(record, held)
            for job in ahead.prepare(record.site, candidate, record.target.device)
            + ahead.import_loader(candidate.family)
        ]
        if wait:
            concurrent.futures.wait([job for _, job in jobs])
        failed = {choice: job.result() for choice, job in jobs if job.done() and job.result()}
        if failed := {choice: why for choice, why in failed.items() if choice not in self._broken}:
            self._client.warn(f"new winners do not compile ({next(iter(failed.values()))})")
            return _Vote(ready=False, broken=tuple(sorted(failed)))
        if not all(job.done() for _, job in jobs):
            return _Vote(ready=False)
        self._loaded = {
            record: (held, self._load(record, held)) for record, held in changed.items()
        }
        broken = {
            (record.name, candidate.key)
            for record, held in wanted.items()
            for menu in (self._loaded[record][1] if record in changed else record.menus).values()
            for candidate in held.values()
            if isinstance(menu.launches.get(candidate), Exception)
        }
        return _Vote(True, bool(changed), tuple(sorted(broken)))

    def _load(self, record: Record, winners: Winners) -> Menus:
        earlier_winners, menus = self._loaded.get(record, (None, {}))
        if earlier_winners == winners and menus.keys() == record.menus.keys():
            return menus
        return {
            (device, family): load_menu(
                record.site, device, family, winners, self._client.warn, old
            )
            for (device, family), old in record.menus.items()
        }

    def _commit(self, plan: Plan) -> None:
        for record, (winners, menus) in self._loaded.items():
            record.winners, record.menus = winners, menus
        self.agreed, self.pending, self._loaded = plan.winners, None, {}
        if plan.stamp is not None:
            self._client.stamp = plan.stamp


def _unloaded(record: Record, winners: Winners) -> set[Candidate]:
    """What these winners would load. A default is among it, where a winner was withdrawn."""
    site, model = record.site, record.target.device
    needed = set() if record.menus else set(candidates_for(site, model, None, winners))
    for (_, family), menu in record.menus.items():
        needed |= set(candidates_for(site, model, family, winners)) - menu.launches.keys()
    return needed


def _merged(plans: list[Plan]) -> Plan:
    """For each record, the word of the rank that knows best."""
    ranked = sorted(plans, key=lambda plan: (plan.fresh, -1 if plan.stamp is None else plan.stamp))
    winners = {name: held for plan in ranked for name, held in plan.winners.items()}
    return dataclasses.replace(ranked[-1], winners=winners)
