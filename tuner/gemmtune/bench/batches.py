"""The models, token counts and routing that the layer's suites share."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gemmtune.bench.case import Kind
from gemmtune.core.problem import Load, Problem, Site, Task
from gemmtune.workloads.loads import routed_ids
from gemmtune.workloads.models import Model

SIGMA = 1.2  # of the experts' log-normal weights
DECODE_TOKENS = 64  # at most

MODELS = {
    model.name: model
    for model in (
        Model("olmoe", hidden=2048, intermediate=1024, experts=64, top_k=8),
        Model("deepseek-v3-tp8", hidden=7168, intermediate=256, experts=256, top_k=8),
        Model("qwen3-235b-tp4", hidden=4096, intermediate=384, experts=128, top_k=8),
        Model("granite-3b", hidden=1536, intermediate=512, experts=40, top_k=8),
        Model("glm-4.5-air", hidden=4096, intermediate=1408, experts=128, top_k=8),
        Model("gemma-4", hidden=2816, intermediate=704, experts=128, top_k=8),
        Model("gpt-oss-20b", hidden=2880, intermediate=2880, experts=32, top_k=4),
    )
}
SERVED_TOKENS = {
    "olmoe": (1, 8, 64, 4096),
    "deepseek-v3-tp8": (1, 8, 64, 2048),
    "qwen3-235b-tp4": (1, 8, 64, 2048),
    "granite-3b": (8192,),
    "glm-4.5-air": (4096,),
}


@dataclass(frozen=True)
class Batch:
    """A model's tokens, with the experts that they choose."""

    model: Model
    tokens: int

    @property
    def name(self) -> str:
        return f"{self.model.name}/{self.tokens}"

    def kind(self, otherwise: Kind) -> Kind:
        return "decode" if self.tokens <= DECODE_TOKENS else otherwise

    @functools.cached_property
    def ids(self) -> NDArray[np.int64]:
        return routed_ids(self.tokens, self.model.experts, self.model.top_k, sigma=SIGMA)

    @functools.cached_property
    def load(self) -> Load:
        sizes = np.bincount(self.ids.ravel(), minlength=self.model.experts)
        return Load(self.ids.size, tuple(sizes.tolist()))

    def tasks(self, sites: Mapping[str, Site]) -> list[Task]:
        """A task for each of the named sites, on this batch's load."""
        return [
            Task(Problem.at(site, self.load.rows), (self.load,), f"{self.name} {name}")
            for name, site in sites.items()
        ]


def batches(tokens: Mapping[str, tuple[int, ...]]) -> list[Batch]:
    """A batch for each of the named models' token counts."""
    return [Batch(MODELS[name], count) for name, counts in tokens.items() for count in counts]
