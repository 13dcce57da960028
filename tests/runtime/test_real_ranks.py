"""Ranks as processes, with gloo on a store that outlives them, and their forked workers."""

import multiprocessing
import os
import signal
import time
import traceback

import pytest
import torch
import torch.distributed as dist

import gemmtune
from gemmtune.core.errors import CompileError
from gemmtune.core.problem import Problem, Site
from gemmtune.core.results import Candidate, Winner
from gemmtune.core.target import CPU
from gemmtune.db.store import Store
from gemmtune.kernels import registry
from gemmtune.kernels.tl.kernel import TritonKernel
from gemmtune.runtime import first_load, job_store, reporting, winners
from service.jobs import serve_store
from support.mock_daemon import eventually, warnings_in

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

SITE = Site("dense", "bfloat16", None, 16, 32, b_major="n")
A, B = (Candidate("triton.pointer", it) for it in TritonKernel(tma=False).space(SITE, CPU)[:2])
LIBRARY = Candidate("library.aten", {})

forking = multiprocessing.get_context("fork")
launched, unloadable = [], set()


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """Triton's kernels only say that they ran. Those in `unloadable` do not load."""

    def load(self, site, config, device):
        if (candidate := Candidate(self.name, config)) in unloadable:
            raise CompileError("out of memory")
        return lambda *_: launched.append(candidate) or [torch.empty(16, 16)]

    monkeypatch.setattr(TritonKernel, "load", load)


def call():
    """The kernel that a real call runs."""
    launched.clear()
    gemmtune.mm(torch.ones(16, 32).bfloat16(), torch.ones(32, 16).bfloat16())
    return launched[0] if launched else LIBRARY


class Process:
    """A forked process that runs the functions that it is sent, one at a time."""

    def __init__(self):
        self._pipe, theirs = forking.Pipe()
        self._process = forking.Process(target=self._serve, args=(theirs,))
        self._process.start()

    @staticmethod
    def _serve(pipe):
        while True:
            function, *arguments = pipe.recv()
            try:
                pipe.send((True, function(*arguments)))
            except Exception:
                pipe.send((False, traceback.format_exc()))

    def send(self, *order):
        self._pipe.send(order)

    def result(self):
        assert self._pipe.poll(60)
        succeeded, value = self._pipe.recv()
        assert succeeded, value
        return value

    def __call__(self, *order):
        self.send(*order)
        return self.result()

    def kill(self):
        self._process.kill()
        self._process.join()


@pytest.fixture
def fork():
    started = []
    yield lambda: started.append(Process()) or started[-1]
    for process in started:
        process.kill()


@pytest.fixture
def start(fork):
    """Start a rank of two as torchrun does, which counts no restart after a change of members."""
    store = serve_store()
    launcher = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "WORLD_SIZE": "2"}
    launcher |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "TORCHELASTIC_RESTART_COUNT": "0"}
    launcher |= {"GLOO_SOCKET_IFNAME": "lo", "TORCH_GLOO_LAZY_INIT": "1"}  # no barrier, like NCCL

    def start_rank(rank, has_group=True):
        process = fork()
        process(set_environment, launcher | {"RANK": str(rank), "GROUP_RANK": str(rank)})
        if has_group:
            process(dist.init_process_group, "gloo")
        return process

    yield start_rank
    del store


def set_environment(variables):
    os.environ.update(variables)


def break_kernel(candidate):
    unloadable.add(candidate)


def together(ranks, *order):
    for rank in ranks:
        rank.send(*order)
    return [rank.result() for rank in ranks]


def call_after(seconds):
    time.sleep(seconds)
    return call()


@pytest.mark.parametrize("delay_s", [0, 0.5], ids=["first", "last"])
def test_a_winner_that_one_rank_cannot_load_runs_on_none_from_the_first_call(
    daemon, start, delay_s, monkeypatch
):
    monkeypatch.setattr(first_load, "ARRIVAL_WAIT_S", 30)
    daemon.publish({16: A, 24: B})
    healthy, faulty = ranks = start(0), start(1)
    faulty(break_kernel, A)
    healthy.send(call_after, 0.5 - delay_s)
    faulty.send(call_after, delay_s)
    assert [rank.result() for rank in ranks] == [B, B]
    together(ranks, gemmtune.refresh)
    assert together(ranks, call) == [B, B]


@pytest.mark.parametrize("when", ["first", "late"])
def test_a_default_that_one_rank_cannot_load_gives_way_on_all(daemon, start, when, monkeypatch):
    monkeypatch.setattr(first_load, "ARRIVAL_WAIT_S", 600)  # no rank waits at an untuned site
    monkeypatch.setenv("GEMMTUNE_KERNEL", "triton")
    default = winners.choose(SITE, 16, CPU, None, {})[0]
    assert default.family == "triton"
    ranks = start(0), start(1)
    ranks[1](break_kernel, default)
    if when == "first":
        assert ranks[1](call) == LIBRARY
    else:
        assert [rank(call) for rank in ranks] == [default, LIBRARY]
        assert together(ranks, gemmtune.refresh) == [True, True]
    assert together(ranks, call) == [LIBRARY, LIBRARY]
    assert together(ranks, gemmtune.refresh) == [False, False]


