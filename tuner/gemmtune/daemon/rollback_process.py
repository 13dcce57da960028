"""Rolling a large database back in a process of its own.

In a thread of the daemon, the work would share the interpreter with lookups, and slow them down.
Before it commits, the process sends the daemon what the changed sites will serve, and waits for a
line in return. So the first lookup that sees the rollback finds its winners in memory.

Each line of its output is JSON: a plan, any number of sites, `{"ready": true}`, and the result. An
error may take the place of any. A site's line goes on after a tab, with its winners as served.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from typing import IO, Any

from sqlalchemy import Connection

from gemmtune.core import errors
from gemmtune.core.process import die_with_parent, same_imports
from gemmtune.core.target import Target
from gemmtune.core.wire import from_data, to_data
from gemmtune.db import clock, lookup, rollback
from gemmtune.db.database import Database
from gemmtune.db.snapshots import Rollback
from gemmtune.db.winner_cache import MAX_ENTRIES, Entries, WinnerCache

LARGE_TICKS = 2048  # with fewer, starting a process takes longer than any rollback
NICENESS = 5  # where CPUs are short, lookups come first
BATCH = 64  # sites
WAIT_S = 60.0  # twice what the process may wait for another writer
WAIT_A_TICK_S = 0.0001  # on top of that, since a rollback may change every winner


def roll_back(
    database: Database, name: str, cache: WinnerCache, targets: Sequence[Target]
) -> Rollback:
    """Roll back as `rollback.roll_back` does, and put the targets' new winners in `cache`."""
    with database.read() as connection:
        ticks = clock.now(connection).tick
    if ticks < LARGE_TICKS or database.url is None:
        return rollback.roll_back(database, name)
    with _child(database.url, name, targets, WAIT_S + ticks * WAIT_A_TICK_S) as child:
        plan, _ = child.receive()
        after = clock.Moment(*plan["after"])
        successor = WinnerCache(after.stamp)
        while (line := child.receive())[1]:
            (target_key, site_key, buckets, blocks), text = line
            entries = {site_key: Entries(tuple(buckets), blocks, text)}
            successor.keep(entries, (target_key, after.validated_only), after.stamp)
        _catch_up(database, cache)  # no other writer can come before the commit
        with cache.expecting(after, set(plan["changed"]), successor):
            child.allow_commit()
            result, _ = child.receive()
            with contextlib.suppress(errors.StoreError):  # the rollback is done all the same
                _catch_up(database, cache)
    return from_data(Rollback, result)


def _catch_up(database: Database, cache: WinnerCache) -> None:
    with database.read() as connection:
        cache.catch_up(connection)


class _EndedError(Exception):
    """The process's output ended before its result."""


class _Child:
    """The daemon's end of the pipes to the rollback's process."""

    def __init__(self, requests: IO[bytes], answers: IO[bytes]) -> None:
        self._requests, self._answers, self.may_commit = requests, answers, False

    def send(self, message: object) -> None:
        with contextlib.suppress(BrokenPipeError):  # `receive` finds that it has ended
            os.write(self._requests.fileno(), json.dumps(message).encode() + b"\n")

    def allow_commit(self) -> None:
        self.may_commit = True
        self.send("commit")

    def receive(self) -> tuple[Any, bytes]:
        """Read a line, and return its JSON and what follows the tab. Errors are raised."""
        if not (line := self._answers.readline()).endswith(b"\n"):
            raise _EndedError
        head, _, rest = line[:-1].partition(b"\t")
        if isinstance(message := json.loads(head), dict) and "error" in message:
            raise getattr(errors, message["error"])(message["message"])
        return message, rest


@contextlib.contextmanager
def _child(url: str, name: str, targets: Sequence[Target], wait_s: float) -> Iterator[_Child]:
    """Start the rollback's process. It is killed when the block ends, or after `wait_s`."""
    with (
        tempfile.TemporaryFile("w+", errors="replace") as complaints,
        subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=complaints,
            env=os.environ | same_imports(),
            process_group=0,  # out of Ctrl-C's reach; in a new session, niceness would do nothing
        ) as process,
    ):
        assert process.stdin is not None
        assert process.stdout is not None
        child, is_late = _Child(process.stdin, process.stdout), threading.Event()

        def give_up() -> None:
            is_late.set()
            process.kill()

        timer = threading.Timer(wait_s, give_up)
        timer.daemon = True
        timer.start()
        try:
            niceness = os.getpriority(os.PRIO_PROCESS, 0) + NICENESS
            os.setpriority(os.PRIO_PROCESS, process.pid, niceness)
            # A command line would show the password.
            child.send([os.getpid(), url, name, [*map(to_data, targets)]])
            yield child
        except _EndedError:
            status = process.wait()
            complaints.seek(0)
            last = complaints.read().strip().rpartition("\n")[2][:300]
            fate, outcome = f"died ({last or status})", "nothing was changed: try again"
            if is_late.is_set():
                fate = f"had not finished after {wait_s:.0f} s and was stopped"
            if child.may_commit:
                outcome = (
                    f"it was done wholly or not at all: `gemmtune snapshot diff {name}` says which"
                )
            raise errors.DaemonError(f"the rollback's process {fate}, so {outcome}") from None
        finally:
            timer.cancel()
            process.kill()


def _send(message: object, rest: bytes = b"") -> None:
    sys.stdout.buffer.write(b"%b\t%b\n" % (json.dumps(message).encode(), rest))


def _send_changed_sites(connection: Connection, tick: int, targets: Sequence[Target]) -> None:
    """Send what the sites that changed after `tick` now serve, up to half a cache's worth."""
    now, room = clock.now(connection), MAX_ENTRIES // 2
    changed = lookup.changed_sites(connection, tick)
    _send({"after": now, "changed": changed})
    for target in targets:
        for at in range(0, len(changed), BATCH):
            if room <= 0:
                return
            batch = changed[at : at + BATCH]
            read = lookup.read_entries(connection, batch, target, now.tick, now.validated_only)
            for key, it in read.items():
                _send([target.key, key, it.buckets, it.blocks], it.json)
                room -= 1 + len(it.buckets)


def _main() -> None:
    """The entry point of the rollback's process."""
    die_with_parent()  # the thread that starts this process also waits for it
    parent, url, name, described = json.loads(sys.stdin.readline())
    if os.getppid() != parent:  # it died while this process was starting
        return
    targets = [from_data(Target, data) for data in described]
    database = Database(url)
    database.prepare_for_bulk()

    def before_commit(connection: Connection, tick: int) -> None:
        _send_changed_sites(connection, tick, targets)
        _send({"ready": True})
        sys.stdout.flush()
        if not sys.stdin.readline():
            raise errors.DaemonError("the daemon has gone")

    try:
        _send(vars(rollback.roll_back(database, name, before_commit)))
    except errors.GemmtuneError as error:
        _send({"error": type(error).__name__, "message": str(error)})
    sys.stdout.flush()
    os._exit(0)  # the operator need not wait for its memory to be freed object by object


if __name__ == "__main__":
    _main()
