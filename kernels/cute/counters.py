"""The counter from which a launch's blocks take their tiles. It must start at zero.

Making one and zeroing it take a third of a call's host time. So on a GPU's default stream, which no
graph can capture, a launch takes the next of a batch that was zeroed at once. None is used twice.
"""

from collections.abc import Iterator
from itertools import repeat

import torch
from torch import Tensor

from gemmtune.torch_compat import empty_on_current_gpu

BATCH = 4096
_DEFAULT_STREAM = 0

# The tensor that must be held until the launch, the counter's address, and whether to zero it.
Counter = tuple[Tensor, int, bool]

_zeroed: dict[int, Iterator[Counter]] = {}


def counter_for(gpu: int, stream: int) -> Counter:
    """On the current GPU, which is `gpu`, and its current stream."""
    if stream != _DEFAULT_STREAM:
        own = empty_on_current_gpu((1,), (1,), torch.int32)
        return own, own.data_ptr(), True
    while gpu not in _zeroed or (counter := next(_zeroed[gpu], None)) is None:
        batch = empty_on_current_gpu((BATCH,), (1,), torch.int32).fill_(0)
        first = batch.data_ptr()
        _zeroed[gpu] = zip(repeat(batch), range(first, first + batch.nbytes, 4), repeat(False))
    return counter
