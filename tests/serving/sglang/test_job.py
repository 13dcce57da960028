"""The plugin in processes of its own: under `gemmtune run` on two ranks, and switched off."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support import sglang_job
from support.checkpoints import EXPERTS, HIDDEN, OFFLINE, Checkpoint

ENTER = """
import sys
from importlib.metadata import entry_points

entry_points(group="sglang.srt.plugins")["gemmtune"].load()()
print(*{"torch", "sglang"} & sys.modules.keys(), end="")
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    environment = {n: v for n, v in os.environ.items() if not n.startswith("GEMMTUNE_")} | OFFLINE
    environment |= {
        "GEMMTUNE_CACHE": str(folder),
        "GEMMTUNE_KERNEL": "library",
        "GEMMTUNE_DB": f"sqlite:///{folder / 'gemmtune.db'}",
        "SGLANG_CACHE_DIR": str(folder),
    }
    run = [sys.executable, "-m", "gemmtune", "run", "--report", folder / "report.json", "--"]
    done = subprocess.run(
        [*run, sys.executable, "-m", sglang_job.__name__, folder],
        cwd=Path(sglang_job.__file__).parents[1],
        env=environment,
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stderr
    return folder


@pytest.mark.parametrize("name", sglang_job.OPTIONS)
@pytest.mark.parametrize("form", sglang_job.FORMS)
@pytest.mark.parametrize("split", sglang_job.EP_SIZES)
def test_two_ranks_add_up_to_the_whole_layer(job, split, form, name):
    ep_size = sglang_job.EP_SIZES[split]
    experts, inner = EXPERTS // ep_size, Checkpoint.inner * ep_size // 2
    for rank in range(2):
        error, shape = json.loads((job / f"{split}-{rank}.json").read_text())[f"{form}, {name}"]
        assert shape == [experts + (name == "shared"), HIDDEN, inner]
        assert error < 1


def test_the_report_has_every_call_of_both_ranks_as_ours(job):
    report = json.loads((job / "report.json").read_text())
    cases = len(sglang_job.EP_SIZES) * len(sglang_job.FORMS) * len(sglang_job.OPTIONS)
    assert report["ranks"] == 2
    assert sum(layer["calls"] for layer in report["layers"]) == 2 * cases
    assert {site["reason"] for site in report["sites"]} == {None}


@pytest.mark.parametrize("settings", [{}, {"GEMMTUNE_SERVING": "1", "GEMMTUNE_DISABLE": "1"}])
def test_the_entry_point_does_nothing_unless_it_is_switched_on(settings):
    environment = {n: v for n, v in os.environ.items() if not n.startswith("GEMMTUNE_")} | OFFLINE
    command = [sys.executable, "-c", ENTER]
    done = subprocess.run(command, env=environment | settings, capture_output=True, check=True)
    assert (done.stdout, done.stderr) == (b"", b"")
