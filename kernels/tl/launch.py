"""Turns operands into kernel arguments, in the order that `signature.py` declares.

This is the call path, so whatever depends only on the site and the config is worked out once.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gemmtune.core.epilogue import REDUCTIONS
from gemmtune.core.problem import Site
from gemmtune.core.results import Config
from gemmtune.core.target import Device
from gemmtune.kernels.contract import Allocate, Launch, Operands
from gemmtune.kernels.epilogue.evaluate import combined, in_blocks
from gemmtune.kernels.epilogue.formats import as_bytes
from gemmtune.kernels.epilogue.split import EpiloguePass, Passes
from gemmtune.kernels.launch_args import (
    FIRST_CAPTURE,
    OFFS,
    SOURCES,
    A,
    B,
    CachedLaunch,
    OutputSpec,
    TensorArg,
    allocated,
    fresh_outputs,
    gemm_outputs,
)
from gemmtune.kernels.layout import (
    DTYPE_NAMES,
    capture_strides,
    output_layout,
)
from gemmtune.kernels.tl.epilogue_split import finish_passes, fused_site, gemm_passes
from gemmtune.kernels.tl.program import Program, load_program
from gemmtune.kernels.tl.signature import Entry, clear_tail_entry, finish_entry, gemm_entry
from gemmtune.kernels.tl.variant import (
    PARTIAL_SUMS,
    Variant,
    finish_variant,
    gemm_variant,
    stores_by_tma,
)

# A ragged descriptor, as `triton.tools.ragged_tma` reads it: the ragged axis is declared 2^30 long,
# behind two axes whose strides cancel modulo 2^64.
_RAGGED_SHAPE = (0x7FFF0000, 0x7FFF0000, 1 << 30)
_WRAP = 1 << 34


def _described(
    program: Program,
    slot: int,
    shape: tuple[int, int, int],
    strides: tuple[int, int],
    ragged: bool,
) -> Callable[[Tensor], Any]:
    """Describes tensors that have these (groups, outer, inner) sizes and these two strides."""
    group_stride, outer_stride = strides
    if shape[1] == 1:
        outer_stride = 16  # never followed, and torch leaves it arbitrary
    if ragged:
        all_strides = (_WRAP - outer_stride, outer_stride, outer_stride, 1)
        return program.describer(slot, (*_RAGGED_SHAPE, shape[2]), all_strides)
    group_stride = group_stride if shape[0] > 1 else outer_stride
    return program.describer(slot, shape, (group_stride, outer_stride, 1))


def _described_in_halves(
    program: Program, shape: tuple[int, int, int], strides: tuple[int, int]
) -> Callable[[Tensor], Any]:
    """K-major weights as [G, 2, N / 2, K], so that one box holds a strip of each half."""
    (groups, n, k), (group_stride, row_stride) = shape, strides
    all_strides = (group_stride if groups > 1 else row_stride, n // 2 * row_stride, row_stride, 1)
    return program.describer(1, (groups, 2, n // 2, k), all_strides)


def _from_column(describe: Callable[[Tensor], Any], column: int) -> Callable[[Tensor], Any]:
    return (lambda tensor: describe(tensor[..., column:])) if column else describe


def sweep_entries(
    site: Site, sweeps: Sequence[EpiloguePass], device: Device, dtype: str
) -> list[Entry]:
    return [finish_entry(finish_variant(site, s.graph, device, dtype), s.graph) for s in sweeps]


def finish_entries_for(site: Site, device: Device, source_dtype: str) -> list[Entry]:
    return sweep_entries(site, finish_passes(site).sweeps, device, source_dtype)


class _SweepLaunch:
    """One sweep, over a stored product or over partial results."""

    def __init__(self, site: Site, entry: Entry, device: Device) -> None:
        self._variant, self._groups = entry.variant, site.groups
        self._stacked = site.groups if entry.variant.out_grouped else 1
        self._program = load_program(entry, device)
        self._outputs = functools.lru_cache(256)(
            functools.partial(fresh_outputs, site, entry.graph)
        )

    def __call__(
        self, source: Tensor, splits: int, m: int, n: int, operands: Operands, allocate: Allocate
    ) -> list[Tensor]:
        program, v, offs = self._program, self._variant, operands.offs
        row_stride = source.stride(-2)
        arguments = [program.pointer(source), m * row_stride, row_stride]
        arguments += (program.pointer(source if offs is None else offs), splits)
        arguments += (self._groups, m, n, 1)
        fresh = self._outputs(m, n)
        outs = allocated(fresh, source.device, allocate)
        for out, layout in zip(outs, fresh, strict=True):
            arguments += (program.pointer(out), *layout.steps)
        for capture in operands.captures:
            arguments += (program.pointer(capture), *capture_strides(capture))
        arguments += operands.scalars
        program.launch(self._stacked * -(-m // v.block_m) * -(-n // v.block_n), arguments)
        return outs


class Completion:
    """Runs the folds of these passes, and their sweeps from number `start` on."""

    def __init__(self, site: Site, passes: Passes, start: int, device: Device, dtype: str) -> None:
        self._passes = passes
        entries = sweep_entries(site, passes.sweeps[start:], device, dtype)
        self.launches = [_SweepLaunch(site, entry, device) for entry in entries]
        self._steps = list(zip(passes.sweeps, [*[None] * start, *self.launches], strict=True))

    def __call__(
        self,
        outs: list[Tensor],
        source: Tensor,
        splits: int,
        m: int,
        n: int,
        operands: Operands,
        allocate: Allocate,
    ) -> list[Tensor]:
        """`outs` is what the first sweep stored, if it has run. Only it reads `source` then."""
        tensors = list(operands.captures)
        for sweep, launch in self._steps:
            if launch is not None:
                own = arguments_of(sweep, operands, tensors, m)
                outs = launch(source, splits, m, n, own, allocate)
            tensors += outs
            for fold in sweep.folds:
                fine, identity = sweep.graph.outputs[fold.output].grain, REDUCTIONS[fold.op][1]
                blocks = in_blocks(outs[fold.output], fine, fold.grain, identity)
                tensors.append(combined(blocks, fold.op).contiguous())
        return [tensors[number] for number in self._passes.results]


def arguments_of(
    sweep: EpiloguePass, operands: Operands, tensors: Sequence[Tensor], m: int
) -> Operands:
    scalars = (*operands.scalars, float(m)) if sweep.counts else operands.scalars
    return Operands(*operands[:3], [tensors[number] for number in sweep.reads], scalars)


class Finish:
    """Applies a site's epilogue to a stored product, or to the sum of split-K partial products."""

    def __init__(self, site: Site, device: Device, source_dtype: str) -> None:
        passes = finish_passes(site)
        self._complete = Completion(site, passes, 0, device, source_dtype)
        self._only = self._complete.launches[0] if passes.single else None

    def __call__(
        self, source: Tensor, splits: int, operands: Operands, allocate: Allocate
    ) -> list[Tensor]:
        m, n = source.shape[-2:]
        if self._only is not None:
            return self._only(source, splits, m, n, operands, allocate)
        return self._complete([], source, splits, m, n, operands, allocate)


