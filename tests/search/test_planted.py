"""A broken candidate costs that candidate and nothing else."""

import pytest

from gemmtune.search.limits import Limits
from gemmtune.search.tuner import Tuner
from support.planted import DEFECTS, config

GPU_DEFECTS = [
    "zeros",
    "unwritten_tile",
    "out_of_memory",
    "compile_error",
    "out_of_bounds",
    "fault",
    "hang",
]


def check_all_are_caught(store, task, planted, device, defects, limits):
    # The search has to get past every defect to reach the last good config.
    kernel = planted(config(ms=40), *map(config, defects), config(copy=1))
    with Tuner(store, device, kernels=[kernel], limits=limits) as tuner:
        result = tuner.tune(task, 300)
        assert result.error is None
        assert result.winner.candidate.config == config(copy=1)
        done = kernel.logged("compile"), kernel.logged("load")
        assert tuner.tune(task, 300).winner == result.winner

    trials = store.trials(task.problem, tuner.target)
    for defect in defects:
        (trial,) = (t for t in trials if t.candidate.config["defect"] == defect)
        outcome, reason = DEFECTS[defect]
        assert (defect, trial.outcome) == (defect, outcome), trial.error
        assert reason in trial.error
        assert not trial.samples_us
    assert all(t.outcome == "ok" for t in trials if t.candidate.config["defect"] == "none")
    assert kernel.logged("compile") == done[0]
    assert set(kernel.logged("load")[len(done[1]) :]) == {"none"}
    return trials


def test_defects_on_the_cpu(store, task, planted):
    check_all_are_caught(store, task, planted, "cpu", list(DEFECTS), Limits(run_s=5))


@pytest.mark.gpu
def test_defects_on_a_gpu(store, task, planted):
    limits = Limits(run_s=3, compile_workers=2)
    trials = check_all_are_caught(store, task, planted, "cuda:0", GPU_DEFECTS, limits)
    (fault,) = (t for t in trials if t.outcome == "crash")
    assert "CUDA" in fault.error


def test_a_compiler_that_hangs_is_killed(store, task, planted):
    kernel = planted(config(), config("compiler_hang"), config(copy=1))
    with Tuner(store, "cpu", kernels=[kernel], limits=Limits(compile_s=5)) as tuner:
        assert tuner.tune(task, 300).winner
    trials = store.trials(task.problem, tuner.target)
    assert [t.outcome for t in trials if t.phase == "search"] == ["ok", "hang", "ok"]


def test_a_new_tuner_does_not_retry_a_failure(store, task, planted):
    kernel = planted(config("fault"), config("compile_error"), config())
    for _ in range(2):
        with Tuner(store, "cpu", kernels=[kernel]) as tuner:
            assert tuner.tune(task, 300).winner.candidate.config == config()
    assert kernel.logged("load").count("fault") == 1
    assert kernel.logged("compile").count("compile_error") == 1


def test_when_nothing_works_the_error_says_why(store, task, planted):
    with Tuner(store, "cpu", kernels=[planted(config("zeros"), config("compile_error"))]) as tuner:
        result = tuner.tune(task, 300)
    assert "1 wrong" in result.error
    assert "1 compile_error" in result.error
    assert result.winner is None
    assert store.winner(task.problem, tuner.target) is None


@pytest.mark.parametrize("rows", [33, 48])
def test_a_winner_is_verified_at_both_ends_of_its_bucket(store, task, planted, rows):
    fastest = config(f"wrong_at_{rows}_rows")
    with Tuner(store, "cpu", kernels=[planted(config(ms=40), fastest)]) as tuner:
        result = tuner.tune(task, 300)
    assert result.winner.candidate.config == config(ms=40)
    own = [t for t in store.trials(task.problem, tuner.target) if t.candidate.config == fastest]
    assert (own[0].outcome, own[0].load.rows) == ("ok", 40)
    assert (own[-1].outcome, own[-1].load.rows) == ("wrong", rows)
