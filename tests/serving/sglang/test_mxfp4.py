"""gpt-oss's MXFP4 experts in SGLang's own block: ours on the loaded bytes, or else repacked."""

import sys
from unittest import mock

import pytest
import torch

from gemmtune.integrations.serving import comparison, guard
from gemmtune.runtime import winners
from support.sglang_layers import GptOss


@pytest.fixture(autouse=True)
def repack(engine, monkeypatch):
    """In place of SGLang's swizzle, which needs a GPU and `triton_kernels`."""
    from sglang.srt.layers.quantization import mxfp4

    stand_in = mock.Mock(side_effect=lambda values, scale, _: (values, None, scale))
    monkeypatch.setattr(mxfp4, "_swizzle_mxfp4", stand_in)
    monkeypatch.setattr(mxfp4, "_mx_block_kwargs", dict)
    monkeypatch.setitem(sys.modules, "triton_kernels.matmul", mock.Mock())
    monkeypatch.setattr(guard, "COMPARED_ON", ("cpu",))
    monkeypatch.setattr(comparison, "TOKENS", 24)
    monkeypatch.setattr("gemmtune.integrations.serving.sglang_mxfp4._LARGEST_PREFILL", 96)
    return stand_in


@pytest.mark.parametrize("runner", ["triton_kernel", "auto"])
def test_it_runs_on_the_loaded_bytes_as_planned(repack, runner):
    winners.clear()
    model = GptOss(runner=runner)
    assert model.error() < 1
    assert [it.data_ptr() for it in model.layer.parameters()] == model.addresses
    assert (list(guard._verdicts.values()), guard._said, repack.called) == ([""], set(), False)
    model.assert_planned_for("sglang")
    assert model.run(*model.inputs(0)).shape == (0, 256)


def test_the_whole_block_routes_for_our_layer(monkeypatch):
    from sglang.srt.layers.moe import topk

    model = GptOss()
    x, block = model.inputs()[0], model.block
    logits = torch.randn(len(x), 4)
    top = logits.topk(model.top_k)
    routed = top.values.softmax(1), top.indices.int()
    monkeypatch.setattr(topk, "fused_topk", lambda *_, **__: routed)  # which needs a GPU
    monkeypatch.setattr(block.router, "forward", lambda _: (logits, None))
    monkeypatch.setattr(block.topk, "forward", block.topk.forward_cuda)
    expected = model.looped(x, *routed[::-1])
    assert (block(x) - expected).norm() < 0.01 * expected.norm()


def test_torch_compile_sees_one_op():
    model, ops = GptOss(), []
    model.run(*model.inputs())

    def backend(graph, inputs):
        ops.extend(str(node.target) for node in graph.graph.nodes)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    assert model.error(run=torch.compile(model.run, backend=backend, fullgraph=True)) < 1
    assert [op for op in ops if "gemmtune" in op] == ["gemmtune.sglang_mxfp4.default"]
    assert not guard._said


def assert_repacked(repack, words):
    """The layer is prepared and called as on a stock server, and the reason is given."""
    model = GptOss()
    assert model.block.topk.topk_config.output_format.name == "TRITON_KERNEL"
    assert repack.call_count == 2
    method, result = model.layer.quant_method, (torch.ones(2, 256),)
    with mock.patch.object(method.runner, "run", return_value=result):
        assert model.run(*model.inputs(2)).eq(1).all()
    ((_, reason),) = guard._said
    assert words in reason


@pytest.mark.parametrize(
    ("part", "setting", "words"),
    [
        ("deterministic", {"enable_deterministic_inference": True}, "deterministic inference"),
        ("moe", {"moe_a2a_backend": "mooncake"}, "its all-to-all is mooncake"),
        ("offload", {"cpu_offload_gb": 1}, "offloaded"),
        ("features", {"enable_memory_saver": True}, "memory saver"),
        ("lora", {"enable_lora": True}, "LoRA is on"),
        ("model", {"weight_cache_mode": "client"}, "other processes"),
    ],
)
def test_a_setting_that_leaves_it_to_sglang(repack, part, setting, words):
    from sglang.srt import runtime_context as context

    parts = {"lora": context.get_lora(), "model": context.get_model()}
    with (parts[part] if part in parts else getattr(context.get_exec(), part)).override(**setting):
        assert_repacked(repack, words)


def test_a_runner_that_the_user_names(repack, monkeypatch):
    from sglang.srt import runtime_context

    named = mock.Mock(moe_runner_backend="triton_kernel")
    monkeypatch.setattr(runtime_context, "get_server_args", lambda: named)
    assert_repacked(repack, "--moe-runner-backend names triton_kernel")


def test_a_mismatch_at_start_up(repack, monkeypatch):
    run = comparison.run_experts
    monkeypatch.setattr(comparison, "run_experts", lambda *args: run(*args) * 1.03)
    assert_repacked(repack, "differed from it")


def test_a_fault_in_a_running_server(monkeypatch, caplog):
    model = GptOss()
    assert model.error() < 1
    monkeypatch.setattr(guard, "run_experts", mock.Mock(side_effect=RuntimeError("planted")))
    assert model.error() < 1
    assert "SGLang runs a slow loop in torch" in caplog.text
