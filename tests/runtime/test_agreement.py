"""The ranks of a job run the same kernels, whatever the daemon, the store or a rank does."""

import contextlib
import threading
import time
from concurrent.futures import Future

import pytest
import torch

from gemmtune.core.errors import CompileError
from gemmtune.core.problem import Site
from gemmtune.core.results import Candidate
from gemmtune.core.target import CPU
from gemmtune.core.wire import Query
from gemmtune.kernels.tl.kernel import TritonKernel
from gemmtune.runtime import (
    async_compile,
    client,
    delegates,
    first_load,
    job_store,
    lookups,
    rendezvous,
    staging,
)
from gemmtune.runtime.sampling import Meter
from service.jobs import SimulatedJob
from support.mock_daemon import eventually, warnings_in

LIBRARY = Candidate("library.aten", {})
RANKS = 3


def site(number=0):
    return Site("dense", "bfloat16", None, 16 + 8 * number, 32)


A, B = (
    Candidate("triton.pointer", config) for config in TritonKernel(tma=False).space(site(), CPU)[:2]
)


@pytest.fixture
def job(daemon):
    with SimulatedJob(RANKS) as simulated:
        yield simulated


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


class Faulty:
    """A rank's connection to the store. `fault(method, key)` runs first, and may answer for it."""

    def __init__(self, store, fault):
        self._store, self._fault = store, fault

    def __getattr__(self, method):
        return lambda key, *rest: (
            self._fault(method, key) or getattr(self._store, method)(key, *rest)
        )


def gone(method, key):
    raise torch.distributed.DistNetworkError("Connection reset by peer")


def test_any_rank_may_be_first_and_each_site_is_asked_for_once(job, daemon):
    daemon.publish({16: A})
    for number, first in enumerate((2, 0, 1)):
        job.choices(site(number), 16, [first])
        daemon.publish({16: B})
    for number in (2, 1, 0, 3):
        assert job.choices(site(number), 16) == [A] * RANKS
    assert len(daemon.requests) == 4
    assert job.refresh() == [True] * RANKS
    assert [job.choices(site(number), 16) for number in range(5)] == [[B] * RANKS] * 5
    assert [len(request.queries) for request in daemon.requests[4:]] == [4, 1]


def test_a_refresh_covers_the_sites_that_only_some_ranks_have_met(job, daemon):
    for rank in range(RANKS):
        job.choices(site(rank), 16, [rank])
    daemon.publish({16: A})
    assert (job.refresh(), job.refresh()) == ([True] * RANKS, [False] * RANKS)
    daemon.publish({16: B})
    assert [job.choices(site(number), 16) for number in range(4)] == [[A] * RANKS] * 4


@pytest.mark.parametrize("fixed", [False, True])
def test_a_late_answer_leaves_all_on_defaults_and_is_waited_for_once(
    job, daemon, fixed, monkeypatch, caplog, request
):
    if fixed:
        request.getfixturevalue("deterministic")
    daemon.publish({16: A})
    daemon.misbehave = lambda handler: daemon.closing.wait()
    monkeypatch.setattr(client, "NETWORK_WAIT_S", 0.05)
    assert job.choices(site(), 16, [1]) == [LIBRARY]
    eventually(lambda: daemon.requests)
    daemon.misbehave = None
    monkeypatch.setattr(client, "NETWORK_WAIT_S", 30)
    assert job.choices(site(), 16) == job.choices(site(1), 16) == [LIBRARY] * RANKS
    assert len(daemon.requests) == 1
    eventually(lambda: job.refresh() and not job.tables[0].lookups.failed)
    assert job.choices(site(), 16) == [LIBRARY if fixed else A] * RANKS
    assert job.choices(site(2), 16) == [A] * RANKS
    assert ["no answer within" in said for said in warnings_in(caplog)] == [True] * RANKS


