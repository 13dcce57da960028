"""The public `mm`, `grouped_mm` and `explain`, which check a call and hand it to the ops.

Dynamo traces this file, so it keeps to plain Python and adds no guard on a size.
"""

import logging
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gemmtune.core import settings
from gemmtune.core.errors import InputError, UnsupportedError
from gemmtune.kernels.epilogue.axes import MisfitError
from gemmtune.kernels.epilogue.randomness import Draws
from gemmtune.kernels.epilogue.trace import Trace, packed, refused, trace
from gemmtune.kernels.epilogue.trace_cache import cached_trace
from gemmtune.kernels.layout import output_layout
from gemmtune.runtime import dense_repeats, repeats, tally
from gemmtune.runtime.backward import padded
from gemmtune.runtime.checks import (
    INPUT_DTYPES,
    PLAIN_TYPES,
    check_arguments,
    check_captures,
    check_dtypes,
    check_not_sharded,
    checked_form,
    is_broadcast_by,
    is_strided,
)
from gemmtune.runtime.custom_ops import product
from gemmtune.runtime.devices import left_to_torch
from gemmtune.runtime.factors import Single, as_stack, as_tensor, result_dtype
from gemmtune.runtime.folding import as_matrix, folded_epilogue, unfolded
from gemmtune.runtime.launch import checked_call
from gemmtune.runtime.scaled import Scaled, parts
from gemmtune.runtime.sites import has_shapes, pairs_columns
from gemmtune.runtime.tail import (
    live_part,
    needs_whole_axis,
    product_over_whole_axis,
    tail_axis,
    whole_axis_epilogue,
    without_nan_gradient,
)
from gemmtune.torch_compat import (
    any_autocast,
    cached_constant,
    ops_are_watched,
    runs_on_fake_tensor,
    surely,
    traced_whole_or_not_at_all,
)
from gemmtune.torch_compat.subclasses import grouped_mm_in_torch, overrides_ops

Function = Callable[..., Any]

DISABLED = settings.disabled()  # read once: the environment is too slow to ask on every call


def mm(
    a: Tensor | Scaled,
    b: Tensor | Scaled,
    epilogue: Function | None = None,
    *,
    kernel: str | None = None,
) -> Any:
    """Compute `epilogue(a @ b)` from the fp32 accumulator, with the best known kernel.

    Args:
        a: [M, K], or [..., M, K]. It is bfloat16, float16, float32, float8_e4m3fn or `Scaled`.
        b: [K, N], or [B, K, N], of the same dtype unless one is `Scaled`. Pass a weight stored
            [N, K] as `w.mT`.
        epilogue: A function of the product in torch ops, with no side effects. It may close over
            tensors and numbers. What cannot be fused runs after the product.
        kernel: Forces a family of kernels: "triton", "cute" or "library".

    Returns:
        The product, or what `epilogue` returns: one tensor or a tuple. The product of two FP8
        operands is bfloat16. It is differentiable, except by a `Scaled` operand.

    Raises:
        InputError: If the shapes, dtypes or devices do not match, or `epilogue` has side effects.
        UnsupportedError: If no kernel takes the dtype or strides, `kernel` cannot run the call, or
            a `Scaled` operand requires a gradient.

    Example:
        >>> a, b, bias = torch.ones(2, 4), torch.ones(4, 3), torch.tensor([-5.0, 0.0, 1.0])
        >>> gemmtune.mm(a, b, lambda acc: torch.relu(acc + bias))
        tensor([[0., 4., 5.],
                [0., 4., 5.]])
    """
    plain = check_arguments(a, b, None, epilogue, kernel)
    if (DISABLED or not plain) and torch_op_runs("mm", (*parts(a), *parts(b)), kernel):
        out = operator.matmul(*_widened(a, b))
        return out if epilogue is None else epilogue(out)
    if any_autocast():
        a, b = autocast(a), autocast(b)
    if epilogue is None and plain and not ops_are_watched():
        if (repeated := dense_repeats.replay(a, b, kernel)) is not None:
            return repeated
        result = _mm(a, b, None, kernel)
        dense_repeats.note(a, b, kernel, result)
        return result
    return _mm(a, b, epilogue, kernel)


