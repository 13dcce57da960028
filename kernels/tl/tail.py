"""Writes the tail of a grouped GEMM's outputs, where `epilogue/tail.py` says that it is defined."""

import dataclasses
from collections.abc import Sequence

from torch import Tensor

from gemmtune.core.problem import Site
from gemmtune.core.target import Device
from gemmtune.kernels.contract import Operands
from gemmtune.kernels.epilogue.tail import AXES, can_fill, defines_tail
from gemmtune.kernels.layout import capture_strides
from gemmtune.kernels.tl.binary import binary_for
from gemmtune.kernels.tl.epilogue_split import finish_passes
from gemmtune.kernels.tl.program import load_program
from gemmtune.kernels.tl.signature import Entry, finish_entry
from gemmtune.kernels.tl.variant import finish_variant

BLOCKS_PER_SM = 4


def fills_tail(site: Site) -> bool:
    """Whether a call at this site needs the fill kernel after its GEMM."""
    axis = AXES.get(site.form)
    if axis is None or site.epilogue is None or site.top_k:
        return False
    return can_fill(site.epilogue, axis) and defines_tail(site.epilogue, axis)


def fill_entry(site: Site, device: Device) -> Entry:
    """The kernel that fills a site's tail. It stores and captures as the finishing kernel does."""
    (only,) = finish_passes(site).steps
    finishing = finish_variant(site, only.graph, device, "float32")
    variant = dataclasses.replace(finishing, form=site.form, finds_groups=False)
    _, offs, _, *sink = finish_entry(variant, only.graph).arguments
    return Entry("tail.fill_tail", (offs, *sink), variant, only.graph)


def compile_fill(site: Site, device: Device) -> None:
    """Put the site's fill kernel in the cache, if it has one, so that no job waits for it."""
    if fills_tail(site):
        binary_for(fill_entry(site, device), device.arch)


class TailFill:
    """The fill kernel of one site, loaded on the current device. With no tail it costs a launch."""

    def __init__(self, site: Site, device: Device) -> None:
        self._program = load_program(fill_entry(site, device), device)
        self._groups, self._blocks = site.groups, BLOCKS_PER_SM * device.sms

    def __call__(self, outs: Sequence[Tensor], operands: Operands) -> None:
        pointer, offs = self._program.pointer, operands.offs
        assert offs is not None
        arguments = [pointer(offs), self._groups, operands.a.shape[-2], operands.b.shape[-1], 1]
        for out in outs:
            arguments += (pointer(out), 0, out.stride(0))
        for capture in operands.captures:
            arguments += (pointer(capture), *capture_strides(capture))
        arguments += operands.scalars
        self._program.launch(self._blocks, arguments)
