"""The layer in separate ops: for calls that are left to torch, and for second derivatives."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import gelu, relu, silu

from gemmtune.kernels.epilogue.evaluate import evaluate, group_of_rows
from gemmtune.kernels.moe.activations import ALPHA, LIMIT, NAMES
from gemmtune.kernels.moe.sort import route_in_torch
from gemmtune.runtime.custom_ops import product
from gemmtune.runtime.factors import Factor, as_tensor
from gemmtune.runtime.moe.plan import Options
from gemmtune.runtime.moe.tensors import Tensors, down_of, gate_up_of, input_block, needed
from gemmtune.runtime.scaled import quantise
from gemmtune.runtime.sites import graph_of
from gemmtune.torch_compat.subclasses import grouped_mm_in_torch


def activated(h: Tensor, name: str, interleaved: bool) -> Tensor:
    """Apply a named activation in torch ops."""
    if name == "relu2":
        return relu(h).square()
    gate, up = (h[:, ::2], h[:, 1::2]) if interleaved else h.chunk(2, 1)
    return gated(gate, up, name)


def gated(gate: Tensor, up: Tensor, name: str) -> Tensor:
    if name == "clamped_swiglu":
        gate = gate.clamp(max=LIMIT)
        return gate * torch.sigmoid(gate * ALPHA) * (up.clamp(-LIMIT, LIMIT) + 1)
    if name == "swiglu":
        return silu(gate) * up
    return gelu(gate, approximate="tanh" if name == "geglu_tanh" else "none") * up


def stock_layer(
    t: Tensors,
    activation: str | Callable[[Tensor], Tensor],
    interleaved: bool,
    multiply: Callable[[Tensor, Tensor, Tensor], Tensor] = grouped_mm_in_torch,
) -> Tensor:
    """Compute the layer in differentiable torch ops, around the grouped GEMM `multiply`."""
    rows, offs, places = t.x, t.offs, None
    if t.expert_ids is not None:
        offs, (sources, places, *_) = route_in_torch(t.expert_ids, t.w_down.shape[0])
        rows = t.x[sources]
    assert offs is not None
    live = torch.arange(rows.shape[0], device=rows.device)[:, None] < offs[-1]

    def linear(inputs: Tensor, weight: Factor, bias: Tensor | None) -> Tensor:
        if block := input_block(weight):  # the gradient passes the rounding as it is
            exact = inputs.detach()
            inputs = (inputs - exact) + as_tensor(quantise(exact, (1, block)), inputs.dtype)
        # ATen leaves the tail unwritten, in the product and in its input's gradient.
        out = multiply(inputs.where(live, 0), as_tensor(weight, inputs.dtype).mT, offs)
        if bias is not None:
            out = out + bias[group_of_rows(offs, rows.shape[0])]
        return out.where(live, 0)

    h = linear(rows, gate_up_of(t), t.gate_up_bias)
    a = activated(h, activation, interleaved) if isinstance(activation, str) else activation(h)
    y, weights = linear(a.to(h.dtype), down_of(t), t.down_bias), t.expert_weights
    if weights is None:
        return y
    if places is None:
        return (y * weights[:, None].where(live, 0).float()).to(y.dtype)
    routed = places[..., None] >= 0
    terms = y[places].where(routed, 0) * weights[..., None].where(routed, 0).float()
    return terms.sum(1).to(y.dtype)


def differentiable_gradients(
    t: Tensors, options: Options, grad: Tensor, needs: Sequence[bool]
) -> list[Tensor]:
    """The needed gradients, with a graph of their own, from running the layer again unfused."""

    def traced(h: Tensor) -> Tensor:
        return evaluate(graph_of(options.activation), h.float(), (), options.scalars, None)[0]

    def multiply(a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
        return product(a, b, offs, None)[0]

    # The routing weights usually come from `x`, and a view's gradient leaves that path out.
    wanted = {name: getattr(t, name).view_as(getattr(t, name)) for name in needed(needs)}
    activation = options.activation if options.activation in NAMES else traced
    out = stock_layer(t._replace(**wanted), activation, options.interleaved, multiply)
    return list(torch.autograd.grad(out, list(wanted.values()), grad, create_graph=True))
