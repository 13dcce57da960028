"""Timing several calls in interleaved rounds, so that drift affects them all alike."""

import contextlib
import functools
import random
import time
from collections.abc import Callable, Iterator, Sequence

import torch

from gemmtune.core.collector import collector_paused

FLUSH_BYTES = 256 << 20  # several times any L2 cache
BACKLOG_FLUSHES = 10  # about a millisecond of work
LEAD_SPANS = 3  # how far the host must stay ahead of the GPU

Call = Callable[[], object]
Setting = Callable[[], contextlib.AbstractContextManager[None]]


def time_interleaved(
    calls: Sequence[Call],
    rounds: int,
    device: torch.device,
    before: Call = lambda: None,
    settings: Sequence[Setting] = (),
) -> list[list[float]]:
    """Return microseconds by call, then by round. A round runs each call once, in random order.

    On a GPU the calls run on the current stream, each with a cold L2 cache, and the time that the
    host takes to launch them does not count. Nor does `before`, which precedes each call. Nor
    do `settings`, if each call has one: the context in which a GPU times it, after the flush.
    """
    # Power capping, time slices and the queue's depth all come round regularly, and any fixed
    # order can fall in step with them. A fair draw for each round cannot, whatever they do: so
    # between equal calls, who wins a round is the toss of a coin. The paired test relies on it.
    generator, count = random.Random(), len(calls)
    order = [index for _ in range(rounds) for index in generator.sample(range(count), count)]
    if device.type == "cuda":
        with torch.cuda.device(device):
            for call in calls:
                before()
                call()  # the first call may allocate, or load a module
            spans = list(zip(calls, settings or [contextlib.nullcontext] * count, strict=True))
            times_us = _time_on_gpu([spans[index] for index in order], device, before)
    else:
        times_us = [_time_on_host(calls[index], before) for index in order]
    samples_us: list[list[float]] = [[] for _ in calls]
    for index, time_us in zip(order, times_us, strict=True):
        samples_us[index].append(time_us)
    return samples_us


def time_sustained(
    calls: Sequence[Call], rounds: int, device: torch.device, settling: int, timed: int
) -> list[list[float]]:
    """Return each call's microseconds when it runs back to back, by call and then by round.

    A card's clock follows its power with a lag, so a single call would run on another's clock. In
    its turn a call runs `settling` times, and then `timed` times of which the mean counts.
    """

    def repeat(call: Call, count: int) -> None:
        for _ in range(count):
            call()

    @contextlib.contextmanager
    def settled(call: Call) -> Iterator[None]:
        repeat(call, settling)
        yield

    turns = [functools.partial(repeat, call, timed) for call in calls]
    settings: list[Setting] = [functools.partial(settled, call) for call in calls]
    turns_us = time_interleaved(turns, rounds, device, settings=settings)
    return [[turn_us / timed for turn_us in own] for own in turns_us]


def _time_on_host(call: Call, before: Call) -> float:
    """Time one call with the garbage collector off: a full collection takes longer than most."""
    before()
    with collector_paused():
        start = time.perf_counter()
        call()
        return (time.perf_counter() - start) * 1e6


def _time_on_gpu(
    calls: Sequence[tuple[Call, Setting]], device: torch.device, before: Call
) -> list[float]:
    """Time each call between two CUDA events, after flushing the L2 cache."""
    flush = torch.empty(FLUSH_BYTES // 4, dtype=torch.int32, device=device)
    starts = [torch.cuda.Event(enable_timing=True) for _ in calls]
    ends = [torch.cuda.Event(enable_timing=True) for _ in calls]
    for index, (call, setting) in enumerate(calls):
        before()
        # If the GPU ran dry between two events, they would time the host. `query` does not block.
        catching_up = index == 0 or ends[max(index - LEAD_SPANS, 0)].query()
        for _ in range(BACKLOG_FLUSHES if catching_up else 1):
            flush.zero_()
        with setting():
            starts[index].record()
            call()
            ends[index].record()
    torch.cuda.synchronize(device)
    return [start.elapsed_time(end) * 1e3 for start, end in zip(starts, ends, strict=True)]
