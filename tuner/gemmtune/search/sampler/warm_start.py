"""Starting a search from earlier results: of similar problems, or of this one before an upgrade."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from gemmtune.core.dtypes import ITEM_BYTES
from gemmtune.core.problem import Load, Problem, Site, Task
from gemmtune.core.results import Candidate, Trial, Winner
from gemmtune.core.target import LIBRARY, Device, Target
from gemmtune.kernels.crowding import SLIGHT_SURCHARGE
from gemmtune.kernels.pretuned import Pretuned, current_places
from gemmtune.search.protocols import TrialStore
from gemmtune.search.sampler.gp import GaussianProcess
from gemmtune.search.sampler.space import Space, Vector, logarithms
from gemmtune.search.sampler.study import DRIFT
from gemmtune.search.trials import TrialLog

SEEDS = 3  # from the database, and as many from the pretuned winners
SOURCE_PROBLEMS = 4  # problems whose trials are read
MOST_SOURCE_TRIALS = 96  # trials of one load
FARTHEST = 3.0
# Distances. At 1, a problem's errors count for 1/e.
PER_DOUBLING = 0.3  # of any size
OTHER_LAYOUT = OTHER_LOAD = OTHER_VERSIONS = 0.2
OTHER_EPILOGUE = OTHER_SCALING = OTHER_DEVICE = 0.8
MODEL_WEIGHT = 0.4  # of the uncorrected model, beside the source problems' weights
# After an upgrade.
MAX_FINALISTS = 8
KEPT_SPEED = 0.9  # of the earlier result; single timings differ by a few percent

T = TypeVar("T")


@dataclass(frozen=True)
class WarmStart:
    """Candidates to try first, and `hints` that correct the predicted log time of each row."""

    seeds: list[Candidate]
    hints: Vector


def distance(ours: Problem, device: Device, theirs: Problem, their_device: Device) -> float:
    """How unlike two problems are. It is infinite if one's results say nothing of the other."""
    a, b = ours.site, theirs.site
    if _kind(a) != _kind(b):
        return math.inf
    if (a.call and a.call.kernel) != (b.call and b.call.kernel):
        return math.inf
    sizes = zip(_sizes(ours), _sizes(theirs), strict=True)
    return (
        PER_DOUBLING * sum(abs(math.log2(x / y)) for x, y in sizes)
        + OTHER_LAYOUT * (_layout(a) != _layout(b))
        + OTHER_SCALING * ((a.a_scaling, a.b_scaling) != (b.a_scaling, b.b_scaling))
        + OTHER_EPILOGUE * (a.epilogue != b.epilogue)
        + OTHER_DEVICE * (device != their_device)
    )


def _kind(site: Site) -> tuple[object, ...]:
    """What two sites must share for a config to mean the same tile and work at both."""
    return site.form, site.row_axis, ITEM_BYTES[site.a_dtype], site.b_value_bytes


def _layout(site: Site) -> tuple[object, ...]:
    return site.a_major, site.b_major, site.aligned, site.b_pair


def pretuned_seeds(
    problem: Problem, device: Device, space: Space, pretuned: Sequence[Pretuned]
) -> list[Candidate]:
    """The pretuned winners of the nearest problems, mapped to today's configs."""
    ranked = _nearest((distance(problem, device, s.problem, s.device), s) for s in pretuned)
    seeds: dict[Candidate, None] = {}
    for candidate in (c for _, each in ranked[:SEEDS] for c in each.candidates):
        if kernel := space.kernels.get(candidate.kernel):
            configs = kernel.space(problem.site, device)
            (place,) = current_places([candidate.config], configs)
            seeds |= {} if place is None else {Candidate(kernel.name, configs[place]): None}
    return list(seeds)[:SEEDS]


