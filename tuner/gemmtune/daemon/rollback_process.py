"""Rolling a large database back in a process of its own.

In a thread of the daemon, the work would share the interpreter with lookups, and slow them down.
Before it commits, the process sends the daemon what the changed sites will serve, so that lookups
find that in memory as soon as it holds.

Its output is lines of JSON: any number of those batches of sites, and then the result or an error.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

from sqlalchemy import Connection

from gemmtune.core import errors
from gemmtune.core.processes import die_with_parent
from gemmtune.core.target import Target
from gemmtune.core.wire import from_data, to_data
from gemmtune.db import clock, lookup, rollback
from gemmtune.db.database import Database
from gemmtune.db.recall import MAX_ENTRIES, Entries, Recall, View
from gemmtune.db.snapshots import Rollback

LARGE_TICKS = 2048  # with fewer, starting a process takes longer than any rollback
NICENESS = 5  # where CPUs are short, lookups come first
BATCH = 64  # sites


def roll_back(database: Database, name: str, recall: Recall, targets: Sequence[Target]) -> Rollback:
    """`rollback.roll_back`, with the same result and errors. `recall` gets the targets' winners."""
    with database.read() as connection:
        is_large = clock.now(connection).tick >= LARGE_TICKS
    if not is_large or database.url is None:
        return rollback.roll_back(database, name)
    with _answer_of_child(database.url, name, targets) as (answer, served):
        if "error" in answer:
            raise getattr(errors, answer["error"])(answer["message"])
        for (view, stamp), entries in served.items():
            recall.offer(database, entries, view, stamp)
    return from_data(Rollback, answer)


@contextlib.contextmanager
def _answer_of_child(
    url: str, name: str, targets: Sequence[Target]
) -> Iterator[tuple[dict[str, Any], dict[tuple[View, int], dict[str, Entries]]]]:
    """The process's last line, and its sites by view and stamp, before it has ended."""
    served: dict[tuple[View, int], dict[str, Entries]] = {}
    with (
        tempfile.TemporaryFile("w+", errors="replace") as complaints,
        subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=complaints,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            process_group=0,  # out of Ctrl-C's reach; in a new session, niceness would do nothing
        ) as child,
    ):
        assert child.stdin is not None
        assert child.stdout is not None
        os.setpriority(os.PRIO_PROCESS, child.pid, os.getpriority(os.PRIO_PROCESS, 0) + NICENESS)
        with child.stdin:  # a command line would show the password
            child.stdin.write(
                json.dumps([os.getpid(), url, name, [*map(to_data, targets)]]).encode()
            )
        for message in (json.loads(line) for line in child.stdout if line.endswith(b"\n")):
            if "sites" not in message:
                yield message, served
                return
            served.setdefault((tuple(message["view"]), message["stamp"]), {}).update(
                (key, Entries(tuple(buckets), blocks, text.encode()))
                for key, (buckets, blocks, text) in message["sites"].items()
            )
        status = child.wait()
        complaints.seek(0)
        last = complaints.read().strip().rpartition("\n")[2][:300]
    raise errors.DaemonError(
        f"the rollback's process died ({last or status}), so it was done wholly or not at all: "
        f"`gemmtune snapshot diff {name}` says which"
    )


def _send_changed_sites(connection: Connection, tick: int, targets: Sequence[Target]) -> None:
    """Print what the sites that changed after `tick` now serve, up to half of what memory holds."""
    now, room = clock.now(connection), MAX_ENTRIES // 2
    for target in targets:
        keys = lookup.changed_since(connection, tick, [target])
        for at in range(0, len(keys), BATCH):
            if room <= 0:
                return
            batch = keys[at : at + BATCH]
            read = lookup.read_entries(connection, batch, target, now.tick, now.validated_only)
            sites = {key: (it.buckets, it.blocks, it.json.decode()) for key, it in read.items()}
            view = target.key, now.validated_only
            print(json.dumps({"view": view, "stamp": now.stamp, "sites": sites}), flush=True)
            room -= sum(len(it.buckets) for it in read.values())


def _main() -> None:
    die_with_parent()  # the thread that starts this process also waits for it
    parent, url, name, described = json.load(sys.stdin)
    if os.getppid() != parent:  # it died while this process was starting
        return
    targets = [from_data(Target, data) for data in described]
    database = Database(url)

    def before_commit(connection: Connection, tick: int) -> None:
        _send_changed_sites(connection, tick, targets)
        database.leave_checkpoint_to_others(connection)

    try:
        answer = vars(rollback.roll_back(database, name, before_commit))
    except errors.GemmtuneError as error:
        answer = {"error": type(error).__name__, "message": str(error)}
    print(json.dumps(answer), flush=True)
    os._exit(0)  # the operator need not wait for its memory to be freed object by object


if __name__ == "__main__":
    _main()