def grouped_mm(
    a: Tensor | Scaled,
    b: Tensor | Scaled,
    offs: Tensor | None = None,
    epilogue: Function | None = None,
    *,
    kernel: str | None = None,
) -> Any:
    """Compute one product for each group, as `torch._grouped_mm` does, and apply `epilogue`.

    Args:
        a: [M, K] or [G, M, K], of a kind that `mm` takes.
        b: [K, N] or [G, K, N], likewise.
        offs: Each group's end, as [G] int32. It splits M of [M, K] x [G, K, N], N of
            [G, M, K] x [K, N], or K of [M, K] x [K, N]. Two 3-D tensors take none.
        epilogue: A function of the whole product, as in `mm`.
        kernel: Forces a family of kernels: "triton", "cute" or "library".

    Returns:
        The product, or what `epilogue` returns. Output past the last offset is unspecified, except
        where the epilogue masks or fills it.

    Raises:
        InputError: As `mm` does, or if `offs` does not fit the operands.
        UnsupportedError: As `mm` does.

    Example:
        >>> a, b = torch.ones(3, 4), torch.stack([torch.ones(4, 4), -torch.ones(4, 4)])
        >>> gemmtune.grouped_mm(a, b, torch.tensor([1, 3], dtype=torch.int32))[:, 0]
        tensor([ 4., -4., -4.])
    """
    plain = check_arguments(a, b, offs, epilogue, kernel)
    if any_autocast():
        a, b = autocast(a), autocast(b)
    if (DISABLED or not plain) and torch_op_runs(
        "grouped_mm", (*parts(a), *parts(b), offs), kernel
    ):
        return _grouped_in_torch(*_widened(a, b), offs, epilogue)
    if offs is None:
        return _stacked(a, b, epilogue, kernel)
    if epilogue is None:
        return product(a, b, offs, kernel)[0]
    return _fused(a, b, offs, epilogue, kernel)


def explain(
    a: Tensor | Scaled, b: Tensor | Scaled, epilogue: Function, offs: Tensor | None = None
) -> str:
    """Say whether an epilogue would be fused, without computing the product.

    Args:
        a: As for `mm` or `grouped_mm`.
        b: As for `mm` or `grouped_mm`.
        epilogue: The function of the product.
        offs: The groups' ends, to ask about `grouped_mm`.

    Returns:
        "fused", or "unfused, because" and the reason.

    Raises:
        InputError: If the call itself would be refused.

    Example:
        >>> a, b = torch.ones(2, 4), torch.ones(4, 8)
        >>> gemmtune.explain(a, b, torch.relu)
        'fused'
        >>> gemmtune.explain(a, b, lambda acc: acc.cumsum(-1))
        'unfused, because cumsum is not an op that a kernel has'
    """
    check_arguments(a, b, offs, epilogue, None)
    if epilogue is None:
        raise InputError("there is no epilogue to explain: pass a function of the product")
    if reason := _why_torch_op_runs((*parts(a), *parts(b), offs)):
        return f"unfused, because {reason}"
    if left_to_torch(a.device):
        return "unfused, because this GPU runs stock torch"
    if any_autocast():
        a, b = autocast(a), autocast(b)
    if offs is None and a.dim() > 2 and b.dim() == 2:
        shape = (*a.shape[:-1], b.shape[1])
        traced = _trace(epilogue, shape, a, b, None, None, False)
        if not (traced.refusal or has_shapes(traced.text)):
            check_captures(traced.captures, shape, a.device)
    else:
        a, b = _broadcast(a, b) if offs is None else (a, b)
        checked_form(a, b, offs)
        shape = _product_shape(a, b, offs)
        traced = _trace(epilogue, shape, a, b, offs, None, False)
        if not traced.refusal:
            checked_call(a, b, offs, traced.text, traced.captures)
    return f"unfused, because {traced.refusal}" if traced.refusal else "fused"


