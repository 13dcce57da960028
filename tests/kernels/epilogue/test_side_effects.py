"""An epilogue's random numbers and kept values are as in `f(a @ b)`, or it raises."""

import queue
import random
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import gemmtune
from gemmtune.core.errors import InputError
from support.products import DEVICE, randn

OWN, PYTHONS, NUMPYS = torch.Generator(DEVICE), random.Random(), np.random.default_rng()


class Noise:
    generator = PYTHONS


NOISE, MODULE = Noise(), types.ModuleType("noise")
MODULE.generator = NUMPYS

DRAWS = {
    "torch": lambda: torch.randn(16, device=DEVICE),
    "dropout": lambda: F.dropout(torch.ones(16, device=DEVICE)),
    "a generator": lambda: torch.rand(16, device=DEVICE, generator=OWN),
    "python": lambda: random.random(),
    "python's generator": lambda: PYTHONS.gauss(),
    "numpy": lambda: np.random.rand(),
    "numpy's generator": lambda: NUMPYS.random(),
    "a class's generator": lambda: Noise.generator.random(),
    "an inherited generator": lambda: NOISE.generator.random(),
    "a module's generator": lambda: MODULE.generator.random(),
}


@pytest.fixture
def operands():
    torch.compiler.reset()
    return randn(8, 16, dtype=torch.float32), randn(16, 16, dtype=torch.float32)


def seeded(function, calls=3):
    for seed in (torch.manual_seed, OWN.manual_seed, random.seed, PYTHONS.seed, np.random.seed):
        seed(0)
    NUMPYS.bit_generator.state = np.random.default_rng(0).bit_generator.state
    return [function() for _ in range(calls)]


@pytest.mark.parametrize("rest", [torch.tanh, F.dropout], ids=["fused", "unfused"])
@pytest.mark.parametrize("name", DRAWS)
def test_random_numbers_are_drawn_once(operands, name, rest):
    draw = DRAWS[name]

    def noisy(x):
        return rest(x + draw())

    noisy.__code__ = noisy.__code__.replace(co_name=f"{name} {rest}")  # as if written apart

    def ours():
        gemmtune.explain(*operands, noisy)
        return gemmtune.mm(*operands, noisy)

    torch.testing.assert_close(seeded(ours), seeded(lambda: noisy(torch.mm(*operands))))


def test_another_threads_numbers_are_not_taken_back(operands):
    theirs = queue.SimpleQueue()

    def noisy(x):
        noise = torch.rand(16, device=DEVICE)
        if not isinstance(x, torch.Tensor):
            (thread := threading.Thread(target=lambda: theirs.put(torch.rand_like(noise)))).start()
            thread.join()
        return (x + noise).softmax(-1)

    gemmtune.mm(*operands, noisy)
    assert not torch.equal(theirs.get(), torch.rand(16, device=DEVICE))


@pytest.mark.parametrize("draws_too", [False, True])
@pytest.mark.parametrize("draw", [random.random, PYTHONS.random, np.random.rand, NUMPYS.random])
def test_another_threads_python_numbers_are_never_repeated(operands, draw, draws_too):
    with ThreadPoolExecutor(1) as pool:
        theirs = queue.SimpleQueue()

        def noisy(x):
            noise = draw() if draws_too else 0
            theirs.put(pool.submit(draw).result())
            return (x + noise).softmax(-1)

        noisy.__code__ = noisy.__code__.replace(co_name=f"{draw} {draws_too}")
        gemmtune.explain(*operands, noisy)
        gemmtune.mm(*operands, noisy)
    drawn = [theirs.get() for _ in range(theirs.qsize())] + [draw() for _ in range(4)]
    assert len(set(drawn)) == len(drawn) > 4


def test_a_forced_kernel_fuses_a_function_that_draws_in_python(operands):
    def noisy(x):
        return x * random.random()

    assert "random generator" in gemmtune.explain(*operands, noisy)
    got = seeded(lambda: gemmtune.mm(*operands, noisy, kernel="library"))
    torch.testing.assert_close(got, seeded(lambda: noisy(torch.mm(*operands))))


