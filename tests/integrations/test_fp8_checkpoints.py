"""transformers' quantised checkpoints, as files, under `experts_implementation="gemmtune"`."""

import json

import pytest
import torch
import torch.nn.functional as F

import gemmtune
from gemmtune.core.problem import Problem
from gemmtune.integrations.transformers.planning import resolved
from gemmtune.runtime import winners
from gemmtune.workloads.sources import PlanOptions, plan
from support.products import DEVICE

transformers = pytest.importorskip("transformers", "5.17")
safetensors = pytest.importorskip("safetensors.torch")

HIDDEN, EXPERTS, TOKENS = 256, 4, 24
BLOCK_FP8 = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
    # transformers' dense FP8 layers need kernels from its hub.
    "modules_to_not_convert": ["lm_head", "model.layers.0.self_attn"],
}


@pytest.fixture(autouse=True)
def as_on_an_h100(monkeypatch):
    """With no GPU, transformers would dequantise the weights as it loads them."""
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    torch.manual_seed(0)
    winners.clear()


def checkpoint(folder, width=256, scale_dtype=torch.float32, keys=None, **stated):
    """Save a block-FP8 Qwen3-MoE. Returns its experts' dequantised weights, by their names."""
    config = transformers.Qwen3MoeConfig(
        vocab_size=64,
        hidden_size=HIDDEN,
        moe_intermediate_size=width,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        **{"num_experts": EXPERTS, "num_experts_per_tok": 2} | (keys or {}),
    )
    transformers.AutoModelForCausalLM.from_config(config, dtype="bfloat16").save_pretrained(folder)
    tensors, exact = safetensors.load_file(folder / "model.safetensors"), {}
    for name in [name for name in tensors if ".experts." in name]:
        # Blocks differ in size, so that no scale can stand for another.
        rows, columns = (torch.arange(size) // 128 for size in tensors[name].shape)
        gain = (3.0 ** rows[:, None] / 2.0**columns) * (4 if "up_proj" in name else 1)
        weight = gemmtune.quantise(tensors[name] * gain, (128, 128))
        scale = weight.scale.to(scale_dtype)
        tensors[name], tensors[f"{name}_scale_inv"] = weight.values.contiguous(), scale.contiguous()
        short = name.partition(".experts.")[2].removesuffix("_proj.weight")
        exact[short] = gemmtune.Scaled(weight.values, scale.float()).dequantise().to(DEVICE)
    safetensors.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    saved = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(saved | {"quantization_config": BLOCK_FP8 | stated})
    )
    return exact


def load(folder, implementation="gemmtune", **options):
    options |= {"experts_implementation": implementation, "dtype": torch.bfloat16}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options).to(DEVICE)


def routed_tokens():
    x = torch.randn(TOKENS, HIDDEN, device=DEVICE).bfloat16().requires_grad_()
    weights, ids = torch.randn(TOKENS, EXPERTS, device=DEVICE).softmax(-1).topk(2)
    return x, ids, weights.requires_grad_()


def reference(exact, x, ids, weights, limit):
    """The layer in fp32 on rounded tokens, whose gradient is that of the exact ones."""
    x = x.float() + (gemmtune.quantise(x.detach()).dequantise() - x.detach().float())

    def expert(e):
        gate, up = (x @ exact[f"{e}.{name}"].T for name in ("gate", "up"))
        return F.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit) @ exact[f"{e}.down"].T

    return sum(expert(e) * (weights * (ids == e)).sum(1, keepdim=True) for e in range(EXPERTS))


def assert_runs_as_planned(folder, exact, limit=1e30, compiled=False, implementation="gemmtune"):
    model = load(folder, implementation)
    experts, (x, ids, weights) = model.model.layers[0].mlp.experts, routed_tokens()
    assert experts.gate_up_proj.dtype == torch.float8_e4m3fn
    run = torch.compile(experts, fullgraph=True, backend="aot_eager") if compiled else experts
    with torch.no_grad():
        run(x, ids, weights)
    outs = run(x, ids, weights), reference(exact, x, ids, weights, limit)
    grad = torch.randn_like(outs[1])
    found, expected = ([y, *torch.autograd.grad((y * grad).sum(), (x, weights))] for y in outs)
    for ours, theirs in zip(found, expected, strict=True):
        # The layer also rounds the activation to e4m3, which is off by 2.7% on average.
        assert (ours.float() - theirs.float()).norm() < 0.04 * theirs.float().norm()

    options = PlanOptions((TOKENS,), backward=True)
    tasks = plan(resolved(json.loads((folder / "config.json").read_text()), options), options)
    ran = {Problem.at(state.site, state.rows) for state in winners.site_states()}
    assert {task.problem for task in tasks if task.problem.site.ragged} == ran
    assert not any(task.problem.site.scaled for task in tasks if "self_attn" in task.label)
    return model


