import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import gemmtune
from gemmtune.core.results import Candidate
from gemmtune.kernels import registry
from gemmtune.kernels.cute import counters
from support.kernels import KERNELS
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
    monkeypatch.setattr(counters, "BATCH", 1)  # so that one is made during the capture
    monkeypatch.setattr(counters, "_unused", {})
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
    monkeypatch.setattr(counters, "_unused", {})
    monkeypatch.setattr(counters, "_rings", {})
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        theirs = torch.empty(1, device="cuda").data_ptr()
        ours = next(counters.counters_for(torch.cuda.current_device(), 0)[1])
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


def test_a_call_runs_on_its_tensors_device():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    a, b, offs = (tensor.to("cuda:1") for tensor in expert_layer())
    assert_near(gemmtune.grouped_mm(a, b, offs), reference(a, b, offs))
    assert torch.cuda.current_device() == 0
