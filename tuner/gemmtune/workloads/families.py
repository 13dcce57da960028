"""What model families call their sizes in `config.json`, and what they leave unsaid.

Each tuple of keys is in order of precedence, and an error about a missing key names the first.
"""

from typing import Any

TEXT_MODEL = ("text_config", "language_config", "llm_config", "thinker_config", "decoder")
SECTIONS = ("ffn_config", "attn_config")

HIDDEN = ("hidden_size", "d_model", "n_embd", "n_embed", "dim")
WIDTH = (
    *("intermediate_size", "ffn_hidden_size", "ffn_dim", "decoder_ffn_dim", "d_ff", "n_inner"),
    *("block_ff_dim", "hidden_dim"),
)
EXPERT_WIDTH = ("moe_intermediate_size", "expert_intermediate_size", "expert_ffn_hidden_size")
EXPERT_HIDDEN = ("moe_latent_size",)
DENSE_WIDTH = (
    *("intermediate_size_mlp", "dense_intermediate_size", "mlp_only_intermediate_size"),
    *("first_dense_intermediate_size", "prefix_dense_intermediate_size"),
)
SHARED_WIDTH = (
    *("shared_expert_intermediate_size", "shared_intermediate_size", "share_expert_dim"),
    *("moe_shared_expert_intermediate_size", "shared_experts_intermediate_size"),
)
EXPERTS = (
    *("num_experts", "n_routed_experts", "num_local_experts", "moe_num_experts"),
    *("num_routed_experts", "n_experts"),
)
# Not `top_k`, which is a sampling setting that many configs carry.
TOP_K = (
    *("num_experts_per_tok", "num_experts_per_token", "experts_per_token", "moe_top_k", "moe_topk"),
    *("moe_k", "top_k_experts", "num_selected_experts", "n_activated_experts"),
)
SHARED_EXPERTS = (
    *("n_shared_experts", "num_shared_experts", "moe_num_shared_experts", "num_shared_expert"),
)
MOE_SWITCH = ("enable_moe_block", "is_moe", "use_moe")
# Keys that show dense layers when they are above 0 or not empty, and when they are above 1.
DENSE_LAYERS = (
    *("first_k_dense_replace", "num_dense_layers", "mlp_only_layers", "moe_layer_start_index"),
    "moe_layers_enum",
)
SPARSE_STEP = (
    *("decoder_sparse_step", "moe_layer_freq", "interleave_moe_layer_step", "expert_layer_period"),
    "moe_layer_interval",
)

HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "decoder_attention_heads")
KV_HEADS = (
    *("num_key_value_heads", "num_kv_heads", "n_kv_heads", "kv_n_heads", "n_head_kv"),
    *("multi_query_group_num", "num_attention_groups"),
)
HEAD_DIM = ("head_dim", "attention_head_dim", "kv_channels", "d_kv")
ACTIVATION = (
    *("feed_forward_proj", "mlp_hidden_act", "hidden_act", "hidden_activation"),
    *("activation_function", "activation", "activation_type", "dense_act_fn"),
)
GATES = {"gelu": "geglu", "gelu_pytorch_tanh": "geglu_tanh"}  # any other is taken for SwiGLU

# The width that these state is that of the gate and the up projection together.
DOUBLED_WIDTH = ("qwen", "recurrent_gemma", "moshi")

# Families by the start of `model_type`.
GATED_WITHOUT_SAYING = (
    "gemma",
    "vaultgemma",
    "recurrent_gemma",
    "grok",
    "bitnet",
    "modernbert",
    "zamba",
)
UNGATED_WITHOUT_SAYING = ("nemotron", "starcoder", "gpt_neox", "opt", "bert", "switch", "ergo")
# Their `intermediate_size` is never that of an expert.
OWN_EXPERT_WIDTH = ("deepseek", "qwen2_moe", "qwen3_moe", "qwen3_next", "glm4_moe", "kimi_k2")
# A dense MLP runs beside the experts, or in layers that no key above announces.
ALWAYS_DENSE_TOO = ("longcat", "gemma4", "arctic", "switch", "nllb")
NO_TRANSFORMER = ("mamba", "falcon_mamba", "rwkv", "xlstm")
GATED_QUERIES = ("qwen3_next", "qwen3_5", "qwen4", "minicpm5_moe")
# Their attention is not the usual four projections, so it is left out.
OWN_ATTENTION = ("jetmoe", "zamba")
WIDTH_IS_FOUR_HIDDEN = (
    *("gpt2", "gptj", "gpt_neo", "gpt_bigcode", "openai_gpt", "codegen", "bloom", "mpt", "falcon"),
    "refinedweb",
)

_LLAMA_7B = {"hidden_size": 4096, "intermediate_size": 11008, "num_attention_heads": 32}

# Values that a family's code supplies, by whole `model_type`.
IMPLIED: dict[str, dict[str, Any]] = {
    "falcon": {"multi_query": True},
    "gpt_bigcode": {"multi_query": True},
    "llama4_text": {"n_shared_experts": 1},
    "nllb_moe": {"num_experts_per_tok": 2},
    "switch_transformers": {"num_experts_per_tok": 1},
}
# A nested text model is often saved without the values that are its family's defaults.
NESTED_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": _LLAMA_7B,
    "mistral": _LLAMA_7B | {"intermediate_size": 14336, "num_key_value_heads": 8},
    "gemma3_text": {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256},
}
