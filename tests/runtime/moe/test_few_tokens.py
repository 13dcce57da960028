"""The layer at a few tokens, where two GEMV kernels run it. With no GPU they run on the model."""

import dataclasses
import functools
import itertools
import logging

import pytest
import torch
import torch.nn.functional as F

from gemmtune import Scaled, quantise
from gemmtune.core.epilogue import POINTWISE
from gemmtune.core.errors import LaunchError
from gemmtune.core.target import H100
from gemmtune.kernels.moe import gemv
from gemmtune.kernels.moe.activations import NAMES
from gemmtune.kernels.versions import why_no_cute
from gemmtune.runtime import winners
from gemmtune.runtime.moe import few_tokens
from gemmtune.runtime.moe.plan import Options
from gemmtune.runtime.moe.sites import sites_of
from gemmtune.runtime.moe.tensors import taken_apart
from support import mxfp4
from support.calls import sites_run, times_run
from support.experts import activate, arguments, looped, ours, routed
from support.hopper.gemv import ModelledProgram
from support.products import DEVICE
from support.sampling import FULL

pytestmark = [
    pytest.mark.usefixtures("poisoned"),
    pytest.mark.skipif(bool(why_no_cute()), reason=str(why_no_cute())),
]
WEIGHTS = ("w_gate_up", "w_down")
GPT_OSS = {"activation": "clamped_swiglu", "interleaved": True, "biased": True}
on_a_gpu = pytest.mark.gpu
if_full = pytest.mark.skipif(not FULL and DEVICE != "cuda", reason="set GEMMTUNE_TEST_FULL")


@pytest.fixture(autouse=True)
def on_hopper(monkeypatch):
    if DEVICE == "cpu":
        small = dataclasses.replace(H100, sms=1)
        monkeypatch.setattr(few_tokens, "device_spec", lambda _: small)
        monkeypatch.setattr(few_tokens.async_compile, "wait_for", lambda *_: {})
        monkeypatch.setattr(gemv, "load_variant", ModelledProgram)
    yield
    few_tokens._loaded.cache_clear()
    winners.drop_plans()


def small(routing="skewed", **changes):
    sizes = {"tokens": 3, "hidden": 32, "inner": 16, "experts": 3, "top_k": 2}
    call = arguments(routing, **sizes | changes)
    return {name: v.detach() if torch.is_tensor(v) else v for name, v in call.items()}


def with_fp8(call, block=(128, 128), names=WEIGHTS):
    """Each block has a scale of its own size, so one that is misread shows."""

    def scaled(w):
        found = quantise(w, block)
        return Scaled(found.values, found.scale * 2 ** torch.randn_like(found.scale))

    return call | {name: scaled(call[name]) for name in names}


def expected(call, block):
    """An fp32 loop that rounds each product's input as the layer does."""

    def rounded(rows, name):
        is_fp8 = isinstance(call[name], Scaled)
        rows = rows.to(torch.bfloat16 if is_fp8 and name == "w_down" else call["x"].dtype)
        # On a GPU torch divides by 448 inexactly, which would move the ties.
        return quantise(rows.cpu(), (1, block)).dequantise().to(DEVICE) if is_fp8 else rows.float()

    def widened(v):
        if isinstance(v, Scaled):
            return v.dequantise()
        return v.float() if torch.is_tensor(v) and v.is_floating_point() else v

    style = call.get("activation", "swiglu"), call.get("interleaved")
    wide = {name: widened(v) for name, v in call.items()} | {"x": rounded(call["x"], "w_gate_up")}
    return looped(**wide | {"activation": lambda h: rounded(activate(h, *style), "w_down")})


def by_gemv(call):
    found = []
    assert times_run(gemv.Gemv.__call__, lambda: found.append(ours(**call))) == 1
    return found[0]


def assert_right(call, found=None, block=128):
    """Each token's row. A rare activation rounds the other way in e4m3, which costs 1% or so."""
    found, exact = by_gemv(call) if found is None else found, expected(call, block)
    assert found.dtype == call["x"].dtype
    allowed = 0.02 if isinstance(call["w_down"], Scaled) else 0.005
    assert ((found - exact).norm(dim=1) <= allowed * exact.norm(dim=1)).all()


