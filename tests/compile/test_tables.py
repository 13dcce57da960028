"""A rotary embedding's sines and cosines are computed once, and not for each head."""

import pytest
import torch
from torch._inductor.utils import run_and_get_code

from gemmtune.compile import tables
from gemmtune.torch_compat.compile import STORE
from support.graphs import assert_like_eager, compiled, tensor


def rotated(x, w, angles):
    heads = (x @ w).unflatten(-1, (-1, 16))
    both = torch.cat([angles, angles], -1)
    cos, sin = (table.to(x.dtype)[:, None] for table in (both.cos(), both.sin()))
    return heads * cos + torch.cat([-heads[..., 8:], heads[..., :8]], -1) * sin


def arguments(heads, grad=False):
    return tensor(24, 32, grad=grad), tensor(32, 16 * heads), tensor(24, 8, dtype=torch.float32)


def stored(graphs):
    return sum(node.target is STORE for node in graphs.nodes())


@pytest.mark.parametrize("dynamic", [False, True])
def test_both_tables_are_stored_and_no_result_changes(graphs, monkeypatch, dynamic):
    monkeypatch.setattr(tables, "LEAST_ELEMENTS", 1)
    assert_like_eager(compiled(rotated, dynamic=dynamic), rotated, *arguments(8, grad=True))
    assert sum(node.target is STORE for node in graphs[0].graph.nodes) == 2


@pytest.mark.parametrize(("heads", "least"), [(2, 1), (8, tables.LEAST_ELEMENTS)])
def test_a_table_that_saves_little_is_not_stored(graphs, monkeypatch, heads, least):
    monkeypatch.setattr(tables, "LEAST_ELEMENTS", least)
    compiled(rotated)(*arguments(heads))
    assert not stored(graphs)


@pytest.mark.gpu
def test_the_kernel_that_rotates_computes_no_sine(monkeypatch):
    monkeypatch.setattr(tables, "LEAST_ELEMENTS", 1)
    inputs = arguments(8)
    ours, (code,) = run_and_get_code(compiled(rotated), *inputs)
    kernels = code.split("@triton.jit")[1:]
    assert {"xnumel = 3072" in kernel for kernel in kernels if "math.sin(" in kernel} == {False}
    torch.testing.assert_close(ours, torch.compile(rotated)(*inputs))
