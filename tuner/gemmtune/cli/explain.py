"""`gemmtune explain`, which says why a problem has its winner or has none."""

from __future__ import annotations

import os
import re
from typing import TYPE_CHECKING, Annotated

import typer

from gemmtune.cli import formatting, plan
from gemmtune.cli.connection import daemon_url, local_target, stored
from gemmtune.cli.output import (
    DbOption,
    DeviceOption,
    JsonOption,
    UrlOption,
    print_json,
    print_line,
    print_table,
)
from gemmtune.cli.sources import KernelsOption
from gemmtune.core.errors import InputError

if TYPE_CHECKING:
    from gemmtune.core.problem import Site
    from gemmtune.core.results import Winner
    from gemmtune.daemon.reports import Explanation, Question
    from gemmtune.workloads.options import PlanOptions

FAILURES_SHOWN = 5


def explain(
    subject: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE|KEY", help="A source, as for `tune`, or a key that `status` lists."
        ),
    ],
    tokens: plan.TokensOption = None,
    tp: plan.TpOption = 1,
    ep: plan.EpOption = 1,
    backward: plan.BackwardOption = False,
    dtype: plan.DtypeOption = None,
    load: plan.LoadOption = None,
    projections: plan.ProjectionsOption = None,
    engine: plan.EngineOption = None,
    shared_experts: plan.SharedExpertsOption = None,
    kernels: KernelsOption = None,
    url: UrlOption = None,
    db: DbOption = None,
    device: DeviceOption = "auto",
    as_json: JsonOption = False,
) -> None:
    """Say why each problem has its winner, or why it has none."""
    from gemmtune.daemon import reports
    from gemmtune.daemon.client import Client

    address = daemon_url(url, db, device)
    options = plan.plan_options(tokens, tp, ep, backward, dtype, load, projections)
    question = question_of(subject, options, engine, shared_experts)
    if address:
        with Client(address) as client:
            explanations = client.explain(question)
    else:
        with stored(db) as (store, _):
            explanations = reports.explain(store, question, local_target(device))
    if as_json:
        print_json(explanations)
        return
    for index, explanation in enumerate(explanations):
        if index:
            print_line()
        _print_verdict(explanation)
        _print_tables(explanation)


def question_of(
    subject: str, options: PlanOptions, engine: str | None = None, shared_experts: str | None = None
) -> Question:
    """Turn a key, or a source with these options, into a question."""
    from gemmtune.daemon.reports import KEY_PATTERN, MAX_EXPLAINED, Question
    from gemmtune.workloads import sources

    key = subject.strip().lower()
    if re.fullmatch(KEY_PATTERN, key) and not os.path.exists(subject):
        return Question(key=key)
    tasks = sources.plan(*plan.read_for_engine(subject, options, engine, shared_experts))
    if len(tasks) > MAX_EXPLAINED:
        raise InputError(f"that is {len(tasks)} problems: explain at most {MAX_EXPLAINED} at once")
    return Question(tuple(tasks))


def _print_verdict(it: Explanation) -> None:
    """Print the problem, its winner or its miss, the evidence, and its loads and traffic."""
    key, shrunk = it.key[: formatting.KEY_DIGITS], " (shrunk for the CPU)" if it.shrunk else ""
    print_line(f"{key} {formatting.label(it.label, it.problem)}".strip())
    print_line(f"Problem: {formatting.shape(it.problem)}{shrunk}, on {it.target.device.name}")
    if not it.problem.site.call:
        print_line(f"Site: {_layout(it.problem.site)}")
    if it.miss:
        print_line(f"Miss: {it.miss}")
    if winner := it.winner:
        where = f" on {winner.target.device.name}, not served here" if it.miss else ""
        print_line(f"Winner{where}: {winner.candidate.describe()}")
        for p in [p for p in it.history if p.winner == winner and p.retraction is None][:1]:
            validated = ", validated" if p.validated else ""
            print_line(
                f"Promoted: {formatting.moment(p.promoted_at)}, with the id {p.id}{validated}"
            )
        if it.held_back:
            print_line("Held back: it is not validated yet, so jobs get an earlier winner or none")
        print_line(f"Time: {_time(winner)}")
        print_line(f"Why: {_why(winner)}")
        if it.problem.site.call:
            print_line(f"Checked: {formatting.check_of(it.problem.site.call)}")
    for load in it.loads:
        spread = ""
        if load.sizes:
            spread = f", {load.sizes.count(0)} empty groups, {max(load.sizes)} in the largest"
        print_line(f"Load: {load.origin}, {load.live_rows} rows{spread}")
    for seen in it.traffic:
        if seen.total_calls:
            print_line(
                f"Traffic: {seen.total_calls:,.0f} calls, lately {seen.calls_per_s:,.1f} a second"
            )
        if solved := seen.solved:
            given = [*solved.constraints, *(f"{k} = {v}" for k, v in solved.hints.items())]
            basis = "; ".join(given) or "nothing"
            print_line(f"Solved: {solved.expression or 'rows'} = {solved.rows}, from {basis}")
    if it.trials:
        print_line(f"Trials: {it.trials}")


def _layout(site: Site) -> str:
    """What tells apart the sites that have the same shape and work."""
    strides = f"stride 1 along {site.a_major.upper()} in a, and along {site.b_major.upper()} in b"
    gather = f", top-{site.top_k} gather" if site.top_k else ""
    gather += " of b" * (site.routed == "b") + ", with a shared pass" * site.shares_pass
    ranks = f", one of {site.ep_size} expert-parallel ranks" if site.ep_size > 1 else ""
    return f"{site.form}, {strides}{gather}{ranks}"


def _time(winner: Winner) -> str:
    ours = f"{formatting.microseconds(winner.time_us)} us"
    if winner.library_us is None:
        return f"{ours}; the library does not take this problem"
    return f"{ours}, against the library's {formatting.microseconds(winner.library_us)} us"


def _why(winner: Winner) -> str:
    test = winner.evidence
    if test is None:
        return "it was the incumbent, and no candidate beat it in the paired test"
    return (
        f"{test.speedup:.3f}x as fast as {test.rival.describe()} over {test.pairs} paired "
        f"timings, with a confidence interval of {test.low:.3f} to {test.high:.3f}"
    )


def _print_tables(it: Explanation) -> None:
    """Print the runners-up, the rejected candidates and the earlier winners."""
    if it.runners_up:
        timings = [
            (timing.candidate.describe(), formatting.microseconds(timing.time_us), timing.samples)
            for timing in it.runners_up
        ]
        print_table(("runner-up", "time us", "samples"), timings)
    if it.failures:
        # A wrong result or a crash matters more than a config that was too large to run.
        worst = sorted(it.failures, key=lambda failure: failure.outcome == "pruned")
        failures = [(f.candidate.describe(), f.outcome, f.error) for f in worst[:FAILURES_SHOWN]]
        print_table(("rejected", "outcome", "reason"), failures)
        if more := len(it.failures) - len(failures):
            print_line(f"and {more} more, which --json lists")
    if len(it.history) > 1:
        history = [
            (
                formatting.moment(p.promoted_at),
                p.winner.target.device.name,
                *formatting.winner_cells(p.winner),
                p.retraction,
            )
            for p in it.history
        ]
        print_table(("promoted", "device", *formatting.WINNER_COLUMNS, "withdrawn"), history)
