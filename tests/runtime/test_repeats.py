"""A repeated call skips its checks only while nothing that they read has changed."""

import gc
import types
import weakref
from unittest import mock

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
from torch.utils.flop_counter import FlopCounterMode

import gemmtune
from gemmtune.core.errors import InputError, UnsupportedError
from gemmtune.core.results import Candidate
from gemmtune.kernels.epilogue.trace_cache import cached_trace
from gemmtune.kernels.tl.kernel import TritonKernel
from gemmtune.runtime import ops, winners
from gemmtune.runtime.devices import device_spec
from support.calls import times_run
from support.products import DEVICE, assert_near, offsets, operands, randn, reference

WARM_UP = 3  # calls, after which the next is a repeat

now = types.SimpleNamespace()


def epilogue(acc):
    return now.act(acc * now.gain + now.bias) - now.other


def call():
    return gemmtune.grouped_mm(now.a, now.b, now.offs, epilogue)


def assert_right():
    assert_near(call(), epilogue(reference(now.a, now.b, now.offs)))


def is_repeat(call=call):
    return not times_run(cached_trace, call)


@pytest.fixture(autouse=True)
def repeating(daemon):
    now.a, now.b, now.offs = operands("ragged_m", ends=[5, 5, 24])
    now.bias, now.other, now.gain, now.act = randn(24), randn(24, 1), 0.5, torch.relu
    for _ in range(WARM_UP):
        call()
    assert is_repeat()


