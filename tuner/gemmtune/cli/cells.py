"""How problems, kernels and times are written in tables."""

import datetime
from collections.abc import Sequence

from gemmtune.core.problem import Problem
from gemmtune.core.results import Winner

KEY_DIGITS = 8
WINNER_COLUMNS = ("winner", "time us", "library us", "speed-up")


def shape(problem: Problem, rows: int | None = None) -> str:
    return problem.site.describe(rows or problem.bucket)


def microseconds(time_us: float | None) -> str | None:
    return None if time_us is None else f"{time_us:,.1f}"


def speedup(ours_us: float, theirs_us: float | None) -> str | None:
    return f"{theirs_us / ours_us:.2f}x" if theirs_us and ours_us else None


def moment(seconds: float) -> str:
    return f"{datetime.datetime.fromtimestamp(seconds):%Y-%m-%d %H:%M:%S}"


def winner_cells(winner: Winner) -> Sequence[str | None]:
    """The cells under `WINNER_COLUMNS`."""
    return (
        winner.candidate.kernel,
        microseconds(winner.time_us),
        microseconds(winner.library_us),
        speedup(winner.time_us, winner.library_us),
    )
