"""The functions that Inductor's generated code calls in place of the ops.

That code holds plain tensors, and runs with neither autograd nor Dynamo. There the dispatcher only
costs time: between a step's other work, nearly as much as all the rest of the call.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gemmtune.runtime import backend_ops
from gemmtune.runtime.custom_ops import dispatch
from gemmtune.runtime.launch import run
from gemmtune.runtime.scaled import joined
from gemmtune.torch_compat import forward_ad_is_on, ops_are_watched, profiler_is_on


def mm(
    a: Tensor,
    b: Tensor,
    epilogue: str,
    captures: Sequence[Tensor],
    scalars: Sequence[float],
    kernel: str | None,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
) -> list[Tensor]:
    call = dispatch if _needs_dispatcher() else run
    if a_scale is None and b_scale is None:
        return call(a, b, None, epilogue, captures, scalars, kernel, False)
    factors = joined(a, a_scale), joined(b, b_scale)
    return call(*factors, None, epilogue, captures, scalars, kernel, False)


def grouped_mm(
    a: Tensor,
    b: Tensor,
    offs: Tensor,
    epilogue: str,
    captures: Sequence[Tensor],
    scalars: Sequence[float],
    kernel: str | None,
    zero_tail: bool,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
) -> list[Tensor]:
    call = dispatch if _needs_dispatcher() else run
    if a_scale is None and b_scale is None:
        return call(a, b, offs, epilogue, captures, scalars, kernel, zero_tail)
    factors = joined(a, a_scale), joined(b, b_scale)
    return call(*factors, offs, epilogue, captures, scalars, kernel, zero_tail)


def paired_mm(*arguments: Any) -> list[Tensor]:
    ops = torch.ops.gemmtune if _needs_dispatcher() else backend_ops
    return ops.paired_mm(*arguments)


def padded_grouped_mm(*arguments: Any, **scales: Any) -> list[Tensor]:
    ops = torch.ops.gemmtune if _needs_dispatcher() else backend_ops
    return ops.padded_grouped_mm(*arguments, **scales)


def _needs_dispatcher() -> bool:
    """Whether a mode or profiler must see the op, or autograd must refuse a tangent."""
    return ops_are_watched() or profiler_is_on() or forward_ad_is_on()
