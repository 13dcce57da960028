"""Users' kernels behind the kernel contract. Only `compile` and `load` run a user's code."""

import contextlib
import os
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from gemmtune.core.errors import CompileError
from gemmtune.core.problem import Load, Site
from gemmtune.core.results import Candidate, Config
from gemmtune.core.target import Device
from gemmtune.kernels.contract import Kernel, Resources
from gemmtune.kernels.user import loading
from gemmtune.kernels.user.arguments import allocate_arguments, grid_of
from gemmtune.kernels.user.definition import (
    NAME,
    Arguments,
    Definition,
    TritonConfig,
    definition_for,
)
from gemmtune.kernels.versions import triton_version


class UserOperands(NamedTuple):
    """The arguments and the grid of one call of a user's kernel."""

    arguments: Arguments
    grid: Callable[[Arguments], tuple[int, ...]]


@dataclass(frozen=True, eq=False)
class UserLaunch:
    """Launches one config. With no reference, its results are compared with its `peer`'s."""

    definition: Definition
    config: TritonConfig
    peer: "UserLaunch | None" = None

    def __call__(self, operands: UserOperands, allocate: object = None) -> None:
        definition = self.definition
        arguments = self._hooked(operands)
        if definition.pre_hook:
            definition.pre_hook(arguments)
        definition.fn.run(grid=operands.grid, warmup=False, **arguments)
        if definition.post_hook:
            definition.post_hook(arguments, exception=None)

    def compile(self, operands: UserOperands) -> Any:
        """Compile for these arguments, and return Triton's binary. The interpreter has none."""
        return self.definition.fn.run(grid=operands.grid, warmup=True, **self._hooked(operands))

    def warm(self, operands: UserOperands) -> None:
        """Compile and load, so that the deadline of a launch need not cover that."""
        from triton.errors import TritonError

        from gemmtune.kernels.tl.binary import cause_of

        try:
            for launch in filter(None, (self, self.peer)):
                # Reading `run` builds the launcher, and checks the binary against the GPU.
                getattr(launch.compile(operands), "run", None)
        except (TritonError, RuntimeError) as error:
            raise CompileError(f"Triton failed: {cause_of(error)}") from None

    def _hooked(self, operands: UserOperands) -> Arguments:
        """The arguments and the config's settings, after the config's own hook has seen them."""
        arguments: Arguments = operands.arguments | self.config.all_kwargs()
        if self.config.pre_hook:
            self.config.pre_hook(arguments)
        return arguments


@dataclass(frozen=True, eq=False)
class UserKernel(Kernel):
    """A user's kernel with the configs that pruning left at `rows`. The first runs untuned."""

    candidates: tuple[Candidate, ...] = ()
    rows: int = 1
    peer: Candidate | None = None
    name = NAME

    def versions(self) -> dict[str, str]:
        return {"triton": triton_version()}  # a kernel's source is part of its site

    def declines(self, site: Site, device: Device) -> str | None:
        return None if site.call else "it runs only users' kernels"

    def space(self, site: Site, device: Device) -> list[Config]:
        return [candidate.config for candidate in self.candidates]

    def accepts(self, site: Site, config: Config, device: Device) -> bool:
        definition = definition_for(site.call) if site.call else None
        if definition is None:
            return False
        # Pruning may make configs. A job runs a winner only if its own pruning returns that one.
        may_make = bool(definition.pruners.get("early_config_prune"))
        return may_make or Candidate(NAME, config) in definition.candidates

    def costs_us(
        self, site: Site, loads: Sequence[Load], configs: Sequence[Config], device: Device
    ) -> np.ndarray:
        return np.ones((len(loads), len(configs)))  # equal costs say that there is no model

    def default(self, site: Site, rows: int, device: Device) -> Config:
        return self.candidates[0].config

    def binary_key(self, site: Site, config: Config, device: Device) -> Hashable:
        return site, self.rows, Candidate(NAME, config)  # Triton specialises on the arguments

    def compile(self, site: Site, config: Config, device: Device) -> Resources:
        """Try to compile. A module or a hook may need a GPU, so a failure is left for `load`."""
        assert site.call is not None
        with contextlib.suppress(Exception):
            if device.is_gpu:
                _pretend_to_have(device)
                launch = self.load(site, config, device)
                place = site.call, self.rows, torch.device("meta"), torch.empty_strided
                arguments = allocate_arguments(launch.definition, *place)
                binary = launch.compile(UserOperands(arguments, grid_of(site.call, self.rows)))
                return Resources(binary.metadata.shared)
        return Resources()

    def load(self, site: Site, config: Config, device: Device) -> Any:
        assert site.call is not None
        definition = loading.loaded_for(site.call)
        if os.environ.get("TRITON_INTERPRET") == "1":
            from gemmtune.kernels.tl.interpreter import mend_loop_bounds, skip_unread_checks

            mend_loop_bounds()
            skip_unread_checks()
        peer = UserLaunch(definition, definition.config_of(self.peer)) if self.peer else None
        return UserLaunch(definition, definition.config_of(Candidate(NAME, config)), peer)


@dataclass(frozen=True)
class _AbsentGpu:
    """As much of a driver as Triton asks for when it only compiles."""

    arch: int

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> Any:
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", self.arch, 32)


def _pretend_to_have(device: Device) -> None:
    """Make Triton compile for this device in a worker that sees no GPU.

    Its binaries land where a real launch looks for them.
    """
    from triton.runtime import driver

    driver.set_active(_AbsentGpu(device.arch))
