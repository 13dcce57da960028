"""MXFP4 weights in `Scaled`, in the two products and in the expert layer."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

import gemmtune
from gemmtune import InputError, Scaled
from gemmtune.kernels.library import widened
from gemmtune.runtime import ops
from support.experts import assert_as_close_as_torch, ours
from support.mxfp4 import E8M0, FP4, GPT_OSS, decoded, from_checkpoint, layer_calls, weights
from support.products import DEVICE
from support.sampling import FULL

FAMILIES = ["library", "triton"]


def rows(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(DEVICE, dtype).requires_grad_()


def ends(*offsets):
    return torch.tensor(offsets, dtype=torch.int32, device=DEVICE)


def assert_close(found, exact):
    slack = 2**-7 * exact.abs().max().item()
    torch.testing.assert_close(found.double(), exact.double(), rtol=0, atol=slack)


def assert_same_with_gradient(product, reference, x):
    found, exact = product(x), reference(x.double())
    assert found.dtype == x.dtype
    assert_close(found, exact)
    seed = torch.randn_like(found)
    assert_close(
        *torch.autograd.grad(found, x, seed), *torch.autograd.grad(exact, x, seed.double())
    )


def test_every_code_and_scale_dequantises_exactly():
    items = torch.arange(256, dtype=torch.uint8, device=DEVICE)
    w = from_checkpoint(items.view(16, 16).repeat(256, 1, 1), items[:, None].repeat(1, 16))
    exact = decoded(w).float()
    assert (w.shape, w.mT.shape, w.dtype) == ((256, 512), (512, 256), FP4)
    torch.testing.assert_close(w.dequantise(), exact, rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(w.mT.dequantise(), exact.mT, rtol=0, atol=0, equal_nan=True)
    assert "MXFP4 [256, 512]" in repr(w)


@pytest.mark.sampled(0, least=5)
@pytest.mark.parametrize("kernel", FAMILIES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("form", ["dense", "along n", "folded", "batched", "transposed rows"])
def test_mm_and_its_gradient(form, dtype, kernel):
    w = weights(*(2,) * (form == "batched"), 40, 96)
    b, plain = (w, decoded(w)) if form == "along n" else (w.mT, decoded(w).mT)
    x = rows(*(2,) * (form in ("folded", "batched")), 5, b.shape[-2], dtype=dtype)
    x = x.mT.contiguous().mT if form == "transposed rows" else x
    assert_same_with_gradient(lambda x: gemmtune.mm(x, b, kernel=kernel), lambda x: x @ plain, x)


@pytest.mark.parametrize("kernel", FAMILIES)
def test_grouped_mm_with_an_epilogue_and_its_gradient(kernel):
    w, bias = weights(3, 40, 96), rows(40).detach()
    matrices = decoded(w)[[0, 0, 2, 2, 2]]
    assert_same_with_gradient(
        lambda x: gemmtune.grouped_mm(
            x, w.mT, ends(2, 2, 5), lambda acc: (acc + bias).tanh(), kernel=kernel
        ),
        lambda x: (torch.einsum("mk,mnk->mn", x, matrices) + bias).tanh(),
        rows(5, 96),
    )


@pytest.mark.parametrize("sizes", [(0, 8, 32), (3, 0, 32), (3, 8, 0)], ids=str)
def test_empty_products_and_their_gradients(sizes):
    m, n, k = sizes
    x = rows(m, k)
    out = gemmtune.mm(x, weights(n, k).mT)
    assert out.shape == (m, n)
    assert not out.any()
    assert torch.autograd.grad(out.sum(), x)[0].shape == (m, k)


@pytest.mark.sampled(0, least=4)
@pytest.mark.parametrize("kernel", FAMILIES)
@pytest.mark.parametrize("routing", ["padded", "grouped"])
@pytest.mark.parametrize("kind", ["gpt-oss", "pair", "float16", "only w_down"])
def test_the_layer_and_its_gradients_equal_those_on_dequantised_weights(kind, routing, kernel):
    options = {"gpt-oss": GPT_OSS, "float16": {"dtype": torch.float16}}.get(kind, {})
    call, packed = layer_calls(routing, experts=3, top_k=2, **options)
    if kind == "pair":
        halves = packed["w_gate_up"].values.chunk(2, 1), packed["w_gate_up"].scale.chunk(2, 1)
        packed["w_gate_up"] = tuple(map(Scaled, *halves))
    elif kind == "only w_down":
        del packed["w_gate_up"]
    assert_as_close_as_torch(call, lambda **call: ours(**call | packed, kernel=kernel))


def test_the_library_dequantises_one_expert_at_a_time(monkeypatch):
    call, packed = layer_calls("even")
    shapes, usual = [], widened.dequantised
    monkeypatch.setattr(widened, "SLICE_BYTES", 1)
    monkeypatch.setattr(widened, "dequantised", lambda *x: shapes.append(x[0].shape) or usual(*x))
    ours(**call | packed, kernel="library").sum().backward()
    assert 0 < max(shape.numel() for shape in shapes) < packed["w_gate_up"].values.numel()


def test_out_autocast_and_torchs_own_ops_give_the_same_layer(monkeypatch):
    call, packed = layer_calls(**GPT_OSS)
    with torch.no_grad():
        exact, out = ours(**call), torch.empty_like(call["x"])
        assert ours(**call | packed, out=out) is out
        assert_close(out, exact)
        with torch.autocast(out.device.type, torch.bfloat16):
            assert torch.equal(ours(**call | packed | {"x": call["x"].float()}), out)
        monkeypatch.setattr(ops, "DISABLED", True)
        torch.testing.assert_close(ours(**call | packed), ours(**call), rtol=0, atol=0)


def test_flops_count_values():
    call, packed = layer_calls()

    def flops(w, **weights):
        with FlopCounterMode(display=False) as counter:
            (ours(**call | weights).sum() + gemmtune.mm(call["x"], w.mT).sum()).backward()
        return counter.get_total_flops()

    w = weights(40, 96)
    assert flops(w, **packed) == flops(decoded(w).bfloat16()) > 0


def test_fake_tensors_get_the_shapes_of_the_values():
    with FakeTensorMode():
        w = Scaled(torch.empty(3, 40, 48, dtype=FP4), torch.empty(3, 40, 3, dtype=E8M0))
        x = torch.empty(5, 96, dtype=torch.bfloat16, requires_grad=True)
        out = gemmtune.grouped_mm(x, w.mT, torch.empty(3, dtype=torch.int32))
        assert (out.shape, torch.autograd.grad(out.sum(), x)[0].shape) == ((5, 40), (5, 96))


def _model(x, w, blocks, scales, ids, routing):
    down = from_checkpoint(blocks, scales)
    y = gemmtune.moe(x, w, down, ids, routing)
    return gemmtune.grouped_mm(y, w.mT, ids.new_tensor([3, 3, 7, 9, 19]).int(), torch.tanh)


def _model_arguments():
    call, packed = layer_calls()
    down = packed["w_down"]
    raw = down.values.view(torch.uint8).unflatten(-1, (-1, 16)), down.scale.view(torch.uint8)
    return call["x"], packed["w_gate_up"], *raw, call["expert_ids"], call["expert_weights"]


@pytest.mark.sampled(0, least=1)
@pytest.mark.parametrize("dynamic", [True, False])
@pytest.mark.parametrize("backend", ["aot_eager", *["inductor", "gemmtune"] * FULL])
def test_a_compiled_model_takes_weights_and_makes_them(backend, dynamic):
    torch.compiler.reset()
    arguments = _model_arguments()
    compiled = torch.compile(_model, backend=backend, fullgraph=True, dynamic=dynamic)
    found, expected = compiled(*arguments), _model(*arguments)
    assert torch.equal(found, expected)
    assert_close(*(torch.autograd.grad(out.sum(), arguments[0])[0] for out in (found, expected)))


@pytest.mark.sampled(0, least=0)
@pytest.mark.parametrize("strict", [True, False])
def test_export(strict):
    class Model(torch.nn.Module):
        def forward(self, *arguments):
            return _model(*arguments)

    arguments = _model_arguments()
    program = torch.export.export(Model(), arguments, strict=strict)
    assert torch.equal(program.module()(*arguments), _model(*arguments))


@pytest.mark.hopper
@pytest.mark.parametrize("kernel", [None, "triton"])
@pytest.mark.parametrize("tokens", [1, 64])
def test_no_pass_allocates_a_dequantised_copy_of_even_one_expert(tokens, kernel):
    call, packed = layer_calls(
        tokens=tokens, hidden=2880, inner=2880, experts=4, top_k=2, **GPT_OSS
    )

    def both_passes():
        with torch.no_grad():
            ours(**call | packed, kernel=kernel)
        out = ours(**call | packed, kernel=kernel)
        torch.autograd.grad(out, (call["x"], call["expert_weights"]), torch.ones_like(out))

    both_passes()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    both_passes()
    assert torch.cuda.max_memory_allocated() - before < call["w_down"][0].nbytes
    assert_as_close_as_torch(call, lambda **call: ours(**call | packed, kernel=kernel))


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", [None, *FAMILIES])
def test_a_cuda_graph_replays_the_layer_on_new_tokens(kernel):
    call, packed = layer_calls(**GPT_OSS)
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        ours(**call | packed, kernel=kernel)
        with torch.cuda.graph(graph):
            out = ours(**call | packed, kernel=kernel)
        call["x"].normal_()
        graph.replay()
        assert torch.equal(out, ours(**call | packed, kernel=kernel))


BAD_PARTS = {
    "values is torch.uint8.*INT4's or NVFP4's": lambda v, s: (v.view(torch.uint8), s),
    "values is torch.uint8.*scales are NVFP4": lambda v, s: (
        v.view(torch.uint8),
        s.view(torch.float8_e4m3fn),
    ),
    "values is torch.float8_e8m0fnu.*in the other order": lambda v, s: (s, v),
    "values is torch.int32.*INT4.*GPTQ and AWQ": lambda v, s: (v.view(torch.int32), s),
    "scale is float8_e4m3fn, as NVFP4's": lambda v, s: (v, s.view(torch.float8_e4m3fn)),
    "scale is .*16 values, as NVFP4's": lambda v, s: (v[..., : v.shape[-1] // 2], s),
    "scale is torch.uint8.*view": lambda v, s: (v, s.view(torch.uint8)),
    "scale is torch.float32, but MXFP4's": lambda v, s: (v, s.float()),
    "scale is .*K is a multiple of 32": lambda v, s: (v[..., :-1], s),
    "scale is .*not one for each 32": lambda v, s: (v, s[:, :1]),
    "scale is .*fits no block": lambda v, s: (v, s[:2]),
    "scale is .*flatten": lambda v, s: (v.unflatten(-1, (-1, 16)), s),
}


@pytest.mark.parametrize("message", BAD_PARTS)
def test_parts_that_are_not_mxfp4_are_refused_by_name(message):
    call, packed = layer_calls()
    w = packed["w_gate_up"]
    w.values, w.scale = BAD_PARTS[message](w.values, w.scale)
    with pytest.raises(InputError, match=f"^{message}"):
        Scaled(w.values, w.scale)
    with pytest.raises(InputError, match=rf"^w_gate_up\.{message}"):
        ours(**call | packed)


def _by_columns(w):
    return Scaled(w.values.view(torch.uint8).mT.contiguous().mT.view(FP4), w.scale)


def _trained(w):
    return Scaled(w.values, w.scale.clone().requires_grad_())


BAD_PRODUCTS = {
    "a is FP4": lambda x, w: gemmtune.mm(w, x.mT),
    "a is FP4, which": lambda x, w: gemmtune.mm(weights(2, 8, 96), w.mT, torch.relu),
    "a is Scaled, but MXFP4": lambda x, w: gemmtune.mm(gemmtune.quantise(x), w.mT),
    "pass MXFP4 weights as gemmtune.Scaled": lambda x, w: gemmtune.mm(x, w.values.mT),
    "b is torch.uint8: pass MXFP4": lambda x, w: gemmtune.mm(x, w.values.view(torch.uint8).mT),
    "K is 48 in one and 96 in the other": lambda x, w: gemmtune.mm(x[:, :48], w.mT),
    "b is MXFP4 and 2-D": lambda x, w: gemmtune.grouped_mm(x, w.mT, ends(32, 96)),
    "b has strides": lambda x, w: gemmtune.mm(x, _by_columns(w).mT),
    "b is quantised and requires a gradient": lambda x, w: gemmtune.mm(x, _trained(w).mT),
}


@pytest.mark.parametrize("message", BAD_PRODUCTS)
def test_products_that_are_refused(message):
    with pytest.raises(InputError, match=message):
        BAD_PRODUCTS[message](rows(5, 96).detach(), weights(40, 96))


BAD_WEIGHTS = {
    r"w_down is \[5, 96, 64\]: pass \[5, 96, 32\] in values": lambda w: weights(5, 96, 64),
    "w_down is packed along its rows": lambda w: weights(5, 32, 96).mT,
    "w_down has strides": _by_columns,
    "w_down is torch.float4_e2m1fn_x2.*gemmtune.Scaled": lambda w: w.values,
    "w_down is torch.uint8.*gemmtune.Scaled": lambda w: w.values.view(torch.uint8),
    "w_down is quantised and requires a gradient": _trained,
}


@pytest.mark.parametrize("message", BAD_WEIGHTS)
def test_layers_that_are_refused(message):
    call, packed = layer_calls()
    with pytest.raises(InputError, match=message):
        ours(**call | packed | {"w_down": BAD_WEIGHTS[message](packed["w_down"])})
