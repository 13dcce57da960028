"""gpt-oss's MXFP4 checkpoint, as files, against transformers' own dequantised model."""

import copy
import json
import shutil

import pytest
import torch

import gemmtune
from gemmtune.core.problem import Problem
from gemmtune.integrations.transformers import mxfp4 as choice
from gemmtune.integrations.transformers.planning import resolved
from gemmtune.runtime import winners
from gemmtune.workloads.sources import PlanOptions, plan
from support import mxfp4
from support.products import DEVICE

transformers = pytest.importorskip("transformers", "5.17")
safetensors = pytest.importorskip("safetensors.torch")

TOKENS, FILE = 12, "model.safetensors"
KEPT = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
SCALES = "model.layers.0.mlp.experts.down_proj_scales"


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """A small gpt-oss with the published tensors' names, shapes and dtypes."""
    folder = tmp_path_factory.mktemp("gpt-oss")
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 192, "intermediate_size": 64, "head_dim": 16}
    heads = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.GptOssConfig(**sizes, **heads, num_local_experts=4, num_experts_per_tok=2)
    tensors = transformers.AutoModelForCausalLM.from_config(config, dtype="bfloat16").state_dict()
    for name in [name for name in tensors if name.endswith("_proj")]:
        weights = mxfp4.weights(*tensors.pop(name).mT.shape, gain=4 if "gate" in name else 1)
        tensors[f"{name}_blocks"] = weights.values.view(torch.uint8).unflatten(-1, (-1, 16)).cpu()
        tensors[f"{name}_scales"] = weights.scale.view(torch.uint8).cpu()
        tensors[f"{name}_bias"].normal_()
    safetensors.save_file(tensors, folder / FILE, {"format": "pt"})
    config.quantization_config = {"quant_method": "mxfp4", "modules_to_not_convert": KEPT}
    config.save_pretrained(folder)
    return folder


def copy_changed(checkpoint, folder, name, change):
    """Copy the checkpoint with one tensor changed or, if `change` is `None`, left out."""
    shutil.copytree(checkpoint, folder, dirs_exist_ok=True)
    tensors = safetensors.load_file(checkpoint / FILE)
    tensor = tensors.pop(name)
    tensors |= {name: change(tensor)} if change else {}
    safetensors.save_file(tensors, folder / FILE, {"format": "pt"})


def load(folder, implementation="gemmtune", **options):
    options |= {"experts_implementation": implementation} if implementation else {}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options).to(DEVICE)


def dequantised(folder, implementation="eager"):
    return load(
        folder, implementation, quantization_config=transformers.Mxfp4Config(dequantize=True)
    )


def experts_of(model):
    return model.model.layers[0].mlp.experts


def step(model):
    """The logits, and the gradients of the tokens, the router, a bias and a projection."""
    layer, generator = model.model.layers[0], torch.Generator().manual_seed(1)
    x = torch.randn(1, TOKENS, 192, generator=generator).to(DEVICE, model.dtype).requires_grad_()
    logits = model(inputs_embeds=x).logits
    wanted = x, layer.mlp.router.weight, layer.mlp.experts.down_proj_bias
    gradients = torch.autograd.grad(logits.square().sum(), (*wanted, layer.self_attn.q_proj.weight))
    return [it.float() for it in (logits, *gradients)]


@pytest.fixture(scope="module")
def expected(checkpoint):
    return step(dequantised(checkpoint))


def assert_matches(model, expected):
    for ours, theirs in zip(step(model), expected, strict=True):
        assert (ours - theirs).norm() < 0.03 * theirs.norm()


@pytest.fixture
def moe_calls(monkeypatch):
    calls, moe = [], gemmtune.moe
    monkeypatch.setattr(gemmtune, "moe", lambda *a, **k: calls.append(a) or moe(*a, **k))
    return calls


@pytest.mark.parametrize(
    "gpu", [False, pytest.param(True, marks=pytest.mark.gpu)], ids=["any", "gpu"]
)
def test_it_runs_and_trains_on_the_checkpoints_own_bytes(checkpoint, expected, moe_calls, gpu):
    model = load(checkpoint)
    assert_matches(model, expected)
    ((x, *weights, _, _),), experts = moe_calls, experts_of(model)
    for weight, name in zip(weights, ("gate_up_proj", "down_proj"), strict=True):
        assert weight.values.data_ptr() == getattr(experts, f"{name}_blocks").data_ptr()
        assert weight.scale.data_ptr() == getattr(experts, f"{name}_scales").data_ptr()
    assert x.is_cuda or not gpu
    assert model.hf_quantizer.is_trainable  # which `Trainer` asks before it trains adapters


def test_it_is_saved_as_it_was_loaded(checkpoint, tmp_path):
    copy.deepcopy(load(checkpoint)).save_pretrained(tmp_path)
    before, after = (safetensors.load_file(it / FILE) for it in (checkpoint, tmp_path))
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    before, after = (json.loads((it / "config.json").read_text()) for it in (checkpoint, tmp_path))
    assert after["quantization_config"] == before["quantization_config"]


