"""MXFP4 experts in a server, for which the choice of kernel is made as they are loaded.

An engine repacks these weights for its own kernel, and ours reads them as they were. There is no
room for both. So ours is judged before that, against a loop in torch, and a layer that it does not
take is repacked as on a stock server. After that only the loop could stand in for ours.
"""

import functools

import torch
from torch import Tensor
from torch.nn.functional import linear

from gemmtune.integrations.serving.guard import try_experts, verdict
from gemmtune.integrations.serving.layer import Experts, as_mxfp4


def why_repacked(engine: str, experts: Experts, top_k: int, most_tokens: int) -> str:
    """Why the engine should repack a layer that it has just loaded, or "" if ours will run it."""
    if experts.down_bias is None or experts.down_bias.dtype != torch.bfloat16:
        return "the MXFP4 experts are not gpt-oss's"
    if not experts.w_down[0].any():
        return "the weights were zeros at start-up, so gemmtune's result could not be checked"

    def like(width: int, dtype: torch.dtype) -> Tensor:
        return experts.w_down.new_empty(1, width, dtype=dtype).expand(most_tokens, -1)

    x = like(experts.w_down.shape[1], torch.bfloat16)
    ids, weights = like(top_k, torch.int32), like(top_k, torch.float32)
    return verdict(engine, experts, x, ids, weights, functools.partial(looped, experts))


def run_kept(
    engine: str, experts: Experts, x: Tensor, ids: Tensor, weights: Tensor, out: Tensor
) -> Tensor:
    """Run a layer whose weights the engine has not repacked, into `out`."""
    loop = functools.partial(looped, experts)
    if try_experts(engine, experts, x, ids, weights, loop, out) is None:
        out.copy_(loop(x, ids, weights))
    return out


@torch.no_grad()
def looped(experts: Experts, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """gpt-oss's layer in torch. Each expert takes every token, so that a graph can capture it."""
    _, _, _, alpha, beta, limit, _ = experts.activation
    assert limit is not None
    if experts.expert_map is not None:
        ids = experts.expert_map[ids.clamp(min=0)].where(ids >= 0, -1)

    def project(rows: Tensor, index: int, *stacks: Tensor | None) -> Tensor:
        values, scale, bias = (stack[index] for stack in stacks if stack is not None)
        return linear(rows, as_mxfp4(values, scale).dequantise().to(x.dtype), bias).float()

    out = torch.zeros_like(x, dtype=torch.float32)
    for index in range(len(experts.w_down)):
        both = project(x, index, experts.w_gate_up, experts.gate_up_scale, experts.gate_up_bias)
        gate, up = both[:, ::2].clamp(max=limit), both[:, 1::2].clamp(-limit, limit)
        inner = (gate * torch.sigmoid(alpha * gate) * (up + beta)).to(x.dtype)
        rows = project(inner, index, experts.w_down, experts.down_scale, experts.down_bias)
        is_chosen = ids == index
        share = weights.where(is_chosen, 0).sum(1, keepdim=True)
        out += (rows * share).where(is_chosen.any(1, keepdim=True), 0)
    return (out * experts.routed_scale).to(x.dtype)
