"""The inputs and results of validating single winners. This module needs no torch."""

from dataclasses import dataclass

from gemmtune.core.problem import Load
from gemmtune.core.results import Winner
from gemmtune.validate.report import Status

RUNS_A_WINNER = 3  # at most: itself, what would run in its place, and itself again


@dataclass(frozen=True)
class Subject:
    """A winner, and the loads to launch it on."""

    winner: Winner
    loads: tuple[Load, ...]


@dataclass(frozen=True)
class Finding:
    """Whether a winner ran and was right, is at fault, or could not be judged, and why."""

    status: Status
    detail: str = ""
