"""Epilogue functions that torch has no op for. Each takes tensors, or the traced product."""

import math
from typing import Any, Literal

import torch
from torch import Tensor

from gemmtune.core.dtypes import E4M3, E5M2, FP4, LARGEST
from gemmtune.core.errors import InputError
from gemmtune.kernels.epilogue import formats
from gemmtune.kernels.epilogue.evaluate import group_of_rows
from gemmtune.kernels.epilogue.tape import Proxy
from gemmtune.kernels.epilogue.views import LEAST_NVFP4_SCALE
from gemmtune.torch_compat import specialized, surely

_ELEMENTS = {
    "e4m3": LARGEST[E4M3],
    "e5m2": LARGEST[E5M2],
    "e2m1": LARGEST[FP4],
    "e2m3": 7.5,
    "e3m2": 28.0,
}
_MAX_POWER = 126


def _checked(name: str, value: Any) -> Any:
    if not isinstance(value, Tensor | Proxy):
        raise InputError(f"{name} is a {type(value).__name__}: pass a tensor")
    return value


def mx_scale(
    amax: Tensor,
    element: str = "e4m3",
    *,
    rounding: Literal["floor", "up"] = "floor",
    max_power: int | None = None,
) -> Tensor:
    """Compute the power-of-two scale of an MX block from its largest magnitude.

    Args:
        amax: Each block's largest magnitude.
        element: The elements' format: "e4m3", "e5m2", "e2m1", "e2m3" or "e3m2".
        rounding: "floor" is the OCP rule, under which the largest values may saturate. "up" gives
            the least scale under which none does.
        max_power: Replaces the exponent of the element's largest value.

    Returns:
        The scales, as float8_e8m0fnu.

    Raises:
        InputError: If `amax` is no tensor, or an option is not one of these.

    Example:
        >>> gemmtune.mx_scale(torch.tensor([448.0, 1024.0])).float()
        tensor([1., 4.])
    """
    given = _checked("amax", amax)
    if not isinstance(element, str) or element not in _ELEMENTS:
        raise InputError(f"element is {element!r}: use {', '.join(_ELEMENTS)}")
    if rounding not in ("floor", "up"):
        raise InputError(f"rounding is {rounding!r}: use floor or up")
    largest = _ELEMENTS[element]
    if max_power is not None:
        if type(max_power) is not int or not 1 <= max_power <= _MAX_POWER:
            raise InputError(f"max_power is {max_power!r}: use an integer from 1 to {_MAX_POWER}")
        largest *= 2.0 ** (specialized(max_power) - math.floor(math.log2(largest)))
    if type(given) is Proxy:
        return _traced(given.tape.record_shaped("mx_scale", (given, "mx_" + rounding, largest)))
    return formats.mx_scale_of(amax, largest, rounding == "up")


def nvfp4_scale(amax: Tensor, *, global_scale: Tensor | float = 1.0) -> Tensor:
    """Compute the scale of an NVFP4 block from its largest magnitude.

    Args:
        amax: Each block's largest magnitude.
        global_scale: The tensor's own scale. A value is its fp4 element times both scales.

    Returns:
        The scales, as float8_e4m3fn.

    Raises:
        InputError: If `amax` is no tensor, or `global_scale` is no tensor or positive number.

    Example:
        >>> gemmtune.nvfp4_scale(torch.tensor([6.0, 24.0]), global_scale=2.0).float()
        tensor([0.5000, 2.0000])
    """
    given = _checked("amax", amax)
    if not isinstance(global_scale, Tensor | Proxy | float | int):
        raise InputError(f"global_scale is a {type(global_scale).__name__}: pass a tensor or float")
    if isinstance(global_scale, float | int) and surely(global_scale <= 0):
        raise InputError(f"global_scale is {global_scale}: it must be positive")
    for operand in (given, global_scale):
        if type(operand) is Proxy:
            return _traced(operand.tape.record("nvfp4_scale", (given, global_scale)))
    # On a GPU, torch divides by a Python number through its reciprocal, which rounds twice.
    one = torch.ones((), dtype=torch.float32, device=amax.device)
    scale = (amax.float() / (one * LARGEST[FP4]) / (one * global_scale).float()).detach()
    return scale.clamp(LEAST_NVFP4_SCALE, LARGEST[E4M3]).to(torch.float8_e4m3fn)