def _mm(a: Single, b: Single, epilogue: Function | None, kernel: str | None) -> Any:
    """Run `mm` on operands that our ops take."""
    a_dims, b_dims = a.dim(), b.dim()
    if a_dims != 2 or b_dims != 2:
        if a_dims > 2 and b_dims == 2:
            return _folded(a, b, epilogue, kernel)
        a, b = _broadcast(a, b)
    if epilogue is None:
        return product(a, b, None, kernel)[0]
    return _fused(a, b, None, epilogue, kernel)


def torch_op_runs(op: str, tensors: Sequence[Tensor | None], kernel: str | None) -> bool:
    """Whether torch's own ops run a call. Only `GEMMTUNE_DISABLE` overrules a forced `kernel`."""
    reason = _why_torch_op_runs(tensors)
    if reason and kernel is not None and not DISABLED:
        raise UnsupportedError(
            f"kernel={kernel!r} cannot take this call, because {reason}: "
            "leave kernel out to run torch's op"
        )
    if reason:
        tally.left_to_torch(op, reason, *tensors)
    return reason != ""


def _why_torch_op_runs(tensors: Sequence[Tensor | None]) -> str:
    """Why a call on these tensors runs torch's own ops, or "" if it runs ours."""
    if DISABLED:
        return "GEMMTUNE_DISABLE is set"
    for tensor in tensors:
        if tensor is not None and type(tensor) is not Tensor and overrides_ops(tensor):
            return f"{type(tensor).__name__} is a tensor subclass with ops of its own"
    return ""


def _grouped_in_torch(a: Tensor, b: Tensor, offs: Tensor | None, function: Function | None) -> Any:
    """`grouped_mm` in torch's own ops."""
    out = grouped_mm_in_torch(a, b, offs)
    if function is None:
        return out
    axis = tail_axis(a, b, offs)
    if axis is None or offs is None:
        return function(out)
    live = live_part(a, b, offs, axis)
    return _with_tail(function, out.where(live, 0), live, axis)


@cached_constant  # so that each reason is logged once
def _note_unfused(reason: str) -> None:
    logging.getLogger("gemmtune").info("an epilogue runs unfused, because %s", reason)


def _widened(a: Single, b: Single) -> tuple[Tensor, Tensor]:
    """Widen fp8 operands to their product's dtype. A subclass multiplies in its own way."""
    dtype = result_dtype(a, b)
    if isinstance(a, Scaled) or isinstance(b, Scaled):
        check_dtypes(a, b)
        return as_tensor(a, dtype), as_tensor(b, dtype)
    if a.dtype != b.dtype or overrides_ops(a) or overrides_ops(b):
        return a, b
    return a.to(dtype), b.to(dtype)


def autocast(operand: Any) -> Any:
    """Cast an operand as autocast would for `torch.mm`. One in FP8 stays as it is."""
    kind = operand.device.type
    if kind in ("cuda", "cpu") and torch.is_autocast_enabled(kind):
        dtype = torch.get_autocast_dtype(kind)
        if operand.dtype != dtype and operand.dtype in INPUT_DTYPES and operand.dtype.itemsize > 1:
            return operand.to(dtype)
    return operand


def _broadcast(a: Single, b: Single) -> tuple[Single, Single]:
    """Expand a single matrix to the other operand's batch size."""
    if b.dim() == 3 and (a.dim() == 2 or (a.dim() == 3 and surely(a.shape[0] == 1))):
        return as_stack(a, b.shape[0]), b
    if a.dim() == 3 and b.dim() == 3 and surely(b.shape[0] == 1):
        return a, as_stack(b, a.shape[0])
    return a, b


