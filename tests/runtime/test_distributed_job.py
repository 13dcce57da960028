"""`refresh` and forks in a real process group. `test_agreement.py` has the faults, simulated."""

import json
import os
import subprocess
import sys

import pytest

import gemmtune
from gemmtune.core.errors import InputError
from gemmtune.core.problem import Site
from gemmtune.core.target import CPU
from gemmtune.kernels.tl.kernel import TritonKernel
from support import two_ranks

pytestmark = pytest.mark.xdist_group("two ranks")


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """What each rank saw, and all that they logged. A site runs config 0 or 1."""
    folder = tmp_path_factory.mktemp("job")
    configs = TritonKernel(tma=False).space(Site("dense", "bfloat16", None, 8, 32), CPU)[:2]
    environment = {name: value for name, value in os.environ.items() if "GEMMTUNE" not in name}
    environment |= {"GEMMTUNE_DB": f"sqlite:///{folder}/db", "GLOO_SOCKET_IFNAME": "lo"}
    ended = subprocess.run(
        [sys.executable, "-P", two_ranks.__file__, folder / "store", json.dumps(configs)],
        env=environment | {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert ended.returncode == 0, ended.stderr
    seen = dict(
        json.loads(line)
        for line in ended.stdout.splitlines()
        if line.startswith("[") and line[1].isdigit()
    )
    return {name: [seen[rank].get(name) for rank in (0, 1)] for name in seen[0]}, ended.stderr


def test_a_forked_worker_leaves_the_store_alone_whenever_it_imports_the_ops(job):
    assert job[0]["worker"] == [False, False]


def test_a_rank_runs_what_the_first_was_told(job):
    assert job[0]["first"] == [0, 0]


def test_a_site_met_before_the_group_is_agreed_on_in_deterministic_mode_too(job):
    assert job[0]["mended"] == [[1, False, 1, 0]] * 2


@pytest.mark.parametrize(
    ("group", "config"), [("mesh", 1), ("axis", 0), ("group", 1), ("world", 0)]
)
def test_refresh_takes_a_group_or_a_mesh_and_runs_no_collective(job, group, config):
    assert job[0][group] == [[True, 0, config]] * 2


def test_a_rank_outside_the_group_does_not_switch(job):
    assert job[0]["subgroup"] == [[False, 0], [True, 1]]


def test_a_skipped_refresh_warns_once_and_the_next_one_works(job):
    seen, logged = job
    assert (seen["skipped"], seen["after"]) == ([[False, 0], None], [[True, 1]] * 2)
    (warning,) = [line for line in logged.splitlines() if line.startswith("gemmtune:")]
    assert "rank 1 did not call it" in warning


@pytest.mark.parametrize("group", [True, "world", [0, 1]])
def test_anything_else_as_the_group_is_refused(group):
    with pytest.raises(InputError, match="a process group or a device mesh"):
        gemmtune.refresh(group)
