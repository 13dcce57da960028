"""Runs a module of transformers' experts as the fused layer. Dynamo traces this file.

Neither torch nor transformers is imported until a module runs.
"""

from typing import Any

import gemmtune
from gemmtune.integrations.transformers import fp8, mxfp4

NAME = "gemmtune"
REGISTRY = "transformers.integrations.moe"

# By the module and name of `act_fn`'s class. A model's other activations are traced.
_ACTIVATIONS = "transformers.activations"
_GATED = {
    ("torch.nn.modules.activation", "SiLU"): "swiglu",
    (_ACTIVATIONS, "SiLUActivation"): "swiglu",
    (_ACTIVATIONS, "GELUActivation"): "geglu",
    (_ACTIVATIONS, "GELUTanh"): "geglu_tanh",
}
_UNGATED = {(_ACTIVATIONS, "ReLUSquaredActivation"): "relu2"}
_DEFAULT_GATE = (REGISTRY, "_default_apply_gate")
_GPT_OSS_GATE = ("transformers.models.gpt_oss.modeling_gpt_oss", "GptOssExperts._apply_gate")
_GPT_OSS = (1.702, 7.0)
_HOOKED = "its activation has a hook or a replaced forward, which a kernel would not call"


def is_switchable(module: Any) -> bool:
    """Whether the module is experts that call the registered implementation."""
    return hasattr(type(module), "_apply_gate") and hasattr(module, "has_gate")


def experts_forward(experts: Any, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
    """The forward pass of any module that `use_experts_implementation` decorates.

    Weights of a tensor subclass with its own ops, such as torchao's, go to transformers' own code.
    So do those on a GPU that gemmtune has no kernels for, and experts whose activation is hooked.
    """
    from gemmtune.runtime import tally
    from gemmtune.runtime.devices import left_to_torch
    from gemmtune.torch_compat.subclasses import overrides_ops

    first, second = stored_weights(experts)
    if overrides_ops(first) or overrides_ops(second) or left_to_torch(first.device):
        return _stock(experts)(experts, hidden_states, top_k_index, top_k_weights)
    if _is_hooked(getattr(experts, "act_fn", None)):
        tally.left_to_torch("moe", _HOOKED, hidden_states, first, second)
        return _stock(experts)(experts, hidden_states, top_k_index, top_k_weights)
    if not getattr(experts, "has_post_expert_norm", False):
        return _layer(experts, hidden_states, top_k_index, top_k_weights)
    # The norm comes before the weighted sum, so each choice goes through as a token of its own.
    tokens, top_k = top_k_index.shape
    ids, weights = top_k_index.reshape(-1, 1), top_k_weights.reshape(-1, 1)
    choices = hidden_states.repeat_interleave(top_k, 0)
    rows = _layer(experts, choices, ids, weights.new_ones(weights.shape))
    routed = (ids >= 0) & (ids < experts.down_proj.shape[0])
    rows = experts._apply_post_expert_norm(rows, ids.where(routed, 0)[:, 0])
    terms = rows.where(routed, 0) * weights.where(routed, 0).float()
    return terms.unflatten(0, (tokens, top_k)).sum(1).to(hidden_states.dtype)


def stored_weights(experts: Any) -> tuple[Any, Any]:
    """The parameters that hold the module's two weights."""
    if mxfp4.is_mxfp4(experts):
        return experts.gate_up_proj_blocks, experts.down_proj_blocks
    return experts.gate_up_proj if experts.has_gate else experts.up_proj, experts.down_proj


def _is_hooked(activation: Any) -> bool:
    """Whether calling the activation does more, or other, than its class says."""
    from torch import nn

    from gemmtune.torch_compat.modules import has_hooks

    parts = activation.modules() if isinstance(activation, nn.Module) else ()
    return any(has_hooks(part) or "forward" in part.__dict__ for part in parts)


def _stock(experts: Any) -> Any:
    """transformers' own `grouped_mm` implementation for the module."""
    if fp8.is_fp8(experts):
        from transformers.integrations.finegrained_fp8 import fp8_grouped_mm_experts_forward

        return fp8_grouped_mm_experts_forward
    from transformers.integrations.moe import grouped_mm_experts_forward

    return for_stock(experts, grouped_mm_experts_forward)


def for_stock(experts: Any, forward: Any) -> Any:
    """One of transformers' implementations, in a form that takes this module."""
    if mxfp4.is_mxfp4(experts):
        return lambda module, *args, **kwargs: module.run_dequantised(forward, *args, **kwargs)
    return forward


def _layer(experts: Any, x: Any, ids: Any, weights: Any) -> Any:
    """Run `gemmtune.moe` on the module's weights, whatever their layout."""
    name = "gate_up_proj" if experts.has_gate else "up_proj"
    first, second = stored_weights(experts)
    rows = x.to(first.dtype) if first.is_floating_point() and first.itemsize > 1 else x
    if fp8.is_fp8(experts):
        first, second = fp8.scaled_weights(experts, name)
    elif mxfp4.is_mxfp4(experts):
        first, second = experts.scaled(name), experts.scaled("down_proj")
        rows = x.to(experts.down_proj_bias.dtype)
    elif experts.is_transposed:
        first, second = first.mT, second.mT
    activation = activation_of(experts)
    out = gemmtune.moe(
        rows,
        first,
        second,
        ids,
        weights,
        activation=activation,
        interleaved=isinstance(activation, str) and not experts.is_concatenated,
        gate_up_bias=getattr(experts, f"{name}_bias") if experts.has_bias else None,
        down_bias=experts.down_proj_bias if experts.has_bias else None,
    )
    return out.to(x.dtype)


def activation_of(experts: Any) -> Any:
    """The module's activation: by name if it has one, as in the sites that `tune` plans."""
    from gemmtune.torch_compat import origin_of

    if not experts.has_gate:
        return _UNGATED.get(origin_of(type(experts.act_fn)), experts.act_fn)
    gate = experts._apply_gate
    if "_apply_gate" in experts.__dict__:
        return gate
    function = origin_of(type(experts)._apply_gate)  # Dynamo finds no `__func__` on a method
    is_plain = function == _DEFAULT_GATE or (
        function == fp8.FP8_GATE and fp8.has_plain_gate(experts)
    )
    if is_plain and experts.is_concatenated:
        return _GATED.get(origin_of(type(experts.act_fn)), gate)
    is_gpt_oss = function == _GPT_OSS_GATE and not experts.is_concatenated
    if is_gpt_oss and (experts.alpha, experts.limit) == _GPT_OSS:
        return "clamped_swiglu"
    return gate
