"""Launching one config of a user's kernel inside a compiled graph."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from gemmtune.core.errors import InputError
from gemmtune.core.results import Candidate
from gemmtune.core.target import Device
from gemmtune.kernels.user.definition import Arguments
from gemmtune.kernels.user.kernel import UserKernel, UserLaunch, UserOperands
from gemmtune.runtime.user.autotune import Autotuned
from gemmtune.search.user.verify import UserExpected
from gemmtune.torch_compat.distributed import compiler_backend


def peer_launch(
    expected: UserExpected, blocked: Collection[Candidate], device: Device
) -> UserLaunch:
    """The launch of what a job runs untuned: the first config that is not pruned or blocked."""
    for candidate in expected.unpruned():
        if candidate not in blocked:
            launch: UserLaunch = UserKernel().load(expected.site, candidate.config, device)
            return launch
    raise InputError("every config of the kernel is pruned or blocked")


def compiled_launch(launch: UserLaunch, backend: str) -> UserLaunch:
    """Wrap a launch so that it goes through the op that a job's compiled graph would call."""
    return _CompiledLaunch(launch.definition, launch.config, launch.peer, backend)


@dataclass(frozen=True, eq=False)
class _CompiledLaunch(UserLaunch):
    """A launch that compiles a graph around itself each time that it is called."""

    backend: str = "aot_eager"

    def __call__(self, operands: UserOperands, allocate: object = None) -> None:
        kernel = _FixedKernel(UserLaunch(self.definition, self.config), operands.grid)

        def graph(arguments: Arguments) -> None:
            kernel[(1,)](**arguments)

        torch.compiler.reset()
        # As in a job, what the op cannot carry, such as a tensor descriptor, breaks the graph.
        backend = compiler_backend(self.backend)
        torch.compile(graph, backend=backend, dynamic=False)(operands.arguments)


class _FixedKernel(Autotuned):
    """A kernel that runs one config on one grid, and looks nothing up."""

    def __init__(self, launch: UserLaunch, grid: Any) -> None:
        super().__init__(launch.definition)
        self._launch, self._grid = launch, grid

    def launch(
        self, grid: Any, args: Sequence[Any], kwargs: Arguments, warmup: bool = False
    ) -> None:
        self._launch(UserOperands(kwargs, self._grid))
