"""The statistics behind the page and the metrics. Each has a bounded size, whatever is stored."""

import itertools
import statistics
import time
from collections import defaultdict
from dataclasses import dataclass

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Connection,
    and_,
    cast,
    exists,
    func,
    select,
    tuple_,
)

from gemmtune.core.hardware import Roof, Work, roof_of
from gemmtune.core.problem import Load, Problem
from gemmtune.core.results import Candidate, Winner
from gemmtune.core.target import Device, Target
from gemmtune.db import catalog, clock, lookup, rows
from gemmtune.db.database import Database
from gemmtune.db.models import loads, problems, sites, targets, traffic, trials, winners
from gemmtune.db.traffic import HALF_LIFE_S, calls_per_s, loads_of, select_traffic

NEWEST_WINNERS = 256
NEWEST_TRIALS = 4096  # of all problems when looking for searches, and then of each
RECENT_S = 6 * HALF_LIFE_S  # older traffic has faded to under 2%
NEWEST_REPORTERS = 256  # targets; the traffic of any others counts as untuned

_MOST_FAMILIES = 8
_MOMENT_S = 5.0  # in which traffic fades by under 1%


@dataclass(frozen=True)
class ServedWinner:
    """A winner that is served. `work` comes from its final tests, so an imported one has none."""

    label: str
    winner: Winner
    work: Work | None

    @property
    def speedup(self) -> float | None:
        ours_us, library_us = self.winner.time_us, self.winner.library_us
        return library_us / ours_us if library_us and ours_us > 0 else None


@dataclass(frozen=True)
class ServedWinners:
    """The `newest` of the `total` winners that hold on a target."""

    target: Target
    total: int
    newest: tuple[ServedWinner, ...]
    roof: Roof | None

    def floor_share(self, winner: ServedWinner) -> float | None:
        """The device's least possible time for a winner's work, over the winner's own time."""
        return self.roof.floor_share(winner.work) if self.roof and winner.work else None

    def floor_shares(self) -> list[float]:
        return [share for share in map(self.floor_share, self.newest) if share]


@dataclass(frozen=True)
class Attempt:
    """A candidate that a search tried. One that failed has no time."""

    candidate: Candidate
    outcome: str
    time_us: float | None


@dataclass(frozen=True)
class Search:
    """A problem's candidates, in the order that they were tried on its latest mix of loads."""

    label: str
    problem: Problem
    target: Target
    attempts: tuple[Attempt, ...]


@dataclass(frozen=True)
class Coverage:
    """The calls a second that jobs report, and what winners have saved them against the library."""

    tuned_per_s: float
    untuned_per_s: float
    saved_s: float


@dataclass(frozen=True)
class Observed:
    """A problem that jobs run, with its most frequent load."""

    label: str
    problem: Problem
    rows: int
    calls_per_s: float
    total_calls: float
    load: Load | None
    tuned: bool


def served_winners(database: Database, target: Target) -> ServedWinners:
    """Read the newest winners that are served to the target, and the device's roof."""
    current = lookup.current_ids(target)
    counted = select(func.count()).select_from(current.subquery())
    latest = current.order_by(func.max(winners.c.id).desc()).limit(NEWEST_WINNERS)
    with database.read() as connection:
        total, ids = connection.execute(counted).scalar_one(), connection.scalars(latest).all()
        chosen = rows.select_winners().where(winners.c.id.in_(ids)).order_by(winners.c.id.desc())
        found = rows.read_all(
            connection.execute(chosen.add_columns(catalog.label_column(winners.c.problem_key))),
            lambda row: (row.id, row.label, rows.winner_of(row)),
        )
        gemms = {id_: winner for id_, _, winner in found if not winner.problem.site.call}
        times_us = _final_times_us(connection, gemms)  # the work of a user's kernel is not known
    newest = tuple(
        ServedWinner(
            label, it, Work.of(it.problem.site, times_us[id_]) if id_ in times_us else None
        )
        for id_, label, it in found
    )
    works = [winner.work for winner in newest if winner.work]
    return ServedWinners(target, total, newest, roof_of(target.device, works))


def newest_targets(database: Database, limit: int) -> list[Target]:
    """For each device model, the target that was tuned on last. GPUs come first."""
    by_device: dict[Device, Target] = {}
    for known in catalog.known_targets(database):
        by_device.setdefault(known.target.device, known.target)
    return sorted(by_device.values(), key=lambda target: not target.device.is_gpu)[:limit]


def searches(database: Database, limit: int) -> list[Search]:
    """The latest searches, newest first."""
    c = trials.c
    recent = select(c.id, c.problem_key, c.target_key).where(c.phase == "search")
    last = recent.order_by(c.id.desc()).limit(NEWEST_TRIALS).subquery()
    places = select(last.c.problem_key, last.c.target_key)
    places = places.group_by(*places.selected_columns).order_by(func.max(last.c.id).desc())
    with database.read() as connection:
        found = connection.execute(places.limit(limit)).all()
        read = [_search(connection, *place) for place in found]
    return [search for each in read for search in each if search.attempts]


def coverage(database: Database) -> Coverage:
    """Sum the recent calls with and without a winner, and the time that winners have saved."""
    now, per_s, c = time.time(), {True: 0.0, False: 0.0}, traffic.c
    with database.read() as connection:
        # SQL sums the rows of each moment, since work in Python would hold lookups up.
        moment = cast(c.seen_at / _MOMENT_S, BigInteger).label("moment")
        seen = select(moment, _tuned(connection), c.recent_calls, c.seen_at)
        each = seen.where(c.seen_at > now - RECENT_S).subquery().c
        sums = select(each.tuned, func.sum(each.recent_calls), func.max(each.seen_at))
        for tuned, calls, seen_at in connection.execute(sums.group_by(each.tuned, each.moment)):
            per_s[bool(tuned)] += calls_per_s(calls, seen_at, now)
        saved_us = connection.scalar(select(func.sum(c.saved_us))) or 0.0
    return Coverage(per_s[True], per_s[False], saved_us / 1e6)


