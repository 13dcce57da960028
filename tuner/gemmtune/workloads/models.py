"""The sizes of a transformer that decide its GEMMs, and the built-in models."""

from dataclasses import dataclass

from gemmtune.core.dtypes import InputDtype
from gemmtune.core.epilogue import Epilogue


@dataclass(frozen=True)
class Attention:
    """Query heads, and the key-value heads that they share. If `gated`, each query has a gate."""

    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    gated: bool = False


@dataclass(frozen=True)
class LatentAttention:
    """Multi-head latent attention. A `q_rank` of 0 means that queries are projected directly."""

    heads: int
    q_rank: int
    kv_rank: int
    plain_dim: int
    rotary_dim: int
    value_dim: int


@dataclass(frozen=True)
class ExpertStyle:
    """How `moe` is called for the routed experts. `transposed` weights are stored [K, N].

    The activation is a name, or the graph of a function that was traced.
    """

    activation: str | Epilogue = "swiglu"
    interleaved: bool = False
    transposed: bool = False
    biased: bool = False


GPT_OSS = ExpertStyle("clamped_swiglu", interleaved=True, transposed=True, biased=True)


@dataclass(frozen=True)
class Model:
    """A mixture-of-experts model or, with no `experts`, a dense one.

    `intermediate` is the MLP width of one routed expert, or of a dense model. A mixture may also
    have shared experts and dense layers; a width of 0 means that it has none. A `gated` MLP's first
    GEMM is twice as wide, since it computes the gate too. With `expert_hidden`, the routed experts
    work in a narrower space than the rest of the model. With no `style`, the fused layer has no
    name for their activation.
    """

    name: str
    hidden: int
    intermediate: int
    experts: int = 0
    top_k: int = 0
    gated: bool = True
    expert_hidden: int = 0
    shared_intermediate: int = 0
    dense_intermediate: int = 0
    attention: Attention | LatentAttention | None = None
    dtype: InputDtype = "bfloat16"
    style: ExpertStyle | None = ExpertStyle()


# Routed experts only: a model's config.json also gives its shared experts and dense layers.
BUILT_IN: dict[str, Model] = {
    model.name: model
    for model in (
        Model("dsv2-lite", hidden=2048, intermediate=1408, experts=64, top_k=6),
        Model("qwen3-30b", hidden=2048, intermediate=768, experts=128, top_k=8),
        Model("qwen3-next", hidden=2048, intermediate=512, experts=512, top_k=10),
        Model("gpt-oss-20b", hidden=2880, intermediate=2880, experts=32, top_k=4, style=GPT_OSS),
        Model("mixtral", hidden=4096, intermediate=14336, experts=8, top_k=2),
    )
}
IN_MXFP4 = ("gpt-oss-20b",)  # the built-in models whose experts are published only so
