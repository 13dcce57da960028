import functools
import json
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode

from gemmtune.core.epilogue import Epilogue
from gemmtune.core.errors import InputError
from gemmtune.core.wire import from_data
from gemmtune.kernels.epilogue import decompositions
from gemmtune.kernels.epilogue.autodiff import derive
from gemmtune.kernels.epilogue.evaluate import evaluate
from gemmtune.kernels.epilogue.trace import trace
from gemmtune.kernels.layout import DTYPES

CPU = torch.device("cpu")
VALUES = [
    0.0,
    0.0,
    1.0,
    -1.0,
    3.0,
    -3.0,
    6.0,
    0.5,
    0.25,
    -0.3,
    2.2,
    25.0,
    -25.0,
    100.0,
    -100.0,
    1e-3,
]
ACC = torch.tensor(VALUES).view(4, 4)
ROW = torch.tensor([0.5, -1.0, 2.0, 0.25])
MASK = torch.arange(16).view(4, 4) % 3 == 0


def in_place(x):
    y = x * 2
    alias = y.float()
    y += ROW
    alias *= 0.5
    return y.relu_(), x


def named(name, *args, **kwargs):
    return pytest.param(lambda x: getattr(F, name)(x, *args, **kwargs), id=f"{name}{args}{kwargs}")


UNARY = "neg abs exp exp2 log log2 log10 log1p expm1 sqrt rsqrt sin cos erf tanh sigmoid floor ceil"
UNARY += " reciprocal square sign relu isnan isfinite"
ACTIVATIONS = "relu relu6 leaky_relu hardtanh hardsigmoid hardswish elu gelu silu softplus mish"
FUNCTIONS = [
    *(pytest.param(getattr(torch, name), id=name) for name in UNARY.split()),
    *(named(name) for name in (*ACTIVATIONS.split(), "logsigmoid", "sigmoid", "tanh")),
    named("gelu", approximate="tanh"),
    named("leaky_relu", 0.2),
    named("softplus", beta=2, threshold=6),
    named("elu", alpha=0.5),
    named("hardtanh", -0.3, 3.0),
    *(pytest.param(lambda x, e=e: x**e, id=f"pow{e}") for e in (0, 1, 2, 3, 7, -1, -2, 0.5, 1.5)),
    torch.nn.GELU("tanh"),
    torch.nn.SiLU(),
    torch.special.expit,
    functools.partial(torch.pow, exponent=-0.5),
    lambda x: (x + ROW, ROW + x, x - ROW, ROW - x),
    lambda x: (x * ROW, ROW * x, x / ROW, ROW / x),
    lambda x: (x + 2, 2 + x, x - 2, 2 - x),
    lambda x: (x * 2.5, 2.5 * x, x / 4, 4 / x),
    lambda x: [-x, +x, abs(x), x.clone(), x.contiguous()],
    lambda x: (torch.add(x, ROW, alpha=2), x.sub(ROW, alpha=3), torch.rsub(x, ROW)),
    lambda x: torch.addcmul(ROW, x, x, value=0.5),
    lambda x: (x.clamp(-2, 4), x.clamp(min=0.1), torch.clip(x, max=ROW + 9), x.clamp_min(1.5)),
    lambda x: (torch.maximum(x, ROW), x.minimum(ROW), torch.max(x, ROW), ROW.min(x)),
    lambda x: (x < 1, x <= 1, x > ROW, x >= 1, x == 0, x != 0, x > ROW, x < 1),
    lambda x: ((x > 0) & MASK, MASK | (x > 0), (x > 0) ^ (x > 1), ~(x > 0)),
    lambda x: (torch.where(x > 0, x, 0.1 * x), x.where(MASK, ROW), ROW.where(x > 0, x)),
    lambda x: (torch.where(MASK, 1.5, x), torch.where(x > 0, x, torch.zeros_like(x))),
    lambda x: (x.masked_fill(MASK, -math.inf), x * (x > 0), x * MASK, (x > 0).float()),
    lambda x: (torch.ones_like(x) - x, torch.full_like(x, 3.0) * x, x.bool()),
    lambda x: (x.half(), x.bfloat16().float() * 3, x.to(torch.float16) * ROW, x.to(dtype=x.dtype)),
    lambda x: (x.type_as(ROW), x.to(ROW.half()), x.type(torch.float16), x.to(x.device)),
    lambda x: x / x.shape[-1] * x.size(0) + x.dim() + len(x),
    in_place,
]


