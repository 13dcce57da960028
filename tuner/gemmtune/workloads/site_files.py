"""Plans a list of sites, which `GEMMTUNE_RECORD` wrote or an exported program holds."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from gemmtune.core.buckets import bucket_of
from gemmtune.core.errors import InputError
from gemmtune.core.problem import Load, Problem, Site, Task, distinct_tasks
from gemmtune.core.wire import (
    MAX_QUERIES,
    MAX_SAMPLES,
    Observation,
    Solved,
    from_data,
    merged_names,
)
from gemmtune.db import load_clustering
from gemmtune.workloads.fields import shown
from gemmtune.workloads.loads import MAX_MIX, recorded_loads, synthetic_task
from gemmtune.workloads.options import PlanOptions
from gemmtune.workloads.problem_files import MAX_TOTAL_GROUPS, TOTAL_TIME_LIMIT_S
from gemmtune.workloads.sizes import clock, solve_sizes

_UNMET = (
    "gemmtune: --tokens %d gives %d rows, the nearest that the program's constraints allow at its "
    "example's sizes: record or export it at the sizes that it will run"
)


def is_site_list(document: Any) -> bool:
    return isinstance(document, dict) and "gemmtune_sites" in document


def site_tasks(document: dict[str, Any], options: PlanOptions) -> list[Task]:
    """A task for each bucket that was seen, and for each size that was solved."""
    seen = _observations(document)
    _check_options(options, seen, document.get("backward") is True)
    tasks = list(_observed_tasks(seen))
    deadline = clock.now() + TOTAL_TIME_LIMIT_S
    unmet: dict[int, int] = {}
    for it in seen:
        if it.solved:
            allowed = _allowed_rows(it.solved, options.tokens, deadline)
            tasks += [_unseen_task(it.site, rows, options) for rows in allowed.values()]
            unmet |= {asked: n for asked, n in allowed.items() if bucket_of(asked) != bucket_of(n)}
    for asked, rows in unmet.items():
        logging.getLogger("gemmtune").warning(_UNMET, asked, rows)
    if not tasks:
        raise InputError("no site ran on any rows: record a job that has data")
    return distinct_tasks(tasks)


def _observations(document: dict[str, Any]) -> list[Observation]:
    """The sites in the document, checked against the format and the limits."""
    if (version := document["gemmtune_sites"]) not in (1, "1"):
        raise InputError(f"the list of sites has format {shown(version)}, not 1: record it again")
    sites = document.get("sites")
    if not isinstance(sites, list) or not 1 <= len(sites) <= MAX_QUERIES:
        raise InputError(f"sites must be a list of 1 to {MAX_QUERIES} sites: record it again")
    seen = from_data(dict[str, list[Observation]], {"sites": sites})["sites"]
    for number, it in enumerate(seen):
        if not it.samples and not it.solved:
            raise InputError(f'sites.{number} has no samples: give some, like [{{"rows": 4096}}]')
    if sum(len(it.samples) for it in seen) > 8 * MAX_SAMPLES:
        raise InputError(f"the sites have over {8 * MAX_SAMPLES} samples: split them up")
    return seen


def _check_options(options: PlanOptions, seen: list[Observation], has_backward: bool) -> None:
    """Refuse the options that would change none of these sites."""
    if options.tp > 1 or options.ep > 1 or options.dtype or options.projections:
        raise InputError(
            "these sites have their own sizes and dtypes: leave out --tp, --ep, --dtype, "
            "--projections"
        )
    if options.backward and not has_backward:
        raise InputError("a record holds the gradients that its job ran: leave out --backward")
    solved = [it for it in seen if it.solved]
    if options.tokens and not any(it.solved and it.solved.expression for it in solved):
        raise InputError("every site has its own rows: leave out --tokens")
    if options.loads and not any(it.site.ragged for it in solved):
        raise InputError("no grouped site lacks a load: leave out --load")
    if sum(it.site.groups for it in seen) * max(len(options.tokens), 1) > MAX_TOTAL_GROUPS:
        raise InputError(f"the sites have over {MAX_TOTAL_GROUPS} group sizes: split them up")


def _observed_tasks(seen: list[Observation]) -> Iterator[Task]:
    """A task for each bucket that has samples, with a mix that stands for their loads."""
    loads: dict[Problem, list[Load]] = defaultdict(list)
    rows: dict[Problem, int] = {}
    names: dict[Problem, tuple[str, ...]] = defaultdict(tuple)
    for it in seen:
        for sample in (sample for sample in it.samples if sample.rows):
            rows[problem := Problem.at(it.site, sample.rows)] = sample.rows
            names[problem] = merged_names(names[problem], it.names)
            if any(sample.sizes) or not it.site.ragged:
                loads[problem].append(Load(sample.rows, sample.sizes, "observed", sample.calls))
    for problem, count in rows.items():
        label = ", ".join(names[problem]) or problem.site.describe(count)
        if problem in loads:
            mix = load_clustering.mix(load_clustering.absorb((), loads[problem]), MAX_MIX)
            yield Task(problem, mix, label)
        else:
            yield synthetic_task(problem.site, count, label)


def _allowed_rows(solved: Solved, tokens: tuple[int, ...], deadline: float) -> dict[int, int]:
    """For each token count, the nearest rows that the site's hints and constraints allow."""
    if not (tokens and solved.expression):
        return {solved.rows: solved.rows}
    return {
        count: solve_sizes(
            {"rows": solved.expression},
            solved.hints,
            solved.constraints,
            workload={"rows": count},
            time_limit_s=deadline - clock.now(),
        ).sizes["rows"]
        for count in tokens
    }


def _unseen_task(site: Site, rows: int, options: PlanOptions) -> Task:
    """The task of a site that never ran, with the recorded loads or else a simulated one."""
    if site.ragged and options.loads:
        loads = recorded_loads(site, rows, options.loads)
        return Task(Problem.at(site, rows), loads, site.describe(rows))
    return synthetic_task(site, rows, site.describe(rows))
