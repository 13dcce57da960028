"""Naming and counting the GEMMs of a compiled graph, for the job's report.

No name enters Inductor's code or its cache's key. The modules of Dynamo's graph are numbered in
order, and the generated code gives each of gemmtune's calls its module's number. Names come from
the graph in hand and the module that calls it, so one graph may serve many layers.

A GEMM that is left to Inductor runs none of our code. It is counted by its graph's runs, from a
list that is kept beside Inductor's cache, since no pass runs when that cache hits.
"""

import dataclasses
import functools
import hashlib
import json
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.fx import GraphModule, Node

from gemmtune.compile.gemm_nodes import REASON, is_gemm
from gemmtune.compile.pairs import JOINED
from gemmtune.compile.site_cache import store
from gemmtune.core.tally import Count, LeftToTorch, Origin
from gemmtune.core.wire import from_data
from gemmtune.core.words import shape_of_operands
from gemmtune.runtime import places, tally
from gemmtune.runtime.places import Place
from gemmtune.torch_compat import allows_tf32, is_static
from gemmtune.torch_compat.compile import (
    all_nodes,
    compiler_settings,
    inductor_cache_directory,
    is_recomputed,
    module_of,
    op_name,
    value_of,
)
from gemmtune.torch_compat.modules import next_sequence_number, sequence_number_of

_ROOT = re.compile(r"[LG]\['(\w+)'\]((?:\[\d+\])?)")  # the variable that a module is reached from
# The steps of a source that lead to no other module: its dictionaries, or a wrapper of its method.
_DETOURS = re.compile(r"\b(\w+(\.__closure__\.\d+\.cell_contents)+|__\w+__|_modules|getattr)\b")
_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm", "_grouped_mm", "matmul", "linear", "einsum")
_SEARCH_DEPTH = 4
_IN_TEMPLATE = "it is a part of one of Inductor's own kernels"
_UNLISTED = LeftToTorch(
    "mm", "unknown", "if this graph has any: it came from a cache that lacks the list of them"
)


@dataclasses.dataclass(frozen=True)
class _Left:
    """A GEMM that Inductor keeps, and its module's number."""

    module: int
    backward: bool
    left: LeftToTorch


