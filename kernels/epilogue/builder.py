"""Building an epilogue graph with Python's arithmetic operators."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from gemmtune.core.dtypes import Dtype
from gemmtune.core.epilogue import Capture, Epilogue, Grain, Halves, Node, Output

COMMUTATIVE = ("add", "mul", "minimum", "maximum", "eq", "ne", "and", "or", "xor")


def remapped(output: Output, move: Callable[[int], int]) -> Output:
    """An output whose nodes are at the places that `move` gives for them."""
    first, *second = map(move, output.nodes)
    return dataclasses.replace(output, node=first, second=second[0] if second else None)


class Builder:
    """A growing list of nodes, in which equal ones are shared."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._places: dict[str, int] = {}

    def add(self, node: Node) -> "Value":
        place = self._places.setdefault(repr(node), len(self.nodes))  # 0.0 == -0.0, but not in text
        if place == len(self.nodes):
            self.nodes.append(node)
        return Value(self, place)

    def copy(self, node: Node, args: Iterable[int]) -> "Value":
        """Add a node like this one, on the operands at these places."""
        return self.add(dataclasses.replace(node, args=tuple(args)))

    def value(self, operand: "Operand") -> "Value":
        if isinstance(operand, Value):
            return operand
        return self.add(Node("constant", value=float(operand)))

    def number(self, number: float) -> "Value":
        """A constant that may be infinite, which a graph must write as a division by zero."""
        if math.isinf(number):
            return self.value(math.copysign(1, number))("div", 0)
        return self.value(number)

    def apply(self, op: str, *operands: "Operand") -> "Value":
        args = [self.value(operand).place for operand in operands]
        # Dynamo turns `row * acc` into `acc * row`, and both must be one graph.
        return self.add(Node(op, tuple(sorted(args) if op in COMMUTATIVE else args)))

    def needed(self, places: Iterable[int]) -> list[int]:
        """These places, and those of the nodes that they depend on, in order."""
        live = set(places)
        for place in reversed(range(len(self.nodes))):
            if place in live:
                live.update(self.nodes[place].args)
        return sorted(live)

    def finish(
        self, outputs: Sequence[tuple["Value", Dtype]], captures: Sequence[Capture], scalars: int
    ) -> Epilogue:
        """Build the graph of outputs that are each as large as the product."""
        return self.graph([Output(v.place, dtype) for v, dtype in outputs], captures, scalars)

    def graph(
        self,
        outputs: Sequence[Output],
        captures: Sequence[Capture],
        scalars: int,
        gate: Halves | None = None,
    ) -> Epilogue:
        """Build the graph of these outputs, with no node that they do not need."""
        places = self.needed(place for output in outputs for place in output.nodes)
        moved = {old: new for new, old in enumerate(places)}
        nodes = [self.nodes[place] for place in places]
        return Epilogue(
            tuple(dataclasses.replace(n, args=tuple(moved[arg] for arg in n.args)) for n in nodes),
            tuple(remapped(output, moved.__getitem__) for output in outputs),
            tuple(captures),
            scalars,
            gate,
        )


@dataclass(frozen=True, eq=False)
class Value:
    """A handle on a node. Operators add nodes, and `x("exp")` applies any other op."""

    builder: Builder
    place: int

    @property
    def node(self) -> Node:
        return self.builder.nodes[self.place]

    def __call__(self, op: str, *others: "Operand") -> "Value":
        return self.builder.apply(op, self, *others)

    def where(self, if_true: "Operand", if_false: "Operand") -> "Value":
        return self("where", if_true, if_false)

    def is_finite(self) -> "Value":
        return (self * 0)("eq", 0)

    def reduce(self, op: str, source: Grain, grain: Grain) -> "Value":
        return self.builder.add(Node(op, (self.place,), source=source, grain=grain))

    def __add__(self, other: "Operand") -> "Value":
        return self("add", other)

    def __sub__(self, other: "Operand") -> "Value":
        return self("sub", other)

    def __rsub__(self, other: float) -> "Value":
        return self.builder.apply("sub", other, self)

    def __mul__(self, other: "Operand") -> "Value":
        return self if other == 1 else self("mul", other)

    def __truediv__(self, other: "Operand") -> "Value":
        return self if other == 1 else self("div", other)

    def __rtruediv__(self, other: float) -> "Value":
        return self.builder.apply("div", other, self)

    def __neg__(self) -> "Value":
        return self("neg")

    def __lt__(self, other: "Operand") -> "Value":
        return self("lt", other)

    def __le__(self, other: "Operand") -> "Value":
        return self("le", other)

    def __gt__(self, other: "Operand") -> "Value":
        return self.builder.apply("lt", other, self)

    def __ge__(self, other: "Operand") -> "Value":
        return self.builder.apply("le", other, self)


Operand = Value | float
