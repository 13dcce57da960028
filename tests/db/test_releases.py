"""Snapshots, rolling back, blocks and validation marks."""

import dataclasses

import pytest

from gemmtune.core.errors import ConflictError, InputError, NotFoundError, StoreError
from gemmtune.core.problem import Load
from gemmtune.core.results import Trial
from gemmtune.core.snapshot import Snapshot
from gemmtune.core.target import CPU, H100
from gemmtune.db import catalog, queue, snapshots, validations
from gemmtune.db.rollback import roll_back
from gemmtune.db.snapshots import Rollback
from gemmtune.db.validations import Verdict
from support.stored import (
    EVEN,
    FAST,
    FASTER,
    GPU,
    LIBRARY,
    UPGRADED,
    answer,
    served,
    stamp_of,
    task,
    winner,
)

MOE = ({"workload": "moe"},)


@pytest.fixture(params=["made here", "imported"])
def create(request):
    """A rollback reads only what changed since one that was made here, and all of any other."""
    if request.param == "made here":
        return lambda store, name: snapshots.create(store.database, name)
    return lambda store, name: snapshots.add(
        store.database, snapshots.capture(store.database, name)
    )


def validate(store, state, snapshot=None, meanwhile=lambda: None):
    validations.submit(store.database, H100, "request", MOE, snapshot)
    held = validations.claim(store.database, "worker", H100)
    meanwhile()
    tested = validations.subjects(store.database, held, GPU)
    validations.finish(store.database, held.id, "worker", Verdict(state), tested)


def test_a_snapshot_never_changes(store, create):
    store.promote(winner(LIBRARY))
    store.promote(winner(FAST))
    create(store, "v1")
    create(store, "v1")
    store.promote(winner(FASTER))
    with pytest.raises(ConflictError):
        create(store, "v1")
    pinned = snapshots.load(store.database, "v1")
    assert (served(pinned), served(pinned, target=UPGRADED), served(store)) == (
        FAST,
        LIBRARY,
        FASTER,
    )
    with pytest.raises(NotFoundError):
        snapshots.load(store.database, "v2")


def test_a_rollback_serves_the_snapshot_and_can_be_undone(store, create):
    for candidate in (LIBRARY, FAST):
        store.promote(winner(candidate))
    create(store, "old")
    store.promote(winner(FASTER))
    store.promote(winner(FASTER, n=8))
    before, digest = stamp_of(store), snapshots.capture(store.database, "now").digest
    undo = "before-rollback-4"
    assert roll_back(store.database, "old") == Rollback(2, 0, 0, 2, undo)
    assert (served(store), served(store, 8), served(store, stamp=before)) == (FAST, None, FASTER)
    assert answer(store, 8).reason == "its winner was withdrawn: rolled back to the snapshot old"
    assert roll_back(store.database, undo) == Rollback(1, 2, 0, 1, "old")
    assert snapshots.capture(store.database, "now").digest == digest
    assert roll_back(store.database, undo) == Rollback(3, 0, 0, 0, None)
    assert len(snapshots.listed(store.database)) == 2


def test_a_rollback_keeps_the_order_between_families(store):
    snapshots.add(store.database, Snapshot("imported", 0.0, (winner(FAST), winner(LIBRARY))))
    assert served(store) is None
    for candidate in (LIBRARY, FAST):
        store.promote(winner(candidate))
    roll_back(store.database, "imported")
    assert served(store) == LIBRARY


def test_a_blocked_winner_never_comes_back(store, create):
    for candidate in (LIBRARY, FAST):
        store.promote(winner(candidate))
    store.promote(winner(FAST, n=8))
    create(store, "v1")
    before = stamp_of(store)
    store.block(winner(FAST), "NaN in step 3")
    assert (served(store), served(store, 8), served(store, stamp=before)) == (
        LIBRARY,
        FAST,
        LIBRARY,
    )
    with pytest.raises(InputError, match="blocked here: NaN in step 3"):
        store.promote(winner(FAST))
    assert roll_back(store.database, "v1").blocked == 1
    assert served(store) == LIBRARY
    assert [p.retraction for p in catalog.history(store.database, winner().problem)] == [
        "NaN in step 3",
        None,
    ]
    assert [t.outcome for t in store.trials(winner().problem, GPU)] == ["wrong"]
    store.promote(winner(FAST, target=UPGRADED))  # another Triton compiles another kernel


@pytest.mark.parametrize(
    ("outcome", "left"), [("wrong", None), ("hang", None), ("out_of_memory", FAST)]
)
def test_a_winner_that_fails_a_later_trial_is_withdrawn_and_can_be_tuned_again(
    store, outcome, left
):
    tasks = queue.Queue(store.database)
    tasks.submit_misses([task()], GPU, 1.0)
    store.promote(winner())
    tasks.finish(tasks.claim("worker", H100, reserved=False), winner(), None)
    store.add_trial(Trial(task().problem, Load(64, EVEN), GPU, FASTER, "wrong"))
    assert served(store) == FAST
    store.add_trial(Trial(task().problem, Load(64, EVEN), GPU, FAST, outcome))
    assert served(store) == left
    assert bool(tasks.submit_misses([task()], GPU, 1.0)) == (left is None)


def test_only_the_winners_that_a_validation_was_given_are_marked(store):
    store.promote(winner())
    validate(store, "failed")
    before = stamp_of(store)
    assert answer(store, validated=True).reason == "its winner is not validated yet"
    validate(store, "passed", meanwhile=lambda: store.promote(winner(FASTER)))
    assert (served(store, validated=True), served(store)) == (FAST, FASTER)
    assert served(store, stamp=before, validated=True) is None
    assert validations.untried_since(store.database, GPU)
    validate(store, "failed")
    assert validations.untried_since(store.database, GPU) is None


def test_a_snapshot_is_validated_while_its_latest_validation_passed(store):
    store.promote(winner())
    snapshots.create(store.database, "v1")
    marks = []
    for state in ("error", "passed", "error", "failed"):
        validate(store, state, "v1")
        marks.append(snapshots.listing(store.database, "v1").validated)
    assert marks == [False, True, True, False]


def test_a_validation_is_queued_once_and_outlives_its_worker(store, monkeypatch):
    database = store.database
    assert len({validations.submit(database, H100, "request", MOE) for _ in range(3)}) == 1
    assert validations.claim(database, "cpu", CPU) is None
    monkeypatch.setattr(queue, "LEASE_S", -1.0)
    taken = [validations.claim(database, f"worker {n}", H100) for n in range(4)]
    assert [it and it.id for it in taken] == [1, 1, 1, None]
    assert validations.show(database, 1).verdict == Verdict("error", "it was cut short 3 times")


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
def test_a_damaged_snapshot_is_named_and_changes_nothing(store, sql):
    store.promote(winner())
    snapshots.add(store.database, snapshots.capture(store.database, "v1"))
    store.promote(dataclasses.replace(winner(), candidate=FASTER))
    sql("UPDATE snapshots SET content = substr(content, 1, 40)")
    with pytest.raises(StoreError, match="snapshot v1 is damaged"):
        roll_back(store.database, "v1")
    assert served(store) == FASTER