def misaligned(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


@pytest.mark.parametrize(
    ("name", "change", "same"),
    [
        ("a", lambda a: a * 2, True),
        ("offs", lambda _: offsets([0, 20, 24]), True),
        ("bias", lambda bias: bias + 3, True),
        ("a", misaligned, False),
        ("b", lambda b: b.contiguous(), False),
        ("bias", misaligned, False),
        ("bias", lambda bias: bias.float(), False),
        ("bias", lambda bias: bias[:, None], False),
        ("bias", lambda _: randn(48)[::2], False),
        ("bias", lambda _: now.other, False),
        ("gain", lambda _: -3.0, False),
        ("act", lambda _: torch.tanh, False),
    ],
)
def test_a_change_is_followed(name, change, same):
    setattr(now, name, change(getattr(now, name)))
    assert is_repeat() == same
    for _ in range(WARM_UP):
        assert_right()


@pytest.mark.parametrize(
    ("name", "first", "second", "seen"),
    [
        ("gain", 2.0, -3.0, False),
        ("gain", 2.0, -3.0, True),
        ("act", torch.relu, torch.tanh, False),
        ("act", torch.relu, torch.tanh, True),
    ],
)
def test_a_change_during_a_call_does_not_outlast_it(name, first, second, seen):
    """As when another thread makes it, while the launch has let go of the interpreter."""
    if seen:
        setattr(now, name, second)
        for _ in range(WARM_UP):
            call()
    setattr(now, name, first)
    for _ in range(WARM_UP):
        call()
    winners.clear()  # the next call has a known trace, and is no repeat
    product = ops.product

    def changing(*args):
        setattr(now, name, second)
        return product(*args)

    with mock.patch.object(ops, "product", changing):
        call()
    assert getattr(now, name) is second
    for _ in range(WARM_UP + 1):
        assert_right()


@pytest.mark.parametrize("name", ["a", "b", "bias"])
def test_a_tensor_that_comes_to_need_a_gradient_gets_it(name):
    leaf = getattr(now, name).requires_grad_()
    with torch.no_grad():
        assert not any(call().requires_grad for _ in range(WARM_UP + 1))
    (expected,) = torch.autograd.grad(epilogue(reference(now.a, now.b, now.offs)).sum(), leaf)
    for _ in range(WARM_UP + 1):
        assert_near(torch.autograd.grad(call().sum(), leaf)[0], expected, 0.05)


def test_values_for_each_group_follow_the_offsets_that_they_are_given():
    def biased(acc):
        return acc + gemmtune.per_group(now.table, now.ends, acc) * now.rows[:, None]

    def run():
        return gemmtune.grouped_mm(now.a, now.b, now.offs, biased)

    for own, ends in [(True, [5, 5, 24]), (True, [0, 9, 24]), (False, [20, 22, 24])]:
        now.ends = offsets(ends)
        now.offs = now.ends if own else offsets([1, 2, 24])
        for _ in range(WARM_UP + 1):
            now.table, now.rows = randn(3, 24), randn(24)
            assert_near(run(), biased(reference(now.a, now.b, now.offs)))
        assert is_repeat(run) == own


@pytest.mark.parametrize(
    ("leading", "captured", "repeats"),
    [
        ((2, 3), (24,), True),
        ((2, 3), (1, 1, 24), True),
        ((2, 3), (2, 3, 1), True),
        ((2, 1, 3), (2, 1, 3, 24), True),
        ((1, 1), (1, 1, 24), True),
        ((4, 1), (4, 1, 24), True),
        ((2, 3, 1), (2, 3, 1, 1), True),
        ((2, 3), (2, 1, 24), False),
    ],
)
def test_leading_axes_that_run_as_one(leading, captured, repeats):
    def both(acc):
        return acc * now.gain + now.bias, acc.unflatten(-1, (3, 8)).sum(-1)

    def run():
        return gemmtune.mm(now.a, now.b, both)

    now.b = randn(24, 24)
    for turned in (False, True):
        for _ in range(4):
            now.a, now.bias = randn(*leading, 24), randn(*captured)
            if turned and len(leading) == 2:
                now.a = now.a.transpose(0, 1).contiguous().transpose(0, 1)
            for got, expected in zip(run(), both(now.a.float() @ now.b.float()), strict=True):
                assert got.shape == expected.shape
                assert_near(got, expected)
        assert is_repeat(run) == (repeats and now.a.is_contiguous())


@pytest.mark.parametrize("rows", [17, 20, 23])
def test_another_row_count_of_the_bucket_is_a_repeat(rows):
    def with_rows(rows):
        now.a, now.b, now.offs = operands("ragged_m", m=rows, n=32, ends=[5, 5, rows])
        now.bias, now.other = randn(32), randn(rows, 1)

    for earlier in (18, 19, 21, 22):
        with_rows(earlier)
        call()
    with_rows(rows)
    assert is_repeat()
    assert_right()
    now.other = randn(rows + 1, 1)
    with pytest.raises(InputError, match="does not broadcast"):
        call()


def test_a_mode_still_sees_the_op():
    with FlopCounterMode(display=False) as counter:
        call()
    assert counter.get_total_flops() == 2 * 24**3


def test_a_tangent_is_still_refused():
    with forward_ad.dual_level():
        now.a = forward_ad.make_dual(now.a, now.a)
        with pytest.raises(Exception, match=r"(?i)forward|jvp"):
            call()


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("offs", lambda offs: offs.long()),
        ("offs", lambda offs: offs[:2]),
        ("b", lambda b: b.half()),
        ("b", lambda b: b.to("meta")),
        ("a", lambda a: a.to_sparse()),
        ("a", lambda a: a[0, 0]),
    ],
)
def test_bad_input_is_still_refused(name, change):
    setattr(now, name, change(getattr(now, name)))
    with pytest.raises((InputError, UnsupportedError)):
        call()


def test_a_refresh_switches_the_kernel(daemon, ran):
    (record,) = winners.site_states()
    config = TritonKernel(tma=False).space(record.site, device_spec(torch.device(DEVICE)))[1]
    daemon.publish({24: Candidate("triton.pointer", config)})
    assert gemmtune.refresh(wait=True)
    for _ in range(3):
        assert_right()
    assert ran == [config] * 3


def test_a_repeat_is_counted():
    ((meter,),) = (record.meters.values() for record in winners.site_states())
    before = meter.calls
    assert is_repeat()
    assert meter.calls == before + 1


def test_no_tensor_is_kept():
    tensors = [weakref.ref(getattr(now, name)) for name in ("a", "b", "bias")]
    now.a = now.b = now.bias = None
    gc.collect()
    assert not any(tensor() is not None for tensor in tensors)
