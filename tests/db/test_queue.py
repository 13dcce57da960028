import dataclasses
from concurrent.futures import ThreadPoolExecutor

import pytest

from gemmtune.core.errors import QueueFullError
from gemmtune.core.problem import Load, Problem, Site, Task
from gemmtune.core.results import Candidate, Winner
from gemmtune.core.target import CPU, H100, Target
from gemmtune.db import catalog, jobs, queue
from gemmtune.db.queue import NewJob, Queue
from gemmtune.db.store import Store

FAMILIES = {"library": {"torch": "2.11"}}
GPU = Target(H100, FAMILIES)
LIBRARY = Candidate("library.aten", {})


def task(n, label=""):
    site = Site("ragged_m", "bfloat16", None, n, 32, groups=2)
    loads = (Load(16, (10, 4), "imported", 0.75), Load(15, (0, 15), "observed", 0.25))
    return Task(Problem.at(site, 16), loads, label)


def job(*widths, budget_s=30.0):
    return NewJob("job", "request", GPU, tuple(task(n, f"n={n}") for n in widths), budget_s)


@pytest.fixture
def tasks(store):
    return Queue(store.database)


def claim(tasks, worker="a", device=H100, reserved=False):
    return tasks.claim(worker, device, reserved=reserved)


def test_a_task_comes_back_whole_and_only_to_its_device(tasks):
    tasks.submit(job(8))
    assert claim(tasks, device=CPU) is None
    found = claim(tasks).task
    assert (found, found.label) == (task(8), "n=8")
    assert [(x.origin, x.weight) for x in found.loads] == [("imported", 0.75), ("observed", 0.25)]


def test_time_that_one_task_leaves_goes_to_the_rest(tasks):
    tasks.submit(job(8, 16, 24))
    shares = []
    for spent_s in (2.0, 40.0, 0.0):
        held = claim(tasks)
        shares.append(held.budget_s)
        tasks.finish(dataclasses.replace(held, spent_s=spent_s), None, None)
    assert shares == [10.0, 14.0, 0.0]


def test_half_of_a_budget_goes_by_weight_and_the_order_stays(tasks):
    tasks.submit(dataclasses.replace(job(8, 16, budget_s=40.0), worths=(1.0, 9.0)))
    first = claim(tasks)
    assert (first.task, first.budget_s) == (task(8), pytest.approx(10 + 2))
    tasks.finish(dataclasses.replace(first, spent_s=1.0), None, None)
    assert claim(tasks).budget_s == pytest.approx(39)


def test_a_jobs_state_follows_its_tasks(store, tasks):
    job_id = tasks.submit(job(8, 16))

    def progress():
        detail = jobs.job_detail(store.database, job_id)
        return detail.state, detail.finished, detail.failed

    assert progress() == ("queued", 0, 0)
    first = claim(tasks)
    winner = Winner(first.task.problem, GPU, LIBRARY, 3.0)
    store.promote(winner)
    tasks.finish(first, winner, None)
    assert progress() == ("running", 1, 0)
    tasks.finish(claim(tasks), None, "no candidate works")
    assert progress() == ("failed", 2, 1)
    results = jobs.job_detail(store.database, job_id).results
    assert [(r.winner, r.error) for r in results] == [(winner, None), (None, "no candidate works")]


def test_racing_workers_take_each_task_once(url, tasks):
    tasks.submit(job(*range(1, 41)))

    def drain(worker):
        taken = []
        with Store(url) as own:
            while held := claim(Queue(own.database), str(worker)):
                Queue(own.database).finish(held, None, None)
                taken.append(held.task.problem.site.n)
        return taken

    with ThreadPoolExecutor(4) as pool:
        assert sorted(n for taken in pool.map(drain, range(4)) for n in taken) == [*range(1, 41)]


def test_a_dead_workers_task_is_taken_over_with_its_progress(store, tasks, monkeypatch):
    job_id = tasks.submit(job(8))
    first = claim(tasks, "dead")
    assert claim(tasks, "next") is None
    with monkeypatch.context() as patch:
        patch.setattr(queue, "LEASE_S", -1.0)
        tasks.renew("dead", dataclasses.replace(first, spent_s=12.0, trials=7))
        second = claim(tasks, "next")
    assert (second.id, second.budget_s, second.trials) == (first.id, 18.0, 7)
    tasks.finish(first, None, "too late")
    assert jobs.job_detail(store.database, job_id).state == "running"


