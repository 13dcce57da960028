"""The compile-time switches of the Triton kernels. Equal variants share one binary."""

from dataclasses import dataclass, replace
from typing import Any

from gemmtune.core.dtypes import E4M3, FP4, ITEM_BYTES
from gemmtune.core.epilogue import WHOLE, Epilogue, finest
from gemmtune.core.problem import Site
from gemmtune.core.results import Config
from gemmtune.core.scaling import MX_BLOCK
from gemmtune.core.target import Device
from gemmtune.kernels.tl.scales import Applied, applied, mma_dtype, shares_one_scale, slice_of

# The order in which a ragged-K kernel visits groups, whose tiles differ in cost.
AS_GIVEN, LARGEST_FIRST, ALTERNATING = 0, 1, 2

SPLITS = (2, 4, 8)  # of K


@dataclass(frozen=True)
class Variant:
    """One binary's switches. Of the sizes, only what is known to divide them is compiled in."""

    form: str
    dtype: str  # of a GEMM's A, or of another kernel's source
    aligned: bool
    interpreted: bool
    divisors: tuple[int, int, int]  # of M, N and K
    block_m: int
    block_n: int
    block_k: int = 0
    b_dtype: str = ""
    warps: int = 4
    stages: int = 1
    a_k_major: bool = True
    b_k_major: bool = True
    block_groups: int = 0  # the offsets are held in a vector of this length
    tma_load: bool = False
    tma_store: bool = False
    store_parts: int = 1
    swap_ab: bool = False
    flatten: bool = False
    partials: bool = False
    stream_b: bool = False  # L2 evicts it first
    order: int = AS_GIVEN
    gate: str = ""
    soft_fp8: bool = False  # there is no instruction that converts to it or from it
    reads_product: bool = True
    finds_groups: bool = False  # a tile's rows may belong to several
    gather: bool = False  # the rows of A are read through a table
    top_k: int = 0
    mma_sync: bool = False  # the tensor cores read their operands from registers
    awaits_dots: bool = False  # each dot ends before the next slice is loaded
    mma_dtype: str = ""
    slice_k: int = 0  # how much of K one dot takes
    two_dots: bool = False  # each half of a gated product has its own accumulator
    pair: str = ""  # the axis along which B comes as two tensors
    starts_early: bool = False  # it may prefetch B while the previous kernel runs
    # Each operand's scales: how they are applied, their dtype and their block.
    a_applied: Applied = ""
    a_scale_dtype: str = ""
    a_outer: int = 0
    a_depth: int = 0
    b_applied: Applied = ""
    b_scale_dtype: str = ""
    b_outer: int = 0
    b_depth: int = 0
    b_uniform: bool = False  # the columns of a dot share a scale
    units: int = 0  # how many scales a block that quantises makes
    most_splits: int = 1  # of K, whose sums a finishing pass adds
    registers: int | None = None  # told none, the assembler saves them by spacing out the loads
    rehearses: bool = False  # a finishing pass may read all but the sums before it waits
    chained: bool = False  # it has programmatic dependent launch; set for the compiler's target

    @property
    def scales_across(self) -> int:
        """How many of A's scales belong to the columns of a block that moves or quantises rows."""
        return max(self.block_n // self.a_depth, 1)

    @property
    def chunk_bits(self) -> int:
        return self.block_m.bit_length() - 1

    @property
    def choices_in_flight(self) -> int:
        return self.top_k if self.top_k <= 16 else 8

    @property
    def strip(self) -> int:
        """How many columns of its domain the epilogue takes at a time."""
        return self.block_n // self.store_parts // (2 if self.gate else 1)

    @property
    def width_divisor(self) -> int:
        """A number that is known to divide the width of the epilogue's domain."""
        return max(self.divisors[1] // (2 if self.gate else 1), 1)

    @property
    def dot_n(self) -> int:
        """How many columns one dot takes."""
        return self.block_n // 2 if self.two_dots else self.block_n

    @property
    def row_axis(self) -> int:
        """The accumulator's axis that counts A's rows."""
        return int(self.swap_ab)

    @property
    def k_halves(self) -> int:
        return 2 if self.pair == "k" else 1

    @property
    def up(self) -> int:
        """Which of B's tensors holds the second half of a gate."""
        return int(self.pair == "n")

    @property
    def promotes(self) -> bool:
        return "promoted" in (self.a_applied, self.b_applied)

    @property
    def scale_stages(self) -> int | None:
        """The K loop's own count of stages, with which Triton pipelines the scales' loads too."""
        return self.stages if self.promotes else None

    @property
    def most_registers(self) -> int | None:
        """A cap that lets several blocks with few rows share a multiprocessor.

        With none, the assembler spends as many on addresses as it likes.
        """
        wide_loads = self.aligned and self.a_k_major and self.b_k_major and self.ragged_m
        light = self.block_m == 16 and self.slice_k == self.block_k and wide_loads
        return 128 if light and self.mma_dtype == E4M3 else self.registers

    @property
    def splits_edges(self) -> bool:
        """Whether a group's unaligned ends along K are multiplied apart, so the rest loads wide.

        FP8 training's weight gradient needs it, since its K is both ragged and contiguous.
        """
        contiguous = self.ragged_k and self.aligned and self.a_k_major and self.b_k_major
        plain = not (self.gate or self.a_applied or self.b_applied)
        return contiguous and plain and self.dtype == self.b_dtype == E4M3

    @property
    def b_bytes(self) -> int:
        return ITEM_BYTES[self.b_dtype]

    @property
    def b_per_item(self) -> int:
        """How many of B's values one item holds."""
        return 2 if self.b_dtype == FP4 else 1

    @property
    def items_a_scale(self) -> int:
        """How many items of a packed B share a scale."""
        return self.b_outer * self.b_depth // self.b_per_item

    @property
    def precision(self) -> str:
        """That of a dot in fp32. TF32 holds any float16 and any MXFP4 weight exactly."""
        return "tf32" if (self.dtype, self.b_dtype) == ("float16", FP4) else "ieee"

    @property
    def b_eviction(self) -> str:
        return "evict_first" if self.stream_b else ""

    @property
    def turns_a(self) -> bool:
        """Whether A is the left operand of `mma.sync`, which must not be a load's transpose."""
        return self.mma_sync and not self.swap_ab

    @property
    def turns_b(self) -> bool:
        return self.mma_sync and self.swap_ab

    @property
    def ragged(self) -> bool:
        return self.form.startswith("ragged")

    @property
    def ragged_m(self) -> bool:
        return self.form == "ragged_m"

    @property
    def ragged_n(self) -> bool:
        return self.form == "ragged_n"

    @property
    def ragged_k(self) -> bool:
        return self.form == "ragged_k"

    @property
    def a_grouped(self) -> bool:
        return self.form in ("batched", "ragged_n")

    @property
    def b_grouped(self) -> bool:
        return self.form in ("batched", "ragged_m")

    @property
    def out_grouped(self) -> bool:
        return self.form in ("batched", "ragged_k")


def _divisors(site: Site) -> tuple[int, int, int]:
    """Powers of two that are known to divide M, N and K."""
    step = 16 if E4M3 in (site.a_dtype, site.b_dtype) else 8  # the elements in a wide load
    step = MX_BLOCK if site.packed else step

    def divisor(size: int | None, most: int) -> int:
        return min(size & -size, most) if size and size % 8 == 0 else 1

    m, n = divisor(site.m, step), divisor(site.n, step)
    k = divisor(site.k, 2 * step if site.b_pair == "k" else step)
    if site.n and not site.graph.plain:
        n = min(site.n & -site.n, 256)
    return m, n, k


def uses_mma_sync(device: Device) -> bool:
    """Whether the tensor cores read operands from registers, as on Ampere, Ada and sm_12x."""
    return device.arch // 10 in (8, 12)


def awaits_dots(site: Site, swap_ab: bool, device: Device) -> bool:
    """Whether WGMMA's left operand is converted first, and so is read from registers.

    Triton would leave such a dot in flight at the end of a K step. The assembler then gives its
    registers to the next step while they are still being read, and the sums come out wrong.
    """
    dtype, way = (site.b_dtype, applied(site)[1]) if swap_ab else (site.a_dtype, applied(site)[0])
    return device.is_hopper and (dtype != mma_dtype(site, device) or way == "folded")


def _soft_fp8(graph: Epilogue, device: Device) -> bool:
    """Whether the epilogue must convert to fp8 with integer code."""
    return not graph.plain and (not device.is_gpu or device.arch < 89)


def _block_groups(site: Site, device: Device) -> int:
    """The length of the vector that holds the offsets."""
    if not site.ragged:
        return 0
    exact = max(2, 1 << (site.groups - 1).bit_length())
    if not device.is_gpu:
        return exact
    # Up to 32 offsets need one warp and up to 128 one warpgroup, however few they are.
    return 32 if exact <= 32 else max(exact, 128)


def has_two_dots(site: Site, tma: bool, swap_ab: bool) -> bool:
    """Whether each half of a gated product has its own accumulator.

    The halves of a pair lie apart, and scaled ones have their own scales. WGMMA cannot read one TMA
    box of both if it is N-major, and Triton would pass it through registers as the left operand.
    """
    apart = site.b_pair == "n" or site.b_scaling is not None
    awkward = tma and (swap_ab or site.b_major == "n")
    return site.graph.gate == "concatenated" and (apart or awkward)


def _starts_early(site: Site, config: Config, device: Device) -> bool:
    """Whether the GEMM is like an expert layer's second one, at few rows."""
    plain = not (site.graph.gate or site.b_pair or site.top_k) and config["split_k"] == 1
    laid_out = site.form == "ragged_m" and site.b_major == "k" and site.aligned
    return plain and laid_out and int(config["block_m"]) <= 64 and not 0 < device.arch < 90


def _scale_switches(site: Site) -> dict[str, Any]:
    switches: dict[str, Any] = {}
    for name, s, way in zip("ab", (site.a_scaling, site.b_scaling), applied(site), strict=True):
        if s is not None:
            own = {"applied": way, "scale_dtype": s.dtype, "outer": s.outer, "depth": s.depth}
            switches |= {f"{name}_{key}": value for key, value in own.items()}
    return switches


def gemm_variant(site: Site, config: Config, device: Device, tma: bool) -> Variant:
    """The variant of a config's GEMM. The site's epilogue must fit in the config's tile."""
    two_dots = has_two_dots(site, tma, bool(config["swap_ab"]))
    reads_bytes = E4M3 in (site.a_dtype, site.b_dtype) and device.arch < 89
    return Variant(
        site.form,
        site.a_dtype,
        site.aligned,
        not device.is_gpu,
        _divisors(site),
        block_m=int(config["block_m"]),
        block_n=int(config["block_n"]),
        block_k=int(config["block_k"]),
        b_dtype=site.b_dtype,
        warps=int(config["warps"]),
        stages=int(config["stages"]),
        a_k_major=site.a_major == "k",
        b_k_major=site.b_major == "k",
        block_groups=_block_groups(site, device),
        tma_load=tma,
        tma_store=bool(config["tma_store"]),
        store_parts=int(config["store_parts"]),
        swap_ab=bool(config["swap_ab"]),
        flatten=bool(config["flatten"]),
        partials=config["split_k"] != 1,
        stream_b=bool(config["stream_b"]),
        order=int(config["order"]),
        gate=site.graph.gate or "",
        soft_fp8=reads_bytes or _soft_fp8(site.graph, device),
        gather=bool(config.get("gather")),
        mma_sync=uses_mma_sync(device),
        awaits_dots=awaits_dots(site, bool(config["swap_ab"]), device),
        mma_dtype=mma_dtype(site, device),
        slice_k=slice_of(site, int(config["block_k"])),
        two_dots=two_dots,
        pair=site.b_pair or "",
        starts_early=_starts_early(site, config, device),
        b_uniform=shares_one_scale(site, int(config["block_n"]) >> two_dots),
        **_scale_switches(site),
    )


def finish_variant(site: Site, graph: Epilogue, device: Device, source_dtype: str) -> Variant:
    """The variant of the kernel that applies one pass of the site's epilogue."""
    form = "batched" if site.form in ("batched", "ragged_k") else "dense"
    divisors = (1, _divisors(site)[1], 1)
    aligned, gated = site.aligned, 2 if graph.gate else 1
    if not site.graph.plain:
        form = site.form if site.form in ("ragged_m", "ragged_n") else form
        aligned &= len(graph.captures) == len(site.graph.captures) or divisors[1] >= 4 * gated
    # A pass that only reads partial results has few elements, so its tile covers many.
    sources = [node.source for node in graph.nodes if node.source]
    fine = finest(*graph.grains, *sources, *(output.grain for output in graph.outputs))
    rows = max((8 if device.is_gpu else 64) * fine[0], graph.reach[0])
    columns = max(256 // gated * fine[1] * 8 * fine[0] // rows, 32, graph.reach[1])
    columns = min(columns if device.is_gpu else max(columns, 256 // gated), WHOLE)
    if columns == WHOLE and fine[1] == WHOLE:
        rows = max(rows, 256 * fine[0])
    elements = rows // fine[0] * max(columns // fine[1], 1) * gated
    read = [node.index or 0 for node in graph.nodes if node.op == "capture"]
    return Variant(
        form,
        source_dtype,
        aligned,
        not device.is_gpu,
        divisors,
        min(rows, WHOLE),
        columns * gated,
        warps=min(max(elements // 2048, 4), 16),
        gate=graph.gate or "",
        soft_fp8=_soft_fp8(graph, device),
        reads_product=any(node.op == "acc" for node in graph.nodes),
        finds_groups=any(graph.captures[index].per_group for index in read),
    )


def summing(finishing: Variant, graph: Epilogue, first: bool) -> Variant:
    """The variant of a pass that adds up a split K, which may be the `first` after the GEMM."""
    variant = replace(finishing, most_splits=max(SPLITS), rehearses=first)
    by_rows = graph.reach[0] == 1 and all(output.grain[0] == 1 for output in graph.outputs)
    # With half the rows, a thread has the registers to load from all the slabs at once.
    small = replace(variant, block_m=4, registers=128)
    return small if by_rows and variant.block_m == 8 else variant
