"""Torch's pointwise ops in terms of the graph's closed set.

A rule has its op's parameter names. It matches torch at NaN, and its derivative matches torch's at
the kinks: padding makes exact zeros common.
"""

import functools
import importlib.metadata
import math
from collections.abc import Callable

from gemmtune.kernels.epilogue.builder import Operand, Value

MAX_INTEGER_POWER = 64

Rule = Callable[..., Value]


class NoRuleError(Exception):
    """The op has a rule, but not for these arguments."""


def _unary(op: str) -> Rule:
    return lambda input: input(op)


def _binary(op: str) -> Rule:
    return lambda input, other: input(op, other)


def _div(input: Value, other: Value, rounding_mode: None = None) -> Value:
    if rounding_mode is not None:
        raise NoRuleError
    return input / other


def _pow(input: Value, exponent: float) -> Value:
    """A constant power, by multiplications if the exponent is an integer."""
    if isinstance(exponent, Value) or not math.isfinite(exponent):
        raise NoRuleError
    if exponent in (0.5, -0.5):
        return input("sqrt" if exponent > 0 else "rsqrt")
    if exponent != int(exponent):
        is_zero = input("eq", 0)
        power = (is_zero.where(1, input)("log2") * exponent)("exp2")
        return is_zero.where(0 if exponent > 0 else input.builder.number(math.inf), power)
    if abs(exponent) > MAX_INTEGER_POWER:
        raise NoRuleError
    if exponent <= 0:
        # The reciprocal comes first, or the gradient would overflow where torch's does not.
        return _pow(1 / input, -exponent) if exponent else _with_zero_gradient(1, input)
    if exponent == 1:
        return input
    half = _pow(input, exponent // 2)
    return half * half * input if exponent % 2 else half * half


@functools.cache
def clamp_passes_gradient_at_bound() -> bool:
    """Whether the installed torch's `clamp` gives an input that equals a bound all its gradient.

    From 2.14 on, that input gets none if the bound is a number, and half if it is a tensor.
    """
    major, minor = importlib.metadata.version("torch").split(".")[:2]
    return (int(major), int(minor)) < (2, 14)


def _clamp(input: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
    """`clamp`, with the installed torch's gradient at the bounds."""
    if min is None and max is None:
        raise NoRuleError
    passes = clamp_passes_gradient_at_bound()
    if min is not None:
        larger = input("maximum", min)
        input = (input >= min).where(input, larger) if passes else (input <= min).where(min, larger)
    if max is not None:
        less = input("minimum", max)
        input = (input <= max).where(input, less) if passes else (input >= max).where(max, less)
    return input


def _clamp_to_tensors(
    input: Value, min: Operand | None = None, max: Operand | None = None
) -> Value:
    """`clamp` with bounds that have gradients of their own."""
    if clamp_passes_gradient_at_bound():
        clamped = _clamp(input, min, max)
        if min is None or max is None:
            return clamped
        meet = input.builder.apply("eq", min, max)
        return meet("and", input < min).where(clamped("detach"), clamped)
    clamped = input if min is None else input("maximum", min)
    clamped = clamped if max is None else clamped("minimum", max)
    if min is None or max is None:
        return clamped
    pinned = (input < min).where(min, (input > max).where(max, input))
    return input.builder.apply("eq", min, max).where(pinned, clamped)


def _with_zero_gradient(value: Operand, input: Value) -> Value:
    """Make `value` give `input` a gradient of zeros, as in torch, where it would give none."""
    return (input < input).where(input, value)


def _hardtanh(input: Value, min_val: Operand = -1.0, max_val: Operand = 1.0) -> Value:
    return (input <= min_val).where(min_val, (input >= max_val).where(max_val, input))


def _hardsigmoid(input: Value) -> Value:
    return _hardtanh(input + 3, 0, 6) * (1 / 6)


def _gelu(input: Value, approximate: str = "none") -> Value:
    if approximate == "none":
        return input * 0.5 * ((input * math.sqrt(0.5))("erf") + 1)
    if approximate != "tanh":
        raise NoRuleError
    # (1 + tanh(z)) / 2 is sigmoid(2 z), which takes fewer instructions and does not cancel.
    scale = 2 * math.sqrt(2 / math.pi)
    return input * (input * (input * input * (0.044715 * scale) + scale))("sigmoid")


def _softplus(input: Value, beta: Operand = 1.0, threshold: Operand = 20.0) -> Value:
    scaled = input * beta
    linear = scaled > threshold
    # An overflow in the branch not taken would still make the gradient NaN.
    return linear.where(input, linear.where(0, scaled)("exp")("log1p") / beta)


def _elu(input: Value, alpha: Operand = 1.0) -> Value:
    positive = input > 0
    return positive.where(input, positive.where(0, input)("expm1") * alpha)


_SAME_NAME = "neg abs exp exp2 log log2 log1p expm1 sqrt rsqrt sin cos erf tanh sigmoid floor ceil"

# The result is a float, of the operands' promoted dtype.
ARITHMETIC: dict[str, Rule] = {op: _unary(op) for op in _SAME_NAME.split()} | {
    "add": lambda input, other, alpha=1: input + other * alpha,
    "sub": lambda input, other, alpha=1: input - other * alpha,
    "rsub": lambda input, other, alpha=1: other - input * alpha,
    "mul": _binary("mul"),
    "div": _div,
    "rdiv": lambda input, other: other / input,
    "addcmul": lambda input, tensor1, tensor2, value=1: input + tensor1 * value * tensor2,
    "reciprocal": lambda input: 1 / input,
    "square": functools.partial(_pow, exponent=2),
    "pow": _pow,
    "log10": lambda input: input("log2") * math.log10(2),
    "sign": lambda input: (input > 0).where(
        1, (input < 0).where(-1, _with_zero_gradient(0, input))
    ),
    "minimum": _binary("minimum"),
    "maximum": _binary("maximum"),
    "clamp": _clamp,
    "clamp_min": lambda input, min: _clamp(input, min=min),
    "clamp_max": lambda input, max: _clamp(input, max=max),
    "relu": lambda input: (input <= 0).where(0, input),
    "relu6": lambda input: _hardtanh(input, 0, 6),
    "leaky_relu": lambda input, negative_slope=0.01: (input > 0).where(
        input, input * negative_slope
    ),
    "hardtanh": _hardtanh,
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda input: input * _hardsigmoid(input),
    "elu": _elu,
    "gelu": _gelu,
    "silu": lambda input: input * input("sigmoid"),
    "softplus": _softplus,
    "mish": lambda input: input * _softplus(input)("tanh"),
    "logsigmoid": lambda input: -_softplus(-input),
}

CLAMPS_TO_TENSORS: dict[str, Rule] = {
    "clamp": _clamp_to_tensors,
    "clamp_min": lambda input, min: _clamp_to_tensors(input, min=min),
    "clamp_max": lambda input, max: _clamp_to_tensors(input, max=max),
}

# Floats in, a boolean out.
COMPARISONS: dict[str, Rule] = {op: _binary(op) for op in ("lt", "le", "eq", "ne")} | {
    "gt": lambda input, other: input > other,
    "ge": lambda input, other: input >= other,
    "isnan": lambda input: input("ne", input),
    "isfinite": lambda input: input.is_finite(),
}

# Booleans in and out.
LOGIC: dict[str, Rule] = {f"logical_{op}": _binary(op) for op in ("and", "or", "xor")} | {
    "logical_not": _unary("not")
}

# Under CUDA's autocast these return float32, whatever they are given.
AUTOCAST_TO_FLOAT32 = frozenset(
    ("exp", "expm1", "log", "log2", "log10", "log1p", "rsqrt", "softplus")
) | {"pow", "square", "reciprocal", "rdiv"}

# Other spellings: functions, methods and, without their underscores, operators.
ALIASES = {
    "absolute": "abs",
    "negative": "neg",
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "true_divide": "div",
    "truediv": "div",
    "rtruediv": "rdiv",
    "radd": "add",
    "rmul": "mul",
    "clip": "clamp",
    "special_expit": "sigmoid",
    "special_erf": "erf",
    "log_sigmoid": "logsigmoid",
    "invert": "logical_not",
    "bitwise_not": "logical_not",
} | {
    spelling: f"logical_{op}"
    for op in ("and", "or", "xor")
    for spelling in (op, f"r{op}", f"bitwise_{op}")
}
