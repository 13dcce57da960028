"""One rank's expert layer in a serving engine, at each size that the engine captures."""

import dataclasses
import functools
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gemmtune.bench import fp8, layer
from gemmtune.bench.batches import DECODE_TOKENS, SIGMA
from gemmtune.bench.case import Case, Race, describe_layer
from gemmtune.bench.external.vllm import vllm_layers
from gemmtune.bench.peers import variants_of
from gemmtune.bench.rows import row_fault
from gemmtune.core.problem import Load, Problem, Site, Task
from gemmtune.core.scaling import Scaling
from gemmtune.integrations.serving.layer import Experts, run_experts
from gemmtune.runtime.scaled import Scaled, joined, parts
from gemmtune.workloads.experts import layer_sites
from gemmtune.workloads.loads import routed_ids
from gemmtune.workloads.models import Model

EP_SIZE = 8
TRAFFIC_TOKENS = 1024  # each batch is a run of these
# Each whole model, with the tensor-parallel ranks that serve it when its experts are not split.
MODELS = {
    model.name: (model, tp)
    for model, tp in (
        (Model("deepseek-v3", hidden=7168, intermediate=2048, experts=256, top_k=8), 8),
        (Model("qwen3-235b", hidden=4096, intermediate=1536, experts=128, top_k=8), 4),
        (Model("olmoe", hidden=2048, intermediate=1024, experts=64, top_k=8), 1),
    )
}


