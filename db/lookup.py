"""Answering a batch of queries as of one moment, in a fixed number of statements."""

import dataclasses
import functools
import json
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import (
    BigInteger,
    Connection,
    Executable,
    Text,
    bindparam,
    cast,
    func,
    null,
    select,
    union_all,
)

from gemmtune.core.buckets import bucket_of
from gemmtune.core.target import Target
from gemmtune.core.wire import Answer, LookupRequest, LookupResponse, from_data, untuned_reason
from gemmtune.db import clock, rows
from gemmtune.db.database import Database
from gemmtune.db.models import blocks, sites, targets, winners
from gemmtune.db.winner_cache import CHANGED_SITES, Entries, WinnerCache

Place = tuple[str, int]  # a site's key and a bucket

_HIT = Answer(hit=True)
_NOTHING = b'"winners":[],"blocked":[]'


class Note(NamedTuple):
    """What to add to a miss's reason, and the job that will tune it, if any."""

    text: str
    job: int | None = None


@dataclass(frozen=True)
class Reply:
    """A lookup's response, with its winners kept as the JSON that the cache holds.

    `bare` lacks each answer's `winners` and `blocked`, and `winners` has those two fields' text.
    """

    bare: LookupResponse
    winners: Sequence[bytes]

    @property
    def is_empty(self) -> bool:
        """Whether it has no winner and no block, so that a job loses nothing if it comes late."""
        return all(held == _NOTHING for held in self.winners)

    def noting(self, notes: Mapping[int, Note]) -> "Reply":
        """A copy with each note added to the miss at its index."""
        answers = list(self.bare.answers)
        for index, (text, job) in notes.items():
            answers[index] = Answer(hit=False, reason=f"{answers[index].reason}; {text}", job=job)
        return Reply(dataclasses.replace(self.bare, answers=tuple(answers)), self.winners)

    def json(self) -> bytes:
        """The whole response as JSON, with the cached text spliced in."""
        parts = [b'{"answers":[']
        for answer, held in zip(self.bare.answers, self.winners, strict=True):
            head = b'{"hit":true,"reason":null,"job":null,'
            if not answer.hit:
                fields = json.dumps({"hit": False, "reason": answer.reason, "job": answer.job})
                head = f"{fields[:-1]},".encode()
            parts += head, held, b"},"
        parts[-1] = parts[-1].removesuffix(b",")
        bare = self.bare
        withdrawals = bare.withdrawals and vars(bare.withdrawals)
        rest = {"stamp": bare.stamp, "database": bare.database, "withdrawals": withdrawals}
        return b"".join([*parts, b"],", json.dumps(rest, separators=(",", ":"))[1:].encode()])

    def response(self) -> LookupResponse:
        return from_data(LookupResponse, json.loads(self.json()))


def current_ids(target: Target) -> rows.AnySelect:
    """A query for the id of each problem's latest winner that holds on the target."""
    return _latest_ids(rows.family_keys(target)).where(clock.served())


def _latest_ids(family_keys: Any) -> rows.AnySelect:
    held = select(func.max(winners.c.id)).where(winners.c.family_key.in_(family_keys))
    return held.group_by(winners.c.site_key, winners.c.bucket)


def answer(
    connection: Connection,
    request: LookupRequest,
    cache: WinnerCache,
    validated: bool | None = None,
) -> Reply:
    """Answer with the winners as of the request's stamp, less those blocked since.

    Only `validated` winners count, or all, or with `None` those that the stored policy serves.
    """
    now = cache.catch_up(connection)
    stamp = clock.chosen(now.stamp, request.stamp)
    validated = now.validated_only if validated is None else validated
    places = [(query.site.key, bucket_of(query.rows)) for query in request.queries]
    held = cached_entries(
        connection, {key for key, _ in places}, request.target, stamp, validated, cache
    )
    answers = {}
    if missed := {(key, bucket) for key, bucket in places if bucket not in held[key].buckets}:
        unserved = _unserved(connection, missed, request.target, clock.tick_of(stamp), validated)
        for key, bucket in missed:
            reason = unserved.get((key, bucket)) or untuned_reason(bucket, held[key].buckets)
            answers[key, bucket] = Answer(hit=False, reason=reason)
    ordered = tuple([answers.get(place, _HIT) for place in places])
    bare = LookupResponse(ordered, stamp, now.database, now.withdrawals(stamp, validated))
    return Reply(bare, [held[key].json for key, _ in places])


def from_memory(database: Database, request: LookupRequest, cache: WinnerCache) -> Reply | None:
    """Answer as `answer` does but without blocking, or return `None` unless all are cached hits."""
    if (now := cache.catch_up_at_a_glance(database)) is None:
        return None
    stamp, validated = clock.chosen(now.stamp, request.stamp), now.validated_only
    keys = [query.site.key for query in request.queries]
    held = cache.get(keys, (request.target.key, validated), stamp)
    for key, query in zip(keys, request.queries, strict=True):
        if key not in held or bucket_of(query.rows) not in held[key].buckets:
            return None
    bare = LookupResponse(
        (_HIT,) * len(keys), stamp, now.database, now.withdrawals(stamp, validated)
    )
    return Reply(bare, [held[key].json for key in keys])