@pytest.mark.parametrize("routing", ["skewed", "padded", "one expert", "empty"])
def test_every_routing(routing):
    assert_right(small(routing))


def test_biases_interleaved_gates_and_many_choices_of_many_experts():
    call = small(tokens=8, experts=70, top_k=9, dtype=torch.float16, **GPT_OSS)
    ids = torch.tensor([-1, 0, 31, 32, 69, 70, 2**32 + 1], device=DEVICE)
    assert_right(call | {"expert_ids": ids[torch.randint(len(ids), (8, 9))]})


def test_fp8_with_short_last_blocks_and_steps():
    call = with_fp8(small(tokens=2, hidden=144, inner=80, experts=2), (64, 64))
    assert_right(call, block=64)


@if_full
@pytest.mark.parametrize("activation", [*NAMES, "glu", "leaky"])
def test_every_activation(activation):
    slope = 0.3
    functions = {"glu": F.glu, "leaky": lambda h: F.leaky_relu(h[:, ::2], slope) * h[:, 1::2]}
    assert_right(small(biased=True, activation=functions.get(activation, activation)))


@if_full
@pytest.mark.parametrize(
    ("block", "names"),
    [
        *itertools.product([(128, 128), (1, None), (None, None), (1, 128), (8, 256)], [WEIGHTS]),
        *(((128, 128), (name,)) for name in WEIGHTS),
    ],
    ids=str,
)
def test_every_scaling(block, names):
    sizes = {"hidden": 1104, "inner": 368} if DEVICE == "cuda" else {"hidden": 272, "inner": 48}
    assert_right(with_fp8(small(experts=2, biased=True, **sizes), block, names))


@if_full
def test_a_pair_with_scales_in_e8m0():
    call = with_fp8(small(hidden=144, inner=32, biased=True), (16, 128))
    for name in WEIGHTS:
        call[name] = Scaled(call[name].values, call[name].scale.to(torch.float8_e8m0fnu))
    halves = (part.chunk(2, 1) for part in (call["w_gate_up"].values, call["w_gate_up"].scale))
    pair = tuple(Scaled(v.clone(), s.clone()) for v, s in zip(*halves, strict=True))
    assert_right(call, by_gemv(call | {"w_gate_up": pair}))


def test_mxfp4_gives_what_its_dequantised_weights_do():
    hidden, inner = (2880, 416) if DEVICE == "cuda" else (160, 32)
    call = small(tokens=2, hidden=hidden, inner=inner, experts=2, **GPT_OSS)
    packed = {name: mxfp4.weights(*call[name].shape) for name in WEIGHTS}
    plain = {name: mxfp4.decoded(w).bfloat16() for name, w in packed.items()}
    assert_right(call | plain, by_gemv(call | packed))


def test_every_code_and_the_extreme_scales_decode_exactly():
    """Token t's only activation is a 1 in column t, so its result is that column of `w_down`."""
    codes = (torch.arange(32)[:, None] + torch.arange(32)).to(torch.uint8) % 16
    scales = torch.tensor([0, 1, 127, 252, 255], dtype=torch.uint8).repeat(7)[:32]
    blocks = (codes[:, ::2] + 16 * codes[:, 1::2]).view(1, 32, 1, 16)
    w_down = mxfp4.from_checkpoint(blocks.to(DEVICE), scales.view(1, 32, 1).to(DEVICE))
    eye = torch.eye(32, dtype=torch.bfloat16, device=DEVICE)
    call = {"x": eye[:8], "w_gate_up": eye[None], "w_down": w_down, "activation": "relu2"}
    call |= {"expert_ids": eye[:8, :1].int() * 0, "expert_weights": eye.new_ones(8, 1)}
    exact = mxfp4.decoded(w_down)[0].T[:8].float()  # a GPU's float64 powers are off in the last bit
    torch.testing.assert_close(by_gemv(call).float(), exact, rtol=0, atol=0, equal_nan=True)


