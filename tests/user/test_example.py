"""The example of docs/user-kernels.md, through the command, a daemon and `torch.compile`."""

import dataclasses
import importlib
import json
import re
import runpy
from pathlib import Path

import pytest
import torch

import gemmtune
from gemmtune.cli import main
from gemmtune.core.problem import Problem
from gemmtune.core.wire import LookupRequest, Query, to_data
from gemmtune.kernels.registry import target_for
from gemmtune.runtime import client, reporting, winners
from gemmtune.runtime.devices import device_spec
from gemmtune.search import limits
from service.daemons import Daemon, until
from support import user_kernels as kernels
from support.mock_daemon import eventually

PAGE = (Path(__file__).parents[2] / "docs" / "user-kernels.md").read_text()
FILES = dict(re.findall(r"```\w+\n# (scaling\.\w+)\n(.*?)```", PAGE, re.DOTALL))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("example")
    for name, text in FILES.items():
        (folder / name).write_text(text)
    return folder


@pytest.fixture
def example(folder, monkeypatch):
    monkeypatch.chdir(folder)
    return runpy.run_path("scaling.py", run_name="__main__")


@pytest.fixture
def command(capsys, example):
    def run(*arguments):
        with pytest.raises(SystemExit) as ended:
            main(list(arguments))
        return ended.value.code, *capsys.readouterr()

    return run


def ran(example):
    kernel = example.get("scale_rows") or example["scale_bare"]
    return kernel.definition.candidate_of(kernel.best_config).config


def test_a_problem_file_has_10500_rows_in_every_tensor_and_the_jobs_site(
    command, example, site_run, device
):
    _, out, _ = command("plan", "scaling.yaml", "--kernels", "scaling.py", "--json")
    (problem,) = json.loads(out)
    assert problem["shapes"] == {"x": [10_500, 256], "out": [10_500, 256]}
    site, _ = site_run(example["scale"], torch.ones(9, 256, device=device), 0.5)
    assert problem["key"] == Problem.at(site, 10_500).key


def test_tuned_ahead_of_time_the_job_runs_the_winner(
    command, example, device, tmp_path, monkeypatch
):
    # Of 12 rounds a challenger may lose one, and on a busy CPU it sometimes waits through two.
    patient = dataclasses.replace(limits._CPU, least_rounds=32, most_rounds=32)
    monkeypatch.setattr(limits, "_CPU", patient)
    rows = 10_500 if device == "cuda" else 1024  # enough for the gain to show on a busy CPU
    (file := tmp_path / "unchecked.yaml").write_text(FILES["scaling.yaml"].partition("hints")[0])
    options = [str(file), "--kernels", "scaling.py", "--tokens", str(rows), "--device", device]
    code, out, _ = command("tune", *options, "--json")
    (result,) = json.loads(out)["results"]
    assert (code, result["error"]) == (0, None)
    x = torch.randn(rows - 1, 256, device=device)
    torch.testing.assert_close(example["scale"](x, 3.0), 3 * x)
    assert ran(example) == result["winner"]["candidate"]["config"]
    assert device == "cuda" or ran(example)["BLOCK"] > 4096  # the interpreter pays for each block
    assert "Checked: against its reference" in command("explain", *options)[1]


@pytest.mark.interpreter
def test_an_unbacked_size_is_solved_from_its_check_before_the_first_call(
    daemon, example, monkeypatch
):
    monkeypatch.setattr(reporting, "PATIENCE_S", 0)
    monkeypatch.syspath_prepend(Path.cwd())  # Dynamo needs a module that it can import
    scale, graphs = importlib.import_module("scaling").scale, []

    def program(x, rows, like):
        u0 = rows.sum().item()
        out = scale(x.new_empty(u0, 256), 2.0)
        torch._check(u0 == like.shape[0])
        return out

    from gemmtune.compile import backend

    # Inductor has nothing to generate here, and takes a minute to find its C++ compiler's flags.
    monkeypatch.setattr(
        backend, "run_inductor", lambda module, *_: lambda *_: graphs.append(module) or [None]
    )
    torch.compiler.reset()
    like = torch.empty(10_500)
    torch._dynamo.mark_dynamic(like, 0)
    torch.compile(program, backend=backend.backend, fullgraph=True)(
        like, torch.tensor([10_000, 500]), like
    )

    def reported():
        queued = [(q.site, q.rows) for r in daemon.requests if r.queue for q in r.queries]
        return queued + [(seen.site, seen.solved.rows) for seen in daemon.observations]

    eventually(reported)
    ((site, rows),) = set(reported())
    assert [tensor.layout(rows)[0] for tensor in site.call.tensors] == [[10_500, 256]] * 2
    assert len(graphs) == 1


