"""What runs inside the measuring worker: the only code of the search that touches a GPU."""

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from gemmtune.core.errors import InputError
from gemmtune.core.problem import Load, Site
from gemmtune.core.results import Candidate, Conditions
from gemmtune.core.target import CPU, Device
from gemmtune.kernels.contract import Kernel, Launch
from gemmtune.kernels.cost_model import shared_us
from gemmtune.kernels.registry import describe_device
from gemmtune.search.measure.gpu_state import conditions_of, uuid_of
from gemmtune.search.measure.timing import time_interleaved
from gemmtune.search.user.verify import UserExpected
from gemmtune.search.verify.check import Expected
from gemmtune.search.worker_process import CallError
from gemmtune.workloads.inputs import make_operands


@dataclass(frozen=True)
class Timings:
    """Samples by candidate, then load, then round, and the GPU's state just after them."""

    samples_us: list[list[list[float]]]
    conditions: Conditions


class Checker(Protocol):
    """One load's inputs and their right results: an `Expected`, or a `UserExpected`."""

    site: Site
    damaged: bool

    @property
    def operands(self) -> Any: ...

    def rehearse(self) -> None: ...

    def warm(self, launch: Any) -> None: ...

    def reset(self) -> None: ...

    def check(self, launch: Any) -> str | None: ...

    def check_inputs(self) -> str | None: ...


class DeviceSession:
    """The worker's state: a device, one problem's inputs, and the candidates loaded for it."""

    def __init__(self) -> None:
        self._device, self._spec = torch.device("cpu"), CPU
        self._expected: list[Checker] = []  # one for each load
        self.user_expected: list[UserExpected] = []  # the same, for a user's kernel
        self._launches: dict[Candidate, Launch] = {}
        self._loads: Sequence[Load] = ()

    def open(self, name: str) -> tuple[Device, str | None]:
        """Select `auto`, `cpu` or `cuda:N`, and return its spec and UUID. Takes no GPU memory."""
        # Idle OpenMP threads spin, on CPUs that the compilers need.
        torch.set_num_threads(1)
        if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
            os.environ["TRITON_INTERPRET"] = "1"
            return self._spec, None
        os.environ.pop("TRITON_INTERPRET", None)
        self._device = torch.device("cuda", int(name.partition(":")[2] or 0))
        if self._device.index >= (count := torch.cuda.device_count()):
            raise CallError("crash", f"this machine has {count} CUDA GPUs")
        self._spec = describe_device(self._device)
        return self._spec, uuid_of(self._device)

    def occupy(self) -> None:
        """Create the GPU's context."""
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
            torch.cuda.synchronize(self._device)

    def held_bytes(self) -> int:
        return torch.cuda.memory_reserved(self._device) if self._device.type == "cuda" else 0

    def prepare(self, site: Site, loads: Sequence[Load]) -> None:
        """Make a new problem's inputs and references. At the same site, the weights are reused."""
        same_site = bool(self._expected) and self._expected[0].site == site and not site.call
        operands = self._expected[0].operands if same_site else None
        self._expected, self.user_expected, self._launches = [], [], {}
        self._loads = loads
        if not same_site:
            torch.cuda.empty_cache()  # does nothing where CUDA has not started
        for load in loads:
            if site.call:
                self.user_expected.append(self._user_expected(site, load))
                self._expected.append(self.user_expected[-1])
            else:
                operands = make_operands(site, load, self._device, share=operands)
                self._expected.append(Expected(site, operands, load))
        self._rehearse()

    def _user_expected(self, site: Site, load: Load) -> UserExpected:
        try:
            return UserExpected(site, load, self._device)
        except InputError as error:
            # Fatal, so that the next worker imports the user's modules afresh.
            raise CallError("crash", str(error)) from None

    def _rehearse(self) -> None:
        """Check and time once with no candidate, so that none pays for a first use.

        This also shows that there is room for the outputs.
        """
        for expected in self._expected:
            expected.rehearse()
        time_interleaved([lambda: None], 1, self._device)
        conditions_of(uuid_of(self._device))

    def load(self, kernel: Kernel, candidate: Candidate) -> None:
        site = self._expected[0].site
        launch = self._launches[candidate] = kernel.load(site, candidate.config, self._spec)
        for expected in self._expected:
            expected.warm(launch)

    def verify(self, candidate: Candidate, load_index: int) -> None:
        expected = self._expected[load_index]
        if fault := expected.check(self._launches[candidate]):
            raise CallError("wrong", fault, fatal=expected.damaged)

    def _reset(self) -> None:
        for expected in self._expected:
            expected.reset()

    def time(self, candidates: Sequence[Candidate], rounds: int) -> Timings:
        """Time the candidates on every load, then check that they left the inputs unchanged."""
        calls = [
            functools.partial(self._launches[candidate], expected.operands, torch.empty_strided)
            for expected in self._expected
            for candidate in candidates
        ]
        samples_us = time_interleaved(calls, rounds, self._device, self._reset)
        conditions = conditions_of(uuid_of(self._device))
        # Otherwise the next candidate would be blamed.
        for expected in self._expected:
            if fault := expected.check_inputs():
                raise CallError("wrong", f"{fault} while it was timed")
        count = len(candidates)
        by_candidate = [self._own_us(c, samples_us[i::count]) for i, c in enumerate(candidates)]
        return Timings(by_candidate, conditions)

    def _own_us(self, candidate: Candidate, by_load: list[list[float]]) -> list[list[float]]:
        """A candidate's samples, less the part of a shared pass that another GEMM pays."""
        site = self._expected[0].site
        others_us = (shared_us(site, load, candidate.config, self._spec) for load in self._loads)
        return [[us - paid for us in each] for each, paid in zip(by_load, others_us, strict=True)]
