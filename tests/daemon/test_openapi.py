"""Requests that schemathesis makes from the API's own description, valid and not."""

import json
import os
import random
import re
import subprocess
import sys

import pytest

from gemmtune.core.wire import LookupRequest, Query, Sample, Solved, to_data
from gemmtune.daemon.validation.launch import Launcher
from support.sampling import FULL
from support.stored import EVEN, GPU, SITE, report, task, winner

EXAMPLES = 200 if FULL else 8
CHECKS = "not_a_server_error,status_code_conformance,response_schema_conformance"


@pytest.mark.system
def test_schemathesis_finds_no_server_error(daemon, store, tmp_path, monkeypatch):
    monkeypatch.setattr(Launcher, "run", lambda *_: {"ok": True})
    store.promote(winner())
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{daemon.base_url}/openapi.json"]
    command += ["--checks", CHECKS, "--max-examples", str(EXAMPLES), "--seed", "0", "--no-color"]
    command += ["--phases", "examples,coverage,fuzzing" if FULL else "examples,fuzzing"]
    command += [
        "--suppress-health-check",
        "all",
        "--request-timeout",
        "120",
        "--max-redirects",
        "0",
    ]
    direct = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    ran = subprocess.run(command, cwd=tmp_path, env=direct, capture_output=True, text=True)
    print(ran.stdout, ran.stderr)
    assert ran.returncode == 0
    assert int(re.search(r"(\d+) generated", ran.stdout)[1]) > 10 * EXAMPLES


ODD = (
    None,
    True,
    -1,
    0,
    1.5,
    1 << 70,
    1e308,
    "",
    "\0",
    "\ud800",
    "u0 ** u0",
    "'; --",
    [],
    [[]],
    {},
)
PROBLEM = {"op": "grouped_mm", "groups": 4, "m": "u0", "n": 8, "k": 8, "dtype": "bfloat16"}
BODIES = {
    "/v1/jobs": [
        {"source": PROBLEM | {"hints": {"s0": 8}, "constraints": ["u0 == s0"]}, "name": "a"},
        {"source": "mixtral", "tokens": [1], "tp": 1, "ep": 1, "load": [1] * 8, "budget": 1},
        {"problems": [PROBLEM], "priority": 1},
    ],
    "/v1/validations": [
        {"workloads": [{"workload": "moe", "source": "mixtral", "world": 2, "timeout": 9}]},
        {"workloads": [{"workload": "cp", "docs": [4, 12], "balancer": "none", "backend": None}]},
    ],
    "/v1/explain": [{"tasks": [to_data(task())]}],
    "/v1/lookup": [to_data(LookupRequest(GPU, (Query(SITE, 8),)))],
    "/v1/observations": [to_data(report(Sample(64, EVEN), solved=Solved(64, "u0")))],
}


def variants(value):
    """The value with each of its parts in turn replaced by each odd one."""
    yield from ODD
    if isinstance(value, dict):
        yield from (value | {key: part} for key in value for part in variants(value[key]))
    elif isinstance(value, list) and value:
        yield from ([part, *value[1:]] for part in variants(value[0]))


@pytest.mark.parametrize("path", BODIES)
def test_no_nearly_right_body_is_a_server_error(daemon, path, monkeypatch):
    """Schemathesis seldom gets past the first check of these routes."""
    monkeypatch.setattr(Launcher, "run", lambda *_: {"ok": True})
    for body in BODIES[path]:
        assert (response := daemon.post(path, json=body)).is_success, response.text
    odd = [json.dumps(variant) for body in BODIES[path] for variant in variants(body)]
    chosen = odd if FULL else random.Random(0).sample(odd, 100)
    fresh = {"connection": "close"}  # a server error ends its connection
    codes = {body: daemon.post(path, content=body, headers=fresh).status_code for body in chosen}
    assert [body for body, code in codes.items() if code >= 500] == []
    assert daemon.get("/v1/status").is_success
    assert daemon.get("/metrics").is_success


@pytest.mark.parametrize("encoding", ["ascii", "utf-8", "utf-16"])
def test_a_lone_surrogate_becomes_a_question_mark(daemon, encoding):
    body = {"tasks": [to_data(task()) | {"label": "\udc80 \U0001f600"}]}
    content = json.dumps(body, ensure_ascii=encoding == "ascii").encode(encoding, "surrogatepass")
    assert daemon.post("/v1/explain", content=content).json()[0]["label"] == "? \U0001f600"
