"""The search: keep the compilers busy, and measure whatever is ready."""

import math
import threading
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait

from gemmtune.core.results import Candidate
from gemmtune.kernels.contract import Resources
from gemmtune.search.compiling import Compiled, CompilePool
from gemmtune.search.ledger import Ledger
from gemmtune.search.limits import Limits
from gemmtune.search.measuring import Measurer
from gemmtune.search.space import Mask, Space
from gemmtune.search.study import Study
from gemmtune.search.trials import measure

LEAST_READY_AHEAD = 3
POLL_S = 0.05


class Search:
    """One task's search. The `required` candidates are measured whatever the budget."""

    def __init__(
        self,
        ledger: Ledger,
        space: Space,
        required: Sequence[Candidate],
        compilers: CompilePool,
        measurer: Measurer,
        limits: Limits,
    ) -> None:
        self._ledger, self._space, self._required = ledger, space, required
        self._compilers, self._measurer, self._limits = compilers, measurer, limits
        self._study = Study(space)
        self._pending: dict[Candidate, Future[Compiled]] = {}
        self._built = ~space.everything()  # the rows that need no compile

    def run(self, seeds: Sequence[Candidate], budget_s: float, stop: threading.Event) -> None:
        """Search, from the seeds on, until the budget is spent or nothing is left to try."""
        task = self._ledger.task
        try:
            self._resume()
            self._submit_first(seeds, time.monotonic() + budget_s)
            # Starting a worker and making the inputs overlap the first compiles, and are free.
            self._measurer.use(task.problem.site, task.loads)
            deadline = time.monotonic() + budget_s
            while not stop.is_set():
                if time.monotonic() < deadline:
                    self._propose(deadline)
                else:
                    self._pending = {c: f for c, f in self._pending.items() if c in self._required}
                if not self._pending:
                    break
                self._try_next()
        finally:
            self._compilers.withdraw(task)

    def _resume(self) -> None:
        ledger = self._ledger
        for candidate in (*ledger.times_us, *ledger.failures):
            self._learn(candidate)
        for binary, rows in self._space.binaries.items():
            self._built[rows] = self._compilers.has_built(binary)

    def _learn(self, candidate: Candidate) -> None:
        self._study.tell(candidate, self._ledger.times_us.get(candidate))
        failure = self._ledger.failures.get(candidate)
        if failure and failure.outcome in ("pruned", "compile_error"):
            self._study.drop(self._space.siblings(candidate))

    def _submit_first(self, seeds: Sequence[Candidate], deadline: float) -> None:
        for candidate in self._required:
            if candidate not in self._ledger.times_us and candidate not in self._ledger.failures:
                self._study.claim(candidate)
                self._submit(candidate, math.inf)
        for candidate in seeds:
            if self._study.claim(candidate):
                self._submit(candidate, deadline)

    def _submit(self, candidate: Candidate, due: float) -> None:
        self._pending[candidate] = self._compilers.submit(self._ledger.task, candidate, due)

    def _propose(self, deadline: float) -> None:
        # A longer line would be chosen without the results that are about to come.
        while self._ready() < max(LEAST_READY_AHEAD, self._compilers.size // 2):
            candidate = self._study.ask(self._compilable(deadline))
            if candidate is None and not self._ready():
                candidate = self._study.ask(self._built)  # rather than let the GPU idle
            if candidate is None:
                return
            self._submit(candidate, deadline)

    def _ready(self) -> int:
        return sum(future.done() for future in self._pending.values())

    def _compilable(self, deadline: float) -> Mask:
        """The rows of the families that have a worker to spare, and time for one more compile."""
        compilers, rows = self._compilers, ~self._space.everything()
        waiting = {f: c.family for c, f in self._pending.items() if not f.done()}
        compiling = Counter(waiting.values())
        for family, members in self._space.families.items():
            in_time = time.monotonic() + (compilers.typical_s(family) or 0.0) < deadline
            if in_time and compiling[family] < compilers.workers_for(family):
                rows |= members
        return rows

    def _try_next(self) -> None:
        """Try the earliest proposal that has compiled, waiting a moment for one."""
        wait(set(self._pending.values()), POLL_S, FIRST_COMPLETED)
        candidate = next((c for c, future in self._pending.items() if future.done()), None)
        if candidate is None:
            return
        compiled = self._pending.pop(candidate).result()
        outcome, error = compiled.outcome, compiled.error
        if outcome == "ok" and (error := self._excess(candidate, compiled.resources)):
            outcome = "pruned"
        # Of the candidates that share a binary, only the first is charged for it.
        siblings = self._space.siblings(candidate)
        compile_s = 0.0 if self._built[siblings].any() else compiled.seconds
        if outcome == "ok":
            self._built[siblings] = True
            measure(self._measurer, self._ledger, candidate, compile_s)
        else:
            self._ledger.add_failure(candidate, "search", outcome, error, compile_s=compile_s)
        self._learn(candidate)

    def _excess(self, candidate: Candidate, resources: Resources) -> str | None:
        most = self._ledger.target.device.shared_bytes
        if resources.shared_bytes > most:
            return f"needs {resources.shared_bytes} bytes of shared memory, of {most}"
        most = self._limits.spill_bytes
        if resources.spill_bytes > most and candidate not in self._required:
            return f"spills {resources.spill_bytes} bytes of registers, over the limit of {most}"
        return None
