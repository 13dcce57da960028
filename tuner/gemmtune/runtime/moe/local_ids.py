"""Turning the global expert ids of an expert-parallel layer into this rank's."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from gemmtune.core.errors import InputError
from gemmtune.kernels.cuda import on_gpu
from gemmtune.kernels.moe.local_ids import LocalIds, local_ids_in_torch
from gemmtune.runtime.devices import device_spec, loading_on, runs_triton
from gemmtune.torch_compat import current_device

_INTEGERS = (torch.int32, torch.int64)


def local_ids(ids: Tensor, expert_map: Tensor) -> Tensor:
    """`expert_map[ids]`, with -1 for an id that lies outside the map."""
    if ids.dtype not in _INTEGERS or expert_map.dtype not in _INTEGERS:
        raise InputError(f"the ids are {ids.dtype} and their map {expert_map.dtype}: use int32")
    if expert_map.dim() != 1 or not expert_map.numel() or expert_map.device != ids.device:
        raise InputError(
            f"the map of experts is {list(expert_map.shape)} on {expert_map.device}: "
            f"give a place for each expert, on {ids.device}"
        )
    if not ids.numel() or not runs_triton(ids.device, None):
        return local_ids_in_torch(ids, expert_map)
    if ids.is_cuda and ids.get_device() != current_device():
        with on_gpu(ids.get_device()):
            return local_ids(ids, expert_map)
    kernel = _kernel(ids.dtype, expert_map.dtype, ids.device)
    return kernel(ids.contiguous(), expert_map.contiguous())


@functools.cache
def _kernel(
    id_dtype: torch.dtype, map_dtype: torch.dtype, device: torch.device
) -> Callable[[Tensor, Tensor], Tensor]:
    with loading_on(device):
        return LocalIds(id_dtype, map_dtype, device_spec(device))
