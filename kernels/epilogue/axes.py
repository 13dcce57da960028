"""Which part of the product each axis of a view runs along.

Lowering never sees the sizes of the product's leading axes, so that one result serves every row
count. It works on stand-ins that any group divides, and that a large prime tells apart.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import NamedTuple

from gemmtune.core.epilogue import WHOLE, Grain, Halves
from gemmtune.core.errors import InputError
from gemmtune.kernels.epilogue.decompositions import NoRuleError

_PRIMES = [(1 << power) - 1 for power in (61, 89, 107, 127, 521, 607, 1279, 2203)]
_DIVISIBLE = WHOLE * 3**4 * 5**3 * 7**2
MAX_DIMS = len(_PRIMES)
ROW, COLUMN = -2, -1

# A numerator, a denominator, and the leading axes whose sizes multiply them.
Size = tuple[int, int, tuple[int, ...]]


class MisfitError(InputError):
    """An epilogue's shapes do not fit the product's axes. Torch itself may still take them."""


class Factor(NamedTuple):
    """`size` steps of `step` elements along an `axis` of the product, counted from the last."""

    axis: int
    size: int
    step: int


Dim = tuple[Factor, ...]  # outermost first; a dimension of size 1 has none
Axes = tuple[Dim, ...]


def stand_in(axis: int) -> int:
    """The size that lowering takes a leading axis to have."""
    return _PRIMES[axis] * _DIVISIBLE


def product_axes(dims: int, n: int) -> Axes:
    """The axes of a product with `n` columns, or with a stand-in for them if `n` is 0."""
    sizes = [
        *(stand_in(axis % MAX_DIMS - MAX_DIMS) for axis in range(-dims, -1)),
        n or stand_in(-1),
    ]
    return tuple((Factor(i - dims, size, 1),) if size > 1 else () for i, size in enumerate(sizes))


def size_of(dim: Iterable[Factor]) -> int:
    return math.prod(factor.size for factor in dim)


def shape_of(axes: Axes) -> tuple[int, ...]:
    return tuple(size_of(dim) for dim in axes)


def described(shape: Iterable[int]) -> tuple[Size, ...]:
    """Express sizes that are made of stand-ins in terms of the product's real axes."""
    sizes = []
    for size in shape:
        axes = tuple(axis for axis in range(-MAX_DIMS, -1) if size % _PRIMES[axis] == 0)
        share = Fraction(size, math.prod(map(stand_in, axes)))
        sizes.append((share.numerator, share.denominator, axes))
    return tuple(sizes)


def factors_of(axes: Iterable[Dim], axis: int | None = None) -> list[Factor]:
    return [factor for dim in axes for factor in dim if axis in (None, factor.axis)]


def width_of(axes: Axes) -> int:
    """How many of the product's columns a value covers, or 0 if it is the same in all."""
    return next((factor.size * factor.step for factor in factors_of(axes, COLUMN)), 0)


def grain_of(axes: Iterable[Dim]) -> Grain:
    """How many of the product's rows and columns one element of a value stands for."""
    steps = {factor.axis: factor.step for factor in factors_of(axes)}
    return steps.get(ROW, WHOLE), steps.get(COLUMN, WHOLE)


def position(dim: object, count: int) -> int:
    if type(dim) is not int or not -count <= dim < count:
        raise NoRuleError("a dimension that is out of range")
    return dim % count


