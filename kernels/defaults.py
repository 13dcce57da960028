"""What runs untuned: the few configs that, by the cost model, best cover a site's row counts.

A job compiles every one of them when it first meets the site. The choice is a pure function of the
site and the device, so all ranks make the same one.
"""

import bisect
import dataclasses
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

from gemmtune.core.dtypes import E4M3
from gemmtune.core.problem import MAX_SIZE, Load, Site
from gemmtune.core.results import Candidate, Config
from gemmtune.core.target import Device
from gemmtune.kernels.contract import Kernel
from gemmtune.kernels.pretuned import Pretuned, current_places, pretuned_winners

MOST_CONFIGS = 4
LEAST_GAIN = 0.004  # in the mean log time over the row counts, for one more config
LEAST_SLOW_GAIN = 0.01  # likewise, for the one binary that a slow-starting kernel may have
LEAST_SLOW_GAIN_US = 10.0  # and what it must save in a call, at some row count
SLOW_ROWS_A_GROUP = 32  # that binary has a large tile, which the model flatters at fewer rows
# FP8 is mostly served, where a start is rare and every call is short. So it has a second slow
# binary for few rows, whose tile is the shortest.
FP8_SLOW_BINARIES, FP8_LEAST_SLOW_GAIN_US = 2, 2.0
ROWS_A_GROUP = (1 / 8, 1, 4, 16, 32, 64, 128, 256, 512, 2048)
ONE_TOKEN_ROWS_A_GROUP = 1 / 32  # of a very sparse layer, which scaled weights are served at
ROWS = (1, 16, 32, 64, 128, 256, 512, 1024, 4096, 16384)  # at a site that is not ragged
SIGMA = 0.7  # of the log of the groups' sizes
# What a pretuned winner is taken to gain: on the model's choice at its own site, and on its own
# predicted time at another.
PRETUNED_GAIN = 0.04


def rivals(kernels: Sequence[Kernel], site: Site) -> tuple[Kernel, ...]:
    """The kernels that may be the site's default.

    A plain dense product gains too little to wait for a slow compile.
    """
    may_wait = site.ragged or site.epilogue is not None
    quick = [kernel for kernel in kernels if may_wait or not kernel.slow_to_start]
    return tuple(quick or kernels)


def default_of(
    kernels: tuple[Kernel, ...],
    site: Site,
    rows: int,
    device: Device,
    *,
    pretuned: bool = True,
    excluded: frozenset[Candidate] = frozenset(),
) -> Candidate:
    """The default among kernels that all take the site, and all have a config outside `excluded`.

    Excluding other candidates than the default does not move it.
    """
    if site.ep_size > 1:
        site, rows = dataclasses.replace(site, ep_size=1), site.live_rows(rows)
    bounds, choices = _ladder(kernels, site, device, pretuned, frozenset())
    if choices[bisect.bisect_left(bounds, rows)] in excluded:
        bounds, choices = _ladder(kernels, site, device, pretuned, excluded)
    return choices[bisect.bisect_left(bounds, rows)]


def configs_outside(
    excluded: frozenset[Candidate], kernel: Kernel, site: Site, device: Device
) -> list[Config]:
    """The kernel's space at the site, less the excluded candidates."""
    space = kernel.space(site, device)
    return [c for c in space if Candidate(kernel.name, c) not in excluded] if excluded else space