def test_a_rank_that_is_cut_off_from_the_daemon_is_not_asked_again(job, daemon, monkeypatch):
    daemon.publish({16: A})
    monkeypatch.setattr(job.tables[0].client, "ask", lambda *_: client.Failure("refused"))
    assert job.choices(site(), 16, [0]) == [LIBRARY]
    assert job.refresh() == [True] * RANKS
    daemon.publish({16: B})
    assert (job.refresh(), job.choices(site(), 16)) == ([True] * RANKS, [B] * RANKS)


def test_a_rank_that_stalls_while_it_asks_gets_what_the_others_settled_on(
    job, daemon, monkeypatch, caplog
):
    daemon.publish({16: A})
    daemon.misbehave = lambda handler: daemon.closing.wait() and handler.answer(daemon.requests[0])
    monkeypatch.setattr(lookups, "ASKER_WAIT_S", 0.05)
    monkeypatch.setattr(lookups, "longest_wait_s", lambda sites: 0)
    slow = threading.Thread(target=job.choices, args=(site(), 16, [1]))
    slow.start()
    eventually(lambda: daemon.requests)
    assert job.choices(site(), 16, [0, 2]) == [LIBRARY] * 2
    daemon.closing.set()
    slow.join()
    assert job.choices(site(), 16) == [LIBRARY] * RANKS
    assert ["was silent" in said for said in warnings_in(caplog)] == [True] * RANKS


def test_a_restart_starts_afresh(job, daemon):
    daemon.publish({16: A})
    assert (job.choices(site(), 16), job.refresh()) == ([A] * RANKS, [False] * RANKS)
    daemon.publish({16: B})
    job.restart()
    assert job.choices(site(), 16, [2]) == [B]
    daemon.publish({16: A})
    assert (job.choices(site(), 16), job.refresh()) == ([B] * RANKS, [True] * RANKS)


@pytest.mark.parametrize("first", [[1], [1, 2], [0, 1, 2]], ids=str)
def test_a_restart_is_seen_by_ranks_that_never_ran_before(job, daemon, first, monkeypatch, caplog):
    monkeypatch.setattr(job_store, "HEARTBEAT_WAIT_S", 2)
    daemon.publish({16: A})
    job.choices(site(), 16, [0])
    daemon.block(16, A)
    daemon.publish({16: B})
    job.restart()
    assert job.choices(site(), 16, first) == [B] * len(first)
    daemon.publish({16: B, 1024: A})
    assert job.choices(site(), 16) == [B] * RANKS
    assert (len(daemon.requests), warnings_in(caplog)) == (2, [])


def test_a_rank_whose_connection_is_blocked_still_shows_life(job, daemon):
    daemon.publish({16: A})
    job.choices(site(), 16, [0])
    daemon.publish({16: B})
    job.stores[1] = job.store.clone()
    waiting = threading.Thread(target=job.store.get, args=("what rank 1 sets after its call",))
    waiting.start()
    time.sleep(0.1)
    try:
        assert job.choices(site(), 16, [1]) == [A]
    finally:
        job.stores[1].set("what rank 1 sets after its call", "")
        waiting.join()


def test_a_rank_that_was_taken_for_dead_follows_and_warns_of_what_it_runs(
    job, daemon, monkeypatch, caplog
):
    monkeypatch.setattr(job_store, "HEARTBEAT_WAIT_S", 2)
    daemon.publish({16: A})
    job.choices(site(), 16, [0])
    job.tables[0].lookups.store.close()
    daemon.publish({16: B})
    job.choices(site(), 16, [1])
    assert job.choices(site(1), 16) == [B] * RANKS
    assert ["had restarted" in said for said in warnings_in(caplog)] == [True]
    assert (job.refresh(), job.choices(site(), 16)) == ([True] * RANKS, [B] * RANKS)


def test_a_process_that_outlives_a_restart_leaves_its_successor_alone(job, daemon, caplog):
    daemon.publish({16: A})
    job.choices(site(), 16)
    survivor = job.tables.pop(0)
    job.restart()
    job.choices(site(), 16)
    survivor.choice_for(site(1), 16, CPU)
    survivor.reporter.close()
    assert ["has this one's rank" in said for said in warnings_in(caplog)] == [True]
    assert [table.lookups.join().attempt for table in job.tables.values()] == [1] * RANKS


