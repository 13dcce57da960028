"""cuBLAS or ATen as a candidate. Only this kernel may round the product before the epilogue.

On Hopper it takes what they have a kernel for, and a Triton kernel applies the epilogue. Everywhere
else it is the default, so it takes every site, and launches nothing but torch's own ops. It takes
scaled and paired sites on any device, by dequantising where torch has no kernel for them.
"""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from gemmtune.core.dtypes import E4M3, ITEM_BYTES
from gemmtune.core.epilogue import Capture, Output
from gemmtune.core.hardware import LAUNCH_US, TYPICAL_PER_SM, Peak
from gemmtune.core.problem import Load, Site
from gemmtune.core.results import Config
from gemmtune.core.target import Device
from gemmtune.kernels.build import Build
from gemmtune.kernels.contract import Allocate, Kernel, Launch, Operands, Resources
from gemmtune.kernels.epilogue.evaluate import Offsets, copied, evaluate
from gemmtune.kernels.layout import DTYPES, layout_of, output_layout
from gemmtune.kernels.library import fp8
from gemmtune.kernels.library.grouped import (
    MAX_GROUPS,
    multiply_in_loop,
    multiply_in_tiles,
    multiply_into,
)
from gemmtune.kernels.library.remainder import only_adds_bias, remainder_of
from gemmtune.kernels.library.widened import WideB, plain_site, wide_a
from gemmtune.kernels.moe.permute import after_gather, entries_before_gemm
from gemmtune.kernels.scaling import plain_b
from gemmtune.kernels.tl.binary import builds_for
from gemmtune.kernels.tl.finish import Finish, entries_after_gemm, finish_entries_for
from gemmtune.kernels.versions import family_versions
from gemmtune.torch_compat import any_autocast, aten_fp8_mm, aten_grouped_mm

_BYTES_PER_US = 2.5e6  # the bandwidth that the ranking credits the library with
_DEQUANTISING_SLOWDOWN = 10  # it writes and rereads fp32 copies of one-byte weights

Product = Callable[[Operands, Allocate], Tensor]


class LibraryKernel(Kernel):
    """Torch's own GEMMs under the kernel contract. There is one config, which is empty."""

    name = "library.aten"

    def versions(self) -> dict[str, str]:
        return family_versions(self.family, {"torch": str(torch.__version__)})

    def declines(self, site: Site, device: Device) -> str | None:
        if site.scaled or site.b_pair or fp8.has_kernel(site, device):
            return None
        return _why_no_kernel(site, device) if device.is_hopper else None

    def space(self, site: Site, device: Device) -> list[Config]:
        return [{}]

    def costs_us(
        self, site: Site, loads: Sequence[Load], configs: Sequence[Config], device: Device
    ) -> np.ndarray:
        peak = Peak(device.sms * TYPICAL_PER_SM.flops_per_us, _BYTES_PER_US)
        times_us = [LAUNCH_US + peak.time_us(site, load, device.arch) for load in loads]
        if site.scaled and not fp8.has_kernel(site, device):
            times_us = [time_us * _DEQUANTISING_SLOWDOWN for time_us in times_us]
        if rest := remainder_of(site, device).site:
            passes_us = [LAUNCH_US + _pass_bytes(rest, load) / _BYTES_PER_US for load in loads]
            times_us = [sum(both) for both in zip(times_us, passes_us, strict=True)]
        return np.outer(times_us, np.ones(len(configs)))

    def default(self, site: Site, rows: int, device: Device) -> Config:
        return {}

    def builds(self, site: Site, config: Config, device: Device) -> list[Build]:
        if not device.is_hopper:
            return []
        entries = entries_before_gemm(site, device)
        if rest := remainder_of(site, device).site:
            passes = finish_entries_for(rest, device, site.product_dtype)
            entries += entries_after_gemm(site, passes, device)
        return builds_for(entries, device)

    def compile(self, site: Site, config: Config, device: Device) -> Resources:
        for build in self.builds(site, config, device):
            build.binary()
        return Resources()

    def load(self, site: Site, config: Config, device: Device) -> Launch:
        if site.top_k:
            launch = self.load(site.on_rows, config, device)
            return after_gather(launch, site, device, in_torch=not device.is_hopper)
        if not device.is_gpu:
            return lambda operands, allocate: _on_cpu(site, operands, allocate)
        if only_adds_bias(site):
            return functools.partial(_with_bias, site)
        if site.epilogue and device.is_hopper:
            return _with_finish(site, device)
        multiply = _gpu_product(site, device)
        if site.epilogue is None:
            return lambda operands, allocate: [multiply(operands, allocate)]
        return lambda operands, allocate: _finished_in_torch(
            site, multiply(operands, allocate).float(), operands, allocate
        )


