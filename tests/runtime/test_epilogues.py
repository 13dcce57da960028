"""Gates, reductions and quantised outputs through the public ops, against eager torch."""

import pytest
import torch

from gemmtune.kernels.epilogue.formats import unpacked_fp4
from support.epilogues import DIFFERENTIABLE, EPILOGUES, Captured, expert_bias
from support.products import assert_near, multiply, operands, reference

FAMILIES = ["library", "triton"]
ENDS = [5, 5, 64]


def listed(result):
    return list(result) if isinstance(result, tuple | list) else [result]


def as_floats(tensor):
    return unpacked_fp4(tensor) if tensor.dtype == torch.float4_e2m1fn_x2 else tensor.float()


def exact_operands(form, m=64, n=128, ends=ENDS, dtype=torch.float32):
    """Their product is the same in any order of summation."""
    a, b, offs = operands(form, m, n, 64 if form == "ragged_k" else 16, ends, dtype=dtype)
    return (a * 32).round() / 32, (b * 32).round() / 32, offs


def assert_same(got, expected, tolerance=1e-4):
    got, expected = listed(got), listed(expected)
    assert [(t.shape, t.dtype) for t in got] == [(t.shape, t.dtype) for t in expected]
    for ours, theirs in zip(got, expected, strict=True):
        if ours.itemsize == 1:  # an approximate activation may cross a rounding boundary
            assert (as_floats(ours) != as_floats(theirs)).float().mean() <= 0.002
        else:
            assert_near(ours, theirs, tolerance)


@pytest.mark.parametrize("kernel", FAMILIES)
@pytest.mark.parametrize("form", ["dense", "batched", "ragged_m"])
@pytest.mark.parametrize("name", EPILOGUES)
def test_results_match_eager_torch(name, form, kernel):
    a, b, offs = exact_operands(form)
    product = reference(a, b, offs)
    tensors = Captured(product.shape)
    got = multiply(a, b, offs, lambda x: EPILOGUES[name](x, tensors), kernel)
    assert_same(got, EPILOGUES[name](product, tensors))


def gradients(result, inputs):
    generator = torch.Generator().manual_seed(1)
    terms = [t * torch.randn(t.shape, generator=generator).to(t.device) for t in listed(result)]
    return torch.autograd.grad(sum(t.sum() for t in terms), inputs, allow_unused=True)


@pytest.mark.parametrize("kernel", FAMILIES)
@pytest.mark.parametrize("name", [*DIFFERENTIABLE, "expert bias"])
def test_gradients_match_eager_torch(name, kernel):
    function = DIFFERENTIABLE.get(name, expert_bias)
    a, b, offs = exact_operands("ragged_m" if len(name) % 2 else "dense")
    product = reference(a.requires_grad_(), b.requires_grad_(), offs)
    tensors = Captured(product.shape, offs, grad=True)
    inputs = [a, b, *tensors.used.values()]
    got = multiply(a, b, offs, lambda x: function(x, tensors), kernel)
    expected = function(product, tensors)
    assert_same(got, expected)
    for ours, theirs in zip(gradients(got, inputs), gradients(expected, inputs), strict=True):
        assert (ours is None) == (theirs is None)
        if ours is not None:
            assert_near(ours, theirs, 1e-3)
