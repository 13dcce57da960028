"""Functions that a tape could get wrong in silence."""

import functools
import gc
import types
from unittest import mock

import numpy as np
import pytest
import torch

import gemmtune
from gemmtune.core.epilogue import Epilogue, Node, Output
from gemmtune.core.errors import InputError
from gemmtune.core.keys import canonical_json
from gemmtune.runtime.sites import graph_of

A, B = torch.randn(8, 4), torch.randn(4, 16)


def assert_like_eager(function):
    torch.testing.assert_close(gemmtune.mm(A, B, function), function(A @ B))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, first: x.std(first),
        lambda x, first: x.unflatten(-1, (-1, 2))[..., first],
    ],
)
def test_a_bool_is_not_the_number_that_it_equals(function):
    for value in (0, False, True, 1):
        assert_like_eager(lambda x, value=value: function(x, value))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, zero: 1 / (x * zero),
        lambda x, zero: 1 / torch.full_like(x, zero),
        lambda x, zero: 1 / x.abs().clamp(max=zero),
    ],
)
def test_a_zero_keeps_its_sign(function):
    for zero in (0.0, -0.0):
        assert_like_eager(lambda x, zero=zero: function(x, zero))


def test_a_graph_cannot_hold_a_zero_whose_sign_it_would_lose():
    text = canonical_json(Epilogue((Node("constant", value=0.0),), (Output(0, "float32"),)))
    with pytest.raises(InputError, match=r"node 0 .* is -0\.0, which must be passed as a scalar"):
        graph_of(text.replace("0.0", "-0.0"))


@pytest.mark.parametrize("kernel", [None, "library"])
@pytest.mark.parametrize("rest", [torch.relu, lambda x: x.softmax(-1)])
@pytest.mark.parametrize("returned", [False, True])
def test_keeping_a_value_is_a_side_effect(kernel, rest, returned):
    state = types.SimpleNamespace()

    def observed(x):
        state.amax = x.abs().amax()
        return (rest(x), state.amax) if returned else rest(x)

    with pytest.raises(InputError, match="side effects"):
        gemmtune.mm(A, B, observed, kernel=kernel)


def changers(rest):
    count, log, counts, state = 0, list(range(1000)), {"n": 0}, types.SimpleNamespace(step=0.5)

    def counting(x):
        nonlocal count
        count += 1
        return rest(x) * count

    def stepping(x):
        state.step *= 2
        return rest(x)

    def tallying(tally, x):
        tally["n"] += 1
        return rest(x)

    class Layer(torch.nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return rest(x)

    return [
        ("count", counting),
        ("log", lambda x: log.append(1) or rest(x)),
        ("state.step", lambda x: stepping(x) + 1),
        ("an argument", functools.partial(tallying, counts)),
        ("self.calls", Layer()),
        ("self.calls", Layer().forward),
    ]


@pytest.mark.parametrize("rest", [torch.relu, lambda x: x.softmax(-1)])
def test_changing_a_python_object_on_every_run_is_a_side_effect(rest):
    for name, function in changers(rest) * 2:
        with pytest.raises(InputError, match=f"changes `{name}` each time.*no side effects"):
            gemmtune.mm(A, B, function)


def test_filling_a_cache_is_no_side_effect():
    cache = {}

    def scaled(x):
        if "gain" not in cache:
            cache["gain"] = torch.full((), 3.0)
        cache["columns"] = x.shape[-1] * 1000
        return x * cache["gain"]

    assert_like_eager(scaled)


def test_setting_a_tensors_data_is_a_side_effect():
    amax = torch.zeros(())

    def observed(x):
        amax.data = x.amax()
        return x

    with pytest.raises(InputError, match="side effects"):
        gemmtune.mm(A, B, observed)
    assert amax == 0


def test_a_reference_cycle_is_no_side_effect_and_costs_one_collection():
    def horner(x):
        def terms(count):
            return x * terms(count - 1) + 1 if count else x

        return terms(2)

    with mock.patch.object(gc, "collect", wraps=gc.collect) as collect:
        for _ in range(4):
            assert_like_eager(horner)
    assert collect.call_count <= 1


@pytest.mark.parametrize("kernel", [None, "library"])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.view(-1, 3, 16).sum(1),
        lambda x: x.float().view(8 // 7, 7, 16).sum(1),
        lambda x: x.unflatten(0, (-1, 3)).sum(1),
        lambda x: x.reshape(-1, 5).amax(-1),
    ],
)
def test_a_group_of_any_size_must_divide_its_axis(function, kernel):
    with pytest.raises(InputError, match="do not divide"):
        gemmtune.mm(A, B, function, kernel=kernel)


def test_a_view_that_follows_an_unfused_op_is_left_to_torch():
    narrow = torch.randn(16, 2)
    assert_like_eager(lambda x: (x @ narrow).view(-1, 4, 2).sum(1))
    assert_like_eager(lambda x: x.view(8, (x @ narrow).shape[-1], 8).sum(1))


def test_a_numpy_number_may_come_first():
    def scaled(x):
        return 1 / np.sqrt(2) * x

    assert gemmtune.explain(A, B, scaled) == "fused"
    assert_like_eager(scaled)
