"""vLLM's layer, loaded through our entry point, against an fp32 loop over its experts."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from gemmtune.integrations import faults, hooks
from gemmtune.integrations.serving import comparison, guard
from gemmtune.runtime import sampling, winners
from support import vllm_layers
from support.checkpoints import FORMS
from support.vllm_layers import Model, stock_calls

pytestmark = pytest.mark.usefixtures("only_rank")


def assert_served(model, tokens=7):
    assert model.error(tokens) < 1
    assert list(guard._verdicts.values()) == [""]
    assert not stock_calls


@pytest.mark.parametrize("form", FORMS)
def test_each_format(form):
    model = Model(form)
    for tokens in (1, 7, 40):
        assert_served(model, tokens)
    model.assert_planned()


@pytest.mark.parametrize("form", ["bfloat16", "block FP8", "per-channel FP8"])
def test_each_format_on_our_triton_kernels(form, monkeypatch, on_our_kernels):
    monkeypatch.setenv("GEMMTUNE_KERNEL", "triton")
    assert_served(Model(form, top_k=3, inner=128), 3)
    families = {
        choice.family
        for state in winners.site_states()
        for kernels in state.loaded.values()
        for choice, _ in kernels.choices.values()
    }
    assert families == {"triton"}


@pytest.mark.parametrize("form", ["bfloat16", "block FP8"])
@pytest.mark.parametrize(
    "feature", [{"shared": 1}, {"routed_scale": 2.5}, {"on_input": True, "top_k": 1}], ids=str
)
def test_each_kind_of_routing(form, feature):
    assert_served(model := Model(form, **feature))
    model.assert_planned()


def test_biases():
    assert_served(Model(biased=True))


def test_fp8_weights_of_a_float16_model():
    model = Model("block FP8")
    model.dtype = torch.float16
    assert_served(model)


def native(name, *arguments):
    """vLLM's own definition of an activation, in torch ops."""

    def activate(h):
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.layers import activation

        with set_current_vllm_config(vllm_layers.config):
            return getattr(activation, name)(*arguments).forward_native(h)

    return activate


def limited(alpha, beta, limit):
    def activate(h):
        gate, up = h.chunk(2, 1)
        gate = gate.clamp(max=limit)
        return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + beta)

    return activate


ACTIVATIONS = {
    "silu": (limited(1, 0, 3), {"swiglu_limit": 3.0, "swiglu_alpha": 2.0}),  # which it ignores
    "gelu": (lambda h: F.gelu(h[:, :256]) * h[:, 256:], {}),
    "gelu_tanh": (lambda h: F.gelu(h[:, :256], approximate="tanh") * h[:, 256:], {}),
    "swigluoai": (native("SwigluOAIAndMul"), {}),
    "swigluoai_uninterleave": (
        limited(1.5, 1, 3),
        {"swiglu_limit": 3.0, "swiglu_alpha": 1.5, "swiglu_beta": 1.0},
    ),
    "swiglustep": (native("SwigluStepAndMul"), {}),
    "silu_no_mul": (F.silu, {}),
    "gelu_no_mul": (F.gelu, {}),
    "gelu_tanh_no_mul": (lambda h: F.gelu(h, approximate="tanh"), {}),
    "relu2_no_mul": (lambda h: F.relu(h) ** 2, {}),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_each_activation(name):
    activate, options = ACTIVATIONS[name]
    gated, options = not name.endswith("_no_mul"), options | {"activation": name}
    assert_served(Model("float16", activate, gain=4.0, gated=gated, options=options))


@pytest.mark.parametrize(
    ("backend", "form", "experts"),
    [
        ("FLASHINFER_CUTLASS", "block FP8", "FlashInferExperts"),  # which swaps gate and up
        ("FLASHINFER_CUTLASS", "bfloat16", "FlashInferExperts"),
        ("VLLM_CUTLASS", "per-channel FP8", "TritonOrCutlassExperts"),
    ],
)
def test_weights_that_are_laid_out_for_hoppers_other_backends(backend, form, experts, monkeypatch):
    monkeypatch.setattr(vllm_layers, "backend", backend)
    model = Model(form)
    assert_served(model)
    assert type(model.kernel.fused_experts).__name__ == experts


def test_a_models_own_class_of_layer():
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

    assert_served(Model(options={"routed_experts_cls": type("Own", (RoutedExperts,), {})}))


def test_the_worker_is_hooked_and_all_but_its_experts_stay_stock():
    from vllm.v1.worker.gpu_worker import Worker

    worker, warm_ups = mock.Mock(), []
    worker.model_runner._dummy_run = lambda *_, **__: warm_ups.append(sampling._warm_ups)
    Worker.execute_dummy_batch(worker)
    assert warm_ups == [1]
    assert faults.given_up.keys() == {hooks.EAGER, hooks.COMPILER, hooks.EXPERTS}


def test_a_step_with_no_tokens():
    model = Model()
    assert model.run(*model.inputs(0)).shape == (0, 256)


def test_weights_are_read_where_they_lie_so_that_rebalancing_and_reloading_work():
    model = Model("block FP8")
    assert_served(model)
    model.shards = {name: (w.roll(1, 0), s.roll(1, 0)) for name, (w, s) in model.shards.items()}
    with torch.no_grad():
        for parameter in model.layer.routed_experts.parameters():
            parameter.copy_(parameter.roll(1, 0))
    assert_served(model)
    model.shards = {name: (w, 2 * s) for name, (w, s) in model.shards.items()}
    model.load_into(model.layer.routed_experts)
    assert_served(model)


@pytest.mark.parametrize(
    "model",
    [
        {"form": "float16", "on_input": True, "top_k": 1},
        {"form": "float16", "biased": True},
        {"form": "block FP8", "shared": 1},
        {"form": "per-channel FP8"},
    ],
    ids=str,
)
def test_the_comparison_with_vllms_own_kernel_passes_and_is_made_once(model, monkeypatch):
    monkeypatch.setattr(guard, "COMPARED_ON", ("cpu",))
    for _ in range(2):
        assert Model(**model, inner=128).error() < 1
    assert list(guard._verdicts.values()) == [""]
    assert stock_calls == [comparison.TOKENS]
