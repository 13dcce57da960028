"""The real tuner under two versions of torch."""

import json
import os
import subprocess
import sys
import time

import pytest

from gemmtune.core.target import Target
from gemmtune.core.wire import from_data
from gemmtune.daemon.job_request import read_request
from gemmtune.db.store import Store

SECOND = os.environ.get("GEMMTUNE_TEST_PYTHON")
PROBLEM = {"op": "grouped_mm", "groups": 2, "m": 16, "n": 32, "k": 32, "budget": 0.2}
TARGET = """
import json
from gemmtune.core.target import CPU
from gemmtune.core.wire import to_data
from gemmtune.kernels.registry import target_for
print(json.dumps(to_data(target_for(CPU))))
"""


@pytest.mark.skipif(not SECOND, reason="set GEMMTUNE_TEST_PYTHON to a Python with another torch")
def test_one_daemon_tunes_for_two_versions_of_torch(serve):
    pythons = sys.executable, SECOND
    _, client = serve("--device", "cpu", *(f"--python={python}" for python in pythons))
    printed = [subprocess.check_output([python, "-c", TARGET], timeout=240) for python in pythons]
    targets = [from_data(Target, json.loads(text)) for text in printed]
    assert len({target.families["library"]["torch"] for target in targets}) == 2

    job = client.post("/v1/jobs", json=PROBLEM).json()
    while job["state"] in ("queued", "running"):
        time.sleep(0.2)
        job = client.get(f"/v1/jobs/{job['id']}").json()
    assert job["state"] == "done", job["results"][0]["error"]
    problem = read_request(PROBLEM).tasks[0].problem
    with Store(os.environ["GEMMTUNE_DB"]) as store:
        assert [store.winner(problem, target).target for target in targets] == targets
