"""What an epilogue masks or fills past the last offset is as in torch, on dirty memory."""

import math

import pytest
import torch
import torch.nn.functional as F

import gemmtune
from gemmtune.kernels.tl.finish import fills_tail
from gemmtune.runtime import winners
from support.products import DEVICE, ENDS, assert_near, multiply, operands, randn, reference

pytestmark = pytest.mark.usefixtures("poisoned")

END, SIZE = ENDS[-1], 32
KERNELS = ["triton", "library", pytest.param("cute", marks=pytest.mark.hopper)]


def call(form, trains=False):
    """The operands, the mask of the tail, and the fp32 product with zeros there."""
    a, b, offs = operands(form, SIZE, SIZE, SIZE)
    dead = torch.arange(SIZE, device=DEVICE) >= END
    product = reference(a.requires_grad_(trains), b.requires_grad_(trains), offs)
    if form == "ragged_m":
        return (a, b, offs), dead[:, None], F.pad(product, (0, 0, 0, SIZE - END))
    return (a, b, offs), dead, F.pad(product, (0, SIZE - END))


def listed(result):
    return result if isinstance(result, tuple) else (result,)


MASKED = {
    "zero": lambda x, dead, t: x.masked_fill(dead, 0),
    "a number, then more": lambda x, dead, t: (x.masked_fill(dead, 2.0) + t).tanh(),
    "a tensor": lambda x, dead, t: torch.where(dead, t, x),
    "a factor": lambda x, dead, t: x * dead.logical_not(),
    "every output": lambda x, dead, t: (x.where(dead.logical_not(), 1), torch.ones_like(x) * t),
    "a boolean": lambda x, dead, t: (x.masked_fill(dead, 0), (x > 9) | dead),
    "a sum of rows": lambda x, dead, t: (x.masked_fill(dead, 3.0) * t).sum(0),
    "a sum of columns": lambda x, dead, t: (x.masked_fill(dead, 3.0) * t).sum(1),
    "a mean fed back": lambda x, dead, t: (y := x.masked_fill(dead, 3.0) + t) - y.mean(),
}


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("form", ["ragged_m", "ragged_n"])
@pytest.mark.parametrize("name", MASKED)
def test_a_masked_tail_has_its_values(name, form, kernel):
    if (form, kernel) == ("ragged_n", "cute"):
        pytest.skip("the CuTe kernel does not split N")
    if (form, kernel, DEVICE) == ("ragged_n", "library", "cuda"):
        pytest.skip("ATen's kernel does not take unaligned groups of columns")
    if kernel == "cute" and name in ("a sum of rows", "a mean fed back"):
        pytest.skip("the CuTe kernel does not reduce over rows that the offsets split")
    given, dead, product = call(form)
    t = randn(SIZE)
    got = multiply(*given, lambda x: MASKED[name](x, dead, t), kernel)
    for ours, wanted in zip(listed(got), listed(MASKED[name](product, dead, t)), strict=True):
        assert_near(ours, wanted.float())


@pytest.mark.parametrize("form", ["ragged_m", "ragged_n"])
@pytest.mark.parametrize("name", ["a number, then more", "a tensor", "a sum of rows"])
def test_a_masked_tail_has_its_gradients(name, form):
    given, dead, product = call(form, trains=True)
    t = randn(SIZE, grad=True)
    got = multiply(*given, lambda x: MASKED[name](x, dead, t), "triton")
    seed, leaves = randn(*got.shape), (*given[:2], t)
    expected = torch.autograd.grad(MASKED[name](product, dead, t), leaves, seed.float())
    for ours, wanted in zip(torch.autograd.grad(got, leaves, seed), expected, strict=True):
        assert_near(ours, wanted)


@pytest.mark.parametrize("kernel", KERNELS)
def test_gates_groups_and_weights_of_zero(kernel):
    (a, b, offs), dead, product = call("ragged_m")
    bias, weights = randn(3, SIZE), randn(SIZE, 1).masked_fill(dead, 0)

    def epilogue(x):
        gate, up = (x + gemmtune.per_group(bias, offs, x)).chunk(2, -1)
        return F.silu(gate) * up * weights

    got = multiply(a, b, offs, epilogue, kernel)
    assert_near(got, epilogue(product))
    assert (got[END:] == 0).all()