@dataclass(frozen=True)
class Rank:
    """A model's layer on one of `tp` tensor-parallel ranks, or of `ep` expert-parallel ones."""

    model: Model
    is_fp8: bool
    tp: int = 1
    ep: int = 1

    @property
    def name(self) -> str:
        split = f"ep{self.ep}" if self.ep > 1 else f"tp{self.tp}"
        return f"{self.model.name}-{split}/{'fp8' if self.is_fp8 else 'bf16'}"

    @property
    def shard(self) -> Model:
        experts, width = self.model.experts // self.ep, self.model.intermediate // self.tp
        return dataclasses.replace(self.model, experts=experts, intermediate=width)

    @property
    def up_first(self) -> bool:
        """Whether vLLM, on Hopper, stores this layer with gate and up swapped."""
        return self.is_fp8 and self.ep > 1

    @property
    def tolerance(self) -> float:
        return fp8.TOLERANCE if self.is_fp8 else layer.TOLERANCE

    def sites(self) -> dict[str, Site]:
        scaling = Scaling(fp8.BLOCK, fp8.BLOCK) if self.is_fp8 else None
        sites = layer_sites(self.shard, "bfloat16", backward=False, scaling=scaling)
        if self.up_first:
            sites["gate_up forward"] = dataclasses.replace(sites["gate_up forward"], b_pair="n")
        return {name: dataclasses.replace(site, ep_size=self.ep) for name, site in sites.items()}

    @functools.cached_property
    def ids(self) -> NDArray[np.int64]:
        """The traffic's global ids."""
        return routed_ids(TRAFFIC_TOKENS, self.model.experts, self.model.top_k, sigma=SIGMA)

    @functools.cached_property
    def places(self) -> NDArray[np.int64]:
        """The map of experts of the rank whose share of the traffic is nearest to the mean."""
        experts = self.shard.experts
        totals = np.bincount(self.ids.ravel() // experts, minlength=self.ep)
        places = np.arange(self.model.experts) - experts * np.abs(totals - totals.mean()).argmin()
        return np.where((places >= 0) & (places < experts), places, -1)

    def batch(self, tokens: int) -> slice:
        """The first run of tokens in which this rank's share of the ids is nearest to 1 in `ep`."""
        ends = np.cumsum([0, *(self.places[self.ids] >= 0).sum(1)])
        share = tokens * self.model.top_k / self.ep
        first = int(np.abs(ends[tokens:] - ends[:-tokens] - share).argmin())
        return slice(first, first + tokens)

    def experts(self, w_gate_up: Tensor | Scaled, w_down: Tensor | Scaled) -> Experts:
        """These weights as vLLM's Triton kernel takes them, with any map of experts."""
        (first, first_scale), (second, second_scale) = parts(w_gate_up), parts(w_down)
        held = Experts(first, second)
        if first_scale is not None and second_scale is not None:
            held = held._replace(
                gate_up_scale=first_scale.contiguous(),
                down_scale=second_scale.contiguous(),
                block=(fp8.BLOCK, fp8.BLOCK),
            )
        places = torch.tensor(self.places, dtype=torch.int32, device=first.device)
        return held._replace(expert_map=places, ep_size=self.ep) if self.ep > 1 else held


class Traffic(NamedTuple):
    """A rank's layer, some tokens with their routing, and the exact result for them.

    `experts` is laid out as the plugin finds it, and `for_triton` as vLLM's Triton kernel needs it.
    """

    experts: Experts
    for_triton: Experts
    x: Tensor
    ids: Tensor
    weights: Tensor
    exact: Tensor

    def of(self, tokens: slice) -> "Traffic":
        """Copies of these tokens, each at the start of its memory as an engine's are."""
        experts, for_triton, *tensors = self
        return Traffic(experts, for_triton, *(tensor[tokens].clone() for tensor in tensors))


def weights_of(experts: Experts) -> tuple[Tensor | Scaled, Tensor | Scaled]:
    first = joined(experts.w_gate_up, experts.gate_up_scale)
    return first, joined(experts.w_down, experts.down_scale)


@functools.lru_cache(maxsize=1)  # a rank's cases are neighbours
def traffic_of(rank: Rank, device: torch.device) -> Traffic:
    """Make a rank's weights and tokens, and run the fp32 loop over its experts."""
    shard, generator = rank.shard, torch.Generator(device).manual_seed(0)

    def normal(*shape: int, std: float = 1.0) -> Tensor:
        values = torch.empty(shape, dtype=torch.bfloat16, device=device)
        return values.normal_(0.0, std, generator=generator)

    count, hidden, inner = shard.experts, shard.hidden, shard.intermediate
    if rank.is_fp8:
        experts = rank.experts(*fp8.weights_of(shard, device))
    else:
        w_gate_up = normal(count, 2 * inner, hidden, std=hidden**-0.5)
        experts = rank.experts(w_gate_up, normal(count, hidden, inner, std=inner**-0.5))
    x, weights = normal(TRAFFIC_TOKENS, hidden), normal(*rank.ids.shape).float().softmax(1)
    local = torch.tensor(rank.places[rank.ids], device=device)
    first, second = map(_by_expert, weights_of(experts))
    exact = layer.exact_layer(x, first, second, local.clamp(min=0), weights * (local >= 0))
    ids = torch.tensor(rank.ids, dtype=torch.int32, device=device)
    return Traffic(_swapped(experts) if rank.up_first else experts, experts, x, ids, weights, exact)


def _swapped(experts: Experts) -> Experts:
    assert experts.gate_up_scale is not None
    halves = experts.w_gate_up.chunk(2, 1), experts.gate_up_scale.chunk(2, 1)
    values, scale = (torch.cat([up, gate], 1) for gate, up in halves)
    return experts._replace(w_gate_up=values, gate_up_scale=scale, up_first=True)


def _by_expert(weights: Tensor | Scaled) -> Iterator[Tensor]:
    if isinstance(weights, Tensor):
        return iter(weights)
    return (Scaled(*one).dequantise() for one in zip(weights.values, weights.scale, strict=True))


@dataclass
class ServingCase(Case):
    """The function that the engines' plugins call, on a batch of `tokens`."""

    rank: Rank
    tokens: int
    suite: str = "serving"

    def __post_init__(self) -> None:
        self.name, self.is_fp8 = f"{self.rank.name}/{self.tokens}", self.rank.is_fp8
        self.kind = "decode" if self.tokens <= DECODE_TOKENS else "prefill"

    @functools.cached_property
    def load(self) -> Load:
        local = self.rank.places[self.rank.ids[self.rank.batch(self.tokens)]]
        sizes = np.bincount(local[local >= 0], minlength=self.rank.shard.experts)
        return Load(local.size, tuple(sizes.tolist()))

    def tasks(self) -> list[Task]:
        return [
            Task(Problem.at(site, self.load.rows), (self.load,), f"{self.name} {name}")
            for name, site in self.rank.sites().items()
        ]

    def work(self) -> tuple[int, int]:
        """Count the work, where only the used weights, `x` and the result move."""
        shard, used = self.rank.shard, sum(size > 0 for size in self.load.sizes)
        expert = 3 * shard.hidden * shard.intermediate
        weights = used * expert * (1 if self.is_fp8 else 2)
        return 2 * self.load.live_rows * expert, weights + 4 * self.tokens * shard.hidden

    def race(self, device: torch.device, peers: Collection[str]) -> Race:
        traffic = traffic_of(self.rank, device).of(self.rank.batch(self.tokens))
        experts, for_triton, x, ids, weights, exact = traffic
        calls = {"gemmtune": lambda: run_experts(experts, x, ids, weights, torch.empty_like(x))}
        if "vllm" in peers:
            arguments = x, *weights_of(for_triton), ids, weights, experts.expert_map
            calls |= variants_of("vllm", lambda: vllm_layers(*arguments))
        return Race(
            calls,
            lambda _, result: row_fault(result, exact, self.rank.tolerance),
            lambda: describe_layer(calls["gemmtune"], self.tasks(), device),
        )


def ranks_of(name: str) -> list[Rank]:
    """A model's layer in bf16 and in block FP8, without and with expert parallelism."""
    model, tp = MODELS[name]
    splits = {"tp": tp}, {"ep": EP_SIZE}
    return [Rank(model, is_fp8, **split) for is_fp8 in (False, True) for split in splits]
