"""The backend on ATen's scaled GEMMs, against their dequantised fp32 products."""

import itertools
from copy import deepcopy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from gemmtune.compile.gemm_nodes import is_gemm
from gemmtune.compile.rewrite import rewrite
from gemmtune.compile.sites import uses_in
from gemmtune.compile.sizes import Sizes
from gemmtune.core.target import H100
from gemmtune.kernels.library import fp8
from gemmtune.kernels.registry import default_candidate
from gemmtune.runtime import winners
from gemmtune.validate.compare import row_errors
from support.graphs import compiled, logged, offsets, results, tensor
from support.products import DEVICE, reference
from support.sampling import FULL

E4M3, BF16 = torch.float8_e4m3fn, torch.bfloat16
ROWWISE = F.ScalingType.RowWise
ENDS = (16, 64, 80)

# The shapes of `a`, of `b` as it is stored, and of their scales. No two sizes are equal.
FORMS = {
    "ragged_m": ((80, 64), (3, 32, 64), (80,), (3, 32)),
    "ragged_n": ((3, 48, 64), (80, 64), (3, 48), (80,)),
    "ragged_k": ((48, 80), (32, 80), (3 * 48,), (3 * 32,)),
    "batched": ((3, 48, 64), (3, 32, 64), (3, 48), (3, 32)),
}


def values(*shape, dtype=E4M3):
    return (tensor(*shape) * 64).to(dtype)


def scale(*shape):
    return torch.empty(shape, device=DEVICE).uniform_(-8, -4).exp2()


def grouped_arguments(form):
    a, b, a_scale, b_scale = FORMS[form]
    offs = None if form == "batched" else offsets(*ENDS)
    return values(*a), values(*b).mT, scale(*a_scale), scale(*b_scale), offs


def exact(a, b, a_scale, b_scale, offs):
    if a.dim() == b.dim() == 2:
        groups = len(offs)
        return reference(a, b, offs) * a_scale.view(groups, -1, 1) * b_scale.view(groups, 1, -1)
    return reference(a.float() * a_scale[..., None], b.float() * b_scale[..., None, :], offs)


def assert_near(found, wanted):
    assert (found.shape, found.dtype) == (wanted.shape, BF16)
    assert row_errors(found, wanted.float()).max() < 0.01


def grouped(*arguments, fast=True):
    return torch._scaled_grouped_mm(*arguments, out_dtype=BF16, use_fast_accum=fast)


@pytest.mark.parametrize("form", FORMS)
def test_no_sum_stays_in_the_tensor_cores_unless_the_call_allows_it(form):
    trace = make_fx(lambda *t: grouped(*t, fast=False), tracing_mode="fake")
    module = trace(*grouped_arguments(form))
    rewrite(module.graph, sizes := Sizes(module), all_dynamic=False)
    assert [use.site.fast_accum for use in uses_in(module.graph, sizes)] == [False]


@pytest.mark.hopper
@pytest.mark.parametrize("fast", [False, True])
def test_a_batched_product_is_as_exact_as_torchs_with_either_accumulation(graphs, fast):
    a, b = ((tensor(2, 128, 16384).abs() * 64).to(E4M3) for _ in range(2))  # so errors add up
    arguments = a, b.mT, scale(2, 128), scale(2, 128), None
    found, wanted = compiled(lambda *t: grouped(*t, fast=fast))(*arguments), exact(*arguments)
    assert len(graphs.ops()) == 1
    theirs = row_errors(grouped(*arguments, fast=fast), wanted).mean()
    assert row_errors(found, wanted).mean() <= 1.1 * theirs


def test_untuned_the_weight_gradient_is_atens_one_kernel():
    module = make_fx(lambda *t: grouped(*t), tracing_mode="fake")(*grouped_arguments("ragged_k"))
    rewrite(module.graph, sizes := Sizes(module), all_dynamic=False)
    (site,) = [use.site for use in uses_in(module.graph, sizes)]
    assert fp8.applies_epilogue(site, H100)
    assert default_candidate(site, 32768, H100).family != "triton"


