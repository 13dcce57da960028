"""`Scaled` and `quantise`, and scaled operands in `mm` and `grouped_mm`."""

import itertools

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
import torch.nn.functional as F
from torch.utils import _pytree as pytree

import gemmtune
from gemmtune import InputError, Scaled, UnsupportedError, quantise
from gemmtune.core.epilogue import WHOLE
from gemmtune.core.scaling import Scaling, block_along
from gemmtune.kernels.epilogue.trace_cache import cached_trace
from gemmtune.runtime import ops, winners
from support.calls import sites_run, times_run
from support.products import (
    DEVICE,
    FORMS,
    KERNELS_IF_FULL,
    assert_near,
    live,
    multiply,
    offsets,
    operands,
    randn,
    reference,
)

E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
FAMILIES = pytest.mark.parametrize("kernel", KERNELS_IF_FULL)
ENDS = [5, 5, 70]
BLOCKS = {
    "blocks": ((1, 32), (32, 32)),
    "lines": ((1, None), (None, 1)),
    "whole": [(None,) * 2] * 2,
}


def uneven(x, block):
    """Quantised, with scales so far apart that taking a neighbour's shows."""
    scaled = quantise(x, block)
    return Scaled(scaled.values, scaled.scale * torch.empty_like(scaled.scale).uniform_(0.25, 2))


def plain(x):
    return x.dequantise() if isinstance(x, Scaled) else x


def scaled_operands(form, which="ab", blocks="blocks", dtype=torch.bfloat16):
    a, b, offs = operands(form, 80, 80, 80, ENDS, dtype=dtype)
    a = uneven(a, BLOCKS[blocks][0]) if "a" in which else a
    return a, uneven(b, BLOCKS[blocks][1]) if "b" in which else b, offs


