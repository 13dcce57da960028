"""The call path of a GEMM: its arguments are worked out once for each set of sizes and strides."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmtune.core.epilogue import REDUCTIONS, Epilogue
from gemmtune.core.problem import Site
from gemmtune.kernels.contract import Allocate, Operands
from gemmtune.kernels.epilogue.formats import as_bytes
from gemmtune.kernels.epilogue.passes import Sweep
from gemmtune.kernels.layout import BLOCK_COLUMNS, BLOCK_ROWS, DTYPES, layout_of

MAX_RECIPES = 2048  # for one config at one site

# A call's tensors are numbered: these, then the captured ones, then those that it allocates.
A, B, OFFS, FIRST_CAPTURE = range(4)
SOURCES = -1  # of the routing, which come last


class Fresh(NamedTuple):
    """A tensor to allocate, its first value if it needs one, and its group and row strides."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    fill: float | None = None
    steps: tuple[int, int] = (0, 0)


class Blank(NamedTuple):
    """An argument that is made from a tensor on each call."""

    tensor: int
    make: Callable[[Tensor], Any]


def fresh_outputs(site: Site, graph: Epilogue, m: int, n: int) -> list[Fresh]:
    outputs = []
    for output in graph.outputs:
        shape, strides = layout_of(graph, output, site.form, site.groups, m, n)
        rows, columns = graph.shape_of(output, m, n)
        # The padding of blocked scales must be zero, and no tile need cover it.
        padded = output.blocked and (rows % BLOCK_ROWS or columns % BLOCK_COLUMNS)
        steps = (shape[-1], 0) if output.blocked else (rows * strides[-2], strides[-2])
        outputs.append(Fresh(shape, strides, DTYPES[output.dtype], 0 if padded else None, steps))
    return outputs


def gemm_outputs(site: Site, sweep: Sweep, m: int, n: int) -> list[Fresh]:
    """No tile covers the rows past the last offset, so their partials must start as nothing."""
    outputs = fresh_outputs(site, sweep.graph, m, n)
    for fold in sweep.folds:
        if site.form == "ragged_m" and fold.grain[0] > 1:
            outputs[fold.output] = outputs[fold.output]._replace(fill=REDUCTIONS[fold.op][1])
    return outputs


def allocated(fresh: Sequence[Fresh], device: torch.device, allocate: Allocate) -> list[Tensor]:
    tensors = []
    for shape, strides, dtype, fill, _ in fresh:
        tensors.append(allocate(shape, strides, dtype=dtype, device=device))
        if fill is not None:
            as_bytes(tensors[-1]).fill_(fill)
    return tensors


class RecipeLaunch(abc.ABC):
    """A `Launch` that returns all that it allocates."""

    def __init__(self) -> None:
        self._recipes: dict[tuple[Any, ...], tuple[Any, ...]] = {}

    @abc.abstractmethod
    def recipe(self, operands: Operands) -> tuple[list[Fresh], list[Any], int]:
        """What to allocate, the arguments with their `Blank`s, and the blocks to launch."""

    @abc.abstractmethod
    def run(self, blocks: int, arguments: list[Any], scalars: Sequence[float]) -> None: ...

    def __call__(self, operands: Operands, allocate: Allocate) -> list[Tensor]:
        a, b, offs, captures, scalars, routing = operands
        key: tuple[Any, ...] = (a.shape, a.stride(), b.shape, b.stride())
        sources = None if routing is None else routing.sources
        if sources is not None:
            key += (sources.shape,)
        for capture in captures:
            key += (capture.shape, capture.stride())
        fresh, template, blanks, blocks = self._recipes.get(key) or self._learn(key, operands)
        outs = allocated(fresh, a.device, allocate)
        tensors, arguments = (a, b, offs, *captures, *outs, sources), template.copy()
        for place, number, make in blanks:
            arguments[place] = make(tensors[number])
        self.run(blocks, arguments, scalars)
        return outs

    def _learn(self, key: tuple[Any, ...], operands: Operands) -> tuple[Any, ...]:
        if len(self._recipes) >= MAX_RECIPES:
            self._recipes.clear()
        fresh, template, blocks = self.recipe(operands)
        blanks = [(place, *item) for place, item in enumerate(template) if type(item) is Blank]
        recipe = self._recipes[key] = fresh, template, blanks, blocks
        return recipe
