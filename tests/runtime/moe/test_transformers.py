import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from gemmtune.core.problem import Problem
from gemmtune.integrations.transformers import experts_forward, loading
from gemmtune.runtime import winners
from gemmtune.workloads import sources
from gemmtune.workloads.options import PlanOptions
from support.experts import arguments, results
from support.products import DEVICE, assert_near

transformers = pytest.importorskip("transformers", "5.17")

COMMON = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
QWEN = {"num_experts": 4, "moe_intermediate_size": 24}
MODELS = {
    "qwen3_moe": ("qwen3_moe", QWEN),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "deepseek_v3": (
        "deepseek_v3",
        {"n_routed_experts": 4, "n_group": 2, "topk_group": 2, "first_k_dense_replace": 0}
        | {"moe_intermediate_size": 24, "kv_lora_rank": 16, "q_lora_rank": 16},
    ),
    "gpt_oss": ("gpt_oss", {"num_local_experts": 4, "head_dim": 16, "initializer_range": 0.8}),
    "geglu": ("qwen3_moe", QWEN | {"hidden_act": "gelu_pytorch_tanh", "is_gated_act": True}),
    "no gate": (
        "nemotron_h",
        {"layers_block_type": ["moe"], "n_routed_experts": 4, "moe_intermediate_size": 24},
    ),
    "llama4": ("llama4_text", {"num_local_experts": 4, "head_dim": 16}),
    "traced": ("qwen3_moe", QWEN | {"hidden_act": "quick_gelu"}),
}


def build(name, dtype=torch.float32):
    family, own = MODELS[name]
    config = transformers.AutoConfig.for_model(family, **COMMON | own)
    options = {"experts_implementation": "gemmtune", "dtype": dtype}
    model = transformers.AutoModelForCausalLM.from_config(config, **options).to(DEVICE)
    for parameter_name, parameter in model.named_parameters():
        if parameter_name.endswith("proj_bias"):
            torch.nn.init.normal_(parameter)
    return model


def step(model):
    model.zero_grad()
    ids = torch.arange(24, device=DEVICE).view(2, 12)
    out = model(input_ids=ids, labels=ids, use_cache=False)
    out.loss.backward()
    return {"logits": out.logits, **{name: p.grad for name, p in model.named_parameters()}}


def assert_same_as_its_own_experts(model, compiled=False):
    block = next(m for m in model.modules() if hasattr(m, "experts")) if compiled else None
    if block:
        block.forward = torch.compile(block.forward, fullgraph=True, backend="aot_eager")
    found = step(model)
    if block:
        del block.forward
    assert winners.site_states()
    winners.clear()
    model.set_experts_implementation("eager")
    for name, expected in step(model).items():
        assert_near(found[name], expected, 1e-3)
    assert not winners.site_states()


@pytest.mark.parametrize("name", MODELS)
def test_logits_and_gradients(name):
    assert_same_as_its_own_experts(build(name))


def test_a_loaded_llama4_can_be_switched():
    config = transformers.AutoConfig.for_model(
        "llama4_text", **COMMON | MODELS["llama4"][1] | {"num_experts_per_tok": 1}
    )
    model = transformers.AutoModelForCausalLM.from_config(config).to(DEVICE)
    model.set_experts_implementation("gemmtune")
    assert_same_as_its_own_experts(model)


def test_a_model_that_ignores_the_choice_says_so(caplog):
    def warnings():
        found = [record.getMessage() for record in caplog.records if record.name == "gemmtune"]
        caplog.clear()
        loading._warn_of.cache_clear()
        return found

    def jetmoe(**options):
        config = transformers.AutoConfig.for_model("jetmoe", **COMMON)
        return transformers.AutoModelForCausalLM.from_config(config, **options)

    said = (
        'gemmtune: JetMoeMoE ignores experts_implementation="gemmtune", so these experts run stock'
    )
    warnings()
    model = jetmoe()
    build("llama4"), build("mixtral")
    assert warnings() == []
    model.set_experts_implementation("gemmtune")
    assert warnings() == [said]
    jetmoe(experts_implementation="gemmtune")
    assert warnings() == [said]


