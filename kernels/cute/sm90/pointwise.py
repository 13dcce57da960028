"""The epilogue graph's pointwise ops."""

import math
import operator
from collections.abc import Callable
from typing import Any

import cutlass
from cutlass import Boolean, Float32, cute

from gemmtune.kernels.cute.sm90 import ptx


def _instruction(name: str) -> Callable[..., Float32]:
    """A function that applies one fp32 PTX instruction to its arguments."""

    def apply(*values: Float32) -> Float32:
        operands = ", ".join(f"${i}" for i in range(len(values) + 1))
        return ptx.asm(f"{name} {operands};", *values, results=[Float32], pure=True)

    return apply


_abs, _exp2, _log2 = map(_instruction, ("abs.f32", "ex2.approx.ftz.f32", "lg2.approx.f32"))
_reciprocal = _instruction("rcp.approx.ftz.f32")
exact_quotient = _instruction("div.rn.f32")


def _where(condition: Boolean, x: Float32, y: Float32) -> Float32:
    return Float32(cutlass.select_(condition, x, y))


def _exp(x: Float32) -> Float32:
    return _exp2(x * math.log2(math.e))


def _log(x: Float32) -> Float32:
    return _log2(x) * math.log(2)


def _sigmoid(x: Float32) -> Float32:
    return _reciprocal(1.0 + _exp2(x * -math.log2(math.e)))


# Near zero the direct forms of these three cancel, so a series takes over there.


def _tanh(x: Float32) -> Float32:
    series = x + x * x * x * (x * x * (2 / 15) - 1 / 3)
    return _where(_abs(x) < 0.125, series, 2.0 * _sigmoid(2.0 * x) - 1.0)


def _expm1(x: Float32) -> Float32:
    series = x + x * x * (0.5 + x * (1 / 6 + x * (1 / 24)))
    return _where(_abs(x) < 0.0625, series, _exp(x) - 1.0)


def _log1p(x: Float32) -> Float32:
    series = x + x * x * (x * (1 / 3 - x * 0.25) - 0.5)
    return _where(_abs(x) < 0.03125, series, _log(1.0 + x))


OPS: dict[str, Callable[..., Any]] = {
    "neg": _instruction("neg.f32"),
    "abs": _abs,
    "exp": _exp,
    "exp2": _exp2,
    "log": _log,
    "log2": _log2,
    "log1p": _log1p,
    "expm1": _expm1,
    "sqrt": _instruction("sqrt.approx.f32"),
    "rsqrt": _instruction("rsqrt.approx.f32"),
    "erf": lambda x: cute.math.erf(x),
    "tanh": _tanh,
    "sigmoid": _sigmoid,
    "floor": _instruction("cvt.rmi.f32.f32"),
    "ceil": _instruction("cvt.rpi.f32.f32"),
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": _instruction("div.full.f32"),
    "minimum": _instruction("min.NaN.f32"),
    "maximum": _instruction("max.NaN.f32"),
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
    "ne": lambda x, y: (x == y) ^ Boolean(True),
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": lambda x: x ^ Boolean(True),
    "float": lambda x: _where(x, Float32(1), Float32(0)),
    "where": _where,
}
