"""The epilogue graph: closed, typed data that says what happens to the accumulator.

Nodes are in evaluation order and refer to earlier ones by position. Every value is held as fp32,
or as a boolean, and is rounded only by `cast` and when it is stored as an output.
"""

from dataclasses import dataclass
from typing import Literal, get_args

from gemmtune.core.dtypes import Dtype
from gemmtune.core.errors import InputError

MAX_NODES = 256
MAX_OUTPUTS = 8
MAX_CAPTURES = 16

# Operand types, then the result type: "f" is a float and "b" a boolean.
_SIGNATURES = {
    "f>f": "neg abs exp exp2 log log2 log1p expm1 sqrt rsqrt sin cos erf tanh sigmoid floor ceil",
    "ff>f": "add sub mul div minimum maximum",
    "ff>b": "lt le eq ne",
    "bb>b": "and or xor",
    "b>b": "not",
    "b>f": "float",
    "bff>f": "where",
}
POINTWISE = {op: signature for signature, ops in _SIGNATURES.items() for op in ops.split()}

Extent = Literal["scalar", "row", "column", "full"]


@dataclass(frozen=True)
class Capture:
    """A tensor that the epilogue reads: [1, 1], a row [1, N], a column [M, 1], or [M, N]."""

    dtype: Dtype
    extent: Extent


@dataclass(frozen=True)
class Node:
    """One step: an op of `POINTWISE`, or one of these.

    `acc` is the product; `capture` and `scalar` read the run-time argument at `index`; `constant`
    is `value`; `cast` rounds its operand to `dtype`.
    """

    op: str
    args: tuple[int, ...] = ()
    index: int | None = None
    value: float | None = None
    dtype: Dtype | None = None


@dataclass(frozen=True)
class Output:
    """A node that is stored."""

    node: int
    dtype: Dtype


@dataclass(frozen=True)
class Epilogue:
    """A pointwise function of the product, captured tensors and `scalars` Python numbers."""

    nodes: tuple[Node, ...]
    outputs: tuple[Output, ...]
    captures: tuple[Capture, ...] = ()
    scalars: int = 0

    def __post_init__(self) -> None:
        for name, count, least, most in (
            ("nodes", len(self.nodes), 1, MAX_NODES),
            ("outputs", len(self.outputs), 1, MAX_OUTPUTS),
            ("captured tensors", len(self.captures), 0, MAX_CAPTURES),
            ("scalars", self.scalars, 0, MAX_NODES),
        ):
            if not least <= count <= most:
                raise InputError(f"an epilogue has {least} to {most} {name}, not {count}")
        types = ""
        for node in self.nodes:
            types += self._result_type(node, types)
        for output in self.outputs:
            if not 0 <= output.node < len(types) or types[output.node] != _type_of(output.dtype):
                raise InputError(f"epilogue output {output.node} is no node of type {output.dtype}")

    def _result_type(self, node: Node, earlier: str) -> str:
        where = f"epilogue node {len(earlier)} ({node.op[:40]!r})"
        operands, result = self._signature(node, where).split(">")
        if any(not 0 <= arg < len(earlier) for arg in node.args):
            raise InputError(f"{where} may only use earlier nodes")
        if "".join(earlier[arg] for arg in node.args) != operands:
            raise InputError(f"{where} has the wrong number or type of operands")
        return result

    def _signature(self, node: Node, where: str) -> str:
        match node:
            case Node("acc", _, None, None, None):
                return ">f"
            case Node("capture", _, int(index), None, None) if 0 <= index < len(self.captures):
                return ">" + _type_of(self.captures[index].dtype)
            case Node("scalar", _, int(index), None, None) if 0 <= index < self.scalars:
                return ">f"
            case Node("constant", _, None, float(value), None) if abs(value) < 3.4e38:
                return ">f"
            case Node("cast", _, None, None, "bfloat16" | "float16"):
                return "f>f"
            case Node(op, _, None, None, None) if op in POINTWISE:
                return POINTWISE[op]
        raise InputError(f"{where} is not a known op with valid attributes")

    @classmethod
    def identity(cls, dtype: Dtype) -> "Epilogue":
        """Store the product as it is."""
        return cls((Node("acc"),), (Output(0, dtype),))


def _type_of(dtype: str) -> str:
    if dtype not in get_args(Dtype):
        raise InputError(f"an epilogue cannot hold {dtype!r}: use one of {get_args(Dtype)}")
    return "b" if dtype == "bool" else "f"
