"""Timing a job's GEMMs and expert layers beside stock torch's, after the job, on its own loads.

A fused expert layer replaces far more than its GEMMs, so it is timed whole, beside the code that
would have run: transformers' default experts or else the usual torch ops, eagerly or through
Inductor as in the job. A GEMM with an epilogue is timed beside what Inductor runs: `addmm`, or
the library's GEMM and one fused pass.

A GPU that trains runs at its power limit, so a denser kernel lowers the clock that it, and all
after it, gets. Short turns hide that: each contender would run on the clock that the other left.
So each runs alone until the clock has settled, and is timed only then.
"""

import contextlib
import functools
import itertools
import multiprocessing
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from gemmtune.core.collector import collector_paused
from gemmtune.core.epilogue_words import steps_of
from gemmtune.core.errors import UnsupportedError
from gemmtune.core.problem import Load, Site
from gemmtune.core.results import Candidate
from gemmtune.core.tally import Argument, GemmCase, Layer, LayerCase, Times, Timing
from gemmtune.core.target import LIBRARY, Device
from gemmtune.kernels.contract import Launch, Operands
from gemmtune.kernels.epilogue.evaluate import evaluate, group_of_rows
from gemmtune.kernels.moe.activations import NAMES, UNGATED
from gemmtune.runtime import reporting, winners
from gemmtune.runtime.devices import device_spec
from gemmtune.runtime.moe import custom_ops
from gemmtune.runtime.moe.fallback import activated, gated
from gemmtune.runtime.moe.plan import Options
from gemmtune.runtime.moe.tensors import Tensors
from gemmtune.runtime.sites import graph_of
from gemmtune.search.measure.timing import time_interleaved
from gemmtune.torch_compat import aten_grouped_mm
from gemmtune.workloads.inputs import make_operands

ROUNDS = 9  # of single calls
# Calls are made back to back in bursts, beside which starting and stopping are short.
GPU_BURST_S, CPU_BURST_S = 0.2, 0.02
SETTLING_BURSTS, TIMED_BURSTS = 3, 4
OUTLASTS_HOST_US = 300.0  # a longer call takes the GPU more time than the host takes to launch it

Call = Callable[[], object]
Forward = Callable[[Tensors], Tensor]


class Timer:
    """Times cases on one device, with the winners that are served now."""

    def open(self, name: str) -> Device:
        """Take the device `auto`, `cpu` or `cuda:N`, and return its model."""
        warnings.simplefilter("ignore")  # the job has had torch's and transformers' already
        # This process is killed when it is done. Under another method, tqdm's lock would leak.
        multiprocessing.set_start_method("fork", force=True)
        if name == "auto":
            name = "cuda:0" if torch.cuda.is_available() else "cpu"
        self._device = torch.device(name)
        if self._device.type == "cuda":
            self._device = torch.device("cuda", self._device.index or 0)
            torch.cuda.set_device(self._device)
        return device_spec(self._device)

    def time(self, case: GemmCase | LayerCase, loads: Sequence[Load], sustained: bool) -> Timing:
        """Time a case on these loads, which count alike. Unless `sustained`, only briefly."""
        rows = statistics.mean(load.rows for load in loads)
        with reporting.muted():
            if isinstance(case, GemmCase):
                candidate, _ = winners.choice_for(case.site, case.bucket, self._device, case.family)
                gemm = _time_gemm(case, candidate, loads, self._device, sustained)
                return Timing(rows, (candidate,), gemm)
            with _candidates_run() as ran:
                times = _time_layer(case, loads, self._device)
            return Timing(rows, tuple(ran), *times)


@contextlib.contextmanager
def _candidates_run() -> Iterator[dict[Candidate, None]]:
    ran: dict[Candidate, None] = {}

    def note(launch_for: Any, site: Site, rows: int, device: torch.device, family: Any) -> Launch:
        ran[winners.choice_for(site, rows, device, family)[0]] = None
        return launch_for(site, rows, device, family)

    with winners.launch_hook(note):
        yield ran


def _time_gemm(
    case: GemmCase,
    candidate: Candidate,
    loads: Sequence[Load],
    device: torch.device,
    sustained: bool,
) -> Times:
    site = case.site
    launches = [winners.launch_for(site, case.bucket, device, case.family)]
    is_stock = candidate.family == LIBRARY and device.type == "cuda" and not _is_addmm(site)
    if not is_stock and (stock := _stock_launch(case, device)):
        launches.append(stock)
    inputs = [make_operands(site, loads[0], device)]
    inputs += [make_operands(site, load, device, share=inputs[0]) for load in loads[1:]]

    def run(launch: Launch, turns: Iterator[Operands]) -> None:
        launch(next(turns), torch.empty_strided)

    runs = [functools.partial(run, launch, itertools.cycle(inputs)) for launch in launches]
    ours_us, *theirs_us = _device_us(runs, len(inputs), device, sustained and len(runs) > 1)
    return Times(ours_us, ours_us if is_stock else next(iter(theirs_us), None))


