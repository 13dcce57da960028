"""Scale bytes and quantised values, bit for bit: against torchao, and at the formats' edges."""

import math

import pytest
import torch
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize
from torchao.prototype.mx_formats.utils import to_blocked

import gemmtune
from gemmtune.core.errors import InputError
from gemmtune.kernels.epilogue.formats import unpacked_fp4
from support.epilogues import groups, nvfp4
from support.products import DEVICE

ELEMENTS = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2, "e2m1": torch.float4_e2m1fn_x2}
MODES = {"floor": ScaleCalculationMode.FLOOR, "up": ScaleCalculationMode.RCEIL}
WAYS = ["eager", "library", "triton"]


def computed(function, x, way):
    """`function` of exactly these fp32 values, inside an epilogue unless `way` is eager."""
    x = x.to(DEVICE)
    if way == "eager":
        return function(x)
    a = torch.zeros(x.shape[0], 16, dtype=torch.bfloat16, device=DEVICE)
    b = torch.zeros(x.shape[1], 16, dtype=torch.bfloat16, device=DEVICE).T
    return gemmtune.mm(a, b, lambda acc: function(x - acc), kernel=way)


def bytes_of(tensor):
    return tensor.view(torch.uint8).cpu()


def mx(element, rounding):
    def quantise(x):
        blocks = groups(x, 32)
        scale = gemmtune.mx_scale(blocks.abs().amax(-1), element, rounding=rounding)
        values = (blocks / scale.float()[..., None]).flatten(-2)
        if element == "e2m1":
            return gemmtune.pack_fp4(values), scale, gemmtune.to_blocked(scale)
        most = torch.finfo(ELEMENTS[element]).max
        return values.clamp(-most, most).to(ELEMENTS[element]), scale, gemmtune.to_blocked(scale)

    return quantise


