"""The tuner's handle on the measuring worker, which it replaces whenever that is lost."""

import os
from collections.abc import Sequence

from gemmtune.core.problem import Load, Site, flops
from gemmtune.core.results import Candidate
from gemmtune.core.target import CPU, Device
from gemmtune.kernels.contract import Kernel
from gemmtune.search.limits import Effort, Limits
from gemmtune.search.process import CallError, SetupError, Worker
from gemmtune.search.rig import Rig, Timings
from gemmtune.search.space import LIBRARY

PATIENCE = 5  # how many times longer than expected a timing may take
LEAST_FLOPS_PER_S = 1e12  # gives a huge problem more time


class Measurer:
    """Verifies and times candidates.

    A `CallError` is the fault of the candidates in that call, and a `SetupError` is nobody's.
    """

    def __init__(self, device_name: str, kernels: dict[str, Kernel], limits: Limits) -> None:
        self._device_name, self._kernels, self._limits = device_name, kernels, limits
        self._device = CPU
        self._worker: Worker[Rig] | None = None
        self._wanted: tuple[Site, tuple[Load, ...]] | None = None
        self._prepared = False
        self._loaded: set[Candidate] = set()

    def describe_device(self) -> Device:
        if self._device_name != "cpu":
            self.start()
        return self._device

    def start(self) -> Worker[Rig]:
        """The worker, with its device open."""
        if self._worker is None or not self._worker.alive:
            self.release()
            limit_s = self._limits.setup_s
            worker = Worker(Rig, dict(os.environ), limit_s)
            try:
                self._device = worker.call(Rig.open, self._device_name, deadline_s=limit_s)
            except CallError as error:
                worker.close()
                raise SetupError(f"cannot use device {self._device_name}: {error}") from None
            self._worker, self._prepared = worker, False
        return self._worker

    def release(self) -> None:
        if self._worker is not None:
            self._worker.close()
            self._worker = None

    def use(self, site: Site, loads: Sequence[Load]) -> None:
        """Make these the inputs of the calls that follow."""
        if self._wanted != (site, tuple(loads)):
            self._wanted, self._prepared = (site, tuple(loads)), False
        self._ready()

    def verify(self, candidate: Candidate, load_index: int) -> None:
        assert self._wanted is not None, "`use` comes first"
        site, loads = self._wanted
        worker = self._ready(candidate)
        deadline_s = self._run_s() + flops(site, loads[load_index]) / LEAST_FLOPS_PER_S
        # The library starts up, and loads its kernels, inside its first call at each shape.
        deadline_s += self._limits.setup_s if candidate.family == LIBRARY else 0
        worker.call(Rig.verify, candidate, load_index, deadline_s=deadline_s)

    def time(self, candidates: Sequence[Candidate], rounds: int, round_s: float) -> Timings:
        """Time verified candidates on every load. `round_s` is what a round should take."""
        deadline_s = self._run_s() + PATIENCE * rounds * round_s
        return self._ready(*candidates).call(Rig.time, candidates, rounds, deadline_s=deadline_s)

    def _run_s(self) -> float:
        return self._limits.run_s or Effort.on(self._device).run_s

    def _ready(self, *candidates: Candidate) -> Worker[Rig]:
        worker = self.start()
        if not self._prepared:
            assert self._wanted is not None, "`use` comes first"
            site, loads = self._wanted
            try:
                worker.call(Rig.prepare, site, loads, deadline_s=self._limits.setup_s)
            except CallError as error:
                rows = max(load.rows for load in loads)
                raise SetupError(f"cannot set up {site.describe(rows)}: {error}") from None
            self._prepared, self._loaded = True, set()
        for candidate in candidates:
            if candidate not in self._loaded:
                kernel = self._kernels[candidate.kernel]
                worker.call(Rig.load, kernel, candidate, deadline_s=self._limits.compile_s)
                self._loaded.add(candidate)
        return worker
