"""Any thread may call any op, in any context. `support/threads.py` has the scenarios."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from gemmtune.kernels.versions import why_no_cute

pytestmark = [pytest.mark.gpu, pytest.mark.hopper, pytest.mark.xdist_group("threads")]

GEMMS = ["triton", "library", *([] if why_no_cute() else ["cute"])]
FAMILIES = [*GEMMS, "moe", "user", *([] if why_no_cute() else ["cute dynamic"])]
THREADS = [
    *[(scenario, family) for scenario in ("new_thread", "autograd_thread") for family in FAMILIES],
    *[("gradients", family) for family in GEMMS],
    *[("driver_error", family) for family in GEMMS if family != "library"],
]
GREEN = [("green_context", family) for family in FAMILIES]


def outcomes_of(cases):
    """By case. One that the process did not live to finish has its last words."""
    paths = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    command = [sys.executable, "-m", "support.threads", json.dumps(cases)]
    environment = os.environ | {"PYTHONPATH": paths}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=280)
    lines = [json.loads(s[8:]) for s in done.stdout.splitlines() if s.startswith("outcome ")]
    died = f"the process ended with {done.returncode}: {done.stderr[-3000:]}"
    return dict.fromkeys(cases, died) | {(s, family): outcome for s, family, outcome in lines}


@pytest.fixture(scope="module")
def outcomes():
    return outcomes_of(THREADS) | outcomes_of(GREEN)  # there, kernels load under the green context


@pytest.mark.parametrize(("scenario", "family"), THREADS + GREEN)
def test_the_same_bits_in_the_callers_context(outcomes, scenario, family):
    outcome = outcomes[scenario, family]
    assert outcome == "ok", outcome
