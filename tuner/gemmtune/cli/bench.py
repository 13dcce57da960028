"""`gemmtune bench`, which times gemmtune beside its peers."""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from gemmtune.cli.output import (
    DbOption,
    JsonOption,
    print_json,
    print_line,
    print_note,
    print_table,
)
from gemmtune.core import settings
from gemmtune.core.errors import InputError

if TYPE_CHECKING:
    from gemmtune.bench.case import Case, Measurement
    from gemmtune.kernels.contract import Kernel

SECONDS_A_CASE = 10.0


def bench(
    context: typer.Context,
    suite: Annotated[str | None, typer.Argument(help="Suites, with commas. Default: all.")] = None,
    cases: Annotated[
        str | None,
        typer.Option(metavar="PATTERN", help="Parts of case names or kinds, such as qwen3*wgrad."),
    ] = None,
    peers: Annotated[
        str | None,
        typer.Option(metavar="NAMES", help="The peers to run, such as aten,quack. Default: all."),
    ] = None,
    budget: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS",
            help="For tuning the cases that have no winner; 0 for none. Default: 10 for each.",
        ),
    ] = None,
    kernel: Annotated[
        str | None,
        typer.Option(
            metavar="FAMILY",
            help="Tune only this family, in a database that is then deleted: triton or cute.",
        ),
    ] = None,
    db: DbOption = None,
    as_json: JsonOption = False,
) -> None:
    """Time gemmtune beside its peers and the floor, on the first GPU."""
    import torch

    from gemmtune.bench.compile_ahead import compile_ahead
    from gemmtune.bench.floor import measure_rates
    from gemmtune.bench.measure import measure
    from gemmtune.bench.suites import select_cases

    chosen, rivals = select_cases(suite, cases), _peers(peers)
    if budget is not None and not 0 <= budget < float("inf"):
        raise InputError(f"--budget is {budget}: give 0 or more seconds")
    kernels = _kernels(kernel, db, budget)
    if not torch.cuda.is_available():
        raise InputError("bench needs a CUDA GPU, and torch sees none: try `gemmtune demo`")
    # The ops must read the winners from the database that is tuned here.
    if kernels:
        folder = context.with_resource(tempfile.TemporaryDirectory(prefix="gemmtune-bench-"))
        db = f"sqlite:///{folder}/bench.db"
    os.environ["GEMMTUNE_DB"] = db or settings.database_url()
    for name in ("GEMMTUNE_URL", "GEMMTUNE_SNAPSHOT", "GEMMTUNE_DISABLE"):
        os.environ.pop(name, None)

    if budget != 0:
        _tune(chosen, budget, kernels)
    device, measurements = torch.device("cuda", 0), []
    with contextlib.redirect_stdout(sys.stderr):  # peers print as they tune
        print_note("compiling")
        compile_ahead(chosen, rivals, device)
        rates = measure_rates(device)
        for number, case in enumerate(chosen, 1):
            measurements.append(measure(case, device, rivals, rates))
            print_note(f"{number} of {len(chosen)}: {_in_one_line(measurements[-1])}")
            for name, error in measurements[-1].errors.items():
                print_note(f"{case.name}: {name} {error}")
    if as_json:
        print_json(measurements)
    else:
        print_measurements(measurements)
    if any("gemmtune" in measured.errors for measured in measurements):
        raise typer.Exit(1)


def _in_one_line(measured: Measurement) -> str:
    """A case's microseconds and, where they are measured, its relative errors."""
    words = []
    for name, time_us in (measured.times_us | {"floor": measured.floor_us}).items():
        variant, error = measured.variants.get(name), measured.relative_errors.get(name)
        crowded_us = measured.crowded_us.get(name)
        found = [
            variant,
            error and f"error {error:.4f}",
            crowded_us and f"crowded {crowded_us:.1f}",
        ]
        notes = ", ".join(note for note in found if note)
        words.append(f"{name} {time_us:.1f}" + (f" ({notes})" if notes else ""))
    return f"{measured.suite} {measured.case}: {', '.join(words)}"


