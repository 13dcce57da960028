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
from typing import NamedTuple

import numpy as np

from gemmtune.core.dtypes import E4M3
from gemmtune.core.problem import MAX_SIZE, Load, Site
from gemmtune.core.results import Candidate, Config
from gemmtune.core.target import Device
from gemmtune.kernels.contract import Kernel
from gemmtune.kernels.crowding import SLIGHT_SURCHARGE
from gemmtune.kernels.pretuned import Pretuned, current_places, pretuned_winners

MOST_CONFIGS = 4
LEAST_GAIN = 0.004  # in the mean log time over the row counts, for one more config
ROWS_A_GROUP = (1 / 8, 1 / 2, 1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 2048)
ROWS = (1, 16, 32, 64, 128, 256, 512, 1024, 4096, 16384)  # at a site that is not ragged
# Of the log of the groups' sizes. It is more than routers have on average, since a tile that is too
# short for a busy expert loses more than one that is too tall.
SIGMA = 1.0
# What a pretuned winner is taken to gain: on the model's choice at its own site, and on its own
# predicted time at another.
PRETUNED_GAIN = 0.04
TRAVELLING_ROWS = 128  # a group, from which a quantised winner is preferred at other sites too


class _Policy(NamedTuple):
    """What a site's defaults may cost a job to compile, and where each kind may run.

    Rows are counted for each group. A *slow* binary is one of a kernel that is slow to start.
    """

    rows: tuple[float, ...] = ROWS_A_GROUP
    slow_binaries: int = 1  # if there are several, one may have the shortest tile and run anywhere
    slow_for_rows: float = 128  # they are chosen for this many rows and more
    least_slow_gain: float = 0.015  # of each, as `LEAST_GAIN`
    least_slow_gain_us: float = 10.0  # and what it must save in a call, at some row count
    large_from_rows: float = 32  # at fewer, the model flatters their large tiles
    split_to_rows: float = 0  # a split K takes a second binary, and a workspace for each row


def _policy_for(site: Site) -> _Policy:
    narrows = site.form == "ragged_m" and not site.packed  # a large tile, to its group's rows
    if not site.scaled and site.dtype != E4M3:
        return _Policy(large_from_rows=1 / 2) if narrows else _Policy()
    # Quantised weights are mostly served, where a start is rare and every call is short. An
    # epilogue that quantises makes the tiles wide, and so too few unless K is split.
    return _Policy(
        rows=(1 / 32, *ROWS_A_GROUP),
        slow_binaries=2,
        slow_for_rows=0,
        least_slow_gain=0.001,
        least_slow_gain_us=2.0,
        large_from_rows=8 if narrows else 32,
        split_to_rows=4,
    )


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
    banned = [candidate.config for candidate in excluded if candidate.kernel == kernel.name]
    return [config for config in space if config not in banned] if banned else space


