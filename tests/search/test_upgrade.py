"""A problem that has a winner under other versions."""

import dataclasses

import pytest

from gemmtune.core.results import Candidate, Trial, Winner
from gemmtune.core.target import CPU, H100, Target
from gemmtune.search.tuner import Tuner
from support.planted import config

DEFAULT, RIVAL, BEST = config(ms=30), config(copy=1), config(copy=2)
OTHERS = [config(copy=copy) for copy in range(3, 9)]


@pytest.fixture
def upgrade(store, task, planted):
    """Stores a result from another source, tunes, and returns the configs that were tried."""

    def run(best=BEST, time_us=1e6, device=CPU, more_kernels=()):
        old = Target(device, {"planted": {"source": "earlier"}})
        for finalist in (RIVAL, best):
            head = task.problem, task.loads[0], old, Candidate("planted.kernel", finalist)
            store.add_trial(Trial(*head, "ok", "final", samples_us=(time_us,)))
        store.promote(Winner(task.problem, old, Candidate("planted.kernel", best), time_us))
        kernels, seen = [planted(DEFAULT, *OTHERS, RIVAL, best), *more_kernels], []
        with Tuner(store, "cpu", kernels=kernels, on_trial=seen.append) as tuner:
            result = tuner.tune(task, 300)
        assert result.promoted, result.error
        assert result.winner == store.winner(task.problem, tuner.target)
        return result.winner, [t.candidate.config for t in seen if t.phase == "search"]

    return run


def test_finalists_that_are_as_good_as_before_need_no_search(upgrade):
    winner, tried = upgrade()
    assert tried == [BEST, RIVAL, DEFAULT]
    assert winner.candidate.config in (BEST, RIVAL)
    assert winner.time_us < 1e6  # measured anew


def test_a_winner_that_is_now_wrong_is_caught_and_searched_past(upgrade):
    winner, tried = upgrade(best=config("zeros"))
    assert tried[0] == config("zeros")
    assert winner.candidate.config["defect"] == "none"
    assert all(other in tried for other in OTHERS)


def test_finalists_that_have_become_slower_only_start_the_search(upgrade):
    _, tried = upgrade(time_us=1.0)
    assert tried[:2] == [BEST, RIVAL]
    assert all(other in tried for other in OTHERS)


def test_a_new_family_is_searched(upgrade, planted):
    newcomer = dataclasses.replace(planted(config(copy=99)), name="newcomer.kernel")
    assert config(copy=99) in upgrade(more_kernels=[newcomer])[1]


def test_another_gpu_s_result_is_not_carried_over(upgrade):
    tried = upgrade(device=H100)[1]
    assert tried[0] == DEFAULT
    assert all(other in tried for other in OTHERS)
