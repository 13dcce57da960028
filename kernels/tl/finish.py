"""Launches the passes of an epilogue that run after the GEMM, over what it has stored."""

import functools
from collections.abc import Sequence

from torch import Tensor

from gemmtune.core.epilogue import REDUCTIONS
from gemmtune.core.problem import Site
from gemmtune.core.target import Device
from gemmtune.kernels.contract import Allocate, Launch, Operands
from gemmtune.kernels.epilogue.evaluate import combined, in_blocks
from gemmtune.kernels.epilogue.split import EpiloguePass, Passes
from gemmtune.kernels.launch_args import OutputSpec, allocated, output_spec
from gemmtune.kernels.layout import capture_strides
from gemmtune.kernels.tl.epilogue_split import finish_passes
from gemmtune.kernels.tl.program import load_program
from gemmtune.kernels.tl.signature import Entry, finish_entry
from gemmtune.kernels.tl.variant import finish_variant


def pass_entries(
    site: Site, passes: Sequence[EpiloguePass], device: Device, dtype: str
) -> list[Entry]:
    """The kernel of each pass, for a source of this dtype."""
    return [finish_entry(finish_variant(site, p.graph, device, dtype), p.graph) for p in passes]


def finish_entries_for(site: Site, device: Device, source_dtype: str) -> list[Entry]:
    """The kernels that `Finish` runs."""
    return pass_entries(site, finish_passes(site).steps, device, source_dtype)


def _operands_of(
    step: EpiloguePass, operands: Operands, tensors: Sequence[Tensor], m: int
) -> Operands:
    """The call's operands, with the captured tensors and scalars that this pass reads."""
    scalars = (*operands.scalars, float(m)) if step.counts else operands.scalars
    return operands._replace(captures=[tensors[number] for number in step.reads], scalars=scalars)


class _PassLaunch:
    """Launches one pass, over a stored product or over partial results."""

    def __init__(self, site: Site, entry: Entry, device: Device) -> None:
        self._variant, self._groups = entry.variant, site.groups
        self._stacked = site.groups if entry.variant.out_grouped else 1
        self._program = load_program(entry, device)

        @functools.lru_cache(256)
        def outputs(m: int, n: int) -> list[OutputSpec]:
            return [output_spec(site, entry.graph, out, m, n) for out in entry.graph.outputs]

        self._outputs = outputs

    def __call__(
        self, source: Tensor, splits: int, m: int, n: int, operands: Operands, allocate: Allocate
    ) -> list[Tensor]:
        program, v, offs = self._program, self._variant, operands.offs
        row_stride = source.stride(-2)
        arguments = [program.pointer(source), m * row_stride, row_stride]
        arguments += (program.pointer(source if offs is None else offs), splits)
        arguments += (self._groups, m, n, 1)
        specs = self._outputs(m, n)
        outs = allocated(specs, source.device, allocate)
        for out, spec in zip(outs, specs, strict=True):
            arguments += (program.pointer(out), spec.group_step, spec.row_step)
        for capture in operands.captures:
            arguments += (program.pointer(capture), *capture_strides(capture))
        arguments += operands.scalars
        program.launch(self._stacked * -(-m // v.block_m) * -(-n // v.block_n), arguments)
        return outs


class _LaterPasses:
    """Runs the passes from number `start` on, and the folds of all of them."""

    def __init__(self, site: Site, passes: Passes, start: int, device: Device, dtype: str) -> None:
        self._passes = passes
        entries = pass_entries(site, passes.steps[start:], device, dtype)
        self.launches = [_PassLaunch(site, entry, device) for entry in entries]
        self._steps = list(zip(passes.steps, [*[None] * start, *self.launches], strict=True))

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
        """`outs` is what the first pass stored, if it has run. No other reads `source` then."""
        tensors = list(operands.captures)
        for step, launch in self._steps:
            if launch is not None:
                own = _operands_of(step, operands, tensors, m)
                outs = launch(source, splits, m, n, own, allocate)
            tensors += outs
            for fold in step.folds:
                fine, identity = step.graph.outputs[fold.output].grain, REDUCTIONS[fold.op][1]
                blocks = in_blocks(outs[fold.output], fine, fold.grain, identity)
                tensors.append(combined(blocks, fold.op).contiguous())
        return [tensors[number] for number in self._passes.results]


class Finish:
    """Applies a site's epilogue to a stored product, or to the sum of split-K partial products."""

    def __init__(self, site: Site, device: Device, source_dtype: str) -> None:
        passes = finish_passes(site)
        self._passes = _LaterPasses(site, passes, 0, device, source_dtype)
        self._only = self._passes.launches[0] if passes.single else None

    def __call__(
        self, source: Tensor, splits: int, operands: Operands, allocate: Allocate
    ) -> list[Tensor]:
        m, n = source.shape[-2:]
        if self._only is not None:
            return self._only(source, splits, m, n, operands, allocate)
        return self._passes([], source, splits, m, n, operands, allocate)


def with_later_passes(gemm: Launch, site: Site, passes: Passes, device: Device) -> Launch:
    """Follow a GEMM that runs the first of the passes with the rest of them."""
    if passes.single:
        return gemm
    later, first = _LaterPasses(site, passes, 1, device, "float32"), passes.steps[0]

    def launch(operands: Operands, allocate: Allocate) -> list[Tensor]:
        a, m, n = operands.a, operands.a.shape[-2], operands.b.shape[-1]
        outs = gemm(_operands_of(first, operands, operands.captures, m), allocate)
        return later(outs, a, 1, m, n, operands, allocate)

    return launch
