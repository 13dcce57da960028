"""Launching winners one by one in a worker process, and deciding which of them are at fault."""

import dataclasses
import os
from collections.abc import Iterable, Iterator, Sequence

from gemmtune.core.snapshot import Block, Snapshot
from gemmtune.search.limits import Limits
from gemmtune.search.worker_process import CallError, Worker
from gemmtune.validate.sites import workload
from gemmtune.validate.sites.findings import Finding, Subject
from gemmtune.validate.sites.workload import Case
from gemmtune.validate.specs import default_backend


def validate_sites(
    subjects: Iterable[Subject], blocks: Sequence[Block], device: str, timeout_s: float
) -> Iterator[Finding]:
    """Launch each winner inside a compiled workload of its own site, on `cpu` or `cuda:N`.

    A block is for good, so a winner is at fault only if what would run in its place does better.
    One that crashes, or takes over `timeout_s` to compile and run, must also do so twice.
    """
    runner = _Runner(timeout_s)
    try:
        for subject in subjects:
            winner = subject.winner
            standing = tuple(block for block in blocks if block.problem == winner.problem)
            pinned = Snapshot("validation", 0.0, (winner,), standing)
            head = winner.problem.site, subject.loads, pinned, winner.candidate
            case = Case(*head, device, default_backend(device != "cpu"))
            block = Block(winner.problem, winner.target, winner.candidate)
            without = Snapshot("control", 0.0, (), (*standing, block))
            yield _judge(runner, case, dataclasses.replace(case, pinned=without, candidate=None))
    finally:
        runner.close()


class _Runner:
    """Runs cases in a worker process, and starts another when one has ended it."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._worker: Worker[object] | None = None

    def failure(self, case: Case) -> CallError | None:
        """Run the case, and return its error if it fails."""
        if not (self._worker and self._worker.alive):
            self._worker = Worker(object, dict(os.environ), Limits().setup_s)
        try:
            self._worker.call(workload.run, case, deadline_s=self._timeout_s)
        except CallError as error:
            return error
        return None

    def close(self) -> None:
        if self._worker:
            self._worker.close()


def _judge(runner: _Runner, case: Case, control: Case) -> Finding:
    """Run a winner's case. If it fails, run the `control` without it, to see if it is to blame."""
    if (failure := runner.failure(case)) is None:
        return Finding("passed")
    if failure.outcome == "wrong":
        other = runner.failure(control)
        if other and other.outcome == "wrong":
            return Finding("skipped", f"{failure}, and another kernel is wrong there too")
        return Finding("failed", str(failure))
    if failure.outcome not in ("crash", "hang"):
        return Finding("skipped", str(failure))
    if runner.failure(control):
        return Finding("skipped", f"{failure}, and another kernel fails there too")
    again = runner.failure(case)
    if again is None or again.outcome not in ("wrong", "crash", "hang"):
        return Finding("skipped", f"{failure}, but not a second time")
    return Finding("failed", str(again))
