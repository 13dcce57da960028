"""Validation as a job. The workloads are scripted here, but for the last test's."""

import logging
import threading
from pathlib import Path

import pytest
import torch

import gemmtune
from gemmtune.core import snapshot as files
from gemmtune.core.buckets import bucket_of
from gemmtune.core.errors import GemmtuneError
from gemmtune.core.problem import Problem, Site
from gemmtune.core.results import Candidate, Winner
from gemmtune.core.wire import to_data
from gemmtune.daemon import maintenance, scheduler
from gemmtune.daemon.validation import runner
from gemmtune.daemon.validation.launch import Launcher, StoppedError
from gemmtune.daemon.validation.workloads import checked_workloads
from gemmtune.db import snapshots, validations
from gemmtune.kernels import registry
from gemmtune.validate.moe.audit import Audit
from gemmtune.validate.sites.findings import Finding
from support.stored import FAST, FASTER, GPU, LIBRARY, UPGRADED, answer, served, winner

MOE = {"workloads": ({"workload": "moe"},)}


class Workloads:
    """Fail if they are given a winner that is `wrong`, which they name, or `deadly`."""

    def __init__(self):
        self.wrong, self.deadly, self.faults, self.runs, self.step_us = [], [], [], 0, 50.0
        self.unreached, self.unfit, self.launched = [], [], []
        self.may_end = threading.Event()
        self.may_end.set()

    def run(self, workload, winners, timed, stop):
        self.runs += 1
        while not self.may_end.wait(0.01):
            if stop.is_set():
                raise StoppedError("it was interrupted")
        if isinstance(fault := self.faults and self.faults.pop(0), Exception):
            raise fault
        if fault or any(w in self.deadly for w in winners):
            return self._report("a rank died", [])
        uses = [
            {"problem": to_data(w.problem), "candidate": to_data(w.candidate), "winner": True}
            | {"fault": "off by 3%" if w in self.wrong else None}
            for w in winners
            if w not in self.unreached
        ]
        return self._report("off by 3%" if any(use["fault"] for use in uses) else None, uses)

    def launch_each(self, subjects, timeout_s, stop):
        self.launched += [subject.winner for subject in subjects]
        statuses = {"failed": self.wrong, "skipped": self.unfit, "passed": self.launched}
        return [
            Finding(next(status for status, among in statuses.items() if it.winner in among), "why")
            for it in subjects
        ]

    def _report(self, cause, uses):
        check = {"name": "kernels", "status": "failed" if cause else "passed", "detail": cause}
        report = {"workload": "moe", "ok": not cause, "checks": [check], "kernels": uses}
        return report | ({} if cause else {"step_us": {"gemmtune": self.step_us, "stock": 100.0}})


@pytest.fixture
def workloads(monkeypatch):
    scripted = Workloads()
    monkeypatch.setattr(Launcher, "run", lambda self, *arguments: scripted.run(*arguments))
    monkeypatch.setattr(Launcher, "launch_each", lambda self, *it: scripted.launch_each(*it))
    monkeypatch.setattr(maintenance, "POLL_S", 0.01)
    monkeypatch.setattr(scheduler, "POLL_S", 0.05)
    return scripted


@pytest.fixture
def validate(daemon, workloads, until):
    def run(**body):
        queued = daemon.post("/v1/validations", json=MOE | body).raise_for_status().json()
        until(lambda: daemon.get(f"/v1/validations/{queued['id']}").json()["finished_at"])
        return daemon.get(f"/v1/validations/{queued['id']}").json()

    return run


def marks(daemon):
    return {entry["name"]: entry["validated"] for entry in daemon.get("/v1/snapshots").json()}


def test_a_snapshot_is_marked_only_if_it_passes(daemon, store, workloads, validate):
    store.promote(winner(FAST))
    daemon.post("/v1/snapshots", json={"name": "good"})
    store.promote(winner(FASTER))
    store.promote(winner(FASTER, n=8))
    daemon.post("/v1/snapshots", json={"name": "bad"})
    workloads.wrong = [winner(FASTER)]
    assert marks(daemon) == {"good": False, "bad": False}
    assert validate(snapshot="good")["state"] == "passed"
    assert "gemmtune_validation_step_speedup 2.0" in daemon.get("/metrics").text

    verdict = validate(snapshot="bad")["verdict"]
    assert (verdict["cause"], verdict["blocked"]) == (
        "moe, kernels: off by 3%",
        [to_data(winner(FASTER))],
    )
    assert marks(daemon) == {"good": True, "bad": False}
    assert "gemmtune_validation_passed 0.0" in daemon.get("/metrics").text
    assert (served(store), served(store, n=8)) == (FAST, FASTER)
    with pytest.raises(GemmtuneError, match="blocked here: validation 2 failed"):
        store.promote(winner(FASTER))


