"""What torch has no op for. Each works on tensors, and on the product inside an epilogue."""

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
    """The power-of-two scale, as float8_e8m0fnu, of a block whose largest magnitude is `amax`.

    `floor` is the OCP rule, under which the largest values may saturate. `up` is the least scale
    under which none does. `max_power` replaces the exponent of the element's largest value.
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
    """The scale, as float8_e4m3fn, of an NVFP4 block whose largest magnitude is `amax`.

    A value is its fp4 element times this scale times `global_scale`.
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
    """`x` rounded to e2m1, ties to even and saturating, as float4_e2m1fn_x2: half as wide."""
    given = _checked("x", x)
    if type(given) is Proxy:
        return _traced(given.tape.record_shaped("pack_fp4", (given,)))
    if x.dim() == 0 or surely(x.shape[-1] % 2 == 1):
        raise InputError(f"x is {list(x.shape)}, but fp4 packs pairs: make its last size even")
    return formats.packed_fp4(x)


def to_blocked(scales: Tensor) -> Tensor:
    """Each matrix of scales in cuBLAS's 128 x 4 blocked layout: flat, and padded with zeros."""
    given = _checked("scales", scales)
    if type(given) is Proxy:
        return _traced(given.tape.record_shaped("to_blocked", (given,)))
    if scales.dim() < 2:
        raise InputError(f"scales is {list(scales.shape)}: pass a matrix, or a batch of them")
    return formats.blocked(scales)


def per_group(tensor: Tensor, offs: Tensor, like: Tensor) -> Tensor:
    """Row g of `tensor`, which is [G], [G, 1] or [G, N], for each row of `like` in group g."""
    rows = _checked("like", like)
    if not isinstance(tensor, Tensor) or not isinstance(offs, Tensor) or offs.dim() != 1:
        raise InputError("per_group takes a captured tensor, then the offsets, then the product")
    if tensor.dim() not in (1, 2) or surely(tensor.shape[0] != offs.shape[0]):
        groups = offs.shape[0]
        raise InputError(
            f"per_group has a tensor of shape {list(tensor.shape)} for {groups} groups: "
            f"make it [{groups}] or [{groups}, N]"
        )
    stacked = tensor[:, None, None] if tensor.dim() == 1 else tensor[:, None]
    if type(rows) is Proxy and rows.tape.offs is offs:
        return _traced(rows.tape.record_shaped("per_group", (rows, stacked)))
    if surely(tensor.shape[0] == 0):
        return tensor.new_zeros(rows.shape[0], stacked.shape[-1])
    return stacked[:, 0][group_of_rows(offs, rows.shape[0])]


def traced(tensor: Tensor, like: Tensor) -> Tensor:
    """`tensor`, as a value of the epilogue that `like` is in, so that its views are fused too.

    One load then reads both of its interleaved halves.
    """
    proxy: Any = like
    if type(proxy) is not Proxy:
        return tensor
    return _traced(proxy.tape.record_shaped("traced", (tensor, tensor.shape[-1])))


def _traced(proxy: Any) -> Tensor:
    return proxy
