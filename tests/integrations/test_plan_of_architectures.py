"""`plan` against what each of transformers' mixtures of experts really runs."""

import os
import re

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gemmtune.core.problem import Problem
from gemmtune.integrations.transformers.meta_model import meta_model
from gemmtune.integrations.transformers.planning import resolved
from gemmtune.runtime import winners
from gemmtune.workloads.sources import PlanOptions, plan
from support.architectures import mixtures, small_config

transformers = pytest.importorskip("transformers", "5.17")

TOKENS = 24
SAMPLE = ("aria", "deepseek_v4", "jetmoe", "lfm2_moe", "llama4", "nemotron_h")
UNPLANNED = re.compile(r"\.(gate|router|shared_expert_gate)\.|lm_head|embed_tokens")
aten = torch.ops.aten


class Products(TorchDispatchMode):
    """Notes the rows, N, K and layout of each product with one of a model's weights."""

    def __init__(self, model):
        super().__init__()
        named = model.named_parameters()
        self.weights = {p.data_ptr() for name, p in named if not UNPLANNED.search(name)}
        self.seen = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket in (aten.mm, aten.addmm, aten.bmm, aten._grouped_mm):
            a, b = args[1:3] if op.overloadpacket is aten.addmm else args[:2]
            if b.data_ptr() in self.weights:
                groups = len(b) if op.overloadpacket is aten._grouped_mm else 1
                rows, (k, n) = a[..., 0].numel(), b.shape[-2:]
                self.seen.add((rows, n, k, groups, "k" if b.stride(-2) == 1 else "n"))
        return op(*args, **kwargs or {})


def text_model(config, implementation):
    """The config's text model, with weights."""
    skeleton = meta_model(config, "bfloat16", None)
    options = {"dtype": torch.bfloat16, "attn_implementation": "eager"}
    text = skeleton.config.get_text_config()
    kind = next(
        type(module)
        for module in skeleton.modules()
        if isinstance(module, transformers.PreTrainedModel) and module.config is text
    )
    return kind._from_config(text, experts_implementation=implementation, **options)


def run(model):
    ids = torch.arange(1, TOKENS + 1)[None]
    inputs = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    return model(input_ids=ids, use_cache=False, **inputs)[0]


@pytest.mark.parametrize(
    "package", mixtures() if os.environ.get("GEMMTUNE_TEST_FULL") == "1" else SAMPLE
)
def test_plan_lists_the_sites_that_the_model_runs_or_warns(package, caplog, record_property):
    config, options = small_config(package), PlanOptions((TOKENS,), backward=True)
    document = resolved(config, options)
    tasks = plan(document, options)
    warned = " ".join(r.getMessage() for r in caplog.records if r.name == "gemmtune")
    record_property("warned", warned)

    winners.clear()
    model = text_model(config, "gemmtune").eval()
    with torch.no_grad():
        run(model)
    run(model).float().sum().backward()
    ran = {Problem.at(state.site, state.rows) for state in winners.site_states()}
    if not ran:
        assert "ignores experts_implementation" in warned
        return
    assert "keys alone" not in warned
    # `down wgrad` reads tokens only after a `down dgrad` that does, which the library's never is.
    fused = [task for task in tasks if " moe " in task.label and "down wgrad" not in task.label]
    assert {task.problem for task in fused} <= ran
    assert ran <= {task.problem for task in tasks}

    if package != "llama4":  # which has no other implementation with grouped GEMMs
        model.set_experts_implementation("grouped_mm")
    with torch.no_grad(), Products(model) as products:
        run(model)
    planned = {
        (task.loads[0].rows, site.n, site.k, site.groups, site.b_major)
        for task in tasks
        if " forward" in task.label and " moe " not in task.label
        for site in [task.problem.site]
        if package != "llama4" or not site.ragged
    }
    # A site does not depend on its rows, and a model may run one on a few more.
    unplanned = {it[1:] for it in products.seen} - {it[1:] for it in planned}
    record_property("exact", not unplanned and planned <= products.seen)
    record_property("diff", (unplanned, planned - products.seen))
    assert not unplanned or "leaves out" in warned
    assert planned <= products.seen
