"""Random programs give eager's values and gradients, through the ops and through the backend.

GEMMTUNE_TEST_SEEDS=START:STOP runs those seeds in place of the usual few.
"""

import functools
import os

import pytest
import torch

from support.differential import assert_like_eager
from support.graphs import compiled
from support.products import multiply
from support.random_programs import random_program

pytestmark = pytest.mark.usefixtures("on_our_kernels")

ANY_DTYPE = (torch.bfloat16, torch.float16, torch.float32)


def seeds(count):
    return range(*map(int, os.environ.get("GEMMTUNE_TEST_SEEDS", f"0:{count}").split(":")))


def in_torch(a, b, offs, epilogue):
    return epilogue(a @ b if offs is None else torch._grouped_mm(a, b, offs))


@pytest.mark.parametrize("seed", seeds(24))
def test_the_ops(seed):
    program = random_program(seed, ANY_DTYPE)
    ours = functools.partial(program.function(), multiply)
    for _ in range(1 if program.tensors["a"].requires_grad else 4):  # later calls take shortcuts
        assert_like_eager(program, ours)


@pytest.mark.parametrize("seed", seeds(3))
def test_the_ops_compiled(graphs, seed):
    program = random_program(seed + 10**6, ANY_DTYPE)
    assert_like_eager(program, functools.partial(compiled(program.function()), multiply))


@pytest.mark.parametrize("seed", seeds(10))
def test_the_backend(graphs, seed):
    program = random_program(seed + 2 * 10**6, (torch.bfloat16,))  # all that torch 2.11 traces
    assert_like_eager(program, functools.partial(compiled(program.function()), in_torch))
    assert graphs.ops() or not graphs.left()


def test_the_comparison_sees_an_unwritten_tail():
    def leaving_the_tail(a, b, offs, epilogue):
        out = multiply(a, b, offs, epilogue)
        if offs is not None and b.dim() == 3 and isinstance(out, torch.Tensor) and out.dim() == 2:
            return out.where(torch.arange(len(out), device=a.device)[:, None] < offs[-1], 77)
        return out

    def fails(seed):
        program = random_program(seed, ANY_DTYPE)
        if "offs" not in program.tensors or "masked_fill" not in program.source:
            return False
        try:
            assert_like_eager(program, functools.partial(program.function(), leaving_the_tail))
        except AssertionError as error:
            return "is off by" in str(error)
        return False

    assert any(map(fails, range(60)))
