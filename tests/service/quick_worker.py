"""The real worker around a tuner that takes milliseconds.

Each result that the store has acknowledged adds a line to the file `ACKNOWLEDGED`.
"""

import os
import secrets
import time

from gemmtune.core.results import Candidate, Trial, Winner
from gemmtune.core.target import H100, Target
from gemmtune.daemon.fleet import worker
from gemmtune.search.protocols import Result

TARGET = Target(H100, {"triton": {"triton": "3.6.0"}})


class QuickTuner:
    target = TARGET

    def __init__(self, store, request, on_trial):
        self._store = store

    def tune(self, task, budget_s, stop):
        if winner := self._store.winner(task.problem, TARGET):
            return Result(task, winner, None, False, {}, 0.0)
        for _ in range(3):
            time.sleep(0.01)
            candidate = Candidate("triton.tma", {"name": secrets.token_hex(8)})
            head = task.problem, task.loads[0], TARGET
            self._store.add_trial(Trial(*head, candidate, "ok", samples_us=(1.0,)))
            self._note("trials", candidate)
        winner = Winner(task.problem, TARGET, candidate, 1.0)
        self._store.promote(winner)
        self._note("winners", candidate)
        return Result(task, winner, None, True, {"ok": 3}, 0.0)

    def _note(self, table, candidate):
        with open(os.environ["ACKNOWLEDGED"], "a") as file:
            file.write(f"{table} {candidate.config['name']}\n")

    def require_device(self):
        pass

    def prefetch(self, tasks):
        pass

    def close(self):
        pass

    def release(self):
        pass


if __name__ == "__main__":
    worker.main(QuickTuner)
