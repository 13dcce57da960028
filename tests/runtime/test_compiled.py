import operator

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import gemmtune
from gemmtune.core.errors import InputError
from gemmtune.kernels.epilogue.trace import trace
from support.products import DEVICE, FORMS, assert_near, multiply, offsets, operands, randn

FULL = [5, 5, 24]


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **options):
    counter = CompileCounterWithBackend(backend)
    return torch.compile(function, backend=counter, fullgraph=True, **options), counter


def assert_like_eager(function, fast, *args, leaves=()):
    def results(run):
        outs = run(*args)
        outs = list(outs) if isinstance(outs, tuple) else [outs]
        loss = sum(out.float().sin().sum() for out in outs)
        return outs + list(torch.autograd.grad(loss, leaves) if leaves else ())

    for got, expected in zip(results(fast), results(function), strict=True):
        assert got.dtype == expected.dtype
        assert_near(got, expected)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_with_a_closure(form):
    a, b, offs = operands(form, ends=FULL)
    bias, scale = randn(24, grad=True), 0.5

    def layer(a, b):
        return multiply(a, b, offs, lambda acc: (F.gelu(bias + scale * acc), acc.float()))

    leaves = a.requires_grad_(), b.requires_grad_(), bias
    assert_like_eager(layer, compiled(layer)[0], a, b, leaves=leaves)


def spelled_out(x, row):
    y = torch.where(x > 0, x, 0.1 * x).clamp(max=2.0) ** 2
    y += row.to(x.dtype)
    return (1 - torch.sigmoid(row * y)).to(x.dtype) / x.shape[-1]


@pytest.mark.parametrize(
    "epilogue",
    [
        spelled_out,
        lambda x, row: F.silu(F.relu(x)) + F.softplus(x) + F.leaky_relu(x, 0.2),
        lambda x, row: F.gelu(x, approximate="tanh") + torch.tanh(x).square() + torch.pow(x, 3),
        lambda x, row: (row - x, row / x.exp(), row.where(x > 0, x), torch.maximum(row, -x)),
        lambda x, row: (row < x) & (x >= 1).logical_not(),
        lambda x, row, act=torch.nn.Sequential(torch.nn.GELU(), torch.nn.ReLU()): act(x),  # noqa: B008
    ],
)
def test_dynamo_records_the_same_graph_as_eager(epilogue):
    a, b, _ = operands("dense")
    row = randn(24)
    fast, counter = compiled(lambda a: gemmtune.mm(a, b, lambda x: epilogue(x, row)), "eager")
    fast(a)
    (call,) = (
        n for n in counter.graphs[0].graph.nodes if n.target is torch.ops.gemmtune.mm.default
    )
    assert call.args[2] == trace(lambda x: epilogue(x, row), (24, 24), a.dtype, a.device)[0] != ""


def test_no_recompile_when_rows_or_captured_values_change():
    w = randn(3, 16, 24, grad=True)

    def layer(x, offs, bias, weights, scale):
        return gemmtune.grouped_mm(
            x, w.mT, offs, lambda acc: F.silu(acc * scale + bias) ** 2 * weights / x.shape[0]
        )

    fast, counter = compiled(layer, dynamic=True)
    for rows, scale in ((10, 0.5), (37, -1.25), (200, 2.0)):
        x, bias, weights = randn(rows, 24, grad=True), randn(16, grad=True), randn(rows, 1)
        args = x, offsets([3, 3, rows]), bias, weights, scale
        assert_like_eager(layer, fast, *args, leaves=(x, w, bias))
    assert counter.frame_count == 1


def test_a_changed_float_is_never_stale_and_recompiles_once_at_most():
    a, b, _ = operands("dense")

    def layer(scale):
        return gemmtune.mm(a, b, lambda acc: acc * scale)

    fast, counter = compiled(layer)
    for scale in (0.5, 2.0, 3.0, -4.0):
        assert_like_eager(layer, fast, scale)
    assert counter.frame_count <= 2


def test_a_changed_exponent_is_never_stale():
    a, b, _ = operands("dense")

    def layer(exponent):
        return gemmtune.mm(a, b, lambda acc: acc**exponent)

    fast, _ = compiled(layer)
    for exponent in (2, 3, 4, 2.0, 3.0):
        assert_like_eager(layer, fast, exponent)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_unbacked_rows(backend):
    tokens, up, down = randn(40, 24, grad=True), randn(3, 16, 24, grad=True), randn(16, 8)
    bias, weights = randn(16, grad=True), randn(40, 1, grad=True)

    def layer(offs):
        rows = offs[-1].item()
        torch._check(rows >= 0)
        torch._check(rows <= 40)
        # Inductor's kernel for the gradient of an index divides by zero when there are no rows.
        picked, scale = tokens.narrow(0, 0, rows), weights.narrow(0, 0, rows)
        hidden = multiply(picked, up.mT, offs, lambda y: F.gelu(y + bias) * scale)
        return gemmtune.mm(hidden, down, lambda y: y / 8)

    fast, counter = compiled(layer, backend)
    for ends in ([3, 3, 17], [0, 1, 1], [0, 0, 0], [8, 30, 40]):
        assert_like_eager(layer, fast, offsets(ends), leaves=(tokens, up, bias, weights))
    assert counter.frame_count == 1


