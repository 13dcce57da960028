"""The factors `a` and `b` of a product as the runtime passes them: tensors, `Scaled`s or a `Pair`.

All three have a shape, a dtype, a device and `mT`. A launch takes them apart into `Operands`.
Dynamo traces this file.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from gemmtune.kernels.contract import Operands
from gemmtune.kernels.layout import product_dtype
from gemmtune.runtime.scaled import Scaled, joined, parts, unchecked

Single = Tensor | Scaled


class Pair:
    """Weights whose halves along `axis`, -1 or -2, are two tensors with one layout."""

    def __init__(self, first: Single, second: Single, axis: int) -> None:
        self.first, self.second, self.axis = first, second, axis
        self.dtype, self.device = first.dtype, first.device

    @property
    def shape(self) -> Sequence[int]:
        sizes = list(self.first.shape)
        sizes[self.axis] *= 2
        return tuple(sizes)

    @property
    def mT(self) -> "Pair":
        return Pair(self.first.mT, self.second.mT, -3 - self.axis)


Factor = Single | Pair
COMPOUND = (Scaled, Pair)


def tensors_of(factor: Factor) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """The values and the scale of a factor or its first half, then those of its second half."""
    if isinstance(factor, Pair):
        return *parts(factor.first), *parts(factor.second)
    return *parts(factor), None, None


def factor_of(
    values: Tensor,
    scale: Tensor | None,
    second: Tensor | None,
    second_scale: Tensor | None,
    axis: int,
) -> Factor:
    """The inverse of `tensors_of`."""
    first = joined(values, scale)
    return first if second is None else Pair(first, joined(second, second_scale), axis)


def factors_of(operands: Operands) -> tuple[Single, Factor]:
    """A call's `a` and `b`. A pair is halved along N, unless only both halves match `a`'s K."""
    a, b, second = operands.a, operands.b, operands.b_second
    axis = -1 if second is None or a.shape[-1] == joined(b, operands.b_scale).shape[-2] else -2
    tensors = b, operands.b_scale, second, operands.b_second_scale
    return joined(a, operands.a_scale), factor_of(*tensors, axis)


def result_dtype(a: Single, b: Factor) -> torch.dtype:
    """The dtype of `a @ b`: that of a factor that is not FP8, or else bfloat16."""
    dtype = a.dtype
    return product_dtype(b.dtype) if dtype == torch.float8_e4m3fn else dtype


def as_stack(factor: Single, count: int) -> Single:
    """View a matrix, or a stack of one, as a stack of `count`."""
    if isinstance(factor, Scaled):
        return unchecked(factor.values.expand(count, -1, -1), factor.scale.expand(1, -1, -1))
    return factor.expand(count, -1, -1)


def as_tensor(factor: Factor, dtype: torch.dtype) -> Tensor:
    """A factor as one tensor, for torch's own ops. What is scaled is dequantised to `dtype`."""
    if isinstance(factor, Pair):
        halves = [as_tensor(factor.first, dtype), as_tensor(factor.second, dtype)]
        return torch.cat(halves, factor.axis)
    return factor.dequantise().to(dtype) if isinstance(factor, Scaled) else factor
