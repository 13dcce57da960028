"""The compile-time switches of the CuTe kernel, and the shared memory that follows from them.

WGMMA multiplies a *tall* operand, in slabs of 64, by a *wide* one, whose width moves in steps of 8.
`a` is the tall one unless `swap_ab` is set, which leaves the product transposed in registers.
"""

import math
from dataclasses import dataclass
from functools import cached_property

from gemmtune.core.epilogue import Epilogue
from gemmtune.core.problem import Site
from gemmtune.core.results import Config

SLAB = 64  # WGMMA's M, and the 16-bit elements in a swizzled line
LINE_BYTES = 128
SHARED_BYTES = 232_448
MAX_STAGES = 12
# The scheduler runs at most `stages + 3` tiles ahead of the slowest reader of its ring, because
# every tile takes a stage. So a slot is always free by the time it is written again.
RING_SLOTS = 16
RECORD_BYTES = 32
STREAM_A, STREAM_B, STREAM_OUT = 1, 2, 4  # which tensors L2 should evict first
_CONTROL_BYTES = 1024  # the ring and the barriers


@dataclass(frozen=True)
class Operand:
    """An operand's tile in one stage, as lines of 128 bytes.

    K-major, it is a block of `size` lines for every 64 of K. Otherwise it is a block of `block_k`
    lines for every 64 of `size`. The `sharers` blocks of a cluster each fetch some of every
    block's boxes, for all of them.
    """

    size: int
    block_k: int
    k_major: bool
    sharers: int
    grouped: bool
    ragged: bool  # along its lines
    trimmed: bool  # only the boxes that hold live rows are fetched
    offset: int

    @property
    def lines(self) -> int:
        return self.size if self.k_major else self.block_k

    @property
    def blocks(self) -> int:
        return math.ceil((self.block_k if self.k_major else self.size) / SLAB)

    @property
    def block_bytes(self) -> int:
        return self.lines * LINE_BYTES

    @property
    def stage_bytes(self) -> int:
        return self.blocks * self.block_bytes

    @property
    def box_lines(self) -> int:
        return math.gcd(self.lines, 32) if self.trimmed else self.lines // self.sharers


@dataclass(frozen=True)
class Variant:
    """Sizes are run-time arguments, so one binary serves every site of a form and layout."""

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

    @property
    def cluster(self) -> int:
        return self.cluster_m * self.cluster_n

    @cached_property
    def a(self) -> Operand:
        grouped, ragged = self.form == "batched", self.form.startswith("ragged")
        shape = self.block_m, self.block_k, self.a_k_major
        return Operand(*shape, self.cluster_n, grouped, ragged, self.trim > 0, offset=0)

    @cached_property
    def b(self) -> Operand:
        grouped, ragged = self.form in ("batched", "ragged_m"), self.form == "ragged_k"
        shape = self.block_n, self.block_k, self.b_k_major
        return Operand(*shape, self.cluster_m, grouped, ragged, False, self.a.stage_bytes)

    @property
    def tall(self) -> Operand:
        return self.b if self.swap_ab else self.a

    @property
    def wide(self) -> Operand:
        return self.a if self.swap_ab else self.b

    @property
    def slabs(self) -> int:
        """How many one warpgroup computes."""
        return self.tall.size // SLAB // (1 if self.pingpong else 2)

    @property
    def slab_registers(self) -> int:
        return self.wide.size // 2

    @property
    def registers(self) -> tuple[int, int]:
        """For each thread of the first warpgroup, and of the consumers."""
        return (24, 240) if self.slabs * self.slab_registers > 192 else (40, 232)

    @property
    def widths(self) -> tuple[int, ...]:
        step = self.trim or self.wide.size
        return (*range(step, self.wide.size, step), self.wide.size)

    @property
    def out_grouped(self) -> bool:
        return self.form in ("batched", "ragged_k")

    @property
    def out_box(self) -> tuple[int, int]:
        """The rows and columns of one store."""
        return (self.strip, SLAB) if self.swap_ab else (SLAB, self.strip)

    @property
    def stage_bytes(self) -> int:
        return self.a.stage_bytes + self.b.stage_bytes

    @property
    def strip_bytes(self) -> int:
        """One output's."""
        return SLAB * self.strip * 2

    @property
    def buffer_bytes(self) -> int:
        return self.strip_bytes * len(self.graph.outputs)

    @property
    def stages(self) -> int:
        """As many as leave each warpgroup two store buffers."""
        room = SHARED_BYTES - _CONTROL_BYTES - 4 * self.buffer_bytes
        return min(room // self.stage_bytes, MAX_STAGES)

    @property
    def buffers(self) -> int:
        """For each warpgroup."""
        room = SHARED_BYTES - _CONTROL_BYTES - self.stages * self.stage_bytes
        return min(room // (2 * self.buffer_bytes), 8)

    @property
    def control_offset(self) -> int:
        return self.stages * self.stage_bytes + 2 * self.buffers * self.buffer_bytes

    @property
    def shared_bytes(self) -> int:
        return self.control_offset + _CONTROL_BYTES


def variant_for(site: Site, config: Config) -> Variant:
    return Variant(
        site.form,
        site.dtype,
        site.a_major == "k",
        site.b_major == "k",
        site.graph,
        block_m=int(config["block_m"]),
        block_n=int(config["block_n"]),
        block_k=int(config["block_k"]),
        swap_ab=bool(config["swap_ab"]),
        pingpong=bool(config["pingpong"]),
        cluster_m=int(config["cluster_m"]),
        cluster_n=int(config["cluster_n"]),
        trim=int(config["trim"]),
        strip=int(config["strip"]),
    )
