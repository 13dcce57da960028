"""Converting core types to rows and back. A damaged row reads as if it were not there."""

import functools
import itertools
import json
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from sqlalchemy import ColumnElement, Connection, Row, Select, Table, Text, cast, func, select
from sqlalchemy.dialects import postgresql, sqlite

from gemmtune.core.errors import InputError
from gemmtune.core.keys import content_key
from gemmtune.core.problem import Load, Problem, Site
from gemmtune.core.results import Candidate, Conditions, Evidence, Trial, Winner
from gemmtune.core.snapshot import Block
from gemmtune.core.target import Target
from gemmtune.core.wire import from_data, to_data
from gemmtune.db import clock, models

T = TypeVar("T")
AnyRow = Row[*tuple[Any, ...]]
AnySelect = Select[*tuple[Any, ...]]

_BATCH = 4096  # well under the parameters that one statement may have
_ROWS_A_FETCH = 256

_family_key = functools.lru_cache(maxsize=256)(Target.family_key)


class Choice(NamedTuple):
    """The key of a block or a mark: a candidate on one problem, device and family version."""

    site_key: str
    bucket: int
    family_key: str
    candidate_key: str

    @property
    def problem(self) -> tuple[str, int]:
        return self.site_key, self.bucket


def choice_of(it: Winner | Block) -> Choice:
    family_key = _family_key(it.target, it.candidate.family)
    return Choice(it.problem.site.key, it.problem.bucket, family_key, it.candidate.key)


def choice_columns(table: Table) -> list[ColumnElement[Any]]:
    """The columns of a winner or a block that `choice_in` needs."""
    config = cast(table.c.config, Text).label("text")
    return [*table.c["site_key", "bucket", "family_key", "kernel"], config]


def choice_in(row: AnyRow) -> Choice | None:
    """The row's choice, or `None` if its config is damaged."""
    candidate = shared_candidate(row.kernel, row.text)
    return Choice(row.site_key, row.bucket, row.family_key, candidate.key) if candidate else None


def batches(values: Sequence[T]) -> Iterator[Sequence[T]]:
    """Split values into batches that fit in one statement."""
    for start in range(0, len(values), _BATCH):
        yield values[start : start + _BATCH]


def family_keys(target: Target) -> list[str]:
    """The keys of the target's families. A result holds there exactly if its key is one."""
    return [_family_key(target, family) for family in target.families]


@functools.lru_cache(maxsize=256)
def device_key(target: Target) -> str:
    return content_key(target.device)


def targets_on_device(target: Target) -> AnySelect:
    """A query for the keys of every stored target that has this one's device model."""
    return select(models.targets.c.key).where(models.targets.c.device_key == device_key(target))


def put_problem(connection: Connection, problem: Problem) -> str:
    for table, values in _problem_values([problem]).items():
        put_all(connection, table, values)
    return problem.key


def put_target(connection: Connection, target: Target) -> str:
    values = {"key": target.key, "device_key": device_key(target), "target": to_data(target)}
    put_all(connection, models.targets, [values])
    return target.key


def put_load(connection: Connection, load: Load) -> dict[str, Any]:
    """Store a load, and return the columns that refer to it, with its origin and weight."""
    values = {"key": load.key, "row_count": load.rows, "sizes": load.sizes}
    put_all(connection, models.loads, [values])
    return {"load_key": load.key, "load_origin": load.origin, "load_weight": load.weight}


def put_trial(connection: Connection, trial: Trial) -> None:
    """Store a trial, with its problem, target and load if they are new."""
    put_problem(connection, trial.problem)
    put_target(connection, trial.target)
    values = {
        **_result(trial),
        **put_load(connection, trial.load),
        "phase": trial.phase,
        "outcome": trial.outcome,
        "error": trial.error,
        "samples_us": trial.samples_us,
        "conditions": to_data(trial.conditions),
        "compile_s": trial.compile_s,
        "created_at": time.time(),
    }
    connection.execute(models.trials.insert(), values)


def put_winners(connection: Connection, winners: Sequence[Winner]) -> range:
    """Promote the winners in order, and return their ids."""
    return NewWinners(winners).insert(connection)


class NewWinners:
    """Winners converted to row values, so that this is done before taking the write lock."""

    def __init__(self, winners: Sequence[Winner]) -> None:
        self._targets = {winner.target for winner in winners}
        self._problems = _problem_values({w.problem.key: w.problem for w in winners}.values())
        self._values = [
            {
                **_result(winner),
                "site_key": winner.problem.site.key,
                "bucket": winner.problem.bucket,
                "library_us": winner.library_us,
                "evidence": winner.evidence and to_data(winner.evidence),
                "promoted_at": time.time(),
            }
            for winner in winners
        ]

    def insert(self, connection: Connection) -> range:
        """Promote the winners in order, and return their ids."""
        if not self._values:
            return range(0)
        for table, values in self._problems.items():
            put_all(connection, table, values)
        for target in self._targets:
            put_target(connection, target)
        last = clock.advance(connection, len(self._values))
        ids = range(last + 1 - len(self._values), last + 1)
        numbered = [row | {"id": number} for number, row in zip(ids, self._values, strict=True)]
        connection.execute(models.winners.insert(), numbered)
        return ids


def _problem_values(problems: Collection[Problem]) -> dict[Table, list[dict[str, Any]]]:
    sites = {problem.site.key: problem.site for problem in problems}
    return {
        models.sites: [{"key": key, "site": to_data(site)} for key, site in sites.items()],
        models.problems: [
            {"key": p.key, "site_key": p.site.key, "bucket": p.bucket} for p in problems
        ],
    }


