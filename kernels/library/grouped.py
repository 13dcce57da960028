"""Grouped products made of torch's dense ones, for calls that ATen has no grouped kernel for.

The loop reads the offsets on the host, as ATen's own fallback does. A CUDA graph cannot hold that,
so under capture each group is cut into equal tiles, which are found on the device and multiplied in
batches. Offsets are clamped to the rows, and one that decreases gives an empty group.
"""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from gemmtune.core.problem import Form

BATCH_BYTES = 256 << 20  # of the copied weights, or the partial sums, in one batch of tiles


def multiply_in_loop(form: Form, a: Tensor, b: Tensor, offs: Tensor, out: Tensor) -> Tensor:
    """One GEMM for each group, into `out`. What lies past the last offset is left as it is."""
    ends = itertools.accumulate(offs.tolist(), max, initial=0)
    for group, (start, end) in enumerate(itertools.pairwise(ends)):
        if form == "ragged_k":
            torch.mm(a[:, start:end], b[start:end], out=out[group])
        elif end > start and form == "ragged_m":
            torch.mm(a[start:end], b[group], out=out[start:end])
        elif end > start:
            torch.mm(a[group], b[:, start:end], out=out[:, start:end])
    return out


def multiply_in_tiles(form: Form, a: Tensor, b: Tensor, offs: Tensor, out: Tensor) -> Tensor:
    """The same with no host sync, for up to twice the arithmetic. The tail is unspecified."""
    if form == "ragged_n":
        return multiply_in_tiles("ragged_m", b.mT, a.mT, offs, out.mT).mT
    with torch.autocast("cuda" if a.is_cuda else "cpu", enabled=False):
        return out.copy_(_split_k(a, b, offs) if form == "ragged_k" else _split_m(a, b, offs))


def _split_m(a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
    rows = a.shape[0]
    product = a.new_empty(rows + 1, b.shape[2])  # the tiles' padding lands in the last row
    for groups, indices, live in _tiles(offs, rows, b[0].nbytes):
        product[indices.where(live, rows)] = torch.bmm(a[indices], b[groups])
    return product[:rows]


def _split_k(a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
    sums = a.new_zeros(offs.shape[0], a.shape[0], b.shape[1], dtype=torch.float32)
    for groups, indices, live in _tiles(offs, b.shape[0], sums[0].nbytes):
        # Both are masked, since another group's infinity times 0 is NaN.
        left, right = (rows[indices].where(live[..., None], 0) for rows in (a.mT, b))
        if a.is_cuda and a.itemsize == 2:
            partials = torch.bmm(left.mT, right, torch.float32)
        else:
            partials = torch.bmm(left.mT.float(), right.float())
        sums.index_put_((groups,), partials, accumulate=True)  # it sorts, so the order is fixed
    return sums


def _tiles(offs: Tensor, rows: int, tile_bytes: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """In batches: each tile's group, its rows' indices, and which of those lie in the group.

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
