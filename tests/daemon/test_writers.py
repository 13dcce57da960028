"""A hit never waits for a writer. Here the writer stays until the answers have come."""

import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from gemmtune.core.wire import LookupRequest, ObservationRequest, Query, Sample, to_data
from gemmtune.daemon import backlog
from gemmtune.daemon.http import lookup
from gemmtune.db.store import Store
from support.stored import EVEN, FAST, GPU, report, served, site, stamp_of, winner


def ask(daemon, *sizes, **options):
    body = to_data(LookupRequest(GPU, tuple(Query(site(n), 64) for n in sizes)))
    return daemon.post("/v1/lookup", json=body, timeout=20, **options).json()["answers"]


@pytest.fixture(params=["this process", "another"])
def writing(request, store):
    with Store(f"sqlite:///{store.database.path}") as other:
        yield (store if request.param == "this process" else other).database.write


@pytest.mark.parametrize("route", ["shared", "large", "plain"])
def test_a_hit_beside_a_miss_is_answered_and_the_miss_is_queued_later(
    daemon, store, writing, until, monkeypatch, route
):
    store.promote(winner())
    if route == "large":
        monkeypatch.setattr(lookup, "SMALL_BYTES", 0)
    if route == "plain":
        monkeypatch.setattr(lookup.SharedLookups, "_parse", lambda self, body: None)
    with writing():
        for _ in range(2):
            hit, miss = ask(daemon, 64, 8)
            assert (hit["hit"], miss["reason"]) == (True, "never tuned; waiting to be queued")
    assert until(lambda: served(store, 8)) == FAST
    assert len(daemon.get("/v1/jobs").json()["jobs"]) == 1


def test_a_hit_does_not_wait_behind_misses_and_reports(daemon, store, until, monkeypatch):
    store.promote(winner())
    monkeypatch.setattr(lookup, "SMALL_BYTES", 0)
    arrived, observe = threading.Semaphore(0), Store.observe
    monkeypatch.setattr(Store, "observe", lambda *it: arrived.release() or observe(*it))
    seen = to_data(report(Sample(64, EVEN)))
    with ThreadPoolExecutor(50) as pool, store.database.write():
        waiting = [pool.submit(ask, daemon, n) for n in range(1, 9)]
        waiting += [pool.submit(daemon.post, "/v1/observations", json=seen) for _ in range(40)]
        assert all(arrived.acquire(timeout=60) for _ in range(40))  # all of Starlette's threads
        assert [answer["hit"] for answer in ask(daemon, 64, 1)] == [True, False]
        assert not any(request.done() for request in waiting)


def test_a_miss_alone_waits_for_a_writer_only_briefly(daemon, store, monkeypatch):
    monkeypatch.setattr(backlog, "BRIEF_S", 0.01)
    monkeypatch.setattr(backlog, "MAX_QUEUED", 2)
    with store.database.write():
        reasons = [ask(daemon, n)[0]["reason"].partition("; ")[2] for n in (1, 2, 3)]
    assert reasons == [*["waiting to be queued"] * 2, "not queued: too many misses are waiting"]


def test_the_winners_of_other_buckets_do_not_wait_either(daemon, store):
    lender = winner()
    store.promote(
        dataclasses.replace(lender, problem=dataclasses.replace(lender.problem, bucket=48))
    )
    with store.database.write():
        (miss,) = ask(daemon, 64)
    assert (miss["hit"], len(miss["winners"])) == (False, 1)


def test_a_job_that_only_asks_for_the_stamp_does_not_wait(daemon, store):
    with store.database.write():
        heard = daemon.post(
            "/v1/observations", json=to_data(ObservationRequest(GPU, ())), timeout=20
        )
    assert heard.json()["stamp"] == stamp_of(store)
