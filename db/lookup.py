"""A batch of queries, answered as of one moment in a fixed number of statements."""

import functools
import json
from collections.abc import Collection, Sequence
from typing import Any

from sqlalchemy import Connection, Text, cast, func, select

from gemmtune.core.buckets import bucket_of
from gemmtune.core.errors import InputError
from gemmtune.core.results import Candidate
from gemmtune.core.target import Target
from gemmtune.core.wire import (
    Answer,
    Entry,
    LookupRequest,
    LookupResponse,
    from_data,
    untuned_reason,
)
from gemmtune.db import clock, rows
from gemmtune.db.models import targets, winners
from gemmtune.db.recall import Entries, Recall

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


def answer(
    connection: Connection, request: LookupRequest, validated: bool, recall: Recall
) -> LookupResponse:
    stamp = clock.chosen(recall.catch_up(connection), request.stamp)
    tick, view = clock.tick_of(stamp), (request.target.key, validated)
    places = [(query.site.key, bucket_of(query.rows)) for query in request.queries]
    site_keys = {site_key for site_key, _ in places}
    entries = recall.get(site_keys, view, stamp)
    if unknown := site_keys - entries.keys():
        read = _entries(connection, unknown, request.target, tick, validated)
        recall.keep(read, view, stamp)
        entries |= read
    missed = {p for p in places if p[1] not in [entry.bucket for entry in entries[p[0]]]}
    unserved = _unserved(connection, missed, request.target, tick, validated) if missed else {}
    answers = []
    for place in places:
        held, hit = entries[place[0]], place not in missed
        reason = None if hit else unserved.get(place) or untuned_reason(place[1], held)
        answers.append(Answer(hit, held, reason))
    return LookupResponse(tuple(answers), stamp)


def _entries(
    connection: Connection, site_keys: Collection[str], target: Target, tick: int, validated: bool
) -> dict[str, Entries]:
    config = cast(winners.c.config, Text).label("config")
    found = connection.execute(
        select(*winners.c["site_key", "bucket", "kernel", "time_us"], config)
        .where(winners.c.id.in_(current_ids(site_keys, target, tick, validated)))
        .order_by(winners.c.bucket)
    )
    entries: dict[str, list[Entry]] = {site_key: [] for site_key in site_keys}
    read: Sequence[Any] = found.all()
    for site_key, bucket, kernel, time_us, text in read:
        if candidate := _candidate(kernel, text):
            entries[site_key].append(Entry(bucket, candidate, time_us))
    return {site_key: Entries(held) for site_key, held in entries.items()}


@functools.lru_cache(maxsize=1 << 13)
def _candidate(kernel: str, config: str) -> Candidate | None:
    """`None` if it is damaged. Many winners have the same config."""
    try:
        return from_data(Candidate, {"kernel": kernel, "config": json.loads(config)})
    except (ValueError, InputError):
        return None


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
