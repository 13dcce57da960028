"""A batch of queries, answered as of one moment in a fixed number of statements."""

from collections import defaultdict
from collections.abc import Collection

from sqlalchemy import Connection, func, select

from gemmtune.core.buckets import bucket_of
from gemmtune.core.target import Target
from gemmtune.core.wire import Answer, Entry, LookupRequest, LookupResponse, untuned_reason
from gemmtune.db import clock, rows
from gemmtune.db.models import targets, winners

Place = tuple[str, int]  # a site's key and a bucket


def current_ids(
    site_keys: Collection[str], target: Target, tick: int | None = None, validated: bool = False
) -> rows.AnySelect:
    """For each bucket of these sites, the id of the latest winner that holds on the target."""
    return (
        select(func.max(winners.c.id))
        .where(winners.c.site_key.in_(site_keys))
        .where(winners.c.family_key.in_(rows.family_keys(target)), clock.served(tick, validated))
        .group_by(winners.c.site_key, winners.c.bucket)
    )


def answer(connection: Connection, request: LookupRequest, validated: bool) -> LookupResponse:
    stamp = clock.stamp(connection, request.stamp)
    tick = clock.tick_of(stamp)
    places = [(query.site.key, bucket_of(query.rows)) for query in request.queries]
    entries = _entries(
        connection, current_ids({key for key, _ in places}, request.target, tick, validated)
    )
    tuned = {(site_key, entry.bucket) for site_key in entries for entry in entries[site_key]}
    missed = set(places) - tuned
    unserved = _unserved(connection, missed, request.target, tick, validated) if missed else {}
    answers = []
    for place in places:
        held = entries.get(place[0], ())
        reason = None if place in tuned else unserved.get(place) or untuned_reason(place[1], held)
        answers.append(Answer(place in tuned, held, reason))
    return LookupResponse(tuple(answers), stamp)


def _entries(connection: Connection, ids: rows.AnySelect) -> dict[str, tuple[Entry, ...]]:
    found = connection.execute(
        select(*winners.c["site_key", "bucket", "kernel", "config", "time_us"])
        .where(winners.c.id.in_(ids))
        .order_by(winners.c.bucket)
    )
    entries = defaultdict(list)
    for site_key, entry in rows.read_all(found, _entry_of):
        entries[site_key].append(entry)
    return {site_key: tuple(held) for site_key, held in entries.items()}


def _entry_of(row: rows.AnyRow) -> tuple[str, Entry]:
    return row.site_key, Entry(row.bucket, rows.candidate_of(row), row.time_us)


def _unserved(
    connection: Connection, missed: set[Place], target: Target, tick: int, validated: bool
) -> dict[Place, str]:
    """Why the winners that these places do have are not served."""
    latest = (
        select(func.max(winners.c.id))
        .where(winners.c.site_key.in_({site_key for site_key, _ in missed}))
        .where(winners.c.bucket.in_({bucket for _, bucket in missed}))
        .group_by(winners.c.site_key, winners.c.bucket, winners.c.target_key)
    )
    found = connection.execute(
        select(
            *winners.c["site_key", "bucket", "kernel", "id", "validated", "retraction"],
            targets.c.target,
        )
        .select_from(winners.join(targets))
        .where(winners.c.id.in_(latest))
        .order_by(winners.c.id)
    )
    others = rows.read_all(found, lambda row: (row, rows.target_of(row)))
    reasons: dict[Place, tuple[int, str]] = {}
    for row, tuned_on in others:
        mismatch = target.mismatch(tuned_on, row.kernel.partition(".")[0])
        # This target's own winner says more than a changed version, and that than another device.
        nearness = (tuned_on.device == target.device) + (mismatch is None)
        place = row.site_key, row.bucket
        if nearness >= reasons.get(place, (0,))[0]:
            reasons[place] = nearness, mismatch or _held_back(row, tick, validated)
    return {place: reason for place, (_, reason) in reasons.items()}


def _held_back(row: rows.AnyRow, tick: int, validated: bool) -> str:
    if row.retraction is not None:
        return f"its winner was withdrawn: {row.retraction}"
    if validated and row.validated is None:
        return "its winner is not validated yet"
    if max(row.id, row.validated if validated else 0) > tick:
        return "its winner is newer than this lookup's stamp"
    return "the stored winner is damaged"
