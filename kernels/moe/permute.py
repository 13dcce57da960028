"""Copying tokens to their rows, and adding the rows up again.

A matrix has a last stride of 1. `places` and the weights of the choices are contiguous [T, k].
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gemmtune.core.dtypes import ITEM_BYTES, InputDtype
from gemmtune.core.problem import Site
from gemmtune.core.scaling import Scaling
from gemmtune.core.target import Device
from gemmtune.kernels.contract import Allocate, Launch, Operands, Routing
from gemmtune.kernels.epilogue.formats import as_bytes
from gemmtune.kernels.layout import output_layout
from gemmtune.kernels.tl.program import load_program
from gemmtune.kernels.tl.signature import INT, Argument, Entry, strided
from gemmtune.kernels.tl.variant import Variant

WARPS = 4
COMBINE_REGISTERS = 80  # room for the loads of eight choices at once
BLOCK_BYTES = 2048  # 16 for each thread
CHOICES_A_BLOCK = 256


@dataclass(frozen=True)
class Tokens:
    """The layout of a matrix of tokens. `aligned` means what it does for a site."""

    dtype: InputDtype
    width: int
    top_k: int
    aligned: bool = True


def _entry(name: str, tokens: Tokens, device: Device, *optional: tuple[Any, ...]) -> Entry:
    """The kernel of a gather or combine, with these optional arguments."""
    step = 16 // ITEM_BYTES[tokens.dtype]
    step = step if tokens.aligned and tokens.width % step == 0 else 1
    block = BLOCK_BYTES // ITEM_BYTES[tokens.dtype]
    columns = min(block, 1 << (tokens.width - 1).bit_length())
    variant = Variant(
        "dense",
        tokens.dtype,
        step > 1,
        not device.is_gpu,
        (1, 1, 1),
        block_m=block // columns * (1 if device.is_gpu else 16),
        block_n=columns,
        block_k=1 << (tokens.top_k - 1).bit_length(),
        warps=WARPS,
        top_k=tokens.top_k,
        registers=COMBINE_REGISTERS if name == "combine" else None,
    )
    matrix = strided(tokens.dtype, aligned=step > 1)[:2]
    arguments = (matrix, matrix, Argument("*i32"), *optional, (INT, Argument("i32", step)))
    return Entry(f"moe_permute.{name}", arguments, variant)


def _pointer(dtype: str) -> Argument:
    return strided(dtype, aligned=False)[0]


def gather_entry(tokens: Tokens, device: Device, scaling: Scaling | None = None) -> Entry:
    """The kernel that copies tokens to their rows, with their scales if any."""
    if scaling is None:
        return _entry("gather", tokens, device, ())
    scale = strided(scaling.dtype, aligned=False)
    entry = _entry("gather", tokens, device, (scale, scale[:2]))
    variant = dataclasses.replace(entry.variant, a_depth=scaling.depth)
    return dataclasses.replace(entry, variant=variant)


def invert_entry(tokens: Tokens, device: Device, weights: InputDtype) -> Entry:
    """The kernel that finds each row's token and weight, from the places."""
    switches: Any = {"block_m": CHOICES_A_BLOCK, "block_n": 0, "top_k": tokens.top_k}
    variant = Variant("dense", "float32", True, not device.is_gpu, (1, 1, 1), **switches)
    table = Argument("*i32")
    arguments = (table, _pointer(weights), (table, _pointer("float32")), INT)
    return Entry("moe_permute.invert", arguments, variant)


def combine_entry(
    tokens: Tokens, device: Device, weights: InputDtype | None, sums: InputDtype | None
) -> Entry:
    """The kernel that adds up each token's rows. See `tl/device/moe_permute.py` for the options."""
    summing = (strided("float32", aligned=False)[:2], INT, _pointer(sums)) if sums else ()
    return _entry("combine", tokens, device, (_pointer(weights),) if weights else (), summing)


