"""With all of Inductor. Most graphs hold only GEMMs, so a CPU has no C++ to compile."""

import random
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.backends import registry
from torch._dynamo.utils import counters
from torch._inductor.custom_graph_pass import CustomGraphPass

import gemmtune
from gemmtune.compile.backend import backend
from gemmtune.core.problem import Site
from gemmtune.core.results import Candidate
from gemmtune.integrations import dynamo
from gemmtune.kernels.tl.kernel import TritonKernel
from gemmtune.runtime import client, winners
from gemmtune.runtime.devices import device_spec
from support.graphs import (
    assert_like_eager,
    compiled,
    expert_arguments,
    experts,
    logged,
    offsets,
    results,
    tensor,
)
from support.mock_daemon import eventually, warnings_in
from support.products import DEVICE

SITE = Site("dense", "bfloat16", None, 16, 32, b_major="n")


def tuned(number=0):
    space = TritonKernel(tma=False).space(SITE, device_spec(torch.device(DEVICE)))
    return Candidate("triton.pointer", space[number])


def product(a, b):
    return a @ b


def restart():
    """All that a new process would have lost."""
    torch.compiler.reset()
    winners.clear()
    counters.clear()


def sites_asked(request):
    return {query.site for query in request.queries}


def test_the_entry_point_needs_no_import():
    code = "import torch; print(type(torch._dynamo.lookup_backend('gemmtune')).__module__)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout.strip() == "gemmtune.compile.backend", done.stderr


WITHOUT_ENTRY_POINT = """
import importlib.metadata as metadata, sys
metadata.entry_points = lambda **_: metadata.EntryPoints()
import gemmtune
assert "torch" not in sys.modules
import torch._dynamo
assert "gemmtune.compile.backend" not in sys.modules
print(type(torch._dynamo.lookup_backend("gemmtune")).__module__)
"""


def test_with_no_entry_point_importing_gemmtune_is_enough():
    command = [sys.executable, "-c", WITHOUT_ENTRY_POINT]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout.strip() == "gemmtune.compile.backend", done.stderr


def test_with_no_entry_point_dynamo_may_be_imported_first(monkeypatch):
    monkeypatch.setattr(registry, "_BACKENDS", {})
    monkeypatch.setattr(registry, "_COMPILER_FNS", {})
    dynamo.register()
    assert registry.lookup_backend("gemmtune") is backend


def test_each_graph_is_one_request_and_calls_make_none(daemon):
    def mlp(x, up, down):
        return F.linear(F.gelu(F.linear(x, up)), down)

    arguments = tensor(24, 16, grad=True), tensor(32, 16, grad=True), tensor(48, 32, grad=True)
    assert_like_eager(compiled(mlp), mlp, *arguments)
    assert [(len(r.queries), r.queue) for r in daemon.requests] == [(2, True), (4, True)]
    assert {query.rows for request in daemon.requests for query in request.queries} == {24}


def test_a_warm_cache_registers_its_sites_and_runs_the_new_winner(daemon, ran):
    arguments = tensor(16, 32, grad=True), tensor(32, 16, grad=True)
    daemon.publish({16: tuned(0)})
    results(compiled(product), *arguments)
    cold = set().union(*map(sites_asked, daemon.requests))
    restart()
    daemon.requests.clear()
    ran.clear()
    daemon.publish({16: tuned(1)})
    assert_like_eager(compiled(product), product, *arguments)
    assert counters["aot_autograd"]["autograd_cache_hit"] == 1
    assert ([sites_asked(request) for request in daemon.requests], len(cold)) == ([cold], 3)
    assert ran[0] == tuned(1).config


@pytest.mark.parametrize("damage", [b"", b"[][]", b"\xff\xfe", b'[{"site": 7}]', b"[" * 100_000])
def test_a_damaged_list_of_sites_is_a_miss(daemon, tmp_path, damage):
    arguments = tensor(16, 32), tensor(32, 16)
    compiled(product)(*arguments)
    (path,) = tmp_path.glob("gemmtune/*.json")
    path.write_bytes(damage)
    restart()
    assert_like_eager(compiled(product), product, *arguments)
    assert counters["inductor"]["fxgraph_cache_hit"] == 1
    assert [sites_asked(request) for request in daemon.requests] == [{SITE}, {SITE}]


