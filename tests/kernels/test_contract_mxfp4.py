"""The kernel contract for MXFP4 weights, against their dequantised fp32 product.

They are packed along K in a forward pass, and along N in a data gradient.
"""

import dataclasses

import pytest
import torch

from gemmtune.core.errors import InputError
from gemmtune.core.problem import Load, least_bytes
from gemmtune.core.scaling import Scaling
from gemmtune.core.target import H100
from gemmtune.kernels.contract import Operands
from gemmtune.kernels.moe.activations import named_activation
from gemmtune.kernels.moe.graphs import gradient_graph, up_graph
from gemmtune.kernels.registry import default_candidate
from gemmtune.search.verify.check import Expected
from gemmtune.workloads.inputs import make_operands
from support.contract import (
    LOADS,
    MOST_CONFIGS,
    assert_in_bounds,
    assert_repeatable,
    assert_right,
    configs_for,
)
from support.epilogues import EPILOGUES, swiglu, with_epilogue
from support.kernels import BUSY_EPILOGUE, KERNELS, TORCH_DEVICE, device, load_of
from support.mxfp4 import decoded, from_checkpoint
from support.scaled import packed_site, spread

# A CPU takes seconds for each case, so it runs the unmarked tests only under GEMMTUNE_TEST_FULL.
pytestmark = pytest.mark.sampled(0, least=0)

FIRST_GEMM = up_graph(named_activation("clamped_swiglu", True, "bfloat16"), "bfloat16", True, False)
GRADIENT = gradient_graph(
    named_activation("clamped_swiglu", True, "bfloat16", True), "bfloat16", True
)


@pytest.fixture(params=KERNELS)
def kernel(request):
    return KERNELS[request.param]


@pytest.fixture(params=["k", "n"])
def axis(request):
    return request.param


def check(kernel, site, change=lambda operands: None, **options):
    """Check the kernel on the usual load. `change` alters the operands, or returns others."""
    load = load_of(site, [37, 0, 30], 5)
    operands = make_operands(site, load, TORCH_DEVICE)
    assert_right(kernel, site, load, operands=change(operands) or operands, **options)


