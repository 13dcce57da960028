"""The ops as torch sees them, `gemmtune::mm` and `gemmtune::grouped_mm`, and their autograd.

An op is opaque, and picks its kernel when it is called. It carries its epilogue as JSON, and
returns a list with one tensor for each of the epilogue's outputs. A `Scaled` operand passes through
it as its values, with its scale among the last two arguments.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import flop_counter

from gemmtune.runtime import ahead, backward
from gemmtune.runtime.checks import PLAIN_TYPES, RAGGED_FORMS, check_frozen, check_not_sharded
from gemmtune.runtime.factors import Single, result_dtype
from gemmtune.runtime.launch import checked_call, empty_outputs, graph_for, run
from gemmtune.runtime.scaled import PACKED, Scaled, joined, parts
from gemmtune.torch_compat import (
    below_autograd,
    dispatch_modes,
    forward_ad_is_on,
    hidden_from_dynamo,
    ops_are_watched,
)

_library = torch.library.Library("gemmtune", "DEF")
_COMMON = "str epilogue, Tensor[] captures, float[] scalars, str? kernel"
_SCALES = "Tensor? a_scale=None, Tensor? b_scale=None"
_TAGS = (torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)
_library.define(f"mm(Tensor a, Tensor b, {_COMMON}, {_SCALES}) -> Tensor[]", tags=_TAGS)
_library.define(
    f"grouped_mm(Tensor a, Tensor b, Tensor offs, {_COMMON}, bool zero_tail, {_SCALES})"
    " -> Tensor[]",
    tags=_TAGS,
)
_mm, _grouped_mm = torch.ops.gemmtune.mm.default, torch.ops.gemmtune.grouped_mm.default


def product(
    a: Single,
    b: Single,
    offs: Tensor | None,
    kernel: str | None,
    epilogue: str = "",
    captures: Sequence[Tensor] = (),
    scalars: Sequence[float] = (),
    zero_tail: bool = False,
) -> list[Tensor]:
    """Run one of the ops, skipping the dispatcher where nothing in torch could tell."""
    if _needs_dispatcher(a, b, offs, captures):
        check_not_sharded([*parts(a), *parts(b), offs, *captures])
        return dispatch(a, b, offs, epilogue, captures, scalars, kernel, zero_tail)
    if _needs_autograd(a, b, captures):
        return _with_autograd(a, b, offs, epilogue, captures, scalars, kernel, zero_tail)
    return run(a, b, offs, epilogue, captures, scalars, kernel, zero_tail)


def runs_directly(a: Single, b: Single, offs: Tensor | None, captures: Sequence[Tensor]) -> bool:
    """Whether `product` needs neither the dispatcher nor autograd."""
    return not (_needs_dispatcher(a, b, offs, captures) or _needs_autograd(a, b, captures))


def _needs_dispatcher(
    a: Single, b: Single, offs: Tensor | None, captures: Sequence[Tensor]
) -> bool:
    if ops_are_watched():
        return True
    if type(a) not in PLAIN_TYPES or type(b) not in PLAIN_TYPES:
        for tensor in (*parts(a), *parts(b)):
            if tensor is not None and type(tensor) not in PLAIN_TYPES:
                return True
    for capture in captures:
        if type(capture) not in PLAIN_TYPES:
            return True
    return offs is not None and type(offs) not in PLAIN_TYPES


def _needs_autograd(a: Single, b: Single, captures: Sequence[Tensor]) -> bool:
    if torch.is_grad_enabled():
        if a.requires_grad or b.requires_grad:
            return True
        for capture in captures:
            if capture.requires_grad:
                return True
    return forward_ad_is_on()  # autograd refuses a tangent, where we would silently drop it


def dispatch(a: Single, b: Single, offs: Tensor | None, *options: Any) -> list[Tensor]:
    """Call `mm`, or `grouped_mm` if there are offsets, through torch's dispatcher."""
    epilogue, captures, scalars, kernel, zero_tail = options
    (a, a_scale), (b, b_scale) = parts(a), parts(b)
    common = epilogue, list(captures), list(scalars), kernel
    scales = () if a_scale is None and b_scale is None else (a_scale, b_scale)
    if offs is None:
        return _mm(a, b, *common, *scales)
    return _grouped_mm(a, b, offs, *common, zero_tail, *scales)


