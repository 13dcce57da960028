"""The layer's backward pass on plain tensors. `kernels/moe/graphs.py` has the maths."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gemmtune.core.problem import SUM_ROWS
from gemmtune.kernels.contract import Routing
from gemmtune.kernels.layout import output_layout
from gemmtune.kernels.moe.permute import empty_rows, sums_of_choices
from gemmtune.runtime import tally
from gemmtune.runtime.backward import is_transposed, live_mask
from gemmtune.runtime.factors import Factor
from gemmtune.runtime.launch import TAIL_UNREAD
from gemmtune.runtime.moe.memory import all_in_memory, as_rows, empty_matrix
from gemmtune.runtime.moe.plan import LayerPlan, Options, plan_for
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
    call = _Backward(plan, t, options, saved, needs)
    grad_h = call.through_down(as_rows(grad), saved[0])
    call.to_tokens(grad_h)
    call.to_gate_up(grad_h)
    return call.found


class _Backward:
    """One backward pass, whose steps add to `found`."""

    def __init__(
        self,
        plan: LayerPlan,
        t: Tensors,
        options: Options,
        saved: Sequence[Tensor],
        needs: Sequence[str],
    ) -> None:
        self.plan, self.t, self.options, self.needs = plan, t, options, needs
        self.rows, self.offs = len(saved[0]), saved[1] if t.offs is None else t.offs
        self.found: dict[str, Tensor] = {}
        self.routing: Routing | None = None
        self.scale: Tensor | None = None  # each row's routing weight
        self.sums: Tensor | None = None  # the parts of its gradient
        if plan.moves is not None and t.expert_weights is not None:
            places = saved[-1]
            self.routing = Routing(places.new_empty(self.rows), places)
            self.scale = t.x.new_empty(self.rows, 1, dtype=torch.float32)
            weights = t.expert_weights.contiguous()
            plan.moves.invert(places, weights, self.routing.sources, self.scale)
        elif t.expert_weights is not None:
            self.scale = t.expert_weights.float().contiguous()[:, None]

    def through_down(self, grad: Tensor, product: Tensor) -> Tensor:
        """Find the second GEMM's gradients, and return that of the first GEMM's product."""
        t, plan, options, needs = self.t, self.plan, self.options, self.needs
        routing = self._routing_for(1 + ("w_down" in needs))
        if plan.moves and routing and t.down_bias is not None:  # up to four GEMMs read these rows
            by_token, grad = grad, empty_rows(t.x, self.rows)
            plan.moves.gather(by_token, grad, routing.places)
            routing = None
        captures = [product] if self.scale is None else [product, self.scale]
        epilogue = plan.gradient, captures, options.scalars
        grad_h, scaled, *sums = plan.multiply(
            grad, down_of(t), self.offs, *epilogue, options.kernel, TAIL_UNREAD, routing=routing
        )
        if routing and routing.shared:  # it took a pass, and nothing is faster than reading rows
            grad, routing = routing.shared[0], None
        if "w_down" in needs:
            routing = routing and self.routing  # a pass would now be its own
            self.found["w_down"] = self._of_weight(t.w_down, grad, scaled, routing, routed=grad)
        if "down_bias" in needs:
            self.found["down_bias"] = self._of_bias(grad, self.scale)
        if "expert_weights" in needs and t.down_bias is not None:
            columns = t.down_bias[:, None].expand(-1, SUM_ROWS, -1).contiguous().mT
            sums[0][:, :1] += self._product(grad, columns)[:, :1]
        self.sums = sums[0] if sums else None
        return grad_h

    def to_tokens(self, grad_h: Tensor) -> None:
        """Find the gradients of `x` and of the routing weights."""
        t, routing, found, sums, self.sums = self.t, self.routing, self.found, self.sums, None
        weights = t.expert_weights
        if "x" in self.needs:
            options = {"family": self.options.kernel, "zero_tail": routing is None}
            found["x"] = self._product(grad_h, gate_up_of(t), **options)
        if weights is None or sums is None:
            return
        if self.plan.moves and routing and "x" in self.needs:
            rows, found["x"] = found["x"], t.x.new_empty(t.x.shape)
            found["expert_weights"] = by_choice = weights.new_empty(weights.shape)
            self.plan.moves.combine_with_sums(
                rows, found["x"], routing.places, sums=(sums, by_choice)
            )
        elif routing and "expert_weights" in self.needs:
            found["expert_weights"] = sums_of_choices(sums, routing.places).to(weights.dtype)
        elif "expert_weights" in self.needs:
            live = live_mask((self.rows,), self.offs, "ragged_m")
            found["expert_weights"] = sums.where(live, 0)[:, 0].to(weights.dtype)

    def to_gate_up(self, grad_h: Tensor) -> None:
        """Find the gradients of the first GEMM's weights and bias."""
        t = self.t
        if names := [name for name in ("w_gate_up", "w_up") if name in self.needs]:
            x, routing = as_rows(t.x), self._routing_for(len(names))
            for name in names:
                half = grad_h if t.w_up is None else grad_h.chunk(2, 1)[name == "w_up"]
                self.found[name] = self._of_weight(getattr(t, name), half, x, routing, routed=x)
        if "gate_up_bias" in self.needs:
            self.found["gate_up_bias"] = self._of_bias(grad_h, None)

    def _routing_for(self, readers: int) -> Routing | None:
        """The routing through which this many GEMMs read the same tokens."""
        return self.routing._replace(shared=[]) if self.routing and readers > 1 else self.routing

    def _product(self, a: Tensor, b: Factor, **options: Any) -> Tensor:
        (out,) = self.plan.multiply(a, b, self.offs, **options)
        return out

    def _of_weight(
        self,
        weight: Tensor,
        grad_out: Tensor,
        rows_in: Tensor,
        routing: Routing | None,
        routed: Tensor,
    ) -> Tensor:
        """A weight's gradient. With a `routing`, the `routed` one of its factors holds tokens."""
        flipped = is_transposed(weight)
        a, b = (rows_in, grad_out) if flipped else (grad_out, rows_in)
        if routing and routed is b:
            routing = routing._replace(operand="b")
        gradient = self._product(a.mT, b, family=self.options.kernel, routing=routing)
        return gradient.mT if flipped else gradient

    def _of_bias(self, grad_out: Tensor, scale: Tensor | None) -> Tensor:
        factors = self.t.x.new_empty(self.rows, SUM_ROWS)
        factors = factors.fill_(1) if scale is None else factors.copy_(scale)
        return self._product(factors.mT, grad_out)[:, 0].contiguous()
