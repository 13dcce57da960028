"""Turns operands into the Triton GEMM's arguments, in the order that `signature.py` declares."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gemmtune.core.epilogue import stores_by_tma
from gemmtune.core.problem import Site
from gemmtune.core.results import Config
from gemmtune.core.target import Device
from gemmtune.kernels.contract import Allocate, Launch, Operands
from gemmtune.kernels.epilogue.formats import as_bytes
from gemmtune.kernels.launch_args import (
    A_SCALE,
    B_SCALE,
    B_SECOND,
    B_SECOND_SCALE,
    FIRST_CAPTURE,
    OFFS,
    ROUTING,
    A,
    B,
    CachedLaunch,
    DescriptorArg,
    Grid,
    OutputByRows,
    OutputSpec,
    TensorArg,
    gemm_outputs,
    output_by_rows,
)
from gemmtune.kernels.layout import DTYPE_NAMES, capture_strides, output_layout
from gemmtune.kernels.tl.epilogue_split import fused_site, gemm_passes, storing_site
from gemmtune.kernels.tl.finish import Finish, finish_entries_for, pass_entries, with_later_passes
from gemmtune.kernels.tl.program import Program, load_program
from gemmtune.kernels.tl.signature import Entry, clear_tail_entry, gemm_entry
from gemmtune.kernels.tl.variant import Variant, gemm_variant

# A ragged descriptor, as `triton.tools.ragged_tma` reads it: the ragged axis is declared 2^30 long,
# behind two axes whose strides cancel modulo 2^64.
_RAGGED_SHAPE = (0x7FFF0000, 0x7FFF0000, 1 << 30)
_WRAP = 1 << 34
_A_SLOT, _B_SLOT = range(2)  # of the kernel's TMA descriptors; the outputs' follow B's

Describe = Callable[[Tensor, int], Any]  # from a tensor and the row count to a descriptor


def gemm_entry_for(site: Site, config: Config, device: Device, tma: bool) -> Entry:
    """The GEMM kernel of a config. Under split-K it stores partial sums, with no epilogue."""
    site = fused_site(site) if config["split_k"] == 1 else storing_site(site)
    return gemm_entry(gemm_variant(site, config, device, tma), site.graph)


def later_entries_for(site: Site, config: Config, device: Device) -> list[Entry]:
    """The kernels that run after the GEMM."""
    passes = gemm_passes(site)
    if passes is None or config["split_k"] != 1:
        return finish_entries_for(site, device, "float32", config["split_k"] != 1)
    return pass_entries(site, passes.steps[1:], device, "float32")


def launch_for(site: Site, config: Config, device: Device, tma: bool) -> Launch:
    """The launch of a config's GEMM, and of the kernels that finish its epilogue."""
    gemm, passes = Gemm(site, config, device, tma), gemm_passes(site)
    splits = int(config["split_k"])
    if passes is not None and splits == 1:
        return with_later_passes(gemm, site, passes, device)
    finish = Finish(site, device, "float32", splits != 1)

    def through_memory(operands: Operands, allocate: Allocate) -> list[Tensor]:
        sums = gemm(operands._replace(captures=(), scalars=()), allocate)[0]
        return finish(sums, splits, operands, allocate)

    return through_memory


def _described(
    program: Program,
    slot: int,
    shape: tuple[int, int | None, int | None],
    strides: tuple[int, int],
    ragged: bool,
    rows: int,
) -> Describe:
    """Describes tensors of these (groups, outer, inner) sizes, where `None` is the row count."""
    group_stride, outer_stride = strides
    if (shape[1] or rows) == 1:
        outer_stride = 16  # never followed, and torch leaves it arbitrary
    if ragged:
        all_strides = (_WRAP - outer_stride, outer_stride, outer_stride, 1)
        return program.describer(slot, (*_RAGGED_SHAPE, shape[2]), all_strides)
    group_stride = group_stride if shape[0] > 1 else outer_stride
    return program.describer(slot, shape, (group_stride, outer_stride, 1))


