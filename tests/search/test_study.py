import dataclasses
import itertools
import math

import numpy as np

from gemmtune.core.target import CPU
from gemmtune.search.sampler.space import Space
from gemmtune.search.sampler.study import Reading, Study
from support.planted import Planted, config


class Blind(Planted):
    def costs_us(self, site, loads, configs, device):
        return np.ones((len(loads), len(configs)))


def grid(*sizes):
    return [config(*values) for values in itertools.product(*sizes)]


def test_every_candidate_is_proposed_once_even_among_failures(task, planted):
    space = Space(task, [planted(*grid("ab", range(5), range(4)))], CPU)
    study, asked = Study(space), []
    while (row := study.ask(space.everything())) is not None:
        asked.append(row)
        fails = space.candidates[row].config["defect"] == "a"
        study.tell(row, None if fails else Reading(1.0 + len(asked)))
    assert sorted(asked) == list(range(40))


def test_results_lead_to_the_best_where_the_cost_model_has_no_opinion(task):
    space = Space(task, [Blind(grid("abc", range(10), range(10)), None)], CPU)
    study, best = Study(space), math.inf
    for _ in range(60):
        row = study.ask(space.everything())
        defect, ms, copy = space.candidates[row].config.values()
        time_us = 10 + abs(ms - 7) + abs(copy - 6) + 3 * (defect != "c")
        study.tell(row, Reading(time_us))
        best = min(best, time_us)
    assert best == 10


def test_only_allowed_rows_are_proposed(task, planted):
    kernel = planted(config(), config(ms=1))
    space = Space(task, [dataclasses.replace(kernel, name=f"{f}.kernel") for f in "ab"], CPU)
    study, families = Study(space), []
    while (row := study.ask(space.families["b"])) is not None:
        study.tell(row, Reading(1.0))
        families.append(space.candidates[row].family)
    assert families == ["b", "b"]


def test_a_paired_reading_outweighs_a_time_taken_at_other_clocks(task):
    study = Study(Space(task, [Blind(grid("ab", [0], [0]), None)], CPU))
    study.tell(0, Reading(100.0))
    study.tell(1, Reading(104.0, to_leader=0.98))
    assert study.leader == 1


def test_compiles_are_chosen_for_different_binaries(task):
    space = Space(task, [Blind(grid("ab", range(5), range(3)), None)], CPU)
    rows = list(Study(space).binaries(np.zeros(30), compiling=[0]))
    assert sorted(space.siblings[row][0] for row in [0, *rows]) == [0, 1, 2, 15, 16, 17]
