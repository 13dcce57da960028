"""A real Prometheus, with the files in `dashboards`, scrapes a real `gemmtune serve`."""

import contextlib
import json
import math
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from importlib import resources
from pathlib import Path

import httpx
import pytest
import yaml

from gemmtune.cli.serve import DEFAULT_PORT
from gemmtune.core.wire import Observation, ObservationRequest, Sample, to_data
from gemmtune.db import validations
from gemmtune.db.store import Store
from gemmtune.validate.cp.checks import CpReport
from gemmtune.validate.moe.checks import MoeReport
from support.programs import program

FOLDER = Path(str(resources.files("gemmtune") / "dashboards"))
DASHBOARDS = [json.loads(path.read_text()) for path in FOLDER.glob("grafana/dashboards/*.json")]
VARIABLES = {"$instance": ".*", "$__rate_interval": "5m", "$__range": "6h"}
TOKEN = "t" * 16


def read(path):
    return yaml.safe_load((FOLDER / path).read_text())


def rules(path="prometheus/alerts.yml"):
    return [rule for group in read(path)["groups"] for rule in group["rules"]]


def promtool(*arguments, **options):
    command = [program("promtool"), *arguments]
    subprocess.run(command, check=True, timeout=240, cwd=FOLDER / "prometheus", **options)


