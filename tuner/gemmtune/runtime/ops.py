"""`mm` and `grouped_mm`: what stands between the user's arguments and the ops in `library.py`.

Dynamo traces this file, so it keeps to plain Python and adds no guard on a size.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gemmtune.core import settings
from gemmtune.core.errors import InputError, UnsupportedError
from gemmtune.kernels.epilogue.recall import recalled_trace
from gemmtune.kernels.epilogue.trace import packed, trace
from gemmtune.kernels.layout import output_layout, product_dtype
from gemmtune.runtime import repeats
from gemmtune.runtime.backward import live_mask, padded
from gemmtune.runtime.call import checked_call
from gemmtune.runtime.checks import (
    INPUT_DTYPES,
    PLAIN_TYPES,
    check_arguments,
    check_captures,
    check_not_sharded,
    checked_form,
    is_strided,
)
from gemmtune.runtime.folding import as_matrix, folded_epilogue, unfolded
from gemmtune.runtime.library import product
from gemmtune.runtime.sites import has_shapes, pairs_columns
from gemmtune.torch_compat import (
    any_autocast,
    aten_grouped_mm,
    constant_under_dynamo,
    surely,
    traced_whole_or_not_at_all,
)

Function = Callable[..., Any]

DISABLED = settings.disabled()  # read once: the environment is too slow to ask on every call


def mm(a: Tensor, b: Tensor, epilogue: Function | None = None, *, kernel: str | None = None) -> Any:
    """`epilogue(a @ b)`, computed from the fp32 accumulator by the best known kernel.

    `a` and `b` are 2-D or batched. `epilogue` is a plain function in torch ops, which may close
    over tensors and return one tensor or a tuple. `kernel` forces a family of kernels.
    """
    check_arguments(a, b, None, epilogue, kernel)
    if DISABLED:
        out = _widened(a) @ _widened(b)
        return out if epilogue is None else epilogue(out)
    if any_autocast():
        a, b = autocast(a), autocast(b)
    a_dims, b_dims = a.dim(), b.dim()
    if a_dims != 2 or b_dims != 2:
        if a_dims > 2 and b_dims == 2:
            return _folded(a, b, epilogue, kernel)
        a, b = _broadcast(a, b)
    if epilogue is None:
        return product(a, b, None, "", (), (), kernel)[0]
    return _fused(a, b, None, epilogue, kernel)


def grouped_mm(
    a: Tensor,
    b: Tensor,
    offs: Tensor | None = None,
    epilogue: Function | None = None,
    *,
    kernel: str | None = None,
) -> Any:
    """One product for each group, as `torch._grouped_mm`, then `epilogue` as in `mm`.

    `offs` holds each group's end as int32. It splits M of [M, K] x [G, K, N], N of
    [G, M, K] x [K, N], or K of [M, K] x [K, N]; two 3-D tensors take none. Output past the last
    offset is unspecified.
    """
    check_arguments(a, b, offs, epilogue, kernel)
    if any_autocast():
        a, b = autocast(a), autocast(b)
    if DISABLED:
        out = aten_grouped_mm(_widened(a), _widened(b), offs)
        return out if epilogue is None else epilogue(out)
    if offs is None:
        return _stacked(a, b, epilogue, kernel)
    if epilogue is None:
        return product(a, b, offs, "", (), (), kernel)[0]
    return _fused(a, b, offs, epilogue, kernel)


def explain(a: Tensor, b: Tensor, epilogue: Function, offs: Tensor | None = None) -> str:
    """Whether `mm`, or `grouped_mm` with `offs`, would fuse this epilogue; and if not, why not."""
    check_arguments(a, b, offs, epilogue, None)
    if epilogue is None:
        raise InputError("there is no epilogue to explain: pass a function of the product")
    if offs is None and a.dim() > 2 and b.dim() == 2:
        shape = (*a.shape[:-1], b.shape[1])
        text, captures, *_, refusal = _trace(epilogue, shape, a, b, None, None)
        if not (refusal or has_shapes(text)):
            check_captures(captures, shape, a.device)
    else:
        a, b = _broadcast(a, b) if offs is None else (a, b)
        checked_form(a, b, offs)
        text, captures, *_, refusal = _trace(epilogue, _product_shape(a, b, offs), a, b, offs, None)
        if not refusal:
            checked_call(a, b, offs, text, captures)
    return f"unfused, because {refusal}" if refusal else "fused"


@constant_under_dynamo
def _note_unfused(reason: str) -> None:
    _log_once(reason)


@functools.lru_cache(maxsize=256)
def _log_once(reason: str) -> None:
    logging.getLogger("gemmtune").info("an epilogue runs unfused, because %s", reason)


def _widened(operand: Tensor) -> Tensor:
    return operand.to(product_dtype(operand.dtype))


def autocast(operand: Tensor) -> Tensor:
    kind = operand.device.type
    if kind in ("cuda", "cpu") and torch.is_autocast_enabled(kind):
        dtype = torch.get_autocast_dtype(kind)
        if operand.dtype != dtype and operand.dtype in INPUT_DTYPES and operand.itemsize > 1:
            return operand.to(dtype)
    return operand


def _broadcast(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    if b.dim() == 3 and (a.dim() == 2 or (a.dim() == 3 and surely(a.shape[0] == 1))):
        return a.expand(b.shape[0], -1, -1), b
    if a.dim() == 3 and b.dim() == 3 and surely(b.shape[0] == 1):
        return a, b.expand(a.shape[0], -1, -1)
    return a, b


@traced_whole_or_not_at_all
def _trace(
    function: Function,
    shape: tuple[int, ...],
    a: Tensor,
    b: Tensor,
    offs: Tensor | None,
    kernel: str | None,
) -> Any:
    dtype, row_offs = product_dtype(a.dtype), offs if b.dim() == 3 else None
    # Outside Dynamo, symbolic sizes come with a subclass: a fake tensor.
    if torch.compiler.is_dynamo_compiling() or type(a) not in PLAIN_TYPES:
        traced = trace(function, shape, dtype, a.device, True, row_offs)
    else:
        traced = recalled_trace(function, shape, dtype, a.device, row_offs)
    if offs is not None and a.dim() > b.dim() and pairs_columns(traced[0]):
        traced = (*traced[:-1], "it pairs columns, which the offsets split")
    if traced[-1] and kernel is not None:
        raise UnsupportedError(
            f"kernel={kernel!r} cannot fuse this epilogue, because {traced[-1]}: "
            "leave kernel out to run it unfused"
        )
    return traced


def _fused(
    a: Tensor, b: Tensor, offs: Tensor | None, function: Function, kernel: str | None
) -> Any:
    eager = not torch.compiler.is_dynamo_compiling()
    if eager and (result := repeats.replay(a, b, offs, function, kernel)) is not None:
        return result
    shape = _product_shape(a, b, offs)
    text, captures, scalars, packing, refusal = _trace(function, shape, a, b, offs, kernel)
    if refusal:
        _note_unfused(refusal)
        return _unfused(a, b, offs, function)
    outs = product(a, b, offs, text, captures, scalars, kernel)
    if eager:
        repeats.note(a, b, offs, function, kernel, shape, text)
    return packed(outs, packing)


def _product_shape(a: Tensor, b: Tensor, offs: Tensor | None) -> tuple[int, ...]:
    a_shape, b_shape = a.shape, b.shape
    a_dims, b_dims = len(a_shape), len(b_shape)
    if a_dims < 2 or b_dims < 2 or a.dtype not in INPUT_DTYPES:
        checked_form(a, b, offs)  # raises; the other checks wait for the call path's cache
    shape: tuple[int, ...] = (a_shape[-2], b_shape[-1])
    if offs is None:
        shape = (a_shape[0], *shape) if a_dims == 3 else shape
    elif a_dims == b_dims:
        shape = (offs.numel(), *shape)
    return shape


def _unfused(a: Tensor, b: Tensor, offs: Tensor | None, function: Function) -> Any:
    has_tail = offs is not None and a.dim() != b.dim()
    out = product(a, b, offs, "", (), (), None, has_tail)[0]
    result = function(out)
    if offs is None or not has_tail:
        return result
    axis = 0 if b.dim() == 3 else 1

    def masked(value: Any) -> Any:
        """So that what comes back past the last offset reaches no captured tensor's gradient."""
        if not (isinstance(value, Tensor) and value.requires_grad and value.dim() == 2):
            return value
        if value.itemsize == 1 or not surely(value.shape[axis] == out.shape[axis]):
            return value
        return value.where(live_mask(out.shape, offs, "ragged_n" if axis else "ragged_m"), 0)

    if type(result) is tuple or type(result) is list:
        return type(result)([masked(value) for value in result])
    return masked(result)


