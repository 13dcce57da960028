"""The CuTe kernel's reads through the routing, in the layer's backward pass."""

import functools

import pytest
import torch

from gemmtune.workloads.experts import layer_sites
from gemmtune.workloads.inputs import make_operands
from gemmtune.workloads.models import Model
from support.kernels import (
    KERNELS,
    TORCH_DEVICE,
    covering,
    device,
    fault_of,
    load_of,
    site_of,
)
from support.scaled import packed_site, scaled_site

pytestmark = pytest.mark.skipif("cute.hopper" not in KERNELS, reason="needs the cute extra")

STEPS = "down dgrad", "down wgrad", "gate_up wgrad"


def gathering(site, **wanted):
    space = KERNELS["cute.hopper"].space(site, device())
    return [config for config in space if (wanted | {"gather": True}).items() <= config.items()]


def backward_site(step, **sizes):
    return layer_sites(Model("odd", top_k=3, **sizes), "bfloat16", backward=True)[step]


@pytest.mark.sampled(0, least=1)
@pytest.mark.parametrize("step", STEPS)
def test_both_blocks_of_a_cluster_list_their_tokens(step):
    site = backward_site(step, hidden=136, intermediate=72, experts=3)
    cluster = {"cluster_m" if site.routed == "a" else "cluster_n": 2}
    config = gathering(site, block_m=128, block_n=128, pingpong=True, dynamic=True, **cluster)[0]
    load = load_of(site, (17, 0, 530 if site.form == "ragged_k" else 40), tail=5)
    assert fault_of(KERNELS["cute.hopper"], site, config, load) is None


@pytest.mark.sampled(0, least=1)
@pytest.mark.parametrize("block_m", [128, 160, 192, 208])  # all but the last have six copying warps
def test_the_copying_warps_share_out_every_row_of_a_tile(block_m):
    site = site_of("ragged_m", n=64, k=72, groups=2, top_k=2)
    config = gathering(site, block_m=block_m, block_n=128, swap_ab=True, pingpong=True)[0]
    assert fault_of(KERNELS["cute.hopper"], site, config, load_of(site, (block_m, 34))) is None


@pytest.mark.parametrize("make_site", [site_of, scaled_site, functools.partial(packed_site, "k")])
def test_a_gathering_tile_has_whole_sixteens_of_rows(make_site):
    """The warps copy 16 rows or none, so any other height would have them write past the tile."""
    configs = gathering(make_site(form="ragged_m", n=512, k=512, top_k=2))
    assert {config["block_m"] % 16 for config in configs} == {0}


@pytest.mark.sampled(0, least=1)
@pytest.mark.parametrize("routed", ["a", "b"])
def test_nan_in_a_groups_last_token_reaches_no_other_groups_gradient(routed):
    site = site_of("ragged_k", "mn", m=64, n=64, groups=3, top_k=1, routed=routed)
    operands = make_operands(site, load_of(site, (5, 0, 9)), TORCH_DEVICE)
    tokens = operands.a.mT if routed == "a" else operands.b
    tokens[operands.routing.sources[4]] = torch.nan
    config = gathering(site, block_m=128, block_n=128, cluster_m=1, cluster_n=1)[0]
    (out,) = KERNELS["cute.hopper"].load(site, config, device())(operands, torch.empty_strided)
    assert out[0].isnan().all()
    assert not out[1].any()
    assert out[2].isfinite().all()


@pytest.mark.gpu
@pytest.mark.large
def test_tokens_that_lie_over_4_gib_apart():
    site = site_of("ragged_m", k=64, groups=2, top_k=2)
    load = load_of(site, (2, 2))
    operands = make_operands(site, load, TORCH_DEVICE)
    far = operands.a.new_empty_strided(operands.a.shape, ((1 << 31) + 64, 1)).copy_(operands.a)
    launch = KERNELS["cute.hopper"].load(site, gathering(site, block_m=16)[0], device())
    near_out, far_out = (
        launch(operands._replace(a=a), torch.empty_strided)[0] for a in (operands.a, far)
    )
    assert torch.equal(near_out, far_out)


@pytest.mark.gpu
@pytest.mark.parametrize("step", STEPS)
def test_many_tiles_a_block_give_the_same_bits_every_time(step):
    site = backward_site(step, hidden=1096, intermediate=776, experts=40)
    load = load_of(site, [(group * 173) % 911 * (group % 5 > 0) for group in range(40)])
    kernel, operands = KERNELS["cute.hopper"], make_operands(site, load, TORCH_DEVICE)
    for config in covering(gathering(site), most=6):
        assert fault_of(kernel, site, config, load, operands) is None, config
        launch = kernel.load(site, config, device())
        first, *others = (launch(operands, torch.empty_strided) for _ in range(6))
        assert all(all(map(torch.equal, first, other)) for other in others), config
