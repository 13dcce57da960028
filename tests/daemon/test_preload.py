from gemmtune.core.problem import Site
from gemmtune.core.wire import to_data
from gemmtune.daemon import known as module
from gemmtune.daemon.preload import Preloader
from gemmtune.db import lookup
from gemmtune.db.recall import Recall
from support.stored import FAST, FASTER, GPU, served, site, winner


def test_a_first_lookup_reads_no_winner_and_checks_no_site(store, monkeypatch):
    recall, known = Recall(), module.Known(Site)
    preloader = Preloader(store.database, recall, known, lambda: [GPU])

    def after_preloading():
        preloader.catch_up()
        with monkeypatch.context() as patch:
            patch.delattr(lookup, "read_entries")
            patch.delattr(module, "from_data")
            assert known.read(to_data(site(2))) == site(2)
            return [served(store, n, recall=recall) for n in (1, 2)]

    for n in (1, 2):
        store.promote(winner(FAST, n))
    assert after_preloading() == [FAST, FAST]
    store.promote(winner(FASTER, 2))
    assert after_preloading() == [FAST, FASTER]
    store.block(winner(FASTER, 2), "wrong")
    assert after_preloading() == [FAST, FAST]
