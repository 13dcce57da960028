"""Scaled and paired operands in torch ops. These define what every kernel must compute."""

import torch
from torch import Tensor

from gemmtune.core.dtypes import E4M3, LARGEST
from gemmtune.core.epilogue import WHOLE, blocks_in
from gemmtune.core.problem import Site
from gemmtune.core.scaling import LEAST_AMAX
from gemmtune.kernels.contract import Operands
from gemmtune.kernels.epilogue.formats import unpacked_fp4
from gemmtune.torch_compat import surely


def quantised(x: Tensor, block: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """Contiguous e4m3 values, and the fp32 scales that bring each block's largest to 448.

    `block` is along the last two axes. The values are steps, so only the scales have a gradient.
    """
    *groups, rows, columns = x.shape
    down, across = blocks_in(rows, block[0]), blocks_in(columns, block[1])
    height = rows if block[0] == WHOLE else block[0]
    width = columns if block[1] == WHOLE else block[1]
    room = (0, across * width - columns, 0, down * height - rows)
    whole = x if all(surely(extra == 0) for extra in room) else torch.nn.functional.pad(x, room)
    blocks = whole.reshape(*groups, down, height, across, width)
    amax = blocks.abs().amax((-3, -1), keepdim=True).float()
    scale = amax.clamp(min=LEAST_AMAX) / LARGEST[E4M3]
    values = (blocks.detach() / scale.detach()).reshape(whole.shape)[..., :rows, :columns]
    return values.to(torch.float8_e4m3fn).contiguous(), scale.squeeze((-3, -1))


def spread(scale: Tensor, axis: int, size: int, block: int) -> Tensor:
    """The scales in fp32, repeated so that they broadcast along an axis of this size."""
    if not 1 < block < WHOLE:
        return scale.float()
    return scale.float().index_select(axis, torch.arange(size, device=scale.device) // block)


def dequantised(values: Tensor, scale: Tensor, block: tuple[int, int]) -> Tensor:
    """The values times their scales, in fp32. `block` is along the last two axes.

    FP4 values are packed along the axis whose block is longer.
    """
    if values.dtype == torch.float4_e2m1fn_x2:
        values = unpacked_fp4(values) if block[0] == 1 else unpacked_fp4(values.mT).mT
    by_row = spread(scale, -2, values.shape[-2], block[0])
    return values.float() * spread(by_row, -1, values.shape[-1], block[1])


def plain_a(site: Site, operands: Operands) -> Tensor:
    """`a`, which is dequantised to fp32 if it has a scale."""
    if site.a_scaling is None:
        return operands.a
    assert operands.a_scale is not None
    return dequantised(operands.a, operands.a_scale, (site.a_scaling.outer, site.a_scaling.depth))


def plain_b(site: Site, operands: Operands) -> Tensor:
    """`b` as one tensor, which is dequantised to fp32 if it has a scale."""

    def plain(values: Tensor | None, scale: Tensor | None) -> Tensor:
        assert values is not None
        if site.b_scaling is None:
            return values
        assert scale is not None
        return dequantised(values, scale, (site.b_scaling.depth, site.b_scaling.outer))

    first = plain(operands.b, operands.b_scale)
    if site.b_pair is None:
        return first
    second = plain(operands.b_second, operands.b_second_scale)
    return torch.cat([first, second], -1 if site.b_pair == "n" else -2)
