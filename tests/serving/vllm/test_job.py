"""Servers of two ranks over gloo, and a worker under `gemmtune run`."""

import json
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

from gemmtune.integrations.serving import comparison, guard
from gemmtune.runtime import winners
from support import vllm_layers
from support.vllm_layers import Model, stock_calls


def on_two_ranks(work, folder, **parallel):
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        ranks = [pool.submit(as_rank, work, folder / "store", rank, parallel) for rank in (0, 1)]
        return [rank.result(timeout=300) for rank in ranks]


def as_rank(work, store, rank, parallel):
    vllm_layers.join(store, rank, **parallel)
    return work(rank)


def each_format(_rank):
    ep = 2 if vllm_layers.config.parallel_config.enable_expert_parallel else 1
    models = [Model(form) for form in ("bfloat16", "block FP8", "per-channel FP8")]
    models.append(Model("block FP8", inner=384))
    errors = []
    for model in models:
        is_swapped = ep > 1 and model.form == "block FP8"  # as on Hopper
        vllm_layers.backend = "FLASHINFER_CUTLASS" if is_swapped else "TRITON"
        winners.clear()
        errors.append(model.error())
        model.assert_planned(2, ep)
    vllm_layers.backend, packed = "TRITON", vllm_layers.GptOss()
    winners.clear()
    errors.append(packed.error())
    packed.assert_planned_for("vllm", 2, ep)
    shape = list(models[0].layer.routed_experts.w2_weight.shape)
    block = models[-1].kernel.fused_experts.block_shape
    return errors, shape, block, guard._said, winners._table.lookups.store is None


@pytest.mark.parametrize(
    ("by_expert", "shape", "block"), [(False, [4, 256, 128], 64), (True, [2, 256, 256], 128)]
)
def test_tensor_and_expert_parallelism(by_expert, shape, block, tmp_path):
    """Where 128 does not divide a rank's share, vLLM makes its blocks finer."""
    settings = {"tensor_parallel_size": 2, "enable_expert_parallel": by_expert}
    for errors, *others in on_two_ranks(each_format, tmp_path, **settings):
        assert max(errors) < 1
        assert others == [shape, [block, block], set(), True]


def one_rank_fails(rank):
    guard.COMPARED_ON = ("cpu",)
    if rank == 1:
        comparison.run_experts = mock.Mock(side_effect=RuntimeError("planted"))
    model = Model("float16", inner=128)
    model.random.manual_seed(rank if vllm_layers.config.parallel_config.world_size == 1 else 0)
    return model.error(2), stock_calls


@pytest.mark.parametrize(
    ("parallel", "tokens"), [({"tensor_parallel_size": 2}, 2), ({"copies": 2}, 4)], ids=["TP", "DP"]
)
def test_one_rank_falls_back_alone(parallel, tokens, tmp_path):
    ranks = on_two_ranks(one_rank_fails, tmp_path, enable_expert_parallel=True, **parallel)
    assert max(error for error, _ in ranks) < 1
    assert [calls for _, calls in ranks] == [[comparison.TOKENS], [comparison.TOKENS, tokens]]


def gathered_fp8(rank):
    errors = []
    for vllm_layers.backend in ("FLASHINFER_CUTLASS", "TRITON"):
        model = Model("block FP8", inner=128)
        model.random.manual_seed(rank)
        errors.append(model.error(2))
    packed = vllm_layers.GptOss()
    packed.random.manual_seed(rank)
    errors.append(packed.error(2))
    return errors, stock_calls, [reason for _, reason in guard._said]


def test_data_parallel_ranks_are_served_unless_they_send_quantised_tokens(tmp_path):
    for errors, *others in on_two_ranks(
        gathered_fp8, tmp_path, copies=2, enable_expert_parallel=True
    ):
        assert max(errors) < 1
        assert others == [[4], ["its data-parallel ranks send one another quantised tokens"]]


def test_gemmtune_run_turns_the_plugin_on_and_reports_only_real_calls(tmp_path):
    report, job = tmp_path / "report.json", ["-m", vllm_layers.__name__, tmp_path / "store"]
    tests = Path(vllm_layers.__file__).parents[1]
    done = subprocess.run(
        [sys.executable, "-m", "gemmtune", "run", "--report", report, "--", sys.executable, *job],
        env=os.environ | {"PYTHONPATH": str(tests), "GEMMTUNE_CACHE": str(tmp_path / "cache")},
        capture_output=True,
        text=True,
    )
    assert f"RESULT True [{comparison.TOKENS}, 2]" in done.stdout, done.stderr
    rows = [(row["calls"], row["reason"]) for row in json.loads(report.read_text())["sites"]]
    assert rows == [(3, None), (3, None), (1, "vLLM runs its own kernel, since LoRA is on")]
    record = json.loads((tmp_path / "cache" / "last-run.json").read_text())
    assert {it["rows"] for site in record["sites"] for it in site["samples"]} == {14}
