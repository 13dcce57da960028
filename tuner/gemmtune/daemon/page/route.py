"""`GET /` and `GET /docs`."""

from fastapi import APIRouter, Request
from fastapi.responses import HTMLResponse

from gemmtune.daemon.http.dependencies import Daemon
from gemmtune.daemon.page.render import render, render_api

# These are headers, so that a saved copy has none of them.
_HEADERS = {"refresh": "30", "cache-control": "no-store", "x-frame-options": "deny"}

router = APIRouter(include_in_schema=False)


@router.get("/")
def page(service: Daemon) -> HTMLResponse:
    html = render(service.store.database, service.targets(), service.workers())
    return HTMLResponse(html, headers=_HEADERS)


@router.get("/docs")
def docs(request: Request) -> HTMLResponse:
    return HTMLResponse(render_api(request.app.openapi()))
