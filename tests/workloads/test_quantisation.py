import json

import pytest

from gemmtune.cli.plan import problem_entry
from gemmtune.core.errors import InputError
from gemmtune.daemon.cpu_problems import shrink
from gemmtune.workloads.sources import PlanOptions, plan

MOE = {
    "hidden_size": 512,
    "num_attention_heads": 4,
    "num_hidden_layers": 4,
    "hidden_act": "silu",
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 768,
    "shared_expert_intermediate_size": 1024,
}
BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
FP8 = {"type": "float", "num_bits": 8}


def compressed(weights, dynamic=True, targets=("Linear",), ignore=()):
    group = {"weights": FP8 | weights, "input_activations": FP8 | {"dynamic": dynamic}}
    groups = {"group_0": group | {"targets": list(targets)}}
    return {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": list(ignore)}


def tasks_of(stated, **options):
    return plan(MOE | {"quantization_config": stated}, PlanOptions((16,), **options))


def scalings(stated, **options):
    """Both operands' scalings, by the GEMM's name."""
    return {
        task.label.removeprefix("model ").removesuffix(", 16 tokens").removesuffix(" forward"): (
            " ".join(it.describe() if it else "-" for it in (site.a_scaling, site.b_scaling))
        )
        for task in tasks_of(stated, **options)
        for site in [task.problem.site]
    }


@pytest.mark.parametrize(
    ("stated", "dense", "routed"),
    [
        (BLOCKS, "1x128 128x128", "1x128 128x128"),
        (BLOCKS | {"scale_fmt": "ue8m0"}, "1x128 128x128/e8m0", "1x128 128x128/e8m0"),
        ({"quant_method": "FP8"}, "1x* *x*", "1x128 *x*"),
        (compressed({"strategy": "channel"}), "1x* 1x*", "1x128 1x*"),
        (
            compressed({"strategy": "block", "block_structure": [128, 128]}),
            *["1x128 128x128"] * 2,
        ),
    ],
)
def test_each_format_scales_every_weight(stated, dense, routed):
    assert scalings(stated) == {
        **dict.fromkeys(("shared gate_up", "shared down", "qkv", "attention output"), dense),
        **dict.fromkeys(("moe gate_up", "moe down"), routed),
    }


@pytest.mark.parametrize(("tp", "block"), [(2, 128), (4, 64), (8, 32)])
def test_blocks_shrink_until_a_shard_cuts_none(tp, block):
    config = {**MOE, "num_attention_heads": 0, "quantization_config": BLOCKS}
    sites = [task.problem.site for task in plan(config, PlanOptions((16,), tp=tp))]
    routed = {(it.b_scaling.describe(), it.a_scaling.depth) for it in sites if it.ragged}
    assert routed == {(f"{block}x{block}", block)}


@pytest.mark.parametrize(
    ("stated", "plain"),
    [
        (BLOCKS | {"modules_to_not_convert": ["lm_head", "model.layers.2.mlp.gate"]}, []),
        (BLOCKS | {"modules_to_not_convert": ["o_proj"]}, ["attention output"]),
        (BLOCKS | {"ignored_layers": ["model.layers.*.self_attn"]}, ["qkv", "attention output"]),
        (BLOCKS | {"ignored_layers": ["model.layers.2.self_attn.q_proj"]}, ["q"]),
        (
            compressed({"strategy": "channel"}, ignore=["re:.*shared_experts.*", "re:.*mlp.gate$"]),
            ["shared gate_up", "shared down"],
        ),
        (
            compressed({"strategy": "channel"}, targets=[r"re:.*\.experts\.\d+\.(down|up)_proj"]),
            ["shared gate_up", "shared down", "qkv", "attention output"],
        ),
        (BLOCKS | {"modules_to_not_convert": ["mlp.experts"]}, ["gate_up", "down", "moe gate_up"]),
    ],
)
def test_modules_that_are_left_unquantised(stated, plain):
    assert [name for name, scaling in scalings(stated).items() if scaling == "- -"] == plain


@pytest.mark.parametrize(
    ("stated", "cause"),
    [
        ({"quant_method": "modelopt"}, "the quant_method 'modelopt'"),
        (BLOCKS | {"activation_scheme": "static"}, "the activation_scheme 'static'"),
        (BLOCKS | {"expert_dtype": "fp4"}, "the expert_dtype 'fp4'"),
        (BLOCKS | {"weight_block_size": [96, 96]}, "blocks of 96 x 96"),
        (compressed({"num_bits": 4, "type": "int"}), "4-bit weights"),
        (compressed({"strategy": "tensor"}, dynamic=False), "FP8 weights without dynamic"),
    ],
)
def test_another_format_is_planned_dequantised_with_a_warning(stated, cause, caplog):
    assert tasks_of(stated) == tasks_of(None)
    assert f"does not take {cause}" in caplog.text


def test_a_dtype_plans_plain_weights_and_fp8_ones_have_no_gradient(caplog):
    assert tasks_of(BLOCKS, dtype="bf16", backward=True) == tasks_of(None, backward=True)
    found = scalings(BLOCKS, backward=True)
    assert found["qkv dgrad"] == found["moe down dgrad"] == "- 128x128"
    assert not [name for name in found if "wgrad" in name]
    assert caplog.text.count("quantised weights get no gradient") == 1


@pytest.mark.parametrize("stated", [BLOCKS, {"quant_method": "fp8"}, None])
def test_a_plan_is_a_problem_file(stated):
    config = MOE | {"quantization_config": stated, "moe_intermediate_size": 204}
    tasks = plan(config, PlanOptions((16,), backward=True))
    assert plan(json.loads(json.dumps([problem_entry(task) for task in tasks]))) == tasks


def test_a_cpu_shrinks_the_blocks_with_the_sizes():
    site = shrink(tasks_of(BLOCKS)[-1]).problem.site
    assert (site.a_scaling.describe(), site.b_scaling.describe()) == ("1x*", "*x*")


PROBLEM = {"m": 16, "n": 256, "k": 512}


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"a_scaling": "1x128", "b_scaling": [128, 128.0]}, "float8_e4m3fn 1x128 128x128"),
        (
            {"a_scaling": "Per-token", "b_scaling": "channel", "dtype": "fp8"},
            "float8_e4m3fn 1x* 1x*",
        ),
        ({"b_scaling": "1 X 32/E8M0", "dtype": "fp16"}, "float16 1x32/e8m0"),
        ({"b_scaling": "MXFP4", "k": 32}, "bfloat16 1x32/mxfp4"),
        ({"b_scaling": "32x1/mxfp4", "b_major": "n"}, "bfloat16 32x1/mxfp4"),
        ({"a_scaling": "tensor", "b_scaling": "256x512"}, "float8_e4m3fn 1x* *x*"),
    ],
)
def test_a_problem_states_its_scalings(keys, expected):
    site = plan(PROBLEM | keys)[0].problem.site
    stated = [it.describe() for it in (site.a_scaling, site.b_scaling) if it]
    assert " ".join([site.dtype, *stated]) == expected


