"""Operands to tune and test on: realistic values, laid out as a site says."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from gemmtune.core.dtypes import FP4, LARGEST
from gemmtune.core.epilogue import Capture, Epilogue, Node, blocks_in
from gemmtune.core.problem import Load, Site
from gemmtune.kernels.contract import Operands, Routing
from gemmtune.kernels.epilogue.formats import packed_fp4
from gemmtune.kernels.layout import DTYPES

ALIGNMENT_BYTES = 16
FILL_ELEMENTS = 1 << 28  # of FP8 values, which are drawn in a wider dtype
FP4_DRAWS = 1 << 16
QUANTISED_STD = 64.0  # scaled values fill their range, and stay clear of its end
FP4_STD = 2.5  # a block's largest value is then 4 or 6, as MXFP4's scales make it


def make_operands(
    site: Site, load: Load, device: torch.device, seed: int = 0, *, share: Operands | None = None
) -> Operands:
    """Random operands whose product is of order 1, with NaN in the rows past the last offset.

    `share` is an earlier result for the same site. Its weights, which do not depend on the load,
    are used again.
    """
    generator = torch.Generator(device).manual_seed(seed)
    m, n, k = site.sizes(load.rows)
    a_groups = (site.groups,) if site.form in ("batched", "ragged_n") else ()
    b_groups = (site.groups,) if site.form in ("batched", "ragged_m") else ()
    small = 1 / math.sqrt(_depth(site, load))
    a_std, b_std = (small, 1.0) if site.row_axis == "n" else (1.0, small)

    tokens = -(-load.rows // (site.top_k or 1))
    a_m, _, a_k = site.sizes(tokens if site.routed == "a" else load.rows)
    b_k = tokens if site.routed == "b" else k

    if share is not None and site.row_axis == "n":
        a = share.a, share.a_scale
    else:
        a = _operand(site, "a", (*a_groups, a_m, a_k), a_std, generator)
    if share is not None and site.row_axis == "m":
        b, second = (share.b, share.b_scale), (share.b_second, share.b_second_scale)
    else:
        shape = *b_groups, b_k >> (site.b_pair == "k"), n >> (site.b_pair == "n")
        b = _operand(site, "b", shape, b_std, generator)
        second = _operand(site, "b", shape, b_std, generator) if site.b_pair else (None, None)

    graph = site.graph
    operands = Operands(
        a[0],
        b[0],
        torch.tensor(load.offsets, dtype=torch.int32, device=device) if site.ragged else None,
        tuple(_capture(site, capture, m, n, generator) for capture in graph.captures),
        _scalars(graph),
        _routing(site, load, generator) if site.top_k else None,
        a[1],
        b[1],
        *second,
    )
    _poison_tail(site, operands, load.live_rows)
    return operands


def _operand(
    site: Site, name: str, shape: Sequence[int], std: float, generator: torch.Generator
) -> tuple[Tensor, Tensor | None]:
    """The random values of `a` or `b`, and their scales if the site has any."""
    scaling, dtype, transposed = {
        "a": (site.a_scaling, site.a_dtype, site.a_major == "m"),
        "b": (site.b_scaling, site.b_dtype, site.b_major == "k"),
    }[name]
    items, spread = list(shape), QUANTISED_STD if scaling else std
    if dtype == FP4:
        items[-2 if transposed else -1] //= 2
        spread = FP4_STD
    values = _empty(site, items, dtype, generator.device, transposed=transposed)
    _fill_normal(values, spread, generator)
    if scaling is None:
        return values, None
    *groups, rows, columns = shape
    outer, depth = (rows, columns) if name == "a" else (columns, rows)
    blocks = *groups, blocks_in(outer, scaling.outer), blocks_in(depth, scaling.depth)
    # Neighbours differ up to fourfold, so a kernel that takes another block's scale is wrong.
    powers = torch.empty(blocks, device=generator.device).uniform_(-1, 1, generator=generator)
    scale = (powers.exp2() * (std / spread)).to(DTYPES[scaling.dtype])
    return values, scale if name == "a" else scale.mT


def _routing(site: Site, load: Load, generator: torch.Generator) -> Routing:
    """A random routing with the load's sizes. A group's tokens rise, as after a stable sort."""
    device, live = generator.device, load.live_rows
    slots = -(-load.rows // site.top_k) * site.top_k
    groups = torch.repeat_interleave(torch.tensor(load.sizes, device=device), output_size=live)
    chosen = torch.randperm(slots, generator=generator, device=device)[:live]
    chosen = (groups * slots + chosen).sort().values % slots
    places = torch.full((slots,), -1, dtype=torch.int32, device=device)
    places[chosen] = torch.arange(live, dtype=torch.int32, device=device)
    sources = torch.zeros(load.rows, dtype=torch.int32, device=device)
    sources[:live] = chosen // site.top_k
    return Routing(sources, places.view(-1, site.top_k), site.routed)


def _scalars(graph: Epilogue) -> tuple[float, ...]:
    """Values for the scalars. A clamp's bounds lie far apart, or it would hide the product."""
    values = [0.5 + 0.25 * (index % 5) for index in range(graph.scalars)]
    bound = max([LARGEST.get(output.dtype, 1.5) for output in graph.outputs])
    for node in graph.nodes:
        for arg in node.args if node.op in ("minimum", "maximum") else ():
            match graph.nodes[arg]:
                case Node("scalar", index=int(index)):
                    values[index] = bound if node.op == "minimum" else -bound
    return tuple(values)


