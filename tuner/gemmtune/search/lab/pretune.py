"""Tuning the built-in models, to make the pretuned winners that come with the package."""

import time
from collections.abc import Iterator
from dataclasses import replace

from gemmtune.core.errors import InputError
from gemmtune.core.problem import Task, distinct_tasks
from gemmtune.core.results import Candidate, Winner
from gemmtune.core.scaling import Scaling
from gemmtune.core.target import LIBRARY
from gemmtune.db.store import Store
from gemmtune.kernels.pretuned import Pretuned
from gemmtune.search.protocols import Result
from gemmtune.search.tuner import Tuner
from gemmtune.workloads.layers import model_tasks
from gemmtune.workloads.models import BUILT_IN, IN_MXFP4, Model
from gemmtune.workloads.options import DEFAULT_TOKENS, PlanOptions
from gemmtune.workloads.transformer import as_published, weights_of
from gemmtune.workloads.weights import Weights

# In passes, so that a time limit leaves every model with the commonest sizes.
TOKENS = (DEFAULT_TOKENS, (1, 128, 1024, 8192))
BUDGET_S = 10.0
AHEAD = 6
FP8_BLOCKS = Scaling(128, 128)


def pretuned_tasks() -> list[Task]:
    """Each built-in model's training, and the forward pass of its layer on quantised weights."""
    tasks: list[Task] = []
    for tokens in TOKENS:
        for model in BUILT_IN.values():
            tasks += model_tasks(model, PlanOptions(tokens, backward=True))
        for model in BUILT_IN.values():
            if not model.style or not model.style.transposed:  # as FP8 checkpoints store them
                tasks += model_tasks(_in_fp8(model), PlanOptions(tokens))
        for name in IN_MXFP4:
            weights = replace(as_published(BUILT_IN[name]), name=f"{name}-mxfp4")
            tasks += model_tasks(weights, PlanOptions(tokens))
    return distinct_tasks(tasks)  # the layer shares some of its sites with plain grouped GEMMs


def _in_fp8(model: Model) -> Weights:
    weights = weights_of(model)
    experts = tuple(replace(each, scaling=FP8_BLOCKS) for each in weights.experts)
    return replace(weights, name=f"{model.name}-fp8", experts=experts)


def tune_models(store: Store, device: str, limit_s: float, only: str = "") -> Iterator[Result]:
    """Tune the tasks that have no winner and `only` in their labels, beginning none too late."""
    deadline, every = time.monotonic() + limit_s, pretuned_tasks()
    if not (chosen := [task for task in every if only.lower() in task.label]):
        raise InputError(f"no label has {only!r} in it: they look like {every[-1].label!r}")
    with Tuner(store, device) as tuner:
        if not tuner.target.device.is_gpu:
            raise InputError("winners are shipped for GPUs, and this is a CPU: use --limit 0")
        tasks = [task for task in chosen if not store.winner(task.problem, tuner.target)]
        for number, task in enumerate(tasks):
            if time.monotonic() < deadline:
                tuner.prefetch(tasks[number : number + AHEAD])
                yield tuner.tune(task, BUDGET_S)


def stored_winners(store: Store) -> list[Pretuned]:
    """The latest winner of each of the tasks, on each GPU that the store has lately tuned."""
    targets = {w.target.device: w.target for w in reversed(store.recent_winners())}
    gpus = [target for target in targets.values() if target.device.is_gpu]
    winners = (store.winner(task.problem, target) for target in gpus for task in pretuned_tasks())
    return [
        Pretuned(winner.problem, winner.target.device, _best_of_each_family(store, winner))
        for winner in winners
        if winner is not None
    ]


def _best_of_each_family(store: Store, winner: Winner) -> tuple[Candidate, ...]:
    """The winner, then the fastest working candidate of each other family. None is the library."""
    trials = store.trials(winner.problem, winner.target)
    failed = {trial.candidate for trial in trials if trial.outcome != "ok"}
    timed = [t for t in trials if t.phase == "search" and t.candidate not in failed]
    best = {winner.candidate.family: winner.candidate}
    for trial in sorted(timed, key=lambda trial: trial.time_us or 0.0):
        best.setdefault(trial.candidate.family, trial.candidate)
    return tuple(candidate for family, candidate in best.items() if family != LIBRARY)
