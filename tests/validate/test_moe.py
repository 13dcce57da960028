import dataclasses
import json
import math
import re
from types import SimpleNamespace

import pytest
import torch

import gemmtune
from gemmtune.core.errors import InputError
from gemmtune.core.wire import from_data, to_data
from gemmtune.runtime import winners
from gemmtune.validate import MoeReport, MoeSpec, validate_moe
from gemmtune.validate.compare import row_errors
from gemmtune.validate.compiled import CompiledFunction
from gemmtune.validate.moe import checks, shapes
from gemmtune.validate.moe.audit import Audit
from gemmtune.validate.moe.graph import read_graph
from gemmtune.validate.moe.run import RankResult
from gemmtune.validate.ranks.launch import run_ranks
from gemmtune.validate.ranks.placement import Placement, place
from gemmtune.workloads.layers import model_tasks
from gemmtune.workloads.models import BUILT_IN, Model
from gemmtune.workloads.options import PlanOptions
from gemmtune.workloads.sources import plan
from validate import planted, rank_jobs
from validate.winners import promote_winners

MODEL = Model("planted", hidden=64, intermediate=48, experts=8, top_k=2)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def failures(request, tmp_path_factory):
    """The failed checks under each planted fault."""
    url = f"sqlite:///{tmp_path_factory.mktemp('winners') / 'gemmtune.db'}"
    promote_winners(url, MODEL, 2, request.param)
    placement = place(2, request.param)
    spec = MoeSpec(model=MODEL, tokens=32, local_map="traced")
    job = checks.job_of(spec, placement)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GEMMTUNE_DB", url)
        patch.delenv("GEMMTUNE_URL", raising=False)
        ranks = run_ranks(planted.moe_faults, job, placement, 580)
    found = {}
    for name in planted.MOE_FAULTS:
        results = [rank[name] for rank in ranks]
        steps = len(results[0].trainings["traced"].steps)
        judged = list(checks.judge(dataclasses.replace(job, steps=steps), results))
        assert tuple(check.name for check in judged) == checks.CHECKS
        found[name] = {check.name: check.detail for check in judged if check.status == "failed"}
    return found


@pytest.mark.xdist_group("moe ranks")
def test_a_wrong_winner_is_named(failures):
    assert re.fullmatch(
        r"the winner \w+\.\w+.* is wrong on ragged_m bfloat16 \d+x96x64 g4 kk: "
        r"a row of group 1 is off by 3\.\d%",
        failures["wrong winner"]["kernels"],
    )


@pytest.mark.xdist_group("moe ranks")
def test_a_dropped_token_is_named(failures):
    assert "kernels" not in failures["dropped token"]
    assert re.fullmatch(
        r"rank 1, step 1 .*: token 5 was dropped: it has nothing from expert \d",
        failures["dropped token"]["outputs"],
    )


@pytest.mark.xdist_group("moe ranks")
def test_one_experts_wrong_gradient_is_named(failures):
    assert list(failures["wrong gradient"]) == ["gradients"]
    assert "expert 6's gate_up gradient is off by" in failures["wrong gradient"]["gradients"]


@pytest.mark.xdist_group("moe ranks")
def test_right_values_do_not_excuse_the_rest(failures):
    found = failures["sloppy"]
    assert set(found) == {"winners", "routing", "one graph", "size check"}
    assert found["winners"].endswith("but the default ran")
    assert "step 2" in found["one graph"]


@pytest.mark.parametrize("leak", [False, True])
def test_an_unbacked_size_that_leaves_is_seen(leak):
    def region(x):
        rows = x[x > 0]
        return rows if leak else rows.sum()

    compiled = CompiledFunction(region, "eager")
    torch.compiler.reset()
    compiled(torch.randn(8))
    facts = read_graph(compiled.graphs[0])
    assert facts.symbols == 1
    assert bool(facts.leaked) == leak


@pytest.mark.parametrize(("damaged", "status"), [(False, "skipped"), (True, "failed")])
def test_winners_that_cannot_be_read_are_not_taken_for_none(tmp_path, damaged, status):
    if damaged:
        (tmp_path / "gemmtune.db").write_text("not a database" * 100)
    audit = Audit()
    with audit.watching():
        gemmtune.mm(torch.randn(8, 8), torch.randn(8, 8))
    kernels, winners = checks._kernel_checks([RankResult({}, audit.uses(), audit.lookup_fault)])
    assert winners.status == status
    assert ("cannot get winners from the database" in winners.detail) == damaged
    assert kernels.detail.startswith("no grouped GEMM ran")


def test_made_up_routings_are_not_reported_as_traffic(monkeypatch, tmp_path):
    monkeypatch.setenv("GEMMTUNE_RECORD", str(tmp_path / "sites.json"))
    a, b, offs = torch.randn(8, 8), torch.randn(2, 8, 8), torch.tensor([8, 8], dtype=torch.int32)
    with Audit().watching():
        gemmtune.grouped_mm(a, b, offs)
        assert [record.meters for record in winners.site_states()] == [{}]
    gemmtune.grouped_mm(a, b, offs)
    [record] = winners.site_states()
    winners.clear()
    assert record.meters


def test_zeros_and_nans_cannot_pass():
    expected = torch.full((3, 8), 1e-6)
    got = torch.stack([expected[0], torch.zeros(8), torch.full((8,), math.nan)])
    assert row_errors(got, expected).tolist() == pytest.approx([0, 1, math.inf])
    assert row_errors(got, torch.zeros(3, 8)).tolist() == [math.inf, 0, math.inf]


def test_the_default_on_a_gpu_is_deepseeks_16b_model(monkeypatch):
    card = SimpleNamespace(total_memory=80 << 30)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    job = checks.job_of(MoeSpec(world=4), Placement("gloo-shared-gpu", ("cuda:0",) * 4))
    model = job.model
    assert (model.hidden, model.experts, model.top_k, job.tokens) == (2048, 64, 6, 4096)
    assert job.backend == "gemmtune"
    assert model.shared_intermediate == 2816


def test_a_problem_file_becomes_the_first_gemm_of_each_rank():
    problem = {"op": "grouped_mm", "dtype": "bfloat16", "groups": 4, "m": 96, "n": 80, "k": 32}
    model, tokens, _ = shapes.layer_of(problem, 2)
    first = next(iter(model_tasks(model, PlanOptions(tokens=(tokens,), ep=2))))
    assert first.problem.site == plan(problem)[0].problem.site
    assert tokens * model.top_k == 96


def test_a_layer_that_cannot_fit_is_refused():
    model = dataclasses.replace(BUILT_IN["mixtral"], experts=1 << 16)
    with pytest.raises(InputError, match=r"needs at least \d+ GiB"):
        validate_moe(MoeSpec(model=model, device="cpu"))


def test_a_killed_rank_fails_and_nothing_passes(monkeypatch):
    monkeypatch.setattr(checks, "run", rank_jobs.die)
    spec = MoeSpec(model=MODEL, device="cpu")
    report = validate_moe(from_data(MoeSpec, json.loads(json.dumps(to_data(spec)))))
    assert not report.ok
    assert "rank 1 died (Killed)" in report.check("ranks").detail
    assert {check.status for check in report.checks[1:]} == {"skipped"}
    assert from_data(MoeReport, json.loads(json.dumps(to_data(report)))) == report
