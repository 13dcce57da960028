"""The `layer` suite: the whole expert block, from tokens and their routing to the output."""

import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

import gemmtune
from gemmtune.bench.batches import SERVED_TOKENS, Batch, batches
from gemmtune.bench.case import Case, Kind, Race, describe_layer
from gemmtune.bench.external.sonic import sonic_layer
from gemmtune.bench.external.vllm import vllm_layers
from gemmtune.bench.peers import variants_of
from gemmtune.bench.rows import row_fault
from gemmtune.core.problem import Load, Site, Task
from gemmtune.torch_compat import aten_grouped_mm
from gemmtune.workloads.experts import layer_sites
from gemmtune.workloads.models import Model

APART = {"gpt-oss-20b": (1, 64, 2048)}  # with few, wide experts, it has a mean of its own
TRAINED_TOKENS = {
    "olmoe": (4096,),
    "granite-3b": (8192,),
    "glm-4.5-air": (4096,),
    "gemma-4": (8192,),
}

# Of a row's norm. Rounding to bf16 leaves under 0.01.
TOLERANCE = 0.03
RESULTS = ("the output", "x", "w_gate_up", "w_down", "expert_weights")

Layer = Callable[..., Tensor]


def _triton_kernels_layers(*arguments: Tensor) -> dict[str, Callable[[], Tensor]]:
    from gemmtune.bench.external.triton_kernels import triton_kernels_layers  # imports Triton

    return triton_kernels_layers(*arguments)


# The peers with no backward pass. Each gives its calls by variant.
SERVING_PEERS: dict[str, Callable[..., dict[str, Callable[[], Tensor]]]] = {
    "vllm": vllm_layers,
    "triton_kernels": _triton_kernels_layers,
}


