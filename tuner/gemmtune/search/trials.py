"""Verifying and timing one candidate, and recording how that ends."""

import math
import time
from collections.abc import Sequence

from gemmtune.core.problem import Load
from gemmtune.core.results import Candidate
from gemmtune.search.ledger import Ledger, Phase
from gemmtune.search.limits import Effort
from gemmtune.search.measuring import Measurer
from gemmtune.search.process import CallError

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


def measure(measurer: Measurer, ledger: Ledger, candidate: Candidate, compile_s: float) -> None:
    """Verify a candidate, then time it: briefly, if it clearly loses."""
    start = time.monotonic()
    if not passes(measurer, ledger, candidate, "search", ledger.task.loads, compile_s):
        return
    effort = Effort.on(ledger.target.device)
    best_us = min(ledger.times_us.values(), default=math.inf)
    try:
        timings = measurer.time([candidate], effort.glance, time.monotonic() - start)
        (samples_us,) = timings.samples_us
        if ledger.objective_us(samples_us) <= CLEAR_LOSS * best_us:
            round_s = sum(map(max, samples_us)) / 1e6
            timings = measurer.time([candidate], effort.samples - effort.glance, round_s)
            for samples, more in zip(samples_us, timings.samples_us[0], strict=True):
                samples += more
    except CallError as error:
        ledger.add_failure(candidate, "search", error.outcome, error.reason, compile_s=compile_s)
    else:
        ledger.add_timings(candidate, "search", samples_us, timings.conditions, compile_s)
