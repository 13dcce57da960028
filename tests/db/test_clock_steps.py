"""What is timed must survive a wall clock that steps either way."""

import threading
import time
from types import SimpleNamespace

import pytest

from gemmtune.core.problem import Load
from gemmtune.core.results import Trial
from gemmtune.core.target import H100
from gemmtune.daemon.maintenance import DAY_S, HOUR_S, Maintenance, Policy
from gemmtune.db import leases, queue, stale_winners, validations
from gemmtune.db.store import Store
from support.stored import FAST, GPU, task, winner

YEAR_S = 365 * DAY_S


@pytest.fixture
def clocks(monkeypatch):
    """The wall clock is off by `step_s`, and leases see only `passed_s` go by."""
    clocks, wall = SimpleNamespace(step_s=0.0, passed_s=0.0), time.time
    monkeypatch.setattr(time, "time", lambda: wall() + clocks.step_s)
    monkeypatch.setattr(leases, "time", SimpleNamespace(monotonic=lambda: clocks.passed_s))
    return clocks


@pytest.mark.parametrize("step_s", [-HOUR_S, HOUR_S])
def test_a_lease_lasts_while_it_is_renewed_and_no_longer(store, url, clocks, step_s):
    def claims(database, worker):
        found = queue.Queue(database).claim(worker, H100, reserved=False)
        return found, validations.claim(database, worker, H100)

    queue.Queue(store.database).submit_misses([task()], GPU, 1.0)
    validations.submit(store.database, H100, "request", ({"workload": "cp"},))
    claim, validation = claims(store.database, "first")
    with Store(url) as other:
        for _ in range(3):
            clocks.step_s += step_s
            assert claims(other.database, "second") == (None, None)
            clocks.passed_s += 0.9 * queue.LEASE_S
            assert claims(other.database, "second") == (None, None)
            assert queue.Queue(store.database).renew("first", claim)
            assert validations.renew(store.database, validation.id, "first")
        clocks.step_s += step_s
        assert claims(other.database, "second") == (None, None)
        clocks.passed_s += 1.1 * queue.LEASE_S
        assert [it.id for it in claims(other.database, "second")] == [claim.id, validation.id]


def maintaining(store, policy):
    daemon = (lambda: [GPU]), (lambda: None), (lambda site: None), threading.Event()
    return Maintenance(store.database, policy, *daemon)


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
def test_rechecks_and_validations_go_on_after_the_clock_is_set_back(store, clocks):
    maintenance = maintaining(store, Policy(validate_every_s=HOUR_S))
    store.promote(winner())
    number = validations.submit(store.database, H100, "schedule", ({"workload": "cp"},))
    validations.claim(store.database, "worker", H100)
    validations.finish(store.database, number, "worker", validations.Verdict("passed"))

    def due():
        unchecked = stale_winners.unchecked(store.database, GPU, DAY_S, 8)
        return unchecked, maintenance._validation_due(GPU)

    assert due() == ([], None)
    clocks.step_s = -YEAR_S
    assert due() == ([winner().problem], "schedule")


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
def test_a_step_forward_prunes_nothing_early(store, clocks):
    def trials_after_pruning(maintenance):
        maintenance._prune([GPU])
        return len(store.trials(task().problem, GPU))

    store.add_trial(Trial(task().problem, Load(64), GPU, FAST, "ok", samples_us=(1.0,)))
    running = maintaining(store, Policy())
    clocks.step_s = YEAR_S
    assert trials_after_pruning(running) == 1
    assert trials_after_pruning(maintaining(store, Policy())) == 0
