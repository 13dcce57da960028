import contextlib
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from gemmtune.core.target import Device, Target
from gemmtune.core.wire import LookupRequest, Query
from gemmtune.workloads.sites import contiguous_site


class Script:
    """Makes, steers and watches the workers of `scripted_worker.py`."""

    def __init__(self, folder):
        self.folder = folder
        (folder / "log").touch()

    def python(self, version="1"):
        """A stand-in for the interpreter of an environment with this version of Triton."""
        path = self.folder / f"python-{version}"
        words = ["env", f"SCRIPT={self.folder}", f"VERSION={version}", sys.executable]
        words.insert(1, f"PYTHONPATH={os.pathsep.join(sys.path)}")
        words += ["-P", str(Path(__file__).with_name("scripted_worker.py"))]
        path.write_text(f"#!/bin/sh\nexec {shlex.join(words)}\n")
        path.chmod(0o755)
        return str(path)

    def set(self, name):
        (self.folder / name).touch()

    def clear(self, name):
        (self.folder / name).unlink()

    def events(self, *kinds):
        lines = (self.folder / "log").read_text().split("\n")[:-1]
        return [facts for facts in map(json.loads, lines) if facts["event"] in kinds]

    @staticmethod
    def request(model="A", version="1", rows=64):
        """A lookup from a job on this GPU model."""
        target = Target(Device(model, 90), {"triton": {"triton": version}})
        return LookupRequest(
            target, (Query(contiguous_site("dense", "bfloat16", 8, 64, 64), rows),)
        )

    @staticmethod
    def running(pid):
        with contextlib.suppress(OSError):
            return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
        return False


@pytest.fixture
def script(tmp_path):
    return Script(tmp_path)


@pytest.fixture
def serve():
    """Starts `gemmtune serve`, and returns its process and a client."""
    with contextlib.ExitStack() as started:

        def start(*flags):
            command = [sys.executable, "-m", "gemmtune", "serve", "--port", "0", "--json", *flags]
            daemon = started.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            started.callback(daemon.kill)
            url = json.loads(daemon.stdout.readline())["url"]
            client = httpx.Client(base_url=url, timeout=240, trust_env=False)
            return daemon, started.enter_context(client)

        yield start
