"""The checks that a request must pass before any route sees it, and error responses."""

import asyncio
import contextlib
import functools
import json
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gemmtune.core.errors import (
    ConflictError,
    GemmtuneError,
    InputError,
    NotFoundError,
    QueueFullError,
)
from gemmtune.core.tokens import is_loopback
from gemmtune.daemon.http.auth import Access

MAX_BODY_BYTES = 8 << 20
MAX_SNAPSHOT_BYTES = 64 << 20
BODY_WAIT_S = 30.0

_OPEN = "/healthz"  # a load balancer's probe has no token
_READING_POSTS = ("/v1/lookup", "/v1/explain")
_STATUSES = (
    (QueueFullError, 429),
    (NotFoundError, 404),
    (ConflictError, 409),
    (InputError, 422),
    (GemmtuneError, 503),
)


def refusal(status: int, cause: str) -> Response:
    """An error response, with its cause as one line under `detail`."""
    body = json.dumps({"detail": " ".join(cause.splitlines())[:1000]})
    return Response(body, status, media_type="application/json")


def refusal_of(error: Exception) -> Response:
    """The response for one of gemmtune's errors, with the status that fits its type."""
    return refusal(next(code for kind, code in _STATUSES if isinstance(error, kind)), str(error))


class Guard:
    """Middleware that refuses other origins' pages, missing rights, and large or slow bodies.

    A page can also point its own host name at 127.0.0.1, and so count as the same origin. That is
    why a daemon on loopback answers only to loopback names. Others, such as the name that it was
    started with, are given as `names`; `None` allows all.
    """

    def __init__(self, app: ASGIApp, names: frozenset[str] | None, access: Access) -> None:
        self._app = app
        self._access = access
        self._names = names

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        if refused := self._refusal(scope, headers):
            return await refused(scope, receive, send)
        body = await _body(scope, headers, receive)
        if isinstance(body, Response):
            return await body(scope, receive, send)
        # Every body here is JSON, and `curl -d` calls it a form.
        MutableHeaders(scope=scope)["content-type"] = "application/json"
        return await self._app(scope, replay(_encodable(body), receive), send)

    def _refusal(self, scope: Scope, headers: Headers) -> Response | None:
        """The response that refuses the request, if any. Notes its right in the scope."""
        if cause := self._foreign(headers):
            return refusal(403, cause)
        right = self._access.right_of(headers.get("authorization"))
        scope.setdefault("state", {})["right"] = right
        if right is None and scope["path"] != _OPEN:
            how = "wrong" if "authorization" in headers else "missing"
            response = refusal(
                401, f"the token is {how}: set GEMMTUNE_TOKEN, or send it as a Bearer token"
            )
            for challenge in ("Bearer", 'Basic realm="gemmtune"'):
                response.headers.append("www-authenticate", challenge)
            return response
        reads = scope["method"] in ("GET", "HEAD") or scope["path"] in _READING_POSTS
        if right != "write" and not reads:
            return refusal(403, "this request changes something: send the write token")
        return None

    def _foreign(self, headers: Headers) -> str | None:
        """Why the request seems to come from another site's web page, if it does."""
        host, origin = headers.get("host", ""), headers.get("origin")
        name = _host_name(host)
        if self._names is not None and name not in self._names and not is_loopback(name):
            return "the Host header is not a loopback name: use 127.0.0.1 or localhost"
        if origin is not None and origin.partition("://")[2].lower() != host.lower():
            return "the Origin header names another site: web pages may not use this daemon"
        return None


@functools.lru_cache(maxsize=64)
def _host_name(header: str) -> str:
    try:
        return urlsplit(f"//{header}").hostname or ""
    except ValueError:
        return ""


async def _body(scope: Scope, headers: Headers, receive: Receive) -> bytes | Response:
    """Read the body, or return the response that refuses it as too large or too slow."""
    limit = MAX_SNAPSHOT_BYTES if scope["method"] == "PUT" else MAX_BODY_BYTES
    if scope["state"]["right"] is None:
        limit = 0  # a probe has no body, and a stranger's must take no memory
    body = None
    if int(headers.get("content-length", 0)) <= limit:
        try:
            async with asyncio.timeout(BODY_WAIT_S):
                body = await _read_body(receive, limit)
        except TimeoutError:
            late = refusal(408, f"the body took over {BODY_WAIT_S:g} s to arrive: send it again")
            late.headers["connection"] = "close"
            return late
    if body is None:
        return refusal(413, f"the body is over the limit of {limit >> 20} MiB: send less at once")
    return body


async def _read_body(receive: Receive, limit: int) -> bytes | None:
    """Read the whole body. Returns `None` once it is over the limit or its sender has gone."""
    body = bytearray()
    while True:
        message = await receive()
        body += message.get("body", b"")
        if len(body) > limit or message["type"] == "http.disconnect":
            return None
        if not message.get("more_body"):
            return bytes(body)


def _encodable(body: bytes) -> bytes:
    """Replace a JSON body's lone surrogates with `?`, since no response could encode them."""
    if any(sign in body for sign in (b"\\ud", b"\\uD", b"\xed", b"\0")):
        with contextlib.suppress(ValueError, RecursionError):  # the route names what is wrong
            return json.dumps(json.loads(body), ensure_ascii=False).encode(errors="replace")
    return body


def replay(body: bytes, receive: Receive) -> Receive:
    """An ASGI `receive` that gives a body which was already read."""
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def replayed() -> Message:
        return unread.pop() if unread else await receive()

    return replayed
