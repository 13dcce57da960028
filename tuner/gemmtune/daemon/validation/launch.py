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
from gemmtune.core.results import Winner
from gemmtune.core.target import Target
from gemmtune.daemon.validation.workloads import spec_of

SLACK_S = 600.0  # beyond the ranks' own deadline: starting, and timing the steps
POLL_S = 0.1


class StoppedError(GemmtuneError):
    """The validation was interrupted."""


@dataclass(frozen=True)
class Launcher:
    """Runs workloads on `device`, in the interpreter `python` or in this one."""

    device: str
    python: str | None = None

    @classmethod
    def on(cls, device: str, target: Target, python: str | None = None) -> Self:
        """All ranks share one GPU, since `auto` would give them GPUs that nobody named."""
        named = device if ":" in device else "cuda:0"
        return cls(named if target.device.is_gpu else "cpu", python)

    def run(
        self,
        workload: dict[str, Any],
        winners: Sequence[Winner],
        timed: bool,
        stop: threading.Event,
    ) -> dict[str, Any]:
        """The workload's report. Raises if it could not run, which says nothing of the winners."""
        with tempfile.TemporaryDirectory(prefix="gemmtune-validation-") as name:
            folder = Path(name)
            snapshot.write(
                snapshot.Snapshot("validation", time.time(), (*winners,)), folder / "pin"
            )
            order = {"workload": workload, "device": self.device, "timed": timed}
            limit_s = spec_of(workload, self.device).timeout_s + SLACK_S
            self._wait(order | {"output": str(folder / "result")}, folder, limit_s, stop)
            if not (folder / "result").exists():
                last = (folder / "log").read_text(errors="replace").strip().rpartition("\n")[2]
                raise GemmtuneError(f"its process died: {last[:300] or 'it said nothing'}")
            result = json.loads((folder / "result").read_text())
        if "error" in result:
            raise GemmtuneError(result["error"])
        return dict(result["report"])

    def _wait(self, order: object, folder: Path, limit_s: float, stop: threading.Event) -> None:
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
                child.stdin.write(json.dumps(order).encode() + b"\n")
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
        kept = {
            k: v
            for k, v in os.environ.items()
            if k == "GEMMTUNE_CACHE" or not k.startswith("GEMMTUNE_")
        }
        if self.python is None:
            kept["PYTHONPATH"] = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
        # The made-up loads of a workload must reach no daemon and no database as traffic.
        return kept | {
            "GEMMTUNE_SNAPSHOT": str(folder / "pin"),
            "GEMMTUNE_DB": f"sqlite:///{folder / 'none.db'}",
        }