def gemm_entry_for(site: Site, config: Config, device: Device, tma: bool) -> Entry:
    site = fused_site(site)
    if config["split_k"] != 1:
        site = dataclasses.replace(site, epilogue=PARTIAL_SUMS)
    return gemm_entry(gemm_variant(site, config, device, tma), site.graph)


def later_entries_for(site: Site, config: Config, device: Device) -> list[Entry]:
    """The kernels that run after the GEMM."""
    passes = gemm_passes(site)
    if passes is None or config["split_k"] != 1:
        return finish_entries_for(site, device, "float32")
    return sweep_entries(site, passes.sweeps[1:], device, "float32")


def launch_for(site: Site, config: Config, device: Device, tma: bool) -> Launch:
    gemm, passes = Gemm(site, config, device, tma), gemm_passes(site)
    splits = int(config["split_k"])
    if passes is None or splits > 1:
        finish = Finish(site, device, "float32")

        def through_memory(operands: Operands, allocate: Allocate) -> list[Tensor]:
            sums = gemm(operands._replace(captures=(), scalars=()), allocate)[0]
            return finish(sums, splits, operands, allocate)

        return through_memory
    return completed(gemm, site, passes, device)


def completed(gemm: Launch, site: Site, passes: Passes, device: Device) -> Launch:
    """A GEMM that runs the first sweep, followed by the rest of the passes."""
    if passes.single:
        return gemm
    complete, first = Completion(site, passes, 1, device, "float32"), passes.sweeps[0]

    def through_partials(operands: Operands, allocate: Allocate) -> list[Tensor]:
        a, m, n = operands.a, operands.a.shape[-2], operands.b.shape[-1]
        outs = gemm(arguments_of(first, operands, operands.captures, m), allocate)
        return complete(outs, a, 1, m, n, operands, allocate)

    return through_partials