@pytest.mark.sampled(0.5)
@pytest.mark.parametrize("activation", [lambda y: y, F.silu], ids=["bare", "silu"])
@pytest.mark.parametrize("form", FORMS)
def test_rowwise_grouped_products_are_replaced_in_every_form(graphs, form, activation):
    arguments = grouped_arguments(form)
    found = compiled(lambda *t: activation(grouped(*t)))(*arguments)
    assert_near(found, activation(exact(*arguments)))
    assert (len(graphs.ops()), graphs.left(), graphs.pointwise()) == (1, [], [])
    (state,) = winners.site_states()  # the site that was announced is the one that ran
    assert (state.site.form, state.site.scaled) == (form, form != "ragged_k")
    assert state.site.padded == state.site.fast_accum == (form in ("ragged_k", "ragged_n"))


@pytest.mark.parametrize("form", ["ragged_m", "ragged_k"])
def test_the_rows_may_change_with_no_recompile(graphs, form):
    function = compiled(lambda *t: grouped(*t), dynamic=True)
    a, b, a_scale, b_scale, offs = grouped_arguments(form)
    for rows in (80, 96):
        offs = offsets(*ENDS[:-1], rows)
        if form == "ragged_m":
            a, a_scale = values(rows, 64), scale(rows)
        else:
            a, b = values(48, rows), values(32, rows).mT
        assert_near(function(a, b, a_scale, b_scale, offs), exact(a, b, a_scale, b_scale, offs))
    assert (len(graphs), len(graphs.ops()), graphs.left()) == (1, 1, [])


def test_rows_that_depend_on_the_data_go_through_inductors_own_code():
    def function(a, b, a_scale, b_scale, offs):
        rows = offs[-1].item()
        torch._check(rows >= 2)
        torch._check(rows <= len(a))
        return grouped(a[:rows], b, a_scale[:rows], b_scale, offs)

    a, b, a_scale, b_scale, _ = grouped_arguments("ragged_m")
    offs = offsets(16, 16, 48)
    assert_near(
        compiled(function)(a, b, a_scale, b_scale, offs), exact(a, b, a_scale, b_scale, offs)
    )


@pytest.mark.parametrize("form", ["ragged_k", "ragged_n"])
def test_padded_forms_go_through_inductors_own_code(form):
    arguments = grouped_arguments(form)
    assert_near(compiled(lambda *t: grouped(*t))(*arguments), exact(*arguments))


@pytest.mark.parametrize(
    ("recipe", "taken"), [(ROWWISE, True), (F.ScalingType.BlockWise1x128, False)]
)
def test_the_op_of_the_public_function_is_read_too(recipe, taken):
    arguments = grouped_arguments("ragged_m")
    module = make_fx(lambda *t: grouped(*t), tracing_mode="fake")(*arguments)
    (node,) = filter(is_gemm, module.graph.nodes)
    a, b, a_scale, b_scale, offs = node.args[:5]
    # Torch 2.11 can trace this op only by running it on a GPU.
    node.target, node.kwargs = torch.ops.aten._scaled_grouped_mm_v2.default, {}
    node.args = a, b, [a_scale], [recipe.value], [], [b_scale], [ROWWISE.value], [0], offs
    rewrite(module.graph, Sizes(module), all_dynamic=False)
    assert any(map(is_gemm, module.graph.nodes)) != taken
    if taken:
        assert_near(torch.fx.Interpreter(module).run(*arguments), exact(*arguments))


DENSE_SCALES = {"tensorwise": ((), ()), "rowwise": ((48, 1), (1, 32))}


def dense_arguments(scales="rowwise"):
    return values(48, 64), values(32, 64).mT, *itertools.starmap(scale, DENSE_SCALES[scales])


