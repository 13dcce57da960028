"""The report of `gemmtune run`: counting in the job, merging, timing and printing."""

import collections
import dataclasses
import json
import multiprocessing
import uuid

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import gemmtune
from gemmtune.bench import against_stock
from gemmtune.cli import job_report, main
from gemmtune.cli.job_report import cases, merging
from gemmtune.compile import tallying
from gemmtune.core.errors import InputError
from gemmtune.core.results import Candidate
from gemmtune.core.tally import GemmCase, LayerCase, Times, Timing
from gemmtune.runtime import places, tally, winners
from gemmtune.runtime.moe import custom_ops
from gemmtune.runtime.moe.plan import Options
from gemmtune.workloads.inputs import make_operands
from support import mxfp4
from support.cuda_graphs import capture  # noqa: F401
from support.products import DEVICE, assert_near
from support.sampling import FULL

DTYPES = torch.bfloat16, torch.float64
EXPERTS = "layers.*.experts"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The job's folder, with this process counting into it."""
    monkeypatch.setenv("GEMMTUNE_RECORD", str(tmp_path / "sites.json"))
    monkeypatch.setattr(cases, "_folder", lambda: tmp_path / "cache" / "timings")
    torch.manual_seed(0)
    winners.clear()
    tally.start(tmp_path)
    yield tmp_path
    tally.stop()
    winners.clear()


def finished(folder):
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    winners._table.reporter.finish()
    tally.stop()
    return job_report.read(folder)


def calls_in(report):
    return {(row.module, row.work or row.op, row.backward): row.calls for row in report.sites}


def weights(*shape):
    return nn.Parameter(torch.randn(shape, dtype=torch.bfloat16, device=DEVICE) / 4)


class Experts(nn.Module):
    def __init__(self, paired=False):
        super().__init__()
        self.first = nn.ParameterList(weights(4, 48 >> paired, 16) for _ in range(1 + paired))
        self.second = weights(4, 16, 24)

    def forward(self, x):
        ids = torch.arange(2 * len(x), device=DEVICE).view(-1, 2) % 3
        first = tuple(self.first) if len(self.first) > 1 else self.first[0]
        return gemmtune.moe(x, first, self.second, ids, torch.ones(ids.shape, device=DEVICE))


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = weights(16, 16)

    def forward(self, x):
        return gemmtune.mm(x, self.weight.T)


class Block(nn.Module):
    def __init__(self, **members):
        super().__init__()
        for name, member in members.items():
            self.add_module(name, member)

    def forward(self, x):
        for member in self.children():
            x = member(x)
        return x


class Model(nn.Module):
    def __init__(self, block, call=lambda layer, x: layer(x)):
        super().__init__()
        self.layers, self.call = nn.ModuleList([block(), block()]), call

    def forward(self, x):
        for layer in self.layers:
            x = self.call(layer, x)
        return x


def train(model, steps=3):
    for _ in range(steps):
        model(weights(8, 16)).sum().backward()


def moe_model(paired=False):
    return Model(lambda: Block(experts=Experts(paired)))


def test_an_expert_layer_s_gemms_are_named_and_counted(folder):
    train(moe_model())
    report = finished(folder)
    assert calls_in(report) == {
        (EXPERTS, "gate and up, SwiGLU, pre-activation kept", False): 6,
        (EXPERTS, "down", False): 6,
        (EXPERTS, "down, input gradient, SwiGLU's gradient", True): 6,
        (EXPERTS, "down, weight gradient", True): 6,
        (EXPERTS, "gate and up, input gradient", True): 6,
        (EXPERTS, "gate and up, weight gradient", True): 6,
    }
    assert [(row.module, row.calls, row.backward) for row in report.layers] == [
        (EXPERTS, 6, False),
        (EXPERTS, 6, True),
    ]
    assert report.sites[0].shape == "16x48x16 in 4 groups, bfloat16"
    assert all(row.kernel and not row.reason for row in report.sites)
    assert report.saved_s is None


