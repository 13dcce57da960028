"""A stand-in for an engine's worker, which starts a model of expert layers as vLLM does.

It runs the largest batch once, to size its cache. Then, from the largest capture size down and in
one pool, it warms up and captures a graph for each layer, and then one for the whole model. It
reads its settings as JSON, and prints its figures so. gemmtune's layer is imported only when a
plugin would import it, so that the time counts.
"""

import contextlib
import json
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

BLOCK = 128
LARGEST_BATCH = 8192
STEPS = 50
_APART = 1024  # elements between two layers' weights, which overlap so that any number fit


class Settings(NamedTuple):
    """One rank's layer, how many the model has, and whether the plugin runs them."""

    experts: int
    hidden: int
    inner: int
    top_k: int
    is_fp8: bool
    ep: int
    sizes: Sequence[int]
    layers: int
    has_plugin: bool


class Figures(NamedTuple):
    ready_at_s: float  # by the monotonic clock, which processes share
    stages_s: dict[str, float]
    memory_mib: dict[str, float]
    step_us: float  # the host's time to replay a graph for each layer


Layer = Callable[[Tensor, Tensor, Tensor], Tensor]


def make_weights(it: Settings, n: int, k: int) -> list[tuple[Tensor, Tensor | None]]:
    """Each layer's values, and their scales if they are FP8."""
    size = it.experts * n * k
    memory = torch.empty(size + _APART * it.layers, dtype=torch.bfloat16, device="cuda")
    memory.normal_(0.0, 1.0 if it.is_fp8 else k**-0.5)
    memory = memory.to(torch.float8_e4m3fn) if it.is_fp8 else memory
    scale = torch.full((it.experts, n // BLOCK, k // BLOCK), k**-0.5, device="cuda")
    values = (memory[layer * _APART :][:size].view(-1, n, k) for layer in range(it.layers))
    return [(each, scale.clone() if it.is_fp8 else None) for each in values]


def make_layer(it: Settings, first: Any, second: Any, expert_map: Tensor | None) -> Layer:
    """vLLM's layer on these weights, in the config of its rule, behind the plugin if that is on."""
    from gemmtune.bench.external.vllm import vllm_configs, vllm_layer
    from gemmtune.runtime.scaled import joined

    def stock(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        config = vllm_configs(len(x), it.experts, it.inner, it.hidden, it.top_k, it.is_fp8)["rule"]
        return vllm_layer(config, x, joined(*first), joined(*second), ids, weights, expert_map)

    if not it.has_plugin:
        return stock
    from gemmtune.integrations.serving.guard import try_experts
    from gemmtune.integrations.serving.layer import Experts

    def ours(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        experts = Experts(
            first[0],
            second[0],
            gate_up_scale=first[1],
            down_scale=second[1],
            block=(BLOCK, BLOCK) if it.is_fp8 else None,
            expert_map=expert_map,
            ep_size=it.ep,
        )
        out = try_experts("vLLM", experts, x, ids, weights, stock, torch.empty_like(x))
        if out is None:
            sys.exit("the plugin left the layer to vLLM, so nothing was measured")
        return out

    return ours


def capture(layers: Sequence[Layer], batch: Sequence[Tensor], pool: Any) -> torch.cuda.CUDAGraph:
    (graph := torch.cuda.CUDAGraph()).capture_begin(pool)
    for layer in layers:
        layer(*batch)
    graph.capture_end()
    return graph


def outside_torch_bytes() -> int:
    """The device memory that holds code, graphs and the context, of this process and any other."""
    free, total = torch.cuda.mem_get_info()
    return total - free - torch.cuda.memory_reserved()


def start(it: Settings) -> Figures:
    stages_s, last_s = dict[str, float](), time.monotonic()

    def end_stage(name: str) -> None:
        nonlocal last_s
        torch.cuda.synchronize()
        stages_s[name], last_s = time.monotonic() - last_s, time.monotonic()

    stacks = make_weights(it, 2 * it.inner, it.hidden), make_weights(it, it.hidden, it.inner)
    every = torch.arange(it.experts * it.ep, dtype=torch.int32, device="cuda")
    expert_map = every.where(every < it.experts, -1) if it.ep > 1 else None
    x = torch.zeros(LARGEST_BATCH, it.hidden, dtype=torch.bfloat16, device="cuda")
    ids = every[:: it.ep][: it.top_k].repeat(LARGEST_BATCH, 1)  # made-up tokens are all alike
    buffers = x, ids, torch.ones_like(ids, dtype=torch.float32)
    end_stage("weights")
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated(), torch.cuda.memory_reserved(), outside_torch_bytes()

    warm_up = contextlib.ExitStack()
    if it.has_plugin:
        from gemmtune.integrations.serving.switch import take_over_process
        from gemmtune.runtime.sampling import warming_up

        take_over_process()
        warm_up.enter_context(warming_up())
    layers = [make_layer(it, *both, expert_map) for both in zip(*stacks, strict=True)]
    end_stage("imports")
    for layer in layers:
        layer(*buffers)
    end_stage("largest batch")
    peak = torch.cuda.max_memory_allocated()

    graphs, pool = {}, torch.cuda.graph_pool_handle()
    with torch.cuda.stream(torch.cuda.Stream()):
        for pieces in ([[layer] for layer in layers], [layers]):
            for tokens in sorted(it.sizes, reverse=True):
                batch = [buffer[:tokens] for buffer in buffers]
                for layer in layers:
                    layer(*batch)
                graphs[len(pieces), tokens] = [capture(piece, batch, pool) for piece in pieces]
    end_stage("graphs")
    warm_up.close()

    step_us = median_step_us(graphs[len(layers), min(it.sizes)])
    torch.cuda.empty_cache()
    memory = {
        "peak at the largest batch": peak - before[0],
        "tensors kept": torch.cuda.memory_allocated() - before[0],
        "the graphs' pool": torch.cuda.memory_reserved() - before[1],
        "code and graphs": outside_torch_bytes() - before[2],
    }
    return Figures(last_s, stages_s, {name: size / 2**20 for name, size in memory.items()}, step_us)


def median_step_us(graphs: Sequence[torch.cuda.CUDAGraph]) -> float:
    times_s = []
    for _ in range(STEPS):
        start_s = time.perf_counter()
        for graph in graphs:
            graph.replay()
        times_s.append(time.perf_counter() - start_s)
        torch.cuda.synchronize()
    return 1e6 * sorted(times_s)[STEPS // 2]


if __name__ == "__main__":
    with torch.inference_mode():
        print(json.dumps(start(Settings(*json.loads(sys.argv[1])))), flush=True)
