"""The epilogues of the layer's GEMMs, from its activation f.

    up        H = X W1 + b1          stores A = f(H) and, for training, H
    down      Y = A W2 + b2          times the routing weight s, if no combine follows
    gradient  G = dY W2^T, loads H   stores dH = s G f'(H), s A, and the row sums of G A

The row sums are the routing weights' gradient, so neither Y nor A is kept. H is stored with its
halves concatenated, however the weights have them, since every kernel can read that.

Where W2 is quantised, `up` stores A quantised too: its e4m3 values, then their scales.
"""

import dataclasses
from collections.abc import Callable

from gemmtune.core.dtypes import E4M3, LARGEST, InputDtype
from gemmtune.core.epilogue import FINE, WHOLE, Capture, Epilogue, Halves, Node, Output
from gemmtune.core.scaling import LEAST_AMAX
from gemmtune.kernels.epilogue.autodiff import backpropagate
from gemmtune.kernels.epilogue.builder import Builder, Value

SUM_COLUMNS = 64  # in a part of a row's sum; every tile holds so many, whichever way it lies

_ROW_WEIGHTS = Capture("float32", "column")


def activation_block(depth: int) -> int:
    """How many columns of a GEMM's input share a scale, where its weights' cover `depth` of K.

    No tile holds a longer block, and no tensor core takes a shorter one.
    """
    return min(max(depth, 32), 128)


def up_graph(
    activation: Epilogue, dtype: InputDtype, biased: bool, saving: bool, block: int = 0
) -> Epilogue:
    """The up projection's epilogue. It stores the activation and, if `saving`, its input.

    With a `block`, it quantises the activation, with a scale for that many columns of a row.
    """
    builder, gate = Builder(), activation.gate

    def product(half: int | None) -> Value:
        acc = builder.add(Node("acc", half=half))
        return acc + builder.add(Node("capture", index=0, half=half)) if biased else acc

    activated = _applied(activation, builder, product)
    outputs = _quantised(activated, block) if block else [Output(activated.place, dtype)]
    if saving:
        outputs.append(_joined([product(h) for h in _halves(gate)], dtype, _as_saved(gate)))
    captures = [Capture(dtype, "row", halves=gate, per_group=True)] * biased
    return builder.graph(outputs, captures, activation.scalars, gate)


def down_graph(
    dtype: InputDtype, biased: bool, weighted: bool, quantised: bool = False
) -> Epilogue | None:
    """The down projection's epilogue, or `None` if the plain product is its result.

    The plain product of `quantised` operands is bfloat16.
    """
    builder = Builder()
    value = builder.add(Node("acc"))
    if biased:
        value += builder.add(Node("capture", index=0))
    if weighted:
        value *= builder.add(Node("capture", index=int(biased)))
    captures = [Capture(dtype, "row", per_group=True)] * biased + [_ROW_WEIGHTS] * weighted
    needed = captures or (quantised and dtype != "bfloat16")
    return builder.finish([(value, dtype)], captures, 0) if needed else None


def gradient_graph(
    activation: Epilogue, dtype: InputDtype, weighted: bool, in_parts: bool = False
) -> Epilogue:
    """The epilogue that takes the gradient back through the activation, from its saved input.

    With `in_parts`, it stores each row's sum in parts, which the combine that follows adds up.
    """
    builder, gate = Builder(), activation.gate
    acc = builder.add(Node("acc"))

    def saved(half: int | None) -> Value:
        return builder.add(Node("capture", index=0, half=half))

    def scaled(value: Value) -> Value:
        return value * builder.add(Node("capture", index=1)) if weighted else value

    found = backpropagate(activation, lambda n, half: scaled(acc) if n else saved(half), [True])
    activated = _applied(activation, builder, saved)
    outputs = [
        _joined([builder.value(found.get((0, half), 0)) for half in _halves(gate)], dtype, gate),
        Output(scaled(activated).place, dtype),
    ]
    if weighted:
        row = (1, SUM_COLUMNS if in_parts else WHOLE)
        outputs.append(Output((acc * activated).reduce("sum", FINE, row).place, "float32", row))
    captures = [Capture(dtype, "full", halves=_as_saved(gate))] + [_ROW_WEIGHTS] * weighted
    return builder.graph(outputs, captures, activation.scalars)


def _quantised(value: Value, block: int) -> list[Output]:
    """A value in e4m3, and its scales. It takes one division for each block."""
    grain, largest = (1, block), LARGEST[E4M3]
    amax = value("abs").reduce("max", FINE, grain)("maximum", LEAST_AMAX)
    values, scale = value * (largest / amax), amax * (1 / largest)
    return [Output(values.place, E4M3), Output(scale.place, "float32", grain)]


def _halves(gate: Halves | None) -> tuple[int | None, ...]:
    return (0, 1) if gate else (None,)


def _as_saved(gate: Halves | None) -> Halves | None:
    return "concatenated" if gate else None


def _joined(parts: list[Value], dtype: InputDtype, halves: Halves | None) -> Output:
    """An output made of one value, or of two halves."""
    return Output(parts[0].place, dtype, FINE, halves, parts[1].place if halves else None)


def _applied(activation: Epilogue, builder: Builder, read: Callable[[int | None], Value]) -> Value:
    """Copy the activation's nodes into `builder`, with `read(half)` in place of the product."""
    values: list[Value] = []
    for node in activation.nodes:
        copy = dataclasses.replace(node, args=tuple(values[arg].place for arg in node.args))
        values.append(read(node.half) if node.op == "acc" else builder.add(copy))
    return values[activation.outputs[0].node]