@pytest.fixture
def waits(monkeypatch):
    """Each wait for other ranks that came to nothing. While `alone`, they are cut short."""
    asked, wait = [], job_store.JobStore.wait

    def spy(self, key, kind, wait_s):
        deadline = time.monotonic() + 60
        while (value := wait(self, key, kind, 0.01)) is None and not spy.alone:
            assert time.monotonic() < deadline
        asked.extend([wait_s] * (value is None))
        return value

    spy.alone, spy.asked = False, asked
    monkeypatch.setattr(job_store.JobStore, "wait", spy)
    return spy


def test_a_refresh_that_some_skip_switches_nothing_and_is_waited_for_once(
    job, daemon, waits, caplog
):
    job.choices(site(), 16)
    daemon.publish({16: A})
    waits.alone = True
    assert [job.refresh([1]) for _ in range(40)] == [[False]] * 40
    assert job.choices(site(), 16) == [LIBRARY] * RANKS
    assert waits.asked[0] == rendezvous.ARRIVAL_WAIT_S > 2 * sum(waits.asked[1:])
    assert ["ranks 0, 2 did not call it" in said for said in warnings_in(caplog)] == [True]
    waits.alone = False
    assert (job.refresh(), job.choices(site(), 16)) == ([True] * RANKS, [A] * RANKS)


@pytest.mark.parametrize(
    ("skipped", "short_s", "quiet_s"), [(1, 1, 1000), (5, 0, 1e-9)], ids=["once", "long ago"]
)
def test_a_late_rank_is_waited_for_after_a_skipped_refresh(
    job, daemon, skipped, short_s, quiet_s, monkeypatch
):
    job.choices(site(), 16)
    monkeypatch.setattr(rendezvous, "SHORT_WAIT_S", 0)
    monkeypatch.setattr(rendezvous, "ARRIVAL_WAIT_S", 0)
    for _ in range(skipped):
        job.refresh([0])
    monkeypatch.setattr(rendezvous, "ARRIVAL_WAIT_S", 30)
    monkeypatch.setattr(rendezvous, "SHORT_WAIT_S", short_s)
    monkeypatch.setattr(rendezvous, "QUIET_S", quiet_s)
    daemon.publish({16: A})

    def refresh(rank, table):
        time.sleep(0.1 * rank)
        return table.switch.refresh(None, True)

    assert (job.each(refresh), job.choices(site(), 16)) == ([True] * RANKS, [A] * RANKS)


def test_ranks_that_were_only_late_are_waited_for_again_but_ever_more_rarely(job, waits):
    waits.alone = True
    for _ in range(20):
        for rank in range(RANKS):
            job.refresh([rank])
    first_rank = waits.asked[::RANKS]
    full = [call for call, wait_s in enumerate(first_rank) if wait_s == rendezvous.ARRIVAL_WAIT_S]
    assert full == [0, 1, 4, 16]


@pytest.mark.parametrize("dying", range(RANKS))
@pytest.mark.parametrize("step", ["_exchange_update", "_vote"])
def test_a_rank_that_dies_in_a_refresh_leaves_the_others_as_they_were(
    job, daemon, dying, step, waits, monkeypatch, caplog
):
    job.choices(site(), 16, [0])
    job.choices(site(), 16)
    daemon.publish({16: A})

    def die(*arguments):
        waits.alone = True
        raise SystemExit

    def refresh(rank, table):
        with contextlib.suppress(SystemExit):
            return table.switch.refresh(None, True)

    monkeypatch.setattr(job.tables[dying].switch, step, die)
    assert job.each(refresh) == [None if rank == dying else False for rank in range(RANKS)]
    assert job.choices(site(), 16) == [LIBRARY] * RANKS
    assert len(warnings_in(caplog)) == RANKS - 1


