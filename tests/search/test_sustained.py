"""The final test at the power limit, and the two ways to read a routed site's tokens."""

import dataclasses
from unittest import mock

import numpy as np
import pytest

from gemmtune.core.problem import Site
from gemmtune.core.results import Candidate
from gemmtune.core.target import H100
from gemmtune.kernels.registry import kernel_named
from gemmtune.search.measure import timing
from gemmtune.search.measure.worker import DeviceSession, _Span
from gemmtune.search.sampler.space import Space
from gemmtune.search.sampler.study import Reading, Study
from gemmtune.search.sustained import challenge_in_turns
from gemmtune.search.tuner import _both_ways
from gemmtune.search.worker_process import CallError
from gemmtune.workloads.loads import synthetic_task
from support.scripted_gpu import DEFAULT, LIBRARY, OTHER, ScriptedGpu

SITE = Site("ragged_m", "bfloat16", None, 2048, 2048, groups=64)
GROUPED, ROUTED = (synthetic_task(dataclasses.replace(SITE, top_k=k), 32768) for k in (0, 8))
PLAIN = synthetic_task(Site("dense", "bfloat16", None, 4096, 4096), 8192)
GATHERING = Candidate("b.k", {"gather": True})


@pytest.mark.parametrize(("sustained_us", "expected"), [(440, LIBRARY), (415, DEFAULT)])
def test_a_gemm_leaves_cublas_only_if_it_is_faster_back_to_back(sustained_us, expected):
    gpu = ScriptedGpu({LIBRARY: (400, 1.7, 430), DEFAULT: (360, 1.1, sustained_us)})
    assert gpu.winner(PLAIN).candidate == expected


def test_a_stored_winner_that_is_slower_back_to_back_gives_way_to_cublas():
    figures = {LIBRARY: (400, 1.7, 430), DEFAULT: (450, 1.1), OTHER: (370, 1.1, 440)}
    assert ScriptedGpu(figures).winner(PLAIN, OTHER).candidate == LIBRARY


@pytest.mark.parametrize(
    ("sustained_us", "expected", "rival", "speedup"),
    [(440, DEFAULT, LIBRARY, 1.1 * 500 / 400), (420, OTHER, DEFAULT, 430 / 420)],
)
def test_a_winner_must_beat_the_default_back_to_back(sustained_us, expected, rival, speedup):
    figures = {LIBRARY: (500, 1.7), DEFAULT: (400, 1.1, 430), OTHER: (380, 1.1, sustained_us)}
    gpu = ScriptedGpu(figures)
    winner = gpu.winner(GROUPED)
    assert (winner.candidate, winner.evidence.rival) == (expected, rival)
    assert winner.evidence.speedup == pytest.approx(speedup)
    assert gpu.turns == [DEFAULT, OTHER] * 4


@pytest.mark.parametrize(
    ("task", "default_us", "other_us"),
    [
        (GROUPED, 400, 401),  # nothing challenges the default
        (GROUPED, 4000, 3800),  # it waits for memory
        (synthetic_task(SITE, 4096), 60, 55),
    ],
)
def test_no_turn_is_taken_where_it_would_decide_nothing(task, default_us, other_us):
    times_us = {LIBRARY: 2 * default_us, DEFAULT: default_us, OTHER: other_us}
    gpu = ScriptedGpu({candidate: (us, 1.1) for candidate, us in times_us.items()})
    assert gpu.winner(task).candidate == min(times_us, key=times_us.get)
    assert not gpu.turns


@pytest.mark.parametrize(("library_us", "expected"), [(450, DEFAULT), (420, LIBRARY)])
def test_a_default_that_is_close_to_the_library_is_still_the_one_to_beat(library_us, expected):
    figures = {LIBRARY: (410, 1.1, library_us), DEFAULT: (400, 1.1, 430), OTHER: (390, 1.1, 440)}
    assert ScriptedGpu(figures).winner(GROUPED).candidate == expected


