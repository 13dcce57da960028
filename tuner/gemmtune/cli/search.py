"""`gemmtune search`."""

import re
from pathlib import Path
from typing import Annotated

import typer

from gemmtune.cli import plan
from gemmtune.cli.output import DeviceOption, JsonOption, print_json, print_note, print_table
from gemmtune.core.errors import InputError

app = typer.Typer(help="Record whole spaces, and measure the search against them.")


@app.command()
def record(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="Where to write the files.")],
    sources: Annotated[
        list[str] | None,
        typer.Argument(metavar="SOURCE...", help="As for `tune`. Default: the reference problems."),
    ] = None,
    limit: Annotated[
        float, typer.Option(metavar="SECONDS", help="No candidate is begun after this.")
    ] = 3600.0,
    tokens: plan.TokensOption = None,
    backward: plan.BackwardOption = False,
    device: DeviceOption = "auto",
    as_json: JsonOption = False,
) -> None:
    """Verify and time every candidate of some problems, into files of T4 results."""
    from gemmtune.kernels.registry import all_kernels
    from gemmtune.search.lab.recording import SUFFIX, write_recording
    from gemmtune.search.lab.reference import reference_tasks
    from gemmtune.search.lab.sweep import sweep
    from gemmtune.search.limits import require_device_name, require_seconds
    from gemmtune.workloads.sources import plan as plan_tasks
    from gemmtune.workloads.sources import read_source

    require_seconds("--limit", limit)
    require_device_name(device)
    if not sources and (tokens or backward):
        raise InputError("the reference problems have their own sizes: name a SOURCE")
    options = plan.plan_options(tokens, backward=backward)
    tasks = [task for source in sources or () for task in plan_tasks(read_source(source), options)]
    tasks = list(dict.fromkeys(tasks or reference_tasks()))
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {folder}: {error.strerror}") from None

    rows: list[dict[str, object]] = []
    names: set[str] = set()
    for recording in sweep(tasks, all_kernels(), device, limit):
        task, times_us = recording.task, recording.times_us()
        if not recording.entries:
            continue
        name = re.sub(r"[^a-z0-9_]+", "-", task.label.lower()).strip("-")[:80]
        name = f"{name}-{len(rows)}" if name in names or not name else name
        names.add(name)
        write_recording(recording, folder / f"{name}{SUFFIX}")
        print_note(f"recorded {task.label}")
        rows.append(
            {
                "file": f"{name}{SUFFIX}",
                "space": recording.space,
                "timed": len(times_us),
                "failed": len(recording.entries) - len(times_us),
                "best_us": round(min(times_us.values()), 1) if times_us else None,
            }
        )
    if as_json:
        print_json(rows)
    elif rows:
        print_table(list(rows[0]), [list(row.values()) for row in rows])
    if len(rows) < len(tasks):
        print_note(f"the limit left {len(tasks) - len(rows)} of {len(tasks)} problems unrecorded")
        raise typer.Exit(1)
