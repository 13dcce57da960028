import json
import os

import pytest
import torch

from gemmtune.core.wire import to_data
from gemmtune.validate.moe.shapes import default_model
from gemmtune.validate.ranks import launch
from gemmtune.workloads.fields import listed
from validate.winners import promote_winners


def statuses(report):
    return {check["name"]: check["status"] for check in report["checks"]}


def test_cp(gemmtune):
    ran = gemmtune("validate", "cp", "--docs", "[4, 12]", "--device", "cpu", "--json")
    report = ran.json()
    assert (ran.code, report["ok"], report["work_per_rank"]) == (0, True, [44, 44])
    assert (report["transport"], report["backend"]) == ("gloo-cpu", "aot_eager")
    assert statuses(report)["gradients"] == "passed"
    assert statuses(report)["flex backward"] == "skipped"
    work = {layout["balancer"]: layout["work_per_rank"] for layout in report["layouts"]}
    assert (work["none"], work["head-tail"], work["round-robin"]) == ([20, 68], [52, 36], [])
    assert bool(report["warnings"]) == (work["torch-per-document"] == [26, 62])
    assert report["recommended"] == "per-document"


@pytest.mark.parametrize(
    "text", ["4,120", "4; 120;", "\ufeff4\r\n120\r\n", '["4", "120",]', "4\t120", "4\uff0c120"]
)
def test_lengths_read_the_same_however_they_are_pasted(text):
    assert listed(text, "--docs") == ["4", "120"]


def test_a_failed_check_exits_1_and_says_why(gemmtune):
    arguments = ("--docs", "1000,8000", "--world", 3, "--balancer", "none", "--device", "cpu")
    ran = gemmtune("validate", "cp", *arguments)
    assert ran.code == 1
    assert "rank 2 does 1.80x the mean" in ran.out
    assert "FAILED: 2 passed, 1 failed, 2 skipped" in ran.out


def test_moe(gemmtune):
    site = promote_winners(os.environ["GEMMTUNE_DB"], default_model(2, on_gpu=False), 2)
    ran = gemmtune("validate", "moe", "--device", "cpu", "--timeout", 580, "--json")
    report = ran.json()
    assert set(statuses(report).values()) == {"passed"}, report["checks"]
    assert (ran.code, report["ok"], report["transport"]) == (0, True, "gloo-cpu")
    assert [128, 0] in report["rows_per_rank"]
    assert len({tuple(rows) for rows in report["rows_per_rank"]}) > 2
    for use in report["kernels"]:
        assert use["winner"] == (use["problem"]["site"] == to_data(site))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("cp", "--docs", ""), "no documents"),
        (("cp", "--docs", "4,,12"), "document 2 is ''"),
        (("cp", "--docs", "1,024\n2,048"), "'1,024', which would be read as two"),
        (("cp", "--docs", "4,0"), "document 2 is '0'"),
        (("cp", "--docs", "-4,12"), "document 1 is '-4'"),
        (("cp", "--docs", "4,twelve"), "document 2 is 'twelve'"),
        (("cp", "--docs", "4,11"), "15 tokens cannot be split evenly over 2 ranks"),
        (("cp", "--docs", "200000,200000"), "at most 262144"),
        (("cp", "--docs", "5,11", "--balancer", "torch-per-document"), "divisible by 4, not 5"),
        (("cp", "--balancer", "headtail"), "did you mean head"),
        (("cp", "--world", "0"), "world is 0"),
        (("cp", "--world", "1000"), "from 1 to 64"),
        (("cp", "--device", "tpu"), "device is 'tpu'"),
        (("cp", "--device", f"cuda:{torch.cuda.device_count()}"), "torch sees"),
        (("cp", "--timeout", "nan"), "timeout is nan"),
        (("moe", "dsv2-lite", "--world", "3"), "64 experts do not divide over 3 ranks"),
        (("moe", "--tokens", "-1"), "tokens is -1"),
        (("moe", "--steps", "0"), "steps is 0"),
        (("moe", "--backend", "tvm"), "backend is 'tvm'"),
        (("moe", "--local-map", "never"), "local_map is 'never'"),
        (("moe", "no-such-model"), "unknown model"),
        (("moe", "dense.json"), "no forward grouped_mm"),
    ],
)
def test_bad_input_exits_2_before_any_rank_starts(
    gemmtune, monkeypatch, tmp_path, arguments, cause
):
    monkeypatch.setattr(launch, "_start", lambda *_: pytest.fail("a rank was started"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "dense.json").write_text(json.dumps({"op": "mm", "m": 8, "n": 8, "k": 8}))
    ran = gemmtune("validate", *arguments, "--json")
    assert (ran.code, ran.out, ran.err.count("\n")) == (2, "", 1)
    assert cause in ran.err


@pytest.mark.gpu
@pytest.mark.parametrize("world", [2, 4])
@pytest.mark.parametrize("workload", ["moe", "cp"])
def test_the_defaults_on_a_gpu(gemmtune, workload, world):
    report = gemmtune("validate", workload, "--world", world, "--timeout", 580, "--json").json()
    found = statuses(report)
    found.pop("winners", None)
    assert set(found.values()) == {"passed"}, str(report["checks"])  # which pytest would shorten
    assert report["transport"] != "gloo-cpu"
