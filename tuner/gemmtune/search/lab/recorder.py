"""Recording a space, by verifying and timing every candidate in it.

All are timed briefly, in random batches beside an anchor, as their binaries arrive. The better
ones are then timed again in further batches, so that the best have the most samples.
"""

import contextlib
import random
import statistics
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait

from gemmtune.core.errors import InputError
from gemmtune.core.problem import Task
from gemmtune.core.results import Candidate
from gemmtune.core.target import Device
from gemmtune.kernels.contract import Kernel
from gemmtune.search.compile_pool import CompilePool, CompileResult
from gemmtune.search.lab.recording import Entry, Overheads, Recording
from gemmtune.search.limits import Limits
from gemmtune.search.measure.measurer import Measurer
from gemmtune.search.trials import by_round
from gemmtune.search.worker_process import CallError

BATCH = 24
SCREENING_ROUNDS = 2
# How many of the fastest are timed again, and for how many rounds.
RETIMINGS = ((288, 2), (96, 3), (48, 5), (24, 8), (24, 8))


def record_spaces(
    tasks: Sequence[Task],
    kernels: Sequence[Kernel],
    device_name: str,
    limit_s: float,
    *,
    needs_gpu: bool = False,
) -> Iterator[Recording]:
    """Yield a recording of each task that is begun within the limit. The last may be partial."""
    deadline = time.monotonic() + limit_s
    by_name, limits = {kernel.name: kernel for kernel in kernels}, Limits()
    measurer = Measurer(device_name, by_name, limits)
    with contextlib.ExitStack() as workers:
        workers.callback(measurer.release)
        device = measurer.describe_device()
        if needs_gpu and not device.is_gpu:
            raise InputError("the reference problems need a GPU: on a CPU, name a small SOURCE")
        compilers = workers.enter_context(contextlib.closing(CompilePool(by_name, device, limits)))
        queued = [_submit(task, kernels, device, compilers) for task in tasks]
        for task, futures in zip(tasks, queued, strict=True):
            if time.monotonic() < deadline:
                recording = Recording(task, device, len(futures))
                _Recorder(recording, measurer, limits).run(futures, deadline)
                yield recording


def _submit(
    task: Task, kernels: Sequence[Kernel], device: Device, compilers: CompilePool
) -> dict[Candidate, Future[CompileResult]]:
    """Queue the compile of every candidate of the task, in random order."""
    site = task.problem.site
    takers = [kernel for kernel in kernels if kernel.declines(site, device) is None]
    candidates = [Candidate(k.name, config) for k in takers for config in k.space(site, device)]
    random.Random(0).shuffle(candidates)  # so that a partial recording is a fair sample
    return {candidate: compilers.submit(task, candidate, None) for candidate in candidates}


