import threading
from types import SimpleNamespace

import pytest

from gemmtune.core.problem import Site
from gemmtune.core.wire import to_data
from gemmtune.daemon import parse_cache, preload
from gemmtune.daemon.preload import Preloader
from gemmtune.db import lookup, rows
from gemmtune.db.winner_cache import WinnerCache
from support.stored import FAST, FASTER, GPU, served, site, winner


def test_a_first_lookup_reads_no_winner_and_checks_no_site(store, monkeypatch):
    cache, sites = WinnerCache(), parse_cache.ParseCache(Site)
    preloader = Preloader(store.database, cache, sites, lambda: [GPU], threading.Event())

    def after_preloading():
        preloader.catch_up()
        with monkeypatch.context() as patch:
            patch.delattr(lookup, "read_entries")
            patch.delattr(parse_cache, "from_data")
            assert sites.read(to_data(site(2))) == site(2)
            return [served(store, n, cache=cache) for n in (1, 2)]

    for n in (1, 2):
        store.promote(winner(FAST, n))
    assert after_preloading() == [FAST, FAST]
    store.promote(winner(FASTER, 2))
    assert after_preloading() == [FAST, FASTER]
    store.block(winner(FASTER, 2), "wrong")
    assert after_preloading() == [FAST, FAST]


@pytest.mark.parametrize("is_asked", [False, True])
def test_it_reads_only_what_changed_and_rests_only_for_lookups(store, monkeypatch, is_asked):
    rests_s, sites = [], parse_cache.ParseCache(Site)
    stop = SimpleNamespace(wait=rests_s.append)
    preloader = Preloader(store.database, WinnerCache(), sites, lambda: [GPU], stop)
    preloader.catch_up()
    monkeypatch.delattr(lookup, "sites_won")
    monkeypatch.setattr(preload, "IDLE_S", 600)
    with store.database.write() as connection:
        rows.put_winners(connection, [winner(FAST, n + 1) for n in range(2 * preload.BATCH)])
    if is_asked:
        preloader.give_way()
    assert (preloader.catch_up(), preloader.catch_up()) == (True, False)
    assert [rest_s > 0 for rest_s in rests_s] == [is_asked] * 2
