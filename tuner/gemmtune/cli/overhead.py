"""`gemmtune overhead`, which measures what the compile backend costs."""

import dataclasses
import signal
from typing import Annotated

import typer

from gemmtune.cli.output import JsonOption, print_json, print_note, print_table


def overhead(
    budget: Annotated[
        float, typer.Option(metavar="SECONDS", help="For tuning the step's six sites.")
    ] = 30.0,
    repeats: Annotated[
        int,
        typer.Option(min=1, max=99, metavar="N", help="Pairs of compiles to take the median of."),
    ] = 1,
    max_autotune: Annotated[
        bool, typer.Option(help="Time max-autotune's compile too, which takes minutes.")
    ] = True,
    as_json: JsonOption = False,
) -> None:
    """Measure what the torch.compile backend costs a training step, beside Inductor."""
    from gemmtune.bench.overhead import measure_overhead
    from gemmtune.daemon.job_request import checked_budget

    checked_budget(budget)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    measured = measure_overhead(budget, repeats, max_autotune, print_note)
    # The targets are for a GPU. A CPU runs a small step, on kernels that are only for testing.
    ok = None if measured.device == "cpu" else measured.ok
    if as_json:
        print_json({"ok": ok, **dataclasses.asdict(measured)})
    else:
        rows = [
            (
                f.name,
                f"{f.value:.3f}",
                f.unit,
                None if ok is None or not f.limit else f"{f.limit:g}",
            )
            for f in measured.figures
        ]
        print_table(
            ("what", "value", "unit", "at most"), rows, f"{measured.step}, {measured.device}"
        )
    if ok is False:
        raise typer.Exit(1)