def traced(function, dtype=torch.float32, shape=(4, 4), device=CPU):
    text, captures, scalars, _, refusal, _ = trace(function, shape, dtype, device)
    assert refusal == ""
    name = str(dtype).removeprefix("torch.")
    graph = from_data(Epilogue, json.loads(text)) if text else Epilogue.identity(name)
    return graph, captures, scalars


def listed(result):
    return list(result) if isinstance(result, tuple | list) else [result]


def refusal_of(function):
    return trace(function, (4, 4), torch.bfloat16, CPU).refusal


@pytest.mark.parametrize("function", FUNCTIONS)
def test_values_match_torch(function):
    acc = ACC.clone()
    acc[0, 0] = math.nan
    graph, captures, scalars = traced(function)
    got = evaluate(graph, acc, captures, scalars)
    torch.testing.assert_close(got, listed(function(acc.clone())), equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("function", FUNCTIONS[:-1])
def test_dtypes_match_torch(function, dtype):
    graph, *_ = traced(function, dtype)
    assert [DTYPES[o.dtype] for o in graph.outputs] == [
        out.dtype for out in listed(function(ACC.to(dtype)))
    ]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_gradients_match_torch_at_the_kinks_too(function):
    graph, captures, scalars = traced(function)
    acc = ACC.clone().requires_grad_()
    for number, out in enumerate(listed(function(acc.clone()))):
        if not out.requires_grad:
            continue
        seed = torch.linspace(0.5, 2, 16).view(4, 4).to(out.dtype)
        (expected,) = torch.autograd.grad(out, acc, seed, retain_graph=True)
        given = [i == number for i in range(len(graph.outputs))]
        derivative = derive(graph, "float32", given, [True] + [False] * len(captures), False)
        values = [ACC, *captures, *[seed] * len(given), None]
        if derivative.graph:
            source, *others = (values[i] for i in derivative.reads)
            values += evaluate(derivative.graph, source.float(), others, scalars)
        got = torch.zeros(4, 4) if derivative.results[0] is None else values[derivative.results[0]]
        defined = expected.isfinite() & out.isfinite()
        loose = {"rtol": 1e-2 if "cast" in str(graph) else 1e-4, "atol": 1e-5}
        torch.testing.assert_close(got[defined], expected[defined], **loose)


@pytest.mark.parametrize("seed", range(5))
def test_promotion_matches_torch_on_random_programs(seed):
    rng = random.Random(seed)
    dtypes = [torch.bfloat16, torch.float16, torch.float32]
    others = [torch.ones(shape, dtype=d) for d in (*dtypes, torch.bool) for shape in ((), (4,))]
    ops = [torch.add, torch.mul, torch.div, lambda x, y: torch.where(MASK, x, y)]
    for _ in range(40):
        program = [(rng.choice(ops), rng.choice([*others, 2, 0.5])) for _ in range(2)]

        def function(x, program=program):
            return tuple(x := op(x, other) for op, other in program)

        dtype = rng.choice(dtypes)
        got = [DTYPES[out.dtype] for out in traced(function, dtype)[0].outputs]
        assert got == [out.dtype for out in function(ACC.to(dtype))]


def test_dtypes_under_cuda_autocast_match_torch():
    functions = [getattr(torch, name) for name in UNARY.split()[:-2]]
    functions += [getattr(F, name) for name in ACTIVATIONS.split()]
    functions += [lambda x: x**2, lambda x: 1 / x, lambda x: x * 2]
    with FakeTensorMode():
        acc = torch.empty(4, 4, dtype=torch.float16, device="cuda")
        torch.set_autocast_enabled("cuda", True)
        try:
            expected = [function(acc).dtype for function in functions]
            graphs = [traced(f, torch.float16, device=acc.device)[0] for f in functions]
        finally:
            torch.set_autocast_enabled("cuda", False)
    assert [DTYPES[graph.outputs[0].dtype] for graph in graphs] == expected
    assert len(set(expected)) == 2
    assert decompositions.ARITHMETIC.keys() >= decompositions.AUTOCAST_TO_FLOAT32


def test_only_casts_round():
    acc = torch.full((4, 4), 1 + 2**-10)
    for function, expected in ((lambda x: x - 1, 2**-10), (lambda x: x.to(x.dtype) - 1, 0.0)):
        graph, captures, scalars = traced(function, torch.bfloat16)
        assert evaluate(graph, acc, captures, scalars)[0][0, 0].item() == expected


def test_numbers_and_tensors_are_arguments_but_an_exponent_is_not():
    def text(scale, bias, exponent):
        return trace(lambda x: (x * scale + bias) ** exponent, (4, 4), torch.bfloat16, CPU).text

    assert text(2.0, ROW, 2) == text(1.0, ROW * 2, 2) != text(2.0, ROW, 3)


@pytest.mark.parametrize("function", [lambda x: x, lambda x: x.float().to(x.dtype)])
def test_the_identity_is_no_epilogue(function):
    assert trace(function, (4, 4), torch.bfloat16, CPU)[::4] == ("", "")


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.floor()

    @staticmethod
    def backward(ctx, grad):
        return grad


def relu(x):
    """Not torch's, though it has the name and the protocol."""
    return torch.overrides.handle_torch_function(relu, (x,), x)


def changes_an_alias(x):
    y = x.to(x.dtype)
    y += 1
    return x


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda x: x.cumsum(0), "cumsum"),
        (lambda x: F.softmax(x, -1).to(x.dtype), "softmax"),
        (lambda x: x[:, 1:], "indexing"),
        (lambda x: x.chunk(4, -1), "chunk"),
        (lambda x: torch.cat([ROW[None], x]), "cat"),
        (lambda x: x.max(-1).indices, "max"),
        (lambda x: x.T, "T"),
        (lambda x: x if x.is_contiguous() else -x, "is_contiguous"),
        (lambda x: x**ROW, "exponent"),
        (lambda x: x.to(torch.int8), "int8"),
        (lambda x: x * torch.arange(4), "int64"),
        (lambda x: (x > 0) * 2, "mul"),
        (lambda x: x + ROW.view(1, 1, 4), "more dimensions"),
        (lambda x: x.div(2, rounding_mode="floor"), "div"),
        (lambda x: ROW.type_as(x), "type_as"),
        (lambda x: F.dropout(x, 0.5), "dropout"),
        (lambda x: {"y": x}, "returns something"),
        (lambda x: (x, ROW), "returns something"),
        (lambda x: (x,) * 9, "outputs"),
        (lambda x: functools.reduce(lambda y, _: y.sin(), range(300), x), "nodes"),
        (lambda x: 1 // 0, "division"),
        (StraightThrough.apply, "autograd.Function"),
        (relu, "relu"),
        (changes_an_alias, "shares"),
    ],
)
def test_what_cannot_be_fused_is_named(function, named):
    assert named in refusal_of(function)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x if (x > 0).any() else -x,
        lambda x: x / x.abs().max().item(),
        lambda x: x * float(x[0, 0]),
        lambda x: max(x, 0),
    ],
)
def test_a_data_dependent_branch_is_an_error(function):
    with pytest.raises(InputError, match=r"data-dependent branch.*torch\.where"):
        refusal_of(function)


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        lambda x, t: t.add_(x),
        lambda x, t: t.__iadd__(x),
        lambda x, t: t.copy_(x),
        lambda x, t: t.__setitem__(..., x),
        lambda x, t: torch.add(x, 1, out=t),
        lambda x, t: (x * t, t.mul_(2))[0],
        lambda x, t: (x * t, t[0].zero_())[0],
        lambda x, t: (x * t, F.relu(t, inplace=True))[0],
    ],
)
def test_changing_a_captured_tensor_is_an_error_even_on_a_later_call(change, inference):
    with torch.inference_mode(inference):
        tensor = -torch.ones(4, 4)
        changing = False

        def function(x):
            return change(x, tensor) if changing else x * tensor

        assert refusal_of(function) == ""
        changing = True
        with pytest.raises(InputError, match="in place"):
            refusal_of(function)


def test_a_side_effect_is_refused_before_it_happens():
    steps = torch.zeros(())
    with pytest.raises(InputError, match="side effects"):
        refusal_of(lambda x: (steps.add_(1), x.cumsum(0))[1])
    assert steps == 0


def test_a_value_that_escapes_cannot_be_used():
    leaked = []
    with pytest.raises(InputError, match="side effects"):
        refusal_of(lambda x: leaked.append(x) or x)
    with pytest.raises(InputError, match="after it returned"):
        leaked[0] + 1
