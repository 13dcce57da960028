"""Splits a graph into passes whose reductions each fit in a tile.

A reduction that is too wide stores fp32 partials, a *fold* combines them in a fixed order, and a
later pass reads the result as a captured tensor. Tensors are numbered: the graph's captured
tensors, then what each pass stores, each time followed by the results of its folds.
"""

import dataclasses
import functools
from dataclasses import dataclass

from gemmtune.core.epilogue import WHOLE, Capture, Epilogue, Grain, Node, Output
from gemmtune.kernels.epilogue.builder import Builder, Value

PARTIAL = 64  # the rows or columns that a partial covers


@dataclass(frozen=True)
class Fold:
    """A reduction of the partials in a pass's `output` to `grain`."""

    op: str
    output: int
    grain: Grain


@dataclass(frozen=True)
class EpiloguePass:
    """One kernel, whose graph captures the tensors `reads`. M is its last scalar, if `counts`."""

    graph: Epilogue
    reads: tuple[int, ...]
    folds: tuple[Fold, ...]
    counts: bool

    @property
    def reads_product(self) -> bool:
        return any(node.op == "acc" for node in self.graph.nodes)


@dataclass(frozen=True)
class Passes:
    """A graph's passes, as `steps`. `results` has the tensor number of each of its outputs."""

    steps: tuple[EpiloguePass, ...]
    results: tuple[int, ...]

    @property
    def single(self) -> bool:
        """Whether the first pass takes the graph's arguments and gives its outputs."""
        return len(self.steps) == 1 and not self.steps[0].folds and not self.steps[0].counts

    @property
    def rereads(self) -> bool:
        """Whether a fold feeds back, so that the product must be stored."""
        return any(step.reads_product for step in self.steps[1:])


@functools.lru_cache(maxsize=1024)
def passes_of(graph: Epilogue, tile: Grain, m: int | None = None, n: int | None = None) -> Passes:
    """Split a graph for a kernel whose tiles hold up to `tile`, and a product of these sizes.

    Raises `InputError` if a pass exceeds a graph's limits.
    """
    return _Splitting(_clipped(graph, tile, (m, n and graph.width(n))), tile).passes()


def check_passes(graph: Epilogue) -> None:
    """Raises `InputError` if the smallest or the largest tile would need too large a pass."""
    for tile in ((1, PARTIAL // 2), (PARTIAL, PARTIAL // 2), (128, 128), (128, 256)):
        passes_of(graph, tile)


def _clipped(graph: Epilogue, tile: Grain, sizes: tuple[int | None, int | None]) -> Epilogue:
    """Turn a reduction over a whole axis into one over a block, where the axis fits in a tile."""
    powers = [max(2, 1 << (size - 1).bit_length()) if size else WHOLE for size in sizes]
    rows, columns = (p if p <= most else WHOLE for p, most in zip(powers, tile, strict=True))

    def clip(grain: Grain) -> Grain:
        return min(grain[0], rows), min(grain[1], columns)

    if graph.reach == clip(graph.reach):
        return graph
    nodes = [
        dataclasses.replace(n, source=clip(n.source), grain=clip(n.grain))
        if n.source and n.grain
        else n
        for n in graph.nodes
    ]
    outputs = [dataclasses.replace(output, grain=clip(output.grain)) for output in graph.outputs]
    return dataclasses.replace(graph, nodes=tuple(nodes), outputs=tuple(outputs))


class _Splitting:
    """Assigns each node a level, the count of wide reductions before it. Each level is a pass."""

    def __init__(self, graph: Epilogue, tile: Grain) -> None:
        self._graph, self._tile = graph, tile
        self._levels: list[int] = []
        for node in graph.nodes:
            level = max((self._levels[arg] for arg in node.args), default=0)
            self._levels.append(level + self._is_wide(node))
        self._folded: dict[int, int] = {}  # each wide reduction's tensor
        self._results: dict[int, int] = {}
        self._count = len(graph.captures)

    def _is_wide(self, node: Node) -> bool:
        return bool(node.grain and (node.grain[0] > self._tile[0] or node.grain[1] > self._tile[1]))

    def passes(self) -> Passes:
        steps = [self._pass(level) for level in range(max(self._levels) + 1)]
        results = [self._results[number] for number in range(len(self._graph.outputs))]
        return Passes(tuple(step for step in steps if step), tuple(results))

    def _pass(self, level: int) -> EpiloguePass | None:
        """Build the pass of one level, or return `None` if it stores nothing."""
        graph, builder = self._graph, Builder()
        captures, reads = list(graph.captures), list(range(len(graph.captures)))

        @functools.cache
        def copy(place: int) -> int:
            node = graph.nodes[place]
            if node.op == "detach":
                return copy(node.args[0])
            if node.op == "rows":
                return builder.add(Node("scalar", index=graph.scalars)).place
            if place in self._folded:
                captures.append(Capture("float32", "full", graph.grains[place]))
                reads.append(self._folded[place])
                return builder.add(Node("capture", index=len(captures) - 1)).place
            return builder.copy(node, map(copy, node.args)).place

        outputs: list[Output] = []
        for number, output in enumerate(graph.outputs):
            if max(self._levels[node] for node in output.nodes) != level:
                continue
            as_folded = Output(output.node, "float32", graph.grains[output.node])
            # A fold's rows are never padded, but those of an output with every column may be.
            if output.node in self._folded and output == as_folded and output.grain[1] > 1:
                self._results[number] = self._folded[output.node]
                continue
            self._results[number] = self._count + len(outputs)
            second = None if output.second is None else copy(output.second)
            outputs.append(dataclasses.replace(output, node=copy(output.node), second=second))
        folds: dict[int, Fold] = {}
        for place, node in enumerate(graph.nodes):
            if self._is_wide(node) and self._levels[place] == level + 1:
                folds[place] = Fold(node.op, len(outputs), graph.grains[place])
                outputs.append(self._partials(node, Value(builder, copy(node.args[0]))))
        if not outputs:
            return None
        self._count += len(outputs)
        self._folded |= {place: self._count + i for i, place in enumerate(folds)}
        self._count += len(folds)
        counts = Node("scalar", index=graph.scalars) in builder.nodes
        local = builder.graph(outputs, captures, graph.scalars + counts, graph.gate)
        return EpiloguePass(local, tuple(reads), tuple(folds.values()), counts)

    def _partials(self, node: Node, operand: Value) -> Output:
        """The output in which a pass stores a wide reduction's partial results."""
        assert node.source is not None
        assert node.grain is not None
        rows, columns = (
            coarse if coarse <= most else max(fine, min(PARTIAL, most))
            for fine, coarse, most in zip(node.source, node.grain, self._tile, strict=True)
        )
        if rows > self._tile[0] or columns > self._tile[1] or (rows, columns) == node.source:
            return Output(operand.place, "float32", node.source)
        grain = rows, columns
        return Output(operand.reduce(node.op, node.source, grain).place, "float32", grain)
