"""The function that the adapters call, and its guard, with a loop as the engine's own kernel."""

import logging
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import gemmtune
from gemmtune.core.target import H100
from gemmtune.integrations.serving import comparison, guard
from gemmtune.integrations.serving.activation import Activation
from gemmtune.integrations.serving.layer import Experts, run_experts
from gemmtune.runtime import selection, winners
from support.products import DEVICE

HIDDEN, INNER, EXPERTS = 128, 64, 8


@pytest.fixture(autouse=True)
def new_server(monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setenv("GEMMTUNE_KERNEL", "library")
        monkeypatch.setattr(guard, "COMPARED_ON", ("cpu",))
        monkeypatch.setattr(comparison, "TOKENS", 16)
    elif not guard.device_spec(torch.device("cuda", 0)).is_hopper:
        monkeypatch.setenv("GEMMTUNE_KERNEL", "triton")
    monkeypatch.setattr(guard, "_verdicts", {})
    monkeypatch.setattr(guard, "_said", set())
    torch.manual_seed(0)
    yield
    winners.clear()


@pytest.fixture
def reasons(caplog):
    caplog.set_level(logging.WARNING, "gemmtune")
    return lambda: [it for it in caplog.messages if "runs its own expert kernel" in it]


class Engine:
    """A layer, and a kernel that rounds as the engines' do, with a scale for `depth` columns."""

    def __init__(self, block=None, size=0.1, dtype=torch.bfloat16, top_k=8, **fields):
        shapes = (EXPERTS, 2 * INNER, HIDDEN), (EXPERTS, HIDDEN, INNER)
        self.full = [(size * torch.randn(it, device=DEVICE)).to(dtype) for it in shapes]
        self.experts, self.block, self.calls = Experts(*self.full, **fields), block, 0
        self.dtype, self.top_k, self.activate = dtype, top_k, F.silu
        if block:
            first, second = scaled = [gemmtune.quantise(it, block) for it in self.full]
            self.full = [it.dequantise() for it in scaled]
            self.experts = Experts(first.values, second.values, **fields)._replace(
                gate_up_scale=first.scale, down_scale=second.scale, block=block[1] and block
            )

    def linear(self, rows, weight):
        rows = rows.to(self.dtype)
        if self.block:
            rows = gemmtune.quantise(rows, (1, self.block[1])).dequantise()
        return (rows.float() @ weight.float().T).to(self.dtype).float()

    def stock(self, x, ids, weights):
        self.calls += 1
        if (places := self.experts.expert_map) is not None:
            ids = places[ids]
        out = torch.zeros(x.shape, device=DEVICE)
        for expert, (first, second) in enumerate(zip(*self.full, strict=True)):
            tokens, choices = (ids == expert).nonzero().unbind(1)
            gate, up = self.linear(x[tokens], first).chunk(2, 1)
            rows = self.linear(self.activate(gate) * up, second)
            out.index_add_(0, tokens, rows * weights[tokens, choices, None])
        return x.copy_(out * self.experts.routed_scale)  # in place, as SGLang's is

    def inputs(self, tokens=5):
        weights, ids = torch.rand(tokens, EXPERTS, device=DEVICE).topk(self.top_k)
        return torch.randn(tokens, HIDDEN, device=DEVICE).to(self.dtype), ids.int(), weights

    def call(self, *inputs, out=None):
        return guard.try_experts("engine", self.experts, *inputs or self.inputs(), self.stock, out)


def assert_close(found, expected, tolerance=0.02):
    assert ((found - expected).float().norm(dim=1) <= tolerance * expected.norm(dim=1)).all()


FORMATS = [None, (32, 32), (1, None)]


@pytest.mark.parametrize("block", FORMATS, ids=str)
@pytest.mark.parametrize("size", [0.1, 1e-4], ids=["trained", "dummy weights"])
def test_rounding_passes_and_a_kind_is_compared_once(block, size, reasons):
    engines = [Engine(block, size, top_k=2) for _ in range(2)]
    state = torch.get_rng_state()
    x, ids, weights = inputs = engines[0].inputs()
    torch.set_rng_state(state)
    for engine in engines:  # the first batch is like a profile run's
        assert not engine.call(torch.zeros_like(x), torch.full_like(ids, -1), weights).any()
    assert torch.equal(torch.get_rng_state(), state)
    assert [engine.calls for engine in engines] == [1, 0]
    assert_close(engines[1].call(*inputs), engines[1].stock(*inputs), 0.1 if block else 0.02)
    assert not reasons()


def test_the_engines_own_log_says_once_that_our_layer_runs(caplog):
    caplog.set_level(logging.INFO, "engine")
    for engine in (Engine(top_k=2), Engine(top_k=2)):
        engine.call()
    assert [it.getMessage() for it in caplog.records if it.name.startswith("engine.")] == [
        "gemmtune: engine runs gemmtune's layer for 8 experts with a hidden size of 128"
    ]


def lose_an_expert(engine):
    engine.full[1] = engine.full[1].clone()
    engine.full[1][3] = 0


def misplace_a_scale(engine):
    engine.full[0] = engine.full[0].clone()
    engine.full[0][:, :, :32] *= 1.5


FAULTS = {
    "one expert of eight": lose_an_expert,
    "one block's scale": misplace_a_scale,
    "another activation": lambda it: setattr(it, "activate", F.gelu),
    "a limit": lambda it: setattr(it, "activate", lambda gate: F.silu(gate.clamp(max=10))),
    "a tenth more": lambda it: setattr(it, "activate", lambda gate: 1.1 * F.silu(gate)),
}


@pytest.mark.parametrize("block", FORMATS[::2], ids=str)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_difference_falls_back_loudly_and_for_good(block, fault, reasons):
    engine = Engine(block)
    FAULTS[fault](engine)
    assert [engine.call(), engine.call(), Engine(block).call()] == [None] * 3
    (reason,) = reasons()
    assert "differed from it by up to" in reason
    assert engine.calls == 1


@pytest.mark.parametrize("count", [1, 12, "a prefill"])
def test_a_kernel_that_is_wrong_at_one_size_is_found(count, monkeypatch, reasons):
    first_batch = 4 * comparison.TOKENS
    count = first_batch // 2 if count == "a prefill" else count

    def spoilt(experts, x, *others):
        result = run_experts(experts, x, *others)
        result[-1, 0] = torch.nan if len(x) == count else result[-1, 0]
        return result

    monkeypatch.setattr(comparison, "run_experts", spoilt)
    engine = Engine()
    assert engine.call(*engine.inputs(first_batch)) is None
    assert f"on {count} tokens" in reasons()[0]


@pytest.mark.parametrize("size", [0, torch.nan])
def test_weights_that_are_not_loaded_yet_prove_nothing(size, reasons):
    assert Engine(size=size).call() is None
    assert "nothing to be compared with" in reasons()[0]


def test_each_made_up_token_reaches_a_rank_that_has_few_of_the_experts():
    places = torch.full((512,), -1, dtype=torch.int32, device=DEVICE)
    places[40:48] = torch.arange(EXPERTS)
    engine = Engine(expert_map=places, top_k=2)
    _, ids, _ = comparison.made_up(engine.experts, *engine.inputs())
    assert (places[ids] >= 0).any(1).all()
    assert (ids[:, 0] != ids[:, 1]).all()
    assert engine.call() is not None


def test_ids_that_name_no_expert_here_add_nothing_and_out_may_be_the_input():
    places = torch.tensor([-1, *range(EXPERTS)], dtype=torch.int32, device=DEVICE)
    engine = Engine(expert_map=places, routed_scale=2.5, top_k=2)
    x, ids, weights = engine.inputs()
    ids[:, 1] = 0
    expected = engine.stock(x.clone(), ids, weights)
    ids[:, 1] = torch.tensor([-1, -2, 9, 2**31 - 1, -(2**31)])
    assert engine.call(x, ids, weights, out=x) is x
    assert_close(x, expected)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"block": (32, 16)}, "blocks of 32 x 16"),
        ({"block": (48, 32)}, "blocks of 48 x 32"),
        ({"block": (64, 64)}, "do not fit weights"),
        ({"block": None}, "do not fit weights"),
        ({"activation": Activation("mish")}, "does not know the activation 'mish'"),
        ({"activation": Activation("relu2", gated=False)}, "w_down is"),
        ({"weights_on": "input"}, "one expert a token"),
        ({"down_scale": None}, "does not take as it is"),
    ],
    ids=str,
)
def test_a_layer_that_we_cannot_run_is_left_untouched(changes, words, reasons):
    engine = Engine((32, 32))
    engine.experts = engine.experts._replace(**changes)
    x, *others = engine.inputs()
    before = x.clone()
    assert engine.call(x, *others, out=x) is None
    assert torch.equal(x, before)
    assert words in reasons()[0]