def _result(result: Trial | Winner) -> dict[str, Any]:
    """The column values that trials and winners share."""
    return {
        "problem_key": result.problem.key,
        "target_key": result.target.key,
        "family_key": _family_key(result.target, result.candidate.family),
        "kernel": result.candidate.kernel,
        "config": result.candidate.config,
        "time_us": result.time_us,
    }


def put_all(connection: Connection, table: Table, values: Sequence[dict[str, Any]]) -> None:
    """Add the rows whose primary key is not taken."""
    connection.execute(_insert(connection, table).on_conflict_do_nothing(), values)


def upsert(connection: Connection, table: Table, values: Sequence[dict[str, Any]]) -> None:
    """Add rows or, where their primary key is taken, set the columns given."""
    insert, key = _insert(connection, table), table.primary_key.columns.keys()
    changes = {name: insert.excluded[name] for name in values[0] if name not in key}
    connection.execute(insert.on_conflict_do_update(index_elements=key, set_=changes), values)


def _insert(connection: Connection, table: Table) -> sqlite.Insert | postgresql.Insert:
    return (sqlite.insert if connection.dialect.name == "sqlite" else postgresql.insert)(table)


def select_trials() -> AnySelect:
    """A query for the columns that `trial_of` needs."""
    trials, loads, targets = models.trials, models.loads, models.targets
    columns = select(trials, loads.c.row_count, loads.c.sizes, targets.c.target)
    return columns.select_from(trials.join(loads).join(targets))


def select_winners() -> AnySelect:
    """A query for the columns that `winner_of` needs."""
    winners, sites, targets = models.winners, models.sites, models.targets
    columns = select(winners, sites.c.site, targets.c.target)
    return columns.select_from(winners.join(sites).join(targets))


def read_winners(connection: Connection, ids: AnySelect, site: Site | None) -> list[Winner]:
    """Read many winners by rising id, parsing each site and target only once.

    If they are all of one site, `site` spares reading the other sites.
    """
    winners = models.winners
    stored = select(models.sites)
    found = connection.execute(stored.where(models.sites.c.key == site.key) if site else stored)
    sites = dict(read_all(found, lambda r: (r.key, from_data(Site, r.site))))
    targets = dict(
        read_all(connection.execute(select(models.targets)), lambda r: (r.key, target_of(r)))
    )

    def read(row: AnyRow) -> Winner:
        # A row's attributes take longer to read than all the rest.
        site_key, bucket, target_key, kernel, time_us, library_us, test, config = row
        if site_key not in sites or target_key not in targets:
            raise InputError("its site or its target is damaged")
        if (candidate := shared_candidate(kernel, config)) is None:
            raise InputError("its config is damaged")
        head = Problem(sites[site_key], bucket), targets[target_key], candidate
        return Winner(*head, time_us, library_us, _evidence(test))

    c = winners.c
    chosen = select(
        *c["site_key", "bucket", "target_key", "kernel", "time_us", "library_us", "evidence"],
        cast(c.config, Text),
    )
    return read_all(in_pieces(connection, chosen.where(c.id.in_(ids)).order_by(c.id)), read)


def in_pieces(connection: Connection, statement: AnySelect) -> Iterator[AnyRow]:
    """Fetch rows in batches: faster than one by one, and without stalling other threads."""
    return itertools.chain.from_iterable(connection.execute(statement).partitions(_ROWS_A_FETCH))


def read_all(rows: Iterable[AnyRow], read: Callable[[AnyRow], T]) -> list[T]:
    """Convert each row with `read`, skipping those that are damaged."""
    values = []
    for row in rows:
        try:
            values.append(read(row))
        except InputError:
            continue
    return values


def counts(connection: Connection, column: ColumnElement[Any], values: Iterable[T]) -> dict[T, int]:
    """How many rows have each of these values in the column."""
    found = dict(connection.execute(select(column, func.count()).group_by(column)).all())
    return {value: found.get(value, 0) for value in values}


def problem_of(row: AnyRow) -> Problem:
    return Problem(from_data(Site, row.site), row.bucket)


def target_of(row: AnyRow) -> Target:
    return from_data(Target, row.target)


def candidate_of(row: AnyRow) -> Candidate:
    return from_data(Candidate, {"kernel": row.kernel, "config": row.config})


@functools.lru_cache(maxsize=1 << 13)
def shared_candidate(kernel: str, config: str) -> Candidate | None:
    """Parse a stored candidate, or return `None` if damaged. Cached, since many are equal."""
    try:
        return from_data(Candidate, {"kernel": kernel, "config": json.loads(config)})
    except (ValueError, InputError):
        return None


def load_of(row: AnyRow) -> Load:
    fields = {"rows": row.row_count, "sizes": row.sizes}
    return from_data(Load, {**fields, "origin": row.load_origin, "weight": row.load_weight})


def trial_of(row: AnyRow, problem: Problem) -> Trial:
    return Trial(
        problem,
        load_of(row),
        target_of(row),
        candidate_of(row),
        row.outcome,
        row.phase,
        row.error,
        from_data(tuple[float, ...], row.samples_us),
        from_data(Conditions, row.conditions),
        row.compile_s,
    )


def winner_of(row: AnyRow) -> Winner:
    head = problem_of(row), target_of(row), candidate_of(row)
    return Winner(*head, row.time_us, row.library_us, _evidence(row.evidence))


def _evidence(data: Any) -> Evidence | None:
    return None if data is None else from_data(Evidence, data)