def pack_fp4(x: Tensor) -> Tensor:
    """Round to e2m1, with ties to even and saturation, and pack two values to a byte.

    Args:
        x: The values, with an even last size.

    Returns:
        A float4_e2m1fn_x2 tensor that is half as wide. A pair's first value has the low bits.

    Raises:
        InputError: If `x` is no tensor, or its last size is odd.

    Example:
        >>> packed = gemmtune.pack_fp4(torch.tensor([1.0, 100.0]))
        >>> hex(packed.view(torch.uint8).item())
        '0x72'
    """
    given = _checked("x", x)
    if type(given) is Proxy:
        return _traced(given.tape.record_shaped("pack_fp4", (given,)))
    if x.dim() == 0 or surely(x.shape[-1] % 2 == 1):
        raise InputError(f"x is {list(x.shape)}, but fp4 packs pairs: make its last size even")
    return formats.packed_fp4(x)


def to_blocked(scales: Tensor) -> Tensor:
    """Lay out scales in cuBLAS's blocks of 128 x 4.

    Args:
        scales: A matrix, or a batch of them.

    Returns:
        Each matrix, flat, and padded with zeros to whole blocks.

    Raises:
        InputError: If `scales` is no tensor of at least two dimensions.

    Example:
        >>> gemmtune.to_blocked(torch.ones(130, 3)).shape
        torch.Size([1024])
    """
    given = _checked("scales", scales)
    if type(given) is Proxy:
        return _traced(given.tape.record_shaped("to_blocked", (given,)))
    if scales.dim() < 2:
        raise InputError(f"scales is {list(scales.shape)}: pass a matrix, or a batch of them")
    return formats.blocked(scales)


def per_group(tensor: Tensor, offs: Tensor, like: Tensor) -> Tensor:
    """Give each row of a grouped product its group's row of a tensor, such as an expert's bias.

    Args:
        tensor: [G], [G, 1] or [G, N].
        offs: The groups' ends. To be fused, it is the tensor that `grouped_mm` was given.
        like: The product, or a value with its rows.

    Returns:
        [M, 1] or [M, N]. Rows past the last offset count as the last group's.

    Raises:
        InputError: If `tensor` does not have one row for each group.

    Example:
        >>> a, b, bias = torch.zeros(3, 4), torch.zeros(2, 4, 4), torch.tensor([10.0, 20.0])
        >>> offs = torch.tensor([1, 3], dtype=torch.int32)
        >>> def biased(acc):
        ...     return acc + gemmtune.per_group(bias, offs, acc)
        >>> gemmtune.grouped_mm(a, b, offs, biased)[:, 0]
        tensor([10., 20., 20.])
    """
    rows = _checked("like", like)
    if not isinstance(tensor, Tensor) or not isinstance(offs, Tensor) or offs.dim() != 1:
        raise InputError("per_group takes a captured tensor, then the offsets, then the product")
    if tensor.dim() not in (1, 2) or surely(tensor.shape[0] != offs.shape[0]):
        groups = offs.shape[0]
        raise InputError(
            f"per_group has a tensor of shape {list(tensor.shape)} for {groups} groups: "
            f"make it [{groups}] or [{groups}, N]"
        )
    stacked = tensor[:, None, None] if tensor.dim() == 1 else tensor.unsqueeze(1)
    if type(rows) is Proxy and rows.tape.offs is offs:
        return _traced(rows.tape.record_shaped("per_group", (rows, stacked)))
    if surely(tensor.shape[0] == 0):
        return tensor.new_zeros(rows.shape[0], stacked.shape[-1])
    return stacked[:, 0][group_of_rows(offs, rows.shape[0])]


def traced(tensor: Tensor, like: Tensor) -> Tensor:
    """Make a captured tensor a value of the epilogue that `like` is in, so that its views fuse.

    One load then reads both of its interleaved halves.
    """
    proxy: Any = like
    if type(proxy) is not Proxy:
        return tensor
    return _traced(proxy.tape.record_shaped("traced", (tensor, tensor.shape[-1])))


def _traced(proxy: Any) -> Tensor:
    return proxy