@pytest.mark.parametrize(
    "gpu", [False, pytest.param(True, marks=pytest.mark.gpu)], ids=["any", "gpu"]
)
def test_block_fp8_runs_where_it_lies(tmp_path, monkeypatch, gpu):
    calls, moe = [], gemmtune.moe
    monkeypatch.setattr(gemmtune, "moe", lambda *a, **k: calls.append(a) or moe(*a, **k))
    model = assert_runs_as_planned(tmp_path, checkpoint(tmp_path))
    experts = model.model.layers[0].mlp.experts
    for weight, name in zip(calls[0][1:3], ("gate_up_proj", "down_proj"), strict=True):
        assert weight.values.data_ptr() == getattr(experts, name).data_ptr()
        assert weight.scale.data_ptr() == getattr(experts, f"{name}_scale_inv").data_ptr()
    assert calls[0][0].is_cuda or not gpu
    assert model(torch.arange(8, device=DEVICE)[None]).logits.isfinite().all()


@pytest.mark.parametrize("width", [96, 224])
def test_a_width_that_ends_within_a_block(tmp_path, width):
    assert_runs_as_planned(tmp_path, checkpoint(tmp_path, width))


def test_scales_that_were_saved_in_16_bits(tmp_path):
    assert_runs_as_planned(tmp_path, checkpoint(tmp_path, scale_dtype=torch.bfloat16))


def test_a_clamped_gate(tmp_path):
    exact = checkpoint(tmp_path, keys={"swiglu_limit": 4.0})
    assert_runs_as_planned(tmp_path, exact, limit=4.0)


def test_compiled(tmp_path):
    torch.compiler.reset()
    assert_runs_as_planned(tmp_path, checkpoint(tmp_path), compiled=True)


@pytest.mark.parametrize(
    ("stated", "cause"),
    [
        ({"activation_scheme": "static"}, "mlp.experts have static scales for their activations"),
        ({"expert_dtype": "fp4", "keys": {"expert_dtype": "fp4"}}, "mlp.experts have FP4 weights"),
        ({"weight_block_size": [96, 96]}, "have scales for blocks of 96 x 96"),
        ({"quant_method": "a_new_one"}, "quant_method is 'a_new_one'"),
        ({"fmt": "e5m2"}, "fmt is 'e5m2'"),
    ],
)
def test_another_format_is_refused_as_it_is_loaded(tmp_path, stated, cause):
    checkpoint(tmp_path, **stated)
    with pytest.raises(gemmtune.UnsupportedError, match=cause):
        load(tmp_path)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.bfloat16])
def test_experts_with_no_scales_are_refused_as_they_are_loaded(tmp_path, dtype):
    checkpoint(tmp_path)
    path = tmp_path / "model.safetensors"
    tensors = {
        name: tensor.to(dtype) if ".experts." in name else tensor
        for name, tensor in safetensors.load_file(path).items()
        if not name.endswith("_scale_inv")
    }
    safetensors.save_file(tensors, path, {"format": "pt"})
    with pytest.raises(gemmtune.UnsupportedError, match=r"no scales that fit .*experts\.down_proj"):
        load(tmp_path)


def test_weights_that_were_cast_do_not_run_without_their_scales(tmp_path):
    checkpoint(tmp_path)
    experts = load(tmp_path).to(torch.bfloat16).model.layers[0].mlp.experts
    with pytest.raises(gemmtune.UnsupportedError, match=r"cast to torch\.bfloat16"):
        experts(*routed_tokens())


def test_a_16_bit_checkpoint_may_be_quantised_as_it_is_loaded(tmp_path):
    checkpoint(tmp_path)
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    del config.quantization_config
    plain = transformers.AutoModelForCausalLM.from_config(config, dtype="bfloat16").to(DEVICE)
    plain.save_pretrained(tmp_path)
    model = load(tmp_path, quantization_config=transformers.FineGrainedFP8Config(**BLOCK_FP8))
    tokens = routed_tokens()
    found, expected = (it.model.layers[0].mlp.experts(*tokens).float() for it in (model, plain))
    assert 0 < (found - expected).norm() < 0.1 * expected.norm()


def test_another_format_cannot_be_switched_to_gemmtune(tmp_path):
    checkpoint(tmp_path, activation_scheme="static")
    model = load(tmp_path, "eager")
    with pytest.raises(gemmtune.UnsupportedError, match="static scales"):
        model.set_experts_implementation("gemmtune")
    assert model.config._experts_implementation == "eager"


def test_it_is_the_default_under_enable(tmp_path, enable):
    exact = checkpoint(tmp_path)
    enable()
    assert_runs_as_planned(tmp_path, exact, implementation=None)


def test_under_enable_another_format_loads_and_runs_stock(tmp_path, enable, monkeypatch):
    from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS as functions

    for name in ("auto", "grouped_mm"):  # whose kernels are on the hub
        monkeypatch.setitem(functions._global_mapping, name, lambda *_: "stock")
    checkpoint(tmp_path, keys={"expert_dtype": "fp4"}, expert_dtype="fp4")
    experts = {"model.layers.0.mlp.experts.down_proj": torch.zeros(4, 256, 128, dtype=torch.int8)}
    safetensors.save_file(experts, tmp_path / "model.safetensors", {"format": "pt"})
    enable()
    assert load(tmp_path, None).model.layers[0].mlp.experts(*routed_tokens()) == "stock"
