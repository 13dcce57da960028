"""torch's key-value store, as the ranks of one attempt of a job use it to agree.

Every agreement is one `compare_set`. The rank that has a result writes it, a rank that tires of
waiting writes a failure, and all act on whichever came first. So a late rank can cost a wait, but
cannot split the others.

The connection is the job's own, so no call here blocks on it: a wait polls. Values are JSON.
"""

import contextlib
import json
import queue
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

from gemmtune.core.errors import GemmtuneError, first_line
from gemmtune.core.wire import from_data, to_data
from gemmtune.runtime.distributed import Member
from gemmtune.runtime.heartbeat import Heartbeat

STORE_WAIT_S = 10.0  # for one call of the store
RETRY_S = 60.0  # after the store has raised an error, which torch prints a stack trace for
MAX_ATTEMPTS = 10_000
HEARTBEAT_WAIT_S = 10.0  # before an attempt is taken for dead
HEARTS = 8  # the most ranks that beat, so that one may stall or end
PIECE = 1 << 20  # characters: a TCPStore closes the connection at a value of 8 MiB
POLL_S_A_RANK = 5e-5  # so that waiting ranks make at most 20,000 calls a second in all
LONGEST_POLL_S = 0.05

_ABSENT = "?"

T = TypeVar("T")


class SharingError(GemmtuneError):
    """The store is slow or gone, or holds something that no rank should have written."""


class InDoubtError(SharingError):
    """The store failed between this rank's vote and the verdict, which others may have read."""


