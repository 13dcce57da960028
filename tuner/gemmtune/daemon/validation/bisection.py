"""Reaching a validation's verdict: which winners ran and passed, and which are at fault."""

import dataclasses
import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gemmtune.core.buckets import nearest_tuned
from gemmtune.core.problem import Problem
from gemmtune.core.results import Candidate, Winner
from gemmtune.core.wire import from_data, to_data
from gemmtune.daemon.validation.launch import Launcher
from gemmtune.daemon.validation.workloads import spec_of
from gemmtune.db.validations import Verdict, Workloads
from gemmtune.validate.report import Check
from gemmtune.validate.sites.findings import Finding, Subject

BATCH = 256  # winners that are launched by one process, and then marked

Report = dict[str, Any]


class _Use(NamedTuple):
    """A launch of a winner that a report saw, and how its result was wrong, if it was."""

    problem: Problem
    candidate: Candidate
    fault: str | None


@dataclass(frozen=True)
class Bisection:
    """One validation of `winners`, which are in the order of their promotion.

    `subjects_of` gives winners their loads. `mark` is called with winners as soon as they have
    passed, so that an interruption or one bad winner does not hold the others back.
    """

    launcher: Launcher
    winners: Sequence[Winner]
    stop: threading.Event
    subjects_of: Callable[[Sequence[Winner]], list[Subject]]
    mark: Callable[[Sequence[Winner]], None]

    def verdict(self, workloads: Workloads, due: Collection[Winner]) -> Verdict:
        """Run the workloads, and then launch each `due` winner that they did not run."""
        # A workload runs a problem's latest winner. Other families' serve other targets.
        latest = {w.problem.key: w for w in self.winners}
        served = [w for w in self.winners if latest[w.problem.key] is w]
        reports = [self.launcher.run(workload, served, True, self.stop) for workload in workloads]
        launched = {(use.problem, use.candidate) for report in reports for use in _uses(report)}
        ran = [w for w in served if (w.problem, w.candidate) in launched]
        reached = set(ran)
        rest = [w for w in due if w not in reached]
        counts = len(ran) + len(rest), len(ran)
        for workload, report in zip(workloads, reports, strict=True):
            if not report["ok"]:
                cause, guilty = self._blame(workload, report, served)
                return Verdict("failed", cause, *counts, tuple(guilty), tuple(reports))
        self.mark(ran)
        passed = Verdict("passed", None, *counts, reports=tuple(reports))
        timeout_s = max(spec_of(workload, "auto").timeout_s for workload in workloads)
        return _with_findings(passed, self._launch_each(rest, timeout_s)) if rest else passed

    def _launch_each(
        self, winners: Sequence[Winner], timeout_s: float
    ) -> list[tuple[Winner, Finding]]:
        """Launch each winner by itself, in batches, and mark those that pass."""
        found: list[tuple[Winner, Finding]] = []
        for start in range(0, len(winners), BATCH):
            batch = winners[start : start + BATCH]
            findings = self.launcher.launch_each(self.subjects_of(batch), timeout_s, self.stop)
            pairs = list(zip(batch, findings, strict=True))
            self.mark([winner for winner, finding in pairs if finding.status == "passed"])
            found += pairs
        return found

    def _blame(
        self, workload: dict[str, Any], report: Report, served: Sequence[Winner]
    ) -> tuple[str, list[Winner]]:
        """Return why a workload failed, and the winners to block for it."""
        check = next(check for check in report["checks"] if check["status"] == "failed")
        cause = f"{report['workload']}, {check['name']}: {check['detail']}"
        guilty: dict[str, Winner] = {}
        for problem, candidate, _ in [use for use in _uses(report) if use.fault]:
            alike = {
                w.problem.bucket: w
                for w in served
                if w.candidate == candidate and w.problem.site == problem.site
            }
            if nearest := nearest_tuned(problem.bucket, alike):
                # Where it was borrowed it is blocked too, or the next neighbour would lend it.
                guilty[alike[nearest].problem.key] = alike[nearest]
                guilty[problem.key] = dataclasses.replace(alike[nearest], problem=problem)
        if guilty or "kernels" not in report:  # other workloads run none of gemmtune's
            return cause, list(guilty.values())
        found, finding = self._search(workload, served)
        return f"{cause}; {finding}", found

    def _search(
        self, workload: dict[str, Any], served: Sequence[Winner]
    ) -> tuple[list[Winner], str]:
        """Bisect for a winner that crashes or hangs its rank, and so appears in no report."""

        def passes(count: int) -> bool:
            return bool(self.launcher.run(workload, served[:count], False, self.stop)["ok"])

        good, bad = 0, len(served)
        if not bad or not passes(0):
            return [], "it fails with no winners too"
        while bad - good > 1:
            middle = (good + bad) // 2
            good, bad = (middle, bad) if passes(middle) else (good, middle)
        # Blocking is for good, so a failure that comes and goes must not be laid to a winner.
        if passes(bad):
            return [], "it did not fail again"
        return [served[bad - 1]], f"it passes without {_describe(served[bad - 1])}"


def _describe(winner: Winner) -> str:
    problem = winner.problem
    return f"{winner.candidate.describe()} on {problem.site.describe(problem.bucket)}"


def _uses(report: Report) -> list[_Use]:
    """The launches of winners in a report, including those borrowed from a near bucket."""
    return [
        _Use(
            from_data(Problem, use["problem"]), from_data(Candidate, use["candidate"]), use["fault"]
        )
        for use in report.get("kernels", ())
        if use["winner"]
    ]


def _with_findings(verdict: Verdict, found: Sequence[tuple[Winner, Finding]]) -> Verdict:
    """Add the findings of the winners that were launched singly to a passing verdict."""
    failed, skipped = (
        [(winner, finding.detail) for winner, finding in found if finding.status == status]
        for status in ("failed", "skipped")
    )
    check, state = Check("winners", "passed", f"{len(found)} ran, and were right"), verdict.state
    if failed:
        detail = f"the winner {_describe(failed[0][0])} failed: {failed[0][1]}"
        check, state = Check("winners", "failed", detail), "failed"
    elif skipped:
        example = f"{_describe(skipped[0][0])}: {skipped[0][1]}"
        detail = f"{len(skipped)} could not be checked, and stay unmarked, such as {example}"
        check, state = Check("winners", "skipped", detail), "error"
    report = {"workload": "sites", "ok": not failed, "checks": [to_data(check)]}
    return dataclasses.replace(
        verdict,
        state=state,
        cause=None if state == "passed" else f"sites, winners: {check.detail}",
        ran=verdict.ran + len(found) - len(skipped),
        blocked=tuple(winner for winner, _ in failed),
        reports=(*verdict.reports, report),
    )
