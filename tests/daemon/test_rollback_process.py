"""The process that rolls a large database back."""

import contextlib
import os
import select
import subprocess
import sys
import time
from pathlib import Path

import pytest

from gemmtune.db import snapshots
from support.stored import FAST, served, winner

DAEMON = """
import os, sys
from gemmtune.daemon import rollback_process
os.setpriority = lambda which, pid, value: print(pid, flush=True)
with rollback_process._child(sys.argv[1], "empty", [], 60) as child:
    child.receive()
"""


def open_files(pid):
    with contextlib.suppress(FileNotFoundError):  # one was closed meanwhile
        return {os.readlink(link) for link in Path(f"/proc/{pid}/fd").iterdir()}
    return set()


@pytest.mark.parametrize("when", ["starting", "working"])
def test_it_dies_with_a_killed_daemon(store, when):
    snapshots.create(store.database, "empty")
    store.promote(winner(FAST))
    path = store.database.path
    command = [sys.executable, "-c", DAEMON, f"sqlite:///{path}"]
    with store.database.write(), subprocess.Popen(command, stdout=subprocess.PIPE) as daemon:
        child = int(daemon.stdout.readline())
        ended = os.pidfd_open(child)
        time.sleep(0.05)
        while when == "working" and str(path) not in open_files(child):
            assert daemon.poll() is None
            time.sleep(0.05)
        daemon.kill()
    assert select.select([ended], [], [], 60)[0]
    os.close(ended)
    assert served(store) == FAST
