"""The layer as torch sees it, `gemmtune::moe` and `gemmtune::moe_backward`, and its autograd.

Both ops are opaque, so no compiler saves more, or less, than `layer.py` does.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gemmtune.core.errors import UnsupportedError
from gemmtune.runtime.checks import PLAIN_TYPES, check_not_sharded
from gemmtune.runtime.custom_ops import count_flops
from gemmtune.runtime.moe import layer as passes
from gemmtune.runtime.moe.checks import DIFFERENTIABLE, Tensors
from gemmtune.runtime.moe.plan import Options, checked_call
from gemmtune.torch_compat import (
    below_autograd,
    forward_ad_is_on,
    hidden_from_dynamo,
    ops_are_watched,
)

_library = torch.library.Library("gemmtune", "FRAGMENT")
_COMMON = (
    "Tensor x, Tensor w_gate_up, Tensor w_down, Tensor? expert_weights, Tensor? gate_up_bias, "
    "Tensor? down_bias, Tensor? expert_ids, Tensor? offs, "
    "str activation, float[] scalars, bool interleaved, str? kernel"
)
_TAGS = (torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)
_library.define(f"moe({_COMMON}, bool saving) -> Tensor[]", tags=_TAGS)
_library.define(
    f"moe_backward({_COMMON}, Tensor grad, Tensor[] saved, bool[] needs) -> Tensor[]", tags=_TAGS
)
_moe, _moe_backward = torch.ops.gemmtune.moe.default, torch.ops.gemmtune.moe_backward.default
_COUNT = len(Tensors._fields)


def layer(
    t: Tensors, activation: str, scalars: list[float], interleaved: bool, kernel: str | None
) -> Tensor:
    """The op, by the shortest way that nothing in torch can tell from the dispatcher."""
    options = (activation, scalars, interleaved, kernel)
    if _needs_dispatcher(t):
        check_not_sharded(t)
        return _moe(*t, *options, False)[0]
    return _autograd_kernel(t, options, False)[0]


def _needs_dispatcher(tensors: Sequence[Tensor | None]) -> bool:
    if ops_are_watched():
        return True
    for tensor in tensors:  # noqa: SIM110
        if tensor is not None and type(tensor) not in PLAIN_TYPES:
            return True
    return False


def _autograd_kernel(t: Tensors, options: Options, saving: bool) -> list[Tensor]:
    training = torch.is_grad_enabled() and any(v is not None and v.requires_grad for v in t)
    if training or forward_ad_is_on():  # autograd refuses a tangent, which we would drop
        return list(_Layer.apply(options, *t)[: None if saving else 1])
    return _without_autograd(t, options, saving)


def _without_autograd(t: Tensors, options: Options, saving: bool) -> list[Tensor]:
    if not _needs_dispatcher(t):
        return passes.forward(t, options, saving)
    with below_autograd():
        return _moe(*t, *options, saving)


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: Options, *tensors: Any) -> tuple[Tensor, ...]:
        out, *saved = _without_autograd(Tensors(*tensors), options, True)
        ctx.options = options
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*saved)
        ctx.save_for_backward(*tensors, *saved)
        return out, *saved

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * (1 + _COUNT)
        kept, needs = ctx.saved_tensors, ctx.needs_input_grad[1:]
        with torch.no_grad():
            t, saved, wanted = Tensors(*kept[:_COUNT]), kept[_COUNT:], needs[:DIFFERENTIABLE]
            if _needs_dispatcher((*kept, grad)):
                with below_autograd():
                    found = _moe_backward(*t, *ctx.options, grad, saved, wanted)
            else:
                found = passes.backward(t, ctx.options, grad, saved, wanted)
        if torch.is_grad_enabled():
            found = _Final.apply(len(found), *found, grad, *t)
        gradients = iter(found)
        return None, *[next(gradients) if need else None for need in needs]


class _Final(torch.autograd.Function):
    """The first `count` tensors, which depend on the rest in a way that has no gradient."""

    @staticmethod
    def forward(ctx: Any, count: int, *tensors: Any) -> tuple[Tensor, ...]:
        return tuple(tensor.detach() for tensor in tensors[:count])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        raise UnsupportedError("gemmtune.moe has no second derivative: use grouped_mm")


def _fake_forward(t: Tensors, options: Options, saving: bool) -> list[Tensor]:
    return passes.empty_results(t, checked_call(t, options), saving)


def _fake_backward(t: Tensors, options: Options, *others: Any) -> list[Tensor]:
    return passes.empty_gradients(t, others[-1])


def _flops(x: Any, w_gate_up: Any, w_down: Any, *others: Any, **_: Any) -> int:
    """From shapes. The host cannot see the ids, so those that name no expert count too."""
    ids, needs = others[3], others[-1]
    rows = x[0] if ids is None else ids[0] * ids[1]
    up, down = (2 * rows * weight[1] * weight[2] for weight in (w_gate_up, w_down))
    if isinstance(needs, bool):
        return up + down
    return up * (needs[0] + needs[1]) + down * (1 + needs[2])


def _grouped(kernel: Any) -> Any:
    """The kernel for an op's flat arguments."""
    return lambda *a: kernel(Tensors(*a[:_COUNT]), a[_COUNT : _COUNT + 4], *a[_COUNT + 4 :])


def _register() -> None:
    for name, kernel, fake in (
        ("moe", passes.forward, _fake_forward),
        ("moe_backward", passes.backward, _fake_backward),
    ):
        _library.impl(name, hidden_from_dynamo(_grouped(kernel)), "CompositeExplicitAutograd")
        torch.library.register_fake(f"gemmtune::{name}", _grouped(fake), lib=_library)
    _library.impl("moe", hidden_from_dynamo(_grouped(_autograd_kernel)), "Autograd")
    count_flops([torch.ops.gemmtune.moe, torch.ops.gemmtune.moe_backward], _flops)


_register()
