"""The serving engines' activations, as `moe` takes them."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import gelu, relu, silu

from gemmtune.core.errors import UnsupportedError
from gemmtune.kernels.moe.activations import ALPHA, LIMIT


class Activation(NamedTuple):
    """`function(min(gate, limit)) * (clamp(up, -limit, limit) + beta)`, or just `function`."""

    function: str = "silu"  # or "gelu", "gelu_tanh" or "relu2"
    gated: bool = True
    interleaved: bool = False  # the gate's rows are the even ones, and not the first half
    alpha: float = 1.0  # "silu" is `gate * sigmoid(alpha * gate)`
    beta: float = 0.0
    limit: float | None = None
    limits_result: bool = False  # the gate is `min(function(gate), limit)` instead


_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": silu,
    "gelu": gelu,
    "gelu_tanh": lambda h: gelu(h, approximate="tanh"),
    "relu2": lambda h: relu(h).square(),
}
NAMED = {
    Activation("silu"): "swiglu",
    Activation("gelu"): "geglu",
    Activation("gelu_tanh"): "geglu_tanh",
    Activation("silu", alpha=ALPHA, beta=1.0, limit=LIMIT): "clamped_swiglu",
    Activation("relu2", gated=False): "relu2",
}


@functools.cache
def for_moe(activation: Activation) -> tuple[str | Callable[[Tensor], Tensor], bool]:
    """The `activation` and `interleaved` of `moe`. A name is used where there is one."""
    if name := NAMED.get(activation._replace(interleaved=False)):
        return name, activation.interleaved and activation.gated
    name, gated, interleaved, alpha, beta, limit, limits_result = activation
    if name not in _FUNCTIONS:
        raise UnsupportedError(f"gemmtune does not know the activation {name!r}")
    if (alpha != 1 and name != "silu") or (not gated and (beta or limit is not None)):
        raise UnsupportedError(f"gemmtune does not know {activation}")
    function = _FUNCTIONS[name] if alpha == 1 else lambda h: h * torch.sigmoid(h * alpha)

    def with_gate(h: Tensor) -> Tensor:
        gate, up = (h[:, ::2], h[:, 1::2]) if interleaved else h.chunk(2, 1)
        if limit is None:
            gate = function(gate)
        else:
            up = up.clamp(-limit, limit)
            gate = (
                function(gate).clamp(max=limit)
                if limits_result
                else function(gate.clamp(max=limit))
            )
        return gate * (up + beta if beta else up)

    return with_gate if gated else function, False
