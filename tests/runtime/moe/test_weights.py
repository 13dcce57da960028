"""The layer on quantised weights, and on a pair of them for the gate and the up projection."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.utils import _pytree as pytree
from torch.utils.flop_counter import FlopCounterMode

from gemmtune import InputError, Scaled, quantise
from gemmtune.core.target import H100
from gemmtune.kernels.moe.activations import NAMES
from gemmtune.runtime import launch, ops
from gemmtune.runtime.moe.plan import Options
from gemmtune.runtime.moe.sites import sites_of
from gemmtune.runtime.moe.tensors import USUAL, Tensors, taken_apart
from support.calls import sites_run
from support.experts import (
    activate,
    arguments,
    assert_all_ran,
    assert_as_close_as_torch,
    looped,
    ours,
    results,
    routed,
)
from support.kernels import KERNELS
from support.products import DEVICE, KERNELS_IF_FULL, assert_near, randn

pytestmark = pytest.mark.usefixtures("poisoned")

FAMILIES = pytest.mark.parametrize("kernel", KERNELS_IF_FULL)
WEIGHTS = ("w_gate_up", "w_down")
GPT_OSS = {"activation": "clamped_swiglu", "interleaved": True, "biased": True}


def as_pair(**call):
    """Our layer, on halves that are two tensors."""
    flipped = call["w_gate_up"].stride(2) != 1
    halves = call["w_gate_up"].chunk(2, 1)
    pair = [half.mT.contiguous().mT if flipped else half.contiguous() for half in halves]
    return ours(**call | {"w_gate_up": tuple(pair)})


def with_fp8(call, block=(32, 32), names=WEIGHTS):
    """A call's keywords with these weights quantised. Their experts' scales are far apart."""
    gains = {name: 2 ** randn(len(call[name]), 1, 1) for name in names}
    return call | {name: quantise(call[name].detach() * gains[name], block) for name in names}


def rounded(rows, block):
    """The rows after quantising, in fp32. Their gradient passes as it is."""
    wide = rows.float()
    return wide + (quantise(rows.detach(), (1, block)).dequantise() - wide.detach())


def references(call, block):
    """The output and gradients by name: exact, and as serving engines compute them.

    The exact ones come from an fp32 loop on the dequantised weights. The engines quantise each
    GEMM's input, and round what lies between the two.
    """
    scaled = {name: call[name] for name in WEIGHTS if isinstance(call[name], Scaled)}
    wide = call | {name: weight.dequantise() for name, weight in scaled.items()}
    dtype, style = call["x"].dtype, (call.get("activation", "swiglu"), call.get("interleaved"))

    def activation(h):
        a = activate(h.to(dtype).float(), *style).to(dtype)
        return rounded(a, block) if "w_down" in scaled else a.float()

    def served(x, **rest):
        x = rounded(x, block) if "w_gate_up" in scaled else x
        return looped(x, **rest | {"activation": activation}).to(dtype).float()

    return results(looped, wide, torch.float32), results(served, wide, torch.float32)


def assert_as_close_as_served(call, block=32):
    scaled = {name: call[name] for name in WEIGHTS if isinstance(call[name], Scaled)}
    others = {name: value for name, value in call.items() if name not in scaled}
    found = results(functools.partial(ours, **scaled), others)
    exact, served = references(call, block)
    assert found["out"].dtype == call["x"].dtype
    for name, expected in exact.items():
        error, allowed = ((each[name].float() - expected).norm() for each in (found, served))
        assert error <= 1.25 * allowed + 0.005 * expected.norm(), name
        assert_near(found[name], served[name], 0.1)


def inferred(call):
    with torch.inference_mode():
        return ours(**call)


@FAMILIES
@pytest.mark.parametrize("routing", ["padded", "grouped"])
def test_fp8_weights_with_biases_and_short_last_blocks(routing, kernel):
    call = arguments(routing, hidden=80, inner=48, experts=3, kernel=kernel, **GPT_OSS)
    assert_as_close_as_served(with_fp8(call))


@pytest.mark.parametrize("activation", [*NAMES, F.glu])
def test_fp8_weights_with_every_activation(activation):
    assert_as_close_as_served(with_fp8(arguments(hidden=96, inner=64, activation=activation)))


@pytest.mark.parametrize(
    ("block", "width"), [((128, 128), 128), ((64, 64), 64), ((1, None), 128), ((None, None), 128)]
)
def test_the_error_is_that_of_the_serving_engines(block, width):
    call = with_fp8(arguments(tokens=128, hidden=320, inner=192), block)
    found, (exact, served) = inferred(call), (each["out"] for each in references(call, width))
    assert (found - exact).norm() <= 1.05 * (served - exact).norm()
    assert (found - served).norm() <= 0.5 * (served - exact).norm()  # so the blocks are the same


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("names", [WEIGHTS, WEIGHTS[:1], WEIGHTS[1:]], ids="+".join)
def test_either_weight_may_be_quantised_alone(names, dtype):
    call = arguments(hidden=96, inner=64, dtype=dtype, transposed=True)
    assert_as_close_as_served(with_fp8(call, names=names))


@pytest.mark.filterwarnings("ignore:All-NaN slice")  # in Triton's interpreter
@pytest.mark.parametrize("kernel", [None, "triton"])
def test_zero_tokens_and_foreign_ids_give_zeros_and_nan_stays_in_its_token(kernel):
    call = with_fp8(arguments("even", 4, hidden=64, inner=64, experts=2, top_k=2, kernel=kernel))
    call["x"] = x = call["x"].detach()
    x[0], x[1, 0], call["expert_ids"][2] = 0, torch.nan, -1
    out = inferred(call)
    assert not out[[0, 2]].any()
    assert out[1].isnan().all()
    assert_near(out[3], references(call, 32)[1]["out"][3], 0.05)


def test_no_tokens():
    assert ours(**with_fp8(arguments(tokens=0))).shape == (0, 48)


@FAMILIES
@pytest.mark.parametrize("routing", ["padded", "grouped"])
@pytest.mark.parametrize("options", [{"biased": True}, {"inner": 13, "transposed": True}], ids=len)
def test_a_pair(routing, options, kernel):
    assert_as_close_as_torch(arguments(routing, kernel=kernel, **options), as_pair)


@pytest.mark.parametrize("trained", [0, 1])
def test_a_half_of_a_pair_may_be_frozen(trained):
    call = arguments()
    pair = pair_of(call["w_gate_up"])
    half = pair[trained].requires_grad_()
    with FlopCounterMode(display=False) as counter:
        ours(**call | {"w_gate_up": pair}).sum().backward()
    (whole,) = torch.autograd.grad(ours(**call).sum(), call["w_gate_up"])
    assert_near(half.grad, whole.chunk(2, 1)[trained], 0.01)
    assert counter.get_total_flops() == (3 + 5) * 2 * 57 * 48 * 40


@FAMILIES
def test_a_quantised_pair_is_like_one_tensor(kernel):
    call = with_fp8(arguments(hidden=64, inner=64, experts=3, kernel=kernel))
    whole, down = call.pop("w_gate_up"), call.pop("w_down")
    halves = zip(whole.values.chunk(2, 1), whole.scale.chunk(2, 1), strict=True)
    pair = tuple(Scaled(values.clone(), scale.clone()) for values, scale in halves)
    found, expected = (
        results(functools.partial(ours, w_gate_up=first, w_down=down), call)
        for first in (pair, whole)
    )
    for name in expected:
        assert_near(found[name], expected[name], 0.01)


def test_autocast_casts_a_pair_and_leaves_quantised_weights():
    call = with_fp8(arguments(dtype=torch.float32), names=["w_down"])
    with torch.autocast(DEVICE, torch.bfloat16):
        out = as_pair(**call)
    assert out.dtype == torch.bfloat16
    assert_near(out, ours(**call), 0.06)


def test_disabled(monkeypatch):
    monkeypatch.setattr(ops, "DISABLED", True)
    monkeypatch.delattr("gemmtune.runtime.moe.layer.forward")
    assert_as_close_as_served(with_fp8(arguments("padded", hidden=96, inner=64)))
    assert_as_close_as_torch(arguments("padded"), as_pair)


def pair_of(w, second=lambda half: half):
    gate, up = w.detach().chunk(2, 1)
    return gate.contiguous(), second(up.contiguous())


def refitted(w):
    """Quantised weights whose scale is changed after `Scaled` has checked it."""
    scaled = quantise(w.detach(), (32, 32))
    scaled.scale = scaled.scale.repeat(1, 1, 9)
    return scaled


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("w_gate_up", lambda w: w.detach().to(torch.float8_e4m3fn), " is .*gemmtune.Scaled"),
        ("w_down", lambda w: w.detach().to(torch.float8_e4m3fn), " is .*gemmtune.Scaled"),
        ("w_gate_up", quantise, " is quantised and requires a gradient"),
        ("w_down", quantise, " is quantised and requires a gradient"),
        ("w_down", refitted, ".scale is .* fits no block"),
        ("w_down", lambda w: quantise(w.detach()).mT, r" is \[5, 40, 48\]"),
        ("w_down", pair_of, " is a tuple"),
        ("x", quantise, " is a Scaled"),
        ("w_gate_up", lambda w: (w,), r" is \(Tensor\)"),
        ("w_gate_up", lambda w: (w, None), r" is \(Tensor, NoneType\)"),
        ("w_gate_up", lambda w: pair_of(w, lambda up: up[:, 1:]), r"\[1\] is \[5, 39, 48\]"),
        ("w_gate_up", lambda w: pair_of(w, torch.Tensor.half), r"\[1\] is torch.float16"),
        ("w_gate_up", lambda w: pair_of(w, lambda up: up.mT.contiguous().mT), r"\[1\] has strides"),
        ("w_gate_up", lambda w: pair_of(w, quantise), " has only one half that is Scaled"),
        (
            "w_gate_up",
            lambda w: (quantise(pair_of(w)[0]), quantise(pair_of(w)[1], (32, 32))),
            r"\[1\].scale is \[5, 2, 2\]",
        ),
    ],
)
def test_an_error_names_the_argument(name, spoil, message):
    call = arguments()
    ours(**call), as_pair(**call), ours(**with_fp8(call))  # no cached plan may hide the fault
    with pytest.raises(InputError, match=f"^{name}{message}"):
        ours(**call | {name: spoil(call[name])})


@pytest.mark.parametrize(
    "options", [{"interleaved": True}, {"activation": "relu2"}, {"activation": torch.relu}]
)
def test_a_pair_needs_an_activation_that_gates_its_halves(options):
    with pytest.raises(InputError, match=r"^w_gate_up is a pair"):
        as_pair(**arguments() | options)


def tensors_of(call):
    return taken_apart(*[call.get(name) for name in Tensors._fields[:USUAL]])


@pytest.mark.parametrize("routing", ["padded", "grouped"])
@pytest.mark.parametrize("kind", ["fp8", "pair"])
def test_the_listed_sites_are_those_that_run_at_any_token_count(routing, kind):
    def call_at(tokens):
        call = arguments(routing, tokens, hidden=72, inner=64)
        return with_fp8(call) if kind == "fp8" else call | {"w_gate_up": pair_of(call["w_gate_up"])}

    def step():
        for tokens in (1, 3, 19):
            ours(**call_at(tokens)).sum().backward()

    t = tensors_of(call_at(8))
    needs = [tensor is not None and tensor.requires_grad for tensor in t]
    meta = pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), t)
    options = Options("swiglu", [], False, None)
    listed = sites_of(meta, options, True) + sites_of(meta, options, True, needs)
    assert_all_ran(listed, sites_run(step))


@pytest.mark.skipif("cute.hopper" not in KERNELS, reason="needs the cute extra")
@pytest.mark.parametrize("block", [(128, 128), (1, None)], ids=str)
def test_the_cute_kernel_takes_both_gemms_and_gathers(block):
    def empty(*shape):
        return torch.empty(shape, dtype=torch.bfloat16, device="meta")

    kernel, ids = KERNELS["cute.hopper"], empty(16, 8).long()
    weights = quantise(empty(128, 1536, 2048), block), quantise(empty(128, 2048, 768), block)
    t = taken_apart(empty(16, 2048), *weights, empty(16, 8), None, None, ids, None)
    up, down = sites_of(t, Options("swiglu", [], False, None), False)
    assert [kernel.declines(site, H100) for site in (up, down)] == [None, None]
    assert any(config["gather"] for config in kernel.space(up, H100))


@pytest.mark.hopper
@pytest.mark.parametrize("kernel", [None, "cute"])
def test_a_cuda_graph_of_four_launches_follows_new_routings_with_the_same_bits(kernel, monkeypatch):
    monkeypatch.setattr(launch, "_allocate", torch.empty_strided)  # poisoning takes launches
    call = with_fp8(arguments("even", 16, 512, 256, 16, 4, kernel=kernel), (128, 128))
    inferred(call)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        inferred(call)
        torch.cuda.synchronize()
    names = [e.name for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    assert len([name for name in names if not name.startswith("Memcpy")]) == 4, names
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = inferred(call)
    for routing in ("skewed", "one expert", "empty", "padded"):
        call["expert_ids"].copy_(routed(routing, 16, 16, 4))
        graph.replay()
        assert torch.equal(captured, inferred(call))
    exact, served = (each["out"] for each in references(call, 128))
    assert (captured - exact).norm() <= 1.1 * (served - exact).norm()


@pytest.mark.gpu
@pytest.mark.parametrize("routing", ["padded", "grouped"])
def test_many_tokens_on_the_default_kernels(routing):
    call = arguments(routing, 3000, 512, 384, 16, 4)
    assert_as_close_as_served(with_fp8(call, (128, 128)), 128)
    assert_as_close_as_torch(call, as_pair)
