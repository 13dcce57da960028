"""A tuner in a process of its own: what it inherits, and what it leaves behind."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

SCRIPT = """
import sys
import threading
from pathlib import Path

from gemmtune.db.store import Store
from gemmtune.search.tuner import Tuner
from gemmtune.workloads.loads import synthetic_task
from gemmtune.workloads.sites import contiguous_site
from support.planted import Planted, config

folder = Path(sys.argv[1])
store = Store(f"sqlite:///{folder}/trials.db")
task = synthetic_task(contiguous_site("ragged_m", "bfloat16", 8, 16, 16, 2), 8)
with Tuner(store, "cpu") as tuner:
    tuner.tune(task, 0.01)
trials = store.trials(task.problem, tuner.target)
print(*sorted({f"{t.candidate.family}:{t.outcome}" for t in trials}), flush=True)
for defect in ("hang", "compiler_hang"):
    tuner = Tuner(store, "cpu", kernels=[Planted([config(defect)], folder / "log")])
    threading.Thread(target=tuner.tune, args=(task, 300)).start()
threading.Event().wait()
"""


def living():
    """Each running process's parent."""
    parents = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, parent = stat.read_text().rpartition(")")[2].split()[:2]
            if state != "Z":
                parents[int(stat.parent.name)] = int(parent)
    return parents


def descendants(pid, parents):
    children = {child for child, parent in parents.items() if parent == pid}
    return children.union(*(descendants(child, parents) for child in children))


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_workers_interpret_unasked_and_die_with_a_killed_parent(tmp_path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    environment.pop("TRITON_INTERPRET", None)
    log = tmp_path / "log"
    log.touch()
    command = [sys.executable, "-c", SCRIPT, str(tmp_path)]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as parent:
        try:
            assert parent.stdout.readline() == "library:ok triton:ok\n"
            wait_until(lambda: all(s in log.read_text() for s in ("hanging", "compiler_hang")), 120)
            family = descendants(parent.pid, living())
        finally:
            parent.kill()
    assert len(family) >= 3  # the fork server, and both kinds of worker in the middle of a call
    wait_until(lambda: family.isdisjoint(living()), 60)
