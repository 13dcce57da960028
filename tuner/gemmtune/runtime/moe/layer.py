"""The layer's forward pass on plain tensors: as grouped GEMMs or, for a few tokens, as GEMVs."""

import torch
from torch import Tensor

from gemmtune.core.problem import MAX_SIZE
from gemmtune.kernels.cuda import on_gpu
from gemmtune.runtime import tally
from gemmtune.runtime.moe import few_tokens
from gemmtune.runtime.moe.gemms import run_gemms
from gemmtune.runtime.moe.memory import all_in_memory, empty_matrix
from gemmtune.runtime.moe.plan import (
    LayerPlan,
    Options,
    checked_call,
    plan_for,
)
from gemmtune.runtime.moe.tallied import tallied
from gemmtune.runtime.moe.tensors import Tensors, gate_up_of
from gemmtune.torch_compat import current_device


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
    if not saving and (result := few_tokens.run(plan, t, options, out)) is not None:
        return [result]
    return run_gemms(plan, t, options, saving, out)
