"""Gates, reductions and quantised outputs through the public ops, against eager torch."""

import logging
import random

import pytest
import torch
import torch.nn.functional as F

import gemmtune
from gemmtune.core.errors import InputError, UnsupportedError
from gemmtune.kernels.epilogue.formats import unpacked_fp4
from gemmtune.kernels.epilogue.trace import trace
from gemmtune.runtime import launch
from support.epilogues import (
    DIFFERENTIABLE,
    EPILOGUES,
    Captured,
    expert_bias,
    groups,
    mxfp8,
    swiglu,
)
from support.products import DEVICE, assert_near, multiply, offsets, operands, randn, reference

FAMILIES = ["library", "triton"]
ENDS = [5, 5, 64]
GRADIENTS = [(name, "ragged_m" if len(name) % 2 else "dense") for name in DIFFERENTIABLE]
GRADIENTS += [("expert bias", "ragged_m")]
GRADIENTS += [("column statistics", form) for form in ("batched", "ragged_n", "ragged_k")]


def listed(result):
    return list(result) if isinstance(result, tuple | list) else [result]


def as_floats(tensor):
    return unpacked_fp4(tensor) if tensor.dtype == torch.float4_e2m1fn_x2 else tensor.float()


def exact_operands(form, m=64, n=128, ends=ENDS, dtype=torch.float32):
    """Their product is the same in any order of summation."""
    a, b, offs = operands(form, m, n, 64 if form == "ragged_k" else 16, ends, dtype=dtype)
    return (a * 32).round() / 32, (b * 32).round() / 32, offs


def runs_here(kernel, form, dtype):
    """On a GPU, ATen takes only bfloat16 in groups, and not these tests' ragged N or K."""
    grouped = kernel == "library" and DEVICE != "cpu" and form.startswith("ragged")
    return not grouped or (form, dtype) == ("ragged_m", torch.bfloat16)


def skip_unless_it_runs(kernel, form):
    if not runs_here(kernel, form, torch.float32):
        pytest.skip("on a GPU, ATen takes no grouped float32")


def assert_same(got, expected, tolerance=1e-4):
    got, expected = listed(got), listed(expected)
    assert [(t.shape, t.dtype) for t in got] == [(t.shape, t.dtype) for t in expected]
    for ours, theirs in zip(got, expected, strict=True):
        if ours.itemsize == 1:  # an approximate activation may cross a rounding boundary
            assert (as_floats(ours) != as_floats(theirs)).float().mean() <= 0.002
        else:
            assert_near(ours, theirs, tolerance)


@pytest.mark.parametrize(
    ("form", "kernel"), [("dense", "triton"), ("batched", "library"), ("ragged_m", "library")]
)
@pytest.mark.parametrize("name", EPILOGUES)
def test_results_match_eager_torch(name, form, kernel):
    skip_unless_it_runs(kernel, form)
    a, b, offs = exact_operands(form)
    product = reference(a, b, offs)
    tensors = Captured(product.shape)
    got = multiply(a, b, offs, lambda x: EPILOGUES[name](x, tensors), kernel)
    assert_same(got, EPILOGUES[name](product, tensors))


def gradients(result, inputs):
    generator = torch.Generator().manual_seed(1)
    terms = [t * torch.randn(t.shape, generator=generator).to(t.device) for t in listed(result)]
    return torch.autograd.grad(sum(t.sum() for t in terms), inputs, allow_unused=True)


@pytest.mark.sampled(0.6)
@pytest.mark.parametrize("kernel", FAMILIES)
@pytest.mark.parametrize(("name", "form"), GRADIENTS)
def test_gradients_match_eager_torch(name, form, kernel):
    skip_unless_it_runs(kernel, form)
    function = DIFFERENTIABLE.get(name, expert_bias)
    a, b, offs = exact_operands(form, n=64 if form == "ragged_n" else 128)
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


