"""Reading the GEMMs of a post-grad graph, and saying why one is left to Inductor."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols

from gemmtune.compile.scaled_nodes import SCALED_NAMES, read_scaled, viewed_scales
from gemmtune.core.errors import UnsupportedError
from gemmtune.core.problem import Form, row_axis
from gemmtune.runtime.checks import checked_form
from gemmtune.runtime.devices import left_to_torch
from gemmtune.runtime.factors import Factor
from gemmtune.torch_compat import allows_tf32, is_static, surely
from gemmtune.torch_compat.compile import GROUPED_MM, aten, is_aten, op_name, value_of

REASON = "gemmtune_reason"  # in the meta of a GEMM's node: why it is left to Inductor

_PLAIN = (aten.mm.default, aten.bmm.default)
_BIASED = (aten.addmm.default, aten.baddbmm.default)
_NAMES = ("mm", "bmm", "addmm", "baddbmm", "_grouped_mm", *SCALED_NAMES)


@dataclass(frozen=True)
class GemmNode:
    """A GEMM of the graph, as `alpha * (a @ b) + beta * bias`.

    `operands` are the fake tensors that the op will get for `a` and `b`, and `scales` are
    theirs if they are quantised. `factors` multiply the product, before all else.
    """

    node: Node
    form: Form
    a: Node
    b: Node
    offs: Node | None
    operands: tuple[Tensor, Tensor]
    bias: Node | None = None
    alpha: float = 1
    beta: float = 1
    scales: tuple[Node, ...] = ()
    factors: tuple[Node, ...] = ()
    fast_accum: bool = False

    @property
    def value(self) -> Tensor:
        return self.node.meta["val"]

    @property
    def padded(self) -> bool:
        """Whether ATen's op demands groups that are padded, as `Site` says."""
        return bool(self.scales or self.factors) and self.form in ("ragged_k", "ragged_n")


def is_gemm(node: Node) -> bool:
    """Whether the node is one of ATen's GEMMs, whether or not gemmtune takes it."""
    return is_aten(node) and op_name(node) in _NAMES


def read_gemm(node: Node, all_dynamic: bool) -> GemmNode:
    """Read a GEMM's node. Raises `InputError`, with the reason, if Inductor should keep it."""
    arguments: list[Any] = list(node.args)
    offs, bias, alpha, beta = None, None, node.kwargs.get("alpha", 1), node.kwargs.get("beta", 1)
    scaled = read_scaled(node) if op_name(node) in SCALED_NAMES else None
    if scaled:
        arguments, offs, bias = [scaled.a, scaled.b], scaled.offs, scaled.bias
    elif node.target in _BIASED:
        bias = arguments.pop(0)
    elif node.target is GROUPED_MM:
        named: dict[str, Any] = dict(zip(("offs", "bias"), arguments[2:], strict=False))
        named |= node.kwargs
        if named.get("bias") is not None:
            raise UnsupportedError("it is a grouped GEMM with a bias")
        offs = named.get("offs")
    elif node.target not in _PLAIN:
        raise UnsupportedError(f"no kernel computes {node.target}")
    if not isinstance(alpha, int | float) or not isinstance(beta, int | float):
        raise UnsupportedError("its alpha or beta is not a constant")
    if alpha == 0:
        raise UnsupportedError("its alpha is 0, so torch may not read the product at all")
    a, b = arguments[:2]
    if not all(isinstance(value_of(n), Tensor) for n in (node, a, b, offs or a, bias or a)):
        raise UnsupportedError("an earlier pass left its shapes unknown")
    operands = _launchable(value_of(a)), _launchable(value_of(b))
    form, groups = checked_form(*operands, value_of(offs))
    _check_device(operands[0])
    _check_sizes(form, groups, *operands, all_dynamic)
    if form == "batched" and surely(operands[0].shape[2] == 1):
        raise UnsupportedError("it is a batch of outer products, with no sum to tune")
    views = viewed_scales(node, scaled, form) if scaled else ()
    scales, factors = ((), views) if form == "ragged_k" else (views, ())
    bias = bias if beta != 0 else None
    fast_accum = bool(scaled and scaled.fast_accum)
    return GemmNode(
        node, form, a, b, offs, operands, bias, alpha, beta, scales, factors, fast_accum
    )