def test_stock_inductor_and_the_backend_do_not_share_cached_graphs(daemon):
    arguments = tensor(16, 32), tensor(32, 16)
    torch.compile(product)(*arguments)
    restart()
    compiled(product)(*arguments)
    assert (counters["inductor"]["fxgraph_cache_hit"], len(daemon.requests)) == (0, 1)


def test_a_running_graph_switches_in_refresh_with_no_recompile(daemon, ran, monkeypatch):
    monkeypatch.delenv("GEMMTUNE_KERNEL", raising=False)  # it starts on the library
    torch.use_deterministic_algorithms(False)  # which poisons memory, and also fixes the winners
    function, a, b = compiled(product), tensor(16, 32), tensor(32, 16)
    gemmtune.refresh()
    function(a, b)
    daemon.publish({16: tuned()})
    function(a, b)
    assert (ran, gemmtune.refresh(wait=True)) == ([], True)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_like_eager(function, product, a, b)
    assert ran == [tuned().config]


def test_data_dependent_rows_are_queued_at_their_real_size_with_their_constraints(daemon):
    arguments = expert_arguments((8, 8, 24))
    assert_like_eager(compiled(experts), experts, *arguments)
    eventually(lambda: sum(seen.solved is not None for seen in daemon.observations) == 2)
    solved = [seen.solved for seen in daemon.observations if seen.solved]
    assert {(s.rows, s.expression, s.constraints) for s in solved} == {(24, "u0", ("u0 <= 96",))}
    assert {s.sizes for seen in daemon.observations for s in seen.samples} == {(8, 0, 16)}
    assert (len(daemon.requests[0].queries), daemon.requests[0].queue) == (2, False)
    assert {q.rows for r in daemon.requests if r.queue for q in r.queries} <= {24}


def test_a_daemon_that_is_named_after_the_compile_gets_the_constraints(daemon, monkeypatch):
    function, arguments = compiled(experts), expert_arguments((8, 8, 24))
    with monkeypatch.context() as earlier:
        earlier.delenv("GEMMTUNE_URL")
        function(*arguments)
    gemmtune.refresh()
    function(*arguments)
    eventually(lambda: sum(seen.solved is not None for seen in daemon.observations) == 2)
    solved = [seen.solved for seen in daemon.observations if seen.solved]
    assert {(s.rows, s.constraints) for s in solved} == {(24, ("u0 <= 96",))}


def test_a_data_dependent_backward_pass_under_inductor():
    function = compiled(experts)
    for ends in ((8, 8, 24), (0, 40, 96)):
        x, *rest = expert_arguments(ends, grad=True)
        assert_like_eager(function, experts, x.detach(), *rest)
    assert counters["stats"]["unique_graphs"] == 1


def test_the_users_own_ops_are_looked_up_with_the_graph(daemon):
    def function(a, b, w, offs):
        return gemmtune.grouped_mm(a @ b, w, offs, lambda acc: acc.relu())

    compiled(function)(tensor(16, 32), tensor(32, 16), tensor(2, 16, 16), offsets(8, 16))
    assert [len(request.queries) for request in daemon.requests] == [2]


@pytest.mark.parametrize("number", [0.0, -0.0, float("-inf")])
def test_a_number_in_an_epilogue_keeps_its_sign(number, caplog):
    def function(a):
        return 1 / ((a @ a) * number)

    a = torch.ones_like(tensor(16, 16))
    assert torch.equal(compiled(function)(a).view(torch.int16), function(a).view(torch.int16))
    assert not logged(caplog, "with 0 ops fused")


@pytest.mark.parametrize("fault", ["hang", "garbage", "foreign config"])
def test_a_bad_daemon_costs_a_compile_one_request_and_one_warning(
    daemon, monkeypatch, caplog, fault
):
    if fault == "hang":
        monkeypatch.setattr(client, "NETWORK_WAIT_S", 0.19)
        daemon.misbehave = lambda handler: daemon.closing.wait()
    elif fault == "garbage":
        daemon.misbehave = lambda handler: handler.reply(b"<html>")
    else:
        daemon.winners = {16: Candidate("triton.pointer", {"block_m": 1 << 20})}
    arguments = tensor(16, 32, grad=True), tensor(32, 16, grad=True)
    assert_like_eager(compiled(product), product, *arguments)
    assert (
        len([r for r in caplog.records if r.name == "gemmtune" and r.levelname == "WARNING"]) == 1
    )


