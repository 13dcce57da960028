"""Workers on a Ray cluster: an actor for each GPU, which Ray places and restarts."""

import contextlib
import logging
import os
import socket
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from gemmtune.core.errors import GemmtuneError, InputError, first_line
from gemmtune.daemon.fleet.fleet import FleetSpec
from gemmtune.daemon.fleet.messages import Open
from gemmtune.daemon.fleet.transport import STALL_S, Link, LostError, ProcessLink

CONNECT_S = 5.0
POLL_S = 0.2

log = logging.getLogger(__name__)


@contextlib.contextmanager
def on_ray(
    address: str, pythons: Sequence[str] = (), *, share_gpu: bool = False
) -> Iterator[FleetSpec]:
    """Join a running cluster, from one of its nodes. Enter this before setting signal handlers."""
    ray = _join(address)
    here = ray.get_runtime_context().get_node_id()
    devices: list[RayDevice] = []

    def find() -> list[RayDevice]:
        try:
            with _reaching_ray():
                alive = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
        except LostError:
            return []  # the head is away, and may come back
        if here not in alive:  # no actor can be reached again, and Ray does not end its driver
            raise GemmtuneError(
                "Ray has lost the node that the daemon runs on: start Ray there, then the daemon"
            )
        # Never fewer: the actor of a lost GPU waits in Ray's queue for the next one.
        gpus = int(sum(resources.get("GPU", 0) for resources in alive.values()))
        new = [RayDevice(index, share_gpu) for index in range(len(devices), gpus)]
        devices.extend(new)
        return new

    try:
        if not ray.cluster_resources().get("GPU"):
            log.warning(
                "the Ray cluster has no GPU: tuning starts when one joins",
                extra={"event": "no_gpu"},
            )
        yield FleetSpec(find, [*dict.fromkeys(pythons)] or [None])
    finally:
        ray.shutdown()


class WorkerActor:
    """The Ray actor of one GPU. Its workers are child processes, which need no Ray."""

    def __init__(self) -> None:
        self._links: dict[str | None, ProcessLink] = {}

    def start(self, python: str | None) -> tuple[str, int]:
        """Start a worker. Returns this node's name and its number of GPUs."""
        import ray

        self.close(python)
        self._links[python] = ProcessLink(python)
        here = ray.get_runtime_context().get_node_id()
        gpus = next(node["Resources"]["GPU"] for node in ray.nodes() if node["NodeID"] == here)
        return socket.gethostname(), int(gpus)

    def send(self, python: str | None, frame: bytes) -> None:
        self._link(python).send(frame)

    def receive(self, python: str | None, wait_s: float) -> bytes | None:
        return self._link(python).receive(wait_s)

    def close(self, python: str | None) -> None:
        if link := self._links.pop(python, None):
            link.close()

    def _link(self, python: str | None) -> ProcessLink:
        if python not in self._links:
            raise LostError("Ray has restarted the worker's actor")
        return self._links[python]


class RayDevice:
    """One of the cluster's GPUs, whichever Ray chooses, as a `WorkerHost`."""

    is_local = False

    def __init__(self, index: int, share_gpu: bool) -> None:
        self.name = self._label = f"ray:{index}"
        self._share_gpu = share_gpu
        self._actor: Any = None

    def start(self, python: str | None, stop: threading.Event) -> tuple[Link, Open]:
        """Start a worker in this device's actor, waiting until Ray has a GPU for it."""
        import ray

        with _reaching_ray():
            if self._actor is None:
                actor: Any = ray.remote(num_gpus=1, num_cpus=0, max_restarts=-1)(WorkerActor)
                self._actor = actor.remote()
            started = self._actor.start.remote(python)
            while not ray.wait([started], timeout=POLL_S)[0]:  # for as long as no GPU is free
                if stop.is_set():
                    raise LostError("the daemon is stopping")
            try:
                node, gpus = ray.get(started, timeout=STALL_S)
            except ray.exceptions.ActorDiedError:
                # Ray does not restart an actor that could not be created. One that it does restart
                # must not keep the GPU from its successor.
                ray.kill(self._actor, no_restart=True)
                self._actor = None
                raise
        self.name = f"{self._label} on {node}"
        # Ray shows the actor only its own GPU. The node may have no way to the database.
        return _ActorLink(self._actor, python), Open("auto", self._share_gpu, gpus)


class _ActorLink:
    """A `Link` to a worker, through the actor that is its parent."""

    def __init__(self, actor: Any, python: str | None) -> None:
        self._actor, self._python = actor, python
        self._reachable = True

    def send(self, frame: bytes) -> None:
        self._call(self._actor.send, frame)

    def receive(self, wait_s: float) -> bytes | None:
        return self._call(self._actor.receive, wait_s)

    def close(self) -> None:
        if self._reachable:
            with contextlib.suppress(LostError), _reaching_ray():
                self._actor.close.remote(self._python)

    def _call(self, method: Any, argument: object) -> Any:
        import ray

        try:
            with _reaching_ray():
                return ray.get(method.remote(self._python, argument), timeout=STALL_S)
        except LostError:
            self._reachable = False
            raise


@contextlib.contextmanager
def _reaching_ray() -> Iterator[None]:
    """Turn a failure of Ray, or of an actor's method, into `LostError`: no task is to blame."""
    import ray

    try:
        yield
    except ray.exceptions.RayTaskError as error:
        raise LostError(first_line(error.cause)) from None
    except (ray.exceptions.RayError, OSError) as error:  # the latter from a dead raylet's socket
        raise LostError(f"Ray cannot reach the worker: {first_line(error)}") from None


def _join(address: str) -> Any:
    """Connect to the cluster, and return the `ray` module."""
    _check_address(address)
    # Otherwise Ray finds this machine's address by aiming a socket at a public DNS server. A driver
    # takes its address from its node anyway.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    make_record = logging.getLogRecordFactory()
    try:
        import ray
    except ImportError:
        raise InputError("--ray needs Ray: pip install 'gemmtune[ray]'") from None
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise InputError(
            f"cannot join the Ray cluster at {address} ({first_line(error)}): "
            "run the daemon on one of its nodes"
        ) from None
    logging.setLogRecordFactory(make_record)  # Ray's adds a field to every line of our log
    return ray


def _check_address(address: str) -> None:
    """Refuse a bad address now. Ray would start a cluster for some, or retry for minutes."""
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    if not (host and "/" not in host and port.isdecimal() and 0 < int(port[:6]) < 65536):
        raise InputError(f"the Ray address is {address!r}: give auto, or the head's HOST:PORT")
    try:
        socket.create_connection((host.strip("[]"), int(port)), CONNECT_S).close()
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise InputError(f"no Ray cluster answers at {address} ({cause}): start one") from None
