"""The weights that a transformer of given sizes is assumed to have."""

from collections.abc import Iterator
from dataclasses import replace

from gemmtune.core.scaling import MXFP4
from gemmtune.workloads.models import IN_MXFP4, Attention, LatentAttention, Model
from gemmtune.workloads.weights import Experts, Linear, Projections, Weights


def weights_of(model: Model) -> Weights:
    """One layer's weights, stored [N, K], with gate and up in one, and Q, K and V in one."""
    experts = []
    if model.experts:
        hidden, gathers = model.expert_hidden or model.hidden, ((model.top_k,), (0,))
        sizes = model.experts, model.top_k, hidden, model.intermediate
        experts.append(Experts(*sizes, gathers, model.gated, model.style))
    return Weights(model.name, model.dtype, tuple(experts), tuple(_dense(model)))


def as_published(model: Model) -> Weights:
    """A built-in model's weights, in the format of its own checkpoint."""
    weights, scaling = weights_of(model), MXFP4 if model.name in IN_MXFP4 else None
    return replace(weights, experts=tuple(replace(it, scaling=scaling) for it in weights.experts))


def _dense(model: Model) -> Iterator[Projections]:
    hidden = model.hidden
    for prefix, width in (
        ("", 0 if model.experts else model.intermediate),
        ("shared ", model.shared_intermediate),
        ("dense ", model.dense_intermediate),
    ):
        if width:
            gate, up = (Linear(prefix + name, width, hidden, "n") for name in ("gate", "up"))
            both = Projections(f"{prefix}gate_up", (gate, up), fused=True)
            yield both if model.gated else Projections.of(up)
            yield Projections.of(Linear(f"{prefix}down", hidden, width, "k"))
    if model.expert_hidden:
        yield Projections.of(Linear("to experts", model.expert_hidden, hidden))
        yield Projections.of(Linear("from experts", hidden, model.expert_hidden))
    if attention := model.attention:
        if isinstance(attention, Attention):
            yield _qkv(hidden, attention)
        else:
            yield from _latent_projections(hidden, attention)
        heads, values = attention.heads, attention.heads * attention.value_dim
        yield Projections.of(Linear("attention output", hidden, values, "k", heads))


def _qkv(hidden: int, attention: Attention) -> Projections:
    heads, kv_heads = attention.heads, attention.kv_heads
    queries = heads * attention.head_dim * (2 if attention.gated else 1)
    parts = (
        Linear("q", queries, hidden, "n", heads),
        Linear("k", kv_heads * attention.head_dim, hidden, "n", kv_heads, copied=True),
        Linear("v", kv_heads * attention.value_dim, hidden, "n", kv_heads, copied=True),
    )
    return Projections("qkv", parts, fused=True)


def _latent_projections(hidden: int, attention: LatentAttention) -> Iterator[Projections]:
    """The weights of latent attention. A rank computes whole latents, and only its own heads."""
    heads, q_rank, kv_rank = attention.heads, attention.q_rank, attention.kv_rank
    queries = heads * (attention.plain_dim + attention.rotary_dim)
    kv_a = Linear("kv_a", kv_rank + attention.rotary_dim, hidden)
    if q_rank:
        yield Projections("qkv_a", (Linear("q_a", q_rank, hidden), kv_a))
        yield Projections.of(Linear("q_b", queries, q_rank, "n", heads))
    else:
        yield Projections.of(Linear("q", queries, hidden, "n", heads))
        yield Projections.of(kv_a)
    values = heads * (attention.plain_dim + attention.value_dim)
    yield Projections.of(Linear("kv_b", values, kv_rank, "n", heads))
