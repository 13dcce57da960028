"""`gemmtune serve`."""

import contextlib
import json
import logging
from typing import Annotated

import typer

from gemmtune.cli.output import DbOption, JsonOption, print_line
from gemmtune.core import settings
from gemmtune.core.errors import InputError

DEFAULT_PORT = 4366


def serve(
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = DEFAULT_PORT,
    db: DbOption = None,
    device: Annotated[
        str,
        typer.Option(metavar="DEVICES", help="Where to tune: auto, cpu, cuda:0 or cuda:0,cuda:1."),
    ] = "auto",
    python: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH", help="Tune in this interpreter's environment. Repeatable."),
    ] = None,
    ray: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="Tune on every GPU of this Ray cluster, or of auto."),
    ] = None,
    share_gpu: Annotated[
        bool,
        typer.Option(
            "--share-gpu", envvar="GEMMTUNE_SHARE_GPU", help="Tune even while others use the GPU."
        ),
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Run the daemon: it tunes jobs and lookups' misses, and serves the winners."""
    from gemmtune.daemon import server
    from gemmtune.daemon.fleet.cluster import on_ray
    from gemmtune.daemon.fleet.fleet import on_this_machine
    from gemmtune.daemon.service import Service
    from gemmtune.db.store import Store

    def announce(url: str) -> None:
        if as_json:
            print(json.dumps({"url": url}), flush=True)
        else:
            print_line(f"gemmtune is serving at {url}")

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("gemmtune.daemon").setLevel(logging.INFO)
    database = db or settings.database_url()
    share_gpu = share_gpu or "/gemmtune-demo-" in database  # someone is waiting for the demo
    if ray is not None and device != "auto":
        raise InputError("Ray chooses the GPUs: leave out --ray or --device")
    where = (
        contextlib.nullcontext(on_this_machine(device, database, python or (), share_gpu=share_gpu))
        if ray is None
        else on_ray(ray, python or (), share_gpu=share_gpu)
    )
    with server.listen(host, port) as listener, where as layout, Store(database) as store:
        server.serve(Service(store, layout), host, listener, announce)
