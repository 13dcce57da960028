"""Which samples to drop: those that the GPU's state or another process has spoilt."""

from gemmtune.core.results import Conditions

# Power capping is how a GPU normally runs under load, and so is not among these.
SLOWDOWNS = ("hardware_slowdown", "hardware_thermal", "power_brake", "thermal")
MILD_CLOCK = 0.9  # of the highest: the driver's thermal steps begin at under 1%
OUTLIER = 2.0  # times the same call's fastest sample: more than any change of clocks explains

Samples = list[list[list[float]]]  # by candidate, then load, then round


def slowdown(conditions: Conditions, highest_clock_mhz: int | None) -> str | None:
    """The kind of throttling that spoils samples taken in these conditions, if any."""
    kind = next((kind for kind in SLOWDOWNS if kind in conditions.throttling), None)
    if kind == "thermal" and conditions.sm_clock_mhz and highest_clock_mhz:
        return kind if conditions.sm_clock_mhz < MILD_CLOCK * highest_clock_mhz else None
    return kind


def undisturbed(samples_us: Samples) -> int:
    """How many rounds have no outlier."""
    return sum(excess <= OUTLIER for excess in _excesses(samples_us))


def joined(first: Samples, second: Samples) -> Samples:
    return [
        [early + late for early, late in zip(ours, theirs, strict=True)]
        for ours, theirs in zip(first, second, strict=True)
    ]


def calmest(samples_us: Samples, rounds: int) -> Samples:
    """That many rounds, the disturbed ones last. Rounds go whole, so that they stay paired."""
    excesses = _excesses(samples_us)
    ranked = sorted(range(len(excesses)), key=lambda round_: max(excesses[round_], OUTLIER))
    kept = sorted(ranked[:rounds])
    return [[[series[round_] for round_ in kept] for series in by_load] for by_load in samples_us]


def _excesses(samples_us: Samples) -> list[float]:
    """For each round, the most that any call in it took, as a multiple of that call's least."""
    every = [series for by_load in samples_us for series in by_load]
    ratios = ([us / max(min(series), 1e-3) for us in series] for series in every)
    return [max(round_) for round_ in zip(*ratios, strict=True)]
