"""Comparing our layer with the engine's own kernel, on the layer's weights and made-up tokens.

The engine's first tokens would not do, since they may be zeros, or be routed to other ranks. The
engine's kernel runs once. Ours runs on the first few of the same tokens, for each count that has
kernels of its own, which also loads them all.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from gemmtune.integrations.serving.layer import Experts, as_mxfp4, run_experts

# The engine's own kernel for the same layer, from `x`, `ids` and `weights`. It may overwrite them.
Stock = Callable[[Tensor, Tensor, Tensor], Tensor]

TOKENS = 512  # the engines' largest usual capture size

# For the mean of the tokens' relative errors. Any one token may have `ONE_TOKEN` times as much.
# The tokens are exact in FP8, so the two sides differ by one rounding each, of the activations.
# That is about 0.03 where their blocks differ. One lost expert of eight would give 0.35.
TOLERANCE_16_BIT, TOLERANCE_FP8 = 0.015, 0.06
ONE_TOKEN = 2.5

_MAGNITUDES = (2.0, 0.5, 8.0)  # of the first product: activations differ near 0, and at a limit


def why_not_equal(experts: Experts, x: Tensor, ids: Tensor, weights: Tensor, stock: Stock) -> str:
    """How the two differ on a layer that is called like this, or "" if they agree to rounding."""
    inputs = made_up(experts, x, ids, weights)
    expected = stock(*(each.clone() for each in inputs)).float()
    sizes = expected.norm(dim=1)
    is_finite = sizes.isfinite()
    if (is_finite & (sizes > 0)).sum() < TOKENS // 2:
        return "it gave zeros or NaN at start-up, so gemmtune's had nothing to be compared with"
    # A token whose experts are dead, or whose result underflows, has only noise to compare.
    least = 1e-3 * sizes[is_finite].median() + torch.finfo(x.dtype).tiny * math.sqrt(x.shape[1])
    in_fp8 = experts.down_scale is not None and not experts.is_mxfp4
    tolerance = TOLERANCE_FP8 if in_fp8 else TOLERANCE_16_BIT
    for count in _counts(len(x)):
        kept = min(count, TOKENS)
        with torch.inference_mode():  # or a cold cache would compile the backward pass too
            ours = run_experts(experts, *(each[:kept].repeat(count // kept, 1) for each in inputs))
        errors = (ours[-kept:] - expected[:kept]).norm(dim=1) / sizes[:kept].clamp(min=least)
        errors = errors.where(is_finite[:kept], 0)
        # A few tokens say little about the mean, so those that are left out count as right.
        worst, mean = errors.max().item(), errors.sum().item() / TOKENS
        if not (worst <= ONE_TOKEN * tolerance and mean <= tolerance):
            return (
                f"gemmtune's result differed from it by up to {worst:.1%} at start-up, on {count} "
                "tokens; please report that"
            )
    return ""


def _counts(first_batch: int) -> list[int]:
    """A token count in each bucket up to `TOKENS`, and one for a prefill's kernels.

    That one is half of the engine's first batch, by which it measures the memory that it needs.
    """
    small = {min(size << shift, TOKENS) for size in (1, 3) for shift in range(TOKENS.bit_length())}
    return sorted({*small, max(first_batch // (2 * TOKENS), 1) * TOKENS}, reverse=True)


def made_up(
    experts: Experts, x: Tensor, ids: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """`TOKENS` tokens, with ids and weights, in these tensors' widths and types.

    The tokens and the weights are powers of two, which no scale of the engine's or ours rounds.
    Every id is valid, since the engine's kernel may read out of bounds with another.
    """
    generator = torch.Generator().manual_seed(0)  # the engine's own must not advance
    on_host: dict = {"generator": generator, "device": "cpu"}
    (_, hidden), (_, top_k) = x.shape, ids.shape

    def powers(*shape: int) -> Tensor:
        return torch.randint(-2, 1, shape, dtype=torch.float32, **on_host).exp2()

    signs = torch.randint(0, 2, (TOKENS, hidden), dtype=torch.int8, **on_host) * 2 - 1
    by_block = powers(TOKENS, -(-hidden // 32)).repeat_interleave(32, 1)[:, :hidden]
    by_token = by_block.new_tensor(_MAGNITUDES).repeat(TOKENS)[:TOKENS, None]
    tokens = signs * by_block * by_token * _gain(experts, x.dtype)

    places = torch.arange(len(experts.w_down)) if experts.expert_map is None else experts.expert_map
    (local,) = (places.cpu() >= 0).nonzero(as_tuple=True)
    scores = torch.rand(TOKENS, len(places), dtype=torch.float32, **on_host)
    scores.scatter_(1, local.repeat(TOKENS)[:TOKENS, None], 2)  # so each token has a result here
    chosen = scores.topk(min(top_k, len(places))).indices.repeat(1, top_k)[:, :top_k]
    chosen = chosen.gather(1, torch.rand(TOKENS, top_k, **on_host).argsort())
    return tokens.to(x), chosen.to(ids), powers(TOKENS, top_k).to(weights)


def _gain(experts: Experts, dtype: torch.dtype) -> float:
    """The power of two for tokens that makes the first product about 1, whatever the weights."""
    sample, scale = experts.w_gate_up[:16, :4], experts.gate_up_scale
    if experts.is_mxfp4 and scale is not None:
        sample, scale = as_mxfp4(sample, scale[:16, :4]).dequantise(), None
    sample = sample.float()
    size = sample.square().mean().sqrt().item() * math.sqrt(sample.shape[-1])
    if scale is not None:
        size *= scale[:16].float().abs().mean().item()
    if not 0 < size < math.inf:
        return 1.0
    widest = math.log2(torch.finfo(dtype).max) // 2
    return 2.0 ** min(max(round(1 - math.log2(size)), -widest), widest)
