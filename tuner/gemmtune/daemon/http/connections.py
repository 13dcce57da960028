"""Accepting connections, and closing those whose clients keep the daemon waiting.

At any moment a connection waits either for the daemon, which has a whole request to answer, or for
its client: to finish TLS, to send a request, or to read an answer. Only the second kind is closed:
at its deadline, or sooner to make room for a newcomer.

asyncio's own server cannot do this. It accepts until the process has no descriptor left, and shows
a connection to nobody before its TLS handshake has ended.
"""

import asyncio
import contextlib
import errno
import functools
import logging
import math
import resource
import socket
import ssl
import struct
import time
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.auto import AutoHTTPProtocol

HEAD_WAIT_S = 10.0  # for TLS and the first request's headers
ANSWER_WAIT_S = 30.0  # to read each piece of an answer, and to send the next request's headers
GRACE_S = 1.0  # for a client's turn, before a newcomer may displace it
PIECE_BYTES = 1 << 16  # a body that moves this far, either way, has made progress
MAX_HEAD_BYTES = 1 << 16
MAX_PIPELINED = 1024  # requests that are sent ahead of their answers
MAX_CONNECTIONS = 2048
SPARE_DESCRIPTORS = 256  # for the database, the workers and validations
LOG_EVERY_S = 60.0

_EXHAUSTED = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)
_IDLE_MS = struct.Struct("44xI4xI")  # of Linux's tcp_info: since data was sent, and received

log = logging.getLogger(__name__)