@functools.lru_cache(maxsize=1024)
def _ladder(
    kernels: tuple[Kernel, ...],
    site: Site,
    device: Device,
    use_pretuned: bool,
    excluded: frozenset[Candidate],
) -> tuple[list[float], list[Candidate]]:
    """The row counts at which the default may change, and the default of each range."""
    pretuned = [
        each for each in pretuned_winners() if use_pretuned and _is_like(each, site, device)
    ]
    own = [each.problem.bucket for each in pretuned if each.problem.site == site]
    grid = [math.ceil(share * site.groups) for share in ROWS_A_GROUP] if site.ragged else ROWS
    if site.scaled and site.ragged:
        grid = [math.ceil(ONE_TOKEN_ROWS_A_GROUP * site.groups), *grid]
    counts = sorted({min(rows, MAX_SIZE) for rows in (*grid, *own)})
    loads = [_skewed_load(site, rows) for rows in counts]

    # A split K needs a workspace that grows with the rows, and a second binary. Only a scaled site
    # gains enough, at few rows: an epilogue that quantises makes its tiles wide, and so too few.
    whole = [(k, configs_outside(excluded, k, site, device)) for k in kernels]
    unsplit = [(k, [c for c in space if site.scaled or not _splits(c)]) for k, space in whole]
    pairs = [(k, space) for k, space in unsplit if space] or whole
    owners = [(kernel, config) for kernel, space in pairs for config in space]
    costs = np.log(np.hstack([k.costs_us(site, loads, space, device) for k, space in pairs]))
    least = costs.min(axis=1)
    costs -= least[:, None]
    slow = np.concatenate([np.full(len(space), k.slow_to_start) for k, space in pairs])
    slow &= not slow.all()  # there is no choice
    is_fp8 = site.dtype == E4M3
    heights = np.array([config.get("block_m", 0) for _, config in owners])
    large = slow & (heights > heights[slow].min()) if is_fp8 and slow.any() else slow
    costs[np.ix_(np.less(counts, SLOW_ROWS_A_GROUP * site.groups), large)] = np.inf
    split = np.array([_splits(config) for _, config in owners])
    costs[np.ix_(np.greater(counts, max(site.groups, 16)), split & ~split.all())] = np.inf
    predicted = costs.copy()
    for each, columns in zip(pretuned, _columns_of(pretuned, pairs), strict=True):
        rows = each.problem.bucket * site.groups / each.problem.site.groups
        at = np.abs(np.log(np.divide(counts, rows))).argmin()
        column = next((column for column in columns if predicted[at, column] < np.inf), None)
        if column is not None:
            expected = -PRETUNED_GAIN if each.problem.site == site else predicted[at, column]
            costs[at, column] = min(costs[at, column], expected - PRETUNED_GAIN)

    chosen = _cover(costs, ~slow, [], MOST_CONFIGS)
    binaries = defaultdict(list)
    for column in np.flatnonzero(slow).tolist():
        kernel, config = owners[column]
        binaries[kernel.name, kernel.binary_key(site, config, device)].append(column)
    most, least_us = (
        (FP8_SLOW_BINARIES, FP8_LEAST_SLOW_GAIN_US) if is_fp8 else (1, LEAST_SLOW_GAIN_US)
    )
    taken: list[int] = []
    for count in range(1, most + 1):
        if best := _worth_a_slow_start(list(binaries.values()), chosen, costs, least, least_us):
            taken += best
            chosen = _cover(costs, ~slow, taken, MOST_CONFIGS - count)
    picks = (owners[chosen[i]] for i in costs[:, chosen].round(9).argmin(axis=1))
    choices = [Candidate(kernel.name, config) for kernel, config in picks]
    return [math.sqrt(a * b) for a, b in itertools.pairwise(counts)], choices


def _splits(config: Config) -> bool:
    return config.get("split_k", 1) != 1


def _worth_a_slow_start(
    binaries: Sequence[list[int]],
    chosen: list[int],
    costs: np.ndarray,
    least: np.ndarray,
    least_us: float,
) -> list[int]:
    """The columns of the slow binary that gains most on `chosen`, or none if that is too little.

    `costs` are log times, less each row's `least`.
    """
    if not binaries:
        return []
    without = costs[:, chosen].min(axis=1)

    def gain(columns: list[int]) -> float:
        return round((without - costs[:, columns].min(axis=1)).clip(0).mean(), 9)

    best = max(binaries, key=gain)
    saved_us = np.exp(least + without) - np.exp(least + costs[:, best].min(axis=1))
    return best if gain(best) >= LEAST_SLOW_GAIN and saved_us.max() >= least_us else []


def _columns_of(
    pretuned: Sequence[Pretuned], spaces: Sequence[tuple[Kernel, list[Config]]]
) -> list[list[int]]:
    """For each pretuned winner, the places of its candidates among all the spaces' configs."""
    columns: dict[Candidate, int] = {}
    first = 0
    for kernel, space in spaces:
        own = [c for each in pretuned for c in each.candidates if c.kernel == kernel.name]
        places = zip(own, current_places([c.config for c in own], space), strict=True)
        columns |= {candidate: first + place for candidate, place in places if place is not None}
        first += len(space)
    return [[columns[c] for c in each.candidates if c in columns] for each in pretuned]


def _cover(costs: np.ndarray, allowed: np.ndarray, chosen: list[int], most: int) -> list[int]:
    """Add up to `most` columns to `chosen`, while one lowers the rows' least costs enough."""
    for _ in range(most):
        covered = costs[:, chosen].min(axis=1, keepdims=True, initial=np.inf)
        means = np.where(allowed, np.minimum(costs, covered).mean(axis=0), np.inf).round(9)
        if covered.mean() - means.min() < LEAST_GAIN:
            break
        chosen = [*chosen, int(means.argmin())]
    return chosen


def _is_like(pretuned: Pretuned, site: Site, device: Device) -> bool:
    """Whether a pretuned winner is for similar work, on the same architecture."""
    theirs = pretuned.problem.site
    same_work = (theirs.form, theirs.row_axis) == (site.form, site.row_axis)
    same_work &= (theirs.b_dtype == E4M3) == (site.b_dtype == E4M3)
    same_work &= theirs.epilogue in (None, site.epilogue)
    return same_work and pretuned.device.arch == device.arch


def _skewed_load(site: Site, rows: int) -> Load:
    """A load of this many rows, whose groups' sizes are log-normal."""
    if not site.ragged:
        return Load(rows)
    ends = np.round(_cumulative_shares(site.groups) * rows).astype(np.int64)
    return Load(rows, tuple(np.diff(ends, prepend=0).tolist()))


@functools.lru_cache(maxsize=64)
def _cumulative_shares(groups: int) -> np.ndarray:
    """The share of the rows that lies before the end of each group of a skewed load."""
    quantiles = [NormalDist(0, SIGMA).inv_cdf((group + 0.5) / groups) for group in range(groups)]
    sums = np.exp(quantiles).cumsum()
    return sums / sums[-1]
