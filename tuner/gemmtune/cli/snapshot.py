"""`gemmtune snapshot`: creating, comparing, moving, validating and rolling back to snapshots."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from gemmtune.cli import formatting
from gemmtune.cli.connection import daemon_url, existing, local_target, stored
from gemmtune.cli.output import (
    DbOption,
    DeviceOption,
    JsonOption,
    UrlOption,
    print_json,
    print_line,
    print_note,
    print_table,
)
from gemmtune.core import settings
from gemmtune.core.errors import InputError

if TYPE_CHECKING:
    from gemmtune.core.results import Winner
    from gemmtune.core.snapshot import Snapshot
    from gemmtune.daemon.client import Client
    from gemmtune.daemon.snapshots import LocalSnapshots
    from gemmtune.db.snapshots import Listing
    from gemmtune.db.validations import Validation, Workloads

app = typer.Typer(help="Name a set of winners, pin it, or go back to it.", rich_markup_mode=None)

NameArgument = Annotated[str, typer.Argument(metavar="NAME")]
WorkloadOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="moe|cp|JSON", help="A workload to validate with. Repeatable. Default: both."
    ),
]


@app.command()
def create(
    name: NameArgument, url: UrlOption = None, db: DbOption = None, as_json: JsonOption = False
) -> None:
    """Name the winners as they are now. GEMMTUNE_SNAPSHOT=NAME then pins them on this machine."""
    from gemmtune.core import snapshot as files

    path = files.path_of(name, db)
    with _open_snapshots(url, db, "write") as backend:
        if os.path.lexists(path) and all(known.name != name for known in backend.snapshots()):
            raise InputError(f"{path} is another database's: move it away, or choose another name")
        listing = backend.create_snapshot(name)
        _keep_copy(backend.snapshot(name), path)
    _print_kept(listing, path, as_json)


@app.command("list")
def list_(url: UrlOption = None, db: DbOption = None, as_json: JsonOption = False) -> None:
    """List the snapshots, newest first."""
    with _open_snapshots(url, db, "read") as backend:
        listings = backend.snapshots()
    if as_json:
        print_json(listings)
    elif listings:
        rows = [
            (
                s.name,
                s.winners,
                "yes" if s.validated else "no",
                formatting.moment(s.created_at),
                s.digest[: formatting.KEY_DIGITS],
            )
            for s in listings
        ]
        print_table(("snapshot", "winners", "validated", "created", "digest"), rows)
    else:
        print_line("No snapshots yet: `gemmtune snapshot create NAME` makes one.")


@app.command()
def diff(
    before: Annotated[str, typer.Argument(metavar="NAME|FILE")],
    after: Annotated[
        str | None, typer.Argument(metavar="[NAME|FILE]", help="Default: the winners now.")
    ] = None,
    url: UrlOption = None,
    db: DbOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show the problems whose kernels or blocks differ."""
    from gemmtune.core import snapshot as files
    from gemmtune.daemon import snapshots

    def side(name: str | None) -> Snapshot:
        if name is not None and (os.path.isfile(name) or os.sep in name):
            return files.read(Path(name))
        with _open_snapshots(url, db, "read") as backend:
            return backend.snapshot(name)

    sides = side(before), side(after)
    changes, blocks = snapshots.diff(*sides), snapshots.diff_blocks(*sides)
    if as_json:
        print_json([*changes, *blocks])
        return
    if changes:
        rows = [
            (
                formatting.shape(either.problem),
                either.target.device.name,
                *_side(c.before),
                *_side(c.after),
            )
            for c in changes
            if (either := c.before or c.after)
        ]
        print_table(("problem", "device", before, "us", after or "now", "us"), rows)
    if blocks:
        names = {"before": before, "after": after or "now"}
        blocked = [
            (
                formatting.shape(c.block.problem),
                c.block.target.device.name,
                c.block.candidate.describe(),
                names[c.only],
            )
            for c in blocks
        ]
        print_table(("problem", "device", "blocked", "only in"), blocked)
    if not (changes or blocks):
        print_line("No difference.")


