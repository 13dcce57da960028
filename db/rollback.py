"""Rolling what is served back to a snapshot.

The changes are worked out with no lock. One transaction then makes them, withdraws whatever was
promoted meanwhile, and stores the undo, which is only the tick before it. A snapshot that this
database made names its tick too, so only the problems that have changed since are read.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Connection,
    exists,
    func,
    literal,
    select,
    union_all,
)

from gemmtune.core.collector import collector_paused
from gemmtune.core.results import Winner
from gemmtune.core.snapshot import Block
from gemmtune.core.target import Target
from gemmtune.db import blocklist, clock, marks, rows, snapshots
from gemmtune.db.database import Database
from gemmtune.db.models import targets, tasks, traffic, winners
from gemmtune.db.rows import Choice
from gemmtune.db.snapshots import Rollback

_HISTORY = ("id", "validated", "retracted", "retraction", "blocked")
_COPIED = tuple(column.name for column in winners.c if column.name not in _HISTORY)


class _Entry(NamedTuple):
    """A winner, as its row's id or as a value from a file, with enough to compare it."""

    source: int | Winner
    choice: Choice
    target_key: str
    times_us: tuple[float, float | None]  # its own, and the library's
    validated: int | None = None  # the tick of its row's mark

    def is_same_as(self, other: "_Entry") -> bool:
        ours = self.choice, self.target_key, self.times_us
        return ours == (other.choice, other.target_key, other.times_us)


@dataclass
class _Problem:
    """One problem's winners during a rollback. Each list is in the order of promotion."""

    live: list[_Entry] = field(default_factory=list)
    wanted: list[_Entry] = field(default_factory=list)  # the snapshot's
    earlier: list[_Entry] = field(default_factory=list)  # stood behind those when it was made
    pending: list[_Entry] = field(default_factory=list)  # were held back when it was made


def roll_back(
    database: Database, name: str, before_commit: Callable[[Connection, int], None] | None = None
) -> Rollback:
    """Serve the snapshot's winners and no others, but never one that is blocked.

    An imported snapshot's blocks are added to the database's own.

    Where only validated winners are served, a problem whose winner in the snapshot has no mark
    keeps a validated one until it has. `before_commit` is given the transaction, with the changes
    made, and the tick before them.
    """
    with collector_paused():
        with database.read() as connection:
            plan = _Plan(connection, name)
        with database.write() as connection:
            if plan.is_stale(connection):
                plan = _Plan(connection, name)
            tick, result = clock.now(connection).tick, plan.carry_out(connection)
            if before_commit:
                before_commit(connection, tick)
            return result


