"""A layer's kernels are all queued at its first call or trace, with an H100 standing in."""

import signal

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import gemmtune
from gemmtune.core.errors import CompileError
from gemmtune.core.target import H100
from gemmtune.integrations import eager
from gemmtune.kernels import registry
from gemmtune.kernels.build import Build
from gemmtune.kernels.tl import program
from gemmtune.runtime import ahead, async_compile, selection, winners
from gemmtune.runtime.async_compile import Need
from gemmtune.runtime.moe import ahead as layer_ahead
from gemmtune.workloads.experts import layer_sites
from gemmtune.workloads.models import BUILT_IN
from support.experts import assert_all_ran

MODEL = BUILT_IN["qwen3-30b"]
FORWARD = layer_sites(MODEL, "bfloat16", backward=False)
TRAINING = layer_sites(MODEL, "bfloat16", backward=True)


@pytest.fixture
def queued(monkeypatch):
    """The most urgent need of each build. Nothing is compiled."""
    needs = {}

    def start(builds, need):
        builds = list(builds)
        needs.update({build: min(need, needs.get(build, need)) for build in builds})
        return builds

    monkeypatch.delenv("GEMMTUNE_KERNEL", raising=False)
    monkeypatch.setattr(async_compile, "start", start)
    monkeypatch.setattr(async_compile, "import_loader", lambda _: [])
    monkeypatch.setattr(ahead, "_met", set())
    monkeypatch.setattr(ahead, "device_spec", lambda _: H100)
    monkeypatch.setattr(layer_ahead, "runs_triton", lambda *_: True)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    winners.clear()
    return needs


def trace(saving, unbacked=False):
    """Trace the layer's op on fake CUDA tensors, as any backend of `torch.compile` does."""
    shape_env = ShapeEnv()
    with FakeTensorMode(shape_env=shape_env):
        tokens = shape_env.create_unbacked_symint() if unbacked else 4096
        torch._check(tokens >= 0)
        x, up, down, weights = (
            torch.empty(shape, dtype=torch.bfloat16, device="cuda:0")
            for shape in ((tokens, 2048), (128, 1536, 2048), (128, 2048, 768), (tokens, 8))
        )
        ids = torch.empty(tokens, 8, dtype=torch.int64, device="cuda:0")
        with pytest.MonkeyPatch.context() as patch:
            meet = layer_ahead.meet  # autograd cannot run on a GPU that is not there
            patch.setattr(layer_ahead, "meet", lambda t, options, _: meet(t, options, saving))
            gemmtune.moe(x, up, down, ids, weights)
    assert shape_env.guards == []


def builds_at(sites):
    return {
        build
        for site in sites
        for candidate in selection.candidates_for(site, H100, None, {})
        for build in async_compile.builds_of(site, candidate, H100)
    }


def with_need(queued, need):
    return {build for build in queued if queued[build] is need}


@pytest.mark.parametrize("unbacked", [False, True])
def test_a_training_step_queues_both_passes_with_the_forward_one_first(queued, unbacked):
    trace(saving=True, unbacked=unbacked)
    forward = builds_at([TRAINING["gate_up training"], TRAINING["down forward"]])
    backward = builds_at(site for name, site in TRAINING.items() if "grad" in name)
    routing = with_need(queued, Need.NOW) - forward
    assert forward <= with_need(queued, Need.NOW)
    assert {build.entry.function.partition(".")[0] for build in routing} == {
        "moe_sort",
        "moe_permute",
    }
    assert with_need(queued, Need.SOON) == backward - forward - routing
    assert winners.site_states() == []  # none has run


def test_training_is_guessed_at_only_outside_inference_and_is_not_looked_up(queued):
    with torch.inference_mode():
        trace(saving=False)
    assert with_need(queued, Need.NOW) == set(queued) >= builds_at(FORWARD.values())
    ahead._met.clear()
    trace(saving=False)
    guesses = builds_at(TRAINING.values()) - with_need(queued, Need.NOW)
    assert with_need(queued, Need.PERHAPS) == guesses != set()
    assert {held.site for held in winners._table.lookups.sites.values()} == {*FORWARD.values()}


def test_a_warm_cache_guesses_at_nothing(queued, monkeypatch):
    needs = set()
    monkeypatch.setattr(async_compile, "start", lambda _, need: needs.add(need) or [])
    monkeypatch.setattr(layer_ahead, "import_gradient_checks", lambda: needs.add("an import"))
    trace(saving=False)
    assert needs == {Need.NOW}
    trace(saving=True)
    assert needs == {Need.NOW, Need.SOON}


