"""Whatever copies, stores or sizes a site keeps its scalings and its pair."""

import dataclasses
import json
import math

import pytest

from gemmtune.core.dtypes import E4M3, E8M0, FP4
from gemmtune.core.epilogue import WHOLE
from gemmtune.core.errors import InputError
from gemmtune.core.problem import Load, Problem, Site, least_bytes
from gemmtune.core.scaling import Scaling
from gemmtune.core.target import H100
from gemmtune.core.wire import Query, from_data, to_data
from gemmtune.daemon.cpu_problems import is_small, shrink
from gemmtune.kernels.cost_model import floor_us
from gemmtune.search.sampler.warm_start import distance
from gemmtune.workloads.loads import synthetic_task

BF16 = Site("ragged_m", "bfloat16", None, 4096, 7168, 8)
FP8 = dataclasses.replace(BF16, dtype=E4M3)
BLOCKS = dataclasses.replace(FP8, a_scaling=Scaling(1, 128), b_scaling=Scaling(128, 128, E8M0))
CHANNELS = dataclasses.replace(FP8, a_scaling=Scaling(1, WHOLE), b_scaling=Scaling(1, WHOLE))
WEIGHTS_ONLY = dataclasses.replace(BF16, b_scaling=Scaling(128, 128), b_pair="k")
MXFP4 = dataclasses.replace(BF16, b_scaling=Scaling(1, 32, E8M0, FP4))


def test_the_wire_keeps_scalings_and_pairs_apart():
    sites = [BF16, FP8, BLOCKS, CHANNELS, WEIGHTS_ONLY, MXFP4]
    texts = [json.dumps(to_data(Query(site, 1))) for site in sites]
    assert [from_data(Query, json.loads(text)).site for text in texts] == sites
    assert len({site.key for site in sites}) == len(sites)
    assert "scaling" not in texts[1]


def test_a_block_that_is_no_power_of_two_is_refused_by_name():
    with pytest.raises(InputError, match="b_scaling: a scale's block is 96"):
        from_data(Site, to_data(BLOCKS) | {"b_scaling": {"outer": 96, "depth": 128}})


@pytest.mark.parametrize("site", [BLOCKS, WEIGHTS_ONLY])
def test_shrinking_for_a_cpu_keeps_scalings_and_pairs(site):
    small = shrink(synthetic_task(site, 4096, "")).problem
    assert is_small(small)
    # One block now covers each axis but the rows, which the ops would take for the whole axis.
    whole = dataclasses.replace(
        site,
        a_scaling=site.a_scaling and dataclasses.replace(site.a_scaling, depth=WHOLE),
        b_scaling=dataclasses.replace(site.b_scaling, outer=WHOLE, depth=WHOLE),
    )
    assert dataclasses.replace(small.site, n=site.n, k=site.k, groups=site.groups) == whole


def test_shrinking_for_a_cpu_keeps_whole_blocks_of_mxfp4():
    small = shrink(synthetic_task(dataclasses.replace(MXFP4, n=5760, k=2080), 4096, "")).problem
    assert is_small(small)
    assert small.site.b_scaling == MXFP4.b_scaling


def test_the_floor_of_mxfp4_is_that_of_its_bytes_or_of_bfloat16s_arithmetic():
    few, many = Load(8, (1,) * 8), Load(32768, (4096,) * 8)
    assert floor_us(MXFP4, few, H100) == pytest.approx(floor_us(BF16, few, H100) * 17 / 64, rel=0.1)
    assert floor_us(MXFP4, many, H100) == floor_us(BF16, many, H100)


def test_the_least_bytes_count_the_scales_of_the_groups_in_use():
    load = Load(12, (7, 0, 3, 0, 0, 0, 0, 0))
    plain = least_bytes(FP8, load)
    assert least_bytes(BLOCKS, load) - plain == 10 * 56 * 4 + 2 * 32 * 56
    assert least_bytes(CHANNELS, load) - plain == (10 + 2 * 4096) * 4


def test_the_floor_has_fp8s_rate_only_if_both_operands_are_fp8():
    load = Load(32768, (4096,) * 8)
    slow = floor_us(BF16, load, H100)
    assert floor_us(BLOCKS, load, H100) == pytest.approx(slow / 2, rel=0.01)
    assert floor_us(WEIGHTS_ONLY, load, H100) == slow


def test_a_search_starts_from_problems_with_like_operands():
    def apart(ours, theirs):
        return distance(Problem(ours, 64), H100, Problem(theirs, 64), H100)

    assert apart(BLOCKS, BLOCKS) == 0 < apart(BLOCKS, CHANNELS) < apart(BLOCKS, BF16) == math.inf
    assert apart(MXFP4, WEIGHTS_ONLY) == apart(MXFP4, BF16) == math.inf