def _depth(site: Site, load: Load) -> float:
    """How many terms a typical element of the product sums."""
    if site.k is not None:
        return site.k
    return max(load.live_rows, 1) / max(sum(size > 0 for size in load.sizes), 1)


def _empty(
    site: Site, shape: Sequence[int], dtype: str, device: torch.device, *, transposed: bool = False
) -> Tensor:
    """An uninitialised tensor whose start and row stride are aligned only if the site's are."""
    *batch, outer, inner = shape
    if transposed:
        outer, inner = inner, outer
    step = ALIGNMENT_BYTES // DTYPES[dtype].itemsize
    if site.aligned:
        start, pitch = 0, -(-inner // step) * step
    else:
        start, pitch = 1, inner + (inner % step == 0)
    count = math.prod(batch) * outer * pitch
    flat = torch.empty(start + count, dtype=DTYPES[dtype], device=device)
    matrix = flat[start:].view(*batch, outer, pitch)[..., :inner]
    return matrix.mT if transposed else matrix


def _storage_of(tensor: Tensor) -> Tensor:
    """A flat view of all of the tensor's memory, padding included."""
    flat = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return flat.set_(tensor.untyped_storage())


def _fill_normal(tensor: Tensor, std: float, generator: torch.Generator) -> None:
    # Padding gets values too, so that a kernel that reads it is wrong on every run.
    storage = _storage_of(tensor)
    if storage.itemsize > 1:
        storage.normal_(0.0, std, generator=generator)
    elif storage.dtype == DTYPES[FP4]:
        # Rounding takes many passes, so the items are drawn from a sample.
        sample = torch.empty(2 * FP4_DRAWS, device=storage.device)
        items = packed_fp4(sample.normal_(0.0, std, generator=generator)).view(torch.uint8)
        for part in storage.view(torch.uint8).split(FILL_ELEMENTS // 2):
            drawn = torch.empty_like(part, dtype=torch.int32)
            torch.index_select(items, 0, drawn.random_(FP4_DRAWS, generator=generator), out=part)
    else:
        largest = torch.finfo(storage.dtype).max  # beyond it, the conversion gives NaN
        for part in storage.split(FILL_ELEMENTS):
            wide = torch.empty_like(part, dtype=torch.bfloat16)
            part.copy_(wide.normal_(0.0, std, generator=generator).clamp_(-largest, largest))


def _capture(site: Site, capture: Capture, m: int, n: int, generator: torch.Generator) -> Tensor:
    """A random tensor for one of the epilogue's captures."""
    groups = (site.groups,) if site.form in ("batched", "ragged_k") else ()
    m, n = site.graph.shape_of(capture, m, n)
    shape = {"scalar": (1, 1), "row": (1, n), "column": (m, 1), "full": (*groups, m, n)}
    if capture.per_group:
        shape[capture.extent] = site.groups, 1, n if capture.by_column else 1
    # A column has one element in each row, so it is a row on its side.
    on_side = capture.extent == "column" and not capture.per_group
    tensor = _empty(
        site, shape[capture.extent], capture.dtype, generator.device, transposed=on_side
    )
    if capture.dtype == "bool":
        _storage_of(tensor).bernoulli_(0.5, generator=generator)
    elif capture.extent == "scalar" and tensor.itemsize > 1:
        # A scale near zero would hide the product.
        _storage_of(tensor).uniform_(0.5, 1.5, generator=generator)
    else:
        _fill_normal(tensor, 1.0, generator)
    return tensor


def _poison_tail(site: Site, operands: Operands, live: int) -> None:
    """Put NaN in the rows past the last offset, so that a kernel that reads them is wrong."""
    pairs = zip(operands.captures, site.graph.captures, strict=True)
    floats = [(tensor, kind) for tensor, kind in pairs if kind.dtype != "bool"]
    tails = []
    if site.form == "ragged_m":
        tails = [] if site.top_k else [operands.a[live:]]
        tails += [t[blocks_in(live, kind.grain[0]) :] for t, kind in floats if kind.by_row]
    elif site.form == "ragged_n":
        tails = [operands.b[:, live:]]
        tails += [t[:, blocks_in(live, kind.grain[1]) :] for t, kind in floats if kind.by_column]
    elif site.form == "ragged_k":
        by_name = {"a": operands.a[:, live:], "b": operands.b[live:]}
        tails = [tail for name, tail in by_name.items() if not (site.top_k and name == site.routed)]
    for tail in (*tails, *_scale_tails(site, operands, live)):
        tail.fill_(math.nan)


def _scale_tails(site: Site, operands: Operands, live: int) -> Iterator[Tensor]:
    """Yield the scales of the blocks that lie wholly past the last offset."""
    if not site.ragged or site.top_k:
        return
    for scaling, scale, axes in (
        (site.a_scaling, operands.a_scale, "mk"),
        (site.b_scaling, operands.b_scale, "kn"),
    ):
        if scaling and scale is not None and site.row_axis in axes:
            block = scaling.depth if site.row_axis == "k" else scaling.outer
            yield scale.movedim(axes.index(site.row_axis), 0)[blocks_in(live, block) :]
