"""A call that repeats earlier ones runs their list of launches, and nothing else may differ."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils import _pytree as pytree

import gemmtune
from gemmtune import InputError, quantise
from gemmtune.kernels.launch_list import LaunchList
from gemmtune.runtime import replays, sampling, tally, winners
from gemmtune.runtime.moe import layer, repeats
from support.by_address import by_address  # noqa: F401
from support.experts import arguments, ours, results
from support.mxfp4 import weights

pytestmark = pytest.mark.usefixtures("by_address")

SMALL = {"tokens": 17, "hidden": 32, "inner": 16, "experts": 2, "top_k": 1}


@pytest.fixture(autouse=True)
def repeated(monkeypatch):
    """Each list that has run. A call is listed at once."""
    lists, run = [], LaunchList.run
    monkeypatch.setattr(repeats, "CALLS_BEFORE_LISTING", 1)
    monkeypatch.setattr(LaunchList, "run", lambda it, *call: lists.append(it) or run(it, *call))
    return lists


def frozen(routing="padded", **options):
    return pytree.tree_map_only(torch.Tensor, torch.detach, arguments(routing, **SMALL | options))


def in_full(call, function=ours):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(repeats, "replay", lambda *_: None)
        patch.setattr(repeats, "_note", lambda *_: None)
        return function(**call)


def in_fp8(call):
    return call | {name: quantise(call[name], (16, 16)) for name in ("w_gate_up", "w_down")}


CALLS = {
    "plain": lambda: frozen(top_k=2),
    "one token": lambda: frozen("even", tokens=1),
    "biased": lambda: frozen(biased=True, transposed=True, activation="clamped_swiglu"),
    "fp8": lambda: in_fp8(frozen(inner=32)),
    "mxfp4": lambda: (
        frozen(inner=32) | {"w_gate_up": weights(2, 64, 32), "w_down": weights(2, 32, 32)}
    ),
    "halves of one tensor": lambda: (it := frozen()) | {"w_gate_up": it["w_gate_up"].chunk(2, 1)},
}


@pytest.mark.parametrize("make", CALLS.values(), ids=CALLS)
def test_a_repeat_on_other_tensors_gives_the_same_bits(make, repeated):
    first, second = make(), make()
    ours(**first)
    assert torch.equal(ours(**second), in_full(second))
    (launches,) = repeated
    assert len(launches.layouts) == 2  # the result and one workspace


@pytest.mark.hopper
@pytest.mark.parametrize("kernel", [None, "triton"])
@pytest.mark.parametrize("tokens", [1, 64, 2500])
@pytest.mark.parametrize("routing", ["padded", "grouped"])
def test_repeats_on_two_streams_at_once(routing, tokens, kernel, repeated):
    sizes = {"tokens": tokens, "hidden": 256, "inner": 128, "experts": 8, "top_k": 2}
    calls = [frozen(routing, kernel=kernel, **sizes) for _ in range(2)]
    for call in calls:
        call["expert_weights"] = call["expert_weights"].float()
    expected, streams = [ours(**call) for call in calls], [torch.cuda.Stream() for _ in calls]
    torch.cuda.synchronize()
    found = []
    for turn in range(40):
        with torch.cuda.stream(streams[turn % 2]):
            found.append(ours(**calls[turn % 2]))
    torch.cuda.synchronize()
    assert len(repeated) > 40
    assert all(torch.equal(it, expected[turn % 2]) for turn, it in enumerate(found))


def test_out_and_in_place(repeated):
    call = frozen()
    expected = in_full(call)
    for _ in range(2):
        out, x = torch.empty_like(expected), call["x"].clone()
        assert ours(**call, out=out) is out
        assert ours(**call | {"x": x}, out=x) is x
        assert torch.equal(out, expected)
        assert torch.equal(x, expected)
        assert out._version == x._version == 1
    assert len(repeated) == 2


def test_training_saves_what_the_backward_pass_needs(repeated):
    first, second = (arguments("padded", **SMALL) for _ in range(2))
    ours(**first)
    torch.manual_seed(0)
    found = results(ours, second)
    torch.manual_seed(0)
    expected = in_full(second, lambda **call: results(ours, call))
    assert len(repeated) == 1
    assert all(torch.equal(found[name], expected[name]) for name in expected)


def test_an_activations_numbers_are_not_frozen(repeated):
    call = frozen()
    for gain in (2.0, 3.0, 3.0):
        call["activation"] = lambda h, gain=gain: h.chunk(2, -1)[0] * h.chunk(2, -1)[1] * gain
        found = ours(**call)
    assert len(repeated) == 1
    assert torch.equal(found, in_full(call))


def shifted(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


@pytest.mark.parametrize(
    ("name", "change"),
    [("x", shifted), ("x", lambda x: x._neg_view()), ("expert_ids", lambda t: t.T.contiguous().T)],
    ids=["misaligned", "negated", "strided"],
)
def test_a_call_that_needs_a_copy_is_never_repeated(name, change, repeated):
    call = frozen("empty", top_k=2)
    ours(**call)
    call[name] = change(call[name])
    for _ in range(2):
        ours(**call)
    assert not repeated


def test_a_wrong_call_is_still_refused():
    call = frozen("empty")
    call["out"] = torch.empty_like(call["x"])
    ours(**call)
    for wrong in (3, call["out"].clone().requires_grad_()):
        with pytest.raises(InputError, match="out is"):
            ours(**call | {"out": wrong})
    for name, wrong in (("ep_size", True), ("kernel", []), ("activation", "glu"), ("x", None)):
        with pytest.raises(InputError, match=f"{name} is"):
            gemmtune.moe(**call | {name: wrong})
    for name, wrong in {
        "expert_ids": call["expert_ids"][1:],
        "expert_weights": call["expert_weights"].double(),
        "w_gate_up": call["w_gate_up"][..., :16],
        "x": call["x"].to_sparse(),
        "out": call["out"].float(),
    }.items():
        with pytest.raises(InputError, match=name):
            ours(**call | {name: wrong})


def test_a_repeat_that_needed_no_gradient_serves_no_call_that_does():
    call = arguments("empty", **SMALL)
    with torch.no_grad():
        ours(**call)
    assert ours(**call).requires_grad


def test_calls_are_counted_and_sampled_when_due(daemon, repeated):
    call = frozen("empty")
    ours(**call)
    meters = [meter for state in winners.site_states() for meter in state.meters.values()]
    for meter in meters:
        meter.due = 3
    ours(**call)
    assert len(repeated) == 1
    ours(**call)
    assert len(repeated) == 1
    assert [(meter.calls, meter.due) for meter in meters] == [(3, 4)] * 2


def test_a_sample_that_would_come_too_soon_costs_no_long_way(daemon, repeated, monkeypatch):
    call = frozen("empty")
    monkeypatch.setattr(sampling, "LEAST_GAP_S", 1e6)
    ours(**call)
    meters = [meter for state in winners.site_states() for meter in state.meters.values()]
    for due in (101, 0):  # 0 asks for the next call, whenever it comes
        for meter in meters:
            meter.calls, meter.due = 100, due
        ours(**call)
        assert len(repeated) == 1
        assert [meter.calls == 101 < meter.due for meter in meters] == [True] * 2


def test_autocast_and_forward_mode_are_not_skipped():
    call = frozen("empty")
    ours(**call)
    with torch.autocast(call["x"].device.type, torch.float16):
        assert ours(**call).dtype == torch.float16 != call["x"].dtype
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        ours(**call | {"x": forward_ad.make_dual(call["x"], call["x"])})


def test_the_report_counts_a_repeat_like_any_call(repeated, monkeypatch):
    counted, call = [], frozen("empty")
    monkeypatch.setattr(tally, "is_on", True)
    monkeypatch.setattr(tally, "count", lambda it, place=None: counted.append(it))
    for _ in range(2):
        ours(**call)
    assert len(repeated) == 1
    assert len(counted) == 6
    assert counted[:3] == counted[3:]


def test_a_capture_a_carve_out_a_hook_and_new_winners_take_the_long_way(repeated, monkeypatch):
    call, passes = frozen("empty"), []
    ours(**call)
    monkeypatch.setattr(layer, "forward", lambda t, *_: passes.append(t) or [t.x])
    with monkeypatch.context() as patch:
        patch.setattr(replays, "under_way", {1: None})
        ours(**call)
    with monkeypatch.context() as patch:
        patch.setattr(repeats, "sm_carveout", lambda: 16)
        ours(**call)
    with winners.launch_hook(lambda inner, *call: inner(*call)):
        gemmtune.moe(**call)
        gemmtune.moe(**call)
    ours(**call)
    assert (len(passes), repeated) == (5, [])