class GraphTally:
    """The modules of one of Dynamo's graphs, and the GEMMs that are left to Inductor in it.

    `layout` is a digest of the graph with its modules' numbers. Graphs may share generated code
    only if they share that.
    """

    def __init__(self, module: GraphModule, settings: object) -> None:
        modules = dict(filter(None, map(module_of, all_nodes(module))))
        self._modules = [("", None), *modules.items()]
        self._numbers = {source: number for number, (source, _) in enumerate(self._modules)}
        positions = {node: position for position, node in enumerate(all_nodes(module))}
        self.layout = _digest([self._outline(node, positions) for node in positions])
        self._left: dict[bool, list[_Left]] = {}
        self._files = {}
        if cache := inductor_cache_directory():
            key = _digest([self.layout, settings, compiler_settings(), allows_tf32()])
            self._files = {b: cache / "gemmtune" / f"{key}-left-{b:d}.json" for b in (False, True)}

    def _outline(self, node: Node, positions: dict[Node, int]) -> object:
        """A node's op, inputs, module and result, with no name of the user's."""
        value, source = value_of(node), _source(node)
        result = [getattr(value, trait, None) for trait in ("dtype", "device", "requires_grad")]
        if isinstance(value, Tensor):
            result += [size if is_static(size) else None for size in value.shape]
        inputs = [positions[operand] for operand in node.all_input_nodes]
        return node.op.startswith("call") and op_name(node), inputs, self._numbers[source], result

    def origins_in(self, graph: GraphModule, is_backward: bool) -> "Origins":
        """Read a forward or backward graph before Inductor's passes."""
        return Origins(graph, self._numbers, is_backward)

    def note_left(self, graph: GraphModule, origins: "Origins") -> None:
        """List the GEMMs that remain in a forward or backward graph after the pass."""
        self._left[origins.is_backward] = left = [
            _Left(*origins.of(node), _described(node, node.meta.get(REASON, _IN_TEMPLATE)))
            for node in filter(is_gemm, all_nodes(graph))
        ]
        if self._files:
            store(self._files[origins.is_backward], left)

    def leave(self, module: GraphModule, reason: str) -> None:
        """List the forward GEMMs of Dynamo's graph, all of which is left to Inductor."""
        calls = (node for node in all_nodes(module) if node.op.startswith("call"))
        nodes = (node for node in calls if op_name(node) in _PRODUCTS and not _is_ours(node))
        left = [_Left(self._numbers[_source(it)], False, _described(it, reason)) for it in nodes]
        self._left = {False: left, True: []}

    def left_in(self, is_backward: bool) -> list[_Left]:
        if is_backward not in self._left:
            try:
                data = json.loads(self._files[is_backward].read_bytes())
                self._left[is_backward] = from_data(list[_Left], data)
            except (KeyError, OSError, ValueError):
                return [_Left(0, is_backward, _UNLISTED)]
        return self._left[is_backward]

    def places_under(self, caller: Place) -> list[Place]:
        """Each module's place, when `caller` runs the graph."""
        found = []
        for source, kind in self._modules:
            path = places.path_of([*caller.path.split("."), *_parts(source, caller)])
            name = path or caller.origin.module or getattr(kind, "__name__", "")
            is_experts = places.is_transformers_experts(kind) if kind else caller.in_transformers
            found.append(places.place_of(Origin(name, compiled=True), path, is_experts))
        return found

    def counting(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap the compiled graph, so that it counts its runs and knows its caller."""
        callers: dict[Place, _Caller] = {}

        @functools.wraps(compiled, assigned=())
        def run(*args: Any) -> Any:
            place = places.here()
            caller = callers.get(place) or callers.setdefault(place, _Caller(self, place))
            outer, _thread.caller, first_node = _thread.caller, caller, next_sequence_number()
            tally.count(caller.forward, place)
            try:
                outputs = compiled(*args)
            finally:
                _thread.caller = outer
            if next_sequence_number() > first_node and (node := _node_of(outputs, first_node)):
                node.register_prehook(caller.begin_backward)
            return outputs

        return run


class Origins:
    """The module's number, and the direction, of each GEMM of a forward or backward graph.

    Inductor's rewrites, such as of `mm` and `add` as `addmm`, drop a node's meta. So each GEMM is
    also known by its two operands, from before its passes.
    """

    def __init__(self, graph: GraphModule, numbers: dict[str, int], is_backward: bool) -> None:
        self._numbers, self.is_backward = numbers, is_backward
        self._by_operands: dict[tuple[Node, ...], tuple[int, bool]] = {}
        for node in filter(is_gemm, all_nodes(graph)):
            self._by_operands[_operands(node)] = self.of(node)

    def of(self, node: Node) -> tuple[int, bool]:
        known = self._by_operands.get(operands := _operands(node))
        if known and "seq_nr" not in node.meta:
            return known
        nodes = [node]
        for depth in range(1 if "seq_nr" in node.meta else _SEARCH_DEPTH):
            if source := next(filter(None, map(_source, nodes)), ""):
                break
            inputs = (
                [arg for it in nodes for arg in it.all_input_nodes] if depth else operands[::-1]
            )
            nodes = list(inputs)
        return self._numbers.get(source, 0), self.is_backward and not is_recomputed(node)

    def numbered(self, node: Node, function: str) -> tuple[str, str]:
        """The import and the code by which a call of one of gemmtune's ops has its module."""
        number, backward = self.of(node)
        statement = f"from {__name__} import at as gemmtune_at"
        joined = f", {self._numbers.get(node.meta[JOINED], 0)}" if JOINED in node.meta else ""
        return statement, f"gemmtune_at({number}, {backward}, {function}{joined})"


@dataclasses.dataclass(eq=False)
class _Runs:
    """The runs of a forward or a backward graph, each of which calls the GEMMs left in it."""

    graph: GraphTally
    is_backward: bool
    places: Sequence[Place]

    def counts(self, calls: Count) -> Iterator[Count]:
        for it in self.graph.left_in(self.is_backward):
            origin = dataclasses.replace(self.places[it.module].origin, backward=it.backward)
            yield dataclasses.replace(calls, origin=origin, left=it.left)


class _Caller:
    """A graph as one module calls it."""

    def __init__(self, graph: GraphTally, place: Place) -> None:
        self.places = graph.places_under(place)
        self.joined: set[int] = set()  # the modules that are known to run in another's GEMM
        self.forward, backward = (_Runs(graph, which, self.places) for which in (False, True))

        def begin_backward(grads: object) -> None:
            if not torch.compiler.is_dynamo_compiling():  # compiled autograd traces hooks
                _thread.caller = self
                tally.count(backward, place)

        self.begin_backward = begin_backward


class _Thread(threading.local):
    caller: _Caller | None = None


_thread = _Thread()


def at(module: int, backward: bool, op: Callable[..., Any], joined: int = 0) -> Callable[..., Any]:
    """One of gemmtune's ops, as the generated code calls it from the module with this number.

    The op may also run the GEMM of a `joined` module, which is then not left to torch.
    """
    caller = _thread.caller
    if caller is None or module >= len(caller.places):
        return op
    if 0 < joined < len(caller.places) and joined not in caller.joined:
        caller.joined.add(joined)
        name = caller.places[joined].origin.module
        for linear in [linear for linear in list(places.linears) if linear.module == name]:
            places.linears.pop(linear, None)
    place = caller.places[module]
    return functools.partial(places.call_at, place.backward() if backward else place, op)


def _node_of(outputs: Sequence[Any], first_node: int) -> Any:
    """The autograd node of the compiled graph, which an output may only be a view of."""
    for output in outputs:
        node = output.grad_fn if isinstance(output, Tensor) else None
        while node is not None and node.next_functions and sequence_number_of(node) >= first_node:
            if isinstance(node, BackwardCFunction):
                return node
            node = node.next_functions[0][0]
    return None


def _parts(source: str, caller: Place) -> list[str]:
    """The names that lead to a module in Dynamo's source of it, such as `L['self'].layers.0`."""
    if (root := _ROOT.search(source)) is None:
        return re.findall(r"\w+", source)
    dotted = ".".join(re.findall(r"\w+", source[root.end() :]))
    parts = re.findall(r"\w+", _DETOURS.sub("", dotted))
    is_caller = root[1] in ("self", "args", "fn", "mod") or not caller.origin.module
    return parts if is_caller else [root[1], *re.findall(r"\d+", root[2]), *parts]


def _is_ours(node: Node) -> bool:
    return getattr(node.target, "namespace", "") == "gemmtune"


def _source(node: Node) -> str:
    return (module_of(node) or [""])[0]


def _operands(node: Node) -> tuple[Node, ...]:
    """A GEMM's two matrices, without any bias before them."""
    tensors = [arg for arg in node.args if isinstance(value_of(arg), Tensor)]
    first = op_name(node) in ("addmm", "baddbmm")
    return tuple(tensors[first : first + 2])  # type: ignore[arg-type]


def _described(node: Node, reason: str) -> LeftToTorch:
    matrices = map(value_of, _operands(node))
    shapes = [[size if is_static(size) else "*" for size in it.shape] for it in matrices]
    return LeftToTorch(op_name(node).lstrip("_"), shape_of_operands(shapes), reason)


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]
