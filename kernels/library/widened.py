"""Scaled and paired operands as the plain ones that torch multiplies.

Weights are dequantised a part at a time, so that the copy never rivals the model for memory.
"""

import dataclasses
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from gemmtune.core.epilogue import WHOLE
from gemmtune.core.problem import Site
from gemmtune.core.scaling import MX_BLOCK
from gemmtune.kernels.contract import Operands
from gemmtune.kernels.epilogue.formats import as_bytes
from gemmtune.kernels.layout import DTYPES, output_layout
from gemmtune.kernels.scaling import dequantised, plain_a

SLICE_BYTES = 512 << 20  # of the temporaries that make one slice of `b`
_WORKING_BYTES = 12  # for each element: the values, their scales and the product, all in fp32


def plain_site(site: Site) -> Site:
    """The site whose operands are this one's, dequantised and joined."""
    # A scale can take a value far outside float16's range.
    dtype = "float32" if site.scaled and site.dtype == "float16" else site.product_dtype
    return dataclasses.replace(
        site,
        dtype=dtype,
        a_scaling=None,
        b_scaling=None,
        b_pair=None,
        padded=False,
        fast_accum=False,
    )


def wide_a(site: Site, operands: Operands, dtype: torch.dtype) -> Tensor:
    """`a` as a plain tensor of this dtype."""
    return _as_operand(plain_a(site, operands), dtype, site.a_major == "m")


def _as_operand(values: Tensor, dtype: torch.dtype, transposed: bool) -> Tensor:
    if values.dtype == dtype:
        return values
    return _empty_operand(values, values.shape, dtype, transposed).copy_(values)


def _empty_operand(
    like: Tensor, shape: Sequence[int], dtype: torch.dtype, transposed: bool
) -> Tensor:
    """A tensor with aligned strides, which has stride 1 along its last axis unless `transposed`."""
    *stack, rows, columns = shape
    outer, inner = (columns, rows) if transposed else (rows, columns)
    _, (pitch, _) = output_layout("ragged_m", 1, outer, inner, dtype.itemsize)
    empty = like.new_empty(*stack, outer, pitch, dtype=dtype)[..., :inner]
    return empty.mT if transposed else empty


class WideB:
    """`b` as a plain tensor of one dtype, of which only the parts that are asked for are made."""

    def __init__(self, site: Site, operands: Operands, dtype: torch.dtype) -> None:
        self._site, self._dtype = site, dtype
        self._halves = [(operands.b, operands.b_scale)]
        if operands.b_second is not None:
            self._halves.append((operands.b_second, operands.b_second_scale))
        *stack, k, n = operands.b.shape
        self._per_item = 2 if site.packed and site.b_major == "n" else 1  # of the columns
        k, n = k << (site.packed and site.b_major == "k"), n * self._per_item
        self._width = n  # of a half
        self.shape = torch.Size((*stack, k << (site.b_pair == "k"), n << (site.b_pair == "n")))
        self.nbytes = self.shape.numel() * _WORKING_BYTES

    def __getitem__(self, groups: int | Tensor) -> Tensor:
        """The matrices of these groups."""
        parts = []
        for values, scale in self._halves:
            if scale is not None:
                scale = _indexed(scale.expand(len(values), -1, -1), groups)
            parts.append(self._plain(_indexed(values, groups), scale, 0, self._width))
        return self._joined(parts, -1 if self._site.b_pair == "n" else -2)

    def slices(self) -> Iterator[tuple[slice, Tensor]]:
        """Ranges of columns that cover N, each with its columns of every group."""
        site, width = self._site, self._width
        as_it_is = site.b_pair != "k" and DTYPES[site.b_dtype] == self._dtype
        unit = MX_BLOCK if site.packed else 16
        step = max(SLICE_BYTES * self.shape[-1] // self.nbytes // unit, 1) * unit
        step = width if as_it_is or site.form == "ragged_n" else step
        sides = [[half] for half in self._halves] if site.b_pair == "n" else [self._halves]
        for side, halves in enumerate(sides):
            for start in range(0, width, step):
                end = min(start + step, width)
                parts = [self._plain(*half, start, end) for half in halves]
                yield slice(side * width + start, side * width + end), self._joined(parts, -2)

    def _plain(self, values: Tensor, scale: Tensor | None, start: int, end: int) -> Tensor:
        """These columns of one half, dequantised if it has a scale."""
        values = values[..., start // self._per_item : end // self._per_item]
        scaling = self._site.b_scaling
        if scaling is None or scale is None:
            return values
        if scaling.packed:
            scale = scale[..., start // scaling.outer : end // scaling.outer]
            return dequantised(values, scale, (scaling.depth, scaling.outer))
        if scaling.outer < WHOLE:
            blocks = torch.arange(start, end, device=scale.device) // scaling.outer
            scale = as_bytes(scale).index_select(-1, blocks).view(scale.dtype)
        return dequantised(values, scale, (scaling.depth, 1))

    def _joined(self, parts: list[Tensor], axis: int) -> Tensor:
        transposed = self._site.b_major == "k"
        if len(parts) == 1:
            return _as_operand(parts[0], self._dtype, transposed)
        shape = [*parts[0].shape]
        shape[axis] *= 2
        whole = _empty_operand(parts[0], shape, self._dtype, transposed)
        for half, part in zip(whole.chunk(2, axis), parts, strict=True):
            half.copy_(part)
        return whole


def _indexed(tensor: Tensor, groups: int | Tensor) -> Tensor:
    return as_bytes(tensor)[groups].view(tensor.dtype)
