"""The daemon's periodic work: traffic, upgrades, rechecks, validations and pruning."""

import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gemmtune.core.errors import GemmtuneError
from gemmtune.core.problem import Problem
from gemmtune.core.target import Target
from gemmtune.daemon.job_request import PROBLEM_BUDGET_S
from gemmtune.daemon.misses import Refusal, cannot_tune, why_untunable
from gemmtune.daemon.validation.workloads import DEFAULT_WORKLOADS
from gemmtune.db import clock, jobs, pruning, queue, stale_winners, traffic_planner, validations
from gemmtune.db.database import Database
from gemmtune.db.validations import Workloads
from gemmtune.workloads.loads import synthetic_task

HOUR_S, DAY_S = 3600.0, 86400.0
POLL_S = 1.0
REST = 9  # times as long as it worked, so that lookups seldom share the interpreter with it
UPGRADE_BATCH, RECHECK_BATCH = 64, 8
RECHECK_BUDGET_S = 0.1  # the winner is verified and timed whatever the budget
QUIET_S = 600.0  # how long new winners wait for the queue to empty before they are validated
SURVEY_GAP_S = 600.0  # after a look through all the winners has found nothing to do
FAILURE_GAP_S = 10.0

log = logging.getLogger(__name__)

# A chore returns the seconds until it is due again.
Chore = Callable[[Sequence[Target]], float]


@dataclass(frozen=True)
class Policy:
    """What a daemon does by itself, and which winners it serves. A period of 0 means never.

    `validated_only` is stored in the database when the daemon starts, and `None` leaves it as it
    is there. Serving only validated winners implies validating new ones.
    """

    validated_only: bool | None = None
    validate_winners: bool = False
    validate_every_s: float = 0.0
    workloads: Workloads = DEFAULT_WORKLOADS
    recheck_every_s: float = 7 * DAY_S
    keep_s: float = 30 * DAY_S


