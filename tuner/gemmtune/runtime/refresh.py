"""Moving to new winners: all ranks of a group together, or none.

A refresh has three steps, each with a deadline. The ranks arrive, and say what they hold. One of
them asks for all their sites, and publishes an update. If that differs from what any holds, each
compiles and loads its part, and they vote until all are ready.

An update that is still compiling is pending. The next refresh asks again, and drops from it what
is no longer served, but adds nothing: a busy daemon could keep the ranks from ever being ready.
"""

import logging
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from gemmtune.core.errors import InputError, first_line
from gemmtune.core.target import Target
from gemmtune.core.wire import Answer, LookupRequest, LookupResponse, Query
from gemmtune.runtime import served
from gemmtune.runtime.client import Client, Failure, longest_wait_s
from gemmtune.runtime.job_store import JobStore, SharingError
from gemmtune.runtime.lookups import Lookups, Outcome
from gemmtune.runtime.rendezvous import AbsentError, Rendezvous
from gemmtune.runtime.selection import valid_winners
from gemmtune.runtime.served import Choice, Served, Sites
from gemmtune.runtime.staging import SiteState, Stage, Vote

COMPILE_WAIT_S = 600.0  # for all of an update's kernels; then it stays pending
MAX_BROKEN = 64  # in one message; the rest go in the next

_log = logging.getLogger("gemmtune")


@dataclass(frozen=True)
class WinnerUpdate:
    """The winners and blocks to switch to, and how the request for them went.

    Unless it `is_whole`, it puts off some new winners until a later refresh.
    """

    sites: Sites
    outcome: Outcome
    ended_logs: int
    is_whole: bool = True

    @property
    def current(self) -> int | None:
        """The daemon's stamp that this update is complete for, or -1 if it is not whole."""
        return self.outcome.latest if self.is_whole else -1


@dataclass(frozen=True)
class _Offer:
    """What a rank says as it arrives at a refresh. Equal offers are sent once."""

    digest: str
    sites: int
    stamp: int | None
    ended_logs: int
    failed_rank: int
    is_answered: bool
    is_deterministic: bool
    wait: bool
    broken: tuple[Choice, ...]


@dataclass(frozen=True)
class _Table:
    """A rank's winners and blocks, sent to the asking rank when the ranks' differ."""

    sites: str  # as `served.encode` gives them


@dataclass(frozen=True)
class _Published:
    """An update in the store. It has no `sites` if all hold them, and no `digest` if it failed."""

    outcome: Outcome
    digest: str | None = None
    sites: str | None = None


