import functools
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import gemmtune
from gemmtune.runtime import winners
from support.products import (
    DEVICE,
    ENDS,
    FORMS,
    assert_near,
    live,
    multiply,
    operands,
    randn,
    reference,
)

END = ENDS[-1]


def assert_same_gradients(got, expected, seed, form, leaves):
    pairs = zip(
        torch.autograd.grad(got, leaves, seed),
        torch.autograd.grad(expected, leaves, live(seed, form).float()),
        strict=True,
    )
    for ours, theirs in pairs:
        assert_near(ours, theirs)


def poison_tail(form, a, b, *outputs):
    with torch.no_grad():
        tails = {
            "ragged_m": lambda: [t[END:] for t in (a, *outputs) if t.dim() == 2],
            "ragged_n": lambda: [t[..., END:] for t in (b, *outputs) if t.dim()],
            "ragged_k": lambda: [a[:, END:], b[END:]],
        }
        for tail in tails.get(form, list)():
            tail.fill_(math.nan)


@pytest.mark.parametrize("flips", list(itertools.product([False, True], repeat=2)))
@pytest.mark.parametrize("form", FORMS)
def test_gradients_have_their_operands_layout_and_no_nan_from_the_tail(form, flips):
    a, b, offs = operands(form, flips=flips)
    out = multiply(a.requires_grad_(), b.requires_grad_(), offs)
    strides = [g.stride() for g in torch.autograd.grad(out, (a, b), torch.ones_like(out))]
    assert strides == [a.stride(), b.stride()]
    seed = randn(*out.shape)
    poison_tail(form, a, b, seed)
    assert_same_gradients(multiply(a, b, offs), reference(a, b, offs), seed, form, (a, b))


@pytest.mark.parametrize("kernel", [None, "triton"])
@pytest.mark.parametrize("form", FORMS)
def test_gradients_through_an_epilogue_ignore_nan_in_the_tail(form, kernel):
    a, b, offs = operands(form, dtype=torch.float16)
    captured = [
        randn(dtype=torch.float32, grad=True),
        randn(24, grad=True),
        randn(24, 1, grad=True),
    ]
    captured.append(randn(24, 24, dtype=torch.float32, grad=True))

    def epilogue(acc, tensors=captured):
        scalar, row, column, full = tensors
        return F.silu(acc * scalar + row) * column * 0.5 + full * acc

    seed = randn(*reference(a, b, offs).shape[:-2], 24, 24, dtype=torch.float32)
    poison_tail(form, a, b, seed, *captured)
    got = multiply(a.requires_grad_(), b.requires_grad_(), offs, epilogue, kernel)
    expected = epilogue(reference(a, b, offs), [live(tensor, form) for tensor in captured])
    assert_same_gradients(got, expected, seed, form, (a, b, *captured))


