import pytest

from gemmtune.core.errors import InputError
from gemmtune.workloads.models import BUILT_IN
from gemmtune.workloads.sources import PlanOptions, plan

BASE = {"hidden_size": 256, "intermediate_size": 1024, "hidden_act": "silu"}
MOE = BASE | {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
EXPERTS = {"gate_up": (8, 192, 256), "down": (8, 256, 96)}
DENSE = {"gate_up": (1, 2048, 256), "down": (1, 256, 1024)}
DENSE_TOO = {f"dense {name}": shape for name, shape in DENSE.items()}
UNGATED = {"up": (1, 1024, 256), "down": (1, 256, 1024)}


def weights(config, **options):
    """Groups, N and K by the weight's name."""
    return {
        task.label.split(" ", 1)[1].split(" forward")[0]: (site.groups, site.n, site.k)
        for task in plan(config, PlanOptions(tokens=(16,), **options))
        for site in [task.problem.site]
        if not site.epilogue
    }


def shared(width):
    return {"shared gate_up": (1, 2 * width, 256), "shared down": (1, 256, width)}


def without(config, *keys):
    return {key: value for key, value in config.items() if key not in keys}


FAMILIES = {
    "llama": (BASE, DENSE),
    "a sampling top_k": (BASE | {"top_k": 50}, DENSE),
    "gemma": (BASE | {"model_type": "gemma2", "hidden_act": "gelu_pytorch_tanh"}, DENSE),
    "neox": (BASE | {"hidden_act": "gelu"}, UNGATED),
    "gpt2": ({"model_type": "gpt2", "n_embd": 256, "n_inner": None}, UNGATED),
    "opt": ({"hidden_size": 256, "ffn_dim": 1024, "activation_function": "relu"}, UNGATED),
    "t5": ({"d_model": 256, "d_ff": 1024, "feed_forward_proj": "gated-gelu"}, DENSE),
    "qwen": (BASE | {"model_type": "qwen", "intermediate_size": 2048}, DENSE),
    "one expert": (BASE | {"num_experts": 1, "num_experts_per_tok": 1}, DENSE),
    "experts switched off": (MOE | {"enable_moe_block": False}, DENSE),
    "an unused dense width": (MOE | {"mlp_only_layers": [], "decoder_sparse_step": 1}, EXPERTS),
    "nested": ({"text_config": MOE, "vision_config": BASE, "hidden_size": 7}, EXPERTS),
    "nested twice": ({"thinker_config": {"text_config": MOE}}, EXPERTS),
    "mixtral": (
        BASE | {"intermediate_size": 96, "num_local_experts": 8, "num_experts_per_tok": 2},
        EXPERTS,
    ),
    "deepseek": (
        without(MOE, "num_experts")
        | {"n_routed_experts": 8, "n_shared_experts": 2, "first_k_dense_replace": 1},
        EXPERTS | shared(192) | DENSE_TOO,
    ),
    "qwen2 moe": (MOE | {"shared_expert_intermediate_size": 512}, EXPERTS | shared(512)),
    "layer types": (MOE | {"mlp_layer_types": ["dense", "sparse"]}, EXPERTS | DENSE_TOO),
    "llama4": (
        without(MOE, "moe_intermediate_size")
        | {"model_type": "llama4_text", "intermediate_size": 96, "intermediate_size_mlp": 1024}
        | {"interleave_moe_layer_step": 2},
        EXPERTS | shared(96) | DENSE_TOO,
    ),
    "dbrx": (
        {"d_model": 256, "ffn_config": {"ffn_hidden_size": 96, "hidden_size": 6144}}
        | {"moe_num_experts": 8, "moe_top_k": 2},
        EXPERTS,
    ),
    "sizes by layer": (
        without(MOE, "num_experts_per_tok")
        | {"moe_topk": [2, 2], "moe_intermediate_size": [96, 96]},
        EXPERTS,
    ),
    "kimi k3": (
        {"text_config": MOE | {"hidden_act": "situ", "routed_expert_hidden_size": 64}},
        {"gate_up": (8, 192, 64), "down": (8, 64, 96)}
        | {"to experts": (1, 64, 256), "from experts": (1, 256, 64)},
    ),
    "latent experts with no gate": (
        MOE | {"mlp_hidden_act": "relu2", "moe_latent_size": 64},
        {"up": (8, 96, 64), "down": (8, 64, 96)}
        | {"to experts": (1, 64, 256), "from experts": (1, 256, 64)},
    ),
}


@pytest.mark.parametrize(("config", "expected"), FAMILIES.values(), ids=FAMILIES)
def test_the_mlps_of_each_family(config, expected):
    assert weights(config) == expected


@pytest.mark.parametrize(
    ("extra", "tp", "qkv", "output"),
    [
        ({}, 1, 768, 256),
        ({"num_key_value_heads": 2, "head_dim": 48}, 1, 576, 384),
        ({"num_key_value_heads": 2, "head_dim": 48}, 4, 192, 96),
        ({"multi_query": True}, 1, 320, 256),
        ({"model_type": "qwen3_next", "num_key_value_heads": 2}, 1, 640, 256),
    ],
)
def test_attention(extra, tp, qkv, output):
    found = weights(BASE | {"num_attention_heads": 8} | extra, tp=tp)
    assert (found["qkv"], found["attention output"]) == ((1, qkv, 256), (1, 256, output))


def test_latent_attention_splits_only_its_heads():
    config = MOE | {"num_attention_heads": 8, "kv_lora_rank": 64, "v_head_dim": 40}
    config |= {"qk_nope_head_dim": 32, "qk_rope_head_dim": 16}
    assert weights(config | {"q_lora_rank": None}, tp=2)["q"] == (1, 192, 256)
    assert without(weights(config | {"q_lora_rank": 72}, tp=2), *EXPERTS) == {
        "q_a": (1, 72, 256),
        "q_b": (1, 192, 72),
        "kv_a": (1, 80, 256),
        "kv_b": (1, 288, 64),
        "attention output": (1, 256, 160),
    }


def test_tp_splits_the_width_and_ep_the_experts():
    assert weights(MOE, tp=2, ep=4) == {"gate_up": (2, 96, 256), "down": (2, 256, 48)}


@pytest.mark.parametrize(
    ("stated", "option", "expected"),
    [("float16", None, "float16"), ("float32", None, "bfloat16"), ("float16", "BF16", "bfloat16")],
)
def test_dtype(stated, option, expected):
    tasks = plan({"torch_dtype": stated, "text_config": MOE}, PlanOptions(dtype=option))
    assert {task.problem.site.dtype for task in tasks} == {expected}


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_built_in_model_routes_every_token_with_skew(name):
    model = BUILT_IN[name]
    decode, training = dict.fromkeys(task.loads[0] for task in plan(name.upper()))
    assert (sum(decode.sizes), sum(training.sizes)) == (16 * model.top_k, 4096 * model.top_k)
    assert max(decode.sizes) <= 16
    assert max(training.sizes) > 1.3 * training.rows / model.experts


@pytest.mark.parametrize(("ep", "top_k"), [(1, 2), (2, 0)])
def test_the_fused_layer_adds_its_own_sites_and_gathers_unless_ranks_have(ep, top_k):
    tasks = plan(MOE, PlanOptions(tokens=(64,), backward=True, tp=2, ep=ep))
    fused = {task.label: task.problem.site for task in tasks if task.problem.site.epilogue}
    assert {label: (s.groups, s.n, s.k, s.top_k) for label, s in fused.items()} == {
        "model moe gate_up forward, 64 tokens": (8 // ep, 96, 256, top_k),
        "model moe gate_up training, 64 tokens": (8 // ep, 96, 256, top_k),
        "model moe down dgrad, 64 tokens": (8 // ep, 48, 256, top_k),
    }
    assert len(tasks) == (11 if top_k else 9)  # with a gather, the weight gradients differ too


def test_the_fused_layer_is_not_planned_with_another_activation_than_the_models():
    assert [task.problem.site.epilogue for task in plan(MOE | {"hidden_act": "situ"})] == [None] * 4


def test_backward_adds_both_gradients_on_the_same_load():
    tasks = plan(MOE, PlanOptions(tokens=(64,), backward=True))[:3]
    assert [task.problem.site.describe(128) for task in tasks] == [
        "ragged_m bfloat16 128x192x256 g8 kk",
        "ragged_m bfloat16 128x256x192 g8 kn",
        "ragged_k bfloat16 192x256x128 g8 mn",
    ]
    assert len({task.loads for task in tasks}) == 1


@pytest.mark.parametrize(
    ("config", "options", "cause"),
    [
        ("qwen9", {}, "unknown model 'qwen9'.*qwen3-30b"),
        (without(MOE, "hidden_size"), {}, "no hidden_size"),
        (without(BASE, "intermediate_size"), {}, "no intermediate_size"),
        (without(MOE, "num_experts"), {}, "no num_experts:"),
        (without(MOE, "num_experts_per_tok"), {}, "no num_experts_per_tok"),
        (
            without(MOE, "moe_intermediate_size") | {"model_type": "qwen3_moe"},
            {},
            "no moe_intermediate_size",
        ),
        (MOE | {"hidden_size": "wide"}, {}, "hidden_size is 'wide'"),
        (MOE | {"hidden_size": 0}, {}, "hidden_size is 0"),
        (MOE | {"num_experts_per_tok": 9}, {}, "9 of 8 experts"),
        (MOE | {"num_experts": 10**9}, {}, "num_experts is 1000000000"),
        (BASE | {"intermediate_size": [64, 128]}, {}, "differs from layer to layer"),
        (BASE | {"model_type": "mamba"}, {}, "no transformer"),
        (BASE | {"hidden_act": "silu."}, {}, "activation 'silu.' is unknown"),
        (BASE | {"hidden_act": "novel"}, {}, "activation 'novel' is unknown.*is_gated_act"),
        (MOE | {"expert_latent_dim": 64}, {}, "'expert_latent_dim' is not understood"),
        (MOE, {"ep": 3}, "--ep 3 does not divide"),
        (MOE, {"tp": 5}, "--tp 5 does not divide"),
        (BASE, {"ep": 2}, "no experts"),
        (MOE, {"tokens": (1 << 30,)}, "at most"),
        (MOE, {"loads": [[1, 2, 3]]}, "have 3 experts"),
    ],
)
def test_bad_input_names_the_cause(config, options, cause):
    with pytest.raises(InputError, match=cause):
        plan(config, PlanOptions(**options))


@pytest.mark.parametrize(
    ("projections", "expected"),
    [
        (None, {"gate_up": 1024, "qkv": 192}),
        ("Separate", {"gate": 512, "q": 128, "k": 32}),
        ("both", {"gate_up": 1024, "gate": 512, "qkv": 192, "q": 128, "k": 32}),
    ],
)
def test_projections_are_fused_or_separate(projections, expected):
    config = BASE | {"num_attention_heads": 8, "num_key_value_heads": 1}
    found = without(weights(config, tp=2, projections=projections), "down", "attention output")
    assert found == {name: (1, n, 256) for name, n in expected.items()}


def test_what_is_assumed_is_said_unless_the_plan_is_refused(caplog):
    config = MOE | {"hidden_act": "situ", "routed_expert_hidden_size": 64}
    with pytest.raises(InputError):
        plan(config, PlanOptions(ep=3))
    assert not caplog.messages
    plan(config)
    (said,) = caplog.messages
    for words in ("keys alone", "has a gate", "experts of 64 x 96", "has no name for"):
        assert words in said