def test_a_gate_of_the_models_own():
    model = build("gpt_oss")
    model.model.layers[0].mlp.experts.limit = 2.0
    assert_same_as_its_own_experts(model)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_gate_that_is_set_on_one_module(compiled):
    torch.compiler.reset()
    model = build("gpt_oss")
    model.model.layers[0].mlp.experts._apply_gate = lambda h: h[..., ::2].tanh() * h[..., 1::2]
    assert_same_as_its_own_experts(model, compiled)


def test_a_norm_between_the_experts_and_their_sum():
    def norm(rows, ids):
        return torch.nn.functional.rms_norm(rows, (48,), eps=1e-5) * gains[ids]

    def through_transformers(x, w_gate_up, w_down, expert_ids, expert_weights):
        flags = {"has_bias": False, "is_transposed": False, "is_concatenated": True}
        experts = SimpleNamespace(up_proj=w_gate_up, down_proj=w_down, has_gate=False, **flags)
        experts.act_fn, experts._apply_post_expert_norm = lambda h: h.relu() ** 2, norm
        experts.has_post_expert_norm = True
        return experts_forward(experts, x, expert_ids, expert_weights)

    def by_expert(x, w_gate_up, w_down, expert_ids, expert_weights):
        rows = (x @ w_gate_up.mT).relu() ** 2 @ w_down.mT
        shares = [(expert_weights * (expert_ids == e)).sum(1, keepdim=True) for e in range(5)]
        return sum(norm(rows[e], e) * share for e, share in enumerate(shares))

    gains = torch.randn(5, 48, device=DEVICE)
    call = arguments("padded", dtype=torch.float32, activation="relu2")
    del call["activation"]
    found = results(through_transformers, call)
    for name, expected in results(by_expert, call).items():
        assert_near(found[name], expected, 1e-3)


@pytest.mark.parametrize("name", ["gpt_oss", "traced", "llama4"])
def test_compiled(name):
    torch.compiler.reset()
    assert_same_as_its_own_experts(build(name), compiled=True)


@pytest.mark.parametrize("name", [name for name in MODELS if name not in ("traced", "llama4")])
def test_plan_lists_the_sites_that_the_model_runs(name):
    model = build(name, torch.bfloat16)
    with torch.no_grad():
        model(input_ids=torch.arange(24, device=DEVICE)[None], use_cache=False)
    step(model)
    ran = {Problem.at(record.site, record.rows) for record in winners.site_states()}
    tasks = sources.plan(model.config.to_dict(), PlanOptions(tokens=(24,), backward=True))
    # The config of `down dgrad` decides which of the two forms of `down wgrad` runs.
    either = {task.problem for task in tasks if " down wgrad" in task.label}
    assert {task.problem for task in tasks if " moe " in task.label} - either <= ran
    assert len(either & ran) == 1
    assert ran <= {task.problem for task in tasks}


@pytest.mark.parametrize("name", MODELS)
def test_compiled_experts_run_the_sites_that_eager_ones_do(name):
    model = build(name, torch.bfloat16)
    (experts,) = [module for module in model.modules() if hasattr(module, "has_gate")]
    x = torch.randn(24, 32, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)
    ids = torch.arange(48, device=DEVICE).view(24, 2) % 4

    def sites(function):
        winners.clear()
        function(experts, x, ids, x[:, :2]).sum().backward()
        return {record.site for record in winners.site_states()}

    torch.compiler.reset()
    compiled = torch.compile(experts_forward, fullgraph=True, backend="aot_eager")
    assert sites(compiled) == sites(experts_forward) != set()


def test_importing_gemmtune_first_registers_it_and_loads_nothing(tmp_path):
    """With a stand-in for transformers, which takes seconds to import."""
    (folder := tmp_path / "transformers" / "integrations").mkdir(parents=True)
    (folder.parent / "__init__.py").touch()
    registry = "class R(dict): register = dict.__setitem__\nALL_EXPERTS_FUNCTIONS = R()"
    (folder / "moe.py").write_text(registry)
    load = "from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS as known"
    check = "assert 'gemmtune' in known and 'torch' not in sys.modules"
    path = os.pathsep.join([str(tmp_path), *sys.path])
    for script in (
        f"import sys, gemmtune; assert 'transformers' not in sys.modules; {load}; {check}",
        f"{load}; import sys, gemmtune; {check}",
    ):
        subprocess.run([sys.executable, "-c", script], check=True, env={"PYTHONPATH": path})
