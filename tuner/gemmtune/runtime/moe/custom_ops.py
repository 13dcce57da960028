"""The layer as torch sees it, `gemmtune::moe` and `gemmtune::moe_backward`, and its autograd.

Both ops are opaque, so no compiler saves more, or less, than the forward pass does.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gemmtune.runtime.checks import PLAIN_TYPES, check_frozen, check_not_sharded
from gemmtune.runtime.custom_ops import count_flops
from gemmtune.runtime.moe import ahead, repeats
from gemmtune.runtime.moe import layer as passes
from gemmtune.runtime.moe.backward import backward, empty_gradients
from gemmtune.runtime.moe.fallback import differentiable_gradients
from gemmtune.runtime.moe.plan import Options, checked_call
from gemmtune.runtime.moe.tensors import USUAL, Tensors, needed, weights_by_name
from gemmtune.runtime.scaled import joined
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
_LAST = ", ".join(f"Tensor? {name}=None" for name in Tensors._fields[USUAL:]) + ", int ep_size=1"
_TAGS = (torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)
_library.define(f"moe({_COMMON}, bool saving, {_LAST}) -> Tensor[]", tags=_TAGS)
_library.define(
    f"moe_backward({_COMMON}, Tensor grad, Tensor[] saved, bool[] needs, {_LAST}) -> Tensor[]",
    tags=_TAGS,
)
_moe, _moe_backward = torch.ops.gemmtune.moe.default, torch.ops.gemmtune.moe_backward.default


def layer(t: Tensors, options: Options) -> Tensor:
    """Run the layer's op, skipping the dispatcher where nothing in torch could tell."""
    if _needs_dispatcher(t):
        check_not_sharded(t)
        return _dispatch(_moe, t, options, False)[0]
    if _needs_autograd(t):
        return _with_autograd(t, options)[0]
    return repeats.forward(t, options, False)[0]


def layer_into(t: Tensors, options: Options, out: Tensor) -> Tensor:
    """`layer`, for a call that needs no gradient. Its last kernel writes to `out` if it can."""
    if _needs_dispatcher((*t, out)) or forward_ad_is_on():
        return out.copy_(layer(t, options))
    return _written(repeats.forward(t, options, False, out)[0], out)


def repeated_layer(t: Tensors, options: tuple[Any, ...], out: Tensor | None) -> Tensor | None:
    """The result of a call that repeats one which passed every check, or else `None`."""
    if ops_are_watched() or forward_ad_is_on():
        return None
    if (results := repeats.replay(t, options, False, out)) is None:
        return None
    return results[0] if out is None else _written(results[0], out)


def _written(result: Tensor, out: Tensor) -> Tensor:
    if result is not out:
        return out.copy_(result)
    torch.autograd.graph.increment_version(out)
    return out


def _dispatch(op: Any, t: Tensors, options: Options, *own: Any) -> list[Tensor]:
    """Call either op through torch's dispatcher, with its `own` arguments."""
    return op(*t[:USUAL], *options[:-1], *own, *t[USUAL:], options.ep_size)


def read_arguments(arguments: Sequence[Any]) -> tuple[Tensors, Options, Sequence[Any]]:
    """The inverse of `_dispatch`. The defaults at the end may be left out."""
    start = USUAL + len(Options._fields) - 1
    end = start + (1 if isinstance(arguments[start], bool) else 3)
    last = end + len(Tensors._fields) - USUAL
    t = Tensors(*arguments[:USUAL], *arguments[end:last])
    return t, Options(*arguments[USUAL:start], *arguments[last:]), arguments[start:end]


def _needs_dispatcher(tensors: Sequence[Tensor | None]) -> bool:
    if ops_are_watched():
        return True
    for tensor in tensors:  # noqa: SIM110
        if tensor is not None and type(tensor) not in PLAIN_TYPES:
            return True
    return False


