import pytest

from gemmtune.core.problem import Load, Problem, Site, Task
from gemmtune.core.results import Candidate, Trial, Winner
from gemmtune.db.queue import NewJob, Queue
from support.stored import FAST, GPU, LIBRARY

# 2**37 operations, and 3 * 2**25 bytes.
SQUARE = Task(Problem(Site("dense", "bfloat16", None, 4096, 4096), 4096), (Load(4096),), "square")


@pytest.fixture
def tuned(store):
    """Stores a job, a search and a winner, as tuning a task would."""

    def put(task=SQUARE, time_us=200.0, library_us=300.0, target=GPU, best=FAST, name="job"):
        queue = Queue(store.database)
        queue.submit(NewJob(name, "request", target, (task,), 10.0), "test")
        claim = queue.claim("test", target.device, reserved=True)
        slow, broken = (Candidate(best.kernel, {"other": n}) for n in range(2))
        turns = [(LIBRARY, library_us), (slow, 3 * time_us), (broken, None), (best, time_us)]
        for phase, some in (("search", turns), ("final", [turns[3], turns[0], turns[1]])):
            for candidate, us in some:
                for load in task.loads if us else task.loads[:1]:
                    head = task.problem, load, target, candidate, "ok" if us else "wrong", phase
                    store.add_trial(Trial(*head, samples_us=(us,) if us else ()))
        winner = Winner(task.problem, target, best, time_us, library_us)
        store.promote(winner)
        queue.finish(claim, winner, None)
        return winner

    return put
