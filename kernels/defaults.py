"""What runs untuned: the few configs that, by the cost model, best cover a site's row counts.

A job compiles every one of them when it first meets the site. The choice is a pure function of the
site and the device, so all ranks make the same one.
"""

import bisect
import functools
import itertools
import math
from statistics import NormalDist

import numpy as np

from gemmtune.core.problem import MAX_SIZE, Load, Site
from gemmtune.core.results import Candidate
from gemmtune.core.target import Device
from gemmtune.kernels.contract import Kernel
from gemmtune.kernels.shipped import Shipped, current_places, shipped_winners

MOST_CONFIGS = 4
LEAST_GAIN = 0.004  # in the mean log time over the row counts, for one more config
ROWS_A_GROUP = (1 / 8, 1, 4, 16, 32, 64, 128, 256, 512, 2048)
ROWS = (1, 16, 32, 64, 128, 256, 512, 1024, 4096, 16384)  # at a site that is not ragged
SIGMA = 0.7  # of the log of the groups' sizes
# What a shipped winner is taken to gain: on the model's choice at its own site, and on its own
# predicted time at another.
SHIPPED_GAIN = 0.04


def default_of(
    kernels: tuple[Kernel, ...], site: Site, rows: int, device: Device, *, shipped: bool = True
) -> Candidate:
    """The kernels must all take the site."""
    bounds, choices = _ladder(kernels, site, device, shipped)
    return choices[bisect.bisect_left(bounds, rows)]


@functools.lru_cache(maxsize=1024)
def _ladder(
    kernels: tuple[Kernel, ...], site: Site, device: Device, use_shipped: bool
) -> tuple[list[float], list[Candidate]]:
    """The row counts at which the choice may change, and the choices on either side of them."""
    shipped = [each for each in shipped_winners() if use_shipped and _is_like(each, site, device)]
    own = [each.problem.bucket for each in shipped if each.problem.site == site]
    grid = [math.ceil(share * site.groups) for share in ROWS_A_GROUP] if site.ragged else ROWS
    counts = sorted({min(rows, MAX_SIZE) for rows in (*grid, *own)})
    loads = [_skewed_load(site, rows) for rows in counts]

    # A split K needs a workspace that grows with the rows, and a second binary.
    spaces = [[c for c in k.space(site, device) if c.get("split_k", 1) == 1] for k in kernels]
    pairs = list(zip(kernels, spaces, strict=True))
    owners = [(kernel.name, config) for kernel, space in pairs for config in space]
    costs = np.log(np.hstack([k.costs_us(site, loads, space, device) for k, space in pairs]))
    costs -= costs.min(axis=1, keepdims=True)
    predicted, first = costs.copy(), 0
    for kernel, space in pairs:
        won = [(s, c.config) for s in shipped for c in s.candidates if c.kernel == kernel.name]
        places = current_places([config for _, config in won], space)
        for (each, _), place in zip(won, places, strict=True):
            rows = each.problem.bucket * site.groups / each.problem.site.groups
            if place is not None:
                at = np.abs(np.log(np.divide(counts, rows))).argmin(), first + place
                believed = -SHIPPED_GAIN if each.problem.site == site else predicted[at]
                costs[at] = min(costs[at], believed - SHIPPED_GAIN)
        first += len(space)

    chosen: list[int] = []
    covered = np.full((len(counts), 1), np.inf)
    while len(chosen) < MOST_CONFIGS:
        means = np.minimum(costs, covered).mean(axis=0).round(9)
        if covered.mean() - means.min() < LEAST_GAIN:
            break
        chosen.append(int(means.argmin()))
        covered = costs[:, chosen].min(axis=1, keepdims=True)
    choices = [Candidate(*owners[chosen[i]]) for i in costs[:, chosen].round(9).argmin(axis=1)]
    return [math.sqrt(a * b) for a, b in itertools.pairwise(counts)], choices


def _is_like(shipped: Shipped, site: Site, device: Device) -> bool:
    theirs = shipped.problem.site
    same_work = (theirs.form, theirs.row_axis) == (site.form, site.row_axis)
    return same_work and shipped.device.arch == device.arch


def _skewed_load(site: Site, rows: int) -> Load:
    if not site.ragged:
        return Load(rows)
    ends = np.round(_cumulative_shares(site.groups) * rows).astype(np.int64)
    return Load(rows, tuple(np.diff(ends, prepend=0).tolist()))


@functools.lru_cache(maxsize=64)
def _cumulative_shares(groups: int) -> np.ndarray:
    quantiles = [NormalDist(0, SIGMA).inv_cdf((group + 0.5) / groups) for group in range(groups)]
    sums = np.exp(quantiles).cumsum()
    return sums / sums[-1]
