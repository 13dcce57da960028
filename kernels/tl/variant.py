"""The compile-time switches of the Triton kernels. Equal variants share one binary."""

from dataclasses import dataclass

from gemmtune.core.epilogue import Epilogue
from gemmtune.core.problem import Site
from gemmtune.core.results import Config
from gemmtune.core.target import Device

# The order in which a ragged-K kernel visits groups, whose tiles differ in cost.
AS_GIVEN, LARGEST_FIRST, ALTERNATING = 0, 1, 2


@dataclass(frozen=True)
class Variant:
    """Sizes are run-time arguments; only what is known of their divisibility is compiled in."""

    form: str
    dtype: str
    aligned: bool
    interpreted: bool
    divisors: tuple[int, int, int]  # of M, N and K
    block_m: int
    block_n: int
    block_k: int = 0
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


PARTIAL_SUMS = Epilogue.identity("float32")


def _divisors(site: Site) -> tuple[int, int, int]:
    m, n, k = (8 if size and size % 8 == 0 else 1 for size in (site.m, site.n, site.k))
    return m, n, k


def _block_groups(site: Site, device: Device) -> int:
    if not site.ragged:
        return 0
    exact = max(2, 1 << (site.groups - 1).bit_length())
    if not device.is_gpu:
        return exact
    # Up to 32 offsets need one warp and up to 128 one warpgroup, however few they are.
    return 32 if exact <= 32 else max(exact, 128)


def gemm_variant(site: Site, config: Config, device: Device, tma: bool) -> Variant:
    return Variant(
        site.form,
        site.dtype,
        site.aligned,
        not device.is_gpu,
        _divisors(site),
        block_m=int(config["block_m"]),
        block_n=int(config["block_n"]),
        block_k=int(config["block_k"]),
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
    )


def finish_variant(site: Site, device: Device, source_dtype: str) -> Variant:
    """The variant of the kernel that applies the epilogue to a stored product."""
    form = "batched" if site.form in ("batched", "ragged_k") else "dense"
    divisors = (1, _divisors(site)[1], 1)
    block_m = 8 if device.is_gpu else 64
    return Variant(form, source_dtype, site.aligned, not device.is_gpu, divisors, block_m, 256)
