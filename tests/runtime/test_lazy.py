"""Tensors whose memory does not hold their values. The library's kernels would hide a fault."""

import pytest
import torch
import torch.nn.functional as F

import gemmtune
from support.products import DEVICE, offsets, randn


def negated(tensor):
    return torch._neg_view(tensor)


def zero(tensor):
    return torch._efficientzerotensor(tensor.shape, dtype=tensor.dtype, device=tensor.device)


def plain(lazy, tensor):
    return -tensor if lazy is negated else torch.zeros_like(tensor)


def dense(a, b, bias):
    return gemmtune.mm(a, b, kernel="triton") + bias


def fused(a, b, bias):
    return gemmtune.mm(a, b, lambda acc: F.silu(acc + bias), kernel="triton")


def grouped(a, b, bias):
    return gemmtune.grouped_mm(a, b, offsets([8, 32]), lambda acc: acc * bias, kernel="triton")


def layer(x, up, down, weights):
    ids = torch.arange(len(x), device=DEVICE)[:, None] % 2
    return gemmtune.moe(x, up, down, ids, weights, kernel="triton")


CALLS = {
    dense: [(32, 16), (16, 16), (16,)],
    fused: [(32, 16), (16, 16), (16,)],
    grouped: [(32, 16), (2, 16, 16), (32, 16)],
    layer: [(32, 16), (2, 32, 16), (2, 16, 16), (32, 1)],
}
pytestmark = [
    pytest.mark.parametrize("lazy", [negated, zero]),
    pytest.mark.parametrize("function", CALLS),
]


def test_each_input_may_be_lazy_also_in_a_repeated_call(function, lazy):
    inputs = [randn(*shape) for shape in CALLS[function]]
    calls = 4 if function in (fused, grouped) else 2  # an epilogue is repeated from its third
    for place, tensor in enumerate(inputs):
        before, after = inputs[:place], inputs[place + 1 :]
        for _ in range(calls):
            expected = function(*before, plain(lazy, tensor), *after)
        for _ in range(calls):
            assert torch.equal(function(*before, lazy(tensor), *after), expected)


def test_a_gradient_may_be_lazy(function, lazy):
    leaves = [randn(*shape, grad=True) for shape in CALLS[function]]
    seed = randn(32, 16)
    got = torch.autograd.grad(function(*leaves), leaves, lazy(seed))
    expected = torch.autograd.grad(function(*leaves), leaves, plain(lazy, seed))
    assert all(map(torch.equal, got, expected))
