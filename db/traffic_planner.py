"""Turning observed traffic into tasks: on which loads, how urgently, and when again."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, select

from gemmtune.core.errors import InputError
from gemmtune.core.hardware import LEAST_LAUNCH_US, TYPICAL_PER_SM
from gemmtune.core.problem import Load, Problem, Site, Task
from gemmtune.core.target import Target
from gemmtune.core.wire import Solved, from_data
from gemmtune.db import catalog, load_clustering, lookup, queue, rows
from gemmtune.db.database import Database
from gemmtune.db.jobs import read_tasks
from gemmtune.db.models import targets, tasks, traffic, winners
from gemmtune.db.traffic import calls_per_s, loads_of, select_traffic

MIX = 3  # every load in a mix multiplies the tuning time
DRIFT = 0.3  # between profiles: a quarter more live rows, groups in use, or skew
CALM_S = 600.0  # between two tunings of one problem
BATCH = 64

# Only the order of the queue rests on these: the share of its time that tuning is expected to save
# a default kernel and a winner of other loads.
_UNTUNED_GAIN, _RETUNED_GAIN = 0.15, 0.05


@dataclass(frozen=True)
class Demand:
    """A problem's traffic on one target.

    `calls_per_s` is over all the ranks that report. `saved_us` is the time that winners have saved
    those calls, against the library, going by the times measured when they were tuned.
    """

    problem: Problem
    target_key: str
    rows: int
    calls_per_s: float
    total_calls: float
    saved_us: float
    loads: tuple[Load, ...]
    solved: Solved | None
    seen_at: float


@dataclass(frozen=True)
class Planner:
    """What planning needs from a daemon. `synthetic` makes a task from a row count alone."""

    fits: Callable[[Problem, Target], bool]
    synthetic: Callable[[Site, int, str], Task]
    budget_s: float


def observed(database: Database, problem: Problem) -> list[Demand]:
    """The problem's traffic on each target, the most called first."""
    statement = select_traffic().where(traffic.c.problem_key == problem.key)
    with database.read() as connection:
        found = rows.read_all(connection.execute(statement), _demand_of)
    return sorted(found, key=lambda demand: -demand.calls_per_s)


def targets_to_review(database: Database) -> list[Target]:
    """The targets that have reported since their traffic was last reviewed."""
    keys = select(traffic.c.target_key).where(traffic.c.reviewed_at != traffic.c.seen_at)
    with database.read() as connection:
        found = connection.execute(select(targets).where(targets.c.key.in_(keys)))
        return rows.read_all(found, rows.target_of)


def review(database: Database, target: Target, planner: Planner) -> int:
    """Queue the tasks that a batch of new traffic calls for, and return the batch's size."""
    ours = traffic.c.target_key == target.key
    unreviewed = select_traffic().where(ours, traffic.c.reviewed_at != traffic.c.seen_at)
    with database.write() as connection:
        found = connection.execute(unreviewed.order_by(traffic.c.reviewed_at).limit(BATCH)).all()
        batch = _Batch(connection, target, planner, found)
        for row in found:
            changes = {"reviewed_at": row.seen_at, "reviewed_calls": row.total_calls}
            for demand in rows.read_all([row], _demand_of):
                changes |= batch.consider(row, demand)
            this = ours & (traffic.c.problem_key == row.problem_key)
            connection.execute(traffic.update().where(this).values(changes))
        batch.submit()
    return len(found)


