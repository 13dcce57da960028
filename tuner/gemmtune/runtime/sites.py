"""The site of a call, read from its tensors.

The stride of an axis of size 1 is arbitrary, so it is never looked at: one row is the same site as
two. At one row, a scale for each row looks like one for all of them, so those are one site too.
"""

import dataclasses
import functools
import json
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from gemmtune.core.epilogue import FINE, WHOLE, Epilogue, Extent
from gemmtune.core.errors import InputError, UnsupportedError
from gemmtune.core.keys import canonical_json
from gemmtune.core.problem import Form, Site, row_axis
from gemmtune.core.scaling import MX_BLOCK, Scaling, block_along
from gemmtune.core.wire import from_data
from gemmtune.kernels.contract import Routing
from gemmtune.kernels.layout import DTYPE_NAMES
from gemmtune.runtime.factors import Factor, Pair, Single, tensors_of
from gemmtune.runtime.scaled import PACKED, packed_axis, parts
from gemmtune.torch_compat import cached_constant, constant_under_dynamo

_EXTENTS: dict[tuple[bool, bool], Extent] = {
    (False, False): "scalar",
    (False, True): "row",
    (True, False): "column",
    (True, True): "full",
}


@functools.lru_cache(maxsize=1024)
def graph_of(text: str) -> Epilogue:
    """Parse the JSON in which an op carries its epilogue."""
    try:
        return from_data(Epilogue, json.loads(text))
    except json.JSONDecodeError as error:
        raise InputError(f"the epilogue is not JSON ({error}): call gemmtune.mm instead") from None


@constant_under_dynamo
def has_shapes(text: str) -> bool:
    """Whether the epilogue has a gate, or reads a captured tensor in halves or blocks."""
    graph = graph_of(text) if text else None
    return bool(graph and (graph.gate or any(c.halves or c.grain != FINE for c in graph.captures)))


@constant_under_dynamo
def pairs_columns(text: str) -> bool:
    return bool(text) and graph_of(text).pairs_columns


@constant_under_dynamo
def keeps_rows_apart(text: str) -> bool:
    """Whether the epilogue gives the same for a stack of matrices as for one with all the rows."""
    return not text or graph_of(text).keeps_rows_apart


@cached_constant
def with_rows(text: str, varying: tuple[bool, ...]) -> str:
    """Mark the `varying` captured tensors of an epilogue as having a value for each row.

    One that only varied from matrix to matrix does, once matrices of one row are stacked as one.
    """
    if not any(varying):
        return text
    graph = graph_of(text)
    captures = tuple(
        dataclasses.replace(capture, grain=(1, capture.grain[1])) if varies else capture
        for capture, varies in zip(graph.captures, varying, strict=True)
    )
    return canonical_json(dataclasses.replace(graph, captures=captures))


def site_of(
    form: Form,
    groups: int,
    a: Single,
    b: Factor,
    epilogue: str,
    captures: Sequence[Tensor],
    routing: Routing | None = None,
) -> tuple[Site, int]:
    """The site and the row count of a valid call with no size of 0.

    The extents of the captured tensors come from their shapes, whatever `epilogue` says.
    """
    (a_values, a_scale), (b_values, b_scale, second, _) = parts(a), tensors_of(b)
    a_last, a_aligned = _layout("a", a_values, tie=form != "ragged_k")
    b_last, b_aligned = _layout("b", b_values, tie=form == "ragged_k")
    a_major, b_major = "k" if a_last else "m", "n" if b_last else "k"
    sizes: list[Any] = [a.shape[-2], b.shape[-1], a.shape[-1]]
    axis, routed = "mnk".index(row_axis(form, a_major, b_major)), dict[str, Any]()
    if routing is not None:
        sizes[axis], routed["top_k"] = routing.sources.shape[0], routing.places.shape[1]
        routed |= {"routed": routing.operand, "shares_pass": routing.shared is not None}
    extents, aligned = captured_layout(epilogue, captures, sizes[0], sizes[1])
    rows, sizes[axis] = sizes[axis], None
    aligned = (
        aligned and a_aligned and b_aligned and (second is None or second.data_ptr() % 16 == 0)
    )
    dtype = DTYPE_NAMES[a.dtype if a_scale is None else b.dtype]
    fields = (form, dtype, *sizes, groups, a_major, b_major, aligned)
    site = interned_site(
        fields,
        epilogue,
        extents,
        a_scaling=scaling_of(a_values, a_scale, -2, (axis == 0, axis == 2 and not a_last)),
        b_scaling=scaling_of(b_values, b_scale, -1, (axis == 1, axis == 2 and b_last)),
        b_pair="kn"[b.axis] if isinstance(b, Pair) else None,
        **routed,
    )
    return site, rows