class Move:
    """The launcher of a gather or a combine.

    A gather's `scales` are the tokens' and the rows'. A combine may take `weights`, and `sums`,
    which are the parts of each row's sum and the [T, k] tensor for the choices' sums.
    """

    def __init__(self, entry: Entry, device: Device) -> None:
        self._program = load_program(entry, device)
        self._height, self._width = entry.variant.block_m, entry.variant.block_n

    def __call__(
        self,
        source: Tensor,
        out: Tensor,
        places: Tensor,
        weights: Tensor | None = None,
        sums: tuple[Tensor, Tensor] | None = None,
        scales: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        pointer, count, width = self._program.pointer, places.shape[0], source.shape[1]
        arguments: list[Any] = [pointer(source), source.stride(0), pointer(out), out.stride(0)]
        arguments += (pointer(places),) if weights is None else (pointer(places), pointer(weights))
        if sums is not None:
            parts, by_choice = sums
            arguments += (pointer(parts), parts.stride(0), parts.shape[1], pointer(by_choice))
        if scales is not None:
            given, copies = scales
            arguments += (pointer(given), *given.stride(), pointer(copies), copies.stride(0))
        arguments += (count, width)
        self._program.launch(-(-count // self._height) * -(-width // self._width), arguments)


class Invert:
    """The launcher that writes each row's token to `sources`, and its weight to `by_row`."""

    def __init__(self, entry: Entry, device: Device) -> None:
        self._program = load_program(entry, device)

    def __call__(self, places: Tensor, weights: Tensor, sources: Tensor, by_row: Tensor) -> None:
        tables, count = map(self._program.pointer, (places, weights, sources, by_row)), len(sources)
        self._program.launch(-(-count // CHOICES_A_BLOCK), [*tables, count])


def _choices_by_row(places: Tensor, rows: int) -> Tensor:
    """Each row's index among the choices, with no host sync. A row that none names gets 0."""
    flat = places.flatten().long()
    numbers = torch.arange(flat.shape[0], device=flat.device)
    return flat.new_zeros(rows + 1).scatter_(0, flat.where(flat >= 0, rows), numbers)[:rows]


def invert_in_torch(places: Tensor, weights: Tensor, sources: Tensor, by_row: Tensor) -> None:
    """`Invert` in torch's ops."""
    choices = _choices_by_row(places, sources.shape[0])
    sources.copy_(choices // places.shape[1])
    by_row[:, 0] = weights.flatten()[choices]


def gather_in_torch(
    source: Tensor, out: Tensor, places: Tensor, scales: tuple[Tensor, Tensor] | None = None
) -> None:
    """The gather in torch's ops."""
    tokens = _choices_by_row(places, out.shape[0]) // places.shape[1]
    for given, copies in [(source, out), scales] if scales else [(source, out)]:
        as_bytes(copies).copy_(as_bytes(given)[tokens])


def combine_in_torch(
    source: Tensor,
    out: Tensor,
    places: Tensor,
    weights: Tensor | None = None,
    sums: tuple[Tensor, Tensor] | None = None,
) -> None:
    """The combine in torch's ops."""
    total = torch.zeros_like(out, dtype=torch.float32)
    for choice, rows in enumerate(places.unbind(1)):
        term = source[rows].float()
        if weights is not None:
            term *= weights[:, choice, None]
        total += term.where(rows[:, None] >= 0, 0)
    out.copy_(total)
    if sums is not None:
        sums[1].copy_(sums_of_choices(sums[0], places))


def sums_of_choices(parts: Tensor, places: Tensor) -> Tensor:
    """The sum of each choice's row of `parts`, as [T, k]. A choice with no row gets 0."""
    return parts.sum(1)[places].where(places >= 0, 0)


def empty_rows(tokens: Tensor, rows: int, allocate: Allocate = torch.empty_strided) -> Tensor:
    """An unfilled matrix to gather these tokens into."""
    layout = output_layout("ragged_m", 1, rows, tokens.shape[1], tokens.itemsize)
    return allocate(*layout, dtype=tokens.dtype, device=tokens.device)


def entries_before_gemm(site: Site, device: Device) -> list[Entry]:
    """The kernel that `after_gather` runs, at a site with a `top_k`."""
    if not site.top_k:
        return []
    tokens = Tokens(site.a_dtype, site.token_width, site.top_k, site.aligned)
    return [gather_entry(tokens, device, scaling=_scaling_by_token(site))]


def _scaling_by_token(site: Site) -> Scaling | None:
    # Any other scale is one for all the tokens, and so for all the rows.
    return site.a_scaling if site.a_scaling and site.a_scaling.outer == 1 else None


def after_gather(inner: Launch, site: Site, device: Device, in_torch: bool = False) -> Launch:
    """Wrap a launch that takes rows, so that at a site with a `top_k` it takes tokens."""
    if not site.top_k:
        return inner
    scaling, (entry,) = _scaling_by_token(site), entries_before_gemm(site, device)
    gather = gather_in_torch if in_torch else Move(entry, device)

    def copies(
        tokens: Tensor, scale: Tensor | None, routing: Routing | None, allocate: Allocate
    ) -> list[Tensor]:
        """The tokens' rows and then, if each token has scales, the rows' scales."""
        assert routing is not None
        found = [] if routing.shared is None else routing.shared
        if not found:
            count = routing.sources.shape[0]
            rows, scales = empty_rows(tokens, count, allocate), None
            if scaling and scale is not None:
                scales = scale, empty_rows(scale, count, allocate)
            gather(tokens, rows, routing.places, scales=scales)
            found += [rows, scales[1]] if scales else [rows]
        return found

    def along_m(operands: Operands, allocate: Allocate) -> list[Tensor]:
        rows, *scales = copies(operands.a, operands.a_scale, operands.routing, allocate)
        scale = scales[0] if scales else operands.a_scale
        return inner(operands._replace(a=rows, a_scale=scale, routing=None), allocate)

    def along_k_of_a(operands: Operands, allocate: Allocate) -> list[Tensor]:
        (rows,) = copies(operands.a.mT, None, operands.routing, allocate)
        return inner(operands._replace(a=rows.mT, routing=None), allocate)

    def along_k_of_b(operands: Operands, allocate: Allocate) -> list[Tensor]:
        (rows,) = copies(operands.b, None, operands.routing, allocate)
        return inner(operands._replace(b=rows, routing=None), allocate)

    if site.form == "ragged_m":
        return along_m
    return along_k_of_a if site.routed == "a" else along_k_of_b
