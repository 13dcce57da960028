"""`gemmtune validate moe` and `gemmtune validate cp`."""

from __future__ import annotations

import contextlib
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from gemmtune.cli.output import JsonOption, print_json, print_line, print_table

if TYPE_CHECKING:
    from gemmtune.validate import CpReport, Report

app = typer.Typer(
    help="Check a compiled, distributed workload against one process.", rich_markup_mode=None
)

WorldOption = Annotated[int, typer.Option("--world", metavar="N", help="How many ranks to run.")]
DeviceOption = Annotated[
    str,
    typer.Option(
        "--device", metavar="DEVICE", help="auto, cpu, cuda, or cuda:N for all ranks on one GPU."
    ),
]
BackendOption = Annotated[
    str | None,
    typer.Option(
        "--backend",
        metavar="NAME",
        help="gemmtune, inductor or aot_eager. Default: gemmtune on a GPU, aot_eager on a CPU.",
    ),
]
TimeoutOption = Annotated[
    float, typer.Option("--timeout", metavar="SECONDS", help="Fail if the ranks take longer.")
]


@app.command()
def moe(
    source: Annotated[
        str | None,
        typer.Argument(
            metavar="[SOURCE]",
            help="A built-in model, a config.json or a problem file. Default: dsv2-lite on a GPU, "
            "a small layer on a CPU.",
        ),
    ] = None,
    world: WorldOption = 2,
    tokens: Annotated[
        int | None,
        typer.Option(metavar="N", help="Tokens on each rank. Default: 4096 on a GPU, 32 on a CPU."),
    ] = None,
    steps: Annotated[int, typer.Option(metavar="N", help="Optimizer steps.")] = 5,
    local_map: Annotated[
        str,
        typer.Option(metavar="HOW", help="traced through, as a higher-order op, or both."),
    ] = "both",
    scaling: Annotated[
        str | None,
        typer.Option(
            metavar="BLOCK",
            help="Freeze the experts in FP8, scaled by 128x128, channel or tensor, or in mxfp4. "
            "Default: as the source has them.",
        ),
    ] = None,
    device: DeviceOption = "auto",
    backend: BackendOption = None,
    timeout: TimeoutOption = 900,
    as_json: JsonOption = False,
) -> int:
    """Train a compiled mixture-of-experts layer under expert parallelism, and check each step."""
    from gemmtune import validate
    from gemmtune.validate.moe.shapes import with_source
    from gemmtune.workloads.sources import read_source

    spec = validate.MoeSpec(
        world=world,
        tokens=tokens,
        steps=steps,
        local_map=local_map,
        scaling=scaling,  # type: ignore[arg-type]
        device=device,
        backend=backend,
        timeout_s=timeout,
    )
    if source is not None:
        spec = with_source(spec, read_source(source))
    with _progress_shown():
        report = validate.validate_moe(spec)
    if not as_json:
        model = report.model
        _print_heading(
            report,
            f"Expert parallelism, {model.name}: hidden {model.hidden}, {model.experts} experts, "
            f"top-{model.top_k}, {report.tokens} tokens a rank, {model.dtype}"
            + (f", experts scaled by {report.scaling.describe()}" if report.scaling else ""),
        )
    return _finish(report, as_json)


@app.command()
def cp(
    docs: Annotated[
        str | None,
        typer.Option(metavar="N,N,...", help="Document lengths. Default: a mix of long and short."),
    ] = None,
    world: WorldOption = 2,
    balancer: Annotated[
        str,
        typer.Option(
            metavar="NAME", help="per-document, none, head-tail, torch-per-document or round-robin."
        ),
    ] = "per-document",
    device: DeviceOption = "auto",
    backend: BackendOption = None,
    timeout: TimeoutOption = 900,
    as_json: JsonOption = False,
) -> int:
    """Check FlexAttention under context parallelism, and compare load balancers."""
    from gemmtune import validate
    from gemmtune.workloads.fields import listed

    spec = validate.CpSpec(
        docs=None if docs is None else listed(docs, "--docs"),  # type: ignore[arg-type]
        world=world,
        balancer=balancer,
        device=device,
        backend=backend,
        timeout_s=timeout,
    )
    with _progress_shown():
        report = validate.validate_cp(spec)
    if not as_json:
        tokens = f"{sum(report.docs)} tokens in {len(report.docs)} documents"
        _print_heading(report, f"Context parallelism, {tokens}, balancer {report.balancer}")
        _print_layouts(report)
    return _finish(report, as_json)


@contextlib.contextmanager
def _progress_shown() -> Iterator[None]:
    """Show the validation's log while the block runs, since a long compile looks like a hang."""
    log, handler = logging.getLogger("gemmtune.validate"), logging.StreamHandler()
    level = log.level
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


def _print_heading(report: Report, what: str) -> None:
    print_line(what)
    print_line(
        f"World {report.world} over {report.transport} on {report.device}; torch {report.torch}, "
        f"backend {report.backend}"
    )
    print_line()


def _print_layouts(report: CpReport) -> None:
    """Print how evenly each balancer spreads the work, and which one is recommended."""
    usable = [layout for layout in report.layouts if not layout.unavailable]
    rows = [
        (
            layout.balancer,
            f"{max(layout.work_per_rank) * report.world / sum(layout.work_per_rank):.2f}x",
            _listed(layout.work_per_rank),
            _listed(layout.blocks_per_rank),
            _listed(layout.time_us_per_rank),
        )
        for layout in usable
    ]
    columns = ("balancer", "max/mean", "work per rank", "blocks per rank", "us per rank")
    print_table(columns, rows)
    for layout in report.layouts:
        if layout.unavailable:
            print_line(f"Not compared: {layout.unavailable}")
    print_line(f"Recommended: {report.recommended}, {report.recommended_because}")
    print_line()


def _listed(values: Sequence[float]) -> str | None:
    return " ".join(f"{value:.0f}" for value in values) or None


def _finish(report: Report, as_json: bool) -> int:
    """Print the report's checks, and return the exit status."""

    if as_json:
        print_json(report)
    else:
        width = max(len(check.name) for check in report.checks)
        for check in report.checks:
            print_line(f"{check.status:7}  {check.name:{width}}  {check.detail}")
        print_line()
        for warning in report.warnings:
            print_line(f"Warning: {warning}")
        counts = Counter(check.status for check in report.checks)
        summary = ", ".join(f"{count} {status}" for status, count in counts.items())
        print_line(f"{'OK' if report.ok else 'FAILED'}: {summary}, in {report.seconds:g} s")
    return 0 if report.ok else 1
