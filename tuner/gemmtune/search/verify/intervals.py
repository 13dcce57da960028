"""The range of each element of a correct result, for epilogues that are not plain.

Where an output depends on many elements of the product, no few points span what a kernel may give.
So each value is carried through the graph with its least and greatest possible value.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gemmtune.core.dtypes import E8M0, FP4, QUANTISED
from gemmtune.core.epilogue import REDUCTIONS, Node, Output, blocks_in
from gemmtune.core.problem import Site
from gemmtune.kernels.contract import Operands
from gemmtune.kernels.epilogue.evaluate import Domain, Offsets, combined
from gemmtune.kernels.epilogue.formats import fp4_codes, fp4_values, narrowed

CHUNK_ELEMENTS = 1 << 24

# Errors that do not come from the product's: fp32 rounding and summation, and approximate math.
ROUNDING = 2.0**-21
SUMMATION = 2.0**-16
APPROXIMATION = 2.0**-10
# The errors of a product's elements are independent, and each is well inside its bound.
QUADRATURE = 1.5

_APPROXIMATE = {"exp", "exp2", "log", "log2", "log1p", "expm1", "erf", "tanh", "sigmoid"}
_ROUNDED = {"add", "sub", "mul", "div", "sqrt", "rsqrt"}
_NOT_NEGATIVE = {"sqrt": 0.0, "rsqrt": 0.0, "log": 0.0, "log2": 0.0, "log1p": -1.0}


class Interval(NamedTuple):
    """A reference value with its bounds. For a boolean, they mean surely and possibly true."""

    value: Tensor
    low: Tensor
    high: Tensor


def output_intervals(
    site: Site, acc: Tensor, delta: Tensor, operands: Operands
) -> list[tuple[Tensor, Tensor]]:
    """Each output's least and greatest right value, before packing or blocking.

    A right accumulator lies within `delta` of `acc`. The least is NaN where any value will do.
    """
    graph, m = site.graph, acc.shape[-2]
    tall = max(graph.reach[0], *(output.grain[0] for output in graph.outputs))
    tall = max([tall, *(c.grain[0] for c in graph.captures if c.by_row)])
    step = -(-max(CHUNK_ELEMENTS * m // acc.numel(), 1) // tall) * tall
    chunks = []
    for row in range(0, m, step):
        captures = [
            tensor[..., row // kind.grain[0] : blocks_in(row + step, kind.grain[0]), :]
            if kind.by_row
            else tensor
            for tensor, kind in zip(operands.captures, graph.captures, strict=True)
        ]
        offsets = Offsets.of(site.form, operands.offs)
        if offsets and site.form == "ragged_m":
            offsets = offsets._replace(ends=offsets.ends - row)
        middle, radius = acc[..., row : row + step, :], delta[..., row : row + step, :]
        points = middle, middle - radius, middle + radius
        domains = [Domain(graph, p, captures, operands.scalars, offsets) for p in points]
        chunks.append(_propagate(domains))
    return [
        (torch.cat([low for low, _ in parts], -2), torch.cat([high for _, high in parts], -2))
        for parts in zip(*chunks, strict=True)
    ]


def _propagate(domains: Sequence[Domain]) -> list[tuple[Tensor, Tensor]]:
    """Bound each output, given domains that hold the product's value, low end and high end."""
    domain, graph = domains[0], domains[0].graph
    columns: tuple[list[Tensor], ...] = [], [], []
    fed_back: list[bool] = []  # whether its elements may share an error
    inexact: list[bool] = []  # whether it depends on the product
    for place, node in enumerate(graph.nodes):
        operands = zip(*(domain.operands(place, column) for column in columns), strict=True)
        args = [Interval(*operand) for operand in operands]
        grain = node.source or graph.grains[place]
        repeated = any(inexact[arg] and graph.grains[arg] != grain for arg in node.args)
        fed_back.append(repeated or any(fed_back[arg] for arg in node.args))
        inexact.append(node.op == "acc" or any(inexact[arg] for arg in node.args))
        if not node.args:
            found = Interval(*(each.apply(node, ()) for each in domains))
        elif node.op in REDUCTIONS:
            found = _reduced(domain, node, args[0], fed_back[-1])
        else:
            found = _pointwise(domain, node, args)
        for column, tensor in zip(columns, found, strict=True):
            column.append(tensor)
    return [
        _stored(Interval(*(domain.matrix(output, column) for column in columns)), output)
        for output in graph.outputs
    ]


