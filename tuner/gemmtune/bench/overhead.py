"""What the backend costs a job: compile time, an untuned step, sampling, and an op's host time.

Each compile runs in a new process, with empty Inductor and Triton caches.
"""

import json
import statistics
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gemmtune.bench import processes
from gemmtune.core.errors import DaemonError, GemmtuneError
from gemmtune.core.process import describe_exit

CHILD_S = 1800.0


@dataclass(frozen=True)
class Figure:
    """A measured value, which meets its target if it is at most `limit`."""

    name: str
    value: float
    unit: str
    limit: float | None = None


@dataclass(frozen=True)
class Overhead:
    """The figures that `gemmtune overhead` reports."""

    device: str
    step: str
    figures: tuple[Figure, ...]

    @property
    def ok(self) -> bool:
        return all(f.limit is None or f.value <= f.limit for f in self.figures)


def measure_overhead(
    budget_s: float, repeats: int, max_autotune: bool, note: Callable[[str], None]
) -> Overhead:
    """Tune an expert block for `budget_s`, then time its compiles and steps against Inductor's."""
    from gemmtune.daemon.client import Client

    with tempfile.TemporaryDirectory(prefix="gemmtune-overhead-") as name:
        run = _Runner(Path(name), note)
        record, database = f"{name}/sites.json", f"sqlite:///{name}/winners.db"
        alone = run.compile("with no daemon", "gemmtune", GEMMTUNE_RECORD=record)
        note(f"tuning the step's sites for {budget_s:.0f} s")
        run.module(
            "gemmtune", "tune", record, "--budget", str(budget_s), "--db", database, "--json"
        )
        flags = "--db", database, "--device", "cpu"  # so that it leaves the GPU idle
        with processes.daemon(Path(name), run.environment, *flags) as url:
            with Client(url) as client:
                client.target()  # waits until it is ready
            stock, warm = [], []
            for _ in range(repeats):
                stock.append(run.compile("by default", "inductor"))
                warm.append(run.compile("with a warm daemon", "gemmtune", GEMMTUNE_URL=url))
            note("timing steps")
            steady = run.module("gemmtune.bench.step", "steady", url)
            elsewhere = {"GEMMTUNE_URL": url, "GEMMTUNE_CACHE": f"{name}/elsewhere"}
            far = run.compile("with a warm daemon and no kernel cache", "gemmtune", **elsewhere)
        if steady["tuned_sites"] != steady["sites"]:
            raise DaemonError("the step did not get all of its winners: run it on an idle machine")
        stock_s, warm_s = statistics.median(stock), statistics.median(warm)
        figures = [
            Figure("default compile", stock_s, "s"),
            Figure("compile, warm daemon", warm_s / stock_s, "x default", 1.15),
            Figure("compile, warm daemon, no kernel cache", far / stock_s, "x default"),
            Figure("compile, no daemon, no kernel cache", alone / stock_s, "x default"),
        ]
        if max_autotune:
            slow_s = run.compile("with max-autotune", "inductor", "max-autotune-no-cudagraphs")
            figures.append(Figure("compile, warm daemon", warm_s / slow_s, "x max-autotune", 1.0))
    return Overhead(steady["device"], steady["step"], (*figures, *_step_figures(steady)))


def _step_figures(steady: dict[str, Any]) -> list[Figure]:
    host_us = steady["host_us"]
    return [
        Figure("default step", steady["stock_us"], "us"),
        Figure("step, untuned", steady["untuned"], "x default", 1.03),
        Figure("step, tuned", steady["tuned"], "x default"),
        Figure("step, sampled", steady["sampled"], "x unsampled", 1.01),
        Figure("host time, compiled op", host_us["compiled"], "us", 25.0),
        Figure("host time, compiled op, new row count", host_us["new rows"], "us"),
        Figure("host time, eager op", host_us["eager"], "us", 25.0),
        Figure("host time, torch._grouped_mm", host_us["aten"], "us"),
    ]


class _Runner:
    """Runs child processes that see none of the user's daemon, database or caches."""

    def __init__(self, folder: Path, note: Callable[[str], None]) -> None:
        self._folder, self._note = folder, note
        self.environment = processes.environment_in(folder, folder / "kernels")

    def compile(self, how: str, backend: str, mode: str = "default", **settings: str) -> float:
        """Time the first step in a new process, with empty Inductor and Triton caches."""
        cache = tempfile.mkdtemp(dir=self._folder)
        self.environment |= {
            "TORCHINDUCTOR_CACHE_DIR": cache,
            "TRITON_CACHE_DIR": f"{cache}/triton",
        }
        seconds = self.module("gemmtune.bench.step", "first", backend, mode, **settings)["seconds"]
        self._note(f"compiled {how} in {seconds:.1f} s")
        return float(seconds)

    def module(self, *words: str, **settings: str) -> Any:
        """Run `python -m` on these words, and return the JSON that it prints."""
        environment = self.environment | settings
        with processes.child(list(words), environment, stderr=subprocess.PIPE) as child:
            try:
                out, errors = child.communicate(timeout=CHILD_S)
            except subprocess.TimeoutExpired:
                raise GemmtuneError(f"{words[0]} did not end in {CHILD_S:.0f} s") from None
        if child.returncode:
            for line in errors.splitlines()[-30:]:
                self._note(line)
            raise GemmtuneError(f"{' '.join(words[:2])} failed: {describe_exit(child.returncode)}")
        return json.loads(out)