def _pass_bytes(site: Site, load: Load) -> int:
    """The bytes that the epilogue's own kernel moves: the product, its captures and its outputs."""
    m, n, _ = site.sizes(load.live_rows)
    graph, stacked = site.graph, site.groups if site.form in ("batched", "ragged_k") else 1
    tensors: list[Capture | Output] = [
        *graph.outputs,
        *(it for it in graph.captures if it.extent == "full"),
    ]
    others = sum(math.prod(graph.shape_of(it, m, n)) * ITEM_BYTES[it.dtype] for it in tensors)
    return stacked * (m * n * ITEM_BYTES[site.product_dtype] + others)


def _with_bias(site: Site, operands: Operands, allocate: Allocate) -> list[Tensor]:
    a, b, (bias,) = operands.a, operands.b, operands.captures
    out = _empty_product(site, a.dtype, a, b, allocate)
    return [torch.addmm(bias.reshape(-1), a, b, out=out)]


def _with_finish(site: Site, device: Device) -> Launch:
    """The launch of the site's products, and of a Triton kernel for what they leave undone."""
    rest = remainder_of(site, device)
    multiply = _gpu_product(rest.product, device)
    finish = Finish(rest.site, device, site.product_dtype) if rest.site else None

    def launch(operands: Operands, allocate: Allocate) -> list[Tensor]:
        tensors = [multiply(operands, allocate)]
        if rest.in_halves:
            assert operands.b_second is not None
            tensors.append(multiply(operands._replace(b=operands.b_second), allocate))
            operands = operands._replace(captures=[*operands.captures, tensors[0]])
        if finish:
            tensors += finish(tensors[-1], 1, operands, allocate)
        return [tensors[place] for place in rest.places]

    return launch


def _why_no_kernel(site: Site, device: Device) -> str | None:
    """Why neither cuBLAS nor ATen has one kernel for the site's product on this GPU, if so."""
    if site.dtype == E4M3:
        return fp8.why_not_cublas(site, device)
    if not site.ragged:
        return None
    if site.dtype != "bfloat16" or device.arch // 10 not in (9, 10):
        return "ATen reads the offsets on the host, except for bfloat16 on sm_90 and sm_10x"
    if not site.aligned:
        return "ATen needs pointers and strides that are multiples of 16 bytes"
    if site.groups > MAX_GROUPS:
        return f"ATen takes at most {MAX_GROUPS} groups, not {site.groups}"
    if site.form == "ragged_n" or site.row_axis in (site.a_major, site.b_major):
        return "ATen asserts on the device if a group along the stride-1 axis is unaligned"
    return None


def _widened_product(site: Site, device: Device) -> Product:
    """The product of a scaled or paired site, from products of plain operands."""
    plain = plain_site(site)
    multiply, wide = _gpu_product(plain, device), DTYPES[plain.dtype]
    by_groups = site.form == "ragged_m" and _why_no_kernel(plain, device) is not None
    dtype = _stored_dtype(site, device)

    def product(operands: Operands, allocate: Allocate) -> Tensor:
        a, b, offs = wide_a(site, operands, wide), WideB(site, operands, wide), operands.offs
        out = _empty_product(site, dtype, a, b, allocate)
        if not by_groups:
            for columns, part in b.slices():
                out[..., columns] = multiply(Operands(a, part, offs), torch.empty_strided)
            return out
        if dtype.itemsize >= wide.itemsize:
            return _by_groups(site, device, a, b, offs, out)
        return out.copy_(_by_groups(site, device, a, b, offs, a.new_empty(out.shape)))

    return product


def _stored_dtype(site: Site, device: Device) -> torch.dtype:
    """The dtype in which the product is stored, which is fp32 for an epilogue in torch ops."""
    # Older cards' cuBLAS may have no fp32 output for 16-bit inputs.
    unrounded = site.epilogue is not None and not (device.is_hopper or device.is_left_to_torch)
    return torch.float32 if unrounded else DTYPES[site.product_dtype]


