"""An operator's block holds on its device model whatever the versions, by every route."""

import dataclasses
import subprocess
import sys

import pytest

from gemmtune.core import snapshot as files
from gemmtune.core.errors import InputError
from gemmtune.core.target import H100, Device
from gemmtune.core.wire import Blocked
from gemmtune.daemon import blocking
from gemmtune.db import snapshots, validations
from gemmtune.db.rollback import roll_back
from gemmtune.db.store import Store
from gemmtune.search.trials import TrialLog
from support.stored import (
    FAST,
    GPU,
    LIBRARY,
    UPGRADED,
    answer,
    served,
    stamp_of,
    task,
    winner,
)

OTHER_GPU = dataclasses.replace(UPGRADED, device=Device("NVIDIA H200", 90, 132))
BLOCKED = (Blocked(64, FAST),)


def block(store):
    return blocking.block_config(store, files.Block(task().problem, GPU, FAST), "NaN")


def test_it_holds_for_versions_that_come_later(store, url):
    store.promote(winner(LIBRARY))
    store.block(winner(FAST), "a search found it wrong first")
    assert answer(store, target=UPGRADED).blocked == ()
    block(store)
    pinned = files.decode(files.encode(snapshots.capture(store.database, "now")), "now")
    with Store.open_existing(url) as reader:
        for source in (store, reader, pinned):
            told = [answer(source, target=it).blocked for it in (GPU, UPGRADED, OTHER_GPU)]
            assert told == [BLOCKED, BLOCKED, ()]
    assert TrialLog(store, task(), UPGRADED, None).failures[FAST].error == "NaN"
    assert not TrialLog(store, task(), OTHER_GPU, None).failures
    assert not TrialLog(store, task(8), UPGRADED, None).failures
    with pytest.raises(InputError, match="blocked here: NaN"):
        store.promote(winner(FAST, target=UPGRADED))
    store.promote(winner(FAST, target=OTHER_GPU))


@pytest.mark.parametrize("name", ["made-here", "imported"])
def test_it_withdraws_the_winners_of_other_versions_for_good(store, name):
    for it in (winner(LIBRARY), winner(FAST, target=UPGRADED), winner(FAST, target=OTHER_GPU)):
        store.promote(it)
    snapshots.create(store.database, "made-here")
    snapshots.add(store.database, snapshots.capture(store.database, "imported"))
    before = stamp_of(store)
    assert name in block(store).snapshots
    assert served(store, target=UPGRADED, stamp=before) == LIBRARY
    assert roll_back(store.database, name).blocked == 1
    assert [served(store, target=it) for it in (UPGRADED, OTHER_GPU)] == [LIBRARY, FAST]
    validations.submit(store.database, H100, "request", ({"workload": "moe"},), name)
    claimed = validations.claim(store.database, "worker", H100)
    assert validations.scope(store.database, claimed, UPGRADED).due == [winner(LIBRARY)]


def test_it_travels_in_a_snapshot(store):
    with Store("sqlite://") as theirs:
        theirs.promote(winner(LIBRARY))
        block(theirs)
        snapshots.add(store.database, snapshots.capture(theirs.database, "theirs"))
    store.block(winner(FAST), "only for these versions")
    roll_back(store.database, "theirs")
    assert answer(store, target=UPGRADED).blocked == BLOCKED


def test_the_kernels_are_not_loaded_where_another_winner_is_left(store, monkeypatch):
    monkeypatch.delitem(sys.modules, "gemmtune.kernels.registry", raising=False)
    monkeypatch.delattr(subprocess, "Popen")
    for candidate in (LIBRARY, FAST):
        store.promote(winner(candidate))
    snapshots.create(store.database, "before")
    assert (block(store).snapshots, served(store)) == (("before",), LIBRARY)


def test_nor_where_the_library_was_timed_beside_the_winner(store, monkeypatch):
    monkeypatch.delitem(sys.modules, "gemmtune.kernels.registry", raising=False)
    monkeypatch.delattr(subprocess, "Popen")
    store.promote(winner(FAST))
    assert (block(store).snapshots, served(store)) == ((), None)
