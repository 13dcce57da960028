"""`gemmtune tune`, which tunes a source's problems here or on a daemon."""

from __future__ import annotations

import signal
import time
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gemmtune.cli import plan
from gemmtune.cli.connection import daemon_url
from gemmtune.cli.output import DbOption, DeviceOption, JsonOption, UrlOption, print_json
from gemmtune.cli.sources import KernelsOption
from gemmtune.core import settings

if TYPE_CHECKING:
    from gemmtune.daemon.job_request import JobRequest
    from gemmtune.db.jobs import JobDetail


def tune(
    source: plan.SourceArgument,
    budget: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS", help="Search time for the whole job. Default: 10 a problem."
        ),
    ] = None,
    priority: Annotated[
        int, typer.Option(metavar="N", help="From -100 to 100. A daemon takes higher ones first.")
    ] = 0,
    tokens: plan.TokensOption = None,
    tp: plan.TpOption = 1,
    ep: plan.EpOption = 1,
    backward: plan.BackwardOption = False,
    dtype: plan.DtypeOption = None,
    load: plan.LoadOption = None,
    projections: plan.ProjectionsOption = None,
    engine: plan.EngineOption = None,
    shared_experts: plan.SharedExpertsOption = None,
    kernels: KernelsOption = None,
    url: UrlOption = None,
    db: DbOption = None,
    device: DeviceOption = "auto",
    as_json: JsonOption = False,
) -> None:
    """Tune a source's problems, here or on a daemon, and store the winners."""
    from gemmtune.cli import progress
    from gemmtune.daemon.job_request import request_body

    address = daemon_url(url, db, device)
    options = plan.plan_options(tokens, tp, ep, backward, dtype, load, projections)
    document, options = plan.read_for_engine(source, options, engine, shared_experts)
    body = request_body(source, document, options, budget, priority)
    job = tuned(body, address, db, device)
    if as_json:
        print_json(job)
    else:
        progress.print_results(job)
    progress.print_notes(job, as_json)
    if job.state != "done":
        raise typer.Exit(1)


def tuned(body: Any, address: str | None, db: str | None = None, device: str = "auto") -> JobDetail:
    """Tune a job on the daemon at `address`, or else here, and follow it to its end."""
    from gemmtune.cli.progress import follow
    from gemmtune.daemon.client import Client
    from gemmtune.daemon.job_request import read_request

    request = read_request(body)  # bad input is refused before anything is opened or sent
    if not address:
        return _tune_here(request, db, device)
    with Client(address) as client:
        return follow(lambda: client.submit(body), client.job, outlives_us=True)


def _tune_here(request: JobRequest, db: str | None, device: str) -> JobDetail:
    """Tune the job with a local service in this process, and follow it to its end."""
    from gemmtune.cli.progress import follow
    from gemmtune.daemon.scheduler import tuner_on
    from gemmtune.daemon.service import Service
    from gemmtune.db.store import Store

    def submit() -> JobDetail:
        while (target := service.target()) is None:
            time.sleep(0.05)
        return service.submit(request, target)

    def fetch(job_id: int) -> JobDetail:
        service.target()  # raises if the tuner has failed, and so would never end the job
        return service.job(job_id)

    open_tuner = tuner_on(device)
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with (
            Store(db or settings.database_url()) as store,
            Service(store, open_tuner, local=True) as service,
        ):
            return follow(submit, fetch)
    finally:
        signal.signal(signal.SIGTERM, before)
