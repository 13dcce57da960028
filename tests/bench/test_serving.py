"""The benchmark of the layer that the serving plugins run, on a small model."""

import dataclasses

import pytest

from gemmtune.bench import serving
from gemmtune.bench.case import Measurement
from gemmtune.bench.serving_cases import MODELS, Rank, ServingCase, ranks_of
from gemmtune.runtime import winners
from gemmtune.workloads.engines import VLLM_CAPTURE_SIZES
from gemmtune.workloads.models import Model
from support.kernels import TORCH_DEVICE

SMALL = Model("small", hidden=256, intermediate=1024, experts=16, top_k=4)


@pytest.mark.parametrize("name", MODELS)
def test_one_id_in_eight_is_an_expert_parallel_ranks_own_at_every_size(name):
    whole, split, *_ = ranks_of(name)
    assert len(VLLM_CAPTURE_SIZES) == 51
    for tokens in VLLM_CAPTURE_SIZES:
        assert ServingCase(whole, tokens).load.live_rows == 8 * tokens
        assert ServingCase(split, tokens).load.live_rows == pytest.approx(tokens, rel=0.05)


@pytest.mark.parametrize("is_fp8", [False, True])
@pytest.mark.parametrize("split", [{"tp": 2}, {"ep": 8}], ids=str)
def test_a_case_runs_its_tasks_and_is_checked(is_fp8, split):
    winners.clear()
    case = ServingCase(Rank(SMALL, is_fp8, **split), 12)
    race = case.race(TORCH_DEVICE, [])
    result = race.contenders["gemmtune"]()
    assert race.fault("gemmtune", result) is None
    assert {it.site for it in winners.site_states()} == {it.problem.site for it in case.tasks()}
    assert race.fault("gemmtune", 1.1 * result)


def test_a_mean_passes_only_over_all_of_its_cases():
    times_us = {"gemmtune": 10.0, "vllm": 11.0}
    right = Measurement("serving", "", "decode", "GPU", 1.0, times_us, "", {})
    wrong = dataclasses.replace(right, times_us={"vllm": 11.0}, errors={"gemmtune": "wrong result"})
    whole, split, fp8, _ = ranks_of("olmoe")
    results = {whole: {1: right, 2: right}, split: {1: right, 2: wrong}, fp8: {1: right}}
    texts, passes = zip(*serving.verdicts(results), strict=True)
    assert passes == (True, False, False)
    assert "1.100x over 1 of 2 cases" in texts[1]
    row, error = serving.table_rows(split, results[split])
    assert row.split()[:3] == ["olmoe-ep8/bf16", "10/11", "-"]
    assert error.strip() == "gemmtune wrong result, at [2] tokens"