def busiest(database: Database, limit: int) -> list[Observed]:
    """The problems that jobs call most, with those that ran recently first."""
    now, c = time.time(), traffic.c
    called = select_traffic().where(c.total_calls > 0)
    recent = c.seen_at > now - RECENT_S
    top = called.order_by(recent.desc(), c.recent_calls.desc(), c.problem_key).limit(limit)

    def read(row: rows.AnyRow) -> Observed:
        problem = rows.problem_of(row)
        return Observed(
            catalog.label_of(connection, problem),
            problem,
            row.row_count,
            calls_per_s(row.recent_calls, row.seen_at, now),
            row.total_calls,
            max(loads_of(row), key=lambda load: load.weight, default=None),
            bool(row.tuned),
        )

    with database.read() as connection:
        return rows.read_all(connection.execute(top.add_columns(_tuned(connection))).all(), read)


def _tuned(connection: Connection) -> ColumnElement[bool]:
    """The SQL condition that a row of traffic has a winner that holds on its own target."""
    latest = select(traffic.c.target_key).group_by(traffic.c.target_key)
    latest = latest.order_by(func.max(traffic.c.seen_at).desc()).limit(NEWEST_REPORTERS)
    found = connection.execute(select(targets).where(targets.c.key.in_(latest)))
    holding = [
        (target.key, key)
        for target in rows.read_all(found, rows.target_of)
        for key in rows.family_keys(target)[:_MOST_FAMILIES]
    ]
    holds = tuple_(traffic.c.target_key, winners.c.family_key).in_(holding)
    its = winners.c.problem_key == traffic.c.problem_key
    return exists().where(its, holds, clock.served()).label("tuned")


def _final_times_us(
    connection: Connection, by_id: dict[int, Winner]
) -> dict[int, dict[Load, float]]:
    """For each winner, its latest time in a final test on each load."""
    same = [trials.c[name] == winners.c[name] for name in ("problem_key", "family_key", "kernel")]
    found = connection.execute(
        select(winners.c.id, *trials.c["config", "time_us", "load_origin", "load_weight"])
        .add_columns(loads.c.row_count, loads.c.sizes)
        .select_from(winners.join(trials, and_(*same)).join(loads))
        .where(winners.c.id.in_(by_id), trials.c.phase == "final", trials.c.time_us > 0)
        .order_by(trials.c.id.desc())
    )
    its = (row for row in found if row.config == by_id[row.id].candidate.config)
    times_us: dict[int, dict[Load, float]] = defaultdict(dict)
    for row, load in rows.read_all(its, lambda row: (row, rows.load_of(row))):
        if load.live_rows:
            times_us[row.id].setdefault(load, row.time_us)
    return times_us


def _search(connection: Connection, problem_key: str, target_key: str) -> list[Search]:
    """Read a problem's search as a list of one, which is empty if its rows are damaged."""
    c = trials.c
    found = connection.execute(
        select(*c["kernel", "config", "outcome", "time_us", "load_key", "load_weight"])
        .where(c.problem_key == problem_key, c.target_key == target_key, c.phase == "search")
        .order_by(c.id.desc())
        .limit(NEWEST_TRIALS)
    )
    attempts = _attempts(rows.read_all(found, lambda row: (rows.candidate_of(row), row)))
    target = select(targets.c.target).where(targets.c.key == target_key).scalar_subquery()
    described = select(problems.c.bucket, sites.c.site, target.label("target"))
    described = described.add_columns(catalog.label_column(problem_key)).select_from(
        problems.join(sites)
    )
    return rows.read_all(
        connection.execute(described.where(problems.c.key == problem_key)),
        lambda row: Search(row.label, rows.problem_of(row), rows.target_of(row), attempts),
    )


def _attempts(newest_first: list[tuple[Candidate, rows.AnyRow]]) -> tuple[Attempt, ...]:
    """Group trials by candidate, keeping those that failed or ran the whole latest mix."""
    mix = _latest_mix(newest_first)
    tried: dict[Candidate, dict[str, rows.AnyRow]] = defaultdict(dict)
    for candidate, row in reversed(newest_first):
        if row.load_key in mix or not row.time_us:
            tried[candidate][row.load_key] = row
    attempts = []
    for candidate, by_load in tried.items():
        stored = by_load.values()
        if failed := [row.outcome for row in stored if not row.time_us]:
            attempts.append(Attempt(candidate, failed[0], None))
        elif by_load.keys() == mix:
            times_us, weights = [r.time_us for r in stored], [r.load_weight for r in stored]
            attempts.append(Attempt(candidate, "ok", statistics.fmean(times_us, weights)))
    return tuple(attempts)


def _latest_mix(newest_first: list[tuple[Candidate, rows.AnyRow]]) -> set[str]:
    """The keys of the loads that the search last timed its candidates on.

    A candidate's trials are stored together, one for each load, and the newest's may be incomplete.
    """
    timed = (pair for pair in newest_first if pair[1].time_us)
    turns = itertools.groupby(timed, key=lambda pair: pair[0])
    mixes = ({row.load_key for _, row in turn} for _, turn in turns)
    last, before = next(mixes, set()), next(mixes, set())
    return before if last < before else last
