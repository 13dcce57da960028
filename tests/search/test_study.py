import itertools
import math

from gemmtune.core.target import CPU
from gemmtune.search.space import Space
from gemmtune.search.study import Study
from support.planted import config


def test_every_candidate_is_proposed_once_even_among_failures(task, planted):
    configs = [config(*values) for values in itertools.product("ab", range(5), range(4))]
    space = Space(task, [planted(*configs)], CPU)
    study, asked = Study(space), []
    while candidate := study.ask(space.everything()):
        asked.append(space.row[candidate])
        study.tell(candidate, None if candidate.config["defect"] == "a" else 1.0 + len(asked))
    assert sorted(asked) == list(range(40))


def test_results_lead_to_a_best_that_the_cost_model_ranks_late(task, planted):
    configs = [config(*values) for values in itertools.product("abc", range(10), range(10))]
    space = Space(task, [planted(*configs)], CPU)
    study, best = Study(space), math.inf
    for _ in range(100):
        candidate = study.ask(space.everything())
        defect, ms, copy = candidate.config.values()
        time_us = 10 + abs(ms - 7) + abs(copy - 6) + 3 * (defect != "c")
        study.tell(candidate, time_us)
        best = min(best, time_us)
    assert best == 10


def test_only_allowed_rows_are_proposed(task, planted):
    kernels = [planted(config(), config(ms=1), name=f"{family}.kernel") for family in "ab"]
    space = Space(task, kernels, CPU)
    study = Study(space)
    study.tell(space.candidates[0], 1.0)
    asked = iter(lambda: study.ask(space.families["b"]), None)
    assert [candidate.family for candidate in asked] == ["b", "b"]
    assert [candidate.family for candidate in space.most_promising(1)] == ["a", "b"]
