"""Running one workload, in a process of its own, on exactly the winners given."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from gemmtune.core import snapshot
from gemmtune.core.errors import GemmtuneError
from gemmtune.core.process import same_imports
from gemmtune.core.results import Winner
from gemmtune.core.target import Target
from gemmtune.core.wire import from_data, to_data
from gemmtune.daemon.validation.workloads import spec_of
from gemmtune.validate.sites.findings import RUNS_A_WINNER, Finding, Subject

SLACK_S = 600.0  # beyond the ranks' own deadline: starting, and timing the steps
POLL_S = 0.1


class StoppedError(GemmtuneError):
    """The validation was interrupted."""


@dataclass(frozen=True)
class Launcher:
    """Runs workloads on `device`, in the interpreter `python` or else in this one.

    The workloads obey `blocks`, as a job would.
    """

    device: str
    python: str | None = None
    blocks: tuple[snapshot.Block, ...] = ()

    @classmethod
    def on(cls, device: str, target: Target, python: str | None = None) -> Self:
        """A launcher whose ranks all share one device, so that they take no GPU unasked."""
        named = device if ":" in device else "cuda:0"
        return cls(named if target.device.is_gpu else "cpu", python)

    def run(
        self,
        workload: dict[str, Any],
        winners: Sequence[Winner],
        timed: bool,
        stop: threading.Event,
    ) -> dict[str, Any]:
        """Run a workload on these winners, and return its report.

        Raises `GemmtuneError` if it could not run, which says nothing about the winners.
        """
        limit_s = spec_of(workload, self.device).timeout_s
        return dict(self._ask({"workload": workload, "timed": timed}, winners, limit_s, stop))

    def launch_each(
        self, subjects: Sequence[Subject], timeout_s: float, stop: threading.Event
    ) -> list[Finding]:
        """Launch each winner inside a compiled workload of its own site, and check it."""
        request = {"subjects": [to_data(subject) for subject in subjects], "timeout_s": timeout_s}
        limit_s = len(subjects) * RUNS_A_WINNER * timeout_s
        return from_data(list[Finding], self._ask(request, (), limit_s, stop))

    def _ask(
        self,
        request: dict[str, Any],
        winners: Sequence[Winner],
        limit_s: float,
        stop: threading.Event,
    ) -> Any:
        """Run a request in a child process that is pinned to `winners`, and return its report."""
        with tempfile.TemporaryDirectory(prefix="gemmtune-validation-") as name:
            folder = Path(name)
            pinned = snapshot.Snapshot("validation", time.time(), (*winners,), self.blocks)
            snapshot.write(pinned, folder / "pin")
            request = request | {"device": self.device, "output": str(folder / "result")}
            self._wait(request, folder, limit_s + SLACK_S, stop)
            if not (folder / "result").exists():
                last = (folder / "log").read_text(errors="replace").strip().rpartition("\n")[2]
                raise GemmtuneError(f"its process died: {last[:300] or 'it said nothing'}")
            result = json.loads((folder / "result").read_text())
        if "error" in result:
            raise GemmtuneError(result["error"])
        return result["report"]

    def _wait(self, request: object, folder: Path, limit_s: float, stop: threading.Event) -> None:
        """Start the child and wait for it. It is killed on `stop`, or after `limit_s`."""
        command = [self.python or sys.executable, "-P", "-m", "gemmtune.daemon.validation.child"]
        deadline = time.monotonic() + limit_s
        with (folder / "log").open("wb") as log:
            child = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                bufsize=0,
                env=self._environment(folder),
                start_new_session=True,
            )
        assert child.stdin is not None
        try:
            with contextlib.suppress(BrokenPipeError):  # its log says why
                child.stdin.write(json.dumps(request).encode() + b"\n")
            while child.poll() is None:
                if stop.wait(POLL_S):
                    raise StoppedError("it was interrupted")
                if time.monotonic() > deadline:
                    raise GemmtuneError(f"its process did not end in {limit_s:g} s")
        finally:
            child.kill()
            child.wait()
            child.stdin.close()

    def _environment(self, folder: Path) -> dict[str, str]:
        """The child's environment, without the settings that would change what it is served."""
        kept = {
            k: v
            for k, v in os.environ.items()
            if k in ("GEMMTUNE_CACHE", "GEMMTUNE_KERNELS") or not k.startswith("GEMMTUNE_")
        }
        kept.pop("TRITON_INTERPRET", None)
        if self.device == "cpu":  # as when the winners were tuned
            kept["TRITON_INTERPRET"] = "1"
        if self.python is None:
            kept |= same_imports()
        # The made-up loads of a workload must reach no daemon and no database as traffic.
        return kept | {
            "GEMMTUNE_SNAPSHOT": str(folder / "pin"),
            "GEMMTUNE_DB": f"sqlite:///{folder / 'none.db'}",
        }