def reserve_descriptors() -> int:
    """Raise the limit on open files as far as is useful. Returns how many connections fit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft = max(soft, min(hard, 2 * MAX_CONNECTIONS))
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return min(MAX_CONNECTIONS, max(soft - SPARE_DESCRIPTORS, soft // 2))


class Connection:
    """An accepted socket, which waits either for its client or for the daemon."""

    def __init__(self, accepted: socket.socket, acceptor: "Acceptor") -> None:
        self.socket = accepted
        self._acceptor = acceptor
        self._waiting_since = time.monotonic()

    def wait_for_client(self, limit_s: float) -> None:
        """Give the client `limit_s` from now, after which the connection is closed."""
        if self in self._acceptor.open:
            self._waiting_since = time.monotonic()
            self._acceptor.deadlines[self] = self._waiting_since + limit_s
            self._acceptor.deadlines.move_to_end(self)

    def wait_for_daemon(self) -> None:
        """Keep the connection open, for however long the daemon takes."""
        self._acceptor.deadlines.pop(self, None)

    def has_had_grace(self) -> bool:
        """Whether the client has had `GRACE_S` for its turn, or has been silent for that long.

        Silence in the kernel's queue counts, so idle sockets there do not each hold up the rest.
        """
        return max(time.monotonic() - self._waiting_since, self._silent_s()) >= GRACE_S

    def _silent_s(self) -> float:
        """How long ago data last moved, either way."""
        try:
            info = self.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _IDLE_MS.size)
        except OSError:  # asyncio has closed it
            return math.inf
        return min(_IDLE_MS.unpack(info)) / 1000

    def close(self, *, reset: bool = False) -> None:
        """Close the connection at any stage. With `reset`, unsent data is dropped too."""
        self.forget()
        with contextlib.suppress(OSError):  # the client has ended it first
            if reset:
                self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.socket.shutdown(socket.SHUT_RDWR)  # asyncio sees that, and frees the descriptor

    def forget(self) -> None:
        """Free the slot of a connection that has ended."""
        self._acceptor.open.discard(self)
        self._acceptor.deadlines.pop(self, None)
        self._acceptor.resume()


class Acceptor:
    """Accepts up to `capacity` connections from `listener`, on the running event loop.

    When it is full, a newcomer displaces the connection that has waited longest for its client, but
    only while over half of them wait so, and once that one has had its grace. It has then been
    passed by many others, and was not merely part of a crowd. Otherwise newcomers queue in the
    kernel.
    """

    def __init__(
        self,
        listener: socket.socket,
        tls: ssl.SSLContext | None,
        new_protocol: Callable[[Connection], asyncio.Protocol],
        capacity: int,
    ) -> None:
        self.open: set[Connection] = set()
        # Of those that wait for their clients, the longest wait first.
        self.deadlines: OrderedDict[Connection, float] = OrderedDict()
        self._listener, self._tls, self._new_protocol = listener, tls, new_protocol
        self._capacity = capacity
        # A request takes four turns of the loop to reach the application. At this pace, at least
        # eight go by before its connection can be displaced.
        self._per_turn = max(1, min(capacity // 16, 32))
        self._loop = asyncio.get_running_loop()
        self._starting: set[asyncio.Task[None]] = set()
        self._paused, self._stopped = True, False
        self._closed: Counter[str] = Counter()
        self._next_log = -math.inf
        listener.setblocking(False)
        self.resume()

    def resume(self) -> None:
        """Accept again, if that was paused for lack of room."""
        if self._paused and not self._stopped:
            self._paused = False
            self._loop.add_reader(self._listener, self._accept)

    def stop(self, within_s: float) -> None:
        """Stop accepting, and close after `within_s` the connections that wait for clients."""

        def close_waiting() -> None:
            for connection in [*self.deadlines]:
                connection.close()

        self._stopped = True
        self._pause()
        self._loop.call_later(within_s, close_waiting)

    def close_overdue(self) -> None:
        """Close the connections that are past their deadlines. Call this often."""
        now = time.monotonic()
        for connection in [it for it, deadline in self.deadlines.items() if deadline < now]:
            connection.close(reset=True)
            self._closed["overdue"] += 1
        self.resume()
        if self._closed and now >= self._next_log:
            log.warning(
                "closed connections whose clients did not send or read",
                extra={"event": "connections_closed", **self._closed},
            )
            self._closed.clear()
            self._next_log = now + LOG_EVERY_S

    def _pause(self) -> None:
        self._paused = True
        self._loop.remove_reader(self._listener)

    def _accept(self) -> None:
        """Accept a few queued connections, making room or pausing when full."""
        for _ in range(self._per_turn):
            full = len(self.open) >= self._capacity
            if full and not (2 * len(self.deadlines) > self._capacity and self._may_displace()):
                return self._pause()
            try:
                accepted, _ = self._listener.accept()
            except OSError as error:  # mostly, that nobody else is queued
                if error.errno in _EXHAUSTED:
                    if self._may_displace():
                        self._displace()
                    self._pause()
                return None
            if full:
                self._displace()
            connection = Connection(accepted, self)
            self.open.add(connection)
            connection.wait_for_client(HEAD_WAIT_S)
            task = self._loop.create_task(self._start(connection))
            self._starting.add(task)
            task.add_done_callback(self._starting.discard)
        return None

    def _may_displace(self) -> bool:
        return bool(self.deadlines) and next(iter(self.deadlines)).has_had_grace()

    def _displace(self) -> None:
        """Close the connection that has waited longest for its client."""
        next(iter(self.deadlines)).close()
        self._closed["displaced"] += 1

    async def _start(self, connection: Connection) -> None:
        """Do the TLS handshake, if any, and hand the connection to its HTTP protocol."""
        new_protocol = functools.partial(self._new_protocol, connection)
        try:
            await self._loop.connect_accepted_socket(new_protocol, connection.socket, ssl=self._tls)
        except OSError as error:  # the TLS handshake failed, and the protocol will never hear of it
            connection.forget()
            error.__traceback__ = None  # a cycle, which holds its buffers until a full collection


class HttpProtocol(AutoHTTPProtocol):  # type: ignore[misc, valid-type]
    """uvicorn's HTTP protocol on one `Connection`, which requests find in their scope's `state`.

    The `on_` methods are called by httptools, which would buffer endless headers and requests. h11,
    which parses where that is missing, has bounds of its own.
    """

    def __init__(self, connection: Connection, **arguments: Any) -> None:
        super().__init__(app_state={"connection": connection}, **arguments)
        self._connection = connection
        self._head_bytes: int | None = None  # while headers are unfinished

    def connection_lost(self, error: Exception | None) -> None:
        self._connection.forget()
        super().connection_lost(error)

    def data_received(self, data: bytes) -> None:
        if self._head_bytes is not None:
            self._head_bytes += len(data)
        super().data_received(data)
        pipelined = len(getattr(self, "pipeline", ()))
        if (self._head_bytes or 0) > MAX_HEAD_BYTES or pipelined > MAX_PIPELINED:
            self._connection.close(reset=True)

    def on_message_begin(self) -> None:
        self._head_bytes = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()


class Progress:
    """ASGI middleware that tells each request's `Connection` whom it is waiting for."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection: Connection = scope["state"]["connection"]
        received_bytes = 0

        async def receive_noted() -> Message:
            nonlocal received_bytes
            message = await receive()
            received_bytes += len(message.get("body", b""))
            if message["type"] == "http.request" and not message.get("more_body"):
                connection.wait_for_daemon()
            elif received_bytes >= PIECE_BYTES:
                received_bytes = 0
                connection.wait_for_client(math.inf)
            return message

        async def send_in_pieces(message: Message) -> None:
            # `send` blocks while earlier pieces are unread, so each one that goes is progress.
            body, more = message.get("body", b""), message.get("more_body", False)
            for start in range(0, len(body) or 1, PIECE_BYTES):
                if len(body) > PIECE_BYTES:
                    end = start + PIECE_BYTES
                    piece = {"body": body[start:end], "more_body": more or end < len(body)}
                    message = {**message, **piece}
                connection.wait_for_client(ANSWER_WAIT_S)
                await send(message)
            if more:
                connection.wait_for_daemon()

        connection.wait_for_client(math.inf)  # the guard limits the time that a body may take
        await self._app(scope, receive_noted, send_in_pieces)
