"""The search: keep the compilers busy, and measure whatever is ready."""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait

from gemmtune.core.results import Candidate
from gemmtune.kernels.contract import Resources
from gemmtune.search.compiling import Compiled, CompilePool
from gemmtune.search.ledger import Ledger
from gemmtune.search.limits import Limits
from gemmtune.search.measuring import Measurer
from gemmtune.search.study import Study
from gemmtune.search.trials import measure

READY_AHEAD = 3  # more would be chosen without the results that are about to come
POLL_S = 0.05


class Search:
    """One task's search. The `required` candidates are measured whatever the budget."""

    def __init__(
        self,
        ledger: Ledger,
        study: Study,
        required: Sequence[Candidate],
        compilers: CompilePool,
        measurer: Measurer,
        limits: Limits,
    ) -> None:
        self._ledger, self._study, self._required = ledger, study, required
        self._compilers, self._measurer, self._limits = compilers, measurer, limits
        self._pending: dict[Candidate, Future[Compiled]] = {}

    def run(self, deadline: float, stop: threading.Event) -> None:
        """Search until `time.monotonic()` reaches the deadline, or nothing is left to try."""
        task = self._ledger.task
        try:
            self._resume()
            self._propose()
            self._measurer.use(task.problem.site, task.loads)
            while self._pending and not stop.is_set():
                in_budget = time.monotonic() < deadline
                if not in_budget and self._pending.keys().isdisjoint(self._required):
                    break
                self._try_next()
                if in_budget:
                    self._propose()
        finally:
            for future in self._pending.values():
                future.cancel()

    def _resume(self) -> None:
        ledger = self._ledger
        for candidate in (*ledger.times_us, *ledger.failures):
            self._study.tell(candidate, ledger.times_us.get(candidate))
        for candidate in self._required:
            if candidate not in ledger.times_us and candidate not in ledger.failures:
                self._study.claim(candidate)
                self._submit(candidate)

    def _submit(self, candidate: Candidate) -> None:
        self._pending[candidate] = self._compilers.submit(self._ledger.task.problem.site, candidate)

    def _propose(self) -> None:
        while True:
            ready = sum(future.done() for future in self._pending.values())
            compiling = len(self._pending) - ready
            if compiling >= self._compilers.size or ready >= READY_AHEAD:
                return
            if (candidate := self._study.ask()) is None:
                return
            self._submit(candidate)

    def _try_next(self) -> None:
        """Try the earliest proposal that has compiled, waiting a moment for one."""
        wait(self._pending.values(), POLL_S, FIRST_COMPLETED)
        candidate = next((c for c, future in self._pending.items() if future.done()), None)
        if candidate is None:
            return
        compiled = self._pending.pop(candidate).result()
        outcome, error = compiled.outcome, compiled.error
        if outcome == "ok" and (error := self._excess(candidate, compiled.resources)):
            outcome = "pruned"
        if outcome == "ok":
            measure(self._measurer, self._ledger, candidate, compiled.seconds)
        else:
            self._ledger.add_failure(
                candidate, "search", outcome, error, compile_s=compiled.seconds
            )
        self._study.tell(candidate, self._ledger.times_us.get(candidate))

    def _excess(self, candidate: Candidate, resources: Resources) -> str | None:
        most = self._ledger.target.device.shared_bytes
        if resources.shared_bytes > most:
            return f"needs {resources.shared_bytes} bytes of shared memory, of {most}"
        most = self._limits.spill_bytes
        if resources.spill_bytes > most and candidate not in self._required:
            return f"spills {resources.spill_bytes} bytes of registers, over the limit of {most}"
        return None
