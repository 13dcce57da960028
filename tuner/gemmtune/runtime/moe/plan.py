"""The layer's plan: its epilogues and kernels, which are worked out once for a call's metadata."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmtune.core.epilogue import FINE, Epilogue
from gemmtune.core.errors import UnsupportedError
from gemmtune.core.keys import canonical_json
from gemmtune.core.target import Device
from gemmtune.kernels.layout import DTYPE_NAMES
from gemmtune.kernels.moe import graphs, permute
from gemmtune.kernels.moe.activations import NAMES, named_activation
from gemmtune.kernels.moe.quantise import (
    Quantiser,
    QuantisingRouter,
    quantise_entry,
    quantise_in_torch,
    quantising_route_entries,
)
from gemmtune.kernels.moe.sort import Router, route_entries, route_in_torch
from gemmtune.kernels.tl.binary import builds_for
from gemmtune.kernels.tl.signature import Entry
from gemmtune.runtime import async_compile
from gemmtune.runtime.devices import device_spec, loading_on, runs_triton
from gemmtune.runtime.launch import SiteFacts, graph_for, run
from gemmtune.runtime.moe.checks import check_pair_is_gated, check_types, checked_rows
from gemmtune.runtime.moe.tensors import USUAL, Tensors, down_of, gate_up_of, input_block

MAX_PLANS = 1024


class Options(NamedTuple):
    """The op's arguments that are not tensors, in its order. `ep_size` is its last argument."""

    activation: str  # a name, or a graph's JSON
    scalars: Sequence[float]  # the graph's
    interleaved: bool
    kernel: str | None  # the forced family
    ep_size: int = 1  # about one id in this many names an expert here


@dataclass(frozen=True)
class PermuteKernels:
    """The kernels between the GEMMs, as `kernels/moe/permute.py` describes them.

    `route` takes the ids, and gives the offsets and the routing. For quantised weights it takes
    the tokens too, and also gives their values and scales.
    """

    route: Callable[..., tuple[Any, ...]]
    gather: Callable[..., None]
    invert: Callable[..., None]
    combine: Callable[..., None]
    combine_with_sums: Callable[..., None]


@dataclass(frozen=True)
class LayerPlan:
    """A layer's epilogues as JSON, and its kernels, for any token count."""

    up: str
    up_saving: str
    down: str
    gradient: str
    moves: PermuteKernels | None  # `None` if the rows are already grouped
    quantise: Callable[[Tensor], tuple[Tensor, Tensor]] | None  # of those rows, if needed
    gpu: int | None
    multiply: Callable[..., list[Tensor]] = run


@functools.lru_cache(maxsize=MAX_PLANS)
def activation_graph(
    text: str, interleaved: bool, dtype: torch.dtype, to_differentiate: bool = False
) -> Epilogue:
    """The graph of a named or traced activation. It must be pointwise."""
    if text in NAMES:
        return named_activation(text, interleaved, DTYPE_NAMES[dtype], to_differentiate)
    graph = graph_for(text, dtype)
    output, *others = graph.outputs
    shaped = graph.reach != FINE or output.grain != FINE or output.halves or output.blocked
    uses_rows = any(node.op == "rows" for node in graph.nodes)
    if shaped or others or uses_rows or graph.captures or output.dtype == "bool":
        raise UnsupportedError(
            "activation is not pointwise in the product, or in its two halves: use grouped_mm"
        )
    return graph


def checked_call(t: Tensors, options: Options) -> int:
    """Check a call, and return its GEMMs' row count."""
    check_types(t)
    activation = activation_graph(options.activation, options.interleaved, t.x.dtype)
    if t.w_up is not None:
        check_pair_is_gated(activation.gate == "concatenated")
    return checked_rows(t, activation.gate is not None)


_plans: dict[Any, LayerPlan] = {}


def plan_for(t: Tensors, options: Options) -> LayerPlan:
    """The plan for a call, which is made and checked the first time that its metadata is seen."""
    x, w_first, w_down, weights, up_bias, down_bias, ids, offs = t[:USUAL]
    fixed: tuple[Any, ...] = w_first, w_down, up_bias, down_bias, offs
    if t.w_up is not None or t.gate_up_scale is not None or t.down_scale is not None:
        fixed += t[USUAL:]
    key: Any = (options.activation, options.interleaved, options.kernel, options.ep_size)
    try:
        tokens = t.x.shape[:1]
        for tensor in (x, weights, ids):
            if tensor is not None:
                shape = tensor.shape
                key += (shape[:1] == tokens, len(shape), shape[1:], tensor.layout)
            key += (None,) if tensor is None else (tensor.dtype, tensor.device)
        for tensor in fixed:
            if tensor is not None:
                key += (tensor.shape, tensor.stride(), tensor.layout)
            key += (None,) if tensor is None else (tensor.dtype, tensor.device)
    except RuntimeError:  # a tensor is sparse or nested, as the checks will say
        return new_plan(t, options)
    if (plan := _plans.get(key)) is None:
        if len(_plans) >= MAX_PLANS:
            _plans.clear()
        plan = _plans[key] = new_plan(t, options)
    return plan