def scaling_of(
    values: Tensor, scale: Tensor | None, axis: int, by_row: tuple[bool, bool] = (False, False)
) -> Scaling | None:
    """An operand's scaling. `axis` is its M or N.

    `by_row` says for that axis, and for K, whether a single scale counts as one for each row. Along
    a K of stride 1 it does not, since the tensor cores could then not take the values as they are.
    """
    if scale is None:
        return None
    if values.dtype == PACKED:
        block = (MX_BLOCK, 1) if packed_axis(values, scale) == axis else (1, MX_BLOCK)
        return Scaling(*block, DTYPE_NAMES[scale.dtype], DTYPE_NAMES[values.dtype])
    outer, depth = (
        1 if repeats and scale.shape[i] == 1 else block_along(values.shape[i], scale.shape[i])
        for i, repeats in zip((axis, -3 - axis), by_row, strict=True)
    )
    if outer is None or depth is None:  # a compiler guessed their sizes apart
        raise InputError(f"a scale is {list(scale.shape)}, and its values {list(values.shape)}")
    return Scaling(outer, depth, DTYPE_NAMES[scale.dtype])


@functools.lru_cache(maxsize=4096)
def interned_site(
    fields: tuple[Any, ...], epilogue: str, extents: tuple[Extent, ...], **named: Any
) -> Site:
    """Build a site, or return the same object as before, so that its key is worked out once."""
    if epilogue:
        graph = graph_of(epilogue)
        pairs = zip(graph.captures, extents, strict=True)
        captures = tuple(dataclasses.replace(capture, extent=extent) for capture, extent in pairs)
        named["epilogue"] = dataclasses.replace(graph, captures=captures)
    return Site(*fields, **named)


def captured_layout(
    epilogue: str, captures: Sequence[Tensor], m: int, n: int
) -> tuple[tuple[Extent, ...], bool]:
    """Each captured tensor's extent, and whether all are aligned."""
    extents, aligned = [], True
    for index, capture in enumerate(captures):
        graph, shape = graph_of(epilogue), capture.shape
        kind = graph.captures[index]
        rows, columns = graph.shape_of(kind, m, n)
        by_row = len(shape) > 1 and shape[-2] == rows and kind.grain[0] < WHOLE
        by_column = len(shape) > 0 and shape[-1] == columns
        by_column = by_column and (kind.grain[1] < WHOLE or kind.halves is not None)
        extents.append(_EXTENTS[by_row and not kind.per_group, by_column])
        if by_column and aligned and kind.grain[1] == 1:  # kernels assume nothing of the others
            *outer, inner = capture.stride()
            aligned = (inner == 1 or columns == 1) and capture.data_ptr() % 16 == 0
            for size, stride in zip(shape, outer, strict=False):
                aligned = aligned and (size == 1 or stride * capture.itemsize % 16 == 0)
    return tuple(extents), aligned


def _layout(name: str, operand: Tensor, tie: bool) -> tuple[bool, bool]:
    """Whether the last axis is the major one, and whether the operand is aligned."""
    shape, strides = operand.shape, operand.stride()
    height, width = shape[-2], shape[-1]
    if width > 1 and strides[-1] == 1:
        last = True
    elif height > 1 and strides[-2] == 1:
        last = False
    elif width == 1 or height == 1:
        last = tie if width == height else width == 1
    else:
        raise UnsupportedError(
            f"{name} has strides {list(strides)}, but a kernel needs one of the last two to be 1: "
            f"pass {name}.contiguous()"
        )
    inner, outer, stride = (width, height, strides[-2]) if last else (height, width, strides[-1])
    step = 16 // operand.itemsize
    # Rows or groups that overlap, as `expand` makes them, go to the kernels that assume nothing.
    aligned = stride >= inner and stride % step == 0 if outer > 1 else True
    if len(shape) == 3 and shape[0] > 1:
        aligned = aligned and strides[0] > 0 and strides[0] % step == 0
    return last, aligned and operand.data_ptr() % 16 == 0


def tidy_strides(operand: Tensor, last_is_major: bool) -> tuple[int, ...] | None:
    """Equivalent strides that pass ATen's checks, or `None` if the operand's own do."""
    shape = operand.shape
    if 1 not in shape:
        return None
    strides, step = list(operand.stride()), 16 // operand.itemsize
    inner, outer = (-1, -2) if last_is_major else (-2, -1)
    strides[inner] = 1
    if shape[outer] == 1:
        strides[outer] = -(-shape[inner] // step) * step
    if len(shape) == 3 and shape[0] == 1:
        strides[0] = shape[outer] * strides[outer]
    return None if tuple(strides) == operand.stride() else tuple(strides)
