"""`plan --engine` lists the sites that the plugins' function runs on the engines' tensors."""

import json

import pytest
import torch

from gemmtune.cli.plan import read_for_engine
from gemmtune.core.buckets import bucket_of
from gemmtune.core.errors import InputError
from gemmtune.integrations.serving.activation import Activation
from gemmtune.integrations.serving.layer import Experts, run_experts
from gemmtune.integrations.serving.planning import served_tasks
from gemmtune.runtime import winners
from gemmtune.runtime.moe import few_tokens
from gemmtune.workloads.engines import CAPTURE_SIZES
from gemmtune.workloads.options import PlanOptions
from gemmtune.workloads.sources import plan
from support.served_plan import assert_plan_is_what_ran, config_of

HIDDEN, WIDTH, EXPERTS, TOP_K = 256, 512, 8, 2
GLM = {"architectures": ["Glm4MoeForCausalLM"], "shared": 1}
QWEN = {"architectures": ["Qwen3NextForCausalLM"], "shared": 1}
GPT_OSS = Activation(interleaved=True, alpha=1.702, beta=1.0, limit=7.0)


def config(fp8=None, **others):
    return config_of(HIDDEN, WIDTH, EXPERTS, TOP_K, fp8, **others)


def held(experts, width, scales=None, biased=False, **others):
    """A rank's layer. `scales` gives the shape of an expert's scales from that of its weights."""
    shapes = (2 * width, HIDDEN), (HIDDEN, width)
    dtype = torch.float8_e4m3fn if scales else torch.bfloat16
    layer = Experts(*(torch.empty(experts, *shape, dtype=dtype) for shape in shapes), **others)
    if scales:
        first, second = (torch.ones(experts, *scales(*shape)) for shape in shapes)
        layer = layer._replace(gate_up_scale=first, down_scale=second)
    if biased:
        first, second = (torch.ones(experts, n) for n, _ in shapes)
        layer = layer._replace(gate_up_bias=first, down_bias=second)
    return layer


