"""The contract that every kernel meets. `registry.py` lists the kernels that do."""

import abc
from collections.abc import Callable, Hashable, Sequence
from typing import Literal, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gemmtune.core.problem import Load, Site
from gemmtune.core.results import Config
from gemmtune.core.target import Device
from gemmtune.kernels.build import Build
from gemmtune.kernels.cubin import Resources as Resources


class Routing(NamedTuple):
    """The map between an expert layer's rows and its tokens, both ways, in int32.

    `sources` [M] holds each row's token, up to the last offset. `places` [T, k] holds the rows of
    each token, or -1. `operand` is the one that holds the tokens.

    GEMMs that read the same tokens may be given one `shared` list, at first empty. The first of
    them that needs a pass leaves the rows there, for the others.
    """

    sources: Tensor
    places: Tensor
    operand: Literal["a", "b"] = "a"
    shared: list[Tensor] | None = None


class Operands(NamedTuple):
    """One call's arguments, shaped as the site's form says.

    Pass it whole, read it by name and change it with `_replace`, so that no field is dropped.

    Captured tensors are shaped as `core.epilogue.Capture` says. None of M, N and K is 0. A site
    with a `top_k` has `routing`, and its routed operand has the tokens in place of the rows: `a`
    is [T, K] or, in a weight gradient, `a` is [M, T] or `b` is [T, N]. Captured tensors cover rows.

    A scale has its operand's axes, with an element for each block and any strides. Its leading axis
    may have size 1. With `routing`, `a_scale` covers the tokens.

    At a site with a `b_pair`, `b` is the first half. The second, and its scale, have the shape and
    strides of the first, and lie anywhere in memory.

    `settled` says that `b` and `offs` were complete before the stream's previous kernel read its
    own inputs. A kernel may then start on them while that one still runs.
    """

    a: Tensor
    b: Tensor
    offs: Tensor | None = None
    captures: Sequence[Tensor] = ()
    scalars: Sequence[float] = ()
    routing: Routing | None = None
    a_scale: Tensor | None = None
    b_scale: Tensor | None = None
    b_second: Tensor | None = None
    b_second_scale: Tensor | None = None
    settled: bool = False


class Allocate(Protocol):
    """Where a launch gets outputs and workspaces: `torch.empty_strided`, or a guarded one."""

    def __call__(
        self,
        size: Sequence[int],
        stride: Sequence[int],
        /,
        *,
        dtype: torch.dtype,
        device: torch.device,
    ) -> Tensor: ...


# Runs on the current stream with no host sync, at any row count, and returns one tensor for each
# output of the site's graph, laid out as `layout.layout_of` says. It never writes an operand.
# What lies past the last offset of a ragged output is unspecified.
Launch = Callable[[Operands, Allocate], list[Tensor]]


class Forecast(NamedTuple):
    """Predicted times on an idle card, and `crowding.surcharge` on each, by load and config."""

    costs_us: NDArray[np.float64]
    surcharges: NDArray[np.float64]


class Kernel(abc.ABC):
    """A kernel and its space of configs. Only `load` may touch a GPU.

    Instances hold no state beyond their options, because they are sent to worker processes.
    """

    name: str  # "family.variant"
    slow_to_start = False  # whether it takes seconds to compile, which a job would wait for

    @property
    def family(self) -> str:
        return self.name.partition(".")[0]

    @abc.abstractmethod
    def versions(self) -> dict[str, str]:
        """What the family's results depend on: its revision, and its tools' versions."""

    @abc.abstractmethod
    def declines(self, site: Site, device: Device) -> str | None:
        """Why this kernel cannot take the site, or `None` if it can."""

    @abc.abstractmethod
    def space(self, site: Site, device: Device) -> list[Config]:
        """Every config that may run at the site, at any row count. All have the same keys."""

    def accepts(self, site: Site, config: Config, device: Device) -> bool:
        """Whether a config from outside, such as a daemon's answer, is in the space."""
        return self.declines(site, device) is None and config in self.space(site, device)

    @abc.abstractmethod
    def costs_us(
        self, site: Site, loads: Sequence[Load], configs: Sequence[Config], device: Device
    ) -> NDArray[np.float64]:
        """Predicted times, good enough to rank: a row for each load, a column for each config."""

    def forecast(
        self, site: Site, loads: Sequence[Load], configs: Sequence[Config], device: Device
    ) -> Forecast:
        """`costs_us`, with surcharges where the kernel can tell what collapses when crowded."""
        costs_us = self.costs_us(site, loads, configs, device)
        return Forecast(costs_us, np.ones_like(costs_us))

    @abc.abstractmethod
    def default(self, site: Site, rows: int, device: Device) -> Config:
        """The config to run untuned. Over all row counts, a site has only a few."""

    def binary_key(self, site: Site, config: Config, device: Device) -> Hashable:
        """A key that is equal for the sites and configs that share one binary."""
        return site, tuple(sorted(config.items()))

    def builds(self, site: Site, config: Config, device: Device) -> list[Build]:
        """Every binary that the config needs, for a job to compile side by side."""
        return []

    @abc.abstractmethod
    def compile(self, site: Site, config: Config, device: Device) -> Resources:
        """Compile into the on-disk cache, with no GPU. Raises `CompileError`."""

    @abc.abstractmethod
    def load(self, site: Site, config: Config, device: Device) -> Launch:
        """A launcher for tensors on the current device. Compiles if the cache has no binary."""