class _Batch:
    """The tasks that one review collects, to be queued as one job."""

    def __init__(
        self, connection: Connection, target: Target, planner: Planner, found: Sequence[rows.AnyRow]
    ) -> None:
        self._connection, self._target, self._planner = connection, target, planner
        site_keys = {row.site_key for row in found}
        current = lookup.current_ids(target).where(winners.c.site_key.in_(site_keys))
        times = select(*winners.c["id", "problem_key", "time_us", "library_us"])
        self._times = {
            r.problem_key: r for r in connection.execute(times.where(winners.c.id.in_(current)))
        }
        self._room = queue.automatic_room(connection)
        self._new: dict[Task, float] = {}

    def consider(self, row: rows.AnyRow, demand: Demand) -> dict[str, Any]:
        """Queue the problem if it is new or its loads have drifted. Returns its row's changes."""
        changes: dict[str, Any] = {}
        won = self._times.get(row.problem_key)
        if won and won.library_us:
            calls = row.total_calls - row.reviewed_calls
            changes["saved_us"] = row.saved_us + calls * (won.library_us - won.time_us)
        if not self._planner.fits(demand.problem, self._target):
            return changes
        if not demand.loads:
            if not won:
                self._queue_synthetic(demand)
            return changes
        profile = load_clustering.mean_profile(demand.loads)
        planned = _planned_profile(row)
        if planned is None and not demand.problem.site.ragged:  # any load of it is like these
            if won:
                return changes | {"planned": profile}
            if self._is_being_tuned(demand.problem):
                return changes
        if planned is None and won:
            changes["planned"] = planned = self._recorded_profile(demand.problem, won.id)
        drifted = planned and math.dist(planned, profile) > DRIFT
        is_calm = abs(time.time() - row.planned_at) > CALM_S  # the clock may have been set back
        wanted = planned is None or bool(drifted and is_calm)
        if self._queue_observed(demand, won.time_us if won else None, wanted):
            changes |= {"planned": profile, "planned_at": time.time()}
        return changes

    def submit(self) -> None:
        """Queue the collected tasks, if any, as one job."""
        if new := tuple(self._new):
            budget_s = self._planner.budget_s * len(new)
            job = queue.NewJob(
                "observed traffic",
                "traffic",
                self._target,
                new,
                budget_s,
                priority=queue.AUTOMATIC,
                worths=tuple(self._new.values()),
            )
            queue.insert(self._connection, job)

    def _is_being_tuned(self, problem: Problem) -> bool:
        cover = queue.covers(self._connection, [problem], self._target).get(problem.key)
        return cover is not None and cover.state == "running"

    def _recorded_profile(self, problem: Problem, winner_id: int) -> load_clustering.Profile | None:
        """The profile of the recorded loads that a winner was last tuned on, if there are any."""
        its = (tasks.c.problem_key == problem.key) & (tasks.c.winner_id == winner_id)
        for task in reversed(read_tasks(self._connection, its).values()):
            if all(load.origin == "observed" and load.live_rows for load in task.loads):
                return load_clustering.mean_profile(task.loads)
        return None

    def _queue_synthetic(self, demand: Demand) -> None:
        """Queue a problem of which only the row count is known, like a lookup's miss."""
        problem = demand.problem
        task = self._planner.synthetic(problem.site, demand.rows, self._label(demand))
        worth = self._worth(demand, task, None)
        if waiting := queue.waiting(self._connection, problem, self._target):
            queue.amend(self._connection, waiting, worth)
        elif not queue.covers(self._connection, [problem], self._target):
            self._add(task, worth)

    def _queue_observed(self, demand: Demand, time_us: float | None, wanted: bool) -> bool:
        """Give the observed loads to a waiting task or, if `wanted`, to a new one.

        Returns whether a task now has them.
        """
        waiting = queue.waiting(self._connection, demand.problem, self._target)
        if not waiting and not wanted:
            return False
        task = Task(demand.problem, load_clustering.mix(demand.loads, MIX), self._label(demand))
        worth = self._worth(demand, task, time_us)
        if waiting:
            queue.amend(self._connection, waiting, worth, task.loads)
            return True
        return self._add(task, worth)

    def _add(self, task: Task, worth: float) -> bool:
        if len(self._new) >= self._room:
            return False
        self._new[task] = worth
        return True

    def _worth(self, demand: Demand, task: Task, time_us: float | None) -> float:
        """The microseconds of GPU time that tuning is expected to save in each second."""
        if time_us is not None:
            return demand.calls_per_s * time_us * _RETUNED_GAIN
        site, sms = task.problem.site, max(self._target.device.sms, 1)
        work_us = sum(
            load.weight * TYPICAL_PER_SM.time_us(site, load, self._target.device.arch)
            for load in task.loads
        )
        return demand.calls_per_s * (LEAST_LAUNCH_US + work_us / sms) * _UNTUNED_GAIN

    def _label(self, demand: Demand) -> str:
        return catalog.label_of(self._connection, demand.problem)


def _demand_of(row: rows.AnyRow) -> Demand:
    """Convert a row of traffic. Raises `InputError` if it is damaged."""
    problem, loads = rows.problem_of(row), tuple(loads_of(row))
    for load in loads:
        Task(problem, (load,))  # raises if the row is damaged
    return Demand(
        problem,
        row.target_key,
        row.row_count,
        calls_per_s(row.recent_calls, row.seen_at, time.time()),
        row.total_calls,
        row.saved_us,
        loads,
        from_data(Solved, row.solved) if row.solved else None,
        row.seen_at,
    )


def _planned_profile(row: rows.AnyRow) -> load_clustering.Profile | None:
    """The profile of the loads that were last queued for a row, if any."""
    try:
        return from_data(tuple[float, float, float], row.planned) if row.planned else None
    except InputError:
        return None