def blocks(size):
    return {"scales": lambda n, k: (n // size, k // size), "block": (size, size)}


# The engine, the config, --tp and --ep, and the choices and the layer that a rank then has.
SERVERS = {
    "one rank": ("vllm", config(), 1, 1, 2, held(8, 512)),
    "vLLM's tp": ("vllm", config("block"), 2, 1, 2, held(8, 256, **blocks(128))),
    "refined blocks": ("vllm", config("block"), 8, 1, 2, held(8, 64, **blocks(64))),
    "vLLM's ep": ("vllm", config(), 4, 4, 2, held(2, 512)),
    "up first": ("vllm", config("block"), 2, 4, 2, held(2, 512, **blocks(128), up_first=True)),
    "SGLang's ep": ("sglang", config("block"), 4, 2, 2, held(4, 256, **blocks(128))),
    "channels": ("sglang", config("channel"), 2, 1, 2, held(8, 256, lambda n, k: (n, 1))),
    "tensors": ("vllm", config("tensor"), 2, 2, 2, held(4, 512, lambda n, k: ())),
    "fused": ("sglang", config(**GLM), 2, 1, 3, held(9, 256)),
    "not fused with ep": ("sglang", config(**GLM), 2, 2, 2, held(4, 512)),
    "fused with ep": ("sglang", config(**QWEN), 2, 2, 3, held(5, 512)),
    "not fused by vLLM": ("vllm", config(**GLM), 2, 1, 2, held(8, 256)),
    "a limit": (
        *("sglang", config(swiglu_limit=10), 1, 1, 2),
        held(8, 512, activation=Activation(limit=10.0)),
    ),
    "gpt-oss": (
        *("vllm", config(model_type="gpt_oss", swiglu_limit=7.0), 2, 1, 2),
        held(8, 256, biased=True, activation=GPT_OSS),
    ),
}


@pytest.mark.parametrize("name", SERVERS)
def test_the_plan_has_exactly_the_sites_that_run(name):
    engine, document, tp, ep, choices, layer = SERVERS[name]
    winners.clear()
    ids = torch.full((8, choices), -1, dtype=torch.int32)
    run_experts(layer._replace(ep_size=ep), torch.ones(8, HIDDEN).bfloat16(), ids, ids.float())
    assert_plan_is_what_ran(engine, document, tp, ep)


@pytest.mark.parametrize("engine", CAPTURE_SIZES)
def test_the_command_covers_the_capture_sizes_with_a_ranks_share_of_the_rows(engine, tmp_path):
    (path := tmp_path / "config.json").write_text(json.dumps(document := config("block", **QWEN)))
    options, shared = PlanOptions(tp=4, ep=4), int(engine == "sglang")
    tasks = plan(*read_for_engine(str(path), options, engine.upper(), None))
    assert tasks == served_tasks(document, options, engine)
    wanted = {
        bucket_of(tokens * (TOP_K + shared)) for tokens in CAPTURE_SIZES[engine] if tokens > 8
    }
    for site in {task.problem.site for task in tasks}:
        assert {task.problem.bucket for task in tasks if task.problem.site == site} >= wanted
    (load,) = tasks[-1].loads
    assert (sum(load.sizes[:2]), load.sizes[2:]) == (8192 * TOP_K // 4, (8192,) * shared)


@pytest.mark.parametrize(
    ("document", "family", "no_cute", "planned"),
    [
        (config(), "", None, [9]),
        (config("block"), "", None, [9]),
        (config_of(HIDDEN, WIDTH, EXPERTS, 5), "", None, [8]),  # whose bucket has 9 tokens too
        (config(), "triton", None, [1, 8, 9]),
        (config(), "", "it is not installed", [1, 8, 9]),
        (config_of(HIDDEN, WIDTH + 8, EXPERTS, TOP_K), "", None, [1, 8, 9]),
        (config_of(HIDDEN, WIDTH, 32, 24), "", None, [1, 8, 9]),
    ],
    ids=["bf16", "fp8", "top 5", "Triton", "no CuTe", "odd width", "top 24"],
)
def test_only_sizes_that_the_gemvs_take_are_left_out(
    document, family, no_cute, planned, monkeypatch
):
    monkeypatch.setenv("GEMMTUNE_KERNEL", family)
    monkeypatch.setattr(few_tokens, "why_no_cute", lambda: no_cute)
    tasks = served_tasks(document, PlanOptions((1, 8, 9)), "vllm")
    top_k = document["num_experts_per_tok"]
    assert [task.problem.bucket for task in tasks[::2]] == [bucket_of(n * top_k) for n in planned]
    if 1 not in planned:
        with pytest.raises(InputError, match="nothing to tune: give --tokens over 8"):
            served_tasks(document, PlanOptions((1, 4)), "vllm")


def test_recorded_loads_are_cut_into_ranks():
    options = PlanOptions((64,), 2, 2, loads=[[6, 2, 0, 0, 6, 2, 0, 0]])
    (load,) = served_tasks(config(), options, "vllm")[0].loads
    assert (load.rows, load.sizes[2:], load.live_rows) == (128, (0, 0), 64)


def test_vllms_ranks_may_differ_by_an_expert():
    tasks = served_tasks(config(), PlanOptions((64,), 3, 3), "vllm")
    assert [task.problem.site.groups for task in tasks] == [3, 3, 2, 2]


@pytest.mark.parametrize(("engine", "is_fused"), [("sglang", False), ("vllm", True)])
def test_the_engines_fusing_can_be_overridden(engine, is_fused):
    site = served_tasks(config(**GLM), PlanOptions((64,)), engine, is_fused)[0].problem.site
    assert (site.groups, site.top_k) == (EXPERTS + is_fused, TOP_K + is_fused)


@pytest.mark.parametrize(
    ("engine", "document", "options", "cause"),
    [
        ("vllm", config(), {"tp": 4, "ep": 2}, "spreads the experts over all of its ranks"),
        ("sglang", config(), {"ep": 2}, "2 does not divide 1"),
        ("sglang", config(), {"tp": 3, "ep": 3}, "does not divide the 8 experts"),
        ("vllm", config(), {"tp": 3}, "does not divide the experts' width"),
        ("sglang", config("block"), {"tp": 8}, "64 wide, which cuts their blocks"),
        ("vllm", config("block"), {"tp": 32}, "16 wide, which cuts their blocks"),
        ("vllm", config(), {"backward": True}, "leave out --backward"),
        ("vllm", {"hidden_size": 64, "intermediate_size": 64}, {}, "has no experts"),
        ("vllm", config(hidden_act="situ"), {}, "does not say which activation"),
        ("vllm", config(swiglu_limit="seven"), {}, "swiglu_limit is 'seven'"),
        ("vllm", config(quantization_config={"quant_method": "mxfp4"}), {}, "its own kernel"),
        ("vllm", [{"m": 1, "n": 1, "k": 1}], {}, "plans a model"),
    ],
)
def test_a_server_that_would_not_run_our_layer_is_refused(engine, document, options, cause):
    with pytest.raises(InputError, match=cause):
        served_tasks(document, PlanOptions(**options), engine)


@pytest.mark.parametrize(
    ("engine", "shared", "cause"),
    [("tgi", None, "--engine"), (None, "fused", "give --engine"), ("vllm", "fused", "no shared")],
)
def test_bad_options_are_refused(engine, shared, cause):
    with pytest.raises(InputError, match=cause):
        read_for_engine("qwen3-30b", PlanOptions(), engine, shared)
