"""The launchers against a stand-in for the driver: threads, contexts, errors and tensor maps."""

import contextlib
import ctypes
import dataclasses
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from gemmtune.core.errors import LaunchError
from gemmtune.kernels import cuda
from gemmtune.kernels.dry_run import listed
from gemmtune.kernels.tl import driver as launcher
from gemmtune.kernels.tl.binary import Binary
from gemmtune.kernels.tl.signature import Argument
from gemmtune.kernels.versions import why_no_cute
from support.driver import GREEN, INVALID_VALUE, PRIMARY, Driver

LAYOUT = {"swizzle": 3, "elem_size": 2, "block_size": [8, 64]}
BINARY = Binary("gemm", 128, 0, 32, 0, [128, 4, 4, 8, 8], [LAYOUT], b"cubin")
ARGUMENTS = (Argument("*bf16", block=(8, 64)),)


@pytest.fixture
def driver(monkeypatch):
    stand_in = Driver()
    for module in (cuda, launcher):
        monkeypatch.setattr(module, "driver", lambda: stand_in)
    monkeypatch.setattr(launcher, "_LOADED", {})
    monkeypatch.setattr(launcher, "current_raw_stream", lambda gpu: 0)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    cuda.primary_context.cache_clear()
    yield stand_in
    cuda.primary_context.cache_clear()


def in_thread(driver, context, function):
    """The result, and the context that a thread which started with `context` is left with."""

    def run():
        driver.thread.context = context
        return function(), driver.context

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()


def load(arch=90):
    return launcher.CudaProgram(ARGUMENTS, BINARY, arch)


def launch(program, rows=8):
    describe = program.describer(0, (rows, 64), (64, 1))
    program.launch(1, [describe(torch.empty(rows, 64, dtype=torch.bfloat16), rows)])


@pytest.mark.parametrize("loader", [None, PRIMARY, GREEN])
@pytest.mark.parametrize("caller", [None, PRIMARY, GREEN])
def test_a_kernel_runs_in_the_callers_context_wherever_it_was_loaded(driver, loader, caller):
    program, after_loading = in_thread(driver, loader, load)
    _, after_encoding = in_thread(driver, caller, lambda: launch(program))
    _, after_launching = in_thread(driver, caller, lambda: program.launch(1, [bytes(128)]))
    assert after_loading == (loader or PRIMARY)
    assert driver.launches == [after_encoding, after_launching] == [caller or PRIMARY] * 2


def test_only_a_kernel_that_waits_for_the_previous_one_may_start_early(driver):
    launch(load())
    assert driver.config.attribute_count == 0
    launch(launcher.CudaProgram(ARGUMENTS, dataclasses.replace(BINARY, chained=True), 90))
    assert driver.config.attribute_count == 1
    assert (ctypes.c_int * 3).from_address(driver.config.attributes)[::2] == [6, 1]


def test_a_listed_launch_describes_the_tensors_of_each_run(driver):
    program, bases = load(), []
    describe, encode = program.describer(0, (None, 64), (64, 1)), program._encoders[0]._call
    program._encoders[0]._call = lambda: bases.append(encode.args[3].value) or encode()
    first, second = torch.empty(2, 8, 64, dtype=torch.bfloat16)
    launches, _ = listed(lambda it: program.launch(3, [describe(it[0][1:], 7)]) or it, [first])
    assert bases == driver.launches == []
    launches.run([second], [second.data_ptr()])
    assert (bases, driver.config.blocks) == ([second[1:].data_ptr()], 3)
    assert program._encoders[0]._numbers[:2] == [64, 7]


def test_a_driver_error_is_an_exception_and_leaves_the_context(driver):
    program, _ = in_thread(driver, None, load)
    driver.thread.context, driver.refusal = GREEN, INVALID_VALUE
    with pytest.raises(LaunchError, match=r"describing a tensor .*: invalid argument"):
        launch(program)
    with pytest.raises(LaunchError, match="launching a kernel: invalid argument"):
        program.launch(1, [bytes(128)])
    assert (driver.context, driver.launches) == (GREEN, [])


