"""Every private torch name that gemmtune uses."""

import torch


def current_raw_stream(device_index: int) -> int:
    """The current stream's handle, without building a `torch.cuda.Stream`."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def aten_grouped_mm(a: torch.Tensor, b: torch.Tensor, offs: torch.Tensor | None) -> torch.Tensor:
    return torch._grouped_mm(a, b, offs)


def current_device() -> int:
    """The current GPU's index. CUDA must have started."""
    return torch._C._cuda_getDevice()


def surely(condition: bool | torch.SymBool) -> bool:
    """Whether a condition on sizes is known to hold. It adds no guard to a compiled graph."""
    if not torch.compiler.is_dynamo_compiling() and isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)
