"""The sites that `moe` and `grouped_moe` run for a model's routed experts.

`runtime/moe/layer.py` finds a call's sites by running it on meta tensors. Planning must not import
torch, so they are listed here too, and a test holds the two together.
"""

import dataclasses
from typing import Any

from gemmtune.core.dtypes import ITEM_BYTES, InputDtype
from gemmtune.core.epilogue import Epilogue
from gemmtune.core.problem import Site
from gemmtune.kernels.moe.activations import named_activation
from gemmtune.kernels.moe.graphs import SUM_ROWS, down_graph, gradient_graph, up_graph
from gemmtune.workloads.models import Model


def layer_sites(
    model: Model, dtype: InputDtype, *, backward: bool, grouped: bool = False
) -> dict[str, Site]:
    """The fused layer's sites by name, in the order in which they run.

    `model` has one rank's experts and width. With `grouped`, they are those of `grouped_moe` with
    no routing weights. The epilogues are the ones that the layer itself runs.
    """
    hidden, inner, style = model.expert_hidden or model.hidden, model.intermediate, model.style
    if style is None:
        return {}
    activation = named_activation(style.activation, style.interleaved, dtype)
    name, width = ("gate_up", 2 * inner) if activation.gate else ("up", inner)
    stored, flipped = ("n", "k") if style.transposed else ("k", "n")

    # The layer pads the rows that it allocates, so only a weight or a bias can be unaligned.
    def by_rows(n: int, k: int, b_major: Any, epilogue: Epilogue | None = None) -> Site:
        has_bias = epilogue is not None and any(c.per_group for c in epilogue.captures)
        strides = [k if b_major == "k" else n] + [n] * has_bias
        aligned = all(stride * ITEM_BYTES[dtype] % 16 == 0 for stride in strides)
        return Site("ragged_m", dtype, None, n, k, model.experts, "k", b_major, aligned, epilogue)

    def by_group(m: int, n: int) -> Site:
        return Site("ragged_k", dtype, m, n, None, model.experts, "m", "n", aligned=True)

    def of_weight(n: int, k: int) -> Site:
        return by_group(k, n) if style.transposed else by_group(n, k)

    def first(saving: bool) -> Site:
        site = by_rows(width, hidden, stored, up_graph(activation, dtype, style.biased, saving))
        return dataclasses.replace(site, top_k=0 if grouped else model.top_k)

    sites = {
        f"{name} forward": first(saving=False),
        "down forward": by_rows(hidden, inner, stored, down_graph(dtype, style.biased, False)),
    }
    if backward:
        kinked = named_activation(style.activation, style.interleaved, dtype, to_differentiate=True)
        gradient = gradient_graph(kinked, dtype, weighted=not grouped)
        sites |= {
            f"{name} training": first(saving=True),
            "down dgrad": by_rows(inner, hidden, flipped, gradient),
            "down wgrad": of_weight(hidden, inner),
            f"{name} dgrad": by_rows(hidden, width, flipped),
            f"{name} wgrad": of_weight(width, hidden),
        }
    if backward and style.biased:
        sites["down bias gradient"] = by_group(SUM_ROWS, hidden)
        sites[f"{name} bias gradient"] = by_group(SUM_ROWS, width)
        if not grouped:
            sites["routing weights' gradient"] = by_rows(SUM_ROWS, hidden, "k")
    return sites
