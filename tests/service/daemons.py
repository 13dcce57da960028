"""`gemmtune serve` as a process on loopback, and what can be seen of it from outside."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import httpx


def until(condition, limit_s=240):
    deadline = time.monotonic() + limit_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting after {limit_s} s"
        time.sleep(0.05)
    return value


def _stat(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def parents():
    """The parent of every running process."""
    found = {}
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            state, parent = _stat(path.name)[:2]
            if state != "Z":
                found[int(path.name)] = int(parent)
    return found


def descendants(pid, known=None):
    known = known or parents()
    children = [child for child, parent in known.items() if parent == pid]
    return [found for child in children for found in (child, *descendants(child, known))]


class Daemon:
    """A running `gemmtune serve`. Its log is added to the file `log`, or goes to standard error."""

    def __init__(self, *flags, log=None):
        command = [sys.executable, "-P", "-m", "gemmtune", "serve", "--port", "0", "--json"]
        with log.open("a") if log else contextlib.nullcontext() as errors:
            self.process = subprocess.Popen(
                [*command, "--device", "cpu", *flags], stdout=subprocess.PIPE, stderr=errors
            )
        self.pid, self.http = self.process.pid, None

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()

    def listening(self):
        url = json.loads(self.process.stdout.readline())["url"]
        self.http = httpx.Client(base_url=url, timeout=240, trust_env=False)
        return self

    def get(self, path):
        return self.http.get(path).raise_for_status().json()

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()
        if self.http:
            self.http.close()

    def cpu_s(self):
        return time.clock_gettime(~self.pid << 3 | 2)  # as `clock_getcpuclockid` names it

    def memory_mib(self):
        return int(_stat(self.pid)[21]) * os.sysconf("SC_PAGE_SIZE") / 2**20