class _Recorder:
    """Fills in one recording."""

    def __init__(self, recording: Recording, measurer: Measurer, limits: Limits) -> None:
        self._recording, self._measurer, self._limits = recording, measurer, limits
        self._entries, self._loads = recording.entries, recording.task.loads
        self._random = random.Random(0)
        self._loaded: set[Future[CompileResult]] = set()
        self._verify_s: dict[bool, list[float]] = {False: [], True: []}  # by whether it was loaded
        self._spent: list[tuple[int, float]] = []  # each batch's launches, and its other seconds
        self._anchor: Candidate | None = None

    def run(self, futures: dict[Candidate, Future[CompileResult]], deadline: float) -> None:
        """Screen each candidate as its binary arrives, then time the fastest again."""
        start = time.monotonic()
        self._measurer.use(self._recording.task.problem.site, self._loads)
        setup_s = time.monotonic() - start
        left = dict(futures)
        while left and (left_s := deadline - time.monotonic()) > 0:
            ready = [candidate for candidate, future in left.items() if future.done()]
            if len(ready) < min(BATCH, len(left)):
                wait({f for f in left.values() if not f.done()}, left_s, FIRST_COMPLETED)
                continue
            batch = self._random.sample(ready, min(BATCH, len(ready)))
            self._screen([c for c in batch if self._admit(c, left.pop(c))])
        for count, rounds in RETIMINGS:
            times_us, _ = self._recording.polish(passes=2)
            best = sorted(times_us, key=times_us.__getitem__)[:count]
            self._random.shuffle(best)
            for first in range(0, len(best), BATCH):
                self._time(best[first : first + BATCH], rounds)
        self._recording.overheads = self._overheads(setup_s)

    def _admit(self, candidate: Candidate, future: Future[CompileResult]) -> bool:
        """Add a candidate's entry, verify it, and return whether it may be timed."""
        compiled = future.result().within(self._recording.device, self._limits.spill_bytes)
        entry = self._entries[candidate] = Entry(compiled.outcome, compiled.seconds, compiled.error)
        if compiled.outcome != "ok":
            return False
        start = time.monotonic()
        try:
            for index in range(len(self._loads)):
                self._measurer.verify(candidate, index)
        except CallError as error:
            entry.outcome, entry.error = error.outcome, error.reason
            return False
        self._verify_s[future in self._loaded].append(time.monotonic() - start)
        self._loaded.add(future)
        return True

    def _screen(self, batch: list[Candidate]) -> None:
        """Time a batch briefly. The fastest of the first batch becomes the anchor."""
        self._time(batch, SCREENING_ROUNDS)
        if self._anchor is None:
            timed = [c for c in batch if self._entries[c].samples_us]
            self._anchor = min(timed, key=lambda c: self._entries[c].samples_us, default=None)

    def _time(self, batch: list[Candidate], rounds: int) -> None:
        """Time a batch together with the anchor, and add the samples to their entries."""
        if batch and self._anchor and self._anchor not in batch:
            batch = [*batch, self._anchor]
        if not (batch := [c for c in batch if self._entries[c].outcome == "ok"]):
            return
        start = time.monotonic()
        try:
            timings = self._measurer.time(batch, rounds, len(batch) * max(self._verify_s[False]))
        except CallError as error:
            self._blame(batch, rounds, error)
            return
        kernels_us = 0.0
        for candidate, by_load in zip(batch, timings.samples_us, strict=True):
            entry = self._entries[candidate]
            entry.samples_us += by_round(self._loads, by_load)
            entry.batches += [len(self._spent)] * rounds
            kernels_us += sum(map(sum, by_load)) * (1 + 1 / rounds)  # with the untimed first call
        launches = len(batch) * len(self._loads) * rounds
        self._spent.append((launches, time.monotonic() - start - kernels_us / 1e6))

    def _blame(self, batch: list[Candidate], rounds: int, error: CallError) -> None:
        """Time a failed batch one by one to find the culprit: a GPU reports faults late."""
        if len(batch) == 1:
            entry = self._entries[batch[0]]
            entry.outcome, entry.error = error.outcome, error.reason
            entry.samples_us, entry.batches = [], []
            return
        self._anchor = None
        for candidate in batch:
            self._time([candidate], rounds)

    def _overheads(self, setup_s: float) -> Overheads:
        """Estimate the fixed costs of measuring from the time that each step took."""
        if not self._spent:
            return Overheads(setup_s)
        first_s = statistics.median(self._verify_s[False])
        verify_s = statistics.median(self._verify_s[True] or [first_s])
        sizes = [launches for launches, _ in self._spent]
        few, many = statistics.mode(sizes), max(sizes)
        few_s, many_s = (
            statistics.median(s for launches, s in self._spent if launches == size)
            for size in (few, many)
        )
        launch_s = max(many_s - few_s, 0.0) / max(many - few, 1)
        batch_s = max(few_s - few * launch_s, 0.0)
        return Overheads(setup_s, max(first_s - verify_s, 0.0), verify_s, batch_s, launch_s)
