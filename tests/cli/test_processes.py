"""`serve`, `tune` and `demo` as processes, with the real tuner."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from unittest import mock

import httpx
import pytest

from gemmtune.bench import processes
from gemmtune.cli import demo, progress
from gemmtune.core.wire import from_data
from gemmtune.db import jobs
from gemmtune.db.store import Store
from service.daemons import descendants, parents, until


def first_job():
    with Store(os.environ["GEMMTUNE_DB"]) as store:
        return jobs.job_detail(store.database, 1) if jobs.recent_jobs(store.database, 1) else None


def has_trials():
    return (job := first_job()) and any(result.trials for result in job.results)


@pytest.fixture
def start(tmp_path):
    """Starts `gemmtune` outside the checkout, as the leader of its own process group."""
    started = []

    def run(*arguments, **environment):
        process = subprocess.Popen(
            [sys.executable, "-m", "gemmtune", *arguments],
            cwd=tmp_path,
            env=os.environ | {"TMPDIR": str(tmp_path)} | environment,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        started.append(process)
        return process

    yield run
    for process in started:
        process.kill()
        process.wait()
        process.stdout.close()


@pytest.mark.system
def test_a_job_outlives_sigterm_and_sigkill(start, gemmtune):
    def serve():
        daemon = start("serve", "--port", "0", "--device", "cpu", "--json")
        return daemon, json.loads(daemon.stdout.readline())["url"]

    daemon, url = serve()
    body = {"source": "qwen3-30b", "tokens": 16, "budget": 3600}
    assert httpx.post(f"{url}/v1/jobs", json=body, timeout=240, trust_env=False).status_code == 202
    until(has_trials)
    family = descendants(daemon.pid)
    os.killpg(daemon.pid, signal.SIGTERM)  # as a service manager does: the workers' parent too
    assert daemon.wait(240) == 0
    stopped = first_job()
    assert [result.state for result in stopped.results] == ["queued"] * 3

    daemon, url = serve()
    until(lambda: first_job().results[0].trials > stopped.results[0].trials)
    family += descendants(daemon.pid)
    daemon.kill()
    assert family
    until(lambda: parents().keys().isdisjoint(family))

    with Store(os.environ["GEMMTUNE_DB"]) as store, store.database.write() as connection:
        connection.exec_driver_sql("UPDATE jobs SET budget_s = 1")  # so that it ends soon
    daemon, url = serve()
    ran = gemmtune("tune", "qwen3-30b", "--tokens", "16", "--budget", "0.2", "--url", url)
    assert (ran.code, ran.out.count("library.aten")) == (0, 3)
    assert "No GPU" in ran.out
    until(lambda: first_job().state == "done")
    assert "tuning on cpu" in gemmtune("status", "--url", url).out
    assert gemmtune("explain", "qwen3-30b", "--tokens", "16", "--url", url).out.count("Why:") == 3


def test_an_interrupted_tune_keeps_its_trials_and_leaves_nothing_queued(start):
    tune = start("tune", "qwen3-30b", "--tokens", "16", "--budget", "3600", "--device", "cpu")
    until(has_trials)
    tune.terminate()
    assert tune.wait(240) == 130
    job = first_job()
    assert [result.state for result in job.results] == ["cancelled"] * 3
    assert job.results[0].trials > 0


def test_serve_ends_if_its_device_is_missing(start, capfd):
    assert start("serve", "--port", "0", "--device", "cuda:99").wait(240) == 2
    assert "CUDA GPUs" in capfd.readouterr().err.splitlines()[-1]


def check_demo(demo, tmp_path):
    report = json.loads(demo.communicate(timeout=500)[0])
    assert (demo.returncode, report["ok"]) == (0, True)
    kernels = [result["winner"]["candidate"]["kernel"] for result in report["job"]["results"]]
    assert [(s["kernel"], s["tuned"]) for s in report["served"]] == [(k, True) for k in kernels]
    metrics = dict(line.rsplit(" ", 1) for line in report["metrics"])
    assert float(metrics['gemmtune_lookups_total{result="hit"}']) > 0
    assert float(metrics["gemmtune_queue_depth"]) == 0
    assert not [*tmp_path.glob("gemmtune-demo-*"), *tmp_path.glob("*.db")]
    return report


def as_text(report, gemmtune, monkeypatch):
    """What the demo prints without `--json`, if its other processes answer as they did."""
    client = mock.MagicMock()
    client.__enter__.return_value.metrics.return_value = "\n".join(report["metrics"])
    monkeypatch.setattr("gemmtune.daemon.client.Client", lambda url: client)
    monkeypatch.setattr(processes, "daemon", lambda *_: contextlib.nullcontext("url"))
    monkeypatch.setattr(progress, "follow", lambda *_: from_data(jobs.JobDetail, report["job"]))
    monkeypatch.setattr(demo, "_run_served", lambda *_: (report["served"], True))
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    return gemmtune("demo")


def test_the_demo_runs_the_whole_loop_with_no_gpu(start, tmp_path, gemmtune, monkeypatch):
    ran = start("demo", "--budget", "1", "--json", CUDA_VISIBLE_DEVICES="", GEMMTUNE_DISABLE="1")
    job = (report := check_demo(ran, tmp_path))["job"]
    assert (job["total"], job["gpu"], job["shrunk"]) == (4, False, True)
    text = as_text(report, gemmtune, monkeypatch)
    assert (text.code, text.out.count(" tuned")) == (0, 4), text.out
    assert not re.search(r"speed-?up|\d\.\d+x", text.out)


@pytest.mark.gpu
def test_the_demo_runs_the_whole_loop_on_a_gpu(start, tmp_path):
    job = check_demo(start("demo", "--budget", "2", "--json"), tmp_path)["job"]
    assert (job["total"], job["gpu"], job["shrunk"]) == (4, True, False)


def test_a_killed_demo_takes_its_daemon_along(start):
    demo = start("demo", CUDA_VISIBLE_DEVICES="")
    until(lambda: "A daemon at" in demo.stdout.readline() or demo.poll())
    family = descendants(demo.pid)
    demo.kill()
    assert family
    until(lambda: parents().keys().isdisjoint(family))
