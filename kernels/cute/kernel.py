"""The CuTe kernel under the kernel contract."""

import functools
import math
from collections.abc import Hashable

from gemmtune.core.dtypes import E4M3
from gemmtune.core.epilogue import WHOLE, stores_by_tma
from gemmtune.core.problem import Site
from gemmtune.core.process import instruction_set
from gemmtune.core.results import Config
from gemmtune.core.target import Device
from gemmtune.kernels.build import Build
from gemmtune.kernels.contract import Launch, Resources
from gemmtune.kernels.cost_model import Tiling
from gemmtune.kernels.cute import binary, space
from gemmtune.kernels.cute.launch import Gemm
from gemmtune.kernels.cute.scales import scales_of
from gemmtune.kernels.cute.tma_tensors import MAX_MAPS, staged_planes, stored_planes
from gemmtune.kernels.cute.variant import (
    LINE_BYTES,
    MAX_AHEAD,
    MMA_K_BYTES,
    SLAB,
    STREAM_B,
    STREAM_OUT,
    Variant,
    passes_for,
    variant_for,
)
from gemmtune.kernels.moe.permute import after_gather, entries_before_gemm
from gemmtune.kernels.tiled import TiledKernel, why_no_tma
from gemmtune.kernels.tl.binary import builds_for
from gemmtune.kernels.tl.finish import entries_after_gemm, pass_entries, with_later_passes
from gemmtune.kernels.versions import cute_tool_versions, family_versions

_SIXTEEN_BITS = ("bfloat16", "float16")
_LONGEST_PACKED = 16_384  # of the K at which every gate fits; without one, twice that does
_INEXACT = {"sin", "cos"}  # the hardware's are good only near zero


def _operand_fault(site: Site) -> str | None:
    """Why the kernel cannot multiply the site's operands, or `None` if it can."""
    if site.packed:
        return _packed_fault(site)
    if site.a_dtype not in (*_SIXTEEN_BITS, E4M3) or site.b_dtype != site.a_dtype:
        return "it takes two operands of one dtype, with 16 bits or in e4m3"
    if site.b_pair == "k" and (site.dtype == E4M3 or (site.k or 0) % 128):
        return "it takes a pair along K of 16-bit halves that are multiples of 64"
    if site.dtype != E4M3:
        return None
    if (site.a_major, site.b_major) != ("k", "k"):
        return "WGMMA takes FP8 operands only with stride 1 along K"
    scalings = filter(None, (site.a_scaling, site.b_scaling))
    if site.form == "ragged_k" and any(scaling.depth != WHOLE for scaling in scalings):
        return "where the offsets split K, its scales must cover all of it"
    return scales_of(site).fault


def _packed_fault(site: Site) -> str | None:
    assert site.b_scaling is not None
    if site.a_dtype != "bfloat16" or site.a_scaling:
        return "it decodes MXFP4 only to bfloat16, which holds every scale"
    along_k = site.a_major == site.b_major == "k" and site.b_scaling.outer == 1
    if not along_k or site.row_axis != "m" or site.b_pair == "k":
        return "it takes MXFP4 weights in one piece along K, with their blocks along it"
    return None


def _layout_fault(site: Site) -> str | None:
    """`why_no_tma`, but that FP8 groups may start anywhere along K: see `sm90/edges.py`."""
    clears_edges = site.form == "ragged_k" and site.dtype == E4M3
    return None if clears_edges and site.aligned else why_no_tma(site)


def _epilogue_fault(site: Site) -> str | None:
    """Why the kernel cannot run the site's epilogue, or `None` if it can."""
    graph = site.graph
    width = graph.width(site.n or 0)
    if graph.gate and site.form == "ragged_k":
        return "it does not gate a product whose offsets split K"
    if graph.gate and site.b_major == "n" and (graph.gate == "interleaved" or width % 8):
        return "TMA cannot part these weights' halves, which lie along the axis of stride 1"
    if any(output.halves == "interleaved" for output in graph.outputs):
        return "it does not interleave the halves of an output"
    if sum(map(stores_by_tma, graph.outputs)) > MAX_MAPS:
        return f"it stores at most {MAX_MAPS} outputs as large as the product"
    if any(width * plane.bits % 128 for plane in stored_planes(graph) + staged_planes(graph)):
        return "TMA needs rows, and halves of rows, that are multiples of 16 bytes"
    return None