def test_its_config_plans_exactly_what_runs(checkpoint):
    # On a CPU the weights lie in the mapped file, where they may be unaligned.
    model, options = copy.deepcopy(load(checkpoint)), PlanOptions((TOKENS,), backward=True)
    winners.clear()
    with torch.no_grad():
        model(torch.arange(TOKENS, device=DEVICE)[None])
    model(torch.arange(TOKENS, device=DEVICE)[None]).logits.sum().backward()
    ran = {Problem.at(state.site, state.rows) for state in winners.site_states()}
    config = json.loads((checkpoint / "config.json").read_text())
    for source in (resolved(config, options), config):  # from its modules, and from its keys
        tasks = plan(source, options)
        assert {task.problem for task in tasks if task.problem.site.ragged} == ran
        assert not any(task.problem.site.scaled for task in tasks if not task.problem.site.ragged)


def test_compiled(checkpoint, expected):
    model = load(checkpoint)
    torch.compiler.reset()
    experts_of(model).compile(fullgraph=True, backend="aot_eager")
    assert_matches(model, expected)


def test_dequantize_keeps_its_meaning(checkpoint, expected, moe_calls):
    model = dequantised(checkpoint, "gemmtune")
    assert_matches(model, expected)
    assert moe_calls[0][1].dtype == experts_of(model).down_proj.dtype == torch.bfloat16


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
def test_it_can_be_switched_to_transformers_own(checkpoint, expected, moe_calls, implementation):
    model = load(checkpoint)
    model.set_experts_implementation(implementation)
    assert_matches(model, expected)
    assert not moe_calls


def test_it_is_the_default_under_enable(checkpoint, expected, enable, moe_calls, monkeypatch):
    if DEVICE != "cuda":
        monkeypatch.setenv("GEMMTUNE_KERNEL", "library")  # or only Hopper would take it
    enable()
    model = load(checkpoint, None)
    assert_matches(model, expected)
    assert moe_calls[0][1].dtype == torch.float4_e2m1fn_x2

    def refuse(*_, **__):
        raise gemmtune.UnsupportedError("planted")

    monkeypatch.setattr(gemmtune, "moe", refuse)
    assert_matches(model, expected)


def test_a_program_exported_under_enable_can_be_saved(checkpoint, enable, monkeypatch, tmp_path):
    monkeypatch.setenv("GEMMTUNE_KERNEL", "library")
    enable()
    block = load(checkpoint, None).model.layers[0].mlp
    x = torch.randn(1, TOKENS, 192).to(DEVICE, torch.bfloat16)
    torch.export.save(torch.export.export(block, (x,)), tmp_path / "block.pt2")
    found, wanted = torch.export.load(tmp_path / "block.pt2").module()(x)[0], block(x)[0]
    assert (found - wanted).norm() < 0.03 * wanted.norm()


def test_transformers_own_experts_get_every_code_and_scale_exactly(checkpoint):
    experts = experts_of(load(checkpoint))
    for part in (experts.down_proj_blocks, experts.down_proj_scales):
        part.copy_(torch.arange(part.numel()).view(part.shape).byte())
    found = experts.run_dequantised(lambda plain: plain.down_proj.mT)
    exact = mxfp4.decoded(experts.scaled("down_proj")).bfloat16()
    torch.testing.assert_close(found, exact, rtol=0, atol=0, equal_nan=True)


def test_the_default_leaves_other_devices_to_transformers(checkpoint, monkeypatch):
    monkeypatch.delenv("GEMMTUNE_KERNEL", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    config = transformers.AutoConfig.from_pretrained(checkpoint)
    assert choice.quantiser_for(config, None, by_default=True) is None
    assert choice.quantiser_for(config, None, by_default=False) is not None


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            lambda it: it.repeat(1, 1, 2).view(torch.float8_e4m3fn),
            r"F8_E4M3 \[4, 192, 4\], as in NV",
        ),
        (lambda it: it.repeat(1, 1, 2), r"U8 \[4, 192, 4\], but .* U8 \[4, 192, 2\]"),
        (lambda it: it.half(), r"down_proj_scales is F16"),
        (None, f"has no {SCALES}"),
    ],
    ids=["NVFP4", "blocks of 16", "INT4's scales", "no scales"],
)
def test_another_format_is_refused_as_it_is_loaded(checkpoint, tmp_path, change, cause):
    copy_changed(checkpoint, tmp_path, SCALES, change)
    with pytest.raises(gemmtune.UnsupportedError, match=cause):
        load(tmp_path)


def test_a_missing_bias_is_not_blamed_on_the_format(checkpoint, tmp_path):
    bias = SCALES.replace("scales", "bias")
    copy_changed(checkpoint, tmp_path, bias, None)
    with pytest.raises(gemmtune.UnsupportedError, match=f"has no {bias} that fits its config$"):
        load(tmp_path)


def test_experts_that_transformers_has_repacked_cannot_be_switched(checkpoint):
    from transformers.integrations.mxfp4 import Mxfp4GptOssExperts

    model = dequantised(checkpoint)
    model.model.layers[0].mlp.experts = Mxfp4GptOssExperts(model.config)
    with pytest.raises(gemmtune.UnsupportedError, match="to from_pretrained"):
        model.set_experts_implementation("gemmtune")
