import dataclasses
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from sqlalchemy import Engine, event

from gemmtune.core.epilogue import Epilogue
from gemmtune.core.errors import InputError, StoreError
from gemmtune.core.problem import Load, Problem, Site
from gemmtune.core.results import Candidate, Conditions, Evidence, Trial, Winner
from gemmtune.core.target import CPU, H100, Target
from gemmtune.core.wire import LookupRequest, Query
from gemmtune.db.store import Store

SITE = Site("ragged_m", "bfloat16", None, 64, 32, groups=2, epilogue=Epilogue.identity("float32"))
PROBLEM = Problem.at(SITE, 16)
LOAD = Load(16, (10, 4), "observed", 0.25)
FAMILIES = {"triton": {"triton": "3.6.0"}, "library": {"torch": "2.11"}}
GPU = Target(H100, FAMILIES)
UPGRADED = Target(H100, {**FAMILIES, "triton": {"triton": "3.7.0"}})
TRITON = Candidate("triton.tma", {"block_m": 1, "swap": True, "order": "64"})
LIBRARY = Candidate("library.aten", {})


def ask(store, target, rows=16, site=SITE):
    return store.lookup(LookupRequest(target, (Query(site, rows),))).answers[0]


def test_a_trial_comes_back_whole(store):
    conditions = Conditions(1980, 2619, 41, 350.5, ("power",))
    trial = Trial(PROBLEM, LOAD, GPU, TRITON, "ok", "final", None, (1.5, 2.25), conditions, 0.5)
    store.add_trial(trial)
    (found,) = store.trials(PROBLEM, GPU)
    assert found == trial
    assert found.candidate.key == TRITON.key
    assert (found.load.origin, found.load.weight) == ("observed", 0.25)


def test_any_error_text_is_stored(store):
    error = "'); DROP TABLE trials; --\0\ud800"
    store.add_trial(Trial(PROBLEM, LOAD, GPU, TRITON, "crash", error=error))
    assert store.trials(PROBLEM, GPU)[0].error == "'); DROP TABLE trials; --??"


def test_an_upgrade_drops_only_its_own_familys_trials(store):
    for candidate in (TRITON, LIBRARY):
        store.add_trial(Trial(PROBLEM, LOAD, GPU, candidate, "ok", samples_us=(1.0,)))
    assert [trial.candidate for trial in store.trials(PROBLEM, UPGRADED)] == [LIBRARY]
    assert store.trials(PROBLEM, Target(CPU, FAMILIES)) == []


def test_the_latest_winner_that_holds_is_served(store):
    first = Winner(PROBLEM, GPU, LIBRARY, 9.0, 9.0)
    second = Winner(PROBLEM, GPU, TRITON, 6.0, 9.0, Evidence(LIBRARY, 1.5, 1.4, 1.6, 30))
    store.promote(first)
    store.promote(second)
    assert store.winner(PROBLEM, GPU) == second
    assert store.winner(PROBLEM, UPGRADED) == first
    assert store.winner(Problem.at(SITE, 17), GPU) is None


def test_a_sites_winners_come_by_rising_bucket(store):
    for rows in (64, 8, 16):
        store.promote(Winner(Problem.at(SITE, rows), GPU, TRITON, float(rows)))
    assert [winner.problem.bucket for winner in store.site_winners(SITE, GPU)] == [8, 16, 64]
    answer = ask(store, GPU, rows=13)
    assert (answer.hit, answer.reason) == (True, None)
    assert [entry.bucket for entry in answer.winners] == [8, 16, 64]


@pytest.mark.parametrize(
    ("tuned_on", "target", "rows", "reason"),
    [
        (None, GPU, 16, "never tuned"),
        (GPU, GPU, 0, "tuned for other buckets only (16), not for 1"),
        (GPU, GPU, 17, "tuned for other buckets only (16), not for 24"),
        (GPU, UPGRADED, 16, "the triton family changed: triton was 3.6.0 and is 3.7.0"),
        (GPU, Target(H100, {}), 16, "the triton family is not available here"),
        (Target(CPU, FAMILIES), GPU, 16, f"tuned on cpu, but this is {H100.name}"),
    ],
)
def test_a_miss_says_why(store, tuned_on, target, rows, reason):
    if tuned_on:
        store.promote(Winner(PROBLEM, tuned_on, TRITON, 1.0))
    answer = ask(store, target, rows)
    assert (answer.hit, answer.reason) == (False, reason)
    assert bool(answer.winners) == (tuned_on == target)


