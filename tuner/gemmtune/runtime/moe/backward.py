"""The layer's backward pass on plain tensors. `kernels/moe/graphs.py` has the maths."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gemmtune.kernels.layout import output_layout
from gemmtune.kernels.moe.graphs import SUM_ROWS
from gemmtune.kernels.moe.permute import empty_rows, of_choices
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

    def plain(a: Tensor, b: Factor, kernel: str | None, zero_tail: bool = False) -> Tensor:
        (out,) = multiply(a, b, offs, family=kernel, zero_tail=zero_tail)
        return out

    def of_weight(weight: Tensor, grad_out: Tensor, rows_in: Tensor) -> Tensor:
        if is_transposed(weight):
            return plain(rows_in.mT, grad_out, family).mT
        return plain(grad_out.mT, rows_in, family)

    def of_bias(grad_out: Tensor, scale: Tensor | None) -> Tensor:
        factors = x.new_empty(rows, SUM_ROWS)
        factors = factors.fill_(1) if scale is None else factors.copy_(scale)
        return plain(factors.mT, grad_out, None)[:, 0].contiguous()

    grad_y, scale = as_rows(grad), None
    if moves is not None and weights is not None:
        by_token, grad_y = grad_y, empty_rows(x, rows)
        scale = x.new_empty(rows, 1, dtype=torch.float32)
        moves.gather_with_weights(by_token, grad_y, places, weights.contiguous(), scale)
    elif weights is not None:
        scale = weights.float().contiguous()[:, None]
    captures = [product] if scale is None else [product, scale]
    grad_h, scaled, *sums = multiply(
        grad_y, down_of(t), offs, plan.gradient, captures, scalars, family, TAIL_UNREAD
    )
    if "w_down" in needs:
        found["w_down"] = of_weight(t.w_down, grad_y, scaled)
    if "down_bias" in needs:
        found["down_bias"] = of_bias(grad_y, scale)
    if needs_weights and t.down_bias is not None:
        columns = t.down_bias[:, None].expand(-1, SUM_ROWS, -1).contiguous().mT
        sums[0] += plain(grad_y, columns, None)[:, :1]
    del grad_y, scaled

    if needs_x:
        found["x"] = plain(grad_h, gate_up_of(t), family, zero_tail=moves is None)
    if needs_x and moves is not None and weights is not None:
        grad_x, grad_weights = x.new_empty(x.shape), weights.new_empty(weights.shape)
        moves.combine_with_sums(found["x"], grad_x, places, sums[0], grad_weights)
        found |= {"x": grad_x, "expert_weights": grad_weights}
    elif needs_weights and moves is not None and weights is not None:
        found["expert_weights"] = of_choices(sums[0], places).to(weights.dtype)
    elif needs_weights and weights is not None:
        live = live_mask((rows,), offs, "ragged_m")
        found["expert_weights"] = sums[0].where(live, 0)[:, 0].to(weights.dtype)

    if "w_gate_up" in needs or "w_up" in needs:
        rows_in = as_rows(x)
        if moves is not None:
            by_token, rows_in = rows_in, empty_rows(x, rows)
            moves.gather(by_token, rows_in, places)
        halves = [grad_h] if t.w_up is None else grad_h.chunk(2, 1)
        for name, half in zip(("w_gate_up", "w_up"), halves, strict=False):
            if name in needs:
                found[name] = of_weight(getattr(t, name), half, rows_in)
    if "gate_up_bias" in needs:
        found["gate_up_bias"] = of_bias(grad_h, None)
    return found
