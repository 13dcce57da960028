"""`ep_size`, which has kernels chosen and tuned for the rows that a rank really has."""

import dataclasses

import pytest
import torch

import gemmtune
from gemmtune.cli.plan import problem_entry
from gemmtune.core.target import H100
from gemmtune.kernels.registry import default_candidate
from gemmtune.runtime import winners
from gemmtune.runtime.launch import SiteFacts, run
from gemmtune.workloads.loads import synthetic_task
from gemmtune.workloads.sites import contiguous_site
from gemmtune.workloads.sources import plan
from support.experts import arguments, ours, results
from support.products import offsets, randn

WHOLE = contiguous_site("ragged_m", "bfloat16", 1, 4096, 1536, 16)
SHARD = dataclasses.replace(WHOLE, ep_size=8)


@pytest.mark.parametrize("traced", [False, True])
def test_it_reaches_every_site_and_changes_no_result(traced):
    call = arguments("padded")
    expected = results(ours, call)
    winners.clear()
    layer = torch.compile(ours, fullgraph=True, backend="aot_eager") if traced else ours
    torch.testing.assert_close(results(layer, call | {"ep_size": 8}), expected)
    assert {state.site.ep_size for state in winners.site_states()} == {8}


@pytest.mark.parametrize("ep_size", [0, -1, 2.0, None, True, 1 << 20])
def test_it_must_count_ranks(ep_size):
    with pytest.raises(gemmtune.InputError, match="ep_size is"):
        ours(**arguments("padded"), ep_size=ep_size)


def test_calls_that_differ_only_in_what_is_said_of_their_site_share_no_plan():
    a, b, offs = *(randn(16, 32, dtype=torch.float8_e4m3fn) for _ in "ab"), offsets([16, 32])
    said = [SiteFacts(), SiteFacts(4), SiteFacts(padded=True), SiteFacts(1, True, True)]
    for facts in (None, *said):
        run(a, b.mT, offs, facts=facts)
    sites = [state.site for state in winners.site_states()]
    assert [(site.ep_size, site.padded, site.fast_accum) for site in sites] == said


def test_the_default_is_that_of_the_live_rows():
    default = default_candidate(SHARD, 32, H100)
    assert default == default_candidate(WHOLE, 4, H100) != default_candidate(WHOLE, 32, H100)


@pytest.mark.parametrize(("rows", "live"), [(1, 1), (8, 1), (4096, 512)])
def test_a_made_up_load_is_mostly_padding_and_survives_a_problem_file(rows, live):
    task = synthetic_task(SHARD, rows)
    assert (task.loads[0].rows, task.loads[0].live_rows) == (rows, live)
    assert plan([problem_entry(task)]) == [task]
