"""The backward pass of an epilogue, as another epilogue, so that it too is one kernel."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gemmtune.core.dtypes import E8M0, FP4, QUANTISED, Dtype
from gemmtune.core.epilogue import (
    FINE,
    MX_SCALES,
    POINTWISE,
    REDUCTIONS,
    Capture,
    Epilogue,
    Grain,
    Node,
    Output,
)
from gemmtune.kernels.epilogue.builder import Builder, Value

_KINKED = {"lt", "le", "eq", "ne", "abs", "minimum", "maximum", "floor", "ceil", "max", "min"}
_KINKED |= set(MX_SCALES)
_NO_GRADIENT = {"detach", "float", *MX_SCALES}
_NO_GRADIENT |= {op for op, signature in POINTWISE.items() if signature.endswith("b")}
_LEAST_NORMAL = 2.0**-126


def _share(g: Value, wins: Value, tie: Value) -> Value:
    """An operand's gradient through `minimum` or `maximum`: all if it wins, half in a tie."""
    return wins.where(g, tie.where(g * 0.5, 0))


# From the gradient `g` of the result `y`, and the operands, to each operand's gradient.
_RULES: dict[str, Callable[..., tuple[Value | None, ...]]] = {
    "cast": lambda g, y, x: (g,),
    "neg": lambda g, y, x: (-g,),
    "abs": lambda g, y, x: ((x > 0).where(g, (x < 0).where(-g, 0)),),
    "exp": lambda g, y, x: (g * y,),
    "exp2": lambda g, y, x: (g * y * math.log(2),),
    "expm1": lambda g, y, x: (g * (y + 1),),
    "log": lambda g, y, x: (g / x,),
    "log2": lambda g, y, x: (g / (x * math.log(2)),),
    "log1p": lambda g, y, x: (g / (x + 1),),
    "sqrt": lambda g, y, x: (g / (y * 2),),
    "rsqrt": lambda g, y, x: (g * y * y * y * -0.5,),
    "sin": lambda g, y, x: (g * x("cos"),),
    "cos": lambda g, y, x: (-g * x("sin"),),
    "erf": lambda g, y, x: (g * (-(x * x))("exp") * (2 / math.sqrt(math.pi)),),
    "tanh": lambda g, y, x: (g * (1 - y * y),),
    "sigmoid": lambda g, y, x: (g * (y * (1 - y)),),
    "floor": lambda g, y, x: (g.builder.value(0),),
    "ceil": lambda g, y, x: (g.builder.value(0),),
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, -g),
    "mul": lambda g, y, a, b: (g * b, g * a),
    "div": lambda g, y, a, b: (g / b, -g * y / b),
    "minimum": lambda g, y, a, b: (_share(g, a < b, a("eq", b)), _share(g, b < a, a("eq", b))),
    "maximum": lambda g, y, a, b: (_share(g, a > b, a("eq", b)), _share(g, b > a, a("eq", b))),
    "where": lambda g, y, c, a, b: (None, c.where(g, 0), c.where(0, g)),
}


def _through_reduction(g: Value, y: Value, x: Value, node: Node) -> Value:
    """The gradient of a reduction's operand `x`. Equal extremes share it, as in `amax`."""

    def reduced(op: str, value: Value) -> Value:
        assert node.source is not None
        assert node.grain is not None
        return value.reduce(op, node.source, node.grain)

    if node.op == "sum":
        return g
    if node.op == "prod":
        return _through_product(g, x, reduced)
    is_extreme = x("eq", y)
    return is_extreme.where(g / reduced("sum", is_extreme("float")), 0)


def _through_product(g: Value, x: Value, reduced: Callable[[str, Value], Value]) -> Value:
    """Multiply `g` by the product of the factors other than `x`."""
    is_zero = x("eq", 0)
    nonzero = is_zero.where(1, x)
    product = reduced("prod", nonzero)
    # The others' product may be in range where the whole is not. Square roots have half the
    # exponent, and leave out a factor that is not finite.
    is_finite = x.is_finite()
    size = is_finite.where(nonzero, 1)("abs")
    scale = (size < _LEAST_NORMAL).where(2.0**16, 1)  # a GPU's `sqrt` may take a subnormal for 0
    root = (size * scale * scale)("sqrt") / scale
    root = (x < 0)("and", is_finite).where(-root, root)
    root_of_others = reduced("prod", root) / root
    left_out = is_finite.where(0, 1)
    in_range = product.is_finite()("and", product("abs") >= _LEAST_NORMAL)
    divides = in_range("or", reduced("sum", left_out) > left_out)
    gradient = g * divides.where(product / nonzero, root_of_others * root_of_others("abs"))
    # A zero counts as x + 1, so that it reaches the second derivative.
    counted = is_zero.where(x + 1, 0)
    zeros = reduced("sum", counted) - counted
    beside_one_zero = zeros("eq", 1)("and", gradient.is_finite())
    return zeros("eq", 0).where(gradient, beside_one_zero.where(gradient, 0) * (zeros - 1))