def test_each_count_of_scales_belongs_to_the_one_block_that_gives_it():
    for size, count in itertools.product(range(70), repeat=2):
        fitting = [1 << power for power in range(8) if -(-size // (1 << power)) == count]
        assert block_along(size, count) == (WHOLE if count == 1 else min(fitting, default=None))


@pytest.mark.parametrize("block", [(1, 128), (32, 32), (128, 1), (1, 200), (None, None)], ids=str)
def test_quantise_scales_each_block_by_its_own_largest(block):
    x = randn(2, 70, 200) * 1000 ** randn(2, 70, 1)
    scaled = quantise(x, block)
    height, width = (asked or 200 for asked in block)
    assert scaled.scale.shape == (2, -(-70 // height), -(-200 // width))
    for group, i, j in itertools.product(*(range(0, n, 3) for n in scaled.scale.shape)):
        place = group, slice(i * height, (i + 1) * height), slice(j * width, (j + 1) * width)
        part, scale = x[place].float(), scaled.scale[group, i, j]
        torch.testing.assert_close(scale, part.abs().max() / 448, rtol=1e-6, atol=0)
        assert torch.equal(scaled.values[place].float(), (part / scale).to(E4M3).float())
        assert torch.equal(scaled.dequantise()[place], scaled.values[place].float() * scale)


def test_zeros_stay_zero_and_what_is_not_finite_stays_so():
    x = torch.tensor([0, 1e-25, 3e38, torch.inf, torch.nan], device=DEVICE)[:, None].repeat(1, 8)
    back = quantise(x).dequantise()
    torch.testing.assert_close(back[:3], x[:3], rtol=1e-6, atol=0)
    assert back[3:].isnan().all()
    assert quantise(x[:0]).dequantise().shape == (0, 8)


def test_a_transposed_tensor_stays_transposed():
    w = randn(3, 64, 96)
    turned, straight = quantise(w.mT, (32, 1)), quantise(w, (1, 32))
    assert turned.values.stride() == w.mT.stride()
    assert torch.equal(turned.dequantise(), straight.dequantise().mT)
    assert torch.equal(straight.mT.dequantise(), turned.dequantise())


def test_it_is_a_pytree_node_and_no_tuple():
    scaled = quantise(randn(4, 8))
    assert not isinstance(scaled, tuple)
    assert pytree.tree_map(lambda tensor: tensor.shape, scaled).scale == (4, 1)
    assert torch.equal(pytree.tree_map(torch.clone, scaled).dequantise(), scaled.dequantise())


@pytest.mark.parametrize(
    ("message", "spoil"),
    [
        (r"scale is \[2, 3, 2\], which fits no block", lambda v, s: (v, s.new_ones(2, 3, 2))),
        ("scale is .* fits no block", lambda v, s: (v, s[0])),
        ("scale is .* fits no block", lambda v, s: (v, s.repeat(2, 1, 1))),
        ("scale is .* fits no block", lambda v, s: (v[0, 0], s[0, 0])),
        ("scale is torch.bfloat16", lambda v, s: (v, s.bfloat16())),
        ("scale is on meta", lambda v, s: (v, s.to("meta"))),
        ("values is torch.bfloat16", lambda v, s: (v.bfloat16(), s)),
        ("values and scale are Tensor and float", lambda v, s: (v, 1.0)),
    ],
)
def test_a_scale_must_fit_its_values(message, spoil):
    good = quantise(randn(2, 256, 256), (128, 128))
    with pytest.raises(InputError, match=f"^{message}"):
        Scaled(*spoil(good.values, good.scale))


@pytest.mark.parametrize("block", [128, (128,), (1, 96), (0, 32), (1, -1), (1, 32.0)], ids=str)
def test_a_block_must_be_two_powers_of_two(block):
    with pytest.raises(InputError, match=r"^block "):
        quantise(randn(4, 256), block)


@FAMILIES
@pytest.mark.parametrize("blocks", BLOCKS)
@pytest.mark.parametrize("which", ["a", "b", "ab"])
@pytest.mark.parametrize("form", FORMS)
def test_the_product_is_that_of_the_dequantised_operands(form, which, blocks, kernel, poisoned):
    a, b, offs = scaled_operands(form, which, blocks, torch.float16)
    expected, bias = reference(plain(a), plain(b), offs), randn(80, dtype=torch.float16)
    out = multiply(a, b, offs, kernel=kernel)
    assert out.dtype == (torch.bfloat16 if which == "ab" else torch.float16)
    assert_near(live(out, form, 70), expected, 0.01)
    out = multiply(a, b, offs, lambda acc: F.relu(acc + bias), kernel)
    assert_near(live(out, form, 70), F.relu(expected + bias[: expected.shape[-1]]), 0.01)


@pytest.mark.parametrize("block", [(1, 32), (4, 32), (None, None)], ids=str)
def test_leading_axes_fold_and_broadcast(block):
    a, w = uneven(randn(2, 3, 6, 64), block), uneven(randn(2, 48, 64), (32, 32))
    one, first = Scaled(w.values[0], w.scale[0]), Scaled(a.values[:, 0], a.scale[:, 0])
    shared = Scaled(w.values, w.scale[:1].to(E8M0))
    matrix = Scaled(a.values[0, 0], a.scale[0, 0])
    for left, right in ((a, one), (plain(a), one), (first, one), (matrix, w), (first, shared)):
        for function in (None, torch.abs) * 4:
            expected = plain(left) @ plain(right).mT
            out = gemmtune.mm(left, right.mT, function)
            assert_near(out, function(expected) if function else expected)


@FAMILIES
@pytest.mark.parametrize("block", [(1, 32), (1, None), (None, None)], ids=str)
def test_the_site_is_the_same_at_every_row_count(block, kernel):
    w = uneven(randn(2, 48, 64), (32, 32)).mT

    def call():
        for rows in (1, 2, 3, 7, 8):  # a row has 2 scales
            a, offs = uneven(randn(rows, 64), block), offsets([rows // 2, rows])
            assert_near(multiply(a, w, offs, kernel=kernel), reference(plain(a), plain(w), offs))

    (site,) = sites_run(call)
    assert (site.a_scaling, site.b_scaling) == (Scaling(1, block[1] or WHOLE), Scaling(32, 32))


@FAMILIES
@pytest.mark.parametrize("block", [(1, 32), (None, None)], ids=str)
def test_a_weight_gradients_site_is_the_same_at_every_row_count(block, kernel):
    def call():
        for rows in (1, 7):
            a, b, offs = uneven(randn(rows, 64), block).mT, randn(rows, 48), offsets([0, rows])
            assert_near(multiply(a, b, offs, kernel=kernel), reference(plain(a), b, offs))

    (site,) = sites_run(call)
    assert site.a_scaling == Scaling(block[1] or WHOLE, 1)


def test_a_kernel_that_is_bound_to_a_scales_strides_notices_others():
    a, b = uneven(randn(8, 64), (1, 32)), uneven(randn(16, 64), (32, 32)).mT
    for scale in (a.scale, a.scale[:1], a.scale.mT.contiguous().mT):
        left = Scaled(a.values, scale)
        assert_near(gemmtune.mm(left, b, kernel="triton"), plain(left) @ plain(b))


def test_a_repeat_follows_the_rows_and_notices_other_scales():
    bias, w = randn(48), randn(48, 64)

    def call(a, b):
        out = gemmtune.mm(a, b, lambda acc: acc + bias)
        assert_near(out, plain(a).float() @ plain(b).float() + bias)

    b = uneven(w, (32, 32)).mT
    for _ in range(4):
        call(uneven(randn(7, 64), (1, 32)), b)
    assert not times_run(cached_trace, lambda: call(uneven(randn(8, 64), (1, 32)), b))
    a = uneven(randn(8, 64), (1, 32))
    for _ in range(4):
        call(Scaled(a.values, a.scale[:1]), b)
        call(Scaled(a.values, a.scale[::2]), b)
        call(Scaled(a.values, a.scale.mT.contiguous().mT), b)
        call(a, Scaled(b.values, b.scale[:, :1]))
        call(Scaled(a.values, torch._neg_view(a.scale)), b)
    with pytest.raises(UnsupportedError, match=r"^a is torch.float8_e4m3fn, with no scale"):
        call(a.values, b)
    a.scale = a.scale[:7]
    with pytest.raises(InputError, match=r"^a.scale is \[7, 2\], which fits no block"):
        gemmtune.mm(a, b, lambda acc: acc + bias)


@pytest.mark.parametrize("form", ["ragged_m", "ragged_n"])
def test_nan_scales_past_the_last_offset_reach_no_masked_sum(form):
    a, b, offs = scaled_operands(form, blocks="lines")
    axis, expected = int(form == "ragged_n"), reference(plain(a), plain(b), offs)
    (b.mT if axis else a).scale[70:] = torch.nan
    unused = (torch.arange(80, device=DEVICE) >= 70).view((-1,) if axis else (-1, 1))
    out = multiply(a, b, offs, lambda acc: acc.float().masked_fill(unused, 0).sum(axis))
    assert_near(out, expected.sum(axis))


@FAMILIES
@pytest.mark.parametrize("which", "ab")
@pytest.mark.parametrize("form", FORMS)
def test_gradients_reach_the_other_operand_and_captured_tensors(form, which, kernel):
    a, b, offs = scaled_operands(form, which)
    gain = randn(1, grad=True)
    leaves = (b if which == "a" else a).requires_grad_(), gain
    out = live(multiply(a, b, offs, lambda acc: F.silu(acc / 4) * gain, kernel), form, 70)
    expected, seed = F.silu(reference(plain(a), plain(b), offs) / 4) * gain, torch.rand_like(out)
    grads = torch.autograd.grad(out, leaves, seed), torch.autograd.grad(expected, leaves, seed)
    for got, wanted in zip(*grads, strict=True):
        assert_near(got, wanted)


def test_a_gradient_asked_of_a_quantised_operand_is_refused():
    x, w = randn(8, 64), randn(48, 64, grad=True)
    trained = quantise(w).mT
    with pytest.raises(InputError, match=r"^b is quantised and requires a gradient"):
        gemmtune.mm(x, trained)
    with pytest.raises(InputError, match=r"^b is quantised"):
        torch.ops.gemmtune.mm(x, trained.values, "", [], [], None, None, trained.scale)
    with torch.no_grad():
        assert_near(gemmtune.mm(x, trained), x.float() @ plain(trained))
    with forward_ad.dual_level():
        scale = forward_ad.make_dual(trained.scale.detach(), trained.scale.detach())
        with pytest.raises(NotImplementedError):
            gemmtune.mm(x, Scaled(trained.values, scale))


def test_explain_autocast_and_empty_operands():
    a, b, offs = scaled_operands("ragged_m", "b", dtype=torch.float32)
    assert gemmtune.explain(quantise(a), b, torch.relu, offs) == "fused"
    assert "cumsum" in gemmtune.explain(a, b, lambda acc: acc.cumsum(-1), offs)
    with torch.autocast(DEVICE, torch.float16):
        assert multiply(a, b, offs).dtype == torch.float16
    assert multiply(quantise(a[:0]), b, offs * 0).shape == (0, 80)


@pytest.mark.parametrize("form", ["dense", "ragged_m"])
def test_disabled(form, monkeypatch):
    monkeypatch.setattr(ops, "DISABLED", True)
    monkeypatch.delattr(winners, "launch_for")
    a, b, offs = scaled_operands(form)
    assert_near(live(multiply(a, b, offs), form, 70), reference(plain(a), plain(b), offs))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 700])
def test_checkpoint_sizes_with_the_default_kernel(rows):
    a, b = uneven(randn(rows, 1088), (1, 128)), uneven(randn(3, 576, 1088), (128, 128)).mT
    offs = offsets([rows // 3, rows // 3, rows])
    assert_near(multiply(a, b, offs), reference(plain(a), plain(b), offs), 0.01)
