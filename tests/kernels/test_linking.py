"""Loading a cached CuTe kernel. Each step is a new process, which has yet to import the DSL."""

import os
import subprocess
import sys

import pytest
import torch

from support.kernels import KERNELS

pytestmark = pytest.mark.skipif("cute.hopper" not in KERNELS, reason="needs the cute extra")

START = """
import sys, torch, pytest
from gemmtune.core.errors import LaunchError
from gemmtune.core.problem import Site
from gemmtune.core.target import H100
from gemmtune.kernels.contract import Operands
from gemmtune.kernels.cute import binary, linking
from gemmtune.kernels.cute.kernel import CuteKernel
from gemmtune.kernels.cute.variant import variant_for

kernel, site = CuteKernel(), Site("dense", "bfloat16", None, 128, 64)
config = kernel.space(site, H100)[0]
"""
USE = """
if torch.cuda.is_available():
    a = torch.ones(128, 64, dtype=torch.bfloat16, device="cuda")
    (out,) = kernel.load(site, config, H100)(Operands(a, a.T, None, (), ()), torch.empty_strided)
    assert (out == 64).all()
else:  # it gets as far as the driver, and the process still ends
    with pytest.raises(LaunchError, match="(?i)cuda"):
        binary.host_function(variant_for(site, config))
print("cutlass" in sys.modules)
"""
NO_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0)


def run(code, cache, **settings):
    environment = os.environ | {"GEMMTUNE_CACHE": str(cache)} | settings
    command = [sys.executable, "-c", START + code]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def compile_into(cache, **settings):
    run("kernel.compile(site, config, H100)", cache, CUDA_VISIBLE_DEVICES="", **settings)


@pytest.mark.skipif(NO_HOPPER, reason="needs a Hopper GPU, or none")
def test_the_dsl_is_imported_only_if_the_library_cannot_be_opened(tmp_path):
    compile_into(tmp_path)
    assert run(USE, tmp_path) == "False"
    assert run("linking._package = lambda: '/elsewhere'" + USE, tmp_path) == "True"


@pytest.mark.skipif(NO_HOPPER, reason="needs a Hopper GPU, or none")
def test_a_kernel_that_was_compiled_with_no_linker_still_loads(tmp_path):
    compile_into(tmp_path, CC=str(tmp_path / "absent"))
    assert run(USE, tmp_path) == "True"
