"""A layer of gpt-oss's checkpoint, for the serving engines' tests."""

import dataclasses

import torch

from support import mxfp4, served_plan
from support.checkpoints import EXPERTS, HIDDEN, Checkpoint


def clamped_swiglu(h):
    gate, up = h[:, ::2].clamp(max=7), h[:, 1::2].clamp(-7, 7)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


@dataclasses.dataclass
class GptOss(Checkpoint):
    """`tensors` has the checkpoint's names. Two ranks cannot share its five blocks evenly."""

    activate: object = clamped_swiglu
    inner: int = 160
    gain: float = 4.0
    biased: bool = True

    def __post_init__(self):
        super().__post_init__()
        torch.manual_seed(0)
        self.shards, self.tensors = {}, {}
        first = mxfp4.weights(EXPERTS, 2 * self.inner, HIDDEN, gain=self.gain)
        second = mxfp4.weights(EXPERTS, HIDDEN, self.inner, gain=1 / self.gain)
        stacks = ("w1", "gate_up_proj", first), ("w2", "down_proj", second)
        for (shard, name, weights), bias in zip(stacks, self.biases, strict=True):
            self.shards[shard] = mxfp4.decoded(weights).cpu(), None
            blocks = weights.values.view(torch.uint8).unflatten(-1, (-1, 16))
            self.tensors[f"{name}_blocks"], self.tensors[f"{name}_bias"] = blocks, bias.bfloat16()
            self.tensors[f"{name}_scales"] = weights.scale.view(torch.uint8)

    def assert_planned_for(self, engine, tp=1, ep=1):
        """`gemmtune plan --engine` lists exactly the sites that this process has run."""
        config = served_plan.config_of(HIDDEN, self.inner, EXPERTS, self.top_k, swiglu_limit=7.0)
        config |= {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}}
        served_plan.assert_plan_is_what_ran(engine, config, tp, ep)
