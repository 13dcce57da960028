"""The FP8 products that torch has one kernel for: those whose fp32 scales cover all of K."""

import torch
from torch import Tensor

from gemmtune.core.dtypes import E4M3
from gemmtune.core.epilogue import WHOLE, Capture, Epilogue, Node, Output
from gemmtune.core.problem import Site
from gemmtune.core.target import Device
from gemmtune.kernels.contract import Operands
from gemmtune.kernels.library.grouped import MAX_GROUPS
from gemmtune.torch_compat import aten_scaled_mm

# Where the offsets split K, each group has scales of its own, which are the site's epilogue.
GROUP_SCALES = Epilogue(
    (
        Node("acc"),
        Node("capture", index=0),
        Node("mul", (0, 1)),
        Node("capture", index=1),
        Node("mul", (2, 3)),
    ),
    (Output(4, "bfloat16"),),
    (Capture("float32", "column"), Capture("float32", "row")),
)


def why_not_cublas(site: Site, device: Device) -> str | None:
    """Why cuBLAS cannot take an fp8 site, or `None` if it can."""
    if device.arch < 89:
        return f"{device.name} cannot multiply fp8"
    if site.form != "dense" or site.a_major + site.b_major != "kk":
        return "cuBLAS takes fp8 only as two matrices with stride 1 along K"
    if not site.aligned or (site.n or 1) % 16 or (site.k or 1) % 16:
        return "cuBLAS takes fp8 only if N, K, pointers and strides are multiples of 16"
    return None


def has_kernel(site: Site, device: Device) -> bool:
    """Whether `product` takes the site."""
    if site.dtype != E4M3 or site.b_pair or site.a_major + site.b_major != "kk":
        return False
    scalings = [scaling for scaling in (site.a_scaling, site.b_scaling) if scaling]
    if len(scalings) != (0 if site.form == "ragged_k" else 2):
        return False
    if any(s.depth < WHOLE or s.outer not in (1, WHOLE) or s.dtype != "float32" for s in scalings):
        return False
    if site.form == "dense":
        by_tensor = all(scaling.outer == WHOLE for scaling in scalings)
        return why_not_cublas(site, device) is None and (by_tensor or device.arch // 10 in (9, 10))
    sizes_fit = site.aligned and all(size % 16 == 0 for size in (site.n, site.k) if size)
    offsets_fit = site.padded or site.form in ("ragged_m", "batched")
    return device.is_hopper and sizes_fit and offsets_fit and site.groups <= MAX_GROUPS


def applies_epilogue(site: Site, device: Device) -> bool:
    """Whether `product` leaves nothing of the site's epilogue to do."""
    return site.form == "ragged_k" and site.epilogue == GROUP_SCALES and has_kernel(site, device)


def product(site: Site, operands: Operands) -> Tensor:
    """The product of a site that `has_kernel`, with the operands' scales or the groups'."""
    a, b = operands.a, operands.b
    if site.form != "ragged_k":
        scales = [operands.a_scale, operands.b_scale]
    elif site.epilogue == GROUP_SCALES:
        scales = [*operands.captures]
    else:
        scales = [a.new_ones((), dtype=torch.float32)] * 2
    a_scale, b_scale = scales
    assert a_scale is not None
    assert b_scale is not None
    if site.form == "ragged_k":
        a_scale = a_scale.expand(site.groups, len(a), 1).flatten()
        b_scale = b_scale.expand(site.groups, 1, b.shape[1]).flatten()
    elif site.form != "dense":
        a_scale = a_scale[..., 0].expand(a.shape[:-1])
        b_scale = b_scale[..., 0, :].expand(*b.shape[:-2], b.shape[-1])
    elif a_scale.numel() > 1 or b_scale.numel() > 1:
        a_scale, b_scale = a_scale.expand(len(a), 1), b_scale.expand(1, b.shape[1])
    return aten_scaled_mm(
        a, b, _dense(a_scale), _dense(b_scale), operands.offs, fast=site.fast_accum
    )


def _dense(scale: Tensor) -> Tensor:
    """An aligned and contiguous tensor, whose axes of size 1 have the usual strides too."""
    dense = scale.contiguous().view(-1).view(scale.shape)
    return dense.clone() if dense.data_ptr() % 16 else dense
