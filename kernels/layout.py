"""How sites lie in memory."""

from typing import Any

import torch

from gemmtune.core.problem import Form

DTYPES: dict[str, torch.dtype] = {
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "float32": torch.float32,
    "bool": torch.bool,
}
DTYPE_NAMES: dict[torch.dtype, Any] = {dtype: name for name, dtype in DTYPES.items()}


def output_layout(
    form: Form, groups: int, m: int, n: int, item_bytes: int
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """An output's shape and strides. As in `torch._grouped_mm`, ragged forms pad rows to 16 B."""
    row = n
    if form != "dense" and form != "batched":
        step = 16 // item_bytes
        row = (n + step - 1) // step * step
    if form == "batched" or form == "ragged_k":
        return (groups, m, n), (m * row, row, 1)
    return (m, n), (row, 1)


def capture_strides(capture: torch.Tensor) -> list[int]:
    """Between groups, rows and columns; 0 along an axis that is broadcast."""
    steps = zip(capture.shape, capture.stride(), strict=True)
    return [0, 0, 0, *[stride if size > 1 else 0 for size, stride in steps]][-3:]
