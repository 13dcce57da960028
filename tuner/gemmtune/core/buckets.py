"""Row-count buckets: 1, 2, 3, 4, 6, 8, 12, 16, 24, ..., each named by its largest member."""

from collections.abc import Iterable

REACH = 2  # a winner also serves buckets up to this many times larger or smaller


def bucket_of(rows: int) -> int:
    """The bucket that holds `rows`. No rows at all count as one."""
    if rows <= 2:
        return max(rows, 1)
    power = 1 << (rows - 1).bit_length()
    between = 3 * power // 4
    return between if rows <= between else power


def smallest_in(bucket: int) -> int:
    """The smallest positive row count in `bucket`."""
    if bucket <= 4:
        return bucket
    is_power = bucket & (bucket - 1) == 0
    return (3 * bucket // 4 if is_power else 2 * bucket // 3) + 1


def nearest_tuned(bucket: int, tuned: Iterable[int]) -> int | None:
    """The bucket whose winner serves `bucket`: the nearest within `REACH`, or the larger of two."""
    near = [(max(other / bucket, bucket / other), -other) for other in tuned]
    return -min(near)[1] if near and min(near)[0] <= REACH else None
