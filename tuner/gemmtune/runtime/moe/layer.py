"""The layer's forward pass on plain tensors. `kernels/moe/graphs.py` has the maths.

Each GEMM is a site like any other, and picks its own kernel.
"""

from typing import Any

import torch
from torch import Tensor

from gemmtune.core.problem import MAX_SIZE
from gemmtune.kernels.cuda import on_gpu
from gemmtune.runtime import tally
from gemmtune.runtime.launch import TAIL_UNREAD
from gemmtune.runtime.moe.memory import all_in_memory, as_rows, empty_matrix, has_rows
from gemmtune.runtime.moe.plan import (
    LayerPlan,
    Options,
    checked_call,
    plan_for,
)
from gemmtune.runtime.moe.tallied import tallied
from gemmtune.runtime.moe.tensors import Tensors, down_of, gate_up_of
from gemmtune.runtime.scaled import unchecked
from gemmtune.torch_compat import any_is_lazy, current_device


def empty_results(t: Tensors, rows: int, saving: bool) -> list[Tensor]:
    """Allocate the output and, if `saving`, the first product and any offsets and places."""
    x, (experts, width, _) = t.x, gate_up_of(t).shape
    outs = [x.new_empty(x.shape) if t.offs is None else empty_matrix(x, *x.shape)]
    if saving:
        outs.append(empty_matrix(x, rows, width))
    if saving and t.expert_ids is not None:
        outs += [x.new_empty(shape, dtype=torch.int32) for shape in (experts, t.expert_ids.shape)]
    return outs


def forward(t: Tensors, options: Options, saving: bool, out: Tensor | None = None) -> list[Tensor]:
    """Run the forward pass, and return the tensors that `empty_results` lists.

    The first is `out`, if a kernel can write there.
    """
    t = all_in_memory(t)
    plan = plan_for(t, options)
    if plan.gpu is not None and plan.gpu != current_device():
        with on_gpu(plan.gpu):
            return forward(t, options, saving, out)
    rows = t.x.shape[0] if t.expert_ids is None else t.expert_ids.numel()
    if not 0 < rows <= MAX_SIZE or t.x.is_meta:
        return [each.zero_() for each in empty_results(t, checked_call(t, options), saving)]
    run = tallied(run_forward, saving) if tally.is_on else run_forward
    return run(plan, t, options, saving, out)


def run_forward(
    plan: LayerPlan, t: Tensors, options: Options, saving: bool, out: Tensor | None = None
) -> list[Tensor]:
    x, weights, ids, offs = t.x, t.expert_weights, t.expert_ids, t.offs
    scalars, family, moves, multiply = options.scalars, options.kernel, plan.moves, plan.multiply
    routing, bias, captures = None, _per_group(t.gate_up_bias), _per_group(t.down_bias)
    tokens: Any = as_rows(x)
    if moves is None or ids is None:
        if weights is not None:
            captures.append(weights.float().contiguous()[:, None])
        if plan.quantise is not None:
            tokens = unchecked(*plan.quantise(tokens))
    elif t.gate_up_scale is None:
        offs, routing = moves.route(ids.contiguous())
    else:
        offs, routing, *quantised = moves.route(ids.contiguous(), tokens)
        tokens = unchecked(*quantised)
    up, w_first, w_down = plan.up_saving if saving else plan.up, gate_up_of(t).mT, down_of(t).mT
    values, *saved = multiply(
        tokens, w_first, offs, up, bias, scalars, family, TAIL_UNREAD, routing=routing
    )
    del tokens
    activated = values if t.down_scale is None else unchecked(values, saved.pop(0))
    (y,) = multiply(
        activated, w_down, offs, plan.down, captures, (), family, routing is None, settled=True
    )
    if moves is None or routing is None or weights is None or offs is None:
        return [y, *saved]
    if out is None or not has_rows(out) or any_is_lazy((out,)):
        out = x.new_empty(x.shape)
    moves.combine(y, out, routing.places, weights.contiguous())
    return [out, *saved, offs, routing.places] if saving else [out]


def _per_group(bias: Tensor | None) -> list[Tensor]:
    return [] if bias is None else [bias.contiguous()[:, None]]
