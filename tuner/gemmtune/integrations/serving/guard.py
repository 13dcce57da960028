"""Decides whether a call runs our layer or the engine's own kernel, and says why."""

import logging
from collections.abc import Callable

from torch import Tensor

from gemmtune.core.errors import InputError
from gemmtune.integrations.serving.layer import Experts, run_experts
from gemmtune.runtime import tally

# The engine's own kernel for the same layer, from `x`, `ids` and `weights`. It may overwrite them.
Stock = Callable[[Tensor, Tensor, Tensor], Tensor]

_said: set[tuple[str, str]] = set()


def try_experts(
    engine: str,
    experts: Experts,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    stock: Stock,
    out: Tensor | None = None,
) -> Tensor | None:
    """`run_experts`, or `None` if the engine must run its own kernel."""
    try:
        return run_experts(experts, x, ids, weights, out)
    except InputError as error:
        decline(engine, str(error), x, experts.w_gate_up, experts.w_down)
        return None


def decline(engine: str, reason: str, *tensors: Tensor) -> None:
    """Count a call that the engine's own kernel runs, for the report, and log its reason once."""
    if (engine, reason) not in _said:
        _said.add((engine, reason))
        logging.getLogger("gemmtune").warning(
            "gemmtune: %s runs its own expert kernel, since %s", engine, reason
        )
    tally.left_to_torch("moe", reason, *tensors)