@pytest.mark.parametrize("form", ["pair", "fp8", "grouped"])
def test_each_form_of_the_layer_queues_the_sites_that_it_runs(queued, monkeypatch, form):
    announced = []
    monkeypatch.setattr(winners, "compile_ahead", lambda sites, *_: announced.extend(sites) or [])
    monkeypatch.setattr(layer_ahead, "once", lambda _, a, b, start, *rest: start(*rest, H100))
    x, up, down, weights = (
        torch.ones(shape, dtype=torch.bfloat16, requires_grad=form != "fp8")
        for shape in ((8, 128), (2, 256, 128), (2, 128, 128), (8, 1))
    )
    if form == "fp8":
        up, down = (gemmtune.quantise(w, (128, 128)) for w in (up, down))
    if form == "grouped":
        out = gemmtune.grouped_moe(x, up, down, torch.tensor([3, 8], dtype=torch.int32))
    else:
        up = up.chunk(2, 1) if form == "pair" else up
        out = gemmtune.moe(x, up, down, torch.zeros(8, 1, dtype=torch.int64), weights)
    if out.requires_grad:
        out.sum().backward()
    assert_all_ran(announced, {state.site for state in winners.site_states()})


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("op", ["ours", "ours with an epilogue", "torch's"])
def test_a_trained_product_queues_the_sites_that_its_step_runs(queued, monkeypatch, op, transposed):
    announced = []
    monkeypatch.setattr(winners, "compile_ahead", lambda sites, *_: announced.extend(sites))
    monkeypatch.setattr(ahead, "once", lambda _, a, b, start, *rest: start(*rest, H100))
    x, w = (torch.ones(s, dtype=torch.bfloat16, requires_grad=True) for s in ((16, 8), (2, 24, 8)))
    b, offs = w.mT if transposed else w.mT.contiguous(), torch.tensor([8, 16], dtype=torch.int32)
    if op == "torch's":
        with torch.library._scoped_library("aten", "IMPL") as library:
            library.impl("_grouped_mm", eager.grouped_mm, "CPU", allow_override=True)
            torch._grouped_mm(x, b, offs).backward(torch.ones(16, 24, dtype=torch.bfloat16))
    else:
        gemmtune.grouped_mm(x, b, offs, None if op == "ours" else torch.tanh).sum().backward()
    assert len(announced) == 3
    assert set(announced) == {state.site for state in winners.site_states()}


def test_many_sites_defaults_compile_in_one_wait(queued, monkeypatch):
    waits, error = [], CompileError("too large")
    monkeypatch.setattr(async_compile, "start", lambda _: [])
    monkeypatch.setattr(async_compile, "wait_for", lambda b, _: waits.append({*b}) or {b[0]: error})
    with pytest.raises(CompileError, match="too large"):
        selection.compile_defaults(TRAINING.values(), H100)
    assert waits == [builds_at(TRAINING.values())]


@pytest.mark.parametrize("name", [kernel.name for kernel in registry.all_kernels()])
def test_a_kernel_lists_every_binary_that_it_loads(name, monkeypatch):
    from gemmtune.kernels.cute import binary, launch
    from gemmtune.kernels.tl.binary import TritonBuild

    class Loaded:
        blocks_per_sm, launch = 1, None

    kernel, loaded = registry.kernel_named(name), set()
    monkeypatch.setattr(Build, "binary", lambda _: pytest.fail("it compiled"))
    monkeypatch.setattr(program, "binary_for", lambda *parts: loaded.add(TritonBuild(*parts)))
    monkeypatch.setattr(program, "CudaProgram", lambda *_: Loaded())
    monkeypatch.setattr(launch, "host_function", lambda v: loaded.add(binary.CuteBuild(v)))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    for site in (site for site in TRAINING.values() if not kernel.declines(site, H100)):
        space = kernel.space(site, H100)
        for config in space[:: max(len(space) // 5, 1)]:
            loaded.clear()
            kernel.load(site, config, H100)
            assert loaded <= set(kernel.builds(site, config, H100))


def test_a_signal_handlers_error_is_not_swallowed():
    def preempted(number, frame):
        raise RuntimeError("preempted")

    class Rows:
        @property
        def is_cuda(self):
            signal.raise_signal(signal.SIGUSR1)

    former = signal.signal(signal.SIGUSR1, preempted)
    try:
        with pytest.raises(RuntimeError, match="preempted"):
            ahead.once("layer", Rows(), torch.empty(1), print)
    finally:
        signal.signal(signal.SIGUSR1, former)
