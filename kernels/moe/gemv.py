"""The expert layer for a few tokens, in the two launches of `cute/gemv/`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from gemmtune.core.dtypes import InputDtype
from gemmtune.core.epilogue import MX_SCALES, Epilogue, blocks_in
from gemmtune.core.scaling import MX_BLOCK
from gemmtune.core.target import Device
from gemmtune.kernels.cute.gemv.binary import GemvBuild
from gemmtune.kernels.cute.gemv.variant import LATE, TILE, Matrices, Variant
from gemmtune.kernels.layout import DTYPES
from gemmtune.kernels.moe.graphs import activation_block
from gemmtune.kernels.tl.binary import Binary
from gemmtune.kernels.tl.driver import CudaProgram
from gemmtune.kernels.tl.program import Program
from gemmtune.kernels.tl.signature import INT, Argument

NAME = "cute.gemv"  # in reports
MOST_CHOICES, MOST_EXPERTS = 16, 1024
LEAST_DEPTH = 64  # of an FP8 scale's block: one `mma.sync` mixes that much of K
WAVES = 2  # of the first kernel's blocks, at most
LATE_TOKENS = 4
_NO_RULE = {"sin", "cos", *MX_SCALES}


@dataclass(frozen=True)
class Layer:
    """All that a layer's two kernels depend on. `graph` is the activation, with any bias."""

    dtype: InputDtype
    gate_up: Matrices
    down: Matrices
    experts: int
    top_k: int
    id_bytes: int
    routing_dtype: InputDtype
    graph: Epilogue
    paired: bool = False
    down_biased: bool = False
    ep_size: int = 1

    @property
    def fits(self) -> bool:
        """Whether the kernels take the layer."""
        for w in (self.gate_up, self.down):
            aligned = all(stride * w.item_bytes % 16 == 0 for stride in w.strides)
            if w.k % TILE or not aligned or not self._takes_scaling(w):
                return False
        has_rules = _NO_RULE.isdisjoint(node.op for node in self.graph.nodes)
        is_small = 0 < self.top_k <= MOST_CHOICES and self.experts <= MOST_EXPERTS
        return has_rules and is_small and self.dtype != "float32"

    def _takes_scaling(self, w: Matrices) -> bool:
        if w.scaling is None:
            return True
        if w.packed:  # float16 cannot hold the scales
            return w.scaling.depth == MX_BLOCK and self.dtype == "bfloat16"
        return w.scaling.depth >= LEAST_DEPTH


class Weights(NamedTuple):
    values: Tensor
    scale: Tensor | None


def _resident(w: Matrices, warps: int, segments: int) -> int:
    """How many blocks share a multiprocessor. More would leave a step too few registers."""
    by_segments = {2: 20, 3: 16} if w.packed else {4: 20 if w.scaling else 24, 6: 16, 8: 12}
    return max(by_segments[segments] // warps, 1)


def _padding(w: Matrices, segments: int) -> int:
    """A row's segments, with the empty ones that fill its last run of this many."""
    return blocks_in(w.segments, segments) * segments


def variants(layer: Layer, device: Device) -> tuple[Variant, Variant]:
    """The layer's two kernels."""

    def variant(
        w: Matrices, dtypes: tuple[str, str], shape: tuple[int, int], **own: Any
    ) -> Variant:
        period = activation_block(w.scaling.depth) if w.scaling and w.is_fp8 else 0
        routing = layer.experts, layer.top_k, layer.id_bytes
        return Variant(w, *dtypes, *routing, *shape, _resident(w, *shape), period, **own)

    first, second = layer.gate_up, layer.down
    between = "bfloat16" if second.is_fp8 else layer.dtype
    # As (warps, segments). Quantising makes a step slower, so FP8 gains by longer ones.
    shapes = ((4, 8), (4, 4), (4, 6)) if first.scaling else ((8, 4), (8, 6), (4, 4))
    if first.packed:  # its inputs take most of the registers
        shapes = (8, 3), (4, 3), (4, 2)
    up = variant(
        first,
        (layer.dtype, between),
        min(shapes, key=lambda shape: _padding(first, shape[0] * shape[1])),
        graph=layer.graph,
        paired=layer.paired,
        biased=bool(layer.graph.captures),
    )
    # The second kernel has a block for each tile, and the most warps that let all run at once.
    lengths, blocks = (3, 2) if second.packed else (4, 6), second.n // TILE
    segments = min(lengths, key=lambda count: _padding(second, count))
    fitting = (w for w in (16, 8) if blocks <= device.sms * _resident(second, w, segments))
    down = variant(
        second,
        (between, layer.dtype),
        (next(fitting, 4), segments),
        routing_dtype=layer.routing_dtype,
        biased=layer.down_biased,
    )
    return up, down


def load_variant(v: Variant, device: Device) -> Program:
    """Load a kernel on the current GPU, compiling it if the cache lacks it."""
    facts, cubin = GemvBuild(v).binary()
    arguments = (Argument("*u8"),) * 8, Argument("i64"), INT, INT, (Argument("fp32"),) * v.scalars
    return CudaProgram(arguments, Binary(**facts, cubin=cubin), device.arch)


class Gemv:
    """A layer's two loaded kernels, for up to `MOST_TOKENS`."""

    def __init__(self, layer: Layer, device: Device) -> None:
        self._layer, self._variants = layer, variants(layer, device)
        self._up, self._down = (load_variant(v, device) for v in self._variants)
        self._most_blocks = WAVES * device.sms * self._up.blocks_per_sm

    def __call__(
        self,
        x: Tensor,
        weights: Sequence[Weights],
        routing: tuple[Tensor, Tensor],
        biases: Sequence[Tensor | None],
        scalars: Sequence[float],
        out: Tensor,
    ) -> None:
        """Write the result to `out`, which may be `x`. Both have aligned rows.

        `weights` are the first product's, as one stack or a pair, and then the second's. `routing`
        is the ids and their weights. They are contiguous, and so is each product's bias.
        """
        layer, (up, down), tokens = self._layer, self._variants, x.shape[0]
        most = min(tokens * layer.top_k, layer.experts)
        likely = min(blocks_in(tokens * layer.top_k, layer.ep_size), most)
        between = x.new_empty(most * tokens, up.width, dtype=DTYPES[up.output_dtype])
        (ids, routing_weights), second = routing, weights[1] if layer.paired else (None, None)

        addresses = _addresses(self._up, x, between, ids, biases[0], *weights[0], *second)
        numbers = 2 * x.stride(0), tokens, LATE * (tokens > LATE_TOKENS), *scalars
        self._up.launch(min(likely * up.tiles, self._most_blocks), [*addresses, *numbers])
        tensors = between, out, ids, biases[1], *weights[-1], routing_weights, None
        numbers = 2 * out.stride(0), tokens, 0
        self._down.launch(down.tiles, [*_addresses(self._down, *tensors), *numbers])


def _addresses(program: Program, *tensors: Tensor | None) -> list[Any]:
    return [0 if tensor is None else program.pointer(tensor) for tensor in tensors]
