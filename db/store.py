"""The store: the interface to trials, winners, blocks and traffic in SQL."""

from contextlib import ExitStack
from typing import Self

from gemmtune.core.errors import InputError, StoreError
from gemmtune.core.problem import Problem, Site
from gemmtune.core.results import Trial, Winner
from gemmtune.core.snapshot import Block
from gemmtune.core.target import Target
from gemmtune.core.wire import (
    LookupRequest,
    LookupResponse,
    ObservationRequest,
    ObservationResponse,
)
from gemmtune.db import blocklist, clock, lookup, models, rows, schema, traffic
from gemmtune.db.database import Database
from gemmtune.db.winner_cache import WinnerCache

RECENT_WINNERS = 256


class Store:
    """An open database of tuning results. It is thread-safe, and each write is one transaction."""

    def __init__(self, url: str, *, check: bool = True) -> None:
        """Open the database at a SQLAlchemy URL, creating or upgrading it if need be.

        `check` reads a SQLite file whole, so that a damaged one is never written to.
        """
        self.database = Database(url)
        try:
            self.database.make_folder()
            revision = schema.revision_of(self.database)
            if check:
                self.database.check()
            self.database.use_wal()
            if revision != schema.REVISIONS[-1]:
                schema.migrate(self.database)
        except BaseException:
            self.close()
            raise

    @classmethod
    def open_existing(cls, url: str, *, writable: bool = False) -> Self | None:
        """Open a database without creating or upgrading it. Returns `None` if there is none.

        Unless it is `writable`, it is not read whole, and never waits long for a lock.
        """
        store = cls.__new__(cls)
        store.database = database = Database(url, read_only=not writable)
        with ExitStack() as unless_opened:
            unless_opened.callback(database.close)
            if database.absent() or (revision := schema.revision_of(database)) is None:
                return None
            if writable:
                database.check()
            if revision != schema.REVISIONS[-1]:
                raise StoreError(
                    f"the database {database.name} has an older schema: "
                    "`gemmtune serve` or `gemmtune tune` upgrades it"
                )
            unless_opened.pop_all()
        return store

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self.database.close()

    def add_trial(self, trial: Trial) -> None:
        """Store a trial. If it was wrong, crashed or hung, block its candidate on its problem."""
        with self.database.write() as connection:
            rows.put_trial(connection, trial)
            if trial.outcome in blocklist.DANGEROUS:
                block = Block(trial.problem, trial.target, trial.candidate)
                blocklist.add(connection, block, trial.error or trial.outcome)

    def block(self, it: Winner | Block, reason: str) -> None:
        """Block a candidate on one problem for good, so that no job and no search runs it."""
        block = it if isinstance(it, Block) else Block(it.problem, it.target, it.candidate)
        with self.database.write() as connection:
            blocklist.add_with_trial(connection, block, reason)

    def trials(self, problem: Problem, target: Target) -> list[Trial]:
        """The problem's trials that still hold on the target, oldest first.

        An operator's block is among them whatever the versions were, so that no search runs it.
        """
        trials = models.trials
        statement = rows.select_trials().where(
            trials.c.problem_key == problem.key, trials.c.family_key.in_(rows.family_keys(target))
        )
        with self.database.read() as connection:
            found = connection.execute(statement.order_by(trials.c.id))
            held = rows.read_all(found, lambda row: rows.trial_of(row, problem))
            return [*blocklist.carried_over(connection, problem, target), *held]

    def promote(self, winner: Winner) -> None:
        """Make this the problem's winner. Earlier ones stay, as its history."""
        with self.database.write() as connection:
            reason = blocklist.at_sites(connection, [winner.problem.site.key]).against(winner)
            if reason is not None:
                raise InputError(f"{winner.candidate.describe()} is blocked here: {reason}")
            rows.put_winners(connection, [winner])

    def winner(self, problem: Problem, target: Target) -> Winner | None:
        """The latest winner promoted that holds on the target."""
        held = self.site_winners(problem.site, target)
        return next((winner for winner in held if winner.problem == problem), None)

    def earlier_winner(self, problem: Problem, target: Target) -> Winner | None:
        """The problem's latest winner on the target's device model with other versions."""
        winners, targets = models.winners, models.targets
        statement = rows.select_winners().where(
            winners.c.problem_key == problem.key,
            winners.c.target_key != target.key,
            clock.served(),
            targets.c.device_key == rows.device_key(target),
        )
        with self.database.read() as connection:
            found = connection.execute(statement.order_by(winners.c.id.desc()).limit(1))
            return next(iter(rows.read_all(found, rows.winner_of)), None)

    def site_winners(self, site: Site, target: Target) -> list[Winner]:
        """The `winner` of each of the site's buckets that has one, by rising bucket."""
        winners = models.winners
        ids = lookup.current_ids(target).where(winners.c.site_key == site.key)
        statement = rows.select_winners().where(winners.c.id.in_(ids)).order_by(winners.c.bucket)
        with self.database.read() as connection:
            return rows.read_all(connection.execute(statement), rows.winner_of)

    def recent_winners(self) -> list[Winner]:
        """The newest winners of any problem and target that are not withdrawn, newest first."""
        latest = rows.select_winners().where(clock.served()).order_by(models.winners.c.id.desc())
        with self.database.read() as connection:
            return rows.read_all(connection.execute(latest.limit(RECENT_WINNERS)), rows.winner_of)

    def lookup(self, request: LookupRequest) -> LookupResponse:
        """Answer as of the request's stamp, or of now, under the stored policy. Queue nothing."""
        with self.database.read() as connection:
            return lookup.answer(connection, request, WinnerCache()).response()

    def observe(self, request: ObservationRequest) -> ObservationResponse:
        """Record a job's traffic. Any daemon on this database then tunes for it."""
        # An idle job sends an empty report to hear the stamp, which must not take the write lock.
        with (self.database.write if request.observations else self.database.read)() as connection:
            problems = traffic.observe(connection, request)
            now = clock.now(connection)
            return ObservationResponse(problems, now.stamp, now.database)

    def serves_only_validated(self) -> bool:
        """Whether the stored policy keeps winners from jobs until they are validated."""
        with self.database.read() as connection:
            return clock.now(connection).validated_only

    def set_policy(self, *, validated_only: bool) -> None:
        """Serve only validated winners from now on, or all of them."""
        if self.serves_only_validated() != validated_only:
            with self.database.write() as connection:
                clock.set_policy(connection, validated_only)
