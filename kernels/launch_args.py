"""The call path of a GEMM: each argument is worked out no more often than it can change.

Most follow from the site and the operands' strides, and are bound once. A `RowArg` is worked out
for each new row count, which an expert layer has on every call. A `TensorArg` or a `DescriptorArg`
is worked out on each call.
"""

import abc
from collections.abc import Callable, Sequence
from itertools import starmap
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmtune.core.epilogue import BLOCK_COLUMNS, BLOCK_ROWS, REDUCTIONS, Epilogue, Output
from gemmtune.core.problem import Site
from gemmtune.kernels.contract import Allocate, Launch, Operands
from gemmtune.kernels.epilogue.formats import as_bytes
from gemmtune.kernels.epilogue.split import EpiloguePass
from gemmtune.kernels.layout import DTYPES, layout_of
from gemmtune.torch_compat import empty_on_current_gpu, sm_carveout

MAX_BINDINGS = 2048  # of one launch
MAX_ROW_COUNTS = 128  # of one binding; with many more, each new one is written to cold memory

# A call's tensors are numbered: these, then the captured ones, then those that it allocates.
A, B, OFFS, ROUTING, A_SCALE, B_SCALE, B_SECOND, B_SECOND_SCALE, FIRST_CAPTURE = range(9)

# For each row axis, the operand and the dimension that give the row count.
_ROWS_FROM = {"m": ("a", -2), "n": ("b", -1), "k": ("a", -1)}

_new_tuple = tuple.__new__  # a third of the cost of a named tuple's own constructor


class OutputSpec(NamedTuple):
    """A tensor to allocate, its first value if it needs one, and the strides that a kernel gets."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    fill: float | None
    group_step: int
    row_step: int


class TensorArg(NamedTuple):
    """An argument that is made from the numbered tensor on each call."""

    tensor: int
    make: Callable[[Any], Any]


class DescriptorArg(NamedTuple):
    """An argument that is made from the numbered tensor and the row count on each call."""

    tensor: int
    make: Callable[[Any, int], Any]


class RowArg(NamedTuple):
    """A number that follows from the row count and the outputs that it gives."""

    make: Callable[[int, Sequence[OutputSpec]], int]


class Grid(NamedTuple):
    """A kernel's tile of the product, the blocks that it takes, and the most blocks to launch.

    A persistent kernel also gives the device's multiprocessors, and the blocks that each holds.
    """

    tile_m: int
    tile_n: int
    blocks_per_tile: int
    most_blocks: int
    sms: int = 0
    blocks_per_sm: int = 0

    def carved(self, blocks: int, carveout: int) -> int:
        """`blocks`, or fewer if a persistent kernel must leave `carveout` multiprocessors free."""
        if not self.sms or carveout < 0:
            return blocks
        tiles = max((self.sms - carveout) * self.blocks_per_sm // self.blocks_per_tile, 1)
        return min(blocks, tiles * self.blocks_per_tile)


OutputByRows = Callable[[int], OutputSpec]

_ROWS = RowArg(lambda rows, _: rows)


def output_spec(site: Site, graph: Epilogue, output: Output, m: int, n: int) -> OutputSpec:
    """One output of the graph, for a product of `m` rows and `n` columns."""
    shape, strides = layout_of(graph, output, site.form, site.groups, m, n)
    rows, columns = graph.shape_of(output, m, n)
    # The padding of blocked scales must be zero, and no tile need cover it.
    padded = output.blocked and (rows % BLOCK_ROWS or columns % BLOCK_COLUMNS)
    steps = (shape[-1], 0) if output.blocked else (rows * strides[-2], strides[-2])
    return OutputSpec(shape, strides, DTYPES[output.dtype], 0 if padded else None, *steps)


def gemm_outputs(site: Site, first: EpiloguePass) -> list[OutputByRows]:
    """The outputs of a GEMM that runs this pass, each as a function of the row count."""
    # No tile covers the rows past the last offset, so their partials must start as the identity.
    fills = {
        fold.output: REDUCTIONS[fold.op][1]
        for fold in first.folds
        if site.form == "ragged_m" and fold.grain[0] > 1
    }
    return [
        output_by_rows(site, first.graph, output, fills.get(index))
        for index, output in enumerate(first.graph.outputs)
    ]


def _strides_follow_rows(site: Site) -> bool:
    """Whether the strides of the site's outputs depend on the row count."""
    return site.row_axis == "n" or site.form == "batched"


