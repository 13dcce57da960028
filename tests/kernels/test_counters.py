"""Which launches share a counter of tiles, on a stand-in for the driver."""

import threading

import pytest

from gemmtune.core.errors import LaunchError
from gemmtune.kernels import cuda
from gemmtune.kernels.cute import counters
from support.driver import GREEN, INVALID_VALUE, PRIMARY, Driver, give

CAPTURED, SIDE, OTHER = 0x10, 0x20, 0x30
GLOBAL_CAPTURE, RELAXED_CAPTURE = 0, 2


class StreamsDriver(Driver):
    """`zeroed` holds the addresses that are known to be zero."""

    def __init__(self):
        super().__init__()
        self.mode, self.stack, self.ids = GLOBAL_CAPTURE, [], {SIDE: 7, OTHER: 8}
        self.free, self.pending, self.zeroed = 1 << 20, set(), set()

    def cuCtxPushCurrent_v2(self, context):
        self.stack.append(self.context)
        return self.cuCtxSetCurrent(context)

    def cuCtxPopCurrent_v2(self, _):
        self.thread.context = self.stack.pop()

    def cuThreadExchangeStreamCaptureMode(self, mode):
        old, self.mode = self.mode, mode._obj.value
        return give(mode, old)

    def cuStreamIsCapturing(self, stream, state):
        return self._status() or give(state, int(stream.value == CAPTURED))

    def cuStreamGetId(self, stream, number):
        return give(number, self.ids[stream.value])

    def cuStreamCreate(self, stream, _):
        return give(stream, 0x40)

    def cuStreamDestroy_v2(self, _):
        return 0

    def cuMemAlloc_v2(self, address, size):
        assert (self.mode, self.context) == (RELAXED_CAPTURE, PRIMARY)
        self.free += size.value
        return self._status() or give(address, self.free - size.value)

    def cuMemsetD8Async(self, address, value, size, _):
        self.pending |= set() if value else set(range(address.value, address.value + size.value))
        return 0

    def cuStreamSynchronize(self, _):
        assert self.mode == RELAXED_CAPTURE
        self.zeroed |= self.pending
        return 0


@pytest.fixture
def driver(monkeypatch):
    stand_in = StreamsDriver()
    for module in (cuda, counters):
        monkeypatch.setattr(module, "driver", lambda: stand_in)
    for name, value in {
        "_unused": {},
        "_rings": {},
        "BATCH": 5,
        "_thread": threading.local(),
    }.items():
        monkeypatch.setattr(counters, name, value)
    cuda.primary_context.cache_clear()
    yield stand_in
    cuda.primary_context.cache_clear()


def taken(stream, launches=3 * counters.RING):
    return [next(counters.counters_for(0, stream)[1]) for _ in range(launches)]


def test_launches_that_may_overlap_have_zeroed_counters_of_their_own(driver):
    runs = [taken(stream) for stream in (SIDE, OTHER, CAPTURED, 0)]
    driver.thread.context, driver.ids[SIDE] = GREEN, 9  # the handle now names another stream
    runs += taken(0), taken(SIDE)
    assert [len(set(run)) // counters.RING for run in runs] == [1, 1, 3, 1, 1, 1]
    assert all(run[i] != run[i - 1] for run in runs for i in range(len(run)))
    words = [at + word for run in runs for at in set(run) for word in (0, 4)]
    assert len(set(words)) == len(words)
    assert set(words) <= driver.zeroed
    assert (driver.context, driver.mode) == (GREEN, GLOBAL_CAPTURE)


def test_a_lack_of_memory_is_an_error_that_leaves_the_thread_as_it_was(driver):
    driver.thread.context, driver.refusal = GREEN, INVALID_VALUE
    with pytest.raises(LaunchError, match="making counters"):
        taken(0)
    assert (driver.context, driver.mode) == (GREEN, GLOBAL_CAPTURE)
    driver.refusal = 0
    assert set(taken(0)) <= driver.zeroed