class Gemm(CachedLaunch):
    """The GEMM of one config at one site, with as much of the epilogue as its tile holds."""

    def __init__(self, site: Site, config: Config, device: Device, tma: bool) -> None:
        super().__init__()
        entry = gemm_entry_for(site, config, device, tma)
        v = self._variant = entry.variant
        self._site, self._graph, self._form, self._groups = (
            site,
            entry.graph,
            site.form,
            site.groups,
        )
        self._program = load_program(entry, device)
        self._band, self._splits = int(config["band"]), int(config["split_k"])
        resident = device.sms * self._program.blocks_per_sm
        self._most_blocks = resident if config["persistent"] else (1 << 31) - 1
        self._out_groups = site.groups if v.out_grouped else 1

    def recipe(self, operands: Operands) -> tuple[list[OutputSpec], list[Any], int]:
        pointer, (a, b, offs, captures) = self._program.pointer, operands[:4]
        (m, k), n = a.shape[-2:], b.shape[-1]
        arguments = self._operands(a, b)
        if self._variant.gather:
            assert operands.routing is not None
            m = len(operands.routing.sources)
            arguments.insert(3, TensorArg(SOURCES, pointer))
        arguments += (TensorArg(A if offs is None else OFFS, pointer), self._band, self._splits)
        arguments += (self._groups, m, n, k)
        fresh = self._fresh(m, n)
        arguments += self._sinks(fresh, m, FIRST_CAPTURE + len(captures))
        for number, capture in enumerate(captures, FIRST_CAPTURE):
            arguments += (TensorArg(number, pointer), *capture_strides(capture))
        return fresh, arguments, min(self._most_tiles(m, n) * self._splits, self._most_blocks)

    def run(self, blocks: int, arguments: list[Any], scalars: Sequence[float]) -> None:
        arguments += scalars
        self._program.launch(blocks, arguments)

    def _operands(self, a: Tensor, b: Tensor) -> list[Any]:
        program, v, form = self._program, self._variant, self._form
        (m, k), n = a.shape[-2:], b.shape[-1]
        a_strides = a.stride(0), a.stride(-2 if v.a_k_major else -1)
        b_strides = b.stride(0), b.stride(-1 if v.b_k_major else -2)
        make_a: Callable[[Tensor], Any] = program.pointer
        make_b = make_a
        if v.tma_load:
            groups = self._groups if v.a_grouped else 1
            shape = (groups, m, k) if v.a_k_major else (groups, k, m)
            make_a = _described(program, 0, shape, a_strides, form in _RAGGED_A)
            groups = self._groups if v.b_grouped else 1
            shape = (groups, n, k) if v.b_k_major else (groups, k, n)
            if v.gate == "concatenated" and not v.two_dots:
                make_b = _described_in_halves(program, shape, b_strides)
            else:
                make_b = _described(program, 1, shape, b_strides, form in _RAGGED_B)
        return [TensorArg(A, make_a), *a_strides, TensorArg(B, make_b), *b_strides]

    def _fresh(self, m: int, n: int) -> list[OutputSpec]:
        if self._variant.partials:
            row = output_layout(self._form, 1, m, n, 4)[1][-2]
            slabs = (self._out_groups * self._splits, m, n)
            return [OutputSpec(slabs, (m * row, row, 1), torch.float32, None, (m * row, row))]
        if passes := gemm_passes(self._site):
            return gemm_outputs(self._site, passes.sweeps[0], m, n)
        return fresh_outputs(self._site, self._graph, m, n)

    def _sinks(self, fresh: Sequence[OutputSpec], m: int, first: int) -> list[Any]:
        program, arguments, slot = self._program, [], 2
        for number, (output, out) in enumerate(zip(self._graph.outputs, fresh, strict=True), first):
            if not (self._variant.tma_store and stores_by_tma(output)):
                arguments += [TensorArg(number, program.pointer), *out.steps]
                continue
            width = out.shape[-1] // (2 if output.halves == "concatenated" else 1)
            for column in range(0, out.shape[-1], width):
                shape = self._out_groups, m, width
                describe = _described(program, slot, shape, out.steps, self._form == "ragged_m")
                arguments += [TensorArg(number, _from_column(describe, column)), *out.steps]
                slot += 1
        return arguments

    def _most_tiles(self, m: int, n: int) -> int:
        """Any grid gives the right result. This one has a block for each tile, at any load."""
        v = self._variant
        tiles_m, tiles_n = -(-m // v.block_m), -(-n // v.block_n)
        if self._form == "ragged_m":
            return min(m, tiles_m + self._groups - 1) * tiles_n
        if self._form == "ragged_n":
            return tiles_m * min(n, tiles_n + self._groups - 1)
        return self._groups * tiles_m * tiles_n


_RAGGED_A = ("ragged_m", "ragged_k")
_RAGGED_B = ("ragged_n", "ragged_k")


@functools.cache
def _tail_program(form: str, dtype: torch.dtype, device: Device, index: int) -> Program:
    variant = Variant(form, DTYPE_NAMES[dtype], True, not device.is_gpu, (1, 1, 1), 8, 256)
    return load_program(clear_tail_entry(variant), device)


def clear_tail(out: Tensor, offs: Tensor, form: str, device: Device) -> None:
    """Zero what a ragged-M or ragged-N kernel left unwritten. Costs a launch if that is nothing."""
    if device.is_gpu and not device.is_hopper:  # no tuning verifies this kernel on another card
        rows = as_bytes(out if form == "ragged_m" else out.mT)
        rows.masked_fill_(torch.arange(len(rows), device=out.device)[:, None] >= offs[-1], 0)
        return
    program = _tail_program(form, out.dtype, device, out.get_device())
    arguments = [program.pointer(out), out.stride(0), program.pointer(offs[-1:]), *out.shape]
    program.launch(4 * device.sms, arguments)
