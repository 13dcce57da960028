"""An eager call with an epilogue that repeats an earlier one goes straight to its launch.

Finding the trace and finding the plan each read every tensor's metadata in Python, which more than
doubles such a call's host time. Here one native check stands for both. If the trace and the plan
each serve a whole bucket of row counts, then so does the repeat.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmtune.core.buckets import bucket_of
from gemmtune.kernels.epilogue.reads import reads_of
from gemmtune.kernels.epilogue.trace import Trace, packed
from gemmtune.kernels.epilogue.trace_cache import Source, captures_from, recording_for
from gemmtune.kernels.layout import product_dtype
from gemmtune.runtime import winners
from gemmtune.runtime.checks import PLAIN_TYPES, is_strided
from gemmtune.runtime.custom_ops import runs_directly
from gemmtune.runtime.folding import folded_epilogue, unfolded
from gemmtune.runtime.launch import LaunchPlan, launched, new_operands, plan_for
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
    """How to check and launch a call. It holds no tensor.

    A call's tensors are numbered: those that the function reads, `a`, `b`, and then the offsets
    unless the function reads them.
    """

    is_like: Callable[..., bool]
    misaligned: list[int]  # each tensor's address modulo 16
    by_row: Sequence[int]  # the tensors read whose first size, unchecked by `is_like`, is the rows
    offs_place: int | None  # if the function reads the offsets
    sources: Sequence[Source]
    scalars: Sequence[float]
    packing: Any
    shape: tuple[int, ...]  # of the product; its first size is left out if that is any row count
    folds: bool  # the leading axes of `a` run as one
    plan: LaunchPlan


# Replaced, never cleared, when the winners change, as the plans are.
_repeats: dict[Hashable, _Repeat] = {}
_seen_once: set[Hashable] = set()


def _drop_repeats() -> None:
    global _repeats
    _repeats = {}


winners.on_switch(_drop_repeats)


def replay(
    a: Tensor, b: Tensor, offs: Tensor | None, function: Function, kernel: str | None
) -> Any:
    """Run the call and return its result, or return `None` if it is no repeat."""
    # A subclass may have symbolic sizes, which cannot be hashed.
    if type(a) not in PLAIN_TYPES or type(b) not in PLAIN_TYPES:
        return None
    if not _repeats or (b.requires_grad and torch.is_grad_enabled()):  # the usual training call
        return None
    if ops_are_watched() or forward_ad_is_on() or (reads := reads_of(function)) is None:
        return None
    values, tensors = reads
    try:
        rows = (a_shape := a.shape)[0]
        key = *values, kernel, len(a_shape), bucket_of(rows), b.shape, offs is None
    except (RuntimeError, IndexError):  # a nested tensor has no shape, and a scalar no rows
        return None
    if (repeat := _repeats.get(key) or _repeats.get((key, a_shape))) is None:
        return None
    is_like, misaligned, by_row, offs_place, sources, scalars, packing, shape, folds, plan = repeat
    tensors += (a, b) if offs is None or offs_place is not None else (a, b, offs)
    if not is_like(*tensors) or misaligned != [tensor.data_ptr() & 15 for tensor in tensors]:
        return None
    for place in by_row:
        if tensors[place].shape[0] != rows:
            return None
    if offs_place is not None and tensors[offs_place] is not offs:
        return None
    if plan.gpu is not None and plan.gpu != current_device():
        return None
    a = a.flatten(0, -2) if folds else a
    outs = launched(
        plan, new_operands((a, b, offs, captures_from(tensors, sources), scalars, None))
    )
    if folds:
        outs = unfolded(outs, shape[:-1])
    if packing is None:
        return outs[0]
    return packed(outs, packing, shape if len(shape) > 1 else (rows, *shape))


def note(
    a: Tensor,
    b: Tensor,
    offs: Tensor | None,
    function: Function,
    kernel: str | None,
    shape: tuple[int, ...],
    traced: Trace,
) -> None:
    """Prepare to repeat a call that fused `traced` into a product of this shape, with no copy.

    The work is put off until a call is seen for the second time.
    """
    text = traced.text
    if not runs_directly(a, b, offs, traced.captures):
        return
    repeats = _repeats  # a repeat that is made during a switch goes with the old ones
    if max(len(_seen_once), len(repeats)) >= MAX_REPEATS:
        _seen_once.clear()
        repeats.clear()
    sizes = bucket_of(shape[0]) if traced.any_rows and len(shape) == 2 else a.shape
    sighting = text, sizes, b.shape, *[tensor.stride() for tensor in (a, *traced.captures)]
    if sighting not in _seen_once:
        _seen_once.add(sighting)
        return
    # Another thread may have changed a number since the call's trace, so the key and all that is
    # kept under it come from one reading.
    if (reads := reads_of(function)) is None:
        return
    row_offs = offs if b.dim() == 3 else None
    known = recording_for(reads, shape, product_dtype(a.dtype), a.device, row_offs)
    if known is None or known.text != text:
        return
    (values, read), sources = reads, known.sources
    offs_place = next((place for place, tensor in enumerate(read) if tensor is offs), None)
    tensors = [*read, a, b] if offs is None or offs_place is not None else [*read, a, b, offs]
    if not all(map(is_strided, tensors)) or len(set(map(id, tensors))) < len(tensors):
        return
    captures = captures_from(tensors, sources)
    if not runs_directly(a, b, offs, captures) or any_is_lazy([*tensors, *captures]):
        return
    matrix = a
    if folds := offs is None and b.dim() < a.dim():
        if (folded := folded_epilogue(text, captures, shape[:-1])) is None:
            return
        text, flat = folded
        sources = [_viewed_as(*each) for each in zip(sources, captures, flat, strict=True)]
        matrix, captures = a.flatten(0, -2), flat
    plan = plan_for(new_operands((matrix, b, offs, captures, known.scalars, None)), text, kernel)

    key: Hashable = (*values, kernel, a.dim(), bucket_of(len(a)), b.shape, offs is None)
    rows, by_row = shape[0], None
    if known.any_rows and plan.any_rows and not folds:
        by_row = _places_by_row(read, sources, captures, rows, offs)
    if by_row is None:
        key, is_like = (key, a.shape), like_tensors(tensors)
    else:
        shape, is_like = shape[1:], like_tensors(tensors, any_length=[*by_row, len(read)])
    repeats[key] = _Repeat(
        is_like=is_like,
        misaligned=[tensor.data_ptr() & 15 for tensor in tensors],
        by_row=by_row or (),
        offs_place=offs_place,
        sources=sources,
        scalars=known.scalars,
        packing=known.packing,
        shape=shape,
        folds=folds,
        plan=plan,
    )


def _places_by_row(
    read: Sequence[Tensor],
    sources: Sequence[Source],
    captures: Sequence[Tensor],
    rows: int,
    offs: Tensor | None,
) -> list[int] | None:
    """The tensors read that have a value for each row, or `None` if the rows must stay as they are.

    A size that equals the rows must be a tensor's first, and a captured one must be a matrix: only
    then is the plan's key the same at every row count of the bucket.
    """
    if rows < 2 or (offs is not None and rows in offs.shape):
        return None
    if any(rows in tensor.shape[1:] for tensor in (*read, *captures)):
        return None
    for source, capture in zip(sources, captures, strict=True):
        # A view with rows that its tensor lacks, such as a slice, would keep them in later calls.
        if rows in capture.shape and (capture.dim() != 2 or rows not in read[source.place].shape):
            return None
    return [place for place, tensor in enumerate(read) if rows in tensor.shape]


def _viewed_as(source: Source, capture: Tensor, flat: Tensor) -> Source:
    if flat is capture:
        return source
    return Source(source.place, (*source.views, (Tensor.view, tuple(flat.shape))))
