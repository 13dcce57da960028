"""A small job for the demo, which runs grouped GEMMs on the winners it is served.

Reads a JSON list of tasks on standard input, and prints each one's time beside stock torch's.
"""

import json
import statistics
import sys
from typing import Any

import torch

import gemmtune
from gemmtune.bench.measure import ROUNDS, as_graph
from gemmtune.core.problem import Task
from gemmtune.core.wire import from_data
from gemmtune.kernels.registry import describe_device
from gemmtune.runtime import reporting
from gemmtune.runtime.winners import choice_for
from gemmtune.search.measure.timing import time_interleaved
from gemmtune.search.verify.check import Expected
from gemmtune.torch_compat import aten_grouped_mm
from gemmtune.workloads.inputs import make_operands


def run_task(task: Task, device: torch.device) -> dict[str, Any]:
    """Check gemmtune's result on the task's first load, and time it against torch."""
    site, load = task.problem.site, task.loads[0]
    operands = make_operands(site, load, device, seed=1)
    a, b, offs = operands.a, operands.b, operands.offs
    assert offs is not None
    calls = lambda: gemmtune.grouped_mm(a, b, offs), lambda: aten_grouped_mm(a, b, offs)
    (ours, result), (stock, _) = (as_graph(call, device) for call in calls)
    if fault := Expected(site, operands, load).check(lambda *_: [result]):
        sys.exit(f"{task.label}: wrong result: {fault}")
    candidate, tuned = choice_for(site, load.rows, device)
    ours_us, stock_us = map(statistics.median, time_interleaved([ours, stock], ROUNDS, device))
    return {
        "label": task.label,
        "device": describe_device(device).name,
        "kernel": candidate.kernel,
        "tuned": tuned,
        "gemmtune_us": ours_us,
        "torch_us": stock_us,
    }


def main() -> None:
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    tasks = from_data(list[Task], json.load(sys.stdin))
    # Told of this traffic, the daemon would tune again on the GPU that is being timed.
    with reporting.muted():
        json.dump([run_task(task, device) for task in tasks], sys.stdout)


if __name__ == "__main__":
    main()
