"""What a validation finds."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

Status = Literal["passed", "failed", "skipped"]
Transport = Literal["nccl", "gloo-shared-gpu", "gloo-cpu"]


@dataclass(frozen=True)
class Check:
    """`detail` is what was measured, the cause of a failure, or why the check could not run."""

    name: str
    status: Status
    detail: str


def judged(name: str, faults: Iterable[str | None], detail: str) -> Check:
    """A check that fails with the first of `faults` or, if there is none, passes with `detail`."""
    fault = next(filter(None, faults), None)
    return Check(name, "failed", fault) if fault else Check(name, "passed", detail)


def finished(world: int) -> Check:
    return Check("ranks", "passed", f"{world} of {world} ranks finished")


def unfinished(cause: str, names: Iterable[str]) -> tuple[Check, ...]:
    """The checks of a run whose ranks did not finish."""
    skipped = (Check(name, "skipped", "the ranks did not finish") for name in names)
    return (Check("ranks", "failed", cause), *skipped)


@dataclass(frozen=True, kw_only=True)
class Report:
    """`ok` means that no check failed. Some may have been skipped."""

    ok: bool = False  # always set from the checks; a field, so that it is in the JSON
    workload: str
    world: int
    transport: Transport
    device: str
    backend: str
    torch: str
    seconds: float
    checks: tuple[Check, ...]
    warnings: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "ok", all(check.status != "failed" for check in self.checks))

    def check(self, name: str) -> Check:
        return {check.name: check for check in self.checks}[name]
