"""The decorator in a job: it looks up, reports, and launches once."""

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.errors import OutOfResources

import gemmtune
from gemmtune.core import snapshot
from gemmtune.core.errors import InputError
from gemmtune.core.problem import Problem
from gemmtune.core.results import Candidate, Winner
from gemmtune.kernels.registry import target_for
from gemmtune.runtime import client, winners
from gemmtune.runtime.devices import device_spec
from gemmtune.runtime.user import autotune
from support import user_kernels as kernels
from support.mock_daemon import eventually, warnings_in
from support.user_kernels import blocks, by_blocks, scale, scale_kernel

SMALL, LARGE = scale_kernel.configs
WINNER = scale_kernel.definition.candidate_of(LARGE)

interpreted = pytest.mark.interpreter


@triton.jit
def add_one(x, n, BLOCK: tl.constexpr, STEP: tl.constexpr = 1):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, tl.load(x + at, at < n) + STEP, at < n)


def block_of(kernel):
    return kernel.best_config.kwargs["BLOCK"]


@interpreted
def test_a_miss_launches_the_first_config_once_and_is_queued(daemon):
    kernel = gemmtune.autotune(blocks(32, 64), ["n"], reset_to_zero=["x"])(add_one)
    x = torch.ones(100)
    for _ in range(3):
        kernel[by_blocks(100)](x, 100)
    assert x.tolist() == [4] * 100
    assert block_of(kernel) == 32
    (request,) = daemon.requests
    assert request.queue
    assert [(q.site.call.kernel, q.rows) for q in request.queries] == [("add_one", 100)]
    kernel[by_blocks(900)](torch.ones(900), 900)
    eventually(lambda: len(daemon.requests) == 2 and daemon.observations)
    assert daemon.requests[1].queries[0].site == request.queries[0].site
    assert daemon.requests[1].queries[0].rows == 900


def test_winners_change_in_refresh_and_serve_only_their_bucket(daemon, device):
    x = torch.randn(100, 48, device=device)
    gemmtune.refresh()
    scale(x)
    daemon.publish({128: WINNER})
    scale(x)
    assert scale_kernel.best_config is SMALL
    assert gemmtune.refresh()
    for rows, config in ((100, LARGE), (97, LARGE), (96, SMALL)):
        torch.testing.assert_close(scale(x[:rows], 3.0), x[:rows] * 3)
        assert scale_kernel.best_config is config


def test_a_blocked_config_never_runs_on_its_bucket(daemon, device):
    x = torch.randn(100, 48, device=device)
    gemmtune.refresh()
    scale(x)
    daemon.block(128, scale_kernel.definition.candidate_of(SMALL))
    assert gemmtune.refresh()
    for rows, config in ((100, LARGE), (96, SMALL)):
        torch.testing.assert_close(scale(x[:rows], 3.0), x[:rows] * 3)
        assert scale_kernel.best_config is config
    daemon.block(128, WINNER)
    gemmtune.refresh()
    with pytest.raises(InputError, match="every config of scale_kernel is blocked"):
        scale(x)


@interpreted
def test_a_pinned_snapshot_is_all_that_is_asked(daemon, site_run, monkeypatch, tmp_path):
    x = torch.randn(100, 48)
    site, rows = site_run(scale, x)
    winner = Winner(Problem.at(site, rows), target_for(device_spec(x.device)), WINNER, 1.0)
    snapshot.write(snapshot.Snapshot("pin", 0.0, (winner,)), tmp_path / "pin.json")
    monkeypatch.setenv("GEMMTUNE_SNAPSHOT", str(tmp_path / "pin.json"))
    daemon.requests.clear()
    scale(x)
    assert scale_kernel.best_config is LARGE
    assert not daemon.requests


@interpreted
def test_a_daemon_that_hangs_costs_one_wait_and_one_warning(daemon, monkeypatch, caplog):
    monkeypatch.setattr(client, "NETWORK_WAIT_S", 0.2)
    daemon.misbehave = lambda handler: handler.drip()
    for width in (8, 16, 24):
        torch.testing.assert_close(scale(torch.ones(5, width)), torch.full((5, width), 2.0))
    (warning,) = warnings_in(caplog)
    assert "no answer within 0.2 s" in warning


@interpreted
def test_a_winner_that_is_no_config_of_the_kernel_is_not_run(daemon, caplog):
    daemon.publish({128: Candidate(WINNER.kernel, WINNER.config | {"BLOCK": 2})})
    scale(torch.ones(100, 48))
    assert scale_kernel.best_config is SMALL
    assert "outside their kernel's space" in warnings_in(caplog)[0]