@functools.lru_cache(maxsize=1024)
def _ladder(
    kernels: tuple[Kernel, ...],
    site: Site,
    device: Device,
    use_pretuned: bool,
    excluded: frozenset[Candidate],
) -> tuple[list[float], list[Candidate]]:
    """The row counts at which the default may change, and the default of each range."""
    policy = _policy_for(site)
    pretuned = [
        each for each in pretuned_winners() if use_pretuned and _is_like(each, site, device)
    ]
    own = [each.problem.bucket for each in pretuned if each.problem.site == site]
    grid = [math.ceil(rows * site.groups) for rows in policy.rows] if site.ragged else ROWS
    counts = sorted({min(rows, MAX_SIZE) for rows in (*grid, *own)})
    loads = [_skewed_load(site, rows) for rows in counts]

    whole = [(k, configs_outside(excluded, k, site, device)) for k in kernels]
    may_split = policy.split_to_rows > 0
    unsplit = [(k, [c for c in space if may_split or not _splits(c)]) for k, space in whole]
    pairs = [(k, space) for k, space in unsplit if space] or whole
    owners = [(kernel, config) for kernel, space in pairs for config in space]
    forecasts = [kernel.forecast(site, loads, space, device) for kernel, space in pairs]
    surcharges = np.hstack([forecast.surcharges for forecast in forecasts])
    costs = np.log(np.hstack([forecast.costs_us for forecast in forecasts]) * surcharges)
    least = costs.min(axis=1)
    costs -= least[:, None]
    slow = np.array([kernel.slow_to_start for kernel, _ in owners])
    slow &= not slow.all()  # there is no choice
    configs = [config for _, config in owners]
    costs[_barred(site, policy, counts, configs, slow)] = np.inf
    predicted = costs.copy()
    for each, columns in zip(pretuned, _columns_of(pretuned, pairs), strict=True):
        rows = each.problem.bucket * site.groups / each.problem.site.groups
        at = np.abs(np.log(np.divide(counts, rows))).argmin()
        column = next((column for column in columns if predicted[at, column] < np.inf), None)
        if column is None or surcharges[at, column] > SLIGHT_SURCHARGE:
            continue
        if each.problem.site == site:
            costs[at, column] = min(costs[at, column], -2 * PRETUNED_GAIN)
        elif _travels(site, configs[column], rows):
            costs[at, column] = min(costs[at, column], predicted[at, column] - PRETUNED_GAIN)

    chosen = _cover(costs, ~slow, [], MOST_CONFIGS)
    binaries = defaultdict(list)
    for column in np.flatnonzero(slow).tolist():
        kernel, config = owners[column]
        binaries[kernel.name, kernel.binary_key(site, config, device)].append(column)
    taken: list[int] = []
    many = np.greater_equal(counts, min(policy.slow_for_rows * site.groups, counts[-1]))
    for count in range(1, policy.slow_binaries + 1):
        best = _worth_a_slow_start([*binaries.values()], chosen, costs[many], least[many], policy)
        if best:
            taken += best
            chosen = _cover(costs, ~slow, taken, MOST_CONFIGS - count)
    picks = (owners[chosen[i]] for i in costs[:, chosen].round(9).argmin(axis=1))
    choices = [Candidate(kernel.name, config) for kernel, config in picks]
    return [math.sqrt(a * b) for a, b in itertools.pairwise(counts)], choices


def _travels(site: Site, config: Config, rows: float) -> bool:
    """Whether another site's winner is likely to suit this one, at this many rows.

    A 16-bit gather suits few widths. So does a quantised tile at few rows, where the width decides
    whether it fills the card.
    """
    return rows >= TRAVELLING_ROWS * site.groups if site.scaled else not config.get("gather")


def _barred(
    site: Site, policy: _Policy, counts: Sequence[int], configs: Sequence[Config], slow: np.ndarray
) -> np.ndarray:
    """Whether each config, by column, may not be the default at each row count."""
    rows = np.divide(counts, site.groups)
    split = np.array([_splits(config) for config in configs])
    split &= not split.all()  # there is no choice
    large = slow
    if policy.slow_binaries > 1 and slow.any():
        heights = np.array([config.get("block_m", 0) for config in configs])
        large = slow & (heights > heights[slow].min())
    too_few, too_many = rows < policy.large_from_rows, rows > policy.split_to_rows
    return np.outer(too_few, large) | np.outer(too_many, split)


def _splits(config: Config) -> bool:
    return config.get("split_k", 1) != 1


def _worth_a_slow_start(
    binaries: Sequence[list[int]],
    chosen: list[int],
    costs: np.ndarray,
    least: np.ndarray,
    policy: _Policy,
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
    repays = gain(best) >= policy.least_slow_gain and saved_us.max() >= policy.least_slow_gain_us
    return best if repays else []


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
    same_work &= theirs.packed == site.packed
    same_work &= theirs.epilogue in (None, site.epilogue)
    return same_work and pretuned.device.arch == device.arch


def _skewed_load(site: Site, rows: int) -> Load:
    """A load of this many rows, whose groups' sizes are log-normal."""
    if not site.ragged:
        return Load(rows)
    return Load(
        rows, tuple(np.random.default_rng(0).multinomial(rows, _shares(site.groups)).tolist())
    )


@functools.lru_cache(maxsize=64)
def _shares(groups: int) -> np.ndarray:
    """Each group's expected share of a skewed load."""
    quantiles = [NormalDist(0, SIGMA).inv_cdf((group + 0.5) / groups) for group in range(groups)]
    weights = np.exp(quantiles)
    return weights / weights.sum()
