"""An epilogue graph as a Triton function.

Only fixed templates, integers and finite floats reach the source, so a graph from the network can
run nothing else.
"""

import functools
import linecache
from typing import Any

from gemmtune.core.epilogue import POINTWISE, Epilogue, Node
from gemmtune.core.keys import content_key

_HEADER = """\
import triton
import triton.language as tl

from gemmtune.kernels.tl.device.elementwise import (
    expm1, load_capture, log1p, narrow, sigmoid, tanh
)


@triton.jit
def epilogue(acc, place, captures, scalars, V: tl.constexpr):
"""

_TEMPLATES = {op: f"tl.{op}({{}})" for op in POINTWISE} | {
    "neg": "{} * -1.0",
    "log1p": "log1p({})",
    "expm1": "expm1({})",
    "tanh": "tanh({})",
    "sigmoid": "sigmoid({})",
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "minimum": "tl.minimum({}, {}, tl.PropagateNan.ALL)",
    "maximum": "tl.maximum({}, {}, tl.PropagateNan.ALL)",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "eq": "{} == {}",
    "ne": "{} != {}",
    "and": "{} & {}",
    "or": "{} | {}",
    "xor": "{} ^ {}",
    "not": "{} == 0",
    "float": "{}.to(tl.float32)",
    "where": "tl.where({}, {}, {})",
}


def _expression(graph: Epilogue, node: Node) -> str:
    args = [f"v{arg:d}" for arg in node.args]
    match node.op, node.index:
        case "acc", _:
            return "acc"
        case "capture", int(index):
            capture = graph.captures[index]
            axes = f"{capture.extent in ('column', 'full')}, {capture.extent in ('row', 'full')}"
            loaded = f"load_capture(captures[{index:d}], place, {axes}, V)"
            return f"{loaded} != 0" if capture.dtype == "bool" else f"{loaded}.to(tl.float32)"
        case "scalar", int(index):
            return f"tl.full((1, 1), scalars[{index:d}], tl.float32)"
        case "constant", _:
            return f"tl.full((1, 1), {node.value!r}, tl.float32)"
        case "cast", _:
            return f"narrow({args[0]}, tl.{node.dtype}, V).to(tl.float32)"
    return _TEMPLATES[node.op].format(*args)


def epilogue_source(graph: Epilogue) -> str:
    lines = [f"v{i} = {_expression(graph, node)}" for i, node in enumerate(graph.nodes)]
    results = (
        f"v{out.node:d}" if out.dtype == "bool" else f"narrow(v{out.node:d}, tl.{out.dtype}, V)"
        for out in graph.outputs
    )
    lines.append(f"return ({', '.join(results)},)")
    return _HEADER + "".join(f"    {line}\n" for line in lines)


@functools.cache
def epilogue_function(graph: Epilogue) -> Any:
    """The `triton.jit` function for a graph."""
    name = f"gemmtune_epilogue_{content_key(graph)}"
    source = epilogue_source(graph)
    # Triton reads a function's source through `inspect`, which looks in this cache.
    linecache.cache[f"{name}.py"] = (len(source), None, source.splitlines(True), f"{name}.py")
    scope: dict[str, Any] = {"__name__": name}
    exec(compile(source, f"{name}.py", "exec"), scope)
    return scope["epilogue"]