def test_a_slow_compiler_on_one_rank_is_waited_for_or_holds_all_back(job, daemon, monkeypatch):
    job.choices(site(), 16)
    daemon.publish({16: A})
    compiling, votes = Future(), []
    stage = job.tables[2].switch.stage
    change, prepare = stage._change, stage.prepare

    def slow_change(*arguments):
        (made := change(*arguments)).jobs.append((A, compiling))
        return made

    def finish_after_some_votes(sites, wait):
        votes.append(wait)
        if sum(votes) == 5:
            compiling.set_result(None)
        return prepare(sites, wait)

    monkeypatch.setattr(staging, "SLICE_S", 0.001)
    monkeypatch.setattr(stage, "_change", slow_change)
    monkeypatch.setattr(stage, "prepare", finish_after_some_votes)
    assert (job.refresh(wait=False), job.choices(site(), 16)) == ([False] * 3, [LIBRARY] * 3)
    assert (job.refresh(), job.choices(site(), 16)) == ([True] * 3, [A] * 3)


def test_a_winner_that_one_rank_cannot_compile_runs_on_none(job, daemon, monkeypatch):
    job.choices(site(), 16)
    daemon.publish({16: A, 1024: B})
    failed = Future()
    failed.set_result("ptxas died")
    once = [[failed]]
    monkeypatch.setattr(
        async_compile, "prepare", lambda _, c, __: once.pop() if c == A and once else []
    )
    assert (job.refresh(), job.refresh()) == ([True] * RANKS, [False] * RANKS)
    assert (job.choices(site(), 16), job.choices(site(), 1024)) == ([LIBRARY] * 3, [B] * 3)


def load(table, number=0):
    (record,) = table.states_for([(site(number), 16)], CPU)
    return table.kernels_for(record, torch.device("cpu"), None).choices[16][0]


@pytest.fixture
def loading(monkeypatch):
    """What `before(rank, candidate)` does, a rank does as it loads a Triton kernel."""
    current = threading.local()

    def run(job, before, ranks=None, number=0):
        def load_kernel(kernel, site, config, device):
            before(current.rank, Candidate(kernel.name, config))
            return print

        def load_kernels(rank, table):
            current.rank = rank
            return load(table, number)

        monkeypatch.setattr(TritonKernel, "load", load_kernel)
        return job.each(load_kernels, ranks)

    return run


def test_ranks_that_meet_different_sites_wait_for_each_other_once(
    job, daemon, waits, loading, caplog
):
    daemon.publish({16: A})
    for number in range(6):
        job.choices(site(number), 16)
    waits.alone = True
    for number in range(6):
        assert loading(job, lambda *_: None, [number % RANKS], number) == [A]
    assert (waits.asked, warnings_in(caplog)) == ([first_load.ARRIVAL_WAIT_S], [])


def test_ranks_wait_for_one_that_is_slow_to_fail(job, daemon, loading, monkeypatch, caplog):
    def before(rank, candidate):
        if (rank, candidate) in ((1, A), (2, B)):
            time.sleep(1.5 * (rank == 1))
            raise CompileError("ptxas died")

    daemon.publish({16: A, 24: B})
    job.choices(site(), 16)
    monkeypatch.setattr(first_load, "ARRIVAL_WAIT_S", 1)
    assert loading(job, before) == [LIBRARY] * RANKS
    assert ["do not load" in said for said in warnings_in(caplog)] == [True] * RANKS


def test_a_rank_that_cannot_load_what_others_already_run_says_so_and_a_refresh_mends_it(
    job, daemon, loading, monkeypatch, caplog
):
    def before(rank, candidate):
        if rank == 2:
            raise CompileError("ptxas died")

    daemon.publish({16: A})
    monkeypatch.setattr(first_load, "ARRIVAL_WAIT_S", 0)
    assert loading(job, before, [0, 1]) + loading(job, before, [2]) == [A, A, LIBRARY]
    assert ["had begun to run" in said for said in warnings_in(caplog)] == [False, True]
    assert (job.refresh(), job.choices(site(), 16)) == ([True] * RANKS, [LIBRARY] * RANKS)


