"""The real worker around a tuner with no torch. Files in the folder `SCRIPT` steer it.

It stays in a task while `hold` exists, is paused while `busy-DEVICE` does, and dies on a task
while `deadly` does. It adds a JSON line to `log` for each thing that it does.
"""

import json
import os
import signal
import time
from pathlib import Path

from gemmtune.core.errors import InputError
from gemmtune.core.results import Candidate, Conditions, Trial, Winner
from gemmtune.core.target import Device, Target
from gemmtune.daemon.fleet import worker
from gemmtune.search.protocols import Result, UnavailableError

FOLDER = Path(os.environ["SCRIPT"])
CONDITIONS = Conditions(1755, 2619, 61, 540.0, ("power_cap",))


class ScriptedTuner:
    def __init__(self, store, request, on_trial):
        if request.device == "cuda:99":
            raise InputError("this machine has 2 CUDA GPUs")
        self._store, self._device, self._on_trial = store, request.device, on_trial
        model = os.environ.get("MODEL") or ("B" if request.device == "cuda:7" else "A")
        self.target = Target(Device(model, 90), {"triton": {"triton": os.environ["VERSION"]}})
        self._note("open")

    def tune(self, task, budget_s, stop):
        head = task.problem, task.loads[0], self.target
        earlier = self._store.trials(task.problem, self.target)
        candidate = Candidate("triton.tma", {"n": len(earlier)})
        trial = Trial(*head, candidate, "ok", "final", None, (1.0,), CONDITIONS)
        self._store.add_trial(trial)
        self._on_trial(trial)
        self._note("tune", budget_s=budget_s)
        if (FOLDER / "deadly").exists():
            os.kill(os.getpid(), signal.SIGKILL)
        while (FOLDER / "hold").exists():
            self.require_device()
            if stop.wait(0.02):
                return Result(task, None, "stopped", False, {"ok": 1}, 0.0)
        winner = Winner(task.problem, self.target, candidate, 1.0, 1.5)
        self._store.promote(winner)
        return Result(task, winner, None, True, {"ok": 1}, 0.0)

    def require_device(self):
        if (FOLDER / f"busy-{self._device}").exists():
            raise UnavailableError("another process is using the GPU (pid 7)")

    def prefetch(self, tasks):
        pass

    def close(self):
        pass

    def release(self):
        self._note("release")

    def _note(self, event, **facts):
        facts |= {"event": event, "pid": os.getpid(), "device": self._device, "at": time.time()}
        facts |= {name.lower(): os.environ.get(name) for name in ("VERSION", "NODE")}
        with (FOLDER / "log").open("a") as log:
            log.write(json.dumps(facts | {"gpu": os.environ.get("CUDA_VISIBLE_DEVICES")}) + "\n")


worker.main(ScriptedTuner)