def assert_read_out(kernel, axis, blocks, scales, gain):
    """Multiply [L, 16] blocks by `gain` times the identity, which must give their exact values."""
    w = from_checkpoint(blocks[:, None].to(TORCH_DEVICE), scales[:, None].to(TORCH_DEVICE))
    b, exact = (w.mT, decoded(w).mT) if axis == "k" else (w, decoded(w))
    k, n = exact.shape
    site, a = packed_site(axis, "dense", n=n, k=k), gain * torch.eye(k, device=TORCH_DEVICE)
    # What overflows fp32 is infinite, and gives NaN wherever it meets a 0.
    expected = (a.double()[:, :, None] * exact.float().double()).sum(1).bfloat16()
    operands = Operands(a.bfloat16(), b.values, b_scale=b.scale)
    for config in configs_for(kernel, site):
        (found,) = kernel.load(site, config, device())(operands, torch.empty_strided)
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.sampled(0, least=4)
@pytest.mark.parametrize(("first", "gain"), [(0, 2.0**20), (125, 1.0)])  # so no sum is subnormal
def test_every_code_decodes_exactly_at_every_scale_that_holds_it(kernel, axis, first, gain):
    lines, places = torch.arange(128)[:, None], torch.arange(16)
    blocks = (places + lines // 16) % 16 + 16 * ((places + lines) % 16)  # every code in each half
    assert_read_out(kernel, axis, blocks.byte(), (first + lines[:, 0]).byte(), gain)


@pytest.mark.sampled(0, least=2)
@pytest.mark.parametrize("scale", [253, 254, 255])
def test_the_largest_scales_overflow_as_in_fp32_and_255_is_nan(kernel, axis, scale):
    blocks, codes = torch.zeros(32, 16, dtype=torch.uint8), torch.arange(16)
    blocks[codes, codes] = codes.byte()  # one to a row and to a column
    scales = torch.tensor([scale] * 16 + [127] * 16).byte()
    assert_read_out(kernel, axis, blocks, scales, 1.0)


@pytest.mark.parametrize("a_major", ["k", "m"])
@pytest.mark.parametrize("form", ["dense", "batched", "ragged_m"])
def test_every_form_and_layout(kernel, axis, form, a_major):
    check(kernel, packed_site(axis, form, a_major, m=40))


@pytest.mark.sampled(0, least=1)
@pytest.mark.parametrize("aligned", [True, False])
def test_an_odd_size_across_the_blocks(kernel, axis, aligned):
    check(kernel, packed_site(axis, aligned=aligned, **{"n" if axis == "k" else "k": 67}))


@pytest.mark.sampled(0, least=1)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_weights_that_float16_cannot_hold(kernel, axis, dtype):
    def scaled_up(operands):
        operands.a.mul_(2**-10)
        operands.b_scale.view(torch.uint8).add_(22)

    check(kernel, packed_site(axis, dtype=dtype), scaled_up)


@pytest.mark.parametrize("load", LOADS)
def test_awkward_loads(kernel, axis, load):
    site = packed_site(axis, groups=4)
    assert_right(kernel, site, load_of(site, *LOADS[load]))


def test_every_value_of_every_setting(kernel, axis):
    site = packed_site(axis, k=544, groups=2)
    assert_right(kernel, site, load_of(site, [3, 140], 2), MOST_CONFIGS)


@pytest.mark.parametrize("along", range(3))
def test_scales_a_millionfold_apart(kernel, axis, along):
    check(kernel, packed_site(axis), lambda operands: spread(operands.b_scale, along))


@pytest.mark.sampled(0, least=1)
@pytest.mark.parametrize("place", [(0, 0, 0), (2, -1, -1), (2, 4, 53)], ids=str)
def test_one_large_scale_among_small_ones(kernel, place):
    def change(operands):
        operands.b_scale.view(torch.uint8)[place] = 131

    check(kernel, packed_site("k", n=136, k=288), change)


STRIDES = {
    "by rows": lambda scale: scale.contiguous(),
    "by columns": lambda scale: scale.mT.contiguous().mT,
    "one for all groups": lambda scale: scale[:1],
    "with gaps": lambda scale: scale.repeat_interleave(3, 1)[:, 1::3],
}


@pytest.mark.parametrize("strides", STRIDES)
def test_scales_with_any_strides(kernel, axis, strides):
    def change(it):
        scale = STRIDES[strides](it.b_scale.view(torch.uint8))
        return it._replace(b_scale=scale.view(it.b_scale.dtype))

    check(kernel, packed_site(axis), change)


@pytest.mark.parametrize("half", [80, 96])  # the second half may start within a block
@pytest.mark.parametrize("gate", ["swiglu with its input", "clamped swiglu"])  # and interleaved
def test_gates(kernel, axis, gate, half):
    check(kernel, with_epilogue(packed_site(axis, n=2 * half), EPILOGUES[gate]))


@pytest.mark.parametrize("name", ["captures", "row norm", "rowwise fp8"])
def test_other_epilogues(kernel, axis, name):
    site = packed_site(axis, epilogue=BUSY_EPILOGUE)
    check(kernel, site if name == "captures" else with_epilogue(site, EPILOGUES[name]))


def test_gpt_osss_gemms_that_gather_with_every_value_of_every_setting(kernel, axis):
    site = packed_site(axis, top_k=2, epilogue=FIRST_GEMM if axis == "k" else GRADIENT)
    check(kernel, site, most=MOST_CONFIGS)


@pytest.mark.sampled(0, least=1)
@pytest.mark.parametrize("halved", ["n", "k"])
def test_b_as_a_pair_of_tensors(kernel, axis, halved):
    site = packed_site(axis, **{halved: 192})
    site = with_epilogue(site, swiglu) if halved == "n" else site
    check(kernel, dataclasses.replace(site, b_pair=halved))


def test_settled_weights(kernel):
    check(kernel, packed_site("k"), lambda operands: operands._replace(settled=True))


@pytest.mark.parametrize("offsets", [[40, 10, 50], [-5, 2**31 - 1, 900]], ids=str)
def test_bad_offsets_stay_in_bounds_and_finish(kernel, axis, offsets):
    assert_in_bounds(kernel, packed_site(axis), offsets)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("fault", ["nibbles", "scales"])
def test_verification_finds_swapped_values_and_a_neighbours_scale(axis, fault):
    site, library = packed_site(axis), KERNELS["library.aten"]
    load, launch = load_of(site, [9, 0, 4]), library.load(site, {}, device())
    operands = make_operands(site, load, TORCH_DEVICE)
    items, scales = operands.b.view(torch.uint8), operands.b_scale.view(torch.uint8)
    if fault == "nibbles":
        spoiled = operands._replace(b=(items << 4 | items >> 4).view(operands.b.dtype))
    else:
        spoiled = operands._replace(b_scale=scales.roll(1, 1).view(operands.b_scale.dtype))
    expected = Expected(site, operands, load)
    assert expected.check(launch) is None
    assert "outside" in expected.check(lambda _, allocate: launch(spoiled, allocate))


@pytest.mark.sampled(1)
def test_hoppers_default_decodes_in_the_gemm_and_reads_half_a_byte_a_weight(axis):
    site = packed_site(axis, n=2880, k=2880, groups=32)
    for each in (site, packed_site(axis, "dense")):
        assert default_candidate(each, 4096, H100).family != "library"
    one_row = Load(1, (1,) + (0,) * 31)
    assert least_bytes(site, one_row) == 2880 * (1440 + 90) + 2 * 2 * 2880


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("message", "change"),
    [
        ("k is 144, but MXFP4 needs a multiple of 32", {"k": 144}),
        ("b_major must be 'k'", {"b_major": "n"}),
        ("only b can be MXFP4", {"a_scaling": Scaling(1, 128), "dtype": "float8_e4m3fn"}),
        ("only b can be MXFP4", {"form": "ragged_n", "m": 8, "n": None}),
    ],
)
def test_sites_that_are_refused(message, change):
    with pytest.raises(InputError, match=message):
        dataclasses.replace(packed_site("k"), **change)


@pytest.mark.gpu
def test_many_tiles_a_block_give_the_same_bits_every_time(kernel, axis):
    site = packed_site(axis, n=1504, k=672, groups=40)
    assert_repeatable(kernel, site, configs_for(kernel, site, most=100))
