"""A cached trace is always the one that recording would give."""

import math
import random
import sys
import types

import pytest
import torch
import torch.nn.functional as F

import gemmtune
from gemmtune.core.errors import InputError
from gemmtune.kernels.epilogue.trace import trace
from gemmtune.kernels.epilogue.trace_cache import cached_trace
from support.calls import times_run

CALL = (4, 8), torch.float32, torch.device("cpu")
SCALE = 2.0
state = types.SimpleNamespace(bias=None, other=None, alpha=None, act=None, flag=None, items=None)


def helper(x):
    return x * state.alpha


def aliased(x):
    tensor = state.bias
    return x * tensor.gain


def hidden(x):
    settings = state.settings
    return x * settings.mean


def quantised(x):
    blocks = x.float().view(x.shape[0], -1, 4)
    return gemmtune.mx_scale(blocks.abs().amax(-1)), x


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bias, self.gain = torch.nn.Parameter(torch.zeros(8)), 1.0

    def scaled(self, x):
        return x * self.gain

    def biased(self, x):
        return self.scaled(x + self.bias)

    def aliased(self, x):
        other = self
        return x * other.gain

    def rebound(self, x):
        self = state.bias
        return x * self.gain


layer = Layer()

CACHED = {
    "a bound method": layer.biased,
    "a call of a method": lambda x: layer.scaled(x) + 1,
    "attributes": lambda x: F.silu(x + state.bias) * state.alpha,
    "aliases": lambda x: state.bias * x - state.other,
    "a global": lambda x: x * SCALE / math.sqrt(x.shape[-1]),
    "an activation by name": lambda x: state.act(x),
    "a branch": lambda x: x.relu() if state.flag else x + state.bias,
    "a helper": lambda x: helper(x) + 1,
    "an exponent": lambda x: x**state.alpha,
    "views": quantised,
    "a tensor's views": lambda x: x * state.bias[None][..., :8] + state.other.view(1, -1)[0],
    "a chosen element": lambda x: x * state.bias[1 if state.flag else 2],
    "a reshaped copy": lambda x: x * state.turned.reshape(8),
}
RECORDED = {
    "a method that hands on its object": layer.aliased,
    "a method that rebinds self": layer.rebound,
    "work on a tensor": lambda x: x + state.bias * 2,
    "a tensor's value": lambda x: x * float(state.bias[0]),
    "a view by a tensor's value": lambda x: x * state.bias[state.index],
    "a method that is no view": lambda x: x * state.bias.cumsum(0),
    "a view of work": lambda x: x * (-state.bias)[None],
    "a list": lambda x: x * state.items[0],
    "an attribute of a local": aliased,
    "an attribute with a method's name": hidden,
    "an attribute of a choice": lambda x: x * (state.bias if SCALE else helper).gain,
    "chance": lambda x: x * random.random(),
    "a random tensor": lambda x: x * torch.rand(8),
    "torch's state": lambda x: x * torch.get_num_threads() * torch.initial_seed(),
    "a nested function": lambda x: (lambda: x * state.alpha)(),
}


def change_everything(generator):
    global SCALE
    SCALE = generator.choice([2.0, 3.0])
    state.bias = torch.randn(8).to(generator.choice([torch.float32, torch.bfloat16]))
    state.bias.gain, helper.gain = generator.random(), 1.0
    state.settings = generator.choice([lambda: None, torch.zeros(1)])
    state.settings.mean = generator.random()
    state.other = generator.choice([state.bias, torch.randn(8)])
    state.alpha = generator.choice([2, 2.0, 0.0, -0.0, 0.5])
    state.act = generator.choice([F.gelu, torch.tanh])
    layer.bias, layer.gain = torch.nn.Parameter(torch.randn(8)), generator.choice([1.0, 2.0])
    state.flag = generator.random() < 0.5
    state.items = [generator.random()]
    state.index = torch.tensor(generator.randrange(8))
    state.turned = generator.choice([torch.randn(2, 4), torch.randn(4, 2).T])


@pytest.mark.parametrize("name", CACHED | RECORDED)
def test_it_follows_whatever_the_function_reads(name):
    function, generator, calls = (CACHED | RECORDED)[name], random.Random(0), 300

    def seeded(tracer, seed):
        random.seed(seed)
        torch.default_generator.manual_seed(seed)  # `torch.manual_seed` takes a millisecond
        found = tracer(function, *CALL, offs=None)
        captures = [capture.tolist() for capture in found.captures]
        return found.text, captures, repr(found.scalars), found.packing, found.refusal

    for seed in range(calls):
        change_everything(generator)
        assert seeded(cached_trace, seed) == seeded(trace, seed)
    change_everything(generator)
    assert times_run(function, seeded, cached_trace, 0) == (name in RECORDED)


def test_closures_of_one_code_keep_their_own_tensors_and_numbers():
    a, b = torch.randn(4, 3), torch.randn(3, 8)
    for alpha in (1.0, 2.0, 1.0):
        bias, gain = torch.randn(8), torch.randn(4, 1)
        got = gemmtune.mm(a, b, (lambda t, k, g: lambda x, g=g: (x + t) * k * g)(bias, alpha, gain))
        torch.testing.assert_close(got, (a @ b + bias) * alpha * gain)


def test_a_value_that_is_changed_and_restored_during_a_recording_is_not_kept():
    def scaled(x):
        return x * state.alpha

    def disturb(frame, event, _):
        if frame.f_code is scaled.__code__ and event in ("call", "return"):
            state.alpha = 3.0 if event == "call" else alpha

    for before, alpha in enumerate((2.0, 4.0, 8.0)):
        state.alpha = alpha
        for _ in range(before):
            cached_trace(scaled, *CALL, None)
        sys.setprofile(disturb)
        try:
            assert cached_trace(scaled, *CALL, None).scalars == [3.0]
        finally:
            sys.setprofile(None)
        assert [cached_trace(scaled, *CALL, None).scalars for _ in range(4)] == [[alpha]] * 4


def test_a_view_that_new_strides_forbid_fails_as_in_torch():
    a, b = torch.randn(4, 3), torch.randn(3, 8)

    def scaled(scale):
        return gemmtune.mm(a, b, lambda x: x * scale.view(8))

    for _ in range(4):
        scale = torch.randn(2, 4)
        torch.testing.assert_close(scaled(scale), a @ b * scale.view(8))
    with pytest.raises(RuntimeError, match="view size"):
        scaled(torch.randn(4, 2).T)


def test_gradients_pass_through_a_cached_view():
    a, b = torch.randn(4, 3), torch.randn(3, 8)
    for _ in range(5):
        gain = torch.randn(2, 4, requires_grad=True)
        (lambda g: gemmtune.mm(a, b, lambda x: x * g[1, :, None]))(gain).sum().backward()
        torch.testing.assert_close(gain.grad, torch.stack([torch.zeros(4), (a @ b).sum(1)]))


def test_a_change_to_a_captured_tensor_is_still_refused():
    bias = torch.zeros(8)
    for _ in range(3):
        with pytest.raises(InputError, match="add_"):
            cached_trace(lambda x: x + bias.add_(1), *CALL, None)
    assert not bias.any()
