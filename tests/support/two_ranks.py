"""A real job of two ranks over gloo, for `tests/runtime/test_distributed_job.py`.

It takes the path of a file store and two configs. It plays the operator too, on its own database,
and each rank prints what it saw as a line of JSON.
"""

import json
import os
import sys
import traceback
from unittest import mock

import torch
import torch.distributed as dist

import gemmtune
from gemmtune.core.problem import Problem, Site
from gemmtune.core.results import Candidate, Winner
from gemmtune.core.target import CPU
from gemmtune.db.store import Store
from gemmtune.kernels import registry

CANDIDATES = []


def forked(function, *arguments):
    """Start `function` in a child. The result is a function that waits for its exit status."""
    if (child := os.fork()) == 0:
        try:
            os._exit(function(*arguments) or 0)
        except BaseException:
            traceback.print_exc()
            os._exit(99)
    return lambda: os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def site(n):
    return Site("dense", "bfloat16", None, n, 32)


def promote(number, *sizes):
    with Store(os.environ["GEMMTUNE_DB"]) as store:
        for n in sizes:
            problem, target = Problem(site(n), 16), registry.target_for(CPU)
            store.promote(Winner(problem, target, CANDIDATES[number], 1.0))


def running(n):
    from gemmtune.runtime import client, winners

    client.FILE_WAIT_S = 60
    return CANDIDATES.index(winners.choice_for(site(n), 16, CPU)[0])


def between_steps(function, *arguments):
    dist.barrier()
    if dist.get_rank() == 0:
        function(*arguments)
    dist.barrier()


def worker_uses_store(n):
    """Whether a forked worker, which runs a new site and refreshes, leaves a trace in the store."""

    def work():
        running(n)
        gemmtune.refresh()

    written = os.path.getsize(sys.argv[1])
    return forked(work)() != 0 or os.path.getsize(sys.argv[1]) != written


def refresh_with_no_collective(group):
    count = dist.group.WORLD._get_sequence_number_for_group
    before = count()
    with mock.patch.object(torch.cuda, "_lazy_init", side_effect=AssertionError):
        return gemmtune.refresh(group, wait=True), count() - before


def run(rank):
    seen = {}
    if rank == 1:  # before there is a group to share it with
        running(8)
        promote(1, 8)
    dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=rank, world_size=2)
    assert ("gemmtune.runtime.distributed" in sys.modules) == (rank == 1)
    for turn in range(2):
        dist.barrier()
        if rank == turn:
            seen["worker"] = worker_uses_store(24)
    between_steps(lambda: (running(16), running(8), promote(1, 16)))
    seen["first"] = running(16)

    torch.use_deterministic_algorithms(True)
    seen["mended"] = running(8), gemmtune.refresh(), running(8), running(16)
    torch.use_deterministic_algorithms(False)

    mesh = dist.init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))
    groups = {"mesh": mesh, "axis": mesh["tp"], "group": dist.new_group([0, 1]), "world": None}
    for number, (name, group) in enumerate(groups.items(), 1):
        between_steps(promote, number % 2, 16)
        seen[name] = *refresh_with_no_collective(group), running(16)
    between_steps(promote, 1, 16)
    seen["subgroup"] = gemmtune.refresh(dist.new_group([1]), wait=True), running(16)

    from gemmtune.runtime import rendezvous

    with mock.patch.object(rendezvous, "ARRIVAL_WAIT_S", 0.05):
        between_steps(lambda: seen.update(skipped=(gemmtune.refresh(), running(16))))
    rendezvous.SHORT_WAIT_S = rendezvous.ARRIVAL_WAIT_S = 60
    seen["after"] = gemmtune.refresh(wait=True), running(16)
    dist.barrier()
    os.write(1, json.dumps([rank, seen]).encode() + b"\n")


if __name__ == "__main__":
    CANDIDATES += [Candidate("triton.pointer", config) for config in json.loads(sys.argv[2])]
    promote(0, 8, 16, 24)
    waits = [forked(run, rank) for rank in range(2)]
    sys.exit(max(wait() for wait in waits))
