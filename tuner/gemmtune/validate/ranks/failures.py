"""How a rank failed, and which of several failures caused the others."""

import json
import math
import re
from pathlib import Path
from typing import NamedTuple

from gemmtune.core.process import describe_exit
from gemmtune.validate.ranks.activity import stage_of

# What gloo and NCCL say when another rank has gone.
_LOST_PEER = re.compile(r"gloo.*(by peer|Broken pipe|Connection refused)|remote process exited")


class Failure(NamedTuple):
    """One rank's failure. Of several, the least is the cause.

    One rank's end makes the others' collectives fail, so those that lost a peer come last, and a
    rank that died comes before any that raised.
    """

    lost_peer: bool
    raised_at: float
    description: str


def failure_of(folder: Path, rank: int, exit_code: int | None) -> Failure | None:
    """The rank's failure so far, if any. It has no `exit_code` until it is wholly gone."""
    if (folder / f"{rank}.result").exists():
        return None
    if (path := folder / f"{rank}.error").exists():
        raised_at, error = json.loads(path.read_text())
        description = f"rank {rank} failed while {stage_of(folder, rank)}: {error}"
    elif exit_code is not None:
        raised_at, how = -math.inf, describe_exit(exit_code)
        words = last_output(folder / f"{rank}.log")
        description = f"rank {rank} died ({how}) while {stage_of(folder, rank)}{words}"
    else:
        return None
    return Failure(bool(_LOST_PEER.search(description)), raised_at, description)


def last_output(log: Path) -> str:
    lines = log.read_text(errors="replace").strip().splitlines() if log.exists() else []
    return f"; its last output: {lines[-1][:300]}" if lines else ""