def product_sizes(a: Factor, b: Factor) -> list[Any]:
    """M, N and K of `a @ b`."""
    return [a.shape[-2], b.shape[-1], a.shape[-1]]


def same_sizes(ours: Sequence[Any], theirs: Sequence[Any]) -> bool:
    """Whether two shapes are known to be equal, with no new guard."""
    return len(ours) == len(theirs) and all(
        surely(one == other) for one, other in zip(ours, theirs, strict=True)
    )


def same_layout(ours: Tensor, theirs: Tensor) -> bool:
    """Whether two tensors are known to have the same dtype, sizes and strides."""
    if ours.dtype != theirs.dtype or not same_sizes(ours.shape, theirs.shape):
        return False
    axes = zip(ours.shape, ours.stride(), theirs.stride(), strict=True)
    return all(surely(size == 1) or _same_stride(one, other) for size, one, other in axes)


def is_dense(tensor: Tensor) -> bool:
    """Whether the tensor is known to be contiguous."""
    expected: Any = 1
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True):
        if not (surely(size == 1) or _same_stride(stride, expected)):
            return False
        expected = expected * size
    return True


def _same_stride(one: Any, other: Any) -> bool:
    """Whether two strides are equal, but for the `Max(1, size)` that torch writes for a size."""
    if surely(one == other):
        return True
    if isinstance(one, int) or isinstance(other, int):
        return False
    return _without_floor(one.node.expr) == _without_floor(other.node.expr)


def _without_floor(stride: Any) -> Any:
    def is_floor(part: Any) -> bool:
        return type(part).__name__ == "Max" and len(part.args) == 2 and part.args[0] == 1

    return stride.replace(is_floor, lambda part: part.args[1]).expand()


def _last_is_major(operand: Tensor, tie: bool) -> bool:
    """Whether the last axis has stride 1. `tie` decides where the strides do not tell."""
    is_row, is_column = (surely(size == 1) for size in operand.shape[-2:])
    if not is_column and surely(operand.stride(-1) == 1):
        return True
    if not is_row and surely(operand.stride(-2) == 1):
        return False
    return tie if is_row == is_column else is_column


def _launchable(operand: Tensor) -> Tensor:
    """The operand, or a contiguous copy where cuBLAS would need one too."""
    axes = list(zip(operand.shape[-2:], operand.stride()[-2:], strict=True))
    has_major = any(surely(size == 1) or surely(stride == 1) for size, stride in axes)
    expanded = any(surely(stride == 0) and not surely(size == 1) for size, stride in axes)
    return operand if has_major and not expanded else operand.new_empty(operand.shape)


def _check_device(operand: Tensor) -> None:
    if not (operand.is_cpu or operand.is_cuda) or left_to_torch(operand.device):
        raise UnsupportedError(f"it runs on {operand.device}, for which there is no kernel")
    if operand.is_cuda and operand.dtype == torch.float32 and allows_tf32():
        raise UnsupportedError("it may use TF32, and gemmtune's float32 kernels do not")


def _check_sizes(form: Form, groups: Any, a: Tensor, b: Tensor, all_dynamic: bool) -> None:
    """Refuse a GEMM of which more than the rows may change: each new size would be a new site."""
    sizes = dict(zip(("M", "N", "K"), product_sizes(a, b), strict=True))
    a_major = "k" if _last_is_major(a, tie=form != "ragged_k") else "m"
    b_major = "n" if _last_is_major(b, tie=form == "ragged_k") else "k"
    rows = sizes.pop(row_axis(form, a_major, b_major).upper())
    # A weight's sizes do not change, even where they are symbols. Attention's do.
    is_weight = form.startswith("ragged") or (all_dynamic and form == "dense")
    for name, size in (sizes | {"group count": groups}).items():
        follows_rows = form == "dense" and free_symbols(size) & free_symbols(rows)
        if not is_static(size) and (free_unbacked_symbols(size) or follows_rows or not is_weight):
            raise UnsupportedError(f"its {name}, {size}, may change, and only the rows can")