def test_the_products_that_biases_add_are_not_named_as_a_weight_s(folder):
    frozen = weights(4, 48, 16).detach(), weights(4, 16, 24).detach()
    ids = torch.arange(16, device=DEVICE).view(8, 2) % 3
    biases = {"gate_up_bias": weights(4, 48), "down_bias": weights(4, 16)}
    gemmtune.moe(weights(8, 16), *frozen, ids, weights(8, 2), **biases).sum().backward()
    assert sorted(row.work for row in finished(folder).sites if row.backward) == [
        "bias gradient",
        "bias gradient",
        "down, input gradient, SwiGLU's gradient",
        "gate and up, input gradient",
        "routing weights' gradient",
    ]


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_modules_that_share_a_site_are_told_apart_in_both_passes(folder, reentrant):
    def call(layer, x):
        return layer(x) if reentrant is None else checkpoint(layer, x, use_reentrant=reentrant)

    twice = Dense()
    train(Model(lambda: Block(q=Dense(), inner=Block(k=twice), again=Block(k=twice)), call))
    expected, forwards = {}, 1 if reentrant is None else 2
    for module, calls in (("layers.*.q", 6), ("layers.*.inner.k", 12)):
        expected[module, "mm", False] = forwards * calls
        expected[module, "input gradient", True] = expected[module, "weight gradient", True] = calls
    assert calls_in(finished(folder)) == expected


def test_a_call_that_is_left_to_torch_has_its_reason(folder, capsys):
    class Odd(nn.Module):
        def forward(self, x):
            tally.left_to_torch("grouped_mm", "it has a [bold]bias", x, torch.ones(4, 16, 8))
            return x

    model = Block(**{"odd\x1b[2J": Odd(), "head": nn.Linear(16, 4)})
    for rows in (3, 5):
        model(torch.ones(rows, 16))
    report = finished(folder)
    ((row,), (linear,)) = report.sites, report.eager_linears
    assert (row.calls, row.kernel, row.shape) == (2, None, "[*, 16] by [4, 16, 8]")
    assert (linear.module, linear.shape) == ("head", "*x4x16")
    job_report.show(report)
    out, err = capsys.readouterr()
    assert out == ""
    assert r"odd\x1b[2J" in err
    assert "[1] Left to torch: it has a [bold]bias" in err


def test_replays_count_and_the_capture_does_not(folder, capture):  # noqa: F811
    model, x = Block(q=Dense()).requires_grad_(False), weights(8, 16).detach()
    model(x)
    graph = capture(lambda: model(x))
    for _ in range(5):
        graph.replay()
    assert calls_in(finished(folder)) == {("q", "mm", False): 6}


def as_rank(rank, model, x):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RANK", str(rank))
        model(x)


@pytest.mark.skipif(DEVICE == "cuda", reason="CUDA does not survive a fork")
def test_ranks_are_merged_and_a_fork_counts_only_its_own_calls(folder):
    model, x = Block(q=Dense()).requires_grad_(False), weights(8, 16).detach()
    model(x)
    child = multiprocessing.get_context("fork").Process(target=as_rank, args=(1, model, x))
    child.start()
    child.join(60)
    (folder / "tally" / "torn.json").write_text('{"counts": [{"orig')
    report = finished(folder)
    assert (report.ranks, calls_in(report)) == (2, {("q", "mm", False): 2})


def compiled_model(names):
    """A model whose layers are compiled one by one. No kernel takes its float64 GEMMs."""

    class Both(Block):
        def forward(self, pair):
            return [member(x) for member, x in zip(self.children(), pair, strict=True)]

    def block():
        linears = (nn.Linear(16, 16, bias=False, dtype=dtype, device=DEVICE) for dtype in DTYPES)
        return Both(**dict(zip(names, linears, strict=True)))

    model = Model(block)
    for layer in model.layers:
        layer.compile(backend="gemmtune")
    return model


def test_a_compiled_model_s_report_is_whole_on_a_warm_cache_under_other_names(tmp_path):
    tag = torch.compiler.config.patch(cache_key_tag=uuid.uuid4().hex)
    with tag, torch._inductor.config.patch({"cpp.vec_isa_ok": False}):
        for ours, theirs in (("dense", "wide"), ("renamed", "other")):
            (folder := tmp_path / ours).mkdir()
            tally.start(folder)
            torch.compiler.reset()
            counters.clear()
            model = compiled_model((ours, theirs))
            for _ in range(3):
                pair = [weights(8, 16).to(dtype).detach().requires_grad_() for dtype in DTYPES]
                sum(x.sum() for x in model(pair)).backward()
            report = finished(folder)
            assert counters["inductor"]["fxgraph_cache_hit"] == (2 if ours == "renamed" else 0)
            calls = {}
            for row in report.sites:
                assert row.compiled
                assert "float64" in row.reason if row.kernel is None else row.reason is None
                key = row.module, row.backward, row.kernel is not None
                calls[key] = calls.get(key, 0) + row.calls
            assert calls == {
                (f"layers.*.{name}", backward, name == ours): 12 if backward else 6
                for name in (ours, theirs)
                for backward in (False, True)
            }
            assert not report.eager_linears