class JobStore:
    """One rank's view of its attempt's keys. Any method may raise `SharingError`."""

    def __init__(self, member: Member) -> None:
        self.member = member
        self.attempt: int | None = None
        self._identity = secrets.token_hex(8)
        self._stuck: Future[Any] | None = None
        self._broken: tuple[float, str] = 0.0, ""  # until when, and why
        self._patience = threading.local()
        self._stop_beating: Callable[[], object] = lambda: None
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(
            target=_serve, args=(self._calls,), name="gemmtune-store", daemon=True
        ).start()
        weakref.finalize(self, self._calls.put, None)

    def join(self) -> int:
        """Find the current attempt, whose keys the other methods use, and return its number.

        Under torchrun the store outlives a restart, and no count of restarts is common to the
        nodes. So ranks sign in. One that finds another process in its place, or no sign of life
        from those that came first, ends that attempt and goes on to the next. Any rank that is
        still in an attempt that has been ended follows.
        """
        if self.attempt is not None and not self._is_over(self.attempt):
            return self.attempt
        first = 0 if self.attempt is None else self.attempt + 1
        for attempt in range(first, first + MAX_ATTEMPTS):
            if self._is_over(attempt):
                continue
            if self.claim(f"rank/{self.member.rank}", attempt):
                if not self.member.store_survives or self._enter_if_alive(attempt):
                    self.attempt = attempt
                    return attempt
            elif self.attempt is not None:
                raise SharingError("another process has this one's rank")
            if self._first(self._key("over", attempt), "true") != "true":
                break
        raise SharingError("it does not keep what is written to it")

    def close(self) -> None:
        """Stop this rank's heartbeat."""
        self._stop_beating()

    @contextlib.contextmanager
    def patiently(self, wait_s: float) -> Iterator[None]:
        """A context in which this thread's calls outwait a stalled store, until `wait_s` is up."""
        self._patience.until_s = time.monotonic() + wait_s
        try:
            yield
        finally:
            del self._patience.until_s

    def claim(self, key: str, attempt: int | None = None) -> bool:
        """Whether this rank is the first to ask for the key."""
        return self._first(self._key(key, attempt), self._identity) == self._identity

    def decide(self, key: str, value: T, written: list[str] | None = None) -> T:
        """Give the key this value unless it has one, and return the one that it has.

        The keys that this takes are added to `written`, for `delete`.
        """
        text = head = json.dumps(to_data(value), separators=(",", ":"))
        keys = [key]
        if len(text) > PIECE:
            starts = range(0, len(text), PIECE)
            keys += [f"{key}/{self.member.rank}.{number}" for number in range(len(starts))]
            for piece, start in zip(keys[1:], starts, strict=True):
                self._call("set", self._key(piece), text[start : start + PIECE])
            head = json.dumps([self.member.rank, len(starts)])
        decided = self._first(self._key(key), head)
        if written is not None:
            written += keys
        return value if decided == head else self._parse(key, decided, type(value))

    def wait(self, key: str, kind: type[T], wait_s: float) -> T | None:
        """The value that `decide` gave the key, or `None` if it has none after `wait_s`."""
        head = self._poll(lambda: self._peek(self._key(key)), wait_s)
        return None if head is None else self._parse(key, head, kind)

    def push(self, key: str, value: object) -> int:
        """Add a small value to the key's list, and return the list's length."""
        self._call("append", self._key(key), json.dumps(to_data(value)) + "\n")
        return self._call("add", self._key(f"{key}/length"), 1)

    def pushed(self, key: str, kind: type[T]) -> list[T]:
        """The values that have been pushed to the key."""
        return [_read(kind, line) for line in (self._peek(self._key(key)) or "").splitlines()]

    def counter(self, key: str) -> int:
        """The number that `raise_counter` has left, or 0."""
        return _number(self._peek(self._key(key)))

    def raise_counter(self, key: str, number: int) -> None:
        """Set the counter to `number`, unless it is as high or another rank sets it meanwhile."""
        if _number(text := self._peek(self._key(key))) < number:
            self._call("compare_set", self._key(key), text or "", str(number))

    def tally(self, key: str) -> None:
        """Count this rank under the key."""
        self._call("append", self._key(key), "1")

    def tallied(self, key: str) -> int:
        """How many ranks `tally` has counted."""
        return min(len(self._peek(self._key(key)) or ""), self.member.size)

    def has_all(self, keys: list[str]) -> bool:
        return self._call("check", [self._key(key) for key in keys])

    def delete(self, key: str) -> None:
        self._call("delete_key", self._key(key))

    def _enter_if_alive(self, attempt: int) -> bool:
        """Begin the attempt, or wait for a beat from one of its ranks. Say whether that came.

        The first to enter beat until all have. From then on, any successor finds its place taken.
        A rank that ends cleanly says so, and is not waited for.
        """
        over, beat, entered = (self._key(key, attempt) for key in ("over", "beat", "entered"))
        hearts, left = self._key("hearts", attempt), self._key("left", attempt)
        if not self.claim("founder", attempt):
            last = self._peek(beat)

            def is_alive() -> bool | None:
                beating = set(self._peek(hearts) or "")
                if self._is_over(attempt) or (beating and beating <= set(self._peek(left) or "")):
                    return False
                return self._peek(beat) != last or None

            if not self._poll(is_alive, HEARTBEAT_WAIT_S):
                return False
        heart = str(self.member.rank % HEARTS)  # one digit
        if has_heart := self.claim(f"heart/{heart}", attempt):
            self._call("append", hearts, heart)
        self._call("append", entered, "1")
        if has_heart:
            size = self.member.size

            def write_beat(store: Any) -> bool:
                store.set(beat, secrets.token_hex(8))
                count = len(store.compare_set(entered, _ABSENT, _ABSENT))
                return count < size and not store.check([over])

            heartbeat = Heartbeat(self.member.store, write_beat, lambda s: s.append(left, heart))
            self._stop_beating = weakref.finalize(self, heartbeat.stop)
        return True

    def _poll(self, read: Callable[[], T | None], wait_s: float) -> T | None:
        """Call `read` until it gives something other than `None`, for up to `wait_s`."""
        start_s = asked_s = time.monotonic()
        least_s = POLL_S_A_RANK * self.member.size
        while (value := read()) is None:
            now_s = time.monotonic()
            if (waited_s := now_s - start_s) >= wait_s:
                return None
            # The longer the wait, or the slower the store, the rarer the polls.
            pause_s = min(max(waited_s / 8, now_s - asked_s), max(LONGEST_POLL_S, 20 * least_s))
            time.sleep(min(max(least_s, pause_s), wait_s - waited_s))
            asked_s = time.monotonic()
        return value

    def _is_over(self, attempt: int) -> bool:
        return _read(bool, self._peek(self._key("over", attempt)) or "false")

    def _key(self, key: str, attempt: int | None = None) -> str:
        return f"gemmtune/{self.member.size}/{self.attempt if attempt is None else attempt}/{key}"

    def _parse(self, key: str, head: str, kind: type[T]) -> T:
        """Read a value. A long one's `head` is `[rank, pieces]`: its writer and its parts."""
        if not head.startswith("["):
            return _read(kind, head)
        writer, count = _read(tuple[int, int], head)
        pieces = []
        for number in range(count):
            if (piece := self._peek(self._key(f"{key}/{writer}.{number}"))) is None:
                raise SharingError("a part of a value is missing")
            pieces.append(piece)
        return _read(kind, "".join(pieces))

    def _first(self, key: str, value: str) -> str:
        return _text(self._call("compare_set", key, "", value))

    def _peek(self, key: str) -> str | None:
        """The key's value or `None`, at once. The store's `get` would wait for a missing key."""
        text = _text(self._call("compare_set", key, _ABSENT, _ABSENT))
        return None if text == _ABSENT else text

    def _call(self, method: str, *arguments: object) -> Any:
        """Call the store in another thread, since its own timeout is the job's: many minutes."""
        if time.monotonic() < self._broken[0]:
            raise SharingError(self._broken[1])
        patience_s = getattr(self._patience, "until_s", 0.0) - time.monotonic()
        wait_s = max(STORE_WAIT_S, patience_s)
        if patience_s > 0 or self._stuck is None or self._stuck.done():
            outcome: Future[Any] = Future()
            self._calls.put((outcome, self.member.store, method, arguments))
            try:
                return outcome.result(wait_s)
            except TimeoutError:
                outcome.cancel()
                self._stuck = outcome
            except SharingError as error:
                self._broken = time.monotonic() + RETRY_S, str(error)
                raise
        raise SharingError(f"no answer within {wait_s:.0f} s")


def _serve(calls: queue.SimpleQueue[Any]) -> None:
    while call := calls.get():
        _run(*call)


def _run(outcome: Future[Any], store: Callable[[], Any], method: str, arguments: Any) -> None:
    if outcome.set_running_or_notify_cancel():
        try:
            outcome.set_result(getattr(store(), method)(*arguments))
        except Exception as error:
            outcome.set_exception(SharingError(first_line(error, 120)))


def _text(value: object) -> str:
    if not isinstance(value, bytes):
        raise SharingError(f"it answers with a {type(value).__name__}")
    return value.decode(errors="replace")


def _number(text: str | None) -> int:
    with contextlib.suppress(ValueError):
        return int((text or "")[:18])
    return 0


def _read(kind: type[T], text: str) -> T:
    try:
        return from_data(kind, json.loads(text))
    except (ValueError, RecursionError) as error:
        raise SharingError(f"it holds an unusable value: {first_line(error, 120)}") from None
