"""The compile-time switches of the CuTe kernel, and the shared memory that follows from them.

WGMMA multiplies a *tall* operand, in slabs of 64, by a *wide* one, whose width moves in steps of 8.
`a` is the tall one unless `swap_ab` is set, which leaves the product transposed in registers.
"""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, TypeVar

from gemmtune.core.dtypes import ITEM_BYTES, QUANTISED
from gemmtune.core.epilogue import FINE, Epilogue, Grain, Output
from gemmtune.core.problem import Site
from gemmtune.core.results import Config
from gemmtune.core.scaling import MX_BLOCK
from gemmtune.kernels.cute.scales import Scales, promotes, scales_of
from gemmtune.kernels.cute.tma_tensors import Plane, staged_planes, stored_planes
from gemmtune.kernels.epilogue.simplify import shortened
from gemmtune.kernels.epilogue.split import Passes, passes_of

SLAB = 64  # WGMMA's M, and the 16-bit elements in a swizzled line
LINE_BYTES = 128
MMA_K = 16  # in 16-bit elements
MMA_K_BYTES = 32
MOST_PROMOTED = 128  # the width of an FP8 WGMMA, whose sums need registers of their own
SHARED_BYTES = 232_448
_RESERVED_BYTES = 1024  # by the driver, for each block
LEAST_STAGES, MAX_STAGES = 3, 12
MAX_AHEAD = 4  # steps by which captured strips are fetched early
WARP_TALL = 16  # a warp's share of a slab
# The scheduler runs at most `stages + 3` tiles ahead of the slowest reader of its ring, because
# every tile takes a stage. So a slot is always free by the time it is written again.
RING_SLOTS = 16
RECORD_BYTES = 32
SCALE_ARGUMENTS = 5  # as `sm90.smem.ScaleTensor`
STREAM_A, STREAM_B, STREAM_OUT = 1, 2, 4  # which tensors L2 should evict first
SETTLED = 8  # beside them: `Operands.settled`
MAX_LISTS = 4
LIST_DEPTH = 128  # the rows in a list of tokens, under ragged K
_CONTROL_BYTES = 800  # the ring, and the barriers that belong to no stage
# The settings that decide a binary. The others are given at run time.
_SIZES = "block_m", "block_n", "block_k", "cluster_m", "cluster_n", "trim", "strip"
_SWITCHES = "swap_ab", "pingpong", "gather"
_COMPILED = _SIZES + _SWITCHES

T = TypeVar("T")


@dataclass(frozen=True)
class Operand:
    """An operand's tile in one stage, as lines of 128 bytes.

    K-major, it is a block of `size` lines for every line's worth of K. Otherwise it is a block of
    `block_k` lines for every 64 of `size`. The `sharers` blocks of a cluster each fetch some of
    every block's boxes, for all of them.
    """

    size: int
    block_k: int
    k_major: bool
    item_bytes: int
    sharers: int
    grouped: bool
    trimmed: bool  # only the boxes that hold live rows are fetched
    offset: int
    piece: int = 0  # under a gate, the tile takes this much from each half in turn
    is_tail: bool = False  # it comes 16 lines at a time, with zeros past the group's end
    pair: str | None = None  # the axis along which its halves are two tensors
    gathered: bool = False  # warps copy it, and TMA does not
    packed: bool = False  # an item is two values, and one shorter line holds all of `block_k`

    @property
    def line_bytes(self) -> int:
        return self.block_k // 2 if self.packed else LINE_BYTES

    @property
    def line_items(self) -> int:
        return self.line_bytes // self.item_bytes

    @property
    def tail(self) -> "Operand":
        return dataclasses.replace(self, is_tail=True)

    @property
    def lines(self) -> int:
        return self.size if self.k_major else self.block_k

    @property
    def blocks(self) -> int:
        length = self.block_k >> self.packed if self.k_major else self.size
        return math.ceil(length / self.line_items)

    @property
    def block_bytes(self) -> int:
        return self.lines * self.line_bytes

    @property
    def stage_bytes(self) -> int:
        return self.blocks * self.block_bytes

    @property
    def box_lines(self) -> int:
        """The lines in one TMA box."""
        if self.piece and self.k_major:
            return self.piece
        if self.is_tail:
            return MMA_K // self.sharers
        return math.gcd(self.lines, 32) if self.trimmed else self.lines // self.sharers


