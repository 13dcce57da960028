"""Values for tests of what is stored and served."""

import dataclasses

from gemmtune.core.problem import Load, Problem, Site, Task
from gemmtune.core.results import Candidate, Winner
from gemmtune.core.target import H100, Target
from gemmtune.core.wire import LookupRequest, Observation, ObservationRequest, Query
from gemmtune.db import lookup
from gemmtune.db.winner_cache import WinnerCache

SITE = Site("ragged_m", "bfloat16", None, 64, 32, groups=4)
FAMILIES = {"triton": {"triton": "3.6.0"}, "library": {"torch": "2.11"}}
GPU = Target(H100, FAMILIES)
UPGRADED = Target(H100, {**FAMILIES, "triton": {"triton": "3.7.0"}})
LIBRARY = Candidate("library.aten", {})
FAST, FASTER = (Candidate("triton.tma", {"block_m": size}) for size in (128, 64))
EVEN, SKEWED = (16, 16, 16, 16), (61, 1, 2, 0)


def site(n=64):
    return dataclasses.replace(SITE, n=n)


def task(n=64, label=""):
    return Task(Problem(site(n), 64), (Load(64, EVEN),), label)


def winner(candidate=FAST, n=64, target=GPU, time_us=10.0):
    return Winner(Problem(site(n), 64), target, candidate, time_us, 20.0)


def looked_up(store, request, cache=None, validated=None):
    """Look up as a daemon does: through its cache, or under a policy that is not the stored one."""
    with store.database.read() as connection:
        return lookup.answer(connection, request, cache or WinnerCache(), validated).response()


def answer(store, n=64, target=GPU, stamp=None, **options):
    request = LookupRequest(target, (Query(site(n), 64),), stamp=stamp)
    return (looked_up(store, request, **options) if options else store.lookup(request)).answers[0]


def served(store, *arguments, **options):
    entries = answer(store, *arguments, **options).winners
    return entries[0].candidate if entries else None


def stamp_of(store):
    return store.lookup(LookupRequest(GPU, ())).stamp


def report(*samples, site=SITE, solved=None, target=GPU):
    return ObservationRequest(target, (Observation(site, samples, solved),))
