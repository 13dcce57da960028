"""What a benchmark case is, and what timing one yields."""

import abc
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from gemmtune.core.problem import Task

Kind = Literal["decode", "forward", "backward"]


@dataclass(frozen=True)
class Race:
    """The calls that a case compares, on one set of inputs.

    `fault` says what is wrong with a contender's result, if anything is. `kernel` describes what
    gemmtune runs, and `saved_bytes` what a contender keeps for its backward pass.
    """

    contenders: dict[str, Callable[[], Any]]
    fault: Callable[[str, Any], str | None]
    kernel: Callable[[], str]
    saved_bytes: Callable[[str], int] | None = None


class Case(abc.ABC):
    """One problem of a benchmark suite."""

    suite: str
    name: str
    kind: Kind

    @abc.abstractmethod
    def tasks(self) -> list[Task]:
        """List the tasks to tune before the case is timed."""

    @abc.abstractmethod
    def work(self) -> tuple[int, int]:
        """Count the floating-point operations, and the fewest bytes that must move."""

    @abc.abstractmethod
    def race(self, device: torch.device, peers: Collection[str]) -> Race:
        """Make the inputs, and the calls of gemmtune and of those `peers` that the suite has."""


@dataclass(frozen=True)
class Measurement:
    """The median times of one case. A contender that failed or was wrong is only in `errors`."""

    suite: str
    case: str
    kind: Kind
    device: str
    floor_us: float
    times_us: dict[str, float]
    kernel: str
    errors: dict[str, str]
    saved_bytes: dict[str, int] = field(default_factory=dict)
