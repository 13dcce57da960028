"""What every kernel must do: on the GPU, or else in Triton's interpreter.

Each check runs with outputs and workspaces full of NaN between guard bands, with NaN past the last
offset, and compares every live element with the fp32 reference.
"""

import pytest
import torch

from gemmtune.core.epilogue import POINTWISE
from gemmtune.core.problem import Load
from gemmtune.kernels.registry import default_candidate
from gemmtune.search.verify.guard_bands import GuardedAllocator
from gemmtune.workloads.inputs import make_operands
from support.contract import LOADS, MOST_CONFIGS, assert_repeatable, assert_right, configs_for
from support.epilogues import EPILOGUES, expert_bias, with_epilogue
from support.kernels import (
    BUSY_EPILOGUE,
    KERNELS,
    ON_GPU,
    TORCH_DEVICE,
    device,
    epilogue_of_ops,
    fault_of,
    load_of,
    site_of,
)

pytestmark = pytest.mark.sampled(0.15)

FORWARD, DGRAD, WGRAD = ("ragged_m", "kk"), ("ragged_m", "kn"), ("ragged_k", "mn")
TRAINING = [FORWARD, DGRAD, WGRAD]
LAYOUTS = [
    (form, a + b)
    for form in ("dense", "batched", "ragged_m", "ragged_n", "ragged_k")
    for a in "km"
    for b in "kn"
]


def named(value):
    return "-".join(value) if isinstance(value, tuple) else None


@pytest.fixture(params=KERNELS)
def kernel(request):
    return KERNELS[request.param]


@pytest.mark.parametrize("layout", LAYOUTS, ids=named)
def test_every_form_and_layout_at_sizes_that_fit_no_tile(kernel, layout):
    site = site_of(*layout, groups=3)
    assert_right(kernel, site, load_of(site, [70, 0, 61], 5), seed=LAYOUTS.index(layout))


@pytest.mark.parametrize("layout", TRAINING, ids=named)
def test_every_value_of_every_setting(kernel, layout):
    site = site_of(*layout, k=520, groups=2)
    assert_right(kernel, site, load_of(site, [3, 270], 2), MOST_CONFIGS)


@pytest.mark.sampled(0.3)
@pytest.mark.parametrize("layout", [*TRAINING, ("ragged_n", "kk")], ids=named)
@pytest.mark.parametrize("load", LOADS)
def test_awkward_loads(kernel, layout, load):
    site = site_of(*layout)
    assert_right(kernel, site, load_of(site, *LOADS[load]))


@pytest.mark.sampled(0.05)
@pytest.mark.parametrize("routed", ["a", "b"])
@pytest.mark.parametrize("load", LOADS)
def test_a_weight_gradient_of_tokens_on_awkward_loads(kernel, routed, load):
    site = site_of(*WGRAD, top_k=3, routed=routed)
    assert_right(kernel, site, load_of(site, *LOADS[load]))


