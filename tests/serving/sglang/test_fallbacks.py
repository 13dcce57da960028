"""What the plugin does not know runs SGLang's own kernel, on the same arguments, with a reason."""

import inspect
import types
from importlib import import_module
from unittest import mock

import pytest
import torch

from gemmtune.integrations import faults
from gemmtune.integrations.serving import guard, plugins, sglang_adapter, sglang_hook
from gemmtune.integrations.serving.comparison import TOKENS
from support.checkpoints import EXPERTS
from support.sglang_layers import Model

RESULT = torch.zeros(1)


@pytest.fixture
def reasons(engine, monkeypatch):
    """The reason of each call that the report would count as SGLang's."""
    given = []

    def count(op, reason, *tensors):
        given.append(reason.removeprefix("SGLang runs its own kernel, since "))

    monkeypatch.setattr(guard.tally, "left_to_torch", count)
    return given


@pytest.fixture
def launch(engine, monkeypatch):
    """In place of SGLang's launches, for those that need a GPU."""
    sequence = mock.Mock(return_value=RESULT)
    monkeypatch.setattr(engine, "_fused_moe_kernel_sequence", sequence)
    monkeypatch.setattr(engine, "_prepare_fused_moe_run", lambda *_, **__: [None] * 7)
    return sequence


def arguments_of(model):
    layer, (x, ids, weights) = model.layer, model.inputs()
    arguments = {"hidden_states": x, "topk_ids": ids, "topk_weights": weights}
    arguments |= {"w1": layer.w13_weight, "w2": layer.w2_weight, "inplace": True}
    if model.form == "block FP8":
        arguments |= {"w1_scale": layer.w13_weight_scale_inv, "w2_scale": layer.w2_weight_scale_inv}
        arguments |= {"use_fp8_w8a8": True, "block_shape": [128, 128]}
    return arguments


def fnuz(*shape):
    return torch.zeros(EXPERTS, *shape).to(torch.float8_e4m3fnuz)


@pytest.mark.parametrize(
    ("form", "changes", "reason"),
    [
        ("bfloat16", {"use_int8_w8a8": True}, "integers"),
        ("bfloat16", {"use_int8_w8a16": True}, "integers"),
        (
            "bfloat16",
            {"use_int4_w4a16": True, "w1": torch.zeros(EXPERTS, 512, 128, dtype=torch.uint8)},
            "integers",
        ),
        ("block FP8", {"w1_zp": torch.ones(1)}, "zero points"),
        ("block FP8", {"w2_zp": torch.ones(1)}, "zero points"),
        ("block FP8", {"a1_scale": torch.ones(1)}, "static scales"),
        ("block FP8", {"a2_scale": torch.ones(1)}, "static scales"),
        ("block FP8", {"block_shape": [96, 96]}, "blocks of 96 x 96"),
        ("block FP8", {"block_shape": [64, 64]}, "do not fit"),
        ("block FP8", {"w1": fnuz(512, 256), "w2": fnuz(256, 256)}, "float8_e4m3fnuz"),
        ("bfloat16", {"defer_sum": True, "inplace": False}, "adds up"),
        ("bfloat16", {"activation": "situ"}, "activation 'situ'"),
        ("bfloat16", {"activation": "silu_rounded"}, "activation 'silu_rounded'"),
        ("bfloat16", {"activation": "relu2"}, "activation 'relu2'"),
        ("bfloat16", {"activation": "gelu", "swiglu_limit": 10.0}, "activation 'gelu'"),
        ("bfloat16", {"activation": "gelu", "fuse_swiglu_interleaved": True}, "activation 'gelu'"),
        ("bfloat16", {"gemm1_alpha": 1.702}, "activation 'silu'"),
        ("bfloat16", {"gemm1_limit": 7.0, "fuse_swiglu_interleaved": True}, "activation 'silu'"),
    ],
)
def test_unknown_arguments_reach_sglang_unchanged(engine, launch, reasons, form, changes, reason):
    arguments = arguments_of(Model(form)) | changes
    tokens = arguments["hidden_states"].clone()
    assert engine.fused_experts_impl(**arguments) is RESULT
    launch.assert_called_once()
    assert launch.call_args.args[0] is arguments["hidden_states"]
    assert torch.equal(tokens, arguments["hidden_states"])
    assert all(launch.call_args.kwargs[n] is changes[n] for n in changes.keys() - {"w1", "w2"})
    assert [reason in it for it in reasons] == [True]


@pytest.mark.parametrize("options", [{"top_k": 2}, {"top_k": 1, "biased": True}])
def test_weights_that_cannot_move_to_the_tokens_stay_with_sglang(stock_calls, reasons, options):
    assert Model("float16", on_input=True, **options).error() < 1
    assert stock_calls
    assert ["weights on the input" in it for it in reasons] == [True]


def test_results_that_the_model_adds_up_stay_with_sglang(stock_calls, reasons):
    model = Model("float16", options={"no_combine": True, "inplace": False})

    def run(x, ids, weights):
        return (model.run(x, ids, weights) * weights[..., None]).sum(1).to(x.dtype)

    assert model.error(run=run) < 1
    assert stock_calls
    assert reasons == ["the model adds up the experts' results itself"]


def test_deterministic_inference_stays_with_sglang(engine, stock_calls, reasons):
    with engine.get_exec().deterministic.override(enable_deterministic_inference=True):
        assert Model("float16").error() < 1
    assert stock_calls
    assert ["deterministic inference" in it for it in reasons] == [True]


