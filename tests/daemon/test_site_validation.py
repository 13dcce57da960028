"""Winners that no chosen workload reaches are launched for real, each in a workload of its own."""

import dataclasses
import threading
from pathlib import Path

import pytest
import torch

from gemmtune.core.epilogue import Capture, Epilogue, Node, Output
from gemmtune.core.problem import Load, Problem, Site
from gemmtune.core.results import Candidate, Winner
from gemmtune.core.snapshot import Snapshot
from gemmtune.core.target import CPU
from gemmtune.daemon.validation import runner
from gemmtune.daemon.validation.launch import Launcher
from gemmtune.db import snapshots, validations
from gemmtune.kernels import registry
from gemmtune.kernels.user.sites import site_of
from gemmtune.search.worker_process import CallError
from gemmtune.validate.sites import checks
from gemmtune.validate.sites.workload import Case
from support import user_kernels

BIASED = Epilogue(
    (Node("acc"), Node("capture", index=0), Node("add", (0, 1))),
    (Output(2, "bfloat16"),),
    (Capture("bfloat16", "row"),),
)
SITES = (
    Site("dense", "bfloat16", None, 32, 32, epilogue=BIASED),
    Site("ragged_k", "bfloat16", 32, 32, None, 2, "m", "n", aligned=False),
    Site("ragged_m", "bfloat16", None, 32, 32, 2, top_k=2),
)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_only_winners_that_ran_and_were_right_are_served(store, monkeypatch, device):
    hardware = registry.describe_device(torch.device(device))
    target, plain = registry.target_for(hardware), Site("dense", "float16", None, 48, 32)

    def triton_winner(site):
        default = registry.default_candidate(site, 16, hardware, "triton")
        return Winner(Problem(site, 16), target, default, 1.0)

    def users_winner(rows, place):
        definition, x = user_kernels.PLANTED["unrefereed"].definition, torch.ones(rows)
        site, _ = site_of(definition, {"x": x, "out": x, "n": rows}, user_kernels.by_blocks(rows))
        return Winner(Problem(site, rows), target, [*definition.candidates][place], 1.0)

    sound = [*map(triton_winner, SITES), users_winner(256, 1)]
    unknown = Winner(Problem(plain, 32), target, Candidate("triton.pointer", {"no": 1}), 1.0)
    taken = [winner.candidate for winner in sound]
    taken += [registry.default_candidate(plain, 16, hardware, "triton")]
    kernel = registry.kernel_named(taken[-1].kernel)
    others = (Candidate(kernel.name, config) for config in kernel.space(plain, hardware))
    spoiled = dataclasses.replace(
        triton_winner(plain), candidate=next(it for it in others if it not in taken)
    )
    wrong = [spoiled, users_winner(512, 3)]
    monkeypatch.syspath_prepend(Path(__file__).with_name("spoiling"))
    monkeypatch.setenv("SPOILED", spoiled.candidate.key)
    monkeypatch.setenv("GEMMTUNE_KERNELS", "support.user_kernels")
    monkeypatch.setattr(Launcher, "run", lambda *arguments: {"ok": True, "kernels": []})
    store.set_policy(validated_only=True)
    for winner in (*sound, unknown, *wrong):
        store.promote(winner)

    number = validations.submit(store.database, hardware, "request", ({"workload": "cp"},))
    claimed = validations.claim(store.database, "test", hardware)
    runner.run(store, claimed, "test", target, Launcher.on(device, target), threading.Event())
    verdict = validations.show(store.database, number).verdict
    assert (verdict.state, verdict.winners, verdict.ran) == ("failed", 7, 6), verdict.cause
    assert verdict.blocked == tuple(wrong)
    assert "at 16 rows, output 0" in verdict.cause
    assert snapshots.capture(store.database, "now").winners == tuple(sound)


@pytest.mark.parametrize(
    ("winner", "control", "status"),
    [
        (["crash", "hang"], None, "failed"),
        (["hang", None], None, "skipped"),
        (["crash", "crash"], "crash", "skipped"),
        (["out_of_memory"], None, "skipped"),
        (["wrong"], "pruned", "failed"),
        (["wrong"], "wrong", "skipped"),
        ([None], "wrong", "passed"),
    ],
)
def test_a_winner_is_blamed_only_for_what_it_alone_does(winner, control, status):
    class Scripted:
        outcomes = iter(winner)

        def failure(self, case):
            outcome = next(self.outcomes) if case.candidate else control
            return outcome and CallError(outcome, outcome)

    without = Case(SITES[0], (Load(16),), Snapshot("none", 0.0, ()), None, CPU.name, "aot_eager")
    case = dataclasses.replace(without, candidate=Candidate("library.aten", {}))
    assert checks._judge(Scripted(), case, without).status == status
