"""An epilogue graph on a thread's share of a tile, unrolled as the kernel is traced.

Pairs here are (tall, wide). An element's place in a warpgroup's part of the domain is the sum of
three parts with no bit in common: the warp's, the lane's, and a *key*, which picks a register.

| Bit of the place | 1    | 2    | 4    | 8   | 16   | 32   | 64 and up |
|------------------|------|------|------|-----|------|------|-----------|
| tall             | lane | lane | lane | key | warp | warp | key       |
| wide             | key  | lane | lane | key | key  | key  | key       |

A value coarser than the product is held by every thread that has an element in its block. So a
reduction combines keys in registers and lanes by shuffles, and feeding it back costs nothing.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

from cutlass import Boolean, Float32, Int32, Int64, cute

from gemmtune.core.dtypes import ITEM_BYTES
from gemmtune.core.epilogue import FINE, MX_SCALES, REDUCTIONS, WHOLE, Grain, Node, finest
from gemmtune.kernels.cute.sm90 import formats, ptx, scales
from gemmtune.kernels.cute.sm90.pointwise import OPS, exact_quotient
from gemmtune.kernels.cute.sm90.smem import Sink, Tile, ceil_div, warp_in_group
from gemmtune.kernels.cute.variant import SLAB, Variant

Key = tuple[int, int]

# For each axis, the lane's bit that gives each bit of the place.
LANE_BITS = ({1: 4, 2: 8, 4: 16}, {2: 1, 4: 2})
_NOT_KEY_BITS = (0b110111, 0b110)


def keys_in(start: Key, size: Key, step: Key = FINE) -> list[Key]:
    """The keys that a thread holds in a region, taking every `step`-th place."""
    axes = [
        [at for at in range(first, first + length, stride) if not at & others]
        for first, length, stride, others in zip(start, size, step, _NOT_KEY_BITS, strict=True)
    ]
    return list(itertools.product(*axes))  # type: ignore[arg-type]


def own_place() -> tuple[Int32, Int32]:
    """The warp's and the lane's part of an element's place, as (tall, wide)."""
    lane = cute.arch.lane_idx()
    return 16 * warp_in_group() + (lane >> 2), 2 * (lane & 3)


def origin_of(tile: Tile, warpgroup: Int32, v: Variant) -> tuple[Int32, Int32]:
    """Where the warpgroup's part of the tile begins."""
    tall, wide = v.turned((tile.m0, tile.n0))
    return tall + warpgroup * (0 if v.pingpong else v.units * SLAB), wide


def _shared_grains(v: Variant) -> list[Grain]:
    """For each node, blocks that are known to hold one value wherever a tile begins."""
    grains: list[Grain] = []
    for node, grain in zip(v.graph.nodes, v.graph.grains, strict=True):
        if node.op == "capture" and v.graph.captures[node.index or 0].per_group:
            grain = WHOLE, grain[1]
        if node.args and node.op not in REDUCTIONS:
            grains.append(finest(*(grains[arg] for arg in node.args)))
            continue
        pairs = zip(v.turned(grain), v.alignment, strict=True)
        tall, wide = (size if size == WHOLE else math.gcd(size, step) for size, step in pairs)
        grains.append((tall, wide))
    return grains


