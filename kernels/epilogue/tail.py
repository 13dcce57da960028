"""What an epilogue makes of the tail: the rows, or columns, past a grouped product's last offset.

The product is unspecified there, and the GEMM kernels never visit it. But a mask, a fill or a
factor of zero gives the tail a value that the program may rely on. Where an epilogue may do that,
the tail gets what the epilogue makes of a product of zeros.

`axis` is the one that the offsets split: 0 for the rows, and 1 for the columns.
"""

import dataclasses
import functools

from gemmtune.core.epilogue import FINE, REDUCTIONS, WHOLE, Capture, Epilogue, Node
from gemmtune.kernels.epilogue.builder import Builder, Value
from gemmtune.kernels.epilogue.derivative import is_differentiable

AXES = {"ragged_m": 0, "ragged_n": 1}

_MOST_FILLED_COLUMNS = 128  # that one reduction spans: the fill kernel's tile must hold it
_NAN = "nan"
_OVERRULED = ("mul", "div", "minimum", "maximum")  # one operand can decide these alone


def _crosses(node: Node, axis: int) -> bool:
    """Whether the node is a reduction that combines the tail with other rows."""
    return (
        node.grain is not None
        and node.source is not None
        and (node.grain[axis] > node.source[axis])
    )


@functools.lru_cache(maxsize=1024)
def defines_tail(graph: Epilogue, axis: int) -> bool:
    """Whether an output or a reduction may be better defined in the tail than the product is.

    It is not if a product of NaN surely makes it NaN, and no factor may be a mask. `graph` is a
    site's, so it says which captured tensors vary along the axis.
    """
    states: list[str | bool | None] = []  # for a product of NaN: NaN, a truth value, or unknown
    may_mask: list[bool] = []
    for node in graph.nodes:
        given = [states[arg] for arg in node.args]
        if node.op == "capture":
            capture = graph.captures[node.index or 0]
            may_mask.append(capture.varies[axis] != WHOLE and not capture.per_group)
        else:
            is_zero = node.op == "constant" and node.value == 0
            may_mask.append(is_zero or any(may_mask[arg] for arg in node.args))
        if _crosses(node, axis) and given != [_NAN]:
            return True
        masks = any(may_mask[arg] and states[arg] != _NAN for arg in node.args)
        is_floor = node.op in ("minimum", "maximum") and any(
            graph.nodes[arg].op == "constant" for arg in node.args
        )
        overruled = node.op in _OVERRULED and masks and not is_floor
        states.append(None if overruled else _state_for_nan(node.op, given))
    return any(states[place] != _NAN for output in graph.outputs for place in output.nodes)


def _state_for_nan(op: str, given: list[str | bool | None]) -> str | bool | None:
    if op == "where":
        condition, if_true, if_false = given
        if condition is None:
            return if_true if if_true == if_false else None
        return if_true if condition else if_false
    if op in ("lt", "le", "eq", "ne"):
        return op == "ne" if _NAN in given else None
    if op == "not":
        return None if given[0] is None else not given[0]
    if op in ("and", "or"):
        deciding = op == "or"
        return deciding if deciding in given else None if None in given else not deciding
    return _NAN if op == "acc" or _NAN in given else None


def can_fill(graph: Epilogue, axis: int) -> bool:
    """Whether one small kernel can write the tail, which takes its rows to be independent."""
    if axis == 1:
        return graph.plain
    fits = graph.reach[1] <= _MOST_FILLED_COLUMNS
    return fits and graph.keeps_rows_apart and all(node.op != "rows" for node in graph.nodes)


def masks_tail(graph: Epilogue, axis: int) -> bool:
    """Whether a part of an output, or of a reduction's operand, may not depend on the product.

    Such a part of the tail has gradients and takes part in reductions, as in torch.
    """
    apart: list[bool] = []
    for node in graph.nodes:
        given = [apart[arg] for arg in node.args]
        if _crosses(node, axis) and given[0]:
            return True
        if node.op == "where":
            apart.append(given[0] and any(given[1:]))
        elif node.op in ("and", "or"):
            apart.append(any(given))
        else:
            masked = any(apart[arg] for arg in _mask_factors(graph, node))
            apart.append(masked or (node.op != "acc" and all(given)))
    return any(apart[place] for output in graph.outputs for place in output.nodes)


def _mask_factors(graph: Epilogue, node: Node) -> list[int]:
    """The operands of a multiplication that are booleans as floats."""
    return [arg for arg in node.args if node.op == "mul" and graph.nodes[arg].op == "float"]


def over_whole_axis(graph: Epilogue, axis: int) -> Epilogue:
    """The graph for a product whose last group has been stretched over the tail.

    It captures one more tensor, which is true before the real last offset. An element of the tail
    takes part in reductions and gradients only where it does not depend on the product. Raises
    `InputError` if that passes a graph's limits.
    """
    builder = Builder()
    live = builder.add(Node("capture", index=len(graph.captures)))
    values: list[Value] = []
    known: list[Value | None] = []  # where each value is defined; `None` is everywhere
    for node in graph.nodes:
        operands, given = [values[arg] for arg in node.args], [known[arg] for arg in node.args]
        if _crosses(node, axis) and given[0] is not None:
            identity = builder.number(REDUCTIONS[node.op][1])
            operands, given = [given[0].where(operands[0], identity)], [None]
        value = builder.add(dataclasses.replace(node, args=tuple(o.place for o in operands)))
        if node.op == "acc":
            value = live.where(value, 0)
        elif node.op == "capture" and _may_hold_nan(graph.captures[node.index or 0], axis):
            value = live("or", value("eq", value)).where(value, 0)
        values.append(value)
        known.append(live if node.op == "acc" else _known(graph, node, operands, given))

    def stored(place: int) -> int:
        value, where = values[place], known[place]
        return (value if where is None else where.where(value, value("detach"))).place

    outputs = []
    for output in graph.outputs:
        first, *rest = (
            stored(place) if is_differentiable(output) else values[place].place
            for place in output.nodes
        )
        outputs.append(dataclasses.replace(output, node=first, second=rest[0] if rest else None))
    mask = Capture("bool", "full", FINE if graph.plain else ((1, WHOLE), (WHOLE, 1))[axis])
    return builder.graph(outputs, [*graph.captures, mask], graph.scalars, graph.gate)


def _may_hold_nan(capture: Capture, axis: int) -> bool:
    return capture.dtype != "bool" and capture.varies[axis] == 1 and not capture.per_group


def _known(
    graph: Epilogue, node: Node, operands: list[Value], given: list[Value | None]
) -> Value | None:
    """Where a node is defined, from where its operands are."""
    if node.op == "where":
        condition = operands[0]
        if given[1] is None or given[2] is None or given[1].place != given[2].place:
            chosen = _both(_either(condition("not"), given[1]), _either(condition, given[2]))
            return _both(given[0], chosen)
    everywhere = functools.reduce(_both, given, None)
    if everywhere is not None and node.source and node.grain:
        return everywhere("float").reduce("min", node.source, node.grain)("ne", 0)
    factors = _mask_factors(graph, node)
    for arg, operand, where in zip(node.args, operands, given, strict=True):
        if where is None and (node.op in ("and", "or") or arg in factors):
            is_false = operand("eq", 0) if node.op == "mul" else operand("not")
            everywhere = _either(operand if node.op == "or" else is_false, everywhere)
    return everywhere


def _both(one: Value | None, other: Value | None) -> Value | None:
    if one is None or other is None or one.place == other.place:
        return one or other
    return one("and", other)


def _either(one: Value, other: Value | None) -> Value | None:
    return None if other is None else one("or", other)
