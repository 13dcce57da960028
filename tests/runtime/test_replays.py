"""A CUDA graph's replays are counted and sampled, and a refresh says when it is out of date."""

import contextlib
import gc
import itertools
import json
import re
import time
import weakref

import pytest
import torch
from torch._inductor.graph import GraphLowering

import gemmtune
from gemmtune.core.problem import Site
from gemmtune.core.results import Candidate
from gemmtune.db.store import Store
from gemmtune.kernels import registry
from gemmtune.kernels.tl.kernel import TritonKernel
from gemmtune.runtime import replays, sampling, winners
from gemmtune.runtime.devices import device_spec
from gemmtune.search.tuner import Tuner
from gemmtune.workloads.sources import plan, read_source
from support.calls import times_run
from support.cuda_graphs import capturing, stand_ins
from support.mock_daemon import eventually, warnings_in
from support.products import DEVICE, offsets, randn

EVEN, SKEWED, OTHER = (8, 8, 8, 8), (29, 0, 2, 1), (0, 3, 20, 5)
SITE = Site("dense", "bfloat16", None, 16, 32, b_major="n")


@pytest.fixture
def record(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMTUNE_RECORD", str(tmp_path / "sites.json"))
    return tmp_path / "sites.json"


def finish():
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    winners._table.reporter.finish()


def recorded(record):
    """The calls and the distinct loads of each problem, once the job has ended."""
    finish()
    problems = [
        (sum(it["calls"] for it in samples), {tuple(it["sizes"]) for it in samples} - {()})
        for samples in (seen["samples"] for seen in json.loads(record.read_text())["sites"])
    ]
    return sorted(problems, key=lambda it: (-it[0], len(it[1])))


def replay(graph, times):
    for _ in range(times):
        graph.replay()


class Layer:
    """A grouped GEMM whose offsets are a temporary. The library's kernels need no compiler."""

    def __init__(self, sizes=EVEN):
        self.x, self.w, self.sizes = randn(32, 16), randn(4, 16, 16), offsets(sizes)

    def __call__(self):
        return self.multiply(self.sizes.cumsum(0, dtype=torch.int32))

    def multiply(self, offs):
        return gemmtune.grouped_mm(self.x, self.w, offs, kernel="library")


@contextlib.contextmanager
def forbidding_syncs():
    if DEVICE == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if DEVICE == "cuda":
            torch.cuda.set_sync_debug_mode("default")


def test_a_job_that_only_replays_a_graph_gets_tuned_on_its_true_loads(capture, record, tmp_path):
    layer = Layer(EVEN)
    layer()  # a warm-up, on made-up routing
    graph = capture(layer)
    layer.sizes.copy_(offsets(SKEWED))
    with forbidding_syncs():
        replay(graph, 50)
    finish()
    (task,) = plan(read_source(str(record)))
    library, device = [registry.kernel_named("library.aten")], DEVICE.replace("cuda", "cuda:0")
    with Store(f"sqlite:///{tmp_path}/t.db") as store, Tuner(store, device, kernels=library) as it:
        assert it.tune(task, 0.2).winner
        assert {trial.load.sizes for trial in store.trials(task.problem, it.target)} >= {SKEWED}
    assert [(load.sizes, load.origin) for load in task.loads] == [(SKEWED, "observed")]


def test_the_daemon_hears_of_every_replay_and_of_loads_that_drift(capture, daemon):
    def heard():
        return [sample for seen in daemon.observations for sample in seen.samples]

    layer = Layer()
    graph, count = capture(layer), itertools.count()
    for sizes in (SKEWED, OTHER):
        layer.sizes.copy_(offsets(sizes))
        while sizes not in {sample.sizes for sample in heard()}:
            assert next(count) < 3000
            graph.replay()
            time.sleep(0.005)
    replayed = next(count)
    eventually(lambda: sum(sample.calls for sample in heard()) == replayed)
    assert {sample.sizes for sample in heard()} - {()} == {SKEWED, OTHER}


def test_a_call_counts_when_it_is_replayed_and_not_when_it_is_captured(capture, record):
    layer, w = Layer(), randn(16, 16)
    graph = capture(lambda: [layer(), layer(), gemmtune.mm(layer.x, w, kernel="library")])
    capture(layer)
    replay(graph, 5)
    layer()
    assert recorded(record) == [(11, {EVEN}), (5, set())]


def test_each_layer_of_a_site_is_sampled_though_the_pool_would_reuse_its_offsets(capture, record):
    layers, scratch = [Layer(SKEWED), Layer(OTHER)], []

    def step():
        for layer in layers:
            layer()
        scratch.extend(torch.zeros(4, dtype=torch.int32, device=DEVICE) for _ in range(8))

    graph = capture(step)
    winners._table.reporter.sampler._random.seed(0)
    replay(graph, 8)
    assert recorded(record) == [(16, {SKEWED, OTHER})]


def test_offsets_that_the_graph_overwrites_give_no_false_load(capture, record):
    first, second = Layer(), Layer()
    second.w = randn(4, 16, 32)
    offs, skewed, other = (offsets(it).cumsum(0).int() for it in (EVEN, SKEWED, OTHER))

    def step():
        first.multiply(offs.copy_(skewed))
        second.multiply(offs.copy_(other))

    graphs = capture(step), capture(lambda: [step(), offs.zero_()])
    for graph in graphs:
        replay(graph, 3)
    assert recorded(record) == [(6, set()), (6, {OTHER})]


def test_a_training_step_of_the_layer_takes_one_copy_for_all_its_sites(capture, record):
    x, weights = randn(8, 16, grad=True), randn(8, 2, dtype=torch.float32)
    w_gate_up, w_down = randn(4, 32, 16, grad=True), randn(4, 16, 16, grad=True)
    ids = torch.arange(16, device=DEVICE).view(8, 2) % 4
    grad = randn(8, 16)

    def step():
        out = gemmtune.moe(x, w_gate_up, w_down, ids, weights, kernel="library")
        torch.autograd.grad(out, (x, w_gate_up, w_down), grad)

    step()
    graph = capture(step)
    ids.copy_(torch.tensor([[3, 0]] * 7 + [[3, -1]]))
    assert times_run(sampling.Sampler._copy, replay, graph, 8) == 8
    seen = recorded(record)
    assert sum(calls for calls, _ in seen) == 6 * 9
    assert all(loads == {(7, 0, 0, 8)} for _, loads in seen)


def test_a_copy_that_lands_late_goes_to_every_problem_that_shares_it(monkeypatch):
    class OnItsWay(torch.Tensor):
        is_cpu = False

    slot = torch.zeros(sampling.SLOT_GROUPS, dtype=torch.int32)
    monkeypatch.setattr(sampling, "_pinned_slots", lambda: [slot])
    sampler, meters = sampling.Sampler(), [sampling.Meter(SITE, None, 8, calls=n) for n in (1, 2)]
    sampler._copy(slot[:2].as_subclass(OnItsWay), dict.fromkeys(meters, 8), time.monotonic())
    sampler.collect()
    assert [(it.in_flight, list(it.loads)) for it in meters] == [(1, [])] * 2
    slot[:2] = torch.tensor([3, 8])
    sampler.collect()
    assert [(it.in_flight, *it.loads) for it in meters] == [(0, (8, [3, 8], n)) for n in (1, 2)]


def test_replays_are_sampled_rarely(capture, record, monkeypatch):
    graph = capture(Layer())
    monkeypatch.setattr(sampling, "LEAST_GAP_S", 0)
    assert 15 < times_run(sampling.Sampler._copy, replay, graph, 640) < 50
    monkeypatch.setattr(sampling, "LEAST_GAP_S", 60)
    assert times_run(sampling.Sampler._copy, replay, graph, 200) == 1


def test_a_graph_for_each_layer_is_sampled_no_more_than_one_for_all(capture, record, monkeypatch):
    graphs = [capture(Layer()) for _ in range(20)]
    monkeypatch.setattr(sampling, "LEAST_GAP_S", 60)
    copies = times_run(sampling.Sampler._copy, lambda: [replay(graph, 1) for graph in graphs * 9])
    assert copies == sampling.KEPT_LOADS


def test_the_loads_of_a_warm_up_are_not_kept(capture, record):
    layer = Layer(EVEN)
    with sampling.warming_up():
        layer()
        replay(graph := capture(layer), 20)
    layer.sizes.copy_(offsets(SKEWED))
    graph.replay()
    assert recorded(record) == [(22, {SKEWED})]


def test_with_nobody_to_tell_replays_are_not_sampled(capture):
    assert not times_run(sampling.Sampler.sample_replay, replay, capture(Layer()), 3)


def test_nothing_of_a_graph_is_kept_alive(capture, record):
    layer, held = Layer(), []

    def step():
        offs = layer.sizes.cumsum(0, dtype=torch.int32)
        held.append(weakref.ref(offs))
        layer.multiply(offs)

    gc.disable()
    try:
        graph = weakref.ref(capture(step))
        assert (graph(), held[0]()) == (None, None)
    finally:
        gc.enable()


def test_a_capture_that_fails_leaves_later_calls_as_they_were(capture, record):
    layer = Layer()
    with pytest.raises(ZeroDivisionError):
        capture(lambda: [layer(), 1 / 0])
    layer()
    assert (replays.under_way, recorded(record)) == ({}, [(1, {EVEN})])


@pytest.mark.skipif(DEVICE == "cuda", reason="test_on_gpu.py starts a process with a capture")
def test_a_capture_that_began_before_the_runtime_was_imported_is_seen(record, monkeypatch):
    graphs, layer = stand_ins(monkeypatch), Layer(SKEWED)
    with capturing(graph := graphs()):
        replays.watch(graphs, winners.sample_replay)
        layer()
    replay(graph, 3)
    assert (replays.under_way, recorded(record)) == ({}, [(3, {SKEWED})])


def dense(rows=16):
    a, b = randn(rows, 32), randn(32, 16)
    return lambda: gemmtune.mm(a, b)


def tuned():
    space = TritonKernel(tma=False).space(SITE, device_spec(torch.device(DEVICE)))
    return Candidate("triton.pointer", space[0])


@pytest.fixture
def library_by_default(monkeypatch):
    default = registry.default_candidate
    monkeypatch.setattr(
        registry,
        "default_candidate",
        lambda site, rows, device, family, *rest: default(site, rows, device, "library", *rest),
    )


@pytest.mark.usefixtures("library_by_default")
class TestRefresh:
    def test_it_names_the_problem_at_which_a_graph_would_gain(self, capture, daemon, caplog):
        graphs = capture(dense(16)), capture(dense(4096))
        assert not gemmtune.refresh()
        daemon.publish({16: tuned()})
        assert gemmtune.refresh(wait=True)
        (said,) = warnings_in(caplog)
        assert f"a CUDA graph replays the former kernel at {SITE.describe(16)}; capturing" in said
        assert not gemmtune.refresh()
        graphs[0].reset()
        assert not replays.outdated(winners._running)

    def test_it_is_silent_if_no_live_graph_would_gain(self, capture, daemon, caplog):
        capture(dense(16))
        _elsewhere = capture(dense(4096))
        daemon.publish({16: tuned()})
        assert (gemmtune.refresh(wait=True), warnings_in(caplog)) == (True, [])

    def test_it_tells_of_a_switch_that_the_process_made_by_itself(self, capture, daemon):
        _graph, call = capture(dense()), dense()
        daemon.publish({16: tuned()})
        winners._table.look_for_news(patient=True)
        eventually(lambda: call() is not None and replays.outdated(winners._running))
        assert (gemmtune.refresh(), gemmtune.refresh()) == (True, False)


def two_layers(x, w, sizes):
    """Inductor would give a layer's offsets' buffer to the counts that follow."""
    for _ in range(2):
        x = gemmtune.grouped_mm(x, w, sizes.cumsum(0, dtype=torch.int32), kernel="library")
        sizes = sizes.flip(0) + (x[0, :4] > 1e9).int()
    return x, sizes


@pytest.mark.parametrize("backend", ["inductor", "gemmtune"])
def test_inductor_writes_nothing_else_to_the_buffer_of_offsets(backend, monkeypatch):
    def stop_at_the_code(graph):
        written.append(graph.codegen()[0].value)
        raise RuntimeError("no need to compile")

    layer, written = Layer(), []
    monkeypatch.setattr(GraphLowering, "compile_to_module", stop_at_the_code)
    torch.compiler.reset()
    patches = {"fx_graph_cache": False, "cpp.vec_isa_ok": False}
    with torch._inductor.config.patch(patches), pytest.raises(RuntimeError, match="no need"):
        torch.compile(two_layers, backend=backend, fullgraph=True)(layer.x, layer.w, layer.sizes)
    (code,) = written
    buffers = re.findall(r"grouped_mm(?:\.default)?\(\w+, \w+, (buf\d+)", code)
    assert len(buffers) == 2
    assert not re.findall(rf"del ({'|'.join(buffers)})  # reuse", code)


@pytest.mark.gpu
def test_inductors_graphs_are_seen(record):
    layer = Layer()
    torch.compiler.reset()
    compiled = torch.compile(two_layers, mode="reduce-overhead", fullgraph=True)
    winners._table.reporter.sampler._random.seed(0)
    for step in range(14):
        compiled(layer.x, layer.w, offsets(EVEN if step < 1 else SKEWED))
    assert sum(capture.replays for capture in replays._graphs.values()) >= 12
    assert recorded(record) == [(28, {SKEWED, SKEWED[::-1]})]
    torch.compiler.reset()


@pytest.mark.gpu
def test_reports_go_out_during_a_global_capture_and_leave_it_valid(daemon):
    layer, first, second = Layer(SKEWED), torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(first):
        layer()
    replay(first, 8)
    with torch.cuda.graph(second, capture_error_mode="global"):
        out = layer()
        eventually(lambda: SKEWED in {it.sizes for o in daemon.observations for it in o.samples})
    second.replay()
    assert torch.equal(out[:29], layer()[:29])
