"""The sites of a graph's ops, read from fake tensors."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from gemmtune.compile.gemm_nodes import product_sizes
from gemmtune.compile.sizes import Sizes
from gemmtune.core.errors import InputError
from gemmtune.core.problem import Site
from gemmtune.runtime import backend_ops  # noqa: F401  (it defines two of the ops)
from gemmtune.runtime.checks import checked_form
from gemmtune.runtime.factors import Factor, Pair, Single, factor_of
from gemmtune.runtime.moe.custom_ops import read_arguments  # which also defines all the ops
from gemmtune.runtime.moe.sites import sites_of
from gemmtune.runtime.moe.tensors import Tensors
from gemmtune.runtime.scaled import joined, parts
from gemmtune.runtime.sites import site_of
from gemmtune.torch_compat.compile import argument_names, value_of, without_fake_tensors

PRODUCT_OPS = tuple(
    getattr(torch.ops.gemmtune, name).default
    for name in ("mm", "grouped_mm", "paired_mm", "padded_grouped_mm")
)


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
        elif node.target in PRODUCT_OPS:
            with contextlib.suppress(InputError):  # it has no product, or its call will complain
                yield _product_use(node, sizes)


def _product_use(node: Node, sizes: Sizes) -> SiteUse:
    op: Any = node.target
    given: dict[str, Any] = dict(
        zip(argument_names(op), map_arg(node.args, value_of), strict=False)
    )
    a = joined(given["a"], given.get("a_scale"))
    b = factor_of(given["b"], given.get("b_scale"), given.get("b_second"), None, -1)
    site, rows = site_at(a, b, given.get("offs"), given["epilogue"], given["captures"], sizes)
    if op is torch.ops.gemmtune.padded_grouped_mm.default:
        site = replace(site, padded=True, fast_accum=given["fast_accum"])
    return SiteUse(site, rows, str(a.device), given.get("kernel"))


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
    b: Factor,
    offs: Tensor | None,
    epilogue: str,
    captures: Sequence[Tensor],
    sizes: Sizes,
) -> tuple[Site, str]:
    """The site that a call on tensors like these has, and the expression of its rows."""
    form, groups = checked_form(a, b, offs)
    with without_fake_tensors():
        a_like = _operand_like(a, sizes)
        b_like: Factor
        if isinstance(b, Pair):
            b_like = Pair(_operand_like(b.first, sizes), _operand_like(b.second, sizes), b.axis)
        else:
            b_like = _operand_like(b, sizes)
        like = [_like(capture, sizes) for capture in captures]
        if 0 in (*a_like.shape, *b_like.shape):
            raise InputError("a size is 0")
        site, _ = site_of(form, sizes.estimate(groups), a_like, b_like, epilogue, like)
    return site, sizes.text_of(product_sizes(a, b)["mnk".index(site.row_axis)])


def _operand_like(fake: Single, sizes: Sizes) -> Single:
    values, scale = parts(fake)
    return joined(_like(values, sizes), None if scale is None else _like(scale, sizes))


def _like(fake: Tensor, sizes: Sizes) -> Tensor:
    """A meta tensor with the fake one's estimated sizes, strides and alignment."""
    shape, strides = ([max(sizes.estimate(n), 0) for n in ns] for ns in (fake.shape, fake.stride()))
    offset = max(sizes.estimate(fake.storage_offset()), 0)
    span = offset + sum(size * stride for size, stride in zip(shape, strides, strict=True)) + 1
    return torch.empty(span, dtype=fake.dtype, device="meta").as_strided(shape, strides, offset)
