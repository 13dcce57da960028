"""The `fp8` suite: the expert layer on block-scaled FP8 weights, against vLLM's."""

import functools
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import gemmtune
from gemmtune.bench.batches import SERVED_TOKENS, Batch, batches
from gemmtune.bench.case import Case, Race, describe_layer
from gemmtune.bench.external.vllm import vllm_layers
from gemmtune.bench.layer import exact_layer
from gemmtune.bench.peers import variants_of
from gemmtune.bench.rows import relative_error, row_fault
from gemmtune.core.problem import Load, Site, Task
from gemmtune.core.scaling import Scaling
from gemmtune.runtime.moe.plan import Options
from gemmtune.runtime.moe.sites import sites_of
from gemmtune.runtime.moe.tensors import taken_apart
from gemmtune.runtime.scaled import Scaled
from gemmtune.workloads.inputs import make_operands
from gemmtune.workloads.models import Model

BLOCK = 128
# Of a row's norm. Rounding to e4m3 loses 2.6%: of the gate, of the up projection and of their
# product, which comes to under 5%.
TOLERANCE = 0.08


def block_scaled_sites(model: Model) -> tuple[Site, Site]:
    """The sites of the model's two products with no epilogue, on rows that are already gathered."""
    scalings: dict[str, Any] = {"a_scaling": Scaling(1, BLOCK), "b_scaling": Scaling(BLOCK, BLOCK)}
    first, second = (
        Site("ragged_m", "float8_e4m3fn", None, n, k, model.experts, **scalings)
        for n, k in ((2 * model.intermediate, model.hidden), (model.hidden, model.intermediate))
    )
    return first, second


@functools.lru_cache(maxsize=1)  # a model's cases are neighbours
def weights_of(model: Model, device: torch.device) -> tuple[Scaled, Scaled]:
    """Random `w_gate_up` and `w_down`, laid out as a checkpoint holds them."""
    load = Load(1, (1, *[0] * (model.experts - 1)))
    stacks = []
    for seed, site in enumerate(block_scaled_sites(model), 1):
        operands = make_operands(site, load, device, seed)
        assert operands.b_scale is not None
        stacks.append(Scaled(operands.b.mT, operands.b_scale.mT))
    return stacks[0], stacks[1]


def layer_arguments(
    batch: Batch, device: torch.device
) -> tuple[Tensor, Scaled, Scaled, Tensor, Tensor]:
    """Make the tokens, both weights, the experts' ids and the routing weights."""
    model, generator = batch.model, torch.Generator(device).manual_seed(0)
    normal = functools.partial(torch.randn, generator=generator, device=device)
    return (
        normal(batch.tokens, model.hidden, dtype=torch.bfloat16),
        *weights_of(model, device),
        torch.tensor(batch.ids, dtype=torch.int32, device=device),
        normal(batch.tokens, model.top_k).softmax(1),
    )


def layer_tasks(batch: Batch) -> list[Task]:
    """The tasks of the layer's two GEMMs, which it names when it is run on meta tensors."""
    model, empty = batch.model, functools.partial(torch.empty, device="meta")
    w_gate_up, w_down = (
        gemmtune.quantise(empty(model.experts, site.n, site.k), (BLOCK, BLOCK))
        for site in block_scaled_sites(model)
    )
    x, weights = empty(batch.tokens, model.hidden, dtype=torch.bfloat16), empty(batch.ids.shape)
    call = taken_apart(x, w_gate_up, w_down, weights, None, None, weights.int(), None)
    sites = sites_of(call, Options("swiglu", [], False, None), saving=False)
    return batch.tasks(dict(zip(("fused gate_up", "down"), sites, strict=True)))


@dataclass
class Fp8LayerCase(Case):
    """A model's expert layer, from bfloat16 tokens to bfloat16 results."""

    batch: Batch
    suite: str = "fp8"
    is_fp8 = True

    def __post_init__(self) -> None:
        self.name, self.kind = self.batch.name, self.batch.kind("prefill")

    def tasks(self) -> list[Task]:
        return layer_tasks(self.batch)

    def work(self) -> tuple[int, int]:
        """Count the work, where only the used weights, their scales, `x` and the result move."""
        model, load = self.batch.model, self.batch.load
        expert = 3 * model.hidden * model.intermediate
        used = sum(size > 0 for size in load.sizes)
        weights = used * (expert + 4 * expert // BLOCK**2)
        return 2 * load.rows * expert, weights + 4 * self.batch.tokens * model.hidden

    def race(self, device: torch.device, peers: Collection[str]) -> Race:
        arguments = x, w_gate_up, w_down, ids, weights = layer_arguments(self.batch, device)
        calls = {"gemmtune": lambda: gemmtune.moe(*arguments)}
        if "vllm" in peers:
            calls |= variants_of("vllm", lambda: vllm_layers(*arguments))

        @functools.cache
        def exact() -> Tensor:
            first, second = (map(_dequantised, w.values, w.scale) for w in (w_gate_up, w_down))
            return exact_layer(x, first, second, ids, weights)

        return Race(
            calls,
            lambda _, result: row_fault(result, exact(), TOLERANCE),
            lambda: describe_layer(calls["gemmtune"], self.tasks(), device),
            error=lambda _, result: relative_error([result], [exact()]),
        )


def _dequantised(values: Tensor, scale: Tensor) -> Tensor:
    return Scaled(values, scale).dequantise()


def cases() -> list[Case]:
    return [Fp8LayerCase(batch) for batch in batches(SERVED_TOKENS)]
