import dataclasses

import pytest

from gemmtune.core.problem import Load, Site, Task
from gemmtune.core.target import CPU, H100, Target
from gemmtune.core.wire import Sample, Solved
from gemmtune.db import queue, rollback, snapshots, traffic, traffic_planner
from gemmtune.workloads.loads import synthetic_task
from support.stored import EVEN, GPU, SITE, SKEWED, UPGRADED, report, site, task, winner

PLANNER = traffic_planner.Planner(lambda problem, target: True, synthetic_task, 10.0)


@pytest.fixture
def see(store):
    """Reports traffic, and tunes all that it leads to. Returns those tasks, in their order."""

    def run(*reports):
        for request in reports:
            store.observe(request)
        traffic_planner.review(store.database, GPU, PLANNER)
        assert traffic_planner.targets_to_review(store.database) == []
        tasks, tuned = queue.Queue(store.database), []
        while claim := tasks.claim("worker", H100, reserved=False):
            won = dataclasses.replace(winner(), problem=claim.task.problem)
            store.promote(won)
            tasks.finish(claim, won, None)
            tuned.append(claim.task)
        return tuned

    return run


def mix(tuned):
    return [(load.sizes, load.origin, round(load.weight, 2)) for load in tuned.loads]


def test_observed_loads_replace_the_synthetic_one_of_a_miss(store, see):
    queue.Queue(store.database).submit_misses([synthetic_task(SITE, 64)], GPU, 10.0)
    (tuned,) = see(report(Sample(64, SKEWED, 75), Sample(64, EVEN, 25)))
    assert mix(tuned) == [(SKEWED, "observed", 0.75), (EVEN, "observed", 0.25)]


def test_a_requests_own_loads_are_left_alone(store, see):
    queue.Queue(store.database).submit(
        queue.NewJob("mine", "request", GPU, (task(label="up"),), 1.0)
    )
    asked, observed = see(report(Sample(64, SKEWED)))
    assert (asked, observed.loads[0].sizes, observed.label) == (task(), SKEWED, "up")


@pytest.mark.parametrize(("sizes", "tunings"), [(SKEWED, 0), (EVEN, 1)])
def test_a_winner_of_recorded_loads_is_tuned_again_only_on_others(store, see, sizes, tunings):
    recorded = Task(task().problem, (Load(64, SKEWED, "observed"),))
    queue.Queue(store.database).submit(queue.NewJob("sites.json", "local", GPU, (recorded,), 1.0))
    assert see() == [recorded]
    assert len(see(report(Sample(64, sizes, 100)))) == tunings


def test_what_should_save_the_most_gpu_time_goes_first(see):
    calls = {8: 1000, 16: 10, 1 << 22: 10, 32: 100_000}
    tuned = see(*(report(Sample(64, EVEN, count), site=site(n)) for n, count in calls.items()))
    assert [it.problem.site.n for it in tuned] == [32, 1 << 22, 8, 16]


def test_it_tunes_again_only_after_a_drift_and_a_calm(see, monkeypatch):
    monkeypatch.setattr(traffic, "HALF_LIFE_S", 1e-9)
    assert len(see(report(Sample(64, EVEN, 100)))) == 1
    assert see(report(Sample(64, SKEWED, 100))) == []
    monkeypatch.setattr(traffic_planner, "CALM_S", 0.0)
    assert see(report(Sample(64, (15, 17, 14, 18), 100))) == []
    (tuned,) = see(report(Sample(64, SKEWED, 100)))
    assert mix(tuned) == [(SKEWED, "observed", 1.0)]
    assert see(report(Sample(64, SKEWED[::-1], 100))) == []


def test_a_row_count_alone_is_tuned_once_on_a_synthetic_load(see):
    solved = Solved(1089, "u0", ("u0 <= 6 * s0",), {"s0": 4096})
    tuned = see(report(Sample(64, (), 5), solved=solved))
    assert [(it.loads[0].rows, it.loads[0].origin) for it in tuned] == [
        (64, "synthetic"),
        (1089, "synthetic"),
    ]
    assert see(report(Sample(64, (), 5), solved=solved)) == []
    assert mix(*see(report(Sample(64, SKEWED)))) == [(SKEWED, "observed", 1.0)]


def test_a_dense_winner_is_not_tuned_again_for_its_first_traffic(store, see):
    dense = Site("dense", "bfloat16", None, 64, 64)
    store.promote(dataclasses.replace(winner(), problem=synthetic_task(dense, 64).problem))
    assert see(report(Sample(60, (), 9), site=dense)) == []


@pytest.mark.parametrize(("error", "tunings"), [(None, 0), ("it crashed", 1)])
def test_a_dense_miss_is_not_queued_again_while_it_is_tuned(store, see, error, tunings):
    dense, tasks = Site("dense", "bfloat16", None, 64, 64), queue.Queue(store.database)
    tasks.submit_misses([synthetic_task(dense, 64)], GPU, 10.0)
    claim = tasks.claim("another", H100, reserved=False)
    assert see(report(Sample(60, (), 9), site=dense)) == []
    won = None if error else dataclasses.replace(winner(), problem=claim.task.problem)
    if won:
        store.promote(won)
    tasks.finish(claim, won, error)
    assert len(see(report(Sample(60, (), 9), site=dense))) == tunings


def test_time_saved_counts_only_calls_that_had_a_winner(store, see):
    see(report(Sample(64, EVEN, 100)))
    see(report(Sample(64, EVEN, 7)))
    (seen,) = traffic_planner.observed(store.database, winner().problem)
    assert (seen.total_calls, seen.saved_us) == (107, 70)


def test_traffic_is_tuned_again_when_its_winner_is_blocked(store, see):
    see(report(Sample(64, EVEN)))
    store.block(winner(), "wrong")
    traffic_planner.review(store.database, GPU, PLANNER)
    assert queue.Queue(store.database).depth() == 1


@pytest.mark.parametrize(("lost_on", "tunings"), [(GPU, 1), (Target(CPU, GPU.families), 0)])
def test_a_rollback_has_traffic_tuned_again_only_where_no_winner_is_left(
    store, see, lost_on, tunings
):
    store.promote(winner(target=UPGRADED))
    snapshots.create(store.database, "bare")
    see(report(Sample(64, EVEN)))
    store.promote(winner(time_us=9.0))  # no task is known to have found it
    snapshots.create(store.database, "tuned")
    store.promote(winner(target=lost_on))
    rollback.roll_back(store.database, "bare" if lost_on == GPU else "tuned")
    assert len(see(report(Sample(64, EVEN)))) == tunings


def test_half_the_queue_is_left_for_requests(see, monkeypatch):
    monkeypatch.setattr(queue, "MAX_QUEUED", 4)
    assert len(see(*(report(Sample(64, EVEN), site=site(n)) for n in range(1, 6)))) == 2
