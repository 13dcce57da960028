import dataclasses
import json
import statistics
from unittest import mock

import pytest
import torch

from gemmtune.bench import dense
from gemmtune.bench.case import Measurement, Race
from gemmtune.bench.floor import MeasuredRates, measure_rates
from gemmtune.bench.grouped import GroupedCase
from gemmtune.bench.measure import measure
from gemmtune.bench.suites import select_cases
from gemmtune.bench.summary import summarise
from gemmtune.cli import main
from gemmtune.core.errors import InputError
from support.kernels import ON_GPU, TORCH_DEVICE, load_of, site_of

RATES = MeasuredRates(flops_per_us=790e6, bytes_per_us=4.3e6)


def small_case(kind=GroupedCase):
    site = site_of("ragged_m", n=64, k=64)
    return kind("small", "forward", site, load_of(site, [16, 0, 24, 8]))


def test_the_grouped_suite_has_7_decode_and_15_training_cases():
    kinds = [case.kind for case in select_cases("grouped", None)]
    assert [kinds.count(kind) for kind in ("decode", "forward", "backward")] == [7, 5, 10]


def test_the_floor_counts_flops_in_training_and_only_used_experts_in_decode():
    (training,) = select_cases("grouped", "dsv2-lite/4096/forward")
    assert RATES.floor_us(*training.work()) == pytest.approx(2 * 24576 * 2816 * 2048 / 790e6)
    (decode,) = select_cases("grouped", "dsv2-lite/16")
    used = sum(size > 0 for size in decode.load.sizes)
    assert used < 64
    assert RATES.floor_us(*decode.work()) == pytest.approx(used * 2816 * 4096 / 4.3e6, rel=0.01)


@pytest.mark.parametrize(
    ("pattern", "count"), [("QWEN3*wgrad", 2), ("decode", 7), ("mixtral, gpt-oss", 8), ("*", 22)]
)
def test_patterns(pattern, count):
    assert len(select_cases("grouped", pattern)) == count


@pytest.mark.parametrize(("suite", "pattern"), [("nope", None), ("grouped", "llama")])
def test_an_unknown_suite_or_case_is_named(suite, pattern):
    with pytest.raises(InputError, match=pattern or suite):
        select_cases(suite, pattern)


def test_a_case_is_timed_beside_its_peer():
    rates = measure_rates(TORCH_DEVICE)
    measured = measure(small_case(), TORCH_DEVICE, ["aten"], rates)
    assert measured.errors == {}
    assert list(measured.times_us) == ["gemmtune", "aten"]
    assert measured.floor_us == rates.floor_us(*small_case().work()) > 0
    assert min(measured.times_us.values()) > 0
    assert "untuned" in measured.kernel
    json.dumps(dataclasses.asdict(measured))


def test_a_sustained_case_gives_the_time_of_one_call():
    class Sustained(GroupedCase):
        is_sustained = True

    def time_interleaved(calls, rounds, device, settings):
        return [[1000.0] * rounds for _ in calls]

    with mock.patch("gemmtune.search.measure.timing.time_interleaved", time_interleaved):
        measured = measure(small_case(Sustained), TORCH_DEVICE, [], RATES)
    assert measured.times_us == {"gemmtune": 500.0}


def test_a_wrong_or_failing_contender_gets_no_time():
    class Spoiled(GroupedCase):
        def race(self, device, peers):
            race = super().race(device, peers)
            right = race.contenders["aten"]
            extra = {"quack": lambda: right() * 1.1, "inductor": lambda: 1 / 0}
            return Race(race.contenders | extra, race.fault, race.kernel)

    measured = measure(small_case(Spoiled), TORCH_DEVICE, ["aten"], RATES)
    assert set(measured.times_us) == {"gemmtune", "aten"}
    assert measured.errors["quack"].startswith("wrong result")
    assert measured.errors["inductor"] == "failed: division by zero"


def test_the_summary_takes_the_best_peer_case_by_case():
    def measured(**times_us):
        return Measurement("grouped", "case", "forward", "gpu", 50, times_us, "", {})

    rows = summarise(
        [measured(gemmtune=100, aten=200, quack=90), measured(gemmtune=100, aten=110, quack=400)]
    )
    by_rival = {rival: (mean, least) for _, rival, _, mean, least in rows}
    assert by_rival["best peer"] == pytest.approx((statistics.geometric_mean([0.9, 1.1]), 0.9))
    assert by_rival["floor"] == pytest.approx((0.5, 0.5))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--peers", "cudnn"], "no peer 'cudnn'"),
        (["--budget", "-1"], "--budget"),
        (["--kernel", "cudnn"], "no family 'cudnn'"),
        (["--kernel", "triton", "--budget", "0"], "tunes afresh"),
        pytest.param([], "needs a CUDA GPU", marks=pytest.mark.skipif(ON_GPU, reason="has a GPU")),
    ],
)
def test_the_command_refuses_in_one_line(arguments, cause, capsys):
    with pytest.raises(SystemExit) as ended:
        main(["bench", "grouped", "--json", *arguments])
    out, error = capsys.readouterr()
    assert (ended.value.code, out, error.count("\n")) == (2, "", 1)
    assert cause in error


@pytest.mark.gpu
def test_the_measured_rates_are_those_of_a_gpu():
    rates = measure_rates(torch.device("cuda", 0))
    assert 2e7 < rates.flops_per_us < 3e9
    assert 2e5 < rates.bytes_per_us < 1e7


def test_the_dense_suite_fuses_its_8_cases():
    sites = [task.problem.site for case in select_cases("dense", None) for task in case.tasks()]
    assert len(sites) == 8
    assert all(site.epilogue and site.aligned for site in sites)


@pytest.mark.parametrize("function", dict.fromkeys(case[1] for case in dense.CASES))
def test_a_dense_case_takes_what_inductor_is_given_and_not_zeros(function, monkeypatch):
    monkeypatch.setattr(dense, "max_autotuned", lambda f, a, b: lambda: f(a.float(), b.float()))
    case = dense.DenseCase("small", "forward", function, (128, 64, 32))
    race = case.race(TORCH_DEVICE, ["bare", "inductor"])
    results = {name: call() for name, call in race.contenders.items()}
    pairs = zip(results["inductor"], results["gemmtune"], strict=True)
    results["inductor"] = [t.to(ours.dtype) if t.itemsize > 1 else t for t, ours in pairs]
    assert [race.fault(name, result) for name, result in results.items()] == [None] * 3
    assert race.fault("gemmtune", [torch.zeros_like(t) for t in results["gemmtune"]])
