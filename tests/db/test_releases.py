"""Snapshots, rolling back, blocks and validation marks."""

import dataclasses
import os
import signal

import pytest

from gemmtune.core.errors import ConflictError, DaemonError, InputError, NotFoundError, StoreError
from gemmtune.core.problem import Load, Problem
from gemmtune.core.results import Trial
from gemmtune.core.snapshot import Block, Snapshot
from gemmtune.core.target import CPU, H100
from gemmtune.core.wire import Blocked, LookupRequest
from gemmtune.daemon import rollback_process
from gemmtune.db import (
    catalog,
    lookup,
    queue,
    rollback,
    rows,
    snapshots,
    stale_winners,
    validations,
)
from gemmtune.db.rollback import roll_back
from gemmtune.db.snapshots import Rollback
from gemmtune.db.store import Store
from gemmtune.db.validations import Verdict
from gemmtune.db.winner_cache import WinnerCache
from support.mock_daemon import eventually
from support.stored import (
    EVEN,
    FAST,
    FASTER,
    GPU,
    LIBRARY,
    UPGRADED,
    answer,
    report,
    served,
    site,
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
    if state == "passed":
        validations.mark(store.database, validations.scope(store.database, held, GPU).due)
    validations.finish(store.database, held.id, "worker", Verdict(state))


def test_a_snapshot_never_changes(store, create):
    store.promote(winner(LIBRARY))
    store.promote(winner(FAST))
    listing = create(store, "v1")
    assert snapshots.add(store.database, snapshots.capture(store.database, "v1")) == listing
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


def test_a_request_checks_marked_winners_whatever_else_is_queued(store):
    store.promote(winner())
    validate(store, "passed")
    validations.submit(store.database, H100, "winners", MOE)
    number = validations.submit(store.database, H100, "request", MOE)
    held = validations.claim(store.database, "worker", H100, only=number)
    assert validations.scope(store.database, held, GPU).due == [winner()]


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


def test_a_block_of_what_never_won_moves_the_stamp_and_reaches_old_stamps(store):
    store.promote(winner(FAST))
    before = stamp_of(store)
    for _ in range(2):
        store.block(Block(Problem(site(), 48), GPU, FAST), "borrowed")
        assert stamp_of(store) == before + 1
    store.add_trial(Trial(Problem(site(), 16), Load(16), GPU, LIBRARY, "crash"))
    blocked = (Blocked(16, LIBRARY), Blocked(48, FAST))
    assert answer(store).blocked == answer(store, stamp=before).blocked == blocked
    assert (served(store), answer(store, 8).blocked) == (FAST, ())
    assert answer(store, target=UPGRADED).blocked == blocked[:1]
    snapshots.create(store.database, "after")
    assert answer(snapshots.load(store.database, "after")).blocked == blocked


def test_a_winner_blocked_after_it_was_rolled_back_is_gone_from_old_stamps_and_the_undo(store):
    store.promote(winner(FAST))
    snapshots.create(store.database, "old")
    store.promote(winner(FASTER))
    before, undo = stamp_of(store), roll_back(store.database, "old").undo
    store.block(winner(FASTER), "wrong")
    assert served(store, stamp=before) == FAST
    assert roll_back(store.database, undo).blocked == 1
    assert served(store) is None


def test_a_block_names_the_snapshots_that_would_run_it(store, create):
    def holders(bucket):
        store.block(block := Block(Problem(site(), bucket), GPU, FAST), "wrong")
        return set(snapshots.holding(store.database, block))

    create(store, "empty")
    store.promote(winner(FAST))
    create(store, "lends")
    store.promote(dataclasses.replace(winner(FASTER), problem=Problem(site(), 48)))
    create(store, "has-its-own")
    assert (holders(16), holders(48), holders(96)) == (set(), {"lends"}, {"lends", "has-its-own"})
    create(store, "knows-the-block")
    assert holders(96) == {"lends", "has-its-own"}
    assert holders(64) == {"lends", "has-its-own", "knows-the-block"}


def test_each_database_has_an_identity_that_nothing_changes(store, url):
    identity = store.lookup(LookupRequest(GPU, ())).database
    snapshots.create(store.database, "empty")
    store.promote(winner())
    roll_back(store.database, "empty")
    with Store.open_existing(url) as reader, Store("sqlite://") as other:
        assert reader.lookup(LookupRequest(GPU, ())).database == identity
        assert store.observe(report()).database == identity != other.observe(report()).database


def test_the_stored_policy_binds_readers_snapshots_and_rollbacks(store, url, create):
    store.promote(winner(FAST))
    validate(store, "passed")
    store.promote(winner(FASTER))
    create(store, "unvalidated")
    before = stamp_of(store)
    store.set_policy(validated_only=True)
    assert stamp_of(store) > before
    create(store, "good")
    with Store.open_existing(url) as reader:
        assert served(reader) == served(reader, stamp=before) == FAST
    assert served(snapshots.load(store.database, "good")) == FAST
    roll_back(store.database, "good")
    assert served(store) == FAST
    assert (roll_back(store.database, "unvalidated").held_back, served(store)) == (1, FAST)
    assert validations.untried_since(store.database, GPU)
    validate(store, "passed")
    assert served(store) == FASTER
    assert (roll_back(store.database, "good").held_back, served(store)) == (0, FAST)


def test_the_undo_brings_back_a_winner_that_was_held_back(store):
    store.set_policy(validated_only=True)
    snapshots.create(store.database, "empty")
    store.promote(winner())
    undo = roll_back(store.database, "empty").undo
    assert snapshots.load(store.database, undo).winners == ()
    roll_back(store.database, undo)
    validate(store, "passed")
    assert served(store) == FAST


def test_a_snapshot_passes_on_only_the_marks_of_what_was_launched(store):
    store.set_policy(validated_only=True)
    both = winner(FAST), winner(FASTER, target=UPGRADED)
    snapshots.add(store.database, Snapshot("imported", 0.0, both))
    validate(store, "passed", "imported")
    assert not snapshots.listing(store.database, "imported").validated
    assert roll_back(store.database, "imported").held_back == 1
    assert (served(store), served(store, target=UPGRADED)) == (FAST, None)


def test_a_winner_that_a_block_uncovers_is_due_for_validation(store):
    for candidate in (FAST, FASTER):
        store.promote(winner(candidate))
    validate(store, "passed")
    assert validations.untried_since(store.database, GPU) is None
    store.block(winner(FASTER), "wrong")
    assert served(store, validated=True) is None
    assert validations.untried_since(store.database, GPU)


@pytest.mark.parametrize("meanwhile", ["promote", "block", "roll back"])
def test_what_happens_while_a_rollback_plans_is_not_lost(store, create, monkeypatch, meanwhile):
    create(store, "empty")
    store.promote(winner(FAST))
    create(store, "old")
    if meanwhile == "block":
        roll_back(store.database, "empty")
    store.promote(winner(FASTER, n=8))
    write, served_last = store.database.write, []

    def write_after_another():
        monkeypatch.setattr(store.database, "write", write)
        {
            "promote": lambda: [store.promote(winner(FASTER, n)) for n in (16, 64)],
            "block": lambda: store.block(winner(FAST), "wrong"),
            "roll back": lambda: (roll_back(store.database, "empty"), store.promote(winner(n=8))),
        }[meanwhile]()
        served_last.extend(snapshots.capture(store.database, "last").winners)
        return write()

    monkeypatch.setattr(store.database, "write", write_after_another)
    undo = roll_back(store.database, "old").undo
    assert [*snapshots.load(store.database, undo).winners] == served_last
    wanted = () if meanwhile == "block" else (winner(FAST),)
    assert snapshots.capture(store.database, "now").winners == wanted


def test_a_rollback_that_fails_leaves_no_undo_and_no_change(store, monkeypatch):
    snapshots.create(store.database, "empty")
    store.promote(winner())
    before = stamp_of(store)
    monkeypatch.setattr(rollback, "_reopen", lambda *arguments: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        roll_back(store.database, "empty")
    assert (served(store), stamp_of(store), len(snapshots.listed(store.database))) == (
        FAST,
        before,
        1,
    )


def test_a_rollback_and_its_undo_read_only_what_changed(store, monkeypatch):
    with store.database.write() as connection:
        rows.put_winners(connection, [winner(FAST, n) for n in range(1, 201)])
    snapshots.create(store.database, "old")
    store.promote(winner(FASTER))
    read, candidate_of = [], rows.shared_candidate
    monkeypatch.setattr(rows, "shared_candidate", lambda *it: read.append(it) or candidate_of(*it))
    for name in ("encode", "decode"):
        monkeypatch.delattr(snapshots.files, name)
    undo = roll_back(store.database, "old").undo
    assert roll_back(store.database, undo) == Rollback(199, 1, 0, 1, "old")
    assert 0 < len(read) <= 4


def test_a_rollback_in_a_process_of_its_own_gives_the_same(store, monkeypatch):
    monkeypatch.setattr(rollback_process, "LARGE_TICKS", 0)
    monkeypatch.delattr(rollback, "roll_back")
    snapshots.create(store.database, "empty")
    store.promote(winner())
    done = rollback_process.roll_back(store.database, "empty", WinnerCache(), [GPU])
    assert (done, served(store)) == (Rollback(0, 0, 0, 1, "before-rollback-1"), None)
    with pytest.raises(NotFoundError, match="no snapshot none"):
        rollback_process.roll_back(store.database, "none", WinnerCache(), [GPU])


@pytest.mark.parametrize("overtaken", [False, True])
def test_the_first_lookup_after_a_rollback_finds_memory_whole(store, monkeypatch, overtaken):
    """It comes between the commit and the result, and perhaps after another write."""
    monkeypatch.setattr(rollback_process, "LARGE_TICKS", 0)
    monkeypatch.setattr("gemmtune.db.winner_cache.MAX_CHANGES", 1)
    cache, seen, allow_commit = WinnerCache(), [], rollback_process._Child.allow_commit
    for it in (winner(FAST, 1), winner(FAST, 2), winner(FAST, 3), winner(FAST, 1, UPGRADED)):
        store.promote(it)
    snapshots.create(store.database, "first")
    for it in (winner(FASTER, 1), winner(FASTER, 2), winner(FASTER, 1, UPGRADED)):
        store.promote(it)
    for n, target in ((1, GPU), (3, GPU), (1, UPGRADED)):
        served(store, n, target, cache=cache)

    def look_up_around_the_commit(child):
        before = stamp_of(store)
        seen.append(served(store, 1, cache=cache))
        allow_commit(child)
        eventually(lambda: stamp_of(store) > before)
        if overtaken:
            store.promote(winner(LIBRARY, 2))
        with monkeypatch.context() as patch:
            patch.delattr(lookup, "read_entries")
            seen.extend(served(store, n, cache=cache) for n in (1, 3))
        seen.extend(served(store, *at, cache=cache) for at in ((2, GPU), (1, UPGRADED)))
        seen.append(served(store, 1, stamp=before, cache=cache))

    monkeypatch.setattr(rollback_process._Child, "allow_commit", look_up_around_the_commit)
    rollback_process.roll_back(store.database, "first", cache, [GPU])
    assert seen == [FASTER, FAST, FAST, LIBRARY if overtaken else FAST, FAST, FASTER]


@pytest.mark.parametrize("when", ["starting", "holding the lock"])
def test_a_stuck_rollback_is_stopped_and_changes_nothing(store, monkeypatch, when):
    monkeypatch.setattr(rollback_process, "LARGE_TICKS", 0)
    monkeypatch.setattr(rollback_process, "WAIT_S", 1.0 if when == "starting" else 8.0)
    snapshots.create(store.database, "empty")
    store.promote(winner())
    cache, before, pids = WinnerCache(), stamp_of(store), []

    def stop(*_):
        os.kill(pids[0], signal.SIGSTOP)

    def started(which, pid, value):
        pids.append(pid)
        if when == "starting":
            stop()

    monkeypatch.setattr(os, "setpriority", started)
    monkeypatch.setattr(rollback_process, "_catch_up", stop)
    outcome = "nothing was changed" if when == "starting" else "it was done wholly or not at all"
    with pytest.raises(DaemonError, match=f"had not finished after .* stopped, so {outcome}"):
        rollback_process.roll_back(store.database, "empty", cache, [GPU])
    assert stamp_of(store) == before
    store.promote(winner(n=8))  # the lock is free, and this takes the tick that the rollback had
    assert (served(store, cache=cache), len(snapshots.listed(store.database))) == (FAST, 1)


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_problem_that_a_rollback_leaves_bare_can_be_queued_again(store, is_replaced):
    if is_replaced:
        store.promote(winner(FASTER))
    snapshots.create(store.database, "before")
    tasks = queue.Queue(store.database)
    tasks.submit_misses([task()], GPU, 1.0)
    store.promote(winner())
    tasks.finish(tasks.claim("worker", H100, reserved=False), winner(), None)
    roll_back(store.database, "before")
    assert bool(tasks.submit_misses([task()], GPU, 1.0)) != is_replaced


def test_a_rollback_to_before_an_upgrade_has_its_problems_queued_again(store):
    store.promote(winner())
    snapshots.create(store.database, "before")
    tasks, upgraded = queue.Queue(store.database), winner(target=UPGRADED)
    tasks.submit_misses([task()], UPGRADED, 1.0)
    store.promote(upgraded)
    tasks.finish(tasks.claim("worker", H100, reserved=False), upgraded, None)
    roll_back(store.database, "before")
    assert stale_winners.stale(store.database, UPGRADED, 8) == [task().problem]
    assert tasks.submit_misses([task()], UPGRADED, 1.0)
    tasks.finish(tasks.claim("worker", H100, reserved=False), None, "it failed")
    assert stale_winners.stale(store.database, UPGRADED, 8) == []


@pytest.mark.parametrize("is_served", [False, True])
def test_a_rollback_adds_an_imported_snapshots_blocks(store, is_served):
    problem = winner().problem
    held = (winner(FAST),) if is_served else ()
    if is_served:
        store.promote(winner(FAST))
    snapshots.add(store.database, Snapshot("theirs", 1.0, held, (Block(problem, GPU, FAST),)))
    assert answer(store).blocked == ()
    done = roll_back(store.database, "theirs")
    assert (answer(store).blocked, served(store)) == ((Blocked(problem.bucket, FAST),), None)
    assert (done.blocked, done.withdrawn, bool(done.undo)) == (is_served,) * 3
    assert roll_back(store.database, "theirs").undo is None
    assert [trial.outcome for trial in store.trials(problem, GPU)] == ["wrong"]
