"""What tuning yields: candidates, trials and winners."""

import statistics
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from gemmtune.core.keys import content_key
from gemmtune.core.problem import Load, Problem
from gemmtune.core.stored import Stored
from gemmtune.core.target import Target

Config = dict[str, bool | int | str]

# "pruned" compiled but was never run: it needs too much shared memory, or spills registers.
Outcome = Literal["ok", "pruned", "compile_error", "wrong", "crash", "hang", "out_of_memory"]


@dataclass(frozen=True)
class Candidate(Stored):
    """A kernel, named `family.variant`, and a config for it."""

    kernel: str
    config: Config

    @cached_property
    def key(self) -> str:
        return content_key(self)

    def __hash__(self) -> int:
        return hash(self.key)

    @property
    def family(self) -> str:
        return self.kernel.partition(".")[0]

    def describe(self) -> str:
        settings = (f"{name}={value}" for name, value in sorted(self.config.items()))
        return " ".join([self.kernel, *settings])


@dataclass(frozen=True)
class Conditions:
    """The GPU's state while a trial was timed. What the driver does not report is `None`."""

    sm_clock_mhz: int | None = None
    memory_clock_mhz: int | None = None
    temperature_c: int | None = None
    power_w: float | None = None
    throttling: tuple[str, ...] = ()


@dataclass(frozen=True)
class Trial:
    """One candidate on one problem, load and target. `final` marks the paired test's timings."""

    problem: Problem
    load: Load
    target: Target
    candidate: Candidate
    outcome: Outcome
    phase: Literal["search", "final"] = "search"
    error: str | None = None
    samples_us: tuple[float, ...] = ()
    conditions: Conditions = Conditions()
    compile_s: float = 0.0

    @property
    def time_us(self) -> float | None:
        return statistics.median(self.samples_us) if self.samples_us else None


@dataclass(frozen=True)
class Evidence:
    """A paired test: the winner's speed-up over `rival`, with its confidence interval."""

    rival: Candidate
    speedup: float
    low: float
    high: float
    pairs: int


@dataclass(frozen=True)
class Winner:
    """The promoted candidate for a problem and target.

    Times are weighted over the task's loads, and were taken together. `evidence` is `None` for an
    incumbent that no candidate beat.
    """

    problem: Problem
    target: Target
    candidate: Candidate
    time_us: float
    library_us: float | None = None
    evidence: Evidence | None = None