class Maintenance:
    """Runs the periodic chores, each whenever it is due, until `stop` is set.

    `targets` gives the targets that the daemon tunes for, and `wake` tells it of new work.
    """

    def __init__(
        self,
        database: Database,
        policy: Policy,
        targets: Callable[[], Sequence[Target]],
        wake: Callable[[], None],
        refusal: Refusal,
        stop: threading.Event,
    ) -> None:
        self._database, self._policy, self._targets, self._wake = database, policy, targets, wake
        self._queue, self._stop = queue.Queue(database), stop
        self._planner = traffic_planner.Planner(
            lambda problem, target: not why_untunable(problem, target, refusal),
            synthetic_task,
            PROBLEM_BUDGET_S,
        )
        self._logged: set[float] = set()  # the times of the checks that found a regression
        self._clock_offset_s = time.time() - time.monotonic()

    def run(self) -> None:
        """Run the chores that are due. A change of targets makes all of them due at once."""
        chores = (
            self._plan_traffic,
            self._queue_upgrades,
            self._queue_rechecks,
            self._log_regressions,
            self._queue_validations,
            self._prune,
        )
        due: dict[Chore, float] = {}
        known: Sequence[Target] = ()
        while not self._stop.wait(POLL_S):
            if (targets := self._targets()) != known:
                known, due = targets, dict.fromkeys(chores, 0.0)
            for chore in due:
                if time.monotonic() >= due[chore] and targets and not self._stop.is_set():
                    gap_s = self._attempt(chore, targets)
                    due[chore] = time.monotonic() + gap_s

    def _attempt(self, chore: Chore, targets: Sequence[Target]) -> float:
        """Run a chore, log any failure, and return the seconds until it is due again."""
        try:
            return chore(targets)
        except GemmtuneError as error:
            log.warning("%s; trying again", error, extra={"event": "upkeep_failed"})
        except Exception:
            log.exception("maintenance failed", extra={"event": "upkeep_failed"})
        return FAILURE_GAP_S

    def _rest(self, started_cpu_s: float) -> bool:
        """Sleep in proportion to the CPU time just used. Returns false if stopped."""
        return not self._stop.wait(REST * (time.thread_time() - started_cpu_s))

    def _plan_traffic(self, targets: Sequence[Target]) -> float:
        """Queue the tasks that newly reported traffic calls for."""
        for theirs in traffic_planner.targets_to_review(self._database):
            if any(cannot_tune(ours, theirs) is None for ours in targets):
                started = time.thread_time()
                traffic_planner.review(self._database, theirs, self._planner)
                self._wake()
                self._rest(started)
        return 0.0

    def _queue_upgrades(self, targets: Sequence[Target]) -> float:
        """Queue a batch of the problems whose winners an upgrade has voided."""
        if self._queue.depth() >= UPGRADE_BATCH:
            return 10 * POLL_S
        found = False
        for target in targets:
            if stale := stale_winners.stale(self._database, target, UPGRADE_BATCH):
                self._submit("upgrade", target, stale, PROBLEM_BUDGET_S, queue.AUTOMATIC)
                found = True
        return 10 * POLL_S if found else SURVEY_GAP_S

    def _queue_rechecks(self, targets: Sequence[Target]) -> float:
        """If the queue is empty, queue a batch of the winners that are due for a recheck."""
        age_s, found = self._policy.recheck_every_s, False
        if age_s and self._queue.depth():
            return POLL_S
        for target in targets if age_s else ():
            if due := stale_winners.unchecked(self._database, target, age_s, RECHECK_BATCH):
                self._submit("recheck", target, due, RECHECK_BUDGET_S, queue.IDLE)
                found = True
        return 10 * POLL_S if found else min(age_s or SURVEY_GAP_S, SURVEY_GAP_S)

    def _submit(
        self,
        origin: queue.Origin,
        target: Target,
        problems: list[Problem],
        each_s: float,
        priority: int,
    ) -> None:
        """Queue the problems as one job, on the loads that they were last tuned on."""
        earlier = jobs.latest_tasks(self._database, problems)
        tasks = tuple(earlier.get(p) or synthetic_task(p.site, p.bucket) for p in problems)
        job = queue.NewJob(origin, origin, target, tasks, each_s * len(tasks), priority=priority)
        fields = {"event": f"{origin}_queued", "job": self._queue.submit(job)}
        log.info("queued the %s of %d winners", origin, len(tasks), extra=fields)
        self._wake()

    def _log_regressions(self, targets: Sequence[Target]) -> float:
        """Warn once of each recheck that found a winner slower."""
        known, found = self._logged, stale_winners.regressions(self._database)
        self._logged = {slower.checked_at for slower in found}
        for slower in [it for it in found if it.checked_at not in known]:
            problem = slower.winner.problem
            log.warning(
                "the winner of %s has slowed from %.1f us to %.1f us",
                problem.site.describe(problem.bucket),
                slower.first_us,
                slower.latest_us,
                extra={"event": "regression", "problem": problem.key},
            )
        return 10 * POLL_S

    def _queue_validations(self, targets: Sequence[Target]) -> float:
        """Queue a validation for each target that is due for one."""
        policy = self._policy
        for target in targets if policy.validate_every_s or self._validates_winners() else ():
            if origin := self._validation_due(target):
                validations.submit(self._database, target.device, origin, policy.workloads)
                self._wake()
        return 5 * POLL_S

    def _validates_winners(self) -> bool:
        """Whether new winners are validated, by this daemon's policy or the stored one."""
        if self._policy.validate_winners:
            return True
        with self._database.read() as connection:  # a daemon on Ray has no workloads
            return bool(self._policy.workloads) and clock.now(connection).validated_only

    def _validation_due(self, target: Target) -> validations.Origin | None:
        """Why the target is due for a validation, or `None` if it is not."""
        last, now = validations.latest(self._database, target.device), time.time()
        if last and last.finished_at is None:
            return None
        # A time far in the future is from before the clock was set back, and counts as old.
        age_s = abs(now - last.created_at) if last else math.inf
        if self._policy.validate_every_s and age_s >= self._policy.validate_every_s:
            return "schedule"
        if not self._validates_winners():
            return None
        # Without the winner at fault the rest may pass at once. Other trouble needs time.
        retry_s = 0.0 if last and last.verdict and last.verdict.blocked else HOUR_S
        if last and last.state != "passed" and age_s >= retry_s:
            return "winners"
        since = validations.untried_since(self._database, target)
        is_due = since and (abs(now - since) >= QUIET_S or not self._queue.depth())
        return "winners" if is_due else None

    def _prune(self, targets: Sequence[Target]) -> float:
        """Delete old rows, for about a second at most."""
        deleted: Counter[str] = Counter()
        keep_s, started, until = self._policy.keep_s, time.thread_time(), time.monotonic() + POLL_S
        # A clock that has stepped forward has made nothing older.
        stepped_s = max(time.time() - time.monotonic() - self._clock_offset_s, 0.0)
        for table, count in pruning.prune(self._database, keep_s + stepped_s) if keep_s else ():
            deleted[table] += count
            if not self._rest(started) or time.monotonic() > until:
                break  # the other chores have their turn
            started = time.thread_time()
        if deleted:
            log.info("pruned %d old rows", deleted.total(), extra={"event": "pruned", **deleted})
        return 10 * POLL_S if deleted else HOUR_S