def _needs_autograd(t: Sequence[Tensor | None]) -> bool:
    if torch.is_grad_enabled():
        for tensor in t:
            if tensor is not None and tensor.requires_grad:
                return True
    return forward_ad_is_on()  # autograd refuses a tangent, which we would drop


def _autograd_kernel(t: Tensors, options: Options, saving: bool) -> list[Tensor]:
    if _needs_autograd(t):
        return list(_with_autograd(t, options)[: None if saving else 1])
    return _without_autograd(t, options, saving)


def _with_autograd(t: Tensors, options: Options) -> tuple[Tensor, ...]:
    if t.w_up is None and t.gate_up_scale is None and t.down_scale is None:
        return _Layer.apply(options, *t[:USUAL])  # autograd takes time for each argument
    for name, values, scale in weights_by_name(t):
        check_frozen(name, joined(values, scale))
    return _Layer.apply(options, *t)


def _without_autograd(t: Tensors, options: Options, saving: bool) -> list[Tensor]:
    if not _needs_dispatcher(t):
        return repeats.forward(t, options, saving)
    with below_autograd():
        return _dispatch(_moe, t, options, saving)


class _Layer(torch.autograd.Function):
    """The layer's autograd. Its outputs after the first are only saved for the backward pass."""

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
            return (None,) * len(ctx.needs_input_grad)
        kept, needs = ctx.saved_tensors, ctx.needs_input_grad[1:]
        t, saved = Tensors(*kept[: len(needs)]), kept[len(needs) :]
        if torch.is_grad_enabled():  # as `create_graph` makes it
            found = differentiable_gradients(t, ctx.options, grad, needs)
        elif _needs_dispatcher((*kept, grad)):
            with below_autograd():
                found = _dispatch(_moe_backward, t, ctx.options, grad, saved, needs)
        else:
            found = backward(t, ctx.options, grad, saved, needs)
        gradients = iter(found)
        return None, *[next(gradients) if need else None for need in needs]


def _fake_forward(t: Tensors, options: Options, saving: bool) -> list[Tensor]:
    ahead.meet(t, options, saving)  # whatever the backend, our compiles overlap its own
    return passes.empty_results(t, checked_call(t, options), saving)


def _fake_backward(
    t: Tensors, options: Options, grad: Tensor, saved: Sequence[Tensor], needs: Sequence[bool]
) -> list[Tensor]:
    return empty_gradients(t, needs)


def _flops(*arguments: Any, **_by_name: Any) -> int:
    """Count either op's FLOPs. Ids that name no expert count too."""
    t, _options, (*_, last) = read_arguments(arguments)
    rows = t.x.shape[0] if t.expert_ids is None else t.expert_ids.numel()
    weights = joined(t.w_gate_up, t.gate_up_scale), joined(t.w_down, t.down_scale)
    up, down = (2 * rows * math.prod(weight.shape[1:]) for weight in weights)
    halves = 1 if t.w_up is None else 2
    if isinstance(last, bool):  # `saving`, of the forward op
        return halves * up + down
    needs = needed(last)
    products = halves * ("x" in needs) + ("w_gate_up" in needs) + ("w_up" in needs)
    return up * products + down * (1 + ("w_down" in needs))


def _grouped(kernel: Any) -> Any:
    """Adapt a kernel that takes `Tensors` and `Options` to an op's flat arguments."""

    def call(*arguments: Any) -> list[Tensor]:
        t, options, own = read_arguments(arguments)
        return kernel(t, options, *own)

    return call


def _register() -> None:
    for name, kernel, fake in (
        ("moe", repeats.forward, _fake_forward),
        ("moe_backward", backward, _fake_backward),
    ):
        _library.impl(name, hidden_from_dynamo(_grouped(kernel)), "CompositeExplicitAutograd")
        torch.library.register_fake(f"gemmtune::{name}", _grouped(fake), lib=_library)
    _library.impl("moe", hidden_from_dynamo(_grouped(_autograd_kernel)), "Autograd")
    count_flops([torch.ops.gemmtune.moe, torch.ops.gemmtune.moe_backward], _flops, raw=True)


_register()