class Doubling(CustomGraphPass):
    """Sees the GEMM before gemmtune does, and changes its result."""

    def __init__(self, factor=2.0):
        self.factor = factor

    def __call__(self, graph):
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.addmm.default):
            node.kwargs = {"alpha": self.factor}

    def uuid(self):
        return repr(self.factor)


def test_the_users_pass_runs_first_and_is_in_the_cache_key(caplog):
    bias, a, b = tensor(16), tensor(16, 32), tensor(32, 16)
    for factor, where in ((2.0, "options"), (3.0, "options"), (4.0, "config"), (5.0, "function")):
        restart()
        theirs = Doubling(factor).__call__ if where == "function" else Doubling(factor)
        setting = {"post_grad_custom_post_pass": theirs}
        with torch._inductor.config.patch({} if where == "options" else setting):
            function = compiled(
                lambda *t: torch.addmm(*t), options=setting if where == "options" else None
            )
            assert_like_eager(function, lambda *t, f=factor: torch.addmm(*t, alpha=f), bias, a, b)
    assert len(logged(caplog, "is replaced")) == 4


@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
def test_modes_reach_inductor(mode, caplog):
    seen = []
    config = torch._inductor.config

    def look(graph):
        seen.append((config.triton.cudagraphs, config.max_autotune))

    with config.patch(post_grad_custom_pre_pass=look):
        assert_like_eager(compiled(product, mode=mode), product, tensor(16, 32), tensor(32, 16))
    assert (seen, len(logged(caplog, "is replaced"))) == ([(True, mode == "max-autotune")], 1)


def test_an_unknown_option_is_refused_as_by_inductor():
    with pytest.raises(Exception, match="Unexpected optimization option no_such"):
        compiled(product, options={"no_such": 1})(tensor(16, 32), tensor(32, 16))


def test_disable_leaves_the_graph_to_inductor(daemon, monkeypatch, caplog):
    monkeypatch.setenv("GEMMTUNE_DISABLE", "1")
    assert_like_eager(compiled(product), product, tensor(16, 32), tensor(32, 16))
    assert (daemon.requests, len(warnings_in(caplog))) == ([], 1)


def test_tensors_and_random_state_are_untouched(daemon):
    def state():
        gpu = torch.cuda.get_rng_state().tolist() if torch.cuda.is_available() else None
        versions = [argument._version for argument in arguments]
        return torch.get_rng_state().tolist(), gpu, random.getstate(), versions

    arguments = expert_arguments()
    copies, before = [argument.clone() for argument in arguments], state()
    function = compiled(experts)
    for _ in range(50):
        function(*arguments)
    gemmtune.refresh()
    assert state() == before
    assert all(map(torch.equal, arguments, copies))


@pytest.mark.gpu
def test_a_cuda_graph_keeps_its_kernels_until_it_is_captured_again(daemon, ran):
    def steps():
        function = compiled(product, mode="reduce-overhead")
        for _ in range(4):
            torch.compiler.cudagraph_mark_step_begin()
            assert_like_eager(function, product, a, b)

    a, b = tensor(16, 32), tensor(32, 16)
    gemmtune.refresh()
    steps()
    assert counters["inductor"]["cudagraph_skips"] == 0
    daemon.publish({16: tuned()})
    assert gemmtune.refresh(wait=True)
    steps()
    assert ran == []
    torch.compiler.reset()
    steps()
    assert ran == [tuned().config] * 2  # to warm up, and to capture


@pytest.mark.gpu
def test_grouped_gemms_train_in_cuda_graphs_while_they_are_sampled(daemon):
    def block(x, up, down, offs):
        return torch._grouped_mm(F.silu(torch._grouped_mm(x, up.mT, offs)), down.mT, offs)

    function = compiled(block, mode="reduce-overhead")
    for ends in ((64, 64, 256), (0, 128, 256), (8, 16, 256), (256, 256, 256)):
        torch.compiler.cudagraph_mark_step_begin()
        weights = tensor(3, 128, 64, grad=True), tensor(3, 64, 128, grad=True)
        assert_like_eager(function, block, tensor(256, 64, grad=True), *weights, offsets(*ends))
    assert counters["inductor"]["cudagraph_skips"] == 0
    eventually(lambda: any(s.sizes == (64, 0, 192) for o in daemon.observations for s in o.samples))
