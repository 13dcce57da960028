"""Choosing what to fuse into a GEMM: only what saves a pass over memory.

Inductor fuses pointwise work into the kernel that consumes it, at no cost. So an epilogue pays only
where its result must be stored anyway: as an operand of a GEMM, say, or as an output of the graph.
"""

import contextlib
import heapq
import logging
import math
import operator
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from gemmtune.compile.fx_to_epilogue import Replayed, is_pointwise, replay
from gemmtune.compile.gemm_nodes import GemmNode, is_dense, same_layout, same_sizes
from gemmtune.compile.sites import site_at
from gemmtune.compile.sizes import Sizes
from gemmtune.core.errors import InputError, UnsupportedError
from gemmtune.core.problem import Site
from gemmtune.core.target import H100
from gemmtune.kernels.epilogue import tail
from gemmtune.kernels.epilogue.split import passes_of
from gemmtune.kernels.tl.finish import fills_tail
from gemmtune.kernels.tl.kernel import TritonKernel
from gemmtune.runtime.devices import runs_triton
from gemmtune.runtime.scaled import joined
from gemmtune.torch_compat import is_static
from gemmtune.torch_compat.compile import (
    CONVERT,
    has_side_effects,
    is_collective,
    is_generated,
    is_view,
    op_name,
    value_of,
)

TILE = (64, 128)  # the least that a fast kernel holds
# Fused, a plain product no longer runs in cuBLAS, and may take 2% longer. So it must save the
# traffic of that time, which on Hopper is a byte for about so many FLOPs.
FLOPS_A_SAVED_BYTE = 10_000
MAX_NODES = 64  # that follow a GEMM, and again of those that feed them

_EXTREMES = ("amax", "amin", "max", "min")
_EXACT = ("abs", "neg", "relu", "clone")

_log = logging.getLogger("gemmtune")


@dataclass(frozen=True)
class Fusion:
    """An op that can stand for a product and its `region`, if it is put after `anchor`."""

    region: frozenset[Node]
    replayed: Replayed
    results: list[Tensor]
    shapes: dict[Node, list[Any]]  # of the nodes that are a reshaped result
    anchor: Node


