"""The layer's forward pass as grouped GEMMs. `kernels/moe/graphs.py` has the maths.

Each GEMM is a site like any other, and picks its own kernel.
"""

from typing import Any

from torch import Tensor

from gemmtune.runtime.launch import TAIL_UNREAD
from gemmtune.runtime.moe.memory import as_rows, per_group, result_in
from gemmtune.runtime.moe.plan import LayerPlan, Options
from gemmtune.runtime.moe.tensors import Tensors, down_of, gate_up_of
from gemmtune.runtime.scaled import PACKED, unchecked


def run_gemms(
    plan: LayerPlan, t: Tensors, options: Options, saving: bool, out: Tensor | None = None
) -> list[Tensor]:
    x, weights, ids, offs = t.x, t.expert_weights, t.expert_ids, t.offs
    scalars, family, moves, multiply = options.scalars, options.kernel, plan.moves, plan.multiply
    routing, bias, captures = None, per_group(t.gate_up_bias), per_group(t.down_bias)
    tokens: Any = as_rows(x)
    if moves is None or ids is None:
        if weights is not None:
            captures.append(weights.float().contiguous()[:, None])
        if plan.quantise is not None:
            tokens = unchecked(*plan.quantise(tokens))
    elif t.gate_up_scale is None or t.w_gate_up.dtype == PACKED:
        offs, routing = moves.route(ids.contiguous())
    else:
        offs, routing, *quantised = moves.route(ids.contiguous(), tokens)
        tokens = unchecked(*quantised)
    up, w_first, w_down = plan.up_saving if saving else plan.up, gate_up_of(t).mT, down_of(t).mT
    values, *saved = multiply(
        tokens, w_first, offs, up, bias, scalars, family, TAIL_UNREAD, routing=routing
    )
    del tokens
    as_it_is = t.down_scale is None or t.w_down.dtype == PACKED
    activated = values if as_it_is else unchecked(values, saved.pop(0))
    (y,) = multiply(
        activated, w_down, offs, plan.down, captures, (), family, routing is None, settled=True
    )
    if moves is None or routing is None or weights is None or offs is None:
        return [y, *saved]
    out = result_in(out, x)
    moves.combine(y, out, routing.places, weights.contiguous())
    return [out, *saved, offs, routing.places] if saving else [out]
