"""An epilogue graph on one element of the accumulator, unrolled as the kernel is traced."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from gemmtune.core.dtypes import ITEM_BYTES
from gemmtune.core.epilogue import Epilogue, Node
from gemmtune.kernels.cute.device import ptx
from gemmtune.kernels.cute.device.shared import Tile


def _instruction(name: str) -> Callable[..., Float32]:
    def apply(*values: Float32) -> Float32:
        operands = ", ".join(f"${i}" for i in range(len(values) + 1))
        return ptx.asm(f"{name} {operands};", *values, results=[Float32], pure=True)

    return apply


_abs, _exp2, _log2 = map(_instruction, ("abs.f32", "ex2.approx.ftz.f32", "lg2.approx.f32"))
_reciprocal = _instruction("rcp.approx.ftz.f32")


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


_OPS: dict[str, Callable[..., Any]] = {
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


def _widen(bits: Int32, dtype: str) -> Float32 | Boolean:
    if dtype == "bool":
        return bits != 0
    text = {
        "float32": "mov.b32 $0, $1;",
        "bfloat16": "shl.b32 $0, $1, 16;",
        "float16": "{ .reg .b16 low, high; mov.b32 {low, high}, $1; cvt.f32.f16 $0, low; }",
    }[dtype]
    return ptx.asm(text, bits, results=[Float32], pure=True)


class Evaluator:
    """Loads are pure, so the compiler merges those that the elements of a row or column share."""

    def __init__(
        self,
        graph: Epilogue,
        captures: Sequence[Int64],
        scalars: Sequence[Float32],
        tile: Tile,
        n: Int32,
        grouped: bool,
    ) -> None:
        self._graph, self._captures, self._scalars = graph, captures, scalars
        self._tile, self._n, self._grouped = tile, n, grouped

    def __call__(self, acc: Float32, row: Int32, column: Int32) -> list[Float32]:
        """Each output's value at this place."""
        values: list[Any] = []
        for node in self._graph.nodes:
            args = [values[arg] for arg in node.args]
            values.append(acc if node.op == "acc" else self._value(node, args, row, column))
        return [values[output.node] for output in self._graph.outputs]

    def _value(self, node: Node, args: list[Any], row: Int32, column: Int32) -> Any:
        match node.op, node.index:
            case "capture", int(index):
                return self._load(index, row, column)
            case "scalar", int(index):
                return self._scalars[index]
            case "constant", _:
                return Float32(node.value)
            case "cast", _:
                return _widen(ptx.pack(args[0], args[0], str(node.dtype)), str(node.dtype))
        return _OPS[node.op](*args)

    def _load(self, index: int, row: Int32, column: Int32) -> Float32 | Boolean:
        capture = self._graph.captures[index]
        base, group_stride, row_stride = self._captures[4 * index : 4 * index + 3]
        offset = Int64(self._tile.group) * group_stride if self._grouped else Int64(0)
        inside = Boolean(True)
        if capture.extent in ("column", "full"):
            offset, inside = offset + Int64(row) * row_stride, inside & (row < self._tile.m1)
        if capture.extent in ("row", "full"):
            offset, inside = offset + Int64(column), inside & (column < self._n)
        size = ITEM_BYTES[capture.dtype]
        return _widen(ptx.load_global(base + offset * size, inside, 8 * size), capture.dtype)
