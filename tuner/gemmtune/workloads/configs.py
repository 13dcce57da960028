"""A model's weights from its config's keys alone, with a warning of all that is assumed."""

import logging
from dataclasses import replace
from typing import Any

from gemmtune.core.errors import UnsupportedError, escaped
from gemmtune.core.problem import Task
from gemmtune.workloads.hf_config import layer_count, read_config, stated
from gemmtune.workloads.layers import model_tasks
from gemmtune.workloads.models import Attention, Model
from gemmtune.workloads.options import PlanOptions
from gemmtune.workloads.quantisation import Quantisation, read_quantisation
from gemmtune.workloads.transformer import weights_of
from gemmtune.workloads.weights import Linear, Weights

# What checkpoints usually call each weight, within its layer. Any other is one of an MLP.
_MODULES = {
    **{name: f"self_attn.{name}_proj" for name in ("q", "k", "v", "q_a", "q_b", "kv_b")},
    "kv_a": "self_attn.kv_a_proj_with_mqa",
    "attention output": "self_attn.o_proj",
    "to experts": "mlp.fc1_latent_proj",
    "from experts": "mlp.fc2_latent_proj",
}


def config_weights(document: dict[str, Any], options: PlanOptions) -> tuple[Weights, list[str]]:
    """The weights that a config's keys imply, and what to warn of: first, what was assumed."""
    model = read_config(document)
    weights = weights_of(model)
    quantisation, notes = quantisation_of(document, options)
    if quantisation:
        weights = _quantised(weights, quantisation, layer_count(document))
    assumed = "; ".join(_assumptions(model, options))
    return weights, [f"this plan is from the config's keys alone. It assumes {assumed}", *notes]


def planned(weights: Model | Weights, notes: list[str], options: PlanOptions) -> list[Task]:
    """A model's distinct tasks. The notes become warnings, unless the options are refused."""
    tasks = list(dict.fromkeys(model_tasks(weights, options)))
    for note in notes:
        logging.getLogger("gemmtune").warning("gemmtune: %s", escaped(note))
    return tasks


def quantisation_of(
    document: dict[str, Any], options: PlanOptions
) -> tuple[Quantisation | None, list[str]]:
    """How the weights are quantised, or `None` to plan plain ones, and what to warn of."""
    config = stated(document, "quantization_config")
    if not config or options.dtype:
        return None, []
    try:
        quantisation = read_quantisation(config, stated(document, "expert_dtype"))
    except UnsupportedError as error:
        return None, [f"gemmtune does not take {error}, so this plan is for dequantised weights"]
    frozen = "quantised weights get no gradient: to train them, plan with --dtype bfloat16"
    return quantisation, [frozen] * options.backward


def _assumptions(model: Model, options: PlanOptions) -> list[str]:
    joined = ["gate and up"] * (model.gated and options.projections is None)
    joined += ["Q, K and V"] * (isinstance(model.attention, Attention) and not options.projections)
    assumed = [f"that an MLP has {'a' if model.gated else 'no'} gate", "weights stored [N, K]"]
    assumed += [f"{names} in one matrix" for names in joined]
    if model.experts:
        hidden = model.expert_hidden or model.hidden
        assumed.append(f"experts of {hidden} x {model.intermediate}")
        assumed.append(
            f"the activation {model.style.activation}"
            if model.style
            else "an activation that the fused layer has no name for, so its sites are left out"
        )
    return [*assumed, "no other projections"]


def _quantised(weights: Weights, quantisation: Quantisation, layers: int) -> Weights:
    """The weights with the scalings of the middle layer, or for a mixture's dense MLP the first."""

    def scaled(linear: Linear) -> Linear:
        kind, _, name = linear.name.rpartition(" ")
        mlp = "mlp.shared_experts" if kind == "shared" else "mlp"
        module = _MODULES.get(linear.name, f"{mlp}.{name}_proj")
        layer = 0 if kind == "dense" else layers // 2
        return replace(linear, scaling=quantisation.scaling_of(f"model.layers.{layer}.{module}"))

    routed = quantisation.scaling_of(f"model.layers.{layers // 2}.mlp.experts", routed=True)
    return replace(
        weights,
        experts=tuple(replace(experts, scaling=routed) for experts in weights.experts),
        dense=tuple(replace(it, parts=tuple(map(scaled, it.parts))) for it in weights.dense),
    )
