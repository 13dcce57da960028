"""The first lookup of each site, which one rank makes for the whole job.

Ranks share a log in the job's store. A rank that meets new sites reads on until it has them. At the
log's end it writes the next entry itself, or waits for the rank that is writing it. So any rank may
be first, and all hold the same answer for a site, in whatever order they meet it. An entry that
says that asking failed ends the log: later sites run defaults, until a refresh begins another log.
"""

import collections
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated

from pydantic import Field

from gemmtune.core import settings
from gemmtune.core.errors import InputError
from gemmtune.core.keys import content_key
from gemmtune.core.problem import Site
from gemmtune.core.target import Target
from gemmtune.core.wire import MAX_STAMP, LookupRequest, LookupResponse, Query
from gemmtune.runtime import distributed, served
from gemmtune.runtime.client import Client, Failure, longest_wait_s
from gemmtune.runtime.job_store import InDoubtError, JobStore, SharingError
from gemmtune.runtime.served import Served, Sites, name_of

ASKER_WAIT_S = 10.0  # for the asking rank's own work, on top of its wait for the daemon
UNSHARED_WAIT_S = 2.0  # for the daemon, with no store: an answer that is late would split the ranks

Wanted = Sequence[tuple[Site, int | None]]  # each with its row count, if that is known


@dataclass(frozen=True)
class Outcome:
    """How a rank's request for the job went. If neither answered nor failed, it made none.

    New sites are looked up as of `stamp`. After a refresh, `latest` is the daemon's own stamp,
    which is later in deterministic mode.
    """

    asker: int = 0
    answered: bool = False
    failure: Failure | None = None
    stamp: Annotated[int, Field(ge=0, le=MAX_STAMP)] | None = None
    latest: int | None = None


@dataclass(frozen=True)
class _Entry:
    """One entry of the job's log: a request's outcome, and the sites that it was for."""

    outcome: Outcome
    sites: str  # as `served.encode` gives them


