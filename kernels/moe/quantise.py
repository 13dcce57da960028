"""Quantising the layer's tokens to e4m3, with an fp32 scale for each `block` columns of a token.

The tokens' last stride is 1. The values' rows are padded to 16 bytes, and the scales contiguous.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from gemmtune.core.dtypes import E4M3, ITEM_BYTES
from gemmtune.core.target import Device
from gemmtune.kernels.contract import Routing
from gemmtune.kernels.layout import output_layout
from gemmtune.kernels.moe.permute import Tokens
from gemmtune.kernels.moe.sort import SINGLE, Router, route_entries
from gemmtune.kernels.scaling import quantised
from gemmtune.kernels.tl.program import Program, load_program
from gemmtune.kernels.tl.signature import INT, Argument, Entry, strided
from gemmtune.kernels.tl.variant import Variant

ELEMENTS_A_WARP = 512


def quantise_entry(tokens: Tokens, block: int, device: Device) -> Entry:
    """The kernel that quantises tokens. `block` is a power of two, up to 512."""
    variant = Variant("dense", tokens.dtype, tokens.aligned, not device.is_gpu, (1, 1, 1), 0, 0)
    return _quantising(Entry("moe_quantise.quantise", (), variant), tokens, block, device)


def quantising_route_entries(
    id_dtype: torch.dtype, experts: int, tokens: Tokens, block: int, device: Device
) -> list[Entry]:
    """The sort's kernels, of which the two that come first quantise too."""
    single, sort, place = route_entries(id_dtype, experts, device)
    single = dataclasses.replace(single, function="moe_quantise.route_and_quantise")
    sort = dataclasses.replace(sort, function="moe_quantise.sort_and_quantise")
    return [*(_quantising(entry, tokens, block, device) for entry in (single, sort)), place]


def _quantising(entry: Entry, tokens: Tokens, block: int, device: Device) -> Entry:
    """The entry, with the switches and the last argument of a kernel that quantises."""
    variant = dataclasses.replace(
        entry.variant,
        block_n=block,
        units=entry.variant.warps * ELEMENTS_A_WARP // block * (1 if device.is_gpu else 16),
        soft_fp8=device.arch < 89,
    )
    step = 16 // ITEM_BYTES[tokens.dtype]
    width = Argument("i32", step if tokens.width % step == 0 else 1)
    matrices = strided(tokens.dtype, tokens.aligned)[:2], strided(E4M3, aligned=True)[:2]
    last = (*matrices, Argument("*fp32"), INT, width)
    return Entry(entry.function, (*entry.arguments, last), variant)


def _empty_values(x: Tensor) -> Tensor:
    layout = output_layout("ragged_m", 1, x.shape[0], x.shape[1], 1)
    return torch.empty_strided(*layout, dtype=torch.float8_e4m3fn, device=x.device)


def _prepared(program: Program, v: Variant, x: Tensor) -> tuple[Tensor, Tensor, int, list[Any]]:
    """Unfilled values and scales for the tokens, and the blocks and arguments that fill them."""
    (count, width), pointer, values = x.shape, program.pointer, _empty_values(x)
    across = -(-width // v.block_n)
    scale = torch.empty(count, across, dtype=torch.float32, device=x.device)
    arguments = [pointer(x), x.stride(0), pointer(values), values.stride(0), pointer(scale)]
    return values, scale, -(-count * across // v.units), [*arguments, count, width]


class Quantiser:
    """Quantises tokens, at least one, into values and scales."""

    def __init__(self, tokens: Tokens, block: int, device: Device) -> None:
        entry = quantise_entry(tokens, block, device)
        self._program, self._variant = load_program(entry, device), entry.variant

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        values, scale, blocks, arguments = _prepared(self._program, self._variant, x)
        self._program.launch(blocks, arguments)
        return values, scale


class QuantisingRouter:
    """A `Router` and a `Quantiser`, which share their first launch."""

    def __init__(
        self, id_dtype: torch.dtype, experts: int, tokens: Tokens, block: int, device: Device
    ) -> None:
        entries = quantising_route_entries(id_dtype, experts, tokens, block, device)
        self._router = Router(id_dtype, experts, device, entries)
        self._single, self._by_chunks = entries[0].variant, entries[1].variant

    def __call__(self, ids: Tensor, x: Tensor) -> tuple[Tensor, Routing, Tensor, Tensor]:
        variant = self._single if ids.numel() <= SINGLE else self._by_chunks
        values, scale, blocks, arguments = _prepared(self._router.single, variant, x)
        return *self._router(ids, blocks, arguments), values, scale


def quantise_in_torch(x: Tensor, block: int) -> tuple[Tensor, Tensor]:
    """What `Quantiser` gives, in torch's ops."""
    values, scale = quantised(x, (1, block))
    return _empty_values(x).copy_(values) if x.shape[1] % 16 else values, scale