def test_a_group_switches_without_the_other_ranks(job, daemon):
    job.choices(site(), 16)
    daemon.publish({16: A})
    assert job.refresh([0, 2], group=(0, 2)) == [True, True]
    daemon.publish({16: B})
    assert job.choices(site(), 16) == job.choices(site(1), 16) == [A, LIBRARY, A]
    assert (job.refresh(), job.choices(site(1), 16)) == ([True] * RANKS, [B] * RANKS)


def test_one_deterministic_rank_fixes_the_winners_of_all_but_not_against_a_block(
    job, daemon, monkeypatch
):
    daemon.publish({16: A})
    job.choices(site(), 16)
    daemon.publish({16: B})
    flags = threading.local()
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: flags.fixed)

    def refresh(rank, table):
        flags.fixed = rank == 1
        return table.switch.refresh(None, True)

    assert (job.each(refresh), job.choices(site(1), 16)) == ([False] * RANKS, [A] * RANKS)
    daemon.block(16, A)
    assert job.each(refresh) == [True] * RANKS
    assert [job.choices(site(number), 16) for number in range(3)] == [[LIBRARY] * RANKS] * 3


@pytest.mark.parametrize("fault", ["gone", "stuck", "bytes", "none"])
def test_a_store_that_fails_costs_one_warning_and_leaves_the_ranks_alike(
    job, daemon, fault, monkeypatch, caplog
):
    daemon.publish({16: A})
    job.choices(site(), 16)
    job.choices(site(1), 16, [0])
    daemon.publish({16: B})
    eventually(lambda: all(it.name != "gemmtune-heartbeat" for it in threading.enumerate()))
    calls = []
    faults = {
        "gone": gone,
        "stuck": lambda *_: daemon.closing.wait(),
        "bytes": lambda *_: b"\x80\x04 a pickle?",
        "none": lambda *_: object(),
    }
    for rank in range(RANKS):
        job.stores[rank] = Faulty(job.store, lambda *a: calls.append(a) or faults[fault](*a))
    monkeypatch.setattr(job_store, "STORE_WAIT_S", 0.2 if fault == "stuck" else 30)
    assert job.choices(site(1), 16) == job.choices(site(2), 16) == [A] * RANKS
    assert job.refresh() == job.refresh() == [False] * RANKS
    assert job.choices(site(), 16) == [A] * RANKS
    assert ["torch.distributed's store" in said for said in warnings_in(caplog)] == [True] * RANKS
    assert fault not in ("gone", "stuck") or len(calls) <= RANKS


@pytest.mark.parametrize("outlasts", [False, True], ids=["briefly", "for too long"])
def test_a_store_that_stalls_after_a_vote_is_outwaited_or_the_doubt_is_told(
    job, daemon, outlasts, monkeypatch, caplog
):
    job.choices(site(), 16)
    daemon.publish({16: A})
    switch, resumed, stalled = job.tables[0].switch, threading.Event(), threading.Event()
    vote = switch._vote

    def stall(method, key):
        if method == "compare_set" and key.endswith("/outcome") and not stalled.is_set():
            stalled.set()
            resumed.wait(30 if outlasts else 1.5)

    def vote_and_stall(*arguments):
        job.stores[0] = Faulty(job.store, stall)
        return vote(*arguments)

    def vote_later(*arguments, vote=job.tables[1].switch._vote):
        stalled.wait(30)
        return vote(*arguments)

    monkeypatch.setattr(switch, "_vote", vote_and_stall)
    monkeypatch.setattr(job.tables[1].switch, "_vote", vote_later)
    monkeypatch.setattr(job_store, "STORE_WAIT_S", 1)
    monkeypatch.setattr(rendezvous, "VERDICT_WAIT_S", 0 if outlasts else 60)
    assert job.refresh() == [not outlasts, True, True]
    assert ["may have switched" in said for said in warnings_in(caplog)] == [True] * outlasts
    resumed.set()
    eventually(lambda: not outlasts or job.tables[0].lookups.store._stuck.done())
    assert (job.refresh(), job.choices(site(), 16)) == ([outlasts] * RANKS, [A] * RANKS)