@interpreted
def test_pruning_sees_what_triton_shows_it_and_can_forbid_the_winner(daemon):
    seen = []

    def divisors(configs, named, **keywords):
        seen.append((sorted(named), sorted(keywords)))
        return [config for config in configs if keywords["n"] % config.kwargs["BLOCK"] == 0]

    pruners = {"early_config_prune": divisors}
    kernel = gemmtune.autotune(blocks(7, 8, 64), ["n"], pruners)(add_one)
    daemon.publish({128: kernel.definition.candidate_of(kernel.configs[2])})
    for n, block in ((128, 64), (120, 8)):
        kernel[by_blocks(n)](torch.zeros(n), n=n, STEP=2)
        assert block_of(kernel) == block
    assert seen[0] == (["x"], ["STEP", "grid", "n", "warmup"])
    with pytest.raises(InputError, match="add_one has no config for these arguments"):
        kernel[by_blocks(99)](torch.zeros(99), n=99)


@interpreted
@pytest.mark.parametrize(("top_k", "left"), [(2, [64, 32]), (0.1, [64]), (1.0, [16, 32, 64])])
def test_a_performance_model_keeps_the_best(top_k, left):
    pruners = {"perf_model": lambda n, BLOCK, **rest: n / BLOCK, "top_k": top_k}
    kernel = gemmtune.autotune(blocks(16, 32, 64), ["n"], pruners)(add_one)
    assert [c.kwargs["BLOCK"] for c in kernel.definition.pruned({"n": 9}, {})] == left
    kernel[by_blocks(9)](torch.zeros(9), 9)
    assert block_of(kernel) == left[0]


@interpreted
def test_heuristics_go_on_either_side_and_only_a_configs_hook_runs():
    hooked = []
    configs = [triton.Config({"BLOCK": b}, pre_hook=hooked.append) for b in (16, 32)]
    tuned = gemmtune.autotune(configs, ["n"], pre_hook=pytest.fail, post_hook=pytest.fail)
    outside = triton.heuristics({"STEP": lambda args: args["n"]})(tuned(add_one))
    inside = tuned(triton.heuristics({"STEP": lambda args: args["BLOCK"]})(add_one))
    x = torch.zeros(5)
    outside[(1,)](x, 5)
    inside[(1,)](x, 5)
    assert x.tolist() == [5 + 16] * 5
    assert [(args["x"] is x, args["BLOCK"]) for args in hooked] == [(True, 16)] * 2


@interpreted
def test_a_config_that_does_not_fit_gives_way_to_the_next(monkeypatch):
    kernel, run, tried = gemmtune.autotune(blocks(64, 32), ["n"])(add_one), add_one.run, []

    def limited(*args, **kwargs):
        tried.append(kwargs["BLOCK"])
        if kwargs["BLOCK"] > 32:
            raise OutOfResources(2, 1, "shared memory")
        return run(*args, **kwargs)

    monkeypatch.setattr(add_one, "run", limited)
    x = torch.zeros(9)
    for _ in range(2):
        kernel[by_blocks(9)](x, 9)
    assert (tried, x[0]) == ([64, 32, 32], 2)


@interpreted
def test_a_call_that_data_cannot_describe_runs_untuned(daemon, caplog):
    kernel, grids = gemmtune.autotune(blocks(16, 32), ["n"])(add_one), {16: (2,), 32: (1,)}
    for n in (20, 30):
        x = torch.zeros(n)
        kernel[lambda meta: grids[meta["BLOCK"]]](x, n)
        assert x.tolist() == [1] * n
    (warning,) = warnings_in(caplog)
    assert "add_one is not tuned, and runs its first config: its grid is more than" in warning
    assert not daemon.requests


@interpreted
def test_sites_are_bounded(daemon, caplog, monkeypatch):
    monkeypatch.setattr(autotune, "MAX_SITES", 2)
    kernel = gemmtune.autotune(blocks(64, 128), ["n"])(add_one)
    for width in range(2, 7):
        kernel[(1,)](torch.zeros(9, width), 9 * width)
    assert len(daemon.requests) == 2
    assert "over 2 sites" in warnings_in(caplog)[0]


def test_disabled_it_is_tritons_own(monkeypatch):
    monkeypatch.setenv("GEMMTUNE_DISABLE", "1")
    kernel = gemmtune.autotune(blocks(16), ["n"], restore_value=["x"], space={"BLOCK": [32]})(
        add_one
    )
    assert type(kernel) is triton.runtime.Autotuner
    assert [config.kwargs for config in kernel.configs] == [{"BLOCK": 16}, {"BLOCK": 32}]
    assert kernel.restore_value == ["x"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"key": "n"}, r"key of add_one is a string: write \['n'\]"),
        ({"restore_value": ["y"]}, "add_one has no argument 'y'"),
        ({"space": {"BLOCKS": [1]}}, "sets 'BLOCKS', which it does not take"),
        ({"space": {"BLOCK": 64}}, "needs a list of values for BLOCK"),
        ({"space": {"BLOCK": range(999), "STEP": range(999)}}, "998001 configs: keep to 20000"),
        ({"prune_configs_by": {"top_k": 2.5}}, "top_k is 2.5"),
        ({"configs": [{"BLOCK": 64}]}, "use triton.Config"),
        ({"reference": {"x": 1}}, "reference of add_one must be a function"),
        ({"tolerance": 5}, "tolerance is 5"),
    ],
)
def test_a_wrong_decorator_is_refused(options, cause):
    with pytest.raises(InputError, match=cause):
        gemmtune.autotune(**options)(add_one)


