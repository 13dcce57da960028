"""The counter from which a launch's blocks take their tiles. It must start at zero.

Making one and zeroing it take a third of a call's host time. So on a GPU's default stream, which no
graph can capture, a launch takes the next of a batch that was zeroed at once. None is used twice.
Another context, such as a green one, has its own default stream, which would not wait for that.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import repeat
from threading import Thread

import torch
from torch import Tensor

from gemmtune.kernels.cuda import current_context, primary_context
from gemmtune.torch_compat import empty_on_current_gpu

BATCH = 4096
_DEFAULT_STREAM = 0

# The tensor that must be held until the launch, the counter's address, and whether to zero it.
Counter = tuple[Tensor, int, bool]

_zeroed: dict[int, Iterator[Counter]] = {}


def counter_for(gpu: int, stream: int) -> Counter:
    """A counter for one launch on the current GPU, which is `gpu`, and its current stream."""
    if stream == _DEFAULT_STREAM and current_context() == primary_context(gpu):
        if gpu in _zeroed and (counter := next(_zeroed[gpu], None)):
            return counter
        # A memory pool belongs to a thread, and its owner may discard what it holds.
        with suppress(RuntimeError):  # no thread starts while the interpreter ends
            (maker := Thread(target=_make_batch, args=(gpu,), name="gemmtune-counters")).start()
            maker.join()
    own = empty_on_current_gpu((1,), (1,), torch.int32)
    return own, own.data_ptr(), True


def _make_batch(gpu: int) -> None:
    """Zero a batch of counters on the default stream. A lack of memory is left for the caller."""
    with suppress(RuntimeError):
        batch = torch.zeros(BATCH, dtype=torch.int32, device=torch.device("cuda", gpu))
        first = batch.data_ptr()
        _zeroed[gpu] = zip(repeat(batch), range(first, first + batch.nbytes, 4), repeat(False))
