"""The sites of a graph's ops, read from fake tensors."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from gemmtune.compile.gemm_nodes import product_sizes
from gemmtune.compile.sizes import Sizes
from gemmtune.core.errors import InputError
from gemmtune.core.problem import Site
from gemmtune.runtime.checks import checked_form
from gemmtune.runtime.factors import Single
from gemmtune.runtime.moe.custom_ops import read_arguments  # which also defines all the ops
from gemmtune.runtime.moe.sites import sites_of
from gemmtune.runtime.moe.tensors import Tensors
from gemmtune.runtime.scaled import joined, parts
from gemmtune.runtime.sites import site_of
from gemmtune.torch_compat.compile import value_of, without_fake_tensors


@dataclass(frozen=True)
class SiteUse:
    """A site in a graph, with its row count as a number or an expression.

    `family` is the kernel family that the call forces, if any.
    """

    site: Site
    rows: str
    device: str
    family: str | None = None


def uses_in(graph: Graph, sizes: Sizes) -> Iterator[SiteUse]:
    """The sites of all of gemmtune's ops in a graph, put there by the backend or by the user."""
    ops = torch.ops.gemmtune
    for node in graph.nodes:
        if node.target is ops.moe.default or node.target is ops.moe_backward.default:
            yield from _layer_uses(node.args, sizes)
        if node.target is not ops.mm.default and node.target is not ops.grouped_mm.default:
            continue
        arguments: list[Any] = list(node.args)
        if node.target is ops.mm.default:
            arguments = [*arguments[:2], None, *arguments[2:6], False, *arguments[6:]]
        a, b, offs = map(value_of, arguments[:3])
        a_scale, b_scale, *_ = *map(value_of, arguments[8:]), None, None
        a, b = joined(a, a_scale), joined(b, b_scale)
        epilogue, captures, _, family = arguments[3:7]
        try:
            site, rows = site_at(a, b, offs, epilogue, list(map(value_of, captures)), sizes)
        except InputError:
            continue  # it has no product, or its call will say what is wrong
        yield SiteUse(site, rows, str(a.device), family)


def _layer_uses(arguments: Sequence[Any], sizes: Sizes) -> list[SiteUse]:
    """The sites of the GEMMs inside one `moe` or `moe_backward` op."""
    nodes, options, (*_, last) = read_arguments(arguments)
    t = Tensors(*map(value_of, nodes))
    saving, needs = (last, ()) if isinstance(last, bool) else (True, last)
    with without_fake_tensors():
        like: list[Any] = [None if fake is None else _like(fake, sizes) for fake in t]
        try:
            sites = sites_of(Tensors(*like), options, saving, needs)
        except InputError:
            return []  # its sizes are symbols that were guessed apart
    rows = sizes.text_of(t.x.shape[0] if t.expert_ids is None else t.expert_ids.numel())
    return [SiteUse(site, rows, str(t.x.device), options.kernel) for site in sites]


def site_at(
    a: Single,
    b: Single,
    offs: Tensor | None,
    epilogue: str,
    captures: Sequence[Tensor],
    sizes: Sizes,
) -> tuple[Site, str]:
    """The site that a call on tensors like these has, and the expression of its rows."""
    form, groups = checked_form(a, b, offs)
    with without_fake_tensors():
        a_like, b_like = _operand_like(a, sizes), _operand_like(b, sizes)
        like = [_like(capture, sizes) for capture in captures]
        if 0 in (*a_like.shape, *b_like.shape):
            raise InputError("a size is 0")
        site, _ = site_of(form, sizes.estimate(groups), a_like, b_like, epilogue, like)
    return site, sizes.text_of(product_sizes(parts(a)[0], parts(b)[0])["mnk".index(site.row_axis)])


def _operand_like(fake: Single, sizes: Sizes) -> Single:
    values, scale = parts(fake)
    return joined(_like(values, sizes), None if scale is None else _like(scale, sizes))


def _like(fake: Tensor, sizes: Sizes) -> Tensor:
    """A meta tensor with the fake one's estimated sizes, strides and alignment."""
    shape, strides = ([max(sizes.estimate(n), 0) for n in ns] for ns in (fake.shape, fake.stride()))
    offset = max(sizes.estimate(fake.storage_offset()), 0)
    span = offset + sum(size * stride for size, stride in zip(shape, strides, strict=True)) + 1
    return torch.empty(span, dtype=fake.dtype, device="meta").as_strided(shape, strides, offset)