def random_epilogue(rng, tensors, m, n):
    """A chain of steps, each of which keeps the value a matrix of order 1."""

    def reducer():
        op = rng.choice(["sum", "mean", "amax", "amin", "prod"])
        rows = rng.choice([size for size in (1, 1, 2, 8, 32, m) if m % size == 0])
        columns = rng.choice([size for size in (1, 4, 16, 64, 0) if n // 2 % max(size, 1) == 0])
        rows = 1 if rows == m and m & (m - 1) and columns else rows
        shift = rng.choice([-5.0, 5.0])  # so that padding would show

        def reduce(x):
            width = columns or x.shape[-1]
            blocks = x.reshape(*x.shape[:-2], m // rows, rows, x.shape[-1] // width, width)
            if op == "prod":
                spread = 1 + blocks.tanh() / (rows * width)
                return blocks, spread.prod(-1, keepdim=True).prod(-3, keepdim=True)
            return blocks, getattr(blocks + shift, op)((-3, -1), keepdim=True)

        return reduce

    def feed_back(reduce):
        def step(x, outs):
            blocks, reduced = reduce(x)
            return (blocks * (reduced * 0.01).cos() + (reduced * 0.02).tanh()).reshape(x.shape)

        return step

    def store(reduce):
        return lambda x, outs: outs.append(reduce(x)[1].squeeze((-3, -1))) or x

    wide = [
        lambda x, outs: x + tensors.bias,
        lambda x, outs: 0.5 * x + 2 * tensors.c,
        lambda x, outs: outs.append(x) or F.gelu(x),
    ]
    gates = [lambda x, outs: swiglu(x, None), lambda x, outs: x[..., ::2] * x[..., 1::2].sigmoid()]
    steps = [rng.choice([*wide, feed_back(reducer())]), rng.choice([*gates, wide[0]])]
    for _ in range(2):
        steps.append(rng.choice([feed_back, store])(reducer()))
    steps.append(lambda x, outs: x * tensors.gain)

    def function(x):
        outs = []
        for step in steps:
            x = step(x, outs)
        return x, *outs

    return function


@pytest.mark.parametrize("seed", range(24))
def test_random_epilogues_and_shapes_match_eager_torch(seed):
    rng = random.Random(seed)
    form = rng.choice(["dense", "dense", "batched", "ragged_m", "ragged_k"])
    m, n = rng.choice([1, 7, 24, 96, 136]), rng.choice([8, 40, 96, 384, 640])
    last = 64 if form == "ragged_k" else m
    a, b, offs = exact_operands(form, m, n, [last // 3, last], torch.bfloat16)
    product = reference(a, b, offs)
    function = random_epilogue(rng, Captured(product.shape), m, n)
    expected = function(product)
    for kernel in [kernel for kernel in FAMILIES if runs_here(kernel, form, a.dtype)]:
        got = multiply(a, b, offs, lambda x: function(x.float()), kernel)
        # On a GPU the library rounds the product.
        assert_same(got, expected, 0.03 if kernel == "library" and DEVICE != "cpu" else 2e-3)


@pytest.mark.parametrize("kernel", FAMILIES)
def test_rows_past_the_last_offset_reach_no_reduction_and_no_gradient(kernel):
    a, b, offs = exact_operands("ragged_m", ends=[5, 5, 40], dtype=torch.bfloat16)
    gain, bias = randn(64, 1), randn(3, 128, grad=True)
    a[40:], gain[40:] = torch.nan, torch.nan

    def function(x, gain):
        y = (x.float() + gemmtune.per_group(bias, offs, x) - 9) * gain.abs()
        return y.sum(0), y.amax(), groups(y, 32).amax(-1)

    got = multiply(a, b, offs, lambda x: function(x, gain), kernel)
    got, inputs = (*got[:2], got[2][:40]), [bias]
    expected = function(reference(a, b, offs), gain[:40])
    assert_same(got, expected, 0.01)
    assert_near(gradients(got, inputs)[0], gradients(expected, inputs)[0])


@pytest.mark.parametrize("name", ["swiglu with its input", "row groups", "mxfp4", "row norm"])
def test_leading_axes(name):
    a, b = randn(2, 16, 32, dtype=torch.float32), randn(32, 64, dtype=torch.float32)
    tensors = Captured((2, 16, 64))
    got = gemmtune.mm(a, b, lambda x: EPILOGUES[name](x, tensors), kernel="library")
    assert_same(got, EPILOGUES[name](a @ b, tensors))


def test_no_rows():
    a, b = randn(0, 16), randn(16, 64)
    sums, (values, scales) = gemmtune.mm(a, b, lambda x: x.sum(0)), gemmtune.mm(a, b, mxfp8)
    assert (sums.tolist(), values.shape, scales.shape) == ([0] * 64, (0, 64), (0, 2))


@pytest.mark.parametrize("name", ["swiglu", "sums", "mxfp8", "swiglu gradient", "blockwise fp8"])
def test_a_fused_call_allocates_no_full_size_intermediate(name, monkeypatch):
    a, b, _ = operands("dense", 64, 320, 16)
    tensors, sizes = Captured((64, 320), dtype=torch.bfloat16), []

    def allocate(size, stride, **options):
        sizes.append(size[0] * size[1])
        return torch.empty_strided(size, stride, **options)

    monkeypatch.setattr(launch, "_allocate", allocate)
    outs = listed(gemmtune.mm(a, b, lambda x: EPILOGUES[name](x, tensors), kernel="triton"))
    assert 0 <= sum(sizes) - sum(out.numel() for out in outs) <= 64 * 320 / 32


def text_of(function, m=256):
    text, *_, refusal, _ = trace(function, (m, 64), torch.bfloat16, torch.device("cpu"))
    assert text, refusal
    return text


def test_spellings_of_one_graph_share_a_key_at_any_row_count():
    bias = torch.ones(64)

    def first(x):
        gate, up = (x + bias).chunk(2, -1)
        return (F.silu(gate) * up).view(x.shape[0], -1, 16).amax(-1)

    def second(x):
        up = (bias + x)[:, 32:]
        gate = (bias + x).unflatten(1, (2, 32))[:, 0]
        return (up * (gate.sigmoid() * gate)).reshape(-1, 2, 16).max(dim=2).values

    assert text_of(first) == text_of(second) == text_of(first, m=16) == text_of(second, m=1)
    assert len({text_of(lambda x, g=g: groups(x, g).sum(-1)) for g in (8, 16)}) == 2


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.view(24, -1, 32).sum(-1), "32 columns, which do not divide 48"),
        (lambda x: groups(x, 32).sum(-1), "32 columns, which do not divide 48"),
        (lambda x: x.view(-1, 16, 48).sum(1), "16 rows, which do not divide 24"),
        (lambda x: groups(x, 16) * torch.ones(24, 2, 1), r"shape \[24, 2, 1\]"),
        (lambda x: swiglu(x, None) + torch.ones(48, device=DEVICE), r"shape \[48\]"),
        (lambda x: swiglu(x, None) + torch.ones(24, device="meta"), "on meta"),
        (lambda x: x if groups(x, 16).amax(-1).sum() > 0 else -x, "data-dependent"),
    ],
)
def test_bad_epilogues_say_what_is_wrong(function, message):
    with pytest.raises(InputError, match=message):
        gemmtune.mm(randn(24, 16), randn(16, 48), function)


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda x: groups(x, 12).sum(-1), "sum has groups of 12"),
        (lambda x: groups(x, 4).sum(-2), "not neighbours"),
        (lambda x: x.view(-1, 32).amax(-1), "from one row"),
        (lambda x: groups(x, 4).max(-1)[1], "indices"),
        (lambda x: sum(x.chunk(3, -1)), "chunk"),
        (lambda x: x[:, ::2] + x[:, :24], "more than one way"),
        (lambda x: x.sort(-1).values, "sort"),
    ],
)
def test_what_is_not_fused_still_runs_and_says_why(function, named, caplog):
    a, b = randn(24, 16), randn(16, 48)
    with caplog.at_level(logging.INFO, "gemmtune"):
        assert torch.equal(gemmtune.mm(a, b, function), function(gemmtune.mm(a, b)))
    assert named in caplog.text
    assert named in gemmtune.explain(a, b, function)
    with pytest.raises(UnsupportedError, match=named):
        gemmtune.mm(a, b, function, kernel="triton")