@pytest.mark.parametrize("guilty", [1, 9, 16])
def test_a_winner_that_kills_its_rank_is_found_by_bisection(store, workloads, validate, guilty):
    for n in range(1, 17):
        store.promote(winner(n=n))
    workloads.deadly = [winner(n=guilty)]
    assert validate()["verdict"]["blocked"] == [to_data(winner(n=guilty))]
    assert [n for n in range(1, 17) if not served(store, n)] == [guilty]
    assert workloads.runs == 7


@pytest.mark.parametrize(
    ("faults", "state", "cause"),
    [
        (["dies"], "failed", "it did not fail again"),
        (["dies", "dies"], "failed", "it fails with no winners too"),
        ([GemmtuneError("no memory")], "error", "no memory"),
    ],
)
def test_other_trouble_is_not_laid_to_a_winner(store, workloads, validate, faults, state, cause):
    store.promote(winner())
    workloads.faults = list(faults)
    verdict = validate()["verdict"]
    assert (verdict["state"], cause in verdict["cause"]) == (state, True)
    assert (served(store), served(store, validated=True)) == (FAST, None)


def test_a_slower_step_is_raised(workloads, validate, caplog):
    validate()
    workloads.step_us = 80.0
    with caplog.at_level(logging.WARNING):
        validate()
        validate()
    assert caplog.text.count("a step is 1.25x as fast as torch's, and was 2.00x") == 1


def test_only_validated_winners_are_served_if_it_is_told_so(running, store, workloads, until):
    def kernel(n=64):
        entries = daemon.lookup(GPU, winner(n=n).problem.site, 64)["winners"]
        return entries[0]["candidate"] if entries else None

    workloads.may_end.clear()
    store.promote(winner(FAST))
    with running(validated_only=True, **MOE) as daemon:
        held = daemon.lookup(GPU, winner().problem.site, 64)
        assert (held["reason"], held["job"]) == ("its winner is not validated yet", None)
        workloads.may_end.set()
        assert until(kernel) == to_data(FAST)
        workloads.wrong = [winner(FASTER)]
        store.promote(winner(FASTER))
        store.promote(winner(FASTER, n=8))
        until(lambda: kernel() != to_data(FAST) or kernel(8))
        assert (kernel(), kernel(8)) == (to_data(FAST), to_data(FASTER))
        listed = daemon.get("/v1/validations").json()["validations"]
    assert {it["origin"] for it in listed} == {"winners"}
    assert [it["state"] for it in listed].count("failed") == 1


def test_what_the_workloads_do_not_reach_is_launched_by_itself(store, workloads, validate):
    behind, reached, sound, unfit = winner(LIBRARY), winner(), winner(n=8), winner(n=16)
    workloads.unreached, workloads.unfit = [sound, unfit], [unfit]
    for it in (behind, reached, sound, unfit):
        store.promote(it)
    verdict = validate()["verdict"]
    assert (verdict["state"], verdict["winners"], verdict["ran"]) == ("error", 4, 3)
    assert "1 could not be checked, and stay unmarked" in verdict["cause"]
    assert workloads.launched == [behind, sound, unfit]
    assert [served(store, n, validated=True) for n in (64, 8, 16)] == [FAST, FAST, None]
    assert (served(store, target=UPGRADED, validated=True), served(store, 16)) == (LIBRARY, FAST)


def test_a_wrong_winner_is_blocked_where_it_was_borrowed_too(store, workloads, validate):
    store.promote(winner())
    use = {"problem": to_data(Problem(winner().problem.site, 48)), "candidate": to_data(FAST)}
    report = workloads._report("off", [use | {"winner": True, "fault": "off"}])
    workloads.run = lambda *arguments: report
    assert validate()["state"] == "failed"
    assert [block.bucket for block in answer(store).blocked] == [48, 64]


def test_the_policy_outlasts_its_daemon_and_each_new_winner_is_launched_once(
    running, store, workloads, until
):
    workloads.unreached = [winner(), winner(n=8)]
    with running(validated_only=True, **MOE):
        pass
    with running(**MOE) as daemon:
        assert daemon.get("/v1/status").json()["validated_only"]
        for n in (64, 8):
            store.promote(winner(n=n))
            until(lambda n=n: served(store, n))
    assert workloads.launched == workloads.unreached
    store.promote(winner(FASTER))
    assert served(store) == FAST
    with running(validated_only=False):
        assert served(store) == FASTER


def test_it_validates_on_a_schedule_and_otherwise_never(running, store, workloads, until):
    store.promote(winner())
    with running() as daemon:
        daemon.ended(daemon.submit({"op": "mm", "m": 8, "n": 8, "k": 8}))
    assert workloads.runs == 0
    with running(validate_every_s=0.1, **MOE) as daemon:
        until(lambda: workloads.runs >= 2)
        assert daemon.get("/v1/validations").json()["validations"][-1]["origin"] == "schedule"


