"""The counters from which a launch's blocks take their tiles.

A counter is zero when a kernel starts, and the kernel leaves it so. A kernel overlaps only its
neighbours in the stream, so each stream's launches go round a short ring of counters. A graph may
be replayed on any stream, so each captured launch has one of its own.

They are never freed. They come straight from the driver, since the owner of one of torch's memory
pools may discard what it holds, and since a graph that is being captured must not record the
zeroing.
"""

import contextlib
import functools
import itertools
import threading
from collections.abc import Hashable, Iterator
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

from gemmtune.kernels.cuda import bind_if_unbound, check, driver, primary_context

COUNTER_BYTES = 8  # the tiles that are taken, and the clusters that have found no more
RING = 16
BATCH = 1 << 16
_DEFAULT_STREAM = 0
_RELAXED_CAPTURE = 2
_NON_BLOCKING = 1

# What to hold from taking the next address until its kernel is launched, and the addresses.
Counters = tuple[contextlib.AbstractContextManager, Iterator[int]]

_lock = threading.RLock()
_thread = threading.local()
_unused: dict[int, Iterator[int]] = {}
_rings: dict[Hashable, Counters] = {}


class _Queries:
    """One thread's calls of the driver. Making their arguments takes longer than they do."""

    def __init__(self) -> None:
        cuda, stream, state = driver(), c_void_p(), c_int()
        context, number = c_void_p(), c_uint64()
        self.stream, self.state, self.context, self.number = stream, state, context, number
        self.get_context = functools.partial(cuda.cuCtxGetCurrent, byref(context))
        self.get_capture = functools.partial(cuda.cuStreamIsCapturing, stream, byref(state))
        self.get_stream_id = functools.partial(cuda.cuStreamGetId, stream, byref(number))


def counters_for(gpu: int, stream: int) -> Counters:
    """Where a launch on this stream of the current GPU, which is `gpu`, gets its counter."""
    try:
        ask = _thread.queries
    except AttributeError:
        ask = _thread.queries = _Queries()
    if stream == _DEFAULT_STREAM:  # each context has one, and none can be captured
        ask.get_context()  # it fails only while no context can exist
        key: Hashable = gpu, "context", ask.context.value or primary_context(gpu)
    else:
        ask.stream.value = stream
        if status := ask.get_capture():
            status = ask.get_capture() if bind_if_unbound(gpu) else status
            check(status, "asking whether the stream is captured")
        if ask.state.value:
            return contextlib.nullcontext(), iter([_new_counter(gpu)])
        if status := ask.get_stream_id():
            check(status, "identifying the stream")
        key = gpu, ask.number.value  # unlike the handle, it never names another stream
    if (counters := _rings.get(key)) is None:
        ring = itertools.cycle([_new_counter(gpu) for _ in range(RING)])
        counters = _rings.setdefault(key, (threading.RLock(), ring))
    return counters


def _new_counter(gpu: int) -> int:
    with _lock:
        if gpu not in _unused or (counter := next(_unused[gpu], None)) is None:
            counter = _zeroed_memory(gpu, BATCH * COUNTER_BYTES)
            end = counter + BATCH * COUNTER_BYTES
            _unused[gpu] = iter(range(counter + COUNTER_BYTES, end, COUNTER_BYTES))
        return counter


def _zeroed_memory(gpu: int, size_bytes: int) -> int:
    """The address of new memory in the GPU's primary context, which is zero on return."""
    cuda, doing = driver(), "making counters of tiles"
    address, stream, size = c_uint64(), c_void_p(), c_size_t(size_bytes)
    with contextlib.ExitStack() as undo:
        check(cuda.cuCtxPushCurrent_v2(c_void_p(primary_context(gpu))), doing)
        undo.callback(cuda.cuCtxPopCurrent_v2, byref(c_void_p()))
        # Otherwise, allocating and waiting would end any capture that is under way.
        mode = c_int(_RELAXED_CAPTURE)
        check(cuda.cuThreadExchangeStreamCaptureMode(byref(mode)), doing)
        undo.callback(cuda.cuThreadExchangeStreamCaptureMode, byref(mode))
        check(cuda.cuStreamCreate(byref(stream), _NON_BLOCKING), doing)
        undo.callback(cuda.cuStreamDestroy_v2, stream)
        check(cuda.cuMemAlloc_v2(byref(address), size), doing)
        check(cuda.cuMemsetD8Async(address, 0, size, stream), doing)
        check(cuda.cuStreamSynchronize(stream), doing)
    return address.value