class CuteKernel(TiledKernel):
    """The warp-specialised Hopper GEMM of `sm90/gemm.py`."""

    name = "cute.hopper"
    slow_to_start = True

    def versions(self) -> dict[str, str]:
        return family_versions(self.family, cute_tool_versions())

    def declines(self, site: Site, device: Device) -> str | None:
        graph = site.graph
        if not device.is_hopper:
            return f"it needs a Hopper GPU, not {device.name}"
        if site.form == "ragged_n":
            return "it does not take offsets that split N"
        if reason := _operand_fault(site) or _layout_fault(site) or _epilogue_fault(site):
            return reason
        if inexact := _INEXACT & {node.op for node in graph.nodes}:
            return f"it has no exact {min(inexact)}"
        if space.binaries(site):
            return None
        if site.packed and (site.k or 0) > _LONGEST_PACKED:
            return "a tile's scales for so long a K do not fit in shared memory"
        if site.form == "ragged_m" and graph.reach[0] > 1:
            return "no tile holds a reduction over rows that the offsets split"
        return "no tile holds this epilogue's reductions, or has room for its outputs"

    def space(self, site: Site, device: Device) -> list[Config]:
        return space.space(site)

    def tiling(self, site: Site, config: Config, device: Device) -> Tiling:
        streaming = int(config["streaming"])
        return _compiled_part(variant_for(site, config))._replace(
            band=config["band"],
            balanced=config["dynamic"],
            mix=config["mix"],
            stream_b=bool(streaming & STREAM_B),
            stream_out=bool(streaming & STREAM_OUT),
        )

    def binary_key(self, site: Site, config: Config, device: Device) -> Hashable:
        return variant_for(site, config), instruction_set()

    def builds(self, site: Site, config: Config, device: Device) -> list[Build]:
        before = [] if config.get("gather") else entries_before_gemm(site, device)
        later = pass_entries(site, passes_for(site, config).steps[1:], device, "float32")
        others = builds_for([*before, *entries_after_gemm(site, later, device)], device)
        return [binary.CuteBuild(variant_for(site, config)), *others]

    def compile(self, site: Site, config: Config, device: Device) -> Resources:
        for build in self.builds(site, config, device):
            build.binary()
        return binary.resources_of(variant_for(site, config))

    def load(self, site: Site, config: Config, device: Device) -> Launch:
        gemm = with_later_passes(Gemm(site, config, device), site, passes_for(site, config), device)
        return gemm if config.get("gather") else after_gather(gemm, site, device)


@functools.lru_cache(maxsize=1024)
def _compiled_part(v: Variant) -> Tiling:
    """The fields of a tiling that the binary decides."""
    row_bytes = max(map(v.row_bytes, v.stored + v.staged), default=LINE_BYTES)
    return Tiling(
        v.block_m,
        v.block_n,
        v.block_k,
        v.stages,
        mma_width=v.mma_width,
        band=1,
        balanced=False,
        specialised=True,
        pingpong=v.pingpong,
        resident=v.resident,
        crowding=max(v.accumulators / 64 - 2, 0) * len(v.staged),
        shallow=bool(v.staged) and v.ahead < MAX_AHEAD,
        shortness=math.log2(LINE_BYTES / row_bytes),
        strips=v.steps / (v.slabs * SLAB * v.wide.size),
        row_step=v.slabs * SLAB if v.rests else v.trim,
        k_step=MMA_K_BYTES // v.a.item_bytes if v.form == "ragged_k" else 0,
        cluster_m=v.cluster_m,
        cluster_n=v.cluster_n,
        swapped=v.swap_ab,
        gathers=v.gather,
        copier_pairs=v.copier_pairs,
    )
