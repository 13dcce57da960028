"""Sampling, reporting and switching, as a running job meets them."""

from concurrent.futures import Future
from pathlib import Path

import pytest
import torch

import gemmtune
from gemmtune.core import snapshot
from gemmtune.core.problem import Problem, Site
from gemmtune.core.results import Candidate, Winner
from gemmtune.kernels import registry
from gemmtune.kernels.tl.kernel import TritonKernel
from gemmtune.runtime import async_compile, sampling, winners
from gemmtune.runtime.devices import device_spec
from support.calls import times_run
from support.mock_daemon import eventually, warnings_in
from support.products import DEVICE, randn

SITE = Site("dense", "bfloat16", None, 16, 32, b_major="n")


def model():
    return device_spec(torch.device(DEVICE))


def tuned(number=0):
    return Candidate("triton.pointer", TritonKernel(tma=False).space(SITE, model())[number])


def call(rows=16):
    return gemmtune.mm(randn(rows, 32), randn(32, 16))


def running():
    return winners.choice_for(SITE, 16, model())[0]


def grouped(*ends):
    offs = torch.tensor(ends, dtype=torch.int32, device=DEVICE)
    gemmtune.grouped_mm(randn(32, 16), randn(len(ends), 16, 16), offs)


def samples_of(daemon):
    return [sample for seen in daemon.observations for sample in seen.samples]


def test_every_call_is_counted_and_real_loads_are_reported(daemon):
    for _ in range(100):
        grouped(0, 24, 30)
    eventually(lambda: sum(sample.calls for sample in samples_of(daemon)) == 100)
    assert {(s.rows, s.sizes) for s in samples_of(daemon) if s.sizes} == {(32, (0, 24, 6))}


def test_samples_are_rare_and_their_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(sampling, "LEAST_GAP_S", 0)
    site, offs = Site("ragged_m", "bfloat16", None, 16, 16, 2), torch.tensor([3, 8]).int()
    meter, sampler, taken = sampling.Meter(site, None, 8), sampling.Sampler(), 0
    for meter.calls in range(1, 100_001):
        if meter.calls >= meter.due:
            taken += 1
            sampler.sample(meter, 8, offs)
    assert 100_000 / 40 < taken < 100_000 / 25
    assert len(meter.loads) == sampling.KEPT_LOADS


def test_with_nobody_to_tell_nothing_is_sampled():
    assert not times_run(sampling.Sampler.sample, grouped, 8, 32)


def test_a_daemon_that_is_named_late_hears_what_was_being_recorded(daemon, monkeypatch, tmp_path):
    monkeypatch.setenv("GEMMTUNE_RECORD", str(tmp_path))
    with monkeypatch.context() as earlier:
        earlier.delenv("GEMMTUNE_URL")
        grouped(8, 32)
    gemmtune.refresh()
    eventually(lambda: [sample.sizes for sample in samples_of(daemon)] == [(8, 24)])


def test_a_daemon_that_is_named_late_hears_of_the_calls_after_a_refresh(daemon, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.delenv("GEMMTUNE_URL")
        grouped(8, 32)
    assert not gemmtune.refresh()
    grouped(2, 30)
    eventually(lambda: [sample.sizes for sample in samples_of(daemon)] == [(2, 28)])
    gemmtune.refresh()
    assert not times_run(winners.launch_for, grouped, 2, 30)


@pytest.mark.gpu
def test_sampling_makes_no_host_sync(daemon):
    a, b, offs = randn(32, 16), randn(2, 16, 16), torch.tensor([8, 30], device=DEVICE).int()
    gemmtune.grouped_mm(a, b, offs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(200):
            gemmtune.grouped_mm(a, b, offs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    eventually(lambda: sum(sample.calls for sample in samples_of(daemon)) == 201)
    assert {sample.sizes for sample in samples_of(daemon)} - {()} == {(8, 22)}


def test_refresh_does_not_wait_for_a_compiler(daemon, monkeypatch):
    call()
    compiling = Future()
    monkeypatch.setattr(async_compile, "prepare", lambda *_: [compiling])
    daemon.publish({16: tuned()})
    assert (gemmtune.refresh(), gemmtune.refresh(), running() == tuned()) == (False,) * 3
    compiling.set_result(None)
    assert (gemmtune.refresh(), running(), gemmtune.refresh()) == (True, tuned(), False)


def test_a_winner_that_does_not_compile_is_never_switched_to(daemon, monkeypatch, caplog):
    call()
    failed, before = Future(), running()
    failed.set_result("ptxas died")
    monkeypatch.setattr(async_compile, "prepare", lambda _, c, __: [failed] if c == tuned() else [])
    daemon.publish({16: tuned()})
    assert (gemmtune.refresh(), gemmtune.refresh(), running()) == (False, False, before)
    assert ["ptxas died" in warning for warning in warnings_in(caplog)] == [True]


def test_a_lone_process_that_only_infers_switches_by_itself_and_says_so(daemon, caplog):
    call()
    daemon.publish({16: tuned()})
    eventually(lambda: call() is not None and running() == tuned())
    (said,) = warnings_in(caplog)
    assert f"switched kernels by itself at {SITE.describe()}" in said


def test_a_process_that_has_trained_does_not(daemon):
    gemmtune.mm(randn(16, 32).requires_grad_(), randn(32, 16)).sum().backward()
    daemon.publish({16: tuned()})
    for _ in range(2):
        before = len(daemon.observations)
        eventually(lambda n=before: call() is not None and len(daemon.observations) > n)
    assert running() != tuned()


def test_deterministic_algorithms_fix_the_table(daemon):
    daemon.publish({16: tuned(0)})
    call()
    daemon.publish({16: tuned(1)})
    torch.use_deterministic_algorithms(True)
    try:
        assert (gemmtune.refresh(wait=True), running()) == (False, tuned(0))
    finally:
        torch.use_deterministic_algorithms(False)
    assert (gemmtune.refresh(wait=True), running()) == (True, tuned(1))


def test_no_kernel_adds_in_an_order_that_could_vary():
    """So every kernel may run under `torch.use_deterministic_algorithms`."""
    sources = list(Path(registry.__file__).parent.glob("*/device/*.py"))
    sources = [s for s in sources if s.name != "neighbours.py"]  # no job runs those
    marks = ("atomic_add", "atom.add", "atom.global.add", "red.global.add", "reduce.async.bulk")
    assert sources
    assert [(s.name, mark) for s in sources for mark in marks if mark in s.read_text()] == []


def test_a_snapshot_fixes_the_table_whatever_the_daemon_says(daemon, tmp_path, monkeypatch):
    winner = Winner(Problem(SITE, 16), registry.target_for(model()), tuned(0), 1.0)
    snapshot.write(snapshot.Snapshot("pinned", 1.0, (winner,)), tmp_path / "pinned.json")
    monkeypatch.setenv("GEMMTUNE_SNAPSHOT", str(tmp_path / "pinned.json"))
    daemon.publish({16: tuned(1)})
    call()
    assert (gemmtune.refresh(wait=True), running(), daemon.requests) == (False, tuned(0), [])
