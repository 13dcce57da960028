"""Mapping global expert ids to one rank's, through a table that has -1 for the other ranks'."""

import torch
from torch import Tensor

from gemmtune.core.target import Device
from gemmtune.kernels.tl.program import load_program
from gemmtune.kernels.tl.signature import INT, Argument, Entry
from gemmtune.kernels.tl.variant import Variant

BLOCK = 128  # one id for each thread


def local_ids_entry(id_dtype: torch.dtype, map_dtype: torch.dtype, device: Device) -> Entry:
    ids, places = (Argument(f"*i{8 * dtype.itemsize}") for dtype in (id_dtype, map_dtype))
    variant = Variant("dense", "float32", True, not device.is_gpu, (1, 1, 1), BLOCK, 0)
    return Entry("moe_local_ids.local_ids", ((ids, places, places), (INT, INT)), variant)


class LocalIds:
    """Maps contiguous ids, at least one, through a contiguous table, in one launch."""

    def __init__(self, id_dtype: torch.dtype, map_dtype: torch.dtype, device: Device) -> None:
        self._program = load_program(local_ids_entry(id_dtype, map_dtype, device), device)

    def __call__(self, ids: Tensor, expert_map: Tensor) -> Tensor:
        pointer, count, out = self._program.pointer, ids.numel(), expert_map.new_empty(ids.shape)
        arguments = pointer(ids), pointer(expert_map), pointer(out), count, expert_map.numel()
        self._program.launch(-(-count // BLOCK), arguments)
        return out


def local_ids_in_torch(ids: Tensor, expert_map: Tensor) -> Tensor:
    """What `LocalIds` gives, in torch's ops."""
    known = ids.clamp(0, len(expert_map) - 1)
    return expert_map[known].where(known == ids, -1)
