"""uvicorn's HTTP, with an answer's head and body in one write, and bounds on what it buffers.

uvicorn writes them apart. The head wakes the client, which then takes the CPU that the body needs.
"""

import asyncio
from typing import Any

from uvicorn.protocols.http.auto import AutoHTTPProtocol

from gemmtune.daemon.http.connections import PIECE_BYTES, Connection

MAX_HEAD_BYTES = 1 << 16
MAX_PIPELINED = 1024  # requests that are sent ahead of their answers


class _Gathering:
    """A transport that holds small writes back until the event loop's next turn."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._held: list[bytes] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if not self._held:
            asyncio.get_running_loop().call_soon(self._flush)
        self._held.append(data)
        if len(data) >= PIECE_BYTES:  # now, so that the next piece waits if this one is unread
            self._flush()

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def _flush(self) -> None:
        held, self._held = self._held, []
        if held and not self._transport.is_closing():
            self._transport.write(b"".join(held))


class Protocol(AutoHTTPProtocol):  # type: ignore[misc, valid-type]
    """HTTP on one `Connection`, which requests find in their scope's `state`.

    The `on_` methods are called by httptools, which would buffer endless headers and requests. h11,
    which parses where that is missing, has bounds of its own.
    """

    def __init__(self, connection: Connection, **arguments: Any) -> None:
        super().__init__(app_state={"connection": connection}, **arguments)
        self._connection = connection
        self._head_bytes: int | None = None  # while headers are unfinished

    def connection_made(self, transport: asyncio.Transport) -> None:
        super().connection_made(_Gathering(transport))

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
