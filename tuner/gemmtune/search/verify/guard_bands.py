"""Catching writes that are missing, or that land where they should not."""

import functools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

BAND_BYTES = 256 << 10
ALIGNMENT_BYTES = 256
POISON = 0xFF  # NaN in every float type, and no valid boolean
# Huge numbers of both signs in every float type, so that a stray load spoils a sum, a maximum or a
# minimum. They are not NaN, which a stray store from a padding row would write.
BAND_PATTERN = (0x7B,) * 8 + (0xFA,) * 8


def span_bytes(size: Sequence[int], stride: Sequence[int], dtype: torch.dtype) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    if 0 in size:
        return 0
    return (1 + sum((n - 1) * step for n, step in zip(size, stride, strict=True))) * dtype.itemsize


class GuardedAllocator:
    """An `Allocate` whose tensors start as NaN and lie between two guard bands."""

    def __init__(self) -> None:
        self._bands: list[Tensor] = []

    def __call__(
        self,
        size: Sequence[int],
        stride: Sequence[int],
        /,
        *,
        dtype: torch.dtype,
        device: torch.device,
    ) -> Tensor:
        length = span_bytes(size, stride, dtype)
        total = length + 2 * BAND_BYTES + ALIGNMENT_BYTES
        memory = torch.empty(total, dtype=torch.uint8, device=device)
        start = BAND_BYTES + -memory.data_ptr() % ALIGNMENT_BYTES
        end = start + length
        self._bands += [band.copy_(_pattern_for(band)) for band in (memory[:start], memory[end:])]
        return memory[start:end].fill_(POISON).view(dtype).as_strided(tuple(size), tuple(stride))

    def breaches(self) -> list[Tensor]:
        """For each band, whether it was written, as a boolean on the device."""
        return [(band != _pattern_for(band)).any() for band in self._bands]


def _pattern_for(band: Tensor) -> Tensor:
    return _longest_pattern(band.device)[: len(band)]


@functools.cache
def _longest_pattern(device: torch.device) -> Tensor:
    repeats = (BAND_BYTES + ALIGNMENT_BYTES) // len(BAND_PATTERN)
    return torch.tensor(BAND_PATTERN, dtype=torch.uint8, device=device).repeat(repeats)


def dirty_free_memory(sizes_bytes: Iterable[int], device: torch.device) -> None:
    """Leave NaN in the blocks that torch's allocator will next hand out at these sizes.

    Otherwise a kernel that allocates for itself could pass on an earlier kernel's result.
    """
    blocks = [torch.empty(size, dtype=torch.uint8, device=device) for size in sizes_bytes]
    for block in blocks:
        block.fill_(POISON)


def checksum(tensor: Tensor) -> Tensor:
    """The wrapping sum of the tensor's whole storage, on its device, in one pass with no copy."""
    memory = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
    whole = memory.numel() // 8 * 8
    return memory[:whole].view(torch.int64).sum() + memory[whole:].sum()
