"""`GET /`."""

from fastapi import APIRouter
from fastapi.responses import HTMLResponse

from gemmtune.daemon.page.render import render
from gemmtune.daemon.routes import Daemon

# These are headers, so that a saved copy has none of them.
_HEADERS = {"refresh": "30", "cache-control": "no-store", "x-frame-options": "deny"}

router = APIRouter(include_in_schema=False)


@router.get("/")
def page(service: Daemon) -> HTMLResponse:
    html = render(service.store.database, service.targets(), service.workers())
    return HTMLResponse(html, headers=_HEADERS)
