"""The layer's backward pass on plain tensors. `kernels/moe/graphs.py` has the maths."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gemmtune.kernels.contract import Routing
from gemmtune.kernels.layout import output_layout
from gemmtune.kernels.moe.graphs import SUM_ROWS
from gemmtune.kernels.moe.permute import empty_rows, sums_of_choices
from gemmtune.runtime import tally
from gemmtune.runtime.backward import is_transposed, live_mask
from gemmtune.runtime.factors import Factor
from gemmtune.runtime.launch import TAIL_UNREAD
from gemmtune.runtime.moe.memory import all_in_memory, as_rows, empty_matrix
from gemmtune.runtime.moe.plan import (
    LayerPlan,
    Options,
    plan_for,
)
from gemmtune.runtime.moe.tallied import tallied
from gemmtune.runtime.moe.tensors import Tensors, down_of, gate_up_of, needed
from gemmtune.torch_compat import in_memory


def empty_gradients(t: Tensors, needs: Sequence[bool]) -> list[Tensor]:
    """Allocate the needed gradients. A weight's is laid out like it, so `.grad` takes no copy."""

    def like(name: str, tensor: Any) -> Tensor:
        if name == "x" and t.offs is not None:
            return empty_matrix(tensor, *tensor.shape)
        if name not in ("w_gate_up", "w_up", "w_down"):
            return tensor.new_empty(tensor.shape)
        flipped = is_transposed(tensor)
        groups, m, n = (tensor.mT if flipped else tensor).shape
        grad = tensor.new_empty_strided(*output_layout("ragged_k", groups, m, n, tensor.itemsize))
        return grad.mT if flipped else grad

    return [like(name, getattr(t, name)) for name in needed(needs)]


def backward(
    t: Tensors, options: Options, grad: Tensor, saved: Sequence[Tensor], needs: Sequence[bool]
) -> list[Tensor]:
    """Run the backward pass, and return the needed gradients. The device is already current."""
    if saved[0].shape[0] == 0 or t.x.is_meta:
        return [gradient.zero_() for gradient in empty_gradients(t, needs)]
    t, grad = all_in_memory(t), in_memory(grad)
    names = needed(needs)
    run = tallied(run_backward, True, needs) if tally.is_on else run_backward
    found = run(plan_for(t, options), t, options, grad, saved, names)
    return [found[name] for name in names]


def run_backward(
    plan: LayerPlan,
    t: Tensors,
    options: Options,
    grad: Tensor,
    saved: Sequence[Tensor],
    needs: Sequence[str],
) -> dict[str, Tensor]:
    """Compute the gradients by name. Each temporary is freed once used, for the next to reuse."""
    needs_x, needs_weights = "x" in needs, "expert_weights" in needs
    scalars, family, moves, multiply = options.scalars, options.kernel, plan.moves, plan.multiply
    x, weights, product = t.x, t.expert_weights, saved[0]
    rows, offs, places = len(product), saved[1] if t.offs is None else t.offs, saved[-1]
    found = {}

    def plain(a: Tensor, b: Factor, kernel: str | None, **keywords: Any) -> Tensor:
        (out,) = multiply(a, b, offs, family=kernel, **keywords)
        return out

    def of_weight(
        weight: Tensor, grad_out: Tensor, rows_in: Tensor, routing: Routing | None, routed: Tensor
    ) -> Tensor:
        """A weight's gradient. With a `routing`, the `routed` one of its factors holds tokens."""
        flipped = is_transposed(weight)
        a, b = (rows_in, grad_out) if flipped else (grad_out, rows_in)
        routing = routing and routing._replace(operand="a" if routed is a else "b")
        gradient = plain(a.mT, b, family, routing=routing)
        return gradient.mT if flipped else gradient

    def of_bias(grad_out: Tensor, scale: Tensor | None) -> Tensor:
        factors = x.new_empty(rows, SUM_ROWS)
        factors = factors.fill_(1) if scale is None else factors.copy_(scale)
        return plain(factors.mT, grad_out, None)[:, 0].contiguous()

    def routing_for(readers: int) -> Routing | None:
        """The routing through which this many GEMMs read the same tokens."""
        shared: list[Tensor] | None = [] if readers > 1 else None
        return None if sources is None else Routing(sources, places, shared=shared)

    grad_y, scale, sources = as_rows(grad), None, None
    if moves is not None and weights is not None:
        sources, scale = places.new_empty(rows), x.new_empty(rows, 1, dtype=torch.float32)
        moves.invert(places, weights.contiguous(), sources, scale)
    elif weights is not None:
        scale = weights.float().contiguous()[:, None]
    routing = routing_for(1 + ("w_down" in needs))
    if moves is not None and t.down_bias is not None:  # up to four GEMMs read these rows
        by_token, grad_y, routing = grad_y, empty_rows(x, rows), None
        moves.gather(by_token, grad_y, places)
    captures = [product] if scale is None else [product, scale]
    epilogue = plan.gradient, captures, scalars
    grad_h, scaled, *sums = multiply(
        grad_y, down_of(t), offs, *epilogue, family, TAIL_UNREAD, routing=routing
    )
    if "w_down" in needs:
        found["w_down"] = of_weight(t.w_down, grad_y, scaled, routing, grad_y)
    if "down_bias" in needs:
        found["down_bias"] = of_bias(grad_y, scale)
    if needs_weights and t.down_bias is not None:
        columns = t.down_bias[:, None].expand(-1, SUM_ROWS, -1).contiguous().mT
        sums[0][:, :1] += plain(grad_y, columns, None)[:, :1]
    del grad_y, scaled, routing

    if needs_x:
        found["x"] = plain(grad_h, gate_up_of(t), family, zero_tail=moves is None)
    if needs_x and moves is not None and weights is not None:
        grad_x, grad_weights = x.new_empty(x.shape), weights.new_empty(weights.shape)
        moves.combine_with_sums(found["x"], grad_x, places, sums=(sums[0], grad_weights))
        found |= {"x": grad_x, "expert_weights": grad_weights}
    elif needs_weights and moves is not None and weights is not None:
        found["expert_weights"] = sums_of_choices(sums[0], places).to(weights.dtype)
    elif needs_weights and weights is not None:
        live = live_mask((rows,), offs, "ragged_m")
        found["expert_weights"] = sums[0].where(live, 0)[:, 0].to(weights.dtype)
    del sums

    if names := [name for name in ("w_gate_up", "w_up") if name in needs]:
        rows_in, routing = as_rows(x), routing_for(len(names))
        for name in names:
            half = grad_h if t.w_up is None else grad_h.chunk(2, 1)[name == "w_up"]
            found[name] = of_weight(getattr(t, name), half, rows_in, routing, rows_in)
    if "gate_up_bias" in needs:
        found["gate_up_bias"] = of_bias(grad_h, None)
    return found