def new_plan(t: Tensors, options: Options) -> LayerPlan:
    checked_call(t, options)
    text, interleaved = options.activation, options.interleaved
    x, ids, weights = t.x, t.expert_ids, t.expert_weights
    activation, dtype = activation_graph(text, interleaved, x.dtype), DTYPE_NAMES[x.dtype]
    block, inner_block = input_block(gate_up_of(t)), input_block(down_of(t))
    tokens, moves, quantise = _tokens(t), None, None
    if tokens.top_k and (block or ids is not None) and not x.is_meta:
        in_torch = not runs_triton(x.device, options.kernel)
        if x.is_cuda and not in_torch:
            spec = device_spec(x.device)
            builds = builds_for(permute_entries(t, spec), spec)
            for error in async_compile.wait_for(builds, "the expert layer's routing").values():
                raise error
        if ids is None or weights is None:
            quantise = _quantiser(tokens, block, x.device, in_torch)
        else:
            moves = _permute_kernels(
                tokens, len(t.w_down), ids.dtype, weights.dtype, block, x.device, in_torch
            )
    biased, weighted = t.gate_up_bias is not None, weights is not None
    down = graphs.down_graph(
        dtype, t.down_bias is not None, weighted and ids is None, inner_block > 0
    )
    return LayerPlan(
        canonical_json(graphs.up_graph(activation, dtype, biased, False, inner_block)),
        canonical_json(graphs.up_graph(activation, dtype, biased, True, inner_block)),
        canonical_json(down) if down else "",
        canonical_json(
            graphs.gradient_graph(
                activation_graph(text, interleaved, x.dtype, True), dtype, weighted, ids is not None
            )
        ),
        moves,
        quantise,
        x.get_device() if x.is_cuda else None,
        functools.partial(run, facts=SiteFacts(options.ep_size)) if options.ep_size > 1 else run,
    )


def permute_entries(t: Tensors, spec: Device) -> list[Entry]:
    """Every Triton kernel that the layer runs between its GEMMs, to be compiled together."""
    tokens, ids, weights = _tokens(t), t.expert_ids, t.expert_weights
    block, experts = input_block(gate_up_of(t)), len(t.w_down)
    if ids is None or weights is None:
        return [quantise_entry(tokens, block, spec)] if block else []
    if not tokens.top_k:
        return []
    if block:
        routing = quantising_route_entries(ids.dtype, experts, tokens, block, spec)
    else:
        routing = route_entries(ids.dtype, experts, spec)
    return routing + _move_entries(tokens, weights.dtype, spec)


def _tokens(t: Tensors) -> permute.Tokens:
    """The layout of the tokens. Rows that are already grouped count as one choice each."""
    top_k = 1 if t.expert_ids is None else t.expert_ids.shape[1]
    return permute.Tokens(DTYPE_NAMES[t.x.dtype], t.x.shape[1], top_k)


def _move_entries(tokens: permute.Tokens, weight_dtype: torch.dtype, spec: Device) -> list[Entry]:
    weights = DTYPE_NAMES[weight_dtype]
    return [
        permute.gather_entry(tokens, spec),
        permute.invert_entry(tokens, spec, weights),
        permute.combine_entry(tokens, spec, weights=weights, sums=None),
        permute.combine_entry(tokens, spec, weights=None, sums=weights),
    ]


@functools.lru_cache(maxsize=MAX_PLANS)
def _permute_kernels(
    tokens: permute.Tokens,
    experts: int,
    id_dtype: torch.dtype,
    weight_dtype: torch.dtype,
    block: int,
    device: torch.device,
    in_torch: bool,
) -> PermuteKernels:
    """Load the kernels that move rows, or take torch's ops for them.

    With a `block`, routing quantises the tokens too.
    """
    if in_torch:

        def route(ids: Tensor, *x: Tensor) -> tuple[Any, ...]:
            return *route_in_torch(ids, experts), *(quantise_in_torch(x[0], block) if x else ())

        return PermuteKernels(
            route, permute.gather_in_torch, permute.invert_in_torch, *[permute.combine_in_torch] * 2
        )
    spec = device_spec(device)
    gather, invert, *combines = _move_entries(tokens, weight_dtype, spec)
    with loading_on(device):
        router = (
            QuantisingRouter(id_dtype, experts, tokens, block, spec)
            if block
            else Router(id_dtype, experts, spec)
        )
        return PermuteKernels(
            router,
            permute.Move(gather, spec),
            permute.Invert(invert, spec),
            *(permute.Move(entry, spec) for entry in combines),
        )


@functools.lru_cache(maxsize=MAX_PLANS)
def _quantiser(
    tokens: permute.Tokens, block: int, device: torch.device, in_torch: bool
) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    """Load the kernel that quantises rows which are already grouped, or take torch's ops."""
    if in_torch:
        return functools.partial(quantise_in_torch, block=block)
    with loading_on(device):
        return Quantiser(tokens, block, device_spec(device))