@pytest.mark.parametrize("leading", [(8,), (2, 8)])
def test_explain_refuses_what_the_call_would(leading):
    a, b, bias = randn(*leading, 16), randn(16, 32), randn(31)
    with pytest.raises(InputError, match="31"):
        gemmtune.explain(a, b, lambda acc: acc + bias)
    with pytest.raises(InputError, match="no epilogue"):
        gemmtune.explain(a, b, None)


def test_explain_says_that_a_gate_is_fused():
    a, b, offs = operands("ragged_m")
    assert gemmtune.explain(a, b, lambda x: swiglu(x, None), offs).startswith("fused")


@pytest.mark.parametrize("kernel", [None, "triton"])
@pytest.mark.parametrize("grouped", [False, True])
def test_fp8_inputs_with_rowwise_scales(grouped, kernel):
    offs = offsets([5, 5, 40]) if grouped else None
    a = randn(40, 144).to(torch.float8_e4m3fn)
    b = randn(*[3] * grouped, 48, 144).to(torch.float8_e4m3fn).mT
    by_row, by_column = randn(40, 1).float(), randn(3, 48).float()

    def function(x):
        scale = gemmtune.per_group(by_column, offs, x) if grouped else by_column[0]
        return (x * by_row * scale).bfloat16()

    product = reference(a, b, offs)
    assert_same(multiply(a, b, offs, None, kernel), product.bfloat16(), 0.01)
    assert_same(multiply(a, b, offs, function, kernel), function(product), 0.01)


@pytest.mark.parametrize("name", ["swiglu with its input", "layer norm", "row groups", "mxfp8"])
def test_compiled_with_any_row_count(name):
    torch.compiler.reset()
    b = randn(16, 128, dtype=torch.float32, grad=name in DIFFERENTIABLE)
    tensors = Captured((8, 128))

    def model(a):
        return gemmtune.mm(a, b, lambda x: EPILOGUES[name](x, tensors), kernel="library")

    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for rows in (16, 40):
        a = randn(rows, 16, dtype=torch.float32)
        torch._dynamo.mark_dynamic(a, 0)
        with torch.compiler.set_stance("default" if rows == 16 else "fail_on_recompile"):
            got = compiled(a)
        assert_same(got, model(a))
        if b.requires_grad:
            assert_near(gradients(got, [b])[0], gradients(model(a), [b])[0], 1e-4)
