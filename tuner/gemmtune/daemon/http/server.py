"""Running the HTTP server, until a signal or the tuner's failure ends it."""

import asyncio.sslproto
import functools
import gc
import logging
import signal
import socket
import sys
from collections.abc import Callable

import uvicorn

from gemmtune.core.errors import InputError, first_line
from gemmtune.daemon.http.app import create_app
from gemmtune.daemon.http.auth import Access
from gemmtune.daemon.http.connections import Acceptor, HttpProtocol, Progress, reserve_descriptors
from gemmtune.daemon.service import Service

DRAIN_S = 5
SWITCH_S = 0.0002  # the longest that a lookup waits, each time, for a busy thread
TLS_BUFFER_BYTES = 1 << 15  # asyncio's 256 KiB is cleared for each connection, even a silent one
YOUNG_OBJECTS = 10_000  # more than a lookup makes, so that it starts no garbage collection

log = logging.getLogger(__name__)


def listen(host: str, port: int, access: Access) -> socket.socket:
    """Open a listening socket, if `access` allows the address. Port 0 takes a free one."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        access.check_address(host, str(address[0]))
        # asyncio turns Nagle's algorithm off only on sockets that name their protocol. Left on, it
        # holds each answer's body back for 40 ms.
        listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        try:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
            listener.listen(socket.SOMAXCONN)
        except OSError:
            listener.close()
            raise
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise InputError(
            f"cannot listen on {host} port {port}: {cause}; choose another --host or --port"
        ) from None
    return listener


def url_of(listener: socket.socket, scheme: str = "http") -> str:
    address, port = listener.getsockname()[:2]
    return f"{scheme}://[{address}]:{port}" if ":" in address else f"{scheme}://{address}:{port}"


class Server(uvicorn.Server):
    """uvicorn's server with our own `Acceptor`. It ends with the tuner's error if that fails."""

    def __init__(self, service: Service, names: frozenset[str] | None, access: Access) -> None:
        certificate, key = access.tls or (None, None)
        config = uvicorn.Config(
            Progress(create_app(service, names, access)),
            loop="asyncio",  # uvloop would take over the sockets that `Acceptor` shuts down
            ws="none",  # an upgraded connection would escape its deadlines
            ssl_certfile=certificate,
            ssl_keyfile=key,
            log_config=None,
            access_log=False,
            lifespan="off",
            proxy_headers=False,
            timeout_graceful_shutdown=DRAIN_S + 1,  # it logs a traceback for each that is left
        )
        super().__init__(config)
        self._service = service

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        assert sockets is not None
        (listener,) = sockets
        await super().startup([])  # with none to accept from
        protocol = functools.partial(
            HttpProtocol, config=self.config, server_state=self.server_state
        )
        self._acceptor = Acceptor(listener, self.config.ssl, protocol, reserve_descriptors())

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._acceptor.stop(DRAIN_S)
        await super().shutdown(sockets)

    async def on_tick(self, counter: int) -> bool:
        self._acceptor.close_overdue()
        if self.should_exit:
            self._service.interrupt()  # now, since open requests may take `DRAIN_S`
        self._service.target()
        return await super().on_tick(counter)


def serve(
    service: Service,
    host: str,
    listener: socket.socket,
    access: Access,
    announce: Callable[[str], None],
) -> None:
    """Serve until SIGTERM or SIGINT. The running task then goes back to the queue."""
    # With a token any Host name will do, since no web page has the token.
    server = Server(service, None if access.has_token else frozenset({host.lower()}), access)
    url = url_of(listener, "https" if access.tls else "http")
    # uvicorn raises the signal again as it ends, which must not cut the scheduler's stop short.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, server.handle_exit)
    sys.setswitchinterval(SWITCH_S)
    asyncio.sslproto.SSLProtocol.max_size = TLS_BUFFER_BYTES
    gc.freeze()  # or each full collection would walk all the libraries, and hold lookups up
    gc.set_threshold(YOUNG_OBJECTS)
    with service:
        announce(url)
        log.info("listening", extra={"event": "started", "url": url})
        server.run([listener])
    log.info("drained", extra={"event": "stopped"})
