"""The paired test, and the timing that feeds it."""

import gc
import itertools
import statistics
import time

import numpy as np
import pytest
import torch

from gemmtune.core.results import Candidate
from gemmtune.search.measure.timing import time_interleaved
from gemmtune.search.paired import challenge

RIVAL, *OTHERS = (Candidate("some.kernel", {"copy": copy}) for copy in range(7))


def noisy_rounds(generator, times_us, rounds):
    """Clocks drift, every sample is noisy, and one in twenty is disturbed."""
    shape = len(times_us), rounds
    noise = generator.lognormal(0, 0.02, shape) * np.where(generator.random(shape) < 0.05, 3, 1)
    samples = np.outer(times_us, np.linspace(1, 1.25, rounds)) * noise
    return dict(zip([RIVAL, *OTHERS], samples, strict=False))


@pytest.mark.parametrize(("challengers", "rounds"), [(1, 12), (6, 12), (6, 60)])
def test_equals_are_rarely_promoted(challengers, rounds):
    generator = np.random.default_rng(1)
    races = (noisy_rounds(generator, [100] * (1 + challengers), rounds) for _ in range(100))
    assert sum(bool(challenge(RIVAL, race)) for race in races) <= 5


def test_a_small_real_gain_is_promoted_and_a_loss_is_not():
    generator = np.random.default_rng(1)
    races = (noisy_rounds(generator, [100, 103, 97], 60) for _ in range(100))
    assert sum(list(challenge(RIVAL, race)) == [OTHERS[1]] for race in races) >= 95


@pytest.mark.parametrize("name", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_identical_candidates_raced_100_times_are_rarely_promoted(name):
    device = torch.device(name)
    a = torch.randn((96 if name == "cpu" else 512,) * 2, device=device)
    promotions = 0
    for _ in range(100):
        samples_us = time_interleaved([lambda: a @ a] * 2, 12, device)
        promotions += bool(challenge(RIVAL, dict(zip([RIVAL, *OTHERS], samples_us, strict=False))))
    assert promotions <= 5


def test_each_round_runs_every_call_and_each_keeps_its_own_samples():
    order = []

    def call(index):
        return lambda: (order.append(index), time.sleep(0.02 * (index == 1)))

    samples_us = time_interleaved([call(index) for index in range(3)], 6, torch.device("cpu"))
    assert all(sorted(order[first : first + 3]) == [0, 1, 2] for first in range(0, 18, 3))
    assert [len(samples) for samples in samples_us] == [6, 6, 6]
    assert min(samples_us[1]) >= 20_000 > min(samples_us[0])


def test_no_garbage_collection_is_charged_to_a_call_on_the_host():
    collecting = []
    time_interleaved([lambda: collecting.append(gc.isenabled())], 2, torch.device("cpu"))
    assert collecting == [False, False]
    assert gc.isenabled()


@pytest.mark.gpu
def test_the_time_to_launch_does_not_count():
    x = torch.zeros(8, device="cuda")

    def slow_to_launch():
        end = time.perf_counter() + 150e-6
        while time.perf_counter() < end:
            pass
        x.add_(1)

    (samples_us,) = time_interleaved([slow_to_launch], 30, x.device)
    assert statistics.median(samples_us) < 30


@pytest.mark.parametrize("period", [2, 3, 4, 8])
def test_a_disturbance_that_comes_round_regularly_favours_neither_call(period, monkeypatch):
    """As time slices do on a shared GPU. In the order ABBA, a period of 4 always strikes A."""
    launches = itertools.count()

    def time_us(call, before):
        number = next(launches)
        return 100 + 50 * (number % period == 0) + (number % 4 == 3)

    monkeypatch.setattr("gemmtune.search.measure.timing._time_on_host", time_us)
    races = (time_interleaved([print] * 2, 12, torch.device("cpu")) for _ in range(400))
    promotions = sum(bool(challenge(RIVAL, {RIVAL: a, OTHERS[0]: b})) for a, b in races)
    assert promotions <= 10


def test_too_few_rounds_prove_nothing():
    assert not challenge(RIVAL, {RIVAL: [2.0] * 6, OTHERS[0]: [1.0] * 6})
    assert challenge(RIVAL, {RIVAL: [2.0] * 7, OTHERS[0]: [1.0] * 7})