def test_an_interrupted_validation_resumes(running, store, workloads, until):
    workloads.may_end.clear()
    with running() as daemon:
        daemon.post("/v1/validations", json=MOE)
        until(lambda: workloads.runs)
    assert validations.show(store.database, 1).state == "queued"
    workloads.may_end.set()
    with running():
        until(lambda: validations.show(store.database, 1).state == "passed")


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ({"snapshot": "none"}, 404, "no snapshot none"),
        ({"workloads": []}, 422, "0 workloads"),
        ({"workloads": ["moo"]}, 422, "moe"),
        ({"workloads": [{"workload": "cp", "docs": [4, -1]}]}, 422, "-1"),
        ({"workloads": [{"workload": "moe", "source": "mixtral", "world": 3}]}, 422, "divide"),
        ({"workloads": [{"workload": "moe", "device": "cuda:1"}]}, 422, "no option"),
    ],
)
def test_a_bad_request_queues_nothing(daemon, workloads, body, status, cause):
    response = daemon.post("/v1/validations", json=body)
    assert (response.status_code, cause in response.json()["detail"]) == (status, True)
    assert daemon.get("/v1/validations").json()["validations"] == []


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.system
def test_real_ranks_find_a_wrong_winner_and_pass_without_it(store, monkeypatch, device):
    monkeypatch.syspath_prepend(Path(__file__).with_name("spoiling"))
    hardware = registry.describe_device(torch.device(device))
    target, site = registry.target_for(hardware), Site("ragged_m", "bfloat16", None, 96, 64, 4)
    sound = registry.default_candidate(site, 64, hardware, "library")
    spoiled = registry.default_candidate(site, 64, hardware, "triton")
    space = registry.kernel_named(spoiled.kernel).space(site, hardware)
    other = min(  # near the default, which must itself stay sound
        (config for config in space if config != spoiled.config),
        key=lambda config: len(config.items() - spoiled.config.items()),
    )
    spoiled = Candidate(spoiled.kernel, other)
    for bucket in {bucket_of(rows) for rows in range(24, 129)}:
        store.promote(Winner(Problem(site, bucket), target, sound, 2.0))
    snapshots.add(store.database, snapshots.capture(store.database, "sound"))
    for bucket in (48, 64, 96):
        store.promote(Winner(Problem(site, bucket), target, spoiled, 1.0))
    monkeypatch.setenv("SPOILED", spoiled.key)
    source = {"op": "grouped_mm", "groups": 4, "m": 64, "n": 96, "k": 64}
    quick = {"backend": "aot_eager"} if device == "cpu" else {}
    workload = {"workload": "moe", "source": source, "steps": 1, "local_map": "traced", **quick}

    def verdict(snapshot):
        database, chosen = store.database, checked_workloads(workload)
        number = validations.submit(database, hardware, "request", chosen, snapshot)
        claimed = validations.claim(database, "test", hardware)
        runner.run(store, claimed, "test", target, Launcher.on(device, target), threading.Event())
        return validations.show(database, number).verdict

    failed = verdict(None)
    assert f"the winner {spoiled.describe()} is wrong" in failed.cause
    assert {it.candidate for it in failed.blocked} == {spoiled}
    assert all(store.winner(it.problem, target).candidate == sound for it in failed.blocked)
    passed = verdict("sound")
    assert (passed.state, passed.ran) == ("passed", 6), passed.cause
    assert passed.reports[0].get("step_us"), passed.reports[0].get("step_skipped")
    assert (passed.step_speedup is not None) == hardware.is_gpu
    assert snapshots.listing(store.database, "sound").validated


def test_a_pinned_winner_that_cannot_run_does_not_hide_behind_its_neighbour(tmp_path, monkeypatch):
    cpu, site = torch.device("cpu"), Site("ragged_m", "bfloat16", None, 96, 64, 4)
    target = registry.target_for(registry.describe_device(cpu))
    sound, unknown = registry.default_candidate(site, 64, target.device), Candidate("triton.no", {})
    pinned = (Winner(Problem(site, b), target, c, 1.0) for b, c in ((48, sound), (64, unknown)))
    files.write(files.Snapshot("pin", 0.0, (*pinned,)), tmp_path / "pin")
    monkeypatch.setenv("GEMMTUNE_SNAPSHOT", str(tmp_path / "pin"))
    weights, audit = torch.ones(4, 96, 64).bfloat16().mT, Audit()
    with audit.watching():
        for rows in (48, 64):
            offs = torch.tensor([8, 16, 24, rows], dtype=torch.int32)
            gemmtune.grouped_mm(torch.ones(rows, 64).bfloat16(), weights, offs)
    assert [use.passed_over for use in audit.uses()] == [None, unknown]
