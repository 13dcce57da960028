"""A model from a Hugging Face `config.json`."""

import re
from collections.abc import Sequence
from typing import Any

from gemmtune.core.dtypes import InputDtype
from gemmtune.core.errors import InputError, UnsupportedError
from gemmtune.core.problem import MAX_GROUPS, MAX_SIZE
from gemmtune.workloads import families as keys
from gemmtune.workloads.fields import DTYPES, folded, shown, whole, with_folded_keys
from gemmtune.workloads.models import GPT_OSS, Attention, ExpertStyle, LatentAttention, Model

_MAX_NESTING = 3


class _Config:
    """The text model's keys, folded."""

    def __init__(self, document: dict[str, Any]) -> None:
        self.levels = [with_folded_keys(document)]
        for _ in range(_MAX_NESTING):
            inner = [self.levels[-1].get(key) for key in keys.TEXT_MODEL]
            self.levels += [with_folded_keys(c) for c in inner if isinstance(c, dict) and c][:1]
        own = self.levels[-1]
        self.family = folded(own.get("model_type", ""))
        nested = keys.NESTED_DEFAULTS.get(self.family, {}) if len(self.levels) > 1 else {}
        self.values = nested | keys.IMPLIED.get(self.family, {})
        for section in keys.SECTIONS:
            if isinstance(own.get(section), dict):
                self.values |= with_folded_keys(own[section])
                # A section is saved with defaults for sizes that the model states itself.
                self.values.pop("hidden_size", None)
        self.values |= own

    def first(self, names: Sequence[str]) -> Any:
        return next((self.values[name] for name in names if name in self.values), None)

    def size(self, names: Sequence[str], most: int = MAX_SIZE) -> int:
        """The first of these sizes that is given, or 0. One given for each layer must not vary."""
        for name in names:
            value = self.values.get(name, [])
            layers = value if isinstance(value, list) else [value]
            sizes = {whole(size, name, 0, most) for size in layers} - {0}
            if len(sizes) > 1:
                raise UnsupportedError(
                    f"{name} differs from layer to layer: list the GEMMs in a problem file"
                )
            if sizes:
                return sizes.pop()
        return 0

    def required(self, names: Sequence[str], what: str, most: int = MAX_SIZE) -> int:
        if size := self.size(names, most):
            return size
        if given := next((name for name in names if name in self.values), None):
            raise InputError(f"{given} is {shown(self.values[given])}: give {what}")
        raise InputError(f"the model config has no {names[0]}: add that key, with {what}")

    def flag(self, name: str, default: bool = False) -> bool:
        return folded(self.values.get(name, default)) in ("true", "1")


def is_config(document: dict[str, Any]) -> bool:
    marks = {"model_type", "architectures", *keys.TEXT_MODEL, *keys.HIDDEN, *keys.WIDTH}
    names = set(map(folded, document))
    return bool(names & marks) and not names & {"op", "problems"}


def read_config(document: dict[str, Any]) -> Model:
    config = _Config(document)
    hidden = config.required(keys.HIDDEN, "the model's width")
    common: dict[str, Any] = {
        "name": folded(config.levels[0].get("model_type", "model"))[:60],
        "hidden": hidden,
        "gated": _is_gated(config),
        "attention": _attention(config, hidden),
        "dtype": _dtype(config),
    }
    if not _is_mixture(config):
        if config.family.startswith(keys.NO_TRANSFORMER):
            raise UnsupportedError(
                f"{shown(config.family)} is no transformer: list its GEMMs in a problem file"
            )
        return Model(intermediate=_width(config, hidden), **common)
    experts = config.required(keys.EXPERTS, "the number of routed experts", MAX_GROUPS)
    top_k = config.required(keys.TOP_K, "the number of experts that a token is sent to")
    if top_k > experts:
        raise InputError(f"the config sends a token to {top_k} of {experts} experts: correct it")
    width = _expert_width(config, hidden)
    return Model(
        intermediate=width,
        experts=experts,
        top_k=top_k,
        expert_hidden=config.size(keys.EXPERT_HIDDEN),
        shared_intermediate=(
            config.size(keys.SHARED_WIDTH) or config.size(keys.SHARED_EXPERTS) * width
        ),
        dense_intermediate=_dense_width(config),
        style=_expert_style(config),
        **common,
    )


def _expert_style(config: _Config) -> ExpertStyle:
    if config.family.startswith("gpt_oss"):
        return GPT_OSS
    if not _is_gated(config):
        return ExpertStyle("relu2")
    return ExpertStyle(keys.GATES.get(folded(config.first(keys.ACTIVATION) or ""), "swiglu"))


