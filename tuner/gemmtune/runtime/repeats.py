"""An eager call with an epilogue that repeats an earlier one goes straight to its launch.

Recalling the trace and finding the plan each read every tensor's metadata in Python, which is half
of such a call's host time. Here one native check stands for both.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmtune.kernels.contract import Launch
from gemmtune.kernels.epilogue.recall import Reads, known_trace, reads_of
from gemmtune.kernels.epilogue.trace import packed
from gemmtune.kernels.layout import product_dtype
from gemmtune.runtime import call, table
from gemmtune.runtime.checks import PLAIN_TYPES
from gemmtune.runtime.library import runs_directly
from gemmtune.runtime.sampling import Meter
from gemmtune.torch_compat import current_device, forward_ad_is_on, like_tensors, ops_are_watched

MAX_REPEATS = 2048

Function = Callable[..., Any]


class _Repeat(NamedTuple):
    """It holds no tensor. `places` are the captured ones among `a`, `b`, `offs` and those read."""

    plans: object  # the table's, which a refresh replaces
    is_like: Callable[..., bool]
    misalignments: list[int]
    places: Sequence[int]
    scalars: Sequence[float]
    packing: Any
    launch: Launch
    gpu: int | None
    meter: Meter | None


_repeats: dict[tuple[Any, ...], _Repeat] = {}
_seen_once: set[tuple[Any, ...]] = set()


def _key_of(reads: Reads, operands: list[Tensor], kernel: str | None) -> tuple[Any, ...]:
    return *reads[0], kernel, operands[0].shape, operands[1].shape, len(operands)


def _misalignments(tensors: Sequence[Tensor]) -> list[int]:
    return [tensor.data_ptr() & 15 for tensor in tensors]


def replay(
    a: Tensor, b: Tensor, offs: Tensor | None, function: Function, kernel: str | None
) -> Any:
    """The call's result, or `None` if it is no repeat."""
    # A subclass may have symbolic sizes, which cannot be hashed, and a nested tensor has none.
    if type(a) not in PLAIN_TYPES or type(b) not in PLAIN_TYPES or a.is_nested or b.is_nested:
        return None
    if not _repeats or ops_are_watched() or forward_ad_is_on():
        return None
    if (reads := reads_of(function)) is None:
        return None
    tensors = [a, b] if offs is None else [a, b, offs]
    if (repeat := _repeats.get(_key_of(reads, tensors, kernel))) is None:
        return None
    tensors += reads[1]
    plans, is_like, misalignments, places, scalars, packing, launch, gpu, meter = repeat
    if (
        plans is not table.plans
        or not is_like(*tensors)
        or misalignments != _misalignments(tensors)
    ):
        return None
    if gpu is not None and gpu != current_device():
        return None
    captures = [tensors[place] for place in places]
    return packed(call.launched(launch, meter, (a, b, offs, captures, scalars, None)), packing)


def note(
    a: Tensor,
    b: Tensor,
    offs: Tensor | None,
    function: Function,
    kernel: str | None,
    shape: tuple[int, ...],
    text: str,
) -> None:
    """After a call that fused `text` into a product of this shape.

    Sizes that come only once, as an expert's rows may, cost little.
    """
    if not runs_directly(a, b, offs, ()):
        return
    if max(len(_seen_once), len(_repeats)) >= MAX_REPEATS:
        _seen_once.clear()
        _repeats.clear()
    if (sighting := (text, a.shape, b.shape)) not in _seen_once:
        _seen_once.add(sighting)
        return
    # Another thread may have changed a number since the call's trace, so the key and all that is
    # kept under it come from one reading.
    if (reads := reads_of(function)) is None:
        return
    row_offs = offs if b.dim() == 3 else None
    known = known_trace(reads, shape, product_dtype(a.dtype), a.device, row_offs)
    if known is None or known[0] != text:
        return
    _, read_places, scalars, packing = known
    operands, plans = [a, b] if offs is None else [a, b, offs], table.plans
    tensors = operands + reads[1]
    places = [len(operands) + place for place in read_places]
    captures = [tensors[place] for place in places]
    if not (all(map(_is_dense, tensors)) and runs_directly(a, b, offs, captures)):
        return
    _, by_shape, gpu, meter = call.plan_for(a, b, offs, text, captures, kernel)
    if bound := by_shape.get(a.shape):
        key = _key_of(reads, operands, kernel)
        checks = like_tensors(tensors), _misalignments(tensors)
        _repeats[key] = _Repeat(plans, *checks, places, scalars, packing, bound, gpu, meter)


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested
