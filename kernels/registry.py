"""Every kernel, and the target that they make on a device."""

import functools
from collections.abc import Sequence

import torch

from gemmtune.core import settings
from gemmtune.core.dtypes import E4M3
from gemmtune.core.errors import UnsupportedError
from gemmtune.core.problem import Load, Site
from gemmtune.core.results import Candidate
from gemmtune.core.target import CPU, LIBRARY, ROCM, Device, Target
from gemmtune.kernels.contract import Kernel
from gemmtune.kernels.defaults import configs_outside, default_of, rivals
from gemmtune.kernels.library.remainder import only_adds_bias
from gemmtune.kernels.tiled import TiledKernel
from gemmtune.kernels.user.kernel import UserKernel
from gemmtune.kernels.versions import why_no_cute

LEAST_CUBLAS_ROWS = 1024  # at fewer, the library's predicted time is too rough to choose by

_USERS = UserKernel()  # stands for all of users' kernels, which take no GEMM


@functools.cache
def all_kernels() -> tuple[Kernel, ...]:
    """The built-in kernels. Listing them imports no compiler."""
    from gemmtune.kernels.cute.kernel import CuteKernel
    from gemmtune.kernels.library.kernel import LibraryKernel
    from gemmtune.kernels.tl.kernel import TritonKernel

    optional = () if why_no_cute() else (CuteKernel(),)
    return TritonKernel(tma=True), TritonKernel(tma=False), *optional, LibraryKernel()


def kernel_named(name: str) -> Kernel | None:
    """The built-in kernel of this name, or the one that stands for users' kernels, or `None`."""
    return next((kernel for kernel in (*all_kernels(), _USERS) if kernel.name == name), None)


def describe_device(device: torch.device) -> Device:
    """The spec of a torch device. For a GPU, this starts CUDA."""
    if device.type == "cpu":
        return CPU
    gpu = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Device(gpu.name, ROCM, gpu.multi_processor_count, shared_bytes=0)
    return Device(
        gpu.name,
        gpu.major * 10 + gpu.minor,
        gpu.multi_processor_count,
        gpu.shared_memory_per_block_optin,  # type: ignore[attr-defined]
    )


def target_for(device: Device, kernels: Sequence[Kernel] | None = None) -> Target:
    """The target that these kernels, or else all, make on the device."""
    families: dict[str, dict[str, str]] = {}
    for kernel in kernels or (*all_kernels(), _USERS):
        versions = families.setdefault(kernel.family, {})
        for name, version in kernel.versions().items():
            # Two kernels of a family may each have a version by one name, and both count.
            versions[name] = ", ".join(sorted({*versions.get(name, version).split(", "), version}))
    return Target(device, families)


def preferred_family(site: Site, device: Device) -> str | None:
    """The family that `GEMMTUNE_KERNEL` names, if one of its kernels takes the site."""
    family = settings.preferred_family()
    kernels = (kernel for kernel in all_kernels() if kernel.family == family)
    return family if any(kernel.declines(site, device) is None for kernel in kernels) else None


def default_candidate(
    site: Site,
    rows: int,
    device: Device,
    family: str | None = None,
    excluded: frozenset[Candidate] = frozenset(),
) -> Candidate:
    """The candidate that runs untuned: from `family` if one is named, and not in `excluded`.

    An excluded default gives way to the next best config, and then to the next kernel. The choice
    is a pure function of the arguments. Raises `UnsupportedError` if nothing is left.
    """

    def why_not(kernel: Kernel) -> str | None:
        reason = kernel.declines(site, device)
        if reason is None and excluded and not configs_outside(excluded, kernel, site, device):
            return "all of its configs are blocked"
        return reason

    kernels = [kernel for kernel in all_kernels() if family in (None, kernel.family)]
    is_linear = (not site.ragged and site.epilogue is None) or only_adds_bias(site)
    if not device.is_hopper or (is_linear and not site.packed):
        # Our kernels are tested only on Hopper, and there cuBLAS is hard to beat on a linear layer.
        kernels.sort(key=lambda kernel: kernel.family != "library")
    elif site.padded:
        kernels.sort(key=lambda kernel: kernel.family == "triton")  # ATen is faster
    reasons = []
    for kernel in kernels:
        reason = why_not(kernel)
        if reason is None:
            if not isinstance(kernel, TiledKernel):
                return Candidate(kernel.name, kernel.default(site, rows, device))
            takers = [k for k in kernels if isinstance(k, TiledKernel) and not why_not(k)]
            if site.padded:  # the cost model does not know how slow Triton is there
                takers = [k for k in takers if k.family == kernel.family]
            chosen = default_of(rivals(takers, site), site, rows, device, excluded=excluded)
            library = next((k for k in kernels if k.family == LIBRARY and not why_not(k)), None)
            if library and _loses_to_cublas(site, rows, device, chosen, library):
                return Candidate(library.name, {})
            return chosen
        reasons.append(f"{kernel.name}: {reason}")
    why = "; ".join(reasons) or why_no_cute() or f"there is no {family} family"
    raise UnsupportedError(f"no kernel takes {site.describe()} ({why})")


def _loses_to_cublas(
    site: Site, rows: int, device: Device, chosen: Candidate, library: Kernel
) -> bool:
    """Whether a fused kernel is predicted to be slower than cuBLAS and a pass for the epilogue."""
    if site.ragged or site.dtype == E4M3 or site.scaled or rows < LEAST_CUBLAS_ROWS:
        return False
    kernel, loads = kernel_named(chosen.kernel), [Load(rows)]
    assert kernel is not None
    ours_us = kernel.costs_us(site, loads, [chosen.config], device)
    return bool(ours_us > library.costs_us(site, loads, [{}], device))
