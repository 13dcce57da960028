"""Verifying and timing one candidate, and recording how that ends."""

import contextlib
import math
import time
from collections.abc import Sequence

import numpy as np

from gemmtune.core.problem import Load
from gemmtune.core.results import Candidate
from gemmtune.search.ledger import Ledger, Phase
from gemmtune.search.limits import Effort
from gemmtune.search.measure.measurer import Measurer
from gemmtune.search.measure.worker import Timings
from gemmtune.search.sampler.space import weighted_mean
from gemmtune.search.sampler.study import Reading
from gemmtune.search.worker_process import CallError

CLEAR_LOSS = 1.15  # times the best so far


def passes(
    measurer: Measurer,
    ledger: Ledger,
    candidate: Candidate,
    phase: Phase,
    loads: Sequence[Load],
    compile_s: float = 0.0,
) -> bool:
    """Whether the candidate is right on all of these loads. A failure is recorded."""
    measurer.use(ledger.task.problem.site, loads)
    for index, load in enumerate(loads):
        try:
            measurer.verify(candidate, index)
        except CallError as error:
            ledger.add_failure(
                candidate, phase, error.outcome, error.reason, load=load, compile_s=compile_s
            )
            return False
    return True


def measure(
    measurer: Measurer,
    ledger: Ledger,
    candidate: Candidate,
    leader: Candidate | None,
    compile_s: float,
) -> Reading | None:
    """Verify a candidate, time it briefly and, unless it clearly loses, beside the leader.

    Clocks move by more between two trials than good candidates differ, and a pair shares them.
    """
    start = time.monotonic()
    if not passes(measurer, ledger, candidate, "search", ledger.task.loads, compile_s):
        return None
    effort, ratios = Effort.on(ledger.target.device), None
    best_us = math.inf if leader is None else ledger.times_us[leader]
    try:
        timings = measurer.time([candidate], effort.glance, time.monotonic() - start)
        (samples_us,) = timings.samples_us
        if ledger.objective_us(samples_us) <= CLEAR_LOSS * best_us:
            round_s = sum(map(max, samples_us)) / 1e6
            timings = _beside(measurer, candidate, leader, effort.samples - effort.glance, round_s)
            for samples, more in zip(samples_us, timings.samples_us[0], strict=True):
                samples += more
            ours, *theirs = (by_round(ledger.task.loads, each) for each in timings.samples_us)
            ratios = np.divide(ours, theirs[0]) if theirs else None
    except CallError as error:
        ledger.add_failure(candidate, "search", error.outcome, error.reason, compile_s=compile_s)
        return None
    ledger.add_timings(candidate, "search", samples_us, timings.conditions, compile_s)
    if ratios is None:
        return Reading(ledger.objective_us(samples_us))
    noise = np.log(ratios).std() / math.sqrt(len(ratios))
    return Reading(ledger.objective_us(samples_us), float(np.median(ratios)), float(noise))


def by_round(loads: Sequence[Load], samples_us: Sequence[Sequence[float]]) -> list[float]:
    """The objective in each round, from each load's samples."""
    return [weighted_mean(loads, round_) for round_ in zip(*samples_us, strict=True)]


def _beside(
    measurer: Measurer, candidate: Candidate, leader: Candidate | None, rounds: int, round_s: float
) -> Timings:
    if leader is not None:
        with contextlib.suppress(CallError):  # only a failure alone is surely the candidate's
            return measurer.time([candidate, leader], rounds, 2 * round_s)
    return measurer.time([candidate], rounds, round_s)