@pytest.mark.parametrize("kernel", KERNELS[:2])
def test_what_a_mask_leaves_of_the_tail_takes_no_part(kernel):
    (a, b, offs), _, product = call("ragged_m", trains=True)
    keep, shift = randn(SIZE, SIZE) > 0, randn(SIZE, grad=True)

    def epilogue(x, keep=keep):
        return (x - 99 + shift).where(keep, -math.inf).amax(0)

    got, wanted = multiply(a, b, offs, epilogue, kernel), epilogue(product[:END], keep[:END])
    assert_near(got, wanted)
    assert_near(*(torch.autograd.grad(out.sum(), shift)[0] for out in (got, wanted)))


@pytest.mark.parametrize("drop", [torch.mul, lambda x, keep: x.where(keep, 0)])
@pytest.mark.parametrize("reduce", [lambda y: y.sum(0), lambda y: y.abs().amax(), lambda y: y])
def test_a_dropout_mask_brings_no_row_of_the_tail_in(drop, reduce):
    (a, b, offs), dead, product = call("ragged_m", trains=True)
    keep, gain, residual = randn(SIZE, SIZE) > 0, randn(SIZE, grad=True), randn(SIZE, SIZE)
    leftovers = residual.masked_fill(dead, 1e6)
    leftovers[-1] = math.inf
    got = multiply(a, b, offs, lambda x: reduce((drop(x, keep) + leftovers) * gain), "triton")
    wanted = reduce((drop(product, keep) + residual)[:END] * gain)
    assert_near(got[:END] if got.dim() == 2 else got, wanted)
    assert_near(*(torch.autograd.grad(out.sum(), gain)[0] for out in (got, wanted)))


@pytest.mark.parametrize("form", ["ragged_m", "ragged_n"])
def test_masks_of_numbers_give_the_tail_its_values(form):
    given, dead, product = call(form)
    hidden = randn(*dead.shape).masked_fill(dead, -math.inf)
    factor = hidden.exp()
    for epilogue in (lambda x: (x + hidden).sigmoid(), lambda x: x.detach() * factor):
        assert_near(multiply(*given, epilogue, "triton"), epilogue(product))


def test_nan_in_the_tail_reaches_no_gradient_through_a_mask():
    (a, b, offs), dead, product = call("ragged_m", trains=True)
    keep, gain, residual = randn(SIZE, SIZE) > 0, randn(SIZE, grad=True), randn(SIZE, SIZE)
    seed = randn(SIZE, SIZE)

    def epilogue(x, residual):
        return (x.where(keep, 0) + residual) * gain

    dirty, dirty_seed = (tensor.masked_fill(dead, math.nan) for tensor in (residual, seed))
    got = multiply(a, b, offs, lambda x: epilogue(x, dirty), "triton")
    wanted = torch.autograd.grad(epilogue(product, residual)[:END], gain, seed[:END].float())
    assert_near(torch.autograd.grad(got, gain, dirty_seed)[0], wanted[0])


@pytest.mark.parametrize(
    "epilogue", [lambda x, dead: x.masked_fill(dead, 1).softmax(-1), lambda x, dead: x.flip(0)]
)
def test_an_unfused_epilogue_keeps_what_it_puts_in_the_tail(epilogue):
    given, dead, product = call("ragged_m", trains=True)
    got, wanted = multiply(*given, lambda x: epilogue(x, dead)), epilogue(product, dead)
    assert_near(got, wanted)
    seed = randn(SIZE, SIZE)
    assert_near(
        torch.autograd.grad(got, given[1], seed)[0],
        torch.autograd.grad(wanted, given[1], seed.float())[0],
    )


@pytest.mark.parametrize("epilogue", [F.silu, F.relu, lambda x: F.gelu(x * 2).clamp(-1, 1), F.glu])
def test_an_epilogue_that_cannot_define_the_tail_costs_no_launch(epilogue):
    given, _, _ = call("ragged_m")
    bias = randn(SIZE)
    multiply(*given, lambda x: epilogue(x + bias), "library")
    assert [fills_tail(record.site) for record in winners.site_states()] == [False]
