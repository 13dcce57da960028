"""What a daemon does of its own accord, and which winners it serves."""

from dataclasses import dataclass

from gemmtune.daemon.validation.workloads import DEFAULT_WORKLOADS
from gemmtune.db.validations import Workloads

HOUR_S, DAY_S = 3600.0, 86400.0


@dataclass(frozen=True)
class Policy:
    """A daemon's settings, in which a period of 0 means never.

    `validated_only` is stored in the database when the daemon starts, and `None` leaves it as it
    is there. Serving only validated winners implies validating new ones.
    """

    validated_only: bool | None = None
    validate_winners: bool = False
    validate_every_s: float = 0.0
    workloads: Workloads = DEFAULT_WORKLOADS
    recheck_every_s: float = 7 * DAY_S
    keep_s: float = 30 * DAY_S