class FusionPlanner:
    """Decides, for each GEMM of a graph, which of the nodes after it become its epilogue."""

    def __init__(self, graph: Graph, sizes: Sizes) -> None:
        self._sizes = sizes
        self._effects = [node for node in graph.nodes if has_side_effects(node)]
        self._collectives = [node for node in graph.nodes if is_collective(node)]

    def bare(self, product: GemmNode) -> Fusion:
        """The product alone, with its bias. Raises `InputError` if no op can stand for it."""
        return self._fusion(product, frozenset(), ())

    def best(self, product: GemmNode) -> Fusion:
        """The fusion that saves the most bytes of memory traffic, which may be the bare GEMM."""
        best, most = self.bare(product), self._least_saving(product)
        following, region = _following(product.node), frozenset[Node]()
        for end in sorted(following):
            if is_view(end) or not _is_stored(end):
                continue
            larger = region | _leading_to(end, following)
            try:
                fusion = self._with_or_without_inlining(product, larger)
            except InputError as error:
                _log.debug("gemmtune: %s is not fused into %s: %s", end, product.node, error)
                continue
            region = larger
            if (saved := self._bytes_saved(product, fusion)) > most:
                best, most = fusion, saved
        return best

    def _least_saving(self, product: GemmNode) -> int:
        """The bytes that a fusion must save to be worth leaving cuBLAS."""
        if product.offs is not None or product.scales:
            return 0  # it runs our kernels in any case, or is left to Inductor whole
        sizes = *product.value.shape, product.operands[0].shape[-1]
        return 2 * math.prod(map(self._sizes.estimate, sizes)) // FLOPS_A_SAVED_BYTE

    def _with_or_without_inlining(self, product: GemmNode, region: frozenset[Node]) -> Fusion:
        """Fuse the region, with the pointwise nodes that feed it too if the tracer takes them.

        Failing all of them, it tries those as large as the product, such as an outer product of
        scales. Only they would cost much to store.
        """
        feeding, shape = frozenset(_feeding(product.node, region)), product.value.shape
        large = frozenset(
            n for n in feeding if same_sizes(getattr(value_of(n), "shape", ()), shape)
        )
        for inlinable in filter(None, dict.fromkeys([feeding, large])):
            with contextlib.suppress(InputError):
                return self._fusion(product, region, inlinable)
        return self._fusion(product, region, ())

    def _fusion(
        self, product: GemmNode, region: frozenset[Node], inlinable: Collection[Node]
    ) -> Fusion:
        """Trace the region as an epilogue. Raises `InputError` if an op cannot replace it."""
        outputs = [node for node in (product.node, *sorted(region)) if _outside_users(node, region)]
        outputs = outputs or [product.node]
        if not all(isinstance(value_of(node), Tensor) for node in outputs):
            raise UnsupportedError("only a part of a split is fused")
        _check_extremes(product.node, region, outputs)
        replayed = replay(product, region, outputs, inlinable)
        anchor = max([product.node, *(capture.node for capture in replayed.captures)])
        self._check_order(product, region, replayed, anchor)
        scales = [value_of(scale) for scale in product.scales]
        call = (
            value_of(product.offs),
            replayed.text,
            [capture.value for capture in replayed.captures],
        )
        a, b = product.operands
        op, arguments = op_call(a, b, *call, replayed.scalars, scales, product)
        with torch.no_grad():
            results = op(*arguments)  # fake tensors
        shapes = {}
        for node, place in replayed.places.items():
            if not same_sizes(results[place].shape, value_of(node).shape):
                shapes[node] = _shape_for(value_of(node), replayed.groupings.get(node, []))
            if not _can_stand_for(results[place], value_of(node), node in shapes):
                raise UnsupportedError(f"{node} has another dtype or layout than the op's result")
        if replayed.text:
            left, right = map(joined, (a, b), scales or (None, None))
            check_kernels(site_at(left, right, *call, self._sizes)[0], product.value.device)
        return Fusion(region, replayed, results, shapes, anchor)

    def _check_order(
        self, product: GemmNode, region: frozenset[Node], replayed: Replayed, anchor: Node
    ) -> None:
        """Refuse a fusion that would move work past a reader, a collective or an in-place op."""
        nodes = [product.node, *region, *replayed.inlined]
        if any(user <= anchor for node in replayed.places for user in _outside_users(node, region)):
            raise UnsupportedError("a result is needed before all that the epilogue reads is ready")
        self.check_move(product.node, anchor, nodes)

    def check_move(self, gemm: Node, anchor: Node, fused: Sequence[Node] = ()) -> None:
        """Refuse to run a GEMM, and any nodes that are `fused` into it, as late as `anchor`."""
        nodes = fused or [gemm, anchor]
        if _any_between(self._collectives, gemm, anchor):
            raise UnsupportedError("the GEMM would no longer overlap with a collective")
        if _any_between(self._effects, min(nodes), max(nodes)):
            raise UnsupportedError("a tensor is changed in place meanwhile")
        if any(_stream_of(node) != _stream_of(gemm) for node in nodes):
            raise UnsupportedError("it runs on another stream")

    def _bytes_saved(self, product: GemmNode, fusion: Fusion) -> int:
        """Memory traffic saved against storing the product for one kernel that does the rest."""
        region, replayed = fusion.region, fusion.replayed
        inside = region | replayed.inlined | {product.node}
        saved = 2 * self._bytes(product.value)
        stored: dict[int, list[Node]] = {}
        for node, place in replayed.places.items():
            stored.setdefault(place, []).append(node)
        for place, nodes in stored.items():
            is_new = product.node in map(_source_of, nodes) or not any(map(_is_stored, nodes))
            is_read = any(is_generated(u) for node in nodes for u in _readers(node, inside))
            saved -= (is_new + is_read) * self._bytes(fusion.results[place])
        for capture in replayed.captures:
            source = _source_of(capture.node)
            if capture.node in (product.bias, *product.factors):
                continue
            if not _is_in_memory(source):
                saved -= 2 * self._bytes(capture.value)
            elif any(is_generated(u) and u > product.node for u in _readers(source, inside)):
                saved -= self._bytes(capture.value)
        return saved

    def _bytes(self, value: Tensor) -> int:
        return math.prod(map(self._sizes.estimate, value.shape)) * value.itemsize


def op_call(
    a: Any,
    b: Any,
    offs: Any,
    text: str,
    captures: list[Any],
    scalars: Sequence[float],
    scales: Sequence[Any],
    product: GemmNode,
) -> tuple[Any, tuple[Any, ...]]:
    """The op for a product and its arguments, from tensors or from their nodes."""
    ops, options = torch.ops.gemmtune, (text, captures, list(scalars), None)
    if offs is None:
        return ops.mm.default, (a, b, *options, *scales)
    if product.padded:
        return ops.padded_grouped_mm.default, (
            a,
            b,
            offs,
            *options[:-1],
            product.fast_accum,
            *scales,
        )
    return ops.grouped_mm.default, (a, b, offs, *options, False, *scales)


def check_kernels(site: Site, device: torch.device) -> None:
    """Refuse an epilogue that the tracer takes, but that no fast kernel runs whole."""
    on_gpu = device.type == "cuda"
    if on_gpu and not runs_triton(device, None):
        raise UnsupportedError("on this GPU the library runs it untuned, and Inductor fuses better")
    if on_gpu and (site.dtype == "float32" or not site.aligned):
        raise UnsupportedError("fused, float32 or unaligned GEMMs are slower than cuBLAS")
    if reason := TritonKernel(tma=False).declines(site, H100):
        raise UnsupportedError(f"the Triton kernel declines it: {reason}")
    axis = tail.AXES.get(site.form)
    if axis is not None and tail.defines_tail(site.graph, axis) and not fills_tail(site):
        raise UnsupportedError("it may define what lies past the last offset, which no tile covers")
    if passes_of(site.graph, TILE, site.m, site.n).rereads:
        raise UnsupportedError("a reduction is too wide for a tile, so the product would be stored")


