"""The launches of a pass, listed once so that the host can issue them again on other tensors.

A list is to the host what a CUDA graph is to the GPU, except that every address may change from run
to run. It holds no memory: each run takes its results, and one workspace for all the temporaries,
from torch's allocator. `dry_run.py` makes one.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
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


class LaunchList(NamedTuple):
    """A pass's launches, as a function that takes an allocator and the arguments of `run`."""

    layouts: list[Layout]  # of what each run allocates
    function: Callable[..., list[Tensor]]

    def run(self, inputs: Sequence[Tensor], addresses: Sequence[int]) -> list[Tensor]:
        """Launch on the current GPU and stream. The inputs are laid out as the listed were."""
        return self.function(empty_on_current_gpu, inputs, addresses)
