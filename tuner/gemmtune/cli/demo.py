"""`gemmtune demo`: tune through a daemon, then run the winners in another process."""

from __future__ import annotations

import json
import signal
import subprocess
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gemmtune.bench import processes
from gemmtune.cli import formatting
from gemmtune.cli.output import JsonOption, print_json, print_line, print_note, print_table
from gemmtune.cli.plan import problem_entry
from gemmtune.core import settings
from gemmtune.core.target import LIBRARY

if TYPE_CHECKING:
    from gemmtune.daemon.client import Client
    from gemmtune.db.jobs import JobDetail

MODEL = "qwen3-30b"
CPU_BUDGET_S = 16.0
SERVED_S = 600.0
KEY_METRICS = (
    "gemmtune_trials_total",
    "gemmtune_promotions_total",
    "gemmtune_lookups_total",
    "gemmtune_lookup_seconds_count",
    "gemmtune_lookup_seconds_sum",
    "gemmtune_queue_depth",
    "gemmtune_winners",
)
GPU_METRICS = ("gemmtune_speedup",)


def demo(
    budget: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="Search time in all. Default: 40, or 16 with no GPU."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Tune a model's expert GEMMs through a daemon, and run the winners in another process."""
    from gemmtune.daemon.client import Client
    from gemmtune.daemon.job_request import checked_budget

    budget_s = checked_budget(budget)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="gemmtune-demo-") as name:
        environment = processes.environment_in(folder := Path(name), settings.cache_directory())
        flags = "--db", f"sqlite:///{folder / 'demo.db'}", "--share-gpu"
        with processes.daemon(folder, environment, *flags) as url, Client(url) as client:
            report = _show(client, environment | {"GEMMTUNE_URL": url}, budget_s, as_json)
    if as_json:
        print_json(report)
    elif report["ok"]:
        print_line()
        print_line(f"The demo's database is gone. `gemmtune tune {MODEL}` keeps its winners.")
    if not report["ok"]:
        raise typer.Exit(1)


def _show(
    client: Client, environment: dict[str, str], budget_s: float | None, as_json: bool
) -> dict[str, Any]:
    """Run and print the demo's three steps, and return the report for `--json`."""
    from gemmtune.cli import progress
    from gemmtune.daemon.job_request import request_body
    from gemmtune.workloads.sources import PlanOptions, plan

    def heading(text: str) -> None:
        if as_json:
            print_note(text)
        else:
            print(f"\n{text}", flush=True)

    def submit() -> JobDetail:
        default_s = None if client.target().device.is_gpu else CPU_BUDGET_S
        plain = [problem_entry(task) for task in plan(MODEL) if not task.problem.site.epilogue]
        return client.submit(request_body(MODEL, plain, PlanOptions(), budget_s or default_s))

    heading(f"1. A daemon at {client.name} tunes {MODEL}'s expert GEMMs.")
    job = progress.follow(submit, client.job)
    if not as_json:
        progress.print_results(job, with_times=job.gpu)
    progress.print_notes(job, as_json)

    served: list[dict[str, Any]] = []
    ok = job.state == "done"
    if ok:
        timing = ", and times them beside torch" if job.gpu else ""
        heading(f"2. Another process looks the winners up and checks their results{timing}.")
        served, ok = _run_served(job, environment)
        if served and not as_json:
            _print_served(served, with_times=job.gpu)

    lines = client.metrics().splitlines()
    names = (*KEY_METRICS, *GPU_METRICS) if job.gpu else KEY_METRICS
    metrics = [line for line in lines if line.startswith(names) and not _is_unused(line)]
    if not as_json:
        heading(f"3. The daemon's /metrics, {len(metrics)} lines of {len(lines)}.")
        for line in metrics:
            print_line(line)
    return {"ok": ok, "job": job, "served": served, "metrics": metrics}


def _is_unused(line: str) -> bool:
    """Whether a line of the metrics counts a kind of trial that never happened."""
    return line.startswith("gemmtune_trials_total") and line.endswith(" 0.0")


def _run_served(job: JobDetail, environment: dict[str, str]) -> tuple[list[dict[str, Any]], bool]:
    """Run the second process. Returns its measurements, and whether every winner ran right."""
    from gemmtune.core.wire import to_data

    tasks = json.dumps([to_data(result.task) for result in job.results])
    with processes.child(["gemmtune.bench.served"], environment, stdin=subprocess.PIPE) as child:
        try:
            served = json.loads(child.communicate(tasks, SERVED_S)[0])
        except subprocess.TimeoutExpired:
            print_note(f"gemmtune: the second process did not end in {SERVED_S:.0f} s")
            return [], False
        except ValueError:
            served = []
    untuned = [entry["label"] for entry in served if not entry["tuned"]]
    if child.returncode or len(served) != len(job.results):
        print_note(f"gemmtune: the second process failed, with exit status {child.returncode}")
        return served, False
    if untuned:
        print_note(f"gemmtune: the second process got no winner for {'; '.join(untuned)}")
    return served, not untuned


def _print_served(served: list[dict[str, Any]], *, with_times: bool) -> None:
    """Print what the second process ran. A CPU's times would say nothing about a GPU."""
    columns = ["problem", "kernel", "config"]
    rows = [[it["label"], it["kernel"], "tuned" if it["tuned"] else "default"] for it in served]
    if with_times:
        columns += "gemmtune us", "torch us", "speed-up"
        for row, it in zip(rows, served, strict=True):
            times_us = it["gemmtune_us"], it["torch_us"]
            is_torch = it["kernel"].partition(".")[0] == LIBRARY  # any difference is not tuning's
            row += map(formatting.microseconds, times_us)
            row.append(None if is_torch else formatting.speedup(*times_us))
    print_table(columns, rows, title=f"gemmtune.grouped_mm on {served[0]['device']}")