class Evaluator:
    """Computes a graph's values on demand, each once. It must not outlive a run-time branch."""

    def __init__(self, acc: Any, sink: Sink, tile: Tile, warpgroup: Int32, v: Variant) -> None:
        self._acc, self._sink, self._tile, self._v = acc, sink, tile, v
        self._grains = _shared_grains(v)
        self._values: dict[tuple[int, Key], Any] = {}
        self._sums: dict[int, list[Float32]] = {}
        self._scales: dict[tuple[int, int], Float32] = {}
        self._inverses: dict[tuple[int, Key], Float32] = {}
        self._base = [
            a + b for a, b in zip(origin_of(tile, warpgroup, v), own_place(), strict=True)
        ]
        self._limits = v.turned((tile.m1, sink.n))
        # By captured tensor and half. Whoever fills shared memory sets these.
        self.staged: dict[tuple[int, int | None], Callable[[Key], Float32]] = {}

    def value(self, place: int, key: Key) -> Any:
        """The value of the node at `place`, for this thread's element at `key`."""
        key = self._first(place, key)
        if (place, key) not in self._values:
            self._values[place, key] = self._compute(place, key)
        return self._values[place, key]

    def block(self, key: tuple[Any, Any], grain: Grain) -> list[tuple[Int32, Boolean]]:
        """On each axis, the element's block, and whether that begins inside the tile's domain."""
        blocks = []
        for base, at, size, limit in zip(self._base, key, grain, self._limits, strict=True):
            blocks.append(((base + at) >> size.bit_length() - 1, (base + at) & -size < limit))
        return blocks

    def column_of(self, block: Int32, tensor: Any, half: int | None) -> Int32:
        """The column of a block in a captured tensor or an output, which may have halves."""
        if half is None:
            return block
        if tensor.halves == "interleaved":
            return 2 * block + half
        return block + half * ceil_div(self._sink.n, tensor.grain[1])

    def _first(self, place: int, key: Key) -> Key:
        """The first key of the block in which the node at `place` has one value."""
        tall, wide = self._grains[place]
        return key[0] & -tall, key[1] & -wide

    def _compute(self, place: int, key: Key) -> Any:
        node = self._v.graph.nodes[place]
        match node.op, node.index:
            case "acc", _ if self._v.scales and self._v.scales.deferred:
                return self._product(key, node.half or 0) * self._scale(key, node.half or 0)
            case "acc", _:
                return self._product(key, node.half or 0)
            case "capture", int(index) if (index, node.half) in self.staged:
                return self.staged[index, node.half](key)
            case "capture", int(index):
                return self._load(index, node.half, key)
            case "scalar", int(index):
                return self._sink.scalars[index]
            case "constant", _:
                return Float32(node.value)
            case "div", _:
                return self._divide(node, key)
            case op, _ if op in REDUCTIONS:
                return self._reduce(node, key)
        args = [self.value(arg, key) for arg in node.args]
        if node.op == "cast":
            return formats.widen(formats.narrow(args[0], str(node.dtype)), str(node.dtype))
        if node.op in MX_SCALES:
            return formats.mx_scale(args[0], node.value or 1.0, node.op == "mx_up")
        return OPS[node.op](*args)

    def _product(self, key: Key, half: int) -> Float32:
        """The accumulator register that holds this element of the product."""
        v, (tall, wide) = self._v, key
        slab = tall // SLAB
        if v.graph.gate:
            slab, wide = (2 * slab + half, wide) if v.swap_ab else (slab, wide + half * v.span)
        square, own = divmod(
            slab * v.slab_registers + wide // 8 * 4 + (tall & 8) // 4 + wide % 2, 8
        )
        if square not in self._sums:  # pinned, so that none is read before the WGMMAs end
            self._sums[square] = ptx.pin([self._acc[8 * square + i] for i in range(8)])
        return self._sums[square][own]

    def _scale(self, key: Key, half: int) -> Float32:
        """The deferred scale of this element's column."""
        at, first = self._v.turned(key)[1], self._v.turned(self._base)[1]
        if (at, half) not in self._scales:
            scale = scales.deferred_scale(self._sink, self._tile, first + at, half, self._v)
            self._scales[at, half] = scale
        return self._scales[at, half]

    def _divide(self, node: Node, key: Key) -> Float32:
        """A quotient, which is exact if the divisor is an MX scale or the graph quantises."""
        x, y = (self.value(arg, key) for arg in node.args)
        divisor = node.args[1]
        if self._v.graph.nodes[divisor].op in MX_SCALES:
            at = divisor, self._first(divisor, key)
            if at not in self._inverses:
                self._inverses[at] = formats.inverse_of_scale(y)
            return x * self._inverses[at]
        return exact_quotient(x, y) if self._v.quantises else OPS["div"](x, y)

    def _reduce(self, node: Node, key: Key) -> Float32:
        """A reduction over the block at `key`: in registers, then across lanes by shuffles."""
        assert node.source is not None
        assert node.grain is not None
        source, grain = self._v.turned(node.source), self._v.turned(node.grain)
        total, op = self.reduced_in_thread(node, key), REDUCTIONS[node.op][0]
        for axis in (0, 1):
            for bit, lane_bit in LANE_BITS[axis].items():
                if source[axis] <= bit < grain[axis]:
                    total = OPS[op](total, cute.arch.shuffle_sync_bfly(total, lane_bit))
        return total

    def reduced_in_thread(self, node: Node, key: Key) -> Float32:
        """A reduction over this thread's elements of the block at `key`."""
        assert node.source is not None
        assert node.grain is not None
        v, (op, neutral) = self._v, REDUCTIONS[node.op]
        source, grain = v.turned(node.source), v.turned(node.grain)
        overhangs = v.turned((True, v.ragged_edge))
        masked = [axis for axis in (0, 1) if overhangs[axis] and grain[axis] > source[axis]]
        terms = []
        for at in keys_in(key, grain, source):
            term = self.value(node.args[0], at)
            for axis in masked:
                term = OPS["where"](self.block(at, source)[axis][1], term, Float32(neutral))
            terms.append(term)
        while len(terms) > 1:
            terms = [OPS[op](x, y) for x, y in zip(terms[::2], terms[1::2], strict=True)]
        return terms[0]

    def _load(self, index: int, half: int | None, key: Key) -> Float32 | Boolean:
        """Load one element of a captured tensor from global memory."""
        v, capture = self._v, self._v.graph.captures[index]
        address, group_stride, row_stride = self._sink.captures[index]
        grouped = v.out_grouped or capture.per_group
        offset, inside = Int64(self._tile.group) * group_stride * int(grouped), Boolean(True)
        row, column = v.turned(self.block(key, v.turned(capture.grain)))
        if capture.by_row:
            offset, inside = offset + Int64(row[0]) * row_stride, inside & row[1]
        if capture.by_column:
            offset += Int64(self.column_of(column[0], capture, half))
            inside &= column[1]
        size = ITEM_BYTES[capture.dtype]
        bits = ptx.load_global(address + offset * size, inside, 8 * size)
        return formats.widen(bits, capture.dtype)
