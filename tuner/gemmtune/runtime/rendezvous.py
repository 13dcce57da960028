"""An all-gather over the job's store that ends in bounded time, with one outcome for all ranks.

Gathers are numbered. Ranks cannot count their own calls, since some may skip one, so a rank that
gives up on a gather leaves the next number in the store.
"""

import collections
import json
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from gemmtune.core.errors import GemmtuneError, InputError
from gemmtune.core.keys import content_key
from gemmtune.core.wire import from_data, to_data
from gemmtune.runtime.job_store import InDoubtError, JobStore, SharingError

ARRIVAL_WAIT_S = 10.0  # for ranks that may never call
SHORT_WAIT_S = 1.0  # the same once they have failed to, divided by the number of failures
QUIET_S = 1000.0  # with no failure, after which a full wait costs the job 1% at most
STEP_WAIT_S = 20.0  # for ranks that have called, and so are only working
VERDICT_WAIT_S = 60.0  # for a store that stalls in a vote, since other ranks may have switched

_FAILURES_KEPT = 16
_RANKS_NAMED = 8

T = TypeVar("T")


class AbsentError(GemmtuneError):
    """Some ranks did not come in time. The message says which."""


@dataclass(frozen=True)
class _Message:
    rank: int
    data: dict[str, Any]


@dataclass(frozen=True)
class _Outcome:
    """A gather's result, as the rank `by` found it: the distinct messages, or who was absent."""

    by: int
    messages: tuple[_Message, ...] = ()
    absent: tuple[int, ...] = ()


class Rendezvous:
    """The gathers of one group of ranks, in one attempt."""

    def __init__(self, store: JobStore, ranks: Sequence[int]) -> None:
        self.ranks, self.rank = ranks, store.member.rank
        self._store, self._prefix = store, f"group/{content_key(list(ranks))}"
        self._next, self._last_met = 0, -1
        self._failures = self._retries = 0  # since the last gather that all came to
        self._absent: tuple[int, ...] = ()
        self._failed_at_s = 0.0
        # This rank's keys: of the last gather that all came to, of failed ones since, and of
        # earlier ones, which nobody reads any more.
        self._current: list[str] = []
        self._failed: collections.deque[list[str]] = collections.deque()
        self._stale: list[str] = []

    def arrive(self, message: T) -> dict[int, T]:
        """Gather as the first step of a call, which some ranks may be skipping."""
        while self._stale:
            self._store.delete(self._stale.pop())
        self._next = max(self._next, self._store.counter(f"{self._prefix}/next"))
        return self._messages(type(message), *self._exchange(message, self._arrival_wait_s()))

    def gather(self, message: T) -> dict[int, T]:
        """The ranks' distinct messages, each under the lowest rank that sent it, in that order.

        If a rank does not come in time, this raises `AbsentError` on every rank that does. Others
        may act on this rank's message, so it outwaits a stalled store, or raises `InDoubtError`.
        """
        try:
            with self._store.patiently(VERDICT_WAIT_S):
                outcome, keys = self._exchange(message, STEP_WAIT_S)
        except SharingError as error:
            raise InDoubtError(str(error)) from None
        return self._messages(type(message), outcome, keys)

    def publish(self, name: str, value: T) -> T:
        """Set a value that goes with the last gather, unless it is set. Return what it is."""
        return self._store.decide(self._key(self._last_met, name), value, self._current)

    def receive(self, name: str, kind: type[T], extra_wait_s: float = 0.0) -> T | None:
        """The value that another rank publishes, or `None` if that takes too long."""
        return self._store.wait(self._key(self._last_met, name), kind, STEP_WAIT_S + extra_wait_s)

    def _exchange(self, message: object, wait_s: float) -> tuple[_Outcome, list[str]]:
        """Send the message. Return the gather's outcome, and the keys for this rank to delete."""
        number, self._next = self._next, self._next + 1
        arrivals, verdict = self._key(number, "arrivals"), self._key(number, "outcome")
        keys = [arrivals, f"{arrivals}/length"]
        if self._store.push(arrivals, _Message(self.rank, to_data(message))) == len(self.ranks):
            outcome = self._store.decide(verdict, self._count(arrivals), keys)
        elif (decided := self._store.wait(verdict, _Outcome, wait_s)) is None:
            self._store.raise_counter(f"{self._prefix}/next", number + 1)
            outcome = self._store.decide(verdict, self._count(arrivals), keys)
        else:
            outcome = decided
        return outcome, keys if outcome.by == self.rank else []

    def _messages(self, kind: type[T], outcome: _Outcome, mine: list[str]) -> dict[int, T]:
        """Note how the last gather went, and return its messages if all came."""
        if outcome.absent or not outcome.messages:
            self._note_failure(outcome.absent, mine)
            raise AbsentError(_named(outcome.absent))
        self._stale += [key for part in (self._current, *self._failed) for key in part]
        self._stale += [self._mark(self.rank)] if self._failures else []
        self._current, self._failed = mine, collections.deque()
        self._last_met, self._failures, self._retries = self._next - 1, 0, 0
        try:
            return {it.rank: from_data(kind, it.data) for it in outcome.messages}
        except InputError as error:
            raise SharingError(f"a rank's message is unusable: {error}") from None

    def _count(self, arrivals: str) -> _Outcome:
        """Read the arrivals so far as an outcome."""
        came = {it.rank: it for it in self._store.pushed(arrivals, _Message)}
        if absent := tuple(rank for rank in self.ranks if rank not in came):
            return _Outcome(self.rank, absent=absent)
        distinct: dict[str, _Message] = {}
        for rank in self.ranks:
            distinct.setdefault(json.dumps(came[rank].data, sort_keys=True), came[rank])
        return _Outcome(self.rank, tuple(distinct.values()))

    def _note_failure(self, absent: tuple[int, ...], keys: list[str]) -> None:
        self._failures, self._absent = self._failures + 1, absent
        self._failed_at_s = time.monotonic()
        self._failed.append(keys)
        if len(self._failed) > _FAILURES_KEPT:
            self._stale += self._failed.popleft()
        self._store.claim(self._mark(self.rank))

    def _arrival_wait_s(self) -> float:
        """How long to wait for the others: fully once, so `if rank == 0: refresh()` stalls once.

        If the absent ranks have since called too, and waited in vain, they were only late. Then
        the wait is a full one again, ever more rarely. It also grows back during a long pause.
        """
        if not self._failures:
            return ARRIVAL_WAIT_S
        if self._store.has_all([self._mark(rank) for rank in self._absent]):
            self._retries += 1
            if self._retries.bit_count() == 1 and self._retries.bit_length() % 2:  # 1, 4, 16, ...
                return ARRIVAL_WAIT_S
        regained_s = ARRIVAL_WAIT_S * (time.monotonic() - self._failed_at_s) / QUIET_S
        return min(max(SHORT_WAIT_S / self._failures, regained_s), ARRIVAL_WAIT_S)

    def _mark(self, rank: int) -> str:
        """The key that says that a rank has waited in vain since all last met."""
        return self._key(self._last_met, f"failed/{rank}")

    def _key(self, number: int, name: str) -> str:
        return f"{self._prefix}/{number}/{name}"


def _named(ranks: Sequence[int]) -> str:
    listed = ", ".join(map(str, ranks[:_RANKS_NAMED]))
    more = f" and {len(ranks) - _RANKS_NAMED} more" if len(ranks) > _RANKS_NAMED else ""
    return f"rank {listed}" if len(ranks) == 1 else f"ranks {listed}{more}"