def test_a_task_that_keeps_killing_its_worker_fails(store, tasks, monkeypatch):
    monkeypatch.setattr(queue, "LEASE_S", -1.0)
    job_id = tasks.submit(job(8, 16))
    assert [claim(tasks).task.label for _ in range(3)] == ["n=8"] * 3
    other = claim(tasks)
    assert other.task.label == "n=16"
    tasks.finish(other, None, None)
    assert [claim(tasks).task.label for _ in range(7)] == ["n=8"] * 7
    assert claim(tasks) is None
    result = jobs.job_detail(store.database, job_id).results[0]
    assert (result.state, "short 10 times" in result.error) == ("failed", True)


def test_clean_stops_are_not_held_against_a_task(tasks):
    tasks.submit(job(8))
    for _ in range(queue.MAX_ATTEMPTS + 1):
        tasks.put_back(claim(tasks))
    assert claim(tasks).task == task(8)


def test_a_reserved_job_is_its_workers_alone(tasks):
    tasks.submit(job(8), reserve_for="local")
    tasks.submit(job(16))
    assert claim(tasks, "daemon").task == task(16)
    assert claim(tasks, "daemon") is None
    assert claim(tasks, "local", reserved=True).task == task(8)


def test_a_job_that_does_not_fit_leaves_nothing(store, tasks, monkeypatch):
    monkeypatch.setattr(queue, "MAX_QUEUED", 3)
    tasks.submit(job(8, 16))
    with pytest.raises(QueueFullError, match="room for 1 of 3"):
        tasks.submit(job(24, 32))
    assert (tasks.depth(), len(jobs.recent_jobs(store.database, 10))) == (2, 1)


def test_a_miss_is_queued_once_unless_it_was_cancelled(tasks):
    tasks.submit(job(8))
    assert tasks.submit_misses([task(8)], GPU, 1.0) is None
    missed = tasks.submit_misses([task(8), task(16), task(16)], GPU, 1.0)
    assert tasks.depth() == 2
    tasks.cancel(missed, "wrong device")
    assert tasks.submit_misses([task(16)], GPU, 1.0) == missed + 1


def test_a_damaged_task_fails_and_the_queue_goes_on(store, tasks, sql):
    job_id = tasks.submit(job(8, 16))
    sql(f"UPDATE sites SET site = '[]' WHERE key = '{task(8).problem.site.key}'")
    assert claim(tasks).task == task(16)
    assert jobs.job_detail(store.database, job_id).failed == 1


def test_the_catalog_has_current_winners_and_their_history(store, tasks):
    tasks.submit(job(8))
    problem = task(8).problem
    for target, time_us in ((GPU, 9.0), (Target(CPU, FAMILIES), 500.0), (GPU, 6.0)):
        store.promote(Winner(problem, target, LIBRARY, time_us))
    current = catalog.current_winners(store.database, 10)
    assert [(p.label, p.winner.time_us) for p in current] == [("n=8", 6.0), ("n=8", 500.0)]
    assert [p.winner.time_us for p in catalog.history(store.database, problem)] == [6, 500, 9]
    assert catalog.tallies(store.database, GPU) == [
        catalog.Tally("library.aten", 1, 0, *[None] * 3)
    ]
    assert catalog.problems_by_key(store.database, problem.key[:6], 10) == [(problem, "n=8")]
    assert catalog.problems_by_key(store.database, "%", 10) == []


def test_higher_priorities_go_first_and_misses_after_requests(tasks):
    tasks.submit_misses([task(8, "miss")], GPU, 1.0)
    for n, priority in ((16, 0), (24, -50), (32, 5), (40, 0)):
        tasks.submit(dataclasses.replace(job(n), priority=priority))
    assert [claim(tasks).task.label for _ in range(5)] == ["n=32", "n=16", "n=40", "miss", "n=24"]


def test_a_request_sent_again_is_the_same_job_until_that_ends(store, tasks):
    first = tasks.submit(job(8))
    assert tasks.submit(dataclasses.replace(job(8), priority=3)) == first
    assert jobs.job_detail(store.database, first).priority == 3
    assert tasks.submit(job(8, budget_s=1.0)) == first + 1
    tasks.finish(claim(tasks), None, None)
    assert tasks.submit(job(8)) == first + 2


def test_a_worker_learns_that_its_task_was_cancelled(tasks):
    job_id = tasks.submit(job(8))
    held = claim(tasks)
    assert tasks.renew("a", held)
    tasks.cancel(job_id, "on request")
    assert not tasks.renew("a", held)