def _peers(text: str | None) -> Sequence[str]:
    """The peers that `--peers` names, or all of them."""
    from gemmtune.bench.peers import PEERS

    if text is None:
        return PEERS
    names = [name.strip().lower() for name in text.split(",") if name.strip()]
    for name in names:
        if name not in PEERS:
            raise InputError(f"there is no peer {name!r}: use {', '.join(PEERS)}")
    return names


def _kernels(family: str | None, db: str | None, budget: float | None) -> list[Kernel] | None:
    """The kernels of the family that `--kernel` names, or `None` without that flag."""
    from gemmtune.kernels.registry import all_kernels

    if family is None:
        return None
    if db is not None or budget == 0:
        raise InputError("--kernel tunes afresh, so it takes neither --db nor --budget 0")
    if kernels := [kernel for kernel in all_kernels() if kernel.family == family.lower()]:
        return kernels
    families = sorted({kernel.family for kernel in all_kernels()})
    raise InputError(f"there is no family {family!r} here: use {', '.join(families)}")


def _tune(cases: Sequence[Case], budget_s: float | None, kernels: list[Kernel] | None) -> None:
    """Tune those of the cases' problems that have no winner yet."""
    from gemmtune.db.store import Store
    from gemmtune.search.tuner import Tuner

    with Store(settings.database_url()) as store, Tuner(store, "cuda:0", kernels=kernels) as tuner:
        every = {task.problem: task for case in cases for task in case.tasks()}
        tasks = [task for task in every.values() if not store.winner(task.problem, tuner.target)]
        tuner.prefetch(tasks)
        for number, task in enumerate(tasks, 1):
            print_note(f"tuning {number} of {len(tasks)}: {task.label}")
            result = tuner.tune(task, budget_s / len(tasks) if budget_s else SECONDS_A_CASE)
            if result.error:
                print_note(f"{task.label}: {result.error}")


def print_measurements(measurements: Sequence[Measurement]) -> None:
    """Print the times, the speed-ups over each peer, the errors and the memory kept."""
    from gemmtune.bench.summary import summarise

    names = list(dict.fromkeys(name for measured in measurements for name in measured.times_us))
    rows = []
    for measured in measurements:
        times_us = [*map(measured.times_us.get, names), measured.floor_us]
        cells = [None if time_us is None else _rounded(time_us) for time_us in times_us]
        rows.append((measured.suite, measured.case, *cells, measured.kernel.partition(" ")[0]))
    title = f"Microseconds on {measurements[0].device}"
    print_table(("suite", "case", *names, "floor", "kernel"), rows, title)
    print_line()
    print_table(
        ("cases", "against", "count", "geometric mean", "least"),
        [
            (*head, f"{mean:.3f}x", f"{least:.3f}x")
            for *head, mean, least in summarise(measurements)
        ],
        "Speed of gemmtune",
    )
    crowded = [
        (m, {n: f"{_rounded(us)} ({us / m.times_us[n]:.2f}x)" for n, us in m.crowded_us.items()})
        for m in measurements
    ]
    _print_by_contender(crowded, "Microseconds beside a collective, and the slowdown")
    errors = [
        (m, {name: f"{e:.4f}" for name, e in m.relative_errors.items()}) for m in measurements
    ]
    _print_by_contender(errors, "Relative error against fp32")
    kept = [(m, {name: size >> 20 for name, size in m.saved_bytes.items()}) for m in measurements]
    _print_by_contender(kept, "MiB kept for the backward pass")
    peaks = [(m, {name: size >> 20 for name, size in m.peak_bytes.items()}) for m in measurements]
    _print_by_contender(peaks, "MiB at the peak, above the weights")
    skipped = (n for m in measurements for n, why in m.errors.items() if why.startswith("skipped"))
    if absent := ", ".join(dict.fromkeys(skipped)):
        print_line()
        print_line(f"Skipped, since they are not installed: {absent}")


def _rounded(time_us: float) -> str:
    return f"{time_us:.{time_us < 100:d}f}"


def _print_by_contender(
    figures: Sequence[tuple[Measurement, Mapping[str, object]]], title: str
) -> None:
    """Print a table of the cases that have figures, if any has."""
    names = list(dict.fromkeys(name for _, found in figures for name in found))
    if rows := [(m.suite, m.case, *map(found.get, names)) for m, found in figures if found]:
        print_line()
        print_table(("suite", "case", *names), rows, title)
