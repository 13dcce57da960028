"""The plugin in processes of its own: under `gemmtune run` on two ranks, in an engine, and off."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support import sampling, sglang_job, sglang_server
from support.checkpoints import EXPERTS, HIDDEN, OFFLINE, Checkpoint

ENTER = """
import sys
from importlib.metadata import entry_points

entry_points(group="sglang.srt.plugins")["gemmtune"].load()()
print(*{"torch", "sglang"} & sys.modules.keys(), end="")
"""


def environment(**settings):
    others = {name: v for name, v in os.environ.items() if not name.startswith("GEMMTUNE_")}
    return others | OFFLINE | settings


def run(program, folder, **settings):
    """Run a module under `gemmtune run`, and return the report."""
    wrapper = [sys.executable, "-m", "gemmtune", "run", "--report", folder / "report.json", "--"]
    done = subprocess.run(
        [*wrapper, sys.executable, "-m", program.__name__, folder],
        cwd=Path(program.__file__).parents[1],
        env=environment(
            GEMMTUNE_CACHE=str(folder),
            GEMMTUNE_DB=f"sqlite:///{folder / 'gemmtune.db'}",
            GEMMTUNE_KERNEL="library",
            SGLANG_CACHE_DIR=str(folder),
            **settings,
        ),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads((folder / "report.json").read_text())


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    run(sglang_job, folder)
    return folder


@pytest.mark.parametrize(("split", "shape"), [("tp", [4, 256, 64]), ("ep", [2, 256, 96])])
def test_two_ranks_add_up_to_gpt_osss_layer(job, split, shape):
    for rank in range(2):
        error, held = json.loads((job / f"{split}-{rank}.json").read_text())["MXFP4"]
        assert error < 1
        assert held == shape  # of bytes, with the width padded to a multiple of 64


@pytest.mark.parametrize("name", sglang_job.OPTIONS)
@pytest.mark.parametrize("form", sglang_job.FORMS)
@pytest.mark.parametrize("split", sglang_job.EP_SIZES)
def test_two_ranks_add_up_to_the_whole_layer(job, split, form, name):
    ep_size = sglang_job.EP_SIZES[split]
    experts, inner = EXPERTS // ep_size, Checkpoint.inner * ep_size // 2
    for rank in range(2):
        error, shape = json.loads((job / f"{split}-{rank}.json").read_text())[f"{form}, {name}"]
        assert shape == [experts + (name == "shared"), HIDDEN, inner]
        assert error < 1


def test_the_report_has_every_call_of_both_ranks_as_ours(job):
    report = json.loads((job / "report.json").read_text())
    layers = len(sglang_job.FORMS) * len(sglang_job.OPTIONS) + 1  # the last is in MXFP4
    cases = len(sglang_job.EP_SIZES) * layers
    assert report["ranks"] == 2
    assert sum(layer["calls"] for layer in report["layers"]) == 2 * cases
    assert {site["reason"] for site in report["sites"]} == {None}


@pytest.mark.skipif(not sampling.FULL, reason="takes a minute: set GEMMTUNE_TEST_FULL=1")
def test_a_whole_engine_gives_transformers_tokens_and_a_record_to_tune_on(tmp_path):
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "moe_intermediate_size": 64, "head_dim": 64, "vocab_size": 256}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = Qwen3MoeConfig(
        num_experts=4, num_experts_per_tok=2, initializer_range=0.1, **sizes, **counts
    )
    model = Qwen3MoeForCausalLM(config).half()
    model.save_pretrained(tmp_path)
    store = {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{tmp_path / 'store'}"}
    report = run(sglang_server, tmp_path, TORCHDYNAMO_DISABLE="1", **store)

    reply = json.loads((tmp_path / "reply.json").read_text())
    found, tokens, _ = zip(*reply["output_token_logprobs"], strict=True)
    logits = model.float()(torch.tensor([[*sglang_server.PROMPT, *tokens[:-1]]])).logits
    expected = logits[0, -sglang_server.NEW_TOKENS :].log_softmax(1).max(1)
    assert list(tokens) == expected.indices.tolist()
    assert found == pytest.approx(expected.values.tolist(), abs=0.02)
    assert [(it["module"], it["calls"]) for it in report["layers"]] == [
        ("model.layers.*.mlp.experts", 2 * sglang_server.NEW_TOKENS)
    ]
    plan = [sys.executable, "-m", "gemmtune", "plan", tmp_path / "last-run.json"]
    subprocess.run(plan, env=environment(), capture_output=True, check=True)


@pytest.mark.parametrize("settings", [{}, {"GEMMTUNE_SERVING": "1", "GEMMTUNE_DISABLE": "1"}])
def test_the_entry_point_does_nothing_unless_it_is_switched_on(settings):
    command = [sys.executable, "-c", ENTER]
    done = subprocess.run(command, env=environment(**settings), capture_output=True, check=True)
    assert (done.stdout, done.stderr) == (b"", b"")