def test_a_card_with_less_shared_memory_gets_no_winner(store):
    store.promote(Winner(PROBLEM, GPU, TRITON, 1.0))
    smaller = Target(dataclasses.replace(H100, shared_bytes=101_376), FAMILIES)
    answer = ask(store, smaller)
    assert answer.winners == ()
    assert "101376" in answer.reason


def test_a_batch_takes_three_selects_and_keeps_its_order(store):
    sites = [dataclasses.replace(SITE, n=n) for n in range(1, 65)]
    for site in sites[::2]:
        store.promote(Winner(Problem.at(site, 16), GPU, TRITON, 1.0))
    statements = []

    def record(connection, cursor, statement, *rest):
        statements.append(statement)

    event.listen(Engine, "before_cursor_execute", record)
    try:
        response = store.lookup(LookupRequest(GPU, tuple(Query(site, 16) for site in sites)))
    finally:
        event.remove(Engine, "before_cursor_execute", record)
    assert [answer.hit for answer in response.answers] == [True, False] * 32
    assert sum(statement.startswith("SELECT") for statement in statements) == 3


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
@pytest.mark.parametrize("damage", ["''", "'{}{}'", "'[1]'", "CAST(x'7bff' AS TEXT)"])
def test_a_damaged_winner_is_a_miss_and_spares_the_others(store, damage):
    for rows in (16, 32):
        store.promote(Winner(Problem.at(SITE, rows), GPU, TRITON, 1.0))
    with closing(sqlite3.connect(store.database.path)) as raw, raw:
        raw.execute(f"UPDATE winners SET config = {damage} WHERE bucket = 16")
    assert ask(store, GPU).reason == "the stored winner is damaged"
    assert ask(store, GPU, rows=32).hit
    assert store.winner(PROBLEM, GPU) is None


def test_a_result_that_fails_to_store_leaves_nothing(store, sql):
    with pytest.raises(StoreError):
        store.promote(Winner(PROBLEM, GPU, TRITON, None))
    assert sql("SELECT count(*) FROM sites") == [(0,)]


@pytest.mark.parametrize("place", ["/{}/threads.db", ""])
def test_threads_share_a_store(tmp_path, place):
    def add(index):
        store.add_trial(Trial(PROBLEM, LOAD, GPU, Candidate("triton.tma", {"i": index}), "ok"))
        return len(store.trials(PROBLEM, GPU))

    with Store("sqlite://" + place.format(tmp_path)) as store, ThreadPoolExecutor(8) as pool:
        assert max(pool.map(add, range(40))) == 40


def test_a_winner_promoted_between_two_ranks_lookups_reaches_neither(store):
    store.promote(Winner(PROBLEM, GPU, LIBRARY, 9.0))
    request = LookupRequest(GPU, (Query(SITE, 16), Query(SITE, 64)))
    first = store.lookup(request)
    for rows in (16, 64):
        store.promote(Winner(Problem.at(SITE, rows), GPU, TRITON, 6.0))
    second = store.lookup(dataclasses.replace(request, stamp=first.stamp))
    assert [(a.hit, a.winners) for a in second.answers] == [
        (a.hit, a.winners) for a in first.answers
    ]
    assert (second.stamp, "newer than" in second.answers[1].reason) == (first.stamp, True)
    latest = store.lookup(request)
    assert latest.stamp > first.stamp
    assert [entry.candidate for entry in latest.answers[0].winners] == [TRITON, TRITON]


def test_a_stamp_that_the_database_never_gave_is_refused(store):
    stamp = store.lookup(LookupRequest(GPU, ())).stamp
    for foreign in (stamp + 1, stamp - 1):
        with pytest.raises(InputError, match="another database"):
            store.lookup(LookupRequest(GPU, (), stamp=foreign))


def test_a_writer_is_seen_without_waiting_for_it(store, url):
    with Store(url) as other:
        assert not store.database.has_writer()
        with other.database.write():
            assert store.database.has_writer()
        assert not store.database.has_writer()
