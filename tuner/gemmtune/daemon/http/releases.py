"""The routes that decide what is served: snapshots, blocks and validations."""

import dataclasses
import logging
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import Path, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import ConfigDict, Field, with_config

from gemmtune.core import snapshot as files
from gemmtune.core.collector import collector_paused
from gemmtune.daemon import blocking
from gemmtune.daemon.http.dependencies import Before, Daemon, Id, Limit, new_router, started
from gemmtune.db import snapshots, validations

Name = Annotated[str, Path(pattern=files.NAME_PATTERN)]

_FILE = {"requestBody": {"required": True, "content": {"application/json": {"schema": {}}}}}

router = new_router()
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class NewSnapshot:
    """The name of a snapshot to create."""

    name: Annotated[str, Field(pattern=files.NAME_PATTERN)]


@dataclass(frozen=True)
class WinnerBlock:
    """Why a winner is being blocked."""

    reason: blocking.Reason


@with_config(ConfigDict(extra="forbid"))  # a misspelt `snapshot` would validate other winners
@dataclass(frozen=True)
class NewValidation:
    """What to validate. The default is the current winners, on the daemon's own workloads."""

    snapshot: Annotated[str, Field(pattern=files.NAME_PATTERN)] | None = None
    workloads: list[dict[str, Any] | str] | None = None


@dataclass(frozen=True)
class ValidationPage:
    """A page of validations, newest first. Pass `next` as `before` for the following page."""

    validations: list[validations.Validation]
    next: int | None


@router.get("/v1/snapshots")
def list_snapshots(service: Daemon) -> list[snapshots.Listing]:
    """List the snapshots, newest first."""
    return snapshots.listed(service.store.database)


@router.post("/v1/snapshots", status_code=201)
def create_snapshot(service: Daemon, body: NewSnapshot) -> snapshots.Listing:
    """Save the winners that are served now as a named snapshot."""
    return snapshots.create(service.store.database, body.name)


@router.get("/v1/snapshot", response_class=Response)
def export_winners(service: Daemon) -> Response:
    """Download what is served now as a snapshot file, without storing it."""
    with collector_paused():
        content = files.encode(snapshots.capture(service.store.database, "now"))
    return Response(content, media_type="application/json")


@router.get("/v1/snapshots/{name}", response_class=Response)
def export_snapshot(service: Daemon, name: Name) -> Response:
    """Download a snapshot's file."""
    return Response(snapshots.content(service.store.database, name), media_type="application/json")


@router.put("/v1/snapshots/{name}", openapi_extra=_FILE)
async def import_snapshot(service: Daemon, name: Name, request: Request) -> snapshots.Listing:
    """Store a snapshot's file under this name. What is served does not change."""
    snapshot = await run_in_threadpool(files.decode, await request.body(), "the body")
    named = dataclasses.replace(snapshot, name=name)
    return await run_in_threadpool(snapshots.add, service.store.database, named)


@router.post("/v1/snapshots/{name}/rollback")
def roll_back(service: Daemon, name: Name) -> snapshots.Rollback:
    """Serve the snapshot's winners, and no others."""
    done = service.roll_back(name)
    log.info("rolled back to %s", name, extra={"event": "rolled_back", **vars(done)})
    return done


@router.post("/v1/winners/{winner}/block")
def block_winner(service: Daemon, winner: Id, body: WinnerBlock) -> blocking.BlockedWinner:
    """Withdraw a winner, and never let its config run on that problem again."""
    return blocking.block_winner(service.store, winner, body.reason)


@router.post("/v1/blocks")
def block_config(service: Daemon, body: blocking.NewBlock) -> blocking.BlockedConfig:
    """Never let a config run on a problem again, even one that jobs borrow or default to."""
    block = files.Block(body.problem, body.target, body.candidate)
    return blocking.block_config(service.store, block, body.reason)


@router.post("/v1/validations", status_code=202)
async def submit_validation(service: Daemon, body: NewValidation) -> validations.Validation:
    """Queue a validation, which runs whole workloads. It goes ahead of the queued problems."""
    target = await started(service)
    return await run_in_threadpool(service.validate, body.snapshot, body.workloads, target)


@router.get("/v1/validations")
def list_validations(service: Daemon, limit: Limit = 20, before: Before = None) -> ValidationPage:
    """List the validations, newest first."""
    page = validations.recent(service.store.database, limit + 1, before)
    return ValidationPage(page[:limit], page[limit - 1].id if len(page) > limit else None)


@router.get("/v1/validations/{validation}")
def show_validation(service: Daemon, validation: Id) -> validations.Validation:
    """Show a validation's state, and its verdict once it has ended."""
    return validations.show(service.store.database, validation)
