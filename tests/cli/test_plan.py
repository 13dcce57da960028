import json
import subprocess
import sys

import pytest

from gemmtune.cli import main

PROBLEM = {
    "op": "grouped_mm",
    "dtype": "bfloat16",
    "groups": 64,
    "m": "u0 + u1",
    "n": 2816,
    "k": 2048,
    "hints": {"s0": 4096},
    "constraints": ["u0 + u1 == 6 * s0", "u0 % 16 == 0"],
}


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "problem.json").write_text(json.dumps(PROBLEM))

    def run(*arguments):
        with pytest.raises(SystemExit) as exit_:
            main(arguments)
        return exit_.value.code, *capsys.readouterr()

    return run


def shapes(out):
    return [
        tuple(entry[key] for key in ("op", "m", "n", "k", "groups")) for entry in json.loads(out)
    ]


def test_plan_lists_a_models_problems(run):
    code, out, err = run("plan", "qwen3-30b", "--tokens", "16, 4096", "--tp=2", "--ep=8", "--json")
    assert (code, err) == (0, "")
    assert shapes(out) == [
        ("grouped_mm", 128, 768, 2048, 16),
        ("grouped_mm", 128, 2048, 384, 16),
        ("grouped_mm", 128, 768, 2048, 16),
        ("grouped_mm", 32768, 768, 2048, 16),
        ("grouped_mm", 32768, 2048, 384, 16),
        ("grouped_mm", 32768, 768, 2048, 16),
    ]


def test_plan_prints_a_table(run):
    _, out, _ = run("plan", "problem.json", "--dtype", "FP16")
    assert out.splitlines()[2].split()[1:7] == [
        "grouped_mm",
        "float16",
        "24576",
        "2816",
        "2048",
        "64",
    ]


def test_plan_takes_a_recorded_load(run, tmp_path):
    (tmp_path / "load.csv").write_text("Tokens per expert\n4;0;1;1;1;1;0;0\n")
    _, out, _ = run("plan", "mixtral", "--tokens", "400", "--load", "load.csv", "--json")
    assert json.loads(out)[0]["load"] == [[400, 0, 100, 100, 100, 100, 0, 0]]


def test_a_plan_is_a_problem_file(run, tmp_path):
    (tmp_path / "config.json").write_text(
        '{"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4,'
        '"num_local_experts": 8, "num_experts_per_tok": 2}'
    )
    _, out, _ = run("plan", ".", "--backward", "--json")
    (tmp_path / "plan.json").write_text(out)
    assert {entry["form"] for entry in json.loads(out)} == {"ragged_m", "ragged_k", "dense"}
    assert run("plan", "plan.json", "--json") == (0, out, "")


def test_sizes_gives_the_values_and_their_sources(run):
    solved = json.loads(run("sizes", "problem.json", "--json")[1])
    assert (solved["m"], solved["n"], solved["k"]) == (24576, 2816, 2048)
    assert solved["symbols"] == {"s0": 4096, "u0": 12288, "u1": 12288}
    assert run("sizes", "problem.json")[1].splitlines()[2].split()[:3] == [
        "m",
        "24576",
        "constraints:",
    ]


def test_sizes_of_several_problems_is_a_list(run, tmp_path):
    (tmp_path / "two.yaml").write_text("n: 8\nk: 8\nproblems: [{m: 3}, {m: 2 * 5}]")
    assert [entry["m"] for entry in json.loads(run("sizes", "two.yaml", "--json")[1])] == [3, 10]


def test_the_solvers_own_printing_stays_out_of_the_json(tmp_path):
    # HiGHS prints a line when it reaches its node limit, as it does here.
    problem = {"m": "u0", "n": 8, "k": 8, "constraints": ["u0 % 997 == 5", "u0 % 991 == 7"]}
    (tmp_path / "p.json").write_text(json.dumps(problem))
    command = [sys.executable, "-m", "gemmtune", "sizes", tmp_path / "p.json", "--json"]
    result = subprocess.run(command, capture_output=True, check=True, timeout=120)
    assert json.loads(result.stdout)["m"] == 659022


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["plan", "qwen9"], "unknown model"),
        (["plan", ""], "unknown model"),
        (["plan", "x" * 5000], "unknown model"),
        (["plan", "missing.json"], "missing.json: No such file"),
        (["plan", "."], "config.json: No such file"),
        (["plan", "mixtral", "--tokens", "16,many"], "tokens is 'many'"),
        (["plan", "mixtral", "--tokens", "16,4,096"], "'4,096', which would be read as two"),
        (["plan", "mixtral", "--tokens", "0"], "tokens is '0'"),
        (["plan", "mixtral", "--tokens", ""], "tokens is ''"),
        (["plan", "mixtral", "--tp", "0"], "tp is 0"),
        (["plan", "mixtral", "--ep", "3"], "--ep 3 does not divide"),
        (["plan", "mixtral", "--dtype", "fp8"], "dtype is 'fp8'"),
        (["plan", "mixtral", "--load", "."], "Is a directory"),
        (["sizes", "mixtral"], "give a problem file"),
    ],
)
def test_bad_input_exits_2_with_one_line(run, arguments, cause):
    code, out, err = run(*arguments, "--json")
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert cause in err
