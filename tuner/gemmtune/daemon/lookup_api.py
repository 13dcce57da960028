"""`POST /v1/lookup`, which every rank of a job sends at the same moment, and waits 200 ms for."""

import asyncio
import contextlib
import dataclasses
import json
import marshal
import time
from collections.abc import Awaitable, Callable, Hashable
from typing import Annotated, Any, Generic, TypeVar

from fastapi import Request, Response
from pydantic import BeforeValidator
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gemmtune.core.errors import InputError
from gemmtune.core.problem import Site
from gemmtune.core.wire import MAX_QUERIES, Answer, LookupRequest, LookupResponse, from_data
from gemmtune.daemon.guard import replay
from gemmtune.daemon.routes import Daemon, new_router
from gemmtune.daemon.service import Service
from gemmtune.db.recall import Entries

MAX_SITE_BYTES = 8 << 20

_PATH = "/v1/lookup"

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


class SharedLookups:
    """Answers equal lookups together, before the routing that would be most of their cost.

    It must come after the guard, which gives it each body whole.
    """

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._service = app, service
        self._sharing: Sharing[tuple[Scope, list[Message]]] = Sharing()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or (scope["method"], scope["path"]) != ("POST", _PATH):
            return await self._app(scope, receive, send)
        started, body = time.perf_counter(), (await receive())["body"]

        async def work() -> tuple[Scope, list[Message]]:
            messages: list[Message] = []

            async def keep(message: Message) -> None:
                messages.append(message)

            await self._app(scope, replay(body, receive), keep)
            return scope, messages

        first, messages = await self._sharing.share((scope["state"]["right"], body), work)
        if first is not scope and (answered := first["state"].get("answered")):
            self._service.metrics.count_lookup(answered, time.perf_counter() - started)
        for message in messages:
            await send(dict(message))
        return None


class _Sites:
    """Sites that were read before. Checking a site and making its key is most of a lookup."""

    def __init__(self) -> None:
        self._known: dict[bytes, Site] = {}
        self._bytes = 0

    def put_in(self, body: Any) -> Any:
        """Whatever is wrong with the body is left for the route's own validation to name."""
        with contextlib.suppress(InputError, LookupError, TypeError, ValueError):
            for query in body["queries"][:MAX_QUERIES]:
                query["site"] = self._site(query["site"])
        return body

    def _site(self, data: Any) -> Site:
        text = marshal.dumps(data, 2)  # only ever a key; later formats vary with reference counts
        if text not in self._known:
            site = from_data(Site, data)
            if self._bytes > MAX_SITE_BYTES:
                self._known, self._bytes = {}, 0
            self._known[text] = site
            self._bytes += len(text)
        return self._known[text]


router = new_router()
_Body = Annotated[LookupRequest, BeforeValidator(_Sites().put_in)]


@router.post(_PATH, response_model=LookupResponse)
def lookup(service: Daemon, request: _Body, http: Request) -> Response:
    """The winners that hold on the client's target. A miss says why, and is queued once."""
    if http.state.right != "write":
        request = dataclasses.replace(request, queue=False)
    http.state.answered = answered = service.lookup(request)
    answers = ",".join(map(_encode, answered.answers))
    body = f'{{"answers":[{answers}],"stamp":{json.dumps(answered.stamp)}}}'
    return Response(body, media_type="application/json")


def _encode(answer: Answer) -> str:
    held = answer.winners if isinstance(answer.winners, Entries) else Entries(answer.winners)
    if answer.hit:
        return f'{{"hit":true,"reason":null,"job":null,"winners":{held.json}}}'
    head = json.dumps({"hit": False, "reason": answer.reason, "job": answer.job})
    return f'{head[:-1]},"winners":{held.json}}}'