def is_differentiable(output: Output) -> bool:
    return output.dtype not in ("bool", E8M0, FP4)


def outputs_that_reach(graph: Epilogue, wanted: Sequence[bool]) -> tuple[bool, ...]:
    """For each output, whether it would require a gradient in torch.

    `wanted` says which inputs do: the product, then the captured tensors.
    """
    reaches: list[bool] = []
    for node in graph.nodes:
        if node.op in ("acc", "capture"):
            reaches.append(wanted[0 if node.index is None else 1 + node.index])
        else:
            reaches.append(node.op not in _NO_GRADIENT and any(reaches[arg] for arg in node.args))
    return tuple(
        is_differentiable(output) and any(reaches[place] for place in output.nodes)
        for output in graph.outputs
    )


@dataclass(frozen=True)
class Derivative:
    """How to get the gradients of the product and of the captured tensors, before any sum.

    Its inputs are numbered: the product, the captured tensors, the outputs' gradients, then a mask
    of the live rows. `graph` takes input `reads[0]` as its accumulator and captures the rest of
    `reads`. Its outputs are numbered after the inputs. `results` gives a number for the product
    and for each captured tensor, or `None` where there is no gradient.

    The graph of an epilogue that is not plain reads no mask, sums what is the same in every row or
    column, and has `None` for its accumulator if only the product's shape matters.
    """

    graph: Epilogue | None
    reads: tuple[int | None, ...]
    results: tuple[int | None, ...]


def derive(
    graph: Epilogue, dtype: Dtype, given: Sequence[bool], wanted: Sequence[bool], masked: bool
) -> Derivative:
    """Differentiate a graph, for the outputs that are `given` a gradient and the `wanted` inputs.

    With `masked`, the captured tensors' gradients are zero outside the mask, even beside NaN.
    """
    if not graph.plain:
        return _derive_shaped(graph, dtype, given, wanted)
    builder = Builder()
    dtypes = [dtype, *(c.dtype for c in graph.captures), *(o.dtype for o in graph.outputs)]
    dtypes.append("bool")
    inputs = [builder.add(Node("capture", index=number)) for number in range(len(dtypes))]
    seeds = inputs[1 + len(graph.captures) : -1]
    gradients = backpropagate(graph, lambda number, half: inputs[number], given)

    stored: dict[tuple[int, Dtype], int] = {}
    results: list[int | None] = []
    masked = masked and any(wanted[1:])
    for number, is_wanted in enumerate(wanted):
        gradient = gradients.get((number, None)) if is_wanted else None
        if gradient is None:
            results.append(None)
            continue
        is_input = gradient.node.op == "capture" and dtypes[gradient.place] == dtypes[number]
        if is_input and (number == 0 or not masked):
            results.append(gradient.place)
            continue
        # The product's gradient needs no mask, but with one it can share a bias's output.
        gradient = inputs[-1].where(gradient, 0) if masked else gradient
        results.append(
            len(inputs) + stored.setdefault((gradient.place, dtypes[number]), len(stored))
        )
    if not stored:
        return Derivative(None, (), tuple(results))

    outputs = [(Value(builder, place), out_dtype) for place, out_dtype in stored]
    read = {place for place in builder.needed(place for place, _ in stored) if place < len(inputs)}
    # The accumulator sets the outputs' shape, so it is the product or one of the gradients.
    source = 0 if 0 in read else seeds[list(given).index(True)].place
    reads = (source, *sorted(read - {source}))
    builder.nodes[source] = Node("acc")
    for index, place in enumerate(reads[1:]):
        builder.nodes[place] = Node("capture", index=index)
    captures = [Capture(dtypes[place], "full") for place in reads[1:]]
    return Derivative(builder.finish(outputs, captures, graph.scalars), reads, tuple(results))


def _derive_shaped(
    graph: Epilogue, dtype: Dtype, given: Sequence[bool], wanted: Sequence[bool]
) -> Derivative:
    """`derive`, for a graph with reductions, halves or blocks."""
    builder = Builder()
    tensors = [Capture(dtype, "full", FINE, graph.gate), *graph.captures]
    tensors += [Capture(o.dtype, "full", o.grain, o.halves) for o in graph.outputs]

    def read(number: int, half: int | None) -> Value:
        return builder.add(Node("capture", index=number, half=half))

    gradients = backpropagate(graph, read, given)
    outputs: list[Output] = []
    results: list[int | None] = []
    for number, (is_wanted, tensor) in enumerate(zip(wanted, tensors, strict=False)):
        found = [gradients.get((number, half)) for half in ((0, 1) if tensor.halves else (None,))]
        if not is_wanted or not any(found):
            results.append(None)
            continue
        results.append(len(tensors) + 1 + len(outputs))
        parts = [builder.value(gradient or 0).place for gradient in found]
        second = parts[1] if tensor.halves else None
        outputs.append(Output(parts[0], tensor.dtype, tensor.grain, tensor.halves, second))
    if not outputs:
        return Derivative(None, (), tuple(results))

    places = builder.needed(place for output in outputs for place in output.nodes)
    leaves = {place: node for place in places if (node := builder.nodes[place]).op == "capture"}
    numbers = {node.index or 0 for node in leaves.values()}
    reads = sorted(numbers - {0})
    for place, node in leaves.items():
        index = reads.index(node.index) if node.index else None
        builder.nodes[place] = Node("capture" if node.index else "acc", index=index, half=node.half)
    backward = builder.graph(outputs, [tensors[n] for n in reads], graph.scalars, graph.gate)
    return Derivative(backward, (0 if 0 in numbers else None, *reads), tuple(results))


