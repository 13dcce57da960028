"""Working with snapshots directly on a database, and comparing two snapshots."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from gemmtune.core.results import Winner
from gemmtune.core.snapshot import Block, Snapshot
from gemmtune.core.target import Target
from gemmtune.db import catalog, rollback, snapshots, stale_winners
from gemmtune.db.database import Database
from gemmtune.db.snapshots import Listing, Rollback


@dataclass(frozen=True)
class Change:
    """A problem whose winner differs between two snapshots. A side with none is `None`."""

    before: Winner | None
    after: Winner | None


@dataclass(frozen=True)
class BlockChange(Change):
    """A block that only one of two snapshots has. `before` and `after` are `None`."""

    block: Block
    only: Literal["before", "after"]


class LocalSnapshots:
    """The snapshots of a database. `Client` has the same methods, for those of a daemon."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def snapshots(self) -> list[Listing]:
        return snapshots.listed(self._database)

    def create_snapshot(self, name: str) -> Listing:
        return snapshots.create(self._database, name)

    def add_snapshot(self, snapshot: Snapshot) -> Listing:
        return snapshots.add(self._database, snapshot)

    def snapshot(self, name: str | None) -> Snapshot:
        """Load the named snapshot or, with no name, capture what is served now."""
        if name is None:
            return snapshots.capture(self._database, "now")
        return snapshots.load(self._database, name)

    def roll_back(self, name: str) -> Rollback:
        """Roll back. With no daemon to ask, jobs are taken to run the newest winner's target."""
        targets = [it.winner.target for it in catalog.current_winners(self._database, 1)]
        return with_stale(rollback.roll_back(self._database, name), self._database, targets)


def with_stale(done: Rollback, database: Database, targets: Iterable[Target]) -> Rollback:
    """Add to a rollback's result how many of the winners now served are void on these targets."""
    return replace(done, stale=sum(stale_winners.count_stale(database, it) for it in targets))


def diff(before: Snapshot, after: Snapshot) -> list[Change]:
    """The problems whose latest winner on a device differs, in its config or its versions."""
    old, new = (
        {(w.problem.key, w.target.device): w for w in side.winners} for side in (before, after)
    )
    changes = (Change(old.get(place), new.get(place)) for place in old | new)
    return [change for change in changes if _identity(change.before) != _identity(change.after)]


def diff_blocks(before: Snapshot, after: Snapshot) -> list[BlockChange]:
    """The blocks that one snapshot has and the other lacks."""
    old, new = ({block.key: block for block in side.blocks} for side in (before, after))
    return [
        *(BlockChange(None, None, old[key], "before") for key in old if key not in new),
        *(BlockChange(None, None, new[key], "after") for key in new if key not in old),
    ]


def _identity(winner: Winner | None) -> object:
    return winner and (winner.candidate, winner.target.families.get(winner.candidate.family))