def test_a_generator_that_is_held_but_not_read_costs_no_fusion(operands):
    layer = types.SimpleNamespace(generator=NUMPYS, gain=2.0)
    assert gemmtune.explain(*operands, lambda x: F.gelu(x * layer.gain)) == "fused"


def test_a_branch_that_starts_to_draw_after_many_calls(operands):
    class Router(torch.nn.Module):
        def forward(self, x):
            return (x + torch.randn(16, device=DEVICE)).softmax(-1) if self.training else x.tanh()

    router = Router().eval()
    seeded(lambda: gemmtune.mm(*operands, router))
    got = seeded(lambda: gemmtune.mm(*operands, router.train()))
    torch.testing.assert_close(got, seeded(lambda: router(torch.mm(*operands))))


@pytest.mark.parametrize("rest", [torch.tanh, lambda x: x.softmax(-1)], ids=["fused", "unfused"])
def test_compiled_random_numbers_are_drawn_once(operands, rest):
    def noisy(x):
        return rest(x + torch.randn(16, device=DEVICE))

    ours = torch.compile(lambda a, b: gemmtune.mm(a, b, noisy), backend="aot_eager")
    got = seeded(lambda: ours(*operands))
    torch.testing.assert_close(got, seeded(lambda: noisy(torch.mm(*operands))))


class Observer(torch.nn.Module):
    amax, calls = None, 0

    def __init__(self):
        super().__init__()
        self.history, self.table = [], {}

    def assigning(self, x):
        self.amax = x.abs().amax()
        return x.relu()

    def appending(self, x):
        self.history.append(x.amax())
        return x.softmax(-1)

    def storing(self, x):
        self.table["last"] = (x.amax(),)
        return x

    def counting(self, x):
        self.calls += 1
        return x.softmax(-1)


@pytest.mark.parametrize("method", ["assigning", "appending", "storing", "counting"])
def test_a_compiled_epilogue_keeps_nothing_in_silence(operands, method):
    function = getattr(Observer(), method)
    with pytest.raises(InputError, match="side effects"):
        torch.compile(lambda a, b: gemmtune.mm(a, b, function), backend="eager")(*operands)


def test_a_compiled_epilogue_keeps_nothing_in_its_callers_locals(operands):
    def observed(a, b):
        kept = []
        return gemmtune.mm(a, b, lambda x: kept.append(x.amax()) or x.relu()), kept

    with pytest.raises(InputError, match="side effects"):
        torch.compile(observed, backend="eager")(*operands)


def test_what_a_compiled_function_changed_before_its_epilogue_is_no_side_effect(operands):
    observer = Observer()

    def function(a, b):
        observer.calls += 1
        observer.history.append(a)
        return gemmtune.mm(a, b, lambda x: (x * observer.calls).softmax(-1))

    got = torch.compile(function, backend="eager", fullgraph=True)(*operands)
    torch.testing.assert_close(got, torch.mm(*operands).softmax(-1))
    assert (observer.calls, len(observer.history)) == (1, 1)


def test_a_change_in_place_is_refused_on_a_later_call_too(operands):
    norm = torch.nn.BatchNorm1d(16, device=DEVICE).eval()
    gemmtune.mm(*operands, norm)
    with pytest.raises(InputError, match="in place"):
        gemmtune.mm(*operands, norm.train())
    assert norm.num_batches_tracked == 0


@pytest.mark.parametrize("bound", [False, True])
def test_a_parametrization_that_draws_runs_once_a_call(operands, bound):
    class Scaling(torch.nn.Module):
        def finish(self, x):
            return x * self.gain

    module = Scaling()
    module.gain = torch.nn.Parameter(torch.ones(16, device=DEVICE))
    torch.nn.utils.parametrize.register_parametrization(module, "gain", torch.nn.Dropout())
    function = module.finish if bound else lambda x: x * module.gain
    got = seeded(lambda: gemmtune.mm(*operands, function), calls=6)
    torch.testing.assert_close(got, seeded(lambda: function(torch.mm(*operands)), calls=6))
