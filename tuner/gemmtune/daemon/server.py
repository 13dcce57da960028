"""Listening on a port, until a signal or the tuner's failure ends it."""

import logging
import signal
import socket
from collections.abc import Callable

import uvicorn

from gemmtune.core.errors import InputError, first_line
from gemmtune.daemon.api import create_app
from gemmtune.daemon.guard import is_loopback
from gemmtune.daemon.service import Service

DRAIN_S = 5

log = logging.getLogger(__name__)


def listen(host: str, port: int) -> socket.socket:
    """A listening socket. Port 0 takes a free one."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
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


def url_of(listener: socket.socket) -> str:
    address, port = listener.getsockname()[:2]
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"


def allowed_names(host: str, address: str) -> frozenset[str] | None:
    """The guard's `names` for a daemon that was asked for `host` and is bound to `address`."""
    if is_loopback(address):
        return frozenset({host.lower()})
    log.warning(
        "%s is not loopback, and there is no authentication: anyone who reaches the port can "
        "queue work and read results",
        address,
    )
    return None


class Server(uvicorn.Server):
    """Serves a service, and ends with the error of its tuner if that fails."""

    def __init__(self, service: Service, names: frozenset[str] | None) -> None:
        config = uvicorn.Config(
            create_app(service, names),
            log_config=None,
            access_log=False,
            lifespan="off",
            proxy_headers=False,
            timeout_graceful_shutdown=DRAIN_S,
        )
        super().__init__(config)
        self._service = service

    async def on_tick(self, counter: int) -> bool:
        if self.should_exit:
            self._service.interrupt()  # now, since open requests may take `DRAIN_S`
        self._service.target()
        return await super().on_tick(counter)


def serve(
    service: Service, host: str, listener: socket.socket, announce: Callable[[str], None]
) -> None:
    """Run until SIGTERM or SIGINT. The running task goes back to the queue."""
    server = Server(service, allowed_names(host, listener.getsockname()[0]))
    # uvicorn raises the signal again as it ends, which must not cut the scheduler's stop short.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, server.handle_exit)
    with service:
        announce(url_of(listener))
        server.run([listener])