def backpropagate(
    graph: Epilogue, read: Callable[[int, int | None], Value], given: Sequence[bool]
) -> dict[tuple[int, int | None], Value]:
    """Build each input's gradient, keyed by the number and half with which `read` fetches it."""
    builder = read(0, None).builder
    leaves = {
        place: (0 if node.index is None else 1 + node.index, node.half)
        for place, node in enumerate(graph.nodes)
        if node.op in ("acc", "capture")
    }
    values: list[Value] = []
    for place, node in enumerate(graph.nodes):
        args = [values[arg].place for arg in node.args]
        values.append(read(*leaves[place]) if place in leaves else builder.copy(node, args))

    terms: dict[int, dict[Grain, Value]] = {}

    def accumulate(place: int, grain: Grain, term: Value | None) -> None:
        if term is not None:
            held = terms.setdefault(place, {})
            held[grain] = held[grain] + term if grain in held else term

    for number, output in enumerate(graph.outputs):
        for half, place in enumerate(output.nodes if given[number] else ()):
            seed = read(1 + len(graph.captures) + number, half if output.halves else None)
            accumulate(place, output.grain, seed)
    gradients: dict[tuple[int, int | None], Value] = {}
    for place in reversed(range(len(graph.nodes))):
        node, own = graph.nodes[place], graph.grains[place]
        if place not in terms:
            continue
        # A value that was repeated gets the sum of its copies' gradients.
        sums = [t if at == own else t.reduce("sum", at, own) for at, t in terms[place].items()]
        gradient = sum(sums[1:], sums[0])
        operands = [values[arg] for arg in node.args]
        if place in leaves:
            earlier = gradients.get(leaves[place])
            gradients[leaves[place]] = earlier + gradient if earlier else gradient
        elif node.op in REDUCTIONS:
            term = _through_reduction(gradient, values[place], operands[0], node)
            accumulate(node.args[0], node.source or FINE, term)
        elif power := _as_power(graph, node):
            # By the chain rule, the power itself would overflow before it is divided by its base.
            base, logarithm, exponent = power
            accumulate(
                base, own, gradient * ((values[logarithm] * (exponent - 1))("exp2") * exponent)
            )
        elif node.args and node.op not in _NO_GRADIENT:
            found = _RULES[node.op](gradient, values[place], *operands)
            for arg, each in zip(node.args, found, strict=True):
                accumulate(arg, own, each)
    return gradients


def _as_power(graph: Epilogue, node: Node) -> tuple[int, int, float] | None:
    """Match `exp2(log2(x) * c)`, and return the places of x and of its logarithm, and c."""
    if node.op != "exp2" or (scaled := graph.nodes[node.args[0]]).op != "mul":
        return None
    for first, second in (scaled.args, scaled.args[::-1]):
        logarithm, exponent = graph.nodes[first], graph.nodes[second]
        if logarithm.op == "log2" and exponent.op == "constant" and exponent.value:
            return logarithm.args[0], first, exponent.value
    return None


def with_product(graph: Epilogue, dtype: Dtype) -> tuple[Epilogue, int]:
    """Add the product to a graph's outputs, for the backward pass. Also return its index.

    It is kept in bfloat16 only where rounding cannot move it across a kink, and never in float16,
    which could overflow on a product that the epilogue scales down.
    """
    kinked = any(
        node.dtype in QUANTISED or (node.op in _KINKED and not _is_sign_of_product(graph, node))
        for node in graph.nodes
    )
    kept: Dtype = "bfloat16" if dtype == "bfloat16" and not kinked else "float32"
    parts = [Node("acc", half=half) for half in ((0, 1) if graph.gate else (None,))]
    nodes = (*graph.nodes, *(part for part in parts if part not in graph.nodes))
    second = nodes.index(parts[1]) if graph.gate else None
    output = Output(nodes.index(parts[0]), kept, FINE, graph.gate, second)
    outputs = graph.outputs if output in graph.outputs else (*graph.outputs, output)
    return dataclasses.replace(graph, nodes=nodes, outputs=outputs), outputs.index(output)


def _is_sign_of_product(graph: Epilogue, node: Node) -> bool:
    """Whether a node's kink lies where the product is 0, which no rounding crosses."""
    operands = [graph.nodes[arg] for arg in node.args]
    zero = Node("constant", value=0.0)
    compared = node.op in ("abs", "minimum", "maximum", "lt", "le", "eq", "ne")
    halves = sum(operand.op == "acc" for operand in operands)
    return compared and halves <= 1 and all(o.op == "acc" or o == zero for o in operands)
