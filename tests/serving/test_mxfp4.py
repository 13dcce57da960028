"""What both plugins do with MXFP4 experts, with no engine."""

import pytest
import torch

from gemmtune.integrations.serving import comparison, guard
from gemmtune.integrations.serving.activation import Activation
from gemmtune.integrations.serving.layer import Experts
from gemmtune.integrations.serving.mxfp4 import looped, run_kept, why_repacked
from gemmtune.integrations.serving.planning import served_tasks
from gemmtune.workloads.options import PlanOptions
from gemmtune.workloads.sources import plan
from support.gpt_oss import GptOss
from support.products import DEVICE

CLAMPED = Activation(interleaved=True, alpha=1.702, beta=1.0, limit=7.0)


@pytest.fixture(autouse=True)
def new_server(monkeypatch):
    monkeypatch.setattr(guard, "_verdicts", {})
    monkeypatch.setattr(guard, "_said", set())


def held(model, places=slice(None), **others):
    w1, w2, scale1, scale2, bias1, bias2 = (
        model.tensors[f"{name}_proj_{part}"][places].to(DEVICE)
        for part in ("blocks", "scales", "bias")
        for name in ("gate_up", "down")
    )
    stacks = w1.flatten(-2), w2.flatten(-2), CLAMPED, scale1, scale2, None, bias1, bias2
    return Experts(*stacks, **others)


def test_the_loop_is_the_layer_on_each_rank_and_ignores_padding():
    model, maps = GptOss(), torch.tensor([[0, 1, -1, -1], [-1, -1, 0, 1]], device=DEVICE)
    ranks = [held(model, slice(2 * rank, 2 * rank + 2), expert_map=maps[rank]) for rank in (0, 1)]

    def run(x, ids, weights):
        x[-1], weights[ids == -1] = torch.nan, torch.nan
        call = [it.to(DEVICE) for it in (x, ids, weights)]
        return sum(looped(rank, *call) for rank in ranks).cpu()

    assert model.error(run=run) < 1


@pytest.mark.gpu
@pytest.mark.parametrize("is_broken", [False, True])
def test_a_layer_that_is_kept_runs_in_a_graph(is_broken, monkeypatch):
    model = GptOss(inner=192)
    experts = held(model)
    torch.set_default_dtype(torch.bfloat16)  # as while an engine loads a model
    try:
        assert why_repacked("an engine", experts, model.top_k, comparison.TOKENS) == ""
    finally:
        torch.set_default_dtype(torch.float32)
    if is_broken:
        monkeypatch.setattr(guard, "run_experts", None)

    def replayed(*inputs):
        call, graph = [it.cuda() for it in inputs], torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = run_kept("an engine", experts, *call, torch.empty_like(call[0]))
        graph.replay()
        return out.cpu()

    assert model.error(run=replayed) < 1
    assert bool(guard._said) == is_broken


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize(
    ("tp", "ep", "width"), [(1, 1, 2880), (2, 1, 1472), (8, 1, 384), (4, 4, 2880)]
)
def test_the_built_in_model_is_served_as_it_ships(engine, tp, ep, width):
    tasks = served_tasks("gpt-oss-20b", PlanOptions((16,), tp, ep), engine)
    found = [(it.n, it.k, it.groups, it.packed) for it in (task.problem.site for task in tasks)]
    assert found == [(2 * width, 2880, 32 // ep, True), (2880, width, 32 // ep, True)]


def test_without_an_engine_its_name_covers_both_formats():
    both, plain = (
        {task.problem for task in plan("gpt-oss-20b", PlanOptions((8,), tp=4, dtype=dtype))}
        for dtype in (None, "bfloat16")
    )
    assert plain < both
    assert not any(it.site.scaled for it in plain)
    assert {(it.site.n, it.site.k, it.site.packed) for it in both - plain} == {
        (2 * 736, 2880, True),  # 720 in whole blocks
        (2880, 736, True),
    }
