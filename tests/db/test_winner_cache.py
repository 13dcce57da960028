"""Winners kept in memory must answer exactly as the database does."""

import random
from concurrent.futures import ThreadPoolExecutor

from gemmtune.core.results import Candidate
from gemmtune.core.wire import LookupRequest, Query
from gemmtune.db import lookup, marks, rows
from gemmtune.db import winner_cache as module
from gemmtune.db.winner_cache import WinnerCache
from support.stored import FAST, FASTER, GPU, UPGRADED, looked_up, served, site, stamp_of, winner

QUERIES = tuple(Query(site(n), 64) for n in range(1, 6))


def test_any_history_reads_the_same_at_any_stamp(store, monkeypatch):
    monkeypatch.setattr(module, "MAX_ENTRIES", 60)
    chance, cache, stamps, promoted = random.Random(0), WinnerCache(), [stamp_of(store)], []
    quick_ones = 0
    for step in range(120):
        if (draw := chance.random()) < 0.8 or not promoted:
            candidate = Candidate("triton.tma", {"step": step})
            promoted.append(winner(candidate, chance.randint(1, 5), chance.choice((GPU, UPGRADED))))
            store.promote(promoted[-1])
        elif draw < 0.9:
            store.block(promoted[-1], "wrong")
        else:
            with store.database.write() as connection:
                marks.add(connection, [*map(rows.choice_of, promoted)])
        stamps.append(stamp_of(store))
        for _ in range(chance.randrange(4)):
            stamp = chance.choice((None, None, chance.choice(stamps[-4:])))
            request = LookupRequest(chance.choice((GPU, UPGRADED)), QUERIES, stamp=stamp)
            if chance.random() < 0.3:
                store.set_policy(validated_only=chance.random() < 0.3)
            validated = chance.choice((None, None, False))
            expected = looked_up(store, request, validated=validated)
            for _ in range(2):
                quick = lookup.from_memory(store.database, request, cache)
                quick_ones += quick is not None
                assert quick is None or quick.response() == store.lookup(request)
                assert looked_up(store, request, cache, validated) == expected
    assert bool(quick_ones) == bool(store.database.path)


def test_a_full_cache_forgets_the_sites_that_were_asked_for_longest_ago(store, sql, monkeypatch):
    monkeypatch.setattr(module, "MAX_ENTRIES", 30)
    cache, numbers = WinnerCache(), range(1, 41)
    for n in numbers:
        store.promote(winner(FAST, n))
    for n in numbers:
        assert served(store, n, cache=cache) == served(store, 1, cache=cache) == FAST
    sql("UPDATE winners SET kernel = 'read.again'")
    newest_first = [1, *numbers[:0:-1]]
    kept = [n for n in newest_first if served(store, n, cache=cache) == FAST]
    assert 2 <= len(kept) <= 30
    assert kept == newest_first[: len(kept)]


def test_a_promotion_drops_only_its_own_site(store, sql):
    cache = WinnerCache()
    store.promote(winner(FAST, n=1))
    assert (served(store, 1, cache=cache), served(store, 2, cache=cache)) == (FAST, None)
    sql("UPDATE winners SET kernel = 'read.again'")
    store.promote(winner(FASTER, n=2))
    assert (served(store, 1, cache=cache), served(store, 2, cache=cache)) == (FAST, FASTER)


def test_another_sites_promotion_leaves_a_hit_in_memory(store):
    cache, request = WinnerCache(), LookupRequest(GPU, QUERIES[:1])
    store.promote(winner(FAST, n=1))
    looked_up(store, request, cache)
    store.promote(winner(FAST, n=2))
    quick = lookup.from_memory(store.database, request, cache)
    assert (quick and quick.response()) == (store.database.path and store.lookup(request))
    store.promote(winner(FASTER, n=1))
    assert lookup.from_memory(store.database, request, cache) is None


def test_a_restored_database_is_read_again(store, sql):
    cache = WinnerCache()
    for candidate in (FAST, FASTER):
        store.promote(winner(candidate))
    assert served(store, cache=cache) == FASTER
    sql("DELETE FROM winners WHERE id = 2")
    sql("UPDATE clock SET tick = 1")
    assert served(store, cache=cache) == FAST


def test_readers_that_race_a_writer_get_the_winner_of_their_stamp(store):
    cache, first, last = WinnerCache(), stamp_of(store), 40

    def read():
        step = 0
        while step < last:
            response = looked_up(store, LookupRequest(GPU, QUERIES[:1]), cache)
            step = response.stamp - first
            steps = [entry.candidate.config["step"] for entry in response.answers[0].winners]
            assert steps == ([step] if step else [])

    with ThreadPoolExecutor(3) as pool:
        readers = [pool.submit(read) for _ in range(3)]
        for step in range(1, last + 1):
            store.promote(winner(Candidate("triton.tma", {"step": step}), n=1))
    for reader in readers:
        reader.result()