def test_it_goes_above_jit():
    with pytest.raises(InputError, match=r"put it above @triton\.jit"):
        gemmtune.autotune(blocks(16, 32))(lambda x: x)


def compiled(function, device, **options):
    torch.compiler.reset()
    backend = "inductor" if device == "cuda" else "aot_eager"
    return torch.compile(function, **{"backend": backend, "fullgraph": True} | options)


def test_a_compiled_launch_has_the_eager_site_and_needs_no_recompile(daemon, site_run, device):
    x = torch.randn(100, 48, device=device)
    function = compiled(scale, device, dynamic=True)
    assert site_run(function, x) == site_run(scale, x)
    gemmtune.refresh()
    with torch._dynamo.config.patch(error_on_recompile=True):
        function(x)
        assert scale_kernel.best_config is SMALL
        daemon.publish({128: WINNER})
        gemmtune.refresh()
        torch.testing.assert_close(function(x[:99].clone()), x[:99] * 2)
        assert scale_kernel.best_config is LARGE


@interpreted
def test_compiled_stores_reach_the_callers_tensors():
    ids, seen = torch.randint(7, (100,)), torch.zeros(100)
    counts = compiled(kernels.count, "cpu")(ids, 7, seen)
    assert counts.tolist() == ids.bincount().tolist()
    assert seen.tolist() == [1] * 100


@interpreted
def test_so_do_stores_through_a_table_of_addresses():
    @gemmtune.autotune(kernels.blocks(16), [])
    @triton.jit
    def fill(table, BLOCK: tl.constexpr):
        tl.store(tl.load(table).to(tl.pointer_type(tl.float32)) + tl.arange(0, BLOCK), 1.0)

    def function(table, out):
        fill[(1,)](table)
        return out + 1

    out = torch.zeros(16)
    result = compiled(function, "cpu", fullgraph=False)(torch.tensor([out.data_ptr()]), out)
    assert (out.tolist(), result.tolist()) == ([1] * 16, [2] * 16)


@interpreted
def test_compiled_inside_an_autograd_function():
    class Triple(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return scale(x, 3.0)

        @staticmethod
        def backward(ctx, grad):
            return scale(grad.contiguous(), 3.0)

    x = torch.randn(9, 4, requires_grad=True)
    compiled(lambda x: Triple.apply(x).square().sum(), "cpu")(x).backward()
    torch.testing.assert_close(x.grad, 18 * x.detach())


@interpreted
def test_compiled_grids_of_every_kind():
    kernel = gemmtune.autotune(blocks(4, 8), ["n"])(add_one)
    guessed = triton.heuristics({"STEP": lambda args: 10})(kernel)

    def launches(x):
        shape, n = x.shape, x.numel()
        kernel[(8,)](x, n)
        kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, n)
        kernel[lambda meta, n=n: (min(99, triton.cdiv(n, meta["BLOCK"])),)](x, n=n)
        kernel[lambda meta: (triton.cdiv(shape[0], meta["BLOCK"]), 1)](x, n)
        guessed[grid_from_arguments](x, n)
        return x

    assert compiled(launches, "cpu", dynamic=True)(torch.zeros(30)).tolist() == [14] * 30


def grid_from_arguments(meta):
    return (8,)


@interpreted
def test_a_grid_that_the_op_cannot_carry_runs_between_graphs():
    kernel = gemmtune.autotune(blocks(4, 8), ["n"])(add_one)

    class Layer(torch.nn.Module):
        def __init__(self, n):
            super().__init__()
            self.n = n

        def forward(self, x):
            kernel[lambda meta: (triton.cdiv(self.n, meta["BLOCK"]),)](x, 16)
            return x.sum()

    torch.compiler.reset()
    sums = [torch.compile(Layer(n), backend="eager")(torch.zeros(16)) for n in (4, 16)]
    assert sums == [4, 16]


@pytest.mark.gpu
def test_a_launch_can_be_captured():
    x = torch.randn(1000, 256, device="cuda")
    scale(x)
    winners.clear()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = scale(x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(out, 2 * x)
