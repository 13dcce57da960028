"""A validation's verdict and, if it fails, the winners at fault."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gemmtune.core.problem import Problem
from gemmtune.core.results import Candidate, Winner
from gemmtune.core.wire import from_data
from gemmtune.daemon.validation.launch import Launcher
from gemmtune.db.validations import Verdict, Workloads

Report = dict[str, Any]


@dataclass(frozen=True)
class Inquiry:
    """`winners` are in the order of their promotion, one for each problem."""

    launcher: Launcher
    winners: Sequence[Winner]
    stop: threading.Event

    def verdict(self, workloads: Workloads) -> Verdict:
        reports = [
            self.launcher.run(workload, self.winners, True, self.stop) for workload in workloads
        ]
        ran = {w.problem.key for report in reports for w in self._used(report, faulty=False)}
        counts = len(self.winners), len(ran)
        failed = [pair for pair in zip(workloads, reports, strict=True) if not pair[1]["ok"]]
        if not failed:
            return Verdict("passed", None, *counts, reports=tuple(reports))
        workload, report = failed[0]
        check = next(check for check in report["checks"] if check["status"] == "failed")
        cause = f"{report['workload']}, {check['name']}: {check['detail']}"
        guilty = self._used(report, faulty=True)
        if not guilty and "kernels" in report:  # other workloads run none of gemmtune's
            guilty, finding = self._search(workload)
            cause += f"; {finding}"
        return Verdict("failed", cause, *counts, tuple(guilty), tuple(reports))

    def _used(self, report: Report, *, faulty: bool) -> list[Winner]:
        """The winners that the report saw run or, if `faulty`, saw go wrong."""
        found: dict[str, Winner] = {}
        for use in report.get("kernels", ()):
            if use["winner"] and (use["fault"] or not faulty):
                problem = from_data(Problem, use["problem"])
                candidate = from_data(Candidate, use["candidate"])
                alike = [
                    w
                    for w in self.winners
                    if w.candidate == candidate and w.problem.site == problem.site
                ]
                # A bucket with no winner of its own runs a near one's.
                if alike:
                    nearest = min(alike, key=lambda w: _ratio(w.problem.bucket, problem.bucket))
                    found[nearest.problem.key] = nearest
        return list(found.values())

    def _search(self, workload: dict[str, Any]) -> tuple[list[Winner], str]:
        """Bisect for a winner that crashes or hangs its rank, and so leaves no report of itself."""

        def passes(count: int) -> bool:
            return bool(self.launcher.run(workload, self.winners[:count], False, self.stop)["ok"])

        good, bad = 0, len(self.winners)
        if not bad or not passes(0):
            return [], "it fails with no winners too"
        while bad - good > 1:
            middle = (good + bad) // 2
            good, bad = (middle, bad) if passes(middle) else (good, middle)
        # Blocking is for good, so a failure that comes and goes must not be laid to a winner.
        if passes(bad):
            return [], "it did not fail again"
        guilty = self.winners[bad - 1]
        problem = guilty.problem.site.describe(guilty.problem.bucket)
        return [guilty], f"it passes without {guilty.candidate.describe()} on {problem}"


def _ratio(one: int, other: int) -> float:
    return max(one, other) / min(one, other)