def _stock_launch(case: GemmCase, device: torch.device) -> Launch | None:
    site = case.site
    is_plain = not (site.epilogue or site.top_k or site.b_pair or site.scaled)
    if is_plain and site.dtype == site.product_dtype and site.aligned:
        return _in_torch
    if _is_addmm(site):
        return _addmm
    try:
        return winners.launch_for(site, case.bucket, device, LIBRARY)
    except UnsupportedError:
        return None


def _in_torch(operands: Operands, allocate: object) -> list[Tensor]:
    a, b, offs = operands[:3]
    return [a @ b if offs is None else aten_grouped_mm(a, b, offs)]


def _is_addmm(site: Site) -> bool:
    """Whether the site only adds a tensor, which cuBLAS does without a pass of its own."""
    graph = site.graph
    dtypes = [it.dtype for it in graph.captures] + [it.dtype for it in graph.outputs]
    is_plain = site.form == "dense" and not site.scaled and dtypes == [site.dtype] * 2
    return is_plain and steps_of(graph) in (("bias",), ("residual",))


def _addmm(operands: Operands, allocate: object) -> list[Tensor]:
    return [torch.addmm(operands.captures[0].squeeze(0), operands.a, operands.b)]


def _time_layer(
    case: LayerCase, loads: Sequence[Load], device: torch.device
) -> tuple[Times, Times | None]:
    """The times of the forward pass and, if the job ran one, of the backward pass."""
    layer = case.layer
    options = Options(
        layer.activation, list(layer.scalars), layer.interleaved, layer.family, layer.ep_size
    )
    calls = _layer_calls(case, loads, device)
    has_padding = any(load.live_rows < load.rows for load in loads)
    forwards: list[Forward] = [
        functools.partial(custom_ops.layer, options=options),
        _stock(layer, calls[0][0], has_padding),
    ]
    if case.compiled:
        torch.compiler.reset()
        varies = len({load.rows for load in loads}) > 1
        forwards[1] = torch.compile(forwards[1], dynamic=None if varies else False)

    def run(forward: Forward, backward: bool, turns: Iterator[tuple[Tensors, Tensor]]) -> None:
        t, grad = next(turns)
        with torch.set_grad_enabled(case.training):
            out = forward(t)
        if backward:
            out.backward(grad)  # which includes any copy that `.grad` takes
            for tensor in t:
                if tensor is not None:
                    tensor.grad = None

    runs = [
        functools.partial(run, forward, backward, itertools.cycle(calls))
        for backward in ((False, True) if case.needs else (False,))
        for forward in forwards
    ]
    for call in runs:
        for _ in calls:  # compiles, and fills the allocator's cache
            call()
    if case.replayed:
        ours_us, stock_us, *both_us = _device_us(runs, len(calls), device, True)
    else:
        ours_us, stock_us, *both_us = (_sustained_us(call, len(calls), device) for call in runs)
    if not both_us:
        return Times(ours_us, stock_us), None
    return Times(ours_us, stock_us), Times(both_us[0] - ours_us, both_us[1] - stock_us)


def _device_us(
    calls: Sequence[Call], cycle: int, device: torch.device, sustained: bool
) -> list[float]:
    """Each call's mean time over its `cycle` of loads, without the host's."""
    rounds = ROUNDS if device.type == "cuda" else TIMED_BURSTS
    times_us = [
        statistics.mean(statistics.median(samples_us[load::cycle]) for load in range(cycle))
        for samples_us in time_interleaved(calls, rounds * cycle, device)
    ]
    if sustained and device.type == "cuda" and min(times_us) > OUTLASTS_HOST_US:
        return [_sustained_us(call, cycle, device) for call in calls]
    return times_us


def _sustained_us(call: Call, cycle: int, device: torch.device) -> float:
    """A call's time when it is made over and over, so that the slower of host and GPU counts."""

    def burst_us(length: int) -> float:
        with collector_paused():
            _wait_for(device)
            start_s = time.perf_counter()
            for _ in range(length):
                call()
            _wait_for(device)
            return (time.perf_counter() - start_s) * 1e6 / length

    burst_s, settling = (
        (GPU_BURST_S, SETTLING_BURSTS) if device.type == "cuda" else (CPU_BURST_S, 0)
    )
    length = cycle * max(1, round(burst_s * 1e6 / cycle / burst_us(cycle)))
    bursts_us = [burst_us(length) for _ in range(settling + TIMED_BURSTS)]
    return statistics.median(bursts_us[settling:])


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _layer_calls(
    case: LayerCase, loads: Sequence[Load], device: torch.device
) -> list[tuple[Tensors, Tensor]]:
    """For each load, the layer's random arguments and its output's gradient. Weights are shared."""
    torch.manual_seed(0)
    layer = case.layer
    needs = case.needs or (("x", "w_gate_up", "w_up", "w_down") if case.training else ())

    def random(it: Argument, tokens: int) -> Tensor:
        shape = [it.shape[0] or tokens, *it.shape[1:]]
        if it.transposed:
            shape[1:] = reversed(shape[1:])
        tensor = torch.empty(shape, dtype=getattr(torch, it.dtype), device=device)
        tensor.normal_(0, it.shape[-1] ** -0.5 if len(shape) == 3 else 1)
        return (tensor.mT if it.transposed else tensor).requires_grad_(it.name in needs)

    floats = [it for it in layer.arguments if it.name not in ("expert_ids", "offs")]
    weights = {it.name: random(it, 0) for it in floats if it.shape[0]}
    ids, calls = layer.argument("expert_ids"), []
    for load in loads:
        tokens = load.rows // ids.shape[1] if ids else load.rows
        given = weights | {it.name: random(it, tokens) for it in floats if not it.shape[0]}
        if ids:
            # An id past the last expert is how expert parallelism marks another rank's.
            sizes = torch.tensor([*load.sizes, load.rows - load.live_rows], device=device)
            chosen = torch.repeat_interleave(sizes)[torch.randperm(load.rows, device=device)]
            given["expert_ids"] = chosen.view(tokens, -1).to(getattr(torch, ids.dtype))
        else:
            given["offs"] = torch.tensor(load.offsets, dtype=torch.int32, device=device)
        t = Tensors._make(map(given.get, Tensors._fields))
        calls.append((t, torch.randn_like(t.x)))
    return calls


