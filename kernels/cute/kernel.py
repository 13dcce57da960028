"""The CuTe kernel under the kernel contract."""

from collections.abc import Hashable

from gemmtune.core.problem import Site
from gemmtune.core.results import Config
from gemmtune.core.target import Device
from gemmtune.kernels.contract import Launch, Resources
from gemmtune.kernels.cost import Tiling
from gemmtune.kernels.cute import binary, cost, space
from gemmtune.kernels.cute.launch import Gemm
from gemmtune.kernels.cute.variant import variant_for
from gemmtune.kernels.source import source_digest
from gemmtune.kernels.tiled import TiledKernel

MAX_OUTPUTS = 2
_SIXTEEN_BITS = ("bfloat16", "float16")
_INEXACT = {"sin", "cos"}  # the hardware's are good only near zero


class CuteKernel(TiledKernel):
    name = "cute.hopper"

    def versions(self) -> dict[str, str]:
        digest = source_digest(*binary.SOURCES, "cute/launch.py", "cute/space.py")
        return binary.tool_versions() | {"source": digest}

    def declines(self, site: Site, device: Device) -> str | None:
        graph = site.graph
        if device.arch != 90:
            return f"it needs a Hopper GPU, not {device.name}"
        if site.dtype not in _SIXTEEN_BITS:
            return "it takes 16-bit inputs"
        if not site.aligned or (not site.ragged and (site.n or 1) % 8):
            return "TMA needs pointers and strides that are multiples of 16 bytes"
        if site.form == "ragged_n":
            return "it does not take offsets that split N"
        if site.ragged and site.row_axis in (site.a_major, site.b_major):
            return "TMA cannot start a group in the middle of the axis that has stride 1"
        if not graph.plain:
            return "it takes pointwise epilogues, with no gate, reduction or quantisation"
        if len(graph.outputs) > MAX_OUTPUTS:
            return f"it stores at most {MAX_OUTPUTS} outputs, not {len(graph.outputs)}"
        if any(output.dtype not in _SIXTEEN_BITS for output in graph.outputs):
            return "it stores 16-bit outputs"
        if inexact := _INEXACT & {node.op for node in graph.nodes}:
            return f"it has no exact {min(inexact)}"
        return None

    def space(self, site: Site, device: Device) -> list[Config]:
        return space.space(site)

    def tiling(self, site: Site, config: Config, device: Device) -> Tiling:
        return cost.tiling(site, config)

    def binary_key(self, site: Site, config: Config, device: Device) -> Hashable:
        return variant_for(site, config)

    def compile(self, site: Site, config: Config, device: Device) -> Resources:
        return binary.resources_of(variant_for(site, config))

    def load(self, site: Site, config: Config, device: Device) -> Launch:
        return Gemm(site, config, device)
