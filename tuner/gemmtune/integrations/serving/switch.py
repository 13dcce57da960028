"""Whether the engines' plugins are on, and what changes in a process that serves.

Every engine that has gemmtune installed imports this, so it imports nothing slow.
"""

from collections.abc import Callable
from typing import Any

from gemmtune.core import settings
from gemmtune.integrations.faults import given_up
from gemmtune.integrations.hooks import COMPILER, EAGER, EXPERTS


def is_on() -> bool:
    """Whether `gemmtune run` or `GEMMTUNE_SERVING` asks for our layer in a serving engine."""
    asked = settings.serving()
    return not settings.disabled() and (
        settings.job_folder() is not None if asked is None else asked
    )


def take_over_process() -> None:
    """Leave all but the experts stock in an engine's worker, and let it wait for no other rank.

    The other hooks could compile during a request, and the engines have compilers' passes of their
    own. A process that has a process group already is a trainer's, and keeps both.
    """
    import torch.distributed

    from gemmtune.runtime import distributed

    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        distributed.serve_apart()
        for part in (EAGER, COMPILER, EXPERTS):
            given_up.setdefault(part, "a serving engine runs only its expert layers on gemmtune")


def reason_to_repack(method: Any, layer: Any, take_over: Callable[[Any, Any], str]) -> str:
    """Why the engine should repack an MXFP4 layer, as `take_over` answered at its first load.

    A reload must keep that choice, which graphs have captured.
    """
    if not hasattr(method, "gemmtune_reason"):
        method.gemmtune_reason = take_over(method, layer)
    return method.gemmtune_reason


def mark_as_warm_up(owner: type, method: str) -> None:
    """Keep the loads of an engine's method from being tuned on, since it makes its tokens up."""
    from gemmtune.runtime.sampling import warming_up

    setattr(owner, method, warming_up()(getattr(owner, method)))
