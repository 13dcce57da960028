"""The kernel contract for scaled and paired operands, against their dequantised fp32 product.

Neighbouring blocks have different scales, and the scales past the last offset are NaN.
"""

import dataclasses

import pytest
import torch

from gemmtune.core.problem import Load
from gemmtune.core.target import H100
from gemmtune.kernels.library.fp8 import GROUP_SCALES
from gemmtune.kernels.registry import default_candidate
from gemmtune.workloads.inputs import make_operands
from support.contract import (
    LOADS,
    MOST_CONFIGS,
    assert_in_bounds,
    assert_repeatable,
    assert_right,
    configs_for,
)
from support.epilogues import (
    EPILOGUES,
    expert_bias,
    groups,
    swiglu,
    swiglu_and_halves,
    with_epilogue,
)
from support.kernels import BUSY_EPILOGUE, KERNELS, TORCH_DEVICE, device, fault_of, load_of, site_of
from support.scaled import SCALINGS, scaled_site, spread

# A CPU takes seconds for each case, so it runs the unmarked tests only under GEMMTUNE_TEST_FULL.
pytestmark = pytest.mark.sampled(0, least=0)

SIZES = [37, 0, 30]


@pytest.fixture(params=KERNELS)
def kernel(request):
    return KERNELS[request.param]


def check(kernel, site, change=lambda operands: None, **options):
    """Check the kernel on the usual load. `change` alters the operands, or returns others."""
    load = load_of(site, SIZES, 5)
    operands = make_operands(site, load, TORCH_DEVICE)
    assert_right(kernel, site, load, operands=change(operands) or operands, **options)


def quantised_swiglu(x, t):
    """The expert layer's first epilogue: SwiGLU, then FP8 with a scale for each 128 columns."""
    blocks = groups(swiglu(x.float(), t), 128)
    scale = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448
    return (blocks / scale).clamp(-448, 448).to(torch.float8_e4m3fn).flatten(-2), scale.squeeze(-1)


def first_gemm(**options):
    """The expert layer's first site on FP8 weights, which gathers its tokens and their scales."""
    return with_epilogue(scaled_site(**{"n": 512, "top_k": 2} | options), quantised_swiglu)


@pytest.mark.sampled(0, least=4)
@pytest.mark.parametrize("scalings", SCALINGS)
def test_every_kind_of_scale_with_short_last_blocks(kernel, scalings):
    check(kernel, scaled_site(scalings), seed=list(SCALINGS).index(scalings))


@pytest.mark.parametrize("scalings", ["blocks of 128", "per channel"])
@pytest.mark.parametrize("majors", ["kk", "kn", "mn"])
@pytest.mark.parametrize("form", ["dense", "batched", "ragged_m", "ragged_n", "ragged_k"])
def test_every_form_and_layout(kernel, form, majors, scalings):
    check(kernel, scaled_site(scalings, form, majors, m=40))


@pytest.mark.parametrize("scalings", ["blocks of 32", "per channel"])
def test_blocks_along_k_that_the_offsets_cut(kernel, scalings):
    site = scaled_site(scalings, "ragged_k", m=40, n=48)
    assert_right(kernel, site, load_of(site, [48, 0, 112], 80))


@pytest.mark.sampled(0, least=3)
@pytest.mark.parametrize("sizes", [[32, 0, 160, 16], [3, 7, 150, 21], [0, 16, 5, 11]], ids=str)
def test_fp8_trainings_weight_gradient_with_groups_that_start_anywhere(kernel, sizes):
    site = site_of("ragged_k", "kk", m=40, n=48, dtype="float8_e4m3fn")
    assert_right(kernel, site, load_of(site, sizes, 19), MOST_CONFIGS)


@pytest.mark.skipif("cute.hopper" not in KERNELS, reason="needs the cute extra")
def test_cute_takes_atens_weight_gradient_whose_sum_stays_in_the_tensor_cores():
    site = site_of("ragged_k", m=40, n=48, dtype="float8_e4m3fn", epilogue=GROUP_SCALES)
    site = dataclasses.replace(site, padded=True, fast_accum=True)
    assert default_candidate(site, 4096, H100).kernel == "cute.hopper"
    assert_right(KERNELS["cute.hopper"], site, load_of(site, [16, 0, 144, 45], 19))


@pytest.mark.parametrize("scalings", ["only a", "only b"])
@pytest.mark.parametrize(("dtype", "majors"), [("bfloat16", "kk"), ("float16", "kn")])
def test_one_operand_in_16_bits(kernel, scalings, dtype, majors):
    check(kernel, scaled_site(scalings, majors=majors, dtype=dtype))


