"""Holding `gemmtune plan --engine` to the sites that a plugin has run in this process."""

from gemmtune.integrations.serving.planning import served_tasks
from gemmtune.runtime import winners
from gemmtune.workloads.options import PlanOptions

_CHANNELS = {
    "weights": {"type": "float", "num_bits": 8, "strategy": "channel"},
    "input_activations": {"dynamic": True},
}
QUANTISATIONS = {
    "block": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "channel": {"quant_method": "compressed-tensors", "config_groups": {"all": _CHANNELS}},
    "tensor": {"quant_method": "fp8"},
}


def config_of(hidden, width, experts, top_k, fp8=None, shared=0, **others):
    """The `config.json` of a whole layer. `fp8` is a key of `QUANTISATIONS`."""
    return {
        "hidden_size": hidden,
        "moe_intermediate_size": width,
        "num_experts": experts,
        "num_experts_per_tok": top_k,
        "n_shared_experts": shared,
        "hidden_act": "silu",
        "quantization_config": QUANTISATIONS.get(fp8),
        **others,
    }


def assert_plan_is_what_ran(engine, config, tp=1, ep=1, is_fused=None):
    """Call it after the layer has run, with `winners.clear()` before that. `tp` is the engine's."""
    tasks = served_tasks(config, PlanOptions((256,), tp, ep), engine, is_fused)
    planned = sorted(task.problem.site.describe() for task in tasks)
    ran = sorted(state.site.describe() for state in winners.site_states())
    assert planned == ran, f"planned {planned}, but ran {ran}"
    assert {task.problem.site for task in tasks} == {it.site for it in winners.site_states()}