def _shape_for(value: Tensor, grouping: list[Any]) -> list[Any]:
    """The arguments of a `reshape` to this value's shape. `grouping` has its leading sizes."""
    shape = [
        int(size) if is_static(size) else grouping[axis] if axis < len(grouping) else -1
        for axis, size in enumerate(value.shape)
    ]
    if shape.count(-1) > 1:
        raise UnsupportedError("a result has too many sizes that the graph does not name")
    return shape


def _can_stand_for(result: Tensor, value: Tensor, reshaped: bool) -> bool:
    """Whether the op's result, reshaped if need be, has the layout of the graph's value."""
    if not reshaped:
        return same_layout(result, value)
    counts = [[math.prod(tensor.shape)] for tensor in (result, value)]
    return (
        result.dtype == value.dtype and same_sizes(*counts) and is_dense(result) and is_dense(value)
    )


def _following(product: Node) -> set[Node]:
    """The nearest nodes that Inductor's own kernels would compute from the product."""
    found: set[Node] = set()
    waiting = sorted(product.users)
    while waiting and len(found) < MAX_NODES:
        node = heapq.heappop(waiting)
        if node not in found and is_generated(node) and _holds_tensors(node):
            found.add(node)
            for user in node.users:
                heapq.heappush(waiting, user)
    return found


def _leading_to(end: Node, among: Collection[Node]) -> set[Node]:
    """The node `end`, and those of its ancestors that are among the given nodes."""
    found, waiting = set(), [end]
    while waiting:
        if (node := waiting.pop()) in among and node not in found:
            found.add(node)
            waiting += node.all_input_nodes
    return found


def _feeding(product: Node, region: Collection[Node]) -> set[Node]:
    """The pointwise nodes that the region reads, and that Inductor would not store."""
    found: set[Node] = set()
    waiting = [source for node in sorted(region) for source in node.all_input_nodes]
    while waiting and len(found) < MAX_NODES:
        node = waiting.pop()
        is_new = node is not product and node not in region and node not in found
        if is_new and is_pointwise(node) and _holds_tensors(node) and not _is_stored(node):
            found.add(node)
            waiting += node.all_input_nodes
    return found


def _holds_tensors(node: Node) -> bool:
    value = value_of(node)
    return isinstance(value[0] if isinstance(value, list | tuple) and value else value, Tensor)


def _source_of(node: Node) -> Node:
    """The node whose memory this one views."""
    while is_view(node):
        node = node.all_input_nodes[0]
    return node


def _readers(node: Node, inside: Collection[Node] = ()) -> Iterator[Node]:
    """The nodes that read this one's values, through any views."""
    for user in node.users:
        if is_view(user):
            yield from _readers(user, inside)
        elif user not in inside and not isinstance(value_of(user), torch.SymInt | int):
            yield user


def _is_stored(node: Node) -> bool:
    """Whether Inductor would write the node's value to memory, and not only fuse it."""
    is_reduction = torch.Tag.reduction in getattr(node.target, "tags", ())
    return is_reduction or not all(map(is_generated, _readers(node)))


def _is_in_memory(node: Node) -> bool:
    return not is_generated(node) or _is_stored(node)


def _outside_users(node: Node, region: Collection[Node]) -> list[Node]:
    return [user for user in node.users if user not in region]


def _any_between(nodes: Sequence[Node], first: Node, last: Node) -> bool:
    return first is not last and any(first < node <= last for node in nodes)


def _stream_of(node: Node) -> Any:
    return node.meta.get("custom", {}).get("stream")


def _check_extremes(product: Node, region: frozenset[Node], outputs: Iterable[Node]) -> None:
    """Refuse to return a maximum or minimum of values that took arithmetic to compute.

    The gradient of a maximum goes to the elements that equal it, and is NaN if none does.
    Inductor's kernels compute those elements again, so an epilogue's must have the very same bits.
    """
    for output in outputs:
        *exact, source = _exact_path(output, product, region)
        if source is not product and any(op_name(node) in _EXTREMES for node in exact):
            raise UnsupportedError(f"a maximum of {source} must match what Inductor computes")


def _exact_path(node: Node, product: Node, region: frozenset[Node]) -> Iterator[Node]:
    """The nodes from this one back towards the product, ending with the first that may round."""
    while node in region and _is_exact(node, value_of(product).dtype):
        yield node
        node = node.all_input_nodes[0]
    yield node


def _is_exact(node: Node, dtype: torch.dtype) -> bool:
    """Whether the node rounds nothing, given values that fit `dtype`."""
    if node.target is CONVERT:
        return node.args[1] in (dtype, torch.float32)
    return (
        node.target is operator.getitem or is_view(node) or op_name(node) in (*_EXACT, *_EXTREMES)
    )