class _Plan:
    """The rows that a rollback will withdraw, add and mark, worked out as of one moment."""

    def __init__(self, connection: Connection, name: str) -> None:
        self._name, self._now = name, clock.now(connection)
        self._withdraw: list[int] = []
        self._restore: list[_Entry] = []
        self._mark: list[int] = []
        self._restored = self._blocked = self._held_back = 0

        stored = snapshots.stored(connection, name)
        self._devices = {row.key: row.device_key for row in connection.execute(select(targets))}
        carried: Sequence[Block] = ()  # those of a snapshot that was made here stand already
        if stored.tick is None:
            file = snapshots.read(connection, name)
            carried = file.blocks
            self._devices |= {it.target.key: rows.device_key(it.target) for it in file.winners}
            self._total, problems = len(file.winners), _all_problems(connection, file.winners)
        else:
            self._total = snapshots.count(connection, stored)
            problems = _changed_problems(connection, stored, self._now.validated_only)
        self._sites = {key for key, _ in problems} | {it.problem.site.key for it in carried}
        self._bans = blocklist.at_sites(connection, self._sites)
        self._block = [block for block in carried if not self._bans.covers(block)]
        self._block_reason = f"blocked in the snapshot {name}"
        self._bans.add(self._block, self._block_reason)
        self._marked = marks.at_sites(connection, self._sites)
        for problem in problems.values():
            self._settle(problem)
        new = [entry.source for entry in self._restore if isinstance(entry.source, Winner)]
        self._new = rows.NewWinners(new)

    def is_stale(self, connection: Connection) -> bool:
        """Whether anything but a promotion has happened since that would change the plan."""
        tick, c = self._now.tick, winners.c
        bans = blocklist.at_sites(connection, self._sites, tick)
        return (
            clock.now(connection).validated_only != self._now.validated_only
            or bool(connection.scalar(select(exists().where(c.retracted > tick))))
            or bool(connection.scalar(select(exists().where(c.validated > tick))))
            or any(self._is_among(bans, entry) for entry in self._restore)
        )

    def carry_out(self, connection: Connection) -> Rollback:
        """Make the changes, withdraw what was promoted since the plan, and store the undo."""
        before = clock.now(connection)
        promoted = select(winners.c.id).where(winners.c.id > self._now.tick, clock.served())
        withdraw, undo = [*self._withdraw, *connection.scalars(promoted)], None
        for block in self._block:
            blocklist.add_with_trial(connection, block, self._block_reason)
        if withdraw or self._restore or self._mark:
            undo = snapshots.name_moment(connection, before)
        # Even with no change here: running jobs may hold winners that this database has lost.
        tick = clock.note_rollback(connection)
        blocklist.retract(connection, withdraw, tick, f"rolled back to the snapshot {self._name}")
        marks.put_on_rows(connection, [*self._mark, *self._add_rows(connection)], tick)
        losers = targets.c.key.in_(select(winners.c.target_key).where(winners.c.retracted == tick))
        found = connection.execute(select(targets).where(losers))
        for target in rows.read_all(found, rows.target_of):
            _reopen(connection, target, tick)
        if not (self._blocked or self._held_back):
            snapshots.note_restored(connection, self._name)
        kept = self._total - self._restored - self._blocked
        return Rollback(kept, self._restored, self._blocked, len(withdraw), undo, self._held_back)

    def _is_marked(self, entry: _Entry) -> bool:
        return entry.validated is not None or entry.choice in self._marked

    def _settle(self, problem: _Problem) -> None:
        """Plan one problem: keep the live rows that are in the wanted order, restore the rest."""
        wanted = [entry for entry in problem.wanted if self._is_usable(entry)]
        self._blocked += len(problem.wanted) - len(wanted)
        order = wanted
        if self._now.validated_only:
            self._held_back += sum(not self._is_marked(entry) for entry in wanted)
            pending = [e for e in problem.pending if self._is_usable(e) and not self._is_marked(e)]
            order = sorted([*wanted, *pending], key=_id_of) if pending else wanted
            order = [*self._stand_ins(problem, wanted), *order]
        left = problem.live[::-1]
        for entry in order:
            while left and not left[-1].is_same_as(entry):
                self._withdraw.append(_id_of(left.pop()))
            if not left:
                self._restore.append(entry)
                self._restored += entry in wanted
            elif (kept := left.pop()).validated is None and self._is_marked(entry):
                self._mark.append(_id_of(kept))
        self._withdraw += map(_id_of, left)

    def _is_usable(self, entry: _Entry) -> bool:
        return not self._is_among(self._bans, entry)

    def _is_among(self, bans: blocklist.Bans, entry: _Entry) -> bool:
        return bans.reason(entry.choice, self._devices.get(entry.target_key, "")) is not None

    def _stand_ins(self, problem: _Problem, wanted: Sequence[_Entry]) -> list[_Entry]:
        """Validated winners to serve where the snapshot's own are not validated, oldest first.

        Those that stood when the snapshot was made are preferred to those that are served now.
        """
        covered = {entry.target_key for entry in wanted if self._is_marked(entry)}
        bare = {self._devices.get(e.target_key) for e in wanted if e.target_key not in covered}
        families = {entry.choice.family_key for entry in wanted if self._is_marked(entry)}
        found: list[_Entry] = []
        for entries in (problem.earlier, problem.live) if bare else ():
            sound = _latest_by_family(
                entry
                for entry in entries
                if self._devices.get(entry.target_key) in bare
                and entry.choice.family_key not in families
                and self._is_marked(entry)
                and self._is_usable(entry)
            )
            bare -= {self._devices.get(entry.target_key) for entry in sound}
            found += sound
        return found

    def _add_rows(self, connection: Connection) -> list[int]:
        """Promote what is to be restored, and return the new ids of those that have a mark."""
        copied = [entry for entry in self._restore if isinstance(entry.source, int)]
        new = [entry for entry in self._restore if isinstance(entry.source, Winner)]
        # One statement copies rows in the order of their ids, so a problem's later ones wait.
        rounds: dict[int, list[_Entry]] = defaultdict(list)
        depths: dict[tuple[str, int], int] = defaultdict(int)
        for entry in copied:
            depths[entry.choice.problem] += 1
            rounds[depths[entry.choice.problem]].append(entry)
        added: list[tuple[int, _Entry]] = []
        for entries in rounds.values():
            for batch in rows.batches(sorted(entries, key=_id_of)):
                added += zip(_copy(connection, [*map(_id_of, batch)]), batch, strict=True)
        added += zip(self._new.insert(connection), new, strict=True)
        return [winner_id for winner_id, entry in added if self._is_marked(entry)]