def test_sites_met_before_the_group_are_agreed_on_once_it_exists(daemon, start):
    ranks = start(0, has_group=False), start(1, has_group=False)
    for rank, winner in zip(ranks, (A, B), strict=True):
        daemon.publish({16: winner})
        assert rank(call) == winner
    together(ranks, dist.init_process_group, "gloo")
    assert together(ranks, call) == [B, B]


def test_a_new_group_keeps_the_blocks_if_the_daemon_is_down(daemon, start):
    daemon.block(16, LIBRARY)
    ranks = start(0, has_group=False), start(1, has_group=False)
    before = together(ranks, call)
    daemon.misbehave = lambda handler: handler.reply(b"{}", 500)
    together(ranks, dist.init_process_group, "gloo")
    assert together(ranks, call) == before
    assert LIBRARY not in before


def test_a_block_that_one_rank_knew_before_the_group_holds_and_spreads(daemon, start):
    daemon.block(16, LIBRARY)
    knowing, other = ranks = start(0, has_group=False), start(1, has_group=False)
    replacement = knowing(call)
    daemon.misbehave = lambda handler: handler.reply(b"{}", 500)
    together(ranks, dist.init_process_group, "gloo")
    other(call)
    assert knowing(call) == replacement != LIBRARY
    together(ranks, gemmtune.refresh)
    assert together(ranks, call) == [replacement] * 2


def test_a_new_group_keeps_winners_that_a_lost_database_lacks(daemon, start):
    daemon.publish({16: A})
    ranks = start(0, has_group=False), start(1, has_group=False)
    assert together(ranks, call) == [A, A]
    daemon.lose("second")
    together(ranks, dist.init_process_group, "gloo")
    assert together(ranks, call) == [A, A]


def test_a_rank_that_has_ended_cleanly_is_not_waited_for(daemon, start, monkeypatch):
    monkeypatch.setattr(job_store, "HEARTBEAT_WAIT_S", 600)
    first, second = start(0), start(1)
    first(call)
    first(dist.destroy_process_group)
    assert second(call) == LIBRARY


def test_a_restart_that_no_node_counts_does_not_serve_a_blocked_kernel(daemon, start, monkeypatch):
    monkeypatch.setattr(job_store, "HEARTBEAT_WAIT_S", 2)
    monkeypatch.setattr(first_load, "ARRIVAL_WAIT_S", 0)
    daemon.publish({16: A})
    dead = start(0), start(1)
    assert dead[0](call) == A
    for rank in dead:
        rank.kill()
    daemon.block(16, A)
    daemon.publish({16: B})
    assert [start(rank)(call) for rank in (1, 0)] == [B, B]


def start_worker():
    global worker
    worker = Process()
    return worker._process.pid


def ask_worker():
    return worker(call)


@pytest.mark.parametrize("is_idle", [False, True], ids=["busy", "idle"])
@pytest.mark.parametrize("parent", ["rank", "refreshed"])
def test_a_forked_worker_leaves_a_blocked_kernel_and_takes_no_other_winner(
    daemon, start, fork, parent, is_idle, monkeypatch
):
    monkeypatch.setattr(reporting, "FIRST_GAP_S", 0.05)
    monkeypatch.setattr(first_load, "ARRIVAL_WAIT_S", 0)
    daemon.publish({16: A})
    process = start(0) if parent == "rank" else fork()
    assert process(call) == A
    if parent == "refreshed":
        process(gemmtune.refresh)
    pid = process(start_worker)
    try:
        assert is_idle or process(ask_worker) == A
        daemon.publish({16: B})
        daemon.block(16, A)
        eventually(lambda: is_idle or process(ask_worker) != A)
        assert process(ask_worker) == LIBRARY
    finally:
        os.kill(pid, signal.SIGKILL)


def test_a_forked_worker_hears_of_a_block_from_the_database_too(fork, monkeypatch):
    monkeypatch.setattr(winners, "DATABASE_POLL_S", 0.05)
    winner = Winner(Problem(SITE, 16), registry.target_for(CPU), A, 1.0)
    with Store(os.environ["GEMMTUNE_DB"]) as store:
        store.promote(winner)
    assert call() == A
    worker = fork()
    assert worker(call) == A
    with Store(os.environ["GEMMTUNE_DB"]) as store:
        store.block(winner, "NaN")
    eventually(lambda: worker(call) == LIBRARY)


def test_under_mpi_a_refresh_leaves_blocked_kernels_and_one_warning_says_what_to_do(
    daemon, monkeypatch, caplog
):
    """No wheel of torch has MPI, so a group of imagined ranks goes by its name."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    monkeypatch.setattr(dist, "get_backend", lambda: "mpi")
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        daemon.publish({16: A})
        assert call() == A
        daemon.publish({16: B})
        assert (gemmtune.refresh(wait=True), call()) == (False, A)
        assert ["with gloo or nccl" in said for said in warnings_in(caplog)] == [True]
        daemon.block(16, A)
        assert (gemmtune.refresh(), call()) == (True, LIBRARY)
    finally:
        dist.destroy_process_group()