def _stacked(a: Tensor, b: Tensor, function: Function | None, kernel: str | None) -> Any:
    """3-D x 3-D is a batched product, except that torch pads its rows."""
    if a.dim() != 3 or b.dim() != 3:
        raise InputError(
            f"a is {a.dim()}-D and b is {b.dim()}-D, and only two 3-D tensors need no offs: "
            "pass each group's end, or use gemmtune.mm"
        )
    if function is not None:
        return _fused(a, b, None, function, kernel)
    out = product(a, b, None, "", (), (), kernel)[0]
    n = out.shape[-1]
    extra = output_layout("ragged_m", 1, 1, n, out.element_size())[1][0] - n
    return out if extra == 0 else padded(out, extra)


def _folded(a: Tensor, b: Tensor, function: Function | None, kernel: str | None) -> Any:
    """[..., M, K] x [K, N]: as one matrix if that takes no copy, and otherwise as a batch."""
    eager = not torch.compiler.is_dynamo_compiling() and type(a) in PLAIN_TYPES
    if eager and function is not None:
        if (result := repeats.replay(a, b, None, function, kernel)) is not None:
            return result
    elif eager and is_strided(a) and a.is_contiguous():
        *outer, k = a.shape  # slicing a size, and `flatten`, each cost 1 us more
        out = product(a.view(-1, k) if k else a.flatten(0, -2), b, None, "", (), (), kernel)[0]
        return out.view(*outer, out.shape[1])
    leading = a.shape[:-1]
    shape = (*leading, b.shape[1])
    text, captures, scalars, packing, refusal = "", [], [], None, ""
    if function is not None:
        if a.dtype not in INPUT_DTYPES:
            checked_form(a.flatten(0, -2), b, None)
        text, captures, scalars, packing, refusal = _trace(function, shape, a, b, None, kernel)
        if refusal:
            _note_unfused(refusal)
            return function(_folded(a, b, None, None))
        check_not_sharded(captures)
        if not has_shapes(text):
            check_captures(captures, shape, a.device)
    matrix, folded = as_matrix(a, leading), folded_epilogue(text, captures, leading)
    if matrix is not None and folded is not None:
        outs = product(matrix, b, None, *folded, scalars, kernel)
        if eager and function is not None:
            repeats.note(a, b, None, function, kernel, shape, text)
        return packed(unfolded(outs, leading), packing)
    if a.dim() == 3:
        stack = b.expand(a.shape[0], -1, -1)
        return packed(product(a, stack, None, text, captures, scalars, kernel), packing)
    if matrix is not None and function is not None and kernel is None:
        return function(_folded(a, b, None, None))
    raise UnsupportedError(
        f"a is {a.dim()}-D, and its leading axes, or its epilogue's, do not flatten without a "
        "copy: reshape them to 2-D or 3-D first"
    )