def dense(*arguments, out_dtype=BF16):
    return torch._scaled_mm(*arguments, out_dtype=out_dtype)


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("scales", DENSE_SCALES)
def test_a_dense_product_is_replaced_with_its_epilogue(graphs, scales, biased):
    a, b, a_scale, b_scale = arguments = dense_arguments(scales)
    bias = tensor(32) * biased
    found = compiled(lambda *t: F.gelu(dense(*t)))(*arguments, bias if biased else None)
    assert_near(found, F.gelu((a.float() * a_scale) @ (b.float() * b_scale) + bias))
    assert (len(graphs.fused()), graphs.left(), graphs.pointwise()) == (1, [], [])


def test_the_op_of_the_public_dense_function_is_read_too(graphs):
    a, b, a_scale, b_scale = dense_arguments()
    scales = [a_scale], [ROWWISE.value], [], [b_scale], [ROWWISE.value], []
    function = compiled(lambda: torch.ops.aten._scaled_mm_v2(a, b, *scales, None, BF16).relu())
    assert_near(function(), ((a.float() * a_scale) @ (b.float() * b_scale)).relu())
    assert (len(graphs.fused()), graphs.left()) == (1, [])


LEFT = {
    "nothing to fuse": lambda *t: dense(*t),
    "operand is torch.float8_e5m2": lambda *t: dense(*t).relu(),
    "result is torch.float32": lambda *t: dense(*t, out_dtype=torch.float32).relu(),
}


@pytest.mark.parametrize("reason", LEFT)
def test_what_is_left_to_inductor_is_unchanged_and_has_a_reason(graphs, caplog, reason):
    a, *others = dense_arguments("tensorwise")
    arguments = a.to(torch.float8_e5m2) if "e5m2" in reason else a, *others
    assert torch.equal(compiled(LEFT[reason])(*arguments), LEFT[reason](*arguments))
    assert (graphs.ops(), len(graphs.left())) == ([], 1)
    assert all(node.users for node in graphs.nodes() if node.op == "call_function")
    assert logged(caplog, reason)


def test_scales_in_blocks_are_not_taken_for_rowwise_ones(caplog):
    arguments = values(256, 256), values(256, 256).mT, scale(256, 2), scale(2, 2)
    module = make_fx(lambda *t: dense(*t).relu(), tracing_mode="fake")(*arguments)
    rewrite(module.graph, Sizes(module), all_dynamic=False)
    assert logged(caplog, "its scales are in blocks")


def _torchao_experts():
    from torchao.prototype.moe_training import _to_fp8_rowwise_then_scaled_grouped_mm as multiply

    def function(x, w, offs):
        return multiply(x, w.mT, offs, pad_token_groups_for_grouped_mm=False)

    x, w = tensor(512, 256, grad=True), tensor(3, 384, 256, grad=True)
    return function, (x, w, offsets(160, 176, 512))


@pytest.mark.gpu
@pytest.mark.hopper
def test_torchaos_fp8_experts_train_on_our_kernels(graphs):
    function, arguments = _torchao_experts()
    ours, theirs = results(compiled(function), *arguments), results(function, *arguments)
    for found, wanted in zip(ours, theirs, strict=True):
        assert_near(found, wanted)
    assert (len(graphs.ops()), len(graphs.left())) == (3, 0)


@pytest.mark.skipif(not FULL and DEVICE == "cpu", reason="needs a GPU, or GEMMTUNE_TEST_FULL=1")
def test_torchaos_fp8_linear_layers_train_as_in_eager(graphs):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    recipe = Float8LinearConfig.from_recipe_name("rowwise")
    model = torch.nn.Sequential(torch.nn.Linear(64, 96), torch.nn.GELU()).to(DEVICE, BF16)
    # A CPU has no rowwise kernel.
    emulated = convert_to_float8_training(deepcopy(model), config=replace(recipe, emulate=True))
    convert_to_float8_training(model, config=recipe)
    x = tensor(48, 64, grad=True)
    ours = results(compiled(lambda x, _: model(x)), x, model[0].weight)
    theirs = results(lambda x, _: emulated(x), x, emulated[0].weight)
    for found, wanted in zip(ours, theirs, strict=True):
        assert row_errors(found, wanted.float()).max() < 0.06  # a rounding to FP8 may flip
    assert (len(graphs.fused()), graphs.left()) == (3, [])
