"""Grouped products made of torch's dense ones, for calls that ATen has no grouped kernel for.

The loop reads the offsets on the host, as ATen's own fallback does. A CUDA graph cannot hold that,
so under capture each group is cut into equal tiles, which are found on the device and multiplied in
batches. Offsets are clamped to the rows, and one that decreases gives an empty group. Where they
split M, `b` may be a `WideB`, so that only the groups with rows are dequantised.
"""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from gemmtune.core.problem import Form
from gemmtune.kernels.library.widened import WideB

MAX_GROUPS = 1023  # of ATen's grouped kernels
BATCH_BYTES = 256 << 20  # of the copied weights, or the partial sums, in one batch of tiles


def multiply_into(a: Tensor, b: Tensor, out: Tensor) -> Tensor:
    """Write `a @ b` into `out`, for matrices or stacks. An fp32 `out` gets the sums unrounded."""
    multiply = torch.bmm if a.dim() == 3 else torch.mm
    if out.dtype == a.dtype:
        return multiply(a, b, out=out)
    if a.is_cuda:
        return multiply(a, b, out_dtype=out.dtype, out=out)
    return multiply(a.float(), b.float(), out=out)  # torch takes `out_dtype` only on a GPU


def multiply_in_loop(form: Form, a: Tensor, b: Tensor | WideB, offs: Tensor, out: Tensor) -> Tensor:
    """Write a grouped product into `out`, one GEMM for each group. The tail is left as it is."""
    ends = itertools.accumulate(offs.tolist(), max, initial=0)
    for group, (start, end) in enumerate(itertools.pairwise(ends)):
        if end == start:
            if form == "ragged_k":
                out[group].zero_()
        elif form == "ragged_m" or isinstance(b, WideB):
            multiply_into(a[start:end], b[group], out[start:end])
        elif form == "ragged_k":
            multiply_into(a[:, start:end], b[start:end], out[group])
        else:
            multiply_into(a[group], b[:, start:end], out[:, start:end])
    return out


def multiply_in_tiles(
    form: Form, a: Tensor, b: Tensor | WideB, offs: Tensor, out: Tensor
) -> Tensor:
    """`multiply_in_loop` with no host sync, for up to twice the work. The tail is unspecified."""
    if form == "ragged_m" or isinstance(b, WideB):
        return out.copy_(_split_m(a, b, offs, out.dtype))
    if form == "ragged_n":
        return multiply_in_tiles("ragged_m", b.mT, a.mT, offs, out.mT).mT
    return out.copy_(_split_k(a, b, offs))


def _split_m(a: Tensor, b: Tensor | WideB, offs: Tensor, dtype: torch.dtype) -> Tensor:
    """The product whose offsets split M, from batches of tiles."""
    rows, columns = a.shape[0], b.shape[2]
    product = a.new_empty(rows + 1, columns, dtype=dtype)  # padding lands in the last row
    for groups, indices, live in _tiles(offs, rows, b.nbytes // b.shape[0]):
        tiles = multiply_into(a[indices], b[groups], product.new_empty(*indices.shape, columns))
        product[indices.where(live, rows)] = tiles
    return product[:rows]


def _split_k(a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
    """The fp32 product whose offsets split K, from batches of tiles."""
    sums = a.new_zeros(offs.shape[0], a.shape[0], b.shape[1], dtype=torch.float32)
    for groups, indices, live in _tiles(offs, b.shape[0], sums[0].nbytes):
        # Both are masked, since another group's infinity times 0 is NaN.
        left, right = (rows[indices].where(live[..., None], 0) for rows in (a.mT, b))
        partials = multiply_into(left.mT, right, sums.new_empty(len(groups), *sums.shape[1:]))
        sums.index_put_((groups,), partials, accumulate=True)  # it sorts, so the order is fixed
    return sums


def _tiles(offs: Tensor, rows: int, tile_bytes: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Batches of tiles: each tile's group, its rows' indices, and which of those lie in the group.

    A tile is as tall as the mean group, so twice as many tiles as groups cover any offsets.
    """
    groups = offs.shape[0]
    height = -(-rows // groups)
    ends = offs.long().clamp(0, rows).cummax(0).values
    starts = torch.cat([ends.new_zeros(1), ends[:-1]])
    counts = (ends - starts + height - 1) // height
    through = counts.cumsum(0)
    tiles = torch.arange(min(rows, rows // height + groups), device=offs.device)
    owners = torch.searchsorted(through, tiles, right=True).clamp(max=groups - 1)
    firsts = starts[owners] + (tiles - (through - counts)[owners]) * height
    indices = firsts[:, None] + torch.arange(height, device=offs.device)
    tables = owners, indices.clamp(max=rows - 1), indices < ends[owners, None]
    batch = max(BATCH_BYTES // tile_bytes, 1)
    return zip(*(table.split(batch) for table in tables), strict=True)
