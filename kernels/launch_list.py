"""The launches of a pass, listed once so that the host can issue them again on other tensors.

A list is to the host what a CUDA graph is to the GPU, except that every address may change from run
to run. It holds no memory: each run takes its results, and one workspace for all the temporaries,
from torch's allocator. `dry_run.py` makes one.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import starmap
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmtune.torch_compat import empty_on_current_gpu

Launcher = Callable[[int, list[Any]], None]  # takes the blocks and the arguments
Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]

_address = Tensor.data_ptr


class NotListableError(Exception):
    """The pass does more than allocate tensors, view them and launch our kernels on them."""


@dataclass
class Listing:
    """What a dry run has met so far."""

    launches: list[tuple[Launcher, int, list[Any]]] = field(default_factory=list)
    plans: list[Any] = field(default_factory=list)  # the runtime's, of each GEMM


# During a dry run, a launcher adds itself to this in place of launching.
listing: ContextVar[Listing | None] = ContextVar("listing", default=None)


class Step(NamedTuple):
    """One launch, and a function that picks its arguments from all of a run's values."""

    launch: Launcher
    blocks: int
    pick: Callable[[list[Any]], Sequence[Any]]


class LaunchList(NamedTuple):
    """A pass's launches. Tensors are numbered: the inputs, then those that each run allocates.

    A run's values are the `constants`, the tensors' addresses, the `offsets` from some of those,
    and then the `descriptors` of some of all these.
    """

    layouts: list[Layout]
    constants: list[Any]
    offsets: list[tuple[int, int]]  # a value's place, and the bytes to add
    descriptors: list[tuple[int, Callable[[int], Any]]]
    steps: list[Step]
    results: list[int]

    def run(self, inputs: list[Tensor], addresses: list[int]) -> list[Tensor]:
        """Launch on the current GPU and stream. The inputs are laid out as the listed were."""
        layouts, constants, offsets, descriptors, steps, results = self
        made = [*starmap(empty_on_current_gpu, layouts)]
        values = [*constants, *addresses, *map(_address, made)]
        for place, offset in offsets:
            values.append(values[place] + offset)
        for place, describe in descriptors:
            values.append(describe(values[place]))
        for launch, blocks, pick in steps:
            launch(blocks, [*pick(values)])
        return [*map((inputs + made).__getitem__, results)]