@dataclass(frozen=True)
class Variant:
    """One binary's switches. All sizes but a packed K come at run time, so it serves many sites."""

    form: str
    dtype: str
    a_k_major: bool
    b_k_major: bool
    graph: Epilogue
    block_m: int
    block_n: int
    block_k: int
    swap_ab: bool
    pingpong: bool
    cluster_m: int
    cluster_n: int
    trim: int  # a tile with few rows narrows its WGMMA, in steps of this many; 0 for never
    strip: int  # how much of the wide axis is stored at a time
    ragged_edge: bool = False  # whether a reduction can reach past the last column
    gather: bool = False  # the tokens are read through a table
    routed: str = "a"  # the operand that holds them
    pair: str | None = None  # the axis along which `b` is two tensors
    scales: Scales | None = None  # with FP8 operands whose sums are promoted
    blocks: int = 0  # where `b` is in MXFP4, how many scales each of its lines has

    @property
    def packed(self) -> bool:
        return self.blocks > 0

    @property
    def cluster(self) -> int:
        return self.cluster_m * self.cluster_n

    @cached_property
    def a(self) -> Operand:
        shape = self.block_m, self.block_k, self.a_k_major, ITEM_BYTES[self.dtype]
        trimmed = self.trim > 0 or self.rests
        grouped, gathered = self.form == "batched", self.gather and self.routed == "a"
        return Operand(*shape, self.cluster_n, grouped, trimmed, offset=0, gathered=gathered)

    @cached_property
    def b(self) -> Operand:
        grouped = self.form in ("batched", "ragged_m")
        item_bytes = 1 if self.packed else ITEM_BYTES[self.dtype]
        shape = self.block_n, self.block_k, self.b_k_major, item_bytes
        # Either way, a thread gets the same place of both halves.
        piece = (SLAB if self.swap_ab else self.columns) if self.graph.gate else 0
        gathered, offset = self.gather and self.routed == "b", self.a.stage_bytes
        whole = Operand(*shape, self.cluster_m, grouped, False, offset, piece, pair=self.pair)
        return dataclasses.replace(whole, gathered=gathered, packed=self.packed)

    @property
    def gathered(self) -> Operand:
        return self.a if self.routed == "a" else self.b

    @property
    def tall(self) -> Operand:
        return self.b if self.swap_ab else self.a

    @property
    def wide(self) -> Operand:
        return self.a if self.swap_ab else self.b

    @property
    def slabs(self) -> int:
        """How many slabs one warpgroup computes."""
        return self.tall.size // SLAB // (1 if self.pingpong else 2)

    @property
    def slab_registers(self) -> int:
        return self.wide.size // 2

    @cached_property
    def resident(self) -> int:
        """How many blocks share a multiprocessor. Decoding for few rows needs many warps."""
        is_short = self.packed and self.block_m <= 32
        return 2 if is_short and self._needed(LEAST_STAGES, 2, 2) <= _share_of(2) else 1

    @property
    def accumulators(self) -> int:
        """The registers that hold a consumer's share of a tile."""
        return self.slabs * self.slab_registers

    @property
    def copier_pairs(self) -> int:
        """How many pairs of warps copy. Two of three are a warpgroup of their own.

        Under ragged M each copy takes an address of its own, and one pair cannot keep up.
        """
        is_busy = self.gather and self.form == "ragged_m" and self.block_m > 64
        has_room = not self.scales and self.accumulators <= (160 if self.staged else 192)
        # ptxas refuses a WGMMA that needs more registers than a thread has at the launch.
        return 3 if is_busy and has_room and self.wide.size <= 192 else 1

    @property
    def threads(self) -> int:
        return 384 + 64 * (self.copier_pairs - 1)

    @property
    def registers(self) -> tuple[int, int]:
        """The registers for each thread that is no consumer, and for each consumer."""
        if self.resident > 1:
            return 32, 104
        if self.copier_pairs > 1:
            return 32, 224
        if self.scales:  # the warps that fetch scales need more than 24
            return 40, 232
        # Those that gather are quicker with more, which only captured strips need as much.
        has_epilogue = bool(self.staged) if self.gather else len(self.graph.nodes) > 1
        return (24, 240) if self.accumulators + has_epilogue > 192 else (40, 232)

    @property
    def launch_registers(self) -> int:
        """What each thread must start with. With fewer, the consumers would wait for ever."""
        return math.ceil(
            ((self.threads - 256) * self.registers[0] + 256 * self.registers[1]) / self.threads
        )

    @property
    def widths(self) -> tuple[int, ...]:
        """The WGMMA widths among which a tile chooses."""
        step = self.trim or self.wide.size
        return (*range(step, self.wide.size, step), self.wide.size)

    @property
    def mma_width(self) -> int:
        """The most columns in one WGMMA. In FP8, equal parts of the wide axis take turns."""
        return self.wide.size // (math.ceil(self.wide.size / MOST_PROMOTED) if self.scales else 1)

    @property
    def has_tails(self) -> bool:
        """Whether a group's last step comes through ragged tensor maps, with zeros past its end."""
        return self.form == "ragged_k" and not self.a_k_major

    @property
    def clears_edges(self) -> bool:
        """Whether the consumers clear other groups' bytes from a group's first and last steps."""
        return self.form == "ragged_k" and self.a_k_major

    @property
    def out_grouped(self) -> bool:
        return self.form in ("batched", "ragged_k")

    @property
    def stage_bytes(self) -> int:
        return self.a.stage_bytes + self.b.stage_bytes

    @property
    def may_start_early(self) -> bool:
        """Whether it makes use of `Operands.settled`, which says nothing of the routing."""
        return self.form == "ragged_m" and not self.gather

    @property
    def rests(self) -> bool:
        """Whether the second warpgroup sits out a tile whose rows all belong to the first."""
        shares_rows = not self.swap_ab and not self.pingpong
        return self.scales is not None and self.form == "ragged_m" and shares_rows

    # The lists of tokens

    @property
    def lists(self) -> int:
        return (MAX_LISTS if self.form == "ragged_k" else 2) * self.gather

    @property
    def list_rows(self) -> int:
        return LIST_DEPTH if self.form == "ragged_k" else 32 * math.ceil(self.block_m / 32)

    @property
    def list_bytes(self) -> int:
        return 4 * self.list_rows

    # The scales that a stage carries, as fp32: for each period, its rows' and then its runs'

    @property
    def periods(self) -> int:
        return self.block_k // self.scales.period if self.scales else 1

    @property
    def run(self) -> int:
        """The lines of B's tile that share a scale."""
        return math.gcd(self.scales.run if self.scales else 0, self.b.piece or self.block_n)

    @property
    def scale_counts(self) -> tuple[int, int]:
        """How many scales a period has for the rows, and for the runs."""
        if self.scales is None:
            return 0, 0
        return self.block_m * bool(self.scales.a), self.block_n // self.run * self.scales.stages_b

    @property
    def period_bytes(self) -> int:
        return 8 * math.ceil(sum(self.scale_counts) / 2)

    @property
    def scale_bytes(self) -> int:
        return self.periods * self.period_bytes

    @property
    def copies(self) -> bool:
        """Whether warps copy rows or scales into the stages, beside TMA."""
        return self.gather or self.scale_bytes > 0

    # The epilogue's view of a tile

    def turned(self, pair: Sequence[T]) -> tuple[T, T]:
        """Reorder a pair from (rows, columns) to (tall, wide), or back."""
        return (pair[1], pair[0]) if self.swap_ab else (pair[0], pair[1])

    @property
    def columns(self) -> int:
        """The columns of the epilogue's domain in one tile."""
        return self.graph.width(self.block_n)

    @property
    def units(self) -> int:
        """The slabs of the domain that one warpgroup has."""
        return self.graph.width(self.slabs) if self.swap_ab else self.slabs

    @property
    def span(self) -> int:
        """A tile's share of the domain along the wide axis."""
        return self.block_m if self.swap_ab else self.columns

    @property
    def steps(self) -> int:
        """How many strips one warpgroup stores for each tile."""
        return self.units * self.span // self.strip

    @property
    def alignment(self) -> Grain:
        """Powers of two that divide where a warpgroup's part begins, as (tall, wide)."""
        rows, columns = self.turned([size & -size for size in (self.units * SLAB, self.span)])
        return self.turned((1 if self.form == "ragged_m" else rows, columns))

    @property
    def reach(self) -> Grain:
        """The most rows and columns that a reduction spans. Only `slab_sums` leave a warp."""
        tall, wide = self.alignment
        return self.turned((SLAB if self.slab_sums else min(tall, WARP_TALL), wide))

    @cached_property
    def slab_sums(self) -> tuple[int, ...]:
        """The outputs that only store a reduction of each row over a slab of columns.

        There are none unless the columns are tall, and nothing else spans more of them than a warp.
        """
        graph, grain = self.graph, (1, SLAB)
        wide = {i: n for i, n in enumerate(graph.nodes) if n.grain and n.grain[1] > WARP_TALL}
        outputs = {i: out for i, out in enumerate(graph.outputs) if wide.keys() & out.nodes}
        possible = (
            self.swap_ab
            and all((node.source, node.grain) == (FINE, grain) for node in wide.values())
            and not any(wide.keys() & node.args for node in graph.nodes)
            and all(out == Output(out.node, out.dtype, grain) for out in outputs.values())
            and all(o.grain[1] <= WARP_TALL or i in outputs for i, o in enumerate(graph.outputs))
        )
        return tuple(outputs) if possible else ()

    @cached_property
    def vectors(self) -> tuple[int, ...]:
        """The captured fp32 vectors along the wide axis, if each strip ends with a barrier."""
        return tuple(
            number
            for number, it in enumerate(self.graph.captures)
            if self.turned((it.by_row, it.by_column)) == (False, True)
            and (it.dtype, it.grain, it.halves) == ("float32", FINE, None)
            and self.syncs_strips
        )

    @property
    def syncs_strips(self) -> bool:
        return bool(self.stored or self.staged or self.slab_sums)

    @cached_property
    def quantises(self) -> bool:
        return any(part.dtype in QUANTISED for part in (*self.graph.outputs, *self.graph.nodes))  # type: ignore[attr-defined]

    @cached_property
    def stored(self) -> tuple[Plane, ...]:
        return stored_planes(self.graph)

    @cached_property
    def staged(self) -> tuple[Plane, ...]:
        """The captured planes that TMA fetches.

        There are none if a reduction is wider than a strip, since it would read strips that are not
        there yet.
        """
        grains = [self.graph.reach, *(output.grain for output in self.graph.outputs)]
        narrow = all(self.turned(grain)[1] <= self.strip for grain in grains)
        return staged_planes(self.graph) if narrow else ()

    @property
    def maps(self) -> int:
        return len({plane.slot for plane in self.stored + self.staged})

    @property
    def other_arguments(self) -> int:
        """How many integers follow those that every variant takes."""
        tensors = 3 * (len(self.graph.outputs) + len(self.graph.captures) - 1)
        return tensors + bool(self.pair) + SCALE_ARGUMENTS * sum(self.scaled)

    @property
    def scaled(self) -> tuple[bool, bool]:
        """Whether `a` has scales, and whether `b` has."""
        return bool(self.scales and self.scales.a), self.packed or bool(
            self.scales and self.scales.b
        )

    # Shared memory

    def row_bytes(self, plane: Plane) -> int:
        """The bytes in one row of a plane's strip, as it lies in the tensor."""
        return self.turned((SLAB, self.strip))[1] * plane.bits // 8

    def strips_bytes(self, planes: Sequence[Plane]) -> int:
        """The bytes in one strip of each of these planes."""
        return SLAB * self.strip * sum(plane.bits for plane in planes) // 8

    @property
    def buffer_bytes(self) -> int:
        return self.strips_bytes(self.stored)

    def _needed(self, stages: int, buffers: int, ahead: int) -> int:
        """The shared memory for this many stages, store buffers and fetch buffers."""
        rings = buffers * self.buffer_bytes + ahead * self.strips_bytes(self.staged)
        fixed = self._control_bytes(stages) + sum(self.table_bytes)
        return fixed + stages * self.stage_bytes + 2 * rings

    def _room(self, stages: int, buffers: int, ahead: int) -> int:
        return _share_of(self.resident) - self._needed(stages, buffers, ahead)

    @property
    def table_bytes(self) -> tuple[int, int, int, int]:
        """The bytes of MXFP4's scales, the lists of tokens, the vectors and `slab_sums`' parts."""
        vectors, parts = len(self.vectors) * 4 * self.span, len(self.slab_sums) * 32 * self.strip
        return self.block_n * self.blocks, self.lists * self.list_bytes, 2 * vectors, 2 * parts

    def _control_bytes(self, stages: int) -> int:
        return _CONTROL_BYTES + stages * (16 + self.scale_bytes)

    @cached_property
    def stages(self) -> int:
        """The most stages that leave each warpgroup two buffers of each kind."""
        return sum(self._room(stages + 1, 2, 2) >= 0 for stages in range(MAX_STAGES))

    @cached_property
    def ahead(self) -> int:
        """How many steps early the captured strips are fetched."""
        return MAX_AHEAD if self._room(self.stages, 2, MAX_AHEAD) >= 0 else 2

    @cached_property
    def buffers(self) -> int:
        """How many buffers each warpgroup has for its stores."""
        return min(self._room(self.stages, 0, self.ahead) // max(2 * self.buffer_bytes, 1), 8)

    @property
    def shared_bytes(self) -> int:
        return self._needed(self.stages, self.buffers, self.ahead)


def _share_of(blocks: int) -> int:
    """The most shared memory for each of this many blocks on a multiprocessor."""
    return (SHARED_BYTES + _RESERVED_BYTES) // blocks - _RESERVED_BYTES


def passes_for(site: Site, config: Config) -> Passes:
    """The passes of the site's epilogue, of which the config's GEMM runs the first."""
    return passes_of(site.graph, outline_of(site, config).reach, site.m, site.n)


def variant_for(site: Site, config: Config) -> Variant:
    """A config's variant, with as much of the epilogue as its tile can hold."""
    return _variant_for(site, tuple(map(config.get, _COMPILED)))


@lru_cache(maxsize=2048)  # up to 32 configs share a binary
def _variant_for(site: Site, settings: tuple[Any, ...]) -> Variant:
    config = dict(zip(_COMPILED, settings, strict=True))
    v = outline_of(site, config)
    if site.epilogue is None:
        return v
    graph = shortened(passes_for(site, config).steps[0].graph)
    ragged_edge = graph.width(site.n or 0) % graph.reach[1] != 0
    return dataclasses.replace(v, graph=graph, ragged_edge=ragged_edge)


def outline_of(site: Site, config: Config) -> Variant:
    """A config's variant with the site's whole epilogue, which may be more than a tile can hold."""
    settings: dict[str, Any] = {name: int(config[name]) for name in _SIZES}
    settings |= {name: bool(config.get(name)) for name in _SWITCHES}
    settings["routed"] = site.routed if settings["gather"] else "a"
    k_major = site.a_major == "k", site.b_major == "k"
    settings |= {"pair": site.b_pair, "scales": scales_of(site) if promotes(site) else None}
    settings["blocks"] = (site.k or 0) // MX_BLOCK * site.packed
    return Variant(site.form, site.dtype, *k_major, site.graph, **settings)
