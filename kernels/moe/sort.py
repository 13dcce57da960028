"""Sorting assignments by expert, with no host sync. `tl/device/moe_sort.py` has the tables."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gemmtune.core.target import Device
from gemmtune.kernels.contract import Routing
from gemmtune.kernels.tl.program import load_program
from gemmtune.kernels.tl.signature import INT, Argument, Entry
from gemmtune.kernels.tl.variant import Variant

MAX_EXPERTS = 4096

SINGLE = 4096  # the most assignments for one launch, whose work grows with their square
ENTRIES_A_BLOCK = 8  # of that launch
CHUNK, CHUNK_WARPS = 1024, 8
COUNTS_AT_ONCE = 1 << 14

_SIZES = (INT,) * 3
_TABLES = (Argument("*i32", 16),) * 3
_SCRATCH = (Argument("*i32", 16), Argument("*i16", 16))


def _bins(experts: int) -> int:
    return max(128, 1 << (experts - 1).bit_length())


def route_entries(id_dtype: torch.dtype, experts: int, device: Device) -> list[Entry]:
    """The sort's kernels: the single launch, then the two that work by chunks."""
    ids, bins = Argument(f"*i{8 * id_dtype.itemsize}"), _bins(experts)

    def entry(name: str, first: object, last: object, **switches: Any) -> Entry:
        switches["block_groups"] = bins
        variant = Variant("dense", "float32", True, not device.is_gpu, (1, 1, 1), **switches)
        return Entry(f"moe_sort.{name}", (first, _SIZES, last), variant)

    by_chunks = functools.partial(entry, block_m=CHUNK, warps=CHUNK_WARPS)
    entries = ENTRIES_A_BLOCK if device.is_gpu else 512  # the interpreter's time goes by blocks
    return [
        entry("by_rank", ids, _TABLES, block_m=SINGLE, block_n=0, block_k=entries),
        by_chunks("sort_chunks", ids, _SCRATCH, block_n=0),
        by_chunks("place_chunks", _SCRATCH, _TABLES, block_n=COUNTS_AT_ONCE // bins),
    ]


class Router:
    """Sorts contiguous expert ids [T, k], at least one, into group offsets and a `Routing`.

    `entries` replace `route_entries`, for a caller that has more for the first launch to do.
    """

    def __init__(
        self, id_dtype: torch.dtype, experts: int, device: Device, entries: Sequence[Entry] = ()
    ) -> None:
        entries = entries or route_entries(id_dtype, experts, device)
        self.single, self._sort, self._place = (load_program(each, device) for each in entries)
        self._experts, self._bins, self._sms = experts, _bins(experts), device.sms
        self._entries_a_block = entries[0].variant.block_k

    def __call__(
        self, ids: Tensor, more_blocks: int = 0, more: Sequence[Any] = ()
    ) -> tuple[Tensor, Routing]:
        """Sort the ids. The first launch gets `more_blocks` after its own, and `more` arguments."""
        count, device, pointer = ids.numel(), ids.device, self._sort.pointer
        offs = torch.empty(self._experts, dtype=torch.int32, device=device)
        sources = torch.empty(count, dtype=torch.int32, device=device)
        places = torch.empty(ids.shape, dtype=torch.int32, device=device)
        sizes = count, ids.shape[1], self._experts
        tables = pointer(offs), pointer(sources), pointer(places)
        if count <= SINGLE:
            blocks = -(-(count + self._experts) // self._entries_a_block)
            self.single.launch(blocks + more_blocks, (pointer(ids), *sizes, *tables, *more))
            return offs, Routing(sources, places)
        chunks = -(-count // CHUNK)
        keys = torch.empty(chunks * CHUNK, dtype=torch.int32, device=device)
        counts = torch.empty(chunks * self._bins, dtype=torch.int16, device=device)
        scratch = pointer(keys), pointer(counts)
        self._sort.launch(chunks + more_blocks, (pointer(ids), *sizes, *scratch, *more))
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
