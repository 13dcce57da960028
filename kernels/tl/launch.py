"""Turns operands into kernel arguments, in the order that `signature.py` declares.

This is the call path, so whatever depends only on the site and the config is worked out once.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gemmtune.core.epilogue import REDUCTIONS, Epilogue
from gemmtune.core.problem import Site
from gemmtune.core.results import Config
from gemmtune.core.target import Device
from gemmtune.kernels.contract import Allocate, Launch, Operands
from gemmtune.kernels.epilogue.evaluate import combined, in_blocks
from gemmtune.kernels.epilogue.formats import as_bytes
from gemmtune.kernels.epilogue.passes import Passes, Sweep
from gemmtune.kernels.layout import (
    BLOCK_COLUMNS,
    BLOCK_ROWS,
    DTYPE_NAMES,
    DTYPES,
    capture_strides,
    layout_of,
    output_layout,
)
from gemmtune.kernels.tl.program import Program, load_program
from gemmtune.kernels.tl.route import finish_passes, fused_site, gemm_passes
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


def _describe(
    program: Program,
    slot: int,
    tensor: Tensor,
    shape: tuple[int, int, int],
    strides: tuple[int, int],
    ragged: bool,
) -> Any:
    """The descriptor of a tensor whose (groups, outer, inner) sizes and two strides are given."""
    group_stride, outer_stride = strides
    if shape[1] == 1:
        outer_stride = 16  # never followed, and torch leaves it arbitrary
    if ragged:
        all_strides = (_WRAP - outer_stride, outer_stride, outer_stride, 1)
        return program.descriptor(slot, tensor, (*_RAGGED_SHAPE, shape[2]), all_strides)
    group_stride = group_stride if shape[0] > 1 else outer_stride
    return program.descriptor(slot, tensor, shape, (group_stride, outer_stride, 1))


def _describe_halves(
    program: Program, b: Tensor, shape: tuple[int, int, int], strides: tuple[int, int]
) -> Any:
    """K-major weights as [G, 2, N / 2, K], so that one box holds a strip of each half."""
    (groups, n, k), (group_stride, row_stride) = shape, strides
    all_strides = (group_stride if groups > 1 else row_stride, n // 2 * row_stride, row_stride, 1)
    return program.descriptor(1, b, (groups, 2, n // 2, k), all_strides)


def _epilogue_arguments(program: Program, operands: Operands) -> list[Any]:
    arguments: list[Any] = []
    for capture in operands.captures:
        arguments += (program.pointer(capture), *capture_strides(capture))
    arguments += operands.scalars
    return arguments


class _Outputs:
    """Allocates a graph's outputs. `fills` has a first value for those that need one."""

    def __init__(self, site: Site, graph: Epilogue, fills: dict[int, float] | None = None) -> None:
        self._site, self._graph, self._fills = site, graph, fills or {}
        self._form, self._groups = site.form, site.groups
        self._plain = [DTYPES[output.dtype] for output in graph.outputs] if graph.plain else None
        self._layouts = functools.lru_cache(maxsize=1024)(self._work_out)

    def _work_out(self, m: int, n: int) -> list[tuple[Any, ...]]:
        site, graph, layouts = self._site, self._graph, []
        for number, output in enumerate(graph.outputs):
            shape, strides = layout_of(graph, output, site.form, site.groups, m, n)
            rows, columns = graph.shape_of(output, m, n)
            fill = self._fills.get(number)
            if output.blocked and (rows % BLOCK_ROWS or columns % BLOCK_COLUMNS):
                fill = 0
            steps = (shape[-1], 0) if output.blocked else (rows * strides[-2], strides[-2])
            layouts.append((shape, strides, DTYPES[output.dtype], fill, *steps))
        return layouts

    def __call__(
        self, m: int, n: int, device: torch.device, allocate: Allocate
    ) -> list[tuple[Tensor, int, int]]:
        """Each output, with its group stride and its row stride."""
        outs = []
        if self._plain is not None:  # as quick as the cache, and at any row count
            for dtype in self._plain:
                shape, strides = output_layout(self._form, self._groups, m, n, dtype.itemsize)
                out = allocate(shape, strides, dtype=dtype, device=device)
                outs.append((out, m * strides[-2], strides[-2]))
            return outs
        for shape, strides, dtype, fill, group_stride, row_stride in self._layouts(m, n):
            out = allocate(shape, strides, dtype=dtype, device=device)
            if fill is not None:
                as_bytes(out).fill_(fill)
            outs.append((out, group_stride, row_stride))
        return outs


def sweep_entries(site: Site, sweeps: Sequence[Sweep], device: Device, dtype: str) -> list[Entry]:
    return [finish_entry(finish_variant(site, s.graph, device, dtype), s.graph) for s in sweeps]


def finish_entries_for(site: Site, device: Device, source_dtype: str) -> list[Entry]:
    return sweep_entries(site, finish_passes(site).sweeps, device, source_dtype)