@pytest.mark.parametrize(
    ("document", "options", "cause"),
    [
        (PROBLEM | {"dtype": "fp8"}, {}, "give both a_scaling and b_scaling"),
        (PROBLEM | {"b_scaling": 128}, {}, "b_scaling is 128: give a block"),
        (PROBLEM | {"b_scaling": "96x128"}, {}, "b_scaling.*block is 96"),
        (PROBLEM | {"b_scaling": "1x16/mxfp4"}, {}, "b_scaling.*for each 32"),
        (PROBLEM | {"b_scaling": "nvfp4"}, {}, "b_scaling is 'nvfp4'"),
        (PROBLEM | {"b_scaling": "mxfp4", "k": 48}, {}, "k is 48, but MXFP4"),
        (PROBLEM | {"a_scaling": "mxfp4"}, {}, "only b can be MXFP4"),
        (MOE | {"quantization_config": "fp8"}, {}, "quantization_config is 'fp8'"),
        (MOE | {"quantization_config": BLOCKS | {"weight_block_size": 128}}, {}, "give two sizes"),
        (MOE | {"quantization_config": BLOCKS | {"ignored_layers": "x"}}, {}, "list of modules"),
        (MOE | {"quantization_config": BLOCKS | {"ignored_layers": ["(.*)*x"]}}, {}, "intricate"),
        (MOE | {"quantization_config": BLOCKS}, {"tp": 16}, "width of 48, which no block"),
    ],
)
def test_bad_input_names_the_cause(document, options, cause):
    with pytest.raises(InputError, match=cause):
        plan(document, PlanOptions(**options))