def _pointwise(domain: Domain, node: Node, args: Sequence[Interval]) -> Interval:
    """Bound a pointwise op's result, given the intervals of its arguments."""
    op, x, y = node.op, args[0], args[-1]
    value = domain.apply(node, [arg.value for arg in args])
    if op in ("lt", "le"):
        ends = [(x.high, y.low), (x.low, y.high)]
        return Interval(value, *(domain.apply(node, pair) for pair in ends))
    if op in ("eq", "ne"):
        if node.args[0] == node.args[1]:
            return Interval(value, value, value)
        surely, maybe = (x.low == y.high) & (x.high == y.low), (x.low <= y.high) & (y.low <= x.high)
        return Interval(value, surely, maybe) if op == "eq" else Interval(value, ~maybe, ~surely)
    if op == "where":
        x, y, either = args[1], args[2], x.low != x.high
        low = torch.minimum(x.low, y.low).where(either, x.low.where(args[0].low, y.low))
        high = torch.maximum(x.high, y.high).where(either, x.high.where(args[0].low, y.high))
        return _checked(value, low, high)
    if op in ("sin", "cos"):
        radius = torch.maximum(x.high - x.value, x.value - x.low) + APPROXIMATION
        return _checked(value, value - radius, value + radius)

    # The rest are monotonic in each operand, except at zero.
    ends = [(arg.low, arg.high) for arg in args]
    if op in _NOT_NEGATIVE:
        ends = [(x.low.clamp(min=_NOT_NEGATIVE[op]), x.high)]
    is_square = op == "mul" and node.args[0] == node.args[1]
    if len(args) == 1 or is_square:
        corners = [[end] * len(args) for end in ends[0]]
    else:
        corners = [[first, second] for first in ends[0] for second in ends[1]]
    results = [domain.apply(node, corner) for corner in corners]
    if is_square or op in ("abs", "mx_floor", "mx_up"):
        nearest = torch.maximum(x.low, x.high.clamp(max=0))
        results.append(domain.apply(node, [nearest] * len(args)))
    low, high = functools.reduce(torch.minimum, results), functools.reduce(torch.maximum, results)
    if value.dtype == torch.bool:
        return Interval(value, low, high)
    if op == "div":
        pole = (y.low <= 0) & (y.high >= 0) & (y.low != y.high)
        low, high = low.masked_fill(pole, -math.inf), high.masked_fill(pole, math.inf)
    slack = APPROXIMATION if op in _APPROXIMATE else ROUNDING if op in _ROUNDED else 0
    if slack:
        margin = slack * (_size(value) + (0.5 if op in _APPROXIMATE - {"exp", "exp2"} else 0))
        low, high = low - margin, high + margin
    return _checked(value, low, high)


def _reduced(domain: Domain, node: Node, x: Interval, shared: bool) -> Interval:
    """Bound a reduction's result. A sum's errors add in quadrature unless they are `shared`."""
    value, low, high = (domain.blocks(node, part, REDUCTIONS[node.op][1]) for part in x)
    total = combined(value, node.op)
    if node.op in ("max", "min"):
        return _checked(total, combined(low, node.op), combined(high, node.op))
    if node.op == "prod":
        largest = value.abs() + torch.maximum(high - value, value - low)
        radius = combined(largest, "prod") * (1 + SUMMATION) - total.abs()
        return _checked(total, total - radius, total + radius)
    below, above = (combined(side, "sum") for side in (value - low, high - value))
    if not shared:
        spreads = [QUADRATURE * combined(s * s, "sum").sqrt() for s in (value - low, high - value)]
        below, above = torch.minimum(below, spreads[0]), torch.minimum(above, spreads[1])
    rounding = SUMMATION * combined(_size(value), "sum")
    return _checked(total, total - below - rounding, total + above + rounding)


def _size(value: Tensor) -> Tensor:
    return value.abs().nan_to_num(0.0, posinf=0.0)


def _checked(value: Tensor, low: Tensor, high: Tensor) -> Interval:
    """Make an interval, widening to infinity any bound that is NaN, as from infinity times zero."""
    low, high = low.masked_fill(low.isnan(), -math.inf), high.masked_fill(high.isnan(), math.inf)
    return Interval(value, low, high)


def _stored(x: Interval, output: Output) -> tuple[Tensor, Tensor]:
    """Round an interval's bounds to the output's dtype, which keeps them tight."""
    if output.dtype == "bool":
        return x.low.to(torch.uint8), x.high.to(torch.uint8)
    anything = x.value.isnan() | ((x.low == -math.inf) & (x.high == math.inf))
    if output.dtype == FP4:
        low, high = (fp4_values(fp4_codes(bound)) for bound in (x.low, x.high))
    elif output.dtype == E8M0:
        low, high = x.low, x.high
    else:
        low, high = (narrowed(bound, output.dtype) for bound in (x.low, x.high))
    if output.dtype in QUANTISED:  # bfloat16 holds them all, and torch can compare it
        low, high = low.bfloat16(), high.bfloat16()
    return low.masked_fill(anything, math.nan), high
