"""Each case that is left to vLLM: its own kernel runs, and the log says why."""

import logging
from unittest import mock

import pytest
import torch

from gemmtune.integrations import faults
from gemmtune.integrations.serving import comparison, guard, vllm_hook
from support import vllm_layers
from support.vllm_layers import Model, stock_calls

pytestmark = pytest.mark.usefixtures("only_rank")


@pytest.fixture
def reasons(caplog):
    caplog.set_level(logging.WARNING, "gemmtune")
    prefix = "gemmtune: vLLM runs its own expert kernel, since "
    return lambda: [it.removeprefix(prefix) for it in caplog.messages if it.startswith(prefix)]


def small(form="float16", **settings):
    """Triton's interpreter cannot run vLLM's kernel in bfloat16."""
    return Model(form, inner=128, **settings)


def assert_left_to_vllm(model, reasons, words, earlier_calls=()):
    assert model.error(2) < 1
    assert stock_calls == [*earlier_calls, 2]
    (reason,) = reasons()
    assert words in reason


def assert_reaches_vllm(model, reasons, words):
    """For settings in which vLLM's kernel needs more of a GPU than is stood in for."""
    with mock.patch.object(model.kernel.impl, "apply", return_value=torch.ones(2, 256)):
        assert model.run(*model.inputs(2)).eq(1).all()
    (reason,) = reasons()
    assert words in reason


def test_lora(reasons, monkeypatch):
    from vllm.config import LoRAConfig

    monkeypatch.setattr(vllm_layers.config, "lora_config", LoRAConfig())
    assert_left_to_vllm(small(), reasons, "LoRA is on")


def test_batch_invariance(reasons, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    assert_left_to_vllm(small(), reasons, "VLLM_BATCH_INVARIANT")


def test_a_backend_that_the_user_names(reasons, monkeypatch):
    monkeypatch.setattr(vllm_layers.config.kernel_config, "moe_backend", "triton")
    assert_left_to_vllm(small(), reasons, "--moe-backend names triton")


def test_a_batched_all_to_all(reasons):
    from vllm.model_executor.layers.fused_moe.experts.fused_batched_moe import NaiveBatchedExperts
    from vllm.model_executor.layers.fused_moe.prepare_finalize.batched import (
        BatchedPrepareAndFinalize,
    )

    model = small()
    stock = model.kernel.fused_experts
    experts = NaiveBatchedExperts(stock.moe_config, stock.quant_config, 8, 1)
    experts.activation = stock.activation
    batched = type(model.kernel)(BatchedPrepareAndFinalize(8, 4, 1, 0), experts)
    model.layer.routed_experts.quant_method.moe_kernel = batched
    assert model.error(2) < 1
    assert reasons() == ["its all-to-all is BatchedPrepareAndFinalize"]


@pytest.mark.parametrize(
    ("name", "settings", "words"),
    [
        ("int8_w8a8", {"a1_scale": None, "a2_scale": None}, "to torch.int8 and torch.int8"),
        ("fp8_w8a16", {}, "to torch.float8_e4m3fn and None"),
        ("mxfp4_w4a16", {}, "to mxfp4 and None"),
        ("fp8_w8a8", {"a1_scale": torch.ones(()), "a2_scale": torch.ones(())}, "static scales"),
    ],
)
def test_another_quantisation(reasons, name, settings, words):
    from vllm.model_executor.layers.fused_moe import config

    model, make = small(), getattr(config, f"{name}_moe_quant_config")
    scales = {"w1_scale": torch.ones(4), "w2_scale": torch.ones(4)}
    model.kernel.fused_experts.quant_config = make(**scales, **settings)
    assert_reaches_vllm(model, reasons, words)


def test_an_unknown_activation(reasons):
    model = small(options={"activation": "situ", "activation_situ_beta": 4.0})
    assert_reaches_vllm(model, reasons, "does not know the activation situ")


@pytest.mark.parametrize("name", ["PluginExperts", "TritonExperts"])
def test_an_unknown_backend(reasons, name):
    model = small()
    model.kernel.fused_experts.__class__ = type(name, (type(model.kernel.fused_experts),), {})
    assert_left_to_vllm(model, reasons, f"laid out for {name}")


def test_a_backend_that_routes_by_itself(reasons):
    from vllm.model_executor.layers.fused_moe import modular_kernel

    kernel = small().kernel
    kernel.impl = mock.Mock(
        modular_kernel.FusedMoEKernelMonolithicImpl, fused_experts=kernel.fused_experts
    )
    result = kernel.apply_monolithic(*[torch.ones(2, 2)] * 4, None, 4, None, 0, routing_sink=None)
    assert result is kernel.impl.apply.return_value
    assert reasons() == ["it routes inside TritonExperts"]


def test_a_model_that_adds_up_the_results_itself(reasons):
    model = small()
    assert model.error() < 1
    model.kernel.fused_experts.post_gemm2_hook = print
    assert_reaches_vllm(model, reasons, "adds up the experts' results itself")


@pytest.mark.parametrize("form", ["float16", "block FP8", "per-channel FP8"])
def test_another_device_than_hopper(reasons, form, monkeypatch):
    monkeypatch.delenv("GEMMTUNE_KERNEL")
    assert_left_to_vllm(small(form, on_input=True, top_k=1), reasons, "only on Hopper")


def test_weights_in_the_hosts_memory(reasons):
    model = small()
    model.layer.routed_experts.w2_weight._vllm_is_uva_offloaded = True
    assert_left_to_vllm(model, reasons, "offloaded")


@pytest.mark.parametrize(
    ("backend", "form"), [("FLASHINFER_CUTLASS", "block FP8"), ("VLLM_CUTLASS", "per-channel FP8")]
)
def test_a_backend_that_needs_a_gpu_is_called_as_vllm_would_call_it(backend, form, monkeypatch):
    monkeypatch.setattr(vllm_layers, "backend", backend)
    monkeypatch.delenv("GEMMTUNE_KERNEL")
    model = small(form, on_input=True, top_k=1)
    inputs = model.inputs()
    with mock.patch.object(model.kernel.fused_experts, "apply", return_value=None) as apply:
        model.run(*inputs)
        model.kernel.impl.gemmtune_kernel = "this test says so"
        model.run(*inputs)
    through_ours, direct = (call.kwargs for call in apply.call_args_list)
    assert through_ours.keys() == direct.keys()
    for name, expected in direct.items():
        found = through_ours[name]
        if isinstance(expected, torch.Tensor):
            assert (found.shape, found.dtype) == (expected.shape, expected.dtype), name
            assert name.startswith(("workspace", "output")) or found.float().equal(expected.float())
        else:
            assert found == expected, name


def test_a_mismatch_at_start_up(reasons, monkeypatch):
    """The stand-in for vLLM's activation is SiLU, whatever the layer names."""
    monkeypatch.setattr(guard, "COMPARED_ON", ("cpu",))
    model = small(options={"activation": "gelu"})
    assert_left_to_vllm(model, reasons, "differed from it", [comparison.TOKENS])


def test_a_fault_in_a_running_server(reasons, monkeypatch):
    model = small()
    assert model.error() < 1
    monkeypatch.setattr(guard, "run_experts", mock.Mock(side_effect=RuntimeError("planted")))
    assert_left_to_vllm(model, reasons, "RuntimeError: planted")


def test_a_fault_in_the_adapter(reasons, monkeypatch):
    monkeypatch.setattr(vllm_hook, "_adapter", mock.Mock(side_effect=ImportError("moved")))
    with mock.patch.dict(faults.given_up):
        assert_left_to_vllm(small(), reasons, "ImportError: moved")
