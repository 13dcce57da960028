"""An eager call with an epilogue that repeats an earlier one goes straight to its launch.

Recalling the trace and finding the plan each read every tensor's metadata in Python, which is half
of such a call's host time. Here one native check stands for both.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from gemmtune.kernels.contract import Launch
from gemmtune.kernels.epilogue.trace import packed
from gemmtune.kernels.epilogue.trace_cache import (
    Reads,
    Source,
    captures_from,
    known_trace,
    reads_of,
)
from gemmtune.kernels.layout import product_dtype
from gemmtune.runtime import launch
from gemmtune.runtime.checks import PLAIN_TYPES, is_strided
from gemmtune.runtime.custom_ops import runs_directly
from gemmtune.runtime.folding import folded_epilogue, unfolded
from gemmtune.runtime.sampling import Meter
from gemmtune.torch_compat import (
    any_is_lazy,
    current_device,
    forward_ad_is_on,
    like_tensors,
    ops_are_watched,
)

MAX_REPEATS = 2048

Function = Callable[..., Any]


class _Repeat(NamedTuple):
    """It holds no tensor."""

    plans: object  # the table's, which a refresh replaces
    unread_offs: bool  # there are offsets, and they are not among the tensors read
    is_like: Callable[..., bool]
    misalignments: list[int]
    sources: Sequence[Source]
    leading: Sequence[int]  # of an `a` that runs as one matrix
    scalars: Sequence[float]
    packing: Any
    launch: Launch
    gpu: int | None
    meter: Meter | None


_repeats: dict[tuple[Any, ...], _Repeat] = {}
_seen_once: set[tuple[Any, ...]] = set()


def _key_of(
    reads: Reads, a: Tensor, b: Tensor, offs: Tensor | None, kernel: str | None
) -> tuple[Any, ...]:
    return *reads[0], kernel, a.shape, b.shape, offs is None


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
    if (reads := reads_of(function, offs)) is None:
        return None
    if (repeat := _repeats.get(_key_of(reads, a, b, offs, kernel))) is None:
        return None
    plans, unread_offs, is_like, misalignments, sources, leading, scalars, packing = repeat[:8]
    bound, gpu, meter = repeat[8:]
    tensors = reads[1]
    tensors += (a, b, offs) if unread_offs and offs is not None else (a, b)
    if (
        plans is not launch.plans
        or not is_like(*tensors)
        or misalignments != _misalignments(tensors)
    ):
        return None
    if gpu is not None and gpu != current_device():
        return None
    a = a.flatten(0, -2) if leading else a
    fields = a, b, offs, captures_from(tensors, sources), scalars, None
    outs = launch.launched(bound, meter, fields)
    return packed(unfolded(outs, leading) if leading else outs, packing)


def note(
    a: Tensor,
    b: Tensor,
    offs: Tensor | None,
    function: Function,
    kernel: str | None,
    shape: tuple[int, ...],
    text: str,
) -> None:
    """After a call that fused `text` into a product of this shape, and copied no operand.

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
    if (reads := reads_of(function, offs)) is None:
        return
    row_offs = offs if b.dim() == 3 else None
    known = known_trace(reads, shape, product_dtype(a.dtype), a.device, row_offs)
    if known is None or known[0] != text:
        return
    _, sources, scalars, packing = known
    key = _key_of(reads, a, b, offs, kernel)
    unread = [] if offs is None or any(read is offs for read in reads[1]) else [offs]
    tensors, plans = [*reads[1], a, b, *unread], launch.plans
    if not all(map(is_strided, tensors)) or len(set(map(id, tensors))) < len(tensors):
        return
    captures = captures_from(tensors, sources)
    if not runs_directly(a, b, offs, captures) or any_is_lazy([*tensors, *captures]):
        return
    if leading := shape[:-1] if offs is None and b.dim() < a.dim() else ():
        if (folded := folded_epilogue(text, captures, leading)) is None:
            return
        text, flat = folded
        sources = [_viewed_as(*each) for each in zip(sources, captures, flat, strict=True)]
        a, captures = a.flatten(0, -2), flat
    _, by_shape, gpu, meter = launch.plan_for(a, b, offs, text, captures, kernel)
    if bound := by_shape.get(a.shape):
        checks = bool(unread), like_tensors(tensors), _misalignments(tensors)
        _repeats[key] = _Repeat(
            plans, *checks, sources, leading, scalars, packing, bound, gpu, meter
        )


def _viewed_as(source: Source, capture: Tensor, flat: Tensor) -> Source:
    place, views = source
    return source if flat is capture else (place, (*views, (Tensor.view, tuple(flat.shape))))
