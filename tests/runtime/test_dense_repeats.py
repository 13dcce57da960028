"""A repeated `mm` skips its checks only while nothing that they read has changed."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import gemmtune
from gemmtune.core.errors import InputError, UnsupportedError
from gemmtune.runtime import dense_repeats, winners
from support.products import assert_near, randn

SHAPES = {"2-D": (30, 16), "3-D": (2, 15, 16), "4-D": (2, 1, 15, 16)}


@pytest.fixture
def repeated(monkeypatch):
    """The plan of each call that has run as a repeat."""
    plans, launched = [], dense_repeats.launched
    monkeypatch.setattr(
        dense_repeats, "launched", lambda plan, it: plans.append(plan) or launched(plan, it)
    )
    return plans


@pytest.fixture(params=SHAPES)
def warm(request, repeated):
    """Operands whose next call is the first repeat."""
    a, b = randn(*SHAPES[request.param]), randn(16, 24)
    for _ in range(2):
        gemmtune.mm(a, b)
    assert not repeated
    return a, b


def assert_right(a, b, **options):
    found, expected = gemmtune.mm(a, b, **options), a.float() @ b.float()
    assert (found.shape, found.stride()) == (expected.shape, expected.stride())
    assert_near(found, expected)


@pytest.mark.parametrize("kernel", [None, "triton"])
def test_a_repeat_reads_its_own_tensors(warm, kernel, repeated):
    a, b = warm
    for _ in range(3):
        repeated.clear()
        assert_right(randn(2, *a.shape)[1], randn(*b.shape), kernel=kernel)
    assert len(repeated) == 1


def test_one_repeat_serves_a_bucket_of_rows(repeated):
    b = randn(16, 24)
    for rows in (25, 26, 32, 27, 33, 0, 0, 0):
        a = randn(rows, 16)
        assert gemmtune.mm(a, b).shape == (rows, 24)
        if rows:
            assert_right(a, b)
    assert len(repeated) == 6


CHANGES = {
    "misaligned": lambda t: t.new_empty(t.numel() + 1)[1:].view(t.shape).copy_(t),
    "negated": lambda t: t._neg_view(),
    "transposed": lambda t: t.mT.contiguous().mT,
    "padded": lambda t: torch.cat([t, t], -1)[..., : t.shape[-1]],
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_another_layout_is_no_repeat_of_the_first(warm, change, repeated):
    a, b = warm
    for operands in [(a, change(b))] + [(change(a), b)] * (a.dim() < 4):
        repeated.clear()
        assert_right(*operands)
        assert not repeated
        assert_right(*operands)


def test_torch_still_sees_what_it_must(warm, repeated):
    a, b = warm
    with FlopCounterMode(display=False) as counter:
        gemmtune.mm(a, b)
    assert counter.get_total_flops() == 2 * a.numel() * 24
    with torch.autocast(a.device.type, torch.float16):
        assert gemmtune.mm(a, b).dtype == torch.float16 != a.dtype
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        gemmtune.mm(forward_ad.make_dual(a, a), b)
    assert not repeated
    with torch.no_grad():
        for _ in range(2):
            assert not gemmtune.mm(a, b.requires_grad_()).requires_grad
    assert gemmtune.mm(a, b).requires_grad
    assert len(repeated) == 1


def test_a_wrong_call_is_still_refused_and_new_winners_are_taken(warm, repeated):
    a, b = warm
    with pytest.raises(InputError, match="K is 8"):
        gemmtune.mm(a[..., :8], b)
    with pytest.raises(InputError, match="cast one"):
        gemmtune.mm(a, b.half())
    with pytest.raises(UnsupportedError, match="sparse"):
        gemmtune.mm(a, b.to_sparse())
    winners.drop_plans()
    assert_right(a, b)
    assert not repeated