def _without_autograd(
    a: Single, b: Single, offs: Tensor | None, epilogue: str, captures: Sequence[Tensor], *rest: Any
) -> list[Tensor]:
    if not _needs_dispatcher(a, b, offs, captures):
        return run(a, b, offs, epilogue, captures, *rest)
    with below_autograd():
        return dispatch(a, b, offs, epilogue, captures, *rest)


def _with_autograd(
    a: Single, b: Single, offs: Tensor | None, epilogue: str, captures: Sequence[Tensor], *rest: Any
) -> list[Tensor]:
    wanted = (a.requires_grad or b.requires_grad, *[c.requires_grad for c in captures])
    saving = backward.saving_for(epilogue, result_dtype(a, b), wanted)
    tensors: Sequence[Tensor | None] = captures
    if scaled := type(a) is Scaled or type(b) is Scaled:
        check_frozen("a", a)
        check_frozen("b", b)
        (a, a_scale), (b, b_scale) = parts(a), parts(b)
        tensors = (*captures, a_scale, b_scale)
    outs = _Product.apply(a, b, offs, (saving, *rest, scaled), *tensors)
    return list(outs[: saving.user_outputs])


class _Product(torch.autograd.Function):
    """The autograd of both ops. Its backward pass runs the same ops.

    If either operand is scaled, both scales follow the captured tensors.
    """

    @staticmethod
    def forward(
        ctx: Any, a: Tensor, b: Tensor, offs: Tensor | None, options: Any, *captures: Tensor
    ) -> tuple[Tensor, ...]:
        saving, scalars, kernel, zero_tail, scaled = ctx.options = options
        left: Single = a
        right: Single = b
        scales: Sequence[Tensor] = ()
        if scaled:
            captures, scales = captures[:-2], captures[-2:]
            left, right = joined(a, scales[0]), joined(b, scales[1])
        text = saving.epilogue
        if offs is not None and not scaled:
            ahead.meet_product(a, b, offs, text, captures, kernel)
        outs = _without_autograd(left, right, offs, text, captures, scalars, kernel, zero_tail)
        ctx.set_materialize_grads(False)
        ctx.form = None if offs is None else RAGGED_FORMS[a.dim(), b.dim()]
        ctx.transposed = backward.is_transposed(a), backward.is_transposed(b)
        if text:
            stacked = a.dim() == b.dim() and (a.dim() == 3 or offs is not None)
            groups = (outs[0].shape[0],) if stacked else ()
            ctx.shapes = [(*groups, a.shape[-2], right.shape[-1]), *[c.shape for c in captures]]
            ctx.mark_non_differentiable(*backward.constant_outputs(saving, outs))
        ctx.dtype = result_dtype(a, b)
        needs_a, needs_b = ctx.needs_input_grad[:2]
        kept = saving.kept(outs, captures)
        ctx.save_for_backward(a if needs_b else None, b if needs_a else None, offs, *kept, *scales)
        return tuple(outs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        saving, scalars, kernel, _, scaled = ctx.options
        a, b, offs, *kept = ctx.saved_tensors
        if scaled:
            *kept, a_scale, b_scale = kept
            a = None if a is None else joined(a, a_scale)
            b = None if b is None else joined(b, b_scale)
        grad, capture_grads = grads[0], []

        def sum_groups(rows: Tensor) -> Tensor:
            """Sum [M, N] to [G, 1, N] as a product, which is deterministic and skips the tail."""
            ones, rows = rows.new_ones(rows.shape[0], 8).mT, backward.as_operand(rows, ragged=True)
            return product(ones, rows, offs, None)[0][:, :1]

        if saving.epilogue:
            grad, *capture_grads = backward.through_epilogue(
                saving,
                ctx.dtype,
                kept,
                grads,
                scalars,
                ctx.shapes,
                ctx.form,
                offs,
                kernel,
                sum_groups,
            )

        def multiply(x: Single, y: Single, transposed: bool) -> Tensor:
            """`x @ y`, laid out like its operand, so that `.grad` takes it with no copy."""
            if x.dtype != y.dtype and isinstance(x, Tensor) and isinstance(y, Tensor):  # plain fp8
                x, y = x.to(ctx.dtype), y.to(ctx.dtype)
            if transposed and y.dtype != PACKED:  # which can only be on the right
                return product(y.mT, x.mT, offs, kernel, zero_tail=True)[0].mT
            return product(x, y, offs, kernel, zero_tail=True)[0]

        grad_a = grad_b = None
        if grad is not None and (a is not None or b is not None):
            grad = backward.as_operand(grad, ragged=offs is not None)
            grad_a = None if b is None else multiply(grad, b.mT, ctx.transposed[0])
            grad_b = None if a is None else multiply(a.mT, grad, ctx.transposed[1])
        return grad_a, grad_b, None, None, *capture_grads, *[None] * (2 * scaled)


def _autograd_kernel(
    a: Single, b: Single, offs: Tensor | None, epilogue: str, captures: Sequence[Tensor], *rest: Any
) -> list[Tensor]:
    call = _with_autograd if _needs_autograd(a, b, captures) else _without_autograd
    return call(a, b, offs, epilogue, captures, *rest)


def _fake_kernel(
    a: Single, b: Single, offs: Tensor | None, epilogue: str, captures: Sequence[Tensor], *_: Any
) -> list[Tensor]:
    form, groups = checked_call(a, b, offs, epilogue, captures)
    return empty_outputs(form, groups, a, b, graph_for(epilogue, result_dtype(a, b)))


def _flops(a: Tensor, b: Tensor, *rest: Any, **_by_name: Any) -> int:
    """Count an op's FLOPs. The host cannot see the offsets, so the tail's rows count too."""
    batch = a.shape[0] if a.dim() == b.dim() == 3 else 1
    packed_along_n = b.dtype == PACKED and b.shape[-2] == a.shape[-1]
    return 2 * batch * a.shape[-2] * a.shape[-1] * b.shape[-1] * (2 if packed_along_n else 1)


def _adapted(kernel: Any, has_offsets: bool) -> Any:
    """Adapt a kernel with `run`'s arguments to an op's, whose defaults may be left out."""
    count = 6 if has_offsets else 4  # of the arguments between the operands and their scales

    def call(a: Any, b: Any, *rest: Any) -> list[Tensor]:
        if len(rest) > count:
            a_scale, b_scale, *_ = *rest[count:], None
            a, b, rest = joined(a, a_scale), joined(b, b_scale), rest[:count]
        return kernel(a, b, *rest) if has_offsets else kernel(a, b, None, *rest, False)

    return call


def _register() -> None:
    for name in ("mm", "grouped_mm"):
        adapt = functools.partial(_adapted, has_offsets=name == "grouped_mm")
        # After a graph break, Dynamo would go on to trace the frames that an op's call makes.
        _library.impl(name, hidden_from_dynamo(adapt(run)), "CompositeExplicitAutograd")
        _library.impl(name, hidden_from_dynamo(adapt(_autograd_kernel)), "Autograd")
        torch.library.register_fake(f"gemmtune::{name}", adapt(_fake_kernel), lib=_library)
    count_flops([torch.ops.gemmtune.mm, torch.ops.gemmtune.grouped_mm], _flops, raw=True)


def count_flops(packets: list[Any], formula: Any, raw: bool = False) -> None:
    """Register a FLOP formula, with any running counter too. It takes shapes, or `raw` tensors."""
    flop_counter.register_flop_formula(packets, get_raw=raw)(formula)
    # The first call imports this module, and a counter that is running has copied the formulas.
    for mode in dispatch_modes():
        counter = getattr(mode, "counter", None)
        if isinstance(counter, flop_counter.FlopCounterMode):
            for packet in packets:
                counter.flop_registry.setdefault(packet, flop_counter.flop_registry[packet])


_register()