@pytest.mark.interpreter
def test_a_daemon_tunes_a_jobs_miss_from_the_modules_that_it_was_given(
    command, site_run, monkeypatch, tmp_path
):
    monkeypatch.setattr(client, "NETWORK_WAIT_S", 30)
    monkeypatch.delenv("GEMMTUNE_KERNELS")
    unchecked = re.sub(r" *reference=.*\n", "", FILES["scaling.py"]).replace("_rows", "_bare")
    (other := tmp_path / "edited.py").write_text(unchecked.replace("* factor", "/ factor"))
    (file := tmp_path / "unchecked.py").write_text(unchecked)
    job, x = runpy.run_path(str(file)), torch.randn(100, 256)
    edited, _ = site_run(runpy.run_path(str(other))["scale"], x, 2.0)
    foreign, _ = site_run(kernels.scale, x)
    with Daemon("--kernels", str(file)).listening() as daemon:
        monkeypatch.setenv("GEMMTUNE_URL", url := str(daemon.http.base_url))
        gemmtune.refresh()
        job["scale"](x, 2.0)
        assert ran(job)["BLOCK"] == 4096
        (won,) = until(lambda: daemon.get("/v1/status")["winners"])
        assert gemmtune.refresh()
        torch.testing.assert_close(job["scale"](x, 2.0), 2 * x)
        assert ran(job) == won["winner"]["candidate"]["config"]

        status = command("status", "--url", url)[1]
        assert "Users' kernels: scale_bare@" in status
        assert "float32 128x256" in status
        assert "checked only against one another" in command("explain", won["key"])[1]
        assert "scale_bare@" in daemon.http.get("/").text
        metrics = daemon.http.get("/metrics").text
        assert 'gemmtune_winners{family="user"} 1.0' in metrics
        assert 'gemmtune_trials_total{family="user",outcome="ok"}' in metrics

        queries = (Query(edited, 100), Query(foreign, 100))
        body = to_data(LookupRequest(target_for(device_spec(x.device)), queries))
        stale, unknown = daemon.http.post("/v1/lookup", json=body).json()["answers"]
        assert (stale["winners"], stale["job"], unknown["job"]) == ([], None, None)
        assert "not queued: the source of scale_bare is" in stale["reason"]
        assert "not queued: no kernel scale_kernel is loaded" in unknown["reason"]
        body = {"kernel": "support.user_kernels.scale_kernel", "args": {}, "grid": [1]}
        assert daemon.http.post("/v1/jobs", json=body).status_code == 422

        assert command("snapshot", "create", "pinned")[0] == 0
        assert command("snapshot", "export", "pinned")[0] == 0
    monkeypatch.delenv("GEMMTUNE_URL")
    monkeypatch.setenv("GEMMTUNE_SNAPSHOT", "pinned")
    winners.clear()
    job["scale"](x, 2.0)
    assert ran(job) == won["winner"]["candidate"]["config"]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("scale_rows", "scale_row", "no kernel 'scale_row' is loaded: did you mean scale_rows?"),
        ("  factor: 2.0\n", "", "args lacks factor"),
        ("factor:", "BLOCK:", "args cannot set 'BLOCK'"),
        ("x: float32", "x: float33", "torch has no dtype float33"),
        ("n, BLOCK", "n, TILE", "uses 'TILE', which has no value"),
        ("ceildiv(n, BLOCK)", "open(n)", "is not a formula"),
        ("[u0 == s0]", "[u0 == s0, u0 < 9]", "clash"),
        ("grid:", "grids:", "the key 'grids' is unknown: did you mean grid?"),
    ],
)
def test_a_wrong_problem_file_is_refused(command, tmp_path, old, new, cause):
    (file := tmp_path / "wrong.yaml").write_text(FILES["scaling.yaml"].replace(old, new))
    code, _, err = command("tune", str(file), "--kernels", "scaling.py")
    assert (code, err.count("\n")) == (2, 1)
    assert cause in err


def test_a_module_that_does_not_import_is_refused(command):
    code, _, err = command("tune", "scaling.yaml", "--kernels", "absent.py")
    assert code == 2
    assert re.search(r"cannot import the kernels in \S+absent.py \(FileNotFoundError", err)


def test_nor_does_a_daemon_start_with_it(tmp_path):
    (file := tmp_path / "broken.py").write_text("raise RuntimeError('no licence')")
    with Daemon("--kernels", str(file), log=tmp_path / "log") as daemon:
        assert daemon.process.wait(240) == 2
    assert "broken.py (RuntimeError: no licence)" in (tmp_path / "log").read_text()


@pytest.mark.interpreter
def test_a_record_of_a_run_is_a_source(command, example, monkeypatch, tmp_path):
    monkeypatch.setenv("GEMMTUNE_RECORD", record := str(tmp_path / "sites.json"))
    for rows in (20, 30):
        example["scale"](torch.ones(rows, 256), 2.0)
    winners._table.reporter.finish()
    problems = json.loads(command("plan", record, "--json")[1])
    assert [problem["shapes"]["out"] for problem in problems] == [[20, 256], [30, 256]]
