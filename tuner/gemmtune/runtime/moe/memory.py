"""The layouts in which the layer's kernels read and write matrices."""

from torch import Tensor

from gemmtune.kernels.layout import output_layout
from gemmtune.kernels.moe.permute import empty_rows
from gemmtune.runtime.moe.tensors import Tensors
from gemmtune.torch_compat import any_is_lazy, in_memory


def empty_matrix(like: Tensor, m: int, n: int) -> Tensor:
    shape, strides = output_layout("ragged_m", 1, m, n, like.itemsize)
    # Given strides, torch guards on whether the rows are 0.
    return like.new_empty(shape) if strides[0] == n else like.new_empty_strided(shape, strides)


def all_in_memory(t: Tensors) -> Tensors:
    return Tensors(*map(in_memory, t)) if any_is_lazy(t) else t


def has_rows(matrix: Tensor) -> bool:
    """Whether a matrix's rows are contiguous and aligned."""
    stride, unit = matrix.stride()
    width, step = matrix.shape[1], 16 // matrix.itemsize
    return unit == 1 and stride >= width and stride % step == 0 and matrix.data_ptr() % 16 == 0


def as_rows(matrix: Tensor) -> Tensor:
    """The matrix, or a copy of it with rows that a kernel can read."""
    return matrix if has_rows(matrix) else empty_rows(matrix, matrix.shape[0]).copy_(matrix)


def result_in(out: Tensor | None, x: Tensor) -> Tensor:
    """Where a kernel writes the layer's result: in `out` if it can."""
    if out is None or not has_rows(out) or any_is_lazy((out,)):
        return x.new_empty(x.shape)
    return out


def per_group(bias: Tensor | None) -> list[Tensor]:
    """The tensors that an epilogue captures for an [E, N] bias."""
    return [] if bias is None else [bias.contiguous()[:, None]]
