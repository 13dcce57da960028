"""Torch's views, slices, joins and reductions on a traced value.

As in `decompositions.py`, a rule has its op's parameter names.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from gemmtune.core.dtypes import E4M3, FP4, LARGEST
from gemmtune.core.epilogue import WHOLE, Node
from gemmtune.kernels.epilogue import axes as ax
from gemmtune.kernels.epilogue import canonicalize
from gemmtune.kernels.epilogue.builder import Value
from gemmtune.kernels.epilogue.decompositions import NoRuleError
from gemmtune.kernels.layout import DTYPE_NAMES

# In type promotion a float of a higher rank decides.
NUMBER_RANK, ZERO_DIM_RANK, TENSOR_RANK = range(3)

SLICE = "slice"  # then its start, stop and step
LEAST_NVFP4_SCALE = 2.0**-6
# Outside this range of variances, fp32 loses squares, so `std` rescales the deviations.
_LEAST_VARIANCE, _LARGEST_VARIANCE, _STD_RESCALE = 2.0**-106, 3e38, 2.0**70

# By type of device, the reductions that return float32 under autocast, unless given a dtype.
AUTOCAST_TO_FLOAT32 = {"cuda": ("sum", "prod"), "cpu": ("prod",)}


@dataclass(eq=False)
class Traced:
    """A tensor as lowering sees it. Variables that alias each other share one of these.

    Once it is packed, blocked or seen as bytes it can only be viewed and returned: `stored` is
    then its shape, and `axes` are those of the values in it.
    """

    value: Value
    dtype: torch.dtype
    rank: int = TENSOR_RANK
    aliased: bool = False  # torch would share its memory with another of these
    axes: ax.Axes = ()
    stored: tuple[int, ...] | None = None
    blocked: bool = False
    as_bytes: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return ax.shape_of(self.axes) if self.stored is None else self.stored

    def view(self, **changes: Any) -> "Traced":
        self.aliased = True
        return _ranked(dataclasses.replace(self, **changes))


def _ranked(tensor: Traced) -> Traced:
    tensor.rank = TENSOR_RANK if tensor.shape else ZERO_DIM_RANK
    return tensor


def floats_of(operand: Any) -> Value:
    if not isinstance(operand, Traced):
        raise NoRuleError
    return operand.value("float") if operand.dtype == torch.bool else operand.value


def rounded(value: Value, dtype: torch.dtype) -> Value:
    if dtype == torch.float32:
        return value
    return value.builder.add(Node("cast", (value.place,), dtype=DTYPE_NAMES[dtype]))


def _reshape(input: Traced, *sizes: Any, shape: Any = None, size: Any = None) -> Traced:
    wanted = shape or size or (sizes[0] if len(sizes) == 1 and type(sizes[0]) is tuple else sizes)
    if wanted == (torch.uint8,) and input.dtype.itemsize == 1:
        return input.view(stored=input.shape, as_bytes=True)
    if input.stored is not None:
        return input.view(stored=ax.completed(wanted, math.prod(input.stored)))
    return input.view(axes=ax.viewed(input.axes, wanted))


def _flatten(input: Traced, start_dim: int = 0, end_dim: int = -1) -> Traced:
    shape = input.shape or (1,)
    start, end = ax.position(start_dim, len(shape)), ax.position(end_dim, len(shape)) + 1
    if start >= end:
        raise NoRuleError
    return _reshape(input, (*shape[:start], math.prod(shape[start:end]), *shape[end:]))


def _unflatten(input: Traced, dim: int, sizes: tuple[int, ...]) -> Traced:
    shape, dim = input.shape, ax.position(dim, len(input.shape))
    parts = ax.completed(sizes, shape[dim], shape[dim] if shape[dim] < WHOLE else 0)
    return _reshape(input, (*shape[:dim], *parts, *shape[dim + 1 :]))


def _unsqueeze(input: Traced, dim: int) -> Traced:
    shape, dim = input.shape, ax.position(dim, len(input.shape) + 1)
    return _reshape(input, (*shape[:dim], 1, *shape[dim:]))


def _squeeze(input: Traced, dim: Any) -> Traced:
    shape, dims = input.shape, _dims(input, dim)
    if any(shape[i] >= WHOLE for i in dims):
        raise NoRuleError("a dimension that counts rows")
    return _reshape(input, tuple(s for i, s in enumerate(shape) if s != 1 or i not in dims))


def _dims(input: Traced, dim: Any) -> list[int]:
    count = len(input.shape)
    if dim is None or dim == ():
        return list(range(count))
    dims = [ax.position(d, count) for d in (dim if type(dim) is tuple else (dim,))]
    if len(set(dims)) < len(dims):
        raise NoRuleError
    return dims


def _select(input: Traced, dim: int, index: int) -> Traced:
    dim = ax.position(dim, len(input.axes))
    if input.shape[dim] == 1 and index in (0, -1):
        return _squeeze(input, dim)
    axes, halves = ax.halved(input.axes, dim)
    value = canonicalize.half(input.value, halves, ax.position(index, 2), ax.width_of(input.axes))
    return input.view(value=value, axes=axes)


def _sliced(input: Traced, dim: int, bounds: slice) -> Traced:
    """Slice along `dim`. Only all of it, or half of the columns, can be taken."""
    dim = ax.position(dim, len(input.axes))
    size = input.shape[dim]
    if bounds == slice(None):
        return input
    if size < WHOLE and (bounds.step or 1) > 0:
        taken, half = range(size)[bounds], size // 2
        if taken == range(size):
            return input
        for which in (0, 1) if size % 2 == 0 else ():
            if taken == range(which * half, which * half + half):
                return _select(_unflatten(input, dim, (2, half)), dim, which)
            if taken == range(which, size, 2):
                return _select(_unflatten(input, dim, (half, 2)), dim + 1, which)
    raise NoRuleError("a part that is not half of the columns")


def _getitem(input: Traced, key: Any) -> Traced:
    keys = list(key if type(key) is tuple and key[:1] != (SLICE,) else (key,))
    if ... in keys:
        skipped = len(input.axes) - sum(k is not None and k is not ... for k in keys)
        keys[keys.index(...) : keys.index(...) + 1] = [(SLICE, None, None, None)] * skipped
    dim = 0
    for k in keys:
        if k is None:
            input = _unsqueeze(input, dim)
        elif type(k) is tuple and k[:1] == (SLICE,):
            input = _sliced(input, dim, slice(*k[1:]))
        else:
            input = _select(input, dim, k)
            continue
        dim += 1
    return input


def _narrow(input: Traced, dim: int, start: int, length: int) -> Traced:
    if not 0 <= start <= input.shape[ax.position(dim, len(input.axes))] - length:
        raise NoRuleError
    return _sliced(input, dim, slice(start, start + length))


# These give two results, and the tape has a step for each, which `which` numbers.


def _chunk(input: Traced, which: int, chunks: int, dim: int = 0) -> Traced:
    size = input.shape[ax.position(dim, len(input.axes))]
    if chunks != 2 or size % 2:
        raise NoRuleError("parts that are not two halves of the columns")
    return _sliced(input, dim, slice(which * size // 2, (which + 1) * size // 2))


def _split(input: Traced, which: int, split_size_or_sections: Any, dim: int = 0) -> Traced:
    half = input.shape[ax.position(dim, len(input.axes))] // 2
    return _chunk(input, which, 2 * (split_size_or_sections in (half, (half, half))), dim)


def _unbind(input: Traced, which: int, dim: int = 0) -> Traced:
    if input.shape[ax.position(dim, len(input.axes))] != 2:
        raise NoRuleError("parts that are not two halves of the columns")
    return _select(input, dim, which)


def _glu(input: Traced, dim: int = -1) -> Traced:
    first, second = (_chunk(input, which, 2, dim) for which in (0, 1))
    return Traced(first.value * second.value("sigmoid"), input.dtype, axes=first.axes)


def _stack(tensors: Sequence[Traced], dim: int = 0) -> Traced:
    if len(tensors) != 2 or tensors[0].axes != tensors[1].axes:
        raise NoRuleError("parts that are not two halves of the columns")
    first, second = tensors
    if first.dtype != second.dtype:
        raise NoRuleError("parts of different dtypes")
    axes, halves = ax.doubled(first.axes, ax.position(dim, len(first.axes) + 1))
    return Traced(canonicalize.join(first.value, second.value, halves), first.dtype, axes=axes)


def _cat(tensors: Sequence[Traced], dim: int = 0) -> Traced:
    dim = ax.position(dim, len(tensors[0].axes))
    return _flatten(_stack(tensors, dim), dim, dim + 1)


def _reduce(
    op: str, input: Traced, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Traced:
    """Reduce along `dim`, with torch's rules for the dtype."""
    value = floats_of(input)
    if dtype not in (None, torch.bfloat16, torch.float16, torch.float32):
        raise NoRuleError(f"the target {dtype}")
    if not (dtype or input.dtype).is_floating_point or (dtype or input.dtype).itemsize < 2:
        raise NoRuleError(f"an operand of {input.dtype}")
    if dtype is not None and dtype != input.dtype:
        value = rounded(value, dtype)
    axes = ax.reduced(input.axes, _dims(input, dim), bool(keepdim))
    source, grain = ax.grain_of(input.axes), ax.grain_of(axes)
    if source != grain:
        value = canonicalize.reduce(value, op, source, grain, ax.width_of(input.axes))
    return _ranked(Traced(value, dtype or input.dtype, axes=axes))


