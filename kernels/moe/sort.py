"""Sorting assignments by expert, with no host sync. `tl/device/moe_sort.py` has the tables."""

import functools
from typing import Any

import torch
from torch import Tensor

from gemmtune.core.target import Device
from gemmtune.kernels.contract import Routing
from gemmtune.kernels.tl.program import load_program
from gemmtune.kernels.tl.signature import INT, Argument, Entry
from gemmtune.kernels.tl.variant import Variant

MAX_EXPERTS = 4096

# The assignments and warps of the kernels that need one launch. Their work grows with the experts.
SINGLE = ((512, 4), (1024, 4), (4096, 8))
MOST_COMPARISONS = 1 << 21
CHUNK, CHUNK_WARPS = 1024, 8
COUNTS_AT_ONCE = 1 << 14

_SIZES = (INT,) * 3
_TABLES = (Argument("*i32", 16),) * 3
_SCRATCH = (Argument("*i32", 16), Argument("*i16", 16))


def _bins(experts: int) -> int:
    return max(128, 1 << (experts - 1).bit_length())


def route_entries(id_dtype: torch.dtype, experts: int, device: Device) -> list[Entry]:
    """The sort's kernels: one for each size in `SINGLE`, then the two that work by chunks."""
    ids, bins = Argument(f"*i{8 * id_dtype.itemsize}"), _bins(experts)

    def entry(name: str, first: object, last: object, **switches: Any) -> Entry:
        variant = Variant("dense", "float32", True, not device.is_gpu, (1, 1, 1), **switches)
        return Entry(f"moe_sort.{name}", (first, _SIZES, last), variant)

    by_chunks = functools.partial(entry, block_m=CHUNK, warps=CHUNK_WARPS, block_groups=bins)
    return [
        *(entry("by_expert", ids, _TABLES, block_m=most, block_n=0, warps=w) for most, w in SINGLE),
        by_chunks("sort_chunks", ids, _SCRATCH, block_n=0),
        by_chunks("place_chunks", _SCRATCH, _TABLES, block_n=COUNTS_AT_ONCE // bins),
    ]


class Router:
    """Sorts contiguous expert ids [T, k], at least one, into group offsets and a `Routing`."""

    def __init__(self, id_dtype: torch.dtype, experts: int, device: Device) -> None:
        entries = route_entries(id_dtype, experts, device)
        *single, self._sort, self._place = (load_program(entry, device) for entry in entries)
        limit = MOST_COMPARISONS // experts
        pairs = zip(SINGLE, single, strict=True)
        self._single = [(most, program) for (most, _), program in pairs if most <= limit]
        self._experts, self._bins, self._sms = experts, _bins(experts), device.sms

    def __call__(self, ids: Tensor) -> tuple[Tensor, Routing]:
        count, device, pointer = ids.numel(), ids.device, self._sort.pointer
        offs = torch.empty(self._experts, dtype=torch.int32, device=device)
        sources = torch.empty(count, dtype=torch.int32, device=device)
        places = torch.empty(ids.shape, dtype=torch.int32, device=device)
        sizes = (count, ids.shape[1], self._experts)
        tables = (pointer(offs), pointer(sources), pointer(places))
        for most, program in self._single:
            if count <= most:
                program.launch(self._experts, (pointer(ids), *sizes, *tables))
                return offs, Routing(sources, places)
        chunks = -(-count // CHUNK)
        keys = torch.empty(chunks * CHUNK, dtype=torch.int32, device=device)
        counts = torch.empty(chunks * self._bins, dtype=torch.int16, device=device)
        scratch = (pointer(keys), pointer(counts))
        self._sort.launch(chunks, (pointer(ids), *sizes, *scratch))
        self._place.launch(min(chunks, 2 * self._sms), (*scratch, *sizes, *tables))
        return offs, Routing(sources, places)


def route_in_torch(ids: Tensor, experts: int) -> tuple[Tensor, Routing]:
    """What `Router` gives, in torch's ops. Here rows past the last offset have sources too."""
    flat = ids.flatten()
    routed = (flat >= 0) & (flat < experts)
    by_expert, order = flat.where(routed, experts).sort(stable=True)
    bounds = torch.arange(experts, dtype=ids.dtype, device=ids.device)
    offs = torch.searchsorted(by_expert, bounds, right=True, out_int32=True)
    rows = torch.arange(flat.shape[0], dtype=torch.int32, device=ids.device)
    places = torch.empty_like(rows).scatter(0, order, rows).where(routed, -1)
    return offs, Routing((order // max(ids.shape[1], 1)).int(), places.view(ids.shape))
