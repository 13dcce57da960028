"""The Triton kernels under the kernel contract."""

from collections.abc import Hashable

from gemmtune.core.dtypes import E4M3, ITEM_BYTES
from gemmtune.core.problem import Site
from gemmtune.core.results import Config
from gemmtune.core.scaling import MX_BLOCK
from gemmtune.core.target import ROCM, Device
from gemmtune.kernels.build import Build
from gemmtune.kernels.contract import Launch, Resources
from gemmtune.kernels.cost_model import Tiling
from gemmtune.kernels.moe.permute import after_gather, entries_before_gemm
from gemmtune.kernels.tiled import TiledKernel, why_no_tma
from gemmtune.kernels.tl import space
from gemmtune.kernels.tl.binary import binary_for, builds_for
from gemmtune.kernels.tl.epilogue_split import fused_site, gemm_passes
from gemmtune.kernels.tl.finish import entries_after_gemm
from gemmtune.kernels.tl.launch import gemm_entry_for, later_entries_for, launch_for
from gemmtune.kernels.tl.scales import LONGEST_SLICE, mma_dtype, shares_one_scale, sums_slices_apart
from gemmtune.kernels.tl.space import can_store_by_tma, shared_bytes
from gemmtune.kernels.versions import family_versions

MAX_GROUPS = 4096  # a block holds all the offsets in registers


class TritonKernel(TiledKernel):
    """The Triton GEMM.

    It loads by TMA, or by pointers, which take any alignment and ragged axis.
    """

    def __init__(self, tma: bool) -> None:
        self.tma = tma
        self.name = "triton.tma" if tma else "triton.pointer"

    def versions(self) -> dict[str, str]:
        return family_versions(self.family, {})

    def declines(self, site: Site, device: Device) -> str | None:
        if device.arch == ROCM:
            return f"it needs an NVIDIA GPU, not {device.name}"
        if device.is_gpu and device.arch < (90 if self.tma else 80):
            return f"{device.name} is older than {'Hopper' if self.tma else 'Ampere'}"
        if site.packed and (reason := _why_not_decoded(site)):
            return reason
        if site.ragged and site.groups > MAX_GROUPS:
            return f"it takes at most {MAX_GROUPS} groups, not {site.groups}"
        if not site.graph.plain and all(c["split_k"] != 1 for c in self.space(site, device)):
            return f"no tile that holds the epilogue's groups fits in {device.name}"
        if not self.tma:
            return None
        if mma_dtype(site, device) == "float32":
            return "it multiplies in 16 bits or in fp8"
        if mma_dtype(site, device) == E4M3 and site.a_major + site.b_major != "kk":
            return "WGMMA reads fp8 only with stride 1 along K"
        if reason := why_no_tma(site):
            return reason
        halves = site.graph.gate == "concatenated" and site.b_pair != "n"
        if halves and site.b_major == "n" and (site.n or 0) * ITEM_BYTES[site.b_dtype] % 32:
            return "TMA needs the second half of N to start at a multiple of 16 bytes"
        if site.b_pair == "k" and (site.k or 0) * ITEM_BYTES[site.a_dtype] % 32:
            return "TMA needs the second half of K to start at a multiple of 16 bytes"
        return None

    def space(self, site: Site, device: Device) -> list[Config]:
        configs = space.space(fused_site(site), device, self.tma)
        if not site.top_k or self.tma:
            return configs
        passes = gemm_passes(site)
        can_gather = site.form == "ragged_m" and passes and passes.single
        choices = (True, False) if can_gather else (False,)
        return [config | {"gather": gather} for gather in choices for config in configs]

    def tiling(self, site: Site, config: Config, device: Device) -> Tiling:
        site, tma = fused_site(site), self.tma
        m, n, k = int(config["block_m"]), int(config["block_n"]), int(config["block_k"])
        threads = 32 * int(config["warps"])
        sums = 2 if sums_slices_apart(site) else 1
        registers = min(sums * m * n // threads + (50 if tma else 90), 255)
        by_memory = device.shared_bytes // shared_bytes(site, config, device)
        resident = min(by_memory, 65536 // registers // threads)
        return Tiling(
            m,
            n,
            k,
            int(config["stages"]),
            mma_width=m if config["swap_ab"] else n,
            band=config["band"],
            balanced=config["persistent"] != 1,
            rounds=config["persistent"],
            prefetches=config["flatten"],
            tma_load=tma,
            tma_store=config["tma_store"],
            spills=_spills(site, config, m * n // threads, tma),
            resident=max(resident, 1),
            split_k=config["split_k"],
            sorts=config["order"] != 0,
            swapped=config["swap_ab"],
            gathers=config.get("gather", False),
        )

    def binary_key(self, site: Site, config: Config, device: Device) -> Hashable:
        return gemm_entry_for(site, config, device, self.tma), site.graph

    def builds(self, site: Site, config: Config, device: Device) -> list[Build]:
        before = [] if config.get("gather") else entries_before_gemm(site, device)
        after = entries_after_gemm(site, later_entries_for(site, config, device), device)
        return builds_for([gemm_entry_for(site, config, device, self.tma), *before, *after], device)

    def compile(self, site: Site, config: Config, device: Device) -> Resources:
        if not device.is_gpu:
            return Resources()
        for build in self.builds(site, config, device):
            build.binary()
        return binary_for(gemm_entry_for(site, config, device, self.tma), device.arch).resources

    def load(self, site: Site, config: Config, device: Device) -> Launch:
        gemm = launch_for(site, config, device, self.tma)
        return gemm if config.get("gather") else after_gather(gemm, site, device)


def _why_not_decoded(site: Site) -> str | None:
    """Why a tile of the site's MXFP4 weights could cut through a block of them, if it could."""
    if site.b_major == "k" and site.b_pair == "k":
        return "it takes no pair along the K that is packed"
    if site.b_major == "n" and site.graph.gate == "concatenated" and (site.n or 0) // 2 % MX_BLOCK:
        return "the second half of N starts within a block of MXFP4"
    return None


def _spills(site: Site, config: Config, accumulators: int, tma: bool) -> bool:
    """Whether a config likely spills registers, as large tiles do with heavy epilogues."""
    graph = site.epilogue
    if not site.aligned and max(int(config["block_m"]), int(config["block_n"])) > 128:
        return True  # every element has an address of its own
    scaling, columns = None if site.packed else site.b_scaling, int(config["block_n"])
    if scaling and scaling.depth < LONGEST_SLICE and not shares_one_scale(site, columns // 2):
        return accumulators >= 32  # a step has several scales for each column
    if graph is None:
        return accumulators >= 128 and not (site.aligned and can_store_by_tma(site))
    light = len(graph.captures) + len(graph.outputs) <= 2
    return accumulators >= 128 and not (light and tma and config["tma_store"])
