"""How long tuning takes from nothing, and what the untuned defaults lose to its winners.

Each source is tuned by a new `gemmtune tune`, which is timed from its start to its exit. The first
has an empty database and no compiled kernel, and the others inherit its.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from gemmtune.bench.processes import environment_in
from gemmtune.core.results import Winner
from gemmtune.core.wire import from_data
from gemmtune.db.jobs import JobDetail
from gemmtune.db.store import Store
from gemmtune.kernels.pretuned import pretuned_winners
from gemmtune.kernels.registry import default_candidate


def default_slowdown(store: Store, winner: Winner) -> float:
    """The default's time divided by the winner's, in the final test that both ran."""
    problem = winner.problem
    default = default_candidate(problem.site, problem.bucket, winner.target.device)
    trials = [t for t in store.trials(problem, winner.target) if t.phase == "final"]
    latest_us = {trial.candidate: trial.time_us for trial in trials}
    default_us, winner_us = latest_us.get(default), latest_us[winner.candidate]
    if not (default_us and winner_us):
        sys.exit(f"the default of {problem.site.describe()} has no time: see `gemmtune explain`")
    return default_us / winner_us


def tune_in(folder: Path, source: str, tokens: str, backward: bool) -> dict[str, Any]:
    """Run `gemmtune tune` with its database and caches in `folder`, and return its figures."""
    database = f"sqlite:///{folder / 'winners.db'}"
    environment = environment_in(folder, folder / "kernels")
    environment["TRITON_CACHE_DIR"] = f"{folder}/triton"
    flags = ["--tokens", tokens, "--db", database, "--json", *["--backward"] * backward]
    command = [sys.executable, "-m", "gemmtune", "tune", source, *flags]
    start_s = time.monotonic()
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE)
    seconds = time.monotonic() - start_s
    if done.returncode:
        sys.exit(done.returncode)
    job = from_data(JobDetail, json.loads(done.stdout))
    winners = {
        f"{result.task.label} ({result.task.problem.bucket} rows)": result.winner
        for result in job.results
        if result.winner
    }
    with Store(database) as store:
        slowdowns = {label: default_slowdown(store, winner) for label, winner in winners.items()}
    pretuned = {each.problem.site for each in pretuned_winners()}
    return {
        "source": source,
        "device": job.device,
        "problems": job.total,
        "at_shipped_sites": sum(winner.problem.site in pretuned for winner in winners.values()),
        "trials": sum(result.trials for result in job.results),
        "seconds_a_problem": seconds / job.total,
        "default_slowdown": statistics.geometric_mean(slowdowns.values()),
        "by_problem": slowdowns,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("sources", nargs="+", metavar="SOURCE", help="as for `gemmtune tune`")
    parser.add_argument("--tokens", default="1,16,128,1024,4096,8192")
    parser.add_argument("--backward", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--folder", type=Path, help="keep the database and the kernels here")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="gemmtune-tuning-") as scratch:
        folder = (options.folder or Path(scratch)).absolute()
        for source in options.sources:
            figures = tune_in(folder, source, options.tokens, options.backward)
            print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
