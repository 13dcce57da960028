"""What runs untuned, once an operator has blocked candidates."""

import pytest

from gemmtune.core.errors import UnsupportedError
from gemmtune.core.problem import Site
from gemmtune.core.results import Candidate
from gemmtune.core.target import H100
from gemmtune.kernels.registry import all_kernels, default_candidate

GROUPED = Site("ragged_m", "bfloat16", None, 512, 1024, groups=8)
DENSE = Site("dense", "bfloat16", None, 512, 1024)
LIBRARY = Candidate("library.aten", {})


def candidates(site, *families):
    kernels = [k for k in all_kernels() if k.family in families and not k.declines(site, H100)]
    return frozenset(Candidate(k.name, config) for k in kernels for config in k.space(site, H100))


@pytest.mark.parametrize("rows", [8, 32768])
def test_a_blocked_default_gives_way_to_another_config(rows):
    excluded, space = frozenset(), candidates(GROUPED, "triton", "cute")
    for _ in range(3):
        default = default_candidate(GROUPED, rows, H100, excluded=excluded)
        assert default in space - excluded
        excluded |= {default}


def test_blocking_others_does_not_move_the_default():
    default = default_candidate(GROUPED, 64, H100)
    others = frozenset(c for c in candidates(GROUPED, "triton") if c.config["block_m"] > 64)
    assert default_candidate(GROUPED, 64, H100, excluded=others - {default}) == default


def test_the_next_family_runs_when_one_is_all_blocked():
    ours = candidates(GROUPED, "triton", "cute")
    assert default_candidate(GROUPED, 64, H100, excluded=ours) == LIBRARY
    assert default_candidate(DENSE, 64, H100, excluded=frozenset({LIBRARY})).family == "triton"


def test_the_last_config_runs_even_if_it_splits_k():
    triton = candidates(GROUPED, "triton")
    last = next(c for c in triton if c.config["split_k"] == 2)
    assert default_candidate(GROUPED, 64, H100, "triton", triton - {last}) == last


def test_it_is_an_error_if_nothing_is_left():
    with pytest.raises(UnsupportedError, match="all of its configs are blocked"):
        default_candidate(GROUPED, 64, H100, "triton", candidates(GROUPED, "triton"))
    with pytest.raises(UnsupportedError, match="all of its configs are blocked"):
        default_candidate(DENSE, 64, H100, None, candidates(DENSE, "triton", "cute", "library"))