def test_a_passing_lack_of_memory_costs_only_its_own_call():
    engine = Engine()
    assert engine.call() is not None
    with mock.patch.object(guard, "run_experts", side_effect=torch.OutOfMemoryError("planted")):
        assert engine.call() is None
    assert engine.call() is not None


def test_an_error_in_the_comparison_does_not_stop_the_server(reasons):
    engine = Engine()
    engine.stock = mock.Mock(side_effect=torch.OutOfMemoryError("planted"))
    assert engine.call() is None
    assert "OutOfMemoryError: planted" in reasons()[0]


@pytest.mark.interpreter
def test_a_gemm_that_would_run_in_torchs_ops_is_left_to_the_engine(monkeypatch, reasons):
    monkeypatch.delenv("GEMMTUNE_KERNEL")
    monkeypatch.setattr(guard, "device_spec", lambda _: H100)
    assert Engine().call() is None
    assert "has no kernel for ragged_m" in reasons()[0]


@pytest.mark.gpu
@pytest.mark.parametrize("block", FORMATS, ids=str)
def test_a_capture_compares_nothing_and_loads_nothing(block, monkeypatch, reasons):
    engine = Engine(block, top_k=2)
    inputs = {tokens: engine.inputs(tokens) for tokens in (1, 2, 24, 200, 512, 3000)}
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        assert engine.call(inputs[1][0] + 0, *inputs[1][1:]) is None
    assert (engine.calls, len(reasons())) == (0, 1)
    assert engine.call() is not None
    monkeypatch.setattr(selection.async_compile._pool, "submit", None)
    for given in inputs.values():
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            found = engine.call(*given)
        graph.replay()
        assert_close(found, engine.stock(*given), 0.12 if block else 0.02)