def warm_start_for(store: TrialStore, task: Task, target: Target, space: Space) -> WarmStart:
    """Derive seeds and hints from the nearest stored problems, and from this one's other loads."""
    problem = task.problem
    winners = store.site_winners(problem.site, target) + store.recent_winners()
    ranked = _nearest(
        (
            distance(problem, target.device, winner.problem, winner.target.device)
            + OTHER_VERSIONS * (winner.target != target),
            winner,
        )
        for winner in winners
    )
    sources = {(problem, target): OTHER_LOAD}
    for far, winner in ranked:
        if len(sources) <= SOURCE_PROBLEMS:
            sources.setdefault((winner.problem, winner.target), far)

    seeds, hints, weights = [], np.zeros(len(space.candidates)), MODEL_WEIGHT
    for source, far in sources.items():
        by_load = _times_by_load(store.trials(*source), space)
        if source == (problem, target):
            by_load = {load: each for load, each in by_load.items() if load not in task.loads}
            seeds += [min(each, key=each.__getitem__) for each in reversed(by_load.values())]
        if by_load:
            load = max(by_load, key=lambda load: len(by_load[load]))
            hints += math.exp(-far) * _errors(*source, load, by_load[load], space)
            weights += math.exp(-far)
    seeds = [*seeds[:1], *(w.candidate for _, w in ranked if w.candidate in space.row)]
    return WarmStart(list(dict.fromkeys(seeds))[:SEEDS], hints / weights)


def _sizes(problem: Problem) -> Iterator[float]:
    """The sizes by whose ratios two problems are compared."""
    site = problem.site
    yield from site.sizes(1)
    yield site.live_rows(problem.bucket) / site.groups if site.ragged else problem.bucket
    yield math.sqrt(site.groups)


def _nearest(scored: Iterable[tuple[float, T]]) -> list[tuple[float, T]]:
    """Sort (distance, item) pairs by distance, and drop those beyond `FARTHEST`."""
    return sorted((item for item in scored if item[0] <= FARTHEST), key=lambda item: item[0])


def _times_by_load(trials: list[Trial], space: Space) -> dict[Load, dict[Candidate, float]]:
    """The search's times of the candidates that are in this space, by load."""
    by_load: dict[Load, dict[Candidate, float]] = defaultdict(dict)
    for trial in trials:
        if trial.phase == "search" and trial.time_us and trial.candidate in space.row:
            by_load[trial.load][trial.candidate] = trial.time_us
    return by_load


def _errors(
    problem: Problem, target: Target, load: Load, times_us: dict[Candidate, float], space: Space
) -> Vector:
    """Estimate the cost model's error for each row, from its errors on another problem."""
    gp = GaussianProcess(space)
    prior = gp.mean
    fastest = sorted(times_us, key=times_us.__getitem__)[:MOST_SOURCE_TRIALS]
    for name, kernel in space.kernels.items():
        if own := [candidate for candidate in fastest if candidate.kernel == name]:
            configs = [candidate.config for candidate in own]
            (costs_us,) = kernel.costs_us(problem.site, [load], configs, target.device)
            for candidate, log_cost in zip(own, logarithms(costs_us), strict=True):
                row = space.row[candidate]
                gp.observe(row, prior[row] + math.log(times_us[candidate]) - log_cost, DRIFT)
    errors = gp.mean - prior
    return errors - errors[space.row[fastest[0]]]


def earlier_finalists(store: TrialStore, earlier: Winner, space: Space) -> list[Candidate]:
    """An earlier target's winner and latest finalists, if they are still in the space."""
    trials = reversed(store.trials(earlier.problem, earlier.target))
    raced = (t.candidate for t in trials if t.phase == "final" and t.outcome == "ok")
    finalists = dict.fromkeys([earlier.candidate, *raced])
    return [candidate for candidate in finalists if candidate in space.row][:MAX_FINALISTS]


def still_stands(earlier: Winner, log: TrialLog, space: Space) -> bool:
    """Whether the earlier finalists, measured again, are fast enough to skip the search."""
    times_us = log.times_us
    if earlier.candidate not in times_us or space.families.keys() - earlier.target.families.keys():
        return False
    if space.log_surcharges[space.row[earlier.candidate]] > math.log(SLIGHT_SURCHARGE):
        return False  # it collapses beside a collective, and the other finalists may all do so too
    best_us = min(times_us.values())
    library_us = min((us for c, us in times_us.items() if c.family == LIBRARY), default=None)
    if library_us and earlier.library_us:
        # The loads may have changed since, which moves this ratio less than it moves a time.
        return library_us / best_us >= KEPT_SPEED * earlier.library_us / earlier.time_us
    return KEPT_SPEED * best_us <= earlier.time_us
