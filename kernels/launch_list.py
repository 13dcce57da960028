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
    """One launch. Each address is a place among the arguments, a tensor's number and an offset."""

    launch: Launcher
    blocks: int
    arguments: list[Any]
    pointers: list[tuple[int, int, int]]
    descriptors: list[tuple[int, int, int, Callable[[int], Any]]]


class LaunchList(NamedTuple):
    """A pass's launches. Tensors are numbered: the inputs, then those that each run allocates."""

    layouts: list[Layout]
    steps: list[Step]
    results: list[int]

    def run(self, inputs: Sequence[Tensor], addresses: Sequence[int]) -> list[Tensor]:
        """Launch on the current GPU and stream. The inputs are laid out as the listed were."""
        made = [*starmap(empty_on_current_gpu, self.layouts)]
        addresses = [*addresses, *map(Tensor.data_ptr, made)]
        for launch, blocks, template, pointers, descriptors in self.steps:
            arguments = template.copy()
            for place, number, offset in pointers:
                arguments[place] = addresses[number] + offset
            for place, number, offset, describe in descriptors:
                arguments[place] = describe(addresses[number] + offset)
            launch(blocks, arguments)
        return [*map([*inputs, *made].__getitem__, self.results)]
