"""The FastAPI application: the routes for jobs, winners and monitoring, and error responses."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from fastapi import Body, FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from gemmtune.core.errors import GemmtuneError
from gemmtune.core.wire import ObservationRequest, ObservationResponse, describe_invalid
from gemmtune.daemon import reports
from gemmtune.daemon.http import lookup, releases
from gemmtune.daemon.http.auth import Access
from gemmtune.daemon.http.dependencies import Before, Daemon, Id, Limit, new_router, started
from gemmtune.daemon.http.middleware import Guard, refusal, refusal_of
from gemmtune.daemon.job_request import read_request
from gemmtune.daemon.page.render import render, render_api
from gemmtune.daemon.service import Service, cancel_job
from gemmtune.db import catalog, jobs
from gemmtune.db.queue import Queue

# These are headers, so that a saved copy of the page has none of them.
_PAGE_HEADERS = {"refresh": "30", "cache-control": "no-store", "x-frame-options": "deny"}
_JOB_EXAMPLES = [
    {"source": "qwen3-30b", "tokens": [16, 4096], "budget": 120},
    {"op": "grouped_mm", "dtype": "bfloat16", "groups": 64, "m": 24576, "n": 2816, "k": 2048},
]


@dataclass(frozen=True)
class Health:
    """The daemon's health.

    `tuner` is `starting` until the device is known. Lookups are answered meanwhile.
    """

    status: Literal["ok"]
    tuner: Literal["starting", "ready"]
    queue_depth: int


@dataclass(frozen=True)
class JobPage:
    """A page of jobs, newest first. Pass `next` as `before` for the following page."""

    jobs: list[jobs.Job]
    next: int | None


@dataclass(frozen=True)
class WinnerPage:
    """A page of winners, newest first. Pass `next` as `before` for the following page."""

    winners: list[catalog.Promotion]
    next: int | None


router = new_router()


def create_app(service: Service, names: frozenset[str] | None, access: Access) -> FastAPI:
    """Build the application.

    `names` are the Host names that are allowed beside loopback's. `None` allows all.
    """
    # Both of FastAPI's viewers would load their scripts from a CDN, so `/docs` is our own.
    # Behind a TLS proxy, a redirect would lead a client and its token to `http://`.
    app = FastAPI(
        title="gemmtune", version="1", docs_url=None, redoc_url=None, redirect_slashes=False
    )
    app.state.service = service
    app.include_router(lookup.router)
    app.include_router(router)
    app.include_router(releases.router)
    app.add_middleware(lookup.SharedLookups, service=service)
    app.add_middleware(Guard, names=names, access=access)
    app.add_exception_handler(GemmtuneError, _refuse_error)
    app.add_exception_handler(RequestValidationError, _refuse_invalid)
    app.add_exception_handler(400, _refuse_unreadable)
    for code in (404, 405):
        app.add_exception_handler(code, _refuse_route)
    return app


@router.post("/v1/jobs", status_code=202)
async def submit_job(
    service: Daemon, body: Annotated[Any, Body(examples=_JOB_EXAMPLES)]
) -> jobs.JobDetail:
    """Queue a problem, a list of them under `problems`, or a model's `config.json`.

    Put it, or a built-in model's name, under `source` to give `tokens`, `tp`, `ep`, `backward`,
    `dtype`, `load`, `budget`, `priority` or `name` beside it.
    """
    request = await run_in_threadpool(read_request, body)
    return await run_in_threadpool(service.submit, request, await started(service))


@router.get("/v1/jobs")
def list_jobs(service: Daemon, limit: Limit = 100, before: Before = None) -> JobPage:
    """List the jobs, newest first."""
    page = jobs.recent_jobs(service.store.database, limit + 1, before)
    return JobPage(page[:limit], page[limit - 1].id if len(page) > limit else None)


@router.get("/v1/jobs/{job}")
def show_job(service: Daemon, job: Id) -> jobs.JobDetail:
    """Show a job's progress, and each task's result so far."""
    return service.job(job)


@router.post("/v1/jobs/{job}/cancel")
def cancel(service: Daemon, job: Id) -> jobs.JobDetail:
    """Drop what is left of a job. Its trials and winners are kept."""
    return cancel_job(service.store, job)


@router.post("/v1/observations")
def observe(service: Daemon, request: ObservationRequest) -> ObservationResponse:
    """Record the loads that a job has run, which the daemon then tunes on."""
    return service.store.observe(request)


@router.get("/v1/winners")
def list_winners(service: Daemon, limit: Limit = 100, before: Before = None) -> WinnerPage:
    """List the latest winner of each problem on each target."""
    page = catalog.current_winners(service.store.database, limit + 1, before)
    return WinnerPage(page[:limit], page[limit - 1].id if len(page) > limit else None)


@router.get("/v1/status")
def status(service: Daemon) -> reports.Status:
    """Show the workers, the queue, the targets and the newest winners."""
    return reports.status(service.store, service.target(), service.workers())


@router.post("/v1/explain")
async def explain(service: Daemon, question: reports.Question) -> list[reports.Explanation]:
    """Say why each problem has its winner on the daemon's target, or why it has none."""
    target = await started(service)
    return await run_in_threadpool(reports.explain, service.store, question, target)


@router.head("/healthz", include_in_schema=False)
@router.get("/healthz")
def health(service: Daemon) -> Health:
    """Say whether the daemon is up and its tuner has started. This needs no token."""
    tuner: Literal["starting", "ready"] = "ready" if service.target() else "starting"
    return Health("ok", tuner, Queue(service.store.database).depth())


@router.get("/metrics", response_class=Response)
def metrics(service: Daemon) -> Response:
    """Export the metrics in Prometheus's text format."""
    return Response(service.metrics.exposition(), media_type=CONTENT_TYPE_LATEST)


@router.get("/", include_in_schema=False)
def page(service: Daemon) -> HTMLResponse:
    html = render(service.store.database, service.targets(), service.workers())
    return HTMLResponse(html, headers=_PAGE_HEADERS)


@router.get("/docs", include_in_schema=False)
def docs(request: Request) -> HTMLResponse:
    return HTMLResponse(render_api(request.app.openapi()))


async def _refuse_error(request: Request, error: Exception) -> Response:
    return refusal_of(error)


async def _refuse_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    route = f"{request.method} {request.scope['path'][:200]}"
    response = refusal(error.status_code, f"there is no route {route}: /docs lists them")
    response.headers.update(error.headers or {})
    return response


async def _refuse_invalid(request: Request, error: Exception) -> Response:
    assert isinstance(error, RequestValidationError)
    detail = error.errors()[0]
    if detail["type"] == "json_invalid":
        where = f"{detail['ctx']['error']} at character {detail['loc'][-1]}"
        return refusal(400, f"the body is not JSON: {where}")
    return refusal(422, describe_invalid({**detail, "loc": detail["loc"][1:] or detail["loc"]}))


async def _refuse_unreadable(request: Request, error: Exception) -> Response:
    return refusal(400, "the body is not JSON: it is not UTF-8, too deep, or has a huge number")