@pytest.mark.parametrize("aligned", [True, False])
def test_sizes_that_are_odd(kernel, aligned):
    check(kernel, scaled_site("blocks of 32", n=67, k=75, aligned=aligned))


@pytest.mark.sampled(0, least=1)
@pytest.mark.parametrize("scalings", ["blocks of 128", "per channel"])
@pytest.mark.parametrize("load", LOADS)
def test_awkward_loads(kernel, scalings, load):
    site = scaled_site(scalings, groups=4, k=144)
    assert_right(kernel, site, load_of(site, *LOADS[load]))


@pytest.mark.parametrize("scalings", ["blocks of 128", "per channel"])
def test_every_value_of_every_setting(kernel, scalings):
    site = scaled_site(scalings, k=528, groups=2)
    assert_right(kernel, site, load_of(site, [3, 140], 2), MOST_CONFIGS)


@pytest.mark.sampled(0, least=2)
@pytest.mark.parametrize("what", ["values", "scales"])
def test_blocks_of_zeros_add_exactly_nothing(kernel, what):
    def zero(operands):
        if what == "scales":
            operands.a_scale[3] = operands.a_scale[:9, 1] = operands.b_scale[0, :, 1] = 0
        else:
            operands.a[3] = operands.a[:9, 128:256] = operands.b[0, :, 128:] = 0

    check(kernel, scaled_site(), zero)


@pytest.mark.sampled(0, least=1)
@pytest.mark.parametrize(
    ("scalings", "name", "axis"),
    [
        ("blocks of 128", "a_scale", 0),
        ("blocks of 128", "a_scale", 1),
        *(("blocks of 128", "b_scale", axis) for axis in range(3)),
        ("blocks of 32", "b_scale", 1),
        ("per channel", "b_scale", 2),
        ("e8m0", "a_scale", 1),
    ],
)
def test_scales_a_millionfold_apart(kernel, scalings, name, axis):
    check(kernel, scaled_site(scalings), lambda operands: spread(getattr(operands, name), axis))


def _transposed(operands):
    scales = {name: getattr(operands, name) for name in ("a_scale", "b_scale")}
    return operands._replace(**{name: t.mT.contiguous().mT for name, t in scales.items()})


STRIDES = {
    "a's by columns": _transposed,
    "b's by rows": lambda it: it._replace(b_scale=it.b_scale.contiguous()),
    "one for all groups": lambda it: it._replace(b_scale=it.b_scale[:1]),
    "expanded": lambda it: it._replace(a_scale=it.a_scale[:1].expand_as(it.a_scale)),
    "with gaps": lambda it: it._replace(a_scale=it.a_scale.repeat_interleave(3, 1)[:, 1::3]),
}


@pytest.mark.parametrize("strides", STRIDES)
def test_scales_with_any_strides(kernel, strides):
    check(kernel, scaled_site(), STRIDES[strides])


def test_one_launcher_follows_its_scales_from_call_to_call(kernel):
    site = scaled_site(k=144)
    (config,) = configs_for(kernel, site, most=1)
    launch = kernel.load(site, config, device())
    operands = make_operands(site, load_of(site, [9, 0, 4]), TORCH_DEVICE)
    (first,) = launch(operands, torch.empty_strided)
    doubled = _transposed(operands._replace(a_scale=2 * operands.a_scale))
    assert torch.equal(launch(doubled, torch.empty_strided)[0], 2 * first)


@pytest.mark.parametrize("scalings", ["blocks of 128", "blocks of 32", "per channel"])
@pytest.mark.parametrize("half", [128, 176])  # the second half may start within a block
@pytest.mark.parametrize("gate", ["swiglu with its input", "clamped swiglu"])  # and interleaved
def test_gates(kernel, gate, half, scalings):
    check(kernel, with_epilogue(scaled_site(scalings, n=2 * half, k=144), EPILOGUES[gate]))


@pytest.mark.parametrize("scalings", ["blocks of 128", "per channel"])
@pytest.mark.parametrize("name", ["captures", "expert bias", "row norm", "rowwise fp8"])
def test_other_epilogues(kernel, name, scalings):
    site = scaled_site(scalings, n=160, k=144, epilogue=BUSY_EPILOGUE)
    if name != "captures":
        site = with_epilogue(site, EPILOGUES.get(name, expert_bias))
    check(kernel, site)


