"""The backward pass of an epilogue, as another epilogue, so that it too is one kernel."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gemmtune.core.dtypes import Dtype
from gemmtune.core.epilogue import Capture, Epilogue, Node, Output
from gemmtune.kernels.epilogue.builder import Builder, Value


def _share(g: Value, wins: Value, tie: Value) -> Value:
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
    "float": lambda g, y, x: (None,),
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, -g),
    "mul": lambda g, y, a, b: (g * b, g * a),
    "div": lambda g, y, a, b: (g / b, -g * y / b),
    "minimum": lambda g, y, a, b: (_share(g, a < b, a("eq", b)), _share(g, b < a, a("eq", b))),
    "maximum": lambda g, y, a, b: (_share(g, a > b, a("eq", b)), _share(g, b > a, a("eq", b))),
    "where": lambda g, y, c, a, b: (None, c.where(g, 0), c.where(0, g)),
}


@dataclass(frozen=True)
class Derivative:
    """How to get the gradients of the product and of the captured tensors, before any sum.

    Its inputs are numbered: the product, the captured tensors, the outputs' gradients, then a mask
    of the live rows. `graph` takes input `reads[0]` as its accumulator and captures the rest of
    `reads`. Its outputs are numbered after the inputs. `results` gives a number for the product
    and for each captured tensor, or `None` where there is no gradient.
    """

    graph: Epilogue | None
    reads: tuple[int, ...]
    results: tuple[int | None, ...]


def derive(
    graph: Epilogue, dtype: Dtype, given: Sequence[bool], wanted: Sequence[bool], masked: bool
) -> Derivative:
    """`given` says which outputs have a gradient, and `wanted` which `results` are asked for.

    With `masked`, the captured tensors' gradients are zero outside the mask, even beside NaN.
    """
    builder = Builder()
    dtypes = [dtype, *(c.dtype for c in graph.captures), *(o.dtype for o in graph.outputs)]
    dtypes.append("bool")
    inputs = [builder.add(Node("capture", index=number)) for number in range(len(dtypes))]
    seeds = inputs[1 + len(graph.captures) : -1]
    gradients = _backpropagate(
        graph, inputs, [s if g else None for s, g in zip(seeds, given, strict=True)]
    )

    stored: dict[tuple[int, Dtype], int] = {}
    results: list[int | None] = []
    masked = masked and any(wanted[1:])
    for number, is_wanted in enumerate(wanted):
        gradient = gradients.get(inputs[number].place) if is_wanted else None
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
    read = {
        place for place in builder.needed([value for value, _ in outputs]) if place < len(inputs)
    }
    # The accumulator sets the outputs' shape, so it is the product or one of the gradients.
    source = 0 if 0 in read else seeds[list(given).index(True)].place
    reads = (source, *sorted(read - {source}))
    builder.nodes[source] = Node("acc")
    for index, place in enumerate(reads[1:]):
        builder.nodes[place] = Node("capture", index=index)
    captures = [Capture(dtypes[place], "full") for place in reads[1:]]
    return Derivative(builder.finish(outputs, captures, graph.scalars), reads, tuple(results))


def _backpropagate(
    graph: Epilogue, inputs: Sequence[Value], seeds: Sequence[Value | None]
) -> dict[int, Value]:
    """The gradient of each value, by its place in the builder."""
    builder = inputs[0].builder
    values: list[Value] = []
    for node in graph.nodes:
        if node.op in ("acc", "capture"):
            values.append(inputs[0 if node.index is None else 1 + node.index])
        else:
            args = tuple(values[arg].place for arg in node.args)
            values.append(builder.add(dataclasses.replace(node, args=args)))

    gradients: dict[int, Value] = {}

    def accumulate(place: int, term: Value | None) -> None:
        if term is not None:
            gradients[place] = gradients[place] + term if place in gradients else term

    for output, seed in zip(graph.outputs, seeds, strict=True):
        accumulate(values[output.node].place, seed)
    for place in reversed(range(len(builder.nodes))):
        node = builder.nodes[place]
        if node.args and place in gradients:
            operands = [Value(builder, arg) for arg in node.args]
            terms = _RULES[node.op](gradients[place], Value(builder, place), *operands)
            for arg, term in zip(node.args, terms, strict=True):
                accumulate(arg, term)
    return gradients


def with_product(graph: Epilogue, dtype: Dtype) -> tuple[Epilogue, int]:
    """The graph with the product among its outputs, for the backward pass, and which one it is.

    It is kept in bfloat16 only where rounding cannot move it across a kink, and never in float16,
    which could overflow on a product that the epilogue scales down.
    """
    kinked = any(
        node.op in ("lt", "le", "eq", "ne", "abs", "minimum", "maximum", "floor", "ceil")
        and not _is_sign_of_product(graph, node)
        for node in graph.nodes
    )
    kept: Dtype = "bfloat16" if dtype == "bfloat16" and not kinked else "float32"
    nodes = graph.nodes if Node("acc") in graph.nodes else (*graph.nodes, Node("acc"))
    output = Output(nodes.index(Node("acc")), kept)
    outputs = graph.outputs if output in graph.outputs else (*graph.outputs, output)
    return dataclasses.replace(graph, nodes=nodes, outputs=outputs), outputs.index(output)


def _is_sign_of_product(graph: Epilogue, node: Node) -> bool:
    return all(graph.nodes[arg] in (Node("acc"), Node("constant", value=0.0)) for arg in node.args)
