"""The `crowded` suite."""

import dataclasses

import pytest

from gemmtune.bench import crowded
from gemmtune.bench.batches import Batch
from gemmtune.bench.case import Measurement
from gemmtune.bench.floor import MeasuredRates
from gemmtune.bench.measure import measure
from gemmtune.bench.suites import select_cases
from gemmtune.bench.summary import summarise
from gemmtune.cli.bench import print_measurements
from gemmtune.workloads.experts import layer_sites
from gemmtune.workloads.models import Model
from support.kernels import ON_GPU, TORCH_DEVICE

RATES = MeasuredRates(flops_per_us=790e6, bytes_per_us=4.3e6)


def test_it_holds_every_gemm_of_the_layer_s_training_step():
    sites = {case.site for case in select_cases("crowded", "gemma-4")}
    assert sites >= set(layer_sites(crowded.BATCHES[-1].model, "bfloat16", backward=True).values())
    (wide,) = select_cases("crowded", "32-groups")
    assert wide.site.describe(wide.load.rows) == "ragged_m bfloat16 32768x1536x2048 g32 kk"


def test_each_kind_of_case_is_checked_and_timed():
    for case in crowded._cases_of(Batch(Model("small", 64, 32, experts=4, top_k=2), 24)):
        measured = measure(case, TORCH_DEVICE, ["aten", "quack"], RATES)
        contenders = ["gemmtune"] if "fused" in case.name else ["gemmtune", "aten"]
        assert (measured.errors, list(measured.times_us)) == ({}, contenders)
        assert list(measured.crowded_us) == (contenders if ON_GPU else [])


def test_the_summary_compares_the_crowded_times(capsys):
    alone = Measurement(
        "crowded", "a", "forward", "gpu", 50, {"gemmtune": 100, "aten": 120}, "", {}
    )
    measured = dataclasses.replace(alone, crowded_us={"gemmtune": 110, "aten": 198})
    by_rival = {rival: mean for _, rival, _, mean, _ in summarise([measured])}
    assert by_rival["aten"] == pytest.approx(1.8)
    print_measurements([measured])
    assert "198 (1.65x)" in capsys.readouterr().out
