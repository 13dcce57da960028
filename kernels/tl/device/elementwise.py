"""What generated epilogues call, beyond `triton.language` itself."""

import triton
import triton.language as tl


@triton.jit
def _larger(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.maximum(x, y, tl.PropagateNan.ALL)


@triton.jit
def _smaller(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.minimum(x, y, tl.PropagateNan.ALL)


@triton.jit
def _times(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x * y


@triton.jit
def combine(x: tl.tensor, AXIS: tl.constexpr, OP: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    """Reduce along an axis, keeping it with size 1, and propagating NaN."""
    if OP == "sum":
        y = tl.sum(x, AXIS)
    elif OP == "prod" and V.interpreted:
        # There, a reduction of one's own runs element by element.
        last = tl.cumsum(tl.full(x.shape, 1, tl.int32), AXIS) == x.shape[AXIS]
        y = tl.sum(tl.where(last, tl.cumprod(x, AXIS), 0.0), AXIS)
    elif OP == "prod":
        y = tl.reduce(x, AXIS, _times)
    elif V.interpreted:
        # Only these are quick there, and they pass over NaN.
        y = tl.max(x, AXIS) if OP == "max" else tl.min(x, AXIS)
        y = tl.where(tl.sum((x != x).to(tl.int32), AXIS) > 0, float("nan"), y)
    elif OP == "max":
        y = tl.reduce(x, AXIS, _larger)
    else:
        y = tl.reduce(x, AXIS, _smaller)
    return tl.expand_dims(y, AXIS)


@triton.jit
def narrow(x: tl.tensor, DTYPE: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    """Round fp32 to the nearest value of `DTYPE`, ties to even."""
    if V.interpreted and DTYPE == tl.bfloat16:
        # The interpreter truncates.
        bits = x.to(tl.uint32, bitcast=True)
        rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        y = tl.where(x != x, 0x7FC0, rounded).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        y = x.to(DTYPE)
    return y


@triton.jit
def _instruction(TEXT: tl.constexpr, x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(TEXT, "=f,f", [x], tl.float32, is_pure=True, pack=1)


@triton.jit
def sigmoid(x: tl.tensor, V: tl.constexpr) -> tl.tensor:
    if V.interpreted:
        y = 1.0 / (1.0 + tl.exp(-x))
    else:
        # Triton's `exp` and division spend most of their instructions on subnormals.
        power = _instruction("ex2.approx.ftz.f32 $0, $1;", x * -1.4426950408889634)
        y = _instruction("rcp.approx.ftz.f32 $0, $1;", 1.0 + power)
    return y


@triton.jit
def quick_sigmoid(x: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """A sigmoid within 2^-12, with one special-function instruction where `sigmoid` has two."""
    if V.interpreted:
        y = sigmoid(x, V)
    else:
        y = _instruction("tanh.approx.f32 $0, $1;", x * 0.5) * 0.5 + 0.5
    return y


# Near zero the direct forms of these three cancel, so a series takes over there.


@triton.jit
def tanh(x: tl.tensor, V: tl.constexpr) -> tl.tensor:
    series = x + x * x * x * (x * x * (2.0 / 15.0) - 1.0 / 3.0)
    return tl.where(tl.abs(x) < 0.125, series, 2.0 * sigmoid(2.0 * x, V) - 1.0)


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    series = x + x * x * (0.5 + x * (1.0 / 6.0 + x * (1.0 / 24.0)))
    return tl.where(tl.abs(x) < 0.0625, series, tl.exp(x) - 1.0)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    series = x + x * x * (x * (1.0 / 3.0 - x * 0.25) - 0.5)
    return tl.where(tl.abs(x) < 0.03125, series, tl.log(1.0 + x))