def _activation(layer: Layer) -> Callable[[Tensor], Tensor]:
    if layer.activation in NAMES:
        return functools.partial(activated, name=layer.activation, interleaved=layer.interleaved)
    graph = graph_of(layer.activation)
    # In the product's dtype, as the user's own function would compute it.
    return lambda h: evaluate(graph, h, (), layer.scalars)[0]


def _stock(layer: Layer, weights: Tensors, has_padding: bool) -> Forward:
    """What would run in the layer's place, on calls that have these weights."""
    if layer.in_transformers:
        return _in_transformers(layer, weights, has_padding)
    return functools.partial(_in_torch_ops, layer.activation, _activation(layer), has_padding)


def _in_transformers(layer: Layer, weights: Tensors, has_padding: bool) -> Forward:
    """The installed transformers' default experts, on a module that is like the job's."""
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, use_experts_implementation

    first, activation = layer.arguments[1], _activation(layer)
    is_named = layer.activation in NAMES
    has_gate = (
        layer.activation not in UNGATED if is_named else bool(graph_of(layer.activation).gate)
    )
    up = "gate_up_proj" if has_gate else "up_proj"

    @use_experts_implementation(
        is_concatenated=not layer.interleaved,
        is_transposed=first.transposed,
        has_bias=layer.argument("down_bias") is not None,
        has_gate=has_gate,
    )
    class Experts(torch.nn.Module):
        def __init__(self, config: object) -> None:
            super().__init__()
            self.num_experts, self.act_fn = first.shape[0], activation

        def _apply_gate(self, product: Tensor) -> Tensor:
            return activation(product)

    default = "auto" if "auto" in ALL_EXPERTS_FUNCTIONS else "grouped_mm"
    experts = Experts(SimpleNamespace(_experts_implementation=default))
    stored = [w.mT if first.transposed else w for w in (weights.w_gate_up, weights.w_down)]
    names = up, "down_proj", f"{up}_bias", "down_proj_bias", "_is_expert_parallel"
    values = *stored, weights.gate_up_bias, weights.down_bias, has_padding
    vars(experts).update(zip(names, values, strict=True))
    return lambda t: experts(t.x, t.expert_ids, t.expert_weights)


def _in_torch_ops(
    name: str, activation: Callable[[Tensor], Tensor], has_padding: bool, t: Tensors
) -> Tensor:
    """The layer as it is usually written, with masks only if some rows belong to no expert."""
    rows, offs, order = t.x, t.offs, None
    if t.expert_ids is not None:
        ids, order = t.expert_ids.flatten().sort()
        experts = torch.arange(t.w_down.shape[0], dtype=ids.dtype, device=ids.device)
        offs = torch.searchsorted(ids, experts, right=True, out_int32=True)
        rows = t.x[order // t.expert_ids.shape[1]]
    assert offs is not None

    def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        out = aten_grouped_mm(inputs, weight.mT, offs)
        return out if bias is None else out + bias[group_of_rows(offs, out.shape[0])]

    if t.w_up is None:
        inner = activation(linear(rows, t.w_gate_up, t.gate_up_bias))
    else:
        biases = (None, None) if t.gate_up_bias is None else t.gate_up_bias.chunk(2, 1)
        gate, up = linear(rows, t.w_gate_up, biases[0]), linear(rows, t.w_up, biases[1])
        inner = gated(gate, up, name) if name in NAMES else activation(torch.cat([gate, up], 1))
    y = linear(inner, t.w_down, t.down_bias)
    if t.expert_weights is None:
        return y
    if order is None:
        return y * t.expert_weights[:, None].to(y.dtype)
    if has_padding:
        y = y.where(torch.arange(y.shape[0], device=y.device)[:, None] < offs[-1], 0)
    choices = y[order.argsort()].unflatten(0, t.expert_weights.shape)
    return (choices * t.expert_weights[..., None].to(y.dtype)).sum(1)
