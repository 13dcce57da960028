"""The checks and report that every validation returns."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

Status = Literal["passed", "failed", "skipped"]
Transport = Literal["nccl", "gloo-shared-gpu", "gloo-cpu"]


@dataclass(frozen=True)
class Check:
    """The result of one check in a `Report`.

    Attributes:
        name: What was checked, such as `outputs`.
        status: `passed`, `failed` or `skipped`.
        detail: What was measured, the cause of a failure, or why the check could not run.

    Example:
        >>> from gemmtune.validate import Check
        >>> Check("outputs", "skipped", "the ranks did not finish").status
        'skipped'
    """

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
    """What a validation found. `CpReport` and `MoeReport` add their workloads' own fields.

    Attributes:
        ok: Whether no check failed. Some may have been skipped.
        workload: `cp` or `moe`.
        world: The number of ranks.
        transport: What carried the collectives: `nccl`, `gloo-shared-gpu` or `gloo-cpu`.
        device: The GPU's name, or `cpu`.
        backend: The `torch.compile` backend that ran.
        torch: The version of torch.
        seconds: How long the validation took.
        checks: Every `Check`, in order.
        warnings: What the user should know, though it failed no check.

    Example:
        >>> from gemmtune.validate import Check, Report
        >>> report = Report(
        ...     workload="cp", world=2, transport="gloo-cpu", device="cpu", backend="aot_eager",
        ...     torch="2.11.0", seconds=9.0, checks=(Check("balance", "failed", "uneven"),),
        ... )
        >>> report.ok, report.check("balance").detail
        (False, 'uneven')
    """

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
        """Return the check of this name. Raises `KeyError` if there is none."""
        return {check.name: check for check in self.checks}[name]
