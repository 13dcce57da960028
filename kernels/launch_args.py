"""The call path of a GEMM: its arguments are worked out once for each set of sizes and strides."""

import abc
from collections.abc import Callable, Sequence
from itertools import starmap
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmtune.core.epilogue import REDUCTIONS, Epilogue
from gemmtune.core.problem import Site
from gemmtune.kernels.contract import Allocate, Launch, Operands
from gemmtune.kernels.epilogue.formats import as_bytes
from gemmtune.kernels.epilogue.split import EpiloguePass
from gemmtune.kernels.layout import BLOCK_COLUMNS, BLOCK_ROWS, DTYPES, layout_of
from gemmtune.torch_compat import empty_on_current_gpu

MAX_RECIPES = 2048  # for one config at one site

# A call's tensors are numbered: these, then the captured ones, then those that it allocates.
A, B, OFFS, FIRST_CAPTURE = range(4)
SOURCES = -1  # of the routing, which come last


class OutputSpec(NamedTuple):
    """A tensor to allocate, its first value if it needs one, and its group and row strides."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    fill: float | None = None
    steps: tuple[int, int] = (0, 0)


class TensorArg(NamedTuple):
    """An argument that is made from a tensor on each call."""

    tensor: int
    make: Callable[[Tensor], Any]


def fresh_outputs(site: Site, graph: Epilogue, m: int, n: int) -> list[OutputSpec]:
    outputs = []
    for output in graph.outputs:
        shape, strides = layout_of(graph, output, site.form, site.groups, m, n)
        rows, columns = graph.shape_of(output, m, n)
        # The padding of blocked scales must be zero, and no tile need cover it.
        padded = output.blocked and (rows % BLOCK_ROWS or columns % BLOCK_COLUMNS)
        steps = (shape[-1], 0) if output.blocked else (rows * strides[-2], strides[-2])
        outputs.append(
            OutputSpec(shape, strides, DTYPES[output.dtype], 0 if padded else None, steps)
        )
    return outputs


def gemm_outputs(site: Site, sweep: EpiloguePass, m: int, n: int) -> list[OutputSpec]:
    """No tile covers the rows past the last offset, so their partials must start as nothing."""
    outputs = fresh_outputs(site, sweep.graph, m, n)
    for fold in sweep.folds:
        if site.form == "ragged_m" and fold.grain[0] > 1:
            outputs[fold.output] = outputs[fold.output]._replace(fill=REDUCTIONS[fold.op][1])
    return outputs


def allocated(
    fresh: Sequence[OutputSpec], device: torch.device, allocate: Allocate
) -> list[Tensor]:
    tensors = []
    for shape, strides, dtype, fill, _ in fresh:
        tensors.append(allocate(shape, strides, dtype=dtype, device=device))
        if fill is not None:
            as_bytes(tensors[-1]).fill_(fill)
    return tensors


class CachedLaunch(abc.ABC):
    """A `Launch` that returns all that it allocates."""

    def __init__(self) -> None:
        self._bound: dict[tuple[Any, ...], Launch] = {}

    @abc.abstractmethod
    def recipe(self, operands: Operands) -> tuple[list[OutputSpec], list[Any], int]:
        """What to allocate, the arguments with their `TensorArg`s, and the blocks to launch."""

    @abc.abstractmethod
    def run(self, blocks: int, arguments: list[Any], scalars: Sequence[float]) -> None: ...

    def __call__(self, operands: Operands, allocate: Allocate) -> list[Tensor]:
        a, b, _, captures, _, routing = operands
        key: tuple[Any, ...] = (a.shape, a.stride(), b.shape, b.stride())
        if routing is not None:
            key += (routing.sources.shape,)
        for capture in captures:
            key += (capture.shape, capture.stride())
        launch = self._bound.get(key)
        if launch is None:
            if len(self._bound) >= MAX_RECIPES:
                self._bound.clear()
            launch = self._bound[key] = self.bound_to(operands)
        return launch(operands, allocate)

    def bound_to(self, operands: Operands) -> Launch:
        """A quicker launch, which takes only tensors with the sizes and strides of these."""
        fresh, template, blocks = self.recipe(operands)
        blanks = [(place, *item) for place, item in enumerate(template) if type(item) is TensorArg]
        run, device = self.run, operands.a.device
        plain = device.type == "cuda" and all(tensor.fill is None for tensor in fresh)
        layouts = [(tuple(tensor.shape), tuple(tensor.strides), tensor.dtype) for tensor in fresh]
        usual = torch.empty_strided if plain else None

        def launch(operands: Operands, allocate: Allocate) -> list[Tensor]:
            a, b, offs, captures, scalars, routing = operands
            if allocate is usual:
                outs = [*starmap(empty_on_current_gpu, layouts)]
            else:
                outs = allocated(fresh, device, allocate)
            tensors: tuple[Any, ...]
            tensors = (a, b, offs, *captures, *outs, routing and routing.sources)
            arguments = template.copy()
            for place, number, make in blanks:
                arguments[place] = make(tensors[number])
            run(blocks, arguments, scalars)
            return outs

        return launch
