"""The `mxfp4` suite: gpt-oss's expert layer as it ships, against triton_kernels and bfloat16."""

import dataclasses
import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

import gemmtune
from gemmtune.bench.batches import Batch, batches
from gemmtune.bench.case import Case, Race, describe_layer
from gemmtune.bench.layer import APART, TOLERANCE
from gemmtune.bench.peers import variants_of
from gemmtune.bench.rows import relative_error, row_fault
from gemmtune.core.problem import Load, Site, Task
from gemmtune.core.scaling import MX_BLOCK, MXFP4, Scaling
from gemmtune.runtime.scaled import Scaled
from gemmtune.workloads.experts import layer_sites
from gemmtune.workloads.inputs import make_operands
from gemmtune.workloads.models import GPT_OSS, Model

ALPHA, LIMIT = 1.702, 7.0  # of gpt-oss's SwiGLU


class Experts(NamedTuple):
    """The weights [E, N, K] and biases [E, N], with the gates' rows between the others."""

    w_gate_up: Scaled
    w_down: Scaled
    gate_up_bias: Tensor
    down_bias: Tensor


@functools.lru_cache(maxsize=1)  # a model's cases are neighbours
def experts_of(model: Model, device: torch.device) -> Experts:
    """Random experts, laid out as the checkpoint holds them."""
    load, generator = Load(1, (1, *[0] * (model.experts - 1))), torch.Generator(device)
    stacks, biases = [], []
    shapes = (2 * model.intermediate, model.hidden), (model.hidden, model.intermediate)
    for seed, (n, k) in enumerate(shapes, 1):
        site = Site("ragged_m", "bfloat16", None, n, k, model.experts, b_scaling=MXFP4)
        operands = make_operands(site, load, device, seed)
        assert operands.b_scale is not None
        stacks.append(Scaled(operands.b.mT, operands.b_scale.mT))
        bias = torch.empty(model.experts, n, dtype=torch.bfloat16, device=device)
        biases.append(bias.normal_(0.0, 0.25, generator=generator.manual_seed(seed)))
    return Experts(stacks[0], stacks[1], biases[0], biases[1])


def in_bfloat16(weights: Scaled) -> Tensor:
    """The dequantised weights, which bfloat16 holds exactly."""
    experts = map(Scaled, weights.values, weights.scale)
    return torch.stack([expert.dequantise().bfloat16() for expert in experts])


def exact_layer(x: Tensor, experts: Experts, ids: Tensor, weights: Tensor) -> Tensor:
    """The reference layer: a loop over the chosen experts, in fp32."""
    out = torch.zeros_like(x, dtype=torch.float32)
    for index in ids.unique().tolist():
        tokens, choices = torch.where(ids == index)
        first, second = (Scaled(w.values[index], w.scale[index]).dequantise() for w in experts[:2])
        both = x[tokens].float() @ first.T + experts.gate_up_bias[index]
        gate, up = both[:, ::2].clamp(max=LIMIT), both[:, 1::2].clamp(-LIMIT, LIMIT)
        rows = (gate * (ALPHA * gate).sigmoid() * (up + 1)) @ second.T + experts.down_bias[index]
        out.index_add_(0, tokens, rows * weights[tokens, choices, None])
    return out


@dataclass
class Mxfp4LayerCase(Case):
    """A layer with gpt-oss's biases and activation, from bfloat16 tokens to bfloat16 results."""

    batch: Batch
    suite: str = "mxfp4"

    def __post_init__(self) -> None:
        self.name, self.kind = self.batch.name, self.batch.kind("prefill")

    def regime(self) -> str:
        return self.batch.model.name

    def tasks(self) -> list[Task]:
        """The bfloat16 layer is tuned too, so that it is as strong a rival as it can be."""
        return [*self._tasks(MXFP4, "mxfp4"), *self._tasks(None, "bf16")]

    def _tasks(self, scaling: Scaling | None, label: str) -> list[Task]:
        style = dataclasses.replace(GPT_OSS, transposed=False)
        model = dataclasses.replace(self.batch.model, style=style)
        sites = layer_sites(model, "bfloat16", backward=False, scaling=scaling)
        return self.batch.tasks({f"{label} {name}": site for name, site in sites.items()})

    def work(self) -> tuple[int, int]:
        """Count the work, where only the used experts, `x` and the result move."""
        model, load = self.batch.model, self.batch.load
        values, biases = (
            3 * model.hidden * model.intermediate,
            2 * model.intermediate + model.hidden,
        )
        used = sum(size > 0 for size in load.sizes)
        experts = used * (values // 2 + values // MX_BLOCK + 2 * biases)
        return 2 * load.rows * values, experts + 4 * self.batch.tokens * model.hidden

    def race(self, device: torch.device, peers: Collection[str]) -> Race:
        model, tokens = self.batch.model, self.batch.tokens
        generator = torch.Generator(device).manual_seed(0)
        normal = functools.partial(torch.randn, generator=generator, device=device)
        x, experts = normal(tokens, model.hidden, dtype=torch.bfloat16), experts_of(model, device)
        ids = torch.tensor(self.batch.ids, dtype=torch.int32, device=device)
        weights = normal(tokens, model.top_k).softmax(1)

        def ours(w_gate_up: Tensor | Scaled, w_down: Tensor | Scaled) -> Callable[[], Tensor]:
            return lambda: gemmtune.moe(
                x,
                w_gate_up,
                w_down,
                ids,
                weights,
                activation="clamped_swiglu",
                interleaved=True,
                gate_up_bias=experts.gate_up_bias,
                down_bias=experts.down_bias,
            )

        def theirs() -> dict[str, Callable[[], Tensor]]:
            from gemmtune.bench.external.triton_kernels import mxfp4_layers  # imports Triton

            return mxfp4_layers(x, *experts, ids, weights, ALPHA, LIMIT)

        calls = {"gemmtune": ours(experts.w_gate_up, experts.w_down)}
        if "triton_kernels" in peers:
            calls |= variants_of("triton_kernels", theirs)
        if "bf16" in peers:
            calls["bf16"] = ours(in_bfloat16(experts.w_gate_up), in_bfloat16(experts.w_down))
        exact = functools.cache(lambda: exact_layer(x, experts, ids, weights))
        return Race(
            calls,
            lambda _, result: row_fault(result, exact(), TOLERANCE),
            lambda: describe_layer(calls["gemmtune"], self.tasks(), device),
            error=lambda _, result: relative_error([result], [exact()]),
        )


def cases() -> list[Case]:
    return [Mxfp4LayerCase(batch) for batch in batches(APART)]