def test_folding_with_dynamic_sizes():
    w, bias = randn(16, 24, grad=True), randn(16)

    def layer(x, residual):
        return gemmtune.mm(x, w.T, lambda acc: F.relu(acc + bias) + residual)

    fast, counter = compiled(layer, dynamic=True)
    for leading in ((2, 5), (3, 7)):
        assert_like_eager(layer, fast, randn(*leading, 24), randn(*leading, 16), leaves=(w,))
    assert counter.frame_count == 1


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.floor()

    @staticmethod
    def backward(ctx, grad):
        return grad


def swiglu(acc):
    gate, up = acc.chunk(2, -1)
    return F.silu(gate) * up


@pytest.mark.parametrize(
    "epilogue", [swiglu, lambda y: F.softmax(y, -1).to(y.dtype), lambda y: StraightThrough.apply(y)]
)
def test_an_unfused_epilogue_compiles(epilogue):
    a, b, offs = operands("ragged_m", ends=FULL)

    def layer(a):
        return gemmtune.grouped_mm(a, b, offs, epilogue)

    assert_like_eager(layer, compiled(layer)[0], a.requires_grad_(), leaves=(a,))


def test_autocast_and_checkpointing():
    a, b, offs = operands("ragged_m", ends=FULL, dtype=torch.float32)

    def layer(a):
        with torch.autocast(DEVICE, torch.bfloat16):
            return checkpoint(multiply, a, b, offs, lambda y: F.silu(y), use_reentrant=False)

    assert_like_eager(layer, compiled(layer)[0], a.requires_grad_(), leaves=(a,))


@pytest.mark.parametrize(
    ("epilogue", "message"),
    [
        (lambda y, t: y if y.sum() > 0 else -y, "data-dependent"),
        (lambda y, t: (y * t, t.mul_(2))[0], "in place"),
        (lambda y, t: t.add_(y), "in place"),
        (lambda y, t: (operator.iadd(t, 1), y.cumsum(0))[1], "in place"),
        (lambda y, t: y + t[:7], "broadcast"),
    ],
)
def test_errors_survive_compilation(epilogue, message):
    a, b, _ = operands("dense")
    tensor = randn(24, 24)
    fast, _ = compiled(lambda a: gemmtune.mm(a, b, lambda y: epilogue(y, tensor)), "eager")
    with pytest.raises((InputError, torch._dynamo.exc.TorchDynamoException), match=message):
        fast(a)


def test_a_graph_break_in_an_epilogue_only_costs_speed():
    a, b, _ = operands("dense")

    def epilogue(acc):
        torch._dynamo.graph_break()
        return F.relu(acc) * 2

    def layer(a):
        return gemmtune.mm(a, b, epilogue)

    fast = torch.compile(layer, backend="aot_eager")
    assert_like_eager(layer, fast, a.requires_grad_(), leaves=(a,))


def test_export_keeps_the_op():
    class Layer(torch.nn.Linear):
        def forward(self, x):
            return gemmtune.mm(x, self.weight.T, lambda y: F.relu(y + self.bias) / y.shape[0])

    layer = Layer(24, 16, device=DEVICE, dtype=torch.bfloat16)
    rows = torch.export.Dim("rows")
    program = torch.export.export(layer, (randn(8, 24),), dynamic_shapes=({0: rows},))
    assert torch.ops.gemmtune.mm.default in [node.target for node in program.graph.nodes]
    assert_like_eager(layer, program.module(), randn(5, 24))


@pytest.mark.parametrize("form", ["ragged_m", "ragged_k"])
def test_the_op_passes_torchs_own_checks(form):
    a, b, offs = operands(form, n=12, ends=FULL)
    bias = randn(12, grad=True)
    text, *_ = trace(lambda y: F.silu(y + bias) * 2, (24, 12), a.dtype, a.device)
    args = a.requires_grad_(), b, offs, text, [bias], [2.0], None, False
    torch.library.opcheck(torch.ops.gemmtune.grouped_mm.default, args)


@pytest.mark.parametrize("leading", [(24,), (2, 12)])
def test_a_graph_break_in_an_epilogue_is_only_a_graph_break(leading):
    a, b, bias = randn(*leading, 16, grad=True), randn(16, 8), randn(8, grad=True)

    def broken(acc):
        shifted = acc + bias
        torch._dynamo.graph_break()
        return shifted.relu()

    def function(a, epilogue=broken):
        return gemmtune.mm(a, b, epilogue) * 2

    fast = torch.compile(function, backend="aot_eager")
    for _ in range(3):
        assert_like_eager(function, fast, a, leaves=(a, bias))
    whole, _ = compiled(lambda a: function(a, lambda acc: (acc + bias).relu()))
    assert_like_eager(function, whole, a, leaves=(a, bias))
