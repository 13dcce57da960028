"""`validate moe` with the routed experts frozen in FP8."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F

import gemmtune
from gemmtune.core.epilogue import WHOLE
from gemmtune.core.errors import InputError
from gemmtune.core.scaling import Scaling
from gemmtune.runtime import winners
from gemmtune.validate import MoeSpec, validate_moe
from gemmtune.validate.compare import row_errors
from gemmtune.validate.moe import fp8
from gemmtune.validate.moe.audit import Audit
from gemmtune.validate.moe.shapes import with_source
from gemmtune.workloads.layers import model_tasks
from gemmtune.workloads.models import Model
from gemmtune.workloads.options import PlanOptions
from gemmtune.workloads.transformer import weights_of

MODEL = Model("fp8", hidden=160, intermediate=96, experts=8, top_k=2, shared_intermediate=32)
CONFIG = {
    "hidden_size": 256,
    "moe_intermediate_size": 128,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "num_hidden_layers": 2,
}
# With blocks of 64, the gate and the up projection are a pair.
CASES = [("64x64", 1, "op"), ("32x32", 1, "op"), ("channel", 2, "traced"), ("mxfp4", 2, "op")]


@pytest.mark.sampled(0, least=0)  # each compiles the layer
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("scaling", "world", "local_map"), CASES)
def test_the_layer_is_right_and_runs_the_sites_that_are_planned(scaling, world, local_map, device):
    options = {"world": world, "tokens": 32, "local_map": local_map, "device": device}
    report = validate_moe(MoeSpec(model=MODEL, scaling=scaling, **options))
    assert [check for check in report.checks if check.status == "failed"] == []
    for name in ("kernels", "outputs", "gradients", "empty experts", "one graph"):
        assert report.check(name).status == "passed"
    (experts,) = (weights := weights_of(MODEL)).experts
    experts = dataclasses.replace(experts, scaling=report.scaling, count=8 // world * 2)
    tasks = model_tasks(
        dataclasses.replace(weights, experts=(experts,)), PlanOptions(ep=2, backward=True)
    )
    ran = {use.problem.site for use in report.kernels if use.problem.site.scaled}
    assert len(ran) == 4
    assert ran <= {task.problem.site for task in tasks}


def test_a_kernel_that_takes_a_neighbours_scale_is_named(monkeypatch):
    def spoiled(*call):
        launch = usual(*call)
        return lambda it, allocate: launch(it._replace(b_scale=it.b_scale.roll(1, -1)), allocate)

    usual, audit = winners._launch_for, Audit()
    monkeypatch.setattr(winners, "_launch_for", spoiled)
    a = gemmtune.quantise(torch.randn(8, 64), (1, 32))
    b = gemmtune.quantise(torch.randn(2, 64, 64) * torch.linspace(1, 2, 64), (32, 32))
    with audit.watching():
        gemmtune.grouped_mm(a, b, torch.tensor([3, 8], dtype=torch.int32))
    assert "outside" in audit.uses()[0].fault


def test_the_tolerance_passes_ties_that_round_apart_but_not_a_neighbours_scale():
    scaling, generator = Scaling(64, 64), torch.Generator().manual_seed(0)
    up, down = (
        fp8.quantised_weight(
            torch.randn(1, 128, k, generator=generator) / k**0.5, 1, scaling, generator
        )
        for k in (128, 64)
    )
    x, offs = torch.randn(4096, 128, generator=generator).bfloat16(), torch.tensor([4096]).int()
    first, second = (fp8.dequantised_weight(w[0], scale[0], 1, scaling) for w, scale in (up, down))
    inner = fp8.rounded_input(x.float(), scaling) @ first.T
    exact = fp8.rounded_input(F.silu(inner[:, :64]) * inner[:, 64:], scaling) @ second.T

    def worst(scale):
        found = gemmtune.grouped_moe(x, gemmtune.Scaled(up[0], scale), gemmtune.Scaled(*down), offs)
        return row_errors(found, exact).max()

    assert worst(up[1]) < fp8.TOLERANCE < worst(up[1].roll(1, -1))


def test_a_source_gives_the_scaling_unless_the_spec_has_one(caplog):
    blocks = CONFIG | {
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}
    }
    assert with_source(MoeSpec(), CONFIG).scaling is None
    assert with_source(MoeSpec(), blocks).scaling == Scaling(128, 128)
    assert with_source(MoeSpec(scaling="channel"), blocks).scaling == Scaling(1, WHOLE)
    assert not caplog.records
    awq = CONFIG | {"quantization_config": {"quant_method": "awq"}}
    assert with_source(MoeSpec(), awq).scaling is None
    assert "dequantised weights" in caplog.text
    problem = {"op": "grouped_mm", "dtype": "fp8", "groups": 4, "m": 96, "n": 256, "k": 256}
    spec = with_source(MoeSpec(), problem | {"a_scaling": "1x128", "b_scaling": "128x128"})
    assert (spec.scaling, spec.model.dtype) == (Scaling(128, 128), "bfloat16")


def test_a_scaling_that_is_no_block_is_refused():
    with pytest.raises(InputError, match="scaling is 'rows'"):
        MoeSpec(scaling="rows")