def test_a_slight_lead_takes_all_the_rounds():
    gpu = ScriptedGpu({LIBRARY: (500, 1.7), DEFAULT: (400, 1.1), OTHER: (396, 1.1)})
    assert gpu.winner(GROUPED).evidence.pairs == gpu.turns.count(OTHER) == 10


def test_a_candidate_that_fails_only_back_to_back_is_dropped():
    class Failing(ScriptedGpu):
        def sustain(self, candidates, *others):
            if OTHER in candidates:
                raise CallError("hang", "it never ended")
            return super().sustain(candidates, *others)

    gpu = Failing({LIBRARY: (500, 1.7), DEFAULT: (400, 1.1), OTHER: (380, 1.1)})
    assert gpu.winner(GROUPED).candidate == DEFAULT


@pytest.mark.parametrize(("gain", "least", "most"), [(0.99, 0, 0.01), (1, 0, 0.1), (1.03, 0.9, 1)])
def test_noisy_turns_promote_a_real_gain_and_rarely_a_tie(gain, least, most):
    generator, turns = np.random.default_rng(0), []
    times_us = {DEFAULT: 400, OTHER: 400 / gain, LIBRARY: 400 / min(gain, 1)}

    def take_turns(entrants, rounds):
        turns[-1] += len(entrants) * rounds
        noise = generator.lognormal(0, 0.01, (len(entrants), rounds))
        noise *= np.where(generator.random(noise.shape) < 0.05, 1.15, 1)  # the clock dips
        return noise * np.linspace(1, 1.1, rounds) * [[times_us[c]] for c in entrants]

    promoted = 0
    for _ in range(400):
        turns.append(0)
        promoted += bool(challenge_in_turns(DEFAULT, [OTHER, LIBRARY], take_turns))
    assert least <= promoted / 400 <= most
    assert max(turns) <= 24


def test_a_turn_times_the_chosen_load_once_the_clock_has_followed_the_draw(monkeypatch):
    card = {"now_us": 0.0, "slowness": 1.0}

    def launch(cycles, draw):
        def call():
            card["slowness"] += (draw - card["slowness"]) / 4
            card["now_us"] += cycles * card["slowness"]

        return call

    def time_interleaved(calls, rounds, device, settings):
        samples_us = [[] for _ in calls]
        for index in [*range(len(calls))] * rounds:
            with settings[index]():
                start_us = card["now_us"]
                calls[index]()
                samples_us[index].append(card["now_us"] - start_us)
        return samples_us

    monkeypatch.setattr(timing, "time_interleaved", time_interleaved)
    session = DeviceSession()
    spans = [_Span(None), _Span(None), _Span(launch(100, 1.0)), _Span(launch(95, 1.2), others_us=4)]
    session._spans = mock.Mock(return_value=spans)
    samples_us = session.sustain([DEFAULT, OTHER], 1, 2, (30, 10)).samples_us
    np.testing.assert_allclose(samples_us, [[[100, 100]], [[110, 110]]], rtol=1e-3)


def test_the_other_way_to_read_the_tokens_gets_its_turns():
    alike = {Candidate("a.k", {"copy": copy}): (400 + copy, 1.1) for copy in range(1, 7)}
    figures = {LIBRARY: (500, 1.7), DEFAULT: (400, 1.1, 430), GATHERING: (415, 1.1, 418)}
    assert ScriptedGpu(figures | alike).winner(ROUTED).candidate == GATHERING


def test_the_search_tries_both_ways_and_learns_that_one_is_mispredicted():
    space = Space(ROUTED, [kernel_named("triton.pointer")], H100)
    rows = sorted((space.row[c] for c in _both_ways(ROUTED, space)), key=space.gathers.__getitem__)
    for row, members in zip(rows, (~space.gathers, space.gathers), strict=True):
        assert members[row]
        assert space.log_costs[row] == space.log_costs[members].min()

    study = Study(space)
    study.tell(rows[0], Reading(400.0))
    study.tell(rows[1], Reading(500.0, to_leader=1.25))
    assert not any(space.gathers[np.argsort(-study.gains() * study.free)[:20]])
