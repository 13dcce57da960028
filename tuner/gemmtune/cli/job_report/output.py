"""The report in the terminal, and as JSON."""

import dataclasses
import json
import os
from collections.abc import Iterator
from pathlib import Path

from gemmtune.cli.formatting import microseconds
from gemmtune.cli.job_report.merging import JobReport, LayerRow, SiteRow
from gemmtune.cli.output import print_note, print_table
from gemmtune.core.errors import InputError
from gemmtune.core.target import CPU

MODULES_NAMED = 3  # of the eager `nn.Linear` modules

_COLUMNS = ("module", "work", "shape (MxNxK)", "calls", "kernel")
_TIME_COLUMNS = ("us", "stock us", "saved ms")


def show(report: JobReport) -> None:
    """Print the report on standard error."""
    if not report.sites:
        print_note(
            "gemmtune: no GEMM reached gemmtune. It takes grouped GEMMs, transformers' experts, "
            "and the GEMMs of a compiled model."
        )
        return
    reasons = list(dict.fromkeys(row.reason for row in report.sites if row.reason))
    has_times = any(row.time_us for row in report.sites)
    columns = _COLUMNS + _TIME_COLUMNS * has_times
    rows = [cells[: len(columns)] for cells in _cells(report, reasons)]
    ranks = f", over {report.ranks} ranks" if report.ranks > 1 else ""
    print_note("")
    print_table(columns, rows, f"gemmtune: the job's GEMMs{ranks}", stderr=True)
    for number, reason in enumerate(reasons, 1):
        print_note(f"[{number}] Left to torch: {reason}")
    if linears := [linear.module for linear in report.eager_linears]:
        more = len(linears) - MODULES_NAMED
        names = ", ".join(linears[:MODULES_NAMED]) + (f" and {more} more" if more > 0 else "")
        print_note(f"Left to torch and not counted, as is any eager nn.Linear: {names}")
    if any(row.kernel for row in report.sites):
        print_note(_total(report))
    if has_times and CPU.name in report.devices:
        print_note("These times are a CPU's, where gemmtune is slow. They say nothing about a GPU.")


def _cells(report: JobReport, reasons: list[str]) -> Iterator[list[object]]:
    """The table's rows. A layer comes before its GEMMs, and a module is named once."""
    layers, named = list(report.layers), None
    for site in report.sites:
        its = [it for it in layers if (it.module, it.backward) == (site.module, site.backward)]
        layers = [it for it in layers if it not in its]
        rows: list[SiteRow | LayerRow] = [*its, site]
        for row in rows:
            module, named = "" if row.module == named else row.module or None, row.module
            saved = None if row.saved_s is None else f"{1000 * row.saved_s / report.ranks:,.1f}"
            times = microseconds(row.time_us), microseconds(row.stock_us), saved
            yield [module, *_described(row, reasons), *times]


def _described(row: SiteRow | LayerRow, reasons: list[str]) -> tuple[str, ...]:
    calls, direction = f"{row.calls:,}", "backward" if row.backward else "forward"
    if isinstance(row, LayerRow):
        return f"whole layer, {direction}", "", calls, "fused"
    if row.reason:
        return (
            f"{row.op}, {direction}",
            row.shape,
            calls,
            f"torch [{reasons.index(row.reason) + 1}]",
        )
    work = f"- {row.work or direction}" if row.in_layer else row.work or direction
    return work, row.shape, calls, str(row.timed_kernel or row.kernel)


def _total(report: JobReport) -> str:
    has_other_gemms = any(row.kernel and not row.in_layer for row in report.sites)
    if not has_other_gemms and not any(layer.stock for layer in report.layers):
        return "No saving is known: stock torch has no expert layer for quantised weights."
    if report.saved_s is None:
        return (
            "No saving is known: `gemmtune run --tune` tunes after the job, and times stock torch."
        )
    amount = abs(report.saved_s)
    span = f"{amount:,.2f} s" if amount >= 1 else f"{1000 * amount:,.1f} ms"
    verb = "saves" if report.saved_s >= 0 else "loses"
    line = f"Against stock torch, a run of this job {verb} {span}" + " a rank" * (report.ranks > 1)
    if stocks := sorted({layer.stock for layer in report.layers if layer.stock and layer.stock_us}):
        line += f" (stock layer: {'; '.join(stocks)})"
    untimed = f" That leaves out {report.untimed_calls:,} calls that were not timed."
    return f"{line}.{untimed if report.untimed_calls else ''}"


def check_writable(path: Path) -> None:
    """Raise `InputError` now if the report could not be written when the job ends."""
    path = path.expanduser()
    if path.is_dir():
        raise InputError(f"{path} is a folder: name a file for the report")
    if not path.parent.is_dir():
        raise InputError(f"there is no folder {path.parent} for the report: make it first")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InputError(f"cannot write the report {path}: permission denied")


def write(report: JobReport, path: Path) -> None:
    """Write the report as JSON. Raises `InputError` if it cannot."""
    data = dataclasses.asdict(dataclasses.replace(report, tallies=()))
    del data["tallies"]
    try:
        path.expanduser().write_text(json.dumps(data, indent=2) + "\n")
    except OSError as error:
        raise InputError(f"cannot write the report {path}: {error.strerror}") from None