@traced_whole_or_not_at_all
def _trace(
    function: Function,
    shape: tuple[int, ...],
    a: Single,
    b: Single,
    offs: Tensor | None,
    kernel: str | None,
    runs: bool = True,
) -> Trace:
    """Trace an epilogue for these operands.

    Unless it then `runs` fused, any random numbers that it drew are taken back.
    """
    dtype, row_offs = result_dtype(a, b), offs if b.dim() == 3 else None
    draws = Draws(may_run_again=kernel is None)
    # Outside Dynamo, symbolic sizes come with a subclass: a fake tensor.
    compiling = torch.compiler.is_dynamo_compiling() or (
        type(a) not in PLAIN_TYPES and type(parts(a)[0]) not in PLAIN_TYPES
    )
    try:
        if compiling:
            traced = trace(function, shape, dtype, a.device, True, row_offs, draws)
        else:
            traced = cached_trace(function, shape, dtype, a.device, row_offs, draws)
    except MisfitError:
        if not (compiling or runs_on_fake_tensor(function, shape, dtype, a.device)):
            raise
        traced = refused("its shapes do not line up with the product's axes")
    refusal = traced.refusal or _why_not_for_these_operands(traced, shape, a, b, offs)
    if not refusal and runs:
        return traced
    if kernel is not None:
        raise UnsupportedError(
            f"kernel={kernel!r} cannot fuse this epilogue, because {refusal}: "
            "leave kernel out to run it unfused"
        )
    draws.take_back()
    return refused(refusal) if refusal else traced


def _why_not_for_these_operands(
    traced: Trace, shape: tuple[int, ...], a: Single, b: Single, offs: Tensor | None
) -> str:
    """Why a graph that the tracer took cannot be fused into this product, or "" if it can."""
    text, captures = traced.text, traced.captures
    if captures and is_broadcast_by(shape, captures):
        return "a captured tensor is larger than the product"
    if len(shape) > 3 and folded_epilogue(text, captures, shape[:-1]) is None:
        if not has_shapes(text):
            check_captures(captures, shape, a.device)
        return "its leading axes do not flatten without a copy"
    if offs is None or (axis := tail_axis(a, b, offs)) is None:
        return ""
    if axis == 1 and pairs_columns(text):
        return "it pairs columns, which the offsets split"
    if needs_whole_axis(text, captures, axis):
        training = torch.is_grad_enabled()
        if surely(offs.numel() == 0):
            return "there are no groups"
        if not whole_axis_epilogue(text, axis, result_dtype(a, b), training):
            return "with its masks for the rows past the last offset it is too large"
    return ""


def _fused(
    a: Single, b: Single, offs: Tensor | None, function: Function, kernel: str | None
) -> Any:
    """Run a product with an epilogue, fused if that can be done."""
    eager = not torch.compiler.is_dynamo_compiling()
    if eager and (result := repeats.replay(a, b, offs, function, kernel)) is not None:
        return result
    shape = _product_shape(a, b, offs)
    traced = _trace(function, shape, a, b, offs, kernel)
    if traced.refusal:
        _note_unfused(traced.refusal)
        return _unfused(a, b, offs, function)
    text, captures, scalars = traced.text, traced.captures, traced.scalars
    axis = tail_axis(a, b, offs)
    if axis is not None and offs is not None and needs_whole_axis(text, captures, axis):
        checked_form(a, b, offs)
        text = whole_axis_epilogue(text, axis, result_dtype(a, b), torch.is_grad_enabled())
        outs = product_over_whole_axis(a, b, offs, axis, text, captures, scalars, kernel)
        return packed(outs, traced.packing, shape)
    outs = product(a, b, offs, kernel, text, captures, scalars)
    if eager and not outs[0].requires_grad:
        repeats.note(a, b, offs, function, kernel, shape, traced)
    return packed(outs, traced.packing, shape)


