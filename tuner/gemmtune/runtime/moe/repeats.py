"""A forward pass that repeats earlier ones goes straight to its launches.

Once a kind of call has run often enough, `kernels/dry_run.py` lists its launches. Later calls take
one lookup and one native check, which stand for all the checks and plans of `layer.py`. A call that
is to be sampled, or may be in a CUDA graph's capture, takes the long way, where that is noted.
"""

import logging
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

from torch import Tensor, is_grad_enabled

from gemmtune.core.errors import first_line, is_from_signal_handler
from gemmtune.kernels.dry_run import KNOWN_ALIGNMENT, listed
from gemmtune.kernels.launch_list import LaunchList
from gemmtune.runtime import replays, tally, winners
from gemmtune.runtime.checks import PLAIN_TYPES
from gemmtune.runtime.launch import LaunchPlan
from gemmtune.runtime.moe import ahead, layer
from gemmtune.runtime.moe.plan import LayerPlan, Options, plan_for
from gemmtune.runtime.moe.tallied import tallied
from gemmtune.runtime.moe.tensors import Tensors
from gemmtune.runtime.sampling import Meter
from gemmtune.torch_compat import (
    any_is_lazy,
    current_device,
    like_tensors,
    ops_are_watched,
    sm_carveout,
)

CALLS_BEFORE_LISTING = 16  # a dry run costs about what this many repeats save
MAX_KINDS = 1024
MAX_LAYOUTS = 8  # of one kind

_address = Tensor.data_ptr
_LOW_BITS = KNOWN_ALIGNMENT - 1


@dataclass(frozen=True, slots=True)
class _Repeat:
    """How to check, launch and count a call. It holds no tensor."""

    is_like: Callable[..., bool]
    misaligned: list[int]
    requires_grad: bool  # of any of the tensors
    plan: LayerPlan
    options: Options
    launches: LaunchList | None  # `None` if the pass cannot be listed
    meters: list[Meter]
    counted: list[tally.Counted]


@dataclass(slots=True)
class _Kind:
    """The calls with the same options and main sizes. `calls` counts those with no repeat."""

    pick: Callable[[tuple[Any, ...]], tuple[Tensor, ...]]  # the tensors, from `Tensors` and `out`
    calls: int = 0
    repeats: list[_Repeat] = field(default_factory=list)


def forward(t: Tensors, options: Options, saving: bool, out: Tensor | None = None) -> list[Tensor]:
    """`layer.forward`, by the shortest way that the call allows."""
    if (results := replay(t, options, saving, out)) is None:
        ahead.meet(t, options, saving)
        results = layer.forward(t, options, saving, out)
        _note(t, options, saving, out)
    return results


def replay(t: Tensors, options: Any, saving: bool, out: Tensor | None) -> list[Tensor] | None:
    """Run a call as `layer.forward` would, or return `None` if it must take the long way.

    The arguments need not have been checked, and `options` may be a plain tuple.
    """
    if replays.under_way or not (kinds := winners.plans.layers):
        return None
    given = (*t, out)
    try:
        kind = kinds.get(_key(given, options, saving))
    except (AttributeError, RuntimeError, TypeError):  # an argument has no shape, or no hash
        return None
    if kind is None:
        return None
    tensors = kind.pick(given)
    for repeat in kind.repeats:
        if repeat.is_like(*tensors):
            addresses = [*map(_address, tensors)]
            if repeat.misaligned == [address & _LOW_BITS for address in addresses]:
                break
    else:
        return None
    if (launches := repeat.launches) is None or repeat.plan.gpu != current_device():
        return None
    if repeat.requires_grad and is_grad_enabled():
        return None
    for meter in repeat.meters:
        if meter.calls + 1 >= meter.due and not winners.puts_off_sample(meter):
            return None
    for meter in repeat.meters:
        meter.calls += 1
    if tally.is_on:
        count = tallied(_counting, saving)
        return count(repeat.plan, t, repeat.options, repeat, tensors, addresses)
    return launches.run(tensors, addresses)