@pytest.mark.parametrize("nonsense", ["\x00", "[1, 99]", "{}", '{"outcome": {}, "sites": "[]"}'])
def test_nonsense_in_the_store_is_left_behind_by_a_refresh(job, daemon, nonsense, caplog):
    daemon.publish({16: A})
    job.choices(site(), 16)
    job.refresh()
    job.choices(site(1), 16, [0])
    for key in job.store.list_keys():
        job.store.set(key, nonsense)
    daemon.publish({16: B})
    assert job.choices(site(1), 16) == [A] * RANKS
    assert (job.refresh(), job.choices(site(2), 16)) == ([True] * RANKS, [B] * RANKS)
    assert ["unusable" in said or "missing" in said for said in warnings_in(caplog)] == [True] * 2


def test_a_table_larger_than_one_of_the_stores_values_is_shared(job, daemon, monkeypatch):
    monkeypatch.setattr(job_store, "PIECE", 300)
    daemon.publish({16: A})
    assert job.choices(site(), 16) == [A] * RANKS
    job.choices(site(1), 16, [2])
    daemon.publish({16: B})
    assert (job.refresh(), job.choices(site(1), 16)) == ([True] * RANKS, [B] * RANKS)
    assert max(len(job.store.get(key)) for key in job.store.list_keys() if "update" in key) <= 300


def test_refreshes_do_not_fill_the_store(job, daemon, waits):
    def keys_after(rounds):
        for number in range(rounds):
            daemon.publish({16: (A, B)[number % 2]})
            waits.alone = True
            job.refresh([0])
            waits.alone = False
            job.refresh()
        return job.store.num_keys()

    job.choices(site(), 16)
    assert keys_after(2) == keys_after(10)


def test_few_ranks_report_for_all_and_a_miss_is_sent_once(daemon, monkeypatch):
    monkeypatch.setattr(delegates, "REPORTERS", 2)

    def run(rank, table):
        (record,) = table.states_for([(site(), 16)], CPU)
        table.reporter.miss(record.target, Query(site(), 1000))
        table.reporter.watch(meter := Meter(site(), record.target, 16, calls=1))
        return meter

    def counted():
        return sum(sample.calls for seen in daemon.observations for sample in seen.samples)

    with SimulatedJob(5) as job:
        meters = job.each(run)
        eventually(lambda: all(meter.reported for meter in meters) and len(daemon.requests) == 2)
        assert len(daemon.observations) == 2
        before = counted()
        for meter in meters:
            meter.calls += 10
        eventually(lambda: all(meter.reported == 11 for meter in meters))
    assert counted() - before == 50
    assert [request.queries[0].rows for request in daemon.requests] == [16, 1000]


def test_the_jobs_own_work_does_not_count_against_the_deadline(daemon, monkeypatch, caplog):
    def slowly(convert):
        return lambda *arguments: time.sleep(0.6) or convert(*arguments)

    monkeypatch.setattr(client, "NETWORK_WAIT_S", 0.5)
    monkeypatch.setattr(client, "to_data", slowly(client.to_data))
    monkeypatch.setattr(client, "from_data", slowly(client.from_data))
    monkeypatch.setattr(client, "_exchange", lambda *_: b'{"answers": [{"hit": false}]}')
    with SimulatedJob(1) as job:
        job.choices(site(), 16)
    assert warnings_in(caplog) == []


def test_nor_does_the_work_of_reading_a_database():
    def compute():
        while time.thread_time() < 0.4:
            pass
        return "read"

    assert client._Budget(0.3).wait(compute) == "read"


def test_two_thousand_sites_switch(daemon):
    sites = [(site(number), 16) for number in range(2000)]
    with SimulatedJob(2) as job:
        job.each(lambda rank, table: table.states_for(sites[rank::2], CPU))
        daemon.publish({16: A})
        assert job.refresh(wait=False) == [True, True]
        for table in job.tables.values():
            assert [record.winners for record in table.states.values()] == [{16: A}] * 1000
    assert sum(len(request.queries) for request in daemon.requests) == 2 * 2000
