import statistics
import subprocess
import sys
import time

import pytest
import torch
import torch.nn.functional as F

import gemmtune
from gemmtune.core.results import Candidate
from gemmtune.kernels import registry
from gemmtune.kernels.cute import binary, counters
from gemmtune.kernels.cute.variant import variant_for
from support.kernels import KERNELS, device, site_of
from support.products import assert_near, offsets, operands, randn, reference

pytestmark = pytest.mark.gpu

NEEDS_CUTE = pytest.mark.skipif("cute.hopper" not in KERNELS, reason="needs the cute extra")
CUTE = [pytest.param(p, marks=[pytest.mark.hopper, NEEDS_CUTE]) for p in ("cute", "cute dynamic")]


@pytest.fixture(params=[None, *CUTE])
def kernel(request, monkeypatch):
    """A family to force. Most of CuTe's winners take their tiles from a counter."""
    if request.param is None:
        return None
    default = registry.default_candidate

    def scheduled(*arguments):
        config = default(*arguments).config | {"dynamic": request.param != "cute"}
        return Candidate("cute.hopper", config)

    monkeypatch.setattr(registry, "default_candidate", scheduled)
    return "cute"


def expert_layer():
    return operands("ragged_m", m=256, n=128, k=128, ends=[100, 100, 256])


def test_the_first_call_of_a_process_may_be_captured():
    code = """
import torch, gemmtune
x, w = (torch.randn(s, device="cuda", dtype=torch.bfloat16) for s in ((256, 128), (3, 128, 128)))
offs = torch.tensor([100, 100, 256], dtype=torch.int32, device="cuda")
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    grouped = gemmtune.grouped_mm(x, w.mT, offs)
    dense = gemmtune.mm(x, w[0].T)
x.normal_()
offs.copy_(torch.tensor([256, 256, 256]))
graph.replay()
for out in (grouped, dense):
    torch.testing.assert_close(out.float(), x.float() @ w[0].T.float(), rtol=0.02, atol=0.2)
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=300)


def test_a_graph_replays_with_new_offsets_and_captured_values(kernel):
    a, b, offs = expert_layer()
    bias, graph = randn(128), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = gemmtune.grouped_mm(a, b, offs, lambda acc: F.silu(acc + bias), kernel=kernel)
    bias.normal_()
    offs.copy_(offsets([0, 7, 256]))
    gemmtune.refresh()
    graph.replay()
    assert_near(out, F.silu(reference(a, b, offs) + bias))


def test_many_tiles_a_block_on_two_streams_and_in_a_graph(kernel, monkeypatch):
    monkeypatch.setattr(counters, "BATCH", 3)
    monkeypatch.setattr(counters, "_zeroed", {})
    a, b, offs = operands("ragged_m", m=9000, n=2048, k=128, ends=[100, 4000, 9000])
    expected, side, graph = reference(a, b, offs), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = gemmtune.grouped_mm(a, b, offs, kernel=kernel)
    side.wait_stream(torch.cuda.current_stream())
    outs = [captured]
    for _ in range(8):
        captured.fill_(torch.nan)
        graph.replay()
        outs.append(gemmtune.grouped_mm(a, b, offs, kernel=kernel))
        with torch.cuda.stream(side):
            outs.append(gemmtune.grouped_mm(a, b, offs, kernel=kernel))
    torch.cuda.synchronize()
    for out in outs:
        assert_near(out, expected)


@pytest.mark.hopper
def test_no_counter_lies_in_a_pool_that_its_user_may_discard(monkeypatch):
    monkeypatch.setattr(counters, "_zeroed", {})
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        theirs = torch.empty(1, device="cuda").data_ptr()
        _, ours, resets = [counters.counter_for(torch.cuda.current_device(), 0) for _ in "12"][1]
    assert not resets
    spans = [range(s["address"], s["address"] + s["total_size"]) for s in pool.snapshot()]
    assert [any(address in span for span in spans) for address in (theirs, ours)] == [True, False]


def test_no_host_sync_forward_or_backward():
    a, b, offs = expert_layer()
    leaves = a.requires_grad_(), b.requires_grad_(), randn(128, grad=True)
    torch.cuda.set_sync_debug_mode("error")
    try:
        out = gemmtune.grouped_mm(a, b, offs, lambda acc: F.silu(acc + leaves[2]))
        got = torch.autograd.grad(out.sum(), leaves)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    expected = torch.autograd.grad(F.silu(reference(a, b, offs) + leaves[2]).sum(), leaves)
    for ours, theirs in zip(got, expected, strict=True):
        assert_near(ours, theirs)


def test_no_memory_beyond_the_output():
    wide, b, offs = randn(4096, 256), expert_layer()[1], offsets([1000, 1000, 4096])
    bias = randn(128)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = gemmtune.grouped_mm(wide[:, 128:], b, offs, lambda y: F.silu(y + bias), kernel="triton")
    assert torch.cuda.max_memory_allocated() - before == out.nbytes


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("case", ["grouped", "wgrad", "dense", "3-D", "epilogue", "per_group"])
def test_host_time_is_at_most_25_us(request, kernel, case, inference):
    a, b, offs = expert_layer()
    bias, biases, w, turned, stack = randn(128), randn(3, 128), b[0], a.T, a.view(2, 128, 128)
    call = {
        "grouped": lambda: gemmtune.grouped_mm(a, b, offs, kernel=kernel),
        "wgrad": lambda: gemmtune.grouped_mm(turned, a, offs, kernel=kernel),
        "dense": lambda: gemmtune.mm(a, w, kernel=kernel),
        "3-D": lambda: gemmtune.mm(stack, w, kernel=kernel),
        "per_group": lambda: gemmtune.grouped_mm(
            a, b, offs, lambda y: F.silu(y + gemmtune.per_group(biases, offs, y)), kernel=kernel
        ),
        "epilogue": lambda: gemmtune.grouped_mm(
            a, b, offs, lambda y: F.silu(y + bias), kernel=kernel
        ),
    }[case]
    times_us = []
    with torch.inference_mode(inference):
        for _ in range(20):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(100):
                call()
            times_us.append((time.perf_counter() - start) * 1e4)
    print(f"host time, {request.node.callspec.id}: {min(times_us):.1f} us")
    assert min(times_us) <= 25


@NEEDS_CUTE
@pytest.mark.hopper
def test_a_cached_cute_kernel_loads_in_milliseconds():
    kernel, site = KERNELS["cute.hopper"], site_of("ragged_m")
    config = kernel.default(site, 4000, device())
    kernel.load(site, config, device())
    times_ms = []
    for _ in range(5):
        start = time.perf_counter()
        binary.host_function.__wrapped__(variant_for(site, config))
        times_ms.append((time.perf_counter() - start) * 1e3)
    print(f"loading a cached kernel: {statistics.median(times_ms):.1f} ms")
    assert statistics.median(times_ms) <= 50


def test_a_call_runs_on_its_tensors_device():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    a, b, offs = (tensor.to("cuda:1") for tensor in expert_layer())
    assert_near(gemmtune.grouped_mm(a, b, offs), reference(a, b, offs))
    assert torch.cuda.current_device() == 0