class Lookups:
    """What the job has been told, as far as this rank has read.

    `sites` also holds those that only other ranks have met. `failed` says that nothing is asked
    until a refresh, and `failed_rank` is the last rank that asked and got no answer.
    """

    def __init__(self, client: Client, member: Callable[[], distributed.Member | None]) -> None:
        self.sites: Sites = {}
        self.failed, self.failed_rank = False, -1
        self.store: JobStore | None = None
        self._client, self._member = client, member
        self._attempt: int | None = None
        self._log, self._ended_logs, self._is_log_unusable = "start", 0, False
        self._positions: collections.Counter[str] = collections.Counter()
        self._digest: str | None = None
        self._met: set[str] = set()  # the sites that this rank runs
        self._carried: set[str] = set()  # those of them that it was told of in another attempt
        self._former: Sites = {}  # what it was told before it had this process group

    @property
    def ended_logs(self) -> int:
        """How many logs have ended early, this one included, so that the next has a new name."""
        return self._ended_logs + (self.failed or self._is_log_unusable)

    @property
    def digest(self) -> str:
        """A digest of `sites`, which is equal on two ranks exactly when those are."""
        if self._digest is None:
            self._digest = served.digest(served.encode(self.sites))
        return self._digest

    def join(self) -> JobStore | None:
        """The store of the job's current attempt, or `None` for a process that has no peers."""
        if (member := self._member()) is None:
            self.store = None
            if distributed.lacks_store() and not self._client.is_pinned:
                self._client.warn_once(
                    "mpi",
                    "the mpi backend gives the ranks no store to agree through, so each looks its "
                    "winners up by itself, and refresh() only leaves blocked kernels; make the "
                    "default process group with gloo or nccl, or set GEMMTUNE_SNAPSHOT",
                )
            return None
        if self.store is None or self.store.member is not member:
            self.store, self._attempt = JobStore(member), None
        if (attempt := self.store.join()) != self._attempt:
            if self._attempt is not None:
                self.sites = {name: it for name, it in self.sites.items() if name in self._met}
                self._carried, self._digest = set(self.sites), None
            self._attempt, self._client.stamp = attempt, None
            self._log, self._ended_logs, self._is_log_unusable = "start", 0, False
            self.failed, self.failed_rank = False, -1
            self._positions.clear()
        return self.store

    def leave(self) -> None:
        """Stop using the store, whose process group has ended."""
        if (store := self.store) is not None:
            self.store = None
            store.close()

    def forget(self) -> None:
        """Look every site up again. Blocks are kept, and winners that nothing has withdrawn."""
        self._former |= self.sites
        self.sites, self._met, self._carried, self._digest = {}, set(), set(), None

    def look_up(self, wanted: Wanted, target: Target) -> None:
        """Put these in `sites`. A request queues its misses if all its row counts are known."""
        if not (names := {name_of(site, target) for site, _ in wanted} - self._met):
            return
        wait_s = 0.0 if distributed.is_alone() and not distributed.serves() else UNSHARED_WAIT_S
        try:
            if (store := self.join()) is not None:
                while not self.failed and (missing := self._missing(wanted, target)):
                    self._read_entry(store, missing, target)
        except SharingError as error:
            self.warn_of_store(error)
            self._is_log_unusable, wait_s = True, UNSHARED_WAIT_S
        if not self.failed and (missing := self._missing(wanted, target)):
            self._add(*self._ask(missing, target, 0, wait_s))
        if unasked := tuple(Query(site, rows or 1) for site, rows in self._missing(wanted, target)):
            self._client.probe_too(LookupRequest(target, unasked))
            self.sites |= {name_of(q.site, target): self._untuned(q, target) for q in unasked}
            self._digest = None
        self._met |= names

    def note(self, outcome: Outcome) -> None:
        """Learn how the job's last request went."""
        if outcome.answered or outcome.failure:
            self._client.note(outcome.failure)
        if not outcome.answered:
            self.failed_rank = outcome.asker

    def switch(self, sites: Sites, outcome: Outcome, ended_logs: int) -> None:
        """Take what a refresh agreed on. New sites are then looked up as of its moment."""
        if any(self.sites.get(name) is not held for name, held in sites.items()):
            self.sites, self._digest = self.sites | sites, None
        self._carried.clear()
        self._client.stamp = outcome.stamp
        self.failed, self._is_log_unusable = outcome.failure is not None, False
        self._log, self._ended_logs = f"{outcome.stamp}.{outcome.latest}.{ended_logs}", ended_logs
        self._positions = collections.Counter({self._log: self._positions[self._log]})

    def joined(self) -> JobStore | None:
        """The store that `join` last gave, if still this process's. Any thread may call this."""
        store = self.store
        is_live = store and store.attempt is not None and store.member is self._member()
        return store if is_live else None

    def warn_of_store(self, error: SharingError) -> None:
        """Warn once that the store failed, and say what that means for the ranks."""
        if isinstance(error, InDoubtError):
            self._client.warn_once(
                "doubt",
                f"torch.distributed's store failed during a vote of refresh() ({error}); this rank "
                "keeps its kernels, but others may have switched, so ranks may differ until the "
                "next refresh() that the store answers",
            )
            return
        self._client.warn_once(
            "store",
            f"the ranks cannot agree through torch.distributed's store ({error}); meanwhile this "
            "rank looks up new sites by itself, and refresh() switches nothing",
        )

    def _missing(self, wanted: Wanted, target: Target) -> Wanted:
        return list(
            {s.key: (s, r) for s, r in wanted if name_of(s, target) not in self.sites}.values()
        )

    def _read_entry(self, store: JobStore, missing: Wanted, target: Target) -> None:
        """Take the log's next entry, which this rank writes if no other has begun to."""
        pin = settings.snapshot()
        log = self._log if pin is None else f"pinned.{content_key(pin)}"
        key, rank = f"log/{log}/{self._positions[log]}", store.member.rank
        entry: _Entry | None
        if store.claim(f"{key}/asker"):
            outcome, sites = self._ask(missing, target, rank)
            if outcome.failure and outcome.failure.reason is None:
                outcome = replace(outcome, failure=Failure(f"rank {rank} gets no winners in time"))
            entry = store.decide(key, _Entry(outcome, served.encode(sites)))
        else:
            wait_s = ASKER_WAIT_S + longest_wait_s(len(missing))
            if (entry := store.wait(key, _Entry, wait_s)) is None:
                failure = Failure(f"the rank that asks for winners was silent for {wait_s:.0f} s")
                entry = store.decide(key, _Entry(Outcome(-1, False, failure), served.encode({})))
        try:
            self._add(entry.outcome, served.decode(entry.sites))
        except InputError as error:
            raise SharingError(f"it holds an unusable answer: {str(error)[:120]}") from None
        self._positions[log] += 1

    def _ask(
        self, missing: Wanted, target: Target, rank: int, least_wait_s: float = 0.0
    ) -> tuple[Outcome, Sites]:
        """Ask for the sites' winners. With no answer, they run defaults."""
        queue = all(rows is not None for _, rows in missing)
        queries = tuple(Query(site, rows or 1) for site, rows in missing)
        request = LookupRequest(target, queries, queue, self._client.stamp)
        response = self._client.ask(request, least_wait_s)
        if not isinstance(response, LookupResponse):
            untuned = [self._untuned(query, target) for query in queries]
            return Outcome(rank, False, response), {it.name: it for it in untuned}
        queued = queue and not self._client.is_pinned
        found = [
            self._as_before(query, target, queued).answered(answer, response.withdrawals)
            for query, answer in zip(queries, response.answers, strict=True)
        ]
        outcome = Outcome(rank, True, None, response.stamp)
        return outcome, {it.name: it for it in found}

    def _as_before(self, query: Query, target: Target, queued: bool = False) -> Served:
        """What this rank knew of the site before it had this process group, if anything."""
        new = Served(query.site, target, query.rows, queued)
        return replace(self._former.get(new.name, new), rows=query.rows, queued=queued)

    def _untuned(self, query: Query, target: Target) -> Served:
        return self._as_before(query, target).keeping(lambda *_: False)

    def _add(self, outcome: Outcome, sites: Sites) -> None:
        """Take an entry's sites, keeping those that this rank already holds."""
        self.note(outcome)
        self.failed |= outcome.failure is not None
        if self._client.stamp is None:
            self._client.stamp = outcome.stamp
        for name, held in sites.items():
            known = self._former.get(name, held).blocked
            mine = self.sites.setdefault(name, held.blocking(known))
            if not known <= held.blocked:
                self._client.warn_once(
                    "unshared block",
                    f"only some ranks know of a block at {held.site.describe()}, from before the "
                    "process group was made, so ranks may run different kernels until a refresh()",
                )
            elif name in self._carried and not mine.runs_like(held):
                self._client.warn_once(
                    "restart",
                    f"this rank looked up {held.site.describe()} before it could tell that the job "
                    "had restarted, and may run other kernels than the rest until a refresh()",
                )
        self._digest = None
