"""The FP8 suites, on a small model. The peers' adapters run only where the peers are extracted."""

import sys
import zipfile

import pytest
import torch

from gemmtune.bench import external, fp8
from gemmtune.bench.batches import Batch
from gemmtune.bench.case import Race
from gemmtune.bench.external import __main__ as extraction
from gemmtune.bench.floor import MeasuredRates
from gemmtune.bench.fp8 import Fp8LayerCase
from gemmtune.bench.fp8_gemms import Fp8GemmsCase
from gemmtune.bench.measure import measure
from gemmtune.bench.rowwise import RowwiseCase, WeightGradientCase
from gemmtune.bench.suites import select_cases
from gemmtune.bench.summary import summarise
from gemmtune.cli.bench import print_measurements
from gemmtune.kernels.registry import default_candidate
from gemmtune.runtime import winners
from gemmtune.workloads.models import Model
from support.kernels import TORCH_DEVICE, device

RATES = MeasuredRates(flops_per_us=800e6, bytes_per_us=3.04e6, fp8_flops_per_us=1495e6)
BATCH = Batch(Model("small", hidden=256, intermediate=256, experts=8, top_k=2), 6)


@pytest.fixture(autouse=True)
def no_winners():
    winners.clear()
    yield
    winners.clear()


def test_the_suites_and_their_floors():
    cases = {(c.suite, c.name): c for c in select_cases("fp8, fp8-gemms,rowwise", None)}
    kinds = [case.kind for case in cases.values() if case.suite == "fp8"]
    assert (kinds.count("decode"), kinds.count("prefill"), len(cases)) == (9, 5, 14 + 5 + 5)
    for name, floor_us in {
        ("fp8", "olmoe/1"): 8 * 3 * 2048 * 1024 / 3.04e6,
        ("fp8", "olmoe/4096"): 6 * 32768 * 2048 * 1024 / 1495e6,
        ("rowwise", "olmoe/4096"): 4 * 32768 * 2048 * 1024 / 1495e6,
    }.items():
        found_us = RATES.floor_us(*cases[name].work(), fp8=cases[name].is_fp8)
        assert found_us == pytest.approx(floor_us, rel=0.002)


@pytest.mark.parametrize(
    ("kind", "least", "most"),
    [
        (Fp8LayerCase, 0.03, 0.06),
        (Fp8GemmsCase, 0.001, 0.004),
        (RowwiseCase, 0.001, 0.004),
        (WeightGradientCase, 0.001, 0.004),
    ],
)
def test_a_case_tunes_what_it_runs_and_measures_its_error(kind, least, most):
    case = kind(BATCH)
    measured = measure(case, TORCH_DEVICE, ["fused", "default"], RATES)
    assert measured.errors == {}
    assert list(measured.times_us) == ["gemmtune", "fused"][: 1 + (kind is Fp8GemmsCase)]
    assert least < measured.relative_errors["gemmtune"] < most
    ran = {record.site for record in winners.site_states()}
    assert ran == {task.problem.site for task in case.tasks()}


@pytest.mark.parametrize("kind", [Fp8LayerCase, Fp8GemmsCase, RowwiseCase, WeightGradientCase])
def test_a_result_a_tenth_out_is_wrong(kind):
    race = kind(BATCH).race(TORCH_DEVICE, [])
    result = race.contenders["gemmtune"]()
    (result[-1] if isinstance(result, list) else result).mul_(1.1)
    assert race.fault("gemmtune", result)


@pytest.mark.parametrize(("kind", "peer"), [(Fp8LayerCase, "vllm"), (Fp8GemmsCase, "deepgemm")])
def test_a_peer_that_is_absent_is_reported_as_skipped(kind, peer, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, external.PACKAGE, None)
    measured = measure(kind(BATCH), TORCH_DEVICE, [peer], RATES)
    assert list(measured.times_us) == ["gemmtune"]
    assert measured.errors[peer].startswith("skipped: it is not here: run `python -m gemmtune.")
    print_measurements([measured])
    out = capsys.readouterr().out
    assert "Relative error" in out
    assert f"not installed: {peer}" in out


def test_a_peer_counts_with_its_fastest_variant_that_is_right():
    class Varied(Fp8LayerCase):
        def race(self, device, peers):
            race = super().race(device, [])
            slow = race.contenders["gemmtune"]
            right, wrong = slow(), torch.zeros_like(slow())
            variants = {"vllm:slow": slow, "vllm:fast": right.clone, "vllm:wrong": wrong.clone}
            return Race(race.contenders | variants, race.fault, race.kernel, error=race.error)

    measured = measure(Varied(BATCH), TORCH_DEVICE, ["vllm"], RATES)
    assert (list(measured.times_us), measured.variants) == (["gemmtune", "vllm"], {"vllm": "fast"})
    assert list(measured.errors) == ["vllm:wrong"]
    assert measured.relative_errors["vllm"] == measured.relative_errors["gemmtune"]


def test_the_default_is_timed_beside_a_winner_and_is_no_peer(monkeypatch):
    case = RowwiseCase(BATCH)
    default, launched = default_candidate(case.site, case.load.rows, device()), []

    def winner(site, rows, device, family):
        launch = usual(site, rows, device, family)
        return lambda *arguments: launched.append(1) or launch(*arguments)

    usual = winners._launch_for
    monkeypatch.setattr(winners, "_launch_for", winner)
    monkeypatch.setattr(winners, "choice_for", lambda *_: (default, True))
    monkeypatch.setattr("gemmtune.bench.measure.time_interleaved", lambda calls, *_: [[1], [2]])
    measured = measure(case, TORCH_DEVICE, ["default"], RATES)
    assert measured.times_us == {"gemmtune": 1, "default": 2}
    assert len(launched) == 1 + (TORCH_DEVICE.type == "cuda")  # none was the default's
    assert [row[1] for row in summarise([measured])] == ["default", "floor"]


def test_only_the_named_functions_and_hoppers_configs_are_extracted(tmp_path):
    tail = ",dtype=fp8_w8a8,block_shape=[128,128].json"
    with zipfile.ZipFile(tmp_path / "vllm.whl", "w") as wheel:
        for file, names in extraction._FUNCTIONS.items():
            functions = (f"@functools.cache\ndef {name}():\n    return 1\n" for name in names)
            wheel.writestr(f"{extraction._MOE}/{file}", "import vllm\n" + "".join(functions))
        for card in ("H100_80GB_HBM3", "A100"):
            wheel.writestr(f"{extraction._MOE}/configs/E=8,N=2,device_name=NVIDIA_{card}{tail}", "")
        for kind in (".json", ",dtype=int8_w8a16.json"):
            wheel.writestr(f"{extraction._MOE}/configs/E=8,N=2,device_name=NVIDIA_H200{kind}", "")
        extraction.extract_vllm(wheel, tmp_path)
    found = {}
    exec((tmp_path / f"{external.VLLM_MODULE}.py").read_text(), found)
    assert found["fused_moe_kernel"].cache_info().hits == 0
    assert sorted(path.name for path in (tmp_path / external.VLLM_CONFIGS).iterdir()) == [
        "E8_N2_device_nameNVIDIA_H100_80GB_HBM3_dtypefp8_w8a8_block_shape128_128.json",
        "E8_N2_device_nameNVIDIA_H200.json",
    ]


def test_a_models_cases_share_its_weights():
    first, second = (fp8.layer_arguments(Batch(BATCH.model, n), TORCH_DEVICE) for n in (1, 4))
    assert first[1] is second[1]
    assert first[1].values.is_contiguous()
    assert first[1].scale.shape == (8, 4, 2)