def _counting(
    _plan: LayerPlan, _t: Tensors, _options: Options, repeat: _Repeat, *call: Any
) -> list[Tensor]:
    """Run a repeat, and count its GEMMs for the job's report."""
    assert repeat.launches is not None
    for gemm in repeat.counted:
        tally.count(gemm)
    return repeat.launches.run(*call)


def _key(given: tuple[Any, ...], options: Any, saving: bool) -> Hashable:
    """All that the launches depend on, but for what `is_like` and `misaligned` check.

    `given` is a call's `Tensors` and its `out`.
    """
    activation, scalars, interleaved, kernel, ep_size = options
    numbers = repr(scalars) if scalars else ""  # -0.0 must differ from 0.0, and NaN equal itself
    x, w_down, out = given[0], given[2], given[-1]
    # fmt: off
    return (
        activation, numbers, interleaved, kernel, ep_size, saving, sm_carveout(),
        x.shape, w_down.shape, out is x, *map(type, given),
    )
    # fmt: on


def _is_on_gpu(x: Tensor) -> bool:
    return x.is_cuda


def _note(t: Tensors, options: Options, saving: bool, out: Tensor | None) -> None:
    """Count a call that has run in full, and prepare to repeat it once that is likely to pay."""
    if not _is_on_gpu(t.x) or replays.under_way:
        return
    kinds = winners.plans.layers  # a repeat that is made during a switch goes with the old ones
    if len(kinds) >= MAX_KINDS:
        kinds.clear()
    key = _key(given := (*t, out), options, saving)
    if (kind := kinds.get(key)) is None:
        places = [i for i, it in enumerate(t if out is t.x else given) if it is not None]
        kind = kinds.setdefault(key, _Kind(itemgetter(*places)))
    kind.calls += 1
    if kind.calls < CALLS_BEFORE_LISTING:
        return
    kind.calls, tensors = 0, kind.pick(given)
    is_plain = all(type(tensor) in PLAIN_TYPES and tensor.numel() for tensor in tensors)
    is_plain = is_plain and not any_is_lazy(tensors) and len(set(map(id, tensors))) == len(tensors)
    if not is_plain or ops_are_watched() or winners.is_hooked():
        return
    misaligned = [tensor.data_ptr() & _LOW_BITS for tensor in tensors]
    if any(it.is_like(*tensors) and it.misaligned == misaligned for it in kind.repeats):
        return
    plan = plan_for(t, options)

    def run(stand_ins: list[Tensor]) -> list[Tensor]:
        by_id: dict[int, Any] = dict(zip(map(id, tensors), stand_ins, strict=True))
        *like, like_out = (by_id.get(id(tensor)) for tensor in given)
        return layer.run_forward(plan, Tensors._make(like), options, saving, like_out)

    launches, gemms = _listed_or_none(run, tensors)
    repeat = _Repeat(
        is_like=like_tensors(tensors, [tensor.shape for tensor in tensors]),
        misaligned=misaligned,
        requires_grad=any(tensor.requires_grad for tensor in tensors),
        plan=plan,
        options=options,
        launches=launches,
        meters=[gemm.meter for gemm in gemms if gemm.meter is not None],
        counted=[gemm.counted for gemm in gemms if gemm.counted is not None],
    )
    kind.repeats = [repeat, *kind.repeats[: MAX_LAYOUTS - 1]]


def _listed_or_none(
    run: Callable[[list[Tensor]], list[Tensor]], tensors: Sequence[Tensor]
) -> tuple[LaunchList | None, list[LaunchPlan]]:
    try:
        return listed(run, tensors)
    except Exception as error:  # the call has run, so only the short cut is lost
        if is_from_signal_handler(error):
            raise
        logging.getLogger("gemmtune").debug(
            "gemmtune: a layer's launches cannot be listed: %s", first_line(error)
        )
        return None, []
