"""Counting calls and sampling their offsets, with no host sync and in bounded memory.

Offsets are copied to a slot of pinned memory that was filled with a mark. Once no mark is left the
copy has landed, so reading a slot takes no event and no CUDA call, and any thread may do it.
"""

import collections
import contextlib
import itertools
import random
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from gemmtune.core.problem import Site
from gemmtune.core.target import Target
from gemmtune.core.wire import Sample

if TYPE_CHECKING:
    from gemmtune.runtime.replays import Capture

SLOTS = 64
SLOT_GROUPS = 4096
KEPT_LOADS = 8
FIRST_CALLS = 4  # all of these are sampled
MEAN_GAP = 32  # calls between a meter's later samples
LEAST_GAP_S = 0.01  # between any two later samples
LANDING_S = 60.0

_MARK = -(1 << 31)
_warm_ups = 0  # under way


@contextlib.contextmanager
def warming_up() -> Iterator[None]:
    """A context in which the job runs made-up tokens, so its calls count but their loads do not."""
    global _warm_ups
    _warm_ups += 1
    try:
        yield
    finally:
        _warm_ups -= 1


@dataclass(eq=False, slots=True)
class Meter:
    """The count of one problem's calls, and its sampled loads. Call number `due` is sampled."""

    site: Site
    target: Target
    rows: int  # as last sampled
    calls: int = 0
    due: int = 1
    reported: int = 0
    in_flight: int = 0
    sampled_replays: int = 0
    names: tuple[str, ...] = ()  # under `gemmtune run`, the modules that call it
    # The row count, the offsets, and the number of the call.
    loads: collections.deque[tuple[int, list[int], int]] = field(
        default_factory=lambda: collections.deque(maxlen=KEPT_LOADS)
    )

    def has_load(self, after: int) -> bool:
        """Whether a load was kept of a call after this count."""
        return any(call > after for *_, call in self.loads.copy())

    def samples(self, after: int, until: int) -> tuple[Sample, ...]:
        """The calls between these two counts, shared among the loads that were kept of them."""
        loads = [
            (rows, sizes)
            for rows, ends, call in self.loads.copy()
            if after < call <= until and (sizes := _sizes(ends, rows)) is not None
        ] or [(self.rows, ())]
        share, extra = divmod(until - after, len(loads))
        calls = [share + (place < extra) for place in range(len(loads))]
        return tuple(
            Sample(*load, count) for load, count in zip(loads, calls, strict=True) if count
        )


Readers = dict[Meter, int]  # the problems whose calls share some offsets, each with its row count


def _sizes(ends: list[int], rows: int) -> tuple[int, ...] | None:
    """The groups' sizes, or `None` for offsets that are not valid: a GPU's are unchecked."""
    sizes = tuple(end - start for start, end in itertools.pairwise([0, *ends]))
    return sizes if min(sizes, default=0) >= 0 and sum(sizes) <= rows else None


class Sampler:
    """Takes samples of calls' offsets, through a ring of pinned memory on a GPU."""

    def __init__(self) -> None:
        self._random = random.Random()  # our own, so that the job's stream is left alone
        self._next_s = 0.0
        self._lock = threading.Lock()
        self._free: list[Tensor] | None = None
        # The slot, the groups, each meter with its rows and its call's number, and when it began.
        self._copies: list[tuple[Tensor, int, list[tuple[Meter, int, int]], float]] = []

    def sample(self, meter: Meter, rows: int, offs: Tensor | None) -> None:
        """Note a call's load, if it is time to. On a GPU, the offsets' device must be current."""
        call, now = meter.calls, time.monotonic()
        self._set_due(meter, call)
        if self._is_too_soon(call, now):
            return
        self._next_s, meter.rows = now + LEAST_GAP_S, rows
        if offs is None:
            meter.loads.append((rows, [], call))
        elif not _warm_ups:
            self._copy(offs, {meter: rows}, now)

    def puts_off(self, meter: Meter) -> bool:
        """Whether `sample` would pass over the meter's next call. If so, a later one is due."""
        if is_too_soon := self._is_too_soon(meter.calls + 1, time.monotonic()):
            self._set_due(meter, meter.calls + 1)
        return is_too_soon

    def _is_too_soon(self, call: int, now: float) -> bool:
        return call > FIRST_CALLS and now < self._next_s

    def _set_due(self, meter: Meter, call: int) -> None:
        # Layers that share a site take turns, so a fixed gap could always meet the same one.
        gap = 1 + int(self._random.random() * 2 * min(call, MEAN_GAP))
        meter.due = call + (1 if call < FIRST_CALLS else gap)

    def sample_replay(self, capture: "Capture") -> None:
        """Note a load for each problem of a graph that has just been launched, if it is time to.

        A problem's first replays fill its meter, so that the loads of a warm-up are not kept. They
        may be those of many graphs, as when an engine has one for each layer.
        """
        if _warm_ups:
            return
        now, sampled = time.monotonic(), min(meter.sampled_replays for meter in capture.rows)
        gap = 1 + int(self._random.random() * 2 * MEAN_GAP / max(capture.calls.values()))
        capture.due = capture.replays + (1 if sampled + 1 < KEPT_LOADS else gap)
        if sampled >= KEPT_LOADS and now < self._next_s:
            return
        self._next_s, unsampled = now + LEAST_GAP_S, dict(capture.rows)
        for meter, rows in unsampled.items():
            meter.rows, meter.sampled_replays = rows, meter.sampled_replays + 1
        layers = list(capture.offsets.values())
        for offsets in self._random.sample(layers, len(layers)):
            if readers := {m: rows for m, rows in offsets.readers.items() if unsampled.pop(m, 0)}:
                self._copy(offsets.tensor(), readers, now)
                self._next_s += LEAST_GAP_S  # the next graph waits for the copy
            if not unsampled:
                break

    def collect(self) -> None:
        """Give the copies that have landed to their meters."""
        with self._lock:
            copies, self._copies = self._copies, []
            for copy in copies:
                slot, groups, calls, start_s = copy
                ends = slot.numpy()[:groups].tolist()
                if _MARK in ends and time.monotonic() < start_s + LANDING_S:
                    self._copies.append(copy)
                    continue
                for meter, rows, call in calls:
                    if _MARK not in ends:
                        meter.loads.append((rows, ends, call))
                    meter.in_flight -= 1
                assert self._free is not None
                self._free.append(slot)

    def _copy(self, offs: Tensor, readers: Readers, now: float) -> None:
        """Start to copy the offsets into a free slot, or skip the sample if there is none."""
        groups, calls = len(offs), [(meter, rows, meter.calls) for meter, rows in readers.items()]
        if offs.is_cpu:
            for meter, rows, call in calls:
                meter.loads.append((rows, offs.tolist(), call))
            return
        if groups > SLOT_GROUPS:
            return
        if self._free is None:
            self._free = _pinned_slots()
        if not self._free:
            self.collect()
        with self._lock:
            if self._free:
                slot = self._free.pop()
                slot.numpy()[:groups] = _MARK
                slot[:groups].copy_(offs, non_blocking=True)
                for meter in readers:
                    meter.in_flight += 1
                self._copies.append((slot, groups, calls, now))


# Freeing pinned memory is a CUDA call, which neither a background thread nor a fork may make.
_never_freed: list[Tensor] = []


def _pinned_slots() -> list[Tensor]:
    with torch.inference_mode(False):
        ring = torch.empty(SLOTS, SLOT_GROUPS, dtype=torch.int32, device="cpu", pin_memory=True)
        _never_freed.append(ring)
        return list(ring)
