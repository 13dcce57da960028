"""The checks of the layer's arguments. They take symbolic sizes too, and add no guard on them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gemmtune.core.errors import InputError, UnsupportedError
from gemmtune.core.problem import MAX_GROUPS, MAX_SIZE
from gemmtune.core.target import FAMILIES
from gemmtune.kernels.moe.sort import MAX_EXPERTS
from gemmtune.runtime.checks import check_offsets, check_packed_strides, fix_for_dtypes, is_strided
from gemmtune.runtime.factors import Single
from gemmtune.runtime.moe.tensors import NAMES, USUAL, Tensors, down_of, gate_up_of, weights_by_name
from gemmtune.runtime.scaled import FLOATS, PACKED, check_scaled, joined, packed_axis
from gemmtune.torch_compat import surely


def check_kinds(t: Tensors, required: Sequence[int], kernel: object) -> None:
    """Check that each argument is a tensor, or absent from a place not `required`, and `kernel`."""
    for place in range(USUAL):
        value = t[place]
        if place in required if value is None else not isinstance(value, Tensor):
            raise InputError(f"{NAMES[place]} is a {type(value).__name__}: pass a tensor")
    if kernel is not None and kernel not in FAMILIES:
        raise InputError(f"kernel is {kernel!r}: use {', '.join(FAMILIES)}, or None")


def checked_rows(t: Tensors, gated: bool | None) -> int:
    """Check the shapes, and return the GEMMs' row count. `gated` is `None` if it is not known."""
    _check_shape("x", t.x, "[T, H]", (None, None))
    tokens, hidden = t.x.shape
    hint = _layout_hint(t.w_gate_up)
    legend = "[E, 2I, H]" if t.w_up is None else "[E, I, H]"
    _check_shape(
        "w_gate_up", joined(t.w_gate_up, t.gate_up_scale), legend, (None, None, hidden), hint
    )
    if t.w_up is not None:
        _check_pair(t.w_gate_up, t.w_up, "w_gate_up[1]", "w_gate_up[0]")
    if t.gate_up_scale is not None and t.up_scale is not None:
        _check_pair(t.gate_up_scale, t.up_scale, "w_gate_up[1].scale", "w_gate_up[0].scale")
    experts, width, _ = gate_up_of(t).shape
    if gated and surely(width % 2 != 0):
        raise InputError(f"w_gate_up has {width} rows an expert, but a gate needs an even number")
    inner = None if gated is None else width // 2 if gated else width
    hint = _layout_hint(t.w_down)
    if gated is not None and t.w_down.dim() == 3 and surely(t.w_down.shape[1] == hidden):
        hint += f", or an activation that {'does not halve' if gated else 'halves'} its columns"
    _check_shape("w_down", down_of(t), "[E, H, I]", (experts, hidden, inner), hint)
    _check_shape("gate_up_bias", t.gate_up_bias, "[E, 2I]", (experts, width))
    _check_shape("down_bias", t.down_bias, "[E, H]", (experts, hidden))
    for name, weight, _ in weights_by_name(t):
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


def _layout_hint(weight: Tensor) -> str:
    """What follows the shape that a weight should have. MXFP4 has only one layout."""
    is_packed = weight.dtype == PACKED
    return " in values, two to a byte" if is_packed else ", with .mT for the other layout"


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
    if t.w_up is not None and (t.gate_up_scale is None) != (t.up_scale is None):
        raise InputError("w_gate_up has only one half that is Scaled: quantise both, or neither")
    if t.x.itemsize == 1 or not t.x.is_floating_point():
        fix = fix_for_dtypes((dtype,), "cast it to bfloat16", may_be_scaled=False)
        raise UnsupportedError(f"x is {dtype}, which the layer does not take: {fix}")
    for name, values, scale in weights_by_name(t):
        if scale is not None:
            check_scaled(f"{name}.", values, scale)
            allowed[name], allowed[f"{name}.scale"] = (values.dtype,), (scale.dtype,)
            if values.dtype == PACKED:
                _check_packed(name, values, scale)
        elif values.itemsize == 1 or not values.is_floating_point():
            fix = fix_for_dtypes((values.dtype,), "cast it to bfloat16")
            raise UnsupportedError(
                f"{name} is {values.dtype}, which the layer does not take as it is: {fix}"
            )
    for name, tensor in zip(NAMES, t, strict=True):
        if tensor is None:
            continue
        if not is_strided(tensor):
            raise UnsupportedError(f"{name} is sparse or nested: pass a strided tensor")
        if tensor.device != device:
            raise InputError(f"{name} is on {tensor.device} and x is on {device}: move it there")
        if tensor.dtype not in allowed.get(name, (dtype,)):
            wanted = " or ".join(map(str, allowed.get(name, (f"{dtype}, as x is",))))
            raise InputError(f"{name} is {tensor.dtype}: cast it to {wanted}")


def _check_packed(name: str, values: Tensor, scale: Tensor) -> None:
    if packed_axis(values, scale) != -1:
        raise UnsupportedError(
            f"{name} is packed along its rows, but the layer takes MXFP4 as checkpoints hold it: "
            "pass values [E, N, K/2] and a scale [E, N, K/32], with no .mT"
        )
    check_packed_strides(name, values, -1)


def check_pair_is_gated(by_halves: bool) -> None:
    """Check that the activation takes the first product's first half and its second."""
    if not by_halves:
        raise InputError(
            "w_gate_up is a pair, so the activation must gate the first half of its columns with "
            "the second: pass one tensor for one that is interleaved or has no gate"
        )


def check_out(out: object, t: Tensors) -> None:
    """Check that the result can be written to `out`."""
    if not isinstance(out, Tensor):
        raise InputError(f"out is a {type(out).__name__}: pass a tensor")
    if torch.is_grad_enabled() and any(v is not None and v.requires_grad for v in (*t, out)):
        raise UnsupportedError(
            "out is given, but a tensor requires a gradient, which cannot pass through it: "
            "drop out=, or call under torch.no_grad()"
        )
    x = t.x
    if not is_strided(out):
        raise UnsupportedError("out is sparse or nested: pass a strided tensor")
    if out.dtype != x.dtype or out.device != x.device:
        raise InputError(
            f"out is {out.dtype} on {out.device}: pass {x.dtype} on {x.device}, as the result is"
        )
    if x.dim() == 2:
        _check_shape("out", out, "[T, H]", x.shape)


def _check_pair(first: Tensor, second: Tensor, name: str, other: str) -> None:
    """Check that one half of a pair, `name`, is laid out like the `other`."""
    if (
        second.dim() != first.dim()
        or second.dtype != first.dtype
        or any(surely(one != two) for one, two in zip(first.shape, second.shape, strict=True))
    ):
        raise InputError(
            f"{name} is {list(second.shape)} {second.dtype}, but {other} is "
            f"{list(first.shape)} {first.dtype}: pass two alike"
        )
    steps = zip(first.shape, first.stride(), second.stride(), strict=True)
    if any(surely(size > 1) and surely(one != two) for size, one, two in steps):
        raise UnsupportedError(
            f"{name} has strides {list(second.stride())}, but {other} has "
            f"{list(first.stride())}: lay them out alike, as contiguous() does"
        )


def _check_shape(
    name: str, tensor: Single | None, legend: str, sizes: Sequence[Any], hint: str = ""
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