def test_a_visit_to_another_gpu_gives_the_context_back(driver, monkeypatch):
    @contextlib.contextmanager
    def as_cuda_set_device(gpu):
        driver.cuCtxSetCurrent(ctypes.c_void_p(PRIMARY + gpu))
        yield
        driver.cuCtxSetCurrent(ctypes.c_void_p(PRIMARY))

    monkeypatch.setattr(torch.cuda, "device", as_cuda_set_device)
    driver.thread.context = GREEN
    with cuda.on_gpu(1):
        assert driver.context == PRIMARY + 1
    assert driver.context == GREEN


@pytest.mark.parametrize(
    ("arch", "rows", "cleared"),
    [(100, 1023, [85]), (103, 8, [85]), (120, 8, [85]), (100, 1024, []), (90, 8, [])],
)
@pytest.mark.parametrize("ragged", [False, True])
def test_bit_85_is_cleared_on_blackwell_under_128_kb(driver, arch, rows, cleared, ragged):
    describe = load(arch).describer(0, (1 << 30 if ragged else rows, 64), (64, 1))
    bits = int.from_bytes(describe(torch.empty(rows, 64, dtype=torch.bfloat16), rows), "little")
    assert [bit for bit in range(1024) if not bits >> bit & 1] == cleared


# What the DSL's compiled host function calls in its runtime.
RUNTIME = """
int (*encode)(void), launches;
int _cuTensorMapEncodeTiled(void) { return encode(); }
int _cudaLaunchKernelEx(void) { launches++; return 0; }
int cuda_dialect_init_library_once(void) { return 0; }
"""
CUTE_CALLS = """
import ctypes, sys, pytest, torch
from gemmtune.core.errors import LaunchError
from gemmtune.core.problem import Site
from gemmtune.core.target import H100
from gemmtune.kernels import cuda
from gemmtune.kernels.contract import Operands
from gemmtune.kernels.cute import launch
from gemmtune.kernels.cute.kernel import CuteKernel
from support.driver import GREEN, INVALID_VALUE, PRIMARY, Driver

driver, runtime = Driver(), ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
encode = ctypes.CFUNCTYPE(ctypes.c_int)(driver._status)
ctypes.c_void_p.in_dll(runtime, "encode").value = ctypes.cast(encode, ctypes.c_void_p).value
launches = ctypes.c_int.in_dll(runtime, "launches")
cuda.driver, launch.current_raw_stream = lambda: driver, lambda gpu: 0
torch.cuda.current_device = lambda: 0

kernel, site = CuteKernel(), Site("dense", "bfloat16", None, 128, 64)
gemm = kernel.load(site, kernel.space(site, H100)[0] | {"dynamic": False}, H100)
a = torch.ones(128, 64, dtype=torch.bfloat16)
for imported in (False, True):  # the DSL changes the class of the error
    if imported:
        import cutlass.cutlass_dsl.tvm_ffi_provider
    driver.thread.context, driver.refusal, launches.value = None, 0, 0
    gemm(Operands(a, a.T), torch.empty_strided)
    assert (driver.context, launches.value) == (PRIMARY, 1)
    driver.thread.context, driver.refusal = GREEN, INVALID_VALUE
    with pytest.raises(LaunchError, match="error 1 while launching dense.*invalid argument"):
        gemm(Operands(a, a.T), torch.empty_strided)
    assert (driver.context, launches.value) == (GREEN, 1)
"""


@pytest.mark.skipif(bool(why_no_cute()), reason="needs the cute extra")
def test_the_cute_host_function_survives_a_refused_tensor_map(tmp_path):
    library = str(tmp_path / "runtime.so")
    build = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", library]
    subprocess.run(build, input=RUNTIME, text=True, check=True)
    paths = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": paths}
    command = [sys.executable, "-c", CUTE_CALLS, library]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]
