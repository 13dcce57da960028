"""The reports behind `status` and `explain`, shared by the HTTP routes and the command."""

import statistics
from collections import defaultdict
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from gemmtune.core.errors import InputError
from gemmtune.core.problem import Load, Problem, Task
from gemmtune.core.results import Candidate, Trial, Winner
from gemmtune.core.target import Target
from gemmtune.core.wire import LookupRequest, Query
from gemmtune.daemon.cpu_problems import shrink
from gemmtune.daemon.fleet.device_workers import WorkerState
from gemmtune.db import catalog, jobs, stale_winners, traffic_planner, validations
from gemmtune.db.jobs import Job, State
from gemmtune.db.store import Store
from gemmtune.kernels.versions import why_no_cute

STATUS_JOBS = 10
STATUS_WINNERS = 50
RUNNERS_UP = 5
MAX_EXPLAINED = 1024
KEY_PATTERN = "^[0-9a-f]{4,24}$"


@dataclass(frozen=True)
class Status:
    """The tasks in each state, and the newest jobs and winners.

    Only a daemon has a `target` and `workers`. `absent` says why a kernel family is not tuned.
    `validated_only` is the stored policy.
    """

    target: Target | None
    queue: dict[State, int]
    jobs: tuple[Job, ...]
    targets: tuple[catalog.KnownTarget, ...]
    winners: tuple[catalog.Promotion, ...]
    regressions: tuple[stale_winners.Regression, ...]
    validation: validations.Validation | None
    workers: tuple[WorkerState, ...]
    absent: dict[str, str]
    validated_only: bool = False


@dataclass(frozen=True)
class Question:
    """What to explain: planned tasks, or the start of a problem's or a site's key."""

    tasks: Annotated[tuple[Task, ...], Field(max_length=MAX_EXPLAINED)] = ()
    key: Annotated[str, Field(pattern=KEY_PATTERN)] | None = None


@dataclass(frozen=True)
class Timing:
    """A candidate's median time, weighted over the loads that it was timed on."""

    candidate: Candidate
    time_us: float
    samples: int


@dataclass(frozen=True)
class Failure:
    """A candidate that was rejected, and why."""

    candidate: Candidate
    outcome: str
    error: str | None


@dataclass(frozen=True)
class Explanation:
    """Why a problem has its winner on `target` or, in `miss`, why it has none.

    After a miss, the rest describes the newest winner on any other target, if there is one. A
    winner that is `held_back` waits for a validation, and jobs get an earlier one or none.
    """

    key: str
    site_key: str
    label: str
    problem: Problem
    shrunk: bool
    target: Target
    miss: str | None
    winner: Winner | None
    runners_up: tuple[Timing, ...]
    failures: tuple[Failure, ...]
    history: tuple[catalog.Promotion, ...]
    loads: tuple[Load, ...]
    trials: int
    traffic: tuple[traffic_planner.Demand, ...]
    held_back: bool = False


def status(
    store: Store, target: Target | None = None, workers: tuple[WorkerState, ...] = ()
) -> Status:
    """Read the status from the store. Only a daemon passes a `target` and `workers`."""
    database = store.database
    return Status(
        target,
        jobs.task_counts(database),
        tuple(jobs.recent_jobs(database, STATUS_JOBS)),
        tuple(catalog.known_targets(database)),
        tuple(catalog.current_winners(database, STATUS_WINNERS)),
        tuple(stale_winners.regressions(database)[:STATUS_WINNERS]),
        next(iter(validations.recent(database, 1)), None),
        workers,
        _absent([it for worker in workers for it in worker.targets]),
        store.serves_only_validated(),
    )


def _absent(targets: list[Target]) -> dict[str, str]:
    """Why each missing kernel family is not tuned on these targets or, with none, here."""
    reason = why_no_cute()
    if targets and all("cute" in target.families for target in targets):
        others = sorted({t.device.name for t in targets if not t.device.is_hopper})
        return {"cute": f"they need a Hopper GPU, not {' or '.join(others)}"} if others else {}
    if targets and not reason:
        reason = "a worker's environment lacks CuTe DSL 4.7 or TVM-FFI: install the `cute` extra"
    return {"cute": reason} if reason else {}


