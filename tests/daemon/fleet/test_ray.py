"""`serve --ray` on a real cluster of several nodes, whose GPUs exist only in Ray's books."""

import importlib.util
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from gemmtune.core.errors import InputError
from gemmtune.core.wire import to_data
from gemmtune.daemon.fleet.ray_cluster import on_ray


@pytest.fixture
def cluster(monkeypatch):
    if importlib.util.find_spec("ray") is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs the ray extra")
    # A socket's path is too short for pytest's folders.
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder:
        monkeypatch.setenv("RAY_TMPDIR", folder)
        monkeypatch.setenv("RAY_AUTH_MODE", "disabled")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        command = [sys.executable, "-P", Path(__file__).with_name("ray_nodes.py")]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, text=True, **pipes) as nodes:

            def tell(*words):
                print(json.dumps(words), file=nodes.stdin, flush=True)
                assert nodes.stdout.readline() == "done\n"

            tell.address = nodes.stdout.readline().strip()
            assert tell.address.startswith("127.0.0.1:")
            yield tell


def until(condition):
    """Each step starts several of Ray's processes, which is slow on a busy machine."""
    deadline = time.monotonic() + 240
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.25)
    return value


@pytest.mark.system
def test_a_cluster_tunes_by_gpu_model_and_survives_a_lost_node(cluster, serve, script):
    def lookup(model, rows):
        body = to_data(script.request(model, rows=rows))
        return client.post("/v1/lookup", json=body).json()["answers"][0]

    # The daemon joins first: older Rays attach it to any node of its machine, and one will be lost.
    daemon, client = serve("--ray", cluster.address, "--python", script.python())
    cluster("add", "one", "A", 1)
    cluster("add", "two", "B", 2)
    until(lambda: len(script.events("open")) == 3)
    seats = sorted((event["node"], event["gpu"]) for event in script.events("open"))
    assert seats == [("one", "0"), ("two", "0"), ("two", "1")]

    until(lambda: lookup("B", 64)["hit"])
    until(lambda: lookup("A", 64)["hit"])
    assert [event["node"] for event in script.events("tune")] == ["two", "one"]

    script.set("hold")
    job = lookup("A", 512)["job"]
    lost = until(lambda: script.events("tune")[2:])[0]
    cluster("remove", "one")
    until(lambda: not script.running(lost["pid"]))
    script.clear("hold")
    until(lambda: lookup("B", 512)["hit"])
    until(lambda: client.get(f"/v1/jobs/{job}").json()["results"][0]["state"] == "queued")

    cluster("add", "three", "A", 1)
    until(lambda: lookup("A", 512)["hit"])
    assert script.events("tune")[-1]["node"] == "three"
    # The one trial from the lost node was kept, and stored once.
    assert lookup("A", 512)["winners"][-1]["candidate"]["config"] == {"n": 1}

    daemon.terminate()
    assert daemon.wait(120) == 0
    until(lambda: not any(script.running(event["pid"]) for event in script.events("open")))

    before = len(script.events("open"))
    daemon, client = serve("--ray", cluster.address, "--python", script.python())
    until(lambda: len(script.events("open")) > before)
    daemon.kill()
    until(lambda: not any(script.running(event["pid"]) for event in script.events("open")))


@pytest.mark.system
def test_a_daemon_that_loses_its_own_node_ends_and_loses_no_task(cluster, serve, script, capfd):
    daemon, client = serve("--ray", cluster.address, "--python", script.python())
    cluster("add", "one", "A", 1)
    script.set("hold")
    body = to_data(script.request("A"))
    job = until(lambda: client.post("/v1/lookup", json=body).json()["answers"][0]["job"])
    until(lambda: script.events("tune"))

    cluster("kill_raylet", "head")
    assert daemon.wait(120) == 2
    assert "Ray has lost the node that the daemon runs on" in capfd.readouterr().err
    until(lambda: not script.running(script.events("tune")[0]["pid"]))

    _, client = serve("--python", script.python("2"), "--device", "cuda:7")
    assert client.get(f"/v1/jobs/{job}").json()["results"][0]["state"] == "queued"


@pytest.mark.parametrize("address", ["", "local", "ray://127.0.0.1:1", "127.0.0.1:99999"])
def test_an_address_that_is_not_one_is_refused(address):
    with pytest.raises(InputError, match="give auto, or"), on_ray(address):
        pass


def test_a_dead_address_is_refused_at_once():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        with pytest.raises(InputError, match="no Ray cluster answers"), on_ray(address):
            pass
