"""The routing of each step, as a bias on the router's scores, which lie between 0 and 1."""

import torch
from torch import Tensor

from gemmtune.workloads.models import Model

ROUTINGS = ("even", "skewed", "empty experts", "idle rank", "one-hot")
SKEW = 0.15
BARRED = -2.0


def routing_of(step: int) -> str:
    return ROUTINGS[step % len(ROUTINGS)]


def bias_for(step: int, model: Model, world: int) -> Tensor:
    """The bias that gives a step its routing. With too few open experts, barred ones are used."""
    experts, routing = torch.arange(model.experts), routing_of(step)
    if routing == "skewed":
        return SKEW * torch.randn(model.experts, generator=torch.Generator().manual_seed(step))
    local = model.experts // world
    barred = {
        "even": experts < 0,
        # The first and last groups of a rank are the edges of its grouped GEMM.
        "empty experts": (experts % local == 0) | (experts % local == local - 1),
        "idle rank": experts // local == world - 1 - step // len(ROUTINGS) % world,
        "one-hot": experts >= model.top_k,
    }[routing]
    return BARRED * barred.float()
