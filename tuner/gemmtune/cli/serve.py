"""`gemmtune serve`, which runs the daemon."""

import contextlib
import enum
import json
import math
from pathlib import Path
from typing import Annotated, Any

import typer

from gemmtune.cli import config
from gemmtune.cli.output import DbOption, JsonOption, print_line
from gemmtune.cli.snapshot import WorkloadOption, workloads_of
from gemmtune.cli.sources import KernelsOption
from gemmtune.core import settings
from gemmtune.core.errors import InputError

DEFAULT_PORT = 4366


class Served(enum.StrEnum):
    all = "all"
    validated = "validated"


class LogFormat(enum.StrEnum):
    text = "text"
    json = "json"


def _file(meaning: str) -> Any:
    return typer.Option(metavar="FILE", help=meaning)


def _period(meaning: str) -> Any:
    return typer.Option(
        min=0, max=100_000, metavar="N", callback=_not_nan, help=f"{meaning} 0 is never."
    )


def _not_nan(value: float) -> float:
    if math.isnan(value):  # click finds it inside every range
        raise typer.BadParameter("nan is not a number")
    return value


def serve(
    settings_file: Annotated[
        Path | None,
        typer.Option(
            "--config",
            metavar="FILE",
            envvar="GEMMTUNE_CONFIG",
            is_eager=True,
            callback=config.apply,
            help="TOML, with a key for any of these flags.",
        ),
    ] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The port. 0 takes a free one.")
    ] = DEFAULT_PORT,
    db: DbOption = None,
    device: Annotated[
        str,
        typer.Option(metavar="DEVICES", help="Where to tune: auto, cpu, cuda:0 or cuda:0,cuda:1."),
    ] = "auto",
    python: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH", help="Tune in this interpreter's environment. Repeatable."),
    ] = None,
    kernels: KernelsOption = None,
    ray: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="Tune on a Ray cluster's GPUs: HOST:PORT, or auto."),
    ] = None,
    share_gpu: Annotated[
        bool,
        typer.Option(
            "--share-gpu", envvar="GEMMTUNE_SHARE_GPU", help="Tune even while others use the GPU."
        ),
    ] = False,
    read_token_file: Annotated[
        Path | None, _file("A token for reading. Default: GEMMTUNE_READ_TOKEN.")
    ] = None,
    write_token_file: Annotated[
        Path | None, _file("A token for writing. Default: GEMMTUNE_WRITE_TOKEN.")
    ] = None,
    tls_cert: Annotated[Path | None, _file("A PEM certificate, to serve HTTPS.")] = None,
    tls_key: Annotated[Path | None, _file("Its key, if that is in another file.")] = None,
    trusted_network: Annotated[
        bool,
        typer.Option(
            "--trusted-network",
            help="Take tokens without TLS off loopback: a proxy or a private network covers them.",
        ),
    ] = False,
    served: Annotated[
        Served | None,
        typer.Option(
            "--serve",
            case_sensitive=False,
            help="Which winners to serve. The database keeps the choice, which starts as all.",
        ),
    ] = None,
    validate_winners: Annotated[
        bool, typer.Option("--validate-winners", help="Validate new winners.")
    ] = False,
    validate_hours: Annotated[float, _period("Hours between validations.")] = 0,
    workload: WorkloadOption = None,
    recheck_days: Annotated[float, _period("Days until a winner is checked again, when idle.")] = 7,
    keep_days: Annotated[float, _period("Days until old trials and jobs are pruned.")] = 30,
    log_format: Annotated[
        LogFormat,
        typer.Option(case_sensitive=False, help="The format of the log on standard error."),
    ] = LogFormat.text,
    as_json: JsonOption = False,
) -> None:
    """Run the daemon: it tunes jobs and lookups' misses, and serves the winners."""
    from gemmtune.daemon import logs
    from gemmtune.daemon.fleet.fleet import on_this_machine
    from gemmtune.daemon.fleet.ray_cluster import on_ray
    from gemmtune.daemon.http import server
    from gemmtune.daemon.http.auth import Access, token_of
    from gemmtune.daemon.maintenance import DAY_S, HOUR_S, Policy
    from gemmtune.daemon.service import Service
    from gemmtune.db.store import Store

    def announce(url: str) -> None:
        if as_json:
            print(json.dumps({"url": url}), flush=True)
        else:
            print_line(f"gemmtune is serving at {url}")

    if tls_key and not tls_cert:
        raise InputError("--tls-key needs a certificate: give --tls-cert too")
    tls = (tls_cert.expanduser(), (tls_key or tls_cert).expanduser()) if tls_cert else None
    tokens = token_of("read", read_token_file), token_of("write", write_token_file)
    access = Access(*tokens, tls, trusted_network)
    validated_only = None if served is None else served is Served.validated
    if ray is not None and (validated_only or validate_winners or validate_hours):
        raise InputError("validations run on the daemon's own GPUs: leave them or --ray out")
    if validated_only and len(python or ()) > 1:
        raise InputError("only the first --python is validated: give one, or use --serve all")
    policy = Policy(
        validated_only,
        validate_winners,
        validate_hours * HOUR_S,
        workloads_of(workload or ["moe", "cp"]) if ray is None else (),
        recheck_days * DAY_S,
        keep_days * DAY_S,
    )
    logs.configure(log_format is LogFormat.json)
    database = db or settings.database_url()
    if ray is not None and device != "auto":
        raise InputError("Ray chooses the GPUs: leave out --ray or --device")
    where = (
        contextlib.nullcontext(on_this_machine(device, database, python or (), share_gpu=share_gpu))
        if ray is None
        else on_ray(ray, python or (), share_gpu=share_gpu)
    )
    with (
        server.listen(host, port, access) as listener,
        where as fleet,
        Store(database) as store,
    ):
        server.serve(Service(store, fleet, policy), host, listener, access, announce)