def test_a_gate_that_runs_in_the_up_projection_s_gemm_is_not_left_to_torch(folder):
    class Gated(Block):
        def forward(self, x):
            return self.gate(x).relu() * self.up(x)

    def linear():
        return nn.Linear(16, 16, bias=False, dtype=torch.bfloat16, device=DEVICE)

    model = Model(lambda: Gated(gate=linear(), up=linear()))
    for layer in model.layers:
        layer.compile(backend="gemmtune")
    with torch.no_grad(), torch._inductor.config.patch({"cpp.vec_isa_ok": False}):
        model(weights(8, 16))
    report = finished(folder)
    assert ([row.module for row in report.sites], report.eager_linears) == (["layers.*.up"], ())


@pytest.mark.parametrize(
    "source",
    [
        "L['self'].moe.experts",
        "L['self']._modules['moe']._modules['experts']",
        "L['self'].__dict__['moe'].forward.__closure__[0].cell_contents"
        ".__closure__[1].cell_contents.__self__.experts",
    ],
)
def test_a_module_s_name_leaves_out_dynamo_s_detours(source):
    assert tallying._parts(source, places.here()) == ["moe", "experts"]


def usages_in(report):
    return cases.cases_of(merging.counts_in(report.tallies))[1]


def timings_for(report):
    """Ours takes 10 us in each pass. Stock's layer takes 30 and 50, and each of its GEMMs 11."""
    timings = {}
    for case, usage in usages_in(report).items():
        candidates = tuple({gemm.candidate for gemm in usage.gemms})
        times = [Times(10, 11)] if isinstance(case, GemmCase) else [Times(10, 30), Times(10, 50)]
        timings[case] = Timing(usage.loads[0].rows, candidates, *times)
    return timings


def test_the_saving_counts_a_layer_once_and_is_a_rank_s_share(folder, capsys):
    train(Model(lambda: Block(experts=Experts(), q=Dense())))
    report = finished(folder)
    tallies = [dataclasses.replace(report.tallies[0], rank=rank) for rank in (0, 1)]
    report = merging.report_of(tallies, timings_for(report))
    assert report.saved_s == pytest.approx(6 * (20 + 40 + 3 * 1) / 1e6)
    job_report.write(report, folder / "report.json")
    data = json.loads((folder / "report.json").read_text())
    assert (data["ranks"], data["saved_s"], data["untimed_calls"]) == (2, report.saved_s, 0)
    assert {row["calls"] for row in data["sites"]} == {12}
    assert all(row.keys() >= {"module", "op", "kernel", "reason"} for row in data["sites"])
    job_report.show(report)
    assert "saves 0.4 ms a rank" in capsys.readouterr().err


@pytest.mark.parametrize("change", [{}, {"rows": 13}, {"candidates": (Candidate("triton.x", {}),)}])
def test_a_later_run_has_the_times_only_of_the_same_kernels_and_rows(folder, change):
    train(moe_model())
    for case, timing in timings_for(finished(folder)).items():
        cases.remember(case, dataclasses.replace(timing, **change))
    assert job_report.read(folder).saved_s == (None if change else pytest.approx(360e-6))


def experts_of_transformers(name):
    transformers = pytest.importorskip("transformers", "5.17")
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_local_experts": 4, "head_dim": 8}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}
    config = transformers.AutoConfig.for_model(
        name, vocab_size=8, num_hidden_layers=1, **sizes | heads
    )
    model = transformers.AutoModel.from_config(
        config, experts_implementation="gemmtune", dtype=torch.bfloat16
    ).to(DEVICE)

    def forward(x):
        return model(inputs_embeds=x[None], use_cache=False).last_hidden_state

    forward.model = model
    return forward


class Ops(TorchDispatchMode):
    """Counts the ops that run, by their tensors' shapes, strides and dtypes."""

    def __init__(self):
        super().__init__()
        self.seen = collections.Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        tensors = [it for it in tree_leaves(args) if isinstance(it, torch.Tensor)]
        if not op.is_view:
            self.seen[op, *((it.shape, it.stride(), it.dtype) for it in tensors)] += 1
        return op(*args, **(kwargs or {}))


def test_the_stock_layer_that_is_timed_runs_the_very_ops_of_transformers(folder):
    forward = experts_of_transformers("mixtral")
    train(forward, 1)
    usages = usages_in(finished(folder))
    (case,) = (case for case in usages if isinstance(case, LayerCase))
    ((t, grad),) = against_stock._layer_calls(case, usages[case].loads[:1], torch.device(DEVICE))
    stock = against_stock._stock(case.layer, t, False)
    with Ops() as timed:
        stock(t).backward(grad)
    jobs = {}
    for name in ("gemmtune", "grouped_mm"):
        forward.model.set_experts_implementation(name)
        forward.model.zero_grad()
        with Ops() as jobs[name]:
            train(forward, 1)
    assert timed.seen == jobs["grouped_mm"].seen - jobs["gemmtune"].seen


