"""`gemmtune report` and `gemmtune dashboards`."""

import contextlib
import os
import secrets
from importlib import resources
from pathlib import Path
from typing import Annotated

import typer

from gemmtune.cli.connection import daemon_url, existing
from gemmtune.cli.output import DbOption, JsonOption, UrlOption, print_json, print_line
from gemmtune.core.errors import DaemonError, InputError


def report(
    path: Annotated[Path, typer.Argument(metavar="FILE")] = Path("gemmtune-report.html"),
    url: UrlOption = None,
    db: DbOption = None,
    as_json: JsonOption = False,
) -> None:
    """Save the winners, searches, loads and jobs as one HTML file that needs no network."""
    from gemmtune.daemon.client import Client
    from gemmtune.daemon.page.render import OPENING, render

    if address := daemon_url(url, db):
        with Client(address) as client:
            html = client.page()
        if not html.startswith(OPENING):
            raise DaemonError(f"{client.name} is not a gemmtune daemon: correct the URL")
    else:
        with existing(db, writable=False) as store:
            html = render(store.database)
    path = Path(os.path.realpath(os.path.expanduser(path)))
    _replace(path, html, OPENING)
    _print_path(path, as_json)


def dashboards(as_json: JsonOption = False) -> None:
    """Print the folder that holds the Grafana dashboards and the Prometheus files."""
    _print_path(Path(str(resources.files("gemmtune") / "dashboards")).resolve(), as_json)


def _replace(path: Path, content: bytes, opening: bytes) -> None:
    """Write the file atomically. Only an empty file, or one with this `opening`, is replaced."""
    draft = path.parent / f".{secrets.token_hex(8)}.draft"
    try:
        if path.exists() and not (path.is_file() and _start(path, len(opening)) in (b"", opening)):
            raise InputError(f"{path} is not a report: move it away, or name another file")
        draft.write_bytes(content)
        draft.replace(path)
    except OSError as error:
        raise InputError(f"cannot write the report {path}: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _start(path: Path, length: int) -> bytes:
    with path.open("rb") as file:
        return file.read(length)


def _print_path(path: Path, as_json: bool) -> None:
    if as_json:
        print_json({"path": str(path)})
    else:
        print_line(str(path))