@app.command()
def export(
    name: NameArgument,
    file: Annotated[
        str | None,
        typer.Argument(metavar="[FILE]", help="Default: where GEMMTUNE_SNAPSHOT=NAME looks."),
    ] = None,
    url: UrlOption = None,
    db: DbOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write a snapshot as one file, which a job can pin with no daemon and no database."""
    from gemmtune.core import snapshot as files

    path = Path(file) if file else files.path_of(name, db)
    if file and (file.endswith(os.sep) or os.path.isdir(file)):
        path /= f"{name}.json"
    with _open_snapshots(url, db, "read") as backend:
        files.write(backend.snapshot(name), path)
        listing = next(known for known in backend.snapshots() if known.name == name)
    _print_kept(listing, path, as_json)


@app.command("import")
def import_(
    file: Annotated[Path, typer.Argument(metavar="FILE")],
    name: Annotated[str | None, typer.Option(help="Default: the name in the file.")] = None,
    url: UrlOption = None,
    db: DbOption = None,
    as_json: JsonOption = False,
) -> None:
    """Keep an exported snapshot. Its winners are served only after `rollback`."""
    from gemmtune.core import snapshot as files

    snapshot = files.read(file)
    snapshot = dataclasses.replace(snapshot, name=name or snapshot.name)
    path = files.path_of(snapshot.name, db)
    files.check_free(snapshot, path)
    with _open_snapshots(url, db, "create") as backend:
        listing = backend.add_snapshot(snapshot)
    _keep_copy(snapshot, path)
    _print_kept(listing, path, as_json)


@app.command()
def rollback(
    name: NameArgument, url: UrlOption = None, db: DbOption = None, as_json: JsonOption = False
) -> None:
    """Serve a snapshot's winners and no others. Jobs switch at their next refresh."""
    with _open_snapshots(url, db, "write") as backend:
        done = backend.roll_back(name)
    if as_json:
        print_json(done)
    else:
        kinds = "kept", "restored", "blocked", "withdrawn"
        counts = ", ".join(f"{getattr(done, kind)} {kind}" for kind in kinds)
        print_line(f"Rolled back to {name}. Winners: {counts}.")
        if done.held_back:
            print_line(
                f"{done.held_back} are held back until they are validated. Meanwhile their "
                "problems keep a validated winner, if they have one."
            )
        if done.stale:
            print_line(
                f"{done.stale} are from before an upgrade. Jobs on the new versions do not get "
                "them until a daemon has checked them again."
            )
        if done.undo:
            print_line(f"To undo it: gemmtune snapshot rollback {done.undo}")


@app.command()
def validate(
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="Default: the winners now.")
    ] = None,
    workload: WorkloadOption = None,
    url: UrlOption = None,
    db: DbOption = None,
    device: DeviceOption = "auto",
    as_json: JsonOption = False,
) -> int:
    """Launch every winner in a workload. Mark the winners that pass, and block any at fault."""

    workloads = workloads_of(workload) if workload else None
    if address := daemon_url(url, db, device):
        validation = _validate_on(address, name, workloads)
    else:
        validation = _validate_here(db, device, name, workloads)
    if as_json:
        print_json(validation)
    else:
        print_line(formatting.validation(validation))
        for winner in validation.verdict.blocked if validation.verdict else ():
            print_line(
                f"Blocked {winner.candidate.describe()} on {formatting.shape(winner.problem)}."
            )
    return 0 if validation.state == "passed" else 1


def workloads_of(texts: list[str]) -> Workloads:
    """Parse the values of `--workload`, each a name or JSON."""
    from gemmtune.daemon.validation.workloads import checked_workloads

    try:
        entries = [json.loads(text) if text.lstrip().startswith("{") else text for text in texts]
    except (ValueError, RecursionError) as error:
        raise InputError(f"a workload is not JSON: {error}") from None
    return checked_workloads(entries)


def _validate_on(address: str, name: str | None, workloads: Workloads | None) -> Validation:
    """Queue a validation on a daemon, and wait for it to end."""
    from gemmtune.daemon.client import Client

    with Client(address) as client:
        validation = client.validate(name, workloads)
        print_note(f"Validation {validation.id} is queued, and goes on if this is interrupted.")
        while validation.finished_at is None:
            time.sleep(0.5)
            validation = client.validation(validation.id)
    return validation


def _validate_here(
    db: str | None, device: str, name: str | None, workloads: Workloads | None
) -> Validation:
    """Run a validation from this process, directly on the database."""
    from gemmtune.daemon.scheduler import worker_name
    from gemmtune.daemon.validation import runner
    from gemmtune.daemon.validation.launch import Launcher
    from gemmtune.daemon.validation.workloads import DEFAULT_WORKLOADS
    from gemmtune.db import validations

    with existing(db) as store:
        database, target, worker = store.database, local_target(device), worker_name()
        number = validations.submit(
            database, target.device, "local", workloads or DEFAULT_WORKLOADS, name, worker
        )
        if claimed := validations.claim(database, worker, target.device, only=number):
            try:
                runner.run(
                    store, claimed, worker, target, Launcher.on(device, target), threading.Event()
                )
            except KeyboardInterrupt:
                validations.finish(
                    database, number, worker, validations.Verdict("error", "interrupted")
                )
                raise
        return validations.show(database, number)


@contextlib.contextmanager
def _open_snapshots(
    url: str | None, db: str | None, need: Literal["read", "write", "create"]
) -> Iterator[LocalSnapshots | Client]:
    """Open the daemon's snapshots or the database's. Only `create` may make a new database."""
    from gemmtune.daemon.client import Client
    from gemmtune.daemon.snapshots import LocalSnapshots
    from gemmtune.db.store import Store

    if address := daemon_url(url, db):
        with Client(address) as client:
            yield client
    elif need == "read":
        with stored(db) as (store, _):
            yield LocalSnapshots(store.database)
    else:
        with Store(db or settings.database_url()) if need == "create" else existing(db) as store:
            yield LocalSnapshots(store.database)


def _keep_copy(snapshot: Snapshot, path: Path) -> None:
    """Write the file through which GEMMTUNE_SNAPSHOT=NAME finds a stored snapshot."""
    from gemmtune.core import snapshot as files

    try:
        files.write(snapshot, path)
    except InputError as error:
        raise InputError(
            f"{error}; it is stored all the same, so `gemmtune snapshot export {snapshot.name} "
            "FILE` gives its file"
        ) from None


def _side(winner: Winner | None) -> tuple[str | None, str | None]:
    """One side's cells in a diff: the winner's config and its time."""
    if winner is None:
        return None, None
    return winner.candidate.describe(), formatting.microseconds(winner.time_us)


def _print_kept(listing: Listing, path: Path, as_json: bool) -> None:
    if as_json:
        print_json(vars(listing) | {"file": str(path)})
    else:
        print_line(f"The snapshot {listing.name} has {listing.winners} winners, and is in {path}")
