"""What runs inside the measuring worker: the only code of the search that touches a GPU."""

import contextlib
import functools
import os
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from gemmtune.core.errors import InputError
from gemmtune.core.problem import Load, Site
from gemmtune.core.results import Candidate, Conditions
from gemmtune.core.target import CPU, Device
from gemmtune.kernels.contract import Kernel, Launch
from gemmtune.kernels.cost_model import shared_us
from gemmtune.kernels.registry import describe_device
from gemmtune.search.measure.gpu_state import conditions_of, uuid_of
from gemmtune.search.measure.neighbours import (
    LEAD_IN_US,
    Crowd,
    LeadIn,
    runs_chained,
    with_fresh_inputs,
)
from gemmtune.search.measure.timing import Call, Setting, time_interleaved, time_sustained
from gemmtune.search.user.verify import UserExpected
from gemmtune.search.verify.check import Expected
from gemmtune.search.worker_process import CallError
from gemmtune.workloads.inputs import make_operands


@dataclass(frozen=True)
class Timings:
    """Samples by candidate, then load, then round, and the GPU's state just after them."""

    samples_us: list[list[list[float]]]
    conditions: Conditions


class _Span(NamedTuple):
    """A call to time, its setting, and the part of its time that is not the candidate's.

    That is the lead-in, and the share of a pass that another GEMM pays.
    """

    call: Call
    setting: Setting = contextlib.nullcontext
    others_us: float = 0.0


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
        if self._spec.is_hopper and not self._expected[0].site.call:
            time_interleaved([self._lead_in], 1, self._device, settings=[self._crowd.present])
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

    @functools.cached_property
    def _crowd(self) -> Crowd:
        return Crowd(self._spec)

    @functools.cached_property
    def _lead_in(self) -> LeadIn:
        return LeadIn(self._spec)

    def _reset(self) -> None:
        for expected in self._expected:
            expected.reset()

    def time(self, candidates: Sequence[Candidate], rounds: int) -> Timings:
        """Time the candidates on every load, then check that they left the inputs unchanged."""
        spans = self._spans(candidates)
        samples_us = self._time_spans(spans, rounds)
        count = len(candidates)
        return self._timings([samples_us[i::count] for i in range(count)])

    def sustain(
        self, candidates: Sequence[Candidate], load_index: int, rounds: int, counts: tuple[int, int]
    ) -> Timings:
        """Time the candidates on one load, in turns of so many settling and timed launches."""
        spans = self._spans(candidates)[load_index * len(candidates) :][: len(candidates)]
        turns_us = time_sustained([span.call for span in spans], rounds, self._device, *counts)
        each = zip(turns_us, spans, strict=True)
        return self._timings([[[us - span.others_us for us in own]] for own, span in each])

    def _timings(self, samples_us: list[list[list[float]]]) -> Timings:
        """The samples that were just taken, if their launches left the inputs unchanged."""
        conditions = conditions_of(uuid_of(self._device))
        # Otherwise the next candidate would be blamed.
        for expected in self._expected:
            if fault := expected.check_inputs():
                raise CallError("wrong", f"{fault} while it was timed")
        return Timings(samples_us, conditions)

    def slowdowns(self, candidates: Sequence[Candidate], rounds: int) -> list[list[float]]:
        """How many times as long each candidate takes beside a collective, on each load."""
        alone = [span._replace(setting=contextlib.nullcontext) for span in self._spans(candidates)]
        crowded = [span._replace(setting=self._crowd.present) for span in alone]
        times_us = [*map(statistics.median, self._time_spans(alone + crowded, rounds))]
        ratios = [times_us[len(alone) + i] / times_us[i] for i in range(len(alone))]
        return [ratios[i :: len(candidates)] for i in range(len(candidates))]

    def _spans(self, candidates: Sequence[Candidate]) -> list[_Span]:
        """What to time for each load, and within that for each candidate."""
        spans = []
        for expected, load in zip(self._expected, self._loads, strict=True):
            site, operands = expected.site, expected.operands
            for candidate in candidates:
                launch = self._launches[candidate]
                others_us = shared_us(site, load, candidate.config, self._spec)
                if runs_chained(site, load, self._spec):
                    call = self._lead_in.before(launch, site, operands)
                    fresh = functools.partial(with_fresh_inputs, operands)
                    spans.append(_Span(call, fresh, others_us + LEAD_IN_US))
                else:
                    call = functools.partial(launch, operands, torch.empty_strided)
                    spans.append(_Span(call, others_us=others_us))
        return spans

    def _time_spans(self, spans: Sequence[_Span], rounds: int) -> list[list[float]]:
        calls, settings, others_us = zip(*spans, strict=True)
        samples_us = time_interleaved(calls, rounds, self._device, self._reset, settings)
        return [[us - less for us in own] for own, less in zip(samples_us, others_us, strict=True)]
