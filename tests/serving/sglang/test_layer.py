"""SGLang's own layer class, with our kernels in it, against an fp32 loop over the experts."""

import contextlib
import inspect

import pytest
import torch
import torch.nn.functional as F

from gemmtune.runtime import sampling, winners
from support.checkpoints import EXPERTS, HIDDEN, swiglu
from support.served_plan import assert_plan_is_what_ran, config_of
from support.sglang_layers import Model

FORMS = ["bfloat16", "block FP8", "per-channel FP8"]


def halves(function):
    return lambda h: function(*h.chunk(2, 1))


def gpt_oss(gate, up, alpha=1.702, limit=7):
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + 1)


def case(activate=swiglu, **keywords):
    """The keywords of a `Model`. Those that it has no field for are SGLang's."""
    fields = {name: keywords.pop(name) for name in keywords.keys() & Model.__dataclass_fields__}
    return {"activate": activate, "options": keywords, **fields}


# A gain takes many values past the limit.
CASES = {
    "plain": case(),
    "routed scaling": case(routed_scale=2.5),
    "routed scaling of one choice": case(top_k=1, routed_scale=2.5),
    "a fused shared expert": case(shared=1, routed_scale=2.5),
    "weights on the input": case(top_k=1, on_input=True),
    "weights on the input, scaled": case(top_k=1, on_input=True, routed_scale=2.5),
    "biases": case(biased=True),
    "gelu": case(halves(lambda gate, up: F.gelu(gate) * up), activation="gelu"),
    "gelu by tanh": case(
        halves(lambda gate, up: F.gelu(gate, approximate="tanh") * up), activation="gelu_tanh"
    ),
    "silu with no gate": case(F.silu, gated=False),
    "gelu with no gate": case(F.gelu, activation="gelu", gated=False),
    "relu2": case(lambda h: h.relu() ** 2, activation="relu2", gated=False),
    "gpt-oss": case(
        lambda h: gpt_oss(h[:, ::2], h[:, 1::2]),
        gain=6,
        biased=True,
        gemm1_alpha=1.702,
        gemm1_clamp_limit=7.0,
    ),
    "gpt-oss's, with other constants": case(
        lambda h: gpt_oss(h[:, ::2], h[:, 1::2], 1.2, 2), gemm1_alpha=1.2, gemm1_clamp_limit=2.0
    ),
    "gpt-oss's, in halves": case(
        halves(gpt_oss), gain=6, gemm1_alpha=1.702, gemm1_clamp_limit=7.0, gate_up_interleaved=False
    ),
    "a limit after silu": case(
        halves(lambda gate, up: F.silu(gate).clamp(max=1) * up.clamp(-1, 1)), gemm1_clamp_limit=1.0
    ),
    "a limit before silu": case(
        halves(lambda gate, up: F.silu(gate.clamp(max=10)) * up.clamp(-10, 10)),
        gain=8,
        swiglu_limit=10.0,
    ),
}


@pytest.mark.parametrize("tokens", [1, 33])
@pytest.mark.parametrize("form", [*FORMS, "float16"])
def test_each_format_matches_the_loop(stock_calls, form, tokens):
    assert Model(form).error(tokens) < 1
    assert not stock_calls


@pytest.mark.parametrize("form", FORMS)
def test_each_format_matches_the_loop_on_our_triton_kernels(stock_calls, on_our_kernels, form):
    assert Model(form, inner=128, **CASES["a fused shared expert"]).error() < 1
    assert not stock_calls


@pytest.mark.parametrize("name", CASES)
def test_each_option_matches_the_loop(stock_calls, name):
    assert Model("float16", **CASES[name]).error() < 1
    assert not stock_calls


@pytest.mark.parametrize("name", ["weights on the input, scaled", "a limit before silu"])
@pytest.mark.parametrize("form", ["block FP8", "per-channel FP8"])
def test_options_match_the_loop_in_fp8(stock_calls, form, name):
    assert Model(form, **CASES[name]).error() < 1
    assert not stock_calls


@pytest.mark.parametrize("name", CASES)
def test_the_loop_means_by_each_option_what_sglangs_kernels_do(
    engine, stock_calls, monkeypatch, name
):
    monkeypatch.setattr(engine, "fused_experts_impl", engine.fused_experts_impl.__wrapped__)
    model = Model("float16", **CASES[name])
    if model.options.get("swiglu_limit"):  # only the kernel for expert parallelism is Triton
        monkeypatch.setattr(engine, "_is_xpu", True)
        model.layer.moe_runner_config.num_experts = None
    with torch.compiler.set_stance("force_eager"):
        assert model.error() < 1
    assert stock_calls


@pytest.mark.parametrize(
    ("form", "fp8", "name", "keys"),
    [
        ("block FP8", "block", "routed scaling", {}),
        ("bfloat16", None, "gpt-oss", {"model_type": "gpt_oss", "swiglu_limit": 7.0}),
    ],
)
def test_the_plan_lists_the_sites_that_run(engine, form, fp8, name, keys):
    model = Model(form, **CASES[name])
    winners.clear()
    model.run(*model.inputs())
    config = config_of(HIDDEN, model.inner, EXPERTS, model.top_k, fp8, **keys)
    assert_plan_is_what_ran("sglang", config)