class _SweepLaunch:
    """One sweep, over a stored product or over partial results."""

    def __init__(self, site: Site, entry: Entry, device: Device) -> None:
        self._variant, self._groups = entry.variant, site.groups
        self._stacked = site.groups if entry.variant.out_grouped else 1
        self._program = load_program(entry, device)
        self._outputs = _Outputs(site, entry.graph)

    def __call__(
        self, source: Tensor, splits: int, m: int, n: int, operands: Operands, allocate: Allocate
    ) -> list[Tensor]:
        program, v, offs = self._program, self._variant, operands.offs
        row_stride = source.stride(-2)
        arguments = [program.pointer(source), m * row_stride, row_stride]
        arguments += (program.pointer(source if offs is None else offs), splits)
        arguments += (self._groups, m, n, 1)
        outs = self._outputs(m, n, source.device, allocate)
        for out, group_stride, out_row_stride in outs:
            arguments += (program.pointer(out), group_stride, out_row_stride)
        arguments += _epilogue_arguments(program, operands)
        program.launch(self._stacked * -(-m // v.block_m) * -(-n // v.block_n), arguments)
        return [out[0] for out in outs]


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


def arguments_of(sweep: Sweep, operands: Operands, tensors: Sequence[Tensor], m: int) -> Operands:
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
    if config["split_k"] != 1 or (passes and passes.single):
        return gemm
    if passes is None:
        finish = Finish(site, device, "float32")

        def through_memory(operands: Operands, allocate: Allocate) -> list[Tensor]:
            return finish(gemm(Operands(*operands[:3]), allocate)[0], 1, operands, allocate)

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


def tail_fills(site: Site, sweep: Sweep) -> dict[int, float]:
    """No tile covers the rows past the last offset, so their partials must start as nothing."""
    down = [fold for fold in sweep.folds if site.form == "ragged_m" and fold.grain[0] > 1]
    return {fold.output: REDUCTIONS[fold.op][1] for fold in down}


class Gemm:
    """The GEMM of one config at one site, with as much of the epilogue as its tile holds."""

    def __init__(self, site: Site, config: Config, device: Device, tma: bool) -> None:
        entry = gemm_entry_for(site, config, device, tma)
        v = self._variant = entry.variant
        self._form, self._groups = site.form, site.groups
        self._program = load_program(entry, device)
        self._band, self._splits = int(config["band"]), int(config["split_k"])
        passes = gemm_passes(site)
        fills = tail_fills(site, passes.sweeps[0]) if passes else None
        self._outputs = _Outputs(site, entry.graph, fills)
        self._boxes = [
            (2 if output.halves == "concatenated" else 1) * (v.tma_store and stores_by_tma(output))
            for output in entry.graph.outputs
        ]
        self._paired_box = v.gate == "concatenated" and not v.two_dots
        self._finish = Finish(site, device, "float32") if v.partials else None
        resident = device.sms * self._program.blocks_per_sm
        self._most_blocks = resident if config["persistent"] else (1 << 31) - 1
        self._a_groups = site.groups if v.a_grouped else 1
        self._b_groups = site.groups if v.b_grouped else 1
        self._out_groups = site.groups if v.out_grouped else 1

    def __call__(self, operands: Operands, allocate: Allocate) -> list[Tensor]:
        program, v, form = self._program, self._variant, self._form
        a, b, offs = operands[:3]
        m, k = a.shape[-2:]
        n = b.shape[-1]
        a_strides, b_strides = a.stride(), b.stride()
        a_strides = a_strides[0], a_strides[-2 if v.a_k_major else -1]
        b_strides = b_strides[0], b_strides[-1 if v.b_k_major else -2]
        if v.tma_load:
            shape = (self._a_groups, m, k) if v.a_k_major else (self._a_groups, k, m)
            source_a = _describe(program, 0, a, shape, a_strides, form in _RAGGED_A)
            shape = (self._b_groups, n, k) if v.b_k_major else (self._b_groups, k, n)
            if self._paired_box:
                source_b = _describe_halves(program, b, shape, b_strides)
            else:
                source_b = _describe(program, 1, b, shape, b_strides, form in _RAGGED_B)
        else:
            source_a, source_b = program.pointer(a), program.pointer(b)
        arguments = [source_a, *a_strides, source_b, *b_strides]
        arguments += (program.pointer(a if offs is None else offs), self._band, self._splits)
        arguments += (self._groups, m, n, k)
        blocks = min(self._most_tiles(m, n) * self._splits, self._most_blocks)

        if self._finish is not None:
            row = output_layout(form, 1, m, n, 4)[1][-2]
            slabs = (self._out_groups * self._splits, m, n)
            sums = allocate(slabs, (m * row, row, 1), dtype=torch.float32, device=a.device)
            program.launch(blocks, [*arguments, program.pointer(sums), m * row, row])
            return self._finish(sums, self._splits, operands, allocate)

        outs: list[Tensor] = []
        slot = 2
        for out, group_stride, row_stride in self._outputs(m, n, a.device, allocate):
            boxes = self._boxes[len(outs)]
            outs.append(out)
            if not boxes:
                arguments += (program.pointer(out), group_stride, row_stride)
                continue
            shape, strides = (
                (self._out_groups, m, out.size(-1) // boxes),
                (group_stride, row_stride),
            )
            for part in (out,) if boxes == 1 else (out, out[..., shape[2] :]):
                sink = _describe(program, slot, part, shape, strides, form == "ragged_m")
                arguments += (sink, group_stride, row_stride)
                slot += 1
        if operands.captures or operands.scalars:
            arguments += _epilogue_arguments(program, operands)
        program.launch(blocks, arguments)
        return outs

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
    program = _tail_program(form, out.dtype, device, out.get_device())
    arguments = [program.pointer(out), out.stride(0), program.pointer(offs[-1:]), *out.shape]
    program.launch(4 * device.sms, arguments)