@pytest.mark.parametrize("kernel", [None, "triton"])
@pytest.mark.parametrize("form", ["dense", "ragged_m"])
def test_a_linear_epilogue_saves_nothing_of_its_own(form, kernel):
    a, b, offs = operands(form, n=12)
    bias, residual, saved = randn(12, grad=True), randn(24, 12, grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        got = multiply(a.requires_grad_(), b, offs, lambda y: 2 * y + bias + residual, kernel)
    assert [tensor.data_ptr() for tensor in saved if tensor is not offs] == [b.data_ptr()]
    seed = randn(24, 12)
    poison_tail(form, a, b, seed)
    expected = 2 * reference(a, b, offs) + bias + live(residual, form)
    assert_same_gradients(got, expected, seed, form, (a, bias, residual))


def test_the_tail_reaches_no_gradient_through_an_unfused_epilogue():
    a, b, offs = operands("ragged_m")
    bias, seed = randn(24, grad=True), randn(24, 24)
    poison_tail("ragged_m", a, b, seed)

    def epilogue(acc):
        return F.gelu(acc + bias).cumsum(-1)

    got = multiply(a.requires_grad_(), b.requires_grad_(), offs, epilogue)
    assert_same_gradients(got, epilogue(reference(a, b, offs)), seed, "ragged_m", (a, b, bias))


def test_empty_groups_and_the_tail_get_exactly_zero():
    a, b, offs = operands("ragged_m")
    out = multiply(a.requires_grad_(), b.requires_grad_(), offs, kernel="triton")
    dirty = [torch.full_like(tensor, math.nan) for tensor in (a, b, a, b)]
    del dirty
    out.sum().backward()
    assert (a.grad[END:] == 0).all()
    assert (b.grad[1] == 0).all()


def test_no_rows_give_a_zero_weight_gradient():
    a, b, offs = operands("ragged_m", m=0, ends=[0, 0, 0])
    bias = randn(24, grad=True)
    out = multiply(a.requires_grad_(), b.requires_grad_(), offs, lambda y: F.gelu(y + bias))
    out.sum().backward()
    assert a.grad.shape == a.shape
    assert (b.grad == 0).all()
    assert (bias.grad == 0).all()


@pytest.mark.parametrize("epilogue", [lambda y: y, F.silu])
@pytest.mark.parametrize("reduce", [torch.sum, lambda y: y.sum(-1).sin().sum()])
@pytest.mark.parametrize("form", FORMS)
def test_gradients_with_zero_strides(form, reduce, epilogue):
    a, b, offs = operands(form, ends=[5, 5, 24], dtype=torch.float32)
    leaves = a.requires_grad_(), b.requires_grad_()
    got, expected = multiply(a, b, offs, epilogue), epilogue(reference(a, b, offs))
    assert_same_gradients(reduce(got), reduce(expected), randn(dtype=got.dtype), "dense", leaves)


def test_outputs_may_be_unused_boolean_or_changed_in_place():
    a, b, _ = operands("dense")
    _, hidden, mask = gemmtune.mm(a.requires_grad_(), b, lambda y: (y.exp(), y.tanh(), y > 0))
    assert not mask.requires_grad
    expected = reference(a, b, None).tanh() * 2
    assert_same_gradients(hidden.mul_(2), expected, randn(24, 24), "dense", (a,))


def test_a_kink_is_found_on_the_unrounded_product():
    a, b = (torch.tensor(x, device=DEVICE).bfloat16() for x in ([[256.0, 1.0]], [[1.0], [1.0]]))
    gemmtune.mm(a.requires_grad_(), b, lambda acc: F.relu(acc - 256)).backward()
    assert a.grad.tolist() == [[1, 1]]


def test_second_derivatives():
    a, b, _ = operands("dense", dtype=torch.float32)
    a.requires_grad_()

    def penalty(out):
        return torch.autograd.grad(out.sum(), a, create_graph=True)[0].square().sum()

    got, expected = penalty(gemmtune.mm(a, b, F.silu)), penalty(F.silu(a @ b))
    assert_same_gradients(got, expected, torch.ones_like(got), "dense", (a,))


def test_a_forward_mode_tangent_is_not_silently_dropped():
    a, b, _ = operands("dense")
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        gemmtune.mm(forward_ad.make_dual(a, a), b)


@pytest.mark.parametrize("form", ["dense", "ragged_m"])
def test_autocast(form):
    a, b, offs = operands(form, dtype=torch.float32)
    leaves = a.requires_grad_(), b.requires_grad_()
    with torch.autocast(DEVICE, torch.bfloat16):
        got = multiply(a, b, offs, F.silu)
    assert got.dtype == torch.bfloat16
    assert_same_gradients(got, F.silu(reference(a, b, offs)), randn(24, 24), form, leaves)


def keep_products():
    return create_selective_checkpoint_contexts([torch.ops.gemmtune.grouped_mm.default])


@pytest.mark.parametrize(
    ("options", "launches"),
    [
        ({"use_reentrant": True}, 4),
        ({"use_reentrant": False}, 4),
        ({"use_reentrant": False, "context_fn": keep_products}, 3),
    ],
    ids=["reentrant", "plain", "selective"],
)
def test_checkpointing(options, launches, monkeypatch):
    a, b, offs = operands("ragged_m", ends=[5, 5, 24])
    leaves = a.requires_grad_(), b.requires_grad_(), randn(24, grad=True)

    def layer(a, b, bias):
        return gemmtune.grouped_mm(a, b, offs, lambda acc: F.gelu(acc + bias)).sin()

    expected = torch.autograd.grad(layer(*leaves).sum(), leaves)
    count, launch_for = [], winners.launch_for

    def counted(launch, *args):
        count.append(1)
        return launch(*args)

    winners.clear()
    monkeypatch.setattr(
        winners, "launch_for", lambda *a: functools.partial(counted, launch_for(*a))
    )
    checkpoint(layer, *leaves, **options).sum().backward()
    assert len(count) == launches
    for leaf, wanted in zip(leaves, expected, strict=True):
        assert_near(leaf.grad, wanted)
