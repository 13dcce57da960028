"""`gemmtune status`, which shows the workers, the queue and the winners."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gemmtune.cli import formatting
from gemmtune.cli.connection import daemon_url, stored
from gemmtune.cli.output import DbOption, JsonOption, UrlOption, print_json, print_line, print_table

if TYPE_CHECKING:
    from gemmtune.daemon.reports import Status
    from gemmtune.db.catalog import Promotion


def status(url: UrlOption = None, db: DbOption = None, as_json: JsonOption = False) -> None:
    """Show the workers, the queue, the targets and the newest winners."""
    from gemmtune.daemon import reports
    from gemmtune.daemon.client import Client

    if address := daemon_url(url, db):
        with Client(address) as client:
            report = client.status()
            tuning = f"tuning on {report.target.device.name}" if report.target else "starting"
            heading = f"Daemon: {client.name}, {tuning}"
    else:
        with stored(db) as (store, name):
            report, heading = reports.status(store), f"Database: {name}"
    if as_json:
        print_json(report)
        return
    print_line(heading)
    for worker in report.workers:
        why = f" ({worker.reason})" if worker.reason else ""
        print_line(f"Worker {worker.name}: {worker.state}{why}")
    if kernels := sorted({f"{n}@{source[:6]}" for w in report.workers for n, source in w.kernels}):
        print_line(f"Users' kernels: {', '.join(kernels)}")
    for family, reason in report.absent.items():
        print_line(f"No {family} kernels: {reason}")
    print_line("Queue: " + ", ".join(f"{count} {state}" for state, count in report.queue.items()))
    if report.validated_only:
        print_line("Serving: only validated winners")
    if report.validation:
        print_line(formatting.validation(report.validation))
    for slower in report.regressions:
        times = " to ".join(f"{us:,.1f} us" for us in (slower.first_us, slower.latest_us))
        print_line(f"Regression: {formatting.shape(slower.winner.problem)} has slowed from {times}")
    if report.jobs:
        _print_jobs(report)
    if report.winners:
        _print_targets(report)
        _print_winners(report)
    else:
        print_line("No winners yet: `gemmtune tune SOURCE` finds some.")


def _print_jobs(report: Status) -> None:
    rows = [
        (
            j.id,
            j.name,
            j.device,
            j.state,
            f"{j.finished}/{j.total}",
            formatting.moment(j.created_at),
        )
        for j in report.jobs
    ]
    print_line()
    print_table(("job", "name", "device", "state", "problems", "created"), rows, "Newest jobs")


def _print_targets(report: Status) -> None:
    rows = []
    for known in report.targets:
        versions = "; ".join(
            f"{family}: " + " ".join(f"{name}={value}" for name, value in parts.items())
            for family, parts in known.target.families.items()
        )
        key = known.key[: formatting.KEY_DIGITS]
        rows.append((key, known.target.device.name, versions, known.winners))
    print_line()
    print_table(("target", "device", "versions", "winners"), rows, "Targets")


def _name(promotion: Promotion) -> str:
    problem = promotion.winner.problem
    return f"{formatting.label(promotion.label, problem)} {formatting.shape(problem)}".strip()


def _print_winners(report: Status) -> None:
    for known in report.targets:
        rows = [
            (
                promotion.key[: formatting.KEY_DIGITS],
                _name(promotion),
                *formatting.winner_cells(promotion.winner),
            )
            for promotion in report.winners
            if promotion.winner.target == known.target
        ]
        if rows:
            newest = f", the newest {len(rows)}" if len(rows) < known.winners else ""
            title = f"Winners on {known.target.device.name} ({known.key[: formatting.KEY_DIGITS]})"
            print_line()
            print_table(("key", "problem", *formatting.WINNER_COLUMNS), rows, title + newest)
