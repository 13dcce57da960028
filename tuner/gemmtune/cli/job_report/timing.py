"""Timing a report's cases in a worker process, which may crash or hang at no cost to the report."""

from __future__ import annotations

import os
import time
from typing import TYPE_CHECKING

from gemmtune.cli.job_report.cases import Case, Usage, cases_of, remember
from gemmtune.cli.job_report.merging import JobReport, counts_in, report_of
from gemmtune.cli.output import print_note
from gemmtune.core import words
from gemmtune.core.errors import GemmtuneError, first_line
from gemmtune.core.problem import Load
from gemmtune.core.tally import LayerCase, Timing

if TYPE_CHECKING:
    from gemmtune.bench.against_stock import Timer
    from gemmtune.search.worker_process import Worker

BUDGET_S = 300.0  # after which no further case is begun
CASE_S = 300.0  # a case may wait for Inductor
START_S = 120.0
MAX_LOADS = 4


def timed(report: JobReport, db: str | None = None, device: str = "auto") -> JobReport:
    """The report with times, which are taken now with the winners of `db`, the largest case first.

    A case that cannot be timed costs one line on standard error.
    """
    _, usages = cases_of(counts_in(report.tallies))
    if not usages:
        return report
    from gemmtune.bench.against_stock import Timer
    from gemmtune.search.worker_process import Worker

    print_note("Timing the job's GEMMs and expert layers beside stock torch's")
    environment = {name: text for name, text in os.environ.items() if name != "GEMMTUNE_RECORD"}
    if db:
        environment |= {"GEMMTUNE_DB": db, "GEMMTUNE_URL": ""}
    timings: dict[Case, Timing] = {}
    deadline_s, worker = time.monotonic() + BUDGET_S, None
    try:
        for case, usage in sorted(usages.items(), key=lambda it: _order(*it)):
            if time.monotonic() > deadline_s:
                break
            if isinstance(case, LayerCase) and not case.layer.has_stock:
                continue
            if worker is None or not worker.alive:
                worker = Worker(Timer, environment, START_S)
                model = worker.call(Timer.open, device, deadline_s=START_S)
            if case.device == model and (timing := _time(worker, case, usage)):
                remember(case, timings.setdefault(case, timing))
    except GemmtuneError as error:
        print_note(f"Cannot time on {device}: {first_line(error)}")
    finally:
        if worker is not None:
            worker.close()
    return report_of(report.tallies, timings)


def _order(case: Case, usage: Usage) -> tuple[bool, int]:
    return not isinstance(case, LayerCase), -usage.work


def _time(worker: Worker[Timer], case: Case, usage: Usage) -> Timing | None:
    from gemmtune.bench.against_stock import Timer
    from gemmtune.search.worker_process import CallError
    from gemmtune.workloads.loads import synthetic_task

    site, loads = usage.gemms[0].site, usage.loads
    most = MAX_LOADS if case.device.is_gpu else 1  # Triton's interpreter takes seconds a call
    chosen: list[Load] = [
        load if load.sizes or not site.ragged else synthetic_task(site, load.rows).loads[0]
        for load in loads[:: -(-len(loads) // most)]
    ]
    try:
        return worker.call(Timer.time, case, chosen, usage.has_saving, deadline_s=CASE_S)
    except CallError as error:
        name = (
            "an expert layer" if isinstance(case, LayerCase) else words.name_of(site, case.bucket)
        )
        print_note(f"Cannot time {name}: {first_line(error)}")
        return None
