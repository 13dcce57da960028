"""Causal attention within documents: as FlexAttention, as dense tensor ops, and unsharded in fp32.

Tensors are [1, heads, tokens, head size]. Scores are soft-capped, so that a `score_mod` runs
together with the block mask.
"""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from gemmtune.torch_compat.distributed import gather_keys_and_values

SEQUENCE_DIM = 2
SOFT_CAP = 8.0
REFERENCE_SCORES = 1 << 24  # held at a time, for each head

MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def document_mask(docs: Sequence[int], device: torch.device) -> MaskMod:
    """A mask function that lets a token see itself and the earlier tokens of its document."""
    document = torch.repeat_interleave(torch.tensor(docs)).to(device)

    def mask(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (document[query] == document[key]) & (query >= key)

    return mask


def _capped(score: Tensor, *_: Tensor) -> Tensor:
    return SOFT_CAP * torch.tanh(score / SOFT_CAP)


def _score_mod(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    return _capped(score)


def flex(q: Tensor, k: Tensor, v: Tensor, mask: BlockMask) -> Tensor:
    """Attend by FlexAttention, always on the training kernel, however short the shard is."""
    out = flex_attention(q, k, v, _score_mod, mask, kernel_options={"BACKEND": "TRITON"})
    assert isinstance(out, Tensor)
    return out


def dense(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    scores = _capped(q @ k.mT * q.shape[-1] ** -0.5)
    return scores.masked_fill(~mask, -torch.inf).softmax(-1) @ v


def sharded_flex(q: Tensor, k: Tensor, v: Tensor, mask: BlockMask, group: str) -> Tensor:
    k, v = gather_keys_and_values(k, v, SEQUENCE_DIM, group)
    return flex(q, k, v, mask)


def sharded_dense(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, group: str) -> Tensor:
    k, v = gather_keys_and_values(k, v, SEQUENCE_DIM, group)
    return dense(q, k, v, mask)


def reference(docs: Sequence[int], q: Tensor, k: Tensor, v: Tensor, dout: Tensor) -> list[Tensor]:
    """Compute the output and the gradients of q, k and v in fp32, a document at a time."""
    out, dq, dk, dv = (torch.zeros_like(q, dtype=torch.float32) for _ in range(4))
    for start, end in itertools.pairwise([0, *itertools.accumulate(docs)]):
        step = max(1, REFERENCE_SCORES // (end - start))
        for first in range(start, end, step):
            last = min(first + step, end)
            queries, keys = slice(first, last), slice(start, last)
            parts = [q[:, :, queries], k[:, :, keys], v[:, :, keys]]
            parts = [part.detach().float().requires_grad_() for part in parts]
            causal = q.new_ones(last - first, last - start, dtype=torch.bool).tril(first - start)
            result = dense(parts[0], parts[1], parts[2], causal)
            grads = torch.autograd.grad(result, parts, dout[:, :, queries].float())
            out[:, :, queries] = result.detach()
            dq[:, :, queries] = grads[0]
            dk[:, :, keys] += grads[1]
            dv[:, :, keys] += grads[2]
    return [out, dq, dk, dv]
