"""Queueing a lookup's misses: each is queued once, if this daemon can tune it."""

import threading
from collections.abc import Callable, Sequence

from gemmtune.core.errors import StoreError
from gemmtune.core.problem import Problem, Site, Task
from gemmtune.core.target import Target
from gemmtune.core.user_call import CPU_ELEMENTS
from gemmtune.core.wire import LookupRequest
from gemmtune.daemon import cpu_problems
from gemmtune.daemon.job_request import PROBLEM_BUDGET_S
from gemmtune.db.jobs import UNFINISHED
from gemmtune.db.lookup import Note, Reply
from gemmtune.db.queue import MAX_QUEUED, Cover, Queue
from gemmtune.workloads.loads import synthetic_task

# Why the daemon cannot tune a site on any target, if it cannot.
Refusal = Callable[[Site], str | None]


def why_untunable(problem: Problem, target: Target, refusal: Refusal) -> str | None:
    """Why the daemon would not tune this problem even if the target were its own."""
    if reason := refusal(problem.site):
        return reason
    if target.device.is_gpu or cpu_problems.is_small(problem):
        return None
    if problem.site.call:
        return f"a CPU tunes a kernel on at most {CPU_ELEMENTS:,} elements"
    return f"a CPU tunes only up to {cpu_problems.LIMITS}"


def cannot_tune(ours: Target, theirs: Target) -> str | None:
    """Why a winner tuned on `ours` might not hold on `theirs`, or `None` if it would."""
    if ours.device != theirs.device:
        same_name = ours.device.name == theirs.device.name
        return "this daemon tunes for {}, not for {}".format(
            *(target.device if same_name else target.device.name for target in (ours, theirs))
        )
    shared = sorted(ours.families.keys() & theirs.families.keys())
    if not shared:
        return "this daemon has none of the client's kernel families"
    for family in shared:
        if change := theirs.mismatch(ours, family):
            return f"this daemon cannot tune for the client, where {change}"
    return None


class Misses:
    """Queues the problems that lookups miss, and tells each miss what was done about it.

    Until the daemon's `targets` are known, misses are queued on trust. `check_trusted` then cancels
    those that no target can tune.
    """

    def __init__(
        self, queue: Queue, targets: Callable[[], Sequence[Target]], refusal: Refusal
    ) -> None:
        self._queue, self._targets, self._refusal = queue, targets, refusal
        self._lock = threading.Lock()
        self._started = False
        self._on_trust: dict[int, Target] = {}  # the client's target, by job

    def check_trusted(self) -> None:
        """Cancel the jobs that no target can tune. Call this once the targets are known."""
        with self._lock:
            self._started = True
            for job, theirs in self._on_trust.items():
                if reason := self._why_not(theirs):
                    self._queue.cancel(job, reason)
            self._on_trust.clear()

    def queue(self, request: LookupRequest, reply: Reply, missed: Sequence[int]) -> Reply:
        """Queue the queries at the indices `missed`, and add each one's outcome to its answer."""
        queries = {index: request.queries[index] for index in missed}
        problems = {index: Problem.at(query.site, query.rows) for index, query in queries.items()}
        rows = {problems[index]: query.rows for index, query in queries.items()}
        try:
            notes = self._queue_problems(rows, request.target)
        except StoreError as error:
            notes = dict.fromkeys(rows, Note(f"not queued: {error}"))
        return reply.noting({index: notes[problem] for index, problem in problems.items()})

    def _why_not(self, theirs: Target) -> str | None:
        """Why none of the daemon's targets can tune for a client, going by the nearest one."""
        if not self._started:
            return None
        nearest_first = sorted(self._targets(), key=lambda ours: ours.device != theirs.device)
        reasons = [cannot_tune(ours, theirs) for ours in nearest_first]
        return reasons[0] if all(reasons) else None

    def _queue_problems(self, rows: dict[Problem, int], target: Target) -> dict[Problem, Note]:
        """Queue, at its row count, each problem that can be tuned and has no task yet."""
        wrong_target = self._why_not(target)
        refused = {
            problem: Note(f"not queued: {reason}")
            for problem in rows
            if (reason := wrong_target or why_untunable(problem, target, self._refusal))
        }
        if not (tunable := [problem for problem in rows if problem not in refused]):
            return refused
        covers = self._queue.covers(tunable, target)
        if new := [synthetic_task(p.site, rows[p]) for p in tunable if p.key not in covers]:
            self._submit(new, target)
            covers = self._queue.covers(tunable, target)
        return refused | {problem: _note_of(covers.get(problem.key)) for problem in tunable}

    def _submit(self, tasks: Sequence[Task], target: Target) -> None:
        with self._lock:
            job = self._queue.submit_misses(tasks, target, PROBLEM_BUDGET_S)
            if job is None:
                return
            if not self._started:
                self._on_trust[job] = target
            elif reason := self._why_not(target):  # the tuner started during this lookup
                self._queue.cancel(job, reason)


def _note_of(cover: Cover | None) -> Note:
    if cover is None:
        return Note(f"not queued: the queue is full, at {MAX_QUEUED} problems")
    if cover.state in UNFINISHED:
        return Note(f"queued in job {cover.job}", cover.job)
    ending = f"failed on it: {cover.error}" if cover.error else "has tuned it"
    return Note(f"not queued again: job {cover.job} {ending}")
