"""Epilogues at the edges: gradients at kinks and overflow, odd shapes, and autocast."""

import functools
import itertools

import pytest
import torch
import torch.nn.functional as F

import gemmtune
from support.products import DEVICE, assert_near, randn

MAGNITUDES = [0, 1e-30, 1e-10, 1e-3, 0.5, 1, 3, 6, 20, 21, 89, 200, 1e10, 1e19, 1e20, 1e30, 3e38]
KERNELS = ["library", "triton"]

_OF_TORCH = (
    "abs exp exp2 expm1 log log2 log10 log1p sqrt rsqrt erf tanh sigmoid floor sign reciprocal"
)
_ACTIVATIONS = (
    "relu relu6 leaky_relu hardtanh hardsigmoid hardswish elu gelu silu softplus mish logsigmoid"
)
FUNCTIONS = {
    **{name: getattr(torch, name) for name in _OF_TORCH.split()},
    **{name: getattr(F, name) for name in _ACTIVATIONS.split()},
    **{f"x ** {e}": lambda x, e=e: x**e for e in (0, 2, 3, -1, -2, -3, 0.3, 1.5, 2.5, -1.5)},
    "tanh gelu": functools.partial(F.gelu, approximate="tanh"),
    "clamp": lambda x: x.clamp(-1, 3) + 2 * x.clamp(min=0) + 4 * x.clamp_max(6),
}


def with_gradients(out, *leaves):
    return out, *torch.autograd.grad(out, leaves, torch.ones_like(out))


def on_values(values, function, kernel):
    """`function(values)`, fused. The product is zeros, so that no value spoils another."""
    a, b = values.new_zeros(len(values), 16), values.new_zeros(16, values.shape[1])
    return gemmtune.mm(a, b, lambda acc: function(acc + values), kernel=kernel)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients_are_torchs_wherever_those_are_finite(name):
    values = torch.tensor([*MAGNITUDES, *(-x for x in MAGNITUDES)], device=DEVICE)
    a, b = values[:, None].clone().requires_grad_(), torch.ones(1, 1, device=DEVICE)
    ours = with_gradients(gemmtune.mm(a, b, FUNCTIONS[name], kernel="library"), a)
    for got, wanted in zip(ours, with_gradients(FUNCTIONS[name](a * b), a), strict=True):
        finite = wanted.isfinite()
        torch.testing.assert_close(got[finite], wanted[finite], rtol=1e-3, atol=1e-5)


def test_a_clamp_between_tensors_shares_its_gradient_as_torch_does():
    cases = torch.tensor([*itertools.product([0.0, 1.0, 2.0], repeat=3)], device=DEVICE)
    a, low, high = (column[:, None].clone().requires_grad_() for column in cases.T)
    b = torch.ones(1, 1, device=DEVICE)
    for function, leaves in (
        (lambda x: x.clamp(low, high), (a, low, high)),
        (lambda x: x.clamp(min=low) + 2 * x.clamp_max(high), (a, low, high)),
    ):
        got = with_gradients(gemmtune.mm(a, b, function, kernel="library"), *leaves)
        torch.testing.assert_close(got, with_gradients(function(a * b), *leaves))


def test_a_clamp_between_a_limit_of_fp8_and_a_tensor():
    a, b = (randn(8, 8, dtype=torch.float32) * 30 for _ in range(2))
    bound = torch.tensor(3.0, device=DEVICE)
    for function in (lambda x: x.clamp(-448, bound), lambda x: x.clamp(bound, 448)):
        assert_near(gemmtune.mm(a, b, function, kernel="library"), function(a @ b), 1e-4)


def test_the_layers_clamp_has_torchs_gradient_at_its_limit():
    def clamped_swiglu(h):
        gate, up = h[:, :8].clamp(max=7.0), h[:, 8:].clamp(-7.0, 7.0)
        return gate * torch.sigmoid(gate * 1.702) * (up + 1)

    x = torch.eye(8, device=DEVICE)
    up, down = torch.full((1, 16, 8), 7.0, device=DEVICE, requires_grad=True), x[None]
    ids, weights = torch.zeros(8, 1, dtype=torch.int64, device=DEVICE), x[:, :1] + 1
    got = gemmtune.moe(x, up, down, ids, weights, activation="clamped_swiglu")
    wanted = clamped_swiglu(x @ up[0].T) * weights
    torch.testing.assert_close(with_gradients(got, up), with_gradients(wanted, up))


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(
    "function",
    [
        lambda x: ((x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True) + 1e-5))[:, :16],
        lambda x: x.unflatten(-1, (-1, 4)).std(-1, correction=0),
        lambda x: x.floor().amax(-1),
        lambda x: x.ceil().sum(0),
        lambda x: x.sign().mean(),
    ],
)
def test_gradients_at_zero_variance_and_where_they_are_constant(function, kernel):
    x, w = randn(16, 16, dtype=torch.float32), randn(16, 32, dtype=torch.float32, grad=True)
    x[-1] = 0
    _, got = with_gradients(gemmtune.mm(x, w, function, kernel=kernel), w)
    assert_near(got, with_gradients(function(x @ w), w)[1], 1e-3)


def test_a_deviation_is_finite_where_its_square_is_not():
    x, w = randn(4, 16, dtype=torch.float32), randn(16, 32, dtype=torch.float32, grad=True)
    got = with_gradients(gemmtune.mm(x * 1e20, w, lambda acc: acc.std(-1), kernel="library"), w)
    for ours, wanted in zip(got, with_gradients((x @ w).std(-1) * 1e20, w), strict=True):
        assert_near(ours, wanted, 1e-3)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("width", [32, 512])
