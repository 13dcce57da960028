"""The activations that have names. Each is an epilogue from the first product to one output."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from gemmtune.core.dtypes import InputDtype
from gemmtune.core.epilogue import Epilogue, Halves, Node, Output
from gemmtune.kernels.epilogue.builder import Builder, Value
from gemmtune.kernels.epilogue.decompositions import clamp_passes_gradient_at_bound

# The constants of gpt-oss's clamped SwiGLU.
ALPHA = 1.702
LIMIT = 7.0


def _gelu(x: Value) -> Value:
    return x * 0.5 * ((x * math.sqrt(0.5))("erf") + 1)


def _gelu_tanh(x: Value) -> Value:
    scale = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(z)) / 2 is sigmoid(2 z)
    return x * (x * (x * x * (0.044715 * scale) + scale))("sigmoid")


def _clamped_swiglu(gate: Value, up: Value, beyond: Callable[..., Value] = operator.gt) -> Value:
    """With `operator.ge` as `beyond`, an input that equals the limit has no gradient."""
    gate = beyond(gate, LIMIT).where(LIMIT, gate)
    up = beyond(up, LIMIT).where(LIMIT, beyond(-LIMIT, up).where(-LIMIT, up))
    return gate * (gate * ALPHA)("sigmoid") * (up + 1)


def _relu2(x: Value) -> Value:
    positive = (x <= 0).where(0, x)
    return positive * positive


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "swiglu": lambda gate, up: gate * gate("sigmoid") * up,
    "geglu": lambda gate, up: _gelu(gate) * up,
    "geglu_tanh": lambda gate, up: _gelu_tanh(gate) * up,
    "clamped_swiglu": _clamped_swiglu,
    "relu2": _relu2,
}
NAMES = tuple(_FUNCTIONS)
UNGATED = ("relu2",)


@functools.cache
def named_activation(
    name: str, interleaved: bool, dtype: InputDtype, to_differentiate: bool = False
) -> Epilogue:
    """The graph of a named activation.

    Only the one `to_differentiate` depends on torch's version.
    """
    builder, function = Builder(), _FUNCTIONS[name]
    if to_differentiate and function is _clamped_swiglu and not clamp_passes_gradient_at_bound():
        function = functools.partial(_clamped_swiglu, beyond=operator.ge)
    gate: Halves | None = None
    if name not in UNGATED:
        gate = "interleaved" if interleaved else "concatenated"
    parts = [builder.add(Node("acc", half=half)) for half in ((0, 1) if gate else (None,))]
    return builder.graph([Output(function(*parts).place, dtype)], (), 0, gate)
