"""Comparing the search with random search and plain TPE, on problems held out of the fit."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from gemmtune.kernels.cost_model import Rates
from gemmtune.kernels.defaults import default_of, rivals
from gemmtune.kernels.tiled import TiledKernel
from gemmtune.search.lab.fit import Sample, fit_rates
from gemmtune.search.lab.recording import Recording
from gemmtune.search.lab.replay import RecordedSpace, Replayed, SimulatedHost, replay
from gemmtune.search.limits import Effort
from gemmtune.search.sampler.tpe import TpeSampler
from gemmtune.search.worker_process import CallError

BUDGET_S = 10.0  # what a problem gets by default
TRIALS = 48  # that a rival is given
TPE_RANDOM_STARTS = 10  # Optuna's default
JUDGED_AT = 24  # trials
CLOSE = 0.02
OURS = "gemmtune"


@dataclass
class Comparison:
    """The replays of one problem under each strategy. Every list has an item for each seed.

    `curves` has, by strategy, the gap of the best candidate tried, after each trial. The search
    stays at its last value once it has stopped.
    """

    label: str
    candidates: int
    default_gap: float
    curves: dict[str, list[list[float]]] = field(default_factory=dict)
    warm: list[Replayed] = field(default_factory=list)
    cold: list[Replayed] = field(default_factory=list)


def held_out(judged: Sequence[Recording], others: Sequence[Recording]) -> Iterator[RecordedSpace]:
    """Yield each judged recording, with rates fitted only to the recordings of other problems."""
    samples = [(each.task.problem, Sample(each)) for each in (*judged, *others)]
    for recording in judged:
        rest = [sample for problem, sample in samples if problem != recording.task.problem]
        yield RecordedSpace(recording, fit_rates(rest) if rest else Rates())


def compare(recorded: RecordedSpace, seeds: int, trials: int = TRIALS) -> Comparison:
    """Replay the search, with and without cached binaries, and each rival, once for each seed."""
    recording = recorded.recording
    problem = recording.task.problem
    tiled = [kernel for kernel in recorded.kernels if isinstance(kernel.real, TiledKernel)]
    kernels = rivals(tiled or recorded.kernels[:1], problem.site)
    default = default_of(kernels, problem.site, problem.bucket, recording.device, pretuned=False)
    found = Comparison(recording.task.label, len(recording.entries), recorded.gap(default))
    found.warm = [replay(recorded, seed, BUDGET_S, cold=False) for seed in range(seeds)]
    found.cold = [replay(recorded, seed, BUDGET_S, cold=True) for seed in range(seeds)]
    found.curves[OURS] = [_curve(run.gaps, trials) for run in found.warm]
    for name, rival in (("TPE", _tpe), ("random", _random)):
        found.curves[name] = [
            _curve(rival(recorded, seed, trials), trials) for seed in range(seeds)
        ]
    return found


def summary(comparisons: Sequence[Comparison]) -> dict[str, list[dict[str, object]]]:
    """Tabulate by strategy and by problem. Gaps are percentages, and `None` means never."""

    def at(values: Iterable[float], percent: float, scale: float = 1.0) -> float | None:
        value = percentile(list(values), percent)
        return round(scale * value, 1) if value < math.inf else None

    strategies: list[dict[str, object]] = []
    for name in comparisons[0].curves:
        curves = [curve for each in comparisons for curve in each.curves[name]]
        gaps = [curve[JUDGED_AT - 1] for curve in curves]
        strategies.append(
            {
                "strategy": name,
                "median_trials_to_2%": at((trials_to(curve, CLOSE) for curve in curves), 50),
                f"median_gap_at_{JUDGED_AT}": at(gaps, 50, 100),
                f"p95_gap_at_{JUDGED_AT}": at(gaps, 95, 100),
            }
        )
    problems: list[dict[str, object]] = [
        {
            "problem": each.label,
            "candidates": each.candidates,
            "default_gap": at([each.default_gap], 50, 100),
            "trials_to_2%": at((trials_to(curve, CLOSE) for curve in each.curves[OURS]), 50),
            "trials": at((len(run.gaps) for run in each.warm), 50),
            "winner_gap": at((run.winner_gap for run in each.warm), 50, 100),
            "p95_winner_gap": at((run.winner_gap for run in each.warm), 95, 100),
            "seconds": at((run.seconds for run in each.warm), 50),
            "cold_p95_winner_gap": at((run.winner_gap for run in each.cold), 95, 100),
            "cold_seconds": at((run.seconds for run in each.cold), 50),
        }
        for each in comparisons
    ]
    return {"strategies": strategies, "problems": problems}


def trials_to(curve: Sequence[float], gap: float) -> float:
    return next((trial for trial, best in enumerate(curve, 1) if best <= gap), math.inf)


def percentile(values: Sequence[float], percent: float) -> float:
    """A percentile that never interpolates, so that infinite values are safe."""
    return float(np.percentile(values, percent, method="higher"))


def _curve(gaps: list[float], trials: int) -> list[float]:
    """The best gap so far after each of `trials` trials."""
    return np.minimum.accumulate((gaps + [math.inf] * trials)[:trials]).tolist()


def _random(recorded: RecordedSpace, seed: int, trials: int) -> list[float]:
    rows = np.random.default_rng(seed).permutation(len(recorded.space.candidates))[:trials]
    return [recorded.gap(recorded.space.candidates[row]) for row in rows]


def _tpe(recorded: RecordedSpace, seed: int, trials: int) -> list[float]:
    """The gap of each candidate that plain TPE tries. It repeats none, but has no cost model."""
    space, host, gaps = recorded.space, SimulatedHost(recorded, seed), []
    tpe, free = TpeSampler(space, seed, TPE_RANDOM_STARTS), space.everything()
    task, samples = recorded.recording.task, Effort.on(recorded.recording.device).samples
    host.use(task.problem.site, task.loads)
    for _ in range(min(trials, len(free))):
        row = tpe.ask(free)
        free[row], candidate = False, space.candidates[row]
        try:
            host.verify(candidate, 0)
            tpe.tell(row, float(np.median(host.time([candidate], samples, 0.0).samples_us)))
        except CallError:
            tpe.tell(row, math.inf)
        gaps.append(recorded.gap(candidate))
    return gaps
