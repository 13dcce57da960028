"""Condensing many observed loads to a few, each weighted by the calls that it stands for.

Loads are compared by what decides a kernel's speed, and not group by group: the layers of a model
share a site, and each has its own favourite experts.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from gemmtune.core.problem import Load

# Live rows, groups with rows, and the spread of sizes: each on a log scale, where 1 is a doubling.
Profile = tuple[float, float, float]

KEPT_LOADS = 16
KEPT_SIZES = 1 << 13  # of all the loads of one problem, though one load is always kept
ALIKE = 0.05


class _Point(NamedTuple):
    """A load, with its profile worked out once."""

    load: Load
    profile: Profile


def profile(load: Load) -> Profile:
    """Summarise a load by what decides a kernel's speed."""
    live, sizes = load.live_rows, load.sizes or (load.rows,)
    used = len(sizes) - sizes.count(0)
    # The size of the group that an average row is in, over the size of an average used group.
    skew = math.hypot(*sizes) ** 2 * used / live**2
    return math.log2(live), math.log2(used), math.log2(skew)


def mean_profile(loads: Sequence[Load]) -> Profile:
    """The weighted mean of the loads' profiles."""
    total = sum(load.weight for load in loads)
    parts = [[load.weight / total * value for value in profile(load)] for load in loads]
    live, used, skew = map(sum, zip(*parts, strict=True))
    return live, used, skew


def absorb(kept: Iterable[Load], new: Iterable[Load]) -> list[Load]:
    """Merge new loads into a bounded set. A rare load stays as long as it is unlike the others."""
    points = [_Point(load, profile(load)) for load in kept]
    for load in new:
        point = _Point(load, profile(load))
        near = min(points, key=lambda other: _distance(point, other), default=None)
        if near and _distance(point, near) <= ALIKE:
            points[points.index(near)] = _merged(point, near)
            continue
        points.append(point)
        most = max(min(KEPT_LOADS, KEPT_SIZES // max(len(load.sizes), 1)), 1)
        if len(points) > most:
            _shrink(points, most, _distance, 0.0)
    return [load for load, _ in points]


def mix(loads: Sequence[Load], most: int) -> tuple[Load, ...]:
    """Condense the loads to at most `most`, heaviest first, with weights that sum to 1."""
    total = sum(load.weight for load in loads)
    points = [_Point(_weighted(load, load.weight / total), profile(load)) for load in loads]
    # Each load of a mix multiplies the time to tune it, so one must add something to stay.
    _shrink(points, most, _loss, ALIKE**2)
    return tuple(sorted((load for load, _ in points), key=lambda load: -load.weight))


def _shrink(
    points: list[_Point], most: int, cost: Callable[[_Point, _Point], float], free: float
) -> None:
    """Merge the cheapest pair in place, until `most` are left and none costs less than `free`."""
    while len(points) > 1:
        pairs = itertools.combinations(range(len(points)), 2)
        least, first, second = min((cost(points[i], points[j]), i, j) for i, j in pairs)
        if len(points) <= most and least >= free:
            return
        points[first] = _merged(points[first], points.pop(second))


def _distance(one: _Point, other: _Point) -> float:
    return math.dist(one.profile, other.profile)


def _loss(one: _Point, other: _Point) -> float:
    """The error that merging two loads adds: the lesser weight times their distance squared."""
    return min(one.load.weight, other.load.weight) * _distance(one, other) ** 2


def _merged(one: _Point, other: _Point) -> _Point:
    """The heavier of two loads, with the weight of both."""
    heavier = max(one, other, key=lambda point: point.load.weight)
    return _Point(_weighted(heavier.load, one.load.weight + other.load.weight), heavier.profile)


def _weighted(load: Load, weight: float) -> Load:
    return dataclasses.replace(load, weight=weight)
