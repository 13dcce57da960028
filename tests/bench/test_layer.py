import sys

import pytest
import torch

import gemmtune
from gemmtune.bench import external, layer
from gemmtune.bench.case import Measurement
from gemmtune.bench.floor import MeasuredRates
from gemmtune.bench.huggingface import QWEN3_30B, time_steps
from gemmtune.bench.measure import measure
from gemmtune.bench.suites import select_cases
from gemmtune.bench.summary import summarise
from gemmtune.cli.bench import print_measurements
from gemmtune.runtime import winners
from gemmtune.workloads.models import Model
from support.kernels import TORCH_DEVICE

RATES = MeasuredRates(flops_per_us=790e6, bytes_per_us=4.3e6)
SMALL = Model("small", hidden=64, intermediate=32, experts=16, top_k=2)


def test_the_suite_and_its_floors():
    cases = {case.name: case for case in select_cases("layer", None)}
    assert len(cases) == 21
    floors = {name: RATES.floor_us(*case.work()) for name, case in cases.items()}
    assert floors["gemma-4/8192/backward"] == pytest.approx(18 * 65536 * 2816 * 704 / 790e6)
    used = sum(size > 0 for size in cases["olmoe/8"].load.sizes)
    assert floors["olmoe/8"] == pytest.approx(used * 6 * 2048 * 1024 / 4.3e6, rel=0.01)


def test_each_regime_has_its_own_mean():
    times_us = {"gemmtune": 1.0}
    measured = [
        Measurement(c.suite, c.name, c.kind, "gpu", 1, times_us, "", {}, regime=c.regime())
        for c in select_cases("layer", None)
    ]
    assert {name: count for name, _, count, *_ in summarise(measured)} == {
        "layer 1 token": 3,
        "layer 8 to 64 tokens": 6,
        "layer prefill": 5,
        "layer gpt-oss-20b": 3,
        "layer forward and backward": 4,
    }


@pytest.mark.parametrize(
    ("kind", "skipped"),
    [
        ("decode", {"vllm", "triton_kernels"}),
        ("prefill", {"vllm", "triton_kernels", "sonic"}),
        ("backward", {"sonic"}),
    ],
)
def test_a_peer_that_is_not_extracted_is_skipped(monkeypatch, kind, skipped):
    monkeypatch.setitem(sys.modules, external.PACKAGE, None)
    case, peers = layer.LayerCase("small", kind, SMALL, 12), ["vllm", "triton_kernels", "sonic"]
    measured = measure(case, TORCH_DEVICE, peers, RATES)
    assert (list(measured.times_us), measured.regime) == (["gemmtune"], case.regime())
    assert {name: why[:8] for name, why in measured.errors.items()} == dict.fromkeys(
        skipped, "skipped:"
    )


@pytest.mark.parametrize("kind", ["decode", "backward"])
def test_a_case_tunes_what_it_runs_on_the_load_that_it_runs(kind, capsys):
    winners.clear()
    case = layer.LayerCase("small", kind, SMALL, 12)
    measured = measure(case, TORCH_DEVICE, [], RATES)
    assert (measured.errors, list(measured.times_us)) == ({}, ["gemmtune"])
    ran = {record.site for record in winners.site_states()}
    assert ran == {task.problem.site for task in case.tasks()}
    ids = case.arguments(TORCH_DEVICE)[3]
    assert tuple(ids.flatten().bincount(minlength=16).tolist()) == case.load.sizes
    print_measurements([measured])
    assert ("kept for the backward pass" in capsys.readouterr().out) == (kind == "backward")


def test_the_check_passes_the_peer_and_fails_a_lost_choice():
    case = layer.LayerCase("small", "backward", SMALL, 40)
    race, arguments = case.race(TORCH_DEVICE, []), case.arguments(TORCH_DEVICE)
    seed = arguments[0].roll(1, 1)
    assert race.fault("compiled", layer.step(layer.plain_layer, arguments, seed)) is None
    arguments[3][7, 1] = -1
    assert "1 of 40 rows" in race.fault("gemmtune", layer.step(gemmtune.moe, arguments, seed))


def test_saved_bytes():
    arguments = layer.LayerCase("small", "backward", SMALL, 40).arguments(TORCH_DEVICE)
    x, product, routing = 40 * 64 * 2, 80 * 64 * 2, 80 * (4 + 4 + 4) + 16 * 4
    assert layer.saved_bytes(gemmtune.moe, arguments) == x + product + routing


def test_a_transformers_step_is_timed_both_ways():
    transformers = pytest.importorskip("transformers", "5.17")
    small = {"hidden_size": 32, "moe_intermediate_size": 16, "num_experts": 8, "head_dim": 8}
    config = transformers.Qwen3MoeConfig(**QWEN3_30B | small, num_hidden_layers=1)
    stock, ours = time_steps(config, 16, torch.device(TORCH_DEVICE)).values()
    assert min(stock["step_ms"], ours["step_ms"]) > 0
    assert ours["loss"] == pytest.approx(stock["loss"], rel=0.01)
