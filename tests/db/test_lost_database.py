"""A job drops a winner only when it is replaced or withdrawn, whatever becomes of the database."""

import shutil
import time

import pytest

from gemmtune.core.wire import Answer, Entry, LookupRequest, Query, Withdrawals
from gemmtune.db import marks, rows, snapshots
from gemmtune.db.rollback import roll_back
from gemmtune.db.store import Store
from gemmtune.runtime.served import Served, decode, encode
from support.stored import FAST, FASTER, GPU, SITE, stamp_of, winner

NEW = Served(SITE, GPU, 64)


def told(held, store, stamp=None):
    response = store.lookup(LookupRequest(GPU, (Query(SITE, 64),), stamp=stamp))
    (held,) = decode(encode({"": held.answered(*response.answers, response.withdrawals)})).values()
    return held


def roll_back_to_now(store, name):
    snapshots.create(store.database, name)
    roll_back(store.database, name)


@pytest.fixture(params=["lost", "restored"])
def fate(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["all", "validated"])
def validated_only(request):
    return request.param


@pytest.fixture
def survivor(tmp_path, fate, validated_only):
    """A job's winner, and a database that lacks it and has had more changes than the job saw."""
    path, backup = tmp_path / "first.db", tmp_path / "backup.db"
    with Store(f"sqlite:///{path}") as store:
        roll_back_to_now(store, "in-the-backup")
    if fate == "restored":
        shutil.copy(path, backup)
    with Store(f"sqlite:///{path}") as store:
        store.set_policy(validated_only=validated_only)
        roll_back_to_now(store, "after-the-backup")
        store.promote(winner(FAST))
        with store.database.write() as connection:
            marks.add(connection, [rows.choice_of(winner(FAST))])
        held = told(NEW, store)
    with Store(f"sqlite:///{backup}") as store:
        store.set_policy(validated_only=validated_only)
        for n in range(1, 9):
            store.promote(winner(n=n))
        yield held, store


def test_the_job_keeps_its_winner_until_it_is_blocked(survivor):
    held, store = survivor
    held = told(told(held, store), store)
    assert (held.winners, held.inherited) == ({64: FAST}, {64})
    store.block(winner(FAST), "wrong")
    assert told(held, store).winners == {}


@pytest.mark.parametrize("refreshes_first", [False, True])
def test_a_rollback_withdraws_what_the_job_inherited(survivor, refreshes_first):
    held, store = survivor
    held, before = told(held, store) if refreshes_first else held, stamp_of(store)
    roll_back_to_now(store, "changes-nothing-here")
    assert (told(held, store).winners, stamp_of(store) > before) == ({}, True)


def test_a_stricter_policy_withdraws_what_was_not_validated(store):
    store.promote(winner())
    held = told(NEW, store)
    store.set_policy(validated_only=True)
    assert (held.winners, told(held, store).winners) == ({64: FAST}, {})


def test_a_rollback_reaches_a_site_first_met_under_an_older_stamp(store, monkeypatch):
    roll_back_to_now(store, "empty")
    store.promote(winner())
    before = stamp_of(store)
    monkeypatch.setattr(time, "time", lambda: 1000.0)  # and the clock has stepped back
    roll_back(store.database, "empty")
    held = told(NEW, store, before)
    assert (held.winners, told(held, store).winners) == ({64: FAST}, {})


def test_a_rolled_back_winner_does_not_outlast_a_replacement_that_was_put_off(store):
    snapshots.create(store.database, "empty")
    store.promote(winner(FAST))
    running = told(NEW, store)
    roll_back(store.database, "empty")
    store.promote(winner(FASTER))
    held = told(running, store).limited_to(running, pending=running)
    store.block(winner(FASTER), "wrong")
    assert (held.winners, told(held, store).winners) == ({64: FAST}, {})


def test_a_backup_that_follows_an_empty_database_brings_no_new_rollback():
    given, rolled_back = Answer(True, (Entry(64, FAST, 1.0),)), Withdrawals(rollback_ms=5)
    held = NEW.answered(given, rolled_back).answered(Answer(False), Withdrawals())
    assert held.answered(Answer(False), rolled_back).winners == {64: FAST}
