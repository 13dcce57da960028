"""With a new row count on each call, an epilogue gives torch's result, or fails as torch does."""

import random
import types

import pytest
import torch
import torch.nn.functional as F

import gemmtune
from gemmtune.kernels.epilogue.trace import trace
from gemmtune.runtime.custom_ops import dispatch
from support.calls import times_run
from support.products import DEVICE, multiply, offsets, randn, reference
from support.sampling import FULL

N, K, GROUPS = 32, 8, 6
# Some equal N, half of N, K, the groups, or a size that a function below names.
ROWS = [1, 2, 3, 4, 5, 6, 7, 8, 13, 14, 15, 16, *range(25, 33)]

t = types.SimpleNamespace()


def swiglu(x):
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def by_length(x, local=None):
    return x / local.size(0)


class Layer(torch.nn.Module):
    def finish(self, x):
        return (x + self.bias).relu() * t.column


layer = Layer()

ANY_ROWS = {
    "a bias": lambda x: F.gelu(x + t.bias),
    "a value for each row": lambda x: x * t.column + t.full,
    "a view of a value for each row": lambda x: x * t.vector[:, None] - t.vector.view(-1, 1),
    "a gate": lambda x: swiglu(x + t.bias) * t.vector.unsqueeze(1),
    "groups of columns": lambda x: x.unflatten(-1, (-1, 4)).amax(-1),
    "a view that infers the rows": lambda x: x.view(-1, 8, 4) * 2,
    "a mean of the rows": lambda x: (x.mean(0), x.sum(-1), x.var(0, correction=0)),
    "the number of dimensions": lambda x: x * x.dim(),
    "the width": lambda x: x[:, : x.size(-1) // 2] / x.size(1),
    "the width of a view": lambda x: x.view(-1, 8, 4) / x.view(-1, 8, 4).size(1),
    "a bound method": layer.finish,
}
OWN_ROWS = {
    "the shape": lambda x: x / x.shape[0],
    "the size": lambda x: x / (x + 1).size(0),
    "the size from the end": lambda x: x / x.size(-2),
    "the size of a sum": lambda x: x / x.sum(-1).size(-1),
    "the size of a view": lambda x: x / x.view(-1, 4).size(0),
    "the length": lambda x: x * len(x),
    "a branch on the rows": lambda x: x.relu() if x.shape[0] % 2 else -x,
    "a view by the rows": lambda x: x.view(x.shape[0], -1, 4).sum(-1),
    "a view by a number": lambda x: x.view(28, -1, 4).sum(-1),
    "groups of rows": lambda x: x.unflatten(0, (-1, 4)).sum(1),
    "a tensor's size": by_length,
    "a tensor of fixed rows": lambda x: x * t.fixed,
    "a gate and a tensor of fixed rows": lambda x: swiglu(x) * t.fixed,
    "a view of fixed rows": lambda x: swiglu(x) * t.grid.view(-1, 1),
    "a tensor viewed by a number": lambda x: x * t.vector.view(28, 1),
    "a slice by a number": lambda x: x * t.vector[:28, None],
    "a slice of a longer tensor": lambda x: x * t.long[:28, None],
    "a gate and a slice of a longer tensor": lambda x: swiglu(x) * t.long[:28, None],
    "a value for each group of rows": lambda x: x.unflatten(0, (-1, 4)) * t.sevens,
    "an element by a number": lambda x: x * t.vector[27],
    "rows that are taken for columns": lambda x: x * t.vector,
    "a gate and rows that are taken for columns": lambda x: swiglu(x) * t.vector,
    "a tensor stored by columns": lambda x: x + t.turned,
}
CALLS = 60 if FULL else 24


def call_with(rows, grouped, training=False):
    def new(*shape):
        return randn(*shape, dtype=torch.float32)

    t.bias, t.column, t.full, t.vector = new(N), new(rows, 1), new(rows, N), new(rows)
    t.fixed, t.grid, t.turned = new(28, 1), new(4, 7), new(N, rows).T
    t.long, t.sevens = new(64), new(7, 1, 1)
    layer.bias, by_length.__defaults__ = new(N), (t.vector,)
    a = new(rows, K).requires_grad_(training)
    if not grouped:
        return a, new(K, N), None
    return a, new(GROUPS, K, N), offsets([rows * (i + 1) // GROUPS for i in range(GROUPS)])


@pytest.mark.parametrize(("grouped", "training"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize("name", ANY_ROWS | OWN_ROWS)
def test_each_call_is_like_eager(name, grouped, training):
    function, generator, compared = (ANY_ROWS | OWN_ROWS)[name], random.Random(name), 0
    # Each row count that a function names comes first, and often enough to be kept.
    for rows in [*[28] * 4, *[N] * 4, *[N // 2] * 4, *generator.choices(ROWS, k=CALLS)]:
        operands = call_with(rows, grouped, training)
        try:
            expected = function(reference(*operands))
        except (RuntimeError, IndexError):
            with pytest.raises((RuntimeError, IndexError, gemmtune.InputError)):
                multiply(*operands, function)
            continue
        torch.testing.assert_close(multiply(*operands, function), expected, rtol=1e-3, atol=1e-3)
        compared += 1
    assert compared >= 4


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", ANY_ROWS)
def test_a_function_that_ignores_the_rows_is_not_run_again(name, training):
    function = ANY_ROWS[name]
    for rows in (9, 10, 11):
        multiply(*call_with(rows, True, training), function)
    for rows in (12, 37, 100):
        assert not times_run(function, multiply, *call_with(rows, True, training), function)


def test_leading_axes_may_change_too():
    bias, b = torch.randn(N, device=DEVICE), torch.randn(K, N, device=DEVICE)
    for rows in random.Random(0).choices(ROWS, k=60):
        a, gain = torch.randn(3, rows, K, device=DEVICE), torch.randn(3, rows, 1, device=DEVICE)
        got = gemmtune.mm(a, b, lambda x, gain=gain: (x * gain + bias, x.sum(-1)))
        expected = a @ b * gain + bias, (a @ b).sum(-1)
        torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("name", ["a gate", "a mean of the rows"])
def test_one_bound_kernel_serves_a_bucket_of_row_counts(name, grouped):
    for rows in (17, 24, 19, 22, 18):
        operands = call_with(rows, grouped)
        expected = ANY_ROWS[name](reference(*operands))
        got = multiply(*operands, ANY_ROWS[name], "triton")
        torch.testing.assert_close(got, expected, rtol=0.02, atol=0.05)


@pytest.mark.parametrize("kernel", ["library", "triton"])
def test_a_view_of_fixed_rows_is_refused_at_other_rows_after_earlier_refusals(kernel):
    gain, b = torch.ones(64, device=DEVICE), randn(K, N, dtype=torch.float32)

    def function(x):
        return x * gain[:28, None]

    for rows in (28, 30, 30, 28, 30, 26, 28, 28, 30):
        a = randn(rows, K, dtype=torch.float32)
        if rows == 28:
            got = gemmtune.mm(a, b, function, kernel=kernel)
            torch.testing.assert_close(got, a @ b, rtol=1e-3, atol=1e-3)
        else:
            with pytest.raises((RuntimeError, gemmtune.InputError)):
                gemmtune.mm(a, b, function, kernel=kernel)


def test_the_op_checks_a_value_for_each_group_of_rows_at_every_row_count():
    b, gain = randn(K, N, dtype=torch.float32), randn(7, 1, 1, dtype=torch.float32)
    found = trace(lambda x: x.unflatten(0, (-1, 4)) * gain, (28, N), b.dtype, b.device)

    def call(rows):
        a = randn(rows, K, dtype=torch.float32)
        return dispatch(a, b, None, found.text, found.captures, [], "triton", False)

    call(28)
    with pytest.raises(gemmtune.InputError, match="does not broadcast"):
        call(32)
