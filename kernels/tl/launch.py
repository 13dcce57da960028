"""Turns operands into kernel arguments, in the order that `signature.py` declares.

This is the call path, so whatever depends only on the site and the config is worked out once.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from gemmtune.core.dtypes import ITEM_BYTES
from gemmtune.core.epilogue import Epilogue
from gemmtune.core.problem import Site
from gemmtune.core.results import Config
from gemmtune.core.target import Device
from gemmtune.kernels.contract import Allocate, Operands
from gemmtune.kernels.layout import DTYPE_NAMES, DTYPES, capture_strides, output_layout
from gemmtune.kernels.tl.program import Program, load_program
from gemmtune.kernels.tl.signature import Entry, clear_tail_entry, finish_entry, gemm_entry
from gemmtune.kernels.tl.variant import PARTIAL_SUMS, Variant, finish_variant, gemm_variant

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


def _epilogue_arguments(program: Program, operands: Operands) -> list[Any]:
    arguments: list[Any] = []
    for capture in operands.captures:
        arguments += (program.pointer(capture), *capture_strides(capture))
    arguments += operands.scalars
    return arguments


class _Outputs:
    """Allocates a graph's outputs."""

    def __init__(self, site: Site, graph: Epilogue) -> None:
        self._form, self._groups = site.form, site.groups
        self._types = [(DTYPES[out.dtype], ITEM_BYTES[out.dtype]) for out in graph.outputs]

    def __call__(
        self, m: int, n: int, device: torch.device, allocate: Allocate
    ) -> list[tuple[Tensor, int, int]]:
        """Each output, with its group stride and its row stride."""
        outs = []
        for dtype, item_bytes in self._types:
            shape, strides = output_layout(self._form, self._groups, m, n, item_bytes)
            out = allocate(shape, strides, dtype=dtype, device=device)
            outs.append((out, m * strides[-2], strides[-2]))
        return outs


def finish_entry_for(site: Site, device: Device, source_dtype: str) -> Entry:
    return finish_entry(finish_variant(site, device, source_dtype), site.graph)


class Finish:
    """Applies a site's epilogue to a stored product, or to the sum of split-K partial products."""

    def __init__(self, site: Site, device: Device, source_dtype: str) -> None:
        entry = finish_entry_for(site, device, source_dtype)
        self._variant = entry.variant
        self._groups = site.groups if entry.variant.out_grouped else 1
        self._program = load_program(entry, device)
        self._outputs = _Outputs(site, site.graph)

    def __call__(
        self, source: Tensor, splits: int, operands: Operands, allocate: Allocate
    ) -> list[Tensor]:
        program, v = self._program, self._variant
        m, n = source.shape[-2:]
        row_stride = source.stride(-2)
        arguments = [program.pointer(source), m * row_stride, row_stride, splits]
        arguments += (self._groups, m, n, 1)
        outs = self._outputs(m, n, source.device, allocate)
        for out, group_stride, out_row_stride in outs:
            arguments += (program.pointer(out), group_stride, out_row_stride)
        arguments += _epilogue_arguments(program, operands)
        program.launch(self._groups * -(-m // v.block_m) * -(-n // v.block_n), arguments)
        return [out[0] for out in outs]


def gemm_entry_for(site: Site, config: Config, device: Device, tma: bool) -> Entry:
    variant = gemm_variant(site, config, device, tma)
    return gemm_entry(variant, PARTIAL_SUMS if variant.partials else site.graph)


class Gemm:
    """The `Launch` of one config at one site."""

    def __init__(self, site: Site, config: Config, device: Device, tma: bool) -> None:
        entry = gemm_entry_for(site, config, device, tma)
        v = self._variant = entry.variant
        self._form, self._groups = site.form, site.groups
        self._program = load_program(entry, device)
        self._band, self._splits = int(config["band"]), int(config["split_k"])
        self._outputs = _Outputs(site, site.graph)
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

        outs = []
        for out, group_stride, row_stride in self._outputs(m, n, a.device, allocate):
            if v.tma_store:
                shape, strides = (self._out_groups, m, n), (group_stride, row_stride)
                sink = _describe(program, 2 + len(outs), out, shape, strides, form == "ragged_m")
            else:
                sink = program.pointer(out)
            arguments += (sink, group_stride, row_stride)
            outs.append(out)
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
