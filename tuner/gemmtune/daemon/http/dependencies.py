"""The parameter types and helpers that all routes share."""

import asyncio
import time
from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, Depends, Path, Query, Request

from gemmtune.core.errors import DaemonError
from gemmtune.core.target import Target
from gemmtune.daemon.service import Service

START_WAIT_S = 120.0

_MAX_ID = (1 << 63) - 1


@dataclass(frozen=True)
class Refusal:
    """The body of every error response: one line that names the cause."""

    detail: str


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


Daemon = Annotated[Service, Depends(_service)]
Id = Annotated[int, Path(ge=0, le=_MAX_ID)]
Limit = Annotated[int, Query(ge=1, le=1000)]
Before = Annotated[int | None, Query(ge=1, le=_MAX_ID)]


def new_router() -> APIRouter:
    return APIRouter(responses={"4XX": {"model": Refusal}, 503: {"model": Refusal}})


async def started(service: Service) -> Target:
    """Wait for the tuner's target, without holding one of the threads that lookups need."""
    deadline = time.monotonic() + START_WAIT_S
    while (target := service.target()) is None:
        if time.monotonic() > deadline:
            raise DaemonError("the tuner is still starting: try again later")
        await asyncio.sleep(0.05)
    return target
