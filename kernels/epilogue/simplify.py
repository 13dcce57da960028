"""Simplifies a graph to the same outputs in fewer instructions. Its gradient may differ."""

import dataclasses
import functools
from collections.abc import Sequence

from gemmtune.core.dtypes import LARGEST
from gemmtune.core.epilogue import Epilogue, Node, Output
from gemmtune.kernels.epilogue.builder import Builder, remapped


def _as_extreme(node: Node, nodes: Sequence[Node]) -> Node:
    """Turn the `where` that a clamp or ReLU is traced as into one `minimum` or `maximum`."""
    if node.op != "where" or nodes[node.args[0]].op != "le":
        return node
    (low, high), (if_true, if_false) = nodes[node.args[0]].args, node.args[1:]
    other = nodes[if_false]
    if sorted(other.args) == sorted((low, high)):
        chosen = {"maximum": high, "minimum": low}.get(other.op)
        return other if chosen == if_true else node
    # The choice would pass over a bound of NaN, but a constant is never that.
    if nodes[if_true].op == "constant" and {if_true, if_false} == {low, high}:
        return Node("maximum" if if_true == high else "minimum", (low, high))
    return node


def _unclamped(place: int, dtype: str | None, nodes: Sequence[Node]) -> int:
    """Skip the clamps of a node that saturation to `dtype` would repeat."""
    node = nodes[place]
    if dtype not in LARGEST or node.op not in ("minimum", "maximum"):
        return place
    limit = Node("constant", value=LARGEST[dtype] * (1 if node.op == "minimum" else -1))
    others = [arg for arg in node.args if nodes[arg] != limit]
    return _unclamped(others[0], dtype, nodes) if len(others) == 1 else place


@functools.lru_cache(maxsize=1024)
def shortened(graph: Epilogue) -> Epilogue:
    """Simplify a graph's clamps."""
    builder = Builder()
    moved: list[int] = []
    for node in graph.nodes:
        args = tuple(_unclamped(moved[arg], node.dtype, builder.nodes) for arg in node.args)
        node = _as_extreme(dataclasses.replace(node, args=args), builder.nodes)
        moved.append(builder.add(node).place)

    def stored(output: Output) -> Output:
        return remapped(output, lambda n: _unclamped(moved[n], output.dtype, builder.nodes))

    outputs = [stored(output) for output in graph.outputs]
    return builder.graph(outputs, graph.captures, graph.scalars, graph.gate)