def test_a_deviation_is_right_where_its_square_is_out_of_range(width, kernel):
    scales = torch.tensor([10.0**power for power in range(-36, 37)], device=DEVICE)[:, None]
    values = (randn(len(scales), width, dtype=torch.float32) * scales).requires_grad_()
    got = with_gradients(on_values(values, lambda x: x.std(-1), kernel), values)
    wanted = with_gradients(values.double().std(-1).float(), values)
    torch.testing.assert_close(got[0], wanted[0], rtol=1e-5, atol=0)
    torch.testing.assert_close(got[1], wanted[1], rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_products_gradient_is_right_where_the_product_is_out_of_range(kernel):
    rows = [[0, 1, 2, 3], [0, 0, 2, 3], [2, -3, 5, 7], [0, 1e20, 1e20, 1], [1e30, 1e-30, 1e30, 1]]
    rows += [[x, -x, 2, 3] for x in (1e20, 1e37, 1e-22, 1e-25, 1e-37)] + [[1e-40, 1e-3, 2, 3]]
    rows += [[x, 2, -3, y] for x in (torch.inf, torch.nan) for y in (0, 5, torch.inf)]
    values = torch.tensor(rows, device=DEVICE).repeat(1, 4).requires_grad_()
    out = on_values(values, lambda x: x.unflatten(-1, (4, 4)).prod(-1), kernel)
    _, got = with_gradients(out, values)
    # With a zero in any row, torch multiplies the other factors and does not divide.
    wanted = with_gradients(values.double().unflatten(-1, (4, 4)).prod(-1), values)[1]
    finite = wanted.isfinite()
    torch.testing.assert_close(got[finite], wanted[finite], rtol=1e-5, atol=1e-38)
    assert not got[wanted.isinf()].isfinite().any()


def test_a_products_second_derivative_at_zeros():
    rows = [[0.0, 1, 2, 3], [0, 0, 2, 3], [0, 0, 0, 3], [2, -3, 5, 7]]
    values = torch.tensor(rows, device=DEVICE, requires_grad=True)

    def second(out):
        (first,) = torch.autograd.grad(out.sum(), values, create_graph=True)
        return torch.autograd.grad(first, values, values.detach() + 1)

    got = second(on_values(values, lambda x: x.prod(-1), "library"))
    torch.testing.assert_close(got, second(values.prod(-1)))


def test_an_output_needs_a_gradient_only_where_torchs_does():
    x, w, gain = randn(8, 8), randn(8, 8), randn(8, grad=True)

    def function(acc):
        return acc * gain, acc.relu(), (acc * gain).detach(), (acc > gain).float()

    assert [out.requires_grad for out in gemmtune.mm(x, w, function)] == [True, False, False, False]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("shape", "function", "captured"),
    [
        ((4, 16, 8), lambda x, t: x.reshape(8, -1) + t, (64,)),
        ((4, 16, 8), lambda x, t: x.reshape(8, -1) * t, (8, 1)),
        ((4, 16), lambda x, t: x.reshape(8, -1).sum(-1) + t, (8,)),
        ((11, 16), lambda x, t: x.reshape(-1, 11) + t, (11,)),
        ((1, 16), lambda x, t: x + t, (4, 16)),
        ((4, 1), lambda x, t: x * t, (16,)),
        ((2, 3, 4, 8), lambda x, t: x + t, (3, 1, 8)),
    ],
)
def test_what_torch_takes_and_no_kernel_does_runs_unfused(shape, function, captured, compiled):
    a, b, t = (randn(*s, dtype=torch.float32) for s in ((*shape[:-1], 8), (8, shape[-1]), captured))
    torch.compiler.reset()
    mm = torch.compile(gemmtune.mm, backend="eager", fullgraph=True) if compiled else gemmtune.mm
    torch.testing.assert_close(mm(a, b, lambda x: function(x, t)), function(a @ b, t))
    assert gemmtune.explain(a, b, lambda x: function(x, t)).startswith("unfused")


def without_autocast(x, t):
    with torch.autocast(DEVICE, enabled=False):
        return x.prod(0)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, t: (x.prod(0), x.sum(0), x.mean(0), x.var(0), x.amax(0)),
        lambda x, t: (x.exp(), x.square(), x.rsqrt(), x.sqrt(), F.softplus(x), 1 / x, x.tanh()),
        lambda x, t: (torch.addcmul(x, x, t[0]), x + t, x * t[0], F.logsigmoid(x), F.mish(x)),
        lambda x, t: torch.cat([x + t, x], -1),
        lambda x, t: ((x > 1).sum(-1), (x > 0).prod(-1)),
        without_autocast,
    ],
)
def test_autocast_gives_torchs_dtypes_and_explain_agrees(function):
    a, b, t = (torch.rand(shape, device=DEVICE) / 2 for shape in ((8, 16), (16, 16), (16,)))
    with torch.autocast(DEVICE, torch.bfloat16):
        got, wanted = gemmtune.mm(a, b, lambda x: function(x, t)), function(a @ b, t)
        explained = gemmtune.explain(a, b, lambda x: function(x, t))
        try:
            gemmtune.mm(a, b, lambda x: function(x, t), kernel="library")
            assert explained == "fused"
        except ValueError as error:
            assert explained.removeprefix("unfused, ") in str(error)  # noqa: PT017
    torch.testing.assert_close(got, wanted, rtol=0.1, atol=0.01)
