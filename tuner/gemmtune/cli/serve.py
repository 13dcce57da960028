"""`gemmtune serve`."""

import json
import logging
from typing import Annotated

import typer

from gemmtune.cli.output import DbOption, DeviceOption, JsonOption, print_line
from gemmtune.core import settings

DEFAULT_PORT = 4366


def serve(
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = DEFAULT_PORT,
    db: DbOption = None,
    device: DeviceOption = "auto",
    as_json: JsonOption = False,
) -> None:
    """Run the daemon: it tunes jobs and lookups' misses, and serves the winners."""
    from gemmtune.daemon import server
    from gemmtune.daemon.scheduler import tuner_on
    from gemmtune.daemon.service import Service
    from gemmtune.db.store import Store

    def announce(url: str) -> None:
        if as_json:
            print(json.dumps({"url": url}), flush=True)
        else:
            print_line(f"gemmtune is serving at {url}")

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("gemmtune.daemon").setLevel(logging.INFO)
    open_tuner = tuner_on(device)
    with server.listen(host, port) as listener, Store(db or settings.database_url()) as store:
        server.serve(Service(store, open_tuner), host, listener, announce)