def test_a_reason_is_logged_once(stock_calls, caplog):
    model = Model("float16", options={"activation": "silu_rounded"})
    assert max(model.error(), model.error()) < 1
    assert caplog.text.count("SGLang runs its own expert kernel, since") == 1


def test_a_device_that_is_not_hopper_stays_with_sglang(stock_calls, reasons, monkeypatch):
    monkeypatch.delenv("GEMMTUNE_KERNEL")
    assert Model("float16").error() < 1
    assert stock_calls
    assert ["only on Hopper" in it for it in reasons] == [True]


def test_a_fault_in_the_adapter_leaves_sglang_its_kernel(stock_calls, reasons, monkeypatch):
    monkeypatch.setattr(sglang_adapter, "_experts", mock.Mock(side_effect=KeyError("planted")))
    with mock.patch.dict(faults.given_up):
        assert max(Model("float16").error(), Model("float16").error()) < 1
    assert len(stock_calls) == 2
    assert ["planted" in it for it in reasons] == [True, True]


@pytest.mark.parametrize("is_wrong", [False, True])
def test_the_first_layer_of_a_kind_is_compared(stock_calls, reasons, monkeypatch, is_wrong):
    monkeypatch.setattr(guard, "COMPARED_ON", ("cpu",))
    if is_wrong:
        read = sglang_adapter._experts
        monkeypatch.setattr(
            sglang_adapter, "_experts", lambda *a: read(*a)._replace(routed_scale=1.2)
        )
    for _ in range(2):
        assert Model("float16", inner=32).error(tokens=3) < 1
    assert stock_calls == ([TOKENS, 3, 3] if is_wrong else [TOKENS])
    assert ["differed" in it for it in reasons] == [True, True] * is_wrong


def test_a_fork_with_another_parameter_runs_its_own_kernel(reasons):
    def forked(*args, **kwargs):
        return args, kwargs

    signature = inspect.signature(sglang_adapter.Call)
    added = inspect.Parameter("shift", inspect.Parameter.KEYWORD_ONLY, default=0)
    forked.__signature__ = signature.replace(parameters=[*signature.parameters.values(), added])
    kernels = types.SimpleNamespace(fused_experts_impl=forked)
    sglang_hook._wrap_kernels(kernels)
    assert kernels.fused_experts_impl(RESULT, shift=1) == ((RESULT,), {"shift": 1})
    assert reasons == ["its fused_experts_impl differs in shift"]


def test_another_version_runs_its_own_kernel(engine, stock_calls, reasons, monkeypatch):
    import sglang

    monkeypatch.setattr(engine, "fused_experts_impl", engine.fused_experts_impl.__wrapped__)
    for module, kind, method in sglang_hook.ROUTES:
        owner = getattr(import_module(module), kind)
        monkeypatch.setattr(owner, method, getattr(owner, method).__wrapped__)
    monkeypatch.setattr(sglang, "__version__", "0.5.24")
    plugins.sglang()
    assert Model("float16").error() < 1
    assert stock_calls
    assert reasons == ["gemmtune knows its version 0.5.23, and not 0.5.24"]


def test_another_runner_keeps_its_layer(reasons, monkeypatch):
    from sglang.srt.layers.moe import MoeRunnerBackend, utils
    from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput

    monkeypatch.setattr(utils.get_flags().moe, "runner_backend", MoeRunnerBackend.DEEP_GEMM)
    model = Model()
    x, ids, weights = model.inputs()
    monkeypatch.setattr(model.layer.runner, "run", lambda *_: StandardCombineInput(-x))
    assert torch.equal(model.run(x, ids, weights), -x)
    assert reasons == ["UnquantizedFusedMoEMethod has the layer on its deep_gemm runner"]


def test_the_triton_runners_unfused_path_stays_with_sglang(stock_calls, reasons, monkeypatch):
    monkeypatch.setenv("SGLANG_CI_DISABLE_MOE_FUSED_FUNC", "1")
    assert Model("float16").error() < 1
    assert stock_calls
    assert ["by another way" in it for it in reasons] == [True]


def test_an_all_to_all_format_stays_with_sglang(reasons, monkeypatch):
    from sglang.srt.layers.moe.ep_moe.layer import DeepEPMoE
    from sglang.srt.layers.moe.token_dispatcher import DeepEPLLDispatchOutput

    model = Model()
    x, ids, weights = model.inputs()
    layer, delivered = model.layer, DeepEPLLDispatchOutput(x[None], None, ids, weights, ids[0], 1)
    layer.__class__, layer.deprecate_flag = DeepEPMoE, True
    monkeypatch.setattr(layer.runner, "run", lambda *_: RESULT)
    assert layer.run_moe_core(delivered) is RESULT
    assert reasons == ["its all-to-all delivers the tokens as deepep_ll"]


def test_a_layer_with_lora_stays_with_sglang(stock_calls, reasons, monkeypatch):
    from sglang.srt.lora.layers import FusedMoEWithLoRA

    model = Model("float16")
    backend = types.SimpleNamespace(name="triton", get_batch_info=lambda _: "a batch")
    model.layer = FusedMoEWithLoRA(model.layer, backend)
    monkeypatch.setattr(model.layer, "_get_lora_info", lambda: None)  # adapters need a GPU
    assert model.error() < 1
    assert stock_calls
    assert reasons == ["LoRA is on"]