def completed(shape: Sequence[int], count: int, width: int = 0) -> tuple[int, ...]:
    """Resolve the -1 in a view's shape, for `count` elements."""
    if any(type(size) is not int or size < -1 or size == 0 for size in shape):
        raise NoRuleError
    known = math.prod(size for size in shape if size != -1)
    if shape.count(-1) == 1 and count % known == 0:
        return tuple(count // known if size == -1 else size for size in shape)
    if -1 not in shape and known == count:
        return tuple(shape)
    group = shape[-1] if len(shape) > 1 else -1
    if width and 1 < group < WHOLE and width % group:
        raise MisfitError(
            f"the epilogue makes groups of {group} columns, which do not divide {width}: "
            "choose a divisor, or pad the weights"
        )
    raise NoRuleError("sizes that do not divide its axes")


def viewed(axes: Sequence[Dim], shape: Sequence[int]) -> Axes:
    """The axes of a view with this shape."""
    left: list[Factor] = []
    for factor in factors_of(axes):
        if left and left[-1].axis == factor.axis:
            factor = factor._replace(size=left.pop().size * factor.size)
        left.append(factor)
    dims = []
    for size in completed(shape, size_of(left), size_of(factors_of(axes, COLUMN))):
        dim = []
        while size > 1:
            axis, length, step = left.pop(0)
            if length > size and length % size == 0:
                left.insert(0, Factor(axis, length // size, step))
                length, step = size, step * (length // size)
            if size % length:
                raise NoRuleError("groups that run from one row or matrix into the next")
            dim.append(Factor(axis, length, step))
            size //= length
        dims.append(tuple(dim))
    return tuple(dims)


def broadcast(operands: Sequence[Axes]) -> Axes:
    """The axes of a pointwise op's result. Its operands must run along the same parts."""
    count = max(map(len, operands))
    dims = []
    for aligned in zip(*(((),) * (count - len(axes)) + axes for axes in operands), strict=True):
        if len(set(aligned) - {()}) > 1:
            raise NoRuleError("operands whose axes run along different parts of the product")
        dims.append(max(aligned))
    _check_nested(factors_of(dims), "operands whose axes do not line up")
    return tuple(dims)


def _check_nested(factors: Sequence[Factor], fault: str) -> None:
    """Check that the product's axes come in order, each cut into ever finer steps."""
    for outer, inner in itertools.pairwise(factors):
        fits = outer.step == inner.size * inner.step
        if outer.axis > inner.axis or (outer.axis == inner.axis and not fits):
            raise NoRuleError(fault)


def reduced(axes: Axes, dims: Sequence[int], keep: bool) -> Axes:
    """The axes after a reduction of `dims`, which must cover blocks that a kernel can reduce."""
    result = tuple(() if i in dims else dim for i, dim in enumerate(axes) if keep or i not in dims)
    if any(factor.axis < ROW for i in dims for factor in axes[i]):
        raise NoRuleError("a batch among its dimensions")
    for axis in (ROW, COLUMN):
        kept = factors_of(result, axis)
        if kept != factors_of(axes, axis)[: len(kept)]:
            raise NoRuleError("groups whose elements are not neighbours")
    for size in grain_of(result):
        if size & (size - 1) or size > WHOLE:
            shown = f"of {size}" if size < WHOLE else "that grow with the rows"
            raise NoRuleError(f"groups {shown}, and only powers of two and whole axes are fused")
    return result


def halved(axes: Axes, dim: int) -> tuple[Axes, Halves]:
    """The axes that remain when one of the two indices along `dim` is taken, and their layout."""
    columns, rest = factors_of(axes, COLUMN), axes[:dim] + axes[dim + 1 :]
    if size_of(axes[dim]) == 2 and axes[dim] == tuple(columns[:1]):
        return rest, "concatenated"
    if axes[dim] == (Factor(COLUMN, 2, 1),):
        return _with_steps(rest, Fraction(1, 2)), "interleaved"
    raise NoRuleError("a part that is not half of the columns")


def doubled(axes: Axes, dim: int) -> tuple[Axes, Halves]:
    """The inverse of `halved`."""
    before, after = factors_of(axes[:dim], COLUMN), factors_of(axes[dim:])
    if not before and after and after[0].axis == COLUMN:
        return (*axes[:dim], (Factor(COLUMN, 2, width_of(axes)),), *axes[dim:]), "concatenated"
    if before and not after and before[-1].step == 1:
        wider = _with_steps(axes, Fraction(2))
        return (*wider[:dim], (Factor(COLUMN, 2, 1),), *wider[dim:]), "interleaved"
    raise NoRuleError("parts that are not two halves of the columns")


def _with_steps(axes: Axes, ratio: Fraction) -> Axes:
    return tuple(
        tuple(f._replace(step=int(f.step * ratio)) if f.axis == COLUMN else f for f in dim)
        for dim in axes
    )


class Reading(NamedTuple):
    """How a captured tensor of the shape `given` becomes a matrix at `grain`, or a stack of them.

    If it repeats within an axis, it is first viewed as `split` and expanded to `expanded`. `matrix`
    is empty if it already has that shape.
    """

    grain: Grain
    given: tuple[int, ...]
    split: tuple[int, ...]
    expanded: tuple[int, ...]
    matrix: tuple[int, ...]


def reading(axes: Axes, varies: Sequence[bool], dims: int) -> Reading:
    """Work out the `Reading` of a tensor that broadcasts to `axes`, and is not 1 where `varies`."""
    mine = axes[len(axes) - len(varies) :]
    own = [dim if flag else () for dim, flag in zip(mine, varies, strict=True)]
    steps = {factor.axis: factor.step for factor in factors_of(own)}
    needed = [f for f in factors_of(axes) if f.axis in steps and f.step >= steps[f.axis]]
    matrix = tuple(size_of(factors_of([tuple(needed)], axis)) for axis in range(-dims, 0))
    split = tuple(f.size if f in factors_of(own) else 1 for f in needed)
    expanded = tuple(factor.size for factor in needed)
    given = shape_of(tuple(own))
    if split == expanded:
        split = expanded = ()
        matrix = () if (1,) * (dims - len(given)) + given == matrix else matrix
    return Reading(grain_of(own), given, split, expanded, matrix)
