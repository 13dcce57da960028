import dataclasses
import math
import threading

import pytest

from gemmtune.core.errors import InputError
from gemmtune.core.problem import Load, Task
from gemmtune.search.tuner import Tuner
from gemmtune.workloads.loads import synthetic_task
from gemmtune.workloads.sites import contiguous_site, gradient_sites
from support.planted import config


def searched(store, task, tuner):
    return [t for t in store.trials(task.problem, tuner.target) if t.phase == "search"]


def test_the_built_in_kernels_tune_on_the_cpu(store, task):
    sites = [task.problem.site, *gradient_sites(task.problem.site, 40).values()]
    sites.append(contiguous_site("dense", "float16", 40, 32, 32))
    seen = []
    with Tuner(store, "cpu", on_trial=seen.append) as tuner:
        for small in (synthetic_task(site, 40) for site in sites):
            seen.clear()
            result = tuner.tune(small, 0.3)
            assert result.promoted, result.error
            assert store.winner(small.problem, tuner.target) == result.winner
            assert store.trials(small.problem, tuner.target) == seen
            assert result.outcomes == {"ok": len(seen)}, [trial.error for trial in seen]
            assert {trial.candidate.family for trial in seen} == {"library", "triton"}
    assert not tuner.target.device.is_gpu


@pytest.mark.gpu
def test_the_built_in_kernels_tune_on_a_gpu(store):
    task = synthetic_task(contiguous_site("ragged_m", "bfloat16", 2048, 1024, 1024, 16), 2048)
    with Tuner(store, "cuda:0") as tuner:
        result = tuner.tune(task, 3)
    trials = store.trials(task.problem, tuner.target)
    assert [t.error for t in trials if t.outcome not in ("ok", "pruned")] == []
    assert result.promoted, result.error
    assert any(t.candidate.family == "triton" and t.outcome == "ok" for t in trials)
    assert 4 < result.winner.time_us < 1000
    assert trials[-1].conditions.sm_clock_mhz > 0


def test_a_faster_candidate_is_promoted_with_evidence(store, task, planted):
    with Tuner(store, "cpu", kernels=[planted(config(ms=60), config())]) as tuner:
        first, second = tuner.tune(task, 300), tuner.tune(task, 300)
    assert first.promoted
    assert first.winner.candidate.config == config()
    evidence = first.winner.evidence
    assert evidence.rival.config == config(ms=60)
    assert 1 < evidence.low <= evidence.speedup <= evidence.high
    assert not second.promoted
    assert second.winner == first.winner


def test_a_stopped_search_resumes_from_its_trials(store, task, planted):
    kernel, stop = planted(*(config(copy=copy) for copy in range(12))), threading.Event()
    seen = []

    def stop_after_five(trial):
        seen.append(trial)
        if len(seen) == 5:
            stop.set()

    with Tuner(store, "cpu", kernels=[kernel], on_trial=stop_after_five) as tuner:
        stopped = tuner.tune(task, 300, stop)
    assert (stopped.winner, stopped.outcomes) == (None, {"ok": 5})
    with Tuner(store, "cpu", kernels=[kernel]) as tuner:
        assert tuner.tune(task, 300).promoted
    assert sorted(t.candidate.config["copy"] for t in searched(store, task, tuner)) == [*range(12)]


def test_the_budget_ends_the_search_but_the_default_is_measured(store, task, planted):
    kernel = planted(*(config(copy=copy) for copy in range(50)), compile_s=0.1)
    with Tuner(store, "cpu", kernels=[kernel]) as tuner:
        assert tuner.tune(task, 1e-9).winner.candidate.config == config()
    assert len(searched(store, task, tuner)) == 1


def test_every_load_of_a_mix_is_timed_and_weighted(store, task, planted):
    loads = Load(40, (40, 0, 0, 0), weight=3.0), Load(36, (9, 9, 9, 9))
    with Tuner(store, "cpu", kernels=[planted(config())]) as tuner:
        winner = tuner.tune(Task(task.problem, loads), 300).winner
    final = {t.load: t.time_us for t in store.trials(task.problem, tuner.target)}
    assert winner.time_us == pytest.approx((3 * final[loads[0]] + final[loads[1]]) / 4)


def test_a_nearby_winner_is_tried_early(store, task, planted):
    best = config(copy=1)
    with Tuner(store, "cpu", kernels=[planted(config(ms=40), best)]) as tuner:
        tuner.tune(task, 300)
    larger = synthetic_task(task.problem.site, 60)
    kernel = planted(*(config(copy=copy) for copy in range(2, 12)), best)
    with Tuner(store, "cpu", kernels=[kernel]) as tuner:
        tuner.tune(larger, 300)
    assert searched(store, larger, tuner)[1].candidate.config == best


def test_tuning_goes_on_after_a_release(store, task, planted):
    with Tuner(store, "cpu", kernels=[planted(config())]) as tuner:
        winner = tuner.tune(task, 300).winner
        tuner.release()
        assert tuner.tune(task, 300).winner == winner


def test_a_problem_that_cannot_be_set_up_blames_no_candidate(store, task, planted):
    huge = synthetic_task(contiguous_site("dense", "bfloat16", 1, 1 << 30, 1 << 20), 1)
    declined = synthetic_task(dataclasses.replace(task.problem.site, dtype="float32"), 40)
    with Tuner(store, "cpu", kernels=[planted(config())]) as tuner:
        assert "cannot set up" in tuner.tune(huge, 300).error
        assert store.trials(huge.problem, tuner.target) == []
        assert "it takes 16-bit inputs" in tuner.tune(declined, 300).error
        assert tuner.tune(task, 300).promoted


@pytest.mark.parametrize("device", ["gpu", "cuda:-1", "cuda:99"])
def test_a_device_that_does_not_exist_is_refused(store, device):
    with pytest.raises(InputError, match=device):
        Tuner(store, device)


@pytest.mark.parametrize("budget_s", [0, -1, math.nan, math.inf])
def test_a_budget_must_be_positive_and_finite(store, task, budget_s):
    with Tuner(store, "cpu") as tuner, pytest.raises(InputError, match="budget"):
        tuner.tune(task, budget_s)
