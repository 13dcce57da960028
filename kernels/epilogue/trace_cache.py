"""Skips the recording of an epilogue when nothing that it can read has changed.

Recording costs more host time than the rest of a call. A recording is kept if the function reads
only what `reads.py` can key, and hands its tensors to ops untouched or as views.

The key leaves the rows out, as `rows.py` says. A recording in which they played a part, as when the
function reads a shape, is kept under the key and its exact row count.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmtune.kernels.epilogue.randomness import Draws
from gemmtune.kernels.epilogue.reads import (
    PURE,
    VIEW_METHODS,
    Reads,
    give_up_on,
    hides_attributes,
    reads_of,
)
from gemmtune.kernels.epilogue.rows import fit_any_rows, sizes_key
from gemmtune.kernels.epilogue.tape import first_proxy
from gemmtune.kernels.epilogue.trace import MAX_TAPES, Trace, Watch, trace

_VIEWS = {Tensor.__getitem__, *(getattr(Tensor, name) for name in VIEW_METHODS)}
# What a function may ask of a tensor, since the key holds the answer.
_SIZES = {Tensor.size, Tensor.shape.__get__}  # type: ignore[attr-defined]
_DESCRIPTIONS = {Tensor.dim, *_SIZES} | {
    getattr(Tensor, name).__get__ for name in ("dtype", "ndim", "device", "is_cpu")
}

View = tuple[Callable[..., Tensor], tuple[Any, ...]]  # an op, and its arguments after the tensor


class Source(NamedTuple):
    """Where a captured tensor comes from: one of the tensors read, through some views."""

    place: int
    views: tuple[View, ...] = ()


class Recording(NamedTuple):
    """A `Trace` that holds no tensor."""

    text: str
    sources: Sequence[Source]
    scalars: Sequence[float]
    packing: Any
    any_rows: bool  # it serves every row count


_recordings: dict[Hashable, Recording] = {}
# Keys on their way in. One that was seen once has "", and is then worth watching. Another thread
# may change a value and restore it during a recording, so the reprs of two watched ones must agree.
_pending: dict[Hashable, str] = {}


def cached_trace(
    function: Callable[..., Any],
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    offs: Tensor | None,
    draws: Draws | None = None,
) -> Trace:
    """`trace`, for an eager call on plain tensors."""
    reads, rows = reads_of(function), shape[-2]
    if reads is None or (key := _key_of(reads, shape, dtype, device, offs)) is None:
        return trace(function, shape, dtype, device, offs=offs, draws=draws)
    values, tensors = reads
    if known := _recordings.get(key) or _recordings.get((key, rows)):
        try:
            captures = captures_from(tensors, known.sources)
        except RuntimeError:  # these strides do not allow a view
            return trace(function, shape, dtype, device, offs=offs, draws=draws)
        return Trace(known.text, captures, known.scalars, known.packing, "", known.any_rows)

    if len(_recordings) + len(_pending) >= MAX_TAPES:
        _recordings.clear()
        _pending.clear()
    earlier = _pending.pop((key, rows), None)
    if earlier is None and (earlier := _pending.pop(key, None)) is None:
        found = trace(function, shape, dtype, device, offs=offs, draws=draws)
        _pending[key if found.any_rows else (key, rows)] = ""
        return found

    watch = _Watch(tensors, rows, draws or Draws())
    found = trace(function, shape, dtype, device, offs=offs, draws=watch.draws, watch=watch)
    if (
        not (found.refusal or watch.meddled or any(map(hides_attributes, tensors)))
        and all(id(capture) in watch.sources for capture in found.captures)
        and all(value in PURE or value in watch.applied for value in values if callable(value))
        and (again := reads_of(function))
        and key == _key_of(again, shape, dtype, device, offs)
    ):
        sources = [watch.sources[id(capture)] for capture in found.captures]
        any_rows = found.any_rows and not watch.reads_rows and fit_any_rows(found.captures, rows)
        known = Recording(found.text, sources, found.scalars, found.packing, any_rows)
        slot = key if any_rows else (key, rows)
        if repr(known) == earlier:  # `repr` tells 0.0 from -0.0, and finds NaN equal to itself
            _recordings[slot] = known
        else:
            _pending[slot] = repr(known)
    else:
        give_up_on(function)
    return found


def recording_for(
    reads: Reads,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    offs: Tensor | None,
) -> Recording | None:
    """What was recorded for exactly these reads, whatever the function would read by now."""
    key = _key_of(reads, shape, dtype, device, offs)
    return _recordings.get(key) or _recordings.get((key, shape[-2]))


def captures_from(tensors: Sequence[Tensor], sources: Sequence[Source]) -> list[Tensor]:
    captures = []
    for place, views in sources:
        tensor = tensors[place]
        for op, arguments in views:
            tensor = op(tensor, *arguments)
        captures.append(tensor)
    return captures


def _key_of(
    reads: Reads,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    offs: Tensor | None,
) -> Hashable:
    """A call's key, or `None`. Sizes of 0 and 1 broadcast differently, so those rows stay in it."""
    (values, tensors), rows = reads, shape[-2]
    key = [shape[:-2], rows > 1 or str(rows), shape[-1], dtype, device, offs is None, *values]
    for tensor in tensors:
        try:
            sizes = sizes_key(tensor.shape, rows)
        except RuntimeError:  # a nested tensor has no shape
            return None
        # `per_group` tells the call's own offsets from any others.
        key += sizes, tensor.dtype, tensor.device, tensor is offs
    return tuple(key)


