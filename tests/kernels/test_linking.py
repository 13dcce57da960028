"""Loading a cached CuTe kernel. Each step is a new process, which has yet to import the DSL."""

import os
import pickle
import subprocess
import sys

import pytest
import torch

from gemmtune.core.problem import Site
from gemmtune.core.target import H100
from gemmtune.kernels.cute.variant import variant_for
from support.kernels import KERNELS

pytestmark = pytest.mark.skipif("cute.hopper" not in KERNELS, reason="needs the cute extra")

START = """
import pickle, sys
from gemmtune.kernels.cute import binary, linking

site, config, variant = pickle.load(sys.stdin.buffer)
"""
ON_A_GPU = """
import torch
from gemmtune.core.target import H100
from gemmtune.kernels.contract import Operands
from gemmtune.kernels.cute.kernel import CuteKernel

a = torch.ones(128, 64, dtype=torch.bfloat16, device="cuda")
(out,) = CuteKernel().load(site, config, H100)(Operands(a, a.T, None, (), ()), torch.empty_strided)
assert (out == 64).all()
"""
# It gets as far as the driver, and the process still ends.
WITH_NO_GPU = """
import pytest
from gemmtune.core.errors import LaunchError

with pytest.raises(LaunchError, match="(?i)cuda"):
    binary.host_function(variant)
"""
USE = (ON_A_GPU if torch.cuda.is_available() else WITH_NO_GPU) + 'print("cutlass" in sys.modules)'
NO_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0)


def run(code, cache, **settings):
    environment = os.environ | {"GEMMTUNE_CACHE": str(cache)} | settings
    command = [sys.executable, "-c", START + code]
    site = Site("dense", "bfloat16", None, 128, 64)
    config = KERNELS["cute.hopper"].space(site, H100)[0]
    call = pickle.dumps((site, config, variant_for(site, config)))
    done = subprocess.run(command, input=call, env=environment, capture_output=True, timeout=200)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode().strip()


def compile_into(cache, **settings):
    run("binary.resources_of(variant)", cache, CUDA_VISIBLE_DEVICES="", **settings)


@pytest.mark.skipif(NO_HOPPER, reason="needs a Hopper GPU, or none")
def test_the_dsl_is_imported_only_if_the_library_cannot_be_opened(tmp_path):
    compile_into(tmp_path)
    assert run(USE, tmp_path) == "False"
    assert run("linking._package = lambda: '/elsewhere'" + USE, tmp_path) == "True"


@pytest.mark.skipif(NO_HOPPER, reason="needs a Hopper GPU, or none")
def test_a_kernel_that_was_compiled_with_no_linker_still_loads(tmp_path):
    compile_into(tmp_path, CC=str(tmp_path / "absent"))
    assert run(USE, tmp_path) == "True"
