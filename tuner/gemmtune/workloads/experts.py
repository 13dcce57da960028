"""The sites that `moe` and `grouped_moe` run for a model's routed experts.

`runtime/moe/sites.py` finds a call's sites by running it on meta tensors. Planning must not import
torch, so they are listed here too, and a test holds the two together.
"""

from dataclasses import replace
from typing import Any

from gemmtune.core.dtypes import E4M3, ITEM_BYTES, InputDtype
from gemmtune.core.epilogue import Epilogue
from gemmtune.core.errors import InputError
from gemmtune.core.problem import SUM_ROWS, Site
from gemmtune.core.scaling import Scaling
from gemmtune.kernels.moe.activations import NAMES, named_activation
from gemmtune.kernels.moe.graphs import (
    activation_block,
    down_graph,
    gradient_graph,
    up_graph,
)
from gemmtune.workloads.fields import shown
from gemmtune.workloads.models import ExpertStyle, Model
from gemmtune.workloads.sites import fitted, flipped


def layer_sites(
    model: Model,
    dtype: InputDtype,
    *,
    backward: bool,
    grouped: bool = False,
    scaling: Scaling | None = None,
) -> dict[str, Site]:
    """The fused layer's sites by name, in the order in which they run.

    `model` has one rank's experts and width. With `grouped`, they are those of `grouped_moe` with
    no routing weights. With a `scaling`, both weights are quantised so, and have no gradient. The
    epilogues are the ones that the layer itself runs.
    """
    hidden, inner, style = model.expert_hidden or model.hidden, model.intermediate, model.style
    if style is None:
        return {}
    activation = _activation(style, dtype)
    name, width = ("gate_up", 2 * inner) if activation.gate else ("up", inner)
    in_fp8 = scaling is not None and not scaling.packed
    # MXFP4 is stored [N, K] even where the model's 16-bit weights are not.
    stored, other = ("n", "k") if style.transposed and (in_fp8 or not scaling) else ("k", "n")
    # A checkpoint scales gate and up apart. Where a block would span them, they are a pair.
    paired = scaling is not None and activation.gate == "concatenated" and inner % scaling.outer > 0
    up_scaling = scaling and fitted(scaling, inner if paired else width, hidden)
    down_scaling = scaling and fitted(scaling, hidden, inner)

    # The layer pads the rows that it allocates, so only a weight or a bias can be unaligned.
    def by_rows(
        n: int, k: int, b_major: Any, epilogue: Epilogue | None, b_scaling: Scaling | None
    ) -> Site:
        strides = [(k if b_major == "k" else n) * ITEM_BYTES[E4M3 if b_scaling else dtype]]
        if epilogue is not None and any(c.per_group for c in epilogue.captures):
            strides.append(n * ITEM_BYTES[dtype])
        layout: tuple[Any, Any, bool] = "k", b_major, all(stride % 16 == 0 for stride in strides)
        return Site(
            "ragged_m", dtype, None, n, k, model.experts, *layout, epilogue, b_scaling=b_scaling
        )

    def forward(n: int, k: int, epilogue: Epilogue | None, b_scaling: Scaling | None) -> Site:
        site = by_rows(n, k, stored, epilogue, b_scaling)
        if b_scaling is None or b_scaling.packed:
            return site
        rows = fitted(Scaling(1, activation_block(b_scaling.depth)), None, k)
        return replace(site, dtype="float8_e4m3fn", a_scaling=rows)

    def by_group(m: int, n: int) -> Site:
        return Site("ragged_k", dtype, m, n, None, model.experts, "m", "n", aligned=True)

    def of_weight(label: str, n: int, k: int, **routing: Any) -> dict[str, Site]:
        site = by_group(k, n) if style.transposed else by_group(n, k)
        return {} if scaling else {label: replace(site, **routing)}

    def first(saving: bool) -> Site:
        block = activation_block(down_scaling.depth) if down_scaling and in_fp8 else 0
        graph = up_graph(activation, dtype, style.biased, saving, block)
        site = forward(width, hidden, graph, up_scaling)
        return replace(site, top_k=0 if grouped else model.top_k, b_pair="n" if paired else None)

    down = down_graph(dtype, style.biased, False, quantised=in_fp8)
    sites = {
        f"{name} forward": first(saving=False),
        "down forward": forward(hidden, inner, down, down_scaling),
    }
    if backward:
        gradient = gradient_graph(_activation(style, dtype, True), dtype, not grouped, not grouped)
        to_inner = by_rows(inner, hidden, other, gradient, flipped(down_scaling))
        # How the result's gradient and `x` are read. With biases, the first is always copied.
        of_grad: dict[str, Any] = {}
        of_grad_k, of_x_k = of_grad, of_grad
        if not grouped:
            of_x_k = {"top_k": model.top_k, "routed": "a" if style.transposed else "b"}
        if not grouped and not style.biased:
            of_grad = {"top_k": model.top_k, "shares_pass": scaling is None}
            of_grad_k = {"top_k": model.top_k, "routed": "b" if style.transposed else "a"}
        to_tokens = by_rows(hidden, width, other, None, flipped(up_scaling))
        sites |= {
            f"{name} training": first(saving=True),
            "down dgrad": replace(to_inner, **of_grad),
            **of_weight("down wgrad", hidden, inner, **of_grad_k),
            **(of_weight("down wgrad after a pass", hidden, inner) if of_grad_k else {}),
            f"{name} dgrad": replace(to_tokens, b_pair="k" if paired else None),
            **of_weight(f"{name} wgrad", width, hidden, **of_x_k),
        }
    if backward and style.biased:
        sites["down bias gradient"] = by_group(SUM_ROWS, hidden)
        sites[f"{name} bias gradient"] = by_group(SUM_ROWS, width)
        if not grouped:
            sites["routing weights' gradient"] = by_rows(SUM_ROWS, hidden, "k", None, None)
    return sites


def _activation(style: ExpertStyle, dtype: InputDtype, to_differentiate: bool = False) -> Epilogue:
    if isinstance(style.activation, Epilogue):
        return style.activation
    if style.activation not in NAMES:
        raise InputError(f"the activation is {shown(style.activation)}: use {', '.join(NAMES)}")
    return named_activation(style.activation, style.interleaved, dtype, to_differentiate)