def _described_in_halves(
    program: Program, slot: int, groups: int, n: int, k: int | None, strides: tuple[int, int]
) -> Describe:
    """Describes K-major weights as [G, 2, N / 2, K], so that one box holds a strip of each half."""
    group_stride, row_stride = strides
    all_strides = (group_stride if groups > 1 else row_stride, n // 2 * row_stride, row_stride, 1)
    return program.describer(slot, (groups, 2, n // 2, k), all_strides)


def _scale_arguments(
    program: Program, number: int, scale: Tensor | None, depth_axis: int
) -> list[Any]:
    """A scale's pointer, and its group, outer and depth strides. K is along `depth_axis`."""
    if scale is None:
        return []
    group_stride = scale.stride(0) if scale.dim() == 3 and scale.shape[0] > 1 else 0
    strides = group_stride, scale.stride(-3 - depth_axis), scale.stride(depth_axis)
    return [TensorArg(number, program.pointer), *strides]


def _from_column(describe: Describe, column: int) -> Describe:
    return (lambda tensor, rows: describe(tensor[..., column:], rows)) if column else describe


def _partial_sums(site: Site, slabs: int, rows: int) -> OutputSpec:
    """The workspace of a split K: an fp32 matrix for each split of each output matrix."""
    m, n, _ = site.sizes(rows)
    _, (*_, step, _) = output_layout(site.form, 1, m, n, torch.float32.itemsize)
    return OutputSpec((slabs, m, n), (m * step, step, 1), torch.float32, None, m * step, step)


class Gemm(CachedLaunch):
    """The GEMM of one config at one site, with as much of the epilogue as its tile holds."""

    def __init__(self, site: Site, config: Config, device: Device, tma: bool) -> None:
        entry = gemm_entry_for(site, config, device, tma)
        v = self._variant = entry.variant
        self._graph, self._program = entry.graph, load_program(entry, device)
        self.run = self._program.launch
        self._band, self._splits = int(config["band"]), int(config["split_k"])
        per_sm = self._program.blocks_per_sm
        self._resident = device.sms * per_sm
        grid = Grid(v.block_m, v.block_n, self._splits, (1 << 31) - 1)
        if rounds := int(config["persistent"]):
            most_blocks = rounds * self._resident
            grid = grid._replace(most_blocks=most_blocks, sms=device.sms, blocks_per_sm=per_sm)
        self._out_groups = site.groups if v.out_grouped else 1
        outputs: list[OutputByRows]
        if v.partials:
            outputs = [functools.partial(_partial_sums, site, self._out_groups * self._splits)]
        elif passes := gemm_passes(site):
            outputs = gemm_outputs(site, passes.steps[0])
        else:
            outputs = [output_by_rows(site, entry.graph, out) for out in entry.graph.outputs]
        super().__init__(site, outputs, grid, v.gather)

    def arguments(self, operands: Operands, rows: int, outputs: Sequence[OutputSpec]) -> list[Any]:
        pointer, v = self._program.pointer, self._variant
        arguments = self._a_arguments(operands.a, rows)
        if self._gathers:
            arguments.append(TensorArg(ROUTING, lambda routing: pointer(routing.sources)))
        arguments += _scale_arguments(self._program, A_SCALE, operands.a_scale, -1)
        halves = [(B, B_SCALE), (B_SECOND, B_SECOND_SCALE)] if v.pair else [(B, B_SCALE)]
        for slot, (values, scale) in enumerate(halves, _B_SLOT):
            arguments += self._b_arguments(operands.b, rows, values, slot)
            arguments += _scale_arguments(self._program, scale, operands.b_scale, -2)
        arguments.append(TensorArg(A if operands.offs is None else OFFS, pointer))  # or unread
        if v.starts_early:
            arguments += (TensorArg(B, pointer), self._resident if operands.settled else 0)
        arguments += (self._band, self._splits, *self._size_arguments(self._site.n))
        arguments += self._output_arguments(rows, outputs, FIRST_CAPTURE + len(operands.captures))
        for number, capture in enumerate(operands.captures, FIRST_CAPTURE):
            arguments += (TensorArg(number, pointer), *capture_strides(capture))
        return arguments

    def _a_arguments(self, a: Tensor, rows: int) -> list[Any]:
        program, v, site = self._program, self._variant, self._site
        strides = a.stride(0), a.stride(-2 if v.a_k_major else -1)
        if not v.tma_load:
            return [TensorArg(A, program.pointer), *strides]
        groups, ragged = site.groups if v.a_grouped else 1, v.ragged_m or v.ragged_k
        shape = (groups, site.m, site.k) if v.a_k_major else (groups, site.k, site.m)
        describe = _described(program, _A_SLOT, shape, strides, ragged, rows)
        return [DescriptorArg(A, describe), *strides]

    def _b_arguments(self, b: Tensor, rows: int, number: int, slot: int) -> list[Any]:
        """The arguments of the numbered tensor, which is `b` or is laid out like it."""
        program, v, site = self._program, self._variant, self._site
        strides = b.stride(0), b.stride(-1 if v.b_k_major else -2)
        if not v.tma_load:
            return [TensorArg(number, program.pointer), *strides]
        groups, ragged = site.groups if v.b_grouped else 1, v.ragged_n or v.ragged_k
        n, k = site.n and b.shape[-1], site.k and b.shape[-2]
        if v.gate == "concatenated" and not v.two_dots:
            describe = _described_in_halves(program, slot, groups, n or rows, k, strides)
        else:
            shape = (groups, n, k) if v.b_k_major else (groups, k, n)
            describe = _described(program, slot, shape, strides, ragged, rows)
        return [DescriptorArg(number, describe), *strides]

    def _output_arguments(self, rows: int, outputs: Sequence[OutputSpec], first: int) -> list[Any]:
        """For each output, or each half that TMA stores apart: its tensor and its two steps."""
        program, v = self._program, self._variant
        slot = _B_SLOT + (2 if v.pair else 1)
        arguments: list[Any] = []
        for index, (output, spec) in enumerate(zip(self._graph.outputs, outputs, strict=True)):
            steps = self._step_arguments(index, outputs)
            if not (v.tma_store and stores_by_tma(output)):
                arguments += [TensorArg(first + index, program.pointer), *steps]
                continue
            halves = 2 if output.halves == "concatenated" else 1
            width, strides = spec.shape[-1] // halves, (spec.group_step, spec.row_step)
            shape = self._out_groups, self._site.m, width
            for half in range(halves):
                whole = _described(program, slot, shape, strides, v.ragged_m, rows)
                describe = _from_column(whole, half * width)
                arguments += [DescriptorArg(first + index, describe), *steps]
                slot += 1
        return arguments


def tail_entry(form: str, dtype: torch.dtype, device: Device) -> Entry:
    """The kernel that `clear_tail` runs on Hopper."""
    variant = Variant(form, DTYPE_NAMES[dtype], True, not device.is_gpu, (1, 1, 1), 8, 256)
    return clear_tail_entry(variant)


@functools.cache
def _tail_program(form: str, dtype: torch.dtype, device: Device, index: int) -> Program:
    """The kernel of `clear_tail`, loaded once on the GPU with this index."""
    return load_program(tail_entry(form, dtype, device), device)


def clear_tail(out: Tensor, offs: Tensor, form: str, device: Device) -> None:
    """Zero what a ragged-M or ragged-N kernel left unwritten. Costs a launch if that is nothing."""
    if device.is_gpu and not device.is_hopper:  # no tuning verifies this kernel on another card
        rows = as_bytes(out if form == "ragged_m" else out.mT)
        rows.masked_fill_(torch.arange(len(rows), device=out.device)[:, None] >= offs[-1], 0)
        return
    program = _tail_program(form, out.dtype, device, out.get_device())
    arguments = [program.pointer(out), out.stride(0), program.pointer(offs[-1:]), *out.shape]
    program.launch(4 * device.sms, arguments)
