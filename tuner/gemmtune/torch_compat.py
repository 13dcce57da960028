"""Every private torch name that gemmtune uses."""

import torch


def current_raw_stream(device_index: int) -> int:
    """The current stream's handle, without building a `torch.cuda.Stream`."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def aten_grouped_mm(a: torch.Tensor, b: torch.Tensor, offs: torch.Tensor | None) -> torch.Tensor:
    return torch._grouped_mm(a, b, offs)
