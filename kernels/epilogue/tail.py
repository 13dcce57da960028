"""What an epilogue makes of the tail: the rows, or columns, past a grouped product's last offset.

The product is unspecified there, and the GEMM kernels never visit it. There are two rules:

- Values. Unless the outputs are as unspecified as the product, the tail gets what the epilogue
  makes of zeros: `defines_tail`.
- Reductions and gradients. A row of the tail takes part only if a mask has replaced all of it:
  `masks_tail` says whether one may, and `over_whole_axis` works out where as it runs.

`axis` is the one that the offsets split: 0 for the rows, and 1 for the columns.
"""

import functools

from gemmtune.core.epilogue import FINE, REDUCTIONS, WHOLE, Capture, Epilogue, Node, Output
from gemmtune.kernels.epilogue.autodiff import is_differentiable
from gemmtune.kernels.epilogue.builder import Builder, Value, remapped

AXES = {"ragged_m": 0, "ragged_n": 1}

_MOST_FILLED_COLUMNS = 128  # that one reduction spans: the fill kernel's tile must hold it
_ROW_GRAINS = ((1, WHOLE), (WHOLE, 1))  # by axis, that of one value for each row
_NAN = "nan"


def _crosses(node: Node, axis: int) -> bool:
    """Whether the node is a reduction that combines the tail with other rows."""
    return bool(node.grain and node.source and node.grain[axis] > node.source[axis])


@functools.lru_cache(maxsize=1024)
def defines_tail(graph: Epilogue, axis: int) -> bool:
    """Whether an output or a reduction may be better defined in the tail than the product is.

    It is not if a product of NaN surely makes it NaN, and it reads no tensor with a value for each
    row, which could be a mask of zeros or of infinities. `graph` is a site's, which knows that.
    """
    if any(c.varies[axis] != WHOLE and not c.per_group for c in graph.captures):
        return True
    states: list[str | bool | None] = []  # for a product of NaN: NaN, a truth value, or unknown
    for node in graph.nodes:
        given = [states[arg] for arg in node.args]
        if _crosses(node, axis) and given != [_NAN]:
            return True
        states.append(_state_for_nan(node.op, given))
    return any(states[place] != _NAN for output in graph.outputs for place in output.nodes)


def _state_for_nan(op: str, given: list[str | bool | None]) -> str | bool | None:
    """What an op gives for a product of NaN: NaN, a truth value, or `None` for unknown."""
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
        tensors = [output.grain for output in graph.outputs] + [c.grain for c in graph.captures]
        is_pointwise = graph.reach == FINE and all(grain[1] in (1, WHOLE) for grain in tensors)
        return is_pointwise and graph.keeps_rows_apart and not graph.pairs_columns
    fits = graph.reach[1] <= _MOST_FILLED_COLUMNS
    return fits and graph.keeps_rows_apart and all(node.op != "rows" for node in graph.nodes)


def masks_tail(graph: Epilogue, axis: int) -> bool:
    """Whether a part of an output, or of a reduction's operand, may not depend on the product."""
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
    """Rewrite a graph for a product whose last group has been stretched over the tail.

    It captures one more tensor, which is true before the real last offset. Raises `InputError` if
    that passes a graph's limits.
    """
    builder = Builder()
    live = builder.add(Node("capture", index=len(graph.captures)))
    parts = _rows_that_take_part(graph, axis, live)
    anywhere = functools.reduce(_or, [rows for rows in parts.values() if rows is not None], live)
    values: list[Value] = []
    for node in graph.nodes:
        args = [values[arg] for arg in node.args]
        if _crosses(node, axis) and (rows := parts[node.args[0]]) is not None:
            args = [rows.where(args[0], builder.number(REDUCTIONS[node.op][1]))]
        value = builder.copy(node, (arg.place for arg in args))
        if node.op == "acc":
            value = live.where(value, 0)
        elif node.op == "capture" and _has_tail(graph.captures[node.index or 0], axis):
            # Even times a gradient of 0, what is not finite would reach other tensors' gradients.
            is_number, is_finite = value("eq", value), value.is_finite()
            value = _or(_or(live, is_finite), anywhere("and", is_number)).where(value, 0)
        values.append(value)

    def stored(output: Output, place: int) -> int:
        value, rows = values[place], parts[place]
        if rows is None or not is_differentiable(output):
            return value.place
        return rows.where(value, value("detach")).place

    outputs = [remapped(output, functools.partial(stored, output)) for output in graph.outputs]
    mask = Capture("bool", "full", _ROW_GRAINS[axis])
    return builder.graph(outputs, [*graph.captures, mask], graph.scalars, graph.gate)


def _rows_that_take_part(graph: Epilogue, axis: int, live: Value) -> dict[int, Value | None]:
    """Find the rows that are defined in each output and each crossing reduction's operand.

    Those are the live ones, and any of which no element depends on the product. `None` is all.
    """
    builder, values, known = live.builder, list[Value](), list[Value | None]()

    def whole_rows(place: int) -> Value | None:
        where, grain = known[place], graph.grains[place]
        if where is None or where is live or grain[1 - axis] == WHOLE:
            return where
        return where("float").reduce("min", grain, _ROW_GRAINS[axis])("ne", 0)

    for node in graph.nodes:
        operands = [values[arg] for arg in node.args]
        values.append(builder.copy(node, (operand.place for operand in operands)))
        if node.op in REDUCTIONS:
            known.append(None if _crosses(node, axis) else whole_rows(node.args[0]))
        else:
            given = [known[arg] for arg in node.args]
            known.append(live if node.op == "acc" else _known(graph, node, operands, given))
    crossed = [node.args[0] for node in graph.nodes if _crosses(node, axis)]
    stored = [place for output in graph.outputs for place in output.nodes]
    return {place: whole_rows(place) for place in (*crossed, *stored)}


def _has_tail(capture: Capture, axis: int) -> bool:
    return capture.dtype != "bool" and capture.varies[axis] == 1 and not capture.per_group


def _known(
    graph: Epilogue, node: Node, operands: list[Value], given: list[Value | None]
) -> Value | None:
    """The elements of a pointwise node that are defined, from its operands'. `None` is all."""
    if node.op == "where":
        condition = operands[0]
        if given[1] is None or given[2] is None or given[1].place != given[2].place:
            chosen = _both(_either(condition("not"), given[1]), _either(condition, given[2]))
            return _both(given[0], chosen)
    everywhere = functools.reduce(_both, given, None)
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
    return None if other is None else _or(one, other)


def _or(one: Value, other: Value) -> Value:
    return one if one.place == other.place else one("or", other)
