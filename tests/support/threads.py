"""Calls of every family from other threads and contexts, on a GPU.

It is a program, since a fault here can abort the process. Its argument is a JSON list of scenarios,
each with a family, and it prints the outcome of each.
"""

import ctypes
import json
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import gemmtune
from gemmtune.core.errors import LaunchError
from gemmtune.core.problem import Site
from gemmtune.kernels import registry
from gemmtune.kernels.contract import Operands
from gemmtune.kernels.cuda import current_context, driver, primary_context
from gemmtune.runtime.devices import device_spec
from support import user_kernels
from support.products import assert_near, operands, randn, reference

ROWS = 32_768
ENDS = [4096, 4096, 9000, 20_000, ROWS]
KEPT = []


def call_of(family):
    """A function that returns a list of tensors."""
    if family == "user":
        a, b = randn(256, 128, dtype=torch.float16), randn(128, 128, dtype=torch.float16)
        return lambda: [user_kernels.matmul(a, b)]
    if family == "moe":
        x, up, down = randn(512, 256), randn(8, 256, 256) / 16, randn(8, 256, 128) / 16
        ids, weights = torch.rand(512, 8, device="cuda").topk(2).indices, randn(512, 2)
        return lambda: [gemmtune.moe(x, up, down, ids, weights)]
    a, b, offs = operands("ragged_m", m=ROWS, n=1024, k=512, ends=ENDS)
    if family == "cute dynamic":
        site, model = (
            Site("ragged_m", "bfloat16", None, 1024, 512, len(ENDS)),
            device_spec(a.device),
        )
        config = registry.default_candidate(site, ROWS, model, "cute").config | {"dynamic": True}
        launch = registry.kernel_named("cute.hopper").load(site, config, model)
        return lambda: launch(Operands(a, b, offs), torch.empty_strided)
    if family == "library":  # with the kernel that finishes its product
        return lambda: [gemmtune.grouped_mm(a, b, offs, F.relu, kernel=family)]
    assert_near(gemmtune.grouped_mm(a, b, offs, kernel=family), reference(a, b, offs))
    return lambda: [gemmtune.grouped_mm(a, b, offs, kernel=family)]


def warm(call):
    """The result, with a free block left for each allocation, so that none needs the driver."""
    expected = call()
    call()
    torch.cuda.synchronize()
    return expected


def assert_same(got, expected):
    torch.cuda.synchronize()
    assert all(torch.equal(x, y) for x, y in zip(got, expected, strict=True))


def new_thread(family):
    call = call_of(family)
    expected = warm(call)

    def run():
        return current_context(), call(), current_context()

    with ThreadPoolExecutor(1) as pool:
        before, got, after = pool.submit(run).result()
    assert (before, after) == (None, primary_context(0))
    assert_same(got, expected)
    del got
    with ThreadPoolExecutor(4) as pool:
        for got in pool.map(lambda _: call(), range(8)):
            assert_same(got, expected)


def drop_context(*_):
    driver().cuCtxSetCurrent(None)


def autograd_thread(family):
    """The call is the first thing that autograd's thread does, with no context, as at its start."""
    call, results = call_of(family), []
    expected = warm(call)

    class Calls(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            drop_context()
            results.extend(call())
            return grad

    x = randn(1, grad=True)
    Calls.apply(x).backward(torch.ones_like(x))
    assert_same(results, expected)


def gradients(family):
    """The op's own backward pass, with its sites loaded, on a thread with no context."""
    a, b, offs = operands("ragged_m", m=ROWS, n=1024, k=512, ends=ENDS)
    leaves, grad = (a.requires_grad_(), b.requires_grad_()), randn(ROWS, 1024)

    def call(unbind):
        out = gemmtune.grouped_mm(a, b, offs, kernel=family)
        if unbind:
            out.register_hook(drop_context)
        return torch.autograd.grad(out, leaves, grad)

    with torch.autograd.set_multithreading_enabled(False):
        expected = warm(lambda: call(unbind=False))
    assert_same(call(unbind=True), expected)


def green_context(family):
    """The kernels load under the green context, and then run in it, on its stream, and outside."""
    green = torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=0)
    primary = current_context()
    green.set_context()
    inside = current_context()
    call = call_of(family)
    first = warm(call)
    assert current_context() == inside != primary
    green_us = time_us(call)
    green.pop_context()
    assert current_context() == primary
    assert_same(call(), first)
    whole_us = time_us(call)
    if family not in ("moe", "user"):  # those are too small to fill 16 multiprocessors
        assert green_us > 2 * whole_us, (green_us, whole_us)
    with torch.cuda.stream(stream := green.Stream()):
        got = call()
    stream.synchronize()
    assert current_context() == primary
    assert_same(got, first)
    KEPT.append(green)  # torch's allocator still holds its stream


def time_us(call):
    times = []
    for _ in range(3):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(10):
            call()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e5)
    return min(times)


def driver_error(family):
    """The driver refuses a tensor map whose address is no multiple of 16 bytes."""
    a, b, offs = operands("ragged_m", m=ROWS, n=1024, k=512, ends=ENDS)
    site, model = Site("ragged_m", "bfloat16", None, 1024, 512, len(ENDS)), device_spec(a.device)
    kernel = registry.kernel_named({"triton": "triton.tma", "cute": "cute.hopper"}[family])
    launch = kernel.load(site, kernel.default(site, ROWS, model), model)
    shifted = a.new_empty(a.numel() + 1)[1:].view(a.shape)
    with pytest.raises(LaunchError, match="CUDA error 1 "):
        launch(Operands(shifted, b, offs), torch.empty_strided)
    assert_near(launch(Operands(a, b, offs), torch.empty_strided)[0], reference(a, b, offs))


if __name__ == "__main__":
    torch.eye(8, device="cuda") @ torch.eye(8, device="cuda")  # cuBLAS starts, for the references
    for scenario, family in json.loads(sys.argv[1]):
        context = current_context()
        try:
            globals()[scenario](family)
            outcome = "ok"
        except (Exception, pytest.fail.Exception):
            outcome = traceback.format_exc()
            driver().cuCtxSetCurrent(ctypes.c_void_p(context))
        print("outcome", json.dumps([scenario, family, outcome]), flush=True)