@pytest.mark.parametrize("kind", ["one tensor", "a pair", "mixtral", "gpt_oss"])
def test_the_stock_layer_that_is_timed_computes_the_job_s(folder, kind):
    in_transformers = " " not in kind
    train(experts_of_transformers(kind) if in_transformers else moe_model(kind == "a pair"), 1)
    usages = usages_in(finished(folder))
    (case,) = (case for case in usages if isinstance(case, LayerCase))
    layer, loads = case.layer, usages[case].loads
    assert layer.in_transformers == in_transformers
    ((t, grad),) = against_stock._layer_calls(case, loads[:1], torch.device(DEVICE))
    assert t.expert_ids.flatten().bincount(minlength=4).tolist() == list(loads[0].sizes)
    inputs = [getattr(t, name) for name in case.needs]
    ours = custom_ops.layer(t, Options(layer.activation, [], layer.interleaved, None))
    stock = against_stock._stock(layer, t, False)(t)
    results = [(out, *torch.autograd.grad(out, inputs, grad)) for out in (ours, stock)]
    for found, expected in zip(*results, strict=True):
        assert_near(found, expected, 0.05)


@pytest.mark.parametrize("compiled", [False, True] if FULL or DEVICE == "cuda" else [False])
def test_every_row_is_timed_after_the_job(folder, compiled, capsys):
    model = moe_model()
    torch.compiler.reset()
    train(torch.compile(model, backend="gemmtune") if compiled else model)
    report = job_report.timed(finished(folder), None, DEVICE)
    assert "Cannot" not in capsys.readouterr().err
    assert all(row.time_us > 0 and row.stock_us > 0 for row in report.sites)
    assert report.saved_s == pytest.approx(
        sum(row.calls * (row.stock_us - row.time_us) for row in report.layers) / 1e6
    )
    assert job_report.read(folder).saved_s == pytest.approx(report.saved_s)


@pytest.mark.parametrize("kind", ["fp8", "mxfp4"])
def test_a_quantised_layer_s_gemms_are_timed_and_it_has_no_saving(folder, kind, capsys):
    def quantised(*shape):
        if kind == "mxfp4":
            return mxfp4.weights(*shape)
        return gemmtune.quantise(weights(*shape).detach(), block=(128, 128))

    ids = torch.arange(32, device=DEVICE).view(16, 2) % 3
    x, shares = weights(16, 128).detach(), torch.ones(ids.shape, device=DEVICE)
    gemmtune.moe(x, quantised(4, 256, 128), quantised(4, 128, 128), ids, shares)
    report = job_report.timed(finished(folder), None, DEVICE)
    assert [row.time_us > 0 for row in report.sites] == [True, True]
    assert [(row.stock, row.saved_s) for row in report.layers] == [(None, None)]
    job_report.show(report)
    err = capsys.readouterr().err
    assert "No saving is known: stock torch has no expert layer for quantised weights" in err
    assert "Cannot" not in err
    assert ("These times are a CPU's" in err) == (DEVICE == "cpu")


@pytest.mark.parametrize("function", [torch.add, lambda acc, it: torch.relu(acc + it)])
@pytest.mark.parametrize("shape", [(16,), (8, 16)])
def test_the_stock_gemm_that_is_timed_computes_the_job_s(folder, function, shape):
    added = weights(*shape)
    with torch.no_grad():
        gemmtune.mm(weights(8, 16), weights(16, 16).T, lambda acc: function(acc, added))
    ((case, usage),) = usages_in(finished(folder)).items()
    operands = make_operands(case.site, usage.loads[0], device := added.device)
    stock = against_stock._stock_launch(case, device)
    assert (stock is against_stock._addmm) == (function is torch.add)
    expected = function(operands.a @ operands.b, operands.captures[0])
    assert_near(stock(operands, torch.empty_strided)[0], expected, 0.05)


def test_the_record_carries_the_report_s_names(folder, capsys):
    train(moe_model(), 1)
    finished(folder)
    with pytest.raises(SystemExit):
        main(["plan", str(folder / "sites.json")])
    assert f"{EXPERTS} (down, input gradient)" in capsys.readouterr().out


def test_a_report_that_cannot_be_written_is_refused_before_the_job(folder):
    for path in (folder, folder / "absent" / "report.json"):
        with pytest.raises(InputError, match="folder"):
            job_report.check_writable(path)
