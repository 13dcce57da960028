"""`gemmtune cancel` and `gemmtune copy-db`."""

from typing import Annotated

import typer

from gemmtune.cli.connection import daemon_url, existing
from gemmtune.cli.output import DbOption, JsonOption, UrlOption, print_json, print_line

_MAX_ID = (1 << 63) - 1


def cancel(
    job: Annotated[int, typer.Argument(min=1, max=_MAX_ID, help="A job that `status` lists.")],
    url: UrlOption = None,
    db: DbOption = None,
    as_json: JsonOption = False,
) -> None:
    """Cancel what is left of a job. Its trials and winners are kept."""
    from gemmtune.daemon.client import Client
    from gemmtune.daemon.service import cancel_job

    if address := daemon_url(url, db):
        with Client(address) as client:
            detail = client.cancel(job)
    else:
        with existing(db) as store:
            detail = cancel_job(store, job)
    if as_json:
        print_json(detail)
    else:
        dropped = sum(result.state == "cancelled" for result in detail.results)
        print_line(f"Job {job} has ended, with {dropped} of its {detail.total} problems cancelled.")


def copy_db(
    source: Annotated[str, typer.Argument(metavar="FROM", help="A database URL.")],
    destination: Annotated[str, typer.Argument(metavar="TO", help="An empty database's URL.")],
    as_json: JsonOption = False,
) -> None:
    """Copy a whole database into an empty one, such as SQLite into PostgreSQL."""
    from gemmtune.db.copying import copy
    from gemmtune.db.store import Store

    with existing(source, writable=False) as reader:
        reader.database.check()
        with Store(destination) as writer:
            counts = copy(reader.database, writer.database)
    if as_json:
        print_json(counts)
    else:
        copied = ", ".join(f"{counts[t]} {t}" for t in ("winners", "trials", "jobs", "snapshots"))
        print_line(f"Copied {copied} to {writer.database.name}.")