def test_what_is_not_finite_stays_with_its_token_and_its_expert():
    call = small() | {"expert_ids": torch.tensor([[0, 1], [0, -1], [2, 0]], device=DEVICE)}
    clean = by_gemv(call)
    call["x"][0, 3] = call["w_down"][2, 5, 7] = call["expert_weights"][1, 1] = torch.nan
    found = by_gemv(call)
    assert torch.equal(found[1], clean[1])
    assert found[0].isnan().all()
    assert found[2].isnan().nonzero().tolist() == [[5]]


def test_the_result_may_replace_tokens_that_are_part_of_a_wider_tensor():
    call = small()
    wider = torch.cat([call["x"], call["x"]], 1)
    by_gemv(call | {"x": wider[:, :32], "out": wider[:, :32]})
    assert_right(call, wider[:, :32])
    assert torch.equal(wider[:, 32:], call["x"])


def test_the_sites_are_loaded_for_the_calls_with_more_tokens():
    call = small()
    tensors = [call[name] for name in ("x", *WEIGHTS, "expert_weights")]
    on_meta = [v.to("meta") for v in (*tensors, call["expert_ids"])]
    t = taken_apart(*on_meta[:4], None, None, on_meta[4], None)
    assert sites_run(lambda: by_gemv(call)) == {
        *sites_of(t, Options("swiglu", [], False, None), False)
    }


def misaligned(w):
    return w.new_empty(w.numel() + 1)[1:].view(w.shape).copy_(w)


@pytest.mark.parametrize(
    "make",
    [
        lambda: small(tokens=9),
        lambda: small(inner=24),
        lambda: small(transposed=True),
        lambda: small(dtype=torch.float32),
        lambda: small(kernel="library"),
        lambda: small(activation=torch.sin, inner=16) | {"w_down": small(inner=32)["w_down"]},
        lambda: with_fp8(small(hidden=64), (32, 32)),
        lambda: small() | {"w_down": misaligned(small()["w_down"])},
        lambda: small() | {"x": small()["x"].requires_grad_()},
    ],
    ids=["tokens", "width", "layout", "fp32", "family", "sin", "block", "address", "gradient"],
)
def test_other_calls_run_the_grouped_gemms(make):
    call = make()
    assert times_run(gemv.Gemv.__call__, lambda: ours(**call)) == 0


def test_every_op_that_is_not_declined_has_a_rule():
    from gemmtune.kernels.cute.sm90.pointwise import OPS

    assert POINTWISE.keys() - gemv._NO_RULE <= OPS.keys()


def test_kernels_that_do_not_load_leave_the_call_to_the_gemms(monkeypatch, caplog):
    def fail(*_):
        raise LaunchError("no room")

    monkeypatch.setattr(gemv, "load_variant", fail)
    call = small()
    with caplog.at_level(logging.WARNING, "gemmtune"):
        found = [ours(**call), ours(**call)]
    assert ["no room" in message for message in caplog.messages] == [True]
    torch.testing.assert_close(found[0].float(), expected(call, 0), rtol=0.05, atol=0.05)


@on_a_gpu
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize(("hidden", "inner", "experts"), [(2880, 2880, 8), (4096, 384, 257)])
def test_graphs_follow_new_routings_with_the_same_bits(hidden, inner, experts, fp8):
    call = small(tokens=8, hidden=hidden, inner=inner, experts=experts, top_k=4, biased=True)
    call = with_fp8(call) if fp8 else call
    for tokens, routing in ((1, "skewed"), (2, "even"), (5, "padded"), (8, "skewed")):
        own = call | {n: call[n][:tokens] for n in ("x", "expert_ids", "expert_weights")}
        run, graph = functools.partial(ours, **own), torch.cuda.CUDAGraph()
        by_gemv(own)
        with torch.cuda.graph(graph):
            found = [run() for _ in range(3)]
        own["expert_ids"].copy_(routed(routing, tokens, experts, 4))
        own["x"].normal_()
        graph.replay()
        assert_right(own, found[0])
        assert all(torch.equal(each, found[0]) for each in (*found, *(run() for _ in range(40))))