def _product_shape(a: Single, b: Single, offs: Tensor | None) -> tuple[int, ...]:
    a_shape, b_shape = a.shape, b.shape
    a_dims, b_dims = len(a_shape), len(b_shape)
    if a_dims < 2 or b_dims < 2 or result_dtype(a, b) not in INPUT_DTYPES:
        checked_form(a, b, offs)  # raises; the other checks wait for the call path's cache
    shape: tuple[int, ...] = (a_shape[-2], b_shape[-1])
    if offs is None:
        shape = (a_shape[0], *shape) if a_dims == 3 else shape
    elif a_dims == b_dims:
        shape = (offs.numel(), *shape)
    return shape


def _unfused(a: Single, b: Single, offs: Tensor | None, function: Function) -> Any:
    """Run the plain product, and then the function on it."""
    axis = tail_axis(a, b, offs)
    out = product(a, b, offs, None, zero_tail=axis is not None)[0]
    if axis is None or offs is None or not torch.is_grad_enabled():
        return function(out)
    return _with_tail(function, out, live_part(a, b, offs, axis), axis)


def _with_tail(function: Function, out: Tensor, live: Tensor, axis: int) -> Any:
    """Apply a function to a product that is zero past the last offset."""
    result = function(out)
    if type(result) is tuple or type(result) is list:
        return type(result)([without_nan_gradient(value, live, axis) for value in result])
    return without_nan_gradient(result, live, axis)


def _stacked(a: Single, b: Single, function: Function | None, kernel: str | None) -> Any:
    """Run `grouped_mm` with no offsets: a batched product whose rows are padded as torch's are."""
    if a.dim() != 3 or b.dim() != 3:
        raise InputError(
            f"a is {a.dim()}-D and b is {b.dim()}-D, and only two 3-D tensors need no offs: "
            "pass each group's end, or use gemmtune.mm"
        )
    if function is not None:
        return _fused(a, b, None, function, kernel)
    out = product(a, b, None, kernel)[0]
    n = out.shape[-1]
    extra = output_layout("ragged_m", 1, 1, n, out.element_size())[1][0] - n
    return out if extra == 0 else padded(out, extra)


def _folded(a: Single, b: Single, function: Function | None, kernel: str | None) -> Any:
    """Run [..., M, K] x [K, N] as one matrix if that takes no copy, and otherwise as a batch."""
    eager = not torch.compiler.is_dynamo_compiling() and type(a) in PLAIN_TYPES
    if eager and function is not None:
        if (result := repeats.replay(a, b, None, function, kernel)) is not None:
            return result
    elif eager and isinstance(a, Tensor) and is_strided(a) and a.is_contiguous():
        *outer, k = a.shape  # slicing a size, and `flatten`, each cost 1 us more
        out = product(a.view(-1, k) if k else a.flatten(0, -2), b, None, kernel)[0]
        return out.view(*outer, out.shape[1])
    leading = a.shape[:-1]
    shape = (*leading, b.shape[1])
    traced = Trace("")
    if function is not None:
        if result_dtype(a, b) not in INPUT_DTYPES:
            check_dtypes(a, b)
        traced = _trace(function, shape, a, b, None, kernel)
        if traced.refusal:
            _note_unfused(traced.refusal)
            return function(_folded(a, b, None, None))
        check_not_sharded(traced.captures)
        if not has_shapes(traced.text):
            check_captures(traced.captures, shape, a.device)
    text, captures, scalars = traced.text, traced.captures, traced.scalars
    matrix, folded = as_matrix(a, leading), folded_epilogue(text, captures, leading)
    if matrix is not None and folded is not None:
        outs = product(matrix, b, None, kernel, *folded, scalars)
        if eager and function is not None:
            repeats.note(a, b, None, function, kernel, shape, traced)
        return packed(unfolded(outs, leading), traced.packing, shape)
    if a.dim() == 3:
        stack = as_stack(b, a.shape[0])
        outs = product(a, stack, None, kernel, text, captures, scalars)
        return packed(outs, traced.packing, shape)
    raise UnsupportedError(
        f"a is {a.dim()}-D, and its leading axes do not flatten without a copy: "
        "reshape it to 2-D or 3-D first"
    )
