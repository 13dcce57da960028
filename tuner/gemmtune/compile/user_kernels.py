"""The sites of users' kernels in Dynamo's graph, at the sizes that its constraints give."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from gemmtune.compile.sites import SiteUse
from gemmtune.compile.sizes import Sizes
from gemmtune.core.errors import InputError
from gemmtune.kernels.user.sites import site_of
from gemmtune.torch_compat.compile import all_nodes, expression_of, value_of, without_fake_tensors


def launches_in(module: GraphModule, sizes: Sizes) -> Iterator[SiteUse]:
    """The site of each launch of a user's kernel whose sizes can be solved."""
    for node in all_nodes(module):
        if node.op == "call_function" and str(node.target) == "gemmtune.launch.default":
            try:
                yield from _use(node, sizes)
            except InputError:
                continue  # its first call says why it is not tuned


def _use(node: Node, sizes: Sizes) -> Iterator[SiteUse]:
    """One launch's site, if its kernel has several configs and all its sizes can be solved."""
    from gemmtune.runtime.user.traced import recipes

    parts: Any = torch.fx.node.map_arg(node.args, value_of)
    name, read, written, numbers = parts
    recipe = recipes[name]
    fakes = [*read, *written]
    texts = [str(expression_of(size)) for fake in fakes for size in fake.shape]
    # Together, so that a symbol has one value in every tensor.
    solved = sizes.solve(texts)
    if len(recipe.kernel.configs) < 2 or not solved.keys() >= set(texts):
        return

    def like(fake: Tensor) -> Tensor:
        shape, strides = ([*map(sizes.estimate, each)] for each in (fake.shape, fake.stride()))
        return torch.empty_strided(shape, strides, dtype=fake.dtype, device="meta")

    with without_fake_tensors():
        tensors = [*map(like, read)], [*map(like, written)]
        grid, args, kwargs = recipe.build(*tensors, [*map(sizes.estimate, numbers)])
        arguments = dict(zip(recipe.kernel.arg_names, args, strict=False), **kwargs)
        site, rows = site_of(recipe.kernel.definition, arguments, grid)
    matches = [text for text in texts if solved[text].rows == rows]
    yield SiteUse(
        site, max(matches, key=sizes.is_unbacked, default=str(rows)), str(fakes[0].device)
    )
