"""Puts a lowered graph in canonical form, so that every spelling of it has the same key.

Lowering takes and joins halves anywhere. Here they move out to the leaves and the outputs. Then
nodes, captured tensors and numbers are put in an order that does not depend on the spelling.
"""

import dataclasses
import functools
import hashlib
from collections.abc import Sequence

from gemmtune.core.epilogue import (
    MAX_NODES,
    REDUCTIONS,
    WHOLE,
    Capture,
    Epilogue,
    Grain,
    Halves,
    Node,
    Output,
)
from gemmtune.core.errors import InputError
from gemmtune.kernels.epilogue.builder import COMMUTATIVE, Builder, Value, remapped

_LAYOUTS: dict[str, Halves] = {"concatenated": "concatenated", "interleaved": "interleaved"}
_MIXED = "it halves the columns in more than one way"

Part = tuple[Halves, int] | None


def half(value: Value, halves: Halves, which: int, width: int) -> Value:
    """One half of a value that has `width` columns."""
    return value.builder.add(Node(halves, (value.place,), index=width // 2, half=which))


def join(first: Value, second: Value, halves: Halves) -> Value:
    return first.builder.add(Node(halves, (first.place, second.place)))


def reduce(value: Value, op: str, source: Grain, grain: Grain, width: int) -> Value:
    """Reduce a value that has `width` columns, or 0 if it is the same in all."""
    return value.builder.add(Node(op, (value.place,), index=width, source=source, grain=grain))


def normal_form(
    builder: Builder, outputs: Sequence[tuple[Output, int]], captures: Sequence[Capture], n: int
) -> tuple[Epilogue, list[int], list[int]]:
    """Build the canonical graph of these outputs, each of which comes with its width.

    Also return the old index of each captured tensor and scalar. Raises `InputError` if no graph
    can express them.
    """
    places = builder.needed(output.node for output, _ in outputs)
    if len(places) > MAX_NODES:
        raise InputError(f"an epilogue has 1 to {MAX_NODES} nodes, not {len(places)}")
    moving = _Moving(builder, places, captures, n)
    moved = [moving.output(output, width) for output, width in outputs]
    return _ordered(moving.builder, moved, moving.captures, moving.gate)


class _Moving:
    """Rebuilds a graph so that halves are taken only at leaves, and joined only at outputs."""

    def __init__(
        self, source: Builder, places: Sequence[int], captures: Sequence[Capture], n: int
    ) -> None:
        self._source, self._given = source, captures
        taken = [node for place in places if (node := source.nodes[place]).half is not None]
        widths = {node.index or 0 for node in taken} or {n}
        if len(widths) > 1 or n not in (min(widths), 2 * min(widths)):
            raise InputError(_MIXED)
        self._width = widths.pop()
        self.gate = _LAYOUTS[taken[0].op] if self._width != n else None
        self.builder = Builder()
        self.captures: list[tuple[int, Capture]] = []
        self._value = functools.cache(self._make)

    def output(self, output: Output, width: int) -> Output:
        rows, columns = output.grain
        if width in (0, self._width):
            node = self._value(output.node, None).place
            return dataclasses.replace(output, node=node, grain=self._grain(rows, columns))
        halves = self._halves_of(output.node, width)
        first, second = (self._value(output.node, (halves, which)).place for which in (0, 1))
        if halves == "interleaved" and columns > 1:
            return dataclasses.replace(output, node=first, grain=self._grain(rows, columns // 2))
        grain = self._grain(rows, columns)
        return dataclasses.replace(output, node=first, second=second, halves=halves, grain=grain)

    def _grain(self, rows: int, columns: int) -> Grain:
        if self._width == 1:
            return rows, 1
        if columns < WHOLE and self._width % columns:
            raise InputError(f"it has groups of {columns} that lie across its halves")
        return rows, WHOLE if columns >= self._width else columns

    def _halves_of(self, place: int, width: int) -> Halves:
        """How a value that is twice as wide as the domain is laid out."""
        nodes = [self._source.nodes[p] for p in self._source.needed([place])]
        joins = [_LAYOUTS[node.op] for node in nodes if node.op in _LAYOUTS and node.half is None]
        halves = joins[-1] if joins else self.gate
        if halves is None or width != 2 * self._width:
            raise InputError(_MIXED)
        return halves

    def _make(self, place: int, part: Part) -> Value:
        """Rebuild the node at `place`, or only the half of it that `part` names."""
        node = self._source.nodes[place]
        if node.op in _LAYOUTS and node.half is not None and part is None:
            return self._value(node.args[0], (_LAYOUTS[node.op], node.half))
        if node.op in _LAYOUTS:
            if node.half is not None or part is None or part[0] != node.op:
                raise InputError(_MIXED)
            return self._value(node.args[part[1]], None)
        if node.op == "acc":
            if self.gate != (part and part[0]):
                raise InputError(_MIXED)
            return self.builder.add(Node("acc", half=part and part[1]))
        if node.op == "capture":
            return self._capture(node.index or 0, part)
        if node.op in REDUCTIONS:
            return self._reduction(node, part)
        return self.builder.copy(node, [self._value(arg, part).place for arg in node.args])

    def _capture(self, index: int, part: Part) -> Value:
        capture = self._given[index]
        rows, columns = capture.grain
        if part is None or columns == WHOLE:
            part = None
        elif part[0] == "interleaved" and columns > 1:
            part, columns = None, columns // 2
        grain, halves = self._grain(rows, columns), part and part[0]
        entry = index, dataclasses.replace(capture, grain=grain, halves=halves)
        if entry not in self.captures:
            self.captures.append(entry)
        index = self.captures.index(entry)
        return self.builder.add(Node("capture", index=index, half=part and part[1]))

    def _reduction(self, node: Node, part: Part) -> Value:
        assert node.source is not None
        assert node.grain is not None
        (operand,), (fine_rows, fine), (rows, coarse) = node.args, node.source, node.grain
        if node.index in (0, self._width):
            value = self._value(operand, None)
        else:
            halves = part[0] if part else self._halves_of(operand, node.index or 0)
            interleaved = halves == "interleaved"
            if interleaved and fine > 1:
                value = self._value(operand, (halves, 0))
            elif coarse == WHOLE or (interleaved and coarse > 1):
                first, second = (self._value(operand, (halves, which)) for which in (0, 1))
                value = first(REDUCTIONS[node.op][0], second)
            else:
                value = self._value(operand, part)
            if interleaved:
                fine, coarse = max(fine // 2, 1), coarse if coarse == WHOLE else max(coarse // 2, 1)
        source, grain = self._grain(fine_rows, fine), self._grain(rows, coarse)
        return value if source == grain else value.reduce(node.op, source, grain)


def _ordered(
    source: Builder,
    outputs: Sequence[Output],
    captures: Sequence[tuple[int, Capture]],
    gate: Halves | None,
) -> tuple[Epilogue, list[int], list[int]]:
    """Renumber nodes, captured tensors and scalars by walking the graph from its outputs."""
    digests: list[str] = []
    for node in source.nodes:
        operands = [digests[arg] for arg in node.args]
        content = [dataclasses.replace(node, args=(), index=None)]
        read = captures[node.index or 0][1] if node.op == "capture" else None
        text = repr((content, read, sorted(operands) if node.op in COMMUTATIVE else operands))
        digests.append(hashlib.sha256(text.encode()).hexdigest())

    builder = Builder()
    used: dict[str, list[int]] = {"capture": [], "scalar": []}

    @functools.cache
    def copy(place: int) -> int:
        node = source.nodes[place]
        if node.op in used:
            indices, index = used[node.op], node.index or 0
            if index not in indices:
                indices.append(index)
            return builder.add(dataclasses.replace(node, index=indices.index(index))).place
        if node.op in COMMUTATIVE:
            args = sorted(map(copy, sorted(node.args, key=digests.__getitem__)))
        else:
            args = list(map(copy, node.args))
        return builder.copy(node, args).place

    outputs = [remapped(output, copy) for output in outputs]
    read_captures = [captures[index] for index in used["capture"]]
    graph = builder.graph(outputs, [c for _, c in read_captures], len(used["scalar"]), gate)
    return graph, [index for index, _ in read_captures], used["scalar"]
