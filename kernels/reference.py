"""The fp32 reference. It shares only the definition of scales, `scaling.py`, with any kernel."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from gemmtune.core.problem import Site
from gemmtune.kernels.contract import Operands
from gemmtune.kernels.scaling import plain_a, plain_b

_STACKED = ("b", "b_scale", "b_second", "b_second_scale")


def product(site: Site, a: Tensor, b: Tensor, offsets: Sequence[int] | None) -> Tensor:
    """The fp32 product, one group at a time. What lies past the last offset is zero."""
    if not site.ragged:
        return a.float() @ b.float()
    assert offsets is not None
    m, n = a.shape[-2], b.shape[-1]
    shape = (len(offsets), m, n) if site.form == "ragged_k" else (m, n)
    out = a.new_zeros(shape).float()
    for group, (start, end) in enumerate(itertools.pairwise([0, *offsets])):
        if start == end:
            continue
        if site.form == "ragged_m":
            out[start:end] = a[start:end].float() @ b[group].float()
        elif site.form == "ragged_n":
            out[:, start:end] = a[group].float() @ b[:, start:end].float()
        else:
            out[group] = a[:, start:end].float() @ b[start:end].float()
    return out


def call_product(
    site: Site, operands: Operands, offsets: Sequence[int] | None, *, squared: bool = False
) -> Tensor:
    """`product` of a call's operands, once they are dequantised, joined and gathered.

    With `squared`, each element is the sum of its terms' squares.
    """

    def each(operand: Tensor) -> Tensor:
        return operand.float().square() if squared else operand

    a = plain_a(site, operands)
    if site.form != "ragged_m":
        b = plain_b(site, operands)
        if site.top_k and site.routed == "a":
            a = _rows(a.mT, operands, offsets).mT
        elif site.top_k:
            b = _rows(b, operands, offsets)
        return product(site, each(a), each(b), offsets)
    assert offsets is not None
    a = _rows(a, operands, offsets) if site.top_k else a
    out = a.new_zeros(len(a), site.sizes(len(a))[1], dtype=torch.float32)
    # In fp32, all the experts' weights at once may not fit the device.
    for group, (start, end) in enumerate(itertools.pairwise([0, *offsets])):
        if start < end:
            b = plain_b(site, _of_group(operands, group))
            out[start:end] = each(a[start:end]).float() @ each(b).float()
    return out


def _rows(tokens: Tensor, operands: Operands, offsets: Sequence[int] | None) -> Tensor:
    """Each row's token. Past the last offset, where rows have no source, it is the first token."""
    assert operands.routing is not None
    assert offsets is not None
    sources = operands.routing.sources.clone()
    sources[offsets[-1] :] = 0
    return tokens[sources]


def _of_group(operands: Operands, group: int) -> Operands:
    """The operands with one group's matrices of `b` and its scales. A scale may serve all."""
    stacks = {name: getattr(operands, name) for name in _STACKED}
    return operands._replace(**{n: t[group % len(t)] for n, t in stacks.items() if t is not None})
