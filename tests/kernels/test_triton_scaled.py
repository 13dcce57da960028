"""What only the Triton GEMM does with scales, and at few tokens."""

import dataclasses

import pytest
import torch

from gemmtune.core.epilogue import WHOLE
from gemmtune.core.scaling import Scaling
from gemmtune.core.target import H100
from gemmtune.kernels.moe.activations import named_activation
from gemmtune.kernels.moe.graphs import gradient_graph, up_graph
from gemmtune.kernels.registry import default_candidate
from gemmtune.kernels.tl import binary
from gemmtune.kernels.tl.epilogue_split import gemm_passes
from gemmtune.workloads.inputs import make_operands
from support.kernels import KERNELS, TORCH_DEVICE, device, fault_of, load_of
from support.scaled import SCALINGS, scaled_site

SWIGLU = named_activation("swiglu", False, "bfloat16")
QUANTISING = up_graph(SWIGLU, "bfloat16", biased=False, saving=False, block=128)


def config_with(kernel, site, **wanted):
    return next(c for c in kernel.space(site, device()) if wanted.items() <= c.items())


def test_the_layers_first_gemm_is_fused_and_splits_k_only_at_few_tokens():
    site = scaled_site(n=512, k=7168, groups=256, top_k=8, epilogue=QUANTISING)
    assert gemm_passes(site).single
    one, *more = (default_candidate(site, 8 * tokens, H100) for tokens in (1, 64, 1 << 20))
    assert one.config["split_k"] > 1
    assert [candidate.config.get("split_k", 1) for candidate in more] == [1, 1]


@pytest.mark.parametrize("scalings", SCALINGS)
def test_some_tile_holds_each_of_the_layers_epilogues(scalings):
    gradient = gradient_graph(named_activation("swiglu", False, "bfloat16", True), "bfloat16", True)
    dtype = "bfloat16" if None in SCALINGS[scalings] else "float8_e4m3fn"
    for graph in (QUANTISING, gradient):
        site = scaled_site(scalings, n=256, dtype=dtype, epilogue=graph)
        assert KERNELS["triton.pointer"].declines(site, H100) is None


@pytest.mark.sampled(0.4)
@pytest.mark.parametrize(("pair", "split_k"), [(None, 1), (None, 4), ("n", 2)])
def test_the_layers_first_gemm_at_one_token(pair, split_k):
    site = scaled_site(n=256, k=1024, top_k=2, epilogue=QUANTISING, b_pair=pair)
    kernel = KERNELS["triton.pointer"]
    config = config_with(kernel, site, block_m=16, split_k=split_k, gather=True)
    assert fault_of(kernel, site, config, load_of(site, [1, 0, 1])) is None


@pytest.mark.parametrize(("name", "flatten"), [("triton.pointer", False), ("triton.tma", True)])
@pytest.mark.parametrize("sizes", [[3, 0, 1], [0, 0, 0]])
def test_settled_weights_are_prefetched(name, flatten, sizes):
    kernel, site = KERNELS[name], scaled_site()
    config, load = config_with(kernel, site, block_m=16, flatten=flatten), load_of(site, sizes, 2)
    operands = make_operands(site, load, TORCH_DEVICE)._replace(settled=True)
    assert fault_of(kernel, site, config, load, operands) is None


@pytest.mark.parametrize(
    ("dtype", "pair"), [("bfloat16", None), ("bfloat16", "k"), ("float16", None)]
)
def test_the_gradient_through_per_channel_weights_has_a_scale_for_each_of_k(dtype, pair):
    site = scaled_site("only b", majors="kn", n=48, k=80, dtype=dtype, b_pair=pair)
    site = dataclasses.replace(site, b_scaling=Scaling(WHOLE, 1))
    kernel, load = KERNELS["triton.pointer"], load_of(site, [3, 0, 20], 2)
    operands = make_operands(site, load, TORCH_DEVICE)
    if dtype == "float16":  # the weights pass float16's range, and the product does not
        operands = operands._replace(a=operands.a * 2**-10, b_scale=operands.b_scale * 2**19)
    assert fault_of(kernel, site, kernel.default(site, 25, device()), load, operands) is None


@pytest.mark.parametrize(
    ("left", "pending", "races"),
    [
        ("tensor<64x16xbf16>", 3, True),
        ("tensor<64x16xbf16>", 0, False),
        ("!ttg.memdesc<>", 1, False),
    ],
)
def test_a_dot_from_registers_that_is_left_in_flight_is_found(left, pending, races):
    ir = (
        f"%d = ttng.warp_group_dot %a, %b, %c {{isAsync = true}} : {left} * !ttg.memdesc<>\n"
        f"%e = ttng.warp_group_dot_wait %d {{pendings = {pending} : i32}} : tensor<64x8xf32>"
    )
    assert binary._leaves_registers_in_flight(ir) == races


@pytest.mark.gpu
@pytest.mark.parametrize("split_k", [1, 4])
def test_chained_launches_see_what_the_previous_one_wrote(split_k):
    kernel = KERNELS["triton.pointer"]
    up = scaled_site(n=512, k=4096, groups=8, epilogue=QUANTISING)
    down = scaled_site(n=4096, k=256, groups=8)
    first, second = (
        kernel.load(site, config_with(kernel, site, block_m=16, split_k=split), device())
        for site, split in ((up, split_k), (down, 1))
    )
    load = load_of(up, [1] * 8)
    calls = [make_operands(up, load, TORCH_DEVICE, seed) for seed in range(20)]
    weights = make_operands(down, load, TORCH_DEVICE)._replace(settled=True)

    def layer(operands, between):
        values, scale = first(operands, torch.empty_strided)
        between()
        return second(weights._replace(a=values, a_scale=scale), torch.empty_strided)[0]

    expected = [layer(operands, torch.cuda.synchronize) for operands in calls]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # which leaves no gap between the kernels, and reuses memory
        found = [layer(operands, lambda: None) for operands in calls]
    graph.replay()
    assert all(map(torch.equal, found, expected))