def explain(store: Store, question: Question, target: Target) -> list[Explanation]:
    """Explain each problem that the question names."""
    if question.key is None:
        if not question.tasks:
            raise InputError("there is nothing to explain: give tasks or a key")
        return [_explain_task(store, task, target) for task in question.tasks]
    found = catalog.problems_by_key(store.database, question.key, MAX_EXPLAINED)
    if not found:
        raise InputError(f"no key starts with {question.key}: `gemmtune status` lists them")
    return [_explain(store, problem, label, target, shrunk=False) for problem, label in found]


def _explain_task(store: Store, task: Task, target: Target) -> Explanation:
    """Explain a task's problem or, on a CPU, the shrunk problem that stands for it."""
    problem = task.problem
    if not target.device.is_gpu and not catalog.history(store.database, problem):
        problem = shrink(task).problem  # what tuning this source here would have stored
    return _explain(store, problem, task.label, target, shrunk=problem != task.problem)


def _explain(
    store: Store, problem: Problem, label: str, target: Target, *, shrunk: bool
) -> Explanation:
    """Gather one problem's winner, trials, history and traffic."""
    history = tuple(catalog.history(store.database, problem))
    held = store.winner(problem, target)
    winner = held or next((p.winner for p in history if p.retraction is None), None)
    trials = store.trials(problem, winner.target if winner and not held else target)
    failures = {
        trial.candidate: Failure(trial.candidate, trial.outcome, trial.error)
        for trial in trials
        if trial.outcome != "ok"
    }
    passed_over = {*failures, *([winner.candidate] if winner else [])}
    others = _timings([trial for trial in trials if trial.candidate not in passed_over])
    return Explanation(
        key=problem.key,
        site_key=problem.site.key,
        label=label,
        problem=problem,
        shrunk=shrunk,
        target=target,
        miss=None if held else _miss(store, problem, target),
        winner=winner,
        runners_up=tuple(others[:RUNNERS_UP]),
        failures=tuple(failures.values()),
        history=history,
        loads=tuple({trial.load.key: trial.load for trial in trials}.values()),
        trials=len(trials),
        traffic=tuple(traffic_planner.observed(store.database, problem)),
        held_back=held is not None and _is_held_back(store, held, history),
    )


def _is_held_back(store: Store, winner: Winner, history: tuple[catalog.Promotion, ...]) -> bool:
    """Whether the policy keeps the winner from jobs until it is validated."""
    marked = (p.winner.candidate for p in history if p.validated and p.retraction is None)
    return store.serves_only_validated() and winner.candidate not in marked


def _miss(store: Store, problem: Problem, target: Target) -> str | None:
    """Why a lookup misses the problem, and what became of its latest task."""
    request = LookupRequest(target, (Query(problem.site, problem.bucket),), queue=False)
    reason = store.lookup(request).answers[0].reason
    last = jobs.latest_result(store.database, problem, target.device)
    if reason is None or last is None or last.state == "done":
        return reason
    return f"{reason}; {last.state} in job {last.job}" + (f": {last.error}" if last.error else "")


def _timings(trials: list[Trial]) -> list[Timing]:
    """Each candidate's time, fastest first. On each load, its newest trial counts."""
    newest: dict[Candidate, dict[str, Trial]] = defaultdict(dict)
    for trial in trials:
        if trial.samples_us:
            newest[trial.candidate][trial.load.key] = trial
    timings = [
        Timing(
            candidate,
            statistics.fmean(
                [statistics.median(trial.samples_us) for trial in by_load.values()],
                [trial.load.weight for trial in by_load.values()],
            ),
            sum(len(trial.samples_us) for trial in by_load.values()),
        )
        for candidate, by_load in newest.items()
    ]
    # One that was dropped after an easy load must not outrank those that ran the whole mix.
    return sorted(timings, key=lambda timing: (-len(newest[timing.candidate]), timing.time_us))