def _count(input: Traced, result: Traced) -> Value | float:
    """How many elements went into each of a reduction's results."""
    ((numerator, denominator, rows),) = ax.described(
        [math.prod(input.shape) // math.prod(result.shape)]
    )
    share = numerator / denominator
    return input.value.builder.add(Node("rows")) * share if rows else share


def _mean(input: Traced, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Traced:
    total = _reduce("sum", input, dim, keepdim, dtype)
    count = _count(input, total)
    exact = isinstance(count, float) and math.frexp(count)[0] == 0.5
    total.value = total.value * (1 / count) if exact else total.value / count
    return total


def _variance(
    rescale: Callable[[Value], Value],
    input: Traced,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    correction: int | None = None,
) -> Traced:
    """The variance, with `rescale` applied to each deviation from the mean."""
    deviation = rescale(input.value - _mean(input, dim, True).value)
    squares = Traced(deviation * deviation, input.dtype, axes=input.axes)
    total = _reduce("sum", squares, dim, keepdim)
    lost = int(unbiased) if correction is None else correction
    freedom = input.value.builder.value(_count(input, total) - lost)
    total.value = total.value / freedom("maximum", 0)
    return total


_var = functools.partial(_variance, lambda deviation: deviation)


def _std(input: Traced, *args: Any, **kwargs: Any) -> Traced:
    """The standard deviation, even where the variance is out of range. Its gradient at 0 is 0."""

    def enlarged(deviation: Value) -> Value:
        # An overflow in the branch not taken would still make the gradient NaN.
        return (deviation("abs") < 2.0**-20).where(deviation, 0) * _STD_RESCALE

    result = _var(input, *args, **kwargs)
    smaller = _variance(lambda x: x * (1 / _STD_RESCALE), input, *args, **kwargs).value
    larger = _variance(enlarged, input, *args, **kwargs).value
    overflows, underflows = result.value > _LARGEST_VARIANCE, result.value < _LEAST_VARIANCE
    variance = overflows.where(smaller, underflows.where(larger, result.value))
    is_zero = variance("eq", 0)
    root = is_zero.where(0, is_zero.where(1, variance)("sqrt"))
    result.value = root * overflows.where(_STD_RESCALE, underflows.where(1 / _STD_RESCALE, 1))
    return result


def _mx_scale(amax: Traced, op: str, largest: float) -> Traced:
    value = amax.value.builder.add(Node(op, (floats_of(amax).place,), value=largest))
    return Traced(value, torch.float8_e8m0fnu, amax.rank, axes=amax.axes)


def nvfp4_scale(amax: Traced, global_scale: Traced) -> Traced:
    scale = floats_of(amax) / LARGEST[FP4] / floats_of(global_scale)
    scale = scale("maximum", LEAST_NVFP4_SCALE)("minimum", LARGEST[E4M3])("detach")
    return Traced(rounded(scale, torch.float8_e4m3fn), torch.float8_e4m3fn, amax.rank)


def _pack_fp4(x: Traced) -> Traced:
    columns = ax.factors_of(x.axes[-1:], ax.COLUMN)
    if not columns or columns[-1].step != 1 or columns[-1].size % 2:
        raise NoRuleError("a last dimension that is not pairs of columns")
    stored = (*x.shape[:-1], x.shape[-1] // 2)
    return Traced(floats_of(x), torch.float4_e2m1fn_x2, axes=x.axes, stored=stored)


def _to_blocked(scales: Traced) -> Traced:
    wanted = range(-len(scales.axes), 0)
    if any(f.axis != axis for dim, axis in zip(scales.axes, wanted, strict=True) for f in dim):
        raise NoRuleError("dimensions that are not the product's rows and columns")
    if scales.blocked or scales.dtype == torch.float4_e2m1fn_x2:
        raise NoRuleError("a packed tensor")
    return dataclasses.replace(scales, stored=(), blocked=True)


# These take packed tensors too.
RESHAPES: dict[str, Callable[..., Traced]] = {
    "view": _reshape,
    "reshape": _reshape,
    "view_as": lambda input, other: _reshape(input, other.shape),
    "reshape_as": lambda input, other: _reshape(input, other.shape),
    "flatten": _flatten,
    "unflatten": _unflatten,
    "unsqueeze": _unsqueeze,
    "squeeze": _squeeze,
}

RULES: dict[str, Callable[..., Traced]] = {
    **RESHAPES,
    "getitem": _getitem,
    "select": _select,
    "narrow": _narrow,
    "chunk": _chunk,
    "split": _split,
    "unbind": _unbind,
    "glu": _glu,
    "stack": _stack,
    "cat": _cat,
    "concat": _cat,
    "concatenate": _cat,
    "sum": functools.partial(_reduce, "sum"),
    "prod": functools.partial(_reduce, "prod"),
    "amax": functools.partial(_reduce, "max"),
    "amin": functools.partial(_reduce, "min"),
    "mean": _mean,
    "var": _var,
    "std": _std,
    "mx_scale": _mx_scale,
    "pack_fp4": _pack_fp4,
    "to_blocked": _to_blocked,
}
