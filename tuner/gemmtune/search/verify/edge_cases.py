"""Awkward loads at both ends of a bucket, where a winner will run but was not tuned."""

import random

from gemmtune.core.buckets import smallest_in
from gemmtune.core.problem import Load, Problem


def edge_loads(problem: Problem) -> list[Load]:
    """Loads at a bucket's fewest and most rows. Ragged ones have empty groups and a dead tail."""
    groups, fewest, most = problem.site.groups, smallest_in(problem.bucket), problem.bucket
    if not problem.site.ragged:
        return [Load(rows) for rows in sorted({fewest, most})]
    # The largest load reaches the last group and nearly the last row, where indices overflow.
    loads = [
        Load(fewest, _uneven(fewest - fewest // 3, groups)[::-1]),
        Load(most, _uneven(most - min(3, most // 2), groups)),
    ]
    return [load.padded() for load in loads] if problem.site.padded else loads


def _uneven(rows: int, groups: int) -> tuple[int, ...]:
    """Random sizes, with every third group empty from the first on, but never the last."""
    used = [group for group in range(groups - 1) if group % 3] + [groups - 1]
    cuts = sorted(random.Random(rows).choices(range(rows), k=len(used) - 1))
    sizes = [0] * groups
    for group, start, end in zip(used, [0, *cuts], [*cuts, rows], strict=True):
        sizes[group] = end - start
    return tuple(sizes)
