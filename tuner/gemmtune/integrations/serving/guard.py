"""Decides whether a call runs our layer or the engine's own kernel, and says why.

Each kind of layer is judged once, at its first call, which the engines make before they capture
graphs or take requests. Each rank judges for itself: its result is its own share of a sum, so ranks
need not agree, and none waits for another.
"""

import contextlib
import logging
from collections.abc import Hashable, Iterator

import torch
from torch import Tensor

from gemmtune.core import settings
from gemmtune.core.errors import InputError, escaped, first_line, is_from_signal_handler
from gemmtune.core.problem import Site
from gemmtune.core.target import LIBRARY
from gemmtune.integrations.serving.comparison import Stock, why_not_equal
from gemmtune.integrations.serving.layer import Experts, run_experts
from gemmtune.kernels.contract import Launch
from gemmtune.runtime import reporting, tally, winners
from gemmtune.runtime.devices import device_spec

COMPARED_ON = ("cuda",)  # the engines' kernels run nowhere else

_verdicts: dict[Hashable, str] = {}  # by kind: why the engine's kernel runs it, or ""
_said: set[tuple[str, str]] = set()
_log = logging.getLogger("gemmtune")


def try_experts(
    engine: str,
    experts: Experts,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    stock: Stock,
    out: Tensor | None = None,
) -> Tensor | None:
    """`run_experts`, or `None` if the engine must run its own kernel. It raises no error of ours.

    `stock` is called only for the first layer of a kind, on made-up tokens.
    """
    kind = _kind(experts, x, ids, weights)
    try:
        if (reason := _verdicts.get(kind)) is None:
            reason = verdict(engine, experts, x, ids, weights, stock)
        if not reason:
            return run_experts(experts, x, ids, weights, out)
    except Exception as error:
        if is_from_signal_handler(error):
            raise
        reason = reason_for(error)
        if not isinstance(error, torch.OutOfMemoryError):  # the next call may have room
            _verdicts[kind] = reason
    decline(engine, reason, x, experts.w_gate_up, experts.w_down, in_loop=experts.is_mxfp4)
    return None


def verdict(
    engine: str, experts: Experts, x: Tensor, ids: Tensor, weights: Tensor, stock: Stock
) -> str:
    """Why our layer does not run calls like this one, or "" if it does. It reads none of `x`."""
    if (kind := _kind(experts, x, ids, weights)) not in _verdicts:
        if x.is_cuda and torch.cuda.is_current_stream_capturing():
            return "the layer was first called in a graph's capture, where nothing is compared"
        try:
            _verdicts[kind] = _judge(engine, experts, x, ids, weights, stock)
        except Exception as error:
            if is_from_signal_handler(error):
                raise
            _verdicts[kind] = reason_for(error)
    return _verdicts[kind]


def decline(engine: str, reason: str, *tensors: Tensor, in_loop: bool = False) -> None:
    """Count a call that the engine's own kernel runs, for the report, and log its reason once.

    With `in_loop`, that kernel cannot read the weights, so a loop in torch runs.
    """
    loop = "a slow loop in torch until it is restarted without gemmtune" * in_loop
    if (engine, reason) not in _said:
        _said.add((engine, reason))
        _log.warning(
            "gemmtune: %s runs %s, since %s", engine, loop or "its own expert kernel", reason
        )
    tally.left_to_torch(
        "moe", f"{engine} runs {loop or 'its own kernel'}, since {reason}", *tensors
    )


def reason_for(error: Exception) -> str:
    """An error as the reason why the engine's kernel runs."""
    if isinstance(error, InputError):
        return str(error)
    return f"gemmtune failed there ({type(error).__name__}: {escaped(first_line(error))})"


def _kind(experts: Experts, x: Tensor, ids: Tensor, weights: Tensor) -> Hashable:
    """All that a call's kernels depend on, but for its token count."""
    kind: list[Hashable] = [x.device]
    for each in (x, ids, weights):
        kind += each.shape[1:], each.dtype
    for field in experts:
        if isinstance(field, Tensor):
            kind += type(field), field.shape, field.stride(), field.dtype
        else:
            kind.append(tuple(field) if isinstance(field, list) else field)
    return tuple(kind)


def _judge(
    engine: str, experts: Experts, x: Tensor, ids: Tensor, weights: Tensor, stock: Stock
) -> str:
    """Why this kind of layer is left to the engine, or "" once its kernels are loaded."""
    is_asked_for = settings.preferred_family() is not None
    if not (is_asked_for or device_spec(x.device).is_hopper):
        return "gemmtune's kernels run by default only on Hopper"
    if x.device.type not in COMPARED_ON:
        return ""
    with _made_up_traffic() as launched:
        if reason := why_not_equal(experts, x, ids, weights, stock):
            return reason
    if not launched:
        return "gemmtune has no kernel for these tensors"
    for site, rows in () if is_asked_for else launched:
        candidate, is_winner = winners.choice_for(site, rows, x.device)
        if candidate.family == LIBRARY and not is_winner:  # slower, and it may wait for the GPU
            return f"gemmtune has no kernel for {site.describe()}"
    # Under the engine's own logger, since vLLM shows no other at this level.
    logging.getLogger(f"{engine.lower()}.gemmtune").info(
        "gemmtune: %s runs gemmtune's layer for %d experts with a hidden size of %d",
        engine,
        *experts.w_down.shape[:2],
    )
    return ""


@contextlib.contextmanager
def _made_up_traffic() -> Iterator[list[tuple[Site, int]]]:
    """A context whose GEMMs are listed, and are neither in the report nor sampled for tuning."""
    launched = []

    def listed(
        launch_for: winners.LaunchFor,
        site: Site,
        rows: int,
        device: torch.device,
        family: str | None,
    ) -> Launch:
        launched.append((site, rows))
        return launch_for(site, rows, device, family)

    was_on, tally.is_on = tally.is_on, False
    try:
        with reporting.muted(), winners.launch_hook(listed):
            yield launched
    finally:
        tally.is_on = was_on