@pytest.fixture
def prometheus(tmp_path):
    """Starts one on the shipped config, with the daemon's address and token and a faster pace."""
    command = [program("prometheus"), "--config.file=prometheus.yml", "--log.level=warn"]
    folder = shutil.copytree(FOLDER / "prometheus", tmp_path / "prometheus")
    with contextlib.ExitStack() as started:

        def start(daemon):
            config = read("prometheus/prometheus.yml")
            config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
            (job,) = config["scrape_configs"]
            job["static_configs"][0]["targets"] = [daemon.base_url.netloc.decode()]
            job["authorization"] = {"credentials": TOKEN}
            (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
            with socket.create_server(("127.0.0.1", 0)) as free:
                address = f"127.0.0.1:{free.getsockname()[1]}"
            flags = [f"--web.listen-address={address}", f"--storage.tsdb.path={folder}/data"]
            server = started.enter_context(subprocess.Popen([*command, *flags], cwd=folder))
            started.callback(server.kill)
            client = httpx.Client(base_url=f"http://{address}", timeout=60, trust_env=False)
            return started.enter_context(client)

        yield start


def values(prometheus, query):
    for name, value in VARIABLES.items():
        query = query.replace(name, value)
    with contextlib.suppress(httpx.ConnectError):
        response = prometheus.get("/api/v1/query", params={"query": query})
        if response.status_code != 503:
            assert response.status_code == 200, (query, response.text)
            found = (float(it["value"][1]) for it in response.json()["data"]["result"])
            return [value for value in found if math.isfinite(value)]
    return []  # it is starting


def without_data(prometheus, queries):
    """On a busy machine a scrape can time out, and every series is then stale until the next."""
    deadline = time.monotonic() + 30
    while (queries := [query for query in queries if not values(prometheus, query)]) and (
        time.monotonic() < deadline
    ):
        time.sleep(0.2)
    return queries


def store_a_validation(device):
    """The workloads need ranks, so this verdict is written rather than run."""
    assert "rows_per_rank" in MoeReport.__annotations__
    assert "work_per_rank" in CpReport.__annotations__
    moe = {"rows_per_rank": [[30, 10], [20, 20]], "step_us": {"stock": 6.0, "gemmtune": 4.0}}
    verdict = validations.Verdict("passed", reports=(moe, {"work_per_rank": [11, 9]}))
    with Store(os.environ["GEMMTUNE_DB"]) as store:
        number = validations.submit(store.database, device, "local", (), reserve_for="test")
        validations.claim(store.database, "test", device, number)
        validations.finish(store.database, number, "test", verdict)


def test_every_query_returns_data(prometheus, serve, script, until, monkeypatch):
    monkeypatch.setenv("GEMMTUNE_READ_TOKEN", TOKEN)
    monkeypatch.setenv("GEMMTUNE_WRITE_TOKEN", TOKEN.upper())
    request = script.request()
    store_a_validation(request.target.device)
    process, daemon = serve("--device", "cuda:0", "--python", script.python())
    daemon.headers["authorization"] = f"Bearer {TOKEN.upper()}"
    server = prometheus(daemon)
    until(lambda: values(server, "gemmtune_lookups_total"))

    until(lambda: daemon.post("/v1/lookup", json=to_data(request)).json()["answers"][0]["hit"])
    ran = Observation(request.queries[0].site, (Sample(64, calls=4_000_000),))
    body = to_data(ObservationRequest(request.target, (ran,)))
    daemon.post("/v1/observations", json=body).raise_for_status()
    until(lambda: values(server, "gemmtune_saved_seconds") == [2])  # 0.5 us a call

    panels = [panel for dashboard in DASHBOARDS for panel in dashboard["panels"]]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    assert len(queries) >= len(panels) > 30
    assert without_data(server, queries) == []
    # A rule that names a metric or a label wrongly would never fire.
    pattern = r"\b(?:gemmtune_\w+|up\b)(?:\{[^}]*\})?"
    selectors = [found for rule in rules() for found in re.findall(pattern, rule["expr"])]
    assert without_data(server, selectors) == []
    for query, expected in {
        'gemmtune_rank_imbalance_ratio{workload="moe"}': 1.25,
        'gemmtune_rank_imbalance_ratio{workload="cp"}': 1.1,
        'gemmtune_gpu_temperature_celsius{worker="cuda:0"}': 61,
        'gemmtune_speedup{stat="geomean"}': 1.5,
    }.items():
        assert until(lambda query=query: values(server, query)) == [pytest.approx(expected)], query

    exposition = daemon.get("/metrics").text
    promtool("check", "metrics", input=exposition.encode())
    manual = (Path(__file__).parents[3] / "docs" / "monitoring.md").read_text()
    names = re.findall(r"^# TYPE gemmtune_(\w+)(?<!_created) ", exposition, re.MULTILINE)
    assert [name for name in names if f"`{name}`" not in manual] == []

    # Whether lookups are slow depends on the machine.
    until(lambda: not values(server, 'ALERTS{alertname!="GemmtuneLookupsSlow"}'))
    process.kill()
    until(lambda: values(server, 'ALERTS{alertname="GemmtuneDown"}'))


def test_promtool_passes_the_config_and_every_alert_s_test():
    promtool("check", "config", "prometheus.yml")
    promtool("test", "rules", "alerts.test.yml")
    cases = [
        it for test in read("prometheus/alerts.test.yml")["tests"] for it in test["alert_rule_test"]
    ]
    fired = {case["alertname"] for case in cases if case.get("exp_alerts")}
    assert fired == {rule["alert"] for rule in rules()}
    (job,) = read("prometheus/prometheus.yml")["scrape_configs"]
    assert job["static_configs"] == [{"targets": [f"127.0.0.1:{DEFAULT_PORT}"]}]


@pytest.mark.parametrize("dashboard", DASHBOARDS, ids=lambda dashboard: dashboard["uid"])
def test_panels_tile_the_grid_and_use_declared_variables(dashboard):
    cells = [
        (x, y)
        for place in (panel["gridPos"] for panel in dashboard["panels"])
        for x in range(place["x"], place["x"] + place["w"])
        for y in range(place["y"], place["y"] + place["h"])
    ]
    assert sorted(cells) == [(x, y) for x in range(24) for y in range(len(cells) // 24)]
    used = set(re.findall(r"\$\{?([a-z]+)", json.dumps(dashboard["panels"])))
    assert used == {variable["name"] for variable in dashboard["templating"]["list"]}


def test_the_command_names_the_folder():
    command = [sys.executable, "-m", "gemmtune", "dashboards"]
    folder = Path(subprocess.check_output(command, text=True, timeout=120).strip())
    assert (folder / "prometheus" / "alerts.yml").is_file()