@pytest.mark.parametrize("scalings", ["blocks of 128", "per channel", "e8m0"])
def test_gathered_tokens_bring_their_scales(kernel, scalings):
    check(kernel, scaled_site(scalings, top_k=3))


@pytest.mark.sampled(0, least=4)
@pytest.mark.parametrize("pair", [None, "n"])
def test_the_layers_first_gemm_with_every_value_of_every_setting(kernel, pair):
    check(kernel, dataclasses.replace(first_gemm(), b_pair=pair), most=MOST_CONFIGS)


def test_the_default_of_the_layers_first_gemm_at_any_row_count(kernel):
    site = first_gemm(n=256, k=128, groups=2)
    configs_for(kernel, site, most=1)
    for rows in (2, 300):
        config = kernel.default(site, rows, device())
        assert kernel.accepts(site, config, device())
        assert fault_of(kernel, site, config, load_of(site, [rows // 3, rows - rows // 3])) is None


def _paired(axis, scalings, majors, half):
    sizes = {"n": 96, "k": 144} | {axis: 2 * half}
    if scalings:
        site = scaled_site(scalings, majors=majors, **sizes)
    else:
        site = site_of("ragged_m", majors, groups=3, **sizes)
    return dataclasses.replace(with_epilogue(site, swiglu) if axis == "n" else site, b_pair=axis)


@pytest.mark.sampled(0, least=2)
@pytest.mark.parametrize("half", [128, 176])  # each half's blocks start afresh
@pytest.mark.parametrize("scalings", [None, "blocks of 128", "per channel"])
@pytest.mark.parametrize(("axis", "majors"), [("n", "kk"), ("n", "kn"), ("k", "kn"), ("k", "kk")])
def test_b_as_a_pair_of_tensors(kernel, axis, majors, scalings, half):
    check(kernel, _paired(axis, scalings, majors, half))


@pytest.mark.sampled(0, least=2)
@pytest.mark.parametrize("majors", ["kk", "kn"])
def test_a_dense_pair_that_also_stores_its_halves(kernel, majors):
    site = with_epilogue(site_of("dense", majors, n=352, k=144), swiglu_and_halves)
    check(kernel, dataclasses.replace(site, b_pair="n"))


@pytest.mark.parametrize(("axis", "majors"), [("n", "kk"), ("k", "kn")])
def test_a_pairs_halves_lie_in_either_order(kernel, axis, majors):
    def swapped(it):
        scales = {"b_scale": it.b_second_scale, "b_second_scale": it.b_scale}
        return it._replace(b=it.b_second, b_second=it.b, **scales)

    site = _paired(axis, "blocks of 128" if axis == "n" else None, majors, 128)
    load = load_of(site, [9, 0, 4])
    operands = make_operands(site, load, TORCH_DEVICE)
    for each in (operands, swapped(operands)):
        assert_right(kernel, site, load, most=1, operands=each)


@pytest.mark.parametrize("offsets", [[40, 10, 50], [-5, 2**31 - 1, 900]], ids=str)
def test_bad_offsets_stay_in_bounds_and_finish(kernel, offsets):
    assert_in_bounds(kernel, scaled_site(k=144), offsets)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("scalings", SCALINGS)
def test_some_kernel_takes_every_kind_of_scale(scalings):
    assert default_candidate(scaled_site(scalings), 100, device())


@pytest.mark.gpu
@pytest.mark.parametrize("scalings", ["blocks of 128", "per channel", "per tensor"])
def test_a_long_sum_of_like_terms_is_promoted_to_fp32(kernel, scalings):
    # Left in the tensor cores, the late terms would each be under 2^-13 of the sum, and be lost.
    site = scaled_site(scalings, k=1 << 14, groups=1)
    operands = make_operands(site, Load(64, (64,)), TORCH_DEVICE)
    for tensor in (operands.a, operands.b, operands.a_scale, operands.b_scale):
        tensor.fill_(1.125 if tensor.dtype == torch.float8_e4m3fn else 1)
    assert_right(kernel, site, Load(64, (64,)), operands=operands)


@pytest.mark.gpu
@pytest.mark.parametrize("gemm", ["first", "second"])
def test_many_tiles_a_block_give_the_same_bits_every_time(kernel, gemm):
    sizes = {"n": 1536, "k": 656, "groups": 40}
    site = first_gemm(**sizes) if gemm == "first" else scaled_site(**sizes)
    assert_repeatable(kernel, site, configs_for(kernel, site, most=100))