class _Watch(Watch):
    """Notes the torch functions applied to the product, and any work on tensors without it."""

    def __init__(self, tensors: list[Tensor], rows: int, draws: Draws) -> None:
        super().__init__(draws)
        self.applied: set[Any] = set()
        self.meddled = False  # it did work on tensors that a `Source` cannot repeat
        self.reads_rows = False  # that work could differ at another row count
        # By the ids of the tensors and of their views.
        self.sources = {id(tensor): Source(place) for place, tensor in enumerate(tensors)}
        self._views: list[Tensor] = []  # kept alive, so that no id is used again
        self._rows = rows

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if first_proxy([*args, *(kwargs or {}).values()]) is not None:
            self.applied.add(func)
        elif func in _VIEWS and not kwargs and id(args[0]) in self.sources and _is_fixed(args[1:]):
            return self._viewed(func, args[0], args[1:])
        elif func not in _DESCRIPTIONS:
            self.meddled = True
        elif func in _SIZES:
            self.reads_rows |= self._follows_rows(args[0])
        return super().__torch_function__(func, types, args, kwargs)

    def _follows_rows(self, tensor: Tensor) -> bool:
        return None in sizes_key(tensor.shape, self._rows)

    def _viewed(self, op: Any, tensor: Tensor, arguments: tuple[Any, ...]) -> Any:
        try:
            view = op(tensor, *arguments)
        except Exception:  # for its strides or rows, which no key holds; the function may catch it
            self.meddled = True
            raise
        if self._follows_rows(tensor) or self._follows_rows(view):
            self.reads_rows |= not _only_moves_ones(tensor, view, arguments, self._rows)
        place, views = self.sources[id(tensor)]
        self.sources.setdefault(id(view), Source(place, (*views, (op, arguments))))
        self._views.append(view)
        return view


def _leaves(argument: Any) -> Iterator[Any]:
    if type(argument) in (tuple, torch.Size):
        for item in argument:
            yield from _leaves(item)
    else:
        yield argument


def _is_fixed(arguments: tuple[Any, ...]) -> bool:
    """Whether a view with these arguments depends on no tensor's values."""
    return all(
        _is_fixed((leaf.start, leaf.stop, leaf.step))
        if type(leaf) is slice
        else leaf is None or leaf is Ellipsis or type(leaf) is int
        for leaf in _leaves(arguments)
    )


def _only_moves_ones(tensor: Tensor, view: Tensor, arguments: tuple[Any, ...], rows: int) -> bool:
    """Whether a view only adds or drops axes of size 1, and would at any other row count."""
    before, after = ([size for size in each.shape if size != 1] for each in (tensor, view))
    return before == after and all(
        leaf == slice(None) if type(leaf) is slice else leaf != rows for leaf in _leaves(arguments)
    )