def plain_layer(x: Tensor, w_up: Tensor, w_down: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """The expert layer in plain torch, which the `compiled` peer compiles."""
    by_expert, order = ids.flatten().sort()
    experts = torch.arange(w_up.shape[0], dtype=ids.dtype, device=x.device)
    offs = torch.searchsorted(by_expert, experts, right=True, out_int32=True)
    gate, up = aten_grouped_mm(x[order // ids.shape[1]], w_up.mT, offs).chunk(2, 1)
    rows = aten_grouped_mm(silu(gate) * up, w_down.mT, offs)
    places = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=x.device))
    return (rows[places.view_as(ids)] * weights[..., None]).sum(1).to(x.dtype)


def exact_layer(
    x: Tensor, w_up: Iterable[Tensor], w_down: Iterable[Tensor], ids: Tensor, weights: Tensor
) -> Tensor:
    """The reference layer: a loop over the experts, in fp32."""
    order = ids.flatten().argsort()
    tokens = order // ids.shape[1]
    sizes = ids.flatten().bincount().tolist()
    outs = []
    for rows, first, second in zip(x.float()[tokens].split(sizes), w_up, w_down, strict=False):
        gate, up = (rows @ first.float().T).chunk(2, 1)
        outs.append((silu(gate) * up) @ second.float().T)
    terms = torch.cat(outs) * weights.flatten()[order, None]
    return torch.zeros_like(x, dtype=torch.float32).index_add(0, tokens, terms)


@dataclass
class LayerCase(Case):
    """A model's expert layer on `tokens`. A `backward` case times the forward pass too."""

    name: str
    kind: Kind
    model: Model
    tokens: int
    suite: str = "layer"

    def __post_init__(self) -> None:
        self._batch = Batch(self.model, self.tokens)

    @property
    def load(self) -> Load:
        return self._batch.load

    def regime(self) -> str:
        if self.kind == "backward":
            return "forward and backward"
        if self.model.name in APART:
            return self.model.name
        return "1 token" if self.tokens == 1 else self.kind.replace("decode", "8 to 64 tokens")

    def sites(self) -> dict[str, Site]:
        training = self.kind == "backward"
        sites = layer_sites(self.model, "bfloat16", backward=training)
        unused = "gate_up forward" if training else None
        return {name: site for name, site in sites.items() if name != unused}

    def tasks(self) -> list[Task]:
        return self._batch.tasks(self.sites())

    def work(self) -> tuple[int, int]:
        """Count the work, where only the layer's arguments, results and gradients must move."""
        expert = 3 * self.model.hidden * self.model.intermediate
        used = sum(size > 0 for size in self.load.sizes)
        flops, items = (
            2 * self.load.rows * expert,
            used * expert + 2 * self.tokens * self.model.hidden,
        )
        if self.kind == "backward":
            return 3 * flops, 2 * (2 * items + self.model.experts * expert)
        return flops, 2 * items

    def arguments(self, device: torch.device) -> list[Tensor]:
        """Make the tokens, both weights, the experts' ids and the routing weights."""
        model, generator = self.model, torch.Generator(device).manual_seed(1)

        def normal(*shape: int, std: float = 1.0) -> Tensor:
            values = torch.empty(shape, dtype=torch.bfloat16, device=device)
            return values.normal_(0.0, std, generator=generator)

        experts, hidden, inner = model.experts, model.hidden, model.intermediate
        return [
            normal(self.tokens, hidden),
            normal(experts, 2 * inner, hidden, std=hidden**-0.5),
            normal(experts, hidden, inner, std=inner**-0.5),
            torch.tensor(self._batch.ids, dtype=torch.int32, device=device),
            normal(self.tokens, model.top_k).float().softmax(1),
        ]

    def race(self, device: torch.device, peers: Collection[str]) -> Race:
        arguments = self.arguments(device)
        seed = arguments[0].roll(1, 1) if self.kind == "backward" else None
        layers: dict[str, Layer] = {"gemmtune": gemmtune.moe}
        if "compiled" in peers:
            layers["compiled"] = torch.compile(plain_layer, dynamic=False, fullgraph=True)
        if "sonic" in peers and self.kind != "decode":
            layers["sonic"] = sonic_layer
        calls: dict[str, Callable[[], Any]] = {
            name: functools.partial(step, layer, arguments, seed) for name, layer in layers.items()
        }
        for peer, build in SERVING_PEERS.items():
            if peer in peers and seed is None:
                calls |= variants_of(peer, functools.partial(build, *arguments))
        expected = functools.cache(lambda: step(exact_layer, arguments, seed))

        return Race(
            calls,
            lambda _, found: fault_in([found] if isinstance(found, Tensor) else found, expected()),
            lambda: describe_layer(calls["gemmtune"], self.tasks(), device),
            None if seed is None else lambda name: saved_bytes(layers[name], arguments),
        )


def _leaves(arguments: Sequence[Tensor]) -> list[Tensor]:
    """Make new leaves, or autograd would tie a captured call to an earlier call's stream."""
    return [tensor.detach().requires_grad_(tensor.is_floating_point()) for tensor in arguments]


def step(layer: Layer, arguments: Sequence[Tensor], seed: Tensor | None) -> list[Tensor]:
    """Run the layer. Given `seed`, the output's gradient, also return the arguments' gradients."""
    if seed is None:
        return [layer(*arguments)]
    out = layer(*(leaves := _leaves(arguments)))
    wanted = [leaf for leaf in leaves if leaf.requires_grad]
    return [out.detach(), *torch.autograd.grad(out, wanted, seed.to(out.dtype))]


def saved_bytes(layer: Layer, arguments: Sequence[Tensor]) -> int:
    """Count the bytes that autograd keeps for the backward pass, except the experts' weights."""
    kept: dict[int, torch.UntypedStorage] = {}

    def note(tensor: Tensor) -> Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        layer(*_leaves(arguments))
    weights = {weight.untyped_storage().data_ptr() for weight in arguments[1:3]}
    return sum(storage.nbytes() for address, storage in kept.items() if address not in weights)


def fault_in(results: Sequence[Tensor], expected: Sequence[Tensor]) -> str | None:
    """Describe the first result that has rows outside the tolerance, if there is one."""
    for name, found, exact in zip(RESULTS, results, expected, strict=False):
        what = name if name == RESULTS[0] else f"the gradient of {name}"
        if fault := row_fault(found, exact, TOLERANCE, what):
            return fault
    return None


def cases() -> list[Case]:
    served = [*batches(SERVED_TOKENS), *batches(APART)]
    return [
        *(LayerCase(b.name, b.kind("prefill"), b.model, b.tokens) for b in served),
        *(
            LayerCase(f"{b.name}/backward", "backward", b.model, b.tokens)
            for b in batches(TRAINED_TOKENS)
        ),
    ]
