"""An eager `mm` with no epilogue that repeats earlier ones goes straight to its launch.

Untuned, that launch is cuBLAS's, which takes more host time than ours and leaves little for the
rest. So one native check stands for the plan's key, and a 3-D `a` is folded with no dispatch.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from torch import Tensor, is_grad_enabled

from gemmtune.core.buckets import bucket_of
from gemmtune.kernels.contract import Operands
from gemmtune.runtime import winners
from gemmtune.runtime.launch import LaunchPlan, launched, new_operands, plan_for
from gemmtune.torch_compat import (
    any_is_lazy,
    current_device,
    forward_ad_is_on,
    like_tensors,
    reinterpreted,
)

MAX_KINDS = 2048
MAX_LAYOUTS = 4  # of one kind

Layout = tuple[tuple[int, ...], tuple[int, ...]]


class _Repeat(NamedTuple):
    """How to check and launch a call. It holds no tensor."""

    is_like: Callable[..., bool]
    misaligned: tuple[int, int]  # each operand's address modulo 16
    plan: LaunchPlan
    folded: tuple[Layout, Layout] | None  # of `a` as a matrix, and of the result


def replay(a: Any, b: Any, kernel: str | None) -> Tensor | None:
    """The product of two plain tensors that no mode watches, or `None` if the call is no repeat."""
    if ((b.requires_grad or a.requires_grad) and is_grad_enabled()) or forward_ad_is_on():
        return None
    try:
        repeats = winners.plans.dense.get(_key(a, b, kernel), ())
    except RuntimeError:  # a nested tensor has no shape
        return None
    for is_like, misaligned, plan, folded in repeats:
        if is_like(a, b) and misaligned == (a.data_ptr() & 15, b.data_ptr() & 15):
            if plan.gpu is not None and plan.gpu != current_device():
                return None
            matrix = reinterpreted(a, *folded[0]) if folded else a
            fields = matrix, b, None, (), (), None, None, None, None, None, False
            (out,) = launched(plan, new_operands(fields))
            return reinterpreted(out, *folded[1]) if folded else out
    return None


def _key(a: Tensor, b: Tensor, kernel: str | None) -> Hashable:
    shape = a.shape
    return shape[0] and bucket_of(shape[0]) if len(shape) == 2 else shape, b.shape, kernel


def note(a: Any, b: Any, kernel: str | None, result: Tensor) -> None:
    """Prepare to repeat a call that gave this result, once its kind is seen for the second time."""
    if result.requires_grad or b.dim() != 2 or a is b or forward_ad_is_on():
        return
    kinds = winners.plans.dense  # a repeat that is made during a switch goes with the old ones
    if len(kinds) >= MAX_KINDS:
        kinds.clear()
    if (repeats := kinds.get(key := _key(a, b, kernel))) is None:
        kinds[key] = []
        return
    folds = a.dim() > 2
    if len(repeats) >= MAX_LAYOUTS or (folds and not a.is_contiguous()) or any_is_lazy((a, b)):
        return
    misaligned = a.data_ptr() & 15, b.data_ptr() & 15
    if not a.numel() or any(it.is_like(a, b) and it.misaligned == misaligned for it in repeats):
        return
    matrix = a.view(-1, a.shape[-1]) if folds else a
    plan = plan_for(Operands(matrix, b), "", kernel)
    if folds:
        layouts = (tuple(matrix.shape), matrix.stride()), (tuple(result.shape), result.stride())
        repeats.append(_Repeat(like_tensors((a, b), (a.shape, b.shape)), misaligned, plan, layouts))
    elif plan.whole_bucket:
        is_like = like_tensors((a, b), ((None, a.shape[1]), b.shape))
        repeats.append(_Repeat(is_like, misaligned, plan, None))
