"""`POST /v1/lookup`, and its fast path.

Many clients may send the same lookup at the same moment, and each waits only 200 ms.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, TypeVar

from fastapi import Request, Response
from pydantic_core import from_json
from starlette.types import ASGIApp, Receive, Scope, Send

from gemmtune.core.errors import GemmtuneError, InputError
from gemmtune.core.target import Target
from gemmtune.core.wire import MAX_QUERIES, LookupRequest, LookupResponse, from_data
from gemmtune.daemon.backlog import Handover
from gemmtune.daemon.http.dependencies import Daemon, new_router
from gemmtune.daemon.http.middleware import refusal_of, replay
from gemmtune.daemon.parse_cache import ParseCache
from gemmtune.daemon.service import Service
from gemmtune.db.lookup import Reply

READERS = 4  # threads of their own, so that no slow route or write is ever ahead of a hit
SMALL_BYTES = 64 << 10  # read on the event loop, which costs less than going to a thread

_PATH = "/v1/lookup"
_readers = ThreadPoolExecutor(READERS, "lookup")

T = TypeVar("T")


class Sharing(Generic[T]):
    """Lets requests with equal keys share one run of their work.

    A request never joins a run that has already begun, whose result could be stale.
    """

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


class SharedLookups:
    """Middleware that answers lookups ahead of FastAPI's routing, and equal ones together.

    It must come after the guard, which gives it each body whole. A body that it cannot read goes on
    to the route, which takes other encodings too, and names what is wrong.
    """

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._service = app, service
        self._sharing: Sharing[tuple[Reply, Response] | None] = Sharing()
        self._targets = ParseCache(Target)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or (scope["method"], scope["path"]) != ("POST", _PATH):
            return await self._app(scope, receive, send)
        started, body = time.perf_counter(), (await receive())["body"]
        may_queue = scope["state"]["right"] == "write"
        try:
            done = await self._sharing.share((may_queue, body), lambda: self._work(body, may_queue))
        except GemmtuneError as error:
            return await refusal_of(error)(scope, receive, send)
        if done is None:
            return await self._app(scope, replay(body, receive), send)
        reply, response = done
        self._service.metrics.count_lookup(reply.bare, time.perf_counter() - started)
        return await response(scope, receive, send)

    async def _work(self, body: bytes, may_queue: bool) -> tuple[Reply, Response] | None:
        """Answer a body, from memory if possible. Returns `None` if it cannot be read."""
        is_small = len(body) <= SMALL_BYTES
        request = self._parse(body) if is_small else await _in_thread(self._parse, body)
        if request is None:
            return None
        reply = self._service.from_memory(request) if is_small else None
        reply = reply or await _answer(self._service, request, may_queue)
        return reply, _response(reply)

    def _parse(self, body: bytes) -> LookupRequest | None:
        """The request, with its sites and target from the caches, or `None` if it is not valid."""
        try:
            data = from_json(body, cache_strings="keys")
            for query in data["queries"][:MAX_QUERIES]:
                query["site"] = self._service.sites.read(query["site"])
            data["target"] = self._targets.read(data["target"])
            return from_data(LookupRequest, data)
        except (InputError, LookupError, TypeError, ValueError):
            return None


router = new_router()


@router.post(_PATH, response_model=LookupResponse)
async def lookup(service: Daemon, request: LookupRequest, http: Request) -> Response:
    """Get the winners that hold on the client's target. A miss says why, and is queued once."""
    started = time.perf_counter()
    reply = await _answer(service, request, http.state.right == "write")
    service.metrics.count_lookup(reply.bare, time.perf_counter() - started)
    return _response(reply)


async def _answer(service: Service, request: LookupRequest, may_queue: bool) -> Reply:
    """Read the reply from the database, and wait briefly for its misses to be queued."""

    def read() -> Handover:
        reply = service.read(request)
        return service.hand_over_misses(request, reply) if may_queue else Handover(reply)

    reply, queued, wait_s = await _in_thread(read)
    if queued and wait_s:
        await asyncio.wait([asyncio.wrap_future(queued)], timeout=wait_s)
    return queued.result() if queued and queued.done() else reply


async def _in_thread(work: Callable[..., T], *arguments: Any) -> T:
    return await asyncio.get_running_loop().run_in_executor(_readers, work, *arguments)


def _response(reply: Reply) -> Response:
    return Response(reply.json(), media_type="application/json")