@pytest.mark.parametrize("layout", TRAINING, ids=named)
def test_the_default_at_any_row_count(kernel, layout):
    site = site_of(*layout, m=64, n=64, k=64, groups=2)
    configs_for(kernel, site, most=1)
    for rows in (1, 40, 700):
        config = kernel.default(site, rows, device())
        assert kernel.accepts(site, config, device())
        assert fault_of(kernel, site, config, load_of(site, [rows // 3, rows - rows // 3])) is None


@pytest.mark.parametrize("sizes", [[70, 0, 3], [0, 0, 0]], ids=str)
def test_a_kernel_that_may_start_on_the_weights_early(kernel, sizes):
    site = site_of(*FORWARD, k=840, groups=3)
    load = load_of(site, sizes, 2)
    operands = make_operands(site, load, TORCH_DEVICE)._replace(settled=True)
    for config in configs_for(kernel, site):
        assert fault_of(kernel, site, config, load, operands) is None, config


def test_an_empty_groups_weight_gradient_is_exactly_zero_on_dirty_memory(kernel):
    site = site_of(*WGRAD, m=64, n=64, groups=3)
    load = load_of(site, [8, 0, 8], 4)
    operands = make_operands(site, load, TORCH_DEVICE)
    for config in configs_for(kernel, site):
        torch.full((3, 64, 64), torch.nan, dtype=torch.bfloat16, device=TORCH_DEVICE)
        (gradient,) = kernel.load(site, config, device())(operands, GuardedAllocator())
        assert gradient[1].count_nonzero() == 0
        assert gradient[0].count_nonzero() > 0


@pytest.mark.parametrize("layout", [("dense", "kk"), FORWARD, WGRAD], ids=named)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_other_dtypes(kernel, layout, dtype):
    site = site_of(*layout, dtype=dtype, groups=2)
    assert_right(kernel, site, load_of(site, [37, 50], 1), most=1)


@pytest.mark.parametrize("layout", [("dense", "kn"), FORWARD, WGRAD], ids=named)
@pytest.mark.parametrize("aligned", [True, False])
def test_sizes_that_are_odd(kernel, layout, aligned):
    site = site_of(*layout, m=13, n=67, k=75, groups=2, aligned=aligned)
    assert_right(kernel, site, load_of(site, [19, 2], 1))


@pytest.mark.parametrize("groups", [1, 32, 33, 1023, 1024])
@pytest.mark.parametrize("layout", [FORWARD, WGRAD], ids=named)
def test_group_counts(kernel, layout, groups):
    if layout == WGRAD and groups > 33 and kernel.family != "library" and not ON_GPU:
        pytest.skip("a thousand tiles take minutes with no GPU")
    site = site_of(*layout, m=8, n=8, k=8, groups=groups)
    sizes = [3 * (group % 400 == 0 or group >= groups - 2) for group in range(groups)]
    assert_right(kernel, site, load_of(site, sizes), most=1)


def test_some_kernel_takes_more_groups_than_aten_does():
    site = site_of(*FORWARD, groups=1024)
    assert default_candidate(site, 100, device())


@pytest.mark.parametrize(
    "layout", [("dense", "kk"), ("batched", "kn"), FORWARD, ("ragged_n", "kk"), WGRAD], ids=named
)
def test_an_epilogue_with_every_kind_of_captured_tensor(kernel, layout):
    site = site_of(*layout, groups=2, epilogue=BUSY_EPILOGUE)
    assert_right(kernel, site, load_of(site, [67, 20], 9))


OPS = sorted(POINTWISE.keys() - {"sin", "cos"})


@pytest.mark.parametrize("ops", [*(tuple(OPS[i::4]) for i in range(4)), ("sin", "cos")], ids=named)
def test_every_pointwise_op(kernel, ops):
    site = site_of("dense", n=64, k=64, epilogue=epilogue_of_ops(ops))
    assert_right(kernel, site, Load(40), most=1)


@pytest.mark.parametrize("layout", [FORWARD, WGRAD], ids=named)
@pytest.mark.parametrize("offsets", [[40, 10, 50, 20], [-5, 2**31 - 1, 7, 900]], ids=str)
def test_bad_offsets_stay_in_bounds_and_finish(kernel, layout, offsets):
    if kernel.family == "library" and ON_GPU:
        pytest.skip("ATen does not check its offsets")
    site = site_of(*layout)
    operands = make_operands(site, load_of(site, [20, 20, 10, 10]), TORCH_DEVICE)
    operands = operands._replace(offs=torch.tensor(offsets, dtype=torch.int32, device=TORCH_DEVICE))
    for config in configs_for(kernel, site):
        allocator = GuardedAllocator()
        kernel.load(site, config, device())(operands, allocator)
        assert not any(allocator.breaches())


@pytest.mark.gpu
@pytest.mark.parametrize("layout", TRAINING, ids=named)
def test_many_tiles_a_block_give_the_same_bits_every_time(kernel, layout):
    site = site_of(*layout, m=1096, n=1544, k=328, groups=40)
    assert_repeatable(kernel, site, configs_for(kernel, site, most=100))


HUGE = {
    "weights": (FORWARD, {"n": 14336, "k": 4096, "groups": 40}, [3] * 40),
    "rows": (FORWARD, {"n": 64, "k": 7168, "groups": 2}, [300_000, 1000]),
    "output": (FORWARD, {"n": 7168, "k": 64, "groups": 2}, [300_000, 1000]),
    "gradient": (WGRAD, {"m": 14336, "n": 4096, "groups": 40}, [3] * 40),
    "summed rows": (WGRAD, {"m": 7168, "n": 64, "groups": 32}, [9400] * 32),
}


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("what", HUGE)
def test_a_tensor_past_two_to_the_31_elements(kernel, what):
    layout, sizes, rows = HUGE[what]
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 45 << 30:
        pytest.skip("needs 45 GiB of free GPU memory")
    site = site_of(*layout, **sizes)
    assert_right(kernel, site, load_of(site, rows), most=2)


def test_no_config_asks_for_a_workspace_as_large_as_the_card(kernel):
    site = site_of(*WGRAD, **HUGE["gradient"][1])
    assert {config.get("split_k", 1) for config in kernel.space(site, device())} == {1}


def test_a_config_from_outside_the_space_is_not_accepted(kernel):
    site = site_of(*FORWARD)
    (config,) = configs_for(kernel, site, most=1)
    assert kernel.accepts(site, config, device())
    assert not kernel.accepts(site, config | {"block_m": 48}, device())


SHAPED_LAYOUTS = [FORWARD, ("dense", "kk"), DGRAD, ("batched", "kn"), WGRAD]


@pytest.mark.parametrize("name", EPILOGUES)
def test_gates_reductions_and_quantisation_at_sizes_that_fit_no_tile(kernel, name):
    number = list(EPILOGUES).index(name) + len(kernel.name)
    layout = SHAPED_LAYOUTS[number % len(SHAPED_LAYOUTS)]
    site = with_epilogue(site_of(*layout, m=192, n=320, k=72, groups=2), EPILOGUES[name])
    assert_right(kernel, site, load_of(site, [67, 70], 9), seed=number)


def test_a_tensor_captured_for_each_group(kernel):
    site = with_epilogue(site_of(*FORWARD, n=96, k=520, groups=5), expert_bias)
    assert_right(kernel, site, load_of(site, [0, 67, 3, 0, 20], 9), most=min(MOST_CONFIGS, 3))


@pytest.mark.parametrize("layout", [FORWARD, DGRAD], ids=named)
def test_concatenated_halves_with_every_value_of_every_setting(kernel, layout):
    site = site_of(*layout, n=2 * 136, k=520, groups=2)
    site = with_epilogue(site, EPILOGUES["swiglu with its input"])
    assert_right(kernel, site, load_of(site, [3, 140], 2), MOST_CONFIGS)


@pytest.mark.parametrize("name", ["row groups", "row statistics", "column statistics", "mxfp8"])
def test_reductions_where_the_offsets_split_n(kernel, name):
    site = with_epilogue(site_of("ragged_n", "kk", groups=2), EPILOGUES[name])
    assert_right(kernel, site, load_of(site, [67, 20], 9))


def test_no_tile_is_smaller_than_a_group(kernel):
    site = with_epilogue(site_of("dense", n=256, k=64), EPILOGUES["blockwise fp8"])
    configs_for(kernel, site, most=1)
    for config in kernel.space(site, device()):
        assert config.get("block_m", 64) >= 64, config
        assert config.get("block_n", 64) // config.get("store_parts", 1) >= 64, config


@pytest.mark.parametrize("layout", [("dense", "kk"), FORWARD, DGRAD], ids=named)
@pytest.mark.parametrize("name", [None, "gated mxfp8"])
def test_fp8_inputs(kernel, layout, name):
    site = site_of(*layout, n=192, k=272, dtype="float8_e4m3fn", groups=2)
    site = with_epilogue(site, EPILOGUES[name]) if name else site
    assert_right(kernel, site, load_of(site, [37, 50], 1))