def _id_of(entry: _Entry) -> int:
    assert isinstance(entry.source, int)
    return entry.source


def _latest_by_family(entries: Iterable[_Entry]) -> list[_Entry]:
    return sorted({entry.choice.family_key: entry for entry in entries}.values(), key=_id_of)


def _select_entries() -> rows.AnySelect:
    columns = winners.c["id", "target_key", "time_us", "library_us", "validated", "retracted"]
    return select(*columns, *rows.choice_columns(winners)).order_by(winners.c.id)


def _entries(connection: Connection, statement: rows.AnySelect) -> Iterator[tuple[_Entry, bool]]:
    """Yield each row's entry, and whether it is not withdrawn. A damaged config equals no other."""
    for row in rows.in_pieces(connection, statement):
        number, target, time_us, library_us, validated, retracted, site, bucket, family, *it = row
        candidate = rows.shared_candidate(*it)
        choice = Choice(site, bucket, family, candidate.key if candidate else "")
        yield _Entry(number, choice, target, (time_us, library_us), validated), retracted is None


def _all_problems(
    connection: Connection, held: Sequence[Winner]
) -> dict[tuple[str, int], _Problem]:
    """Compare with an imported snapshot: every problem that has a winner there or here."""
    problems: dict[tuple[str, int], _Problem] = defaultdict(_Problem)
    for winner in held:
        times_us = winner.time_us, winner.library_us
        entry = _Entry(winner, rows.choice_of(winner), winner.target.key, times_us)
        problems[entry.choice.problem].wanted.append(entry)
    for entry, _ in _entries(connection, _select_entries().where(clock.served())):
        problems[entry.choice.problem].live.append(entry)
    return problems


def _changed_problems(
    connection: Connection, stored: snapshots.Stored, validated_only: bool
) -> dict[tuple[str, int], _Problem]:
    """Compare with a snapshot made here: only the problems that may have changed since."""
    tick, c, other = stored.tick, winners.c, winners.alias().c
    assert tick is not None
    changes = [other.id > tick, other.retracted > tick]
    if stored.validated_only:
        changes.append(other.validated > tick)
    if stored.validated_only != validated_only:
        changes.append(other.validated.is_(None) & other.retracted.is_(None))
    changed = union_all(*(select(other.problem_key).where(change) for change in changes))
    statement = _select_entries().where(
        c.problem_key.in_(changed), clock.served() | clock.served(tick)
    )
    problems: dict[tuple[str, int], _Problem] = defaultdict(_Problem)
    for entry, stands in _entries(connection, statement):
        problem, family = problems[entry.choice.problem], entry.choice.family_key
        if stands:
            problem.live.append(entry)
        if _id_of(entry) > tick:
            continue
        if stored.validated_only and (entry.validated is None or entry.validated > tick):
            problem.pending.append(entry)
            continue
        if problem.wanted or problem.pending:
            problem.earlier += [it for it in problem.wanted if it.choice.family_key == family]
            problem.wanted = [it for it in problem.wanted if it.choice.family_key != family]
            problem.pending = [it for it in problem.pending if it.choice.family_key != family]
        problem.wanted.append(entry)
    return problems


def _copy(connection: Connection, ids: Sequence[int]) -> range:
    """Promote these rows again, in the order of their ids, and return the new ids."""
    before = clock.advance(connection, len(ids)) - len(ids)
    number = literal(before, BigInteger) + func.row_number().over(order_by=winners.c.id)
    copies = select(number, *winners.c[_COPIED]).where(winners.c.id.in_(ids))
    connection.execute(winners.insert().from_select(["id", *_COPIED], copies))
    return range(before + 1, before + 1 + len(ids))


def _reopen(connection: Connection, target: Target, tick: int) -> None:
    """Let a problem that lost its last winner on the target at `tick` be queued again."""
    holds = winners.c.family_key.in_(rows.family_keys(target))

    def is_bare(problem_key: ColumnElement[str]) -> ColumnElement[bool]:
        # A value for each row: PostgreSQL may plan `EXISTS` as a join that takes quadratic time.
        ends = select(func.max(func.coalesce(winners.c.retracted, tick + 1)))
        return ends.where(winners.c.problem_key == problem_key, holds).scalar_subquery() == tick

    tuned = (tasks.c.state == "done") & tasks.c.miss_key.is_not(None)
    reopened = tasks.update().where(tuned, is_bare(tasks.c.problem_key))
    connection.execute(reopened.values(miss_key=None))
    alike = rows.targets_on_device(target)
    seen = traffic.update().where(traffic.c.target_key.in_(alike), is_bare(traffic.c.problem_key))
    connection.execute(seen.values(planned=None))
