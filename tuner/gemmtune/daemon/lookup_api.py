"""`POST /v1/lookup`, which every rank of a job sends at the same moment, and waits 200 ms for."""

import asyncio
import dataclasses
import json
import time
from collections.abc import Awaitable, Callable, Coroutine, Hashable
from typing import Any, Generic, TypeVar

from fastapi import Request, Response
from fastapi.routing import APIRoute

from gemmtune.core.wire import Answer, LookupRequest, LookupResponse
from gemmtune.daemon.routes import Daemon, new_router
from gemmtune.db.recall import Entries

T = TypeVar("T")


class Sharing(Generic[T]):
    """Equal requests share one piece of work, but never one that began before they came."""

    def __init__(self) -> None:
        self._running: dict[Hashable, asyncio.Task[T]] = {}
        self._waiting: dict[Hashable, asyncio.Task[T]] = {}

    async def share(self, key: Hashable, work: Callable[[], Awaitable[T]]) -> T:
        if key not in self._waiting:
            self._waiting[key] = asyncio.create_task(self._in_turn(key, work))
        return await asyncio.shield(self._waiting[key])

    async def _in_turn(self, key: Hashable, work: Callable[[], Awaitable[T]]) -> T:
        if earlier := self._running.get(key):
            await asyncio.wait([earlier])
        self._running[key] = self._waiting.pop(key)
        try:
            return await work()
        finally:
            del self._running[key]


class _SharedRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def shared(http: Request) -> Response:
            async def work() -> tuple[Request, Response]:
                return http, await handle(http)

            started, state = time.perf_counter(), http.app.state
            key = http.state.right, await http.body()
            first, response = await state.lookups.share(key, work)
            if first is not http:
                elapsed_s = time.perf_counter() - started
                state.service.metrics.count_lookup(first.state.answered, elapsed_s)
            return Response(response.body, media_type=response.media_type)

        return shared


router = new_router()
router.route_class = _SharedRoute


@router.post("/v1/lookup", response_model=LookupResponse)
def lookup(service: Daemon, request: LookupRequest, http: Request) -> Response:
    """The winners that hold on the client's target. A miss says why, and is queued once."""
    if http.state.right != "write":
        request = dataclasses.replace(request, queue=False)
    http.state.answered = answered = service.lookup(request)
    answers = ",".join(map(_encode, answered.answers))
    body = f'{{"answers":[{answers}],"stamp":{json.dumps(answered.stamp)}}}'
    return Response(body, media_type="application/json")


def _encode(answer: Answer) -> str:
    held = answer.winners if isinstance(answer.winners, Entries) else Entries(answer.winners)
    head = json.dumps({"hit": answer.hit, "reason": answer.reason, "job": answer.job})
    return f'{head[:-1]},"winners":{held.json}}}'
