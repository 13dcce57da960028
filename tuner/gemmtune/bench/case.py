"""What a benchmark case is, and what timing one yields."""

import abc
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from gemmtune.core.problem import Load, Problem, Site, Task, flops, least_bytes
from gemmtune.kernels.contract import Operands
from gemmtune.kernels.moe import gemv
from gemmtune.runtime import winners
from gemmtune.search.verify.check import Expected
from gemmtune.workloads.inputs import make_operands

Kind = Literal["decode", "prefill", "forward", "backward"]


@dataclass(frozen=True)
class Race:
    """The calls that a case compares, on one set of inputs.

    `fault` says what is wrong with a contender's result, if anything is. `kernel` describes what
    gemmtune runs, and `saved_bytes` what a contender keeps for its backward pass. `error` measures
    a result's relative error, in the suites where contenders differ in it. `peak_bytes` is the
    most memory that a call holds at once.
    """

    contenders: dict[str, Callable[[], Any]]
    fault: Callable[[str, Any], str | None]
    kernel: Callable[[], str]
    saved_bytes: Callable[[str], int] | None = None
    error: Callable[[str, Any], float | None] = lambda name, result: None
    peak_bytes: Callable[[str], int] | None = None


class Case(abc.ABC):
    """One problem of a benchmark suite."""

    suite: str
    name: str
    kind: Kind
    is_fp8 = False  # whether its floor has FP8's rate
    is_crowded = False  # whether it is also timed beside a collective
    is_sustained = False  # whether its calls are so long that each should set the card's clock

    def regime(self) -> str:
        """The cases of its suite that it has a mean with, unless its kind says that."""
        return ""

    @abc.abstractmethod
    def tasks(self) -> list[Task]:
        """List the tasks to tune before the case is timed."""

    @abc.abstractmethod
    def work(self) -> tuple[int, int]:
        """Count the floating-point operations, and the fewest bytes that must move."""

    @abc.abstractmethod
    def race(self, device: torch.device, peers: Collection[str]) -> Race:
        """Make the inputs, and the calls of gemmtune and of those `peers` that the suite has."""


class GemmCase(Case):
    """A case that is one site on one load."""

    site: Site
    load: Load

    def tasks(self) -> list[Task]:
        return [Task(Problem.at(self.site, self.load.rows), (self.load,), self.name)]

    def work(self) -> tuple[int, int]:
        return flops(self.site, self.load), least_bytes(self.site, self.load)

    def operands(self, device: torch.device) -> Operands:
        """Make inputs with another seed than the tuner's, so that no winner has seen them."""
        return make_operands(self.site, self.load, device, seed=1)

    def race_on(
        self, operands: Operands, calls: dict[str, Callable[[], Any]], peers: Collection[str]
    ) -> Race:
        """The race of gemmtune's call and those of the `peers`, which each return one tensor."""
        expected = Expected(self.site, operands, self.load)
        return Race(
            {name: call for name, call in calls.items() if name in ("gemmtune", *peers)},
            lambda _, result: expected.check(lambda *_: [result]),
            lambda: describe_choice(self.tasks(), operands.a.device),
        )


def describe_choice(tasks: Iterable[Task], device: torch.device) -> str:
    """Name the candidate that a job runs for each task, and say if it is untuned."""
    choices = (winners.choice_for(it.problem.site, it.problem.bucket, device) for it in tasks)
    return " | ".join(each.describe() + ("" if tuned else " (untuned)") for each, tuned in choices)


def describe_layer(call: Callable[[], Any], tasks: Iterable[Task], device: torch.device) -> str:
    """`describe_choice` for a call of the expert layer, which may run the GEMVs instead."""
    winners.drop_plans()
    call()
    by_gemv = any(prepared.gemv for prepared in winners.plans.gemvs.values())
    return gemv.NAME if by_gemv else describe_choice(tasks, device)


@dataclass(frozen=True)
class Measurement:
    """The median times of one case.

    A contender that was skipped, failed or was wrong is only in `errors`. `variants` names the
    fastest config or mode of each peer that has several. `crowded_us` are the times beside a
    collective, in the suite that takes them.
    """

    suite: str
    case: str
    kind: Kind
    regime: str = field(default="", kw_only=True)
    device: str
    floor_us: float
    times_us: dict[str, float]
    kernel: str
    errors: dict[str, str]
    saved_bytes: dict[str, int] = field(default_factory=dict)
    relative_errors: dict[str, float] = field(default_factory=dict)
    variants: dict[str, str] = field(default_factory=dict)
    crowded_us: dict[str, float] = field(default_factory=dict)
    peak_bytes: dict[str, int] = field(default_factory=dict)
