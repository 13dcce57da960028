"""Geometric means over a run's cases."""

import statistics
from collections.abc import Iterable, Iterator, Sequence

from gemmtune.bench.case import Measurement
from gemmtune.bench.peers import BOUNDS


def summarise(measurements: Sequence[Measurement]) -> Iterator[tuple[str, str, int, float, float]]:
    """Yield (class of case, rival, case count, mean speed-up, least speed-up) for gemmtune."""
    classes: dict[str, list[Measurement]] = {}
    for measured in measurements:
        if "gemmtune" in measured.times_us:
            size = "decode" if measured.kind == "decode" else "training"
            # Rowwise backward cases run another kernel.
            if measured.suite == "rowwise" or measured.kind == "prefill":
                size = measured.kind
            classes.setdefault(f"{measured.suite} {measured.regime or size}", []).append(measured)
    for name, members in classes.items():
        for rival, speedups in _speedups(members).items():
            yield name, rival, len(speedups), statistics.geometric_mean(speedups), min(speedups)


def _speedups(measurements: Iterable[Measurement]) -> dict[str, list[float]]:
    """List gemmtune's speed-ups over each rival, the best peer and the floor.

    Where a case was timed beside a collective, those are the times that count.
    """
    speedups: dict[str, list[float]] = {}
    for measured in measurements:
        rivals = dict(measured.crowded_us or measured.times_us)
        ours = rivals.pop("gemmtune")
        peers = [time_us for name, time_us in rivals.items() if name not in BOUNDS]
        if len(peers) > 1:
            rivals["best peer"] = min(peers)
        for rival, time_us in (rivals | {"floor": measured.floor_us}).items():
            speedups.setdefault(rival, []).append(time_us / ours)
    return speedups
