"""Makes loads by simulating routing, or by scaling recorded counts. Every draw is seeded."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from gemmtune.core.errors import InputError
from gemmtune.core.problem import MAX_GROUPS, MAX_SIZE, Load, Problem, Site, Task

SIGMA = 0.7  # the spread of log load measured in DeepSeek and OLMoE
MAX_MIX = 3  # every load in a mix multiplies the tuning time
_MAX_DRAWS = 1 << 22  # tokens x experts; larger batches are scaled up from a sample of this size
_SMOOTH_ROWS = 32  # above this many rows a group, sampling noise no longer empties any


def routed_load(tokens: int, experts: int, top_k: int) -> Load:
    """The rows of each expert when every token draws `top_k` of them from log-normal weights."""
    if not 1 <= top_k <= experts <= MAX_GROUPS:
        raise InputError(
            f"cannot route to {top_k} of {experts} experts: use 1 <= top_k <= experts <= "
            f"{MAX_GROUPS}"
        )
    rows = tokens * top_k
    if not 0 <= rows <= MAX_SIZE:
        raise InputError(f"{tokens} tokens make {rows} rows: use 0 to {MAX_SIZE // top_k} tokens")
    return Load(rows, apportion(_route(tokens, experts, top_k), rows))


def rank_load(tokens: int, experts: int, top_k: int, ranks: int, rows: int) -> Load:
    """The load of a typical one of `ranks` that share the experts and these tokens, at `rows`."""
    by_rank = _route(tokens, experts, min(top_k, experts)).reshape(ranks, -1)
    by_rank = by_rank[by_rank.any(axis=1)]
    totals = by_rank.sum(axis=1)
    typical = by_rank[np.abs(totals - totals.mean()).argmin()]
    return Load(rows, apportion(typical, rows))


def synthetic_task(site: Site, rows: int, label: str = "") -> Task:
    """A task for a site of which only the row count is known."""
    rows = max(rows, 1)
    problem = Problem.at(site, rows)
    if not site.ragged:
        return Task(problem, (Load(rows),), label)
    generator = np.random.default_rng(0)
    weights = generator.lognormal(0.0, SIGMA, site.groups)
    sizes = generator.multinomial(site.live_rows(rows), weights / weights.sum())
    return Task(problem, (Load(rows, tuple(sizes.tolist())),), label)


def recorded_loads(site: Site, rows: int, records: Sequence[Sequence[float]]) -> tuple[Load, ...]:
    """The `recorded_mix` of a site's live rows, padded to `rows`.

    Under expert parallelism, records that all have one sum of at most `rows` give their own count.
    """
    total, *others = {sum(record) for record in records}
    is_exact = site.ep_size > 1 and not others and total == int(total) <= rows
    loads = recorded_mix(records, site.groups, int(total) if is_exact else site.live_rows(rows))
    return tuple(replace(load, rows=rows) for load in loads)


def recorded_mix(
    records: Sequence[Sequence[float]], experts: int, rows: int, ranks: int = 1
) -> tuple[Load, ...]:
    """At most `MAX_MIX` weighted loads of `rows` rows that stand for all the `records`.

    Each record is cut into the contiguous experts of each rank. The pieces are sorted by skew and
    split into equal bands, and each band is represented by its median.
    """
    if len(records[0]) not in (experts, experts // ranks):
        raise InputError(
            f"the recorded loads have {len(records[0])} experts in each of {len(records)} rows, "
            f"but the problem has {experts}: give a row for each record, up to the last expert, "
            "or name the columns like expert,tokens, and call a list of ids expert_ids"
        )
    pieces = np.asarray(records, dtype=np.float64).reshape(-1, experts // ranks)
    pieces = pieces[pieces.any(axis=1)]
    pieces = pieces[np.lexsort(pieces.T)]  # so that the order of the records breaks no tie
    skews = (pieces / pieces.sum(axis=1, keepdims=True)).std(axis=1)
    weights: dict[tuple[int, ...], float] = {}
    for band in np.array_split(np.argsort(skews, kind="stable"), min(MAX_MIX, len(pieces))):
        sizes = _rescale(pieces[band[len(band) // 2]], rows)
        weights[sizes] = weights.get(sizes, 0.0) + len(band) / len(pieces)
    return tuple(Load(rows, sizes, "imported", weight) for sizes, weight in weights.items())


def apportion(shares: NDArray[np.number], total: int) -> tuple[int, ...]:
    """Whole numbers in proportion to `shares` that sum to `total`, by largest remainder."""
    exact = shares.astype(np.float64) * total / (shares.sum() or 1)
    sizes = np.floor(exact).astype(np.int64)
    sizes[np.argsort(sizes - exact, kind="stable")[: total - sizes.sum()]] += 1
    return tuple(sizes.tolist())


def _route(tokens: int, experts: int, top_k: int) -> NDArray[np.int64]:
    """How often each expert is chosen, in a sample of at most `_MAX_DRAWS` draws."""
    chosen = routed_ids(min(tokens, _MAX_DRAWS // experts), experts, top_k)
    return np.bincount(chosen.ravel(), minlength=experts)


def routed_ids(
    tokens: int, experts: int, top_k: int, seed: int = 0, sigma: float = SIGMA
) -> NDArray[np.int64]:
    """The experts [tokens, top_k] that each token chooses, which `routed_load` counts."""
    generator = np.random.default_rng(seed)
    weights = generator.lognormal(0.0, sigma, experts)
    # The first k arrivals of a race at rates `weights` are k draws without replacement.
    arrivals = generator.standard_exponential((tokens, experts))
    arrivals /= weights
    return np.argpartition(arrivals, top_k - 1, axis=1)[:, :top_k].copy()


def _rescale(counts: NDArray[np.float64], rows: int) -> tuple[int, ...]:
    """Group sizes that sum to `rows`, in the proportions of `counts`."""
    if counts.sum() == rows or rows >= _SMOOTH_ROWS * len(counts):
        return apportion(counts, rows)
    # Totals over many steps are smooth, but one small batch is not: it leaves experts empty.
    return tuple(np.random.default_rng(0).multinomial(rows, counts / counts.sum()).tolist())
