"""A batch of queries answered in one statement, and a second if any of them misses."""

from collections import defaultdict
from collections.abc import Collection

from sqlalchemy import Connection, func, select

from gemmtune.core.buckets import bucket_of
from gemmtune.core.target import Target
from gemmtune.core.wire import Answer, Entry, LookupRequest, LookupResponse
from gemmtune.db import rows
from gemmtune.db.models import targets, winners

Place = tuple[str, int]  # a site's key and a bucket

_BUCKETS_NAMED = 8


def current_ids(site_keys: Collection[str], target: Target) -> rows.AnySelect:
    """For each bucket of these sites, the id of the latest winner that holds on the target."""
    return (
        select(func.max(winners.c.id))
        .where(winners.c.site_key.in_(site_keys))
        .where(winners.c.family_key.in_(rows.family_keys(target)))
        .group_by(winners.c.site_key, winners.c.bucket)
    )


def answer(connection: Connection, request: LookupRequest) -> LookupResponse:
    places = [(query.site.key, bucket_of(query.rows)) for query in request.queries]
    entries = _entries(connection, {site_key for site_key, _ in places}, request.target)
    tuned = {(site_key, entry.bucket) for site_key in entries for entry in entries[site_key]}
    missed = set(places) - tuned
    mismatches = _mismatches(connection, missed, request.target) if missed else {}
    answers = []
    for place in places:
        held = entries.get(place[0], ())
        reason = None if place in tuned else _reason(place, held, mismatches)
        answers.append(Answer(place in tuned, held, reason))
    return LookupResponse(tuple(answers))


def _entries(
    connection: Connection, site_keys: set[str], target: Target
) -> dict[str, tuple[Entry, ...]]:
    found = connection.execute(
        select(*winners.c["site_key", "bucket", "kernel", "config", "time_us"])
        .where(winners.c.id.in_(current_ids(site_keys, target)))
        .order_by(winners.c.bucket)
    )
    entries = defaultdict(list)
    for site_key, entry in rows.read_all(found, _entry_of):
        entries[site_key].append(entry)
    return {site_key: tuple(held) for site_key, held in entries.items()}


def _entry_of(row: rows.AnyRow) -> tuple[str, Entry]:
    return row.site_key, Entry(row.bucket, rows.candidate_of(row), row.time_us)


def _mismatches(connection: Connection, missed: set[Place], target: Target) -> dict[Place, str]:
    """Why the winners that these places have on other targets do not hold on this one."""
    latest = (
        select(func.max(winners.c.id))
        .where(winners.c.site_key.in_({site_key for site_key, _ in missed}))
        .where(winners.c.bucket.in_({bucket for _, bucket in missed}))
        .group_by(winners.c.site_key, winners.c.bucket, winners.c.target_key)
    )
    found = connection.execute(
        select(*winners.c["site_key", "bucket", "kernel"], targets.c.target)
        .select_from(winners.join(targets))
        .where(winners.c.id.in_(latest))
        .order_by(winners.c.id)
    )
    others = rows.read_all(found, lambda row: (row, rows.target_of(row)))
    # A changed version says more than another device does, so those come last and are kept.
    others.sort(key=lambda other: other[1].device == target.device)
    return {
        (row.site_key, row.bucket): target.mismatch(tuned_on, row.kernel.partition(".")[0])
        or "the stored winner is damaged"
        for row, tuned_on in others
    }


def _reason(place: Place, held: tuple[Entry, ...], mismatches: dict[Place, str]) -> str:
    if place in mismatches:
        return mismatches[place]
    if not held:
        return "never tuned"
    nearest = sorted(held, key=lambda entry: abs(entry.bucket - place[1]))[:_BUCKETS_NAMED]
    buckets = ", ".join(str(bucket) for bucket in sorted(entry.bucket for entry in nearest))
    return f"tuned for other buckets only ({buckets}), not for {place[1]}"