def _is_mixture(config: _Config) -> bool:
    if any(name in config.values and not config.flag(name) for name in keys.MOE_SWITCH):
        return False
    if config.first(keys.EXPERTS) is not None:
        return config.size(keys.EXPERTS, MAX_GROUPS) > 1
    # A mixture that has lost its expert count must not pass for a dense model.
    return config.size(keys.TOP_K) > 1 or config.size(keys.EXPERT_WIDTH) > 0


def _width(config: _Config, hidden: int) -> int:
    if config.family.startswith(keys.WIDTH_IS_FOUR_HIDDEN) and not config.size(keys.WIDTH):
        return hidden * (config.size(["expansion_ratio"]) or 4)
    width = config.required(keys.WIDTH, "the width of the MLP")
    if config.family in keys.DOUBLED_WIDTH:
        return width // 2
    if config.flag("block_auto_adjust_ff_dim"):
        scale = config.values.get("block_ffn_dim_multiplier", 1)
        if not isinstance(scale, int | float) or not 0 < scale < 100:
            raise InputError(f"block_ffn_dim_multiplier is {shown(scale)}: give a number near 1")
        step = config.size(["block_multiple_of"]) or 256
        return -(-int(scale * (2 * width // 3)) // step) * step
    return width


def _expert_width(config: _Config, hidden: int) -> int:
    if config.family.startswith(keys.OWN_EXPERT_WIDTH):
        return config.required(keys.EXPERT_WIDTH, "the width of one expert")
    return config.size(keys.EXPERT_WIDTH) or _width(config, hidden)


def _dense_width(config: _Config) -> int:
    """0 if every layer has experts: many such configs state a dense width that nothing uses."""
    kinds = config.first(["mlp_layer_types", "layers_block_type"])
    step = config.first(keys.SPARSE_STEP)
    if isinstance(kinds, list):
        used = "dense" in kinds or "mlp" in kinds
    else:
        used = (
            any(config.values.get(name) not in (None, 0, "0", "", []) for name in keys.DENSE_LAYERS)
            or (0 in step if isinstance(step, list) else config.size(keys.SPARSE_STEP) > 1)
            or "-" in str(config.values.get("hybrid_override_pattern", ""))
        )
    if used or config.family.startswith(keys.ALWAYS_DENSE_TOO):
        return config.size(keys.DENSE_WIDTH + keys.WIDTH)
    return 0


def _is_gated(config: _Config) -> bool:
    """Few configs say so, but SiLU nearly always comes with a gate, and GELU or ReLU without."""
    for name in ("is_gated_act", "gated_linear_unit", "gated_mlp"):
        if name in config.values:
            return config.flag(name)
    if config.family.startswith(keys.GATED_WITHOUT_SAYING):
        return True
    if activation := config.first(keys.ACTIVATION):
        return re.search("silu|swish|glu|gated|gegelu", folded(activation)) is not None
    return not config.family.startswith(keys.UNGATED_WITHOUT_SAYING + keys.WIDTH_IS_FOUR_HIDDEN)


def _attention(config: _Config, hidden: int) -> Attention | LatentAttention | None:
    heads = config.size(keys.HEADS)
    if not heads or config.family.startswith(keys.OWN_ATTENTION):
        return None
    if kv_rank := config.size(["kv_lora_rank"]):
        plain = config.required(["qk_nope_head_dim"], "a query head's width without rotation")
        rotary = config.size(["qk_rope_head_dim"])
        value = config.size(["v_head_dim"]) or hidden // heads
        return LatentAttention(heads, config.size(["q_lora_rank"]), kv_rank, plain, rotary, value)
    if config.size(["q_lora_rank"]):
        return None  # a low-rank scheme that is not known here: better no problem than a wrong one
    kv_heads = config.size(keys.KV_HEADS) or heads
    if config.flag("multi_query") and not config.flag("new_decoder_architecture"):
        kv_heads = config.size(["num_key_value_heads", "n_head_kv"]) or 1
    head_dim = config.size(keys.HEAD_DIM) or hidden // heads
    if not head_dim:
        raise InputError(f"the config has {heads} heads for a width of {hidden}: add head_dim")
    value_dim = config.size(["v_head_dim"]) or head_dim
    gated = config.flag("attn_output_gate", config.family.startswith(keys.GATED_QUERIES))
    return Attention(heads, kv_heads, head_dim, value_dim, gated)


def _dtype(config: _Config) -> InputDtype:
    """float32 and 8-bit types say how a checkpoint is stored, not how its GEMMs run."""
    for level in reversed(config.levels):
        if stated := level.get("dtype") or level.get("torch_dtype"):
            is_half = DTYPES.get(folded(stated).removeprefix("torch.")) == "float16"
            return "float16" if is_half else "bfloat16"
    return "bfloat16"
