"""cuBLAS or ATen as a candidate. It alone may store the product and so round it once."""

import dataclasses
import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from gemmtune.core.dtypes import E4M3
from gemmtune.core.problem import Load, Site, flops, least_bytes
from gemmtune.core.results import Config
from gemmtune.core.target import Device
from gemmtune.kernels.contract import Allocate, Kernel, Launch, Operands, Resources
from gemmtune.kernels.epilogue.evaluate import Offsets, copied, evaluate
from gemmtune.kernels.layout import layout_of, output_layout
from gemmtune.kernels.moe.rows import after_gather
from gemmtune.kernels.source import source_digest, triton_version
from gemmtune.kernels.tl.binary import EPILOGUE_SOURCES, binary_for
from gemmtune.kernels.tl.launch import Finish, finish_entries_for
from gemmtune.torch_compat import any_autocast, aten_fp8_mm, aten_grouped_mm

MAX_GROUPS = 1023


class LibraryKernel(Kernel):
    name = "library.aten"

    def versions(self) -> dict[str, str]:
        digest = source_digest("library/kernel.py", *EPILOGUE_SOURCES)
        return {"torch": str(torch.__version__), "triton": triton_version(), "source": digest}

    def declines(self, site: Site, device: Device) -> str | None:
        if site.dtype == E4M3 and device.is_gpu:
            return _declines_fp8(site, device)
        if not (site.ragged and device.is_gpu):
            return None
        if site.dtype != "bfloat16" or device.arch not in (90, 100):
            return "ATen reads the offsets on the host, except for bfloat16 on sm_90 and sm_100"
        if not site.aligned:
            return "ATen needs pointers and strides that are multiples of 16 bytes"
        if site.groups > MAX_GROUPS:
            return f"ATen takes at most {MAX_GROUPS} groups, not {site.groups}"
        if site.form == "ragged_n" or site.row_axis in (site.a_major, site.b_major):
            return "ATen asserts on the device if a group along the stride-1 axis is unaligned"
        return None

    def space(self, site: Site, device: Device) -> list[Config]:
        return [{}]

    def cost_us(self, site: Site, load: Load, config: Config, device: Device) -> float:
        return 5 + max(flops(site, load) / (device.sms * 5e6), least_bytes(site, load) / 2.5e6)

    def default(self, site: Site, rows: int, device: Device) -> Config:
        return {}

    def compile(self, site: Site, config: Config, device: Device) -> Resources:
        if site.epilogue and device.is_gpu:
            for entry in finish_entries_for(site, device, site.product_dtype):
                binary_for(entry, device.arch)
        return Resources()

    def load(self, site: Site, config: Config, device: Device) -> Launch:
        if site.top_k:
            launch = self.load(dataclasses.replace(site, top_k=0), config, device)
            return after_gather(launch, site, device, in_torch=not device.is_gpu)
        if not device.is_gpu:
            return lambda operands, allocate: _on_cpu(site, operands, allocate)
        multiply = _gpu_product(site)
        if site.epilogue is None:
            return lambda operands, allocate: [multiply(operands, allocate)]
        finish = Finish(site, device, site.product_dtype)
        return lambda operands, allocate: finish(
            multiply(operands, allocate), 1, operands, allocate
        )


def _declines_fp8(site: Site, device: Device) -> str | None:
    if device.arch < 89:
        return f"{device.name} cannot multiply fp8"
    if site.form != "dense" or site.a_major + site.b_major != "kk":
        return "cuBLAS takes fp8 only as two matrices with stride 1 along K"
    if not site.aligned or (site.n or 1) % 16 or (site.k or 1) % 16:
        return "cuBLAS takes fp8 only if N, K, pointers and strides are multiples of 16"
    return None


def _gpu_product(site: Site) -> Callable[[Operands, Allocate], Tensor]:
    if site.ragged:
        return lambda operands, _: aten_grouped_mm(*operands[:3])
    if site.dtype == E4M3:
        return lambda operands, _: aten_fp8_mm(operands.a, operands.b)
    multiply = torch.bmm if site.form == "batched" else torch.mm

    def product(operands: Operands, allocate: Allocate) -> Tensor:
        a, b = operands[:2]
        if allocate is torch.empty_strided and not any_autocast():  # the same, with less host time
            return multiply(a, b)
        shape, strides = output_layout(site.form, site.groups, a.shape[-2], b.shape[-1], a.itemsize)
        return multiply(a, b, out=allocate(shape, strides, dtype=a.dtype, device=a.device))

    return product


def _on_cpu(site: Site, operands: Operands, allocate: Allocate) -> list[Tensor]:
    a, b = operands.a.float(), operands.b.float()
    with torch.autocast("cpu", enabled=False):
        acc = a @ b if operands.offs is None else _grouped_on_cpu(site, a, b, operands.offs)
        offsets = Offsets.of(site.form, operands.offs)
        values = evaluate(site.graph, acc, operands.captures, operands.scalars, offsets)
    outs = []
    for output, value in zip(site.graph.outputs, values, strict=True):
        layout = layout_of(site.graph, output, site.form, site.groups, *acc.shape[-2:])
        outs.append(copied(allocate(*layout, dtype=value.dtype, device=a.device), value))
    return outs


def _grouped_on_cpu(site: Site, a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
    spans = [slice(*span) for span in itertools.pairwise([0, *offs.clamp(min=0).tolist()])]
    if site.form == "ragged_k":
        return torch.stack([a[:, span] @ b[span] for span in spans])
    acc = a.new_zeros(a.shape[-2], b.shape[-1])
    for group, span in enumerate(spans):
        if site.form == "ragged_m":
            acc[span] = a[span] @ b[group]
        else:
            acc[:, span] = a[group] @ b[:, span]
    return acc
