"""What a request must pass before any route sees it."""

import ipaddress
import json
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_BODY_BYTES = 8 << 20


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def refusal(status: int, cause: str) -> Response:
    """The one form of every error: a line under `detail`."""
    body = json.dumps({"detail": " ".join(cause.splitlines())[:1000]})
    return Response(body, status, media_type="application/json")


class Guard:
    """Refuses web pages of other origins, and oversized bodies.

    A page can also point its own host name at 127.0.0.1, and so count as the same origin. That is
    why a daemon on loopback answers only to loopback names. Others, such as the name that it was
    started with, are given as `names`; `None` allows all.
    """

    def __init__(self, app: ASGIApp, names: frozenset[str] | None) -> None:
        self._app = app
        self._names = names

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        if cause := self._foreign(headers):
            return await refusal(403, cause)(scope, receive, send)
        fits = int(headers.get("content-length", 0)) <= MAX_BODY_BYTES
        body = await _read_body(receive) if fits else None
        if body is None:
            cause = f"the body is over the limit of {MAX_BODY_BYTES >> 20} MiB: send less at once"
            return await refusal(413, cause)(scope, receive, send)
        # Every body here is JSON, and `curl -d` calls it a form.
        MutableHeaders(scope=scope)["content-type"] = "application/json"
        return await self._app(scope, _replay(body, receive), send)

    def _foreign(self, headers: Headers) -> str | None:
        host, origin = headers.get("host", ""), headers.get("origin")
        name = _host_name(host)
        if self._names is not None and name not in self._names and not is_loopback(name):
            return "the Host header is not a loopback name: use 127.0.0.1 or localhost"
        if origin is not None and origin.partition("://")[2].lower() != host.lower():
            return "the Origin header names another site: web pages may not use this daemon"
        return None


def _host_name(header: str) -> str:
    try:
        return urlsplit(f"//{header}").hostname or ""
    except ValueError:
        return ""


async def _read_body(receive: Receive) -> bytes | None:
    """The whole body, or `None` as soon as it is over the limit or its sender has gone."""
    body = bytearray()
    while True:
        message = await receive()
        body += message.get("body", b"")
        if len(body) > MAX_BODY_BYTES or message["type"] == "http.disconnect":
            return None
        if not message.get("more_body"):
            return bytes(body)


def _replay(body: bytes, receive: Receive) -> Receive:
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def replayed() -> Message:
        return unread.pop() if unread else await receive()

    return replayed
