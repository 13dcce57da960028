"""A fleet: one scheduler for each device, behind the interface of a single scheduler."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gemmtune.core.errors import GemmtuneError, first_line
from gemmtune.core.target import Target
from gemmtune.daemon.fleet.device_workers import DeviceWorkers, WorkerHost, WorkerState
from gemmtune.daemon.fleet.local import LocalDevice, check_interpreters, device_names
from gemmtune.daemon.metrics import Metrics
from gemmtune.daemon.scheduler import Scheduler
from gemmtune.daemon.validation.launch import Launcher
from gemmtune.db.store import Store

WATCH_S = 0.1
STRAGGLER_S = 30.0  # how long a cluster's first worker waits for the others

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FleetSpec:
    """Where a fleet tunes.

    `find` returns the devices that have appeared since it was last called. `pythons` are the
    interpreters to tune in, with `None` for the host's own.
    """

    find: Callable[[], Sequence[WorkerHost]]
    pythons: Sequence[str | None]


def on_this_machine(
    devices: str, database: str | None, pythons: Sequence[str] = (), *, share_gpu: bool = False
) -> FleetSpec:
    """A fleet of this machine's devices. Bad names are refused before anything is stored."""
    names = device_names(devices)
    check_interpreters(pythons)
    if database and database.strip().removesuffix(":memory:").rstrip("/").endswith(":"):
        database = None  # SQLite in memory, which no other process can open
    found = iter([[LocalDevice(name, len(names), share_gpu, database) for name in names]])
    return FleetSpec(lambda: next(found, []), [*dict.fromkeys(pythons)] or [None])


class Fleet:
    """Runs a scheduler on each device that appears.

    `target` is `None` while the workers start. If they cannot, `failure` says why.
    """

    worker = None  # no job is reserved for a fleet

    def __init__(self, spec: FleetSpec, store: Store, metrics: Metrics) -> None:
        self.target: Target | None = None
        self.failure: GemmtuneError | None = None
        self._spec, self._store, self._metrics = spec, store, metrics
        self._members: list[tuple[DeviceWorkers, Scheduler]] = []
        self._stop = threading.Event()
        self._watcher: threading.Thread

    def states(self) -> tuple[WorkerState, ...]:
        return tuple(workers.state for workers, _ in self._members)

    def targets(self) -> list[Target]:
        """Every target that has had a worker, GPUs first. A lost worker is expected back."""
        targets = (target for state in self.states() for target in state.targets)
        return sorted(dict.fromkeys(targets), key=lambda target: not target.device.is_gpu)

    def start(self, on_started: Callable[[], None]) -> None:
        """Start the workers in the background. `on_started` runs before any task is taken."""
        self._watcher = threading.Thread(
            target=self._watch, args=(on_started,), name="fleet", daemon=True
        )
        self._watcher.start()

    def wake(self) -> None:
        for _, scheduler in self._members:
            scheduler.wake()

    def interrupt(self) -> None:
        """Take no more tasks, and abandon the running ones after their trials."""
        self._stop.set()
        for workers, scheduler in self._members:
            scheduler.interrupt()
            workers.interrupt()

    def stop(self) -> None:
        """Interrupt the running tasks, put them back in the queue, and end the workers."""
        self._stop.set()
        self._watcher.join()
        self.interrupt()
        self.wake()
        for _, scheduler in self._members:
            scheduler.stop()

    def _watch(self, on_started: Callable[[], None]) -> None:
        """Add new devices, pass failures on, and announce the target once workers have started."""
        alone_since = time.monotonic()
        try:
            while not self._stop.is_set():
                for host in self._spec.find():
                    self._add(host)
                for _, scheduler in self._members:
                    if scheduler.failure and not self._stop.is_set():
                        raise scheduler.failure
                if not (targets := self.targets()):
                    alone_since = time.monotonic()
                elif self.target or self._have_started(time.monotonic() - alone_since):
                    self._announce(targets[0], on_started)
                self._stop.wait(10 * WATCH_S if self.target else WATCH_S)
        except GemmtuneError as error:
            self.failure = error
        except Exception as error:
            log.exception("the fleet failed", extra={"event": "tuner_failed"})
            self.failure = GemmtuneError(f"the fleet failed: {first_line(error)}")

    def _add(self, host: WorkerHost) -> None:
        """Start a scheduler for a new device. It takes no task until the fleet has a target."""

        def find_launcher(target: Target) -> Launcher | None:
            python = self._spec.pythons[0]
            return Launcher.on(host.name, target, python) if host.is_local else None

        workers = DeviceWorkers(host, self._spec.pythons)
        scheduler = Scheduler(
            self._store,
            workers.open,
            self._metrics,
            reserved=False,
            available=lambda: self.target is not None and workers.available(),
            find_launcher=find_launcher,
        )
        scheduler.start(lambda: None)
        self._members.append((workers, scheduler))

    def _have_started(self, waited_s: float) -> bool:
        """Whether every device has a worker, except remote ones that have taken too long."""
        return all(
            workers.state.targets or (waited_s > STRAGGLER_S and not workers.host.is_local)
            for workers, _ in self._members
        )

    def _announce(self, target: Target, on_started: Callable[[], None]) -> None:
        if target != self.target:
            on_started()
            self.target = target
            self.wake()
