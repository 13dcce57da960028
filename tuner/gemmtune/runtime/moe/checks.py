"""The checks of the layer's arguments. They take symbolic sizes too, and add no guard on them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmtune.core.errors import InputError, UnsupportedError
from gemmtune.core.problem import MAX_GROUPS, MAX_SIZE
from gemmtune.core.target import FAMILIES
from gemmtune.kernels.moe.sort import MAX_EXPERTS
from gemmtune.runtime.checks import check_offsets, fix_for_dtypes, is_strided
from gemmtune.torch_compat import surely


class Tensors(NamedTuple):
    """A call's tensors, with either ids or offsets. The first `DIFFERENTIABLE` have gradients."""

    x: Tensor
    w_gate_up: Tensor
    w_down: Tensor
    expert_weights: Tensor | None
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    expert_ids: Tensor | None
    offs: Tensor | None


DIFFERENTIABLE = 6
FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_NAMES = Tensors._fields


def check_kinds(t: Tensors, required: Sequence[str], kernel: object) -> None:
    """Check that each argument is a tensor, or is absent and optional, and check `kernel`."""
    for name, value in zip(_NAMES, t, strict=True):
        if not isinstance(value, Tensor) and (
            value is not None or name in required or name in _NAMES[:3]
        ):
            raise InputError(f"{name} is a {type(value).__name__}: pass a tensor")
    if kernel is not None and kernel not in FAMILIES:
        raise InputError(f"kernel is {kernel!r}: use {', '.join(FAMILIES)}, or None")


def checked_rows(t: Tensors, gated: bool | None) -> int:
    """Check the shapes, and return the GEMMs' row count. `gated` is `None` if it is not known."""
    _check_shape("x", t.x, "[T, H]", (None, None))
    tokens, hidden = t.x.shape
    flip = ", with .mT for the other layout"
    _check_shape("w_gate_up", t.w_gate_up, "[E, 2I, H]", (None, None, hidden), flip)
    experts, width, _ = t.w_gate_up.shape
    if gated and surely(width % 2 != 0):
        raise InputError(f"w_gate_up has {width} rows an expert, but a gate needs an even number")
    inner = None if gated is None else width // 2 if gated else width
    if gated is not None and t.w_down.dim() == 3 and surely(t.w_down.shape[1] == hidden):
        flip += f", or an activation that {'does not halve' if gated else 'halves'} its columns"
    _check_shape("w_down", t.w_down, "[E, H, I]", (experts, hidden, inner), flip)
    _check_shape("gate_up_bias", t.gate_up_bias, "[E, 2I]", (experts, width))
    _check_shape("down_bias", t.down_bias, "[E, H]", (experts, hidden))
    for name, weight in (("w_gate_up", t.w_gate_up), ("w_down", t.w_down)):
        if any(surely(size == 0) for size in weight.shape):
            raise InputError(f"{name} is {list(weight.shape)}: none of its sizes may be 0")
        if all(surely(weight.shape[i] > 1) and surely(weight.stride(i) != 1) for i in (1, 2)):
            raise UnsupportedError(
                f"{name} has strides {list(weight.stride())}, but a kernel needs one of the last "
                f"two to be 1: pass {name}.contiguous()"
            )
    if surely(experts > MAX_EXPERTS):
        raise UnsupportedError(f"w_gate_up has {experts} experts: use at most {MAX_EXPERTS}")
    if t.offs is not None:
        check_offsets(t.offs, t.x.device)
        _check_shape("offs", t.offs, "[E]", (experts,), ", with no leading 0")
        _check_shape("expert_weights", t.expert_weights, "[T]", (tokens,))
        return tokens
    if t.expert_ids is None or t.expert_weights is None:
        raise InputError("expert_ids and expert_weights are both needed, unless there are offs")
    _check_shape("expert_ids", t.expert_ids, "[T, k]", (tokens, None))
    top_k = t.expert_ids.shape[1]
    _check_shape("expert_weights", t.expert_weights, "[T, k]", (tokens, top_k))
    if surely(top_k > MAX_GROUPS) or surely(tokens * top_k > MAX_SIZE):
        raise UnsupportedError(
            f"expert_ids is {list(t.expert_ids.shape)}: use at most {MAX_GROUPS} choices a token, "
            f"and {MAX_SIZE} in a call"
        )
    return tokens * top_k


def check_types(t: Tensors) -> None:
    """Check each tensor's device, layout and dtype."""
    device, dtype = t.x.device, t.x.dtype
    if device.type not in ("cuda", "cpu", "meta"):
        raise UnsupportedError(f"x is on {device}: move it to a CUDA device or the CPU")
    allowed: dict[str, Sequence[torch.dtype]] = {
        "x": FLOATS,
        "expert_weights": FLOATS,
        "expert_ids": (torch.int32, torch.int64),
        "offs": (torch.int32,),
    }
    for name, tensor in zip(_NAMES[:3], t, strict=False):
        if tensor is not None and (tensor.itemsize == 1 or not tensor.is_floating_point()):
            fix = fix_for_dtypes((tensor.dtype,), "cast it to bfloat16")
            raise UnsupportedError(
                f"{name} is {tensor.dtype}, which the layer does not take: {fix}"
            )
    for name, tensor in zip(_NAMES, t, strict=True):
        if tensor is None:
            continue
        if not is_strided(tensor):
            raise UnsupportedError(f"{name} is sparse or nested: pass a strided tensor")
        if tensor.device != device:
            raise InputError(f"{name} is on {tensor.device} and x is on {device}: move it there")
        if tensor.dtype not in allowed.get(name, (dtype,)):
            wanted = " or ".join(map(str, allowed.get(name, (f"{dtype}, as x is",))))
            raise InputError(f"{name} is {tensor.dtype}: cast it to {wanted}")


def _check_shape(
    name: str, tensor: Tensor | None, legend: str, sizes: Sequence[Any], hint: str = ""
) -> None:
    """Check a tensor against `sizes`, in which `None` is any. `legend` names them in the error."""
    if tensor is None:
        return
    if tensor.dim() != len(sizes) or any(
        wanted is not None and surely(size != wanted)
        for size, wanted in zip(tensor.shape, sizes, strict=True)
    ):
        letters = legend[1:-1].split(", ")
        known = [letter if s is None else str(s) for letter, s in zip(letters, sizes, strict=True)]
        raise InputError(f"{name} is {list(tensor.shape)}: pass [{', '.join(known)}]{hint}")
