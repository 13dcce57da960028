"""What becomes of a lookup's misses: each is queued once, if this daemon can tune it."""

import dataclasses
import threading
from collections.abc import Callable, Sequence

from gemmtune.core.errors import StoreError
from gemmtune.core.problem import Problem, Site
from gemmtune.core.target import Target
from gemmtune.core.user_call import CPU_ELEMENTS
from gemmtune.core.wire import Answer, LookupRequest, LookupResponse
from gemmtune.daemon import cpu_problems
from gemmtune.daemon.job_request import PROBLEM_BUDGET_S
from gemmtune.db.jobs import UNFINISHED
from gemmtune.db.queue import MAX_QUEUED, Cover, Queue
from gemmtune.workloads.loads import synthetic_task

# What to add to a miss's reason, and the job that will tune it.
Fate = tuple[str, int | None]
# Why the daemon cannot tune a site on any target, if it cannot.
Refusal = Callable[[Site], str | None]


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
    """Until the tuner has named its target, misses are queued on trust, and checked when it has."""

    def __init__(self, queue: Queue, refusal: Refusal = lambda site: None) -> None:
        self._queue, self._refusal = queue, refusal
        self._lock = threading.Lock()
        self._target: Target | None = None
        self._on_trust: list[tuple[int, Target]] = []

    def set_target(self, target: Target) -> None:
        with self._lock:
            self._target = target
            for job, wanted in self._on_trust:
                if reason := cannot_tune(target, wanted):
                    self._queue.cancel(job, reason)
            self._on_trust.clear()

    def queue(self, request: LookupRequest, response: LookupResponse) -> LookupResponse:
        """The response, with each miss saying what was done about it."""
        problems = [
            None if answer.hit else Problem.at(query.site, query.rows)
            for query, answer in zip(request.queries, response.answers, strict=True)
        ]
        missed = {p: q.rows for p, q in zip(problems, request.queries, strict=True) if p}
        if not missed:
            return response
        try:
            fates = self._fates(missed, request.target)
        except StoreError as error:
            fates = dict.fromkeys(missed, (f"not queued: {error}", None))
        answers = tuple(
            _with_fate(answer, fates[problem]) if problem else answer
            for problem, answer in zip(problems, response.answers, strict=True)
        )
        return dataclasses.replace(response, answers=answers)

    def _fates(self, missed: dict[Problem, int], target: Target) -> dict[Problem, Fate]:
        if self._target and (reason := cannot_tune(self._target, target)):
            return dict.fromkeys(missed, (f"not queued: {reason}", None))
        fates: dict[Problem, Fate] = dict.fromkeys(
            missed, (f"not queued: a CPU tunes only up to {cpu_problems.LIMITS}", None)
        )
        fitting = [p for p in missed if target.device.is_gpu or cpu_problems.is_small(p)]
        for problem in missed:
            if problem.site.call:
                too_large = f"a CPU tunes a kernel on at most {CPU_ELEMENTS:,} elements"
                fates[problem] = f"not queued: {self._refusal(problem.site) or too_large}", None
        fitting = [problem for problem in fitting if not self._refusal(problem.site)]
        covers = self._queue.covers(fitting, target)
        if new := {problem: missed[problem] for problem in fitting if problem.key not in covers}:
            self._submit(new, target)
            covers = self._queue.covers(fitting, target)
        return fates | {problem: _fate(covers.get(problem.key)) for problem in fitting}

    def _submit(self, new: dict[Problem, int], target: Target) -> None:
        tasks = [synthetic_task(problem.site, rows) for problem, rows in new.items()]
        with self._lock:
            job = self._queue.submit_misses(tasks, target, PROBLEM_BUDGET_S)
            if job is None:
                return
            if self._target is None:
                self._on_trust.append((job, target))
            elif reason := cannot_tune(self._target, target):  # it started during this lookup
                self._queue.cancel(job, reason)


def _fate(cover: Cover | None) -> Fate:
    if cover is None:
        return f"not queued: the queue is full, at {MAX_QUEUED} problems", None
    if cover.state in UNFINISHED:
        return f"queued in job {cover.job}", cover.job
    outcome = f"failed on it: {cover.error}" if cover.error else "has tuned it"
    return f"not queued again: job {cover.job} {outcome}", None


def _with_fate(answer: Answer, fate: Fate) -> Answer:
    return dataclasses.replace(answer, reason=f"{answer.reason}; {fate[0]}", job=fate[1])


# Misses, for a daemon that has several targets: each is judged against the one that fits it.

MAX_TRUSTED = 64  # clients' targets that are told apart while the workers start


def closest(ours: Sequence[Target], theirs: Target) -> Target:
    """The first of our targets that can tune for a client, or else the one that comes nearest."""
    return min(ours, key=lambda t: (cannot_tune(t, theirs) is not None, t.device != theirs.device))


class RoutedMisses:
    """Keeps a `Misses` for each of `targets` and, until they are known, for each client's."""

    def __init__(self, make: Callable[[], Misses], targets: Callable[[], list[Target]]) -> None:
        self._make, self._targets = make, targets
        self._choosing = threading.Lock()
        self._started = False
        self._by_target: dict[Target, Misses] = {}

    def set_target(self, target: Target) -> None:
        with self._choosing:
            trusting = {} if self._started else self._by_target
            self._started, self._by_target = True, {}
        for theirs, misses in trusting.items():
            misses.set_target(closest(self._targets(), theirs))

    def queue(self, request: LookupRequest, response: LookupResponse) -> LookupResponse:
        if all(answer.hit for answer in response.answers):
            return response
        return self._misses_for(request.target).queue(request, response)

    def _misses_for(self, theirs: Target) -> Misses:
        with self._choosing:
            target = closest(self._targets(), theirs) if self._started else theirs
            if target not in self._by_target:
                if not self._started and len(self._by_target) >= MAX_TRUSTED:
                    return next(iter(self._by_target.values()))
                self._by_target[target] = self._make()
                if self._started:
                    self._by_target[target].set_target(target)
            return self._by_target[target]