def cached_entries(
    connection: Connection,
    site_keys: set[str],
    target: Target,
    stamp: int,
    validated: bool,
    cache: WinnerCache,
) -> dict[str, Entries]:
    """Each site's entries, from the cache or else read from the database and then cached."""
    view = target.key, validated
    entries = cache.get(site_keys, view, stamp)
    if unknown := site_keys - entries.keys():
        read = read_entries(connection, unknown, target, clock.tick_of(stamp), validated)
        cache.keep(read, view, stamp)
        entries |= read
    return entries


def changed_sites(connection: Connection, tick: int) -> list[str]:
    """The keys of the sites that changed after `tick`, on any target."""
    return list(connection.scalars(select(CHANGED_SITES.subquery()).distinct(), {"tick": tick}))


def sites_won(connection: Connection, targets: Sequence[Target]) -> list[str]:
    """The keys of the sites that have a winner on any of the targets, newest winner first."""
    held = [key for target in targets for key in rows.family_keys(target)]
    c = winners.c
    found = select(c.site_key).where(c.family_key.in_(held)).group_by(c.site_key)
    return list(connection.scalars(found.order_by(func.max(c.id).desc())))


def site_data(connection: Connection, site_keys: Collection[str]) -> list[Any]:
    """These stored sites, as the plain data that a lookup would send."""
    return list(connection.scalars(select(sites.c.site).where(sites.c.key.in_(site_keys))))


@functools.cache  # building it costs more than running it
def _select_entries(validated: bool) -> Executable:
    """A query for sites' winners at a tick and their blocks now. Only a block has a `block`."""
    site_keys: Any = bindparam("site_keys")
    family_keys: Any = bindparam("family_keys")
    served = clock.served(bindparam("tick", type_=BigInteger), validated)
    ids = _latest_ids(family_keys).where(
        winners.c.site_key.in_(site_keys), served, winners.c.blocked.is_(None)
    )
    won, banned = (
        select(*table.c["site_key", "bucket", "kernel"], cast(table.c.config, Text))
        for table in (winners, blocks)
    )
    return union_all(
        won.add_columns(winners.c.time_us, null().label("block")).where(winners.c.id.in_(ids)),
        banned.add_columns(null(), blocks.c.id).where(
            blocks.c.site_key.in_(site_keys),
            blocks.c.family_key.in_(family_keys) | (blocks.c.device_key == bindparam("device_key")),
        ),
    ).order_by("bucket", "block")


def read_entries(
    connection: Connection, site_keys: Collection[str], target: Target, tick: int, validated: bool
) -> dict[str, Entries]:
    """Read each site's winners at `tick` and its blocks, skipping damaged rows."""
    values = {"site_keys": [*site_keys], "family_keys": rows.family_keys(target), "tick": tick}
    values["device_key"] = rows.device_key(target)
    read: Sequence[Any] = connection.execute(_select_entries(validated), values).all()
    by_site: dict[str, dict[int, str]] = {site_key: {} for site_key in site_keys}
    blocked: dict[str, list[str]] = {site_key: [] for site_key in site_keys}
    for site_key, bucket, kernel, text, time_us, block in read:
        if not (isinstance(bucket, int) and (candidate := _candidate_json(kernel, text))):
            continue
        if block is not None:
            entry = f'{{"bucket":{bucket},"candidate":{candidate}}}'
            if entry not in blocked[site_key]:  # an operator may repeat a search's block
                blocked[site_key].append(entry)
        elif isinstance(time_us, float) and math.isfinite(time_us):
            entry = f'{{"bucket":{bucket},"candidate":{candidate},"time_us":{time_us!r}}}'
            by_site[site_key][bucket] = entry
    entries = {}
    for key, texts in by_site.items():
        fields = f'"winners":[{",".join(texts.values())}],"blocked":[{",".join(blocked[key])}]'
        entries[key] = Entries(tuple(texts), len(blocked[key]), fields.encode())
    return entries


@functools.lru_cache(maxsize=1 << 13)
def _candidate_json(kernel: str, config: str) -> str | None:
    candidate = rows.shared_candidate(kernel, config)
    plain = candidate and {"kernel": candidate.kernel, "config": candidate.config}
    return json.dumps(plain, separators=(",", ":")) if plain else None


def _unserved(
    connection: Connection, missed: set[Place], target: Target, tick: int, validated: bool
) -> dict[Place, str]:
    """For each missed site and bucket that has a stored winner, why that one is not served."""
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
    """Why a winner that holds on the target is not served."""
    if row.retraction is not None:
        return f"its winner was withdrawn: {row.retraction}"
    if validated and row.validated is None:
        return "its winner is not validated yet"
    if max(row.id, row.validated if validated else 0) > tick:
        return "its winner is newer than this lookup's stamp"
    return "the stored winner is damaged"
