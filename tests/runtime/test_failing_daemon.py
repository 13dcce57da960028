"""Blocks arrive from a daemon that is slow or refuses reports, and each failure has its warning."""

import time
from concurrent.futures import Future

import pytest
import torch

import gemmtune
from gemmtune.core.errors import CompileError
from gemmtune.core.problem import Site
from gemmtune.core.results import Candidate
from gemmtune.core.target import CPU
from gemmtune.kernels.tl.kernel import TritonKernel
from gemmtune.runtime import async_compile, client, reporting, winners
from gemmtune.runtime.devices import device_spec
from service.jobs import SimulatedJob
from support.mock_daemon import eventually, hearing_of_a_block, warnings_in
from support.products import DEVICE, randn

SITE = Site("dense", "bfloat16", None, 16, 32, b_major="n")
LIBRARY = Candidate("library.aten", {})


def tuned(number=0):
    space = TritonKernel(tma=False).space(SITE, device_spec(torch.device(DEVICE)))
    return Candidate("triton.pointer", space[number])


def call(n=16):
    gemmtune.mm(randn(16, 32), randn(32, n))


def running():
    return winners.choice_for(SITE, 16, torch.device(DEVICE))[0]


def slow_down(daemon, monkeypatch):
    """Each lookup takes longer than the usual wait, and less than the patient one."""
    monkeypatch.setattr(client, "NETWORK_WAIT_S", 0.02)
    monkeypatch.setattr(client, "PATIENT_WAIT_S", 30)
    daemon.misbehave = lambda handler: time.sleep(0.3) or handler.answer(daemon.requests[-1])


@pytest.fixture
def started(daemon, monkeypatch):
    """A process that runs a winner."""
    monkeypatch.setattr(reporting, "FIRST_GAP_S", 0.05)
    daemon.publish({16: tuned()})
    call()
    assert running() == tuned()


@pytest.mark.parametrize("fault", [403, 503, "slow"])
def test_a_process_that_switches_by_itself_hears_of_a_block(daemon, started, fault, monkeypatch):
    if fault == "slow":
        slow_down(daemon, monkeypatch)
    else:
        daemon.report_status = fault
    with hearing_of_a_block():
        daemon.block(16, tuned())
    call()
    assert running() == LIBRARY


def test_the_first_refresh_after_an_outage_is_answered(daemon, started, monkeypatch):
    gemmtune.refresh()
    slow_down(daemon, monkeypatch)
    monkeypatch.setattr(client, "PROBE_GAP_S", 0.01)
    assert not gemmtune.refresh()
    daemon.misbehave = None
    eventually(lambda: winners._table.client._probe.done())
    monkeypatch.setattr(client, "NETWORK_WAIT_S", 30)
    daemon.block(16, tuned())
    daemon.publish({16: tuned(1)})
    assert (gemmtune.refresh(), running()) == (True, tuned(1))


@pytest.mark.parametrize("then", ["quick", "slow"])
@pytest.mark.parametrize("ranks", [1, 3])
def test_the_first_refresh_takes_the_blocks_of_a_daemon_that_had_never_answered(
    daemon, ranks, then, monkeypatch
):
    monkeypatch.setattr(client, "NETWORK_WAIT_S", 0.25)
    monkeypatch.setattr(client, "PROBE_GAP_S", 0.01)
    daemon.misbehave = lambda handler: time.sleep(0.3)  # and then it hangs up
    sites = [SITE, Site("dense", "bfloat16", None, 24, 32)]
    with SimulatedJob(ranks) as job:
        assert [job.choices(site, 16) for site in sites] == [[LIBRARY] * ranks] * 2
        eventually(lambda: len(daemon.requests[-1].queries) == len(sites))
        daemon.block(16, LIBRARY)
        delay_s = 0.3 if then == "slow" else 0
        daemon.misbehave = lambda it: time.sleep(delay_s) or it.answer(daemon.requests[-1])
        eventually(lambda: any(table.client.is_answered for table in job.tables.values()))
        assert job.refresh(wait=False) == [True] * ranks
        assert LIBRARY not in [choice for site in sites for choice in job.choices(site, 16)]


def test_a_warning_s_kind_does_not_depend_on_its_wording(caplog):
    warn = client.Client().warn
    warn("winner load", "winners do not load")
    warn("winner load", "worded otherwise")
    warn("default load", "winners do not load")
    assert [said.partition(";")[0] for said in warnings_in(caplog)] == [
        "gemmtune: winners do not load"
    ] * 2


def test_a_refresh_that_waits_asks_a_slow_daemon(daemon, started, monkeypatch):
    slow_down(daemon, monkeypatch)
    assert not gemmtune.refresh()
    daemon.publish({16: tuned(1)})
    assert (gemmtune.refresh(wait=True), running()) == (True, tuned(1))


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_daemon_that_is_always_slow_delivers_its_blocks(daemon, ranks, monkeypatch):
    winner = Candidate("triton.pointer", TritonKernel(tma=False).space(SITE, CPU)[0])
    daemon.publish({16: winner})
    with SimulatedJob(ranks) as job:
        assert job.choices(SITE, 16) == [winner] * ranks
        slow_down(daemon, monkeypatch)
        job.refresh(wait=False)
        daemon.block(16, winner)
        eventually(lambda: any(job.refresh(wait=False)))
        assert job.choices(SITE, 16) == [LIBRARY] * ranks


def test_a_silent_daemon_costs_a_job_one_patient_wait(daemon, monkeypatch):
    waits, wait = [], client._Budget.wait
    with SimulatedJob(3) as job:
        job.choices(SITE, 16)
        daemon.misbehave = lambda handler: daemon.closing.wait()
        monkeypatch.setattr(client, "NETWORK_WAIT_S", 0.02)
        monkeypatch.setattr(client, "PATIENT_WAIT_S", 0.05)
        monkeypatch.setattr(client._Budget, "wait", lambda *a: waits.append(a) or wait(*a))
        for patient in (True, True, False, True, True):
            assert job.refresh(wait=patient) == [False] * 3
    assert len(waits) == 1


def test_each_kind_of_failure_has_one_warning(daemon, monkeypatch, caplog):
    def refuse(*args):
        raise CompileError("too large")

    daemon.report_status = 403
    monkeypatch.setattr(TritonKernel, "load", refuse)
    daemon.publish({16: tuned(), 64: Candidate("os.system", {})})
    call()
    call(n=32)
    eventually(lambda: len(warnings_in(caplog)) == 3)
    (failed := Future()).set_result("ptxas died")
    monkeypatch.setattr(
        async_compile, "prepare", lambda _, c, __: [failed] if c == tuned(1) else []
    )
    daemon.publish({16: tuned(1)})
    gemmtune.refresh(wait=True)
    daemon.misbehave = lambda handler: handler.reply(b"{}", 500)
    gemmtune.refresh()
    gemmtune.refresh()
    said = warnings_in(caplog)
    kinds = ("cannot report", "are outside", "do not load", "do not compile", "cannot get winners")
    assert [sum(kind in it for it in said) for kind in kinds] == [1] * len(said)
    assert ["default kernels" in it for it in said] == [False] * 4 + [True]


def test_a_daemon_that_goes_down_costs_one_warning_in_all(daemon, started, caplog):
    daemon.shutdown()
    daemon.server_close()
    eventually(lambda: call() or warnings_in(caplog))
    gemmtune.refresh()
    call(n=8)
    assert len(warnings_in(caplog)) == 1