class Switch:
    """Moves this process's sites to new winners. `pending` is an update that is still compiling."""

    def __init__(self, states: Mapping[str, SiteState], client: Client, lookups: Lookups) -> None:
        self._states, self._client, self._lookups = states, client, lookups
        self.stage = Stage(states, client.warn)
        self._groups: dict[tuple[JobStore, int | None, Sequence[int]], Rendezvous] = {}
        self._told: dict[Rendezvous, set[Choice]] = {}  # what all of a group avoid already
        self._current: int | None = None
        self._has_switched = False
        self.pending: WinnerUpdate | None = None

    def refresh(self, ranks: Sequence[int] | None, wait: bool, blocks_only: bool = False) -> bool:
        """Switch with these ranks, or with all, and say whether what any of them runs changed.

        `blocks_only` is for a rank that has no way to agree with its peers.
        """
        if self._client.is_pinned:
            return False
        self.stage.note_passed_over()
        try:
            if (group := self._group(ranks)) is None:
                return self._carry_out(self.propose(wait, wait, blocks_only), None, wait)
            return self._refresh_together(group, wait)
        except SharingError as error:
            self._lookups.warn_of_store(error)
        except AbsentError as error:
            self._client.warn_once(
                "absent",
                f"refresh() switched nothing, because {error} did not call it in time, or stalled "
                "in it: call it on every rank of its group, at the same step",
            )
        return False

    def propose(
        self, wait: bool = False, patient: bool = False, blocks_only: bool = False
    ) -> WinnerUpdate:
        """The update for a process with no peers, after one bounded wait. Any thread may ask."""
        lookups, fixed = self._lookups, blocks_only or torch.are_deterministic_algorithms_enabled()
        before = Outcome(stamp=self._client.stamp)
        return self._ask_for_update(
            dict(lookups.sites), before, lookups.ended_logs, fixed, wait, patient
        )

    def is_behind(self, stamp: int) -> bool:
        """Whether a daemon with this stamp may have news."""
        if self.pending is not None:
            return stamp != self.pending.current
        known = self._client.stamp if self._current is None else self._current
        return stamp != known or self._lookups.failed

    def advance(self) -> bool:
        """Carry out the pending update if it is ready, for a process that switches by itself."""
        before = {r: (r.winners, r.blocked, r.loaded) for r in self._states.values()}
        if self.pending is None or not self._carry_out(self.pending, None, wait=False):
            return False
        changed = [r for r, held in before.items() if held != (r.winners, r.blocked, r.loaded)]
        blocks = any(state.blocked != before[state][1] for state in changed)
        _log.log(
            logging.WARNING if blocks or not self._has_switched else logging.INFO,
            "gemmtune: this process switched kernels by itself at %s%s, %s, so results may differ "
            "in their last bits; call gemmtune.refresh() to choose when that happens",
            changed[0].site.describe(),
            f" and {len(changed) - 1} more sites" if len(changed) > 1 else "",
            "after a block" if blocks else "to the latest winners",
        )
        self._has_switched = True
        return True

    def discard(self) -> None:
        """Forget the pending update. After a fork, its compilers are the parent's."""
        self.pending = None
        self.stage.discard()

    def _group(self, ranks: Sequence[int] | None) -> Rendezvous | None:
        """The rendezvous of these ranks in the current attempt, or `None` if this rank is alone."""
        if (store := self._lookups.join()) is None:
            return None
        everyone = range(store.member.size)
        ranks = everyone if ranks is None or len(ranks) == len(everyone) else ranks
        if len(ranks) == 1:
            return None
        key = store, store.attempt, ranks
        if key not in self._groups:
            self._groups = {k: group for k, group in self._groups.items() if k[:2] == key[:2]}
            self._told = {group: self._told[group] for group in self._groups.values()}
            self._groups[key] = Rendezvous(store, ranks)
        return self._groups[key]

    def _refresh_together(self, group: Rendezvous, wait: bool) -> bool:
        """Meet the group's other ranks, agree on an update, and carry it out."""
        lookups, told = self._lookups, self._told.setdefault(group, set())
        offers = group.arrive(self._offer(wait, told))
        broken = {choice for offer in offers.values() for choice in offer.broken}
        self.stage.broken |= broken
        wait = any(offer.wait for offer in offers.values())
        published = self._exchange_update(group, offers, wait)
        lookups.note(published.outcome)
        if published.digest is None:
            raise AbsentError(f"rank {published.outcome.asker}")
        is_held = published.digest == lookups.digest
        sites = lookups.sites if is_held else _decoded(published.sites)
        update = WinnerUpdate(sites, published.outcome, max(o.ended_logs for o in offers.values()))
        if not broken and all(offer.digest == published.digest for offer in offers.values()):
            self.stage.discard()
            self._commit(update)
            return False
        return self._carry_out(update, group, wait, broken)

    def _offer(self, wait: bool, told: set[Choice]) -> _Offer:
        """This rank's offer, less the broken kernels that the group has been `told` of."""
        lookups, client = self._lookups, self._client
        return _Offer(
            lookups.digest,
            len(lookups.sites),
            client.stamp,
            lookups.ended_logs,
            lookups.failed_rank,
            client.is_answered,
            torch.are_deterministic_algorithms_enabled(),
            bool(wait),
            tuple(sorted(self.stage.broken - told))[:MAX_BROKEN],
        )

    def _exchange_update(
        self, group: Rendezvous, offers: dict[int, _Offer], wait: bool
    ) -> _Published:
        """Get the group's update from the asking rank, or be that rank and publish it."""
        asker, holders = _asker(offers, group.ranks), dict[str, int]()
        for rank, offer in offers.items():
            holders.setdefault(offer.digest, rank)
        void = _Published(Outcome(asker))
        if group.rank != asker:
            if len(holders) > 1 and group.rank in holders.values():
                group.publish(f"table/{group.rank}", _Table(served.encode(self._lookups.sites)))
            wait_s = longest_wait_s(sum(offers[rank].sites for rank in holders.values()), wait)
            return group.receive("update", _Published, wait_s) or group.publish("update", void)
        tables = []
        for digest, rank in holders.items():
            if digest == self._lookups.digest:
                tables.append(self._lookups.sites)
            elif table := group.receive(f"table/{rank}", _Table):
                tables.append(_decoded(table.sites))
            else:
                return group.publish("update", _Published(Outcome(rank)))
        newest = max(offers.values(), key=lambda it: -1 if it.stamp is None else it.stamp)
        before = Outcome(asker, stamp=newest.stamp)
        fixed = any(offer.is_deterministic for offer in offers.values())
        update = self._ask_for_update(served.merge(tables), before, 0, fixed, wait, patient=wait)
        if len(holders) == 1 and all(it is tables[0][name] for name, it in update.sites.items()):
            return group.publish("update", _Published(update.outcome, self._lookups.digest))
        text = served.encode(update.sites)
        return group.publish("update", _Published(update.outcome, served.digest(text), text))

    def _ask_for_update(
        self,
        running: Sites,
        before: Outcome,
        ended_logs: int,
        fixed: bool,
        wait: bool,
        patient: bool,
    ) -> WinnerUpdate:
        """Ask what has changed since the moment `before`. If `fixed`, take only the blocks."""
        by_target: dict[Target, list[Served]] = {}
        for held in running.values():
            by_target.setdefault(held.target, []).append(held)
        sites: Sites = {}
        stamp = None
        failures: list[Failure | None] = []
        for target, members in by_target.items():
            queries = tuple(Query(held.site, held.rows) for held in members)
            response = self._client.ask(LookupRequest(target, queries, False, stamp), 0.0, patient)
            if not isinstance(response, LookupResponse):
                failures.append(response)  # the other targets are still asked for, or probed
                continue
            stamp = response.stamp
            for held, answer in zip(members, response.answers, strict=True):
                if fixed or self._is_unusable(held, answer):
                    sites[held.name] = held.blocking(answer.blocked)
                else:
                    sites[held.name] = held.answered(answer, response.withdrawals)
        if failures:
            late = self._client.late_blocks
            sites = {name: it.blocking(late(it.target, it.site)) for name, it in running.items()}
            outcome = replace(before, failure=failures[0])
            return WinnerUpdate(
                served.without(sites, tuple(self.stage.broken)), outcome, ended_logs
            )
        sites = latest = served.without(sites, tuple(self.stage.broken))
        if not wait and (pending := self.pending) is not None:
            sites = {
                name: held.limited_to(running[name], pending.sites.get(name, running[name]))
                for name, held in latest.items()
            }
        outcome = replace(before, answered=bool(running), latest=stamp)
        if running and not (fixed and before.stamp is not None):
            outcome = replace(outcome, stamp=stamp)
        return WinnerUpdate(sites, outcome, ended_logs, sites == latest)

    def _is_unusable(self, held: Served, answer: Answer) -> bool:
        """Whether the answer has new winners, of which none may run. It then takes none away."""
        if held.name not in self._states or not answer.winners:
            return False
        if {entry.bucket: entry.candidate for entry in answer.winners} == held.winners:
            return False
        return not valid_winners(held.site, held.target.device, answer.winners, self._client.warn)

    def _carry_out(
        self,
        update: WinnerUpdate,
        group: Rendezvous | None,
        wait: bool,
        offered: Collection[Choice] = (),
    ) -> bool:
        """Vote until all are ready, and switch. Compilers are waited for only to leave a block."""
        until_s = time.monotonic() + COMPILE_WAIT_S
        while True:
            if update.outcome.answered:
                self.pending = update
            vote = self._vote(update, wait, until_s)
            votes = list(group.gather(vote).values()) if group else [vote]
            progress = {vote.state for vote in votes}
            wait = wait or any(vote.is_blocked for vote in votes)
            if "failed" in progress:
                return False
            if broken := {choice for vote in votes for choice in vote.broken}:
                self.stage.broken |= broken  # what does not load on one rank runs on none
                update = replace(update, sites=served.without(update.sites, broken))
            elif progress == {"ready"}:
                self.stage.commit()
                self._commit(update)
                if group is not None:
                    self._told[group].update(offered)
                if vote.is_blocked and torch.cuda.is_initialized():
                    _log.warning(
                        "gemmtune: a blocked kernel has been replaced, but a CUDA graph that "
                        "captured it replays it until the graph is captured again"
                    )
                return any(vote.changes for vote in votes)
            elif "compiling" in progress and "working" not in progress and not wait:
                return False

    def _vote(self, update: WinnerUpdate, wait: bool, until_s: float) -> Vote:
        """Prepare the update for a while, and vote. A failure is a vote too, since others wait."""
        try:
            if time.monotonic() > until_s:
                raise TimeoutError(f"they are not ready after {COMPILE_WAIT_S:.0f} s")
            vote = self.stage.prepare(update.sites, wait)
        except Exception as error:  # the other ranks are waiting for a vote
            self._client.warn_once(
                "prepare", f"cannot prepare new winners ({first_line(error)}); nothing switches"
            )
            return Vote("failed")
        return replace(vote, broken=vote.broken[:MAX_BROKEN])

    def _commit(self, update: WinnerUpdate) -> None:
        """Make the update what the job holds, and warn if the database has lost winners."""
        self._lookups.switch(update.sites, update.outcome, update.ended_logs)
        if update.outcome.answered:
            self.pending, self._current = None, update.current
        if any(held.inherited for held in update.sites.values()):
            self._client.warn_once(
                "database",
                "the database that this job's winners came from was lost, replaced or restored; "
                "the job keeps them until the present one replaces, blocks or rolls them back",
            )


def _asker(offers: Mapping[int, _Offer], ranks: Sequence[int]) -> int:
    """The rank to ask the daemon: one that was last answered, or else the next one to try."""
    for rank, offer in offers.items():
        if offer.is_answered:
            return rank
    failed = max(offer.failed_rank for offer in offers.values())
    return next((rank for rank in ranks if rank > failed), ranks[0])


def _decoded(text: str | None) -> Sites:
    try:
        return served.decode(text or "")
    except InputError as error:
        raise SharingError(f"a rank's winners are unusable: {first_line(error, 120)}") from None