def output_by_rows(
    site: Site, graph: Epilogue, output: Output, fill: float | None = None
) -> OutputByRows:
    """`output_spec` as a function of the row count, with short cuts for the usual forms."""

    def general(rows: int) -> OutputSpec:
        m, n, _ = site.sizes(rows)
        spec = output_spec(site, graph, output, m, n)
        return spec if fill is None else spec._replace(fill=fill)

    one, grain = general(1), output.grain[0]
    if site.row_axis == "k":
        return lambda _: one
    if _strides_follow_rows(site) or output.blocked:
        return general
    columns, strides, dtype, step = one.shape[1], one.strides, one.dtype, one.row_step

    def matrix(rows: int) -> OutputSpec:
        height = -(-rows // grain)
        fields = (height, columns), strides, dtype, fill, height * step, step
        return _new_tuple(OutputSpec, fields)

    return matrix


def allocated(
    specs: Sequence[OutputSpec], device: torch.device, allocate: Allocate
) -> list[Tensor]:
    """A new tensor for each spec, filled if the spec says so."""
    tensors = []
    for spec in specs:
        tensors.append(allocate(spec.shape, spec.strides, dtype=spec.dtype, device=device))
        if spec.fill is not None:
            as_bytes(tensors[-1]).fill_(spec.fill)
    return tensors


def _size_class(rows: int) -> int:
    """Equal for row counts at which the same axes have size 1, and so have strides to ignore.

    An axis of a captured tensor counts blocks of rows, whose size is a power of two. No launch
    has 0 rows.
    """
    return (rows - 1).bit_length()


class CachedLaunch(abc.ABC):
    """The `Launch` of one GEMM kernel at a site. It returns all that it allocates."""

    run: Callable[[int, list[Any]], None]  # launches that many blocks, and may change the arguments

    def __init__(
        self, site: Site, outputs: Sequence[OutputByRows], grid: Grid, gathers: bool
    ) -> None:
        self._site, self._outputs, self._grid, self._gathers = site, outputs, grid, gathers
        name, self._row_dim = ("routing.sources", 0) if gathers else _ROWS_FROM[site.row_axis]
        self._has_rows: Callable[[Operands], Tensor] = attrgetter(name)
        self._has_tokens: Callable[[Operands], Tensor] = attrgetter(site.routed)
        self._token_dim = int(site.form == "ragged_k" and site.routed == "a")
        # Equal for the row counts that share a binding.
        self._class_of: Callable[[int], int] = int if _strides_follow_rows(site) else _size_class
        self._bound: dict[tuple[Any, ...], Launch] = {}

    @abc.abstractmethod
    def arguments(self, operands: Operands, rows: int, outputs: Sequence[OutputSpec]) -> list[Any]:
        """The kernel's arguments but the scalars: numbers, and the kinds of `Arg` above."""

    def __call__(self, operands: Operands, allocate: Allocate) -> list[Tensor]:
        # The site settles every size but the rows, and whether the groups share a tensor.
        rows, a = self._has_rows(operands).shape[self._row_dim], operands.a
        key: tuple[Any, ...] = (self._class_of(rows), a.stride(), operands.b.stride())
        if self._gathers:
            key += (self._has_one_token(operands),)
        if operands.settled:
            key += ("settled",)
        for tensor in (*operands.captures, operands.a_scale, operands.b_scale):
            if tensor is not None:
                strides = tensor.stride()
                key += (strides, len(strides) > 2 and tensor.shape[-3])
        launch = self._bound.get(key)
        if launch is None:
            if len(self._bound) >= MAX_BINDINGS:
                self._bound.clear()
            launch = self._bound[key] = self._bind(operands)
        return launch(operands, allocate)

    def bound_to(self, operands: Operands) -> Launch:
        """A quicker launch for operands that differ from these only in their data and row count."""
        # A single token's stride is ignored, and the row count does not tell when there are more.
        return self if self._gathers and self._has_one_token(operands) else self._bind(operands)

    def _has_one_token(self, operands: Operands) -> bool:
        return self._has_tokens(operands).shape[self._token_dim] == 1

    def _blocks(self, rows: int) -> int:
        """Blocks for every tile that any load could have. Any grid gives the right result."""
        site, (tile_m, tile_n, blocks_per_tile, most_blocks, *_) = self._site, self._grid
        tiles_m, tiles_n = -(-(site.m or rows) // tile_m), -(-(site.n or rows) // tile_n)
        if site.form == "ragged_m":
            tiles = min(rows, tiles_m + site.groups - 1) * tiles_n
        elif site.form == "ragged_n":
            tiles = tiles_m * min(rows, tiles_n + site.groups - 1)
        else:
            tiles = site.groups * tiles_m * tiles_n
        return min(tiles * blocks_per_tile, most_blocks)

    def _size_arguments(self, n: int | None) -> list[Any]:
        """The groups, M, `n` and K. The size that the site leaves open is the row count."""
        site = self._site
        return [site.groups, site.m or _ROWS, n or _ROWS, site.k or _ROWS]

    def _step_arguments(self, index: int, outputs: Sequence[OutputSpec]) -> list[Any]:
        """The group step and the row step of one output."""
        return [RowArg(lambda _, specs: specs[index].group_step), outputs[index].row_step]

    def _bind(self, operands: Operands) -> Launch:
        has_rows, row_dim, outputs = self._has_rows, self._row_dim, self._outputs
        blocks_at, run, device = self._blocks, self.run, operands.a.device
        first_rows = has_rows(operands).shape[row_dim]
        first_class = self._class_of(first_rows)
        template = self.arguments(operands, first_rows, [at(first_rows) for at in outputs])
        places = list(enumerate(template))
        row_args = [(place, item.make) for place, item in places if type(item) is RowArg]
        tensor_args = [(place, *item) for place, item in places if type(item) is TensorArg]
        descriptor_args = [(place, *item) for place, item in places if type(item) is DescriptorArg]
        usual = torch.empty_strided if device.type == "cuda" else None
        by_rows: dict[int, tuple[Any, ...]] = {}

        def prepare(rows: int) -> tuple[Any, ...]:
            specs, layouts, replaces = [], [], usual
            for at in outputs:
                specs.append(spec := at(rows))
                layouts.append((spec.shape, spec.strides, spec.dtype))
                if spec.fill is not None:
                    replaces = None
            numbers = template.copy()
            for place, make in row_args:
                numbers[place] = make(rows, specs)
            if len(by_rows) >= MAX_ROW_COUNTS:
                by_rows.clear()
            prepared = by_rows[rows] = specs, layouts, replaces, numbers, blocks_at(rows)
            return prepared

        def launch(operands: Operands, allocate: Allocate) -> list[Tensor]:
            rows = has_rows(operands).shape[row_dim]
            prepared = by_rows.get(rows)
            if prepared is None:
                if self._class_of(rows) != first_class:
                    return self(operands, allocate)
                prepared = prepare(rows)
            specs, layouts, replaces, numbers, blocks = prepared
            if allocate is replaces:
                outs = [*starmap(empty_on_current_gpu, layouts)]
            else:
                outs = allocated(specs, device, allocate)
            # fmt: off
            tensors = (
                operands.a, operands.b, operands.offs, operands.routing, operands.a_scale,
                operands.b_scale, operands.b_second, operands.b_second_scale, *operands.captures,
                *outs,
            )
            # fmt: on
            arguments = numbers.copy()
            for place, number, make in tensor_args:
                arguments[place] = make(tensors[number])
            for place, number, describe in descriptor_args:
                arguments[place] = describe(tensors[number], rows)
            if operands.scalars:
                arguments += map(float, operands.scalars)
            if carveout := sm_carveout():
                blocks = self._grid.carved(blocks, carveout)
            run(blocks, arguments)
            return outs

        return launch