def wide_ranging(low, high):
    """Blocks of very different sizes. Half are coarse, and so have many ties."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(130, 5, 32, generator=generator)
    x *= torch.randint(-12, 1, x.shape, generator=generator).exp2()
    x[::2] = (x[::2] * 64).round() / 64
    x[3] = 0
    return (x * torch.randint(low, high, (130, 5, 1), generator=generator).exp2()).flatten(1)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("rounding", MODES)
@pytest.mark.parametrize("element", ELEMENTS)
def test_mx_equals_torchao(element, rounding, way):
    x = wide_ranging(-90, 120)
    scale, values = to_mx(x, ELEMENTS[element], 32, MODES[rounding])
    got = computed(mx(element, rounding), x, way)
    for ours, theirs in zip(got, (values, scale, to_blocked(bytes_of(scale))), strict=True):
        assert torch.equal(bytes_of(ours), bytes_of(theirs))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("global_scale", [None, 0.0371])
def test_nvfp4_equals_torchao(global_scale, way):
    x = wide_ranging(-10, 12)
    held = None if global_scale is None else torch.tensor(global_scale)
    scale, values = nvfp4_quantize(x, per_tensor_scale=held)

    def quantise(x):
        if held is None:
            return nvfp4(x, global_scale=1.0)
        blocks = groups(x, 16)
        scale = gemmtune.nvfp4_scale(blocks.abs().amax(-1), global_scale=on_device)
        return gemmtune.pack_fp4((blocks * (inverse / scale.float())[..., None]).flatten(-2)), scale

    on_device, inverse = (None, None) if held is None else (held.to(DEVICE), (1 / held).to(DEVICE))
    for ours, theirs in zip(computed(quantise, x, way), (values, scale), strict=True):
        assert torch.equal(bytes_of(ours), bytes_of(theirs))


SCALE_BYTES = [  # amax, floor, up
    (500.0, 127, 128),
    (448.0, 127, 127),
    (448.00003, 127, 128),
    (448.00003 * 2.0**40, 167, 168),  # torchao's log2 rounds this one down
    (255.99998, 126, 127),
    (-256.0, 127, 127),
    (0.0, 0, 0),
    (1e-45, 0, 0),
    (2.0**-118, 1, 1),
    (3.4e38, 246, 247),
    (math.inf, 247, 254),
    (math.nan, 255, 255),
]


@pytest.mark.parametrize("way", WAYS)
def test_scale_bytes_at_the_edges(way):
    amax, floor, up = zip(*SCALE_BYTES, strict=True)

    def scales(x):
        return gemmtune.mx_scale(x), gemmtune.mx_scale(x, rounding="up")

    got = computed(scales, torch.tensor([amax]), way)
    assert [bytes_of(scale)[0].tolist() for scale in got] == [list(floor), list(up)]


@pytest.mark.parametrize("way", WAYS)
def test_max_power_and_nvfp4_scales_at_the_edges(way):
    def scales(x):
        return gemmtune.mx_scale(x, max_power=7), gemmtune.nvfp4_scale(x)

    mx_bytes, nv = computed(scales, torch.tensor([[500, 0, 1e-42, 6, math.inf, math.nan]]), way)
    assert bytes_of(mx_bytes)[0].tolist() == [128, 0, 0, 122, 248, 255]
    expected = torch.tensor([80, 2**-6, 2**-6, 1, 448, math.nan])
    torch.testing.assert_close(nv[0].float().cpu(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("way", WAYS)
def test_blocks_that_saturate_or_hold_tiny_or_special_values(way):
    x = torch.zeros(4, 32)
    x[:, :2] = torch.tensor([[500, -1], [2.0**-125, 2.0**-130], [math.inf, 1], [math.nan, 1]])
    values, scale, _ = computed(mx("e4m3", "floor"), x, way)
    assert bytes_of(scale).flatten().tolist() == [127, 0, 247, 255]
    expected = torch.tensor([[448, -1], [4, 0.125], [448, 0], [math.nan, math.nan]])
    got = values[:, :2].float().cpu()
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("way", WAYS)
def test_fp4_ties_go_to_even(way):
    given = [-0.625 * 2, 0.5 / 2, 0.75, 1.75, 2.5, 3.5, 5, 5.01, 0.26, 7, -math.inf, math.nan]
    packed = computed(gemmtune.pack_fp4, torch.tensor([given]), way)
    assert unpacked_fp4(packed)[0].tolist() == [-1, 0, 1, 2, 2, 4, 4, 6, 0.5, 6, -6, 6]


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_every_fp8_value_and_midpoint_rounds_as_in_torch(dtype):
    values = torch.arange(256).to(torch.uint8).view(dtype).float()
    values = values[values.isfinite()].sort().values
    middles = (values[1:] + values[:-1]) / 2
    x = torch.stack([values[1:], middles, middles * (1 + 2**-20), middles * (1 - 2**-20)])
    stored, again = computed(lambda x: (x.to(dtype), x.to(dtype).float() * 2), x, "triton")
    assert torch.equal(bytes_of(stored), bytes_of(x.to(dtype)))
    assert torch.equal(again.cpu(), x.to(dtype).float() * 2)


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda x: gemmtune.mx_scale(x, "int8"), "element"),
        (lambda x: gemmtune.mx_scale(x, rounding="nearest"), "rounding"),
        (lambda x: gemmtune.mx_scale(x, max_power=2.5), "max_power"),
        (lambda x: gemmtune.mx_scale(500.0), "amax is a float"),
        (lambda x: gemmtune.nvfp4_scale(x, global_scale=0.0), "positive"),
        (lambda x: gemmtune.pack_fp4(x), "even"),
        (lambda x: gemmtune.to_blocked(x), "matrix"),
        (lambda x: gemmtune.per_group(x, torch.tensor([1, 2]), x), "2 groups"),
    ],
)
def test_bad_arguments_are_named(call, named):
    with pytest.raises(InputError, match=named):
        call(torch.ones(3))