def test_a_schedulers_start_is_a_warm_up(engine, monkeypatch):
    from sglang.srt.managers.scheduler import Scheduler

    def first_step(_):
        raise InterruptedError(sampling._warm_ups)

    monkeypatch.setattr(Scheduler, "init_startup_timing_begin", first_step)
    with pytest.raises(InterruptedError, match="1"):
        Scheduler(None, None)


def test_weights_that_sglang_has_interleaved_match_the_loop(stock_calls, monkeypatch):
    monkeypatch.setenv("SGLANG_OPT_FUSE_SWIGLU_INTERLEAVED", "1")
    monkeypatch.setattr("sglang.srt.layers.quantization.unquant._is_cuda", True)
    model = Model()
    assert model.layer.quant_method.w13_swiglu_interleaved
    assert model.error() < 1
    assert not stock_calls


def test_a_scale_for_each_expert_matches_the_loop(engine, stock_calls):
    model = Model("per-tensor FP8")  # which SGLang's loader takes only on a GPU
    (gate, scale), (up, _), (down, down_scale) = model.shards.values()
    weights = torch.cat([gate, up], 1), down
    fp8 = {"use_fp8_w8a8": True, "w1_scale": scale.flatten(), "w2_scale": down_scale.flatten()}
    assert model.error(run=lambda x, i, w: engine.fused_experts_impl(x, *weights, w, i, **fp8)) < 1
    assert not stock_calls


def test_tokens_that_also_come_quantised_match_the_loop(stock_calls):
    model = Model("block FP8")

    def run(x, ids, weights):
        quantised = x.to(torch.float8_e4m3fn), torch.ones(len(x), 2)
        return model.run(x, ids, weights, pre_quant_input=quantised)

    assert model.error(run=run) < 1
    assert not stock_calls


def test_a_rank_with_no_tokens_gets_no_rows(stock_calls):
    model = Model()
    assert model.run(*model.inputs(0)).shape == (0, model.layer.hidden_size)
    assert not stock_calls


def test_padding_that_holds_nan_reaches_no_result(stock_calls):
    model = Model("block FP8")

    def run(x, ids, weights):
        x[-1], weights[ids == -1] = torch.nan, torch.nan
        return model.run(x, ids, weights)

    assert model.error(run=run) < 1


@pytest.mark.parametrize("inplace", [True, False])
def test_a_layers_tokens_are_kept_for_shared_experts_on_another_stream(stock_calls, inplace):
    model = Model(options={"inplace": inplace})
    inputs = model.inputs()
    before = [each.clone() for each in inputs]
    model.run(*inputs)
    assert all(map(torch.equal, inputs, before))
    assert not stock_calls


def test_sglangs_op_that_works_in_place_still_does(engine, stock_calls):
    model = Model()

    def run(x, ids, weights):
        engine.inplace_fused_experts(x, model.layer.w13_weight, model.layer.w2_weight, weights, ids)
        return x

    assert model.error(run=run) < 1
    assert not stock_calls


def test_a_new_output_comes_from_sglangs_symmetric_memory(engine, monkeypatch):
    made, empty_like = [], torch.empty_like

    @contextlib.contextmanager
    def pool(group, disabled):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch, "empty_like", lambda x: made.append(empty_like(x)) or made[-1])
            yield

    monkeypatch.setattr(engine, "use_symmetric_memory", pool)
    model = Model()
    result = model.run(*model.inputs())
    assert [it.data_ptr() for it in made] == [result.data_ptr()]


@pytest.mark.parametrize("inplace", [True, False])
def test_torch_compile_sees_only_sglangs_op(stock_calls, inplace):
    model, ops = Model("block FP8", routed_scale=2.5, options={"inplace": inplace}), []
    model.run(*model.inputs())  # SGLang too runs a model before it compiles it

    def backend(graph, inputs):
        ops.extend(str(node.target) for node in graph.graph.nodes if node.op == "call_function")
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    assert model.error(run=torch.compile(model.run, backend=backend, fullgraph=True)) < 1
    assert sum("outplace_fused_experts" in op for op in ops) == 1
    assert not any("gemmtune" in op for op in ops)
    assert not stock_calls


def test_a_piecewise_graph_reaches_our_kernels(stock_calls):
    from sglang.srt.model_executor.runner_backend_utils import tc_piecewise_cuda_graph as piecewise

    model = Model(routed_scale=2.5)
    op = inspect.getmodule(type(model.layer)).moe_forward_piecewise_cuda_graph_impl
    torch.library.impl(f"sglang::{op.__name__}", "cpu", op.__wrapped__)
    context = piecewise.set_tc_piecewise_forward_context(None, [], None, [model.layer], [])
    with piecewise.enable_tc_piecewise_cuda_graph(), context:
        assert model.error(run=torch.compile(model.run, backend="eager", fullgraph=True)) < 1
    assert not stock_calls


def test_a_model_that_calls_the_kernel_itself_gets_ours(engine, stock_calls):
    from sglang.srt.layers.moe.topk import StandardTopKOutput

    model = Model()

    def run(x, ids, weights):
        routing = StandardTopKOutput(weights, ids, weights)
        return engine.fused_moe(x, model.layer.w13_weight, model.layer.w2_weight, routing)

    assert model.error(run=run) < 1
    assert not stock_calls
