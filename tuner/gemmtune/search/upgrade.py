"""Carrying a problem's result over to new versions of torch, Triton or the kernels."""

from gemmtune.core.results import Candidate, Winner
from gemmtune.search.ledger import Ledger
from gemmtune.search.protocols import Record
from gemmtune.search.sampler.space import LIBRARY, Space

MAX_FINALISTS = 8
KEPT_SPEED = 0.9  # of the earlier result; single timings differ by a few percent


def earlier_finalists(store: Record, earlier: Winner, space: Space) -> list[Candidate]:
    """The earlier winner and its latest rivals, as far as they still exist."""
    trials = reversed(store.trials(earlier.problem, earlier.target))
    raced = (t.candidate for t in trials if t.phase == "final" and t.outcome == "ok")
    finalists = dict.fromkeys([earlier.candidate, *raced])
    return [candidate for candidate in finalists if candidate in space.row][:MAX_FINALISTS]


def still_stands(earlier: Winner, ledger: Ledger, space: Space) -> bool:
    """Whether the finalists, now measured again, make a new search needless."""
    times_us = ledger.times_us
    if earlier.candidate not in times_us or space.families.keys() - earlier.target.families.keys():
        return False
    best_us = min(times_us.values())
    library_us = min((us for c, us in times_us.items() if c.family == LIBRARY), default=None)
    if library_us and earlier.library_us:
        # The loads may have changed since, which moves this ratio less than it moves a time.
        return library_us / best_us >= KEPT_SPEED * earlier.library_us / earlier.time_us
    return KEPT_SPEED * best_us <= earlier.time_us