def _gpu_product(site: Site, device: Device) -> Product:
    """The function that gives the site's product, before any epilogue, on this GPU."""
    if fp8.has_kernel(site, device):
        return lambda operands, _: fp8.product(site, operands)
    if site.scaled or site.b_pair:
        return _widened_product(site, device)
    has_kernel = _why_no_kernel(site, device) is None
    if site.dtype == E4M3:
        if has_kernel:
            return lambda operands, _: aten_fp8_mm(operands.a, operands.b)
        # Widening is exact. It may leave the operands with any strides.
        wide = _gpu_product(dataclasses.replace(plain_site(site), aligned=False), device)
        return lambda operands, allocate: wide(
            operands._replace(a=operands.a.bfloat16(), b=operands.b.bfloat16()), allocate
        )
    if site.ragged and has_kernel:
        return lambda operands, _: aten_grouped_mm(operands.a, operands.b, operands.offs)
    dtype = _stored_dtype(site, device)
    multiply = torch.bmm if site.form == "batched" else torch.mm
    as_torch_does = not site.ragged and dtype == DTYPES[site.dtype]

    def product(operands: Operands, allocate: Allocate) -> Tensor:
        a, b, offs = operands.a, operands.b, operands.offs
        if allocate is torch.empty_strided and as_torch_does and not any_autocast():
            return multiply(a, b)  # the same, with less host time
        out = _empty_product(site, dtype, a, b, allocate)
        return (
            _by_groups(site, device, a, b, offs, out) if site.ragged else multiply_into(a, b, out)
        )

    return product


def _empty_product(
    site: Site, dtype: torch.dtype, a: Tensor, b: Tensor | WideB, allocate: Allocate
) -> Tensor:
    layout = output_layout(site.form, site.groups, a.shape[-2], b.shape[-1], dtype.itemsize)
    return allocate(*layout, dtype=dtype, device=a.device)


def _by_groups(
    site: Site, device: Device, a: Tensor, b: Tensor | WideB, offs: Tensor | None, out: Tensor
) -> Tensor:
    """Write into `out` a grouped product that ATen has no kernel for, made of dense ones."""
    assert offs is not None
    if device.is_hopper:  # where no kernel reads the offsets on the host
        return multiply_in_tiles(site.form, a, b, offs, out)
    if not _is_capturing(a):
        return multiply_in_loop(site.form, a, b, offs, out)
    _warn_of_tiles(device.name)
    return multiply_in_tiles(site.form, a, b, offs, out)


def _is_capturing(operand: Tensor) -> bool:
    return operand.is_cuda and torch.cuda.is_current_stream_capturing()


@functools.cache
def _warn_of_tiles(gpu: str) -> None:
    logging.getLogger("gemmtune").warning(
        "gemmtune: a CUDA graph is capturing a grouped GEMM that torch has no kernel for on %s, "
        "so it holds a slow, padded one: tune on this card before capturing",
        gpu,
    )


def _on_cpu(site: Site, operands: Operands, allocate: Allocate) -> list[Tensor]:
    """The site's outputs, computed in fp32 with torch's ops."""
    a, offs = wide_a(site, operands, torch.float32), operands.offs
    if offs is None:
        with torch.autocast("cpu", enabled=False):
            acc = a @ plain_b(site, operands).float()
    else:
        in_parts = site.form == "ragged_m"
        b = WideB(site, operands, a.dtype) if in_parts else plain_b(site, operands).float()
        shape, _ = output_layout(site.form, site.groups, a.shape[-2], b.shape[-1], a.itemsize)
        acc = multiply_in_loop(site.form, a, b, offs, a.new_zeros(shape))
    return _finished_in_torch(site, acc, operands, allocate)


def _finished_in_torch(
    site: Site, acc: Tensor, operands: Operands, allocate: Allocate
) -> list[Tensor]:
    """The site's outputs, from applying its epilogue to the fp32 product `acc` with torch's ops."""
    with torch.autocast("cuda" if acc.is_cuda else "cpu", enabled=False):
        offsets = Offsets.of(site.form, operands.offs)
        values = evaluate(site.graph, acc, operands.captures, operands.scalars, offsets)
    outs = []
    for output, value in zip(site.graph.outputs, values, strict=True):
        layout = layout_of(site.graph, output, site.form, site.groups, *acc.shape[-2:])
        outs.append(copied(allocate(*layout, dtype=value.dtype, device=acc.device), value))
    return outs
