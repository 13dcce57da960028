"""Blocking a winner or any other config, shared by the HTTP routes and the command."""

import dataclasses
import logging
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from gemmtune.core.errors import InputError
from gemmtune.core.problem import Problem
from gemmtune.core.results import Candidate
from gemmtune.core.snapshot import Block
from gemmtune.core.target import LIBRARY, Target
from gemmtune.daemon.defaults import defaults_at
from gemmtune.db import blocklist, catalog, snapshots
from gemmtune.db.store import Store

Reason = Annotated[str, Field(min_length=1, max_length=1000)]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class NewBlock:
    """A config to block on one problem, whether it is a winner, a neighbour's or a default."""

    problem: Problem
    target: Target
    candidate: Candidate
    reason: Reason


@dataclass(frozen=True)
class BlockedConfig(Block):
    """A config that is blocked. Jobs that are pinned to one of `snapshots` still run it."""

    snapshots: tuple[str, ...] = ()


@dataclass(frozen=True)
class BlockedWinner(catalog.Promotion):
    """A winner that is blocked. Jobs that are pinned to one of `snapshots` still run it."""

    snapshots: tuple[str, ...]


def block_config(store: Store, block: Block, reason: str) -> BlockedConfig:
    """Never serve or promote the candidate on this problem again, and tell jobs not to run it.

    The block holds on the target's device model, whatever the versions. The last candidate that
    takes the problem is refused, since jobs would have nothing to run.
    """
    block = dataclasses.replace(block, every_version=True)
    if (family := block.candidate.family) not in block.target.families:
        known = ", ".join(sorted(block.target.families)) or "none"
        raise InputError(f"the target has no kernel family {family[:80]!r}: it has {known}")
    with defaults_at(block.problem, block.target.device) as default_of:
        with store.database.read() as connection:
            others = block.beside(blocklist.standing(connection, site=block.problem.site))
        excluded = others | {block.candidate}
        is_one_left = _has_run_besides(store, block, excluded) or default_of(None, excluded)
        if not is_one_left and default_of(None, others):
            raise InputError(
                f"{block.candidate.describe()} is the last kernel that takes "
                f"{block.problem.site.describe()} at {block.problem.bucket} rows on "
                f"{block.target.device.name}, so it was not blocked: jobs would fail there, and a "
                "block cannot be undone"
            )
        store.block(block, reason)
        fields = {"event": "blocked", "problem": block.problem.key}
        log.info("blocked %s: %s", block.candidate.describe(), reason, extra=fields)
        holders = tuple(snapshots.holding(store.database, block, default_of))
    return BlockedConfig(block.problem, block.target, block.candidate, holders, every_version=True)


def _has_run_besides(store: Store, block: Block, excluded: frozenset[Candidate]) -> bool:
    """Whether a candidate outside `excluded` is known to run on the block's problem.

    If one is, the kernels need not be loaded to find a default.
    """
    target = block.target
    earlier = [promotion.winner for promotion in catalog.history(store.database, block.problem)]
    has_library = all(candidate.family != LIBRARY for candidate in excluded) and any(
        it.library_us and not target.mismatch(it.target, LIBRARY) for it in earlier
    )
    return has_library or any(
        it.candidate not in excluded
        and not target.mismatch(it.target, it.candidate.family)
        and (target.device.is_gpu or it.candidate.family == LIBRARY)  # or it was interpreted
        for it in earlier
    )


def block_winner(store: Store, winner_id: int, reason: str) -> BlockedWinner:
    """Block the config of the winner with this id, as `block_config` does."""
    winner = catalog.promotion(store.database, winner_id).winner
    done = block_config(store, Block(winner.problem, winner.target, winner.candidate), reason)
    promotion = catalog.promotion(store.database, winner_id)
    return BlockedWinner(**vars(promotion), snapshots=done.snapshots)
