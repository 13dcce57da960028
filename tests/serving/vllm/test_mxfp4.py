"""gpt-oss's MXFP4 experts in vLLM's own layer: ours on the loaded bytes, or else repacked."""

import importlib
import types
from unittest import mock

import pytest
import torch

from gemmtune.integrations import faults
from gemmtune.integrations.serving import comparison, guard, mxfp4
from support import vllm_layers
from support.vllm_layers import GptOss

METHODS = "vllm.model_executor.layers.quantization.mxfp4"

pytestmark = pytest.mark.usefixtures("only_rank")


@pytest.fixture(autouse=True)
def repack(engine, monkeypatch):
    """In place of vLLM's swizzle, which needs a GPU."""
    names = "w13_weight", "w2_weight", "w13_weight_scale", "w2_weight_scale", "w13_bias", "w2_bias"
    stand_in = mock.Mock(side_effect=lambda **given: [given[name] for name in names])
    module = importlib.import_module(METHODS)
    monkeypatch.setattr(module, "convert_gpt_oss_weight_to_mxfp4_moe_kernel_format", stand_in)
    monkeypatch.setattr(guard, "COMPARED_ON", ("cpu",))
    return stand_in


def test_it_runs_on_the_loaded_bytes_as_planned(repack):
    model = GptOss()
    assert model.error() < 1
    layer = model.layer.routed_experts
    assert [it.data_ptr() for it in layer.parameters()] == model.addresses
    assert (list(guard._verdicts.values()), guard._said, repack.called) == ([""], set(), False)
    model.assert_planned_for("vllm")
    assert model.run(*model.inputs(0)).shape == (0, 256)
    assert layer.quant_method.get_fused_moe_quant_config(layer).use_mxfp4_w4a16  # for a warm-up


def test_a_reload_keeps_our_kernel(repack):
    model, other = GptOss(), GptOss(gain=2)
    kernel = model.kernel
    other.load_into(model.layer.routed_experts)
    assert other.error(run=model.run) < 1
    assert model.kernel is kernel
    assert not repack.called


def assert_repacked(model, repack, words):
    """The layer is prepared and called as on a stock server, and the reason is given."""
    stock = model.kernel.impl
    assert repack.call_count == 1
    assert type(stock.fused_experts).__module__.startswith("vllm.")
    with mock.patch.object(stock, "apply", return_value=torch.ones(2, 256)):
        assert model.run(*model.inputs(2)).eq(1).all()
    ((_, reason),) = guard._said
    assert words in reason


@pytest.mark.parametrize(
    ("path", "value", "words"),
    [
        ("kernel_config.moe_backend", "triton", "--moe-backend names triton"),
        ("offload_config.uva.cpu_offload_gb", 1, "offloaded"),
        ("parallel_config.all2all_backend", "passthrough", "its all-to-all is passthrough"),
    ],
)
def test_a_setting_that_leaves_it_to_vllm(repack, monkeypatch, path, value, words):
    monkeypatch.setattr(f"support.vllm_layers.config.{path}", value)
    with mock.patch(f"{METHODS}.make_mxfp4_moe_kernel"):
        method = GptOss().layer.routed_experts.quant_method
    assert words in method.gemmtune_reason
    assert repack.called


def test_lora(repack, monkeypatch):
    from vllm.config import LoRAConfig

    monkeypatch.setattr(vllm_layers.config, "lora_config", LoRAConfig())
    assert_repacked(GptOss(), repack, "LoRA is on")


def test_sleep_mode(repack, monkeypatch):
    model_config = types.SimpleNamespace(enable_cumem_allocator=True)
    server = mock.Mock(model_config=model_config, offload_config=vllm_layers.config.offload_config)
    adapter = "gemmtune.integrations.serving.vllm_mxfp4"
    monkeypatch.setattr(f"{adapter}.get_current_vllm_config", lambda: server)
    assert_repacked(GptOss(), repack, "sleep mode")


def test_another_device_than_hopper(repack, monkeypatch):
    monkeypatch.delenv("GEMMTUNE_KERNEL")
    assert_repacked(GptOss(), repack, "only on Hopper")


def test_a_mismatch_at_start_up(repack, monkeypatch):
    run = comparison.run_experts
    monkeypatch.setattr(comparison, "run_experts", lambda *args: run(*args) * 1.03)
    assert_repacked(GptOss(), repack, "differed from it")


def test_weights_that_are_sent_later_stay_with_vllm(repack):
    model = GptOss()
    model.tensors["down_proj_blocks"].zero_()
    assert_repacked(model, repack, "were zeros")
    GptOss().load_into(model.layer.routed_experts)
    assert repack.call_count == 2


def test_a_fault_in_the_adapter(repack, monkeypatch):
    planted = mock.Mock(side_effect=AttributeError("moved"))
    monkeypatch.setattr("gemmtune.integrations.serving.vllm_mxfp4.FusedMoEKernel", planted)
    with mock.patch.dict(faults.given_up):
        assert_repacked(GptOss(), repack, "AttributeError: moved")


def test_a_fault_in_a_running_server(monkeypatch, caplog):
    model = GptOss()
    assert model.error() < 1
    monkeypatch.setattr(guard, "run_experts", mock.Mock(side_effect=RuntimeError("planted")))
    with mock.patch.object(mxfp4, "looped", wraps=mxfp4.looped) as looped:
        assert model.error() < 1
    assert looped.call_count == 1
    assert "vLLM runs a slow loop in torch" in caplog.text
