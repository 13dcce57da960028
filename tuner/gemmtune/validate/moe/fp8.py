"""The routed experts on frozen FP8 or MXFP4 weights: their values, and the reference's view.

A checkpoint scales the gate and the up projection apart, so each half's blocks start afresh.
"""

import torch
from torch import Tensor

from gemmtune.core.epilogue import blocks_in
from gemmtune.core.scaling import Scaling
from gemmtune.kernels.epilogue.formats import packed_fp4
from gemmtune.kernels.layout import DTYPES
from gemmtune.kernels.moe.graphs import activation_block
from gemmtune.kernels.scaling import dequantised

LARGEST = 448.0
# Of a row's norm: one step of e4m3. The layer and the reference may round a near tie apart, and one
# element may hold most of a row.
TOLERANCE = 2.0**-3


def quantised_weight(
    weight: Tensor, parts: int, scaling: Scaling, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Turn a normal [E, N, K] weight of `parts` projections into quantised values and their scales.

    Neighbouring scales differ up to fourfold, so that a kernel which takes the wrong one is wrong.
    """
    experts, n, k = weight.shape
    unit = k**-0.5 / (2.5 if scaling.packed else 64)
    shape = experts, parts * blocks_in(n // parts, scaling.outer), blocks_in(k, scaling.depth)
    powers = torch.empty(shape, device=weight.device).uniform_(-1, 1, generator=generator)
    if scaling.packed:  # an expert at a time, since rounding takes several copies
        items = [packed_fp4(each).view(torch.uint8) for each in weight.div_(unit)]
        values = torch.stack(items).view(torch.float4_e2m1fn_x2)
    else:
        values = weight.div_(unit).clamp_(-LARGEST, LARGEST).to(torch.float8_e4m3fn)
    return values, (powers.exp2() * unit).to(DTYPES[scaling.dtype])


def dequantised_weight(values: Tensor, scale: Tensor, parts: int, scaling: Scaling) -> Tensor:
    """One expert's weight in fp32."""
    halves = zip(values.chunk(parts), scale.chunk(parts), strict=True)
    return torch.cat([dequantised(*half, (scaling.outer, scaling.depth)) for half in halves])


def rounded_input(rows: Tensor, scaling: Scaling) -> Tensor:
    """Rows as a GEMM on such weights sees them. The gradient passes straight through."""
    if scaling.packed:
        return rows
    blocks = []
    for block in rows.detach().split(activation_block(scaling.depth), 1):
        amax = block.abs().amax(1, keepdim=True).clamp(min=1e-30)
        blocks.append((block * (LARGEST / amax)).to(torch.float8_e4m3fn).float() * amax / LARGEST)
    return torch.cat(blocks, 1) + (rows - rows.detach())
