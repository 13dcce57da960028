"""What remains of an epilogue once torch has stored the product.

An output that is only the product is not copied, and the halves of a dense pair are two products.
So the library moves the bytes that Inductor would: its GEMMs, and then one pass.
"""

import functools
from dataclasses import replace
from typing import NamedTuple

from gemmtune.core.dtypes import E4M3, ITEM_BYTES
from gemmtune.core.epilogue import MAX_CAPTURES, Capture, Epilogue, Node, Output
from gemmtune.core.problem import Site
from gemmtune.core.target import Device
from gemmtune.kernels.epilogue.builder import Builder
from gemmtune.kernels.library import fp8


class Remainder(NamedTuple):
    """A site as one product or two, and the `site` whose epilogue follows the last, if any.

    `in_halves`, each half of `b` is a `product`, and that epilogue captures the first as its last
    tensor. `places` says where each output is, among the products and then that epilogue's outputs.
    """

    product: Site
    site: Site | None
    places: tuple[int, ...]
    in_halves: bool = False


def only_adds_bias(site: Site) -> bool:
    """Whether the site is a linear layer with a bias, which cuBLAS adds in its own epilogue."""
    nodes = Node("acc"), Node("capture", index=0), Node("add", (0, 1))
    is_plain = site.form == "dense" and not site.scaled and site.dtype != E4M3
    return is_plain and site.epilogue == Epilogue(
        nodes, (Output(2, site.dtype),), (Capture(site.dtype, "row"),)
    )


@functools.lru_cache(maxsize=1024)
def remainder_of(site: Site, device: Device) -> Remainder:
    graph = site.graph
    if site.epilogue is None or only_adds_bias(site) or fp8.applies_epilogue(site, device):
        return Remainder(site, None, (0,))
    in_halves = site.form == "dense" and site.b_pair == "n" and _can_part(site)
    if site.ragged or (graph.gate and not in_halves):
        return Remainder(site, site, tuple(range(1, len(graph.outputs) + 1)))
    count, places, left = 1 + in_halves, list[int](), list[Output]()
    for output in graph.outputs:
        place = _product_in(output, site)
        if place is None or place in places:
            place = count + len(left)
            left.append(output)
        places.append(place)
    product = site
    if in_halves:
        n = graph.width(site.n or 0)
        aligned = site.aligned and n * ITEM_BYTES[site.dtype] % 16 == 0
        product = replace(site, n=n, b_pair=None, epilogue=None, aligned=aligned)
    rest = replace(product, epilogue=_graph_of(left, site)) if left else None
    return Remainder(product, rest, tuple(places), in_halves)


def _can_part(site: Site) -> bool:
    """Whether only the product has halves, so that the epilogue can read them as two tensors."""
    graph = site.graph
    has_halves = any(c.halves for c in graph.captures) or any(o.halves for o in graph.outputs)
    return not (has_halves or site.scaled) and len(graph.captures) < MAX_CAPTURES


def _product_in(output: Output, site: Site) -> int | None:
    """Which half of the product the output merely stores, or 0 for all of it, or else `None`."""
    nodes, dtype = site.graph.nodes, site.product_dtype
    node = nodes[output.node]
    if node.op == "cast" and node.dtype == dtype:
        node = nodes[node.args[0]]
    return node.half or 0 if node.op == "acc" and output == Output(output.node, dtype) else None


def _graph_of(outputs: list[Output], site: Site) -> Epilogue:
    """The graph of these outputs, in which any first half of the product is a captured tensor."""
    graph, builder = site.graph, Builder()
    halves = Node("capture", index=len(graph.captures)), Node("acc")
    for node in graph.nodes:
        builder.nodes.append(halves[node.half or 0] if node.op == "acc" and graph.gate else node)
    first = [Capture(site.product_dtype, "full")] if graph.gate else []
    return builder.graph(outputs, [*graph.captures, *first], graph.scalars)
