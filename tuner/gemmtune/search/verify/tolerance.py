"""The range in which each element of a correct result lies.

A kernel's accumulator may differ from the reference's by `delta`. The epilogue is evaluated across
that interval, so the range is wide where the function is steep, and covers both sides of a jump.
"""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gemmtune.core.problem import Load, Site
from gemmtune.kernels.epilogue.evaluate import evaluate
from gemmtune.kernels.layout import DTYPES

# One unit in the last place, except for float32, where the order of summation matters more.
EPSILON = {"bfloat16": 2.0**-7, "float16": 2.0**-10, "float32": 2.0**-15}
# Tensor cores truncate as they accumulate, so their error grows with each term.
ERROR_PER_TERM = 2.0**-27
# FP8 WGMMA keeps 14 bits of its running sum, so a term may lose 2^-13 of it. The sum moves to fp32
# after at most 128 terms, whose losses are independent.
FP8_SUM_ERROR = 2.0**-13 * math.sqrt(128)
# Where the caller lets it stay there, each WGMMA of 32 terms may lose that much.
FAST_ERROR_PER_TERM = 2.0**-13 / 32
# In units in the last place, the rms error of a term whose two factors were each rounded.
TWO_ROUNDINGS = 0.3
# A normal error is this many times its rms in under one element of 10^11.
SIGMAS = 7
# Both are relative to an output's mean magnitude. Hardware tanh is good to 2^-11.
APPROXIMATE_SLACK = 2.0**-8
EXACT_SLACK = 2.0**-18

EXACT_OPS = {"acc", "capture", "scalar", "constant", "neg", "abs", "add", "sub", "mul"}
JUMP_OPS = {"lt", "le", "eq", "ne", "floor", "ceil", "cast"}


def accumulator_noise(site: Site, load: Load, acc: Tensor) -> Tensor:
    """The part of `delta` that scales with each group's rms. It broadcasts against the live `acc`.

    It is 0 only for a group whose product is all zeros.
    """
    if site.form == "ragged_m" or site.form == "ragged_n":
        across = 1 if site.form == "ragged_m" else 0
        squares = _mean_square(acc, (across,)).cpu().flatten()
        means = torch.stack([part.mean() for part in squares.split(list(load.sizes))])
        mean_square = means.repeat_interleave(torch.tensor(load.sizes)).unsqueeze(across)
    else:
        mean_square = _mean_square(acc, (-2, -1))
    rms = mean_square.to(acc.device).sqrt()
    # The few elements of a tiny group can all be small by cancellation, with no smaller error.
    rms = torch.where(rms > 0, torch.maximum(rms, rms.mean() / 16), 0.0)
    return rms * (2 * EPSILON[site.product_dtype] + _summation_error(site, load))


def scaled_noise(site: Site, load: Load, squares: Tensor) -> Tensor:
    """`accumulator_noise` for scaled operands, from the sum of each element's squared terms.

    Scales may lie any distance apart, so no element's size says anything of another's error. A
    kernel may sum in FP8's tensor cores, or round the dequantised operands to the product's dtype.
    """
    rms_error = math.hypot(FP8_SUM_ERROR, TWO_ROUNDINGS * EPSILON[site.product_dtype])
    return squares.sqrt() * (SIGMAS * rms_error + _summation_error(site, load))


def _mean_square(acc: Tensor, dims: tuple[int, ...]) -> Tensor:
    norms = torch.linalg.vector_norm(acc, dim=dims, keepdim=True)
    return norms.square().nan_to_num(0.0, posinf=0.0) / math.prod(acc.shape[dim] for dim in dims)


def _summation_error(site: Site, load: Load) -> float:
    per_term = FAST_ERROR_PER_TERM if site.fast_accum else ERROR_PER_TERM
    return per_term * (site.k or max(load.sizes, default=load.rows))


def product_error(site: Site, load: Load, acc: Tensor, noise: Tensor) -> Tensor:
    """Compute `delta`: how far a right accumulator may be from `acc`, even if rounded once."""
    return torch.add(
        noise, acc.abs(), alpha=EPSILON[site.product_dtype] / 2 + _summation_error(site, load)
    )


def output_ranges(
    site: Site,
    load: Load,
    acc: Tensor,
    noise: Tensor,
    captures: Sequence[Tensor],
    scalars: Sequence[float],
) -> list[tuple[Tensor, Tensor]]:
    """Each output's least and greatest right value, in fp32, for one chunk of the product.

    The least is NaN where any value will do.
    """
    graph = site.graph
    ops = {node.op for node in graph.nodes}
    delta = product_error(site, load, acc, noise)
    points = [acc - delta, acc + delta, acc]
    if ops & JUMP_OPS:
        # Two jumps can lie between those points, so look closely where kernels really land: next
        # to the product, or on its rounding if they are the library.
        near = [acc - delta / 64, acc + delta / 64]
        points += [*near, *(point.to(DTYPES[site.product_dtype]).float() for point in near)]
    results = [evaluate(graph, point, captures, scalars) for point in points]
    slack = EXACT_SLACK if ops <= EXACT_OPS else APPROXIMATE_SLACK
    return [
        _range([value.float().expand(acc.shape) for value in values], output.dtype, slack, delta)
        for output, values in zip(graph.outputs, zip(*results, strict=True), strict=True)
    ]


def _range(values: list[Tensor], dtype: str, slack: float, delta: Tensor) -> tuple[Tensor, Tensor]:
    """Bound an output from its `values` at the interval's ends, its middle, and points inside."""
    low = functools.reduce(torch.minimum, values)
    high = functools.reduce(torch.maximum, values)
    if dtype == "bool":
        return low, high
    margin = _margin(values[2], dtype, slack, delta)
    # A value inside that the ends do not bracket marks a pole or a sawtooth, which no set of
    # points can bound.
    unbounded = (low < torch.minimum(values[0], values[1]) - margin) | (
        high > torch.maximum(values[0], values[1]) + margin
    )
    low = (low - margin).masked_fill_(unbounded, -math.inf)
    return low, (high + margin).masked_fill_(unbounded, math.inf)


def _margin(value: Tensor, dtype: str, slack: float, delta: Tensor) -> Tensor:
    """The allowance for rounding the output, and for approximate math."""
    limits = torch.finfo(DTYPES[dtype])
    magnitude = value.abs().nan_to_num_(0.0, posinf=0.0)
    underflow = max(limits.tiny * limits.eps, torch.finfo(torch.float32).tiny)
    margin = magnitude * EPSILON[dtype] + (magnitude.mean() * slack + underflow)
    # An empty group's zero is exact.
    return margin.masked_fill_((delta == 0) & (magnitude == 0), 0.0)
